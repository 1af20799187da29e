"""Asks models for JSON, and reads it however untidily it comes."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import json_repair

from flashevolve._util.reasoning import without_reasoning

_OPENING = re.compile(r"""\{\s*(?:["'“]|\w+\s*:|//|/\*)""")
_BRACE_OR_STRING = re.compile(r'[{}]|"(?:[^"\\\n]|\\.)*+"')
_MAX_TRIES = 200
_MAX_REPAIRED = 40_000  # characters; repair is slow, and runs on the event loop


def object_schema(**properties: Any) -> dict[str, Any]:
    """Make a JSON Schema in OpenAI's strict form: every key required, and no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def read_object(text: str, *keys: str) -> dict[str, Any] | None:
    """Return the reply's last JSON object that has one of these keys, or any if none is named.

    Fences, prose and reasoning around it are ignored, and slips such as a trailing comma or single
    quotes are mended. So is a missing end: check the reply's `finish` where that would matter.
    """
    found = [each for each in read_objects(text) if not keys or any(key in each for key in keys)]
    return found[-1] if found else None


def read_objects(text: str) -> list[dict[str, Any]]:
    """Return every top-level JSON object after a reply's reasoning, read as by `read_object`."""
    return objects_in(without_reasoning(text))


def objects_in(text: str) -> list[dict[str, Any]]:
    """Return every top-level JSON object in a text, in order. Old runs replay through this."""
    decoder, found, position = json.JSONDecoder(strict=False), [], 0
    for _ in range(_MAX_TRIES):
        if not (opening := _OPENING.search(text, position)):
            break
        try:
            value, position = decoder.raw_decode(text, opening.start())
            found.append(value)
        except (ValueError, RecursionError):
            position = _end_of(text, opening.start())
            found += _repaired(text[opening.start() : position])
    return found


def _end_of(text: str, start: int) -> int:
    """Find where the brace at `start` is closed, or else the end of the text."""
    depth = 0
    for token in _BRACE_OR_STRING.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    return len(text)


def _repaired(text: str) -> Iterator[dict[str, Any]]:
    if len(text) > _MAX_REPAIRED:
        return
    with contextlib.suppress(ValueError, RecursionError):
        value = json_repair.loads(text)
        values = value if isinstance(value, list) else [value]
        yield from (each for each in values if isinstance(each, dict))
