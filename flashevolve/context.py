"""Gives a stage its models, user code and pool, looking each effect up on the tape first."""

from __future__ import annotations

import contextvars
import functools
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, get_args

from flashevolve import bad_replies
from flashevolve import events as ev
from flashevolve._util.diagnostics import redacted
from flashevolve._util.text import one_line
from flashevolve.backend import Message, Reply
from flashevolve.budget import Usage
from flashevolve.effects import Effects, model_request, open_fan_out, succeeded
from flashevolve.errors import StageFailed
from flashevolve.items import Commit, Work
from flashevolve.pool import Pool, Scores
from flashevolve.values import Json, plain

T = TypeVar("T")
R = TypeVar("R")
C = TypeVar("C", bound=ev.Call)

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
