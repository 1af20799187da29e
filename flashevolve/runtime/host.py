"""Hosts runs for blocking code, asyncio and notebooks, on a trio loop in its own thread.

Hosts that share a folder of runs agree through the logs' locks alone. Each looks for the runs that
are waiting, and the one that gets a run's lock adopts it. It reads the status again under the lock,
and keeps the lock until the run stops, so no run has two hosts and no cancel is overtaken.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import math
import random
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

import attrs
import trio

from flashevolve._util.diagnostics import describe_error, logger
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError, FlashEvolveError, LogLocked, RunFailed
from flashevolve.events import Event
from flashevolve.log.files import Cursor, File, Folder
from flashevolve.log.loading import stop_if_loading
from flashevolve.result import Result
from flashevolve.runtime import running
from flashevolve.runtime.folder import (
    RunFolder,
    RunStatus,
    list_runs,
    logs_in,
    recorded_status,
    status_after,
    status_of,
    waiting_for,
    waiting_for_async,
)
from flashevolve.runtime.job import Job
from flashevolve.usercode import off_the_loop

T = TypeVar("T")

_SWEEP_SECONDS = 0.25
_SWEEP_SHARE = 0.05  # of a core, at most, for looking through a large folder
_LOADING_AT_ONCE = 4
_LONGEST_WAIT = 300.0  # seconds between tries at a run that cannot be adopted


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
    """Runs jobs in a thread. They share their accounts' gates; leaving the block stops them.

    Use it with `with`, or in asyncio with `async with`.

    Given a `folder`, it also resumes every run in it, at any depth, that is waiting for a host.
    `load` is called in a thread with that run's folder, and returns its job, with the keys and
    functions that no log holds. If it raises, that is logged and it is tried again later. The run
    sees the context variables that `load` sets.
    """

    def __init__(
        self, folder: Folder | None = None, *, load: Callable[[Path], Job] | None = None
    ) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._adopter = _adopter(self._folder, load)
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

    def runs(self) -> list[RunStatus]:
        """Return the status of each run in the host's folder, whichever process has it."""
        if self._folder is None:
            raise ConfigError("this host has no folder; make it with Host(folder, load=...)")
        return list_runs(self._folder)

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
            await (self._adopter.keep_adopting() if self._adopter else trio.sleep_forever())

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


def _adopter(folder: Path | None, load: Callable[[Path], Job] | None) -> _Adopter | None:
    if folder is None and load is None:
        return None
    if folder is None or not callable(load):
        raise ConfigError(
            "a host needs both a folder and a function from a run's folder to its job, as in "
            "Host('runs', load=Job.load), which takes keys from the environment"
        )
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    return _Adopter(folder, load)


class _Adopter:
    """Resumes the runs of a folder that are waiting for a host."""

    def __init__(self, folder: Path, load: Callable[[Path], Job]) -> None:
        self._folder, self._load = folder, load
        self._context = contextvars.copy_context()
        self._busy: set[Path] = set()  # being adopted or run here, or put off after a failure
        self._settled: dict[Path, tuple[int, int]] = {}  # logs to leave alone until they change
        self._waits: dict[Path, float] = {}
        self._loading = trio.Semaphore(_LOADING_AT_ONCE)

    async def keep_adopting(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                waiting, seconds = await off_the_loop(self._sweep, self._busy.copy())
                random.Random().shuffle(waiting)  # so that replicas do not contend for each in turn
                self._busy.update(waiting)
                for run_dir in waiting:
                    self._context.run(nursery.start_soon, self._see_through, run_dir)
                await trio.sleep(max(_SWEEP_SECONDS, seconds / _SWEEP_SHARE))

    def _sweep(self, busy: set[Path]) -> tuple[list[Path], float]:
        """Return the runs to adopt, and the CPU time that it took to find them."""
        began, waiting, settled = time.thread_time(), [], {}
        for log in logs_in(self._folder):
            with contextlib.suppress(OSError):  # it has just been removed
                stat = log.stat()
                if self._settled.get(log) == (version := (stat.st_size, stat.st_mtime_ns)):
                    settled[log] = version
                elif log.parent in busy or File(log.parent).has_writer():
                    continue
                elif _is_due(found := status_of(log.parent)):
                    waiting.append(log.parent)
                elif found.status not in ("running", "waiting", "unreadable"):
                    settled[log] = version
        self._settled = settled
        return waiting, time.thread_time() - began

    async def _see_through(self, run_dir: Path) -> None:
        """Adopt a run and wait for its stop. Nothing that goes wrong reaches the other runs."""
        async with trio.open_nursery() as nursery:
            try:
                async with self._loading:
                    run = await self._adopt(nursery, File(run_dir))
                with contextlib.suppress(RunFailed):  # its log says what comes next
                    await (run.wait() if run else trio.lowlevel.checkpoint())
                self._waits.pop(run_dir, None)
            except (Exception, SystemExit) as error:
                last = self._waits.get(run_dir, 2 * _SWEEP_SECONDS)
                wait = self._waits[run_dir] = min(_LONGEST_WAIT, 2 * last)
                cause = describe_error(error)
                logger().warning("run not adopted", run=str(run_dir), cause=cause, retry_in=wait)
                await trio.sleep(wait)
        self._busy.remove(run_dir)

    async def _adopt(self, nursery: trio.Nursery, log: File) -> running.Run | None:
        run_dir, context = log.path.parent, contextvars.copy_context()
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(log.close)
            if not await off_the_loop(_lock_if_due, log):
                return None
            job = await trio.to_thread.run_sync(
                context.run, self._load, run_dir, abandon_on_cancel=True
            )
            if not isinstance(job, Job):
                raise ConfigError(f"load must return a Job, and gave a {type(job).__name__}")
            for variable, value in context.items():
                variable.set(value)
            job = attrs.evolve(job, run_dir=run_dir)
            run = await running.start_on(nursery, job, log, clock=time.time)
            unless_started.pop_all()
            return run


def _is_due(found: RunStatus) -> bool:
    return found.status == "waiting" and not (found.retry_at and found.retry_at > datetime.now(UTC))


def _lock_if_due(log: File) -> bool:
    if log.has_writer():
        return False
    try:
        log.lock(create=False)
    except LogLocked:
        return False
    return _is_due(recorded_status(log, log.path.parent))


class HostedRun:
    """A handle on a run, for any thread. Methods that wait have an `_async` twin for asyncio."""

    def __init__(self, host: Host, run: running.Run) -> None:
        self._host, self._run = host, run
        self.id = run.id

    def result(self) -> Result:
        return self._host._call(self._run.result)

    def call_ages(self) -> list[float]:
        return self._host._call(self._run.call_ages)

    def pause(self) -> None:
        """Make no more calls, and stop when those in flight are recorded. This returns at once."""
        self._host._call(self._run.pause)
        self._stop_for_other_hosts(RunFolder.pause)

    def cancel(self) -> None:
        self._host._call(self._run.cancel)
        self._stop_for_other_hosts(RunFolder.cancel)

    def _stop_for_other_hosts(self, stop: Callable[[RunFolder], object]) -> None:
        """Pass a request on to the folder if the run has stopped here, and could still go on."""
        stopped = self._run._session.ledger.state.stopped
        if self._host._folder and stopped and status_after(stopped) in ("waiting", "paused"):
            with contextlib.suppress(FlashEvolveError):  # it has ended, or has no folder
                stop(RunFolder(self.id))

    def hint(self, text: str) -> None:
        self._host._call(lambda: self._run.hint(text))

    def veto(self, edit: int) -> None:
        self._host._call(lambda: self._run.veto(edit))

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
        return waiting_for(self.poll())

    def events_async(self) -> AsyncIterator[Event]:
        return waiting_for_async(self.poll())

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
