"""Gives a stage its models, user code and pool, looking each effect up on the tape first.

A fan-out's recorded deliveries are made first, each by running its branch inline against the tape.
Tasks start only when the record runs out. So a replay needs no scheduler, and a stage that left its
fan-out early leaves it at the same place again, with no record of the cut.
"""

from __future__ import annotations

import contextvars
import functools
import math
import operator
import random
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, get_args

import trio

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import redacted
from flashevolve._util.text import one_line
from flashevolve.backend import Message, Reply
from flashevolve.budget import Usage
from flashevolve.errors import CallFailed, ConfigError, RequestRefused, StageFailed
from flashevolve.items import Commit, Work
from flashevolve.pool import Artifact, Pool, Scores
from flashevolve.values import Json, plain

T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound=ev.Call)


class ScoredReply(NamedTuple):
    """What a metric was given. `artifact` made the reply, and is None if that was the item's."""

    row: Json
    text: str
    artifact: Artifact | None


class Effects(Protocol):
    """Looks up and makes the effects of one stage on one item.

    `name` is the same whenever that stage runs on that item, and `run_key` is one object for the
    whole run. `starts_tasks` is whether a fan-out may run past its recorded deliveries.
    """

    item_id: int
    name: str
    run_key: object
    starts_tasks: bool = True
    hints: tuple[str, ...] = ()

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

    def note_reply(self, reply: ScoredReply) -> None:
        """Keep a reply that a metric scores, if a replay is to score it again."""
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
        self._effects.command(ev.Delivered(self._effects.item_id, key, index))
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


# The context


_MAX_BRANCHES = 1024

_branch = contextvars.ContextVar["Context | None"]("flashevolve branch", default=None)


class Context:
    """Makes a stage's effects, one at a time. For concurrency use `map` or `fan_out`.

    An effect that was recorded is never made again: on resume and replay it returns at once with
    its recorded outcome. One that is cancelled leaves no record.

    `used` has what this context's own model calls took, by role, and `seconds` all its calls' time.
    """

    def __init__(self, attempt: Effects, path: str = "") -> None:
        self._effects, self._path = attempt, path
        self._item = attempt.item_id
        self.used: dict[str, Usage] = {}
        self.seconds = 0.0
        self._count = 0
        self._busy = False
        self._last_call: ev.Call | None = None
        self._random: random.Random | None = None

    @property
    def hints(self) -> tuple[str, ...]:
        """The hints that the run's owner had sent when this stage started, oldest first."""
        return self._effects.hints

    def hint_after(self, first: str | None) -> str:
        """Return the hint that the run began with, and then the later ones, a line for each."""
        return "\n".join(filter(None, (first, *self.hints)))

    @property
    def random(self) -> random.Random:
        """Randomness that is the same whenever this stage runs on this item."""
        self._refuse_other_branch()
        self._random = self._random or random.Random(f"{self._effects.name}/{self._path}")
        return self._random

    async def complete(
        self,
        model: str,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        schema: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        metric_call: bool = False,
    ) -> Reply:
        """Ask the model that the job has under this role. Its own settings win over these.

        `schema` is a JSON Schema for the reply, which only some servers enforce. `extra` has more
        fields for the request's body, and `tools` are in OpenAI's form. With `metric_call`, the
        request counts against the stage's cost. Raises `RequestRefused` if the server rejects the
        request. An outage never raises: it suspends the run.
        """
        request = model_request(
            model,
            messages,
            max_tokens=max_tokens,
            temperature=temperature,
            schema=schema,
            extra=extra,
            tools=tools,
        )
        make = functools.partial(self._effects.call_model, charge=int(metric_call))
        call = await self._call(ev.ModelCalled, request, make)
        self.used[model] = self.used[model] + call.price if model in self.used else call.price
        assert call.reply is not None
        return call.reply

    async def call(
        self, function: Callable[..., Any], *args: Any, metric_call: int = False
    ) -> Json:
        """Run user code, and return its result as plain JSON. Raises `CallFailed` if it raises.

        A blocking function runs in a thread, an `async def` on a shared asyncio loop. Either
        may use a `ModelHandle`. `metric_call` is True, or a count if it runs several examples.
        """
        if (charge := int(metric_call)) < 0:  # it would add to the budget
            raise StageFailed(f"metric_call must be 0 or more, got {metric_call}", fatal=True)
        make = functools.partial(
            self._effects.call_code, function=function, args=args, charge=charge
        )
        return plain((await self._call(ev.CodeCalled, plain(args), make)).value)

    def pool(self) -> Pool:
        """Return the pool as it is now."""
        return self._effects.read(self._key())[0]

    def state(self) -> Any:
        """Return the workflow's own state, from its reducer, as it is now."""
        return self._effects.read(self._key())[1]

    def send(self, work: Work) -> None:
        """Hand on a new item now, and carry on with this one."""
        self._effects.check(work if isinstance(work, Work) else repr(work))
        self._effects.command(ev.Sent(self._item, self._key(), work))

    def publish(self, scores: Scores) -> None:
        """Add the item's artifact to the pool provisionally, on partial scores.

        Returning `Commit` confirms it; any other end to the stage retracts it.
        """
        partial = Commit(scores)
        self._effects.check(partial)
        self._effects.command(ev.Offered(self._item, self._key(), partial))

    def report_bad_reply(
        self, cause: ev.BadReplyCause, detail: str, *, needed: bool = False
    ) -> None:
        """Count a reply that the stage could not use, such as a `malformed` or `oversize` one.

        `detail` should name the row. Refused, filtered, empty and cut-off calls are counted
        without this. If this context's last call was one, the report only adds its detail.

        `needed` says that a score rests on the reply, as on a judge's. A stage cannot commit if
        all of one model's replies to it were needed and `malformed`.
        """
        if cause not in (causes := get_args(ev.BadReplyCause)):
            raise StageFailed(f"a bad reply's cause is one of {causes}, got {cause!r}", fatal=True)
        call, self._last_call = self._last_call, None
        seen = bad_replies.cause_of(call)
        detail = one_line(redacted(str(detail)), bad_replies.MAX_DETAIL)
        bad = ev.BadReply(seen or cause, detail, counted=seen is not None)
        self._effects.report(bad, call, unreadable=needed and cause == "malformed")

    def add_detail(self, **detail: Json) -> None:
        """Add plain data to the stage's `Finished` event, if a watcher has asked for details."""
        self._effects.add_detail(detail)

    def note_reply(self, row: Json, text: str, artifact: Artifact | None = None) -> None:
        """Name the reply that is scored on one of the task's rows, for a replay with a metric.

        `artifact` is the candidate that made it, unless that is the item's own.
        """
        self._effects.note_reply(ScoredReply(row, text, artifact))

    def fan_out(
        self,
        function: Callable[[Context, T], Awaitable[R]],
        inputs: Iterable[T],
        *,
        limit: int = _MAX_BRANCHES,
    ) -> AbstractAsyncContextManager[AsyncIterator[tuple[int, R]]]:
        """Run `function(branch, input)` for each input, at most `limit` at once.

        Iterate inside the `async with` for `(index, result)` pairs as they finish; a branch's
        error is raised there. Leaving the block cancels the rest. Branches must share no state.
        """
        key, listed = self._key(), list(inputs)

        async def branch(index: int) -> R:
            context = Context(self._effects, f"{key}.{index}.")
            token = _branch.set(context)
            try:
                return await function(context, listed[index])
            finally:
                _branch.reset(token)

        return open_fan_out(self._effects, key, branch, len(listed), limit)

    async def map(
        self, function: Callable[[Context, T], Awaitable[R]], inputs: Iterable[T]
    ) -> list[R]:
        """Return all the results of `fan_out`, in the order of the inputs."""
        async with self.fan_out(function, inputs) as results:
            finished = {index: result async for index, result in results}
        return [finished[index] for index in range(len(finished))]

    def _refuse_other_branch(self) -> None:
        current = _branch.get()
        if current is not None and current is not self and current._effects is self._effects:
            raise StageFailed(
                "a branch used a context other than its own, so the order of its effects would "
                "not replay. Use the context that the branch's function is given.",
                fatal=True,
            )

    def _key(self) -> str:
        self._refuse_other_branch()
        if self._busy:
            raise StageFailed(
                "two tasks used one context at once, so the order of their effects would not "
                "replay. Use ctx.map or ctx.fan_out, and each branch's own context.",
                fatal=True,
            )
        self._count += 1
        return f"{self._path}{self._count}"

    async def _call(
        self, kind: type[C], request: Json, make: Callable[[str, Json], Awaitable[C]]
    ) -> C:
        key = self._key()
        if (call := self._effects.recall(kind, key, request)) is None:
            self._busy = True
            try:
                call = await make(key, request)
            finally:
                self._busy = False
        self._last_call = call
        self.seconds += call.seconds
        return succeeded(call)
