"""Reads a run in one pass, so that all parts of a report on a live run show the same moment."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from flashevolve import events as ev
from flashevolve.history.edits import EditLog, EditRecord
from flashevolve.history.history import History
from flashevolve.history.result_format import ResultFormat, is_passing
from flashevolve.history.stories import Story, stories
from flashevolve.ledger.state import SEED_ITEM, State, begun, fold, result_of
from flashevolve.log.files import Folder
from flashevolve.metrics.scoring import text_of
from flashevolve.pool import Member, reachable
from flashevolve.report.summary import RunSummary
from flashevolve.result import Result
from flashevolve.scoring import held_out
from flashevolve.values import Json, text_or_json

Interval = tuple[float, float]


@attrs.define
class Span:
    """One item's time in one stage. `worker` is the lowest lane that was free at its start."""

    item: int
    stage: str
    worker: int
    start: float
    end: float


@attrs.define
class CallTotals:
    calls: int = 0
    metric_calls: int = 0
    sent: int = 0
    received: int = 0
    cost: float = 0.0
    retries: int = 0
    failures: int = 0

    @property
    def tokens(self) -> int:
        return self.sent + self.received

    def add(self, call: ev.Call) -> None:
        self.calls += 1
        self.metric_calls += call.charge
        self.failures += call.failure is not None
        if isinstance(call, ev.ModelCalled):
            self.retries += call.retries
            if call.reply:
                self.sent += call.reply.prompt_tokens
                self.received += call.reply.completion_tokens
                self.cost += call.cost


class Activity:
    """Collects a run's spans and usage. `by_model` is by role, with user code under None."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.calls: list[Interval] = []
        self.resumes: list[float] = []
        self.workers: dict[str, int] = {}
        self.by_stage: defaultdict[str, CallTotals] = defaultdict(CallTotals)
        self.by_model: defaultdict[str | None, CallTotals] = defaultdict(CallTotals)
        self.total = CallTotals()
        self._open: dict[int, Span] = {}
        self._free: defaultdict[str, list[int]] = defaultdict(list)
        self._validation = ""

    @property
    def stages(self) -> list[str]:
        """The stages in order of first use, with validation last."""
        return sorted(self.workers, key=lambda stage: stage == self._validation)

    def see(self, event: ev.Event, state: State) -> None:
        match event:
            case ev.Call():
                self._called(event, state.live[event.item].item.stage)
            case ev.Started():
                self._started(event)
            case ev.Ended():
                self._ended(event)
            case ev.Resumed():
                self.resumes.append(event.time)

    def close(self, time: float) -> None:
        """Extend the work that was under way to the end of the log."""
        for span in self._open.values():
            span.end = time

    def _called(self, call: ev.Call, stage: str) -> None:
        role = call.request["model"] if isinstance(call, ev.ModelCalled) else None
        for usage in (self.by_stage[stage], self.by_model[role], self.total):
            usage.add(call)
        self.calls.append((max(0.0, call.time - call.seconds), call.time))

    def _started(self, event: ev.Started) -> None:
        free, used = self._free[event.stage], self.workers.get(event.stage, 0)
        worker = heapq.heappop(free) if free else used
        self.workers[event.stage] = max(used, worker + 1)
        span = Span(event.item, event.stage, worker, event.time, event.time)
        self.spans.append(span)
        self._open[event.item] = span
        if event.item == SEED_ITEM:
            self._validation = event.stage

    def _ended(self, event: ev.Ended) -> None:
        for usage in (self.by_stage[event.stage], self.total):
            usage.metric_calls += event.abandoned
        if span := self._open.pop(event.item, None):
            span.end = event.time
            heapq.heappush(self._free[span.stage], span.worker)
        if isinstance(event, ev.Finished) and event.commit:
            self._validation = event.stage

    def busy(self, stage: str) -> list[Interval]:
        """Return the intervals in which at least one of the stage's workers had an item."""
        return list(merged((span.start, span.end) for span in self.spans if span.stage == stage))

    def overlap(self) -> float:
        """Return the seconds in which two or more stages worked."""
        busy = [interval for stage in self.workers for interval in self.busy(stage)]
        return sum(end - start for start, end, depth in depths(busy) if depth > 1)


def merged(intervals: Iterable[Interval]) -> Iterator[Interval]:
    """Yield the union of the intervals."""
    current: Interval | None = None
    for start, end in sorted(intervals):
        if current and start > current[1]:
            yield current
            current = None
        current = (current[0], max(current[1], end)) if current else (start, end)
    if current:
        yield current


def depths(intervals: Iterable[Interval]) -> Iterator[tuple[float, float, int]]:
    """Yield stretches of time, each with the number of intervals that cover it."""
    edges = sorted(edge for start, end in intervals for edge in ((start, 1), (end, -1)))
    before, depth = 0.0, 0
    for time, step in edges:
        if time > before:
            yield before, time, depth
        before, depth = time, depth + step


@attrs.frozen
class Point:
    """The moment when a member got its full score. Online, that covers all rows so far."""

    seconds: float
    tokens: int
    member: Member


@attrs.frozen(kw_only=True)
class RunRecord:
    """All that a report or an export shows of one run.

    `validations` has the calls that scored the seed and the best member, by serial.
    """

    name: str
    folder: Path
    status: str
    began: ev.Began
    models: Json
    form: ResultFormat
    result: Result
    edits: Sequence[EditRecord]
    stories: dict[int, Story]
    activity: Activity
    points: Sequence[Point]
    verdicts: dict[int, ev.Judged]
    items: dict[int, int]  # by the serial of the member that they made
    validations: dict[int, list[ev.Call]]

    @functools.cached_property
    def summary(self) -> RunSummary:
        tested = held_out.recorded(self.began.notes, self.result)
        return RunSummary.of(self.result, self.began.notes, tested, self.edits)

    @functools.cached_property
    def scorings(self) -> list[RunRecord]:
        """The runs that scored the seed and the winner on held-out rows. They may be one run."""
        tested = self.summary.held_out
        if not tested or tested.folds:
            return []
        folders = [each.run_dir for each in tested.scorings if each.run_dir]
        runs = {folder: read(folder) for folder in dict.fromkeys(folders)}
        return [runs[folder] for folder in folders]

    @property
    def seed(self) -> Member:
        return self.result.pool.members[0]

    @functools.cached_property
    def best(self) -> Member:
        return self.form.winner(self.result.pool)

    @functools.cached_property
    def members(self) -> dict[int, Member]:
        """Every member that ever joined, by serial. A fork may lack a parent that they name."""
        pool = self.result.pool
        serials = {each.serial for each in (*pool.members, *(c.member for c in pool.changes))}
        return {serial: pool[serial] for serial in sorted(serials)}

    @functools.cached_property
    def ancestry(self) -> set[int]:
        """The serials of the best member and its ancestors."""
        members = self.members
        return reachable([self.best.serial], lambda n: members.keys() & members[n].parents)

    @functools.cached_property
    def productive_items(self) -> set[int]:
        """The items that became members or did their job, and those that led to them."""
        told = self.stories
        kept = (story.item for story in told.values() if story.fate in ("accepted", "done"))
        return reachable(kept, lambda n: told.keys() & {*told[n].sources, told[n].origin})

    def checkpoints(self) -> list[Member]:
        """Return the members less the amendments between them, with parents that skip those."""
        kept = []
        skipped: dict[int, tuple[int, ...]] = {}
        for member in self.members.values():
            parents = tuple(each for at in member.parents for each in skipped.get(at, [at]))
            if is_passing(member, self.result.pool):
                skipped[member.serial] = parents
            else:
                kept.append(attrs.evolve(member, parents=parents))
        return kept

    @functools.cached_property
    def rows(self) -> list[Json]:
        """The validation rows, if the workflow or its task logs them in a field named `val`."""
        workflow = self.began.workflow if isinstance(self.began.workflow, dict) else {}
        for holder in (workflow, *workflow.values()):
            rows = holder.get("val") if isinstance(holder, dict) else None
            rows = rows.get("@tuple") if isinstance(rows, dict) else rows
            if isinstance(rows, list):
                return rows
        return []

    def reply(self, member: Member, number: int) -> str | None:
        """Return a member's reply to a validation row, or None if the log leaves it in doubt."""
        if (kept := held_out.reply_to(member, number)) is not None:
            return kept
        found = self._replies.get((member.serial, self.cell(number, "input")), set())
        return next(iter(found)) if len(found) == 1 else None

    def cell(self, number: int, column: str) -> str | None:
        """Return the text in one column of a validation row, if the log has it."""
        row = self.rows[number] if 0 <= number < len(self.rows) else None
        return text_or_json(row[column]) if isinstance(row, dict) and column in row else None

    @functools.cached_property
    def _replies(self) -> dict[tuple[int, str | None], set[str]]:
        """The replies of the validations, by the member's serial and the request's last message."""
        replies: dict[tuple[int, str | None], set[str]] = defaultdict(set)
        for serial, calls in self.validations.items():
            for call in calls:
                if isinstance(call, ev.ModelCalled) and call.reply and call.request["messages"]:
                    asked = text_or_json(call.request["messages"][-1].get("content"))
                    replies[serial, asked].add(str(text_of(call.reply)))
        return replies


def read(folder: Folder) -> RunRecord:
    history, reader = History(folder), _Reader()
    live = history.is_live()  # asked first: a run that ends meanwhile has logged its stop
    by_item = stories(reader.follow(history.events()))
    state = begun(reader.state)
    reader.activity.close(state.time)
    form = ResultFormat.in_notes(state.began.notes)
    return RunRecord(
        name=history.run_dir.resolve().name,
        folder=history.run_dir,
        status="stopped" if state.stopped else "running" if live else "killed",
        began=state.began,
        models=state.models,
        form=form,
        result=form.settled(result_of(state, history.run_dir)),
        edits=reader.edits.shown(state),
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
        self.edits = EditLog()
        self.points: list[Point] = []
        self.verdicts: dict[int, ev.Judged] = {}
        self.items: dict[int, int] = {}
        self.validations: dict[int, list[ev.Call]] = {}
        self._calls: list[ev.Call] = []

    def follow(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        for event in events:
            self.state = fold(self.state, event)
            self.activity.see(event, self.state)
            self.edits.add(event)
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
