"""What an entry point in the group `flashevolve.commands` supplies, and what it returns."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TextIO

from flashevolve.cli.terminal import discard, note, printable

# What an entry point in the group `flashevolve.commands` supplies.


class Command(NamedTuple):
    """A command, described without importing its code, so that `flashevolve --help` is quick.

    `add_arguments` names a function of the command's parser, as in "package.module:function".
    `run` names a function from the parsed options to an `Answer`. The command's help opens with
    `example` and the flags in `common`. `error_status` is its exit code after a fault.

    `summarize` names a function from a result and its notes to an `Answer`. It replaces the usual
    summary of any run whose notes have the command's name under `command`. `forms` has other
    descriptions of the command, each by the flag that selects it.
    """

    summary: str
    add_arguments: str
    run: str
    example: str
    common: tuple[str, ...] = ()
    error_status: int = 1
    summarize: str = ""
    forms: Mapping[str, Command] = {}


# What a command has to say. It is printed in one place, so `--json` gives exactly one object.


_UNKNOWN = (
    "decision", "reason", "best", "components", "seed_score", "best_score", "score_range", "length",
    "lessons", "files", "run_dir", "version", "held_out", "bad_replies", "bad_reply_examples",
)  # fmt: skip
_UNSPENT = (
    "proposals", "metric_calls", "model_calls", "tokens", "cost", "seconds", "cached_tokens",
    "cache_saving", "unrecorded_tokens", "unrecorded_cost",
)  # fmt: skip


class Answer(NamedTuple):
    """A command's output: `text` or `fields` for stdout, and `problem` for stderr."""

    text: str
    fields: dict[str, Any]
    status: int = 0
    problem: str = ""

    def deliver(self, out: TextIO, *, as_json: bool, error_status: int = 1) -> int:
        shown = json.dumps(self.fields) if as_json else printable(self.text, out)
        try:
            print(shown, file=out, end="\n" if shown else "", flush=True)
        except OSError as error:
            discard(out)
            if not isinstance(error, BrokenPipeError):
                note(f"error: cannot write the output: {error.strerror}")
            return self.status or error_status
        if self.problem:
            note(self.problem)
        return self.status


def failure(status: int, error: str | None) -> Answer:
    """Return the answer of a command that could not start. With no error, a signal stopped it."""
    stop = {"stop_reason": "error" if error else "cancelled", "detail": error or "", "error": error}
    fields = {**dict.fromkeys(_UNKNOWN), **dict.fromkeys(_UNSPENT, 0), **stop}
    return Answer("", fields, status, f"error: {error}" if error else "Interrupted.")
