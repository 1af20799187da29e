"""Checks what every staleness policy must do, on generated cases and in the real runtime.

A history is a list of steps, each of which means something whatever came before it. So shrinking
can delete any one of them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample

from flashevolve import events as ev
from flashevolve._util.diagnostics import describe_error
from flashevolve.errors import ConfigError, ReplayDiverged
from flashevolve.items import Item
from flashevolve.log import serialization
from flashevolve.log.loading import stop_if_loading
from flashevolve.pool import Change, Member, Pool, Scores
from flashevolve.runtime.job import Job
from flashevolve.testing.simulation import simulate, toy_job
from flashevolve.workflow import Accept, Discard, Repair, Staleness, StalenessPolicy, Verdict

# Generated cases, which hold only what a run could


_ROWS = 4
_SCORES = st.sampled_from(
    [dict(enumerate(row)) for row in itertools.product([0.0, 1.0, 0.5], repeat=_ROWS)]
)
_PICKS = st.sampled_from([(0,), (1,), (2,), (4,), (8,), (0, 1), (1, 2)])  # back from the newest


class _Step(NamedTuple):
    kind: str
    picks: tuple[int, ...]
    scores: Scores


_STEP = st.builds(
    _Step, st.sampled_from(["commit", "publish", "retract", "confirm"]), _PICKS, _SCORES
)


def pools(*, max_steps: int = 12) -> st.SearchStrategy[Pool]:
    """Generate pools with a history of commits, publications, confirmations and retractions.

    Members are scored from 0 to 1 on rows 0 to 3. Now and then the seed is still provisional.
    """
    return st.builds(_after_steps, _seeds(), st.lists(_STEP, max_size=max_steps))


def stale_items(
    *, max_steps: int = 12, data: st.SearchStrategy[Any] | None = None
) -> st.SearchStrategy[Staleness]:
    """Generate items that read a pool, as a policy sees them up to `max_steps` steps later.

    `data` draws `item.data`, which is otherwise None. They shrink to a fresh item and a lone seed.
    """
    return st.builds(
        _stale_item,
        pools(max_steps=max_steps),
        _PICKS,
        st.lists(_STEP, max_size=max_steps),
        st.integers(1, 1000),
        st.sampled_from([0, 0, 0, 1, 2, 5, 20]),
        st.none() if data is None else data,
    )


def _stale_item(
    read: Pool, picks: Sequence[int], since: Sequence[_Step], number: int, waiting: int, data: Any
) -> Staleness:
    artifact = {"prompt": "the proposal"}
    item = Item(number, "validate", read.version, _parents(read, picks), artifact, data, step=1)
    return Staleness(item, _after_steps(read, since), waiting)


def _seeds() -> st.SearchStrategy[Pool]:
    def pool(scores: Scores, unscored: bool) -> Pool:
        return Pool((Member(0, {"prompt": "member 0"}, (), {} if unscored else scores, unscored),))

    return st.builds(pool, _SCORES, st.sampled_from([False] * 7 + [True]))


def _after_steps(pool: Pool, steps: Sequence[_Step]) -> Pool:
    return functools.reduce(_after, steps, pool)


def _after(pool: Pool, step: _Step) -> Pool:
    undecided = [m for m in pool.members if m.provisional and (m.serial or step.kind == "confirm")]
    if step.kind == "retract" and undecided:
        return pool.retract(_pick(undecided, step.picks[0]).serial)
    if step.kind == "confirm" and undecided:
        member = _pick(undecided, step.picks[0])
        return pool.put(attrs.evolve(member, scores=step.scores, provisional=False))
    serial = 1 + sum(change.kind == "added" for change in pool.changes)
    provisional, parents = step.kind != "commit", _parents(pool, step.picks)
    scores = {row: step.scores[row] for row in range(_ROWS // 2 if provisional else _ROWS)}
    return pool.put(Member(serial, {"prompt": f"member {serial}"}, parents, scores, provisional))


def _parents(pool: Pool, picks: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({_pick(pool.members, back).serial for back in picks}))


def _pick(members: Sequence[Member], back: int) -> Member:
    return members[max(0, len(members) - 1 - back)]


# A case's history, one event to a line


def narrate(facts: Staleness) -> str:
    return "\n".join(f"  version {version}: {line}" for version, line in _lines(facts))


def _lines(facts: Staleness) -> Iterator[tuple[int, str]]:
    pool, item, seed = facts.pool, facts.item, facts.pool.members[0]
    scored = "not scored yet" if seed.provisional else f"scoring {seed.mean:.2f}"
    for version in range(pool.version + 1):
        if version:
            yield version, _change(pool, pool.changes[version - 1])
        else:
            yield version, f"the seed is member {seed.serial}, {scored}"
        if version == item.version:
            data = "" if item.data is None else f", with the data {item.data!r}"
            yield version, f"the item is made from {_members(item.parents)}{data}"
    others = f", and {facts.waiting} more waiting" if facts.waiting else ""
    yield pool.version, f"the item is judged, with a gap of {facts.gap}{others}"


def _change(pool: Pool, change: Change) -> str:
    member, now = change.member, pool[change.member.serial]
    if change.kind == "retracted":
        return f"member {member.serial} is retracted"
    if not member.provisional:
        return f"{_child(member)} is committed, scoring {member.mean:.2f}"
    later = "" if now.provisional else f", and later confirmed, scoring {now.mean:.2f}"
    return f"{_child(member)} is published provisionally{later}"


def _child(member: Member) -> str:
    return f"member {member.serial}, a child of {_members(member.parents)},"


def _members(serials: tuple[int, ...]) -> str:
    return " and ".join(f"member {serial}" for serial in serials) or "nothing"


# The check


Property: TypeAlias = Callable[[Staleness, Verdict], bool | None]
Answers: TypeAlias = list[tuple[Staleness, object]]

_SCHEDULES = 3


def check_policy(
    policy: StalenessPolicy,
    *properties: Property,
    cases: st.SearchStrategy[Staleness] | None = None,
    job: Job | None = None,
    examples: int = 200,
) -> None:
    """Raise `AssertionError`, with a short history that shows it, if the policy has a fault.

    A policy must answer every case with a verdict, depend on its facts alone and leave them
    unchanged, not discard a fresh item that waits alone, judge alike when rebuilt from a log, and
    get through a simulated run that then replays. Each of `properties` takes the facts and the
    verdict, and objects by returning False or by raising.

    `cases` defaults to `stale_items()` and `job` to `toy_job()`. The check is deterministic.
    """
    __tracebackhide__ = True
    stop_if_loading()
    job = job or toy_job()
    job = attrs.evolve(job, workflow=attrs.evolve(job.workflow, staleness=policy))
    search = _Search(stale_items() if cases is None else cases, examples)
    untouched = copy.deepcopy(policy)
    fault = (
        search.fault(policy, properties)
        or _depends_on_order(untouched, search.answered)
        or _differs_when_rebuilt(policy, search.answered)
        or _fails_in_simulation(job)
    )
    if fault:
        raise AssertionError(f"{policy!r} {fault}")


class _Search:
    def __init__(self, cases: st.SearchStrategy[Staleness], examples: int) -> None:
        self.answered: Answers = []
        self._cases = cases
        self._settings = hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=True,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        )

    def fault(self, policy: StalenessPolicy, properties: Sequence[Property]) -> str | None:
        faults: list[str] = []

        def is_faulty(facts: Staleness) -> bool:
            self.answered.append((facts, _answer(policy, facts)))
            if problem := _problem(policy, facts, properties):
                faults.append(f"{problem}, after these events:\n{narrate(facts)}")
            return bool(problem)

        with contextlib.suppress(NoSuchExample, Flaky):  # an impure policy cannot be shrunk
            hypothesis.find(self._cases, is_faulty, settings=self._settings)
        return faults[-1] if faults else None  # hypothesis runs the smallest case last


def _problem(
    policy: StalenessPolicy, facts: Staleness, properties: Sequence[Property]
) -> str | None:
    shown = _with_own_data(facts)
    try:
        verdict = policy.judge(shown)
    except Exception as error:
        return f"raised {describe_error(error)}"
    if not isinstance(verdict, Accept | Discard | Repair):
        return f"answered {verdict!r}, not Accept, Discard or Repair"
    if shown != facts:
        return "changed the item's data"
    if (again := _answer(policy, facts)) != verdict:
        return f"is not pure: it answered {verdict!r} and then {again!r}"
    if isinstance(verdict, Discard) and not (facts.gap or facts.waiting or facts.orphaned):
        return f"would starve a run: it answered {verdict!r} for a fresh item that waits alone"
    return next(filter(None, (_objection(each, facts, verdict) for each in properties)), None)


def _objection(holds: Property, facts: Staleness, verdict: Verdict) -> str | None:
    try:
        answer, why = holds(_with_own_data(facts), verdict), ""
    except Exception as error:
        answer, why = False, f" ({describe_error(error)})"
    if answer is None or answer:
        return None
    return f"breaks {getattr(holds, '__name__', holds)}{why}: it answered {verdict!r}"


def _with_own_data(facts: Staleness) -> Staleness:
    return attrs.evolve(facts, item=attrs.evolve(facts.item, data=copy.deepcopy(facts.item.data)))


def _answer(policy: StalenessPolicy, facts: Staleness) -> object:
    try:
        return policy.judge(_with_own_data(facts))
    except Exception as error:
        return describe_error(error)


def _disagreement(policy: StalenessPolicy, answered: Answers) -> str | None:
    """Describe the smallest case that gets another answer when all are asked in reverse order."""
    again = [(facts, first, _answer(policy, facts)) for facts, first in reversed(answered)]
    for facts, first, second in sorted(again, key=lambda each: each[0].pool.version):
        if first != second:
            return (
                f"it answered both {first!r} and {second!r} after these events:\n{narrate(facts)}"
            )
    return None


def _depends_on_order(untouched: StalenessPolicy, answered: Answers) -> str | None:
    found = _disagreement(untouched, answered)
    return found and f"is not pure, since it depends on what it was asked before: {found}"


def _differs_when_rebuilt(policy: StalenessPolicy, answered: Answers) -> str | None:
    described = json.loads(json.dumps(serialization.describe(policy)))
    try:
        if "@type" not in described:
            raise ConfigError("it is not an attrs class or a dataclass")
        rebuilt = serialization.rebuild(described)
        for code in serialization.code_in(described):
            code.load()
    except ConfigError as error:
        return f"cannot be rebuilt from a log, so replay could not check it: {error}"
    found = _disagreement(rebuilt, answered)
    return found and f"judges differently when rebuilt from a log: {found}"


def _fails_in_simulation(job: Job) -> str | None:
    for seed in range(_SCHEDULES):
        simulation = simulate(job, seed=seed, faults=0.1)
        where = f"in simulate(job, seed={seed}, faults=0.1)"
        if simulation.result.stop_reason == "error":
            return f"stopped the run {where}: {simulation.result.detail}"
        verdicts = {event.verdict for event in simulation.events if isinstance(event, ev.Judged)}
        if verdicts == {"discard"}:
            return f"starved the run {where}: it discarded every item"
        try:
            simulation.replay()
        except ReplayDiverged as error:
            return f"does not replay {where}: {error}"
    return None
