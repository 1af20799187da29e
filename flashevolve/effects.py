"""Defines how a stage's effects reach its run: requests, their recorded outcomes and fan-outs.

Recorded deliveries are made first, each by running its branch inline against the tape. Tasks
start only when the record runs out. So a replay needs no scheduler, and a stage that left its
fan-out early leaves it at the same place again, with no record of the cut.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Generic, Protocol, TypeVar

import trio

from flashevolve import events as ev
from flashevolve.backend import Message
from flashevolve.errors import CallFailed, ConfigError, RequestRefused, StageFailed
from flashevolve.events import Delivered
from flashevolve.pool import Pool
from flashevolve.values import Json, plain

C = TypeVar("C", bound=ev.Call)


class Effects(Protocol):
    """Looks up and makes the effects of one stage on one item.

    `name` is the same whenever that stage runs on that item, and `run_key` is one object for the
    whole run. `starts_tasks` is whether a fan-out may run past its recorded deliveries.
    """

    item_id: int
    name: str
    run_key: object
    starts_tasks: bool = True

    def recall(self, kind: type[C], key: str, request: Json) -> C | None:
        """Return the recorded outcome of this call, or None if it has to be made."""

    def command(self, effect: ev.Effect) -> None:
        """Tell the ledger, unless it has been told."""

    def read(self, key: str) -> tuple[Pool, Any]:
        """Record a read, and return the pool and the reducer's state as they were at it."""

    def check(self, outcome: object) -> None:
        """Fail for good on an answer that the ledger could not act on."""

    def report(self, bad: ev.BadReply, call: ev.Call | None, *, unreadable: bool) -> None:
        """Keep a report on a call for the end of the stage, and whether it was `unreadable`."""

    def add_detail(self, detail: Json) -> None:
        """Keep a detail for the end of the stage, if anyone wants it."""
        return

    def next_delivery(self, key: str, undelivered: Collection[int]) -> int | None:
        """Return the branch that was delivered under this key, or None if that is still open."""

    async def call_model(self, key: str, request: Json, *, charge: int) -> ev.ModelCalled:
        """Ask a model, and record the outcome."""

    async def call_code(
        self, key: str, request: Json, *, function: Any, args: Sequence[Any], charge: int
    ) -> ev.CodeCalled:
        """Run user code, and record the outcome."""

    async def leave_fan_out(
        self, key: str, branch: Callable[[int], Awaitable[object]], undelivered: Sequence[int]
    ) -> None:
        """Hear that a fan-out has ended."""
        return


# Requests and their outcomes


def model_request(
    model: str,
    messages: str | Sequence[Message],
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    schema: Mapping[str, Json] | None = None,
    extra: Mapping[str, Json] | None = None,
    tools: Sequence[Mapping[str, Json]] = (),
) -> Json:
    """Check a request and make it plain data, since one that cannot be logged loses its reply."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    listed = plain(messages)
    if type(listed) is not list or not set(map(type, listed)) <= {dict}:
        raise ConfigError("messages must be text, or a list of dicts with a role and content")
    request: Json = {"model": str(plain(model)), "messages": listed}
    if max_tokens is not None:
        request["max_tokens"] = operator.index(max_tokens)
    if temperature is not None:
        if not math.isfinite(temperature):
            raise ConfigError(f"temperature must be a finite number, got {temperature!r}")
        request["temperature"] = float(temperature)
    for name, fields in (("schema", schema), ("extra", extra)):
        if not isinstance(fields, Mapping | None):
            raise ConfigError(f"{name} must be a dict, got a {type(fields).__name__}")
        if fields:
            request[name] = plain(fields)
    if tools:
        request["tools"] = plain(tools)
    return request


def succeeded(call: C) -> C:
    """Return the call, or raise its failure."""
    match call.failure:
        case None:
            return call
        case ev.Failure("refused", message, cause, status, body):
            raise RequestRefused(message, cause=cause, status=status, body=body)
        case ev.Failure("raised", message):
            raise CallFailed(message)
        case failure:
            raise StageFailed(failure.message, fatal=True)


# Fan-outs


R = TypeVar("R")

_GROUP_SIZE = 32  # tasks started or cancelled in one turn of the event loop, to keep it short
_MAX_GROUPS = 32  # in a run, besides each fan-out's first; more could only wait at the gate

_group_limits = weakref.WeakKeyDictionary[object, trio.CapacityLimiter]()


class _FanOut(Generic[R]):
    def __init__(
        self,
        effects: Effects,
        key: str,
        branch: Callable[[int], Awaitable[R]],
        size: int,
        limit: int,
        nursery: trio.Nursery | None,
    ) -> None:
        self._effects, self._key, self._branch = effects, key, branch
        self._size, self._limit, self._nursery = size, max(1, limit), nursery
        self._results: trio.MemoryReceiveChannel[tuple[int, R | Exception]] | None = None
        self._groups: list[trio.CancelScope] = []
        self._closing = False
        self.undelivered = dict.fromkeys(range(size))

    def __aiter__(self) -> _FanOut[R]:
        return self

    async def __anext__(self) -> tuple[int, R]:
        if not self.undelivered:
            raise StopAsyncIteration
        key = f"{self._key}#{self._size - len(self.undelivered)}"
        index = None if self._results else self._effects.next_delivery(key, self.undelivered)
        if index is not None:
            del self.undelivered[index]
            return index, await self._branch(index)
        self._results = self._results or self._start()
        index, result = await self._results.receive()
        del self.undelivered[index]
        self._effects.command(Delivered(self._effects.item_id, key, index))
        if isinstance(result, Exception):
            raise result
        return index, result

    async def close(self) -> None:
        """Cancel the newest tasks first, so that none takes a gate slot that another frees."""
        self._closing = True
        for group in reversed(self._groups[1:]):
            group.cancel()
            await trio.lowlevel.cancel_shielded_checkpoint()

    def _start(self) -> trio.MemoryReceiveChannel[Any]:
        send, receive = trio.open_memory_channel[Any](self._size)
        tasks = min(self._limit, len(self.undelivered))
        assert self._nursery is not None
        self._start_group(self._nursery, tasks, iter(list(self.undelivered)), send)
        return receive

    def _start_group(
        self, group: trio.Nursery, tasks: int, indices: Iterator[int], results: Any
    ) -> None:
        assert self._nursery is not None
        self._groups.append(group.cancel_scope)
        for _ in range(min(tasks, _GROUP_SIZE)):
            group.start_soon(self._work, indices, results)
        if tasks > _GROUP_SIZE:
            self._nursery.start_soon(self._start_next_group, tasks - _GROUP_SIZE, indices, results)

    async def _start_next_group(self, tasks: int, indices: Iterator[int], results: Any) -> None:
        places = _group_limits.setdefault(self._effects.run_key, trio.CapacityLimiter(_MAX_GROUPS))
        async with places, trio.open_nursery() as group:
            if not self._closing and operator.length_hint(indices):
                self._start_group(group, tasks, indices, results)

    async def _work(self, indices: Iterator[int], results: trio.MemorySendChannel[Any]) -> None:
        for index in indices:
            if self._closing:
                return
            try:
                results.send_nowait((index, await self._branch(index)))
            except Exception as error:
                results.send_nowait((index, error))
                await trio.lowlevel.checkpoint()


@asynccontextmanager
async def open_fan_out(
    effects: Effects, key: str, branch: Callable[[int], Awaitable[R]], size: int, limit: int
) -> AsyncIterator[AsyncIterator[tuple[int, R]]]:
    raised: BaseException | None = None
    async with trio.open_nursery() if effects.starts_tasks else nullcontext() as nursery:
        fan_out = _FanOut(effects, key, branch, size, limit, nursery)
        try:
            yield fan_out
        except trio.Cancelled:
            raise
        except BaseException as error:  # raised below, so that it arrives as itself, not a group
            raised = error
        if nursery:
            await fan_out.close()
            nursery.cancel_scope.cancel()
    await effects.leave_fan_out(key, branch, list(fan_out.undelivered))
    if raised is not None:
        raise raised
