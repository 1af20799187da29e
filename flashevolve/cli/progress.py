"""Shows how a run is doing, for the command that runs it and for `flashevolve watch`."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog

from flashevolve.cli import status as status_text
from flashevolve.cli import summary
from flashevolve.cli.answer import Answer
from flashevolve.cli.status import Monitor, RunStatus
from flashevolve.cli.terminal import duration, note, score
from flashevolve.ledger.state import begun, result_of
from flashevolve.log.files import File

# Progress on stderr: a live view on a terminal, and plain lines elsewhere.


TICK_SECONDS = 0.25
_PLAIN_SECONDS = 10
_MAX_NOTES = 20


class Progress:
    def __init__(self, show: Callable[[RunStatus | str], None], best: float | None) -> None:
        self._show, self._best = show, best

    def searching(self, status: RunStatus) -> None:
        result = status.result
        if result.best_score != self._best and not status.form.online:
            self._best = result.best_score
            what = "The seed scores" if self._best == result.seed_score else "New best:"
            note(f"{duration(result.seconds)}  {what} {score(status.form.shown(self._best))}")
        self._show(status)

    def testing(self, done: int, total: int, call_ages: Sequence[float]) -> None:
        self._show(f"scoring: {done}/{total} calls, {status_text.in_flight(call_ages)}")


@contextlib.contextmanager
def shown(best: float | None) -> Iterator[Progress]:
    """Show progress while the block runs, and announce each best score other than `best`."""
    if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from flashevolve.cli import live_view

        with live_view.opened() as show:
            yield Progress(show, best)
    else:
        yield Progress(_PlainLines(), best)


class _PlainLines:
    """Prints a line now and then, unless it would repeat the last."""

    def __init__(self) -> None:
        self._due, self._last = time.monotonic() + 1, ""

    def __call__(self, what: RunStatus | str) -> None:
        if time.monotonic() < self._due:
            return
        line = what if isinstance(what, str) else status_text.line(what)
        if line != self._last:
            self._due, self._last = time.monotonic() + _PLAIN_SECONDS, line
            note(line)


@contextlib.contextmanager
def diagnostics_as_notes() -> Iterator[None]:
    """Show each distinct diagnostic once, with its first `example`, up to a screenful."""
    shown: set[str] = set()

    def show(_: object, __: str, fields: Mapping[str, Any]) -> str:
        where = f" in {fields['stage']}" if "stage" in fields else ""
        cause = f": {fields['cause']}" if "cause" in fields else ""
        text = f"warning: {fields['event']}{where}{cause}"
        if text not in shown and len(shown) < _MAX_NOTES:
            shown.add(text)
            note(f"{text} For example: {fields['example']}" if "example" in fields else text)
        raise structlog.DropEvent

    structlog.configure(processors=[show])
    try:
        yield
    finally:
        structlog.reset_defaults()


# `flashevolve watch`: follows a run from another process.


@diagnostics_as_notes()
def watch(options: argparse.Namespace) -> Answer:
    run_dir = Path(options.folder).expanduser()
    monitor = Monitor(run_dir)
    _follow(monitor, File(run_dir))
    state = begun(monitor.state)
    result = result_of(state, run_dir)
    answer = summary.of_recorded(result, state.began.notes)
    status, text = "stopped", answer.text
    if not result.stop_reason:
        status, again = "killed", f"flashevolve resume {shlex.quote(str(run_dir))}"
        text += f"\nStatus       killed; carry on with: {again}"
    return Answer(text, {**answer.fields, "status": status})


def _follow(monitor: Monitor, log: File) -> None:
    """Show progress until the log has no writer: the run has stopped, or its process has died."""
    status = monitor.read()
    with shown(status.result.best_score if status else None) as progress:
        while log.has_writer():
            if status := monitor.read():
                progress.searching(status)
            time.sleep(TICK_SECONDS)
    monitor.read()
