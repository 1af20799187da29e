"""Provides `hosted_vllm/`, which attaches to running servers, and `vllm/`, which starts one.

A `Replica` talks to one server, using what it offers beyond OpenAI's API. A `Balancer` shares a
model's requests among several.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import math
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Set
from typing import Any

import attrs
import httpx
import trio

from flashevolve.adapters.models import vllm_server
from flashevolve.adapters.models.http.access import Service, from_environment
from flashevolve.adapters.models.http.bodies import count, field
from flashevolve.adapters.models.http.chat import Post, decode
from flashevolve.adapters.models.http.completions import CompletionsBackend
from flashevolve.backend import HttpRequest, Reply, Request
from flashevolve.errors import ConfigError, ModelUnavailable, TransientError
from flashevolve.models.failures import Failure
from flashevolve.models.model import body_fields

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
_IMBALANCE = 1.25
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


class Balancer:
    """Sends requests with one prefix to one replica, which caches it, until that is too busy."""

    takes_tools = True

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._members = list(map(_Member, replicas))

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
            f"{self._members[0].replica.name} is not served at {self.endpoint}. "
            f"Name one that is: {', '.join(sorted(offered))}."
        )

    def _choose(self, request: Request) -> _Member:
        serving = self._serving()
        healthy = [member for member in serving if member.skipped_until <= trio.current_time()]
        if len(healthy) <= 1:
            return min(serving, key=lambda member: member.skipped_until)
        most = math.ceil(_IMBALANCE * (1 + sum(m.in_flight for m in healthy)) / len(healthy))
        prefix = "".join(str(first.get("content"))[:_PREFIX] for first in request.messages[:1])
        with_room = (member for member in healthy if member.in_flight < most)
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
_POLL_SECONDS = 0.1


class HostedVllmBackend(Balancer):
    """Reaches the model `name` on running vLLM servers.

    `base_url` is one URL or a list of them, and defaults to those in HOSTED_VLLM_API_BASE, with
    commas between. Those that serve the model share its requests.
    """

    def __init__(
        self, name: str, *, base_url: str | Sequence[str] | None = None, **options: Any
    ) -> None:
        urls = base_url or from_environment(*Replica.service.url_variables)
        listed = urls if isinstance(urls, list | tuple) else str(urls).split(",")
        distinct = dict.fromkeys(filter(None, (str(url).strip() for url in listed))) or [""]
        super().__init__([Replica(name, base_url=url, **options) for url in distinct])
        self.name, self.small = name, _is_small(name)

    def __repr__(self) -> str:
        return f"HostedVllmBackend({self.name!r}, base_url={self.endpoint.split()!r})"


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
        self._open: tuple[vllm_server.Server, Replica] | None = None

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
            server = vllm_server.acquire(self.name, self._command(), insist=self._insist)
            url = f"http://{vllm_server.HOST}:{server.port}"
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
    def _opened(self) -> tuple[vllm_server.Server, Replica]:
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
