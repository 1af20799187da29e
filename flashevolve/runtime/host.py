"""Hosts runs for blocking code, asyncio and notebooks, on a trio loop in its own thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import math
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Self, TypeVar

import trio

from flashevolve._util.diagnostics import describe_error
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError
from flashevolve.events import Event
from flashevolve.log.files import Cursor
from flashevolve.log.loading import stop_if_loading
from flashevolve.result import Result
from flashevolve.runtime import running
from flashevolve.runtime.job import Job

T = TypeVar("T")

_POLL_SECONDS = 0.05


def run(job: Job) -> Result:
    """Run or resume a job, and wait for it.

    A `KeyboardInterrupt` stops the run and is raised again, with the result so far as `result`.
    """
    return run_followed(job, lambda _: None)


def run_followed(job: Job, follow: Callable[[HostedRun], object]) -> Result:
    """Run a job as `run` does, and call `follow` in this thread before waiting."""
    started = None
    try:
        with Foreground() as host:
            started = host.start(job)
            follow(started)
            return started.wait()
    except KeyboardInterrupt as interrupt:
        if started is not None:
            result = vars(interrupt)["result"] = started.result()
            interrupt.add_note(_interrupted(result))
        raise


def _interrupted(result: Result) -> str:
    score = "" if result.best_score is None else f", which scores {result.best_score:.3f},"
    again = f"Repeat the call to resume from {result.run_dir}"
    return (
        f"The run has stopped. Its best so far{score} is this exception's `result.best`. "
        f"{again if result.run_dir else 'Only a run with a run_dir can resume'}."
    )


class Host:
    """Runs jobs in a thread. They share their endpoints' gates; leaving the block stops them.

    Use it with `with`, or in asyncio with `async with`.
    """

    def __init__(self) -> None:
        self._ready: concurrent.futures.Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]]
        self._ready = concurrent.futures.Future()
        self._thread = threading.Thread(target=trio.run, args=[self._main], name="flashevolve")
        self._thread.daemon = True
        self._open = False
        self._runs = weakref.WeakSet[running.Run]()
        self._closing = threading.Lock()  # so that no call is sent to a loop that has ended

    def __enter__(self) -> Self:
        stop_if_loading()
        if self._thread.ident is not None:
            raise ConfigError("a Host can be opened only once; make a new one")
        try:
            self._thread.start()
        except RuntimeError as error:
            raise ConfigError(describe_error(error)) from None
        self._token, self._nursery = self._ready.result()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._cancel()
        await asyncio.to_thread(self._thread.join)

    def start(self, job: Job) -> HostedRun:
        """Start or resume a job. User code sees the caller's context variables."""
        return HostedRun(self, self._start(job).result())

    async def start_async(self, job: Job) -> HostedRun:
        """Start or resume a job from asyncio. If this is cancelled, so is the run."""
        starting = self._start(job)
        try:
            return HostedRun(self, await asyncio.wrap_future(starting))
        except asyncio.CancelledError:
            starting.add_done_callback(self._cancel_unclaimed)
            raise

    def _start(self, job: Job) -> concurrent.futures.Future[running.Run]:
        async def start() -> running.Run:
            self._runs.add(run := await running.start(self._nursery, job))
            return run

        return self._submit(start)

    def _cancel_unclaimed(self, started: concurrent.futures.Future[running.Run]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            if not started.exception():
                self._token.run_sync_soon(started.result().cancel)

    def _cancel(self) -> None:
        with self._closing, contextlib.suppress(trio.RunFinishedError):
            self._open = False
            self._token.run_sync_soon(self._shut_down)

    def _shut_down(self) -> None:
        self._nursery.cancel_scope.cancel()

    async def _main(self) -> None:
        async with trio.open_nursery() as nursery:
            self._ready.set_result((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    def _submit(self, function: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        async def call() -> None:
            try:
                future.set_result(await function())
            except trio.Cancelled:
                future.set_exception(_Closed("the host was closed"))
                raise
            except BaseException as error:  # the caller's to handle; the other runs go on
                future.set_exception(error)

        context = contextvars.copy_context()
        with self._closing:
            if not self._open:
                raise _Closed("this needs an open host: call it inside `with Host() as host:`")
            self._token.run_sync_soon(lambda: context.run(lambda: self._nursery.start_soon(call)))
        return future

    def _call(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        with contextlib.suppress(_Closed):
            return self._submit(call).result()
        self._thread.join()
        return function()


class Foreground(Host):
    """Hosts runs that someone waits for, so that their Ctrl-C is a cancel, and not a shutdown."""

    def _shut_down(self) -> None:
        for run in self._runs:
            run.cancel()
        super()._shut_down()


class _Closed(ConfigError):
    pass


class HostedRun:
    """A handle on a run, for any thread. Methods that wait have an `_async` twin for asyncio."""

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

    def send(self, request: Event) -> None:
        self._host._call(lambda: self._run.send(request))

    def resume(self, budget: Budget | None = None) -> None:
        self._host._submit(lambda: self._run.resume(budget)).result()

    async def resume_async(self, budget: Budget | None = None) -> None:
        await asyncio.wrap_future(self._host._submit(lambda: self._run.resume(budget)))

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the run to stop, or raise `TimeoutError` after `timeout` seconds."""

        async def wait() -> Result:
            session, stopped = self._run._session, self._run._stopped
            with trio.move_on_after(math.inf if timeout is None else max(0, timeout)):
                await stopped.wait()
            if not stopped.is_set():
                raise TimeoutError("the run has not stopped yet")
            return self._run._outcome(session)

        with contextlib.suppress(_Closed):
            return self._host._submit(wait).result()
        return self._last_outcome()

    async def wait_async(self) -> Result:
        """Wait for the run to stop, from asyncio. Cancelling this ends only the wait."""
        with contextlib.suppress(_Closed):
            return await asyncio.wrap_future(self._host._submit(self._run.wait))
        return await asyncio.to_thread(self._last_outcome)

    def _last_outcome(self) -> Result:
        self._host._thread.join()
        return self._run._outcome(self._run._session)

    def events(self) -> Iterator[Event]:
        for event in self.poll():
            if event is None:
                threading.Event().wait(_POLL_SECONDS)
            else:
                yield event

    async def events_async(self) -> AsyncIterator[Event]:
        for event in self.poll():
            await asyncio.sleep(_POLL_SECONDS if event is None else 0)
            if event is not None:
                yield event

    def poll(self) -> Iterator[Event | None]:
        """Yield the events, and None whenever the reader has caught up. It never blocks the run."""
        cursor = Cursor(self._run._storage)
        while True:
            stopped = self._run._stopped.is_set()
            for record in cursor.records():
                yield from record
            if stopped:
                return
            yield None


def run_trio(function: Callable[[], Awaitable[T]]) -> T:
    """Call `trio.run` from anywhere, even inside another event loop."""
    with Host() as host:
        return host._submit(function).result()
