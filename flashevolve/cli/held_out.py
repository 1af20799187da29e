"""Scores the seed and the winner on rows that the search never saw.

Each scoring is a small run of its own inside the run's folder, so it is never paid for twice, it
replays, and the search's log holds no held-out score.
"""

from __future__ import annotations

import hashlib
import json
import math
import statistics
from pathlib import Path

import attrs

from flashevolve.budget import Budget
from flashevolve.cli.algorithm import algorithm_named
from flashevolve.job import Job
from flashevolve.pool import Artifact
from flashevolve.result import Result

FOLDER = "held-out"
_Z_95 = 1.96


def scoring_jobs(job: Job, result: Result) -> list[Job]:
    """For the seed and then, if it is another artifact, the best. Empty without held-out rows."""
    notes = job.notes if isinstance(job.notes, dict) else {}
    if not (notes.get("test") and notes.get("algorithm")) or result.best_score is None:
        return []
    algorithm = algorithm_named(notes["algorithm"])

    def scoring(artifact: Artifact) -> Job:
        digest = hashlib.blake2b(json.dumps([artifact, notes["test"]]).encode(), digest_size=6)
        return Job(
            algorithm.scoring(job.workflow, artifact, notes["test"]),
            {"task": job.models["task"]},
            budget=Budget(),
            run_dir=Path(job.run_dir or "", FOLDER, digest.hexdigest()),
        )

    return [scoring(each) for each in dict.fromkeys([result.pool.members[0].artifact, result.best])]


@attrs.frozen
class HeldOut:
    """`margin` is half the 95% interval of the gain, from the differences row by row."""

    rows: int
    seed_score: float
    best_score: float
    margin: float
    metric_calls: int
    tokens: int
    cost: float


def compare(scorings: list[Result]) -> HeldOut:
    seed, best = scorings[0].pool.best, scorings[-1].pool.best
    gains = [best.scores[row] - score for row, score in seed.scores.items()]
    spread = statistics.stdev(gains) if len(gains) > 1 else abs(gains[0])
    return HeldOut(
        rows=len(gains),
        seed_score=seed.mean,
        best_score=best.mean,
        margin=_Z_95 * spread / math.sqrt(len(gains)),
        metric_calls=sum(each.metric_calls for each in scorings),
        tokens=sum(each.tokens for each in scorings),
        cost=sum(each.cost for each in scorings),
    )
