"""Scores a reply with any kind of metric: a built-in one, a judge, or the user's function."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flashevolve._util.diagnostics import announce, announce_unused
from flashevolve._util.markup import without_reasoning
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.metrics import judge
from flashevolve.metrics.base import PureMetric, Scaled, bad_score, is_score, parts_of, to_unit
from flashevolve.metrics.goal import Detail, Goal
from flashevolve.metrics.json_replies import NO_JSON, parsed
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.text import Label
from flashevolve.models.model import Model
from flashevolve.rows.dataset import as_given
from flashevolve.rows.table import listing
from flashevolve.rows.tools import written
from flashevolve.usercode import awaited
from flashevolve.values import Json


class Verdict(NamedTuple):
    """A reply's score, the feedback on it, and any scores by objective.

    The score is None if a judge gave no verdict.
    """

    score: float | None
    feedback: str
    objectives: Mapping[str, float] | None = None


class Answer(str):
    """A reply as a user's metric gets it. `with_reasoning` is all that the model wrote.

    `tool_calls` has each call's `name` and `arguments`. If there are any, the text is their JSON.
    """

    with_reasoning: str
    tool_calls: Sequence[Json] = ()


def text_of(reply: Reply) -> str:
    """Return a reply as it is scored and shown."""
    if not reply.tool_calls:
        return reply.text
    calls = [{"name": x.name, "arguments": _arguments(x.arguments)} for x in reply.tool_calls]
    answer = Answer(written(calls))
    answer.tool_calls = calls
    return answer


def _arguments(text: str) -> Json:
    return text if (value := parsed(text)) is NO_JSON else value


def is_pure(metric: object) -> bool:
    """Say whether a stage may call this metric itself, with no record."""
    return isinstance(metric, PureMetric)


async def score(ctx: Context, metric: Any, row: Json, text: str, name: str = "") -> Verdict:
    """Score a reply from a stage. `name` names the row in messages."""
    if isinstance(metric, PureMetric):
        return Verdict(*metric(row, text))
    if isinstance(metric, Judge):
        name = name or _named(row)
        answer = without_reasoning(text)
        grades = [await judge.graded(ctx, each, row, answer, name) for each in metric.panel()]
        return Verdict(*metric.combined(grades))
    return Verdict(*await ctx.call(functools.partial(call_user_metric, metric, row, name), text))


def score_blocking(metric: Any, row: Json, text: str) -> Verdict:
    """Score a reply from inside user code."""
    if isinstance(metric, PureMetric):
        return Verdict(*metric(row, text))
    if isinstance(metric, Judge):
        answer = without_reasoning(text)
        grades = [judge.graded_blocking(each, row, answer, _named(row)) for each in metric.panel()]
        return Verdict(*metric.combined(grades))
    return Verdict(*awaited(call_user_metric(metric, row, "", text)))


def detail_of(
    metric: object,
    row: Json,
    reply: str,
    score: float,
    objectives: Mapping[str, float] | None = None,
) -> Detail:
    """Return what a scored reply adds to the metric's named scores."""
    if isinstance(metric, Label):
        return Detail(label=metric.confusion(row, reply, is_right=score == 1))
    return Detail(objectives=objectives) if objectives else Detail()


def call_user_metric(metric: Any, row: Any, name: str, text: str) -> Any:
    """Call the user's function with the reply's answer, and check what it returns.

    The result is a verdict's fields, or an awaitable of them if the function gave an awaitable.
    """
    answer = Answer(without_reasoning(text))
    answer.with_reasoning, answer.tool_calls = text, getattr(text, "tool_calls", ())
    given = (metric.function if isinstance(metric, Scaled) else metric)(as_given(row), answer)
    if not hasattr(given, "__await__"):
        return _checked(metric, row, name, given)

    async def when_done() -> tuple[Any, ...]:
        return _checked(metric, row, name, await given)

    return when_done()


def _checked(metric: Any, row: Any, name: str, given: Any) -> tuple[Any, ...]:
    def number(value: Any) -> float:
        if not is_score(value):
            raise bad_score(value, f"{name} ({_shown(row)})" if name else _named(row))
        return float(value)

    goal = Goal.of(metric)
    raw, feedback, named = _with_goal(goal, given)
    value, objectives = number(raw), {key: number(each) for key, each in named.items()}
    if feedback is None:
        expected = f" The expected answer is: {row['answer']}" if row.get("answer") else ""
        scale = f", where {metric.best:g} is best" if isinstance(metric, Scaled) else ""
        feedback = f"This reply scored {value:g}{scale}.{expected}"
    if notes := goal.unmet_by(objectives):
        feedback = " ".join([str(feedback), *notes])
    if isinstance(metric, Scaled):
        if not min(metric.worst, metric.best) <= value <= max(metric.worst, metric.best):
            _warn_of_clamping(metric.worst, metric.best)
        value = to_unit(value, metric.worst, metric.best)
    return (value, str(feedback), objectives) if objectives else (value, str(feedback))


def _with_goal(goal: Goal, given: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Return the goal's score, the feedback, and every score that the metric gave by name."""
    raw, feedback, objectives = parts_of(given)
    named = dict(objectives) if isinstance(objectives, Mapping) else {}
    if isinstance(mapping := raw if isinstance(raw, Mapping) else given, Mapping):
        feedback = mapping.get("feedback") if feedback is None else feedback
        named |= {key: each for key, each in mapping.items() if key != "score" and is_score(each)}
    named = {str(key): each for key, each in named.items()}
    fault = None
    if missing := [name for name in (goal.name, *goal.floors) if name and name not in named]:
        fault = f"and no finite {missing[0]!r}. Correct the name, or mend the metric"
    elif goal.name:
        raw = named[goal.name]
    elif isinstance(raw, Mapping) and named:
        if len(free := [name for name in named if name not in goal.floors]) == 1:
            return named[free[0]], feedback, named
        fault = "so name the one to raise with --goal NAME, or Scaled(metric, 0, 1, goal=NAME)"
    if fault:
        scores = f"the scores {listing(named)}" if named else "no named scores"
        raise StageFailed(f"the metric returned {scores}, {fault}.", fatal=True)
    return raw, feedback, named


def _named(row: Json) -> str:
    return f"the row {_shown(row)}"


def _shown(row: Json) -> str:
    return reprlib.repr(row.get("input", row))


@functools.cache  # so that it is said once
def _warn_of_clamping(worst: float, best: float) -> None:
    announce(
        f"the metric gave a score outside its declared range, {worst:g} to {best:g}. Such scores "
        "count as the nearer end. If the range is wrong, start again with another."
    )


def warn_of_range(scores: Iterable[float], perfect_score: float | None = 1.0) -> None:
    """Warn if the seed's scores pass the perfect one, since nothing is learnt from such rows."""
    seen = list(scores)
    if seen and perfect_score is not None and max(seen) > perfect_score:
        announce_unused(
            f"the metric's scores run from {min(seen):g} to {max(seen):g}, but {perfect_score:g} "
            "counts as perfect, so there will be little or nothing to learn from. Declare the "
            "worst and best scores with --score-range WORST BEST, or in Python with "
            "flashevolve.data.Scaled(metric, worst, best), or gepa's score_range=(worst, best)."
        )


def judge_models(metric: object, *, default: Any = None) -> dict[str, Any]:
    """Return the model that a job needs for this metric, by role: a judge's, or none."""
    model = metric.model if isinstance(metric, Judge) else None
    if not isinstance(metric, Judge) or (model := model or default) is None:
        return {}
    return {judge.ROLE: model if isinstance(model, Model) else Model(model)}
