"""Scores the seed and the winner on rows that the search never saw.

Each scoring is a small run of its own inside the run's folder, so it is never paid for twice, it
replays, and the search's log holds no held-out score.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import logger
from flashevolve.algorithm import algorithm_of, name_of_algorithm
from flashevolve.errors import ConfigError, LogDamaged
from flashevolve.history.history import History
from flashevolve.history.result_format import ResultFormat
from flashevolve.log.files import save
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.runtime.host import Host
from flashevolve.runtime.job import Job
from flashevolve.scoring import statistics
from flashevolve.values import Json, plain

FOLDER = "held-out"
_LATER_ROWS = "rows.json"  # those given to `score_held_out`, which the search's log lacks


@attrs.frozen
class CallCost:
    """What one call to the task model took, on average."""

    tokens: float
    cost: float


@attrs.frozen
class WorseRow:
    """A held-out row on which the winner scored below the seed. `reply` is the winner's."""

    index: int
    row: Json = attrs.field(hash=False)
    seed_score: float
    best_score: float
    reply: str | None


@attrs.frozen
class HeldOut:
    """How the winner compares with the seed on held-out rows, on the metric's own scale.

    `margin` is half the 95% interval of the difference, and `comparison` has the paired test.
    `seed_call` and `best_call` are known if the run has a folder. `means` has the score of every
    member that was tested, by serial, and `scorings` the runs that scored the seed and the winner.
    """

    rows: int
    seed_score: float
    best_score: float
    margin: float
    metric_calls: int
    tokens: int
    cost: float
    comparison: statistics.Comparison = attrs.field(repr=False)
    worse: tuple[WorseRow, ...] = attrs.field(repr=False)
    seed_call: CallCost | None
    best_call: CallCost | None
    means: Mapping[int, float] = attrs.field(hash=False, repr=False)
    scorings: tuple[Result, Result] = attrs.field(eq=False, repr=False)

    @property
    def beats_seed(self) -> bool:
        """Whether the winner is better by more than noise."""
        return self.comparison.is_clear and self.comparison.gain > 0


def score_held_out(job: Job, result: Result, rows: Sequence[Json]) -> HeldOut:
    """Score the seed and the winner of a job's result on rows that its search never saw.

    The calls are outside the job's budget. With a run folder, they are paid for once, and `show`
    and `report` then open with this comparison.
    """
    notes = dict(job.notes) if isinstance(job.notes, dict) else {}
    later = {"algorithm": notes.get("algorithm") or name_of_algorithm(job.workflow)}
    later["test"] = plain(rows := list(rows))
    job = attrs.evolve(job, notes=notes | later)
    if not (jobs := scoring_jobs(job, result, rows)):
        raise ConfigError("held-out scoring needs rows, and a run that has scored its seed")
    with Host() as host:
        scorings: list[Result] = []
        for together in in_turns(jobs):
            scorings += [run.wait() for run in list(map(host.start, together))]
        tested = compare(job.notes, result, scorings)
    if tested is None:
        raise ConfigError("the held-out scoring stopped before it had scored every row")
    if result.run_dir:
        save(result.run_dir / FOLDER / _LATER_ROWS, json.dumps(later).encode(), lambda _: True)
    return tested


def scoring_jobs(job: Job, result: Result, rows: Sequence[Json] | None = None) -> list[Job]:
    """Return a job for each finalist, whose seed is the artifact that it scores.

    A damaged log of an earlier scoring is moved aside, so that the scoring runs again.
    """
    algorithm, workflow, jobs = algorithm_of(job.notes), job.workflow, []
    for member in {each.artifact: each for each in _finalists(job.notes, result)}.values():
        if folder := _folder(job.notes, result, member.artifact):
            _move_aside_if_damaged(folder)
        scoring = algorithm.scoring_of(workflow, member, rows or rows_in(job.notes))
        models = {role: model for role, model in job.models.items() if role != "reflection"}
        jobs.append(
            Job(scoring, models, run_dir=folder, max_threads=job.max_threads, executor=job.executor)
        )
    return jobs


def in_turns(jobs: list[Job]) -> list[list[Job]]:
    """Group the scorings that may run at once. Each has its own threads or workers."""
    calls = sum(job.workflow.stages()[-1].cost for job in jobs)
    fit = calls <= jobs[0].max_threads and jobs[0].executor is None
    return [jobs] if fit else [[job] for job in jobs]


def recorded(notes: Json, result: Result) -> HeldOut | None:
    """Return the held-out comparison of this result, if its scorings have been paid for."""
    if not rows_in(notes):
        with contextlib.suppress(OSError, ValueError, TypeError):
            later = json.loads(Path(result.run_dir or "", FOLDER, _LATER_ROWS).read_bytes())
            notes = {**(notes if isinstance(notes, dict) else {}), **later}
    scorings = []
    for artifact in dict.fromkeys(member.artifact for member in _finalists(notes, result)):
        try:
            scorings.append(History(_folder(notes, result, artifact) or "").result())
        except ConfigError:
            pass  # it has not begun
        except LogDamaged as error:
            logger().warning("a held-out log is damaged, so a resume will score again", cause=error)
    return compare(notes, result, scorings)


def compare(notes: Json, result: Result, scorings: list[Result]) -> HeldOut | None:
    """Compare the seed with the winner, or return None if either lacks a finished scoring."""
    finalists, form = _finalists(notes, result), ResultFormat.in_notes(notes)
    scored = {each.best: each for each in scorings if each.best_score is not None}
    if not finalists or any(member.artifact not in scored for member in finalists[:2]):
        return None
    of_seed, of_best = (scored[member.artifact] for member in finalists[:2])
    seed, best, rows = of_seed.pool.best, of_best.pool.best, rows_in(notes)
    comparison = statistics.compare(seed.scores, best.scores)
    worse = (
        WorseRow(
            n, rows[n], form.shown(seed.scores[n]), form.shown(best.scores[n]), reply_to(best, n)
        )
        for n in comparison.broken
        if n < len(rows)
    )
    return HeldOut(
        rows=comparison.rows,
        seed_score=form.shown(seed.mean),
        best_score=form.shown(best.mean),
        margin=abs(form.shown_change(comparison.margin)),
        metric_calls=sum(each.metric_calls for each in scorings),
        tokens=sum(each.tokens for each in scorings),
        cost=sum(each.cost for each in scorings),
        comparison=comparison,
        worse=tuple(worse),
        seed_call=_call_cost(of_seed),
        best_call=_call_cost(of_best),
        means={
            m.serial: scored[m.artifact].pool.best.mean for m in finalists if m.artifact in scored
        },
        scorings=(of_seed, of_best),
    )


def rows_in(notes: Json) -> list[Json]:
    """Return the held-out rows in a run's notes."""
    has_algorithm = isinstance(notes, dict) and notes.get("algorithm")
    return notes.get("test") or [] if has_algorithm else []


def reply_to(member: Member, row: int, field: str = "reply") -> str | None:
    """Return a member's reply to a row, or the `feedback` on it, if its scoring kept them."""
    match member.data:
        case {"rows": [*rows]} if row < len(rows) and isinstance(rows[row], Mapping):
            return text if isinstance(text := rows[row].get(field), str) else None
    return None


def _call_cost(scoring: Result) -> CallCost | None:
    calls = [
        (event.reply.prompt_tokens + event.reply.completion_tokens, event.cost)
        for event in (History(scoring.run_dir).events() if scoring.run_dir else ())
        if isinstance(event, ev.ModelCalled) and event.reply and event.request["model"] != "judge"
    ]
    tokens, cost = sum(call[0] for call in calls), sum(call[1] for call in calls)
    return CallCost(tokens / len(calls), cost / len(calls)) if calls else None


def _move_aside_if_damaged(folder: Path) -> None:
    try:
        History(folder).result()
    except ConfigError:
        pass  # it has not begun
    except LogDamaged:
        aside = folder.parent / "damaged" / f"{folder.name}-{secrets.token_hex(2)}"
        aside.parent.mkdir(exist_ok=True)
        folder.rename(aside)
        logger().warning("a held-out log was damaged, so it is scored again", cause=f"see {aside}")


def _finalists(notes: Json, result: Result) -> list[Member]:
    """Return the seed, the winner, and any that the algorithm adds, or none without rows."""
    seed, winner = result.pool.members[0], ResultFormat.in_notes(notes).winner(result.pool)
    if not rows_in(notes) or (winner is seed and seed.provisional):
        return []
    return [seed, winner, *algorithm_of(notes).finalists(result)]


def _folder(notes: Json, result: Result, artifact: Artifact) -> Path | None:
    # An upgraded run scores again, so that one release's code scores both sides of a comparison.
    release = [] if result.release == ev.FIRST_RELEASE else [result.release]
    named = json.dumps([artifact, rows_in(notes), *release])
    digest = hashlib.blake2b(named.encode(), digest_size=6)
    return result.run_dir and Path(result.run_dir, FOLDER, digest.hexdigest())
