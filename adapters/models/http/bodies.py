"""Reads and prepares the bodies of requests and replies, for every provider that speaks HTTP.

Claude, and GPT from 5.6 on, find a cached prefix only where it was marked, and charge extra for
writing one. So the system text is marked, which all rows share, and a row's own text is not.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from flashevolve.backend import Message, Reply

# Reads the parts of a body, in which anything may be missing or of another type.


Finish = Literal["stop", "length", "refusal"]

# The flag --max-tokens is the budget, so the bare name would mislead.
_RAISE_LIMIT = "raise max_tokens (--reply-tokens, or --reflection-reply-tokens)"


def field(value: object, *path: str | int) -> object:
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and len(value) > step else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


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
    *,
    reasoned: object,
    used_tool: object,
    refusal: object = None,
    **usage: Any,
) -> Reply:
    """Return a reply, with a note on why if it has no text. A refusal's text is left out."""
    if finish == "refusal":
        note = f"the model refused: {refusal}" if refusal else "a content filter withheld the reply"
        return Reply("", finish, note=note, filtered=not refusal, **usage)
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
    return Reply(text, finish, note=note, **usage)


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


# Fits JSON Schemas to what the hosted APIs accept.


_BOUNDS = (
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "minItems", "maxItems", "uniqueItems",
)  # fmt: skip


def is_strict(schema: Mapping[str, Any]) -> bool:
    """Return whether OpenAI can enforce it: every object has all its properties and no others."""
    return all(
        part.get("additionalProperties") is False
        and set(part.get("required", ())) == set(part.get("properties", ()))
        for part in _parts(dict(schema))
        if part.get("type") == "object" or "properties" in part
    )


def closed_and_unbounded(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return it as Anthropic takes it: objects have no other properties, and values no bounds."""
    root = copy.deepcopy(dict(schema))
    for part in _parts(root):
        for bound in _BOUNDS:
            part.pop(bound, None)
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return root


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


# Marks the part of a prompt that later requests will repeat, so that a provider caches it.


SYSTEM_ROLES = ("system", "developer")
CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}
OPENAI_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_REMEMBERED = 4096


class CacheMarks:
    """Places the marks for one model. It remembers requests, to notice a growing conversation."""

    def __init__(self) -> None:
        self._seen: dict[int, None] = {}

    def added_to(self, messages: Sequence[Message], mark: Mapping[str, Any]) -> list[Message]:
        """Return the messages with marks, unless the caller has placed some."""
        marked = list(messages)
        parts = (part for message in messages for part in parts_of(message))
        if any(mark.keys() & part.keys() for part in parts if isinstance(part, Mapping)):
            return marked
        shared = len(list(itertools.takewhile(lambda m: m.get("role") in SYSTEM_ROLES, messages)))
        for end in {shared, len(messages) if self._continues_an_earlier(messages) else 0} - {0}:
            *others, last = parts_of(messages[end - 1]) or [None]
            if isinstance(last, Mapping) and str(last.get("text")).strip():
                marked[end - 1] = {**messages[end - 1], "content": [*others, {**last, **mark}]}
        return marked

    def _continues_an_earlier(self, messages: Sequence[Message]) -> bool:
        """Return whether they add a reply and a turn to a request, so that more may follow."""
        self._seen[_fingerprint(messages)] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return len(messages) > 2 and _fingerprint(messages[:-2]) in self._seen


def parts_of(message: Message) -> list[Any]:
    """Return a message's content as a list of parts."""
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _fingerprint(messages: Sequence[Message]) -> int:
    ends = (str(message.get("content")) for message in (*messages[:1], *messages[-1:]))
    return hash((len(messages), *ends))
