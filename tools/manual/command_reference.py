"""Writes the reference of the commands as Markdown, from their parsers."""

from __future__ import annotations

import argparse
import html
from collections.abc import Iterator

from flashevolve._util import registry
from flashevolve.algorithm import algorithm_named
from flashevolve.cli import arguments
from flashevolve.cli.command import Flag, Parser


def commands() -> str:
    """Return a section for each command and form of it, and for each algorithm that has flags."""
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    for name, usual in arguments.installed_commands().items():
        for flag, command in {"": usual, **usual.forms}.items():
            yield f"## flashevolve {name} {flag}".strip()
            yield f"{command.summary[0].upper()}{command.summary[1:]}."
            yield f"```text\nflashevolve {name} {command.example}\n```"
            yield from _tables(arguments.parser_of(name, command))
    for name in registry.names("algorithms"):
        parser = Parser(add_help=False)
        algorithm_named(name).add_arguments(parser.add_argument_group(name))
        if parser.flags:
            yield f"## flashevolve optimize --algorithm {name}"
            yield from _tables(parser)


def _tables(parser: Parser) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for flag in parser.flags:
        if flag.settings.get("action") != "help" and flag.action.help != argparse.SUPPRESS:
            text = html.escape((flag.action.help or "") % vars(flag.action))
            rows.setdefault(flag.group, []).append(f"| `{_typed(flag)}` | {text} |")
    for title, lines in rows.items():
        yield "\n".join([f"| {title.capitalize()} | |", "|---|---|", *lines])


def _typed(flag: Flag) -> str:
    """Return a flag as a user types it, with a placeholder for each value."""
    action = flag.action
    choices = action.choices and f"{{{','.join(action.choices)}}}"
    value = action.metavar or choices or action.dest.upper()
    values = () if action.nargs == 0 else (value,) if isinstance(value, str) else value
    return " ".join([", ".join(action.option_strings), *values]).strip()
