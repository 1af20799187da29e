"""Compare synchronous and asynchronous evolution in equal time, on one of the paper's tasks."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from flashevolve.cli import flags, terminal
from flashevolve.cli.command import Answer, Parser
from flashevolve.cli.flags import amount, whole
from flashevolve.errors import ConfigError, FlashEvolveError

from .comparison import compare
from .modes import MODES
from .tasks import TASKS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="python -m examples.paper", description=__doc__)
    add = parser.add_argument
    add("task", type=str.lower, choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    add("--data", metavar="PATH", help="a folder of splits, or one file; default: the full data")
    add("--corpus", metavar="FILE", help="titles and texts to search; default: Wikipedia's")
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="default: all three")
    add("--run-dir", type=Path, metavar="DIR", help="default: runs/TASK/MODEL")
    add("--seed", type=int, default=0, metavar="N", help="of the search; the splits are fixed")
    add("--dry-run", action="store_true", help="load the data, say what it would spend, and stop")
    add("--json", action="store_true", help="print each mode's summary as one JSON object")
    add("--run-code-without-sandbox", action="store_true", help="see docs/reference/sandbox.md")
    add = parser.add_argument_group("the budget of each mode").add_argument
    add("--minutes", type=amount, default=30, metavar="M", help="default: 30")
    add("--max-metric-calls", type=whole, metavar="N", help="runs of the program on one row")
    add("--max-tokens", type=whole, metavar="N")
    add("--max-cost", type=amount, metavar="X", help="in dollars")
    flags.add_model_flags(parser, default="none")
    options = parser.parse_args(argv)
    if not options.model:
        parser.error("name a model, as in --model openai/gpt-6-luna")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Run the comparison, and return an exit status of `flashevolve`."""
    with terminal.interruptible():
        try:
            answer = compare(parse(argv))
        except terminal.Interrupted as interrupt:
            answer = Answer("", {}, interrupt.status, "Interrupted.")
        except FlashEvolveError as error:
            status = 2 if isinstance(error, ConfigError) else 1
            answer = Answer("", {"error": str(error)}, status, f"error: {error}")
    return answer.deliver(sys.stdout, as_json="--json" in (sys.argv if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
