"""Runs a job in the foreground, to its summary, whatever stops it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import attrs

from flashevolve.budget import Budget
from flashevolve.cli import dry_run, summary, winner_files
from flashevolve.cli.answer import Answer
from flashevolve.cli.progress import TICK_SECONDS, Progress, diagnostics_as_notes, shown
from flashevolve.cli.status import Monitor
from flashevolve.cli.terminal import Interrupted, note
from flashevolve.errors import FlashEvolveError, LogWriteFailed
from flashevolve.history.history import History
from flashevolve.result import Result
from flashevolve.runtime.host import Host, HostedRun
from flashevolve.runtime.job import Job
from flashevolve.scoring import held_out
from flashevolve.values import Json


def drive(job: Job, *, searching: bool = True) -> Answer:
    """Run a job in the foreground, and return its summary. Only one that cannot start raises.

    A job that is not `searching` only scores rows, and its progress is a count of them.
    """
    _announce(job, searching)
    run = None
    try:
        with diagnostics_as_notes(), Host() as host:
            run = host.start(job)
            result, tested = _search_and_test(host, job, run, searching)
        return _answer(result, job.notes, tested)
    except (Interrupted, FlashEvolveError) as stop:
        if run is None:
            raise
        return _cut_short(run.result(), job.notes, stop)


def _announce(job: Job, searching: bool) -> None:
    names = dict.fromkeys(
        "the agent's own" if role.startswith("agent-") else str(model.source)
        for role, model in job.models.items()
    )
    note(f"Run folder: {job.run_dir}. Model: {', '.join(names) or 'none'}.")
    if searching or job.budget != Budget():
        note(f"Budget: {summary.budget_text(job.budget)}{dry_run.held_out_cost(job)}.")


def _search_and_test(
    host: Host, job: Job, run: HostedRun, searching: bool
) -> tuple[Result, held_out.HeldOut | None]:
    with shown(run.result().best_score) as progress:
        if not searching:
            return _scorings([job], [run], progress)[0], None
        result = _search(job, run, progress)
        return result, _test(host, job, result, progress)


def _search(job: Job, run: HostedRun, progress: Progress) -> Result:
    assert job.run_dir is not None, "a command's run has a folder"
    monitor = Monitor(job.run_dir)

    def tick() -> None:
        with contextlib.suppress(FlashEvolveError):  # a run outlives the moving of its folder
            if status := monitor.read(run.call_ages()):
                progress.searching(status)

    return _wait(run, tick)


def _test(host: Host, job: Job, result: Result, progress: Progress) -> held_out.HeldOut | None:
    if not result.run_dir or not (jobs := held_out.scoring_jobs(job, result)):
        return None
    note("Scoring on the held-out examples.")
    scorings = []
    for together in held_out.in_turns(jobs):
        scorings += _scorings(together, list(map(host.start, together)), progress)
    return held_out.compare(job.notes, result, scorings)


def _scorings(jobs: list[Job], runs: list[HostedRun], progress: Progress) -> list[Result]:
    total = sum(job.workflow.stages()[-1].cost for job in jobs)

    def tick() -> None:
        ages = [age for each in runs for age in each.call_ages()]
        progress.testing(sum(each.result().metric_calls for each in runs), total, ages)

    return [_wait(each, tick) for each in runs]


def _wait(run: HostedRun, tick: Callable[[], None]) -> Result:
    while True:
        try:
            return run.wait(TICK_SECONDS)
        except TimeoutError:
            tick()


def _cut_short(result: Result, notes: Json, stop: Interrupted | FlashEvolveError) -> Answer:
    if isinstance(stop, Interrupted):
        stopped = attrs.evolve(result, stop_reason="cancelled", detail="")
        return _answer(stopped, notes)._replace(status=stop.status)
    if isinstance(stop, LogWriteFailed) and result.run_dir:  # memory is ahead of the disk
        with contextlib.suppress(FlashEvolveError):
            result = History(result.run_dir).result()
    answer = _answer(attrs.evolve(result, stop_reason="error", detail=str(stop)), notes)
    return answer._replace(status=answer.status or 1, problem=f"error: {stop}")


def _answer(result: Result, notes: Json, tested: held_out.HeldOut | None = None) -> Answer:
    winner_files.write(result, notes)
    note("")
    return summary.of_run(result, notes, tested)
