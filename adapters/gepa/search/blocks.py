"""Splits a prompt into the blocks that may be added, changed or removed one at a time.

A block is a heading, a list item or a line of prose. A table, a code block, an example, a list of
labels, front matter and a kept passage are each one block, so that no edit can break them up.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import attrs
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from flashevolve.tasks.guards import KEPT_PASSAGE

Kind: TypeAlias = Literal["heading", "closing", "item", "line", "whole"]

ITEM_MARKER = re.compile(r"([ \t]*)(?:(\d{1,9})([.)])|([-*+•]))[ \t]+")

# Prompts are often indented, and use tags as headings, so neither may swallow what follows it.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["code", "inline"])
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---[ \t]*$", re.S | re.M)
_TAGGED_EXAMPLE = re.compile(r"^[ \t]*<(example[\w-]*(?<!s))\b[^>\n]*>.*?</\1>", re.S | re.M | re.I)
_OPENING_TAG = re.compile(r"\s*<([A-Za-z][\w-]*)(?: [^<>]*)?>\s*")
_BOLD_LINE = re.compile(r"\*\*[^*]{1,80}\*\*:?\s*")
_EXAMPLE_HEADING = re.compile(r"\W*(?:\w+ )?examples?\b[^.]{0,40}", re.I)
_EXAMPLE_START = re.compile(r"\W*(?:example|input|q|question|user|customer)\b[^:\n]{0,12}:", re.I)
_EXAMPLE_END = re.compile(
    r"\W*(?:output|a|answer|response|expected|assistant)\b[^:\n]{0,12}:", re.I
)
_SENTENCE_END = re.compile(r"[.!?。！？:：][\"'”’)*`]*\s*$")
_WRAPPED_LINE, _LABEL_WORDS, _LEAST_LABELS = 60, 4, 3
_BOLD_LEVEL, _LEAD_IN_LEVEL, _ITEM_LEVEL = 7, 8, 9


@attrs.frozen
class Block:
    """A piece of a prompt. `parent` is the position of the heading or item that it is under.

    `blank_lines` come before it. A `closing` block is the end tag of its parent.
    """

    text: str
    kind: Kind
    parent: int | None = None
    blank_lines: int = 0


@attrs.define
class _Span:
    """Lines from `start` up to `end`. A heading's `level` is 0 for a tag."""

    start: int
    end: int
    kind: Kind
    level: int = 0


@functools.lru_cache(maxsize=256)
def split_blocks(text: str) -> tuple[Block, ...]:
    """Return a prompt's blocks in order."""
    text = text.replace("\r\n", "\n")
    lines = text.split("\n")
    spans = _joined_examples(lines, _with_lead_ins(lines, list(_spans(text, lines))))
    blocks: list[Block] = []
    above: list[int] = []  # the positions of the headings and items that are still open
    for position, span in enumerate(spans):
        blank_lines = span.start - (spans[position - 1].end if position else span.start)
        while above and _ends(spans[above[-1]], span, spans[position - 1]):
            above.pop()
        own = "\n".join(lines[span.start : span.end])
        blocks.append(Block(own, span.kind, above[-1] if above else None, blank_lines))
        if span.kind == "closing" and above:
            above.pop()
        elif span.kind in ("heading", "item"):
            above.append(position)
    return tuple(blocks)


def _ends(opened: _Span, span: _Span, previous: _Span) -> bool:
    """Say whether `span` is past the end of an open heading or item."""
    if not opened.level:
        return False
    if span.kind == "closing":
        return True
    if span.kind in ("heading", "item"):
        return span.level <= opened.level
    if opened.level == _LEAD_IN_LEVEL:
        return previous is not opened and (previous.kind == "item" or previous.end < span.start)
    return opened.level >= _ITEM_LEVEL


def _spans(text: str, lines: Sequence[str]) -> Iterator[_Span]:
    known = _markdown_spans(text, lines)
    tags: list[str] = []
    last: _Span | None = None
    for number, line in enumerate(lines):
        if not line.strip() or (last and number < last.end):
            continue
        span = known.get(number) or _line_span(line, number, tags, text)
        if last and _continues(lines, last, span):
            last.end = span.end
            continue
        if last:
            yield last
        last = span
    if last:
        yield last


def _line_span(line: str, number: int, tags: list[str], text: str) -> _Span:
    if tags and line.strip() == f"</{tags[-1]}>":
        tags.pop()
        return _Span(number, number + 1, "closing")
    if (tag := _OPENING_TAG.fullmatch(line)) and f"</{tag[1]}>" in text:
        tags.append(tag[1])
        return _Span(number, number + 1, "heading")
    if marker := ITEM_MARKER.match(line):
        return _Span(number, number + 1, "item", _ITEM_LEVEL + len(marker[1].expandtabs(4)))
    if _BOLD_LINE.fullmatch(line):
        return _Span(number, number + 1, "heading", _BOLD_LEVEL)
    return _Span(number, number + 1, "line")


def _continues(lines: Sequence[str], last: _Span, span: _Span) -> bool:
    """Say whether a span is the rest of an item, or of a sentence that was wrapped."""
    line, before = lines[span.start], lines[last.end - 1]
    if last.kind == "item" and span.kind in ("line", "whole"):
        indent = len(line) - len(line.lstrip())
        if indent > last.level - _ITEM_LEVEL:
            return True
    if span.kind != "line" or last.kind not in ("line", "item") or last.end < span.start:
        return False
    if _SENTENCE_END.search(before):
        return False
    return len(before) >= _WRAPPED_LINE or line.lstrip()[0].islower()


def _markdown_spans(text: str, lines: Sequence[str]) -> dict[int, _Span]:
    """Find the headings, and what must stay whole, by their first lines."""
    whole = [
        (text.count("\n", 0, found.start()), text.count("\n", 0, found.end()) + 1)
        for pattern in (_FRONT_MATTER, KEPT_PASSAGE, _TAGGED_EXAMPLE)
        for found in pattern.finditer(text)
    ]
    spans: dict[int, _Span] = {}
    for node in SyntaxTreeNode(_MARKDOWN.parse(text.replace("\r", " "))).walk(include_self=False):
        if node.map is None:
            continue
        start, end = node.map
        while end > start + 1 and not lines[end - 1].strip():
            end -= 1
        if node.type == "heading":
            spans[start] = _Span(start, end, "heading", int(node.tag[1]))
        elif node.type in ("fence", "table", "blockquote"):
            whole.append((start, end))
        elif node.type.endswith("_list") and (labels := _count_labels(lines[start:end])):
            whole.append((start, start + labels))
    last: _Span | None = None
    for start, end in sorted(whole):
        if last and start < last.end:
            last.end = max(last.end, end)
        else:
            last = spans[start] = _Span(start, end, "whole")
    return spans


def _count_labels(lines: Sequence[str]) -> int:
    """Return the number of items if they are names, such as the allowed answers, and else 0."""
    markers = list(itertools.takewhile(bool, map(ITEM_MARKER.match, lines)))
    names = [marker.string[marker.end() :] for marker in markers if marker]
    short = all(
        len(name.split()) <= _LABEL_WORDS and not _SENTENCE_END.search(name) for name in names
    )
    return len(names) if short and len(names) >= _LEAST_LABELS else 0


def _with_lead_ins(lines: Sequence[str], spans: list[_Span]) -> list[_Span]:
    """Make a line that introduces a list its heading, and join one to a block that it opens."""
    kept: list[_Span] = []
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        last_line = lines[span.end - 1]
        announces = last_line.rstrip(" *").endswith((":", "："))
        if span.kind == "line" and following:
            names_a_list = len(last_line) < _WRAPPED_LINE and not _SENTENCE_END.search(last_line)
            if following.kind == "item" and (announces or names_a_list):
                span.kind, span.level = "heading", _LEAD_IN_LEVEL
            elif announces and following.kind in ("line", "whole"):
                following.start, following.kind = span.start, "whole"
                continue
        kept.append(span)
    return kept


def _joined_examples(lines: Sequence[str], spans: list[_Span]) -> list[_Span]:
    """Join an example's input to its output, and all that is under an example's heading."""
    kept: list[_Span] = []
    for span in spans:
        if kept and span.kind != "closing" and _is_rest_of_example(lines, kept, span):
            kept[-1].end, kept[-1].kind = span.end, "whole"
        else:
            kept.append(span)
    return kept


def _is_rest_of_example(lines: Sequence[str], kept: Sequence[_Span], span: _Span) -> bool:
    last = kept[-1]
    if last.kind in ("heading", "closing") or span.kind == "heading":
        return False
    if _EXAMPLE_START.match(lines[last.start]) and _EXAMPLE_END.match(lines[span.start]):
        return True
    heading = kept[-2] if len(kept) > 1 else None
    if heading is None or heading.kind != "heading" or not 0 < heading.level < _LEAD_IN_LEVEL:
        return False
    starts_another = span.kind == "item" or _EXAMPLE_START.match(lines[span.start])
    return bool(_EXAMPLE_HEADING.fullmatch(lines[heading.start])) and not starts_another
