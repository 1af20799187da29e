"""Says why a candidate must be refused, before anything is spent on it.

Each reason is a sentence that can be shown to the model that wrote the candidate.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable

from flashevolve._util.diagnostics import announce_unused
from flashevolve.pool import Artifact
from flashevolve.rows.variables import variables_in

KEPT_PASSAGE = re.compile(r"<!--\s*keep\s*-->.*?<!--\s*/keep\s*-->", re.S | re.I)

_WORD = re.compile(r"[぀-ヿ㐀-鿿]|\w+")
_UNSPACED = re.compile(r"[぀-ヿ㐀-鿿가-힯]")
_CHARACTERS_IN_A_TOKEN = 4
_COPIED_WORDS, _SHORTEST_COPIED_INPUT = 8, 5


def words_of(text: str) -> list[str]:
    """Return a text's words in lower case. Each Chinese or Japanese character is one."""
    return _WORD.findall(text.casefold())


def count_tokens(text: str) -> int:
    """Estimate a text's tokens: one for four characters, or for each of an East Asian script."""
    unspaced = len(_UNSPACED.findall(text))
    return unspaced + -(-(len(text) - unspaced) // _CHARACTERS_IN_A_TOKEN)


def broken_template(seed: str, candidate: str) -> str | None:
    """Say which of the seed's variables or kept passages a candidate has lost or changed."""
    before, after = _written_variables(seed), _written_variables(candidate)
    if lost := [written for written in before if written not in after]:
        return f"it lost the variable {lost[0]}, which must stay exactly as it is written"
    if before and (added := [written for written in after if written not in before]):
        return f"it added the variable {added[0]}, and nothing will fill that in"
    was, now = (KEPT_PASSAGE.findall(text.replace("\r\n", "\n")) for text in (seed, candidate))
    if was != now:
        return "it changed the text between <!-- keep --> and <!-- /keep -->, which must stay"
    return None


def _written_variables(text: str) -> list[str]:
    """Return the variables with their braces, since the user's own template engine needs those."""
    return [
        "{{" + name + "}}"
        if re.search(rf"\{{\{{ *{re.escape(name)} *\}}\}}", text)
        else f"{{{name}}}"
        for name in variables_in(text)
    ]


def too_long(candidate: str, max_tokens: int | None) -> str | None:
    """Say by how much a candidate is over the user's cap."""
    if max_tokens is None or (tokens := count_tokens(candidate)) <= max_tokens:
        return None
    return f"it has about {tokens} tokens, and the limit is {max_tokens}"


def warn_if_too_long(seed: Artifact, max_tokens: int | None) -> None:
    """Warn that a seed is over the cap, since then nothing that merely adds to it can be kept."""
    if excess := too_long("\n\n".join(seed.values()), max_tokens):
        announce_unused(
            f"the seed is over max_prompt_tokens: {excess}. Only a rewrite within the limit can "
            "replace it."
        )


class CopyCheck:
    """Finds text that was copied from training inputs.

    Words that several inputs share, or that the seed has, are the task's own and may be repeated.
    """

    def __init__(self, inputs: Iterable[str], seed: str = "") -> None:
        counts = collections.Counter(run for text in set(inputs) for run in _runs_of_input(text))
        self._sizes = {len(run) for run in counts}
        self._runs = {run for run, count in counts.items() if count == 1} - self._runs_in(seed)

    def __call__(self, text: str) -> str | None:
        """Say what the text copies, if anything."""
        if copied := self._runs & self._runs_in(text):
            quoted = " ".join(min(copied))
            return f'it copies a training example ("{quoted}"), where a general rule is needed'
        return None

    def _runs_in(self, text: str) -> set[tuple[str, ...]]:
        words = words_of(text)
        return {run for size in self._sizes for run in _runs(words, size)}


@functools.lru_cache(maxsize=1024)
def _runs_of_input(text: str) -> set[tuple[str, ...]]:
    words = words_of(text)
    size = _COPIED_WORDS * (2 if _UNSPACED.search(text) else 1)
    return _runs(words, min(size, len(words))) if len(words) >= _SHORTEST_COPIED_INPUT else set()


def _runs(words: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}
