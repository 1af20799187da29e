"""Reads a run folder, live or finished. It never imports or runs the run's code."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from flashevolve import events as ev
from flashevolve.budget import Usage
from flashevolve.errors import ConfigError, LogError
from flashevolve.history.edits import EditLog, EditRecord
from flashevolve.history.index import Index, Snapshot
from flashevolve.history.stories import Entry, Listing, Story, ended_by, tell
from flashevolve.ledger.state import State, begun, fold, fold_all, result_of
from flashevolve.log.files import LOG_NAME, Cursor, File, Folder
from flashevolve.result import Result

HELD_OUT, REPLACED, SEED, TEACHER = "held-out", "replaced", "seed", "teacher"
"""The folders in a run's own that hold other runs: scorings of held-out rows, scorings by earlier
code, the writing of a seed, and the asking of a teacher."""


class Reader:
    """Follows a log and adds up its events. `state` is None until the log has a record."""

    def __init__(self, log: File) -> None:
        self._log, self._index = log, Index(log)
        start = self._index.load()
        self._cursor = Cursor(log, start.place if start else None)
        self.state: State | None = start.state if start else None
        self.listing = start.listing if start else Listing()
        self._due = start.next_due if start else 0
        # An index that a kill left one snapshot behind is kept: it has the reducer's state too.
        self._spared = start is not None

    def events(self) -> Iterator[ev.Event]:
        """Yield the events since the last call, or since the index, each once it has been folded.

        If the index was missing or stale, it is saved again, unless a run is there to do so.
        """
        snapshot = None
        for record in self._cursor.records():
            for event in record:
                self.state = state = fold(self.state, event)
                self.listing.add(event)
                yield event
            if (place := self._cursor.decoder.segment_start) is None:
                continue
            self.listing.add_segment(place, state.next_item)
            if place.records >= self._due:
                taken = Snapshot.of(place, state, self.listing)
                snapshot = None if self._spared else taken
                self._due, self._spared = taken.next_due, False
        if snapshot and not self._log.has_writer():
            self._index.save(snapshot)


class History:
    """Reads a run from its folder, live or finished. It runs none of the run's code."""

    def __init__(self, run_dir: Folder) -> None:
        self.run_dir = Path(run_dir).expanduser()
        self._reader: Reader | None = None

    def events(self) -> Iterator[ev.Event]:
        """Yield every event so far, in order, reading as it goes."""
        for record in Cursor(File(self.run_dir)).records():
            yield from record

    def result(self, at: int | None = None) -> Result:
        """Return where the run stands, or stood at the last moment of the pool's version `at`."""
        return result_of(self._state_at(at), self.run_dir)

    def edits(self, at: int | None = None) -> list[EditRecord]:
        """Return the edits that the run has reported, or had by the pool's version `at`."""
        if at is None:
            reader = self._caught_up()
            return reader.listing.edits.shown(begun(reader.state))
        edits = EditLog()
        for event in events_until(self.events(), at):
            edits.add(event)
        return edits.shown(self._state_at(at))

    def is_live(self) -> bool:
        """Say whether a process is writing to the run now."""
        return File(self.run_dir).has_writer()

    def _caught_up(self) -> Reader:
        reader = self._reader or Reader(File(self.run_dir))
        self._reader = None  # a fold that fails half way is of no use
        for _ in reader.events():
            pass
        self._reader = reader
        return reader

    def _state_at(self, version: int | None) -> State:
        if version is None:
            return state_of(self)
        state = fold_all([event] for event in events_until(self.events(), version))
        if state.pool.version != version:
            last = state_of(self).pool.version
            raise ConfigError(f"there is no version {version}; this run has 0 to {last}")
        return state


def state_of(history: History) -> State:
    """Return the run's state, which is not part of the public surface."""
    return begun(history._caught_up().state)


def state_in(run_dir: Folder | None) -> State | None:
    """Return the state of the run in a folder, or None if none has begun there."""
    with contextlib.suppress(ConfigError):
        return state_of(History(run_dir)) if run_dir else None
    return None


def scorings_in(run_dir: Path | None) -> list[Path]:
    """Return the folders of the runs that were made inside a run's folder, and share its caps."""
    patterns = [f"{name}/*/{LOG_NAME}" for name in (HELD_OUT, REPLACED, SEED, TEACHER)]
    return sorted(log.parent for each in patterns for log in run_dir.glob(each)) if run_dir else []


def billed(run_dir: Path) -> Usage:
    """Return what a run was billed, with its lost requests, as far as its log can be read."""
    reader = Reader(File(run_dir))
    with contextlib.suppress(ConfigError, LogError):
        for _ in reader.events():
            pass
    if (state := reader.state) is None:
        return Usage()
    return Usage(state.spend.tokens, state.spend.cost) + state.unrecorded + state.in_flight


def entries_of(history: History) -> list[Entry]:
    """Return the proposals, repairs and failures so far."""
    return history._caught_up().listing.entries()


def story_of(history: History, item: int) -> Story | None:
    """Return an item's history with every call, reading only the segments in which it was live."""
    start = history._caught_up().listing.segment_of(item)
    told: dict[int, Story] = {}
    for event in itertools.chain.from_iterable(Cursor(File(history.run_dir), start).records()):
        ended, about = ended_by(event), getattr(event, "item", None)
        if item in (getattr(about, "id", about), *ended):
            for other in {*ended} - {item}:  # repaired along with it, or by it
                told[other] = Story(other, (), None, [], 0)
            tell(told, event, item)
        if item in ended:
            break
    return told.get(item)


def events_until(events: Iterator[ev.Event], version: int | None) -> Iterator[ev.Event]:
    """Yield the events before the pool moves past a version."""
    members: set[int] = set()
    changes = 0
    for event in events:
        if isinstance(event, ev.Began):
            members.update(member.serial for member in event.members)
        elif isinstance(event, ev.Published | ev.Committed | ev.Amended):
            changes += event.member.serial not in members
            members.add(event.member.serial)
        changes += isinstance(event, ev.Retracted | ev.Withdrawn)
        if version is not None and changes > max(0, version):
            return
        yield event
