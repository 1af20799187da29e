"""The `flashevolve` command."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from flashevolve.cli import terminal
from flashevolve.cli.arguments import parse
from flashevolve.errors import ConfigError, FlashEvolveError

# What `--json` promises, even when no run could start.
_NO_RUN = dict.fromkeys(("best", "seed_score", "best_score")) | {"proposals": 0, "metric_calls": 0}


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 0 on success, 1 on an error, 2 on a mistake in the input, and 128 + N on signal N."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with terminal.interruptible():
            options = parse(argv)
            module, _, name = options.handler.partition(":")
            status: int = getattr(importlib.import_module(f"{__name__}.{module}"), name)(options)
            sys.stdout.flush()
            return status
    except FlashEvolveError as error:
        terminal.note(f"error: {error}")
        _report_failure(argv, "error", str(error))
        return 2 if isinstance(error, ConfigError) else 1
    except terminal.Interrupted as interrupt:
        _report_failure(argv, "cancelled", None)
        return interrupt.status
    except BrokenPipeError:
        terminal.discard_output()
        return 1


def _report_failure(argv: Sequence[str], reason: str, error: str | None) -> None:
    if "--json" in argv:
        terminal.say_json({**_NO_RUN, "stop_reason": reason, "error": error})
