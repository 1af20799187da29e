"""Scores the seed and the winner on rows that the search never saw.

Each scoring is a small run of its own inside the run's folder, so it is never paid for twice, it
replays, and the search's log holds no held-out score.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import attrs

from flashevolve.cli.algorithm import algorithm_named
from flashevolve.errors import ConfigError
from flashevolve.history import History
from flashevolve.job import Job
from flashevolve.pool import Artifact
from flashevolve.report import noise
from flashevolve.result import Result
from flashevolve.values import Json

FOLDER = "held-out"


def surcharge(job: Job) -> str:
    """The end of a sentence about the budget, which covers the search alone."""
    rows = len(_rows(job.notes))
    return f", then up to {2 * rows:,} more calls for the held-out score" if rows else ""


def scoring_jobs(job: Job, result: Result) -> list[Job]:
    return [
        Job(
            algorithm_named(job.notes["algorithm"]).scoring(
                job.workflow, artifact, _rows(job.notes)
            ),
            {"task": job.models["task"]},
            run_dir=folder,
        )
        for artifact, folder in _folders(job.notes, result).items()
    ]


def recorded(notes: Json, result: Result) -> HeldOut | None:
    """The held-out scores of this result's seed and best, if both have been paid for."""
    try:
        scorings = [History(folder).result() for folder in _folders(notes, result).values()]
    except ConfigError:
        return None
    finished = scorings and all(each.best_score is not None for each in scorings)
    return compare(scorings) if finished else None


def _rows(notes: Json) -> list[Json]:
    from_optimize = isinstance(notes, dict) and notes.get("algorithm")
    return notes.get("test") or [] if from_optimize else []


def _folders(notes: Json, result: Result) -> dict[Artifact, Path]:
    """For the seed and then, if it is another artifact, the best. Empty without held-out rows."""
    if not (rows := _rows(notes)) or result.best_score is None:
        return {}

    def folder(artifact: Artifact) -> Path:
        digest = hashlib.blake2b(json.dumps([artifact, rows]).encode(), digest_size=6)
        return Path(result.run_dir or "", FOLDER, digest.hexdigest())

    return {each: folder(each) for each in (result.pool.members[0].artifact, result.best)}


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
    gains = noise.gains(seed, best)
    return HeldOut(
        rows=len(gains),
        seed_score=seed.mean,
        best_score=best.mean,
        margin=noise.margin(gains),
        metric_calls=sum(each.metric_calls for each in scorings),
        tokens=sum(each.tokens for each in scorings),
        cost=sum(each.cost for each in scorings),
    )
