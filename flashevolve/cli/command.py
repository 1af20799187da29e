"""A command's three parts: its description, the parser of its flags, and its answer.

An entry point in the group `flashevolve.commands` names a `Command`. Its answer is printed in one
place, so that `--json` gives exactly one object.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TextIO

from flashevolve.cli.terminal import discard, note, printable
from flashevolve.errors import ConfigError

__all__ = ["Answer", "Command"]

_UNKNOWN = (
    "decision", "reason", "best", "components", "seed_score", "best_score", "score_range", "length",
    "edits", "lessons", "files", "run_dir", "version", "held_out", "bad_replies",
    "bad_reply_examples", "release", "breakdown", "saving", "bill", "hints", "vetoes",
)  # fmt: skip
_UNSPENT = (
    "proposals", "metric_calls", "model_calls", "tokens", "cost", "seconds", "cached_tokens",
    "cache_saving", "unrecorded_tokens", "unrecorded_cost", "scores_outdated",
)  # fmt: skip


class Command(NamedTuple):
    """A command, described without importing its code, so that `flashevolve --help` is quick.

    `add_arguments` names a function of the command's `argparse` parser, as in
    "package.module:function". `run` names a function from the parsed options to an `Answer`.
    `--help` opens with `example`. If `common` names flags, it lists only those, and `--help-all`
    lists the rest. `error_status` is the command's exit code after a fault.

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


class Answer(NamedTuple):
    """A command's output: `text` for stdout, or with `--json` its `fields`.

    `status` is the exit code, and `problem` goes to stderr.
    """

    text: str
    fields: dict[str, Any]
    status: int = 0
    problem: str = ""

    def deliver(self, out: TextIO, *, as_json: bool, error_status: int = 1) -> int:
        """Print the answer, and return the exit code."""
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


class Flag(NamedTuple):
    """One call of `add_argument`: its arguments, the action that it made, and its group's title."""

    names: tuple[str, ...]
    settings: dict[str, Any]
    action: argparse.Action
    group: str

    @property
    def repeats(self) -> bool:
        return self.settings.get("action") == "append"


class Parser(argparse.ArgumentParser):
    """Raises `ConfigError`, refuses a flag that is given two values, and keeps its `flags`.

    If `common` names flags, the help lists only those.
    """

    def __init__(self, **settings: Any) -> None:
        self.flags: list[Flag] = []
        self.common: Sequence[str] = ()
        self.given: set[argparse.Action] = set()
        # With abbreviations, a later flag could break a script.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        for name in (None, "store"):
            self.register("action", name, _StoreOnce)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return self.record(super().add_argument, "options", names, settings)

    def add_argument_group(self, title: str | None = None, *more: Any, **settings: Any) -> Any:
        return _Group(self, super().add_argument_group(title, *more, **settings))

    def record(
        self, add: Callable[..., argparse.Action], group: str, names: Any, settings: Any
    ) -> argparse.Action:
        action = add(*names, **settings)
        self.flags.append(Flag(names, settings, action, group))
        return action

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.given.clear()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        more = "-all" if self.common else ""
        raise ConfigError(f"{message}. See: {self.prog} --help{more}")

    def format_help(self) -> str:
        if not self.common:
            return super().format_help()
        by_name = {name: flag for flag in self.flags for name in flag.names}
        shown = [flag for flag in self.flags if not flag.action.option_strings]
        shown += [by_name[name] for name in self.common if name in by_name]
        brief = Parser(prog=self.prog, usage=self.usage, add_help=False)
        brief.description, brief.epilog = self.description, self.epilog
        for flag in (*shown, by_name["--help-all"]):
            brief.add_argument(*flag.names, **flag.settings)
        return brief.format_help()


class _Group:
    """Stands for one of a parser's groups, and tells the parser of each flag that it gains."""

    def __init__(self, parser: Parser, group: Any) -> None:
        self._parser, self._group = parser, group

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return self._parser.record(self._group.add_argument, self._group.title, names, settings)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class _StoreOnce(argparse.Action):
    """Stores a value, where argparse would let a second one silently replace the first."""

    def __call__(self, parser: Any, options: Any, value: Any, typed: str | None = None) -> None:
        if self in parser.given and value != getattr(options, self.dest):
            # The values are not quoted, since one may hold a key.
            parser.error(f"{typed} is given twice, and takes one value. Keep one of them")
        parser.given.add(self)
        setattr(options, self.dest, value)
