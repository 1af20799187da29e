"""Works on the lines that a proposal changes: trims them, repairs stale ones, and sifts them.

A reflection mixes useful lines with filler, and screening cannot tell them apart. When many
proposals are folded into one candidate, the filler adds up. So trimming tries each new line alone,
on the rows that the child fixed, and passes on the fewest lines that fix them again.

Late in a run, most rows that a proposal seems to fix were fixed by chance. A validation cannot
single out one line, but the rows that the line once fixed can: a useful line fixes them again,
whatever else the instruction says. So sifting tries each line in and out on those rows, among
varying subsets of the other lines.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from flashevolve._util.text import differences, fit
from flashevolve.adapters.gepa.paper.config import TRIM_PARTS, TRIM_ROWS, PaperConfig
from flashevolve.adapters.gepa.paper.state import (
    LineEvidence,
    LineRecord,
    ToTrim,
    ToValidate,
    key_of,
)
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.rows.row import fenced
from flashevolve.tasks import replies
from flashevolve.tasks.reflection import ask
from flashevolve.tasks.replies import read_repair
from flashevolve.tasks.task import scorer


@attrs.frozen
class LineChange:
    """Replaces some lines with others. Either list may be empty.

    `before` places an insertion: a line, and how many like it come earlier. None is the end.
    """

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    before: tuple[str, int] | None = None


@attrs.frozen
class Revision:
    """Describes how `text` differs from the `base` that it was written against."""

    base: str
    text: str

    @functools.cached_property
    def changes(self) -> list[LineChange]:
        old, new = _bare(self.base.split("\n")), self.text.split("\n")
        changes, places = [], collections.defaultdict[str, list[int]](list)
        for index, line in enumerate(old):
            places[line].append(index)
        for gone, written in differences(old, _bare(new)):
            removed, before = tuple(line for line in old[gone] if line), None
            if (end := gone.stop) < len(old):
                before = old[end], bisect.bisect_left(places[old[end]], end)
            for added in passages(new[written]) or ([()] if removed else []):
                changes.append(LineChange(added, removed, before))
                removed = ()
        return changes

    @functools.cached_property
    def is_rewrite(self) -> bool:
        """Say whether half the base or more is gone, so that the changes do not stand alone."""
        old, new = _bare(self.base.split("\n")), set(_bare(self.text.split("\n")))
        return 2 * sum(len(line) for line in old if line in new) <= sum(map(len, old))


def passages(lines: Iterable[str]) -> list[tuple[str, ...]]:
    """Split into single lines, except where a fence, a bracket, an indent or a colon joins them."""
    found: list[list[str]] = []
    fenced, depth, goes_on = False, 0, False
    for line in lines:
        if not (found and (fenced or depth > 0 or goes_on or line[:1].isspace())):
            found.append([])
        found[-1].append(line)
        bare = line.strip()
        fenced ^= bare.startswith(("```", "~~~"))
        depth += bare.endswith(("{", "[")) - (depth > 0 and bare.startswith(("}", "]")))
        goes_on = not bare or bare.endswith(":")
    return [tuple(passage) for passage in found if any(_bare(passage))]


def patch(text: str, changes: Iterable[LineChange]) -> str:
    """Apply changes to a text. A passage that is already there is not added again."""
    lines = text.split("\n")
    bare = _bare(lines)
    for change in changes:
        gone = [
            at for line in set(change.removed) for at in itertools.islice(_places(bare, line), 1)
        ]
        at = min(gone) if gone else _place(bare, change.before)
        for index in sorted(gone, reverse=True):
            del lines[index], bare[index]
        if not _holds(bare, change.added):
            lines[at:at], bare[at:at] = change.added, _bare(change.added)
    return "\n".join(lines).strip("\n")


def _places(bare: Sequence[str], line: str) -> Iterator[int]:
    at = -1
    with contextlib.suppress(ValueError):
        while True:
            yield (at := bare.index(line, at + 1))


def _place(bare: Sequence[str], before: tuple[str, int] | None) -> int:
    places = list(itertools.islice(_places(bare, before[0]), before[1] + 1)) if before else []
    return places[-1] if places else len(bare)


def _holds(bare: Sequence[str], passage: Iterable[str]) -> bool:
    """Say whether the lines have this passage, whatever blank lines either has."""
    part = list(filter(None, _bare(passage)))
    starts = _places(bare, part[0]) if part else [len(bare)]
    return any(list(itertools.islice(filter(None, bare[at:]), len(part))) == part for at in starts)


def _bare(lines: Iterable[str]) -> list[str]:
    return [line.strip() for line in lines]


def parts_of(parent: Artifact, child: Artifact) -> list[tuple[str, list[LineChange]]]:
    """Split the additions to one edited component into a few parts. A rewrite has none.

    A line that is merely missing is taken for a slip, unless no part works without its removal.
    """
    changed = [name for name in parent if child[name] != parent[name]]
    if len(changed) != 1 or (edit := Revision(parent[changed[0]], child[changed[0]])).is_rewrite:
        return []
    gains = [change for change in edit.changes if change.added]
    size = math.ceil(len(gains) / TRIM_PARTS) or 1
    return [(changed[0], gains[start : start + size]) for start in range(0, len(gains), size)]


async def trim(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
    assert item.artifact is not None
    given: ToTrim = item.data
    parent, before = given["parent"], dict(given["fixed"][:TRIM_ROWS])
    parts = parts_of(parent, item.artifact)
    trials = [(part, row) for part in range(len(parts)) for row in before]
    fixes: dict[int, set[int]] = {part: set() for part in range(len(parts))}

    @functools.cache  # each part is tried on several rows
    def with_parts(*chosen: int) -> Artifact:
        name, changes = parts[0][0], (change for part in chosen for change in parts[part][1])
        return {**parent, name: patch(parent[name], changes)}

    async def improves(branch: Context, trial: tuple[int, int]) -> bool:
        part, row = trial
        score = await scorer(config.task, with_parts(part), "train")(branch, row)
        return score is not None and score > before[row]

    async with ctx.fan_out(improves, trials) as results:
        finished = 0
        async for index, improved in results:
            finished += 1
            if improved:
                fixes[trials[index][0]].add(trials[index][1])
            if finished >= config.enough(len(trials)) and any(fixes.values()):
                break
    kept, data, stage = _cover(fixes), ToValidate(gain=given["gain"]), None
    if config.sifts:  # which is for repaired candidates, so this one passes it by
        stage = "validate"
        data["lines"] = {
            key_of(change.added): LineRecord(witnesses=sorted(fixes[part] or before), tries=0)
            for part in kept or fixes
            for change in parts[part][1]
        }
    if kept:
        reason = f"{len(kept)} of its {len(parts)} additions do the work"
        return Work(artifact=with_parts(*kept), data=data, stage=stage, reason=reason)
    # One row fixed among several that failed, and never again, is most likely chance.
    if len(before) >= min(2, given["failures"]):
        return Work(data=data, stage=stage, reason="its changes work only together")
    return Drop("none of its additions fixes an example by itself")


def _cover(fixes: Mapping[int, set[int]]) -> list[int]:
    """Choose greedily the fewest parts that between them fix every row that any does."""
    kept, open_rows = [], set().union(*fixes.values())
    while open_rows:
        kept.append(max(fixes, key=lambda part: len(fixes[part] & open_rows)))
        open_rows -= fixes[kept[-1]]
    return sorted(kept)


_REPAIR = """\
An assistant follows this instruction, which is the newest version:
{current}

The proposals below each did well in a small trial, but were written at the same time or against \
older versions, so they do not know of each other or of the newest changes.

{proposals}

Carry over every lesson that still adds something. Leave out what the instruction already covers, \
what it contradicts, and what fits one example only; say a shared lesson once.

Answer with a fenced block labelled `add` that holds the lines to add, and, if any line must go, a \
fenced block labelled `remove` that quotes it. {verdicts}"""

_ONE_VERDICT = (
    "Or answer KEEP if the proposal should be tried just as it is, or DISCARD if it adds nothing."
)
_GROUP_VERDICT = "Or answer DISCARD if they add nothing."

_COMPACT_REPAIR = "Combine these instructions into one sentence:\n"


def _repair_prompt(current: str, edits: Sequence[tuple[Revision, int]], limit: int) -> str:
    """Ask how to carry proposals over. `edits` pairs each one's change with its gap."""
    shown = [_sections(edit) for edit, _ in edits]
    texts = [text for sections in shown for text in sections.values()]
    fitted = iter(fit(texts, limit - len(_REPAIR) - len(current) - 100 * len(texts), shortest=80))
    proposals = [
        f"## Proposal {number}, from {gap} versions ago"
        + "".join(f"\n{title}\n{fenced(next(fitted))}" for title in sections)
        for number, ((_, gap), sections) in enumerate(zip(edits, shown, strict=True), 1)
    ]
    verdicts = _ONE_VERDICT if len(edits) == 1 else _GROUP_VERDICT
    return _REPAIR.format(
        current=fenced(current), proposals="\n\n".join(proposals), verdicts=verdicts
    )


def _compact_repair_prompt(current: str, edits: Sequence[tuple[Revision, int]], limit: int) -> str:
    """Ask a tiny model, which writes a sentence or two, to combine proposals."""
    texts = fit(
        [current, *(edit.text for edit, _ in edits)], limit - len(_COMPACT_REPAIR), shortest=80
    )
    return _COMPACT_REPAIR + "\n".join(f"- {text}" for text in texts)


def _sections(edit: Revision) -> dict[str, str]:
    if edit.is_rewrite:
        return {"It rewrites the instruction as:": edit.text}
    added = "\n".join(line for change in edit.changes for line in change.added)
    removed = "\n".join(line for change in edit.changes for line in change.removed)
    sections = {"It adds:": added, "It removes:": removed}
    return {title: text for title, text in sections.items() if text}


async def repair(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
    """Ask the model which edits to make, so that what it leaves unsaid is not lost."""
    pool = ctx.pool()
    sources = sorted(item.sources, key=lambda source: -source.data["gain"])
    base = _base(config, ctx, pool, sources)
    edits = {name: found for name in base.artifact if (found := _edits(pool, sources, name))}

    async def carry_over(branch: Context, name: str) -> replies.Repaired:
        def prompt(limit: int) -> str:
            wording = _compact_repair_prompt if compact else _repair_prompt
            return config.requirements(ctx) + wording(base.artifact[name], edits[name], limit)

        compact = config.compact
        try:
            reply, _ = await ask(branch, prompt, None, compact=compact)
            return read_repair(reply, compact=compact)
        except (replies.UnusableReply, RequestRefused):
            return replies.Keep()  # one bad reply must not cost a whole group its lessons

    answers = dict(zip(edits, await ctx.map(carry_over, edits), strict=True))
    if len(sources) == 1 and all(answer == replies.Keep() for answer in answers.values()):
        return Work(artifact=sources[0].artifact, parents=sources[0].parents)
    texts = {
        name: _apply(answer, base.artifact[name], [edit for edit, _ in edits[name]])
        for name, answer in answers.items()
    }
    if (artifact := {**base.artifact, **texts}) == base.artifact:
        return Drop(f"the model found nothing to add to member {base.serial}")
    sifted = config.sifts and ctx.state().evidence.calls_for_sifting
    return Work(artifact=artifact, parents=[base.serial], stage="sift" if sifted else None)


def _base(config: PaperConfig, ctx: Context, pool: Pool, sources: Sequence[Item]) -> Member:
    """Choose the head or, at times, a parent of another lineage, so that the front evolves."""
    line = pool.ancestry(pool.head)
    others = [p for source in sources for p in source.parents if p in pool and p not in line]
    if others and ctx.random.random() < config.pareto_share:
        return pool[others[0]]
    return pool.head


def _edits(pool: Pool, sources: Sequence[Item], name: str) -> list[tuple[Revision, int]]:
    changes = (
        (Revision(pool[source.parents[0]].artifact[name], source.artifact[name]), source.version)
        for source in sources
        if source.artifact is not None
    )
    return [(edit, pool.version - version) for edit, version in changes if edit.changes]


def _apply(answer: replies.Repaired, current: str, edits: Sequence[Revision]) -> str:
    """Apply the model's answer to the current text. `edits` has the strongest first."""
    match answer:
        case replies.Reject():
            return current
        case replies.Edits():
            removals = [LineChange(removed=(line.strip(),)) for line in answer.remove]
            return patch(current, [*removals, *map(LineChange, passages(answer.add))])
        case replies.Rewrite() if not (copy := Revision(current, answer.text)).is_rewrite:
            # It copied the instruction out. A missing line is a slip, unless a proposal removed it.
            meant = {line for edit in edits for change in edit.changes for line in change.removed}
            changes = (
                attrs.evolve(change, removed=tuple(x for x in change.removed if x in meant))
                for change in copy.changes
            )
            return patch(current, changes)
        case replies.Rewrite() if _is_an_instruction(answer.text, current, edits):
            return answer.text
    # Rewrites cannot be combined without the model; smaller changes can.
    text = edits[0].text if edits[0].is_rewrite else current
    return patch(text, (change for e in edits if not e.is_rewrite for change in e.changes))


def _is_an_instruction(text: str, current: str, edits: Sequence[Revision]) -> bool:
    """Say whether a text has most words of a rewrite or of the current text, unlike a remark."""
    wholes = [current, *(edit.text for edit in edits if edit.is_rewrite)]
    said, *others = (set(re.findall(r"\w+", each.lower())) for each in (text, *wholes))
    return any(2 * len(said & words) >= len(words) for words in others)


_FIRST_PAIRS, _DECIDING_PAIRS = 2, 4  # on each row that it fixed, and then on the clearest
_KEPT, _PROVEN = 3, 5  # pairs won, less those lost
_MAX_TRIES = 3  # a line whose removal never pays at validation is then left alone
_OTHERS_SHOWN = 0.8


class _Line(NamedTuple):
    component: str
    passage: tuple[str, ...]


async def sift(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
    artifact = item.artifact
    assert artifact is not None
    records = _added_lines(config, artifact, ctx.state().evidence)

    async def trial(branch: Context, line: _Line) -> int:
        others = [other for other in records if other != line]
        return await _wins(config, branch, artifact, line, others, records[line]["witnesses"])

    tested = _to_test(config, records)
    wins = dict(zip(tested, await ctx.map(trial, tested), strict=True))
    for line, won in wins.items():
        tries = _MAX_TRIES if won >= _PROVEN else records[line]["tries"] + 1
        records[line] = LineRecord(witnesses=records[line]["witnesses"], tries=tries)
    idle = [line for line in tested if wins[line] < _KEPT]
    return Work(
        artifact=_without(artifact, idle),
        data={"lines": {key_of(line.passage): record for line, record in records.items()}},
        reason=f"{len(idle)} of {len(tested)} tested lines did not fix their examples again",
    )


def _added_lines(
    config: PaperConfig, artifact: Artifact, evidence: LineEvidence
) -> dict[_Line, LineRecord]:
    """Return the lines that the search added. What the user wrote is never tested."""
    records = {}
    for name, text in artifact.items():
        given = {line.strip() for line in config.seed[name].split("\n")} - {""}
        for passage in passages(text.split("\n")):
            if given.isdisjoint(map(str.strip, passage)) and (found := evidence.about(passage)):
                records[_Line(name, passage)] = found
    return records


def _to_test(config: PaperConfig, records: Mapping[_Line, LineRecord]) -> list[_Line]:
    """Choose as many lines as the stage can pay for: the least tried, and of those the last."""
    tested, calls = [], config.sift_cost
    last_first = reversed(list(records))
    for line in sorted(last_first, key=lambda line: records[line]["tries"]):
        cost = 2 * (_FIRST_PAIRS * len(records[line]["witnesses"]) + _DECIDING_PAIRS)
        if records[line]["tries"] < _MAX_TRIES and cost <= calls:
            tested.append(line)
            calls -= cost
    return tested


async def _wins(
    config: PaperConfig,
    ctx: Context,
    artifact: Artifact,
    line: _Line,
    others: list[_Line],
    rows: list[int],
) -> int:
    async def pair(branch: Context, row: int) -> int:
        async def score(side: Context, variant: Artifact) -> float | None:
            return await scorer(config.task, variant, "train")(side, row)

        hidden = [other for other in others if branch.random.random() > _OTHERS_SHOWN]
        variants = _without(artifact, hidden), _without(artifact, [*hidden, line])
        present, absent = await branch.map(score, variants)
        if present is None or absent is None:
            return 0
        return (present > absent) - (present < absent)

    first = await ctx.map(pair, rows * _FIRST_PAIRS)
    wins, row = max((sum(first[at :: len(rows)]), row) for at, row in enumerate(rows))
    return wins + sum(await ctx.map(pair, [row] * _DECIDING_PAIRS)) if wins > 0 else wins


def _without(artifact: Artifact, lines: Collection[_Line]) -> Artifact:
    def rest(name: str) -> str:
        kept = (x for x in passages(artifact[name].split("\n")) if _Line(name, x) not in lines)
        return "\n".join(line for passage in kept for line in passage)

    return {**artifact, **{name: rest(name) for name in {line.component for line in lines}}}
