"""Reads a run in one pass, so that all parts of a report on a live run show the same moment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve import events as ev
from flashevolve._util import text
from flashevolve.errors import ConfigError
from flashevolve.history.history import History
from flashevolve.history.result_format import ResultFormat
from flashevolve.history.stories import Story, stories
from flashevolve.ledger.state import State, begun, fold, result_of
from flashevolve.log.files import Folder
from flashevolve.pool import Member
from flashevolve.report.activity import Activity
from flashevolve.result import Result
from flashevolve.scoring.decision import Decision, decide
from flashevolve.scoring.held_out import HeldOut
from flashevolve.values import Json


@attrs.frozen
class Point:
    """The moment when a member got its full score. Online, that covers all rows so far."""

    seconds: float
    tokens: int
    member: Member


@attrs.frozen(kw_only=True)
class Run:
    """All that a report shows of one run. `validations` has the seed's and the best's calls.

    `tables` are the algorithm's own, each a list of records, by title. `scorings` are the runs that
    scored the seed and the winner on held-out rows, which may be one and the same.
    """

    name: str
    folder: Path
    status: str
    began: ev.Began
    models: Json
    result: Result
    stories: dict[int, Story]
    activity: Activity
    points: Sequence[Point]
    verdicts: dict[int, ev.Judged]
    items: dict[int, int]  # by the serial of the member that they made
    validations: dict[int, list[ev.Call]]
    held_out: HeldOut | None = None
    scorings: Sequence[Run] = ()
    chosen: Member | None = None
    tables: dict[str, list[dict[str, Json]]] = attrs.Factory(dict)

    @property
    def result_format(self) -> ResultFormat:
        return ResultFormat.in_notes(self.began.notes)

    @property
    def decision(self) -> Decision:
        return decide(self.result, self.result_format, self.held_out)

    def shown(self, score: float | None) -> str:
        """Format one of the run's scores on the user's scale."""
        return text.score(self.result_format.shown(score))

    def choosing(self, member: int | str | None) -> Run:
        """Return the run with this member, or the newest, in the winner's place."""
        pool = self.result.pool
        if member is None:
            return self
        if isinstance(member, int) and member not in pool:
            raise ConfigError(f"there is no member {member}; `flashevolve show` lists them")
        chosen = pool[member] if isinstance(member, int) else pool.newest
        mean = None if chosen.provisional else chosen.mean
        result = attrs.evolve(self.result, best=chosen.artifact, best_score=mean)
        return attrs.evolve(self, chosen=chosen, result=result)

    @property
    def seed(self) -> Member:
        return self.result.pool.members[0]

    @property
    def best(self) -> Member:
        return self.chosen or self.result_format.winner(self.result.pool)

    @property
    def members(self) -> list[Member]:
        """Every member that ever joined the pool, the retracted ones too."""
        pool = self.result.pool
        serials = {each.serial for each in (*pool.members, *(c.member for c in pool.changes))}
        return [pool[serial] for serial in sorted(serials)]

    @property
    def rows(self) -> list[Json]:
        """The validation rows, if the workflow or its task logs them in a field named `val`."""
        workflow = self.began.workflow if isinstance(self.began.workflow, dict) else {}
        for holder in (workflow, *workflow.values()):
            rows = holder.get("val") if isinstance(holder, dict) else None
            rows = rows.get("@tuple") if isinstance(rows, dict) else rows
            if isinstance(rows, list):
                return rows
        return []


def read(folder: Folder) -> Run:
    history, reader = History(folder), _Reader()
    live = history.is_live()  # asked first: a run that ends meanwhile has logged its stop
    by_item = stories(reader.follow(history.events()))
    state = begun(reader.state)
    reader.activity.close(state.time)
    return Run(
        name=history.run_dir.resolve().name,
        folder=history.run_dir,
        status="stopped" if state.stopped else "running" if live else "killed",
        began=state.began,
        models=state.models,
        result=ResultFormat.in_notes(state.began.notes).settled(result_of(state, history.run_dir)),
        stories=by_item,
        activity=reader.activity,
        points=reader.points,
        verdicts=reader.verdicts,
        items=reader.items,
        validations=reader.validations,
    )


def _plotted(member: Member, state: State) -> Member:
    if not ResultFormat.in_notes(state.began.notes).online:
        return member
    scores = {row: score for each in state.pool.confirmed for row, score in each.scores.items()}
    return attrs.evolve(member, scores=scores)


class _Reader:
    def __init__(self) -> None:
        self.state: State | None = None
        self.activity = Activity()
        self.points: list[Point] = []
        self.verdicts: dict[int, ev.Judged] = {}
        self.items: dict[int, int] = {}
        self.validations: dict[int, list[ev.Call]] = {}
        self._calls: list[ev.Call] = []

    def follow(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        for event in events:
            self.state = fold(self.state, event)
            self.activity.see(event, self.state)
            self._see(event, self.state)
            yield event

    def _see(self, event: ev.Event, state: State) -> None:
        match event:
            case ev.Began():
                self.points += [Point(0.0, 0, _plotted(m, state)) for m in state.pool.confirmed]
            case ev.Judged():
                self.verdicts[event.item] = event
            case ev.Finished() if event.commit:
                tape = state.live[event.item].tape.values()
                self._calls = [effect for effect in tape if isinstance(effect, ev.Call)]
            case ev.Published() | ev.Amended():
                self.items[event.member.serial] = event.item
            case ev.Committed():
                self._committed(event, state)

    def _committed(self, event: ev.Committed, state: State) -> None:
        self.items.setdefault(event.member.serial, event.item)
        if not self._calls and event.member.serial in self.validations:
            return  # only its data was refreshed
        self.points.append(Point(event.time, state.spend.tokens, _plotted(event.member, state)))
        known = {**self.validations, event.member.serial: self._calls}
        wanted = state.pool.members[0].serial, state.pool.best.serial
        self.validations = {serial: known[serial] for serial in wanted if serial in known}
