"""Scores the seed and the best candidate on a test set, after the run and outside its budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flashevolve.adapters.gepa.arguments import Arguments
from flashevolve.adapters.gepa.plan import plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.watching import watched
from flashevolve.pool import Artifact

_HOW_TO_EVALUATE = (
    "adapter", "models", "thread_safe", "max_threads", "executor", "raise_on_exception",
    "score_range",
)  # fmt: skip


def held_out_scores(given: Arguments, rows: Sequence[Any], result: GEPAResult) -> dict[str, Any]:
    """Return the means and the scores by row, under the keys of gepa's `metadata`."""
    seed = _scores(given, rows, result.candidates[0])
    best = _scores(given, rows, result.candidates[result.best_idx]) if result.best_idx else seed
    return {
        "baseline_test_score": sum(seed.values()) / len(rows),
        "baseline_test_scores": seed,
        "test_score": sum(best.values()) / len(rows),
        "test_scores": best,
    }


def _scores(given: Arguments, rows: Sequence[Any], candidate: Artifact) -> dict[str, float]:
    """Make a run whose budget is only enough to score its seed."""
    scoring = Arguments(
        candidate,
        rows,
        max_metric_calls=len(rows),
        custom_candidate_proposer=lambda *_: {},
        track_best_outputs=False,
        **{name: getattr(given, name) for name in _HOW_TO_EVALUATE},
    )
    named: dict[str, float] = {}
    for index, score in watched(plan(scoring)).val_subscores[0].items():
        row = rows[index]
        own = row.get("id") if isinstance(row, Mapping) else getattr(row, "id", None)
        named[f"test_{index}" if own is None or str(own) in named else str(own)] = score
    return named
