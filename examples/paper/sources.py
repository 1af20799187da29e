"""Reads rows from the Hugging Face hub, a download, or the user's own files."""

from __future__ import annotations

import importlib
import os
import random
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import httpx

from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.rows.cells import as_plain
from flashevolve.rows.readers import read_table

Row: TypeAlias = dict[str, Any]

GITHUB = "https://raw.githubusercontent.com"
HUB = "https://huggingface.co"

_ACE = "ace-agent/ace/bcb7cea0504afad6f55fec4845dd4864c9f9eee7/eval/finance/data"
_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv", ".xlsx")
_FILE_NAMES = (("train",), ("val", "valid", "validation", "dev"), ("test",))


class Splits(NamedTuple):
    train: list[Row]
    val: list[Row]
    test: list[Row]


def needed(module: str, package: str = "-e '.[paper]'") -> Any:
    """Import a library that only some tasks use. None of them ships types."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This task needs {module} ({error}). Run: pip install {package}"
        ) from None


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flashevolve", "paper")


def from_hub(name: str, split: str = "train", config: str | None = None) -> Sequence[Row]:
    """Open a data set whose rows are read as they are indexed, so it need not fit in memory."""
    datasets = needed("datasets")
    try:
        rows: Sequence[Row] = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library raises those of the hub, the network and each format
        cause = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"Cannot load {name}: {cause}. If you have the rows, use --data."
        ) from None
    return rows


def from_github(path: str) -> list[Row]:
    """Read the rows of a file on GitHub, whose `path` is OWNER/REPOSITORY/COMMIT/FILE."""
    return from_file(downloaded(GITHUB, path, flag="--data"))


def from_ace(*files: str) -> Splits:
    return Splits(*(from_github(f"{_ACE}/{file}") for file in files))


def downloaded(site: str, path: str, *, flag: str) -> Path:
    """Download a file, unless it is cached. Each path names a commit, so none goes stale."""
    file, url = cache() / path, f"{site}/{path}"
    if file.exists():
        return file
    note(f"Downloading {url}")
    partial = file.with_name(f"{secrets.token_hex(4)}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            if not response.is_success:
                raise OSError(f"HTTP {response.status_code}")
            with partial.open("wb") as out:
                out.writelines(response.iter_bytes())
        return partial.replace(file)
    except (httpx.HTTPError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise ConfigError(f"Cannot download {url}: {cause}. If you have it, use {flag}.") from None
    finally:
        if partial.exists():
            partial.unlink()


def from_file(file: Path) -> list[Row]:
    table = read_table(str(file))
    for warning in table.warnings:
        note(f"warning: {warning}")
    cells = (record.cells.items() for record in table.records)
    return [{column.lower(): as_plain(cell) for column, cell in row} for row in cells]


def from_user(path: Path) -> Splits:
    """Read a folder with a file for each split, or a single file, alone in its folder or not."""
    found = [_named(path, names) for names in _FILE_NAMES] if path.is_dir() else [path]
    match [file for file in found if file]:
        case [train, val, test]:
            return Splits(from_file(train), from_file(val), from_file(test))
        case [only]:
            note(f"Splitting {only} at random: 20% to train, 40% to validate, 40% to test.")
            return gepa_splits(shuffled(from_file(only)))
    raise ConfigError(
        f"{path} must hold train.jsonl, val.jsonl and test.jsonl (or .json, .parquet, .csv). "
        "Or name one file, to have it split."
    )


def _named(folder: Path, names: Sequence[str]) -> Path | None:
    files = (folder / f"{name}{suffix}" for name in names for suffix in _SUFFIXES)
    return next(filter(Path.exists, files), None)


def shuffled(rows: Sequence[Row], seed: int = 0) -> list[Row]:
    copy = list(rows)
    random.Random(seed).shuffle(copy)
    return copy


def gepa_splits(rows: Sequence[Row]) -> Splits:
    """Split as GEPA does: 150 of the last 20%, 300 of the middle 40%, 300 of the first 40%."""

    def drawn(start: float, end: float, size: int) -> list[Row]:
        part = range(int(start * len(rows)), int(end * len(rows)))
        return [
            rows[i] for i in (random.Random(1).sample(part, size) if size < len(part) else part)
        ]

    return Splits(drawn(0.8, 1, 150), drawn(0.4, 0.8, 300), drawn(0, 0.4, 300))


def converted(raw: Splits, convert: Callable[[Row], Row], columns: str) -> Splits:
    """Convert each row to the task's own form. `columns` tells the user what a row needs."""

    def row(split: str, number: int, cells: Row) -> Row:
        try:
            return convert(cells)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise ConfigError(
                f"Cannot use {split} row {number}: {problem}. A row needs {columns}."
            ) from None

    if empty := [split for split, rows in raw._asdict().items() if not rows]:
        raise ConfigError(f"There are too few rows: the {empty[0]} split is empty.")
    return Splits(
        *(
            [row(split, number, cells) for number, cells in enumerate(rows, 1)]
            for split, rows in raw._asdict().items()
        )
    )


def text(row: Row, *names: str) -> str:
    """Return the first filled column of these. Copies of a data set differ in their names."""
    for name in names:
        if isinstance(row.get(name), str | int | float) and (found := str(row[name]).strip()):
            return found
    raise KeyError(names[0])


def pairs(column: Any, first: str, second: str) -> list[tuple[Any, Any]]:
    """Read a list of pairs, which the hub stores as two named lists or as a list of objects."""
    if isinstance(column, dict):
        return list(zip(column[first], column[second], strict=True))
    if not isinstance(column, list):
        raise TypeError(f"found a {type(column).__name__} where a list of pairs should be")
    return [(x[first], x[second]) if isinstance(x, dict) else (x[0], x[1]) for x in column]
