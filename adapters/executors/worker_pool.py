"""Starts workers as calls wait, and replaces those that are lost, for both executors."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, NoReturn, TypeAlias

import attrs
import trio

from flashevolve._util.diagnostics import logger, redacted
from flashevolve.adapters.executors import wire
from flashevolve.adapters.executors.payloads import KEPT, Payload, PayloadPacker, name_of
from flashevolve.adapters.executors.wire import Link, Message
from flashevolve.errors import (
    CallFailed,
    FlashEvolveError,
    RequestRefused,
    StageFailed,
)
from flashevolve.usercode.executor import Reserve, RunCode
from flashevolve.usercode.handle import LocalChannel, current_channel
from flashevolve.values import Json

# One worker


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


# The pool


_MAX_CRASHES, _MAX_LOSSES, _MAX_FAILED_STARTS = 3, 10, 3
_STARTING_AT_ONCE = 32
_PAUSE_SECONDS = 0.5

_ERRORS: dict[str, Callable[[str], Exception]] = {
    "fatal": functools.partial(StageFailed, fatal=True),
    "failed": StageFailed,
    "refused": RequestRefused,
    "raised": CallFailed,
}


@attrs.frozen
class PoolConfig:
    """Sets up a pool. `start` links to a new worker, which stops after `idle` idle seconds."""

    start: Callable[[], contextlib.AbstractAsyncContextManager[Link]]
    workers: int | None
    timeout: float | None
    idle: float = math.inf


@contextlib.asynccontextmanager
async def open_worker_pool(config: PoolConfig) -> AsyncIterator[Reserve]:
    async with trio.open_nursery() as nursery:
        yield _WorkerPool(config, nursery).reserve
        nursery.cancel_scope.cancel()


@attrs.define(eq=False)
class _Reservation:
    worker: WorkerHandle | None = None
    served: trio.Event = attrs.Factory(trio.Event)


class _WorkerPool:
    def __init__(self, config: PoolConfig, nursery: trio.Nursery) -> None:
        self._config, self._nursery, self._packer = config, nursery, PayloadPacker()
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
        channel, timeout = current_channel.get(), self._config.timeout or math.inf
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
            worker.lifetime.deadline = trio.current_time() + self._config.idle

    async def _reclaim(self, worker: WorkerHandle) -> None:
        await worker.cancel_call()
        self._offer(worker)

    def _scale_up(self) -> None:
        wanted = min(len(self._waiting), _STARTING_AT_ONCE)
        while self._starting < wanted and self._size < (self._config.workers or math.inf):
            self._size += 1
            self._starting += 1
            self._nursery.start_soon(self._run_worker, name="flashevolve worker")

    async def _run_worker(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            async with self._config.start() as link:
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
