"""Reads the usage that a server reports, and estimates what a backend leaves out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import attrs

from flashevolve._util.text import count_tokens
from flashevolve.backend import Extras, Reply, Request, ToolCall
from flashevolve.errors import ModelUnavailable
from flashevolve.values import Json, plain

_IMAGE_TOKENS = 1600  # about what a picture of a megapixel costs, whatever its size in bytes
_UNPRICED_TOOLS = ("code_interpreter_call", "image_generation_call")


def usage_in(body: Json) -> Reply:
    """Return a reply with no text, and all the usage in a response of OpenAI's or Anthropic's."""
    usage = field(body, "usage")
    # Anthropic's totals leave out the steps, such as a compaction, that are not the message's own.
    steps = [usage, *(x for x in _listed(usage, "iterations") if field(x, "type") != "message")]

    def total(*paths: str) -> int:
        counts = (field(step, *path.split(".")) for step in steps for path in paths)
        return sum(count for count in counts if type(count) is int and count > 0)

    is_chat = total("prompt_tokens", "completion_tokens") > 0
    into = "prompt_tokens" if is_chat else "input_tokens"
    out = "completion_tokens" if is_chat else "output_tokens"
    sent, received = total(into), total(out)
    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    if not is_chat:  # Anthropic counts these apart. A gateway that adds them has them in its total.
        sent += read + written
    elif sent:  # xAI and Gemini count reasoning only in the total
        received = max(received, total("total_tokens") - sent)
    else:
        sent = max(0, total("total_tokens") - received)
    tools = Counter(str(field(each, "type")) for each in _listed(body, "output"))
    extras = Extras(
        service_tier=str(field(body, "service_tier") or field(usage, "service_tier") or ""),
        speed=str(field(usage, "speed") or ""),
        hour_cache_write_tokens=total("cache_creation.ephemeral_1h_input_tokens"),
        web_searches=total("server_tool_use.web_search_requests") + tools["web_search_call"],
        file_searches=tools["file_search_call"],
        other_tool=next((name for name in _UNPRICED_TOOLS if tools[name]), ""),
    )
    return Reply(
        "",
        prompt_tokens=sent,
        completion_tokens=received,
        cached_tokens=total(f"{into}_details.cached_tokens") or (0 if is_chat else read),
        cache_write_tokens=total(f"{into}_details.cache_write_tokens") or written,
        reasoning_tokens=total(*(f"{out}_details.{x}_tokens" for x in ("reasoning", "thinking"))),
        extras=extras,
    )


def field(value: object, *path: str | int) -> object:
    """Follow keys and positions into a body, where anything may be missing or of another type."""
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and len(value) > step else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _listed(value: Json, name: str) -> list[Json]:
    return found if isinstance(found := field(value, name), list) else []


def checked_reply(reply: object, request: Request) -> Reply:
    """Return a reply that the log can hold, with each missing count estimated so that caps hold."""
    if not isinstance(reply, Reply):
        raise ModelUnavailable(f"it returned a {type(reply).__name__}; it must return a Reply")
    *fields, extras, calls = attrs.astuple(reply, recurse=False)
    are_calls = isinstance(calls, tuple | list) and all(map(_is_call, calls))
    match plain(fields) if isinstance(extras, Extras) and are_calls else None:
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
                written_out = "".join([text, *(x.name + x.arguments for x in calls)])
                received = limit or count_tokens(written_out) + reasoning
            estimated |= (sent, received or reported[1]) != reported
            details = cached, reasoning, written, filtered, tuple(map(str, adjustments))
            return Reply(text, finish, sent, received, note, *details, estimated, extras, (*calls,))
    raise ModelUnavailable(f"it returned a Reply with a field of the wrong type: {reply!r}")


def estimated_tokens(request: Request) -> int:
    """Estimate the tokens in a request's prompt."""
    texts, images = [str(request.schema or ""), *map(str, request.tools)], 0
    texts += [each for each in (request.extra or {}).values() if isinstance(each, str)]
    for message in request.messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, Mapping) and "image_url" in part:
                images += 1
            else:
                texts.append(str(part.get("text", part) if isinstance(part, Mapping) else part))
    return count_tokens("".join(texts)) + images * _IMAGE_TOKENS


def _is_call(call: object) -> bool:
    return isinstance(call, ToolCall) and type(call.name) is type(call.arguments) is str


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and value >= 0)
