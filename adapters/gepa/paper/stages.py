"""Defines the stages of GEPA as published: roll out a parent, reflect, screen and validate.

Under speculation, a stage hands on once enough of its rows have finished.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from flashevolve._util.diagnostics import announce_unused
from flashevolve.adapters.gepa.paper.config import PaperConfig
from flashevolve.adapters.gepa.paper.edits import parts_of
from flashevolve.adapters.gepa.paper.state import (
    ToPropose,
    ToRollout,
    ToScreen,
    ToScreenMerge,
    ToTrim,
    ToValidate,
)
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Commit, Drop, Item, Outcome, Work
from flashevolve.metrics.scoring import warn_of_range
from flashevolve.pool import Artifact, Member, Pool
from flashevolve.rows.row import fenced
from flashevolve.scoring.scorecard import details_in, goal_of, member_data
from flashevolve.search.prompts import compact as compact_reflection
from flashevolve.search.prompts import examples
from flashevolve.tasks.reflection import ask, images_in
from flashevolve.tasks.replies import read_instruction
from flashevolve.tasks.task import AdapterTask, Trace, all_runs, records_of, runs
from flashevolve.usercode import in_process
from flashevolve.values import Json

_REFLECT = """\
An assistant follows this instruction:
{current}

It was tried on the cases below. Each shows what went in, what came out, and the feedback.

{cases}

Write a better instruction. Say what the task is and how its inputs look. From the feedback, take \
every fact about the domain and every tactic that would help on similar inputs, since the \
assistant will not see feedback later. Leave out what fits one case only. Keep the lines that \
still serve word for word, and give each new lesson a line of its own.

Answer with the whole new instruction in one fenced block."""

PLACEHOLDERS = ("<curr_param>", "<side_info>")

_LOOKS = 30  # at the partial scores, in the course of one validation


async def rollout(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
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


def is_worth_reflecting(config: PaperConfig, traces: Sequence[Trace]) -> bool:
    # A score above the perfect one shows that the metric has another scale.
    imperfect = any(trace["score"] != config.perfect_score for trace in traces)
    return imperfect or not config.skip_perfect


def _to_propose(item: Item, traces: Sequence[Trace]) -> Work:
    kept = {key: item.data[key] for key in ("parent", "components", "limit", "trim")}
    drawn = {row: at for at, row in enumerate(item.data["rows"]) if "mark" in item.data}
    ordered = sorted(traces, key=lambda trace: drawn.get(trace["row"], trace["row"]))
    return Work(data={**kept, "traces": ordered})


async def propose(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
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
                return config.requirements(ctx) + compact_reflection(*shown, item.id)
            return config.requirements(ctx) + _reflection(*shown, template)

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


def _reflection(current: str, records: Sequence[Json], limit: int, template: str | None) -> str:
    """Ask for a better instruction. A user's `template` has both `PLACEHOLDERS`."""
    titles = [f"Case {number}" for number in range(1, len(records) + 1)]
    room = limit - len(template or _REFLECT) - len(current)
    cases = examples(records, titles, room).removesuffix("\n")
    if template is None:
        return _REFLECT.format(current=fenced(current), cases=cases)
    fillings = dict(zip(PLACEHOLDERS, (current, cases), strict=True))
    return re.sub("|".join(PLACEHOLDERS), lambda found: fillings[found[0]], template)


async def _from_user(
    config: PaperConfig, ctx: Context, parent: Json, records: Json
) -> dict[str, str]:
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


async def screen(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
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
    failures = sum(score < config.perfect_score for score in before.values())
    onward = ToTrim(gain=total - bar, parent=parent, fixed=fixed, failures=failures)
    return Work(data=onward, reason=reason)


async def _scores(
    config: PaperConfig, ctx: Context, child: Artifact, before: dict[int, float]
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


async def _screen_merge(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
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


async def validate(config: PaperConfig, ctx: Context, item: Item) -> Outcome:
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


def _rows(config: PaperConfig, ctx: Context, pool: Pool) -> tuple[list[int], list[int]]:
    """Shuffle the rows, and split those that tell candidates apart from those that do not."""
    size = len(config.task.val)
    rows = ctx.random.sample(range(size), size)
    settled = config.reordering.settled(pool, config.perfect_score) if config.reordering else ()
    return [row for row in rows if row not in settled], [row for row in rows if row in settled]


def commit(config: PaperConfig, traces: Iterable[Trace]) -> Commit:
    ordered = sorted(traces, key=lambda trace: trace["row"])
    objectives = [[trace["row"], trace["objectives"]] for trace in ordered if "objectives" in trace]
    if not objectives and config.frontier in ("objective", "cartesian"):
        raise StageFailed(
            f"frontier_type={config.frontier!r} needs objective_scores, and the adapter or "
            "evaluator gave none. Return them in a new run, or leave frontier_type out.",
            fatal=True,
        )
    data = member_data(goal_of(config.task), details_in(config.task, "val", ordered))
    data |= {"objectives": objectives} if objectives else {}
    return Commit({trace["row"]: trace["score"] for trace in ordered}, data or None)
