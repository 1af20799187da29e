"""Describes the public names, signatures and flags of whichever FlashEvolve is installed."""

import argparse
import contextlib
import importlib
import inspect
import io
from unittest import mock

import attrs

from flashevolve import Job
from flashevolve.cli import main
from flashevolve.tasks.preparing import RunOptions

COMMANDS = [
    *("resume", "fork", "show", "watch", "replay", "report", "export", "optimize"),
    *(f"optimize --algorithm {name}" for name in ("gepa", "ace", "meta-harness")),
]


def find(path):
    """The object at `module:name`, found as `from module import name` finds it."""
    module, name = path.split(":")
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError:
        return importlib.import_module(f"{module}.{name}")


def parameters(function):
    """Each parameter's name, kind and default. A default that is no literal is just "given"."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    listed = list(signature.parameters.values())
    described = [f"{each.name} {each.kind.name} {_default(each.default)}" for each in listed]
    if listed and listed[-1].annotation == "Unpack[RunOptions]":
        usual = {"max_threads": attrs.fields(Job).max_threads.default}
        described += [f"{x} KEYWORD_ONLY {usual.get(x)}" for x in RunOptions.__optional_keys__]
    return described


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, str | int | float | None) else "given"


def flags(command):
    """The arguments that a command's `--help` lists, each with how many values it takes."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([*command.split(), "--help"])
    actions = shown.call_args.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    named = [(flag, action) for action in actions for flag in action.option_strings]
    return {
        name: {"values": action.nargs, "choices": sorted(action.choices or ())}
        for name, action in [*((f"#{n}", x) for n, x in enumerate(positional, 1)), *named]
    }
