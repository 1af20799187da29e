"""The built-in commands, and the flags of each."""

from __future__ import annotations

from argparse import ArgumentParser

from flashevolve.cli import flags as code_flags
from flashevolve.cli import flags as data_flags
from flashevolve.cli import flags as run_flags
from flashevolve.cli import model_flags
from flashevolve.cli.command import Command
from flashevolve.cli.flags import member, path, text, whole

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"


def _command(summary: str, flags: str, run: str, example: str, common: str = "") -> Command:
    flags, run = f"{__name__}:{flags}", f"{__package__}.{run}"
    return Command(summary, flags, run, example, tuple(common.split()))


COMMANDS = {
    "optimize": _command(
        "improve a prompt on a file of examples",
        "optimize",
        "optimize:optimize",
        "tickets.csv --prompt-file prompt.md --model PROVIDER/NAME",
        "--prompt-file --model --reflection-model --metric --rubric-file --max-cost --dry-run",
    ),
    "resume": _command(
        "carry on a run, perhaps on a larger budget",
        "resume",
        "starting:resume",
        "runs/tickets --max-metric-calls 2000",
        "--max-metric-calls --max-cost --minutes",
    ),
    "fork": _command(
        "start a new run from any version of an old one",
        "fork",
        "starting:fork",
        "runs/tickets --at 1 --staleness guarded",
        "--at --model --rescore --staleness --run-dir",
    ),
    "check": _command(
        "make one tiny call to each model, and say what works",
        "check",
        "check:check",
        "--model PROVIDER/NAME",
        "--model --reflection-model --judge-model",
    ),
    "show": _command("inspect a live or finished run", "show", "show:show", "runs/tickets"),
    "watch": _command(
        "follow a run from another terminal", "folder", "watch:watch", "runs/tickets"
    ),
    "replay": _command(
        "check offline that the code agrees with a run", "folder", "replay:replay", "runs/tickets"
    ),
    "report": _command(
        "write one HTML page about one or more runs", "report", "reporting:report", "runs/tickets"
    ),
    "export": _command(
        "write the winner, or the history", "export", "reporting:export", "runs/tickets -o new.md"
    ),
}


def optimize(parser: ArgumentParser) -> None:
    data_flags.add_data_flags(parser, required=False)
    add = parser.add_argument_group("the prompt").add_argument
    add("--prompt-file", type=path, metavar="FILE", help="the prompt to start from")
    add("--prompt", type=text, metavar="TEXT", help="the same, as text")
    add("--from", type=path, metavar="DIR", help="start from this run's winner and its settings")
    add("--hint", type=text, metavar="TEXT", help='for every rewrite, as in "keep it formal"')
    add("--max-prompt-tokens", type=whole, metavar="N", help="refuse any prompt that is longer")
    add = parser.add_argument
    add("--config", metavar="FILE", help="settings in TOML, named as these flags; flags win")
    add("--dry-run", action="store_true", help="show what would be run, and call no model")
    add("--val", metavar="FILE", help="validation examples; by default split off DATA")
    add("--test", metavar="FILE", help="held-out examples; split off DATA unless --val is given")
    add("--algorithm", help="gepa (default), ace or meta-harness; --help then lists its flags")
    add(
        "--search",
        choices=["lessons", "paper"],
        help="GEPA's search; default: lessons, or paper with --staleness sync",
    )
    run_flags.add_run_flags(parser)
    parser.set_defaults(seed=None)  # so that --from can tell whether it was given
    model_flags.add_to(parser, DEFAULT_MODEL)
    code_flags.add_code_flags(parser)


def folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")


def resume(parser: ArgumentParser) -> None:
    folder(parser)
    trust = "run the commands that the folder names, without asking"
    parser.add_argument("--trust", action="store_true", help=trust)
    run_flags.add_budget(parser)
    model_flags.add_to(parser)
    code_flags.add_code_flags(parser)


def fork(parser: ArgumentParser) -> None:
    resume(parser)
    add = parser.add_argument
    add("--at", type=int, metavar="VERSION", help="the pool version to start from; default: last")
    add("--seed", type=int, help="for the search")
    add("--rescore", action="store_true", help="keep only the best prompt, and score it again")
    run_flags.add_new_run(parser)


def check(parser: ArgumentParser) -> None:
    model_flags.add_to(parser, "none, so give one")


def show(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--at", type=int, metavar="VERSION", help="as it was at this pool version")
    add("--item", type=int, metavar="N", help="one proposal's story and its calls")


def report(parser: ArgumentParser) -> None:
    folder(parser)
    parser.add_argument("others", metavar="DIR", nargs="*", help="more runs, to compare")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the first")


def export(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--history", action="store_true", help="a table with a row for each item")
    add("--member", type=member, metavar="N", help="a number, or newest")
    add("-o", "--output", metavar="FILE", help="its ending sets the format")
    add("--overwrite", action="store_true", help="write the winner even over a file of your own")
