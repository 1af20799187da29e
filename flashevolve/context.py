"""A stage's only way to the world. Each effect is looked up on the item's tape first."""

from __future__ import annotations

import contextvars
import functools
import math
import operator
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from flashevolve import events as ev
from flashevolve.attempt import Attempt
from flashevolve.backend import Message, Reply
from flashevolve.errors import CallFailed, ConfigError, RequestRefused, StageFailed
from flashevolve.fanout import open_fan_out
from flashevolve.items import Commit, Work
from flashevolve.pool import Pool, Scores
from flashevolve.values import Json, plain

T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound=ev.Call)

_MAX_BRANCHES = 1024

_branch = contextvars.ContextVar["Context | None"]("flashevolve branch", default=None)


class Context:
    """Effects, keyed by their order within this context. For concurrency use `map` or `fan_out`.

    An effect that was recorded is never made again: on resume and replay it returns at once with
    its recorded outcome. One that is cancelled leaves no record.
    """

    def __init__(self, attempt: Attempt, path: str = "") -> None:
        self._attempt, self._path = attempt, path
        self._item = attempt.live.item.id
        self._count = 0
        self._busy = False
        self._random: random.Random | None = None

    @property
    def random(self) -> random.Random:
        """Randomness that is the same whenever this stage runs on this item."""
        self._refuse_other_branch()
        self._random = self._random or random.Random(f"{self._attempt.name}/{self._path}")
        return self._random

    async def complete(
        self,
        model: str,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        metric_call: bool = False,
    ) -> Reply:
        """Ask the model that the job has under this role. Its own settings win over these.

        With `metric_call`, the request counts against the stage's cost. Raises `RequestRefused`
        if the server rejects the request. An outage never raises: it suspends the run.
        """
        request = _request(model, messages, max_tokens, temperature)
        make = functools.partial(self._attempt.call_model, charge=int(metric_call))
        reply = (await self._call(ev.ModelCalled, request, make)).reply
        assert reply is not None
        return reply

    async def call(
        self, function: Callable[..., Any], *args: Any, metric_call: bool = False
    ) -> Json:
        """Run user code, and return its result as plain JSON. Raises `CallFailed` if it raises.

        A blocking function runs in a thread, an `async def` on a shared asyncio loop.
        """
        make = functools.partial(
            self._attempt.call_code, function=function, args=args, charge=int(metric_call)
        )
        return plain((await self._call(ev.CodeCalled, plain(args), make)).value)

    def pool(self) -> Pool:
        """The pool as it is now."""
        key = self._key()
        self._attempt.command(ev.PoolRead(self._item, key))
        return self._attempt.live.pools[key]

    def send(self, work: Work) -> None:
        """Hand on a new item now, and carry on with this one."""
        self._attempt.check(work if isinstance(work, Work) else repr(work))
        self._attempt.command(ev.Sent(self._item, self._key(), work))

    def publish(self, scores: Scores) -> None:
        """Add the item's artifact to the pool provisionally, on partial scores.

        Returning `Commit` confirms it; any other end to the stage retracts it.
        """
        partial = Commit(scores)
        self._attempt.check(partial)
        self._attempt.command(ev.Offered(self._item, self._key(), partial))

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
            context = Context(self._attempt, f"{key}.{index}.")
            token = _branch.set(context)
            try:
                return await function(context, listed[index])
            finally:
                _branch.reset(token)

        return open_fan_out(self._attempt, key, branch, len(listed), limit)

    async def map(
        self, function: Callable[[Context, T], Awaitable[R]], inputs: Iterable[T]
    ) -> list[R]:
        """All the results of `fan_out`, in the order of the inputs."""
        async with self.fan_out(function, inputs) as results:
            finished = {index: result async for index, result in results}
        return [finished[index] for index in range(len(finished))]

    def _refuse_other_branch(self) -> None:
        current = _branch.get()
        if current is not None and current is not self and current._attempt is self._attempt:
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
        if (call := self._attempt.recall(kind, key, request)) is None:
            self._busy = True
            try:
                call = await make(key, request)
            finally:
                self._busy = False
        match call.failure:
            case None:
                return call
            case ev.Failure("refused", message):
                raise RequestRefused(message)
            case ev.Failure("raised", message):
                raise CallFailed(message)
            case failure:
                raise StageFailed(failure.message, fatal=True)


def _request(
    model: str, messages: str | Sequence[Message], max_tokens: int | None, temperature: float | None
) -> Json:
    """Checked before it is sent: a reply to a request that cannot be logged would be lost."""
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
    return request
