"""About how many proposals a budget buys. docs/cli.md states the same assumptions."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import attrs

from flashevolve.data import Row
from flashevolve.job import Job
from flashevolve.workflow import Plan

_PASSING = 1 / 3  # of proposals, which get as far as validation
_CHARACTERS_PER_TOKEN = 4
_PROMPT_GROWTH, _REPLY = 200, 100
_REFLECTION = (1500, 400)  # tokens in and out


@attrs.frozen
class Estimate:
    """`proposals` is None where only time limits the run. `basis` says how it was reached."""

    proposals: int | None
    basis: str


def estimate(job: Job, rows: Sequence[Row]) -> Estimate:
    plan, budget = Plan(job.workflow), job.budget
    seed, calls = plan.validation.cost, _calls_per_proposal(plan)
    call = _call_tokens(job, rows)
    # Each cap, with what one metric call and one reflection take of it.
    caps = [
        (budget.metric_calls, 1.0, 0.0),
        (budget.tokens, sum(call), sum(_REFLECTION)),
        (budget.cost, _cost(job, "task", call), _cost(job, "reflection", _REFLECTION)),
    ]
    counts = [
        (cap - seed * each) / (calls * each + reflection)
        for cap, each, reflection in caps
        if cap and each + reflection
    ]
    basis = f"The seed takes {seed:,} metric calls, and a proposal about {calls:,}"
    if budget.tokens or budget.cost:
        basis += f", of {sum(call):,} tokens each, plus {sum(_REFLECTION):,} tokens of reflection"
    basis += ", if one in three passes its minibatch and goes on to validation."
    if budget.minutes:
        basis += " How many fit in the time depends on the model's speed."
    return Estimate(max(0, round(min(counts))) if counts else None, basis)


def _calls_per_proposal(plan: Plan) -> int:
    """Every proposal pays for the first two stages that cost anything: parent, then child."""
    costs = [stage.cost for stage in plan.line[:-1] if stage.cost]
    # A stage's cost is its most, and proposals that are gathered share one validation.
    sharing = math.sqrt(plan.validation.gather)
    later = sum(costs[2:]) / 2 + plan.validation.cost / sharing
    return max(1, round(sum(costs[:2]) + _PASSING * later))


def _call_tokens(job: Job, rows: Sequence[Row]) -> tuple[int, int]:
    seed = sum(map(len, job.workflow.seed.values()))
    characters = seed + statistics.fmean(len(row["input"]) for row in rows)
    reply = min(_REPLY, job.models["task"].max_tokens or _REPLY)
    return math.ceil(characters / _CHARACTERS_PER_TOKEN) + _PROMPT_GROWTH, reply


def _cost(job: Job, role: str, tokens: tuple[int, int]) -> float:
    sent, received = job.models[role].price or (0, 0)
    return (tokens[0] * sent + tokens[1] * received) / 1e6
