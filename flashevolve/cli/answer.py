"""What a command has to say. It is printed in one place, so `--json` gives exactly one object."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, TextIO

from flashevolve.cli.terminal import discard, note, printable

_UNKNOWN = ("best", "components", "seed_score", "best_score", "run_dir", "version", "held_out")
_UNSPENT = ("proposals", "metric_calls", "model_calls", "tokens", "cost", "seconds")


class Answer(NamedTuple):
    """`text` or `fields` goes to stdout, and `problem` to stderr."""

    text: str
    fields: dict[str, Any]
    status: int = 0
    problem: str = ""

    def deliver(self, out: TextIO, *, as_json: bool) -> int:
        shown = json.dumps(self.fields) if as_json else printable(self.text, out)
        try:
            print(shown, file=out, end="\n" if shown else "", flush=True)
        except OSError as error:
            discard(out)
            if not isinstance(error, BrokenPipeError):
                note(f"error: cannot write the output: {error.strerror}")
            return self.status or 1
        if self.problem:
            note(self.problem)
        return self.status


def failure(status: int, error: str | None) -> Answer:
    """With the fields of a run's summary, although no run could start. No error is a signal."""
    stop = {"stop_reason": "error" if error else "cancelled", "detail": error or "", "error": error}
    fields = {**dict.fromkeys(_UNKNOWN), **dict.fromkeys(_UNSPENT, 0), **stop}
    return Answer("", fields, status, f"error: {error}" if error else "Interrupted.")
