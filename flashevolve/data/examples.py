"""Turn a table's records into the rows that a run works on."""

from collections.abc import Sequence
from typing import Any

import attrs

from flashevolve.data.columns import find_column
from flashevolve.data.table import Record, Table, listing
from flashevolve.data.values import as_plain, as_text
from flashevolve.errors import ConfigError

# Holds "input", "answer" and "additional_context", and "columns" if the file has others.
Row = dict[str, Any]


@attrs.frozen
class Examples:
    """One file's rows. `usable` lacks those with no input or no answer."""

    source: str
    rows: list[Row]
    usable: list[Row]
    answer_places: dict[str, str]
    warnings: tuple[str, ...]


def to_examples(table: Table, inputs: Sequence[str], answer: str) -> Examples:
    input_columns = {name: find_column(table, name) for name in inputs}
    answer_column = find_column(table, answer) if answer else None
    others = [c for c in table.columns if c != answer_column and c not in input_columns.values()]
    rows = [_row(record, input_columns, answer_column, others) for record in table.records]
    usable, skipped = [], []
    places: dict[str, str] = {}
    for record, row in zip(table.records, rows, strict=True):
        if row["input"].strip() and (row["answer"] or not answer):
            usable.append(row)
            places.setdefault(row["answer"], f"{table.source}, {record.position}")
        else:
            skipped.append(record.position)
    if not usable:
        names = " and ".join(repr(name) for name in (*inputs, answer) if name)
        raise ConfigError(f"{table.source}: no row has a value in {names}. Fill them in.")
    warnings = table.warnings + _skips(table, skipped) + _total(table, rows[-1])
    return Examples(table.source, rows, usable, places, warnings)


def input_key(row: Row) -> str:
    """Rows with the same key would give each other's answer away."""
    return " ".join(row["input"].casefold().split())


def _row(record: Record, inputs: dict[str, str], answer: str | None, others: list[str]) -> Row:
    parts = {name: as_text(record.cells.get(column)) for name, column in inputs.items()}
    row: Row = {
        "input": _combine(parts),
        "answer": as_text(record.cells.get(answer)).strip() if answer else "",
        "additional_context": {},
    }
    if others:
        row["columns"] = {name: as_plain(record.cells.get(name)) for name in others}
    return row


def _combine(parts: dict[str, str]) -> str:
    if len(parts) == 1:
        return "".join(parts.values())
    return "\n".join(f"{name}: {text}" for name, text in parts.items() if text.strip())


def _total(table: Table, last: Row) -> tuple[str, ...]:
    if input_key(last).rstrip(":") not in {"total", "grand total"} or not last["answer"]:
        return ()
    return (
        f"{table.source}, {table.records[-1].position}: this looks like a total, "
        "but is used as an example. Delete it if it is not one.",
    )


def _skips(table: Table, positions: list[str]) -> tuple[str, ...]:
    if not positions:
        return ()
    return (
        f"{table.source}: left out {len(positions):,} of {len(table.records):,} rows "
        f"for an empty input or answer ({listing(positions, most=5)}).",
    )
