"""Says why a candidate must be refused, before anything is spent on it.

Each reason is a sentence that can be shown to the model that wrote the candidate.
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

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
_BLOCK_CHARACTERS = 50_000  # which take a few milliseconds to index
_SHORTEST_INPUT = 5  # words
_SHORTEST_SECRET = 12  # characters; a shorter text may well be there by chance


def words_of(text: str) -> list[str]:
    """Return a text's words in lower case. Each Chinese or Japanese character is one."""
    return _WORD.findall(text.casefold())


def broken_template(seed: str, candidate: str, component: str = "") -> str | None:
    """Say how a candidate has broken the seed's variables, markup or kept passages."""
    if turns_in({component: seed}) and ROLE_LINE.findall(candidate) != ROLE_LINE.findall(seed):
        return "it has a line that names a role, which would begin another message"
    before, after = _markup_of(seed), _markup_of(candidate)
    if lost := [written for written in before.variables if written not in after.variables]:
        return f"it lost the variable {lost[0]}, which must stay exactly as it is written"
    if added := [written for written in after.variables if written not in before.variables]:
        return f"it added the variable {added[0]}, and nothing will fill that in"
    if before.kept != after.kept:
        return "it changed the text between <!-- keep --> and <!-- /keep -->, which must stay"
    if unclosed := after.unpaired - before.unpaired:
        return f"it leaves {min(unclosed)} without its other half"
    return _broken_jinja(seed, candidate)


class _Markup(NamedTuple):
    variables: list[str]
    kept: list[str]
    unpaired: set[str]


@functools.lru_cache(maxsize=16)  # the seed's is needed for every edit
def _markup_of(text: str) -> _Markup:
    kept = KEPT_PASSAGE.findall(text.replace("\r\n", "\n"))
    return _Markup(_written_variables(text), kept, _unpaired(text))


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

    The inputs may be many megabytes, so they are indexed in blocks, each when it is first needed.
    """

    def __init__(self, inputs: Iterable[str], seed: str = "", *, secret: bool = False) -> None:
        self._blocks, self._seed, self._is_secret = [_Block(secret)], seed, secret
        size = 0
        for text, index in {text: index for index, text in enumerate(inputs)}.items():
            if size >= _BLOCK_CHARACTERS:
                self._blocks.append(_Block(secret))
                size = 0
            self._blocks[-1].inputs[index] = text
            size += len(text)

    async def build_index(self) -> None:
        """Index the inputs ahead of a check, letting other tasks run between blocks."""
        for block in self._blocks[:-1]:
            block.index()
            await trio.lowlevel.checkpoint()

    def __call__(self, text: str) -> str | None:
        """Say what the text copies, if anything."""
        if copied := self.find(text):
            return (
                f'it copies a training example ("{copied.words}"), where a general rule is needed'
            )
        return None

    def find(self, text: str) -> Copied | None:
        """Return something that the text copies, and from which input."""
        words, indexes = _plain_words(text), [block.index() for block in self._blocks]
        sizes = set[int]().union(*(each.sizes for each in indexes))
        runs = sorted({run for size in sizes for run in _runs(words, size)})
        wanted = np.fromiter(map(hash, runs), np.int64)
        uses, sources = np.zeros_like(wanted), np.zeros_like(wanted)
        for each in reversed(indexes):
            start, end = each.hashes.searchsorted(wanted), each.hashes.searchsorted(wanted, "right")
            uses += end - start
            sources[end > start] = each.sources[start[end > start]]
        copied = np.flatnonzero(uses > 0 if self._is_secret else uses == 1)
        found = (Copied(int(sources[at]), " ".join(runs[at])) for at in copied)
        return next((each for each in found if f" {each.words} " not in self._seed_words), None)

    @functools.cached_property
    def _seed_words(self) -> str:
        return f" {' '.join(_plain_words(self._seed))} "


class _Index(NamedTuple):
    """The sorted hashes of some inputs' runs of words, the input of each, and the runs' lengths."""

    hashes: NDArray[np.int64]
    sources: NDArray[np.int32]
    sizes: set[int]


class _Block:
    def __init__(self, secret: bool) -> None:
        self.inputs: dict[int, str] = {}
        self._is_secret = secret
        self._index: _Index | None = None

    def index(self) -> _Index:
        if self._index is None:
            runs = [_runs_of_input(text, self._is_secret) for text in self.inputs.values()]
            hashes = np.fromiter(map(hash, itertools.chain(*runs)), np.int64)
            sources = np.repeat(np.array([*self.inputs], np.int32), [*map(len, runs)])
            order, sizes = hashes.argsort(kind="stable"), {len(next(iter(x))) for x in runs if x}
            self._index = _Index(hashes[order], sources[order], sizes)
        return self._index


def _plain_words(text: str) -> list[str]:
    """Return a text's words, whether it is written as prose, as a string literal or as a name."""
    return words_of(_SEPARATOR_IN_CODE.sub(" ", text))


def _runs_of_input(text: str, secret: bool) -> set[tuple[str, ...]]:
    words = _plain_words(text)
    if secret:
        telling, size = len(" ".join(words)) >= _SHORTEST_SECRET, _COPIED_WORDS
    else:
        telling = len(words) >= _SHORTEST_INPUT
        size = 2 * _COPIED_WORDS if EAST_ASIAN.search(text) else _COPIED_WORDS
    return _runs(words, min(size, len(words))) if telling else set()


def _runs(words: list[str], size: int) -> set[tuple[str, ...]]:
    return set(zip(*(words[start:] for start in range(size)), strict=False))
