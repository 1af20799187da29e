"""`--dry-run`: shows what a job would do and estimates what it would take, with no model called."""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from flashevolve import data
from flashevolve._util.text import clip, count, count_tokens, money
from flashevolve.algorithm import Brief, Effort, algorithm_of
from flashevolve.backend import Message
from flashevolve.budget import Budget, CallPrice, Outside, Usage, held_out_reserve
from flashevolve.cli import summary
from flashevolve.cli.command import Answer
from flashevolve.cli.inputs import column_flags
from flashevolve.cli.terminal import content_text, indented
from flashevolve.errors import ConfigError, ModelUnavailable, RunFailed
from flashevolve.history.result_format import RunInfo
from flashevolve.models.gate import NO_TOOLS
from flashevolve.models.model import connect
from flashevolve.models.usage import price_of
from flashevolve.rows.cells import as_text
from flashevolve.rows.row import Row
from flashevolve.rows.tools import tools_of
from flashevolve.runtime import host
from flashevolve.runtime.job import Job
from flashevolve.runtime.startup import beginning
from flashevolve.scoring import teacher
from flashevolve.values import Json
from flashevolve.workflow import Plan, Workflow

# What an estimate assumes, in tokens. docs/reference/commands.md states the length of a reply.
_PROMPT_GROWTH, _REPLY, _RUBRIC = 200, 100, 400
_REFLECTION = (1500, 400)  # tokens in and out


@attrs.frozen
class Estimate:
    """The proposals that a budget buys: `low` if each takes its most, and `high` if its least.

    The counts are None where only time limits the run. `basis` says how they were reached.
    """

    proposals: int | None
    low: int | None
    high: int | None
    basis: str


def estimate(job: Job, rows: Sequence[Row]) -> Estimate:
    plan, call = Plan(job.workflow), _metric_call(job, rows)
    seed, effort = plan.validation.cost, algorithm_of(job.notes).effort(job.workflow)
    likely, low, high = (
        _affordable(job, seed, calls, call, effort)
        for calls in (effort.likely, effort.most, effort.least)
    )
    basis = f"The seed takes {seed:,} metric calls. {effort.basis}"
    if job.budget.tokens or job.budget.cost:
        basis += f" A call is put at {call[0]:,} tokens, and a reflection {sum(_REFLECTION):,}."
    if job.budget.minutes:
        basis += " How many fit in the time depends on the model's speed."
    return Estimate(likely, low, high, basis)


def require_tools(job: Job, rows: Sequence[Row]) -> None:
    """Refuse a model that could not be sent the rows' tools."""
    for role in job.models.keys() & {"task", "baseline"} if any(map(tools_of, rows)) else ():
        if not getattr(connect(job.models[role]), "takes_tools", False):
            raise ConfigError(f"{job.models[role].source}: {NO_TOOLS}.")


def whole_budget(job: Job) -> Budget:
    """Return the caps on a job together with its folds."""
    folds = len(RunInfo.of(job.notes).folds)
    return job.budget.scaled(folds) if folds else job.budget


def held_out_cost(job: Job) -> str:
    """State what held-out scoring will add, as the end of a sentence about the budget."""
    if folds := RunInfo.of(job.notes).folds:
        searches = f", shared by the search and its {len(folds)} folds"
        calls = 2 * sum(map(len, folds))
        scores = f", then up to {calls:,} more calls for the folds' scores"
        return searches if job.budget.caps_usage else searches + scores
    if not (rows := RunInfo.of(job.notes).test):
        return ""
    if job.budget.caps_usage:
        return ", which covers the held-out score too"
    many = algorithm_of(job.notes).has_finalists
    calls = len(rows) * (1 if many else 2)
    what = f"{calls:,} held-out examples for each finalist"
    what = what if many else f"up to {calls:,} more calls for the held-out score"
    if "task" not in job.models or not all(
        isinstance(row, dict) and "input" in row for row in rows
    ):
        return f", then {what}"
    return f", then {what} ({usage(job, rows, calls)})"


def usage(job: Job, rows: Sequence[Row], calls: int) -> str:
    """Estimate in words the tokens and the cost of so many metric calls on these rows."""
    tokens, cost = _metric_call(job, rows)
    return _about(calls * tokens, calls * cost)


def _about(tokens: float, cost: float) -> str:
    price = f" and ${money(cost)}" if cost else ""
    return f"about {float(f'{tokens:.2g}'):,.0f} tokens{price}"


def _teachers_part(job: Job) -> teacher.TeacherEstimate | None:
    noted = job.notes.get("teacher_estimate")
    return teacher.TeacherEstimate(**noted) if noted else None


def _affordable(
    job: Job, seed: int, calls: float, call: tuple[int, float], effort: Effort
) -> int | None:
    price = Usage(*call)
    info, asked = RunInfo.of(job.notes), _teachers_part(job)
    taught = Usage(asked.tokens, asked.cost) * (1 / max(1, len(info.folds))) if asked else Usage()
    outside = Outside(len(info.test), taught)
    usage = job.budget.usage - taught
    usage -= held_out_reserve(job.budget.usage, outside, CallPrice(price, price))
    # Each cap, with what one metric call and one reflection take of it.
    caps = [
        (job.budget.metric_calls, 1.0, 0.0),
        (job.budget.tokens and usage.tokens, call[0], sum(_REFLECTION)),
        (job.budget.cost and usage.cost, call[1], _cost(job, "reflection", _REFLECTION)),
    ]
    counts = [
        (cap - seed * each) / (calls * each + effort.reflections * reflection)
        for cap, each, reflection in caps
        if cap and each + reflection
    ]
    counts += [] if effort.limit is None else [effort.limit]
    return max(0, round(min(counts))) if counts else None


def _metric_call(job: Job, rows: Sequence[Row]) -> tuple[int, float]:
    """Estimate the tokens and the cost of one metric call, its judge's included."""
    seed = sum(map(count_tokens, job.workflow.seed.values()))
    asked = math.ceil(statistics.fmean(map(_tokens_of, rows)))
    reply = min(_REPLY, job.models["task"].max_tokens or _REPLY)
    growth = algorithm_of(job.notes).effort(job.workflow).growth
    sent = round(growth * (seed + asked)) + _PROMPT_GROWTH
    tokens, cost = sent + reply, _cost(job, "task", (sent, reply))
    if "judge" in job.models:
        metric = getattr(getattr(job.workflow, "task", None), "metric", None)
        rubrics = len(metric.panel()) if isinstance(metric, data.Judge) else 1
        judging = rubrics * (asked + reply + _RUBRIC), rubrics * _REPLY
        return tokens + sum(judging), cost + _cost(job, "judge", judging)
    return tokens, cost


def _tokens_of(row: Row) -> int:
    earlier = (str(turn.get("content")) for turn in row.get("turns", ()))
    return count_tokens("".join([*earlier, str(row["input"]), *map(str, tools_of(row))]))


def _cost(job: Job, role: str, tokens: tuple[int, int]) -> float:
    price = price_of(job.models[role]) if role in job.models else None
    return (tokens[0] * price.input + tokens[1] * price.output) / 1e6 if price else 0.0


_LONGEST_TEXT, _WIDTH = 2_000, 86
_OTHER_ROLES = {"reflection": "to reflect", "judge": "to judge", "baseline": "to compare with"}


def of_search(job: Job, brief: Brief) -> Answer:
    """Preview a search, with its splits and the proposals that its budget buys."""
    dataset, expected = brief.dataset, estimate(job, brief.dataset.val)
    first_row = algorithm_of(job.notes).scoring(job.workflow, job.workflow.seed, dataset.val[:1])
    basis = [_proposals(expected), *textwrap.wrap(expected.basis, _WIDTH)]
    lines = [("Examples", split_sizes(dataset)), *summary.labelled("Proposals", basis)]
    answer = preview(job, dataset, brief.metric, first_row, lines)
    return answer._replace(fields={**answer.fields, "estimate": attrs.asdict(expected)})


def preview(
    job: Job,
    dataset: data.Dataset,
    metric: Any,
    first_row: Workflow,
    own_lines: Sequence[summary.Line],
) -> Answer:
    """Preview any job. `first_row` is a workflow that scores the first validation row alone."""
    # These refuse what a real run would before its first call, and reach nothing outside.
    for model in job.models.values():
        connect(model)
    beginning(job)
    row, (request, tools) = dataset.val[0], _request(first_row, job)
    scoring = data.describe_scoring(metric, row)
    fields = {
        "columns": {"inputs": dataset.inputs, "answer": dataset.answer, "guessed": dataset.guessed},
        "variables": dataset.variables,
        "splits": {"train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)},
        "metric": RunInfo.of(job.notes).metric,
        "scoring": scoring,
        "models": {role: str(model.source) for role, model in job.models.items()},
        "budget": attrs.asdict(whole_budget(job)),
        "folds": len(RunInfo.of(job.notes).folds),
        "request": request,
        **({"teacher": asked._asdict()} if (asked := _teachers_part(job)) else {}),
        **({"tools": tools} if tools else {}),
        "warnings": dataset.warnings,
        "error": None,
        "rows": dataset.rows,
    }
    paragraphs = [
        summary.table([*_plan_lines(job, dataset), *own_lines]),
        "\n".join(_request_lines(request, tools, row)),
        f"How its reply will be scored:\n{indented(clip(scoring, _LONGEST_TEXT))}",
        "Nothing was sent or written.",
    ]
    return Answer("\n\n".join(paragraphs), fields)


@contextlib.contextmanager
def no_bytecode() -> Iterator[None]:
    """Keep the import of a user's metric from leaving a __pycache__ beside it."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def split_sizes(dataset: data.Dataset) -> str:
    if dataset.is_whole:
        return f"all {len(dataset.val):,} are searched on"
    train, val, test = map(len, (dataset.train, dataset.val, dataset.test))
    if not train:
        return f"{val:,} to search on, {test:,} held out"
    return f"{train:,} training, {val:,} validation, {test:,} held out"


def _request(workflow: Workflow, job: Job) -> tuple[list[Message], list[Json]]:
    """Catch the workflow's own first request, with a model that then stops the run."""
    caught: list[Message] = []
    offered: list[Json] = []

    def catch(messages: list[Message], tools: Sequence[Json] = ()) -> str:
        if not caught:
            caught[:], offered[:] = messages, tools
        raise ModelUnavailable("this is a dry run")

    with contextlib.suppress(RunFailed):
        host.run(Job(workflow, dict.fromkeys(job.models, catch)))
    return caught, offered


def _plan_lines(job: Job, dataset: data.Dataset) -> Iterator[summary.Line]:
    yield "Columns", column_flags(dataset) + (" (guessed)" if dataset.guessed else "")
    if dataset.variables:
        yield "Variables", ", ".join(dataset.variables)
    yield "Metric", str(RunInfo.of(job.notes).metric)
    task = job.models["task"].source
    others = [
        f", with {model.source} {_OTHER_ROLES.get(role, f'as {role}')}"
        for role, model in job.models.items()
        if model.source != task or role == "judge"
    ]
    yield "Model", f"{task}{''.join(others)}"
    if asked := _teachers_part(job):
        text = f"{asked.model}, {count(asked.calls, 'call')}: {_about(asked.tokens, asked.cost)}"
        if asked.unasked:
            text += f". Its part of the budget leaves about {count(asked.unasked, 'row')} out"
        yield from summary.labelled("Teacher", textwrap.wrap(text, _WIDTH))
    budget = summary.budget_text(whole_budget(job)) + held_out_cost(job)
    yield from summary.labelled("Budget", textwrap.wrap(budget, _WIDTH))


def _proposals(expected: Estimate) -> str:
    if expected.proposals is None:
        return "unknown"
    if expected.low == expected.high:
        return f"about {expected.proposals:,}"
    return f"about {expected.proposals:,} (roughly {expected.low:,} to {expected.high:,})"


def _request_lines(request: list[Message], tools: Sequence[Json], row: data.Row) -> Iterator[str]:
    yield "One request:"
    for message in request:
        text = content_text(message["content"] or as_text(message.get("tool_calls")))
        yield f"  {message['role']}:\n{indented(clip(text, _LONGEST_TEXT))}"
    if tools:
        functions = (tool["function"] for tool in tools)
        text = "\n".join(f"{each['name']}: {each.get('description', '')}" for each in functions)
        yield f"  tools:\n{indented(clip(text, _LONGEST_TEXT))}"
    if row["answer"]:
        yield f"Its right answer:\n{indented(clip(row['answer'], _LONGEST_TEXT))}"
