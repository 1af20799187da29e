"""Reads and prepares the bodies of requests and replies, for every provider that speaks HTTP.

Claude, and GPT from 5.6 on, find a cached prefix only where it was marked, and charge extra for
writing one. So a text is marked only once it has been seen to repeat: a system text that two
different requests share, or a conversation that grows.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from flashevolve.backend import Message, Reply, ToolCall
from flashevolve.models.usage import field

Finish = Literal["stop", "length", "refusal"]

# The flag --max-tokens is the budget, so the bare name would mislead.
_RAISE_LIMIT = "raise max_tokens (--reply-tokens, or --reflection-reply-tokens)"


def count(value: object, *path: str) -> int:
    number = field(value, *path)
    return max(0, number) if type(number) is int else 0


def text_of(content: object, kind: str = "text") -> str | None:
    """Return the text in a string, a list of parts or nothing, and None for anything else."""
    if content is None:
        return ""
    if isinstance(content, list):
        parts = (field(part, "text") for part in content if field(part, "type") == kind)
        return "".join(part for part in parts if isinstance(part, str))
    return content if isinstance(content, str) else None


def reply_from(
    text: str,
    finish: Finish,
    usage: Reply,
    *,
    reasoned: object,
    used_tool: object,
    calls: object = None,
    refusal: object = None,
) -> Reply:
    """Return a reply, with a note on why if it has no text. A refusal's text is left out.

    `usage` has its counts. `calls` are the body's calls of functions, in any API's form.
    """
    # Servers have their own names for tiers, such as on_demand, so the one asked for is priced.
    extras = attrs.evolve(usage.extras, service_tier="", speed="")
    reply = attrs.evolve(usage, finish=finish, extras=extras)
    if finish == "refusal":
        note = f"the model refused: {refusal}" if refusal else "a content filter withheld the reply"
        return attrs.evolve(reply, note=note, filtered=not refusal)
    if text.strip():
        note = ""
    elif finish == "length" and reasoned:
        note = f"all tokens were spent on reasoning; {_RAISE_LIMIT} or turn thinking off"
    elif finish == "length":
        note = f"the token limit came before any text; {_RAISE_LIMIT}"
    elif used_tool:
        note = "the model called a tool instead of answering"
    else:
        note = "the model reasoned but gave no answer" if reasoned else "the model gave no text"
    made = tuple(map(_tool_call, calls)) if isinstance(calls, list) else ()
    return attrs.evolve(reply, text=text, note=note, tool_calls=made)


def _tool_call(call: object) -> ToolCall:
    function = field(call, "function") or call
    given = field(function, "arguments") or field(function, "input") or {}
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return ToolCall(str(field(function, "name")), text)


def calls_of(message: Message) -> Iterator[tuple[str, str, Any]]:
    """Yield the id, the name and the parsed arguments of each call that an earlier turn made."""
    for call in message.get("tool_calls") or ():
        yield call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


def embedded_error(body: object) -> object | None:
    """Return the error inside an HTTP 200. Routers send the status before the model answers."""
    if error := field(body, "error") or field(body, "choices", 0, "error"):
        return error
    if field(body, "object") == "error":
        return body
    if (reason := field(body, "choices", 0, "finish_reason")) in ("error", "abort"):
        return f"generation ended with finish_reason {reason!r}"
    return None


def image_url(part: object) -> str | None:
    """Return the URL of an image part. Some clients write it without the inner object."""
    url = field(part, "image_url", "url") or field(part, "image_url")
    return url if isinstance(url, str) else None


def inline_image(url: str) -> tuple[str, str] | None:
    """Return the media type and base64 data of a `data:` URL."""
    head, mark, data = url.partition(";base64,")
    return (head.removeprefix("data:"), data) if mark and head.startswith("data:") else None


def if_set(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


# Schemas


_CLAUDE_KEYWORDS = (
    "type", "title", "description", "enum", "const", "properties", "required", "items",
    "anyOf", "allOf", "$ref", "$defs", "definitions",
)  # fmt: skip
_CLAUDE_VALUES = {
    "format": (
        "date", "time", "date-time", "duration", "email", "hostname", "uri", "uuid", "ipv4", "ipv6",
    ),
    "minItems": (0, 1),
}  # fmt: skip


def is_strict(schema: Mapping[str, Any]) -> bool:
    """Return whether OpenAI can enforce it: every object has all its properties and no others."""
    return _is_object(schema) and all(
        part.get("additionalProperties") is False
        and set(part.get("required", ())) == set(part.get("properties", ()))
        for part in filter(_is_object, _parts(dict(schema)))
    )


def has_open_object(schema: Mapping[str, Any]) -> bool:
    """Return whether it has an object whose keys are the model's to choose."""
    return any(
        part.get("patternProperties")
        or (not part.get("properties") and part.get("additionalProperties") is not False)
        for part in filter(_is_object, _parts(dict(schema)))
    )


def for_claude(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a schema as Anthropic takes it. What it cannot enforce goes into the descriptions."""
    root = json.loads(json.dumps(schema))  # a copy in which no part occurs twice
    for part in _parts(root):
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        for ignored in ("additionalProperties", "$schema", "$id"):
            part.pop(ignored, None)
        moved = [
            f"{key}: {json.dumps(part.pop(key), ensure_ascii=False)}"
            for key, value in list(part.items())
            if key not in _CLAUDE_KEYWORDS and value not in _CLAUDE_VALUES.get(key, ())
        ]
        if moved:
            said = f"{part.get('description', '')}\n\n{{{', '.join(moved)}}}"
            part["description"] = said.lstrip()
        if _is_object(part):
            part["additionalProperties"] = False
    return dict(root)


def _is_object(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    return "properties" in part or "object" in (kind if isinstance(kind, list) else [kind])


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))


# Marks for the prompt cache


SYSTEM_ROLES = ("system", "developer")
CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}
OPENAI_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_REMEMBERED = 4096


class CacheMarks:
    """Places the marks for one model. It remembers recent requests, to notice what repeats."""

    def __init__(self) -> None:
        self._requests: dict[int, None] = {}
        self._first_use: dict[int, int | None] = {}  # by system text; None once it is shared

    def added_to(self, messages: Sequence[Message], mark: Mapping[str, Any]) -> list[Message]:
        """Return the messages with marks, unless the caller has placed some."""
        marked = list(messages)
        parts = (part for message in messages for part in parts_of(message))
        if any(mark.keys() & part.keys() for part in parts if isinstance(part, Mapping)):
            return marked
        system = list(itertools.takewhile(lambda m: m.get("role") in SYSTEM_ROLES, messages))
        ends = {
            len(system) if self._is_shared(system, messages) else 0,
            len(messages) if self._continues_an_earlier(messages) else 0,
        }
        for end in ends - {0}:
            *others, last = parts_of(messages[end - 1]) or [None]
            if isinstance(last, Mapping) and str(last.get("text")).strip():
                marked[end - 1] = {**messages[end - 1], "content": [*others, {**last, **mark}]}
        return marked

    def _is_shared(self, system: Sequence[Message], messages: Sequence[Message]) -> bool:
        """Return whether another request has had this system text. A retry is not another."""
        text, request = _fingerprint(system), _fingerprint(messages)
        shared = self._first_use.get(text, request) != request
        _remember(self._first_use, text, None if shared else request)
        return shared

    def _continues_an_earlier(self, messages: Sequence[Message]) -> bool:
        """Return whether they add a reply and a turn to a request, so that more may follow."""
        _remember(self._requests, _fingerprint(messages), None)
        return len(messages) > 2 and _fingerprint(messages[:-2]) in self._requests


def _remember(recent: dict[int, Any], key: int, value: object) -> None:
    recent[key] = value
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


def parts_of(message: Message) -> list[Any]:
    """Return a message's content as a list of parts."""
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _fingerprint(messages: Sequence[Message]) -> int:
    return hash(tuple(str(message.get("content")) for message in messages))
