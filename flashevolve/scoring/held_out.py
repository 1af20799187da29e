"""Scores the seed and the winner on rows that the search never saw.

Each scoring is a small run of its own inside the run's folder, so it is never paid for twice, it
replays, and the search's log holds no held-out score. Its folder is named for the artifact, the
rows and the version of the scoring code, so both sides of a comparison have the same version.

The scorings share what the search has left of its caps on tokens and cost. Each takes the rows in
the same random order until its part is spent, and they are compared on the rows that both reached.

With few rows, none can be spared, so the search uses them all and is judged by cross-validation.
For each fold it is run again from the seed on the other rows, as an ordinary run in a folder of its
own, and that run's winner is scored on the fold. The winner that the user gets is never scored on
rows that it was written from: the folds say what the search gains on new ones. Each of these runs
has a fixed part of every cap, in proportion to its rows, so together they cannot pass it.
"""

from __future__ import annotations

import contextlib
import json
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve import events as ev
from flashevolve._util.diagnostics import announce_unused, logger
from flashevolve._util.text import count, count_tokens
from flashevolve.algorithm import algorithm_named, algorithm_of, name_of_algorithm
from flashevolve.budget import Budget, Usage
from flashevolve.errors import ConfigError, LogDamaged, LogError, RunFailed
from flashevolve.history.history import (
    HELD_OUT,
    TEACHER,
    History,
    billed,
    scorings_in,
    state_in,
    state_of,
)
from flashevolve.history.result_format import ResultFormat, RunInfo
from flashevolve.log.files import LOG_NAME, make_private, save
from flashevolve.metrics import judge
from flashevolve.models.model import describe_model
from flashevolve.pool import Artifact, Member
from flashevolve.result import Result
from flashevolve.rows import dataset
from flashevolve.runtime import startup, versions
from flashevolve.runtime.host import Host
from flashevolve.runtime.job import Job
from flashevolve.scoring import statistics
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.scoring.scorecard import Breakdown, Scorecard
from flashevolve.tasks.task import PromptTask, Split
from flashevolve.values import Json, plain
from flashevolve.workflow import Workflow

RunJobs = Callable[[list[Job]], list[Result]]
"""Runs jobs at the same time, and returns their results."""

USUAL_FOLDS = 3

FOLDS = "folds"
_LATEST = "rows.json"  # the last scoring's version, and any rows that the search's log lacks
_FIRST_BATCH = 5  # rows, which give a scoring under a cap the price of the others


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

    `rows` have a score on both sides. Of the others, `unscored` got no verdict, and `unpaid` did
    not fit in the budget. `margin` is half the 95% interval of the difference, and `comparison` has
    the paired test. `seed_call` and `best_call` are a call's mean, if the run has a folder. `means`
    has the score of every member that was tested, by serial, and `scorings` the runs that scored
    the seed and the winner. The breakdowns have named scores and classes, and `mended` names the
    scores whose floor the seed misses, and on which the winner is clearly better. After `shrink`,
    `most_loss` is the largest loss that the rows do not rule out, with 95% confidence.

    After a cross-validation in `folds`, the winner's figures are those of the folds' winners, each
    on its own fold, and `scorings` and the totals include the folds' searches.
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
    seed_call: Usage | None
    best_call: Usage | None
    means: Mapping[int, float] = attrs.field(hash=False, repr=False)
    scorings: tuple[Result, ...] = attrs.field(eq=False, repr=False)
    unscored: int = 0
    unpaid: int = 0
    best_interval: tuple[float, float] = attrs.field(kw_only=True)
    seed_breakdown: Breakdown | None = attrs.field(kw_only=True, hash=False, repr=False)
    best_breakdown: Breakdown | None = attrs.field(kw_only=True, hash=False, repr=False)
    mended: tuple[str, ...] = ()
    folds: int = 0
    most_loss: float | None = None
    cards: tuple[Scorecard, Scorecard] = attrs.field(kw_only=True, eq=False, repr=False)

    @property
    def chance_better(self) -> float:
        """The chance that the true gain is above zero. No sample makes that certain."""
        return min(0.99, max(0.01, self.comparison.chance_of_gain))

    @property
    def meets_floors(self) -> bool:
        return not self.best_breakdown or all(each.is_met for each in self.best_breakdown.floors)

    @property
    def beats_seed(self) -> bool:
        """Whether the winner meets every floor, and is better by more than noise.

        It is better if the goal gains whatever the unscored rows deserve, or if it mends a floor
        at no clear cost to the goal.
        """
        found = self.comparison
        gains = found.is_clear and found.gain * found.rows > self.unscored
        mends = bool(self.mended) and not (self.unscored or (found.is_clear and found.gain < 0))
        return self.meets_floors and (gains or mends)


def hold_out(job: Job, rows: Sequence[Json], *, group: str | None = None) -> Job:
    """Return the job with held-out rows, for which its caps on tokens and cost keep a reserve.

    Copies, and rows that the search uses, are left out. Rows with one value under the key `group`,
    such as the questions on one document, count together as one observation.
    """
    notes = dict(job.notes) if isinstance(job.notes, dict) else {}
    notes["algorithm"] = RunInfo.of(notes).algorithm or name_of_algorithm(job.workflow)
    if RunInfo.of(notes).folds:
        raise ConfigError("the job is cross-validated, so it takes no held-out rows")
    if not (rows := list(rows)):
        raise ConfigError("held-out scoring needs rows")
    if group is not None:
        if not all(isinstance(row, Mapping) and group in row for row in rows):
            raise ConfigError(f"group names a key that every held-out row has, got {group!r}")
        rows = [{**row, dataset.GROUP: dataset.group_label(row[group])} for row in rows]
    # A task keeps its rows in a form of its own, so they are compared in that form.
    scoring = algorithm_of(notes).scoring(job.workflow, job.workflow.seed, _ungrouped(rows))
    searched = [*_task_rows(job.workflow, "train"), *_task_rows(job.workflow, "val")]
    fresh = dataset.unseen(_task_rows(scoring, "val") or rows, dataset.keys_of(searched))
    if not fresh:
        raise ConfigError(
            "the search uses every one of the held-out rows, so they can show nothing"
        )
    if left_out := len(rows) - len(fresh):
        announce_unused(
            f"{count(left_out, 'held-out row')} left out, as copies or as rows of the search"
        )
    job = attrs.evolve(job, notes={**notes, "test": [rows[place] for place in fresh]})
    return attrs.evolve(job, held_out=tuple(rows[place] for place in fresh))


def score_held_out(
    job: Job,
    result: Result,
    rows: Sequence[Json] | None = None,
    *,
    group: str | None = None,
    budget: Budget | None = None,
) -> HeldOut:
    """Score the seed and the winner of a job's result on rows that its search never saw.

    `rows` and `group` are as for `hold_out`, and by default those that it was given. The calls come
    out of what the job's caps on tokens and cost have left, or else out of `budget`, and a random
    part of the rows is used if that is all that fits. With a run folder, they are paid for once,
    and `show` and `report` then open with this comparison. A job from `cross_validate` has its
    folds searched and scored.
    """
    job = job if rows is None else hold_out(job, rows, group=group)
    if (folds := RunInfo.of(job.notes).folds) and budget:
        raise ConfigError("the folds have their part of the job's own budget, and take no other")
    if folds and (result.hints or result.vetoes):
        raise ConfigError("folds cannot repeat a steered search, so test its winner on new rows")
    if not (finalists := _finalists(job.notes, result)) and not folds:
        raise ConfigError("held-out scoring needs rows, and a run that has scored its seed")
    with Host() as host:

        def run_jobs(jobs: list[Job]) -> list[Result]:
            results = [run.wait() for run in list(map(host.start, jobs))]
            for each in results:
                if each.stop_reason in ev.CUT_SHORT:
                    raise RunFailed(f"the held-out test was {each.stop_reason}", result)
            return results

        if folds:
            tested = _cross_validated(job, result, run_jobs)
        else:
            tested = _test(job, result, finalists, run_jobs, budget)
    if tested is None and folds:
        raise ConfigError("the budget is too small to search and score every fold. Raise it.")
    if tested is None:
        raise ConfigError(
            "the budget has nothing left for the held-out rows. Search with hold_out(job, rows), "
            "which keeps a part of it for them, or give them their own with budget=Budget(...)."
        )
    if tested.unpaid:
        announce_unused(f"the budget paid for a random {count(tested.rows, 'held-out row')}")
    return tested


def test_winner(job: Job, result: Result, run_jobs: RunJobs) -> HeldOut | None:
    """Compare a winner with the seed on the job's held-out rows.

    The seed alone needs no test, unless it is to be compared with a teacher.
    """
    if RunInfo.of(job.notes).folds:
        return _cross_validated(job, result, run_jobs) if _is_for_folds(result) else None
    finalists = _finalists(job.notes, result)
    if not finalists:
        return None
    if finalists[0].artifact == finalists[1].artifact and TEACHER not in job.notes:
        return None
    return _test(job, result, finalists, run_jobs, None)


def _is_for_folds(result: Result) -> bool:
    """Say whether there is a winner, from a search that the folds can repeat."""
    return result.best != result.pool.members[0].artifact and not (result.hints or result.vetoes)


def _test(
    job: Job, result: Result, finalists: Sequence[Member], run_jobs: RunJobs, budget: Budget | None
) -> HeldOut | None:
    algorithm, rows = algorithm_of(job.notes), RunInfo.of(job.notes).test
    members = {member.artifact: member for member in finalists}.values()
    given = _ungrouped(job._held_out or rows)
    workflows = [algorithm.scoring_of(job.workflow, member, given) for member in members]
    return _compare(job.notes, result, run_scorings(job, result, workflows, run_jobs, budget))


def run_scorings(
    job: Job,
    result: Result,
    workflows: Sequence[Workflow],
    run_jobs: RunJobs,
    budget: Budget | None = None,
) -> list[Result]:
    """Run the scorings of a search's seed, its winner and any others, within what is left."""
    caps, rows = budget or job.budget, RunInfo.of(job.notes).test
    jobs = [
        Job(workflow, job.models, max_threads=job.max_threads, executor=job.executor)
        for workflow in workflows
    ]
    version = versions.digest([versions.version_of(jobs[0]), caps.caps_usage])
    if result.run_dir:
        latest = {"algorithm": RunInfo.of(job.notes).algorithm, "test": rows, "version": version}
        save(result.run_dir / HELD_OUT / _LATEST, json.dumps(latest).encode(), lambda _: True)
    jobs = [_prepared(each, result.run_dir, rows, version, caps.caps_usage) for each in jobs]
    if not caps.caps_usage:
        return [each for together in _in_turns(jobs) for each in run_jobs(together)]
    if result.run_dir:  # or the first replies might be cut off, and paid for twice
        lengths = state_of(History(result.run_dir)).reply_lengths
        by_role = {
            role: max(n for (x, _), n in lengths.items() if x == role) for role, _ in lengths
        }
        jobs = [attrs.evolve(each, reply_lengths=by_role) for each in jobs]
    left = caps.usage
    if budget is None:
        others = set(scorings_in(result.run_dir)).difference(each.run_dir for each in jobs)
        # The size of a lost request is only an estimate, so it counts twice here.
        lost = Usage(result.unrecorded_tokens, result.unrecorded_cost)
        left -= sum(map(billed, others), bill(result) + lost)
    return _run_within(left, jobs, run_jobs, result.tokens / max(1, result.metric_calls))


def price_of_a_row(job: Job, rows: Sequence[Json]) -> Usage:
    """Score a job's seed on the first few rows, under its caps, and return what each took."""
    rows = _ungrouped(rows[:_FIRST_BATCH])
    workflow = algorithm_of(job.notes).scoring(job.workflow, job.workflow.seed, rows)
    trial = Job(workflow, job.models, budget=budget_of(job.budget.usage), executor=job.executor)
    models = [versions.replier(describe_model(model)) for model in job.models.values()]
    version = versions.digest([versions.version_of(trial), models])
    with Host() as host:
        result = host.start(_prepared(trial, job.run_dir, rows, version, False)).wait()
    return bill(result) * (1 / max(1, result.metric_calls))


def _prepared(job: Job, run_dir: Path | None, rows: Json, version: str, is_capped: bool) -> Job:
    """Give a scoring its folder, the replies of its earlier versions, and any first batch."""
    first_batch = _FIRST_BATCH
    if run_dir:
        make_private(run_dir)
        folder = _folder(run_dir, job.workflow.seed, rows, version)
        _move_aside_if_damaged(folder)
        make_private(folder.parent)
        earlier = [each for each in scorings_in(run_dir) if each != folder]
        alike = [each for each in earlier if each.name.startswith(folder.name.partition("-")[0])]
        recorded = (state := state_in(folder)) and state.began.workflow.get("first_batch")
        # Rows whose replies are recorded are likely to be free, so they need no measured price.
        first_batch = recorded or max([first_batch, *map(_rows_reached, alike)])
        job = startup.with_earlier_replies(attrs.evolve(job, run_dir=folder), alike)
    if is_capped and isinstance(job.workflow, Evaluation):
        return attrs.evolve(job, workflow=attrs.evolve(job.workflow, first_batch=first_batch))
    return job


def _rows_reached(folder: Path) -> int:
    with contextlib.suppress(ConfigError, LogError):
        return len(_reached(History(folder).result().pool.best))
    return 0


def _in_turns(jobs: list[Job]) -> list[list[Job]]:
    """Group the scorings that may run at once. Each has its own threads or workers."""
    calls = sum(job.workflow.stages()[-1].cost for job in jobs)
    fit = calls <= jobs[0].max_threads and jobs[0].executor is None
    return [jobs] if fit else [[job] for job in jobs]


def _run_within(left: Usage, jobs: list[Job], run_jobs: RunJobs, usual: float) -> list[Result]:
    """Run scorings in turn, within `left` over all their resumes. A call takes `usual` tokens."""
    spent = [billed(job.run_dir) if job.run_dir else Usage() for job in jobs]
    results: dict[int, Result] = {}

    def run(place: int, share: float) -> None:
        rest = left - sum((each for n, each in enumerate(spent) if n != place), Usage())
        [results[place]] = run_jobs(
            [attrs.evolve(jobs[place], budget=budget_of(rest, left * share))]
        )
        spent[place] = bill(results[place])

    # The winner goes first, with the larger part if its length adds a quarter to a call.
    if len(jobs) > 1:
        lengths = [sum(map(count_tokens, job.workflow.seed.values())) for job in jobs[:2]]
        run(1, 0.6 if lengths[1] - lengths[0] > usual / 4 else 0.5)
    run(0, 1)
    if len(jobs) > 1 and jobs[1].run_dir:
        run(1, 1)  # it goes on with what the seed has left
    for place in range(2, len(jobs)):
        run(place, 1)
    return [results[place] for place in range(len(jobs))]


def budget_of(*limits: Usage) -> Budget:
    """Return the lowest of the limits as caps. One that is spent still allows free calls."""
    tokens, cost = min(each.tokens for each in limits), min(each.cost for each in limits)
    return Budget(
        tokens=max(1, int(tokens)) if tokens < math.inf else None,
        cost=max(1e-9, round(cost, 9)) if cost < math.inf else None,
    )


def less(budget: Budget, spent: Usage) -> Budget:
    """Return a budget whose caps on tokens and cost are lower by what was spent."""
    left = budget_of(budget.usage - spent)
    return attrs.evolve(budget, tokens=left.tokens, cost=left.cost)


def bill(result: Result) -> Usage:
    return Usage(result.tokens + result.unrecorded_tokens, result.cost + result.unrecorded_cost)


def spent_besides(run_dir: Path | None, tested: HeldOut | None) -> Usage:
    """Return what a run paid for scorings that are no part of its last comparison.

    They found the price of a row, or tested a winner that a resume has since replaced.
    """
    spent = Usage(-tested.tokens, -tested.cost) if tested and not tested.folds else Usage()
    for folder in scorings_in(run_dir):
        with contextlib.suppress(ConfigError, LogError):
            if folder.parent.name == HELD_OUT:
                result = History(folder).result()
                spent += Usage(result.tokens, result.cost)
    return spent


def recorded(notes: Json, result: Result) -> HeldOut | None:
    """Return the last held-out comparison of this result, if its scorings have been paid for."""
    if result.run_dir is None:
        return None
    if RunInfo.of(notes).folds:
        return _recorded_folds(notes, result) if _is_for_folds(result) else None
    with contextlib.suppress(OSError, ValueError, TypeError):
        latest = json.loads((result.run_dir / HELD_OUT / _LATEST).read_bytes())
        notes = {**(notes if isinstance(notes, dict) else {}), **latest}
    scorings = []
    for artifact in dict.fromkeys(member.artifact for member in _finalists(notes, result)):
        folder = _folder(result.run_dir, artifact, RunInfo.of(notes).test, notes.get("version"))
        try:
            scorings.append(History(folder).result())
        except ConfigError:
            pass  # it has not begun
        except LogDamaged as error:
            logger().warning("a held-out log is damaged, so a resume will score again", cause=error)
    return _compare(notes, result, scorings)


def _compare(notes: Json, result: Result, scorings: list[Result]) -> HeldOut | None:
    """Compare the seed with the winner, or return None if they share no scored row."""
    finalists, form = _finalists(notes, result), ResultFormat.in_notes(notes)
    ended = (each for each in scorings if each.stop_reason not in (None, *ev.CUT_SHORT))
    scored = {each.best: each for each in ended if each.best_score is not None}
    if not finalists or any(member.artifact not in scored for member in finalists[:2]):
        return None
    of_seed, of_best = (scored[member.artifact] for member in finalists[:2])
    seed, best, rows = of_seed.pool.best, of_best.pool.best, RunInfo.of(notes).test
    if not (shared := seed.scores.keys() & best.scores.keys()):
        return None
    groups = dataset.groups_of(rows)
    before, after = Scorecard.of(seed, groups), Scorecard.of(best, groups)
    cards = before.on(after), after.on(before)
    worse = (
        WorseRow(
            n, rows[n], form.shown(seed.scores[n]), form.shown(best.scores[n]), reply_to(best, n)
        )
        for n in statistics.compare(seed.scores, best.scores).broken
    )
    tested = {m.serial: scored[m.artifact].pool.best for m in finalists if m.artifact in scored}
    means = {
        serial: card.score
        for serial, member in tested.items()
        if shared <= _reached(member) and (card := Scorecard.of(member).on(cards[0])).scores
    }
    reached = len(both := _reached(seed) & _reached(best))
    loss = None if form.margin is None else _most_loss(cards, both, groups)
    return _held_out(
        form,
        cards,
        scorings,
        worse=tuple(worse),
        seed_call=_call_cost(of_seed, both),
        best_call=_call_cost(of_best, both),
        means=means,
        scorings=(of_seed, of_best),
        unscored=reached - len(shared),
        unpaid=len(rows) - reached,
        most_loss=loss and abs(form.shown_change(loss)),
    )


def _most_loss(cards: tuple[Scorecard, Scorecard], rows: set[int], groups: Sequence[str]) -> float:
    """Bound the winner's loss on the rows that were run. One with no verdict counts as lost."""
    seed, best = cards
    scores = [*seed.scores.values(), *best.scores.values()]
    largest = max(1.0, max(scores) - min(scores))
    gains = {n: best.scores[n] - seed.scores[n] if n in best.scores else -largest for n in rows}
    least = statistics.least_gain(gains, groups, largest)
    if best.goal.by_class:  # which is no mean of the rows, and has a bootstrap of its own
        least = min(least, best.against(seed).interval[0])
    return max(0.0, -least)


def _held_out(
    form: ResultFormat,
    cards: tuple[Scorecard, Scorecard],
    runs: Sequence[Result],
    *,
    folds: int = 0,
    **fields: Any,
) -> HeldOut:
    """Compare the seed's card with the winner's. `runs` are all that were paid for."""
    seed, best = cards

    def compared(name: str | None = None) -> statistics.Comparison:
        found = best.against(seed, name)
        return found.across_folds(folds) if folds else found

    comparison, was = compared(), seed.breakdown()
    missed = [floor.name for floor in was.floors if not floor.is_met] if was else []
    low, high = sorted(map(form.shown, best.interval()))
    return HeldOut(
        rows=comparison.rows,
        seed_score=form.shown(seed.score),
        best_score=form.shown(best.score),
        margin=abs(form.shown_change(comparison.margin)),
        metric_calls=sum(each.metric_calls for each in runs),
        tokens=sum(each.tokens for each in runs),
        cost=sum(each.cost for each in runs),
        comparison=comparison,
        best_interval=(low, high),
        seed_breakdown=was,
        best_breakdown=best.breakdown(),
        mended=tuple(x for x in missed if (found := compared(x)).is_clear and found.gain > 0),
        folds=folds,
        cards=cards,
        **fields,
    )


def _reached(member: Member) -> set[int]:
    """Return the rows that a scoring has run, with a verdict or without."""
    return {*member.scores, *(row for row, outcome in enumerate(_outcomes(member)) if outcome)}


def _outcomes(member: Member) -> list[Json]:
    """Return what each row of a scoring did, or nothing if its algorithm keeps no such list."""
    outcomes = member.data.get("rows") if isinstance(member.data, Mapping) else None
    return outcomes if isinstance(outcomes, list) else []


def _task_rows(workflow: Any, split: str) -> Sequence[Json]:
    return getattr(getattr(workflow, "task", None), split, ())


def _ungrouped(rows: Sequence[Json]) -> list[Json]:
    """Take the groups' labels out, so that none is taken for a column of the input."""
    return [
        {name: each for name, each in row.items() if name != dataset.GROUP}
        if isinstance(row, dict) and dataset.GROUP in row
        else row
        for row in rows
    ]


def reply_to(member: Member, row: int, field: str = "reply") -> str | None:
    """Return a member's reply to a row, or the `feedback` on it, if its scoring kept them."""
    match member.data:
        case {"rows": [*rows]} if row < len(rows) and isinstance(rows[row], Mapping):
            return text if isinstance(text := rows[row].get(field), str) else None
    return None


def _call_cost(scoring: Result, rows: set[int]) -> Usage | None:
    """Return the mean call on `rows`. Under a cap, one side may have run others too."""
    member = scoring.pool.best
    outcomes = [] if _reached(member) == rows else _outcomes(member)
    shared = (x for n, x in enumerate(outcomes) if n in rows and isinstance(x, Mapping))
    prices = [Usage(x["tokens"], x.get("cost", 0.0)) for x in shared if x.get("tokens")] or [
        event.price
        for event in (History(scoring.run_dir).events() if scoring.run_dir else ())
        if isinstance(event, ev.ModelCalled)
        and event.reply
        and event.request["model"] != judge.ROLE
    ]
    return Usage.mean(prices)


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
    if not RunInfo.of(notes).test or (winner is seed and seed.provisional):
        return []
    return [seed, winner, *algorithm_of(notes).finalists(result)]


def _folder(run_dir: Path, artifact: Artifact, rows: Json, version: str | None) -> Path:
    """Name a scoring's folder. The first release kept no version."""
    name = versions.digest([artifact, plain(rows)])
    return run_dir / HELD_OUT / (f"{name}-{version}" if version else name)


# Cross-validation


def cross_validate(job: Job, folds: int = USUAL_FOLDS) -> Job:
    """Return a job that searches on all of this one's rows, to be judged by cross-validation.

    The job keeps one part in `folds` of each cap. With the rest, `score_held_out` repeats the
    search once for each fold, without that fold's rows, and scores what it finds on them.
    """
    task, info = getattr(job.workflow, "task", None), RunInfo.of(job.notes)
    name = info.algorithm or name_of_algorithm(job.workflow)
    if not (isinstance(task, PromptTask) and algorithm_named(name).can_cross_validate):
        raise ConfigError("only a search of prompts, with no adapter, can be cross-validated")
    if info.test or info.folds:
        raise ConfigError("the job has held-out rows or folds already, so it needs no others")
    places: list[tuple[Split, int]] = [("train", n) for n in range(len(task.train))]
    places += [("val", n) for n in range(len(task.val)) if task.val != task.train]
    workflow = _on_rows(job.workflow, places)
    parts = dataset.folds_of(_task_rows(workflow, "val"), folds, workflow.random_seed, info.seen)
    notes = {**(job.notes if isinstance(job.notes, dict) else {}), "algorithm": name}
    budget = job.budget.scaled(1 / folds)
    return attrs.evolve(job, workflow=workflow, notes={**notes, "folds": parts}, budget=budget)


def _on_rows(workflow: Any, places: Sequence[tuple[Split, int]]) -> Workflow:
    """Return a search that both trains and validates on these of its task's rows."""
    task = workflow.task
    rows = [getattr(task, split)[n] for split, n in places]
    given = task.originals and [task.originals[split][n] for split, n in places]
    originals = given and {"train": given, "val": given}
    changed: Workflow = attrs.evolve(
        workflow, task=attrs.evolve(task, train=rows, val=rows, originals=originals)
    )
    return changed


def _fold_jobs(job: Job, run_dir: Path | None) -> Iterator[Job]:
    """Yield an ordinary job for each fold, with that fold as its held-out rows."""
    folds, rows = RunInfo.of(job.notes).folds, _task_rows(job.workflow, "val")
    budget = less(job.budget, startup.spent_outside(job)).scaled((len(folds) - 1) / len(folds))
    for number, fold in enumerate(folds, 1):
        held = [rows[n] for n in fold]
        others: list[tuple[Split, int]] = [("val", n) for n in range(len(rows)) if n not in fold]
        test = [held[n] for n in dataset.unseen(held, ())]
        if folder := run_dir and run_dir / FOLDS / str(number):
            make_private(folder.parent)
        yield Job(
            _on_rows(job.workflow, others),
            job.models,
            budget=budget,
            run_dir=folder,
            max_threads=job.max_threads,
            executor=job.executor,
            notes={**job.notes, "folds": [], "test": test},
        )


def _cross_validated(job: Job, result: Result, run_jobs: RunJobs) -> HeldOut | None:
    folds = []
    for fold in _fold_jobs(job, result.run_dir):
        [found] = run_jobs([fold])
        finalists = _finalists(fold.notes, found)
        folds.append((found, _test(fold, found, finalists, run_jobs, None) if finalists else None))
    return _pooled(job.notes, folds)


def _fold_folders(notes: Json, run_dir: Path | None) -> list[Path]:
    """Return the folders of a run's folds that have begun."""
    numbers = range(1, len(RunInfo.of(notes).folds) + 1)
    folders = [run_dir / FOLDS / str(number) for number in numbers] if run_dir else []
    return [folder for folder in folders if (folder / LOG_NAME).exists()]


def _recorded_folds(notes: Json, result: Result) -> HeldOut | None:
    folds = []
    for history in map(History, _fold_folders(notes, result.run_dir)):
        with contextlib.suppress(ConfigError, LogDamaged):
            found = history.result()
            folds.append((found, recorded(state_of(history).began.notes, found)))
    return _pooled(notes, folds)


def _pooled(notes: Json, folds: Sequence[tuple[Result, HeldOut | None]]) -> HeldOut | None:
    """Join the folds' comparisons, or return None unless every fold has one."""
    parts = [tested for _, tested in folds if tested]
    if len(parts) < len(RunInfo.of(notes).folds):
        return None
    seed, best = (Scorecard.joined([each.cards[side] for each in parts]) for side in (0, 1))
    scorings = {id(run): run for each in parts for run in each.scorings}.values()
    runs = (*(search for search, _ in folds), *scorings)
    return _held_out(
        ResultFormat.in_notes(notes),
        (seed, best),
        runs,
        folds=len(parts),
        worse=tuple(row for each in parts for row in each.worse),
        seed_call=Usage.mean(each.seed_call for each in parts),
        best_call=Usage.mean(each.best_call for each in parts),
        means={},
        scorings=runs,
        unscored=sum(each.unscored for each in parts),
        unpaid=sum(each.unpaid for each in parts),
    )
