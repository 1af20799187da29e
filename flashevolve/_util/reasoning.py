"""Separates a model's answer from the reasoning that it wrote into the same text.

A tag inside a fenced block, a JSON value or a sentence stays, since a prompt or a program may well
talk about such tags. Everything here takes linear time.
"""

from __future__ import annotations

import bisect
import json
import re
from typing import NamedTuple

from flashevolve._util.fences import fenced_blocks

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
