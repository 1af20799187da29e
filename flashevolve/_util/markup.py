"""Reads the markup in a model's reply: its fenced blocks, and the tags around its reasoning.

A Markdown parser would not do, because models break its rules in the same few ways. They nest
fences of one length, open a fence at the end of a sentence, close one at the end of a line of text,
and write whole blocks on one line. So a fence with a label always opens an inner block, and a bare
one closes the innermost.

A reasoning tag inside a fenced block, a JSON value or a sentence stays, since a prompt or a program
may well talk about such tags.

Reading takes linear time. Only the standard library is used, since exported harnesses hold a copy.
"""

from __future__ import annotations

import bisect
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Fences


_ALONE = re.compile(r"([ \t]*+)(`{3,}+|~{3,}+)([^`]*+)")
_AFTER_TEXT = re.compile(r"([^`]*+)(`{3,}+)([\w+#-]*+)\s*+")
_INLINE = re.compile(r"([^`]*+)(`{3,}+)(.+)")
_END_OF_LEAD_IN = re.compile(r"(?::|\w[>\]])\Z")  # a colon, or a tag such as </think>
_CODE_INDENT = 4  # a fence that is indented this much further is part of the block's text


class Fence(NamedTuple):
    """A line that may open or close a block. `before` is any text in front of the marker."""

    marker: str
    info: str
    indent: str = ""
    before: str = ""


class FencedBlock(NamedTuple):
    """A block's text, and the span of the reply that it takes with its fences.

    `info` is what follows the opening marker. An `inline` block is all on one line, and has none.
    """

    info: str
    text: str
    start: int
    end: int
    closed: bool = True
    inline: bool = False


OpensInner = Callable[[Sequence[str], int, Fence], bool]
"""Says whether the bare fence on a line opens an inner block, given the outer block's fence."""


def fenced_blocks(text: str, opens_inner: OpensInner | None = None) -> list[FencedBlock]:
    """Return a text's outermost blocks. Only the last can be unclosed."""
    lines = text.split("\n")
    starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
    blocks, at = [], 0
    while at < len(lines):
        if inline := _inline_block(lines[at], starts[at]):
            blocks.append(inline)
        elif fence := opening_fence(lines[at]):
            start, last = (
                starts[at] + len(fence.before),
                _closing_line(lines, at, fence, opens_inner),
            )
            body = "\n".join(line.removeprefix(fence.indent) for line in lines[at + 1 : last])
            if last < len(lines):
                blocks.append(FencedBlock(fence.info, body, start, starts[last + 1] - 1))
            else:
                blocks.append(_last_block(text, start, fence, body))
            at = last
        at += 1
    return blocks


def unfence(text: str) -> str:
    """Drop the fences around a whole file that was pasted from a chat. Line numbers stay."""
    first, newline, rest = text.partition("\n")
    fence = fence_on(first)
    if not (newline and fence and re.fullmatch(r"`+\w*", first.rstrip())):
        return text
    return newline + rest.rstrip().removesuffix(fence.marker)


def fence_on(line: str) -> Fence | None:
    """Return the fence that a line consists of, if it does."""
    match = _ALONE.fullmatch(line)
    return Fence(match[2], match[3].strip(), match[1]) if match else None


def opening_fence(line: str) -> Fence | None:
    """Return the fence with which a line opens a block, alone or after a lead-in."""
    match = _AFTER_TEXT.fullmatch(line)
    if match and _END_OF_LEAD_IN.search(match[1].rstrip(" *")[-2:]):
        return Fence(match[2], match[3], before=match[1])
    return fence_on(line)


def _inline_block(line: str, offset: int) -> FencedBlock | None:
    match = _INLINE.fullmatch(line)
    if not match:
        return None
    text, marker, after = match[3].rpartition("```")
    if not marker:
        return None
    text = text.rstrip("`") if len(match[2]) > 3 else text
    start, end = offset + match.start(2), offset + len(line) - len(after)
    return FencedBlock("", text, start, end, inline=True)


def _closing_line(
    lines: Sequence[str], start: int, outer: Fence, opens_inner: OpensInner | None
) -> int:
    """Return the index of the line that closes `outer`, or `len(lines)`."""
    depth = 1
    for at in range(start + 1, len(lines)):
        fence = fence_on(lines[at])
        if not fence or not fence.marker.startswith(outer.marker):
            continue
        if len(fence.indent) >= len(outer.indent) + _CODE_INDENT:
            continue
        if fence.info or (depth == 1 and opens_inner and opens_inner(lines, at, outer)):
            depth += 1
        elif (depth := depth - 1) == 0:
            return at
    return len(lines)


def _last_block(text: str, start: int, fence: Fence, body: str) -> FencedBlock:
    """Return a block that no line closes. Its one other fence may be indented, or follow text."""
    inside, marker, after = f"{fence.info}\n{body}".partition(fence.marker)
    before = inside.rpartition("\n")[2]
    may_open = before.strip() and before[-1].isspace()  # as in "Like this: ```"
    if marker and marker not in after and not may_open and after[:1] in ("", "\n"):
        end = text.rindex(marker) + len(marker)
        info, _, body = inside.rstrip().partition("\n")
        return FencedBlock(info, body, start, end)
    return FencedBlock(fence.info, body, start, len(text), closed=False)


# Reasoning


_CLOSING_OF = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
}
# These also serve as ordinary markup, so they are reasoning only at the start of a reply.
_LEADING_CLOSING_OF = {**_CLOSING_OF, "<thought>": "</thought>", "<reasoning>": "</reasoning>"}

_FLAGS = re.IGNORECASE | re.ASCII
_LEADING = re.compile(rf"[\s\ufeff]*+({'|'.join(map(re.escape, _LEADING_CLOSING_OF))})", _FLAGS)
_TAG = re.compile("|".join(map(re.escape, [*_CLOSING_OF, *_CLOSING_OF.values()])), _FLAGS)
_GOES_ON_AS_A_SENTENCE = re.compile(r"""[`'"](?!``)|[.,;:)]| [a-z]""")

# gpt-oss writes channels. A server that skips special tokens leaves only their names.
_CHANNELS = re.compile(r"\s*+(?:(?:<\|start\|>)?assistant)?<\|channel\|>|\s*+analysis(?=[A-Z<])")
_FINAL_CHANNEL = re.compile(r"<\|channel\|>final[^\n]{0,40}?<\|message\|>|(?<!\s)assistantfinal")
_END_OF_CHANNEL = re.compile(r"<\|(?:return|end)\|>\s*\Z")


class Separated(NamedTuple):
    """A reply's answer. `unfinished` means that the reply ended while the model was reasoning."""

    answer: str
    unfinished: bool = False


def without_reasoning(text: str) -> str:
    """Return a reply without its reasoning. A reply that has none comes back unchanged."""
    return separate_reasoning(text).answer


def separate_reasoning(text: str) -> Separated:
    """Return a reply without its reasoning, and whether it was cut off while reasoning."""
    # Most replies have no marker, and `in` finds that out far sooner than a pattern does.
    final = _FINAL_CHANNEL.search(text) if "final" in text else None
    if _CHANNELS.match(text) or (final and _ends_channels(text, final)):
        if final is None:
            return Separated("", unfinished=True)
        return Separated(_END_OF_CHANNEL.sub("", text[final.end() :]).strip())
    start = 0
    while opening := _LEADING.match(text, start):
        closing = re.compile(re.escape(_LEADING_CLOSING_OF[opening[1].lower()]), _FLAGS)
        if not (end := closing.search(text, opening.end())):
            return Separated("", unfinished=True)
        start = end.end()
    answer, unfinished = _without_inner_blocks(text[start:], may_be_open=not start)
    return Separated(text if answer == text else answer.strip(), unfinished)


def _ends_channels(text: str, final: re.Match[str]) -> bool:
    """Say whether a final channel is real, where the template opened the first one itself."""
    before = text[: final.start()]
    return text.startswith("analysis") or before.endswith("<|end|><|start|>assistant")


def _without_inner_blocks(text: str, *, may_be_open: bool) -> Separated:
    """Drop the blocks that follow other text, or that the chat template opened in the prompt."""
    kept: list[str] = []
    start, opening = 0, None
    for tag in _unquoted_tags(text):
        mentioned = _GOES_ON_AS_A_SENTENCE.match(text, tag.end()) is not None
        if tag[0].lower() in _CLOSING_OF:
            may_be_open = False
            if opening is None and (_starts_line(tag) or not mentioned):
                opening = tag
        elif opening and _CLOSING_OF[opening[0].lower()] == tag[0].lower():
            if _starts_line(opening) or not mentioned:
                kept.append(text[start : opening.start()])
                start = tag.end()
            opening = None
        elif may_be_open and not mentioned:
            start, may_be_open = tag.end(), False
    if opening and (_starts_line(opening) or opening.end() < len(text.rstrip())):
        return Separated("".join([*kept, text[start : opening.start()]]), unfinished=True)
    return Separated("".join([*kept, text[start:]]))


def _starts_line(tag: re.Match[str]) -> bool:
    return tag.string[max(0, tag.start() - 1) : tag.start()] in ("", "\n")


def _unquoted_tags(text: str) -> list[re.Match[str]]:
    """Find the tags that are in neither a fenced block nor a JSON value that opens the text."""
    tags = list(_TAG.finditer(text))
    if not tags:
        return tags
    edges, data_ends = _fence_edges(text), _end_of_json(text)
    return [
        tag
        for tag in tags
        if tag.start() >= data_ends and not bisect.bisect(edges, tag.start()) % 2
    ]


def _fence_edges(text: str) -> list[int]:
    """List where fenced blocks start and end. If one stays open, none can be trusted."""
    blocks = fenced_blocks(text)
    if blocks and not blocks[-1].closed:
        return []
    return [edge for block in blocks for edge in (block.start, block.end)]


def _end_of_json(text: str) -> int:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text.lstrip()))[1]
    except (ValueError, RecursionError):
        return 0
