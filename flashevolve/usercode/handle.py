"""Lets user code ask a run's models, and carries its requests back to the run.

A request on it is keyed by the enclosing call, its own hash and its occurrence. So when a crash
makes the call run again, the requests that it had finished are answered from the tape, in
whatever order its threads make them.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import hashlib
import json
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import sniffio
import trio

from flashevolve.backend import Message, Reply
from flashevolve.context import model_request
from flashevolve.errors import StageFailed
from flashevolve.values import Json

NESTED = ">"
"""In an effect's key, it follows the key of the call that made the request."""


class CallCancelled(BaseException):
    """Tells user code that its call was cancelled. No `except Exception` retry loop catches it."""


class ModelChannel(Protocol):
    """A thread-safe channel for user code's model requests."""

    @property
    def closed(self) -> threading.Event:
        """Set once the call has returned or been cancelled."""

    def ask(self, request: Json) -> Future[Reply]: ...


current_channel = contextvars.ContextVar[ModelChannel | None]("flashevolve channel", default=None)


class LocalChannel:
    """A model channel for code that runs in the ledger's own process."""

    def __init__(
        self, key: str, make: Callable[[str, Json], Awaitable[Reply]], nursery: trio.Nursery
    ) -> None:
        self.closed = threading.Event()
        self._key, self._make, self._nursery = key, make, nursery
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.current_thread()  # not its id, which a later thread may get
        self._context = contextvars.copy_context()
        self._asked: Counter[str] = Counter()

    @property
    def in_loop(self) -> bool:
        """Whether this is the ledger's thread, where a simulation awaits user code."""
        return threading.current_thread() is self._thread

    async def answer(self, request: Json) -> Reply:
        """Make a request from a trio task."""
        digest = hashlib.blake2b(json.dumps(request).encode(), digest_size=8).hexdigest()
        self._asked[digest] += 1
        return await self._make(f"{self._key}{NESTED}{digest}.{self._asked[digest]}", request)

    def start_over(self) -> None:
        """Let a call that is about to run again reuse the replies that it has paid for."""
        self._asked.clear()

    def ask(self, request: Json) -> Future[Reply]:
        future: Future[Reply] = Future()
        future.set_running_or_notify_cancel()
        try:
            self._token.run_sync_soon(self._start, request, future)
        except trio.RunFinishedError:
            future.set_exception(CallCancelled())
        return future

    def _start(self, request: Json, future: Future[Reply]) -> None:
        if self.closed.is_set():
            future.set_exception(CallCancelled())
        else:
            self._context.run(self._nursery.start_soon, settle, self, request, future)


async def settle(channel: LocalChannel, request: Json, future: Future[Reply]) -> None:
    try:
        future.set_result(await channel.answer(request))
    except Exception as error:
        future.set_exception(error)
    finally:
        if not future.done():
            future.set_exception(CallCancelled())


@contextlib.asynccontextmanager
async def open_channel(
    key: str, make: Callable[[str, Json], Awaitable[Reply]]
) -> AsyncIterator[LocalChannel]:
    """Open a call's channel. Its requests run in tasks, which unlike threads can be cancelled."""
    async with trio.open_nursery() as nursery:
        channel = LocalChannel(key, make, nursery)
        token = current_channel.set(channel)
        try:
            yield channel
        finally:
            current_channel.reset(token)
            channel.closed.set()
            nursery.cancel_scope.cancel()


class ModelHandle:
    """Asks the job's model for `role`, from an adapter, a metric or other code that a run calls.

    Its requests pass the gate, count against the token and cost budgets, and are logged, so a
    resume repeats none that finished. An outage never raises: it suspends the run.

    A handle made outside a run serves whichever call uses it. For threads of your own, which do
    not know their call, make the handle inside the call and pass it to them.
    """

    def __init__(self, role: str = "task") -> None:
        self.role = role
        self._made_in = current_channel.get()

    def __repr__(self) -> str:
        return f"ModelHandle({self.role!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.role,)

    def __call__(self, messages: str | Sequence[Message]) -> str:
        """Ask the model, and return the reply's text."""
        return self.complete(messages).text

    def complete(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        schema: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Ask the model as `Context.complete` does, and block until it replies."""
        request = model_request(
            self.role,
            messages,
            max_tokens=max_tokens,
            temperature=temperature,
            schema=schema,
            extra=extra,
        )
        channel = self._channel()
        if isinstance(channel, LocalChannel) and channel.in_loop:
            raise StageFailed("in an `async def`, await the handle's complete_async", fatal=True)
        return channel.ask(request).result()

    async def complete_async(self, messages: str | Sequence[Message], **settings: Any) -> Reply:
        """Ask the model from an `async def`."""
        channel, request = self._channel(), model_request(self.role, messages, **settings)
        if isinstance(channel, LocalChannel) and channel.in_loop:
            return await channel.answer(request)
        if sniffio.current_async_library() == "trio":  # a loop of the user's own
            return await trio.to_thread.run_sync(
                channel.ask(request).result, abandon_on_cancel=True
            )
        return await asyncio.wrap_future(channel.ask(request))

    def _channel(self) -> ModelChannel:
        if channel := current_channel.get() or self._made_in:
            return channel
        raise StageFailed(
            f"{self!r} was used outside any call of a run. If your code starts threads, make the "
            "handle inside the function that the run calls, and pass it to them.",
            fatal=True,
        )
