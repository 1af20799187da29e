"""Checks a log against the code, offline.

Two things are worked out again. The ledger is given each record's cause, and must draw the
recorded consequences. Each stage is run against its item's tape, and must make the recorded
requests and end the recorded way. Neither needs the scheduler that the run happened to have.

The ledger follows the recorded verdicts, while the staleness policy is asked about the same facts.
So a policy that decides otherwise does not end the replay, and all its differences are found. Only
the first is certain: after it, a run under that policy would have met other facts.

The records of another release are tried against today's code too. Where they first differ, the
rest of that release's records are only added up, and are reported as needing it. Only a
difference that must lie in the user's own stages or staleness policy is an error there too.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, TypeVar

import attrs
import trio

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error, first_error
from flashevolve.context import ScoredReply
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.ledger.ledger import Ledger
from flashevolve.ledger.state import Live, begun, fold, fold_all
from flashevolve.log import serialization, upgrade
from flashevolve.log.codec import as_json
from flashevolve.log.files import Cursor, File, Folder
from flashevolve.log.serialization import relocated
from flashevolve.runtime.attempt import Attempt
from flashevolve.usercode import NESTED
from flashevolve.values import Json, first_difference, plain
from flashevolve.workflow import (
    Accept,
    Discard,
    Repair,
    Staleness,
    StalenessPolicy,
    Verdict,
    Workflow,
    is_built_in,
)


def recorded_workflow(run_dir: Folder, staleness: StalenessPolicy | None) -> Workflow | None:
    """Import and build the workflow that a log names. `staleness` replaces its policy.

    Return None if it is a built-in one that this release lacks. Loading a script runs its top
    level, so this belongs in the caller's thread, and outside trio.
    """
    log = File(run_dir)
    first = next(Cursor(log).records(), [])
    began = begun(fold(None, first[0]) if first else None).began
    if began.release != ev.RELEASE:
        began = fold_all(Cursor(log).records()).began
    described = relocated(began.workflow, log.path.parent)
    try:
        workflow: Workflow = serialization.rebuild(
            {**described, "staleness": None, "control": None}
        )
    except ConfigError as error:
        if began.release != ev.RELEASE and upgrade.is_ours(described["@type"]):
            return None
        raise ConfigError(f"{error}. Call flashevolve.replay(run_dir, workflow=...).") from None
    staleness = staleness or _policy(described.get("staleness"))
    return attrs.evolve(workflow, staleness=staleness, control=_policy(described.get("control")))


def _policy(described: Json) -> Any:
    """Load a policy. One that a log cannot name, such as a local class, gets a stand-in."""
    if described is None:
        return None
    try:
        policy = serialization.rebuild(described)
        for code in serialization.code_in(described):
            code.load()
    except ConfigError as error:
        if not _is_nameless(described):
            raise ConfigError(
                f"the run's policy cannot be replayed: {error}. Restore or mend that code."
            ) from None
    else:
        if "@type" in described:
            return policy
    return StandIn(described.get("@type") or described["@code"])


def _is_nameless(described: Json) -> bool:
    """Say whether a policy has code that was not at the top level of any file."""
    codes = (code.described["@code"] for code in serialization.code_in(described))
    names = [*serialization.types_in(described), *codes]
    is_interactive = names[0].startswith("__main__:") and "@file" not in described
    return is_interactive or any("<" in name for name in names)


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


Decision: TypeAlias = Literal["accept", "discard", "repair", "error"]


@attrs.frozen(kw_only=True)
class ChangedVerdict:
    """An item that was `recorded` with one decision, and is `replayed` with another.

    A policy that raises has decided "error". Two repairs differ if their `groups` could hold
    different numbers of items. Every change after the first is `hypothetical`, since the run would
    have gone another way by then.
    """

    record: int
    item: int
    gap: int
    recorded: Decision
    replayed: Decision
    reason: str
    groups: tuple[int, int]
    hypothetical: bool

    def __str__(self) -> str:
        change = f"{self.recorded} becomes {self.replayed}"
        if self.recorded == self.replayed:
            change = "a repair of up to {} items becomes one of {}".format(*self.groups)
        place = f"record {self.record:,}, item {self.item}, at a gap of {self.gap}"
        reason = self.reason and f" ({self.reason})"
        return f"{place}: {change}{reason}{'; hypothetical' if self.hypothetical else ''}"

    def as_error(self) -> ReplayDiverged:
        where = f"Judged of item {self.item}"
        if self.recorded == self.replayed:
            return ReplayDiverged(self.record, f"{where}, group", *self.groups)
        return ReplayDiverged(self.record, f"{where}, verdict", self.recorded, self.replayed)


class _Comparer:
    """Answers a ledger with the recorded verdicts, and notes where the policy decides otherwise."""

    def __init__(self, ask: Callable[[Staleness], Verdict]) -> None:
        self.ask, self._recorded, self._record = ask, StandIn(""), 0
        self.compared = 0
        self.changes: list[ChangedVerdict] = []

    def expect(self, record: Sequence[ev.Event]) -> None:
        self._recorded.expect(record)
        self._record = record[0].record

    def __call__(self, facts: Staleness) -> Verdict:
        recorded, replayed = _answer(self._recorded.judge, facts), _answer(self.ask, facts)
        (was, old_group), (now, new_group) = _decision(recorded, facts), _decision(replayed, facts)
        self.compared += 1
        if (was, old_group) != (now, new_group):
            change = ChangedVerdict(
                record=self._record,
                item=facts.item.id,
                gap=facts.gap,
                recorded=was,
                replayed=now,
                reason=describe_error(replayed)
                if isinstance(replayed, Exception)
                else str(replayed.reason),
                groups=(old_group, new_group),
                hypothetical=bool(self.changes),
            )
            self.changes.append(change)
        if isinstance(recorded, Exception):
            raise recorded
        return recorded


def _answer(judge: Callable[[Staleness], Verdict], facts: Staleness) -> Verdict | Exception:
    try:
        return judge(facts)
    except Exception as error:
        return error


def _decision(answer: Verdict | Exception, facts: Staleness) -> tuple[Decision, int]:
    """Return all that the ledger acts on: the kind of verdict, and the room in a repair."""
    match answer:
        case Repair():
            return "repair", min(answer.group, facts.waiting + 1)
        case Exception():
            return "error", 1
    return "accept" if isinstance(answer, Accept) else "discard", 1


C = TypeVar("C", bound=ev.Call)

Listener: TypeAlias = Callable[[Sequence[ev.Event], Sequence[ScoredReply]], None]
"""Hears of each record that ends a stage and agrees, with the replies that the stage scored."""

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
    """Counts of what the log holds, where a policy decides otherwise, and what was not checked.

    `code_calls` are those of the `calls` that ran code, and asked no model. Of the verdicts that
    were `compared`, `verdicts` has those that differ. `unloaded` names the policies that the log
    cannot name, such as local classes, whose recorded verdicts were used.
    """

    records: int
    calls: int
    unloaded: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    code_calls: int = 0
    compared: int = 0
    verdicts: tuple[ChangedVerdict, ...] = ()

    @property
    def unchecked(self) -> tuple[str, ...]:
        """The policies and records that were not checked. It is empty after a whole replay."""
        return (*self.unloaded, *map(str, self.skipped))

    def require_same_verdicts(self) -> None:
        """Raise `ReplayDiverged` for the first verdict that differs, with all of them as notes."""
        if self.verdicts:
            error = self.verdicts[0].as_error()
            for change in self.verdicts:
                error.add_note(str(change))
            raise error


def unchecked(records: Iterable[list[ev.Event]]) -> Replayed:
    """Count the records of a run whose workflow this release lacks."""
    skipped, calls = [], collections.Counter[type]()
    for release, stretch in _by_release(records):
        numbers = [record[0].record for record in _counted(stretch, calls)]
        skipped.append(Skipped(release, numbers[0], numbers[-1]))
    return Replayed(skipped[-1].last + 1, calls.total(), (), tuple(skipped), calls[ev.CodeCalled])


def _counted(
    records: Iterable[list[ev.Event]], calls: collections.Counter[type]
) -> Iterator[list[ev.Event]]:
    for record in records:
        if isinstance(record[0], ev.Call):
            calls[type(record[0])] += 1
        yield record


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
    """Replay records, and raise `ReplayDiverged` at any difference."""
    replayed = await compare(records, Ledger(workflow))
    replayed.require_same_verdicts()
    return replayed


async def compare(
    records: Iterable[list[ev.Event]],
    ledger: Ledger,
    listener: Listener | None = None,
    *,
    is_other_policy: bool = False,
) -> Replayed:
    """Replay records on a new ledger. Verdicts that differ are listed, and all else is raised."""
    workflow, skipped, calls = ledger.workflow, [], collections.Counter[type]()
    comparer = _Comparer(ledger.judge)
    # Another release's policy may have decided otherwise, which is no fault of today's.
    is_comparable = is_other_policy or not _has_built_in_parts(workflow)
    for release, stretch in _by_release(records):
        ledger.judge = comparer if is_comparable or release == ev.RELEASE else comparer.ask
        if release == ev.RELEASE:
            if divergence := await _first_divergence(ledger, _counted(stretch, calls), listener):
                raise divergence.error
        elif rest := await _try_other_release(ledger, release, _counted(stretch, calls), listener):
            skipped.append(rest)
    return Replayed(
        ledger.records,
        calls.total(),
        tuple(stand_in.name for stand_in in _stand_ins(workflow)),
        tuple(skipped),
        calls[ev.CodeCalled],
        0 if isinstance(workflow.staleness, StandIn) else comparer.compared,
        tuple(comparer.changes),
    )


def _has_built_in_parts(workflow: Workflow) -> bool:
    """Say whether a release may change what a workflow's stages do, as with one of our tasks."""
    described = serialization.describe(attrs.evolve(workflow, staleness=None, control=None))
    parts = serialization.types_in(described)
    return is_built_in(workflow) or any(id in upgrade.CLASSES for id in parts)


async def _try_other_release(
    ledger: Ledger, release: str, records: Iterator[list[ev.Event]], listener: Listener | None
) -> Skipped | None:
    """Check as much as today's code repeats, on a copy. The ledger itself only adds them up."""

    def restored() -> Iterator[list[ev.Event]]:
        for record in records:
            ledger.restore(record)
            yield record

    trial, rest = ledger.as_release(release), restored()
    divergence = await _first_divergence(trial, rest, listener)
    if divergence and divergence.in_user_code and not _has_built_in_parts(ledger.workflow):
        raise divergence.error
    for _ in rest:
        await trio.lowlevel.checkpoint_if_cancelled()
    return Skipped(release, divergence.error.record, ledger.records - 1) if divergence else None


def _stand_ins(workflow: Workflow) -> list[StandIn]:
    return [each for each in (workflow.staleness, workflow.control) if isinstance(each, StandIn)]


class _Divergence(NamedTuple):
    """`in_user_code` if it is a stage's, and not another choice of the ledger."""

    error: ReplayDiverged
    in_user_code: bool


async def _first_divergence(
    ledger: Ledger, records: Iterable[list[ev.Event]], listener: Listener | None
) -> _Divergence | None:
    comparers = [ledger.judge] if isinstance(ledger.judge, _Comparer) else []
    followers: list[StandIn | _Comparer] = [*_stand_ins(ledger.workflow), *comparers]
    found: list[_Divergence] = []
    for record in records:
        if not ledger.records % _RECORDS_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()  # so that Ctrl-C need not wait for the end
        if len(record) == 1 and isinstance(record[0], _ONLY_RESTORED):
            ledger.restore(record)
            continue
        for follower in followers:
            follower.expect(record)
        if found := await _decide_again(ledger, record, listener):
            break
    for live in ledger.state.live.values():  # an item still under way may have differed earlier
        if live.running:
            found += await _Rerun(ledger, live).differences(None)
    return min(found, key=lambda divergence: divergence.error.record, default=None)


async def _decide_again(
    ledger: Ledger, record: list[ev.Event], listener: Listener | None
) -> list[_Divergence]:
    cause, found = record[0], []
    if isinstance(cause, ev.Ended) and (live := ledger.state.live.get(cause.item)):
        rerun = _Rerun(ledger, live)
        found = await rerun.differences(cause)
        if listener and not found:
            listener(record, rerun.replies)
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
            return [_Divergence(_error(recorded[0].record, old, new), in_user_code=False)]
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
        self.replies: list[ScoredReply] = []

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

    def note_reply(self, reply: ScoredReply) -> None:
        self.replies.append(reply)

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
