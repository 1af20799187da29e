"""Runs users' code off the trio loop, in threads or elsewhere, and carries its requests back.

A model request is keyed by the enclosing call, its own hash and its occurrence. So when a crash
makes the call run again, the requests that it had finished are answered from the tape, in
whatever order its threads make them.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import inspect
import json
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, runtime_checkable

import sniffio
import trio

from flashevolve._util import registry
from flashevolve._util.diagnostics import is_thread_refusal
from flashevolve.backend import Message, Reply
from flashevolve.context import model_request
from flashevolve.errors import ConfigError, StageFailed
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


class _Settings(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    schema: Mapping[str, Any] | None
    extra: Mapping[str, Any] | None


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

    def complete(self, messages: str | Sequence[Message], **settings: Unpack[_Settings]) -> Reply:
        """Ask the model as `Context.complete` does, and block until it replies.

        The settings are `max_tokens`, `temperature`, `schema` and `extra`.
        """
        request = model_request(self.role, messages, **settings)
        channel = self._channel()
        if isinstance(channel, LocalChannel) and channel.in_loop:
            raise StageFailed("in an `async def`, await the handle's complete_async", fatal=True)
        return channel.ask(request).result()

    async def complete_async(
        self, messages: str | Sequence[Message], **settings: Unpack[_Settings]
    ) -> Reply:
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


# Executors


RunCode: TypeAlias = Callable[..., Awaitable[Any]]
"""Takes a function and its arguments, and gives what it returns or raises."""

Reserve: TypeAlias = Callable[[], AbstractAsyncContextManager[RunCode]]
"""Waits until there is room for one call, and holds it."""


@runtime_checkable
class Executor(Protocol):
    def open(self) -> AbstractAsyncContextManager[Reserve]:
        """Start the executor for one run. An error raised through it suspends the run."""


class in_process(functools.partial[Any]):
    """Marks a function for `ctx.call` that must run in this process, whatever the executor."""


def executor_named(name: str) -> Callable[..., Executor]:
    hint = f"there is no executor {name!r}; choose threads,"
    kind: Callable[..., Executor] = registry.load("executors", name, hint=hint)
    return kind


def as_executor(executor: Executor | str | None) -> Executor | None:
    if isinstance(executor, str):
        return None if executor == "threads" else executor_named(executor)()
    if executor is not None and (isinstance(executor, type) or not isinstance(executor, Executor)):
        raise ConfigError(
            "executor must be a name, or a value such as Processes(workers=4) from "
            f"flashevolve.adapters.executors, got {executor!r}"
        )
    return executor


# Without an executor: threads, and one asyncio loop for coroutines


T = TypeVar("T")

_POLL_SECONDS = 0.05
_SELF_CANCELLED = "the coroutine was cancelled by its own code"

_loop_lock = threading.Lock()


class Threads:
    """Limits the calls of user code at once in this process. Entering it waits for a turn."""

    def __init__(self, limit: int, run_code: RunCode | None = None) -> None:
        self._turns, self._run_code = trio.CapacityLimiter(limit), run_code or in_threads(limit)

    async def __aenter__(self) -> RunCode:
        await self._turns.acquire()
        return self._run_code

    async def __aexit__(self, *_: object) -> None:
        self._turns.release()


def in_threads(limit: int) -> RunCode:
    """Return a runner of user code in at most `limit` threads, abandoned ones included."""
    return functools.partial(_run, limiter=trio.CapacityLimiter(limit))


async def _run(function: Callable[..., Any], *args: Any, limiter: trio.CapacityLimiter) -> Any:
    """Run a function. Cancelling stops a coroutine, and leaves a thread to run on unheard."""
    if _is_async(function):
        return await _on_asyncio(function(*args))
    guarded = functools.partial(without_exit, function, *args)
    [result] = await trio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=limiter)
    return await _on_asyncio(result) if inspect.isawaitable(result) else result


async def off_the_loop(function: Callable[..., T], *args: Any) -> T:
    """Do the run's own file work in a thread, or right here if the system refuses one."""
    try:
        return await trio.to_thread.run_sync(function, *args, limiter=trio.CapacityLimiter(1))
    except RuntimeError as error:
        if not is_thread_refusal(error):
            raise
    return function(*args)


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def without_exit(function: Callable[..., Any], *args: Any) -> list[Any]:
    try:
        return [function(*args)]  # in a list, since trio refuses a coroutine from a thread
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        raise tamed(error) from error


def tamed(error: BaseException) -> Exception:
    """Replace SystemExit and its like, which would end every run on the loop, with an error."""
    if isinstance(error, CallCancelled):  # if anybody hears this, the call was not cancelled
        return StageFailed(
            "a ModelHandle was made in one call, and used by a thread of a later one. Make a new "
            "handle in each call that passes one to its threads.",
            fatal=True,
        )
    return RuntimeError(f"the function raised {error!r}")


@functools.cache
def _start_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_start_loop.cache_clear)  # a child has no thread to run it


def on_loop(coroutine: Coroutine[Any, Any, T], name: str = "flashevolve asyncio") -> Future[T]:
    """Run a coroutine on the process's one loop of that name. Async clients bind to their first."""
    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(coroutine, _start_loop(name))


async def from_future(future: Future[T], *, cancel: bool = True) -> T:
    """Await another thread's future from trio. With `cancel`, cancelling this cancels it."""
    done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    future.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        if cancel:
            future.cancel()
    return future.result()


async def _awaited_without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (Exception, asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:
        raise tamed(error) from error


def awaited(value: Any) -> Any:
    """Return the value or, if it is awaitable, block for its result on the shared loop.

    If the enclosing call is cancelled so is the coroutine, and this waits for it to end.
    """
    if not inspect.isawaitable(value):
        return value

    async def start() -> asyncio.Task[Any]:
        task = asyncio.create_task(_awaited_without_exit(value))
        task.add_done_callback(lambda _: done.set())
        return task

    done, channel = threading.Event(), current_channel.get()
    task = on_loop(start()).result()
    while not done.wait(_POLL_SECONDS):
        if channel and channel.closed.is_set():
            task.get_loop().call_soon_threadsafe(task.cancel)
            done.wait()
    if task.cancelled():
        raise (
            CallCancelled if channel and channel.closed.is_set() else RuntimeError(_SELF_CANCELLED)
        )
    return task.result()


async def _on_asyncio(awaitable: Awaitable[Any]) -> Any:
    try:
        return await from_future(on_loop(_awaited_without_exit(awaitable)))
    except CancelledError:
        raise RuntimeError(_SELF_CANCELLED) from None
