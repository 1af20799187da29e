"""Lists the routes that the endpoint serves, and translates for each API.

A request is put in the form that is logged, and a whole reply into the server-sent events in which
its API would have streamed it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from flashevolve.backend import Request
from flashevolve.effects import model_request
from flashevolve.values import Json

Event = dict[str, Json]

_CALL_INPUTS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
"""For each kind of tool call, the field that is streamed and the name of its events."""


def chat_stream(reply: Json, asked: Json) -> str:
    """Return a chat completion, or a legacy one, as chunks."""
    head = {key: value for key, value in reply.items() if key not in ("choices", "usage")}
    chunks = []
    for index, choice in enumerate(reply["choices"]):
        if "message" not in choice:
            chunks.append({**head, "choices": [choice]})
            continue
        head["object"], delta = "chat.completion.chunk", dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": n} for n, call in enumerate(calls)]
        first = {"delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        last: Event = {"delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        chunks += [{**head, "choices": [{"index": index, **part}]} for part in (first, last)]
    if (asked.get("stream_options") or {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": reply.get("usage")})
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def responses_stream(reply: Json, asked: Json) -> str:
    """Return a reply of the Responses API as events."""
    begun: Event = {**reply, "status": "in_progress", "output": [], "usage": None}
    events: list[Event] = [
        {"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")
    ]
    for index, item in enumerate(reply["output"]):
        events += [{**event, "output_index": index} for event in _item_events(item)]
    ending = reply["status"] if reply.get("status") in ("incomplete", "failed") else "completed"
    events.append({"type": f"response.{ending}", "response": reply})
    return _named({**event, "sequence_number": number} for number, event in enumerate(events))


def _item_events(item: Json) -> Iterator[Event]:
    inner: list[Event] = []
    empty: Json = {"status": "in_progress"} if "status" in item else {}
    if item["type"] in _CALL_INPUTS:
        field, name = _CALL_INPUTS[item["type"]]
        empty[field] = ""
        inner.append({"type": f"{name}.delta", "delta": item[field]})
        inner.append({"type": f"{name}.done", field: item[field], "name": item["name"]})
    elif item["type"] in ("message", "reasoning"):
        for field in filter(item.get, ("summary", "content")):
            empty[field] = []
            for index, part in enumerate(item[field]):
                inner += [{**event, f"{field}_index": index} for event in _part_events(part)]
    yield {"type": "response.output_item.added", "item": {**item, **empty}}
    yield from ({**event, "item_id": item.get("id")} for event in inner)
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json) -> Iterator[Event]:
    kind, holder = part["type"], "content_part"
    if kind == "summary_text":
        kind, holder = "reasoning_summary_text", "reasoning_summary_part"
    field = "refusal" if kind == "refusal" else "text"
    more = {"logprobs": part.get("logprobs") or []} if kind == "output_text" else {}
    yield {"type": f"response.{holder}.added", "part": {**part, field: ""}}
    yield {"type": f"response.{kind}.delta", "delta": part.get(field, ""), **more}
    yield {"type": f"response.{kind}.done", field: part.get(field, ""), **more}
    yield {"type": f"response.{holder}.done", "part": part}


def messages_stream(reply: Json, asked: Json) -> str:
    """Return a reply of Anthropic's Messages API as events."""
    ending = {key: value for key, value in reply.items() if key.startswith("stop_")}
    usage = reply.get("usage") or {"input_tokens": 0, "output_tokens": 0}
    begun = {
        **reply,
        **dict.fromkeys(ending),
        "content": [],
        "usage": {**usage, "output_tokens": 0},
    }
    events: list[Event] = [{"type": "message_start", "message": begun}]
    for index, block in enumerate(reply["content"]):
        empty, deltas = _block_deltas(block)
        events += [
            {"type": "content_block_start", "index": index, "content_block": {**block, **empty}},
            *({"type": "content_block_delta", "index": index, "delta": each} for each in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return _named(events)


def _block_deltas(block: Json) -> tuple[Json, list[Event]]:
    """Return the fields that start empty, and the deltas that fill them. Other blocks go whole."""
    match block:
        case {"type": "text", "text": text}:
            cited = [
                {"type": "citations_delta", "citation": x} for x in block.get("citations") or ()
            ]
            empty = {"text": "", **({"citations": []} if cited else {})}
            return empty, [*cited, {"type": "text_delta", "text": text}]
        case {"type": "thinking", "thinking": thinking}:
            return {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": thinking},
                {"type": "signature_delta", "signature": block.get("signature", "")},
            ]
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": given}:
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(given)}]
    return {}, []


def _named(events: Iterable[Event]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _responses_error(body: Json) -> str:
    """OpenAI's SDK raises on the first of these events, and Codex reads the second."""
    error = body.get("error", body)
    failed = {"type": "response.failed", "response": {"status": "failed", "error": error}}
    return _named([{"type": "error", "error": error}, failed])


def _chat_error(body: Json) -> str:
    return f"data: {json.dumps({'error': body.get('error', body)})}\n\n"


def _messages_error(body: Json) -> str:
    return _named([{**body, "type": "error"}])


class Stream(NamedTuple):
    """Writes an API's events: those of a `reply` to a request, or of an `error` after a `ping`."""

    reply: Callable[[Json, Json], str]
    error: Callable[[Json], str]
    ping: str = ": ping\n\n"  # a comment, since OpenAI's first event must have the reply's id


_CHAT = Stream(chat_stream, _chat_error)
_RESPONSES = Stream(responses_stream, _responses_error)
_MESSAGES = Stream(messages_stream, _messages_error, _named([{"type": "ping"}]))

SERVICES = ("openai", "anthropic")


class Route(NamedTuple):
    """Describes a route by the names of its body's fields.

    `turns` holds the conversation, and `limits` bound the reply. A reply has `reply_field`.
    """

    turns: str = ""
    limits: tuple[str, ...] = ()
    reply_field: str = ""
    stream: Stream | None = None
    billed: bool = True


_ROOM_TO_ANSWER = 1024  # tokens
_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")

ROUTES = {
    "POST /openai/chat/completions": Route("messages", _CHAT_LIMITS, "choices", _CHAT),
    "POST /openai/completions": Route("", ("max_tokens",), "choices", _CHAT),
    "POST /openai/responses": Route("input", ("max_output_tokens",), "output", _RESPONSES),
    "POST /openai/responses/compact": Route("input"),
    "POST /openai/responses/input_tokens": Route(billed=False),
    "POST /openai/embeddings": Route(),
    "POST /openai/moderations": Route(billed=False),
    "GET /openai/models": Route(billed=False),
    "POST /anthropic/v1/messages": Route("messages", ("max_tokens",), "content", _MESSAGES),
    "POST /anthropic/v1/messages/count_tokens": Route(billed=False),
    "GET /anthropic/v1/models": Route(billed=False),
}
"""By method and path. A path starts with its service, and the rest follows the upstream's URL."""


_ONE_MODEL = re.compile(r"(GET .*?/models)/\w[\w.:-]*")
_STATEFUL = {
    "background": "its reply could not be fetched or counted",
    "conversation": "rollouts would share it",
}


def route_of(name: str) -> Route:
    """Return the route for a method and path that are served, or raise `KeyError`."""
    return ROUTES[found[1] if (found := _ONE_MODEL.fullmatch(name)) else name]


def unserved(name: str, body: Json) -> tuple[int, str] | None:
    """Return the status and the reason with which to refuse a request, if it must be refused."""
    try:
        route = route_of(name)
    except KeyError:
        return 404, f"{name} is not forwarded. These are: {', '.join(ROUTES)}"
    if not isinstance(body, dict):
        return 400, "the request's body must be a JSON object, without compression"
    for field, why in _STATEFUL.items() if route.stream is _RESPONSES else ():
        if body.get(field):
            return 400, f"a request with `{field}` is not forwarded, since {why}"
    return None


def role_of(service: str) -> str:
    """Return the role under which a job holds the forwarder to a service."""
    return f"agent-{service}"


def as_logged(name: str, query: str, headers: Mapping[str, str], body: dict[str, Json]) -> Json:
    """Return a client's request as a model request, which never asks for a stream.

    All but the conversation is one text, so that the log keeps one copy of the agent's tools.
    """
    route = route_of(name)
    rest = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    turns = rest.get(route.turns)
    listed = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    messages = rest.pop(route.turns) if listed and turns else []
    limit = next((rest[key] for key in route.limits if _is_limit(rest.get(key))), None)
    sent = {"route": name, "name": body.get("model"), "query": query, "headers": headers}
    extra = {key: value for key, value in sent.items() if value} | {"body": json.dumps(rest)}
    return model_request(role_of(name.split("/")[1]), messages, max_tokens=limit, extra=extra)


def _is_limit(value: object) -> bool:
    return type(value) is int and value > 0  # to some servers, -1 means none


def least_limit(body: Json) -> int:
    """Return the lowest useful limit on the reply, or 0. Anthropic's must exceed its thinking's."""
    match body:
        case {"thinking": {"budget_tokens": int(budget)}}:
            return budget + _ROOM_TO_ANSWER
    return 0


def body_of(request: Request) -> dict[str, Json]:
    """Return the body that `as_logged` took apart, with any lower limit that a cap has set."""
    assert request.extra is not None
    route = route_of(request.extra["route"])
    body: dict[str, Json] = json.loads(request.extra["body"])
    if request.messages:
        body[route.turns] = request.messages
    if request.max_tokens and route.limits:
        body[next(filter(body.get, route.limits), route.limits[0])] = request.max_tokens
    return body
