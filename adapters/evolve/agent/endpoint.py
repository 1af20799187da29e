"""Serves agents' model calls on 127.0.0.1, and hands each one to the run that its token names.

One server in a thread of its own serves every rollout of this process, which may be a worker.
A request goes upstream whole. While its reply is awaited, a client that wants a stream is sent
pings, and one that gives up and asks again gets the reply to its first request, so a slow reply is
paid for once. A transcript of the calls is kept for the reflection model.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import json
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import attrs
import hypercorn.trio
import trio

from flashevolve._util.diagnostics import describe_error
from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import clip, fit
from flashevolve.adapters.evolve.agent.files import with_names
from flashevolve.adapters.evolve.agent.forwarding import (
    ROUTES,
    Stream,
    as_logged,
    route_of,
    unserved,
)
from flashevolve.backend import Reply
from flashevolve.errors import RequestRefused
from flashevolve.usercode import ModelChannel
from flashevolve.values import Json, text_or_json

MAX_BODY = 64 << 20
PING_SECONDS = 10.0  # an error that comes before the first ping keeps its HTTP status

_PASSED_HEADERS = ("anthropic-", "openai-", "x-openai-")
_SYSTEM_ROLES = ("system", "developer")
_SHORTEST_LINE = 160
_EVENTS = "text/event-stream"
_NO_SUCH_TOKEN = (
    "this key is not that of a running rollout. The agent must read its key from OPENAI_API_KEY or "
    "ANTHROPIC_API_KEY, which FlashEvolve sets"
)
_IDLE_SECONDS = 600  # longer than clients keep a connection, so that none is closed as it is used


@attrs.define
class RolloutAccess:
    """Holds one rollout's address and token, and the calls that it has made with them.

    `openings` are the requests that began a conversation, in which no model has had a say.
    """

    url: str
    channel: ModelChannel
    hidden: Sequence[str]
    transcript: Transcript | None
    token: str = attrs.Factory(lambda: f"sk-rollout-{secrets.token_hex(16)}")
    calls: int = 0
    pending: set[Future[Reply]] = attrs.Factory(set)
    openings: list[Json] = attrs.Factory(list)
    _abandoned: list[tuple[Json, Future[Reply]]] = attrs.Factory(list)

    def ask(self, request: Json) -> Future[Reply]:
        """Send a request to the run, unless it repeats one whose client did not wait."""
        for index, (earlier, _) in enumerate(self._abandoned):
            if _as_values(earlier) == _as_values(request):
                return self._abandoned.pop(index)[1]
        self.calls += 1
        self.pending.add(future := self.channel.ask(request))
        future.add_done_callback(self.pending.discard)
        return future

    def abandon(self, request: Json, future: Future[Reply]) -> None:
        self._abandoned.append((request, future))

    def redacted(self, text: str) -> str:
        """Take the token and the hidden texts out, whether plain or as JSON writes them."""
        for secret in (self.token, *self.hidden):
            escaped = (json.dumps(secret, ensure_ascii=x)[1:-1] for x in (True, False))
            for spelling in {secret, *escaped}:
                text = text.replace(spelling, "[redacted]")
        return text

    def settle(self, seconds: float) -> None:
        """Wait for the calls in flight, which are paid for, so that they are logged."""
        concurrent.futures.wait(self.pending.copy(), seconds)


def _as_values(request: Json) -> Json:
    """Return a logged request in a form to compare. Codex orders its fields anew on each try."""
    return request["messages"], request["extra"]["route"], json.loads(request["extra"]["body"])


class _Response(NamedTuple):
    status: int
    text: str
    content_type: str = "application/json"


_by_token: dict[str, RolloutAccess] = {}
_starting = threading.Lock()


@contextlib.contextmanager
def open_access(
    channel: ModelChannel, hidden: Sequence[str] = (), transcript: Transcript | None = None
) -> Iterator[RolloutAccess]:
    """Issue a token for the length of a `with`. The `hidden` texts are taken out of requests."""
    with _starting:
        access = RolloutAccess(_start_server(), channel, hidden, transcript)
    _by_token[access.token] = access
    try:
        yield access
    finally:
        del _by_token[access.token]


@functools.cache
def _start_server() -> str:
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog, config.keep_alive_timeout = socket.SOMAXCONN, _IDLE_SECONDS
    config.errorlog = logging.getLogger("flashevolve.endpoint")
    config.include_date_header = config.include_server_header = False
    serve = functools.partial(hypercorn.trio.serve, _application, config, mode="asgi")
    threading.Thread(
        target=trio.run, args=[serve], name="flashevolve endpoint", daemon=True
    ).start()
    return url


os.register_at_fork(after_in_child=_start_server.cache_clear)  # a child has no thread to run it


async def _application(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.complete"})
    elif scope["type"] == "websocket":  # on this status, Codex turns to HTTP at once
        await send({"type": "websocket.http.response.start", "status": 426, "headers": []})
        await send({"type": "websocket.http.response.body", "body": b""})
    else:
        await _Exchange(scope, receive, send).serve()


class _Exchange:
    """Answers one HTTP request."""

    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        self._receive, self._send, self._has_begun = receive, send, False
        self._headers = {k.decode("latin-1"): x.decode("latin-1") for k, x in scope["headers"]}
        self._query = scope["query_string"].decode("latin-1")
        # Clients differ on whether a base URL ends in /v1, so OpenAI's is given one.
        self._name = f"{scope['method']} {scope['path']}".replace("/openai/v1/", "/openai/")

    async def serve(self) -> None:
        bearer = self._headers.get("authorization", "").rpartition(" ")[2]
        access = _by_token.get(bearer) or _by_token.get(self._headers.get("x-api-key", ""))
        if access is None:
            return await self._write(_error(401, _NO_SUCH_TOKEN))
        body = await self._read_body(access)
        step = access.transcript and access.transcript.begin(self._name, body)
        stream = None
        if isinstance(body, _Response):
            response = body
        else:
            route = route_of(self._name)
            stream = route.stream if body.get("stream") else None
            if route.turns and not any(map(_is_the_models, _turns(body, route.turns))):
                access.openings.append(body)
            if (answered := await self._ask(access, body, stream)) is None:
                return None
            response = answered
        if step:
            step.end(response.status, response.text)
        if stream and response.status == 200:
            response = _streamed(stream, response, body)
        if stream and response.status != 200 and self._has_begun:
            response = _Response(200, stream.error(json.loads(response.text)))
        return await self._write(response)

    async def _read_body(self, access: RolloutAccess) -> dict[str, Json] | _Response:
        content, more = bytearray(), True
        while more:
            message = await self._receive()
            content += message.get("body", b"")
            more = message.get("more_body", False)
            if len(content) > MAX_BODY:
                return _error(413, f"a request may have {MAX_BODY >> 20} MB at most")
        body: Json = None
        with contextlib.suppress(ValueError, RecursionError):
            is_get = self._name.startswith("GET")
            body = {} if is_get else json.loads(access.redacted(content.decode("utf-8-sig")))
        if refusal := unserved(self._name, body):
            return _error(*refusal)
        return dict(body)

    async def _ask(
        self, access: RolloutAccess, body: Json, stream: Stream | None
    ) -> _Response | None:
        """Return the run's answer, or None if the client has gone."""
        passed = {k: x for k, x in self._headers.items() if k.startswith(_PASSED_HEADERS)}
        passed = {name: x for name, x in passed.items() if access.redacted(x) == x}
        request = as_logged(self._name, access.redacted(self._query), passed, body)
        future, loop = access.ask(request), trio.lowlevel.current_trio_token()
        with trio.CancelScope() as waiting:
            future.add_done_callback(lambda _: loop.run_sync_soon(waiting.cancel))
            while True:
                with trio.move_on_after(PING_SECONDS):
                    if (await self._receive())["type"] == "http.disconnect":
                        access.abandon(request, future)
                        return None
                if stream:
                    with trio.CancelScope(shield=True):
                        await self._write(_Response(200, stream.ping, _EVENTS), more=True)
        if (error := future.exception()) is None:
            return _Response(200, future.result().text)
        if not isinstance(error, RequestRefused):
            return _error(503, f"the rollout is over ({describe_error(error)})")
        if error.status:
            return _Response(error.status, error.body)
        return _error(400 if error.cause == "too_long" else 502, str(error))

    async def _write(self, response: _Response, *, more: bool = False) -> None:
        content = response.text.encode(errors="backslashreplace")
        if not self._has_begun:
            self._has_begun = True
            # The gate has already made every retry that could help.
            fields = {"content-type": response.content_type, "x-should-retry": "false"}
            if not more:
                fields["content-length"] = str(len(content))
            headers = [(name.encode(), value.encode()) for name, value in fields.items()]
            start = {"type": "http.response.start", "status": response.status, "headers": headers}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": content, "more_body": more})


def _streamed(stream: Stream, whole: _Response, asked: Json) -> _Response:
    try:
        return _Response(200, stream.reply(json.loads(whole.text), asked), _EVENTS)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return _error(502, f"the upstream's reply is not in its API's form ({error!r})")


def _error(status: int, message: str) -> _Response:
    """Return an error in a form that the clients of both services read."""
    error = {"type": "flashevolve_error", "message": f"FlashEvolve's endpoint: {message}."}
    return _Response(status, json.dumps({"type": "error", "error": error}))


@attrs.define
class Step:
    """Holds the lines of one call: what was new in its request, and then its reply."""

    lines: list[str]
    ended: bool = False

    def end(self, status: int, text: str) -> None:
        reply, self.ended = json.loads(text), True
        if status != 200:
            error = reply.get("error", reply)
            said = error.get("message", error) if isinstance(error, dict) else error
            self.lines.append(f"error: HTTP {status}: {text_or_json(said)}")
        else:
            self.lines += _lines(_said(reply), "model")


@attrs.define
class Transcript:
    """Collects the steps of one rollout. The text of each of `files` is shown as its name."""

    files: Mapping[str, str]
    _steps: list[Step] = attrs.Factory(list)
    _systems: set[str] = attrs.Factory(set)

    def begin(self, route: str, body: object) -> Step:
        """Add a call. A request repeats the conversation, so only its newest turns are kept."""
        self._steps.append(step := Step([]))
        if route not in ROUTES or not isinstance(body, dict) or not ROUTES[route].turns:
            step.lines.append(f"request: {route}")
            return step
        turns = _turns(body, ROUTES[route].turns)
        system = [body.get("system"), body.get("instructions"), *filter(_is_system, turns)]
        new = [*itertools.takewhile(lambda turn: not _is_the_models(turn), reversed(turns))]
        for line in _lines(system, "system"):
            if line not in self._systems:
                self._systems.add(line)
                step.lines.append(line)
        step.lines += _lines([turn for turn in reversed(new) if not _is_system(turn)], "user")
        return step

    def text(self, limit: int) -> str:
        """Return the steps in at most `limit` characters, cutting the longest lines first."""
        lines = []
        for number, step in enumerate(self._steps, 1):
            unanswered = [] if step.ended else ["(the agent ended before the reply came)"]
            said = (with_names(line, self.files) for line in step.lines)
            lines += [f"[call {number}]", *said, *unanswered]
        return clip("\n".join(fit(lines, limit - len(lines), shortest=_SHORTEST_LINE)), limit)


def _turns(body: Json, field: str) -> list[Json]:
    return given if isinstance(given := body.get(field), list) else [given]


def _is_system(turn: Json) -> bool:
    return isinstance(turn, dict) and turn.get("role") in _SYSTEM_ROLES


def _is_the_models(turn: Json) -> bool:
    if not isinstance(turn, dict):
        return False
    return turn.get("role") == "assistant" or str(turn.get("type")).endswith(("_call", "reasoning"))


def _said(reply: Json) -> Json:
    match reply:
        case {"choices": [first, *_]} if isinstance(first, dict):
            return first.get("message") or first.get("text")
    return reply.get("output") or reply.get("content")


def _lines(content: Json, speaker: str) -> Iterator[str]:
    """Yield a line for each text, tool call and tool result in turns, items or parts."""
    match content:
        case str() if text := (without_reasoning(content) if speaker == "model" else content):
            yield f"{speaker}: {text.strip()}"
        case list():
            for each in content:
                yield from _lines(each, speaker)
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return
        case {"function": {"name": name, "arguments": given}}:
            yield f"tool call: {name}({text_or_json(given)})"
        case {"name": name, "arguments": given} | {"name": name, "input": given}:
            yield f"tool call: {name}({text_or_json(given)})"
        case {"role": "tool"} | {"type": "tool_result"}:
            label = "tool error" if content.get("is_error") else "tool result"
            yield from _lines(content.get("content") or "(empty)", label)
        case {"call_id": _, "output": output}:
            yield from _lines(output or "(empty)", "tool result")
        case {"text": text} | {"type": "refusal", "refusal": text}:
            yield from _lines(text, speaker)
        case {"role": _} | {"content": _}:
            yield from _lines(
                [content.get(x) for x in ("content", "refusal", "tool_calls")], speaker
            )
        case {"type": kind, "action": action}:
            yield f"tool call: {kind}({text_or_json(action)})"
        case {"type": kind}:
            yield f"{speaker}: [{kind}]"
