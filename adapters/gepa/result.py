"""The result of `optimize`, under the gepa package's names."""

from __future__ import annotations

from typing import Any

import attrs

from flashevolve.result import Result

from . import pareto


@attrs.frozen(kw_only=True)
class GEPAResult:
    """The fully scored candidates in the order that they joined the pool; the seed is 0.

    `run` has what gepa's result lacks, such as `stop_reason`, `proposals` and `tokens`. If the run
    stopped before the seed was scored, the seed is the only candidate, with a score of NaN.
    """

    candidates: list[dict[str, str]]
    parents: list[list[int | None]]
    val_aggregate_scores: list[float]
    val_subscores: list[dict[int, float]] = attrs.field(repr=False)
    per_val_instance_best_candidates: dict[int, set[int]] = attrs.field(repr=False)
    discovery_eval_counts: list[int]
    best_idx: int
    total_metric_calls: int
    num_full_val_evals: int
    run_dir: str | None
    seed: int
    run: Result = attrs.field(repr=False)

    @property
    def best_candidate(self) -> dict[str, str]:
        return self.candidates[self.best_idx]

    @property
    def num_candidates(self) -> int:
        return len(self.candidates)

    @property
    def num_val_instances(self) -> int:
        return len(self.per_val_instance_best_candidates)

    def to_dict(self) -> dict[str, Any]:
        """Everything but `run`, as plain data."""
        fields = attrs.asdict(self, recurse=False)
        del fields["run"]
        fronts = {row: sorted(best) for row, best in self.per_val_instance_best_candidates.items()}
        return {**fields, "per_val_instance_best_candidates": fronts}


def gepa_result(run: Result, seed: int) -> GEPAResult:
    pool = run.pool
    members = pool.confirmed or pool.members[:1]
    index = {member.serial: number for number, member in enumerate(members)}

    def scored_parents(serial: int) -> list[int | None]:
        """A parent that is still provisional, or was retracted, gives way to its own."""
        found = ([index[p]] if p in index else scored_parents(p) for p in pool[serial].parents)
        return list(dict.fromkeys(parent for parents in found for parent in parents)) or [None]

    return GEPAResult(
        candidates=[dict(member.artifact) for member in members],
        parents=[scored_parents(member.serial) for member in members],
        val_aggregate_scores=[float("nan") if m.provisional else m.mean for m in members],
        val_subscores=[dict(member.scores) for member in members],
        per_val_instance_best_candidates={
            row: {index[serial] for serial in front}
            for row, front in pareto.fronts(pool.confirmed).items()
        },
        discovery_eval_counts=[member.calls_before for member in members],
        best_idx=index[pool.best.serial],
        total_metric_calls=run.metric_calls,
        num_full_val_evals=len(pool.confirmed),
        run_dir=None if run.run_dir is None else str(run.run_dir),
        seed=seed,
        run=run,
    )
