"""Provides `hosted_vllm/`, which attaches to running servers, and `vllm/`, which starts one."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from flashevolve.adapters.models.http.access import from_environment
from flashevolve.adapters.models.vllm import server as vllm_server
from flashevolve.adapters.models.vllm.replicas import Balancer, Replica
from flashevolve.backend import Reply, Request
from flashevolve.errors import ConfigError, ModelUnavailable, TransientError
from flashevolve.models.model import body_fields

__all__ = ["HostedVllmBackend", "VllmBackend"]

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
