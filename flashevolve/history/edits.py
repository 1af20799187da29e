"""Folds a run's edits from its log: what each one says, what it was tried on, and its outcome.

Any stage may report edits, as a list of plain dicts under the key "edits" in the data of its
outcome. A later record with the same id replaces the earlier one. A validated member lists the ids
of the edits that it holds under "kept" in its data. A search's own "kept" means only that an edit
passed its trial, so readers are shown an edit as kept only if the run's winner holds it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import attrs

from flashevolve import events as ev
from flashevolve._util.text import one_line
from flashevolve.history.result_format import ResultFormat
from flashevolve.ledger.state import State
from flashevolve.pool import Member
from flashevolve.values import Json

_LONGEST_SUMMARY = 200
_REMOVAL = "(removed) "  # how release 0.1 began a lesson that deleted a text


@attrs.frozen(kw_only=True)
class TrialRecord:
    """The rows that a candidate was run on, and how many scored `better` or `worse` than before.

    The candidate held this many new `edits`. The counts belong to all of them together, so they
    give no gain for any one.
    """

    rows: int
    better: int
    worse: int
    edits: int = 1


@attrs.frozen(kw_only=True)
class EditRecord:
    """One change to a component, which replaces the text `removed` with the text `added`.

    `summary` says it in a line, and `reason` is a sentence on why it has its `status`. A stage
    reports it as `attrs.asdict(record)`.
    """

    id: int
    component: str
    summary: str
    removed: str = ""
    added: str = ""
    status: Literal["kept", "dropped", "waiting"] = "waiting"
    reason: str = ""
    trial: TrialRecord | None = None


@attrs.define
class EditLog:
    """The latest record of each edit, by id.

    The ledger drops an item that is stale or repeats another, and no stage sees that happen. So
    this remembers the waiting edits that each live item carries, and drops them with it.
    """

    _records: dict[int, EditRecord] = attrs.Factory(dict)
    _carried: dict[int, tuple[int, ...]] = attrs.Factory(dict)

    def __len__(self) -> int:
        return len(self._records)

    def copy(self) -> EditLog:
        return EditLog(self._records.copy(), self._carried.copy())

    def add(self, event: ev.Event) -> None:
        for data in _data_in(event):
            self._records.update((edit.id, edit) for edit in _edits_in(data))
        match event:
            case ev.Queued(item=item):
                for source in item.sources:
                    self._carry(item.id, self._carried.pop(source.id, ()))
                self._carry(item.id, (edit.id for edit in _edits_in(item.data)))
            case ev.Finished(work=[work]):  # if it repeats a candidate, it is never queued
                self._carry(event.item, (edit.id for edit in _edits_in(work.data)))
            case ev.Finished():  # the stage itself has ended the item, or split it
                self._carried.pop(event.item, None)
            case ev.Dropped():
                reason = f"Its proposal was discarded ({event.reason})."
                for id in self._carried.pop(event.item, ()):
                    if (edit := self._records[id]).status == "waiting":
                        self._records[id] = attrs.evolve(edit, status="dropped", reason=reason)

    def _carry(self, item: int, ids: Iterable[int]) -> None:
        if known := tuple(id for id in ids if id in self._records):
            self._carried[item] = tuple({*self._carried.get(item, ()), *known})

    def shown(self, state: State) -> list[EditRecord]:
        """Return the edits in order of id, each with its status in view of the run's winner."""
        records, winner = self._records, ResultFormat.in_notes(state.began.notes).winner(state.pool)
        held = {each for each in _listed(winner.data, "kept") if isinstance(each, int)}
        has_ended = state.stopped is not None and state.stopped.reason not in ev.CUT_SHORT
        shown = [
            attrs.evolve(records[id], status="dropped", reason="It was vetoed.")
            if id in state.vetoes
            else _settled(records[id], id in held, has_ended)
            for id in sorted(records)
        ]
        return [*shown, *_from_lessons(winner, first_id=max(records, default=-1) + 1)]


def tried_in(finished: ev.Finished) -> EditRecord | None:
    """Return one of the edits whose trial a stage reports as it ends its item."""
    data = finished.amend.change if finished.amend else finished.data
    return next((edit for edit in _edits_in(data) if edit.trial), None)


def edits_of(member: Member) -> list[EditRecord]:
    """Return the edits that a member holds, from its own data."""
    return [*_edits_in(member.data), *_from_lessons(member, first_id=0)]


def _settled(edit: EditRecord, is_held: bool, has_ended: bool) -> EditRecord:
    if has_ended and not is_held and edit.status == "waiting":
        return attrs.evolve(edit, status="dropped", reason="The run ended before it was tried.")
    if is_held == (edit.status == "kept"):
        return edit
    if is_held:
        return attrs.evolve(edit, status="kept", reason="The winner holds it.")
    if has_ended:
        reason = "The winner does not have it."
        return attrs.evolve(edit, status="dropped", reason=reason)
    reason = "It passed its trial, but the best candidate so far does not have it."
    return attrs.evolve(edit, status="waiting", reason=reason)


def _data_in(event: ev.Event) -> Iterator[Json]:
    match event:
        case ev.Began():  # a fork knows only the edits that its members report
            yield from (member.data for member in event.members)
        case ev.Sent():
            yield event.work.data
        case ev.Finished():
            yield from (work.data for work in event.work)
            yield event.data
            yield event.commit and event.commit.data
            yield event.amend and event.amend.change


def _edits_in(data: Json) -> Iterator[EditRecord]:
    return filter(None, map(_record, _listed(data, "edits")))


def _listed(data: Json, key: str) -> list[Json]:
    found = data.get(key) if isinstance(data, Mapping) else None
    return list(found) if isinstance(found, list | tuple) else []


def _record(reported: Json) -> EditRecord | None:
    """Read a record, or return None, since any workflow may have other uses for the key."""
    match reported:
        case {"id": int(id), "summary": str(summary), "status": "kept" | "dropped" | "waiting"}:
            names = ("component", "removed", "added", "reason")
            texts = {name: str(reported.get(name) or "") for name in names}
            status, trial = reported["status"], _trial(reported.get("trial"))
            return EditRecord(id=id, summary=summary, status=status, trial=trial, **texts)
    return None


def _trial(reported: Json) -> TrialRecord | None:
    match reported:
        case {"rows": int(rows), "better": int(better), "worse": int(worse), "edits": int(edits)}:
            return TrialRecord(rows=rows, better=better, worse=worse, edits=edits)
    return None


def _from_lessons(winner: Member, first_id: int) -> Iterator[EditRecord]:
    """Migrate the "lessons" of a member from release 0.1, less the gains that it estimated."""
    if isinstance(winner.data, Mapping) and "kept" in winner.data:
        return
    for id, lesson in enumerate(_listed(winner.data, "lessons"), first_id):
        match lesson:
            case {"component": str(component), "text": str(text), "gain": _}:
                is_removal = text.startswith(_REMOVAL)
                yield EditRecord(
                    id=id,
                    component=component,
                    summary=one_line(text, _LONGEST_SUMMARY).removeprefix("- "),
                    removed=text.removeprefix(_REMOVAL) if is_removal else "",
                    added="" if is_removal else text,
                    status="kept",
                    reason="An earlier release kept it.",
                )
