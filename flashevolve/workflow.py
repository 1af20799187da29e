"""Defines an algorithm as the runtime sees it: a workflow, its stages and its policies.

A policy is a frozen value with a pure method. It does no I/O and reads no clock.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

import attrs

from flashevolve.context import Context
from flashevolve.errors import ConfigError
from flashevolve.events import Event
from flashevolve.items import Item, Outcome, Work
from flashevolve.pool import Artifact, Change, Pool, as_artifact
from flashevolve.values import FrozenMap, Json, Validator, at_least, must_be

# What the ledger tells a policy, and what a policy may answer


@attrs.frozen
class Staleness:
    """An item whose turn for validation has come, and how many others are `waiting` for theirs."""

    item: Item
    pool: Pool
    waiting: int = 0

    @property
    def gap(self) -> int:
        return self.pool.version - self.item.version

    @property
    def changes(self) -> tuple[Change, ...]:
        """What has happened to the pool since the item read it, oldest first."""
        return self.pool.changes[self.item.version :]

    @property
    def orphaned(self) -> bool:
        """Whether a parent of the item has been retracted."""
        return any(parent not in self.pool for parent in self.item.parents)


@attrs.frozen
class Accept:
    """Let the item go on to the judged stage as it is."""

    reason: str = ""


@attrs.frozen
class Discard:
    """End the item, and spend no more on it."""

    reason: str = ""


@attrs.frozen
class Repair:
    """Send the item to the workflow's repair stage, in a group of at most `group` such items."""

    reason: str = ""
    group: int = attrs.field(default=1, validator=at_least(1))


Verdict: TypeAlias = Accept | Discard | Repair


class StalenessPolicy(Protocol):
    def judge(self, facts: Staleness) -> Verdict: ...


@attrs.frozen
class StageLoad:
    """A stage's load: the items `finished` since the last review, and those now `waiting`."""

    name: str
    workers: int
    max_workers: int
    waiting: int
    finished: int


class ControlPolicy(Protocol):
    @property
    def interval(self) -> float:
        """Seconds between reviews."""

    def resize(self, stages: Sequence[StageLoad]) -> Mapping[str, int]:
        """Return the new worker counts, by stage."""


# Workflows


@attrs.frozen
class Stage:
    """An async function from an item to what comes next, and the workers that run it.

    `cost` is the most metric calls that it makes for one item; they are reserved before it starts.
    Earlier stages leave that many free, unless it is `optional`: one that items may be sent past.
    An item that has handed on early stops counting against `workers`, but not against
    `max_workers`, which also bounds the control policy. Staleness is judged before the last stage,
    or before the one that is marked `judged`. That stage waits until `gather` items are queued for
    it, or more than the share `quorum` of all that are queued or on their way.

    Where items differ in cost, `reserve(state, item, spare)` gives the calls to reserve for one, in
    place of `cost`. `spare` is what the caps are likely to leave once the later stages are paid
    for, or None without a cap.
    """

    run: Callable[[Context, Item], Awaitable[Outcome]]
    workers: int = attrs.field(default=1, kw_only=True, validator=at_least(1))
    cost: int = attrs.field(default=0, kw_only=True, validator=at_least(0))
    reserve: Callable[[Any, Item, int | None], int] | None = attrs.field(default=None, kw_only=True)
    optional: bool = attrs.field(default=False, kw_only=True)
    judged: bool = attrs.field(default=False, kw_only=True)
    gather: int = attrs.field(default=1, kw_only=True, validator=at_least(1))
    quorum: float = attrs.field(default=0.5, kw_only=True)
    max_workers: int = attrs.field(kw_only=True, validator=at_least(1))
    name: str = attrs.field(kw_only=True, converter=str)

    @max_workers.default
    def _room_to_grow(self) -> int:
        return 4 * self.workers if isinstance(self.workers, int) else 1  # validators run later

    @name.default
    def _name_of_function(self) -> str:
        return getattr(self.run, "__name__", type(self.run).__name__.lower())


@attrs.frozen
class AdmissionContext:
    """What a workflow is told when an item may start. `calls_left` is None without a cap.

    `calls_likely` also reckons with the caps on tokens and cost, at the recent price of a call, and
    leaves out what is kept for the held-out rows. `calls_paid_for` reckons with those two alone.
    `cost_by_role` is the money spent on each model. `calls_in_time` is how many more metric calls a
    cap in minutes leaves at the pace so far, once there is one. `tokens_by_role` has the tokens
    that each model has read and written, and `calls_spent` the metric calls so far.
    """

    pool: Pool
    live: tuple[Item, ...]
    calls_left: int | None
    random: random.Random
    calls_likely: int | None = None
    cost_by_role: Mapping[str, float] = FrozenMap()
    calls_in_time: int | None = None
    tokens_by_role: Mapping[str, tuple[int, int]] = FrozenMap()
    calls_spent: int = 0
    calls_paid_for: int | None = None


Opening = AdmissionContext  # its released name


class BudgetSpent(str):
    """A `stop_detail` which says that the budget, and no lack of work, ended the run."""


class NothingLeft(str):
    """A `stop_detail` which says that the run would have ended on a larger budget too."""


class Stalled(str):
    """A `stop_detail` which says that the workflow gave up on work that brought nothing new."""


def _has(method: str) -> Validator:
    return must_be(
        f"an instance with a `{method}` method",
        lambda policy: policy is None or (hasattr(policy, method) and not isinstance(policy, type)),
    )


@attrs.frozen(kw_only=True)
class Workflow:
    """An algorithm with its data. Subclass it with `@attrs.frozen`, and define `stages`.

    The fields are the run's data and settings. They are logged, so that replay can build the
    workflow again and resume can refuse a different one: keep keys out of them. Every method must
    be a pure function of the fields, its arguments and its context's effects.

    `max_live` caps the items under way; with 1, evolution is synchronous. Without a `staleness`
    policy every item is validated.
    """

    scored_by: ClassVar[tuple[str, ...]] = ()
    """The fields that the pool's scores depend on. A fork may not change them."""

    state_classes: ClassVar[tuple[type, ...] | None] = None
    """The attrs classes in the reducer's state. Listing them lets a long run resume from its index.

    The state may also hold text, numbers, tuples, lists, sets and dicts, and must never be changed
    in place. The index is dropped when the file of one of these classes or the workflow's changes.
    """

    seed: Artifact = attrs.field(converter=as_artifact)
    staleness: StalenessPolicy | None = attrs.field(default=None, validator=_has("judge"))
    control: ControlPolicy | None = attrs.field(default=None, validator=_has("resize"))
    max_live: int = attrs.field(default=16, validator=at_least(1))
    random_seed: int = 0

    def stages(self) -> Sequence[Stage]:
        """Return the stages in order. The last scores the seed too, and returns `Commit`."""
        raise ConfigError(f"{type(self).__name__} must define stages()")

    def repair_stage(self) -> Stage | None:
        """Return the stage that turns stale items, in `item.sources`, into work to be judged."""
        return None

    def admit(self, state: Any, opening: AdmissionContext) -> Work | None:
        """Return the next item, or None for now. By default it is a child of the best."""
        best = opening.pool.best
        return Work(parents=[best.serial], data=best.artifact)

    def conclude(self, state: Any, opening: AdmissionContext) -> Work | None:
        """Return one more item when the run would otherwise end, such as a last validation.

        The price of one validation is kept back from a cap on tokens or cost for this.
        """
        return None

    def is_proposal(self, work: Work) -> bool:
        """Say whether admitted work with a new artifact is a proposal. A further seed is not."""
        return True

    def stop_detail(self, state: Any, context: AdmissionContext) -> str | None:
        """Explain why nothing more can start, or return None for the usual `detail`."""
        return None

    def amend(self, state: Any, newest: Artifact, change: Json) -> Artifact:
        """Return the newest member's artifact with the change of an `Amend` applied."""
        raise ConfigError(f"a stage returned Amend, so {type(self).__name__} must define amend()")

    def initial_state(self, pool: Pool) -> Any:
        """Return the algorithm's own state when the run begins."""
        return None

    def reduce(self, state: Any, event: Event, pool: Pool) -> Any:
        """Return the state after any event but a call or delivery. `pool` already reflects it."""
        return state

    def refusal_of_hints(self) -> str | None:
        """Say why the run takes no hints. Return None if its stages pass on `ctx.hints`."""
        return f"{type(self).__name__} takes no hints"

    def refusal_of_veto(self, state: Any, edit: int) -> str | None:
        """Say why the edit with this id cannot be vetoed. If it can, `reduce` gets a `Vetoed`."""
        return (
            f"{type(self).__name__} cannot take an edit out of its candidates. Only the default "
            "search takes vetoes"
        )

    def inherit_vetoes(self, state: Any, edits: Sequence[Json]) -> Any:
        """Return the initial state with these edits ruled out. An earlier run recorded them."""
        return state

    def is_vetoed(self, state: Any, artifact: Artifact) -> bool:
        """Say whether an artifact holds a vetoed edit. It then leaves the pool, and cannot join."""
        return False

    def best_after_veto(self, state: Any) -> int | None:
        """Return the serial of the member to name as the best, or None for the top mean."""
        return None

    def settings_for(self, staleness: StalenessPolicy | None) -> dict[str, Any]:
        """Return the field values for running under this policy or, with None, synchronously.

        `fork --staleness` applies them. Override this if other fields depend on the policy.
        """
        usual = attrs.fields(Workflow).max_live.default if self.max_live == 1 else self.max_live
        return {"staleness": staleness, "max_live": 1 if staleness is None else usual}


def is_built_in(workflow: Workflow) -> bool:
    """Say whether a workflow is, or extends, an algorithm that may change with each release."""
    kinds = (kind for kind in type(workflow).__mro__ if kind is not Workflow)
    return any(kind.__module__.startswith("flashevolve.") for kind in kinds)


class Plan:
    """A workflow's stages, checked and indexed."""

    def __init__(self, workflow: Workflow) -> None:
        self.pipeline = tuple(workflow.stages())
        self.repair = workflow.repair_stage()
        stages = (*self.pipeline, self.repair) if self.repair else self.pipeline
        if not self.pipeline or not all(isinstance(stage, Stage) for stage in stages):
            raise ConfigError(f"stages() must return one Stage or more, got {self.pipeline!r}")
        self.stages = {stage.name: stage for stage in stages}
        if len(self.stages) < len(stages):
            raise ConfigError("two stages have one name; tell them apart with Stage(name=...)")
        if sum(stage.judged for stage in stages) > any(stage.judged for stage in self.pipeline):
            raise ConfigError("only one stage may be marked judged=True, and not the repair stage")
        self.validation = self.pipeline[-1]
        self.judged = next((stage for stage in self.pipeline if stage.judged), self.validation)
        self._after = {
            stage.name: self.pipeline[place:] for place, stage in enumerate(self.pipeline, 1)
        }
        if self.repair:
            self._after[self.repair.name] = self.pipeline[self.pipeline.index(self.judged) :]
        self.from_judged = {stage.name for stage in (self.judged, *self.after(self.judged.name))}
        self._costs = {
            s.name: s.cost + sum(x.cost for x in self.after(s.name) if not x.optional)
            for s in stages
        }

    def after(self, name: str) -> tuple[Stage, ...]:
        """Return the stages that an item has still to pass when this one is done."""
        return self._after[name]

    def cost_from(self, name: str) -> int:
        return self._costs[name]

    def problem_with(self, work: Work, pool: Pool) -> str | None:
        """Say why this work could not be queued, if it could not."""
        names = [stage.name for stage in self.pipeline]
        if work.stage not in (None, *names):
            return f"sent work to {work.stage!r}; the stages are {', '.join(names)}"
        for parent in work.parents or ():
            try:
                pool[parent]
            except KeyError:
                return f"named the parent {parent}, and the pool has never had that member"
        return None
