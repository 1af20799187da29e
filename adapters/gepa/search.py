"""GEPA's own state, folded from the events, and the next item that it calls for."""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from flashevolve import events as ev
from flashevolve.items import Item, Work
from flashevolve.pool import Pool
from flashevolve.workflow import Opening

from . import merge, pareto
from .tasks import Trace

if TYPE_CHECKING:
    from .workflow import Gepa

_GENERATIONS = 4  # that the remaining budget should be spread over


@attrs.frozen
class Search:
    """`pointers` are each member's next component, and `traces` its finished rollouts by row."""

    minibatches: int = 0
    pointers: Mapping[int, int] = attrs.Factory(dict)
    survivors: Mapping[int, int] = attrs.Factory(dict)
    traces: Mapping[int, Mapping[int, Trace]] = attrs.Factory(dict)
    prompt_limit: int | None = None
    merges_tried: tuple[merge.Merge, ...] = ()
    merges_accepted: int = 0
    merge_credits: int = 0
    merge_is_due: bool = False


def reduce(gepa: Gepa, search: Search, event: ev.Event, pool: Pool) -> Search:
    match event:
        case ev.Queued(item=item) if item.step == 0 and item.data:
            return _admitted(search, item)
        case ev.Queued(item=item) if item.stage == "propose":
            return _rolled_out(gepa, search, item)
        case ev.Queued(item=item) if item.stage == "screen":
            return attrs.evolve(search, prompt_limit=item.data.get("limit", search.prompt_limit))
        case ev.Committed():
            return _committed(gepa, search, event, pool)
    return search


def _admitted(search: Search, item: Item) -> Search:
    if "ancestor" not in item.data:
        return attrs.evolve(search, minibatches=search.minibatches + 1, merge_is_due=False)
    left, right = item.parents
    tried = merge.Merge(left, right, item.data["ancestor"], dict(item.artifact or {}))
    return attrs.evolve(search, merges_tried=(*search.merges_tried, tried), merge_is_due=False)


def _rolled_out(gepa: Gepa, search: Search, item: Item) -> Search:
    (parent,) = item.parents
    pointers = {**search.pointers, parent: search.pointers.get(parent, 0) + 1}
    if not gepa.reuse_rollouts:
        return attrs.evolve(search, pointers=pointers)
    known = {**search.traces.get(parent, {}), **{t["row"]: t for t in item.data["traces"]}}
    return attrs.evolve(search, pointers=pointers, traces={**search.traces, parent: known})


def _committed(gepa: Gepa, search: Search, event: ev.Committed, pool: Pool) -> Search:
    member, survivors = event.member, pareto.survivors(pool.confirmed)
    inherited = max((search.pointers.get(parent, 0) for parent in member.parents), default=0)
    search = attrs.evolve(
        search,
        pointers={member.serial: inherited, **search.pointers},
        survivors=survivors,
        traces={s: t for s, t in search.traces.items() if s in survivors or s >= pool.best.serial},
    )
    if len(member.parents) > 1:
        credits, accepted = search.merge_credits - 1, search.merges_accepted + 1
        return attrs.evolve(search, merge_credits=credits, merges_accepted=accepted)
    if member.parents and search.merges_accepted < gepa.max_merges:
        return attrs.evolve(search, merge_credits=search.merge_credits + 1, merge_is_due=True)
    return search


def admit(gepa: Gepa, search: Search, opening: Opening) -> Work | None:
    if opening.calls_left is not None and len(opening.live) >= _width(gepa, opening.calls_left):
        return None
    if work := _merge(gepa, search, opening):
        return work
    parent = _parent(gepa, search, opening)
    rows = minibatch(len(gepa.task.train), gepa.minibatch, search.minibatches, gepa.random_seed)
    # Items still in rollout have not moved the pointer yet, and may never.
    ahead = sum(item.stage == "rollout" and item.parents == (parent,) for item in opening.live)
    names = list(gepa.seed)
    name = names[(search.pointers.get(parent, 0) + ahead) % len(names)]
    known = search.traces.get(parent, {})
    data = {
        "parent": opening.pool[parent].artifact,
        "components": names if gepa.all_components else [name],
        "rows": [row for row in rows if row not in known],
        "traces": [known[row] for row in rows if row in known],
        "limit": search.prompt_limit,
    }
    return Work(parents=[parent], data=data)


def _width(gepa: Gepa, calls_left: int) -> int:
    """A small budget must not all go to children of one parent."""
    return max(2, calls_left // (_GENERATIONS * 2 * gepa.minibatch))


def _parent(gepa: Gepa, search: Search, opening: Opening) -> int:
    if search.survivors and opening.random.random() < gepa.pareto_share:
        return pareto.draw(search.survivors, opening.random)
    return opening.pool.head.serial


def _merge(gepa: Gepa, search: Search, opening: Opening) -> Work | None:
    if not (search.merge_is_due and search.merge_credits > 0):
        return None
    pool, rng = opening.pool, opening.random
    found = merge.find_merge(
        pool.confirmed, search.survivors, search.merges_tried, rng, overlap_floor=gepa.merge_overlap
    )
    if found is None or any(found.artifact == member.artifact for member in pool.members):
        return None
    sides = pool[found.left], pool[found.right]
    rows = merge.merge_rows(*sides, rng)
    bar = max(sum(side.scores[row] for row in rows) for side in sides)
    data = {"ancestor": found.ancestor, "rows": rows, "bar": bar}
    return Work(
        stage="screen", artifact=found.artifact, parents=(found.left, found.right), data=data
    )


def minibatch(rows: int, size: int, number: int, seed: int) -> list[int]:
    """Consecutive chunks of a shuffle, which is padded with the least used rows each epoch."""
    epoch, place = divmod(number, -(-rows // size))
    return list(dict.fromkeys(_epoch(rows, size, epoch, seed)[place * size : (place + 1) * size]))


@functools.lru_cache(maxsize=8)
def _epoch(rows: int, size: int, epoch: int, seed: int) -> tuple[int, ...]:
    order = random.Random(f"{seed}/epoch/{epoch}").sample(range(rows), rows)
    padding = -rows % size
    return (*order, *((epoch * padding + extra) % rows for extra in range(padding)))
