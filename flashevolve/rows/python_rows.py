"""Checks the rows that a Python caller gives, and converts those that are in a file's forms."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flashevolve.errors import ConfigError
from flashevolve.rows.answers import option_columns
from flashevolve.rows.cells import ImageReader, is_image_name
from flashevolve.rows.examples import (
    MetricName,
    RowMaker,
    drop_system_turn,
    shared_system_turn,
    with_columns,
)
from flashevolve.rows.layout import Wanted, choose_layout, rubric_columns
from flashevolve.rows.row import Row, is_chat, own_images, texts_under
from flashevolve.rows.table import Record, Table
from flashevolve.rows.variables import variables_in
from flashevolve.values import plain


class _Copy(dict[str, Any]):
    """A row as plain data for the log, which remembers the row that the user gave."""

    given: Any


def as_given(row: Any) -> Any:
    """Return a row as its user gave it, with any `Decimal`, date or other object in it."""
    return row.given if isinstance(row, _Copy) else row


def listed(name: str, given: Any) -> list[Any]:
    """Return the rows as a list, which may not be empty."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"{name} must be a list of examples, got a {type(given).__name__}")
    if not (rows := list(given)):
        raise ConfigError(f"{name} is empty; it needs at least one example")
    return rows


def text_rows(name: str, given: Any, keys: Iterable[str]) -> list[Row]:
    """Return the rows as plain data. There must be some, each with text under these keys."""
    rows = [_remembering(plain(row), row) for row in listed(name, given)]
    for key in keys:
        for index, row in enumerate(rows):
            if not isinstance(row, dict) or not isinstance(row.get(key), str):
                raise ConfigError(
                    f"{name}[{index}] needs text under {key!r}, as in "
                    f"{{'input': '2 + 2?', 'answer': '4'}}. It is {reprlib.repr(row)}."
                )
    return [_with_image_urls(f"{name}[{index}]", row) for index, row in enumerate(rows)]


def in_a_file_form(rows: Sequence[Any], prompt: str, keys: Iterable[str]) -> bool:
    """Say whether rows lack text under `keys` because they hold chats, lists or the like."""
    if not all(isinstance(row, Mapping) for row in rows):
        return False
    unusual = [row for row in rows if not all(isinstance(row.get(key), str) for key in keys)]
    if not unusual:
        return False
    names = list(map(str, unusual[0]))
    return (
        any(is_chat(value) for value in unusual[0].values())
        or isinstance(unusual[0].get("answer", unusual[0].get("answers")), list | dict)
        or any(name.startswith("__expected") or is_image_name(name) for name in names)
        or bool(option_columns(names) or set(names) & set(variables_in(prompt)))
    )


def converted(
    name: str,
    given: Sequence[Any],
    prompt: str,
    *,
    metric: MetricName,
    needs_answer: bool,
    rubric: str,
) -> list[Row]:
    """Read rows as `flashevolve.data.load` reads a file's."""
    cells = [{str(key): value for key, value in row.items()} for row in given]
    columns = tuple(dict.fromkeys(key for row in cells for key in row))
    table = Table(name, columns, [Record(f"row {n}", row) for n, row in enumerate(cells)])
    wanted = Wanted(
        inputs=["input"] if "input" in columns else [],
        answer="answer" if "answer" in columns else None,
        prompt=prompt,
        needs_answer=needs_answer,
    )
    images = ImageReader(Path())
    layout = choose_layout(table, wanted, images)
    kept = rubric_columns(table, rubric)
    maker = RowMaker(layout=layout, metric=metric, also_as_columns=kept, needs_answer=needs_answer)
    made = maker.examples(table, images)
    if unusable := next((each for each in made.every if not each.usable), None):
        raise ConfigError(f"{name}, {unusable.position} has an empty input or answer.")
    system = shared_system_turn(made)
    for example in made.every:
        drop_system_turn(example.row, system)
    if not metric.own:
        return [with_columns(example.row, kept) for example in made.every]
    return [_remembering(each.row, row) for each, row in zip(made.every, given, strict=True)]


def _remembering(row: Any, given: Any) -> Any:
    try:
        if not isinstance(given, Mapping) or row == given:
            return row
    except (ValueError, TypeError, RuntimeError):  # arrays do not compare to a bool
        pass
    copy = _Copy(row)
    copy.given = given
    return copy


def _with_image_urls(place: str, row: Row) -> Row:
    given = as_given(row).get("images")
    paths = (
        [str(each) for each in given if isinstance(each, str | Path)] if type(given) is list else []
    )
    reader = ImageReader(Path())
    if texts_under(row, "images") == own_images(row) == paths:
        return row
    if not reader.holds_images("images", paths, named=True):
        return row
    copy: Row = _remembering({**row, "images": reader.urls(place, paths)}, as_given(row))
    return copy
