"""A run's result, for a person or a program."""

from __future__ import annotations

import shlex

import attrs

from flashevolve.cli.held_out import HeldOut
from flashevolve.cli.terminal import duration, indented, score
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.values import Json

_STOPS = {
    "max_metric_calls": ("the budget of metric calls is spent", " --max-metric-calls N"),
    "max_tokens": ("the budget of tokens is spent", " --max-tokens N"),
    "max_cost": ("the budget of money is spent", " --max-cost X"),
    "minutes": ("the time is up", " --minutes M"),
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
    lines = [
        "Best prompt (still the seed):" if is_seed else "Best prompt:",
        artifact_text(result.best),
        "",
        f"Validation   {score(result.best_score)}, seed {score(result.seed_score)}",
    ]
    if tested:
        lines.append(f"Held out     {_held_out(tested, is_seed)}")
    money = f", cost {result.cost:.4g}" if result.cost else ""
    lines.append(
        f"Spent        {result.metric_calls:,} metric calls, {result.tokens:,} tokens{money}, "
        f"{duration(result.seconds)}, on {result.proposals:,} proposals"
    )
    if tested:
        money = f", cost {tested.cost:.4g}" if tested.cost else ""
        lines.append(f"             and {tested.metric_calls:,} held-out calls{money}")
    folder = shlex.quote(str(result.run_dir))
    if result.stop_reason:
        why, flag = _STOPS.get(result.stop_reason, (result.stop_reason, ""))
        lines.append(f"Stopped      {why}{result.detail and ': '}{result.detail}")
        lines.append(f"Carry on     flashevolve resume {folder}{flag}")
    return "\n".join([*lines, f"Run          {result.run_dir}"])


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
