"""Provides `vllm/`, which starts a server, and `hosted_vllm/`, which attaches to running ones.

A `Server` is a process of ours, which is restarted when it dies or hangs, and stopped when nobody
uses it. A thread supervises it, since it may outlast a trio loop or serve several. A `Replica`
talks to one server, using what it offers beyond OpenAI's API.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import http.client
import importlib.util
import math
import os
import re
import secrets
import shlex
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Set
from http import HTTPStatus
from pathlib import Path
from typing import Any

import attrs
import httpx
import trio

from flashevolve._util.diagnostics import announce, keep_secret, redacted
from flashevolve._util.processes import Child, describe_exit
from flashevolve.adapters.models.http.access import Service, from_environment
from flashevolve.adapters.models.http.bodies import count
from flashevolve.adapters.models.http.chat import Post, decode
from flashevolve.adapters.models.http.openai import CompletionsBackend
from flashevolve.backend import HttpRequest, Reply, Request
from flashevolve.errors import ConfigError, ModelUnavailable, TransientError
from flashevolve.models.failures import Failure
from flashevolve.models.model import account_of, body_fields
from flashevolve.models.usage import field

HOST = "127.0.0.1"
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}
_RESTARTS = 3  # in a row, with no request served between them
_LINGER_SECONDS = 10.0  # scoring the held-out rows is another run, and a start takes minutes
_SILENT_SECONDS = 120.0
_POLL_SECONDS, _CHECK_SECONDS, _HEALTH_SECONDS = 0.1, 2.0, 5.0
_STOP_SECONDS = 15.0
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error): .*")
_TAIL_BYTES, _QUOTED_LINES, _QUOTED_WIDTH = 200_000, 4, 300

_servers: dict[tuple[int, str], Server] = {}
_lock = threading.RLock()


def acquire(name: str, command: Sequence[str], *, insist: bool) -> Server:
    """Return the model's one server. With `insist`, it must have been started by `command`."""
    with _lock:
        ours = [server for key, server in _servers.items() if key[0] == os.getpid()]
        server = _servers.get((os.getpid(), name))
        if server is not None and server.is_alive and server.users:
            if insist and server.command != tuple(command):
                raise ModelUnavailable(
                    f"vllm/{name} is already running with other arguments. Give the same ones "
                    "for each role, or give them only for the first."
                )
        elif server is None or not server.is_alive or server.command != tuple(command):
            unused = [each for each in ours if not each.users]  # they hold the GPU's memory
            for each in unused:
                each.stop()
            server = _servers[os.getpid(), name] = Server(name, command, after=unused)
        server.users += 1
        return server


@atexit.register
def stop_all() -> None:
    with _lock:
        ours = [_servers.pop(key) for key in list(_servers) if key[0] == os.getpid()]
    for server in ours:
        server.stop()
    with contextlib.suppress(KeyboardInterrupt):  # they are killed as this process ends
        for server in ours:
            server.join()


class Server:
    """Supervises a process. `is_up` while it answers; `failure` says why it was given up."""

    def __init__(self, name: str, command: Sequence[str], after: Sequence[Server]) -> None:
        self.name, self.command = name, tuple(command)
        self.port = _free_port()
        self.key = secrets.token_hex(16)  # other users of this machine can reach the port
        keep_secret([self.key])
        self.users = self.starts = 0
        self.is_up = False
        self.failure: str | None = None
        self._failures = 0
        self._unused_since = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(after,), name=f"vllm/{name}", daemon=True
        )
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self.failure is None and not self._stopping.is_set()

    def served(self) -> None:
        self._failures = 0

    def release(self) -> None:
        with _lock:
            self.users -= 1
            self._unused_since = time.monotonic()
            if not self.users and not self.is_up:
                self.stop()

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        self._thread.join(2 * _STOP_SECONDS)

    def _run(self, after: Sequence[Server]) -> None:
        try:
            for server in after:
                server.join()
            handle, path = tempfile.mkstemp(prefix="flashevolve-vllm-", suffix=".log")
            with os.fdopen(handle, "wb", buffering=0) as log:
                announce(f"starting vLLM for {self.name}; its output is in {path}")
                self._supervise(log.fileno(), Path(path))
            if self.failure is None:
                Path(path).unlink(missing_ok=True)
        except Exception as error:  # nobody must be left waiting
            self.failure = f"cannot start vLLM for {self.name}: {error}"

    def _supervise(self, log: int, path: Path) -> None:
        while self.is_alive:
            child = self._launch(log)
            try:
                self._watch(child)
            finally:
                self.is_up = False
                status = child.stop(_STOP_SECONDS, terminate=True)
            if self._stopping.is_set():
                return
            self._failures += 1
            if self.starts and self._failures <= _RESTARTS:
                announce(f"vLLM for {self.name} stopped; restarting it")
            else:
                what = (
                    f"stopped {self._failures} times in a row" if self.starts else "did not start"
                )
                why = f"{_logged_errors(path)}. It {describe_exit(status)}."
                self.failure = f"vLLM for {self.name} {what}; see {path}. It said: {why}"

    def _launch(self, log: int) -> Child:
        return Child(
            [*self.command, "--host", HOST, "--port", str(self.port)],
            env={**_DEFAULTS, **os.environ, "VLLM_API_KEY": self.key},
            stdout=log,
            stderr=log,
        )

    def _watch(self, child: Child) -> None:
        """Wait until it has died or hung, or is not wanted. A start may take any time."""
        came_up, answered = False, time.monotonic()
        while child.process.poll() is None and self._is_wanted():
            if not self.is_up or time.monotonic() - answered > _CHECK_SECONDS:
                status = self._health()
                if status == HTTPStatus.OK:
                    self.starts += not came_up
                    came_up, answered = True, time.monotonic()
                self.is_up = status == HTTPStatus.OK or (self.is_up and status is None)
                engine_died = status == HTTPStatus.SERVICE_UNAVAILABLE
                if came_up and (engine_died or time.monotonic() - answered > _SILENT_SECONDS):
                    return
            self._stopping.wait(_POLL_SECONDS)

    def _is_wanted(self) -> bool:
        with _lock:
            if not self.users and time.monotonic() - self._unused_since > _LINGER_SECONDS:
                self.stop()
            return not self._stopping.is_set()

    def _health(self) -> int | None:
        """Return the status of /health: 0 if the connection fails, and None if it is only slow."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=_HEALTH_SECONDS)
        try:
            with contextlib.closing(connection):
                connection.request("GET", "/health")
                return connection.getresponse().status
        except TimeoutError:
            return None
        except (OSError, http.client.HTTPException):
            return 0


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _logged_errors(path: Path) -> str:
    """Return the errors that it raised, since the first is often the cause, or its last lines."""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = redacted(log.read().decode(errors="replace")).splitlines()
    errors = [found[0] for line in lines if (found := _ERROR.search(line))]
    chosen = list(dict.fromkeys([*errors[-_QUOTED_LINES:], *lines[-1 if errors else -3 :]]))
    said = " | ".join(line.strip()[:_QUOTED_WIDTH] for line in chosen)
    return "".join(c if c.isprintable() else "?" for c in said)


_STATES = ("running", "waiting")
_BULK_PRIORITY = 1  # lower goes first, and other clients send 0
_GAUGE = re.compile(r"^vllm:num_requests_(running|waiting)(?:\{.*\})? +(\d+)", re.MULTILINE)
_NO_ROOM_FOR_THE_REPLY = re.compile(
    r"in the completion|requested [1-9]\d* output tokens|tokens' is too large|than max_model_len"
)


class Replica(CompletionsBackend):
    """Reaches one vLLM server. If it lacks the model, `other_models` names those that it has."""

    service = Service(
        ("HOSTED_VLLM_API_BASE",),
        ("HOSTED_VLLM_API_KEY", "VLLM_API_KEY"),
        "http://127.0.0.1:8000/v1",
    )
    context_length: int | None = None
    other_models: Sequence[str] = ()
    _has_metrics = True

    async def inspect(self) -> None:
        """Read the server's list of models. One with no list is taken to serve this model."""
        listed = field(decode(await self._send(self._access.url("/models"))), "data")
        if isinstance(listed, list) and listed:
            lengths = {str(field(each, "id")): count(each, "max_model_len") for each in listed}
            self.other_models = (
                [] if self.name in lengths else [*map(self._access.redact.quote, lengths)]
            )
            self.context_length = lengths.get(self.name) or None

    async def queue_depth(self) -> tuple[int, int] | None:
        if not self._has_metrics:
            return None
        response = await self._send(self._access.url("/metrics", above="/v1"))
        self._has_metrics = not httpx.codes.is_client_error(response.status_code)
        return read_gauges(response.text)

    def _foreseen(self, request: Request) -> set[str]:
        too_high = self.context_length and (request.max_tokens or 0) >= self.context_length
        return {"max_tokens"} if too_high else set()  # the reply ends with the context anyway

    def _root(self, base_url: str | None) -> httpx.URL:
        url = super()._root(base_url)
        return url.copy_with(path="/v1") if url.path == "/" else url

    def _key_advice(self) -> None:
        return None

    def _post(self, request: Request, made: Set[str]) -> Post:
        post = super()._post(request, made)
        if request.bulk:
            post.body.setdefault("priority", _BULK_PRIORITY)
        return post

    def _thinking(self, on: bool, made: Set[str]) -> dict[str, Any]:
        # Chat templates differ on the name, and ignore one that they do not know.
        return {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}}

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        # Older servers reject a limit that the prompt leaves no room for. Given none, they
        # allow what is left, which is less than was asked for.
        if request.max_tokens is not None and failure.mentions(_NO_ROOM_FOR_THE_REPLY):
            return "max_tokens"
        return super()._adjustment(request, made, failure)


def read_gauges(metrics: str) -> tuple[int, int] | None:
    """Return the requests running and waiting, over all the server's engines."""
    gauges = _GAUGE.findall(metrics)
    running, waiting = (sum(int(n) for name, n in gauges if name == x) for x in _STATES)
    return (running, waiting) if gauges else None


_PREFIX = 1024  # characters of the first message that decide where a request belongs
_IMBALANCE = 1.25  # over the least loaded replica, so that a popular prefix leaves none idle
_SKIP_SECONDS = 10.0
_ASK_SECONDS = 10.0


@attrs.define(eq=False)
class _Member:
    replica: Replica
    in_flight: int = 0
    skipped_until: float = -math.inf
    inspected: bool = False
    depth: tuple[int, int] | None = None

    @property
    def serves(self) -> bool:
        return not self.replica.other_models

    def skip_for_now(self) -> None:
        """Pass over the replica for a while. It may come back with another model or context."""
        self.skipped_until, self.inspected = trio.current_time() + _SKIP_SECONDS, False

    async def inspect(self) -> None:
        await self.replica.inspect()
        self.inspected = True

    async def read_depth(self) -> None:
        self.depth = None
        if not self.inspected:
            await self.inspect()
        if self.serves:
            self.depth = await self.replica.queue_depth()


class HostedVllmBackend:
    """Reaches the model `name` on running vLLM servers.

    `base_url` is one URL or a list of them, and defaults to those in HOSTED_VLLM_API_BASE, with
    commas between. Those that serve the model share its requests. Requests with one prefix go to
    one replica, which caches it, until that is too busy.
    """

    takes_tools = True

    def __init__(
        self, name: str, *, base_url: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        urls = base_url or from_environment(*Replica.service.url_variables)
        listed = urls if isinstance(urls, list | tuple) else str(urls).split(",")
        distinct = dict.fromkeys(filter(None, (str(url).strip() for url in listed))) or [""]
        self._members = [_Member(Replica(name, base_url=url, **options)) for url in distinct]
        self.account = account_of(member.replica.account for member in self._members)
        self.name, self.small = name, _is_small(name)

    def __repr__(self) -> str:
        return f"HostedVllmBackend({self.name!r}, base_url={self.endpoint.split()!r})"

    @property
    def endpoint(self) -> str:
        return " ".join(sorted(member.replica.endpoint for member in self._members))

    @property
    def context_length(self) -> int | None:
        return min(filter(None, (m.replica.context_length for m in self._members)), default=None)

    async def open(self) -> None:
        for member in self._members:
            await member.replica.open()
        await self._ask_all(_Member.inspect)
        self._serving()

    async def complete(self, request: Request) -> Reply:
        """Send to one replica. If that fails, the retry from the gate goes to another."""
        member = self._choose(request)
        member.in_flight += 1
        try:
            return await member.replica.complete(request)
        except TransientError as error:
            if not error.overloaded or len(self._members) > 1:
                member.skip_for_now()
            raise
        except ModelUnavailable as error:
            if len(self._members) > 1:
                await _ask(member, _Member.inspect)
            if member.serves:
                raise
            raise TransientError(str(error)) from None
        finally:
            member.in_flight -= 1

    async def queue_depth(self) -> tuple[int, int] | None:
        await self._ask_all(_Member.read_depth)
        depths = [member.depth for member in self._members if member.depth]
        return (sum(d[0] for d in depths), sum(d[1] for d in depths)) if depths else None

    async def aclose(self) -> None:
        for member in self._members:
            member.skipped_until = -math.inf
            await member.replica.aclose()

    def http_request(self, request: Request, adjustments: Collection[str] = ()) -> HttpRequest:
        return self._members[0].replica.http_request(request, adjustments)

    def _serving(self) -> list[_Member]:
        if serving := [member for member in self._members if member.serves]:
            return serving
        offered = {name for member in self._members for name in member.replica.other_models}
        raise ModelUnavailable(
            f"{self.name} is not served at {self.endpoint}. "
            f"Name one that is: {', '.join(sorted(offered))}."
        )

    def _choose(self, request: Request) -> _Member:
        serving = self._serving()
        healthy = [member for member in serving if member.skipped_until <= trio.current_time()]
        if len(healthy) <= 1:
            return min(serving, key=lambda member: member.skipped_until)
        most = _IMBALANCE * min(member.in_flight for member in healthy)
        prefix = "".join(str(first.get("content"))[:_PREFIX] for first in request.messages[:1])
        with_room = (member for member in healthy if member.in_flight <= most)
        return max(with_room, key=lambda member: _affinity(member, prefix))

    async def _ask_all(self, question: Callable[[_Member], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            for member in self._members:
                nursery.start_soon(_ask, member, question)


async def _ask(member: _Member, question: Callable[[_Member], Awaitable[None]]) -> None:
    with trio.move_on_after(_ASK_SECONDS), contextlib.suppress(TransientError, ModelUnavailable):
        await question(member)
        return
    member.skip_for_now()


def _affinity(member: _Member, prefix: str) -> bytes:
    """Rank a replica by rendezvous hashing, so that its loss moves only its own prefixes."""
    pair = f"{member.replica.endpoint} {prefix}".encode(errors="surrogatepass")
    return hashlib.blake2b(pair, digest_size=8).digest()


_SIZE = re.compile(r"(\d+(?:\.\d+)?)([mb])(?![a-z\d])")
_COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
_OUR_ARGS = (
    "--scheduling-policy=priority",
    "--enable-prompt-tokens-details",
    "--disable-uvicorn-access-log",
)
_RESERVED = re.compile("--(host|port|uds|model|api.key|served.model.name)(=|$)")


class VllmBackend:
    """Runs the model with this hub id, or in this folder, on a vLLM server of our own.

    `args` are more arguments for the server, and `command` starts it if vLLM is not installed
    beside FlashEvolve. They default to FLASHEVOLVE_VLLM_ARGS and FLASHEVOLVE_VLLM_COMMAND.
    Backends for one model share a server, which stops soon after the last has closed.
    """

    takes_tools = True

    def __init__(
        self,
        name: str,
        *,
        args: str | Sequence[str] | None = None,
        command: str | Sequence[str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or name.startswith("-"):
            raise ConfigError("vllm/ needs a hub id or a folder, as in vllm/Qwen/Qwen3-8B")
        self.name, self.small = name, _is_small(name)
        self._program = _words("command", command) or list(_COMMAND)
        self._args = _words("args", args)
        if taken := next(filter(None, map(_RESERVED.match, self._program + self._args)), None):
            raise ConfigError(
                f"vllm/ sets --{taken[1]} itself; remove it. To choose it, start the server "
                f"yourself and name the model hosted_vllm/{name}."
            )
        self._insist = args is not None or command is not None
        self._extra_body = body_fields(extra_body, "extra_body")
        self._open: tuple[Server, Replica] | None = None

    def __repr__(self) -> str:
        return f"VllmBackend({self.name!r})"

    @property
    def endpoint(self) -> str:
        return f"vllm/{self.name}"

    @property
    def context_length(self) -> int | None:
        return self._open[1].context_length if self._open else None

    async def open(self) -> None:
        """Start the server, or join it, and wait until it answers."""
        if self._open is None:
            server = acquire(self.name, self._command(), insist=self._insist)
            url = f"http://{HOST}:{server.port}"
            replica = Replica(
                self.name, base_url=url, api_key=server.key, extra_body=self._extra_body
            )
            self._open = server, replica
        await self._until_up()
        await self._opened[1].open()
        with contextlib.suppress(TransientError):  # it has died already, and will be restarted
            await self._opened[1].inspect()

    async def ready(self, request: Request) -> None:
        await self._until_up()

    async def complete(self, request: Request) -> Reply:
        server, replica = self._opened
        reply = await replica.complete(request)
        server.served()
        return reply

    async def queue_depth(self) -> tuple[int, int] | None:
        server, replica = self._opened
        return await replica.queue_depth() if server.is_up else None

    async def aclose(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            opened[0].release()
            await opened[1].aclose()

    @property
    def _opened(self) -> tuple[Server, Replica]:
        if self._open is None:
            raise RuntimeError("call open() before complete()")
        return self._open

    async def _until_up(self) -> None:
        server = self._opened[0]
        while not server.is_up:
            if not server.is_alive:
                raise ModelUnavailable(server.failure or f"vLLM for {self.name} was stopped")
            await trio.sleep(_POLL_SECONDS)

    def _command(self) -> list[str]:
        if os.name != "posix":
            raise ModelUnavailable("vLLM does not run on Windows. Use WSL, or hosted_vllm/NAME.")
        if self._program == list(_COMMAND) and importlib.util.find_spec("vllm") is None:
            raise ModelUnavailable(
                "vllm/ needs vLLM. Run: pip install 'flashevolve[vllm]'. "
                "If it is in another environment, set FLASHEVOLVE_VLLM_COMMAND; if a server is "
                f"running, name the model hosted_vllm/{self.name}."
            )
        model = [self.name] if self._program[-1] == "serve" else ["--model", self.name]
        return [*self._program, *model, *_OUR_ARGS, *self._args]


def _words(option: str, given: str | Sequence[str] | None) -> list[str]:
    variable = f"FLASHEVOLVE_VLLM_{option.upper()}"
    value = from_environment(variable) if given is None else given
    if isinstance(value, list | tuple):
        return list(map(str, value))
    with contextlib.suppress(ValueError):
        if isinstance(value, str):
            return shlex.split(value)
    raise ConfigError(f"{option} (or {variable}) must be a list, or text as for a shell")


def _is_small(name: str) -> bool:
    """Return whether the name gives a size under a billion parameters, such as 360M or 0.5B."""
    sizes = _SIZE.findall(name.rstrip("/").rpartition("/")[2].lower())
    return bool(sizes) and all(
        10 <= float(n) < 1000 if unit == "m" else float(n) < 1  # 1M is a context length
        for n, unit in sizes
    )
