"""Defines the two executors: processes on this machine, and a Ray cluster that is running.

Ray's driver ends its process when the cluster dies, and a process can have only one. So it lives
in a child of ours (`ray_driver`), and the ledger's process never imports Ray.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import numbers
import os
import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn

import attrs
import trio

from flashevolve._util.diagnostics import SECRET_NAME, logger
from flashevolve.adapters.executors import wire
from flashevolve.adapters.executors.wire import WORKER, Link, ModuleProcess, linked_to
from flashevolve.adapters.executors.worker_pool import (
    PoolConfig,
    open_worker_pool,
)
from flashevolve.budget import given, positive, whole
from flashevolve.errors import ConfigError, FlashEvolveError
from flashevolve.usercode.executor import Reserve
from flashevolve.values import FrozenMap

_DRIVER = "flashevolve.adapters.executors.ray_driver"
_IDLE_SECONDS = 60
_ATTACHING_SECONDS = 120  # at least, since Ray takes a while to load and to upload files


def _as_variable_names(names: Iterable[str]) -> tuple[str, ...]:
    """Check that each name is set. The error quotes none, since a key may stand in its place."""
    listed = (names,) if isinstance(names, str) else names
    if not isinstance(listed, list | tuple | set) or not all(
        isinstance(name, str) and name in os.environ for name in listed
    ):
        raise ConfigError(
            "env lists the names of environment variables that are set here, as in "
            "env=['SEARCH_API_KEY'], or --worker-env SEARCH_API_KEY"
        )
    return tuple(listed)


@attrs.frozen
class Processes:
    """Runs each call in one of `workers` processes, by default one for each CPU.

    A call that works for more than `timeout` seconds is killed with its process group. Workers
    inherit no environment variable that is named like a key, unless `env` lists it.
    """

    workers: int | None = attrs.field(default=None, validator=whole)
    timeout: float | None = attrs.field(default=None, validator=positive)
    env: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_as_variable_names)

    def open(self) -> AbstractAsyncContextManager[Reserve]:
        return open_worker_pool(PoolConfig(self._start, self.workers or _cpus(), self.timeout))

    def _start(self) -> AbstractAsyncContextManager[Link]:
        env = {k: v for k, v in os.environ.items() if k in self.env or not SECRET_NAME.search(k)}
        return linked_to(ModuleProcess(WORKER, env))


def _cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _as_address(address: str) -> str:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    port = str(address).rpartition(":")[2]
    if address != "auto" and not (isinstance(address, str) and ":" in address and port.isdigit()):
        raise ConfigError(  # "local" or None would make Ray start a cluster
            "the address of a running Ray cluster is 'auto', 'HOST:PORT' or 'ray://HOST:PORT', "
            f"got {address!r}"
        )
    return address


def _as_resources(resources: Mapping[str, float] | None) -> FrozenMap[str, float]:
    if not isinstance(resources, Mapping | None) or not all(
        isinstance(name, str) and isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf
        for name, amount in (resources or {}).items()
    ):
        raise ConfigError(
            f"resources are amounts by name, as in {{'CPU': 2, 'GPU': 0.5}}, got {resources!r}"
        )
    wanted = {"CPU": 1, **(resources or {})}
    if not any(wanted.values()):
        raise ConfigError("a worker needs some resource, or Ray would start them without limit")
    return FrozenMap({name: float(amount) for name, amount in wanted.items()})


@attrs.frozen
class Ray:
    """Runs each call in a worker that Ray has placed, and that holds `resources` (one CPU).

    There are as many workers as calls wait for and the cluster has room for, up to `workers`.
    `timeout` is as for `Processes`, `env` lists environment variables to copy to the workers, and
    `runtime_env` is Ray's. The run is suspended if for `patience` seconds the cluster does not
    answer, or has no node with the resources.
    """

    address: str = attrs.field(default="auto", converter=_as_address)
    resources: Mapping[str, float] = attrs.field(default=None, converter=_as_resources)
    timeout: float | None = attrs.field(default=None, validator=positive)
    workers: int | None = attrs.field(default=None, kw_only=True, validator=whole)
    env: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_as_variable_names)
    runtime_env: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    patience: float = attrs.field(default=300, kw_only=True, validator=[given, positive])

    def __attrs_post_init__(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("Ray is not installed. Run: pip install 'flashevolve[ray]'")

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Reserve]:
        env = {name: os.environ[name] for name in self.env}
        driver = ModuleProcess(_DRIVER, {"RAY_USAGE_STATS_ENABLED": "0", **os.environ}, grace=1)
        async with linked_to(driver) as link, trio.open_nursery() as nursery:
            await link.send(wire.to_worker(self, env))
            await self._attached(link)
            nursery.start_soon(self._watch, link)
            start = functools.partial(_new_worker, driver.socket)
            async with open_worker_pool(
                PoolConfig(start, self.workers, self.timeout, _IDLE_SECONDS)
            ) as reserve:
                yield reserve
            nursery.cancel_scope.cancel()

    async def _attached(self, link: Link) -> None:
        seconds = max(self.patience, _ATTACHING_SECONDS)
        message = ["lost", f"it did not answer in {seconds:g} s"]
        with trio.move_on_after(seconds):
            message = await link.receive()
        if message != ["ready"]:
            self._give_up("cannot attach to", message)

    async def _watch(self, link: Link) -> None:
        while (message := await link.receive())[0] == "waiting":
            logger().warning("waiting for Ray", cause=message[1])
        self._give_up("cannot go on with", message)

    def _give_up(self, what: str, message: wire.Message) -> NoReturn:
        kind, cause = message
        if kind == "ended":
            cause = f"Ray's driver {cause}, as it does when it loses the head or its own node"
        raise FlashEvolveError(f"{what} the Ray cluster at {self.address}: {cause}")


@contextlib.asynccontextmanager
async def _new_worker(driver: socket.socket) -> AsyncIterator[Link]:
    """Ask for a worker, by giving the driver a socket for it."""
    ours, theirs = socket.socketpair()
    with contextlib.closing(Link(ours)) as link:
        with theirs, contextlib.suppress(OSError):  # the link then reports a loss
            socket.send_fds(driver, [b"."], [theirs.fileno()])
        yield link
