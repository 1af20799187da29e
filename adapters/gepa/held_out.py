"""Scores the seed and the best candidate on a test set, and names the scores as gepa does."""

from __future__ import annotations

import contextvars
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from flashevolve._util.diagnostics import announce_unused
from flashevolve.adapters.gepa.plan import Plan
from flashevolve.adapters.gepa.result import GEPAResult
from flashevolve.adapters.gepa.user_adapter import CallingThread, current_caller, on_rows
from flashevolve.errors import RunFailed
from flashevolve.result import Result
from flashevolve.runtime.host import HostedRun, run_followed
from flashevolve.runtime.job import Job
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.scoring.held_out import run_scorings
from flashevolve.tasks.task import AdapterTask

_POLL_SECONDS = 0.05


def reserving(plan: Plan, rows: Sequence[Any]) -> Plan:
    """Return the plan with a part of its caps on tokens and cost kept for a test set."""
    notes = {"algorithm": "gepa", "test": _task(plan, rows).val}
    return attrs.evolve(plan, job=attrs.evolve(plan.job, notes=notes))


def held_out_scores(plan: Plan, rows: Sequence[Any], result: GEPAResult) -> dict[str, Any]:
    """Return the means and the scores by row, under the keys of gepa's `metadata`."""
    task, places = _task(plan, rows), dict.fromkeys([0, result.best_idx])
    workflows = [Evaluation(seed=result.candidates[place], task=task) for place in places]
    scorings = run_scorings(plan.job, result.run, workflows, _run_in_turn)
    seed, best = (scorings[place].pool.best.scores for place in (0, -1))
    if len(shared := sorted(seed.keys() & best.keys())) < len(rows):
        announce_unused(
            f"the budget paid for a random {len(shared):,} of the {len(rows):,} test rows"
        )
    names: dict[str, int] = {}
    for index in shared:
        row = rows[index]
        own = row.get("id") if isinstance(row, Mapping) else getattr(row, "id", None)
        names[f"test_{index}" if own is None or str(own) in names else str(own)] = index
    metadata: dict[str, Any] = {}
    for side, scores in (("baseline_test", seed), ("test", best)):
        by_name = metadata[f"{side}_scores"] = {name: scores[row] for name, row in names.items()}
        metadata[f"{side}_score"] = statistics.fmean(by_name.values()) if by_name else None
    return metadata


def _task(plan: Plan, rows: Sequence[Any]) -> AdapterTask:
    assert isinstance(plan.workflow.task, AdapterTask)
    return on_rows(plan.workflow.task, rows)


def _run_in_turn(jobs: list[Job]) -> list[Result]:
    return [contextvars.copy_context().run(_run, job) for job in jobs]


def _run(job: Job) -> Result:
    """Run a job, and in this thread any of the user's code that is not safe in others."""
    current_caller.set(caller := CallingThread(holding=False))

    def follow(hosted: HostedRun) -> None:
        try:
            for event in hosted.poll():
                if event is None and caller.wakeup.wait(_POLL_SECONDS):
                    caller.wakeup.clear()
                while caller.has_queued_call:
                    caller.run_queued_call()
        finally:
            caller.leave()

    try:
        return run_followed(job, follow)
    except RunFailed:
        if caller.raised is None:
            raise
    raise caller.raised
