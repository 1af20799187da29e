"""Progress on stderr: one line that is redrawn on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import structlog

from flashevolve.budget import Budget
from flashevolve.cli.terminal import count, draw, duration, note, score
from flashevolve.result import Result

_PLAIN_SECONDS = 10
_MAX_NOTES = 20


class Progress:
    def __init__(self, budget: Budget, start: Result) -> None:
        self._budget, self._best = budget, start.best_score
        self._next_line = time.monotonic() + 1

    def searching(self, result: Result, call_ages: Sequence[float]) -> None:
        if result.best_score != self._best:
            self._best = result.best_score
            what = "The seed scores" if self._best == result.seed_score else "New best:"
            note(f"{duration(result.seconds)}  {what} {score(self._best)}")
        if not call_ages and not result.model_calls and not result.metric_calls:
            self._show("Getting the model ready. A local one is downloaded on first use.")
            return
        parts = [count(result.proposals, "proposal"), *self._spent(result), _flights(call_ages)]
        best = "scoring the seed" if self._best is None else f"best {score(self._best)}"
        self._show(f"{duration(result.seconds)}  {', '.join([best, *parts])}")

    def testing(self, done: int, total: int, call_ages: Sequence[float]) -> None:
        self._show(f"held out: {done}/{total} calls, {_flights(call_ages)}")

    def _spent(self, result: Result) -> Iterator[str]:
        budget = self._budget
        cap = f"/{budget.metric_calls}" if budget.metric_calls else ""
        yield f"{result.metric_calls}{cap} calls"
        if budget.tokens:
            yield f"{result.tokens / budget.tokens:.0%} of tokens"
        if budget.cost:
            yield f"{result.cost / budget.cost:.0%} of money"

    def _show(self, line: str) -> None:
        if sys.stderr.isatty():
            # A terminal whose size was never set reports 0.
            draw(line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1])
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _PLAIN_SECONDS
            note(line)


def _flights(call_ages: Sequence[float]) -> str:
    return f"{len(call_ages)} in flight, oldest {max(call_ages, default=0):.0f} s"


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
