"""Merges two lineages that improved different components, with no model call.

Whatever is sampled is sorted first, so a seeded generator gives the same merge in any process.
"""

from __future__ import annotations

import random
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

import attrs

from flashevolve.adapters.gepa.paper.selection import Scored

MAX_DRAWS = 100
TEST_ROWS = 5
ROWS_OF_A_KIND = 2


class Relative(Scored, Protocol):
    """Describes what merging reads of a pool member. All members have the same components."""

    @property
    def artifact(self) -> Mapping[str, str]: ...

    @property
    def parents(self) -> tuple[int, ...]: ...


@attrs.frozen
class Merge:
    """Holds the child of `left` and `right`, made from what each changed since `ancestor`."""

    left: int
    right: int
    ancestor: int
    artifact: dict[str, str] = attrs.field(hash=False)


def find_merge(
    members: Iterable[Relative],
    survivors: Collection[int],
    tried: Collection[Merge],
    rng: random.Random,
    *,
    overlap_floor: int = 5,
    keep_order: bool = False,
) -> Merge | None:
    """Draw pairs of survivors until one yields an untried merge, or give up after `MAX_DRAWS`.

    `left` is the lower serial. A lineage ends at a parent that is missing from `members`. The
    child may equal one of its parents, as it does in GEPA.
    """
    pool = {member.serial: member for member in members}
    serials = list(survivors) if keep_order else sorted(pool.keys() & set(survivors))
    if len(serials) < 2:
        return None
    for _ in range(MAX_DRAWS):
        left, right = (pool[serial] for serial in sorted(rng.sample(serials, 2)))
        earlier = [m for m in tried if {m.left, m.right} == {left.serial, right.serial}]
        ancestors = _usable_ancestors(left, right, pool, {merge.ancestor for merge in earlier})
        if not ancestors or len(left.scores.keys() & right.scores.keys()) < overlap_floor:
            continue
        ancestor = _draw_by_mean(ancestors, rng)
        artifact = _combine(left, right, ancestor, rng)
        if all(artifact != merge.artifact for merge in earlier):
            return Merge(left.serial, right.serial, ancestor.serial, artifact)
    return None


def merge_rows(left: Scored, right: Scored, rng: random.Random) -> list[int]:
    """Pick the validation rows on which to test the child of `left` and `right`.

    Up to two each that `left` wins, that `right` wins and that they tie, then any. The rows are
    distinct and scored for both, so there are fewer than five if the two share fewer.
    """
    shared = sorted(left.scores.keys() & right.scores.keys())
    kinds = (
        [row for row in shared if left.scores[row] > right.scores[row]],
        [row for row in shared if left.scores[row] < right.scores[row]],
        [row for row in shared if left.scores[row] == right.scores[row]],
    )
    rows: list[int] = []
    for kind in kinds:
        rows += rng.sample(kind, min(len(kind), ROWS_OF_A_KIND, TEST_ROWS - len(rows)))
    rest = [row for row in shared if row not in rows]
    return rows + rng.sample(rest, min(len(rest), TEST_ROWS - len(rows)))


def _usable_ancestors(
    left: Relative, right: Relative, pool: Mapping[int, Relative], used: set[int]
) -> list[Relative]:
    above_left, above_right = _ancestors(left, pool), _ancestors(right, pool)
    if left.serial in above_right or right.serial in above_left:
        return []
    ceiling = min(left.mean, right.mean)
    common = (pool[serial] for serial in sorted((above_left & above_right) - used))
    return [one for one in common if one.mean <= ceiling and _one_sided_change(left, right, one)]


def _ancestors(member: Relative, pool: Mapping[int, Relative]) -> set[int]:
    found: set[int] = set()
    waiting = list(member.parents)
    while waiting:
        serial = waiting.pop()
        if serial in pool and serial not in found:
            found.add(serial)
            waiting += pool[serial].parents
    return found


def _one_sided_change(left: Relative, right: Relative, ancestor: Relative) -> bool:
    return any(
        (left.artifact[name] == text) != (right.artifact[name] == text)
        for name, text in ancestor.artifact.items()
    )


def _draw_by_mean(ancestors: list[Relative], rng: random.Random) -> Relative:
    # A metric may be zero or negative throughout, and such means are no weights.
    weights = [max(ancestor.mean, 0.0) for ancestor in ancestors]
    return rng.choices(ancestors, weights if any(weights) else None)[0]


def _combine(
    left: Relative, right: Relative, ancestor: Relative, rng: random.Random
) -> dict[str, str]:
    def text_for(name: str) -> str:
        changed = [side for side in (left, right) if side.artifact[name] != ancestor.artifact[name]]
        if len(changed) == 2 and left.mean == right.mean:
            return rng.choice(changed).artifact[name]
        return max(changed, key=lambda side: side.mean, default=ancestor).artifact[name]

    texts = {name: text_for(name) for name in sorted(ancestor.artifact)}
    return {name: texts[name] for name in ancestor.artifact}
