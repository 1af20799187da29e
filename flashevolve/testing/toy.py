"""Builds a small job with no model. The prompt is a list of rules, each of which solves a row."""

from __future__ import annotations

import random
from collections.abc import Sequence

import attrs

from flashevolve.backend import Message
from flashevolve.budget import Budget
from flashevolve.context import Context
from flashevolve.items import Commit, Drop, Item, Outcome, Work
from flashevolve.models.model import Model
from flashevolve.policy import StalenessPolicy
from flashevolve.runtime.job import Job
from flashevolve.workflow import AdmissionContext, Stage, Workflow

_ROWS = 8


def toy_job(staleness: StalenessPolicy | None = None, *, metric_calls: int = 120) -> Job:
    """Make a job for `simulate`, with stale items, and members that are published and retracted."""
    workflow = Toy(seed={"prompt": "Answer."}, staleness=staleness, max_live=6)
    return Job(workflow, {"model": Model(_model)}, budget=Budget(metric_calls=metric_calls))


@attrs.frozen(kw_only=True)
class Toy(Workflow):
    def stages(self) -> Sequence[Stage]:
        # Proposing costs a metric call, so that the budget ends a run that validates nothing.
        return [
            Stage(propose, name="propose", workers=3, cost=1),
            Stage(validate, name="validate", cost=_ROWS),
        ]

    def repair_stage(self) -> Stage:
        return Stage(repair, name="repair")

    def admit(self, state: None, opening: AdmissionContext) -> Work:
        head = opening.pool.head
        return Work(parents=[head.serial], data=head.artifact["prompt"])


async def propose(ctx: Context, item: Item) -> Outcome:
    request = f"{item.data}\nimprove {ctx.random.getrandbits(32)}"
    return Work(artifact={"prompt": (await ctx.complete("model", request, metric_call=True)).text})


async def validate(ctx: Context, item: Item) -> Outcome:
    async def score(branch: Context, row: int) -> float:
        reply = await branch.complete("model", f"{_prompt(item)}\nsolve {row}", metric_call=True)
        return float(reply.text == "right")

    scores: dict[int, float] = {}
    async with ctx.fan_out(score, range(_ROWS)) as results:
        async for row, result in results:
            scores[row] = result
            if len(scores) == _ROWS // 2 and any(scores.values()):
                ctx.publish(scores)
    if item.parents and sum(scores.values()) / _ROWS < ctx.pool().best.mean:
        return Drop("it scores under the best member")
    return Commit(scores)


async def repair(ctx: Context, item: Item) -> Outcome:
    head = ctx.pool().head
    request = "\n".join([head.artifact["prompt"], *map(_prompt, item.sources), "combine"])
    reply = await ctx.complete("model", request)
    return Work(artifact={"prompt": reply.text}, parents=[head.serial])


def _prompt(item: Item) -> str:
    assert item.artifact is not None
    return item.artifact["prompt"]


def _model(messages: Sequence[Message]) -> str:
    *lines, order = messages[-1]["content"].split("\n")
    verb, _, argument = order.partition(" ")
    if verb == "solve":
        return "right" if f"rule {argument}" in lines else "wrong"
    if verb == "improve":
        rng = random.Random(argument)
        lines = [line for line in lines if rng.random() < 0.75]
        lines += [f"rule {rng.randrange(_ROWS)}", f"note {argument}"]
    return "\n".join(dict.fromkeys(lines))
