"""Reads the settings of `optimize` from a TOML file whose keys are the flags' names."""

import argparse
import difflib
import json
import os
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flashevolve._util.markup import unfence
from flashevolve._util.registry import PolicyName
from flashevolve.cli import flags
from flashevolve.cli.command import Flag
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.rows.readers import HUB_PREFIX, read_text
from flashevolve.rows.table import excerpt

_FRACTIONS: dict[object, str] = {float: "0.5", flags.number: "0.5", flags.amount: "2.5"}
_NUMBERS = _FRACTIONS | {int: "7", flags.whole: "500", flags.natural: "1"}
_NOT_SETTINGS = ("help", "help_all", "config")
_PATHS = ("data", "val", "test", "run_dir")


def read_settings(source: str, settable: Iterable[Flag]) -> dict[str, Any]:
    """Return the file's values by the flags' `dest`, checked as the flags' would be."""
    known = {flag.action.dest: flag for flag in settable if flag.action.dest not in _NOT_SETTINGS}
    folder = Path(source).parent
    settings: dict[str, Any] = {}
    text, warnings = read_text(source)
    for warning in warnings:
        note(f"warning: {warning}")
    for key, value in _parsed(source, text).items():
        name = _dest(key)
        if name not in known or (isinstance(value, dict) and not _takes_json(known[name].action)):
            raise ConfigError(f"{source}: {_unknown(key, name, value, known)}")
        if name in settings:
            raise ConfigError(f"{source}: {_spelled(name)} is set twice. Keep one.")
        try:
            settings[name] = _located(known[name].action, _checked(known[name], value), folder)
        except argparse.ArgumentTypeError as error:
            raise ConfigError(f"{source}: {_spelled(name)} {error}.") from None
    return settings


def algorithm_in(source: str) -> str | None:
    """Return the algorithm that the file names, which decides what other settings exist."""
    settings = _parsed(source, read_text(source)[0])
    named = [v for key, v in settings.items() if _dest(key) == "algorithm"]
    return named[0] if named and isinstance(named[0], str) else None


def _dest(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")


def _parsed(source: str, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(unfence(text))
    except (ValueError, RecursionError) as error:
        unseen = " Retype its non-breaking spaces as plain ones." if "\xa0" in text else ""
        raise ConfigError(
            f"{source} is not valid TOML: {error}. Write each setting once, as in "
            f"minutes = 10 or model = 'openai/NAME', with text in straight quotes.{unseen}"
        ) from None


def _unknown(key: str, name: str, value: object, known: Mapping[str, object]) -> str:
    if isinstance(value, dict):
        return f"{excerpt(key)} is a table. Put every setting at the top, with no [heading]."
    names = [_spelled(each) for each in known]
    near = difflib.get_close_matches(_spelled(name), names, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(names)}."
    return f"there is no setting {excerpt(key)}. {hint}"


def _takes_json(flag: argparse.Action) -> bool:
    return flag.type in flags.READ_AS_JSON


def _checked(setting: Flag, value: object) -> object:
    flag = setting.action
    if flag.nargs == 2:
        if not isinstance(value, list) or len(value) != 2:
            raise _wrong_type(flag, value, "a list of two numbers", "[1, 5]")
        return [_single(flag, each) for each in value]
    if not setting.repeats:
        return _single(flag, value)
    values = value if isinstance(value, list) else [value]
    if flag.dest == "input" and not all(isinstance(each, str) for each in values):
        expected = "a column's name in quotes, or a list of them"
        raise _wrong_type(flag, value, expected, '["title", "body"]')
    return [_single(flag, each) for each in values]


def _single(flag: argparse.Action, value: object) -> object:
    match value:
        case _ if callable(flag.type) and _takes_json(flag):
            return flag.type(value if isinstance(value, str) else json.dumps(value, default=str))
        case bool() if flag.nargs == 0:
            return value
        case _ if flag.nargs == 0:
            expected, example = "true or false", "true"
        case _ if flag.type in _NUMBERS:
            return _number(flag, value)
        case _ if flag.type is flags.price:
            parts = value if isinstance(value, list) else [value]
            return flags.price(",".join(map(str, parts)))
        case str() if "\0" in value:  # no flag can hold one, and no path may
            raise argparse.ArgumentTypeError("holds a NUL character")
        case _ if flag.choices and value not in list(flag.choices):
            choices = [f'"{choice}"' for choice in flag.choices]
            expected, example = " or ".join(choices), choices[0]
        case str():
            return value  # argparse gives a text default to the flag's type
        case _:
            expected, example = "text in quotes", '"..."'
    raise _wrong_type(flag, value, expected, example)


def _number(flag: argparse.Action, value: object) -> object:
    assert callable(flag.type)
    if isinstance(value, float) and value.is_integer():  # 1e6 is a float in TOML
        value = int(value)
    fractions = flag.type in _FRACTIONS
    if type(value) is int or (type(value) is float and fractions):
        return flag.type(str(value))
    expected = "a number" if fractions else "a whole number"
    quotes = " without quotes" if isinstance(value, str) else ""
    raise _wrong_type(flag, value, expected + quotes, _NUMBERS[flag.type])


def _wrong_type(flag: argparse.Action, value: object, expected: str, example: str) -> Exception:
    got = reprlib.repr(value) if isinstance(value, str | list) else str(value).lower()
    return argparse.ArgumentTypeError(
        f"must be {expected}, as in {_spelled(flag.dest)} = {example}, got {got}"
    )


def _located(flag: argparse.Action, value: Any, folder: Path) -> Any:
    """Make a path in the file relative to the file's folder."""
    name = flag.dest
    if isinstance(value, list):
        return [_located(flag, each, folder) for each in value]
    if name in _PATHS and value.startswith(HUB_PREFIX):
        return _if_folder(HUB_PREFIX, value, folder)
    if (name in _PATHS or flag.type is flags.path) and value:
        return _beside(folder, value)
    if name == "metric" and value.rpartition(":")[0].endswith(".py"):
        # A run knows its metric by this name, from whichever folder it is resumed.
        return _beside(folder.expanduser().resolve(), value)
    if name == "staleness" and value and (file := PolicyName.parse(value).location).endswith(".py"):
        return value.replace(file, _beside(folder, file), 1)
    if name.rpartition("_")[2] == "model" and value.startswith("local/"):
        return _if_folder("local/", value, folder)
    return value


def _if_folder(prefix: str, value: str, folder: Path) -> str:
    """Locate what follows the prefix if it names a folder. Otherwise it is a hub id."""
    rest = value.removeprefix(prefix)
    path = _beside(folder, rest.partition("#")[0].partition(":")[0])
    return prefix + _beside(folder, rest) if os.path.isdir(path) else value  # noqa: PTH112


def _beside(folder: Path, path: str) -> str:
    return path if path.startswith("~") else str(folder / path)


def _spelled(name: str) -> str:
    return name.replace("_", "-")
