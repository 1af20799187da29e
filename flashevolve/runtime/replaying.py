"""Checks a log against the code, offline.

Two things are worked out again. The ledger is given each record's cause, and must draw the
recorded consequences. Each stage is run against its item's tape, and must make the recorded
requests and end the recorded way. Neither needs the scheduler that the run happened to have.

The records of another release are tried against today's code too. Where they first differ, the
rest of that release's records are only added up, and are reported as needing it. Only a
difference that must lie in the user's own stages or staleness policy is an error there too.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import attrs
import trio

from flashevolve import events as ev
from flashevolve._util.diagnostics import first_error
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import Live, begun, fold, fold_all
from flashevolve.log import serialization, upgrade
from flashevolve.log.codec import as_json
from flashevolve.log.files import Cursor, File, Folder
from flashevolve.log.serialization import relocated
from flashevolve.runtime.attempt import Attempt
from flashevolve.runtime.host import run_trio
from flashevolve.usercode import NESTED
from flashevolve.values import Json, first_difference, plain
from flashevolve.workflow import (
    Accept,
    Discard,
    Repair,
    StalenessPolicy,
    Verdict,
    Workflow,
    is_built_in,
)


def recorded_workflow(described: Json, staleness: StalenessPolicy | None) -> Workflow:
    """Import and build the workflow that a log names. `staleness` replaces its policy."""
    try:
        workflow: Workflow = serialization.rebuild(
            {**described, "staleness": None, "control": None}
        )
    except ConfigError as error:
        raise ConfigError(f"{error}. Call flashevolve.replay(run_dir, workflow=...).") from None
    staleness = staleness or _policy(described.get("staleness"))
    return attrs.evolve(workflow, staleness=staleness, control=_policy(described.get("control")))


def _policy(described: Json) -> Any:
    if described is None:
        return None
    if "@type" in described:
        with contextlib.suppress(ConfigError):
            policy = serialization.rebuild(described)
            for code in serialization.code_in(described):
                code.load()
            return policy
    return StandIn(described.get("@type") or described["@code"])


class StandIn:
    """Answers as a staleness or control policy did in the record that it was told to expect."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._next: collections.deque[ev.Event] = collections.deque()
        self._resized: ev.Resized | None = None

    def expect(self, record: Sequence[ev.Event]) -> None:
        self._next = collections.deque(e for e in record if isinstance(e, ev.Judged | ev.Stopped))
        self._resized = next((event for event in record if isinstance(event, ev.Resized)), None)

    def judge(self, facts: object) -> Verdict:
        match self._next.popleft() if self._next else None:
            case ev.Judged(verdict="repair") as judged:
                return Repair(judged.reason, judged.group)
            case ev.Judged() as judged:
                return (Accept if judged.verdict == "accept" else Discard)(judged.reason)
            case ev.Stopped() as stopped:  # the policy raised
                raise ConfigError(stopped.detail)
        return Accept("no verdict was recorded")

    @property
    def interval(self) -> float:
        return 0 if self._resized else math.inf

    def resize(self, stages: object) -> Mapping[str, int]:
        return self._resized.workers if self._resized else {}


C = TypeVar("C", bound=ev.Call)

_RECORDS_PER_CHECKPOINT = 500
_NAMING_A_RELEASE = (ev.Began, ev.Upgraded)
_ONLY_RESTORED = (ev.Call, ev.Delivered)
_NOT_COMPARED = {"abandoned": None, "bad_replies": None, "details": None}


@attrs.frozen
class Skipped:
    """The records from `first` to `last`, which only the `release` that wrote them can replay."""

    release: str
    first: int
    last: int

    def __str__(self) -> str:
        return f"records {self.first:,} to {self.last:,} need release {self.release}"


@attrs.frozen
class Replayed:
    """Counts of what the log holds, and what replay could not check.

    `unloaded` names the policies that could not be loaded, whose recorded verdicts were used.
    """

    records: int
    calls: int
    unloaded: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    @property
    def unchecked(self) -> tuple[str, ...]:
        """Everything that was not checked. It is empty after a whole replay."""
        return (*self.unloaded, *map(str, self.skipped))


def replay(
    run_dir: Folder, *, workflow: Workflow | None = None, staleness: StalenessPolicy | None = None
) -> Replayed:
    """Rerun a run's stages and policies against its log, or raise `ReplayDiverged`.

    It makes no call and writes nothing. It imports the workflow and policy classes that the log
    names, unless they are given. A policy that cannot be imported is taken at its word. Records
    that today's built-in code would not repeat, and that another release wrote, are `unchecked`.
    """
    log = File(run_dir)
    if workflow is None:
        # In the caller's thread and outside trio, since loading a script runs its top level.
        first = next(Cursor(log).records(), [])
        began = begun(fold(None, first[0]) if first else None).began
        if began.release != ev.RELEASE:
            began = fold_all(Cursor(log).records()).began
        try:
            workflow = recorded_workflow(relocated(began.workflow, log.path.parent), staleness)
        except ConfigError:
            if began.release == ev.RELEASE or not upgrade.is_ours(began.workflow["@type"]):
                raise
            return _unchecked(Cursor(log).records())  # this release has no such workflow
    elif staleness is not None:
        workflow = attrs.evolve(workflow, staleness=staleness)
    replayed: Replayed = run_trio(functools.partial(check, Cursor(log).records(), workflow))
    return replayed


def _unchecked(records: Iterable[list[ev.Event]]) -> Replayed:
    skipped, calls = [], 0
    for release, stretch in _by_release(records):
        causes = [(record[0].record, isinstance(record[0], ev.Call)) for record in stretch]
        skipped.append(Skipped(release, causes[0][0], causes[-1][0]))
        calls += sum(is_call for _, is_call in causes)
    return Replayed(skipped[-1].last + 1, calls, skipped=tuple(skipped))


def _by_release(
    records: Iterable[list[ev.Event]],
) -> Iterator[tuple[str, Iterator[list[ev.Event]]]]:
    release = ev.RELEASE

    def writer_of(record: list[ev.Event]) -> str:
        nonlocal release
        if isinstance(record[0], _NAMING_A_RELEASE):
            release = record[0].release
        return release

    return itertools.groupby(records, writer_of)


async def check(records: Iterable[list[ev.Event]], workflow: Workflow) -> Replayed:
    ledger, skipped, calls = Ledger(workflow), [], 0

    def counted(stretch: Iterable[list[ev.Event]]) -> Iterator[list[ev.Event]]:
        nonlocal calls
        for record in stretch:
            calls += isinstance(record[0], ev.Call)
            yield record

    for release, stretch in _by_release(records):
        if release == ev.RELEASE:
            if divergence := await _first_divergence(ledger, counted(stretch)):
                raise divergence.error
        elif rest := await _try_other_release(ledger, release, counted(stretch)):
            skipped.append(rest)
    unloaded = tuple(stand_in.name for stand_in in _stand_ins(workflow))
    return Replayed(ledger.records, calls, unloaded, tuple(skipped))


def _has_built_in_parts(workflow: Workflow) -> bool:
    """Say whether a release may change what a workflow's stages do, as with one of our tasks."""
    described = serialization.describe(attrs.evolve(workflow, staleness=None, control=None))
    parts = serialization.types_in(described)
    return is_built_in(workflow) or any(id in upgrade.CLASSES for id in parts)


async def _try_other_release(
    ledger: Ledger, release: str, records: Iterator[list[ev.Event]]
) -> Skipped | None:
    """Check as much as today's code repeats, on a copy. The ledger itself only adds them up."""

    def restored() -> Iterator[list[ev.Event]]:
        for record in records:
            ledger.restore(record)
            yield record

    trial, rest = ledger.as_release(release), restored()
    divergence = await _first_divergence(trial, rest)
    if divergence and divergence.in_user_code and not _has_built_in_parts(ledger.workflow):
        raise divergence.error
    for _ in rest:
        await trio.lowlevel.checkpoint_if_cancelled()
    return Skipped(release, divergence.error.record, ledger.records - 1) if divergence else None


def _stand_ins(workflow: Workflow) -> list[StandIn]:
    return [each for each in (workflow.staleness, workflow.control) if isinstance(each, StandIn)]


class _Divergence(NamedTuple):
    """`in_user_code` if it is a stage's or a verdict's, and not another choice of the ledger."""

    error: ReplayDiverged
    in_user_code: bool


async def _first_divergence(
    ledger: Ledger, records: Iterable[list[ev.Event]]
) -> _Divergence | None:
    stand_ins = _stand_ins(ledger.workflow)
    found: list[_Divergence] = []
    for record in records:
        if not ledger.records % _RECORDS_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()  # so that Ctrl-C need not wait for the end
        if len(record) == 1 and isinstance(record[0], _ONLY_RESTORED):
            ledger.restore(record)
            continue
        for stand_in in stand_ins:
            stand_in.expect(record)
        if found := await _decide_again(ledger, record):
            break
    for live in ledger.state.live.values():  # an item still under way may have differed earlier
        if live.running:
            found += await _Rerun(ledger, live).differences(None)
    return min(found, key=lambda divergence: divergence.error.record, default=None)


async def _decide_again(ledger: Ledger, record: list[ev.Event]) -> list[_Divergence]:
    cause, found = record[0], []
    if isinstance(cause, ev.Ended) and (live := ledger.state.live.get(cause.item)):
        found = await _Rerun(ledger, live).differences(cause)
    decided = ledger.decide(cause, cause.time)
    match record[-1], decided[-1]:
        case ev.Stopped() as then, ev.Stopped() as now if ledger.state.began.release != ev.RELEASE:
            if then.reason == now.reason:  # another release may have put it in other words
                decided[-1] = then
    return found + _differences(record, decided)


def _differences(recorded: Sequence[ev.Event], replayed: Sequence[ev.Event]) -> list[_Divergence]:
    for index in range(max(len(recorded), len(replayed))):
        old, new = (side[index] if index < len(side) else None for side in (recorded, replayed))
        if old != new:
            is_verdict = isinstance(old, ev.Judged) and isinstance(new, ev.Judged)
            return [_Divergence(_error(recorded[0].record, old, new), is_verdict)]
    return []


def _in_stage(recorded: ev.Event, replayed: ev.Event | None) -> _Divergence:
    return _Divergence(_error(recorded.record, recorded, replayed), in_user_code=True)


def _error(record: int, recorded: ev.Event | None, replayed: ev.Event | None) -> ReplayDiverged:
    event = recorded or replayed
    item = getattr(event, "item", None)
    where = type(event).__name__
    where += "" if item is None else f" of item {getattr(item, 'id', item)}"
    if recorded and replayed and type(recorded) is type(replayed):
        old, new = ({**plain(each), **_NOT_COMPARED} for each in (recorded, replayed))
        if found := first_difference(old, new):
            return ReplayDiverged(record, f"{where}, {found[0]}", found[1], found[2])
    return ReplayDiverged(
        record, where, recorded and as_json(recorded), replayed and as_json(replayed)
    )


class _OffTheTape(BaseException):
    """Ends a replayed stage at an unrecorded effect. `except Exception` cannot catch it."""

    def __init__(self, effect: ev.Effect) -> None:
        self.effect = effect


class _Rerun(Attempt):
    starts_tasks = False

    def __init__(self, ledger: Ledger, live: Live) -> None:
        super().__init__(ledger, live)
        self._unused = dict.fromkeys(key for key in live.tape if NESTED not in key)
        self._found: list[_Divergence] = []

    async def differences(self, ended: ev.Ended | None) -> list[_Divergence]:
        outcome: ev.Event | None
        try:
            outcome = await self.run()
        except* _OffTheTape as stops:  # a stage may have a nursery of its own
            stop = first_error(stops)
            assert isinstance(stop, _OffTheTape)
            outcome = stop.effect
        if self._found:
            return self._found
        for effect in filter(self._binds, map(self.live.tape.__getitem__, self._unused)):
            return [_in_stage(effect, outcome)]
        return [_in_stage(ended, outcome)] if ended and ended != outcome else []

    def recall(self, kind: type[C], key: str, request: Json) -> C:
        recorded = self._use(key)
        if isinstance(recorded, kind) and recorded.request == request:
            return recorded
        if isinstance(recorded, kind):
            raise self._off_the_tape(recorded, attrs.evolve(recorded, request=request))
        raise self._off_the_tape(recorded, kind(self.item_id, key, request))

    async def call_model(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("`recall` answers every call of a replay")

    call_code = call_model

    def command(self, effect: ev.Effect) -> None:
        if (recorded := self._use(effect.key)) != effect:
            raise self._off_the_tape(recorded, effect)

    def next_delivery(self, key: str, undelivered: Collection[int]) -> int:
        recorded = self._use(key)
        if isinstance(recorded, ev.Delivered) and recorded.branch in undelivered:
            return recorded.branch
        raise self._off_the_tape(recorded, ev.Delivered(self.item_id, key, min(undelivered)))

    async def leave_fan_out(
        self, key: str, branch: Callable[[int], Awaitable[object]], undelivered: Sequence[int]
    ) -> None:
        """Replay the branches that were cut off, since they recorded effects too."""
        for index in undelivered:
            with contextlib.suppress(Exception, _OffTheTape):
                await branch(index)

    def _use(self, key: str) -> ev.Effect | None:
        if key not in self._unused:
            return None
        del self._unused[key]
        return self.live.tape[key]

    def _binds(self, effect: ev.Effect) -> bool:
        """Say whether replay must repeat an effect. A retried stage may skip earlier ones."""
        return effect.record > self.live.retried_at

    def _off_the_tape(self, recorded: ev.Effect | None, replayed: ev.Effect) -> _OffTheTape:
        if recorded is not None and self._binds(recorded):
            self._found.append(_in_stage(recorded, replayed))
        return _OffTheTape(replayed)
