"""Serves agents' model calls on 127.0.0.1, and hands each one to the run that its token names.

One server in a thread of its own serves every rollout of this process, which may be a worker.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import json
import logging
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import attrs
import hypercorn.trio
import trio

from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.evolve.agent.routes import ROUTES, as_logged
from flashevolve.adapters.evolve.agent.transcript import Transcript
from flashevolve.backend import Reply
from flashevolve.errors import RequestRefused
from flashevolve.usercode.handle import ModelChannel
from flashevolve.values import Json

MAX_BODY = 64 << 20

_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_UPSTREAM_ERROR = re.compile(r"HTTP (4\d\d) (\{.*\})", re.DOTALL)
_IDLE_SECONDS = 600  # longer than clients keep a connection, so that none is closed as it is used


@attrs.define
class Access:
    """Holds one rollout's address and token, and the calls that it has made with them."""

    url: str
    channel: ModelChannel
    hidden: Sequence[str]
    transcript: Transcript | None
    token: str = attrs.Factory(lambda: f"sk-rollout-{secrets.token_hex(16)}")
    calls: int = 0
    pending: set[Future[Reply]] = attrs.Factory(set)

    def settle(self, seconds: float) -> None:
        """Wait for the calls in flight, which are paid for, so that they are logged."""
        concurrent.futures.wait(self.pending.copy(), seconds)


class _Response(NamedTuple):
    status: int
    text: str
    content_type: str = "application/json"


_by_token: dict[str, Access] = {}
_starting = threading.Lock()


@contextlib.contextmanager
def open_access(
    channel: ModelChannel, hidden: Sequence[str] = (), transcript: Transcript | None = None
) -> Iterator[Access]:
    """Issue a token for the length of a `with`. The `hidden` texts are taken out of requests."""
    with _starting:
        access = Access(_start_server(), channel, hidden, transcript)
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
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        status, text, content_type = await _respond(scope, receive)
        content = text.encode(errors="backslashreplace")
        # The gate has already made every retry that could help.
        fields = {"content-type": content_type, "content-length": len(content)}
        headers = [(name.encode(), str(value).encode()) for name, value in fields.items()]
        headers.append((b"x-should-retry", b"false"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": content})


async def _respond(scope: Any, receive: Any) -> _Response:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    tokens = headers.get("authorization", "").rpartition(" ")[2], headers.get("x-api-key", "")
    if (access := next(filter(None, map(_by_token.get, tokens)), None)) is None:
        return _error(
            401,
            "this key is not that of a running rollout. The agent must read its key from "
            "OPENAI_API_KEY or ANTHROPIC_API_KEY, which FlashEvolve sets",
        )
    # Clients differ on whether a base URL ends in /v1, so OpenAI's is given one.
    name = f"{scope['method']} {scope['path']}".replace("/openai/v1/", "/openai/")
    body = await _read_body(name, receive, access)
    step = access.transcript and access.transcript.begin(name, body)
    if isinstance(body, _Response):
        response = body
    else:
        passed = {key: headers[key] for key in _PASSED_HEADERS if key in headers}
        request = as_logged(name, scope["query_string"].decode("latin-1"), passed, body)
        response = await _ask(access, request)
    if step:
        step.end(response.status, response.text)
    if response.status == 200 and isinstance(body, dict) and body.get("stream"):
        return _streamed(name, response, body)
    return response


async def _read_body(name: str, receive: Any, access: Access) -> dict[str, Json] | _Response:
    if name not in ROUTES:
        return _error(404, f"{name} is not forwarded. These are: {', '.join(ROUTES)}")
    content, more = bytearray(), True
    while more:
        message = await receive()
        content += message.get("body", b"")
        more = message.get("more_body", False)
        if len(content) > MAX_BODY:
            return _error(413, f"a request may have {MAX_BODY >> 20} MB at most")
    for secret in (access.token, *access.hidden):
        content = content.replace(secret.encode(errors="replace"), b"[redacted]")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := {} if name.startswith("GET") else json.loads(content), dict):
            return body
    return _error(400, "the request's body must be a JSON object, without compression")


async def _ask(access: Access, request: Json) -> _Response:
    done, loop = trio.Event(), trio.lowlevel.current_trio_token()
    access.calls += 1
    access.pending.add(future := access.channel.ask(request))
    future.add_done_callback(lambda _: loop.run_sync_soon(done.set))
    await done.wait()
    access.pending.discard(future)
    if (error := future.exception()) is None:
        return _Response(200, future.result().text)
    if not isinstance(error, RequestRefused):
        return _error(503, f"the rollout is over ({describe_error(error)})")
    if passed := _UPSTREAM_ERROR.fullmatch(str(error)):
        return _Response(int(passed[1]), passed[2])
    return _error(400 if error.cause == "too_long" else 502, str(error))


def _streamed(name: str, whole: _Response, asked: Json) -> _Response:
    if (stream := ROUTES[name].stream) is None:
        return whole
    try:
        return _Response(200, stream(json.loads(whole.text), asked), "text/event-stream")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return _error(502, f"the upstream's reply is not in its API's form ({error!r})")


def _error(status: int, message: str) -> _Response:
    """Return an error in a form that the clients of both services read."""
    error = {"type": "flashevolve_error", "message": f"FlashEvolve's endpoint: {message}."}
    return _Response(status, json.dumps({"type": "error", "error": error}))
