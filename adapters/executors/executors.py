"""Defines the two executors, processes here and a running Ray cluster, and their pool of workers.

The pool starts workers as calls wait, and replaces those that are lost. Ray's driver ends its
process when the cluster dies, and a process can have only one. So it lives in a child of ours
(`ray_driver`), and the ledger's process never imports Ray.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import numbers
import os
import socket
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NoReturn, TypeAlias

import attrs
import trio

from flashevolve._util.diagnostics import SECRET_NAME, logger, redacted
from flashevolve.adapters.executors import wire
from flashevolve.adapters.executors.payloads import KEPT, Payload, PayloadPacker, name_of
from flashevolve.adapters.executors.wire import WORKER, Link, Message, ModuleProcess, linked_to
from flashevolve.budget import given, positive, whole
from flashevolve.errors import (
    CallFailed,
    ConfigError,
    FlashEvolveError,
    RequestRefused,
    StageFailed,
)
from flashevolve.usercode import LocalChannel, Reserve, RunCode, current_channel
from flashevolve.values import FrozenMap, Json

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
        return _open_pool(self._start, self.workers or _cpus(), self.timeout)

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
            async with _open_pool(start, self.workers, self.timeout, _IDLE_SECONDS) as reserve:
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


StartWorker: TypeAlias = Callable[[], AbstractAsyncContextManager[Link]]
Ending: TypeAlias = Literal["value", "error", "timeout", "crashed", "lost"]

_LOADING_SECONDS = 900
_CANCEL_SECONDS = 2
_LATE_SECONDS = 1
_GONE = ("ended", "lost")


class WorkerHandle:
    def __init__(self, link: Link) -> None:
        self.busy = False
        self.lifetime = trio.CancelScope()
        self._link = link
        self._gone: wire.Message | None = None
        self._has: OrderedDict[int, None] = OrderedDict()
        # Neither fills up: a worker has one call, and each of its requests has a waiter.
        self._to_outbox, self._outbox = trio.open_memory_channel[bytes](math.inf)
        self._to_inbox, self._inbox = trio.open_memory_channel[wire.Message](math.inf)

    @property
    def usable(self) -> bool:
        return self._gone is None and not self.lifetime.cancel_called

    async def serve(self) -> None:
        """Carry messages until the worker is gone or dismissed. No cancelled call cuts a frame."""
        with self.lifetime, self._to_inbox:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                while (message := await self._link.receive())[0] not in _GONE:
                    self._to_inbox.send_nowait(message)
                self._gone = message
                nursery.cancel_scope.cancel()

    async def call(
        self, payload: Payload, args: bytes, channel: LocalChannel, timeout: float
    ) -> tuple[Ending, wire.Message]:
        """Run one call. Cancelling leaves the worker `busy`, until `cancel_call`."""
        self.busy = True
        self._to_outbox.send_nowait(self._call_frame(payload, args))
        deadline = _Deadline()
        async with trio.open_nursery() as requests:
            while True:
                with deadline.scope:
                    while (message := await self._next())[0] in ("began", "ask"):
                        if message[0] == "began":
                            deadline.start(timeout)
                        else:
                            deadline.pause()
                            requests.start_soon(self._answer, channel, deadline, *message[1:])
                if not deadline.extended():
                    break
            requests.cancel_scope.cancel()
        if deadline.scope.cancelled_caught:
            return await self._overdue(deadline.began)
        self.busy = False
        if message[0] == "ended":
            ending: Ending = "crashed" if deadline.began else "lost"
            return ending, [f"its process {message[1]}"]
        return message[0], message[1:]

    async def cancel_call(self) -> None:
        """End a cancelled call. Code that takes no notice costs its worker."""
        self._to_outbox.send_nowait(wire.to_worker("cancel"))
        with trio.move_on_after(_CANCEL_SECONDS):
            while (await self._next())[0] in ("began", "ask"):
                pass
            self.busy = False
        if self.busy:
            self.lifetime.cancel()

    async def _overdue(self, began: bool) -> tuple[Ending, wire.Message]:
        """Kill a silent worker, and tell a call that was too slow from a node that is lost."""
        await self._link.hang_up()
        while (message := await self._next())[0] not in _GONE:
            pass
        if message[0] == "lost":
            return "lost", message[1:]
        return ("timeout", []) if began else ("lost", ["it hung while loading your code"])

    async def _next(self) -> wire.Message:
        try:
            return await self._inbox.receive()
        except trio.EndOfChannel:
            return self._gone or ["lost", "it was dismissed"]

    async def _write(self) -> None:
        async for frame in self._outbox:
            await self._link.send(frame)

    async def _answer(
        self, channel: LocalChannel, deadline: _Deadline, number: int, request: Json
    ) -> None:
        try:
            frame = wire.to_worker("reply", number, await channel.answer(request))
        except FlashEvolveError as error:
            frame = wire.to_worker("reply", number, error)
        self._to_outbox.send_nowait(frame)
        deadline.resume()

    def _call_frame(self, payload: Payload, args: bytes) -> bytes:
        new = {}
        for each in payload.with_needs():
            if each.number not in self._has:
                new[each.number], self._has[each.number] = each.data, None
            self._has.move_to_end(each.number)
        forget = [self._has.popitem(last=False)[0] for _ in range(len(self._has) - KEPT)]
        return wire.to_worker(
            "call", _own_paths() if new else [], new, forget, payload.number, args
        )


def _own_paths() -> list[str]:
    """Return the paths of the user's modules. A worker has its own Python's libraries."""
    libraries = tuple(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    return [path for path in map(str, sys.path) if not path.startswith(libraries)]


class _Deadline:
    """Limits a call's time, and pauses while it awaits a model: an outage is not its fault."""

    def __init__(self) -> None:
        self.began = False
        self.scope = trio.move_on_after(_LOADING_SECONDS)
        self._waits, self._left, self._allowed = 0, math.inf, float(_LOADING_SECONDS)

    def start(self, seconds: float) -> None:
        self.began, self._allowed = True, seconds
        self.scope.deadline = trio.current_time() + seconds

    def extended(self) -> bool:
        """Allow more time if it ran out while this process was suspended, and say if so."""
        late = trio.current_time() - self.scope.deadline
        if suspended := self.scope.cancelled_caught and late > _LATE_SECONDS:
            self.scope = trio.move_on_after(self._allowed)
        return suspended

    def pause(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self._left = self.scope.deadline - trio.current_time()
            self.scope.deadline = math.inf

    def resume(self) -> None:
        self._waits -= 1
        if not self._waits:
            self.start(self._left)


_MAX_CRASHES, _MAX_LOSSES, _MAX_FAILED_STARTS = 3, 10, 3
_STARTING_AT_ONCE = 32
_PAUSE_SECONDS = 0.5

_ERRORS: dict[str, Callable[[str], Exception]] = {
    "fatal": functools.partial(StageFailed, fatal=True),
    "failed": StageFailed,
    "refused": RequestRefused,
    "raised": CallFailed,
}


@contextlib.asynccontextmanager
async def _open_pool(
    start: StartWorker, workers: int | None, timeout: float | None, idle: float = math.inf
) -> AsyncIterator[Reserve]:
    """Run a pool. `start` links to a new worker, which stops after `idle` idle seconds."""
    async with trio.open_nursery() as nursery:
        yield _WorkerPool(nursery, start, workers or math.inf, timeout or math.inf, idle).reserve
        nursery.cancel_scope.cancel()


@attrs.define(eq=False)
class _Reservation:
    worker: WorkerHandle | None = None
    served: trio.Event = attrs.Factory(trio.Event)


class _WorkerPool:
    def __init__(
        self, nursery: trio.Nursery, start: StartWorker, most: float, timeout: float, idle: float
    ) -> None:
        self._nursery, self._start, self._packer = nursery, start, PayloadPacker()
        self._most, self._timeout, self._idle_seconds = most, timeout, idle
        self._waiting: OrderedDict[_Reservation, None] = OrderedDict()
        self._idle: dict[WorkerHandle, None] = {}
        self._size = self._starting = 0

    @contextlib.asynccontextmanager
    async def reserve(self) -> AsyncIterator[RunCode]:
        reservation = _Reservation()
        try:
            await self._take(reservation)
            yield functools.partial(self._run, reservation)
        finally:
            self._waiting.pop(reservation, None)
            if reservation.worker and reservation.worker.busy and reservation.worker.usable:
                self._nursery.start_soon(self._reclaim, reservation.worker)
            elif reservation.worker:
                self._offer(reservation.worker)

    async def _run(
        self, reservation: _Reservation, function: Callable[..., Any], *args: Any
    ) -> Any:
        channel, timeout = current_channel.get(), self._timeout
        assert isinstance(channel, LocalChannel)
        payload, packed = await self._packer.pack(function, args)
        endings: list[Ending] = []
        while True:
            assert reservation.worker is not None
            ending, details = await reservation.worker.call(payload, packed, channel, timeout)
            if ending == "value":
                return details[0]
            endings.append(ending)
            if ending in ("error", "timeout") or endings.count("crashed") == _MAX_CRASHES:
                raise _error(name_of(function), ending, details, timeout)
            if endings.count("lost") == _MAX_LOSSES:
                self._nursery.start_soon(_suspend, f"one call lost {_MAX_LOSSES} workers", *details)
                await trio.sleep_forever()
            logger().warning("a worker was lost; its call will run again", cause=details[0])
            channel.start_over()
            await self._take(reservation, first=True)

    async def _take(self, reservation: _Reservation, *, first: bool = False) -> None:
        reservation.worker, reservation.served = None, trio.Event()
        self._waiting[reservation] = None
        self._waiting.move_to_end(reservation, last=not first)
        while self._idle and reservation.worker is None:
            self._offer(self._idle.popitem()[0])  # the latest, so that spare ones stay idle
        self._scale_up()
        await reservation.served.wait()

    def _offer(self, worker: WorkerHandle) -> None:
        if not worker.usable:
            return
        if self._waiting:
            reservation = self._waiting.popitem(last=False)[0]
            reservation.worker, worker.lifetime.deadline = worker, math.inf
            reservation.served.set()
        else:
            self._idle[worker] = None
            worker.lifetime.deadline = trio.current_time() + self._idle_seconds

    async def _reclaim(self, worker: WorkerHandle) -> None:
        await worker.cancel_call()
        self._offer(worker)

    def _scale_up(self) -> None:
        wanted = min(len(self._waiting), _STARTING_AT_ONCE)
        while self._starting < wanted and self._size < self._most:
            self._size += 1
            self._starting += 1
            self._nursery.start_soon(self._run_worker, name="flashevolve worker")

    async def _run_worker(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            async with self._start() as link:
                kind, *cause = await link.receive()
                if kind == "ready":
                    await self._serve(WorkerHandle(link))
                    break
            await trio.sleep(_PAUSE_SECONDS)
        else:
            why = f"its process {cause[0]}" if kind == "ended" else cause[0]
            await _suspend("no worker could start", why)
        self._size -= 1
        self._scale_up()

    async def _serve(self, worker: WorkerHandle) -> None:
        self._starting -= 1
        self._offer(worker)
        self._scale_up()
        await worker.serve()
        self._idle.pop(worker, None)


async def _suspend(what: str, cause: str) -> NoReturn:
    """Stop the run and fail no item, by raising in the pool's own nursery."""
    raise FlashEvolveError(f"{what}. Of the last: {cause}")


def _error(name: str, ending: Ending, details: Message, timeout: float) -> Exception:
    if ending == "timeout":
        return CallFailed(f"{name} passed its time limit of {timeout:g} s, and was killed")
    if ending == "crashed":
        return CallFailed(f"{name} took down {_MAX_CRASHES} workers. Of the last: {details[0]}")
    kind, message, frames = details
    error = _ERRORS[kind](redacted(message))  # a worker does not know this process's keys
    error.add_note(f"In the worker:\n{frames}".rstrip())
    return error
