"""A run's result, for a person or a program."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

import attrs

from flashevolve.budget import Budget
from flashevolve.cli.held_out import HeldOut
from flashevolve.cli.terminal import count, duration, indented, score
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.values import Json

_Row = tuple[str, str]

_STOPS = {
    "max_metric_calls": ("the budget of metric calls is spent", " --max-metric-calls N"),
    "max_tokens": ("the budget of tokens is spent", " --max-tokens N"),
    "max_cost": ("the budget of money is spent", " --max-cost X"),
    "minutes": ("the time is up", " --minutes M"),
    "stalled": ("the search has stalled", ""),
    "paused": ("paused", ""),
    "cancelled": ("interrupted", ""),
    "error": ("an error", ""),
}


def as_json(result: Result, tested: HeldOut | None = None) -> dict[str, Json]:
    fields = attrs.asdict(result, recurse=False, filter=attrs.filters.exclude("pool"))
    return {
        **fields,
        "best": "\n\n".join(result.best.values()),
        "components": result.best,
        "run_dir": str(result.run_dir),
        "version": result.pool.version,
        "error": result.detail if result.stop_reason == "error" else None,
        "held_out": tested and attrs.asdict(tested),
    }


def as_text(result: Result, tested: HeldOut | None = None) -> str:
    is_seed = result.pool.best is result.pool.members[0]
    title = "Best prompt (still the seed):" if is_seed else "Best prompt:"
    rows = [*_scores(result, tested, is_seed), *_spending(result, tested), *_stop(result)]
    table = (f"{label:13}{text}" for label, text in [*rows, ("Run", result.run_dir)])
    return "\n".join([title, artifact_text(result.best), "", *table])


def _scores(result: Result, tested: HeldOut | None, is_seed: bool) -> Iterator[_Row]:
    scores = f"{score(result.best_score)}, seed {score(result.seed_score)}"
    yield "Validation", "not scored yet" if result.best_score is None else scores
    if tested:
        yield "Held out", _held_out(tested, is_seed)


def _spending(result: Result, tested: HeldOut | None) -> Iterator[_Row]:
    work = f"{count(result.proposals, 'proposal')} in {duration(result.seconds)}"
    yield "Spent", f"{amounts(result.metric_calls, result.tokens, result.cost)}, on {work}"
    if tested:
        yield (
            "",
            f"{amounts(tested.metric_calls, tested.tokens, tested.cost)}, on the held-out rows",
        )


def _stop(result: Result) -> Iterator[_Row]:
    if result.stop_reason:
        why, flag = _STOPS.get(result.stop_reason, (result.stop_reason, ""))
        yield "Stopped", f"{why}{result.detail and ': '}{result.detail}"
        if result.stop_reason != "finished":
            yield "Carry on", f"flashevolve resume {shlex.quote(str(result.run_dir))}{flag}"


def amounts(metric_calls: int, tokens: int, cost: float) -> str:
    money = f", cost {cost:.4g}" if cost else ""
    return f"{count(metric_calls, 'metric call')}, {count(tokens, 'token')}{money}"


def budget_text(budget: Budget) -> str:
    caps = [
        budget.metric_calls and f"{budget.metric_calls:,} metric calls",
        budget.tokens and f"{budget.tokens:,} tokens",
        budget.cost and f"a cost of {budget.cost:g}",
        budget.minutes and f"{budget.minutes:g} min",
    ]
    return " or ".join(cap for cap in caps if cap) or "none"


def artifact_text(artifact: Artifact) -> str:
    if len(artifact) == 1:
        return indented(*artifact.values())
    return "\n".join(f"  [{name}]\n{indented(text)}" for name, text in artifact.items())


def _held_out(tested: HeldOut, is_seed: bool) -> str:
    scores = f"{score(tested.best_score)}, seed {score(tested.seed_score)}, on {tested.rows} rows"
    if is_seed:
        return scores
    gain = tested.best_score - tested.seed_score
    noise = ", within noise" if abs(gain) <= tested.margin else ""
    return f"{scores}: {gain:+.3f} +/- {tested.margin:.3f}{noise}"
