"""Starts a run inside a trio application, writes its log and index, and controls it."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import attrs
import trio

from flashevolve import events as ev
from flashevolve._util.diagnostics import (
    announce_unused,
    current_run,
    describe_error,
    logger,
    without_secrets,
)
from flashevolve.budget import Budget
from flashevolve.errors import ConfigError, FlashEvolveError, NotTaken, RunFailed
from flashevolve.history.history import History, state_of
from flashevolve.history.index import Index, Snapshot
from flashevolve.history.stories import Listing
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import fold_all, result_of
from flashevolve.log.codec import Place
from flashevolve.log.files import Clock, Cursor, File, Memory, Storage, Writer
from flashevolve.log.loading import stop_if_loading
from flashevolve.result import Result
from flashevolve.runtime import startup
from flashevolve.runtime.dispatch import connections_for
from flashevolve.runtime.folder import status_after
from flashevolve.runtime.job import Job
from flashevolve.runtime.session import Session
from flashevolve.runtime.versions import version_of
from flashevolve.usercode import RunCode, off_the_loop
from flashevolve.workflow import is_built_in


async def start(nursery: trio.Nursery, job: Job) -> Run:
    """Start or resume a job in the nursery. Cancelling the nursery stops the run.

    What is wrong with the job or its folder is raised here. Later errors wait in `Run.wait`, and
    never reach the nursery.
    """
    stop_if_loading()
    if not isinstance(job, Job):
        raise ConfigError(
            f"this needs a Job, as in Job(workflow, models), got a {type(job).__name__}"
        )
    storage = Memory() if job.run_dir is None else File(job.run_dir)
    return await start_on(nursery, job, storage, clock=time.time)


async def start_on(
    nursery: trio.Nursery,
    job: Job,
    storage: Storage,
    run_code: RunCode | None = None,
    clock: Clock | None = None,
) -> Run:
    run = Run(nursery, job, storage, run_code, clock)
    await run._begin(job)
    return run


class Run:
    """A handle on a run, for the trio loop that started it.

    `id` is the full path of its folder, or else a random name. Log lines carry it as `run`.
    """

    _session: Session

    def __init__(
        self,
        nursery: trio.Nursery,
        job: Job,
        storage: Storage,
        run_code: RunCode | None,
        clock: Clock | None,
    ) -> None:
        self.id = str(storage.path.parent) if isinstance(storage, File) else secrets.token_hex(6)
        self._clock = clock
        self._nursery, self._job, self._storage, self._run_code = nursery, job, storage, run_code
        self._stopped = trio.Event()
        self._resuming = trio.Lock()
        self._grew: trio.Event | None = None

    def result(self) -> Result:
        """Return where the run stands now, with the best artifact so far."""
        return self._result_of(self._session)

    def call_ages(self) -> list[float]:
        """Return the seconds since each call in flight was sent, oldest first."""
        return [trio.current_time() - since for since in self._session.calls.since.values()]

    def events(self) -> AsyncIterator[ev.Event]:
        """Yield every event from the run's first, until it stops. A slow reader delays nothing."""
        return _Follower(self)

    async def wait(self) -> Result:
        """Wait for the run to stop. An error is raised as `RunFailed` or `LogWriteFailed`."""
        session, stopped = self._session, self._stopped  # a resume may overtake the waiter
        await stopped.wait()
        return self._outcome(session)

    def pause(self) -> None:
        """Make no more calls, and stop when those in flight are recorded. Nothing paid is lost.

        This returns at once, and `wait` waits for the stop.
        """
        self._session.drain("paused")

    def cancel(self) -> None:
        """Stop now, abandoning the calls in flight."""
        self._session.stop("cancelled", "on request")

    def hint(self, text: str) -> None:
        """Give advice to every reflection that starts from now on, or raise `NotTaken`."""
        self._steer(ev.Hinted(text))

    def veto(self, edit: int) -> None:
        """Rule out the edit with this id, or raise `NotTaken`."""
        self._steer(ev.Vetoed(edit))

    def _steer(self, request: ev.Steering) -> None:
        if stop := self._session.ledger.state.stopped:
            raise NotTaken("the run has stopped. Resume it first", status_after(stop))
        if refusal := self._session.take(request):
            raise NotTaken(refusal, "running")

    async def resume(self, budget: Budget | None = None) -> None:
        """Carry on after any stop, waiting for one that is under way.

        `budget` replaces all of the old one, and is a total over every resume.
        """
        async with self._resuming:
            if self._session.stopping:
                await self._stopped.wait()
            if not self._stopped.is_set():
                raise ConfigError("the run has not stopped; pause it first")
            await self._begin(
                self._job if budget is None else attrs.evolve(self._job, budget=budget)
            )

    def _result_of(self, session: Session) -> Result:
        return result_of(session.ledger.state, None if session.lost_folder else self._job.run_dir)

    def _outcome(self, session: Session) -> Result:
        if session.write_error:
            raise session.write_error
        result = self._result_of(session)
        if result.stop_reason == "error":
            raise RunFailed(result.detail, result) from without_secrets(
                session.ledger.error or session.cause
            )
        return result

    async def _begin(self, job: Job) -> None:
        outer = current_run.set(self.id)  # the run's tasks and threads inherit it
        try:
            await self._open_session(job)
        finally:
            current_run.reset(outer)

    async def _open_session(self, job: Job) -> None:
        connections = connections_for(job)
        load = functools.partial(_load, job, self._storage, self._clock)
        on_disk = isinstance(self._storage, File)
        ledger, writer = await off_the_loop(load) if on_disk else load()
        try:
            session = Session(
                job,
                ledger,
                self._storage,
                writer,
                connections,
                self._wake,
                self._run_code,
                writer.last_stop,
            )
            if stopped := ledger.state.stopped:
                session.stop(stopped.reason)
            session.check_budget()
            self._nursery.start_soon(self._drive, writer, name="flashevolve run")
        except BaseException:
            self._storage.close()
            raise
        self._job, self._session, self._stopped = job, session, trio.Event()
        self._wake()

    async def _drive(self, recorder: Recorder) -> None:
        is_real = self._clock is not None  # simulations would crowd an application's log
        try:
            if is_real:
                is_resumed = self._session.ledger.state.resumed_at > 0
                logger().info("run started", status="running", resumed=is_resumed)
            async with recorder.keeping_index():
                await self._session.run()
        finally:
            self._storage.close()
            self._stopped.set()
            self._wake()
            if is_real:
                _log_stop(self._session)

    def _wake(self) -> None:
        if self._grew is not None:
            self._grew.set()
            self._grew = None


def _log_stop(session: Session) -> None:
    state, stop = session.ledger.state, session.ledger.state.stopped
    if session.write_error or stop is None:
        stop = ev.Stopped("error", str(session.write_error))
    log = logger().bind(status=status_after(stop), seconds=state.time, **attrs.asdict(state.spend))
    if stop.reason == "error":
        log.error("run failed", cause=stop.detail, retry_in=stop.retry_in)
    else:
        log.info("run stopped", reason=stop.reason, detail=stop.detail)


def _load(job: Job, storage: Storage, clock: Clock | None) -> tuple[Ledger, Recorder]:
    """Fold the log and append the opening record, which can be large too."""
    try:
        ledger = Ledger(job.workflow)
        if isinstance(storage, File):
            # Before there is an empty log, which would pass for a file of an agent's project.
            job = attrs.evolve(job, scoring_version=version_of(job))
            if not storage.path.exists():
                startup.beginning(job)  # a job that is refused leaves no folder behind
            storage.lock()
        first = next(Cursor(storage).records(), [None])[0]
        if isinstance(first, ev.Began):
            # Before the reducer meets the events of what may be a different run.
            ledger = Ledger(startup.continued(job, first, _as_upgraded(first, storage)))
        recorder = Recorder(storage, ledger, clock)
        if ledger.records:
            _resume(job, ledger, recorder)
        else:
            recorder.append(ledger.decide(startup.beginning(job), 0.0))
        return ledger, recorder
    except BaseException as error:
        storage.close()
        if isinstance(error, FlashEvolveError) or not isinstance(error, Exception):
            raise
        raise ConfigError(f"the workflow raised {describe_error(error)}") from error


def _as_upgraded(first: ev.Began, storage: Storage) -> ev.Began:
    if first.release == ev.RELEASE:
        return first
    if isinstance(storage, File):
        return state_of(History(storage.path.parent)).began
    return fold_all(Cursor(storage).records()).began


def _resume(job: Job, ledger: Ledger, recorder: Recorder) -> None:
    state, release = ledger.state, ledger.state.began.release
    is_upgrade = release != ev.RELEASE
    upgrade = ledger.decide(startup.upgrade(ledger.workflow), state.time) if is_upgrade else None
    resumed = startup.resumption(job, state)  # it may refuse, so nothing is written before it
    if upgrade:
        recorder.append(upgrade)
        if is_built_in(ledger.workflow) and state.pool.confirmed and ledger.workflow.scored_by:
            startup.warn_of_old_scores(release)
    recorder.append(ledger.decide(resumed, state.time))
    if ledger.state.scores_outdated and not is_upgrade:
        announce_unused(
            "the scoring code has changed, and the validation scores so far are the old code's. "
            "To search by the new, fork the run with --rescore (in Python, rescore=True)."
        )


class Recorder(Writer):
    """Restores a ledger from its log, and then appends to the log and keeps its index."""

    def __init__(self, storage: Storage, ledger: Ledger, clock: Clock | None) -> None:
        self._ledger = ledger
        self._index = Index(storage, ledger.workflow) if isinstance(storage, File) else None
        self._unsaved: Snapshot | None = None
        self._wanted = trio.Event()
        start = self._index.load() if self._index else None
        self._listing = start.listing if start else Listing()
        self._due = start.next_due if start else 0
        if start:
            ledger.restore_snapshot(start.state, start.reduced, start.place.records)
        cursor = Cursor(storage, start.place if start else None)
        for record in cursor.records():
            ledger.restore(record)
            self._note(record, cursor.decoder.segment_start)
        self.last_stop = ledger.state.stopped if ledger.records else None
        super().__init__(cursor, clock)

    def append(self, record: Sequence[ev.Event]) -> None:
        super().append(record)
        if self._note(record, self.segment_start):
            self._wanted.set()

    @contextlib.asynccontextmanager
    async def keeping_index(self) -> AsyncIterator[None]:
        """Save snapshots in a thread while the block lasts. Leaving waits for the last one."""
        if self._index is None:
            yield
            return
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_saving, self._index)
                yield
                nursery.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True):
                await self._save(self._index)

    async def _keep_saving(self, index: Index) -> None:
        while True:
            self._wanted = trio.Event()
            await self._save(index)
            await self._wanted.wait()

    async def _save(self, index: Index) -> None:
        if snapshot := self._unsaved:
            await off_the_loop(index.save, snapshot)
            if self._unsaved is snapshot:
                self._unsaved = None

    def _note(self, record: Sequence[ev.Event], place: Place | None) -> bool:
        """Add a record to the listing, and return whether that made a new snapshot."""
        if self._index is None:
            return False
        for event in record:
            self._listing.add(event)
        if place is None:
            return False
        ledger = self._ledger
        self._listing.add_segment(place, ledger.state.next_item)
        if place.records < self._due:
            return False
        self._unsaved = Snapshot.of(place, ledger.state, self._listing, ledger.reduced())
        self._due = self._unsaved.next_due
        return True


class _Follower:
    """Iterates over a run's events. Unlike a generator, it needs no clean-up when left early."""

    def __init__(self, run: Run) -> None:
        self._run, self._cursor = run, Cursor(run._storage)
        self._events: Iterator[ev.Event] = iter(())

    def __aiter__(self) -> _Follower:
        return self

    async def __anext__(self) -> ev.Event:
        await trio.lowlevel.checkpoint()
        while (event := next(self._events, None) or self._read_on()) is None:
            if self._run._stopped.is_set():
                raise StopAsyncIteration
            if self._run._grew is None:
                self._run._grew = trio.Event()
            await self._run._grew.wait()
        return event

    def _read_on(self) -> ev.Event | None:
        self._events = (event for record in self._cursor.records() for event in record)
        return next(self._events, None)
