"""Describes the built-in commands and parses the command line, with no heavy import."""

from __future__ import annotations

import argparse
import pkgutil
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, NoReturn

from flashevolve._util import registry
from flashevolve.cli import flags
from flashevolve.cli.command import Command
from flashevolve.cli.flags import DEFAULT_MODEL, member, path, text, whole
from flashevolve.errors import ConfigError

# The built-in commands, and the flags of each.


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
        "running:resume",
        "runs/tickets --max-metric-calls 2000",
        "--max-metric-calls --max-cost --minutes",
    ),
    "fork": _command(
        "start a new run from any version of an old one",
        "fork",
        "running:fork",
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
    "show": _command("inspect a live or finished run", "show", "inspecting:show", "runs/tickets"),
    "watch": _command(
        "follow a run from another terminal", "folder", "inspecting:watch", "runs/tickets"
    ),
    "replay": _command(
        "check offline that the code agrees with a run",
        "folder",
        "inspecting:replay",
        "runs/tickets",
    ),
    "report": _command(
        "write one HTML page about one or more runs", "report", "inspecting:report", "runs/tickets"
    ),
    "export": _command(
        "write the winner, or the history", "export", "inspecting:export", "runs/tickets -o new.md"
    ),
}


def optimize(parser: ArgumentParser) -> None:
    flags.add_data_flags(parser, required=False)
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
    flags.add_run_flags(parser)
    parser.set_defaults(seed=None)  # so that --from can tell whether it was given
    flags.add_model_flags(parser, DEFAULT_MODEL)
    flags.add_code_flags(parser)


def folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")


def resume(parser: ArgumentParser) -> None:
    folder(parser)
    trust = "run the commands that the folder names, without asking"
    parser.add_argument("--trust", action="store_true", help=trust)
    flags.add_budget(parser)
    flags.add_model_flags(parser)
    flags.add_code_flags(parser)


def fork(parser: ArgumentParser) -> None:
    resume(parser)
    add = parser.add_argument
    add("--at", type=int, metavar="VERSION", help="the pool version to start from; default: last")
    add("--seed", type=int, help="for the search")
    add("--rescore", action="store_true", help="keep only the best prompt, and score it again")
    flags.add_new_run(parser)


def check(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser, "none, so give one")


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


# Parses the command line. It imports nothing heavy, so that `--help` is quick.


_OVERVIEW = """\
Improve a prompt, an agent's files or a program on your examples.
Every run can be resumed and replayed.

example:
  flashevolve optimize tickets.csv --prompt-file prompt.md --model PROVIDER/NAME"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, a later flag could break a script.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See: {self.prog} --help")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options. `handler` names the function that runs the command."""
    commands = _commands(argv)
    if not argv or argv[0] not in commands:
        _overview(commands).parse_args(argv)  # it prints the help, or raises
    name, *rest = argv
    typed, forms = {word.partition("=")[0] for word in rest}, commands[name].forms
    parser = _parser(name, next((forms[flag] for flag in forms if flag in typed), commands[name]))
    if name == "optimize":
        _add_algorithm(parser, rest)
    options = parser.parse_args(rest)
    if getattr(options, "config", None) is not None and name == "optimize":
        parser.set_defaults(**_settings(parser, options))
        options = parser.parse_args(rest)
    if name == "optimize" and options.data is None:
        parser.error("name the examples: give DATA, or set `data` in a --config file")
    if ":" in (getattr(options, "staleness", None) or ""):
        from flashevolve.cli import inputs

        options.staleness = inputs.own_policy(options.staleness)
    return options


def _commands(argv: Sequence[str]) -> dict[str, Command]:
    if argv and argv[0] in COMMANDS:
        return COMMANDS
    added = {name: registry.load("commands", name, hint="") for name in registry.names("commands")}
    return {"optimize": COMMANDS["optimize"], **added, **COMMANDS}


def _overview(commands: dict[str, Command]) -> argparse.ArgumentParser:
    from importlib import metadata

    parser = _Parser(prog="flashevolve", usage="%(prog)s COMMAND [options]", description=_OVERVIEW)
    parser.epilog = "`flashevolve COMMAND --help` lists a command's flags."
    version = f"flashevolve {metadata.version('flashevolve')}"
    parser.add_argument("--version", action="version", version=version)
    choices = parser.add_subparsers(title="commands", required=True)
    for name, command in commands.items():
        choices.add_parser(name, help=command.summary)
    return parser


def _parser(name: str, command: Command) -> argparse.ArgumentParser:
    prog, summary = f"flashevolve {name}", command.summary[0].upper() + command.summary[1:]
    parser = _Parser(prog=prog, description=f"{summary}.\n\nexample:\n  {prog} {command.example}")
    parser.set_defaults(handler=command.run, error_status=command.error_status)
    pkgutil.resolve_name(command.add_arguments)(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout")
    if command.common:
        _lead_with(parser, command.common)
    return parser


def _lead_with(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    """Move these flags to the top of the help, and keep the rest out of the usage line."""
    groups, known = parser._action_groups, parser._option_string_actions
    common = [known[flag] for flag in flags if flag in known]
    for group in groups:
        group._group_actions[:] = [each for each in group._group_actions if each not in common]
    parser.add_argument_group("most used")._group_actions.extend(common)
    groups.insert(1, groups.pop())
    names = (str(each.metavar or each.dest) for each in parser._get_positional_actions())
    parser.usage = " ".join(["%(prog)s", *names, "[options]"])


def _add_algorithm(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Add the flags of the algorithm that is named. Only then is it imported."""
    early = _Parser(prog=parser.prog, add_help=False)
    early.add_argument("--algorithm")
    early.add_argument("--config")
    early.add_argument("--from", dest="earlier")
    found = early.parse_known_args(argv)[0]
    if not any(vars(found).values()):
        return
    from flashevolve.algorithm import algorithm_named
    from flashevolve.cli.optimize import EarlierRun
    from flashevolve.cli.settings import algorithm_in

    name = found.algorithm or (found.config and algorithm_in(found.config))
    if name := name or (found.earlier and EarlierRun.read(found.earlier).settings["algorithm"]):
        algorithm_named(name).add_arguments(parser.add_argument_group(name))


def _settings(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> dict[str, Any]:
    from flashevolve.cli.settings import read_settings

    settings = read_settings(flags.config, parser._actions)
    # A repeatable flag would be appended to the file's list.
    return {k: v for k, v in settings.items() if not (isinstance(v, list) and getattr(flags, k))}
