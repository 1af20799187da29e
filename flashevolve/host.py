"""Runs for blocking code, asyncio and notebooks: a trio loop in a thread of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar

import trio

from flashevolve import running
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.events import Event
from flashevolve.job import Job
from flashevolve.log import Cursor
from flashevolve.recipe import stop_if_loading
from flashevolve.result import Result

T = TypeVar("T")

_POLL_SECONDS = 0.05


def run(job: Job) -> Result:
    """Run or resume a job, and wait for it. An interrupt stops the run and is raised again."""
    with Host() as host:
        return host.start(job).wait()


class Host:
    """Owns the thread. Its runs share their endpoints' gates; leaving the block cancels them."""

    def __init__(self) -> None:
        self._ready: concurrent.futures.Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]]
        self._ready = concurrent.futures.Future()
        self._thread = threading.Thread(target=trio.run, args=[self._main], name="flashevolve")
        self._thread.daemon = True
        self._open = False

    def __enter__(self) -> Self:
        stop_if_loading()
        self._thread.start()
        self._token, self._nursery = self._ready.result()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
        self._thread.join()

    def start(self, job: Job) -> HostedRun:
        """Start or resume a job. User code sees the caller's context variables."""
        return HostedRun(self, self._submit(lambda: running.start(self._nursery, job)).result())

    async def _main(self) -> None:
        async with trio.open_nursery() as nursery:
            self._ready.set_result((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    def _submit(self, function: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        if not self._open:
            raise ConfigError("this needs an open host: call it inside `with Host() as host:`")
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        async def call() -> None:
            try:
                future.set_result(await function())
            except Exception as error:
                future.set_exception(error)
            except trio.Cancelled:
                future.set_exception(ConfigError("the host was closed"))
                raise

        context = contextvars.copy_context()
        self._token.run_sync_soon(lambda: context.run(lambda: self._nursery.start_soon(call)))
        return future

    def _call(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return self._submit(call).result() if self._open else function()


class HostedRun:
    """`Run`, for any thread. Methods that wait have a twin for asyncio, ending in `_async`."""

    def __init__(self, host: Host, run: running.Run) -> None:
        self._host, self._run = host, run

    def result(self) -> Result:
        return self._host._call(self._run.result)

    def call_ages(self) -> list[float]:
        return self._host._call(self._run.call_ages)

    def pause(self) -> None:
        self._host._call(self._run.pause)

    def cancel(self) -> None:
        self._host._call(self._run.cancel)

    def resume(self, budget: Budget | None = None) -> None:
        self._host._submit(lambda: self._run.resume(budget)).result()

    async def resume_async(self, budget: Budget | None = None) -> None:
        await asyncio.wrap_future(self._host._submit(lambda: self._run.resume(budget)))

    def wait(self, timeout: float | None = None) -> Result:
        """Raises `TimeoutError` if the run is still going after `timeout` seconds."""

        async def wait() -> Result:
            with trio.move_on_after(float("inf") if timeout is None else timeout):
                return await self._run.wait()
            raise TimeoutError("the run has not stopped yet")

        return self._host._submit(wait).result()

    async def wait_async(self) -> Result:
        return await asyncio.wrap_future(self._host._submit(self._run.wait))

    def events(self) -> Iterator[Event]:
        for event in self._poll():
            if event is None:
                threading.Event().wait(_POLL_SECONDS)
            else:
                yield event

    async def events_async(self) -> AsyncIterator[Event]:
        for event in self._poll():
            await asyncio.sleep(_POLL_SECONDS if event is None else 0)
            if event is not None:
                yield event

    def _poll(self) -> Iterator[Event | None]:
        """The events, and None whenever the reader has caught up. It reads in its own thread."""
        cursor = Cursor(self._run._storage)
        while True:
            stopped = self._run._stopped.is_set()
            for record in cursor.records():
                yield from record
            if stopped:
                return
            yield None


def run_trio(function: Callable[[], Awaitable[Any]]) -> Any:
    """`trio.run`, from anywhere."""
    with Host() as host:
        return host._submit(function).result()
