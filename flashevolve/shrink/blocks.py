"""Divides a prompt into blocks that can be removed, and says which belong together.

A block is a sentence, a line, or a passage that makes sense only whole, such as fenced code. The
blocks form an outline: a heading has its section under it, a lead-in its list, and a line whatever
is indented below it, and an opening tag all up to its closing one. A block goes only with all that
is under it, so what is left still reads as the owner wrote it. Every byte of a block that stays is
unchanged.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from flashevolve._util.markup import fenced_blocks
from flashevolve.pool import Artifact
from flashevolve.rows.templates import is_jinja
from flashevolve.tasks.guards import KEPT_PASSAGE, broken_template

_TEMPLATE_TAG = re.compile(r"\{%[^%]*%\}|\{#[^#]*#\}|\{\{[^{}]*\}\}")
_WHOLE = (
    KEPT_PASSAGE,
    _TEMPLATE_TAG,
    re.compile(r"^([ \t]*+)[^\n]*[{\[]\r?\n(?:\1[ \t].*+\n)*+\1[}\]]", re.M),  # indented JSON
    re.compile(r"^\|.*\n\|[-:| ]+\r?$", re.M),  # the head of a table
    re.compile(r"<[A-Za-z][^<>\n]*+>[^<>\n]*+</[A-Za-z][\w-]*+>"),
    re.compile(  # a worked example
        r"^[ \t*]*+(?:Input|Question|Q|User)\**+:.*+\n(?:[ \t]*+\S.*+\n){0,40}?"
        r"[ \t*]*+(?:Answer|Output|A|Assistant)\**:.*",
        re.M,
    ),
    re.compile(r'"[^"\n]*+"|“[^”\n]*+”|\([^()\n]*+\)|`[^`\n]++`'),
    re.compile(r"\b(?:e\.g|i\.e|vs|cf|Mr|Mrs|Ms|Dr|No)\. +\S"),
    re.compile(r"^[ \t#*]*+(?:[A-Za-z]?\d{1,3}|[A-Za-z]|[IVX]++)\. +\S", re.M),  # a list's number
)
# A line that ends in mid-sentence was wrapped, if the next goes on in lower case.
_WRAPPED = re.compile(r"^(?=.{50,}([\w,;]\r?\n[ \t]*+(?![\w-]++[:.)] )[a-z]))", re.M)
_GAP = re.compile(r"\s*\n\s*|(?<=[.!?])[ \t]++(?![a-z])|(?<=[。！？।؟۔։።])[ \t]*+")
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]*+)(?: [^<>\n]*+)?(?<!/)>")
_MARKDOWN_HEADING = re.compile(r"#{1,6}(?= )")
_PLAIN_HEADING = re.compile(r"[^\n]{0,70}[^\s.!?。！？।؟۔։።,;\"”}|`>]")
_LIST_ITEM = re.compile(r"[-*+•] |\d{1,3}[.)] ")
_PLAIN_HEADING_LEVEL = 7


class Block(NamedTuple):
    """The text from `start` to `end` of a component. One that `is_protected` always stays."""

    component: str
    start: int
    end: int
    is_protected: bool


class Range(NamedTuple):
    """Neighbouring blocks, by their places in the outline."""

    first: int
    stop: int


@attrs.frozen
class PromptOutline:
    """A prompt's blocks in order. The blocks under each one run up to its entry in `ends`.

    `openers` has, for a block that closes a tag, the one that opens it. The two go together.
    """

    seed: Artifact
    blocks: Sequence[Block]
    ends: Sequence[int]
    openers: Mapping[int, int]

    @classmethod
    def of(cls, seed: Artifact, whole: Collection[str] = ()) -> PromptOutline:
        """Divide every component, but for those that are no prose and so stay `whole`."""
        blocks, ends, openers = list[Block](), list[int](), dict[int, int]()
        for name, text in seed.items():
            spans = [(0, len(text))] if name in whole else list(_spans(text))
            texts, first = [text[start:end] for start, end in spans], len(blocks)
            pairs, protected = _paired(texts)
            ends += [first + end for end in _nested(_ends(text, spans), pairs)]
            openers |= {first + closer: first + opener for opener, closer in pairs}
            is_all = len(spans) == 1
            blocks += [Block(name, *x, is_all or n in protected) for n, x in enumerate(spans)]
        return cls(seed, blocks, ends, openers)

    def removable(self, part: Range, removed: Collection[int]) -> list[int]:
        """Return the blocks of a range that could go, in addition to those already removed."""
        group, staying = set[int](), len(self.blocks)
        for place in reversed(range(part.first, max(part.stop, self.ends[part.first]))):
            if place in removed or place in self.openers:
                continue
            if place >= part.stop or self.blocks[place].is_protected or staying < self.ends[place]:
                staying = place
            else:
                group.add(place)
        return sorted(group | {closer for closer, x in self.openers.items() if x in group})

    def halves(self, part: Range) -> tuple[Range, Range]:
        """Divide a range between two of its sections, as near its middle as a blank line allows."""
        cuts = [self.ends[part.first]]
        while cuts[-1] < part.stop:
            cuts.append(self.ends[cuts[-1]])

        def rank(cut: int) -> tuple[bool, bool, int]:
            before, after = self.blocks[cut - 1 : cut + 1]
            gap = self.seed[before.component][before.end : after.start]
            is_break = before.component != after.component or gap.count("\n") > 1
            offset = abs(2 * cut - part.first - part.stop)
            return 2 * offset > part.stop - part.first, not is_break, offset

        cut = min(cuts[:-1], key=rank, default=part.first + 1)
        return Range(part.first, cut), Range(cut, part.stop)

    def size(self, places: Collection[int]) -> int:
        return sum(self.blocks[place].end - self.blocks[place].start for place in places)

    def without(self, removed: Collection[int]) -> Artifact:
        """Return the prompt without some blocks."""
        artifact = dict(self.seed)
        for name, placed in itertools.groupby(enumerate(self.blocks), lambda x: x[1].component):
            artifact[name] = _joined(self.seed[name], [(x, n not in removed) for n, x in placed])
        return artifact


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each block starts and ends, without the white space around it."""
    is_inside = bytearray(len(text) + 1)
    whole = [found.span() for pattern in _WHOLE for found in pattern.finditer(text)]
    whole += [(block.start, block.end) for block in fenced_blocks(text)]
    whole += [found.span(1) for found in _WRAPPED.finditer(text)]
    for start, end in whole:
        start = end - len(text[start:end].lstrip())  # a line may break before its indent
        end = start + len(text[start:end].rstrip())
        is_inside[start + 1 : end] = b"\x01" * (end - start - 1)
    start, last = len(text) - len(text.lstrip()), len(text.rstrip())
    for gap in _GAP.finditer(text, start, last):
        if start < gap.start() < last and not is_inside[gap.start()]:
            yield start, gap.start()
            start = gap.end()
    if start < last:
        yield start, last


def _is_protected(block: str) -> bool:
    """Say whether a block has a variable, a kept passage, or one half of some markup."""
    return bool(is_jinja(block) or broken_template(block, "") or broken_template("", block))


def _paired(texts: Sequence[str]) -> tuple[list[tuple[int, int]], set[int]]:
    """Return the pairs of blocks that open and close a tag, and the blocks that are protected."""
    opened, found = list[tuple[str, int]](), set[tuple[int, int]]()
    for place, text in enumerate(texts):
        for slash, name in _TAG.findall(text):
            if not slash:
                opened.append((name, place))
            elif alike := [n for n, (each, _) in enumerate(opened) if each == name]:
                found.add((opened[alike[-1]][1], place))
                del opened[alike[-1] :]
    apart = sorted(pair for pair in found if pair[0] != pair[1])
    halves = Counter(itertools.chain(*apart))
    pairs = [
        (opener, closer)
        for opener, closer in apart
        if halves[opener] == halves[closer] == 1
        and not _is_protected(f"{texts[opener]}\n{texts[closer]}")
    ]
    protected = {*halves, *(n for n, text in enumerate(texts) if _is_protected(text))}
    return pairs, protected.difference(*pairs)


def _nested(ends: list[int], pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Put all between two tags under the first, so that no section ends or starts halfway."""
    for opener, closer in pairs:
        ends[:opener] = [max(end, closer + 1) if end > opener else end for end in ends[:opener]]
        ends[opener:closer] = [min(end, closer) for end in ends[opener:closer]]
        ends[opener] = ends[closer] = closer + 1
    return ends


def _ends(text: str, spans: Sequence[tuple[int, int]]) -> list[int]:
    """Return, for each block, the place of the first later one that is not under it."""
    ends, lines = list(range(1, len(spans) + 1)), list(_lines(text, spans))
    above: list[_Line] = []
    for line in lines:
        while above and not above[-1].is_above(line):
            above.pop()
        above.append(line)
        for each in above:
            ends[each.places.stop - 1] = line.places.stop
            if each.level or _LIST_ITEM.match(each.text):  # its first sentence has the marker
                ends[each.places.first] = line.places.stop
    return ends


class _Line(NamedTuple):
    """The blocks that share a line. `level` is a heading's, and else 0."""

    places: Range
    text: str
    indent: int
    level: int

    def is_above(self, later: _Line) -> bool:
        if self.level or later.level:
            return bool(self.level) and not 0 < later.level <= self.level
        if later.indent != self.indent:
            return later.indent > self.indent
        if self.text.startswith("|"):
            return "\n" in self.text and later.text.startswith("|") and "\n" not in later.text
        is_lead_in = self.text.endswith((":", "：")) and not _LIST_ITEM.match(self.text)
        is_next = later.places.first == self.places.stop
        return is_lead_in and (is_next or bool(_LIST_ITEM.match(later.text)))


def _lines(text: str, spans: Sequence[tuple[int, int]]) -> Iterator[_Line]:
    edges = [0, *itertools.chain(*spans), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    starts = [place for place in range(len(spans)) if not place or "\n" in gaps[place]]
    for first, stop in itertools.pairwise([*starts, len(spans)]):
        line, indent = text[spans[first][0] : spans[stop - 1][1]], gaps[first].rpartition("\n")[2]
        is_apart = all(gaps[n].count("\n") > 1 for n in (first, stop) if n)
        level = len(marks[0]) if (marks := _MARKDOWN_HEADING.match(line)) else 0
        if is_apart and not (level or line.endswith((":", "：")) or _LIST_ITEM.match(line)):
            level = _PLAIN_HEADING_LEVEL if _PLAIN_HEADING.fullmatch(line) else 0
        yield _Line(Range(first, stop), line, len(indent), level)


def _joined(text: str, blocks: Sequence[tuple[Block, bool]]) -> str:
    """Join the blocks that stay. Between two, the widest of the breaks that were there remains."""
    parts, gaps, position = list[str](), list[str](), 0
    for block, stays in blocks:
        gaps.append(text[position : block.start])
        position = block.end
        if stays:
            breaks = [gap for gap in gaps if "\n" in gap]
            widest = max(breaks, key=lambda gap: gap.count("\n"), default="") if parts else gaps[0]
            indent = breaks[-1].rpartition("\n")[2] if breaks else gaps[0]
            parts += [widest[: widest.rfind("\n") + 1], indent, text[block.start : block.end]]
            gaps = []
    return "".join([*parts, text[position:]])
