"""Checks what every staleness policy must do, on generated cases and in the real runtime.

A case is an item and the history of a pool. Algorithms differ in what these hold: an item of ACE
has no artifact, and a member of the default search joins with no scores. So a case is built from a
*shape*, which has samples of the items and members that one algorithm's policy really sees.
shapes.json has those of the built-in algorithms, and a user's job gives its own.

A history is a list of steps, each of which means something whatever came before it. So shrinking
can delete any one of them. Random cases seldom hit one exact gap, so every gap and every length of
queue is tried in turn as well.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
from flashevolve.pool import Change, Member, Pool
from flashevolve.runtime.job import Job
from flashevolve.testing.simulation import Simulation, simulate, toy_job
from flashevolve.values import Json
from flashevolve.workflow import Accept, Discard, Repair, Staleness, StalenessPolicy, Verdict

T = TypeVar("T", Item, Member)

# Shapes


@attrs.frozen(kw_only=True)
class Shape:
    """Samples of what one algorithm shows its policy, with one for each form that they take.

    `added` are members as they joined the pool, and `scored` as they were once confirmed.
    """

    items: tuple[Item, ...]
    seeds: tuple[Member, ...]
    added: tuple[Member, ...]
    scored: tuple[Member, ...]
    retracts: bool
    names_best: bool
    scores_are_shares: bool

    @classmethod
    def of(cls, seen: Sequence[Staleness]) -> Shape:
        pools = {id(facts.pool): facts.pool for facts in seen}.values()
        changes = [change for pool in pools for change in pool.changes]
        scored = [member for pool in pools for member in pool.confirmed]
        return cls(
            items=_samples(facts.item for facts in seen),
            seeds=_samples(pool.members[0] for pool in pools),
            added=_samples(change.member for change in changes if change.kind == "added"),
            scored=_samples(scored),
            retracts=any(change.kind == "retracted" for change in changes),
            names_best=any(pool.named_best is not None for pool in pools),
            scores_are_shares=all(0 <= member.mean <= 1 for member in scored),
        )


def _samples(values: Iterable[T]) -> tuple[T, ...]:
    return tuple({form_of(value): value for value in values}.values())


def form_of(value: Item | Member) -> str:
    """Describe which parts an item or a member has, and leave out what they hold."""
    if isinstance(value, Item):
        parts = [value.stage, len(value.parents), value.artifact is None]
    else:
        parts = [value.provisional, bool(value.scores)]
    return repr([*parts, _keys_and_types(value.data)])


def _keys_and_types(data: Json) -> object:
    if not isinstance(data, dict):
        return type(data).__name__
    return sorted((key, type(each).__name__) for key, each in data.items())


_SCORED = Member(0, {"prompt": "Answer."}, scores=dict.fromkeys(range(4), 0.0))
_ITEM = Item(1, "validate", parents=(0,), artifact={"prompt": "the proposal"}, step=1)
_PLAIN = Shape(
    items=(_ITEM, attrs.evolve(_ITEM, parents=(0, 1))),
    seeds=(_SCORED, attrs.evolve(_SCORED, scores={}, provisional=True)),
    added=(_SCORED, attrs.evolve(_SCORED, scores={0: 0.0, 1: 0.0}, provisional=True)),
    scored=(_SCORED,),
    retracts=True,
    names_best=False,
    scores_are_shares=True,
)
"""A workflow of the user's own, whose items have an artifact and no data."""


@functools.cache
def built_in_shapes() -> dict[str, Shape]:
    described = json.loads(resources.files(__package__).joinpath("shapes.json").read_bytes())
    shapes: dict[str, Shape] = serialization.rebuild(described)
    return shapes


def _shapes(algorithms: str | Collection[str] | None) -> list[Shape]:
    known = built_in_shapes()
    if algorithms is None:
        return [_PLAIN, *known.values()]
    names = [algorithms] if isinstance(algorithms, str) else list(algorithms)
    if not names or not set(names) <= set(known):
        raise ConfigError(f"algorithms names some of {', '.join(known)}, got {algorithms!r}")
    return [known[name] for name in names]


# Generated cases, which hold only what a run could


_LONGEST = 100  # gap, and queue. The built-in algorithms keep fewer items under way than this.
_UNBOUNDED = {0.0: 0.0, 0.5: -20.0, 1.0: 50.0}  # scores, where they are not shares

_SCORES = st.sampled_from(list(itertools.product([0.0, 1.0, 0.5], repeat=4)))
_BACK = st.sampled_from([0, 1, 2, 4, 8])  # from the newest member
_SAMPLE = st.integers(0, 23)


class _Step(NamedTuple):
    """One change, made so many `times`. `sample` chooses among the shape's members."""

    kind: str
    back: int = 0
    scores: Sequence[float] = (0.0,)
    sample: int = 0
    times: int = 1


_KINDS = st.sampled_from(["commit", "publish", "retract", "confirm"])
_STEP = st.builds(_Step, _KINDS, _BACK, _SCORES, _SAMPLE)
_RUN_OF_STEPS = st.builds(
    _Step, _KINDS, _BACK, _SCORES, _SAMPLE, st.sampled_from([1] * 6 + [5, 15])
)


def pools(*, max_steps: int = 12) -> st.SearchStrategy[Pool]:
    """Generate pools with a history of commits, publications, confirmations and retractions.

    Members are scored from 0 to 1 on rows 0 to 3. Now and then the seed is still provisional.
    """
    return _pools(_PLAIN, max_steps)


def stale_items(
    algorithms: str | Collection[str] | None = None,
    *,
    max_steps: int = 12,
    data: st.SearchStrategy[Any] | None = None,
) -> st.SearchStrategy[Staleness]:
    """Generate items that read a pool, as a policy sees them up to `max_steps` steps later.

    A step is a change, or a run of like ones, so gaps reach 100. The items are like those of the
    `algorithms`, which are named as for `check_policy`. For a workflow of your own, `data` draws
    `item.data` instead. They shrink to a fresh item and a lone seed.
    """
    if data is None:
        return _cases(_shapes(algorithms), max_steps)
    if algorithms is not None:
        raise ConfigError("an algorithm's items have their own data; give algorithms or data")
    return st.builds(_with_data, _cases([_PLAIN], max_steps), data)


def _with_data(facts: Staleness, data: Json) -> Staleness:
    return attrs.evolve(facts, item=attrs.evolve(facts.item, data=data))


def _cases(shapes: Sequence[Shape], max_steps: int = 12) -> st.SearchStrategy[Staleness]:
    @st.composite
    def case(draw: st.DrawFn) -> Staleness:
        shape = draw(st.sampled_from(shapes))
        pool = draw(_pools(shape, max_steps))
        item = _item(draw(st.sampled_from(shape.items)), pool, draw(_BACK))
        runs = draw(st.lists(_RUN_OF_STEPS, max_size=max_steps))
        steps = [step for run in runs for step in [run] * run.times]
        pool = functools.reduce(functools.partial(_after, shape), steps[:_LONGEST], pool)
        waiting = draw(st.sampled_from([0, 0, 1, 2]) | st.integers(0, _LONGEST))
        return Staleness(attrs.evolve(item, id=draw(st.integers(1, 1000))), pool, waiting)

    return case()


def _pools(shape: Shape, max_steps: int) -> st.SearchStrategy[Pool]:
    def pool(seed: Member, scores: Sequence[float], steps: Sequence[_Step]) -> Pool:
        first = Pool((_member(shape, seed, 0, (), scores),))
        return functools.reduce(functools.partial(_after, shape), steps, first)

    seeds = [each for seed in shape.seeds for each in [seed] * (1 if seed.provisional else 7)]
    seeds.sort(key=lambda seed: seed.provisional)
    return st.builds(pool, st.sampled_from(seeds), _SCORES, st.lists(_STEP, max_size=max_steps))


def _every_gap_and_queue(shape: Shape) -> Iterator[Staleness]:
    """Yield each gap alone, each queue alone, and both together, for a child and for an orphan."""
    seed = Pool((_member(shape, min(shape.seeds, key=lambda x: x.provisional), 0, (), [0.0]),))
    read = _after(shape, seed, _Step("publish"))
    for first in ["commit", "retract"] if shape.retracts else ["commit"]:
        pool = read
        for count in range(_LONGEST + 1):
            item = _item(shape.items[count % len(shape.items)], read, 0)
            yield Staleness(item, pool, 0)
            yield Staleness(item, pool, count)
            if first == "commit":
                yield Staleness(item, read, count)
            step = _Step("commit" if count else first, scores=[count % 3 / 2], sample=count)
            pool = _after(shape, pool, step)


def _item(sample: Item, read: Pool, back: int) -> Item:
    parents = {_pick(read.members, back + more).serial for more in range(len(sample.parents))}
    return attrs.evolve(sample, version=read.version, parents=tuple(sorted(parents)))


def _after(shape: Shape, pool: Pool, step: _Step) -> Pool:
    """Take a step. One that this pool or this algorithm has no place for adds a member."""
    undecided = [m for m in pool.members if m.provisional and (m.serial or step.kind == "confirm")]
    if step.kind == "retract" and undecided and shape.retracts:
        return pool.retract(_pick(undecided, step.back).serial)
    if step.kind == "confirm" and undecided and shape.scored:
        old, samples = _pick(undecided, step.back), shape.scored
        new = _member(shape, samples[step.sample % len(samples)], old.serial, (), step.scores)
        pool = pool.put(attrs.evolve(new, artifact=old.artifact, parents=old.parents))
        is_named = shape.names_best and (step.sample % 2 or pool.named_best is None)
        return attrs.evolve(pool, named_best=old.serial) if is_named else pool
    wanted = tuple(each for each in shape.added if each.provisional == (step.kind != "commit"))
    samples = wanted or shape.added or shape.scored or shape.seeds
    serial = 1 + sum(change.kind == "added" for change in pool.changes)
    parents = (_pick(pool.members, step.back).serial,)
    return pool.put(
        _member(shape, samples[step.sample % len(samples)], serial, parents, step.scores)
    )


def _member(
    shape: Shape, sample: Member, serial: int, parents: tuple[int, ...], scores: Sequence[float]
) -> Member:
    scaled = scores if shape.scores_are_shares else [_UNBOUNDED[score] for score in scores]
    return Member(
        serial,
        {name: f"{text}\n# member {serial}" for name, text in sample.artifact.items()},
        parents,
        dict(zip(sample.scores, itertools.cycle(scaled))),
        sample.provisional,
        data=sample.data,
    )


def _pick(members: Sequence[Member], back: int) -> Member:
    return members[max(0, len(members) - 1 - back)]


# Shrinking a case, wherever it came from


def _shrunk(facts: Staleness, fails: Callable[[Staleness], bool]) -> Staleness:
    """Shorten the queue, keep one parent and delete runs of changes, while the case still fails."""
    longer = None
    while facts is not longer:
        longer = facts
        queues = (attrs.evolve(facts, waiting=fewer) for fewer in range(facts.waiting))
        facts = next(filter(fails, queues), facts)
        if len(parents := facts.item.parents) > 1:
            items = (attrs.evolve(facts.item, parents=(each,)) for each in parents)
            facts = next(filter(fails, (attrs.evolve(facts, item=x) for x in items)), facts)
        size = facts.pool.version
        while size:
            for start in reversed(range(0, facts.pool.version, size)):
                if fails(shorter := _without(facts, range(start, start + size))):
                    facts = shorter
            size //= 2
    return facts


def _without(facts: Staleness, places: Collection[int]) -> Staleness:
    """Delete some changes. A member that never joined leaves its parents to its children."""
    pool, item = facts.pool, facts.item
    added = {x.member.serial: at for at, x in enumerate(pool.changes) if x.kind == "added"}
    gone = {serial for serial, at in added.items() if at in places}
    kept = {
        at: change
        for at, change in enumerate(pool.changes)
        if at not in places and change.member.serial not in gone
    }
    first = [member for member in pool.members if member.serial not in added]
    order = [*first, *(change.member for change in kept.values() if change.kind == "added")]
    serials = {member.serial: new for new, member in enumerate(order)}

    def standing(parents: Iterable[int]) -> tuple[int, ...]:
        found = ([serials[x]] if x in serials else standing(pool[x].parents) for x in parents)
        return tuple(dict.fromkeys(itertools.chain(*found)))

    def moved(member: Member) -> Member:
        return attrs.evolve(member, serial=serials[member.serial], parents=standing(member.parents))

    retracted = {change.member.serial for change in kept.values() if change.kind == "retracted"}
    shorter = Pool(
        tuple(moved(pool[each.serial]) for each in order if each.serial not in retracted),
        tuple(Change(change.kind, moved(change.member)) for change in kept.values()),
        None if pool.named_best is None else serials.get(pool.named_best),
    )
    version = sum(at < item.version for at in kept)
    item = attrs.evolve(item, version=version, parents=standing(item.parents))
    return Staleness(item, shorter, facts.waiting)


# A case's history, one event to a line


_MOST_ALIKE = 3  # changes in a row, beyond which they share one line
_short = reprlib.Repr()
_short.maxlevel, _short.maxdict = 1, 8


def narrate(facts: Staleness) -> str:
    """Tell a case's history, as the end of a sentence about a fault."""
    pool, item, seed = facts.pool, facts.item, facts.pool.members[0]
    form, shapes = form_of(attrs.evolve(item, parents=())), built_in_shapes().items()
    alike = (
        f" in a run of {name}"
        for name, shape in shapes
        if any(form_of(attrs.evolve(each, parents=())) == form for each in shape.items)
    )
    scored = "not scored yet" if seed.provisional else f"scoring {seed.mean:.2f}"
    holding = ", with no artifact" if item.artifact is None else ""
    holding += "" if item.data is None else f", with the data {_short.repr(item.data)}"
    others = f", and {facts.waiting} more waiting" if facts.waiting else ""
    lines = [
        f"after these events{next(alike, '')}:",
        f"version 0: the seed is member {seed.serial}, {scored}",
        *_changes(pool, 0, item.version),
        f"version {item.version}: the item is made from {_members(item.parents)}{holding}",
        *_changes(pool, item.version, pool.version),
        f"version {pool.version}: the item is judged, with a gap of {facts.gap}{others}",
    ]
    return "\n  ".join(lines)


def _changes(pool: Pool, start: int, end: int) -> Iterator[str]:
    numbered = enumerate(pool.changes[start:end], start + 1)
    for verb, run in itertools.groupby(numbered, lambda each: _verb(each[1])):
        if len(alike := list(run)) > _MOST_ALIKE:
            yield f"versions {alike[0][0]} to {alike[-1][0]}: {len(alike)} members are {verb}"
        else:
            yield from (f"version {version}: {_change(pool, change)}" for version, change in alike)


def _verb(change: Change) -> str:
    if change.kind == "retracted":
        return "retracted"
    if not change.member.provisional:
        return "committed"
    return "published provisionally" if change.member.scores else "added with no scores"


def _change(pool: Pool, change: Change) -> str:
    member, now = change.member, pool[change.member.serial]
    if change.kind == "retracted":
        return f"member {member.serial} is retracted"
    told = f"member {member.serial}, a child of {_members(member.parents)}, is {_verb(change)}"
    if not member.provisional:
        return f"{told}, scoring {member.mean:.2f}"
    return told if now.provisional else f"{told}, and later confirmed, scoring {now.mean:.2f}"


def _members(serials: tuple[int, ...]) -> str:
    return " and ".join(f"member {serial}" for serial in serials) or "nothing"


# The check


Property: TypeAlias = Callable[[Staleness, Verdict], bool | None]
Answers: TypeAlias = list[tuple[Staleness, object]]

_SCHEDULES = 3


def check_policy(
    policy: StalenessPolicy,
    *properties: Property,
    algorithms: str | Collection[str] | None = None,
    cases: st.SearchStrategy[Staleness] | None = None,
    job: Job | None = None,
    examples: int = 200,
) -> None:
    """Raise `AssertionError`, with a short history that shows it, if the policy has a fault.

    A policy must answer every case with a verdict, depend on its facts alone and leave them
    unchanged, not discard a fresh item that waits alone, judge alike when rebuilt from a log, and
    get through a simulated run that then replays. Each of `properties` takes the facts and the
    verdict, and objects by returning False or by raising.

    The cases are like the items of every built-in algorithm, and the run is of `toy_job()`. For a
    policy that serves only some, name those `algorithms`: search, paper, ace, meta-harness or
    evolve-program. Or give a `job` to simulate, and the cases are like its items. Besides so many
    random `examples`, each gap and queue up to 100 is tried, unless you give your own `cases`.
    The check is deterministic.
    """
    __tracebackhide__ = True
    stop_if_loading()
    untouched, shapes = copy.deepcopy(policy), _shapes(algorithms)
    runs = _simulated(job or toy_job(), untouched) if job or algorithms is None else []
    if job and algorithms is None and (seen := [facts for run in runs for facts in run.seen]):
        shapes = [Shape.of(seen)]
    check = _Check(policy, properties, examples)
    fault = (
        (check.generated(shapes) if cases is None else check.given(cases))
        or _depends_on_order(untouched, check.answered)
        or _differs_when_rebuilt(policy, check.answered)
        or next(filter(None, map(check.simulated, runs)), None)
    )
    if fault:
        raise AssertionError(f"{policy!r} {fault}")


class Watched:
    """Stands in for a policy, and keeps the facts that it is shown."""

    def __init__(self, policy: StalenessPolicy) -> None:
        self._policy = policy
        self.seen: list[Staleness] = []

    def __repr__(self) -> str:
        return repr(self._policy)

    def judge(self, facts: Staleness) -> Verdict:
        self.seen.append(_with_own_data(facts))
        return self._policy.judge(facts)


class _Run(NamedTuple):
    seed: int
    simulation: Simulation
    seen: list[Staleness]


def _simulated(job: Job, policy: StalenessPolicy) -> list[_Run]:
    runs, workflow = [], job.workflow
    if workflow.max_live == 1:  # nothing would ever be stale
        workflow = attrs.evolve(workflow, **workflow.settings_for(policy))
    for seed in range(_SCHEDULES):
        watched = Watched(copy.deepcopy(policy))
        under_it = attrs.evolve(job, workflow=attrs.evolve(workflow, staleness=watched))
        simulation = simulate(under_it, seed=seed, faults=0.1)
        runs.append(_Run(seed, simulation, list(watched.seen)))
    return runs


class _Problem(NamedTuple):
    """What is wrong in one case. A shrunk case must have a problem of the same `kind`."""

    kind: object
    text: str


class _Check:
    def __init__(
        self, policy: StalenessPolicy, properties: Sequence[Property], examples: int
    ) -> None:
        self.answered: Answers = []
        self._policy, self._properties = policy, properties
        self._settings = hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=True,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        )

    def generated(self, shapes: Sequence[Shape]) -> str | None:
        found = self._find(_cases(shapes))
        found = found or self._first(itertools.chain(*map(_every_gap_and_queue, shapes)))
        return found and self._shrunk(*found)

    def given(self, cases: st.SearchStrategy[Staleness]) -> str | None:
        """Search the user's cases. Only their strategy knows how they may shrink."""
        found = self._find(cases)
        return found and f"{found[1].text}, {narrate(found[0])}"

    def simulated(self, run: _Run) -> str | None:
        result, where = run.simulation.result, f"in simulate(job, seed={run.seed}, faults=0.1)"
        judged = [event for event in run.simulation.events if isinstance(event, ev.Judged)]
        has_stopped = result.stop_reason == "error"
        if found := self._first(run.seen):
            stopped = f"stopped the run {where}:" if has_stopped else f"has a fault {where}:"
            return f"{stopped} it {self._shrunk(*found)}"
        if has_stopped:
            was_refused = len(run.seen) > len(judged)  # the last verdict never reached the log
            history = f"\nIt {self._same_verdict(run.seen[-1])}" if was_refused else ""
            return f"stopped the run {where}: {result.detail}{history}"
        if {event.verdict for event in judged} == {"discard"}:
            history = self._same_verdict(run.seen[0])
            return f"starved the run {where}: it discarded every item. It {history}"
        try:
            run.simulation.replay()
        except ReplayDiverged as error:
            return f"does not replay {where}: {error}"
        return None

    def _ask(self, facts: Staleness) -> _Problem | None:
        self.answered.append((facts, _answer(self._policy, facts)))
        return _problem(self._policy, facts, self._properties)

    def _first(self, cases: Iterable[Staleness]) -> tuple[Staleness, _Problem] | None:
        return next(((x, problem) for x in cases if (problem := self._ask(x))), None)

    def _find(self, cases: st.SearchStrategy[Staleness]) -> tuple[Staleness, _Problem] | None:
        faulty: list[tuple[Staleness, _Problem]] = []

        def is_faulty(facts: Staleness) -> bool:
            if problem := self._ask(facts):
                faulty.append((facts, problem))
            return bool(problem)

        with contextlib.suppress(NoSuchExample, Flaky):  # an impure policy cannot be shrunk
            hypothesis.find(cases, is_faulty, settings=self._settings)
        return faulty[-1] if faulty else None  # hypothesis runs the smallest case last

    def _shrunk(self, facts: Staleness, problem: _Problem) -> str:
        def fails_alike(shorter: Staleness) -> bool:
            nonlocal problem
            found = _problem(self._policy, shorter, self._properties)
            if not found or found.kind != problem.kind:
                return False
            problem = found
            return True

        history = narrate(_shrunk(facts, fails_alike))
        return f"{problem.text}, {history}"

    def _same_verdict(self, facts: Staleness) -> str:
        """Tell the shortest history that gets this case's kind of verdict."""
        kind = type(_answer(self._policy, facts))
        facts = _shrunk(facts, lambda shorter: type(_answer(self._policy, shorter)) is kind)
        return f"answered {_answer(self._policy, facts)!r}, {narrate(facts)}"


def _problem(
    policy: StalenessPolicy, facts: Staleness, properties: Sequence[Property]
) -> _Problem | None:
    shown = _with_own_data(facts)
    try:
        verdict = policy.judge(shown)
    except Exception as error:
        return _Problem(type(error), f"raised {describe_error(error)}")
    if not isinstance(verdict, Accept | Discard | Repair):
        return _Problem("no verdict", f"answered {verdict!r}, not Accept, Discard or Repair")
    if shown.item != facts.item:
        return _Problem("changes", "changed the item's data")
    if (again := _answer(policy, facts)) != verdict:
        return _Problem("impure", f"is not pure: it answered {verdict!r} and then {again!r}")
    if isinstance(verdict, Discard) and not (facts.gap or facts.waiting or facts.orphaned):
        starving = f"would starve a run: it answered {verdict!r} for a fresh item that waits alone"
        return _Problem("starves", starving)
    return next(filter(None, (_objection(each, facts, verdict) for each in properties)), None)


def _objection(holds: Property, facts: Staleness, verdict: Verdict) -> _Problem | None:
    try:
        answer, why = holds(_with_own_data(facts), verdict), ""
    except Exception as error:
        answer, why = False, f" ({describe_error(error)})"
    if answer is None or answer:
        return None
    name = getattr(holds, "__name__", holds)
    return _Problem(holds, f"breaks {name}{why}: it answered {verdict!r}")


def _with_own_data(facts: Staleness) -> Staleness:
    return _with_data(facts, copy.deepcopy(facts.item.data))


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
            return f"it answered both {first!r} and {second!r} {narrate(facts)}"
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
