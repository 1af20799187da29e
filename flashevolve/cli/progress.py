"""Progress on stderr: one line that is redrawn on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import structlog

from flashevolve.budget import Budget
from flashevolve.cli.terminal import duration, note, score
from flashevolve.result import Result

_PLAIN_SECONDS = 10
_MAX_NOTES = 20


class Progress:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._best: float | None = None
        self._next_line = time.monotonic() + 1

    def update(self, result: Result, call_ages: Sequence[float]) -> None:
        if result.best_score != self._best:
            self._best = result.best_score
            what = "The seed scores" if self._best == result.seed_score else "New best:"
            note(f"{duration(result.seconds)}  {what} {score(self._best)}")
        line = self._line(result, call_ages)
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _PLAIN_SECONDS
            note(line)

    def _line(self, result: Result, call_ages: Sequence[float]) -> str:
        if not call_ages and not result.model_calls:
            return "Getting the model ready. A local one is downloaded on first use."
        cap = f"/{self._budget.metric_calls}" if self._budget.metric_calls else ""
        parts = [
            f"best {score(result.best_score)}",
            f"{result.proposals} proposals",
            f"{result.metric_calls}{cap} calls",
            f"{len(call_ages)} in flight, oldest {max(call_ages, default=0):.0f} s",
        ]
        return f"{duration(result.seconds)}  {', '.join(parts)}"


@contextlib.contextmanager
def diagnostics_as_notes() -> Iterator[None]:
    """Show each distinct diagnostic once, up to a screenful."""
    shown: set[str] = set()

    def show(_: object, __: str, fields: Mapping[str, Any]) -> str:
        where = f" in {fields['stage']}" if "stage" in fields else ""
        cause = f": {fields['cause']}" if "cause" in fields else ""
        text = f"warning: {fields['event']}{where}{cause}"
        if text not in shown and len(shown) < _MAX_NOTES:
            shown.add(text)
            note(text)
        raise structlog.DropEvent

    structlog.configure(processors=[show])
    try:
        yield
    finally:
        structlog.reset_defaults()
