"""Reads the body of a chat completion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from flashevolve.backend import Reply


def embedded_error(body: object) -> object | None:
    """The error inside an HTTP 200. Routers send the status before the model has answered."""
    choice = _first_choice(body)
    if error := _field(body, "error") or _field(choice, "error"):
        return error
    if _field(body, "object") == "error":
        return body
    if (reason := _field(choice, "finish_reason")) in ("error", "abort"):
        return f"generation ended with finish_reason {reason!r}"
    return None


def read_reply(body: object) -> Reply | None:
    """The reply in `body`, or None if it is not a chat completion."""
    choice = _first_choice(body)
    reason = _field(choice, "finish_reason")
    message = _field(choice, "message")
    if message is None and reason == "content_filter":
        message = {}
    if not isinstance(message, dict) or (text := _text(message.get("content"))) is None:
        return None
    finish = _finish(reason, message)
    if finish == "refusal":
        text = ""
    usage = _field(body, "usage")
    return Reply(
        text,
        finish,
        prompt_tokens=_count(usage, "prompt_tokens"),
        completion_tokens=_count(usage, "completion_tokens"),
        note="" if text.strip() else _why_empty(finish, message, usage),
    )


def _text(content: object) -> str | None:
    if content is None:
        return ""
    if isinstance(content, list):
        parts = (_field(part, "text") for part in content if _field(part, "type") == "text")
        return "".join(part for part in parts if isinstance(part, str))
    return content if isinstance(content, str) else None


def _finish(reason: object, message: Mapping[str, Any]) -> Literal["stop", "length", "refusal"]:
    if message.get("refusal") or reason in ("content_filter", "refusal"):
        return "refusal"
    return "length" if reason in ("length", "max_tokens", "model_length") else "stop"


def _why_empty(finish: str, message: Mapping[str, Any], usage: object) -> str:
    if refusal := message.get("refusal"):
        return f"the model refused: {refusal}"
    if finish == "refusal":
        return "a content filter withheld the reply"
    reasoned = (
        message.get("reasoning")
        or message.get("reasoning_content")
        or _count(_field(usage, "completion_tokens_details"), "reasoning_tokens")
    )
    if finish == "length" and reasoned:
        return "all tokens were spent on reasoning; raise max_tokens or turn thinking off"
    if finish == "length":
        return "the token limit came before any text; raise max_tokens"
    if message.get("tool_calls"):
        return "the model called a tool instead of answering"
    return "the model reasoned but gave no answer" if reasoned else "the model gave no text"


def _first_choice(body: object) -> object:
    choices = _field(body, "choices")
    return choices[0] if isinstance(choices, list) and choices else None


def _field(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _count(value: object, key: str) -> int:
    count = _field(value, key)
    return max(0, count) if isinstance(count, int) else 0
