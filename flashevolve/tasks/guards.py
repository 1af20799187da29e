"""Says why a candidate must be refused, before anything is spent on it.

Each reason is a sentence that can be shown to the model that wrote the candidate.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.text import EAST_ASIAN
from flashevolve._util.text import count_tokens as count_tokens
from flashevolve.errors import ConfigError
from flashevolve.pool import Artifact
from flashevolve.rows.row import ROLE_LINE, turns_in
from flashevolve.rows.templates import is_jinja, template_of
from flashevolve.rows.variables import variables_in

KEPT_PASSAGE = re.compile(r"<!--\s*keep\s*-->.*?<!--\s*/keep\s*-->", re.S | re.I)

_XML_TAG = re.compile(r"^[ \t]*<(/?)([A-Za-z][\w-]*)(?: [^<>\n]*[^<>\n/])?>[ \t\r]*$", re.M)
_MUSTACHE_SECTION = re.compile(r"\{\{~? *([#^/]) *([\w.]+)")
_FENCE_LINE = re.compile(r"^[ \t]*```[^`\n]*$", re.M)
_WORD = re.compile(r"[぀-ヿ㐀-鿿]|\w+")
_SEPARATOR_IN_CODE = re.compile(r"\\[nrt]|_")
_COPIED_WORDS = 8
_SHORTEST_INPUT = 5  # words
_SHORTEST_SECRET = 12  # characters; a shorter text may well be there by chance


def words_of(text: str) -> list[str]:
    """Return a text's words in lower case. Each Chinese or Japanese character is one."""
    return _WORD.findall(text.casefold())


def broken_template(seed: str, candidate: str, component: str = "") -> str | None:
    """Say how a candidate has broken the seed's variables, markup or kept passages."""
    if turns_in({component: seed}) and ROLE_LINE.findall(candidate) != ROLE_LINE.findall(seed):
        return "it has a line that names a role, which would begin another message"
    before, after = _written_variables(seed), _written_variables(candidate)
    if lost := [written for written in before if written not in after]:
        return f"it lost the variable {lost[0]}, which must stay exactly as it is written"
    if added := [written for written in after if written not in before]:
        return f"it added the variable {added[0]}, and nothing will fill that in"
    was, now = (KEPT_PASSAGE.findall(text.replace("\r\n", "\n")) for text in (seed, candidate))
    if was != now:
        return "it changed the text between <!-- keep --> and <!-- /keep -->, which must stay"
    if unclosed := _unpaired(candidate) - _unpaired(seed):
        return f"it leaves {min(unclosed)} without its other half"
    return _broken_jinja(seed, candidate)


def _unpaired(text: str) -> set[str]:
    """Return the code fences, XML tags on lines of their own and Mustache sections left open."""
    depth = collections.Counter[str]()
    for slash, name in _XML_TAG.findall(text):
        depth[f"<{name}>"] += -1 if slash else 1
    for mark, name in _MUSTACHE_SECTION.findall(text):
        depth["{{#" + name + "}}"] += -1 if mark == "/" else 1
    depth["a code fence"] = len(_FENCE_LINE.findall(text)) % 2
    return {name for name, open in depth.items() if open}


def _broken_jinja(seed: str, candidate: str) -> str | None:
    if not is_jinja(seed):
        return "it added a template tag" if is_jinja(candidate) else None
    try:
        before = template_of(seed).terms
    except ConfigError:
        return None  # it is a template of some other kind, which an agent renders
    try:
        after = template_of(candidate).terms
    except ConfigError as error:
        return f"the template no longer parses: {error}"
    if changed := before ^ after:
        return f"it {'lost' if min(changed) in before else 'added'} the variable {min(changed)}"
    return None if is_jinja(candidate) else "it lost the template's tags"


def _written_variables(text: str) -> list[str]:
    """Return the variables with their marks, since the user's own template engine needs those."""

    def written(name: str) -> str:
        if re.search(rf"\{{\{{ *{re.escape(name)} *\}}\}}", text):
            return "{{" + name + "}}"
        return f"${{{name}}}" if f"${{{name}}}" in text else f"{{{name}}}"

    return list(map(written, variables_in(text)))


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


class Copied(NamedTuple):
    """Words that a text shares with one of the inputs."""

    index_of_input: int
    words: str


class CopyCheck:
    """Finds text that was copied from inputs: eight words in a row, or all of a shorter one.

    Words that the seed has are the task's own and may be repeated. So are those that several
    inputs share, and very short inputs, unless the inputs are `secret`. A paraphrase passes.
    """

    def __init__(self, inputs: Iterable[str], seed: str = "", *, secret: bool = False) -> None:
        sources = collections.defaultdict[tuple[str, ...], list[int]](list)
        for text, index in {text: index for index, text in enumerate(inputs)}.items():
            for run in _runs_of_input(text, secret):
                sources[run].append(index)
        self._sources = {run: of[0] for run, of in sources.items() if secret or len(of) == 1}
        self._sizes = {len(run) for run in self._sources}
        self._seed = f" {' '.join(_plain_words(seed))} "

    def __call__(self, text: str) -> str | None:
        """Say what the text copies, if anything."""
        if copied := self.find(text):
            return (
                f'it copies a training example ("{copied.words}"), where a general rule is needed'
            )
        return None

    def find(self, text: str) -> Copied | None:
        """Return something that the text copies, and from which input."""
        words = _plain_words(text)
        runs = {run for size in self._sizes for run in _runs(words, size)}
        found = (
            Copied(self._sources[run], " ".join(run)) for run in sorted(runs & self._sources.keys())
        )
        return next((each for each in found if f" {each.words} " not in self._seed), None)


def _plain_words(text: str) -> list[str]:
    """Return a text's words, whether it is written as prose, as a string literal or as a name."""
    return words_of(_SEPARATOR_IN_CODE.sub(" ", text))


@functools.lru_cache(maxsize=1024)
def _runs_of_input(text: str, secret: bool) -> set[tuple[str, ...]]:
    words = _plain_words(text)
    if secret:
        telling, size = len(" ".join(words)) >= _SHORTEST_SECRET, _COPIED_WORDS
    else:
        telling = len(words) >= _SHORTEST_INPUT
        size = 2 * _COPIED_WORDS if EAST_ASIAN.search(text) else _COPIED_WORDS
    return _runs(words, min(size, len(words))) if telling else set()


def _runs(words: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}
