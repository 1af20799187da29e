"""Runs a job in the foreground, to its summary, whatever stops it."""

from __future__ import annotations

import contextlib

import attrs

from flashevolve.cli import held_out, summary
from flashevolve.cli.progress import Progress, diagnostics_as_notes
from flashevolve.cli.terminal import Interrupted, note, say, say_json
from flashevolve.errors import FlashEvolveError, LogWriteFailed
from flashevolve.history import History
from flashevolve.host import Host, HostedRun
from flashevolve.job import Job
from flashevolve.result import Result

_TICK_SECONDS = 0.25


def drive(job: Job, *, as_json: bool) -> int:
    tested, status = None, 0
    stop: dict[str, str] = {}
    with diagnostics_as_notes(), Host() as host:
        run = host.start(job)
        try:
            _announce(job)
            result = _follow(run, Progress(job.budget))
            if scorings := held_out.scoring_jobs(job, result):
                note("Scoring on the held-out examples.")
                runs = [host.start(scoring) for scoring in scorings]
                tested = held_out.compare([_follow(each, None) for each in runs])
        except Interrupted as interrupt:
            stop, status = {"stop_reason": "cancelled", "detail": ""}, interrupt.status
        except FlashEvolveError as error:
            stop, status = {"stop_reason": "error", "detail": str(error)}, 1
            unwritten = isinstance(error, LogWriteFailed)
    result = run.result()
    if status == 1 and unwritten and job.run_dir:  # memory is ahead of the disk
        with contextlib.suppress(FlashEvolveError):
            result = History(job.run_dir).result()
    result = attrs.evolve(result, **stop)  # type: ignore[arg-type]
    note(f"error: {result.detail}" if status == 1 else "")
    if as_json:
        say_json(summary.as_json(result, tested))
    else:
        say(summary.as_text(result, tested))
    return status


def _announce(job: Job) -> None:
    names = dict.fromkeys(str(model.source) for model in job.models.values())
    note(f"Run folder: {job.run_dir}. Model: {', '.join(names) or 'none'}.")


def _follow(run: HostedRun, progress: Progress | None) -> Result:
    while True:
        try:
            return run.wait(_TICK_SECONDS)
        except TimeoutError:
            if progress:
                progress.update(run.result(), run.call_ages())
