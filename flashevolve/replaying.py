"""Checks a log against the code, offline.

Two things are worked out again. The ledger is given each record's cause, and must draw the
recorded consequences. Each stage is run against its item's tape, and must make the recorded
requests and end the recorded way. Neither needs the scheduler that the run happened to have.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

import attrs

from flashevolve import events as ev
from flashevolve import recipe
from flashevolve.attempt import Attempt
from flashevolve.codec import as_json
from flashevolve.context import Context
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.host import run_trio
from flashevolve.ledger import Ledger
from flashevolve.log import Cursor, File, Folder
from flashevolve.policy import Accept, Discard, Repair, StalenessPolicy, Verdict
from flashevolve.state import Live, begun, fold
from flashevolve.values import Json, first_difference, plain
from flashevolve.workflow import Workflow

C = TypeVar("C", bound=ev.Call)


@attrs.frozen
class Replayed:
    """What agreed. `unchecked` names a policy that could not be loaded, if there was one."""

    records: int
    calls: int
    unchecked: tuple[str, ...] = ()


def replay(
    run_dir: Folder, *, workflow: Workflow | None = None, staleness: StalenessPolicy | None = None
) -> Replayed:
    """Rerun a run's stages and policies against its log, or raise `ReplayDiverged`.

    It makes no call and writes nothing. It imports the workflow and policy classes that the log
    names, unless they are given. A staleness policy that cannot be imported is taken at its word.
    """
    records = Cursor(File(run_dir)).records()
    replayed: Replayed = run_trio(lambda: check(records, workflow, staleness))
    return replayed


async def check(
    records: Iterable[list[ev.Event]],
    workflow: Workflow | None = None,
    staleness: StalenessPolicy | None = None,
) -> Replayed:
    ledger: Ledger | None = None
    verdicts = _RecordedVerdicts()
    calls, found = 0, []
    for record in records:
        cause = record[0]
        ledger = ledger or Ledger(_workflow(fold(None, cause).began, workflow, staleness, verdicts))
        calls += isinstance(cause, ev.Call)
        if isinstance(cause, ev.Ended) and (live := ledger.state.live.get(cause.item)):
            found += await _Rerun(ledger, live).differences(cause)
        if len(record) == 1 and isinstance(cause, ev.Call | ev.Delivered):
            ledger.restore(record)
        else:
            verdicts.expect(record)
            found += _differences(record, ledger.decide(cause, cause.time))
        if found:
            break
    state = ledger.state if ledger else begun(None)
    assert ledger is not None
    for live in state.live.values():  # an item still under way may have differed earlier
        if live.running:
            found += await _Rerun(ledger, live).differences(None)
    if found:
        raise min(found, key=lambda divergence: divergence.record)
    return Replayed(ledger.records, calls, verdicts.stands_in_for)


def _workflow(
    began: ev.Began,
    workflow: Workflow | None,
    staleness: StalenessPolicy | None,
    verdicts: _RecordedVerdicts,
) -> Workflow:
    if workflow is not None:
        return attrs.evolve(workflow, staleness=staleness or workflow.staleness)
    try:
        rebuilt: Workflow = recipe.rebuild({**began.workflow, "staleness": None})
    except ConfigError as error:
        raise ConfigError(f"{error}. Call flashevolve.replay(run_dir, workflow=...).") from None
    if staleness is None and (described := began.workflow["staleness"]):
        with contextlib.suppress(ConfigError):
            staleness = None if "@code" in described else recipe.rebuild(described)
        if staleness is None:
            verdicts.stands_in_for = (described.get("@type") or described["@code"],)
            staleness = verdicts
    return attrs.evolve(rebuilt, staleness=staleness)


class _RecordedVerdicts:
    def __init__(self) -> None:
        self.stands_in_for: tuple[str, ...] = ()
        self._next: collections.deque[ev.Event] = collections.deque()

    def expect(self, record: Sequence[ev.Event]) -> None:
        self._next = collections.deque(e for e in record if isinstance(e, ev.Judged | ev.Stopped))

    def judge(self, facts: object) -> Verdict:
        match self._next.popleft() if self._next else None:
            case ev.Judged(verdict="repair") as judged:
                return Repair(judged.reason, judged.group)
            case ev.Judged() as judged:
                return (Accept if judged.verdict == "accept" else Discard)(judged.reason)
            case ev.Stopped() as stopped:  # the policy raised
                raise ConfigError(stopped.detail)
        return Accept("no verdict was recorded")


def _differences(
    recorded: Sequence[ev.Event], replayed: Sequence[ev.Event]
) -> list[ReplayDiverged]:
    for index in range(max(len(recorded), len(replayed))):
        old, new = (side[index] if index < len(side) else None for side in (recorded, replayed))
        if old != new:
            return [_diverged(recorded[0].record, old, new)]
    return []


def _diverged(record: int, recorded: ev.Event | None, replayed: ev.Event | None) -> ReplayDiverged:
    event = recorded or replayed
    item = getattr(event, "item", None)
    where = type(event).__name__
    where += "" if item is None else f" of item {getattr(item, 'id', item)}"
    if recorded and replayed and type(recorded) is type(replayed):
        old, new = ({**plain(each), "abandoned": 0} for each in (recorded, replayed))
        if found := first_difference(old, new):
            return ReplayDiverged(record, f"{where}, {found[0]}", found[1], found[2])
    return ReplayDiverged(
        record, where, recorded and as_json(recorded), replayed and as_json(replayed)
    )


class _OffTheTape(BaseException):
    """Not an Exception, so that a stage cannot catch it by accident."""

    def __init__(self, effect: ev.Effect) -> None:
        self.effect = effect


class _Rerun(Attempt):
    def __init__(self, ledger: Ledger, live: Live) -> None:
        super().__init__(ledger, live)
        self._unused = dict(live.tape)
        self._found: list[ReplayDiverged] = []

    async def differences(self, ended: ev.Ended | None) -> list[ReplayDiverged]:
        outcome: ev.Event | None
        try:
            outcome = await self.run(Context(self))
        except _OffTheTape as stop:
            outcome = stop.effect
        if self._found:
            return self._found
        for effect in self._unused.values():
            return [_diverged(effect.record, effect, outcome)]
        return [_diverged(ended.record, ended, outcome)] if ended and ended != outcome else []

    def recall(self, kind: type[C], key: str, request: Json) -> C:
        recorded = self._unused.pop(key, None)
        if isinstance(recorded, kind) and recorded.request == request:
            return recorded
        if isinstance(recorded, kind):
            raise self._off_the_tape(recorded, attrs.evolve(recorded, request=request))
        raise self._off_the_tape(recorded, kind(self.live.item.id, key, request))

    def command(self, effect: ev.Effect) -> None:
        if (recorded := self._unused.pop(effect.key, None)) != effect:
            raise self._off_the_tape(recorded, effect)

    def next_delivery(self, key: str, undelivered: Collection[int]) -> int:
        recorded = self._unused.pop(key, None)
        if isinstance(recorded, ev.Delivered) and recorded.branch in undelivered:
            return recorded.branch
        raise self._off_the_tape(recorded, ev.Delivered(self.live.item.id, key, min(undelivered)))

    async def leave_fan_out(
        self, key: str, branch: Callable[[int], Awaitable[object]], undelivered: Sequence[int]
    ) -> None:
        """Branches that were cut off recorded effects too."""
        for index in undelivered:
            with contextlib.suppress(Exception, _OffTheTape):
                await branch(index)

    def _off_the_tape(self, recorded: ev.Effect | None, replayed: ev.Effect) -> _OffTheTape:
        if recorded is not None:
            self._found.append(_diverged(recorded.record, recorded, replayed))
        return _OffTheTape(replayed)
