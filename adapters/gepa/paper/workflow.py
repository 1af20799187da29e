"""Chooses the next item of the paper's search, and joins its stages and state into a workflow."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from functools import partial

import attrs

from flashevolve.adapters.gepa.paper import selection
from flashevolve.adapters.gepa.paper.config import PaperConfig
from flashevolve.adapters.gepa.paper.edits import repair, sift, trim
from flashevolve.adapters.gepa.paper.selection import Draws
from flashevolve.adapters.gepa.paper.stages import (
    propose,
    rollout,
    screen,
    validate,
)
from flashevolve.adapters.gepa.paper.state import (
    LineEvidence,
    PaperState,
    ToRollout,
    ToScreenMerge,
    initial_state,
    reduce,
)
from flashevolve.events import Event
from flashevolve.items import Work
from flashevolve.pool import Pool
from flashevolve.workflow import AdmissionContext, Stage

_GENERATIONS = 4  # that the remaining budget should be spread over
_LEAST_REFLECTION = 500  # tokens


def next_work(
    config: PaperConfig,
    state: PaperState,
    context: AdmissionContext,
    defer: Callable[[], Work] | None = None,
) -> Work | None:
    """Return the next item. `defer` makes one that leaves its parent and rows to a later stage."""
    if len(context.live) >= _width(config, state, context):
        return None
    if state.mark is not None and state.view:
        draws = Draws(config, state.view, state.iteration, state.mark)
        work = _merge(config, state, context, draws) or (defer and defer())
        if not work:
            parent = state.view.members[draws.parent()].serial
            work = mutation(config, state, context, parent, draws.minibatch())
        return attrs.evolve(work, data={**work.data, "mark": draws.mark})
    if merged := _merge(config, state, context):
        return merged
    parent = _parent(config, state, context)
    return mutation(config, state, context, parent, *_minibatch(config, state))


def mutation(
    config: PaperConfig,
    state: PaperState,
    context: AdmissionContext,
    parent: int,
    rows: list[int],
    dealt: int = 0,
) -> Work:
    # Items still in rollout have not moved the pointer yet, and may never.
    ahead = sum(item.stage == "rollout" and item.parents == (parent,) for item in context.live)
    names = list(config.seed)
    name = names[(state.pointers.get(parent, 0) + ahead) % len(names)]
    known, rows = state.traces.get(parent, {}), list(dict.fromkeys(rows))
    data: ToRollout = {
        "parent": context.pool[parent].artifact,
        "components": names if config.all_components else [name],
        "rows": [row for row in rows if row not in known],
        "traces": [known[row] for row in rows if row in known],
        "dealt": dealt,
        "trim": config.trim and _affords_trimming(config, context),
        "limit": state.prompt_limit,
    }
    if config.sifts:
        data["sift"] = _affords_trimming(config, context, config.sift_cost + len(config.task.val))
    return Work(parents=[parent], data=data)


def _width(config: PaperConfig, state: PaperState, context: AdmissionContext) -> int:
    """Return how many items may be live: most at first, when the seed has most to learn."""
    width = config.max_live if state.admitted < config.max_live - 1 else config.proposers + 1
    if (calls := _calls_left(config, context)) is None:
        return width
    each, tokens = 2.0 * config.minibatch, context.tokens_by_role
    if calls != context.calls_left and "reflection" not in tokens and "task" in tokens:
        # The likely calls allow for no reflection until one has been paid for.
        each += _LEAST_REFLECTION * context.calls_spent / max(1, sum(tokens["task"]))
    # A small budget must not all go to children of one parent.
    return min(width, max(2, int(calls / (_GENERATIONS * each))))


def _affords_trimming(config: PaperConfig, context: AdmissionContext, besides: int = 0) -> bool:
    """Say whether a validation and `besides` calls are left, if every live item is trimmed."""
    each = config.minibatch + config.trim_cost
    need = besides + len(config.task.val) + config.minibatch + each * (len(context.live) + 1)
    return (calls := _calls_left(config, context)) is None or calls >= need


def _calls_left(config: PaperConfig, context: AdmissionContext) -> int | None:
    return context.calls_likely if config.paced else context.calls_left


def _parent(config: PaperConfig, state: PaperState, context: AdmissionContext) -> int:
    if state.survivors and context.random.random() < config.pareto_share:
        return selection.draw(state.survivors, context.random)
    return context.pool.head.serial


def _merge(
    config: PaperConfig, state: PaperState, context: AdmissionContext, draws: Draws | None = None
) -> Work | None:
    too_few = draws and len(context.pool.confirmed) < 3  # and gepa draws nothing
    if too_few or not (state.merge_is_due and state.merge_credits > 0):
        return None
    pool, rng = context.pool, draws.rng if draws else context.random
    found = selection.find_merge(
        pool.confirmed,
        draws.survivors() if draws else state.survivors,
        state.merges_tried,
        rng,
        overlap_floor=config.merge_overlap,
        keep_order=bool(draws),
    )
    if found is None or any(found.artifact == member.artifact for member in pool.members):
        return None
    sides = pool[found.left], pool[found.right]
    rows = selection.merge_rows(*sides, rng)
    bar = max(sum(side.scores[row] for row in rows) for side in sides)
    data = ToScreenMerge(ancestor=found.ancestor, rows=rows, bar=bar)
    parents = found.left, found.right
    return Work(stage="screen", artifact=found.artifact, parents=parents, data=data)


def _minibatch(config: PaperConfig, state: PaperState) -> tuple[list[int], int]:
    """Return the next rows, and how many of them are new in this epoch."""
    again = state.failed[: int(config.revisit * config.minibatch)]
    places = range(state.dealt, state.dealt + config.minibatch - len(again))
    fresh = [
        row_at(len(config.task.train), config.minibatch, at, config.random_seed) for at in places
    ]
    return [*again, *fresh], len(fresh)


def row_at(rows: int, size: int, place: int, seed: int) -> int:
    """Return the row at a place in the shuffled epochs, each padded to whole minibatches."""
    epoch, offset = divmod(place, rows + -rows % size)
    return _epoch(rows, size, epoch, seed)[offset]


@functools.lru_cache(maxsize=8)
def _epoch(rows: int, size: int, epoch: int, seed: int) -> tuple[int, ...]:
    order = random.Random(f"{seed}/epoch/{epoch}").sample(range(rows), rows)
    padding = -rows % size
    return (*order, *((epoch * padding + extra) % rows for extra in range(padding)))


@attrs.frozen(kw_only=True)
class Gepa(PaperConfig):
    """Runs GEPA with the asynchronous mechanisms of the FlashEvolve paper."""

    scored_by = ("task",)
    state_classes = (PaperState, selection.Front, selection.Merge, LineEvidence)

    def stages(self) -> Sequence[Stage]:
        screened = max(self.batch_cost, selection.TEST_ROWS if self.max_merges else 0)
        rows, wide, narrow = len(self.task.val), self.max_live, self.validators
        optional = partial(Stage, optional=True)
        trimming = optional(partial(trim, self), name="trim", workers=wide, cost=self.trim_cost)
        sifting = optional(partial(sift, self), name="sift", workers=narrow, cost=self.sift_cost)
        last = Stage(partial(validate, self), name="validate", workers=narrow, cost=rows)
        return [
            Stage(
                partial(rollout, self), name="rollout", workers=self.proposers, cost=self.batch_cost
            ),
            Stage(partial(propose, self), name="propose", workers=wide),
            Stage(partial(screen, self), name="screen", workers=wide, cost=screened),
            *([trimming] if self.trim else []),
            *([sifting] if self.sifts else []),
            attrs.evolve(last, gather=self.gather),
        ]

    def repair_stage(self) -> Stage:
        return Stage(partial(repair, self), name="repair", workers=4 * self.validators)

    def initial_state(self, pool: Pool) -> PaperState:
        return initial_state(self, pool)

    def reduce(self, state: PaperState, event: Event, pool: Pool) -> PaperState:
        return reduce(self, state, event, pool)

    def admit(self, state: PaperState, context: AdmissionContext) -> Work | None:
        return next_work(self, state, context)
