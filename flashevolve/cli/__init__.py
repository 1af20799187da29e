"""The `flashevolve` command."""

import argparse
import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Sequence

import flashevolve
from flashevolve.cli import terminal
from flashevolve.cli.arguments import parse
from flashevolve.cli.command import Answer, failure
from flashevolve.errors import ConfigError, FlashEvolveError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, 1 for an error, 2 for bad input, or 128 + N for signal N."""
    arguments, out = sys.argv[1:] if argv is None else argv, sys.stdout
    as_json = "--json" in arguments  # even if they cannot be parsed
    options = argparse.Namespace(error_status=1)  # a command may change it as it learns more
    with terminal.interruptible() as finishing, contextlib.ExitStack() as stack:
        try:
            options = parse(arguments)
            as_json = options.json
            stack.enter_context(terminal.warnings_as_notes())
            if argv is None:  # the process is ours
                out = terminal.reserve_stdout()
                stack.enter_context(flashevolve.short_gc_pauses())
            options.out = out  # for a command that prints as it goes
            answer: Answer = pkgutil.resolve_name(options.handler)(options)
            finishing()
        except terminal.Interrupted as interrupt:
            answer = failure(interrupt.status, None)
        except Exception as error:
            finishing()
            status = 2 if isinstance(error, ConfigError) else options.error_status
            answer = failure(status, _message(error))
        return answer.deliver(out, as_json=as_json, error_status=options.error_status)


def _message(error: Exception) -> str:
    # Imported here so that `--help` is quick.
    diagnostics = importlib.import_module("flashevolve._util.diagnostics")
    if sys.flags.dev_mode:
        sys.excepthook(type(error), error, error.__traceback__)
    if isinstance(error, FlashEvolveError):
        return str(error)
    return f"{diagnostics.describe_error(error)}. Set PYTHONDEVMODE=1 to see where it was raised."
