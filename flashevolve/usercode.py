"""Runs the user's functions without blocking the trio loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import trio

RunCode: TypeAlias = Callable[..., Awaitable[Any]]

_loop_lock = threading.Lock()


def in_threads(limit: int) -> RunCode:
    """Abandoned threads keep their tokens, so the limit bounds them too."""
    return functools.partial(_run, limiter=trio.CapacityLimiter(limit))


async def _run(function: Callable[..., Any], *args: Any, limiter: trio.CapacityLimiter) -> Any:
    """Cancelling returns at once. A coroutine is cancelled too; a thread runs on, unheard."""
    if _is_async(function):
        return await _on_asyncio(function(*args))
    guarded = functools.partial(_without_exit, function, *args)
    [result] = await trio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=limiter)
    return await _on_asyncio(result) if inspect.isawaitable(result) else result


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _without_exit(function: Callable[..., Any], *args: Any) -> list[Any]:
    try:
        return [function(*args)]  # in a list, since trio refuses a coroutine from a thread
    except BaseException as error:  # SystemExit and its like would end every run on the loop
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        raise RuntimeError(f"the function raised {error!r}") from error


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, since users' async clients bind to the first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="flashevolve asyncio", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_start_loop.cache_clear)  # a child has no thread to run it


async def _on_asyncio(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # either would end the loop
            raise RuntimeError(f"the function raised {error!r}") from error

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    done, token = trio.Event(), trio.lowlevel.current_trio_token()
    with _loop_lock:
        future = asyncio.run_coroutine_threadsafe(wait(), _start_loop())
    future.add_done_callback(wake)
    try:
        await done.wait()
        return future.result()
    except concurrent.futures.CancelledError:
        raise RuntimeError("the coroutine was cancelled by its own code") from None
    finally:
        future.cancel()
