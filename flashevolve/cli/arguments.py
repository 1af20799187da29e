"""Parses the command line. It imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

import argparse
import pkgutil
from collections.abc import Sequence
from typing import Any, NoReturn

from flashevolve._util import registry
from flashevolve.cli.command import Command
from flashevolve.cli.commands import COMMANDS
from flashevolve.errors import ConfigError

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
        from flashevolve.cli import own_policy

        options.staleness = own_policy.load(options.staleness)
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
