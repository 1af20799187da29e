"""The stage that keeps only those of a child's new lines which earn their place.

A reflection mixes lessons with filler, and screening cannot tell them apart. When many proposals
are folded into one candidate the filler adds up. So each new line is tried alone, on the rows
that the child fixed, and the fewest lines that fix them again go on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from flashevolve.context import Context
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.pool import Artifact

from .edits import Edit, patch
from .tasks import scorer

if TYPE_CHECKING:
    from .workflow import Gepa

MAX_PARTS, MAX_ROWS = 4, 4


def parts_of(parent: Artifact, child: Artifact) -> list[tuple[str, list[str]]]:
    """The new lines of one edited component, in a few runs. A rewrite has no separable parts."""
    changed = [name for name in parent if child[name] != parent[name]]
    if len(changed) != 1 or (edit := Edit(parent[changed[0]], child[changed[0]])).is_rewrite:
        return []
    lines = edit.added
    size = math.ceil(len(lines) / MAX_PARTS) or 1
    return [(changed[0], lines[start : start + size]) for start in range(0, len(lines), size)]


@attrs.frozen
class Trim:
    gepa: Gepa

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        assert item.artifact is not None
        parent, before = item.data["parent"], dict(item.data["fixed"][:MAX_ROWS])
        parts = parts_of(parent, item.artifact)
        trials = [(part, row) for part in range(len(parts)) for row in before]
        fixes: dict[int, set[int]] = {part: set() for part in range(len(parts))}

        def with_parts(chosen: Sequence[int]) -> Artifact:
            name, lines = parts[0][0], (line for part in chosen for line in parts[part][1])
            return {**parent, name: patch(parent[name], lines)}

        async def improves(branch: Context, trial: tuple[int, int]) -> bool:
            part, row = trial
            score = await scorer(self.gepa.task, with_parts([part]), "train")(branch, row)
            return bool(score > before[row])

        async with ctx.fan_out(improves, trials) as results:
            finished = 0
            async for index, improved in results:
                finished += 1
                if improved:
                    fixes[trials[index][0]].add(trials[index][1])
                if finished >= self.gepa.enough(len(trials)) and any(fixes.values()):
                    break
        if not (kept := _cover(fixes)):
            return Drop("none of its new lines fixes an example by itself")
        data = {"gain": item.data["gain"]}
        if len(kept) == len(parts):
            return Work(data=data, reason="every new line earns its place")
        reason = f"{len(kept)} of its {len(parts)} additions do the work"
        return Work(artifact=with_parts(kept), data=data, reason=reason)


def _cover(fixes: Mapping[int, set[int]]) -> list[int]:
    """Greedily, the fewest parts that between them fix every row that any does."""
    kept, open_rows = [], set().union(*fixes.values())
    while open_rows:
        kept.append(max(fixes, key=lambda part: len(fixes[part] & open_rows)))
        open_rows -= fixes[kept[-1]]
    return sorted(kept)
