"""Runs a job in the foreground, to its summary, whatever stops it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import attrs

from flashevolve.cli import held_out, summary
from flashevolve.cli.answer import Answer
from flashevolve.cli.progress import Progress, diagnostics_as_notes
from flashevolve.cli.terminal import Interrupted, note
from flashevolve.errors import FlashEvolveError, LogWriteFailed
from flashevolve.history import History
from flashevolve.host import Host, HostedRun
from flashevolve.job import Job
from flashevolve.result import Result

_TICK_SECONDS = 0.25


def drive(job: Job) -> Answer:
    """A job that cannot start raises. From then on, every way to stop has a summary."""
    run = None
    try:
        with diagnostics_as_notes(), Host() as host:
            run = host.start(job)
            result, tested = _search_and_test(host, job, run)
        return _answer(result, tested)
    except (Interrupted, FlashEvolveError) as stop:
        if run is None:
            raise
        return _cut_short(run.result(), stop)


def _search_and_test(
    host: Host, job: Job, run: HostedRun
) -> tuple[Result, held_out.HeldOut | None]:
    names = dict.fromkeys(str(model.source) for model in job.models.values())
    note(f"Run folder: {job.run_dir}. Model: {', '.join(names) or 'none'}.")
    note(f"Budget: {summary.budget_text(job.budget)}{held_out.surcharge(job)}.")
    progress = Progress(job.budget, run.result())
    result = _wait(run, lambda: progress.searching(run.result(), run.call_ages()))
    if not (jobs := held_out.scoring_jobs(job, result)):
        return result, None
    note("Scoring on the held-out examples.")
    runs = [host.start(each) for each in jobs]
    total = len(runs) * len(job.notes["test"])

    def tick() -> None:
        ages = [age for each in runs for age in each.call_ages()]
        progress.testing(sum(each.result().metric_calls for each in runs), total, ages)

    return result, held_out.compare([_wait(each, tick) for each in runs])


def _wait(run: HostedRun, tick: Callable[[], None]) -> Result:
    while True:
        try:
            return run.wait(_TICK_SECONDS)
        except TimeoutError:
            tick()


def _cut_short(result: Result, stop: Interrupted | FlashEvolveError) -> Answer:
    if isinstance(stop, Interrupted):
        stopped = attrs.evolve(result, stop_reason="cancelled", detail="")
        return _answer(stopped)._replace(status=stop.status)
    if isinstance(stop, LogWriteFailed) and result.run_dir:  # memory is ahead of the disk
        with contextlib.suppress(FlashEvolveError):
            result = History(result.run_dir).result()
    failed = attrs.evolve(result, stop_reason="error", detail=str(stop))
    text = summary.as_text(attrs.evolve(failed, detail=""))  # the error follows it, on stderr
    return _answer(failed)._replace(text=text, status=1, problem=f"error: {stop}")


def _answer(result: Result, tested: held_out.HeldOut | None = None) -> Answer:
    note("")  # takes the place of the progress line
    return Answer(summary.as_text(result, tested), summary.as_json(result, tested))
