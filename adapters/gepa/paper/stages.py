"""Defines the stages of the paper's search.

A reflection mixes lessons with filler, and screening cannot tell them apart. When many proposals
are folded into one candidate the filler adds up. So each new line is tried alone, on the rows
that the child fixed, and the fewest lines that fix them again go on.

Once the easy lessons are learnt, most rows that a proposal seems to fix were fixed by chance, and
filler outweighs the few real lessons. A validation cannot single out one line, but the rows that
the line once fixed can: a real lesson fixes them again, whatever else the instruction says. So
each line is tried in and out on those rows, among varying subsets of the other lines.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from flashevolve._util.diagnostics import announce_unused
from flashevolve.adapters.gepa import prompts
from flashevolve.adapters.gepa.paper.config import TRIM_PARTS, TRIM_ROWS, Config
from flashevolve.adapters.gepa.paper.edits import Change, Edit, passages, patch
from flashevolve.adapters.gepa.paper.state import (
    Evidence,
    LineRecord,
    ToPropose,
    ToRollout,
    ToScreen,
    ToScreenMerge,
    ToTrim,
    ToValidate,
    key_of,
)
from flashevolve.context import Context
from flashevolve.errors import RequestRefused, StageFailed
from flashevolve.items import Commit, Drop, Item, Outcome, Work
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.search.prompts import compact as compact_reflection
from flashevolve.tasks import replies
from flashevolve.tasks.reflection import ask, images_in
from flashevolve.tasks.replies import read_instruction, read_repair
from flashevolve.tasks.task import AdapterTask, Trace, all_runs, records_of, runs, scorer
from flashevolve.usercode.executor import in_process
from flashevolve.values import Json

# Keeps only those of a child's new lines which fix a training row.


def parts_of(parent: Artifact, child: Artifact) -> list[tuple[str, list[Change]]]:
    """Split the additions to one edited component into a few parts. A rewrite has none.

    A line that is merely missing is taken for a slip, unless no part works without its removal.
    """
    changed = [name for name in parent if child[name] != parent[name]]
    if len(changed) != 1 or (edit := Edit(parent[changed[0]], child[changed[0]])).is_rewrite:
        return []
    gains = [change for change in edit.changes if change.added]
    size = math.ceil(len(gains) / TRIM_PARTS) or 1
    return [(changed[0], gains[start : start + size]) for start in range(0, len(gains), size)]


async def trim(config: Config, ctx: Context, item: Item) -> Outcome:
    assert item.artifact is not None
    given: ToTrim = item.data
    parent, before = given["parent"], dict(given["fixed"][:TRIM_ROWS])
    parts = parts_of(parent, item.artifact)
    trials = [(part, row) for part in range(len(parts)) for row in before]
    fixes: dict[int, set[int]] = {part: set() for part in range(len(parts))}

    def with_parts(chosen: Sequence[int]) -> Artifact:
        name, changes = parts[0][0], (change for part in chosen for change in parts[part][1])
        return {**parent, name: patch(parent[name], changes)}

    async def improves(branch: Context, trial: tuple[int, int]) -> bool:
        part, row = trial
        score = await scorer(config.task, with_parts([part]), "train")(branch, row)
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
        return Work(artifact=with_parts(kept), data=data, stage=stage, reason=reason)
    # One row fixed among several misses, and never again, is most likely luck.
    if len(before) >= min(2, given["misses"]):
        return Work(data=data, stage=stage, reason="its changes work only together")
    return Drop("none of its additions fixes an example by itself")


def _cover(fixes: Mapping[int, set[int]]) -> list[int]:
    """Choose greedily the fewest parts that between them fix every row that any does."""
    kept, open_rows = [], set().union(*fixes.values())
    while open_rows:
        kept.append(max(fixes, key=lambda part: len(fixes[part] & open_rows)))
        open_rows -= fixes[kept[-1]]
    return sorted(kept)


# Makes a child in three stages: roll out the parent, reflect, and screen the result.


async def rollout(config: Config, ctx: Context, item: Item) -> Outcome:
    """Run the parent on the minibatch. Under speculation, late traces serve later ones."""
    data: ToRollout = item.data
    parent, rows, traces = data["parent"], data["rows"], data["traces"]
    total, sent = len(traces) + len(rows), False
    needed = config.enough(total)
    names = list(parent) if config.reuse_rollouts else data["components"]
    async with runs(ctx, config.task, parent, "train", rows, records_for=names) as results:
        async for _, trace in results:
            traces.append(trace)
            if not sent and needed <= len(traces) < total and is_worth_reflecting(config, traces):
                ctx.send(_to_propose(item, traces))
                traces, sent = [], True
    if sent:
        return Work(data={"traces": traces, "late": True})
    if not traces:
        return Drop("the judge gave no verdict on any row")
    return (
        _to_propose(item, traces)
        if is_worth_reflecting(config, traces)
        else Drop("every score is perfect")
    )


def is_worth_reflecting(config: Config, traces: Sequence[Trace]) -> bool:
    # A score above the perfect one shows that the metric has another scale.
    imperfect = any(trace["score"] != config.perfect_score for trace in traces)
    return imperfect or not config.skip_perfect


def _to_propose(item: Item, traces: Sequence[Trace]) -> Work:
    kept = {key: item.data[key] for key in ("parent", "components", "limit", "trim")}
    drawn = {row: at for at, row in enumerate(item.data["rows"]) if "mark" in item.data}
    ordered = sorted(traces, key=lambda trace: drawn.get(trace["row"], trace["row"]))
    return Work(data={**kept, "traces": ordered})


async def propose(config: Config, ctx: Context, item: Item) -> Outcome:
    """Have the reflection model, or the user's own code, rewrite the chosen components."""
    data: ToPropose = item.data
    if "late" in data:  # the reducer has seen them
        return Drop("handed on early; the late traces are kept for later minibatches")
    parent, traces = data["parent"], data["traces"]
    if not (records := records_by_component(data)):
        if errors := [trace["error"] for trace in traces if "error" in trace]:
            raise StageFailed(f"make_reflective_dataset raised {errors[0]}")
        return Drop("the adapter gave no records to reflect on")
    scores = [(trace["row"], trace["score"]) for trace in traces]
    onward = ToScreen(parent=parent, scores=scores, trim=data["trim"])
    images = images_in(traces)
    if config.has_proposer:
        if images:
            announce_unused("images reach only the reflection model; a proposer gets text for each")
        texts = await _from_user(config, ctx, parent, records)
        return Work(artifact={**parent, **texts}, data=onward)

    async def reflect(branch: Context, name: str) -> tuple[str, int | None]:
        def prompt(limit: int) -> str:
            shown = parent[name], records[name], limit
            if compact:
                return config.requirements + compact_reflection(*shown, item.id)
            return config.requirements + prompts.reflection(*shown, template)

        template = (config.templates or {}).get(name)
        compact = config.compact and template is None
        reply, limit = await ask(
            branch, prompt, data["limit"], compact=compact, images=images, component=name
        )
        text = read_instruction(reply, compact=compact, parent=parent[name])
        return parent[name] if text == parent[name].strip() else text, limit

    answers = await ctx.map(reflect, records)
    texts = {name: text for name, (text, _) in zip(records, answers, strict=True)}
    if limits := [limit for _, limit in answers if limit is not None]:
        onward["limit"] = min(limits)
    return Work(artifact={**parent, **texts}, data=onward)


async def _from_user(config: Config, ctx: Context, parent: Json, records: Json) -> dict[str, str]:
    task, arguments = config.task, (parent, records, list(records))
    if config.proposer is not None:
        texts, exchanges = await ctx.call(in_process(config.proposer), *arguments)
        for exchange in exchanges:
            ctx.add_detail(**exchange)
    else:
        assert isinstance(task, AdapterTask)
        texts = await ctx.call(task.program.propose, *arguments)
    if not isinstance(texts, dict) or not texts.keys() <= parent.keys():
        raise StageFailed(f"a proposer must return text by component, not {texts!r}")
    return texts


def records_by_component(data: ToPropose) -> dict[str, list[Json]]:
    """Return the records of each chosen component that has any."""
    records = {name: records_of(data["traces"], name) for name in data["components"]}
    return {name: found for name, found in records.items() if found}


async def screen(config: Config, ctx: Context, item: Item) -> Outcome:
    """Pass on a child that beats its parent on their minibatch, or a merge that ties."""
    if "ancestor" in item.data:
        return await _screen_merge(config, ctx, item)
    assert item.artifact is not None
    if objection := config.objection(item.artifact):
        return Drop(f"refused, as {objection}")
    data: ToScreen = item.data
    parent, before = data["parent"], dict(data["scores"])
    after = await _scores(config, ctx, item.artifact, before)
    total, bar = math.fsum(after.values()), math.fsum(before[row] for row in after)
    reason = f"scored {total:g} on {len(after)} training rows, and its parent {bar:g}"
    if total < bar or (total == bar and not (after and config.accept_ties)):
        return Drop(reason)
    if not (data["trim"] and parts_of(parent, item.artifact)):
        return Work(stage="validate", data=ToValidate(gain=total - bar), reason=reason)
    fixed = [(row, before[row]) for row in after if after[row] > before[row]]
    misses = sum(score < config.perfect_score for score in before.values())
    onward = ToTrim(gain=total - bar, parent=parent, fixed=fixed, misses=misses)
    return Work(data=onward, reason=reason)


async def _scores(
    config: Config, ctx: Context, child: Artifact, before: dict[int, float]
) -> dict[int, float]:
    """Score a child on the minibatch, under speculation only until the outcome is clear."""
    rows, after = list(before), dict[int, float]()
    async with runs(ctx, config.task, child, "train", rows) as results:
        async for index, trace in results:
            after[rows[index]] = trace["score"]
            gain = math.fsum(after[row] - before[row] for row in after)
            within_reach = math.fsum(after.get(r, config.perfect_score) - before[r] for r in rows)
            ahead = gain > 0 and len(after) >= config.enough(len(rows))
            bounded = max(*before.values(), *after.values()) <= config.perfect_score
            if ahead or (config.speculation and bounded and within_reach <= 0):
                break
    return after


async def _screen_merge(config: Config, ctx: Context, item: Item) -> Outcome:
    assert item.artifact is not None
    data: ToScreenMerge = item.data
    traces = await all_runs(ctx, config.task, item.artifact, "val", data["rows"])
    if len(traces) < len(data["rows"]):
        return Drop("the judge gave no verdict on one of the merge's rows")
    total, bar = math.fsum(trace["score"] for trace in traces), data["bar"]
    reason = f"the merge scored {total:g}, and its better parent {bar:g}"
    if total < bar:
        return Drop(reason)
    return Work(stage="validate", data=ToValidate(gain=total - bar), reason=reason)


# Carries stale proposals' lessons over to the current artifact.


async def repair(config: Config, ctx: Context, item: Item) -> Outcome:
    """Ask the model which edits to make, so that what it leaves unsaid is not lost."""
    pool = ctx.pool()
    sources = sorted(item.sources, key=lambda source: -source.data["gain"])
    base = _base(config, ctx, pool, sources)
    edits = {name: found for name in base.artifact if (found := _edits(pool, sources, name))}

    async def carry_over(branch: Context, name: str) -> replies.Repaired:
        def prompt(limit: int) -> str:
            wording = prompts.compact_repair if compact else prompts.repair
            return config.requirements + wording(base.artifact[name], edits[name], limit)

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


def _base(config: Config, ctx: Context, pool: Pool, sources: Sequence[Item]) -> Member:
    """Choose the head or, at times, a parent of another lineage, so that the front evolves."""
    line = _ancestry(pool, pool.head)
    others = [p for source in sources for p in source.parents if p in pool and p not in line]
    if others and ctx.random.random() < config.pareto_share:
        return pool[others[0]]
    return pool.head


def _edits(pool: Pool, sources: Sequence[Item], name: str) -> list[tuple[Edit, int]]:
    changes = (
        (Edit(pool[source.parents[0]].artifact[name], source.artifact[name]), source.version)
        for source in sources
        if source.artifact is not None
    )
    return [(edit, pool.version - version) for edit, version in changes if edit.changes]


def _apply(answer: replies.Repaired, current: str, edits: Sequence[Edit]) -> str:
    """Apply the model's answer to the current text. `edits` has the strongest first."""
    match answer:
        case replies.Reject():
            return current
        case replies.Edits():
            removals = [Change(removed=(line.strip(),)) for line in answer.remove]
            return patch(current, [*removals, *map(Change, passages(answer.add))])
        case replies.Rewrite() if not (copy := Edit(current, answer.text)).is_rewrite:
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


def _is_an_instruction(text: str, current: str, edits: Sequence[Edit]) -> bool:
    """Say whether a text has most words of a rewrite or of the current text, unlike a remark."""
    wholes = [current, *(edit.text for edit in edits if edit.is_rewrite)]
    said, *others = (set(re.findall(r"\w+", each.lower())) for each in (text, *wholes))
    return any(2 * len(said & words) >= len(words) for words in others)


def _ancestry(pool: Pool, member: Member) -> set[int]:
    line, unvisited = set(), [member.serial]
    while unvisited:
        if (serial := unvisited.pop()) not in line:
            line.add(serial)
            unvisited += pool[serial].parents
    return line


# Takes out lines which passed their first trial by luck.


_FIRST_PAIRS, _DECIDING_PAIRS = 2, 4  # on each row that it fixed, and then on the clearest
_KEPT, _PROVEN = 3, 5  # pairs won, less those lost
_MAX_TRIES = 3  # a line whose removal never pays at validation is then left in peace
_OTHERS_SHOWN = 0.8


class _Line(NamedTuple):
    component: str
    passage: tuple[str, ...]


async def sift(config: Config, ctx: Context, item: Item) -> Outcome:
    artifact = item.artifact
    assert artifact is not None
    records = _added_lines(config, artifact, ctx.state().evidence)

    async def trial(branch: Context, line: _Line) -> int:
        others = [other for other in records if other != line]
        return await _wins(config, branch, artifact, line, others, records[line]["witnesses"])

    doubted = _doubted(config, records)
    wins = dict(zip(doubted, await ctx.map(trial, doubted), strict=True))
    for line, won in wins.items():
        tries = _MAX_TRIES if won >= _PROVEN else records[line]["tries"] + 1
        records[line] = LineRecord(witnesses=records[line]["witnesses"], tries=tries)
    idle = [line for line in doubted if wins[line] < _KEPT]
    return Work(
        artifact=_without(artifact, idle),
        data={"lines": {key_of(line.passage): record for line, record in records.items()}},
        reason=f"{len(idle)} of {len(doubted)} lines in doubt did not fix their examples again",
    )


def _added_lines(config: Config, artifact: Artifact, evidence: Evidence) -> dict[_Line, LineRecord]:
    """Return the lines that the search added. What the user wrote is never in doubt."""
    records = {}
    for name, text in artifact.items():
        given = {line.strip() for line in config.seed[name].split("\n")} - {""}
        for passage in passages(text.split("\n")):
            if given.isdisjoint(map(str.strip, passage)) and (found := evidence.about(passage)):
                records[_Line(name, passage)] = found
    return records


def _doubted(config: Config, records: Mapping[_Line, LineRecord]) -> list[_Line]:
    """Choose as many lines as the stage can pay for: the least tried, and of those the last."""
    doubted, calls = [], config.sift_cost
    last_first = reversed(list(records))
    for line in sorted(last_first, key=lambda line: records[line]["tries"]):
        cost = 2 * (_FIRST_PAIRS * len(records[line]["witnesses"]) + _DECIDING_PAIRS)
        if records[line]["tries"] < _MAX_TRIES and cost <= calls:
            doubted.append(line)
            calls -= cost
    return doubted


async def _wins(
    config: Config,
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


# Scores a candidate on the validation set.


_LOOKS = 30  # at the partial scores, in the course of one validation


async def validate(config: Config, ctx: Context, item: Item) -> Outcome:
    """Commit the full scores, after publishing or giving up early if the policies say so."""
    size = len(config.task.val)
    informative, settled = _rows(config, ctx, ctx.pool())
    order = informative + settled
    # A merge is not published: if it were retracted, its child would pass for a merge.
    speculation = config.speculation if len(item.parents) < 2 else None
    prefix = speculation.prefix(order) if speculation else ()
    watched = bool(item.parents and (speculation or config.early_stop))
    scores: dict[int, float] = {}
    traces: list[Trace] = []
    cleared: Member | None = None  # whom it had to beat to be published

    assert item.artifact is not None
    if item.parents and (objection := config.objection(item.artifact)):  # a repair's or a merge's
        return Drop(f"refused, as {objection}")
    async with runs(ctx, config.task, item.artifact, "val", order) as results:
        async for index, trace in results:
            scores[order[index]] = trace["score"]
            traces.append(trace)
            if not watched or len(scores) % math.ceil(size / _LOOKS) or len(scores) == size:
                continue
            if (best := ctx.pool().best).provisional:
                continue
            if config.early_stop and config.early_stop.hopeless(
                informative, scores, best.scores, config.perfect_score
            ):
                return Drop(f"after {len(scores)} rows it would not beat member {best.serial}")
            partial = {row: scores[row] for row in prefix if row in scores}
            if speculation and not cleared and speculation.clears(partial, best.scores, size):
                ctx.publish(partial)
                cleared = best
    if not item.parents and config.skip_perfect:
        warn_of_range(scores.values(), config.perfect_score)
    mean = math.fsum(scores.values()) / len(scores)
    if cleared and mean < cleared.mean:
        return Drop(f"its full score of {mean:.3f} is under member {cleared.serial}'s")
    return commit(config, traces)


def _rows(config: Config, ctx: Context, pool: Pool) -> tuple[list[int], list[int]]:
    """Shuffle the rows, and split those that tell candidates apart from those that do not."""
    size = len(config.task.val)
    rows = ctx.random.sample(range(size), size)
    settled = config.reordering.settled(pool, config.perfect_score) if config.reordering else ()
    return [row for row in rows if row not in settled], [row for row in rows if row in settled]


def commit(config: Config, traces: Iterable[Trace]) -> Commit:
    ordered = sorted(traces, key=lambda trace: trace["row"])
    objectives = [[trace["row"], trace["objectives"]] for trace in ordered if "objectives" in trace]
    if not objectives and config.frontier in ("objective", "cartesian"):
        raise StageFailed(
            f"frontier_type={config.frontier!r} needs objective_scores, and the adapter or "
            "evaluator gave none. Return them in a new run, or leave frontier_type out.",
            fatal=True,
        )
    data = {"objectives": objectives} if objectives else None
    return Commit({trace["row"]: trace["score"] for trace in ordered}, data)
