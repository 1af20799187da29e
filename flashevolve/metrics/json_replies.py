"""Finds the JSON in a reply, amid prose and fences.

A reply that is being scored is read strictly, since broken JSON is a fault of the candidate. One
that answers a question of ours, such as a judge's verdict, is repaired where it can be.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import json_repair

from flashevolve._util.markup import without_reasoning
from flashevolve.values import Json

NO_JSON: Any = object()

_OPENING = re.compile(r"""\{\s*+["'}]|\[\s*+(?:[\[\]{"\d-]|true|false|null)""")
_LOOSE_OPENING = re.compile(r"""\{\s*(?:["'“]|\w+\s*:|//|/\*)""")
_BRACKET_OR_STRING = re.compile(r'[{}\[\]]|"(?:[^"\\\n]|\\.)*+"')
# Models break lines inside strings. Such a string is known by what follows its closing quote.
_BRACE_OR_STRING = re.compile(r'[{}]|"(?:[^"\\\n]|\\.)*+"|"(?:[^"\\]|\\.)*+"(?=\s*+[,}\]])')
_MAX_OBJECTS = 200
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
    objects = objects_in(without_reasoning(text))
    found = [each for each in objects if not keys or any(key in each for key in keys)]
    return found[-1] if found else None


def objects_in(text: str) -> list[dict[str, Any]]:
    """Return the top-level JSON objects in a text, in order, repaired as by `read_object`."""
    decoder, found = json.JSONDecoder(strict=False), []
    for span in itertools.islice(_spans(text, _LOOSE_OPENING, _BRACE_OR_STRING), _MAX_OBJECTS):
        try:
            found.append(decoder.decode(span))
        except (ValueError, RecursionError):
            found += _repaired(span)
    return found


def parsed(text: str) -> Json:
    """Return the value that a whole text is in JSON, or else `NO_JSON`."""
    try:
        return json.loads(text, parse_constant=int)  # NaN is not JSON, and `int` refuses it
    except (ValueError, RecursionError):
        return NO_JSON


def values_in(text: str) -> list[Json]:
    """Return the top-level objects and lists in a text that are valid JSON, in order."""
    values = map(parsed, _spans(text, _OPENING, _BRACKET_OR_STRING))
    return [value for value in values if value is not NO_JSON]


def json_in(reply: str) -> Json:
    """Return a reply's JSON, or else `NO_JSON`. Nothing is repaired.

    Amid prose or fences it is the last object, or list of objects, or else the last list.
    """
    if (whole := parsed(reply)) is not NO_JSON:
        return whole
    found = values_in(reply)
    objects = [v for v in found if isinstance(v, dict) or any(isinstance(x, dict) for x in v)]
    return (objects or found or [NO_JSON])[-1]


def _spans(text: str, opening: re.Pattern[str], tokens: re.Pattern[str]) -> Iterator[str]:
    """Yield each stretch from an opening bracket to its closing one, or else to the end."""
    end = 0
    while found := opening.search(text, end):
        depth, end = 0, len(text)
        for token in tokens.finditer(text, found.start()):
            depth += (token[0] in "{[") - (token[0] in "}]")
            if not depth:
                end = token.end()
                break
        yield text[found.start() : end]


def _repaired(text: str) -> Iterator[dict[str, Any]]:
    if len(text) > _MAX_REPAIRED:
        return
    with contextlib.suppress(ValueError, RecursionError):
        value = json_repair.loads(text)
        values = value if isinstance(value, list) else [value]
        yield from (each for each in values if isinstance(each, dict))
