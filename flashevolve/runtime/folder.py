"""Lets any process list runs, follow them and send them requests, through their folders alone.

A log has one writer, the process that holds its lock, and the lock dies with that process. So the
lock and the last few records say where a run stands, with nothing to fold.

Another process asks the writer for something by leaving an event in the run's `requests` folder:

    NAME.sent ──the run renames it──▶ NAME.taken ──the run answers──▶ NAME.answered
        └──the sender removes it

Only one of the two can succeed, so a request is taken once or not at all, and the sender knows
which. A run that has no writer is stopped by taking its lock, and appending the stop.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error, logger
from flashevolve.errors import ConfigError, LogLocked, LogWriteFailed, NotTaken
from flashevolve.history.history import History
from flashevolve.ledger.ledger import Ledger
from flashevolve.log.codec import as_json, from_json, outline_of
from flashevolve.log.files import (
    LOG_NAME,
    Cursor,
    File,
    Folder,
    Writer,
    keep_winner_files,
    open_privately,
)
from flashevolve.runtime.replaying import recorded_workflow
from flashevolve.values import Json

T = TypeVar("T")
R = TypeVar("R", bound=ev.Event)

REQUESTS = "requests"
POLL_SECONDS = 0.05
STOPPING = "the run is stopping"

Status: TypeAlias = Literal[
    "running", "waiting", "paused", "cancelled", "failed", "finished", "unreadable"
]

_SENT, _TAKEN, _ANSWERED = ".sent", ".taken", ".answered"
_ANSWER_SECONDS = 30.0

_TELLING = ("Began", "Resumed", "Started", "Stopped", "Unpaused")
"""The events that tell whether a run has stopped. Late replies may follow a stop; these cannot."""

_PROGRESS = ("ModelCalled", "CodeCalled", "Stopped", "Unpaused")
_DEATHS_BY_CHANCE = 2

_CHANGED_FROM: dict[Status, tuple[Status, ...]] = {
    "paused": ("waiting",),
    "cancelled": ("waiting", "paused", "failed"),
    "waiting": ("waiting", "paused", "failed"),
}
_IN_WORDS: dict[Status, str] = {
    "running": "has passed to another process. Send the request again",
    "waiting": "has no process now. Resume it first",
    "paused": "is paused",
    "cancelled": "was cancelled",
    "failed": "has failed",
    "finished": "has finished",
    "unreadable": "has recorded nothing",
}
_BY_REASON: dict[str, Status] = {
    "interrupted": "waiting",
    "paused": "paused",
    "cancelled": "cancelled",
    "error": "failed",
}
_OLD_SHUTDOWN = {"type": "Stopped", "reason": "cancelled", "detail": "its host shut down"}
"""What formats 1 to 4 wrote in place of `interrupted`."""


@attrs.frozen
class RunStatus:
    """Where a run stands, as its lock and the end of its log tell.

    A run is `waiting` for a host if its process died or shut down, if it was unpaused, or if it
    met an outage. After an outage or repeated deaths, hosts leave it until `retry_at`. It has
    `failed` if someone must mend something first. `cursor` is the number of its last record, which
    was written at `updated`. Logs before format 5 have no such time.
    """

    run_dir: Path
    status: Status
    stop_reason: str | None = None
    cursor: int = -1
    updated: datetime | None = None
    retry_at: datetime | None = None

    def as_json(self) -> dict[str, Json]:
        times = {"updated": _in_iso(self.updated), "retry_at": _in_iso(self.retry_at)}
        return {**attrs.asdict(self), "run_dir": str(self.run_dir), **times}


@attrs.frozen
class Record:
    """A cause and its consequences. `cursor` is the record's number, counted from 0.

    `written` is the wall-clock time, which simulations and logs before format 5 do not have.
    """

    cursor: int
    written: datetime | None
    events: tuple[ev.Event, ...]

    def as_json(self) -> dict[str, Json]:
        """Return plain data, with the events as the log has them and every text in full."""
        events = list(map(as_json, self.events))
        return {"cursor": self.cursor, "written": _in_iso(self.written), "events": events}


def status_after(stop: ev.Stopped) -> Status:
    return _BY_REASON.get(stop.reason, "finished") if stop.retry_in is None else "waiting"


def recorded_status(log: File, folder: Path) -> RunStatus:
    """Return where a run stands if it has no writer."""
    last = None
    for record in filter(None, map(outline_of, log.lines_from_the_end())):
        last = last or record
        if telling := [each for each in record.events if each["type"] in _TELLING]:
            break
    else:
        next(Cursor(log).records(), None)  # it says so if this is no log, or a damaged one
        return RunStatus(folder, "unreadable")
    found = RunStatus(folder, "waiting", None, last.number, _moment(last.wall_time))
    if (event := telling[-1])["type"] != "Stopped":
        return _after(found, _wait_after_deaths(log, last.number))
    reason = "interrupted" if event == _OLD_SHUTDOWN else event["reason"]
    stop = ev.Stopped(reason, retry_in=event.get("retry_in"))
    return _after(attrs.evolve(found, status=status_after(stop), stop_reason=reason), stop.retry_in)


def _after(found: RunStatus, seconds: float | None) -> RunStatus:
    if found.updated is None or seconds is None:
        return found
    return attrs.evolve(found, retry_at=found.updated + timedelta(seconds=seconds))


def _wait_after_deaths(log: File, cursor: int) -> float | None:
    """Return how long to leave a run whose process keeps dying before the run gets anywhere.

    The run may be the cause, and would kill each replica in turn. The waits double, and differ
    from run to run, so the runs that only shared its process soon get ahead without it.
    """
    records = filter(None, map(outline_of, log.lines_from_the_end()))
    causes = (event["type"] for record in records for event in record.events[:1])
    deaths = [*itertools.takewhile(lambda cause: cause not in _PROGRESS, causes)].count("Resumed")
    if deaths <= _DEATHS_BY_CHANCE:
        return None
    spread = random.Random(f"{log.path.parent.name}/{cursor}").uniform(1, 2)
    return spread * 2.0 ** min(deaths, 20)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _in_iso(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds") if moment else None


def logs_in(folder: Folder) -> Iterator[Path]:
    """Yield the logs of the runs at any depth of a folder, but not of runs inside those."""
    for parent, folders, files in os.walk(folder):
        is_run = LOG_NAME in files
        folders[:] = [] if is_run else sorted(name for name in folders if name[0] != ".")
        if is_run:
            yield Path(parent, LOG_NAME)


def list_runs(folder: Folder) -> list[RunStatus]:
    """Return the status of each run at any depth of a folder, in order of name."""
    return [status_of(log.parent) for log in logs_in(Path(folder).expanduser())]


def status_of(run_dir: Path) -> RunStatus:
    try:
        return RunFolder(run_dir).status()
    except Exception:  # whatever is wrong with one log, the others are still listed
        return RunStatus(run_dir, "unreadable")


class RunFolder(History):
    """Follows and controls a run from any process, with none of its keys.

    `pause`, `unpause` and `cancel` return once the log has the change, so no crash can undo it.
    They raise `NotTaken` if the run is past that, and `TimeoutError` after `timeout` seconds,
    though the run may still do as it was asked. Only steering a stopped run imports its code.
    """

    def __init__(self, run_dir: Folder) -> None:
        super().__init__(run_dir)
        self._log = File(self.run_dir)

    def status(self) -> RunStatus:
        """Return where the run stands, reading only the end of its log."""
        is_live = self.is_live()  # first, since a writer records its stop before it lets go
        found = recorded_status(self._log, self.run_dir)
        if is_live:
            return attrs.evolve(found, status="running", stop_reason=None, retry_at=None)
        return found

    # Following

    def records(self, after: int = -1) -> Iterator[Record]:
        """Yield the records so far that come after the one whose `cursor` is `after`."""
        return _records(self._cursor_after(after))

    def follow(self, after: int = -1, *, patience: float = 10) -> Iterator[Record]:
        """Yield those records, and then each new one, until the run stops.

        If its process dies, this waits `patience` seconds for a host to take it up.
        """
        return waiting_for(self._poll(self._cursor_after(after), patience))

    async def follow_async(self, after: int = -1, *, patience: float = 10) -> AsyncIterator[Record]:
        """Follow the run from asyncio."""
        cursor = await asyncio.to_thread(self._cursor_after, after)
        async for record in waiting_for_async(self._poll(cursor, patience)):
            yield record

    def _cursor_after(self, after: int) -> Cursor:
        last = self.status().cursor
        if type(after) is not int or not -1 <= after <= last:
            raise ConfigError(f"this run's cursors go from -1 to {last}, and {after!r} is not one")
        cursor = Cursor(self._log)
        cursor.skip(after + 1)
        return cursor

    def _poll(self, cursor: Cursor, patience: float) -> Iterator[Record | None]:
        """Yield the records, and None whenever the reader has caught up."""
        last_live = time.monotonic()
        while True:
            status = "running" if self.is_live() else self.status().status
            if status == "running":
                last_live = time.monotonic()
            is_awaited = status == "waiting" and time.monotonic() < last_live + patience
            yield from _records(cursor)
            if status != "running" and not is_awaited:
                return
            yield None

    # Requests

    def pause(self, timeout: float | None = None) -> RunStatus:
        """Stop the run once its calls in flight are recorded. Hosts then leave it alone."""
        return self._stop(ev.Stopped("paused"), timeout)

    def cancel(self, timeout: float | None = None) -> RunStatus:
        """Stop the run now, abandoning its calls in flight. No host takes it up again."""
        return self._stop(ev.Stopped("cancelled", "on request"), timeout)

    def unpause(self, timeout: float | None = None) -> RunStatus:
        """Let a host of its folder take up a run that is paused, has failed or awaits a retry."""
        return self._deliver(ev.Unpaused(), self._record_as_writer, timeout)

    def hint(self, text: str, timeout: float | None = None) -> RunStatus:
        """Give advice to every reflection that starts from now on, or raise `NotTaken`."""
        return self._deliver(ev.Hinted(text), self._steer_as_writer, timeout)

    def veto(self, edit: int, timeout: float | None = None) -> RunStatus:
        """Rule out the edit with this id, which `edits` gives, or raise `NotTaken`."""
        return self._deliver(ev.Vetoed(edit), self._steer_as_writer, timeout)

    def _deliver(
        self, request: R, as_writer: Callable[[R], RunStatus], timeout: float | None
    ) -> RunStatus:
        """Ask the run's writer, or if it has none just now, become it.

        A stop is asked of each writer in turn, until there is none.
        """
        deadline = _deadline(timeout)
        while True:
            if not self.is_live():
                with contextlib.suppress(LogLocked):
                    return as_writer(request)
            else:
                refusal = self._ask(request, deadline)
                if refusal not in (None, STOPPING) and not isinstance(request, ev.Stopped):
                    if refusal:
                        raise NotTaken(refusal, "running")
                    return self.status()
            time.sleep(POLL_SECONDS)
            self._check(deadline)

    def _steer_as_writer(self, request: ev.Steering) -> RunStatus:
        """Decide on a request as the run would. That imports its workflow, as a replay does."""
        # A veto acts at once, so it is never too late for one.
        too_late = ("unreadable", "finished") if isinstance(request, ev.Hinted) else ("unreadable",)
        if (found := self.status()).status in too_late:
            raise _not_taken(found)
        workflow = recorded_workflow(self.run_dir, None)
        if workflow is None or self.result().release != ev.RELEASE:
            raise NotTaken("another release wrote this run. Resume it first", found.status)
        with contextlib.closing(File(self.run_dir)) as log:
            log.lock(create=False)
            if (found := recorded_status(log, self.run_dir)).status in too_late:
                raise _not_taken(found)
            ledger, cursor = Ledger(workflow), Cursor(log)
            for record in cursor.records():
                ledger.restore(record)
            if refusal := ledger.refusal(request):
                raise NotTaken(refusal, found.status)
            # A ledger that has stopped starts no work, which is for a resume to do.
            stop = [] if ledger.state.stopped else [ev.Stopped("interrupted", "its process died")]
            writer = Writer(cursor, time.time)
            for cause in () if ledger.has_taken(request) else (*stop, request):
                record = ledger.decide(cause, ledger.state.time)
                if any(isinstance(event, ev.Withdrawn) for event in record):
                    remove_winner_files(self.run_dir)
                writer.append(record)
            log.sync()
        return self.status()

    def send(self, request: ev.Event, timeout: float | None = None) -> None:
        """Hand an event to the live run, and return once it has taken it, or raise `NotTaken`.

        After a `TimeoutError` the request has been withdrawn.
        """
        refusal = self._ask(request, deadline := _deadline(timeout))
        if refusal is None:
            self._check(deadline)
            raise _not_taken(self.status())
        if refusal:
            raise NotTaken(refusal, "running")

    def _stop(self, stop: ev.Stopped, timeout: float | None) -> RunStatus:
        """Stop the run, or else the runs inside it: a teacher's, or its folds and scorings."""
        try:
            return self._deliver(stop, self._record_as_writer, timeout)
        except (NotTaken, ConfigError):  # it has ended, or has not begun
            inner = (RunFolder(log.parent) for log in self.run_dir.glob(f"*/**/{LOG_NAME}"))
            stopped = []
            for each in [*filter(RunFolder.is_live, inner)]:
                with contextlib.suppress(NotTaken):  # it has just ended
                    stopped.append(each._deliver(stop, each._record_as_writer, timeout))
            if not stopped:
                raise
            return stopped[0]

    def _check(self, deadline: float) -> None:
        if time.monotonic() >= deadline and self.is_live():
            raise TimeoutError(f"the run in {self.run_dir} has not done as it was asked yet")

    def _record_as_writer(self, event: ev.Event) -> RunStatus:
        wanted = status_after(event) if isinstance(event, ev.Stopped) else "waiting"
        self.status()  # it says so if this is no run
        with contextlib.closing(File(self.run_dir)) as log:
            log.lock(create=False)
            found = recorded_status(log, self.run_dir)
            if found.status == wanted and not found.retry_at:
                return found
            if found.status not in _CHANGED_FROM[wanted]:
                raise _not_taken(found)
            cursor = Cursor(log)
            cursor.skip(found.cursor)
            *_, last = cursor.records()
            ev.stamp(event, last[0].record + 1, last[0].time)
            Writer(cursor, time.time).append([event])
            log.sync()
            return recorded_status(log, self.run_dir)

    def _ask(self, request: ev.Event, deadline: float) -> str | None:
        """Return the writer's refusal, which is empty if it took the request.

        It is None if no writer took the request by the deadline.
        """
        if (before := self.status()).status != "running":
            return None
        with _posted(self._log, request) as sent:
            answered = sent.with_suffix(_ANSWERED)
            while sent.exists() and self.is_live() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            if _remove(sent):
                return None
            answer_due = time.monotonic() + _ANSWER_SECONDS
            while not answered.exists() and self.is_live() and time.monotonic() < answer_due:
                time.sleep(POLL_SECONDS)
            if answered.exists():
                return str(json.loads(answered.read_bytes()))
        # The writer died with the request in hand, so only the log can tell.
        return "" if any(request in x.events for x in self.records(before.cursor)) else None


def remove_winner_files(run_dir: Path) -> None:
    """Remove what a command wrote of the winner, before a veto that may fall on it is recorded."""
    for problem in keep_winner_files(run_dir, {}):
        logger().warning("a file may hold a vetoed edit", cause=problem)


def _records(cursor: Cursor) -> Iterator[Record]:
    for events in cursor.records():
        yield Record(events[0].record, _moment(cursor.decoder.wall_time), tuple(events))


def waiting_for(polled: Iterator[T | None]) -> Iterator[T]:
    """Yield what a poll finds, and sleep whenever it finds nothing."""
    for found in polled:
        if found is None:
            time.sleep(POLL_SECONDS)
        else:
            yield found


async def waiting_for_async(polled: Iterator[T | None]) -> AsyncIterator[T]:
    for found in polled:
        await asyncio.sleep(POLL_SECONDS if found is None else 0)
        if found is not None:
            yield found


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _not_taken(found: RunStatus) -> NotTaken:
    return NotTaken(f"the run in {found.run_dir} {_IN_WORDS[found.status]}", found.status)


# The files of a request


@contextlib.contextmanager
def _posted(log: File, request: ev.Event) -> Iterator[Path]:
    """Leave a request for a log's writer while the block lasts."""
    name = f"{time.time_ns()}-{secrets.token_hex(4)}"  # requests are taken in order of name
    sent = log.path.with_name(REQUESTS) / f"{name}{_SENT}"
    try:
        sent.parent.mkdir(0o700, exist_ok=True)
        _write_whole(sent, as_json(request))
    except OSError as error:
        raise LogWriteFailed(f"cannot write to {sent.parent}: {error.strerror}") from None
    try:
        yield sent
    finally:
        for stage in (_SENT, _TAKEN, _ANSWERED):
            _remove(sent.with_suffix(stage))


def answer_requests(folder: Path, take: Callable[[ev.Event], str]) -> None:
    """Give each request in a `requests` folder to `take`, which returns a refusal or nothing."""
    try:
        waiting = sorted(path for path in folder.iterdir() if path.suffix == _SENT)
    except OSError:  # nobody has sent one yet
        return
    for sent in waiting:
        with contextlib.suppress(OSError):  # it was withdrawn, or its sender will read the log
            content = sent.rename(sent.with_suffix(_TAKEN)).read_bytes()
            _write_whole(sent.with_suffix(_ANSWERED), _answer(content, take))


def _answer(content: bytes, take: Callable[[ev.Event], str]) -> str:
    try:
        request = from_json(json.loads(content))
    except Exception as error:  # a later release may send what this one does not know
        return f"the run cannot read the request ({describe_error(error)})"
    return take(request)


def _write_whole(path: Path, value: Json) -> None:
    with open(draft := path.with_suffix(".draft"), "w", opener=open_privately) as file:
        json.dump(value, file)
    draft.rename(path)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True
