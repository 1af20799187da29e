"""Sends an agent's own requests upstream, as the models `agent/openai` and `agent/anthropic`.

A request on one of the `ROUTES` is put in the form that is logged, and is forwarded whole. For a
client that wants a stream, the reply becomes the server-sent events that its API would have sent.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import attrs
import httpx

from flashevolve._util.text import clip
from flashevolve.adapters.evolve.agent.environment import URL_VARIABLES, secret_values
from flashevolve.adapters.models.http.access import from_environment
from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.adapters.models.http.bodies import embedded_error
from flashevolve.adapters.models.http.chat import ChatBackend, decode
from flashevolve.adapters.models.http.connections import Connections
from flashevolve.adapters.models.http.openai import OpenAIBackend
from flashevolve.backend import Backend, Reply, Request
from flashevolve.context import model_request
from flashevolve.errors import (
    ConfigError,
    ModelError,
    ModelUnavailable,
    RequestRefused,
    TransientError,
)
from flashevolve.models.failures import Failure
from flashevolve.models.model import Model
from flashevolve.models.usage import field, usage_in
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
        key, name = _CALL_INPUTS[item["type"]]
        empty[key] = ""
        inner.append({"type": f"{name}.delta", "delta": item[key]})
        inner.append({"type": f"{name}.done", key: item[key], "name": item["name"]})
    elif item["type"] in ("message", "reasoning"):
        for key in filter(item.get, ("summary", "content")):
            empty[key] = []
            for index, part in enumerate(item[key]):
                inner += [{**event, f"{key}_index": index} for event in _part_events(part)]
    yield {"type": "response.output_item.added", "item": {**item, **empty}}
    yield from ({**event, "item_id": item.get("id")} for event in inner)
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json) -> Iterator[Event]:
    kind, holder = part["type"], "content_part"
    if kind == "summary_text":
        kind, holder = "reasoning_summary_text", "reasoning_summary_part"
    key = "refusal" if kind == "refusal" else "text"
    more = {"logprobs": part.get("logprobs") or []} if kind == "output_text" else {}
    yield {"type": f"response.{holder}.added", "part": {**part, key: ""}}
    yield {"type": f"response.{kind}.delta", "delta": part.get(key, ""), **more}
    yield {"type": f"response.{kind}.done", key: part.get(key, ""), **more}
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
    for key, why in _STATEFUL.items() if route.stream is _RESPONSES else ():
        if body.get(key):
            return 400, f"a request with `{key}` is not forwarded, since {why}"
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


_FOR_THE_AGENT = (400, 403, 404, 405, 413, 422)
# Some servers report a fault of the account with a 400.
_ACCOUNT = re.compile("quota|credit|billing|usage limits|api.key|workspace.id")
_LONGEST_ERROR = 8000
_PRICED_FIELDS = ("service_tier", "speed")
_CUT_OFF = ("length", "max_output_tokens", "max_tokens")


def forwarder(name: str) -> Backend:
    """Return the backend for a service, at the address that this process's environment gives."""
    if name not in _FORWARDERS:
        raise ConfigError("agent/openai and agent/anthropic serve only `flashevolve evolve`")
    return _FORWARDERS[name](name, base_url=from_environment(*URL_VARIABLES[name]) or None)


class _Forwarder(ChatBackend):
    """Sends requests that `as_logged` made. A reply's text is the upstream's whole body.

    An error that the agent may have caused, or may handle, is a refusal with its status and body.
    """

    _last: Json = None

    async def open(self) -> None:
        """Get ready. An agent may never use this service, so it needs no key until it does."""
        if self._connections is None:
            self._connections = Connections(self._url, self._access.headers)
            self._access.redact.add([*self._connections.secrets, *secret_values()])
            self._rates = {}

    def billed_as(self, request: Request) -> Model | None:
        details = self._details(request)
        if not route_of(details["route"]).billed:
            return None
        body = json.loads(details["body"])
        tiers = {name: body[name] for name in _PRICED_FIELDS if isinstance(body.get(name), str)}
        return Model(f"{self.name}/{details.get('name')}", extra=tiers)

    def least_reply_tokens(self, request: Request) -> int:
        return least_limit(json.loads(self._details(request)["body"]))

    async def complete(self, request: Request) -> Reply:
        if not self._access.has_credentials and self._key_advice():
            key = self.service.key_variables[0]
            raise ModelUnavailable(
                f"the agent calls {self.endpoint}, which needs a key. Set {key}."
            )
        details = self._details(request)
        route = route_of(details["route"])
        if route.turns and route.limits:
            self._last = {**details, "body": json.dumps({"model": details.get("name")})}
        response = await self._forward(attrs.evolve(request, extra=details))
        body = decode(response)
        if not response.is_success or embedded_error(body) is not None:
            raise self._failure(response, body)
        if not isinstance(body, dict) or (route.reply_field and route.reply_field not in body):
            raise TransientError(self._summary("with no reply", response.text))
        return _reply(
            self._access.redact.keys_only(json.dumps(body, ensure_ascii=False)), body, route
        )

    def _details(self, request: Request) -> Json:
        """Return where a request goes. The gate's probe goes where the last conversation did."""
        if request.extra and "route" in request.extra:
            return request.extra
        if self._last is None:
            raise ModelUnavailable(
                f"agent/{self.name} serves only the agent of `flashevolve evolve`"
            )
        return self._last

    def _model_of(self, request: Request) -> str:
        return str(self._details(request).get("name"))

    async def _forward(self, request: Request) -> httpx.Response:
        details = self._details(request)
        method, path = details["route"].split()
        url = self._access.url(path.removeprefix(f"/{self.name}"))
        if query := details.get("query"):
            url = url.copy_merge_params(query)
        body = json.dumps(body_of(request)).encode() if method == "POST" else None
        return await self._post_and_learn(request, url, body, details.get("headers", {}))

    def _failure(self, response: httpx.Response, body: object) -> ModelError:
        said = embedded_error(body) if response.is_success else body
        failure = Failure.parse(response.status_code, said, response.headers)
        error = self._error(Request(()), failure)
        # A wrong model or setting suspends other runs, but here it may be a candidate's doing.
        its_own = failure.status in _FOR_THE_AGENT and not failure.mentions(_ACCOUNT)
        if isinstance(error, TransientError) or not (its_own or isinstance(error, RequestRefused)):
            return error
        text = self._access.redact(json.dumps(body))
        if not isinstance(body, dict) or len(text) > _LONGEST_ERROR or response.is_success:
            message = clip(self._access.redact.quote(failure.message), _LONGEST_ERROR // 6)
            text = json.dumps({"type": "error", "error": {"message": message}})
        status = failure.status if 400 <= failure.status < 500 else 400
        summary = self._summary(f"HTTP {failure.status}", failure.message)
        cause = failure.refusal_cause or "other"
        return RequestRefused(summary, cause=cause, status=status, body=text)


class _ToOpenAI(_Forwarder, OpenAIBackend):
    pass


class _ToAnthropic(_Forwarder, AnthropicBackend):
    pass


_FORWARDERS: dict[str, type[_Forwarder]] = {"openai": _ToOpenAI, "anthropic": _ToAnthropic}


def _reply(text: str, body: Json, route: Route) -> Reply:
    """Return the reply with its usage. A count of 0 is estimated later, so 1 stands for none."""
    if not route.billed:
        return Reply(text, prompt_tokens=1, completion_tokens=1)
    usage = usage_in(body)
    endings = (
        field(body, "choices", 0, "finish_reason"),
        field(body, "incomplete_details", "reason"),
        body.get("stop_reason"),
    )
    is_counted = bool(usage.prompt_tokens) or not route.limits
    return attrs.evolve(
        usage,
        text=text,
        finish="length" if any(ending in _CUT_OFF for ending in endings) else "stop",
        completion_tokens=usage.completion_tokens or int(is_counted),
    )
