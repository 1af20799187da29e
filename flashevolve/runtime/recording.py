"""Writes a run: it restores the ledger from the log, appends, and keeps the index."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence

import trio

from flashevolve import events as ev
from flashevolve.history.index import Index, Listing, Snapshot
from flashevolve.ledger.ledger import Ledger
from flashevolve.log.codec import Place
from flashevolve.log.files import Cursor, File, Storage, Writer
from flashevolve.usercode.threads import off_the_loop


class Recorder(Writer):
    def __init__(self, storage: Storage, ledger: Ledger) -> None:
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
        super().__init__(cursor)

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
