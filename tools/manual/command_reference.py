"""Writes the reference of the commands as Markdown, from their parsers."""

from __future__ import annotations

import argparse
import html
from collections.abc import Iterator

from flashevolve._util import registry
from flashevolve.algorithm import algorithm_named
from flashevolve.cli import arguments


def commands() -> str:
    """Return a section for each command and form of it, and for each algorithm that has flags."""
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    for name, usual in arguments._commands([]).items():
        for flag, command in {"": usual, **usual.forms}.items():
            yield f"## flashevolve {name} {flag}".strip()
            yield f"{command.summary[0].upper()}{command.summary[1:]}."
            yield f"```text\nflashevolve {name} {command.example}\n```"
            yield from _tables(arguments._parser(name, command))
    for name in registry.names("algorithms"):
        parser = argparse.ArgumentParser(add_help=False)
        algorithm_named(name).add_arguments(parser.add_argument_group(name))
        if parser._actions:
            yield f"## flashevolve optimize --algorithm {name}"
            yield from _tables(parser)


def _tables(parser: argparse.ArgumentParser) -> Iterator[str]:
    formatter = parser._get_formatter()
    for group in parser._action_groups:
        rows = [
            f"| `{formatter._format_action_invocation(action)}` "
            f"| {html.escape(formatter._expand_help(action)) if action.help else ''} |"
            for action in group._group_actions
            if action.dest != "help" and action.help != argparse.SUPPRESS
        ]
        if rows:
            yield "\n".join([f"| {str(group.title).capitalize()} | |", "|---|---|", *rows])
