"""Runs the user's functions off the trio loop: in this process's threads, or on an executor."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import trio

from flashevolve._util import registry
from flashevolve._util.diagnostics import is_thread_refusal
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.usercode.handle import CallCancelled, current_channel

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


def on_loop(
    coroutine: Coroutine[Any, Any, T], name: str = "flashevolve asyncio"
) -> concurrent.futures.Future[T]:
    """Run a coroutine on the process's one loop of that name. Async clients bind to their first."""
    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(coroutine, _start_loop(name))


async def from_future(future: concurrent.futures.Future[T], *, cancel: bool = True) -> T:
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
    except concurrent.futures.CancelledError:
        raise RuntimeError(_SELF_CANCELLED) from None
