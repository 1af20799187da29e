"""Checks what a backend returns, and estimates the usage that it does not report."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from flashevolve._util.text import count_tokens
from flashevolve.backend import Reply, Request
from flashevolve.errors import ModelUnavailable
from flashevolve.values import plain

_IMAGE_TOKENS = 1600  # about what a picture of a megapixel costs, whatever its size in bytes


def checked_reply(reply: object, request: Request) -> Reply:
    """Return a reply that the log can hold, with each missing count estimated so that caps hold."""
    if not isinstance(reply, Reply):
        raise ModelUnavailable(f"it returned a {type(reply).__name__}; it must return a Reply")
    match plain(list(attrs.astuple(reply, recurse=False))):
        case [
            str(text),
            "stop" | "length" | "refusal" as finish,
            sent,
            received,
            str(note),
            cached,
            reasoning,
            written,
            bool(filtered),
            [*adjustments],
            bool(estimated),
        ] if all(map(_is_count, (sent, received, cached, reasoning, written))):
            cached, reasoning, written = cached or 0, reasoning or 0, written or 0
            reported = sent, received
            if not sent:
                sent = max(estimated_tokens(request), cached + written)
            if not received:
                # With no text to go by, a reply that was cut off spent its limit on reasoning.
                limit = request.max_tokens if finish == "length" and not text else None
                received = limit or count_tokens(text) + reasoning
            estimated |= (sent, received or reported[1]) != reported
            details = cached, reasoning, written, filtered, tuple(map(str, adjustments))
            return Reply(text, finish, sent, received, note, *details, estimated)
    raise ModelUnavailable(f"it returned a Reply with a field of the wrong type: {reply!r}")


def estimated_tokens(request: Request) -> int:
    """Estimate the tokens in a request's prompt."""
    texts, images = [str(request.schema or "")], 0
    texts += [each for each in (request.extra or {}).values() if isinstance(each, str)]
    for message in request.messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, Mapping) and "image_url" in part:
                images += 1
            else:
                texts.append(str(part.get("text", part) if isinstance(part, Mapping) else part))
    return count_tokens("".join(texts)) + images * _IMAGE_TOKENS


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and value >= 0)
