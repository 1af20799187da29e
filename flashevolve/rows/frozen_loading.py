"""Loads files as rows of an input, an answer and every other column."""

from collections.abc import Sequence

import attrs

from flashevolve.rows import table as columns
from flashevolve.rows.cells import as_plain, as_text
from flashevolve.rows.dataset import Dataset
from flashevolve.rows.frozen_splits import split
from flashevolve.rows.readers import read_table
from flashevolve.rows.row import Row
from flashevolve.rows.table import Table, find_column


def load(
    data: str,
    *,
    inputs: Sequence[str] = (),
    answer: str | None = None,
    val: str | None = None,
    test: str | None = None,
    seed: int = 0,
) -> Dataset:
    """Read `data` and, without `val`, split it. Columns that are not named are guessed."""
    guessed = not inputs or answer is None
    table = _read(data, inputs, answer)
    inputs, answer = _choose_columns(table, inputs, answer)
    rows = _rows(table, inputs, answer)
    train, given_val, given_test = (
        [row for row in each if row["input"].strip() and (row["answer"] or not answer)]
        for each in (
            rows,
            *(_rows(_read(f, inputs, answer), inputs, answer) if f else [] for f in (val, test)),
        )
    )
    if val:
        sets = [train, given_val, given_test]
    elif test:
        sets = [*split(table.source, train, parts=2, seed=seed), given_test]
    else:
        sets = split(table.source, train, parts=3, seed=seed)
    return Dataset(inputs, answer, guessed, rows, sets[0], sets[1], sets[2], table.warnings)


def _read(path: str, inputs: Sequence[str], answer: str | None) -> Table:
    table = read_table(path, [name for name in (*inputs, answer) if name])
    return attrs.evolve(table, columns=tuple(c for c in table.columns if c not in table.images))


def _choose_columns(
    table: Table, inputs: Sequence[str], answer: str | None
) -> tuple[tuple[str, ...], str]:
    chosen = tuple(dict.fromkeys(find_column(table, name) for name in inputs))
    if answer is None:
        taken = chosen or columns.named_like_inputs(table.columns)
        free = [column for column in table.columns if column not in taken]
        usual = columns.named_like(columns.ANSWER_NAME, free)
        answer = columns.only(table, "answer", usual or columns.candidates(free if taken else []))
    elif answer:
        answer = find_column(table, answer)
    if not chosen:
        free = [column for column in table.columns if column != answer]
        usual = columns.named_like_inputs(free)
        chosen = (columns.only(table, "input", usual or columns.candidates(free)),)
    return chosen, answer


def _rows(table: Table, inputs: Sequence[str], answer: str) -> list[Row]:
    input_columns = {name: find_column(table, name) for name in inputs}
    answer_column = find_column(table, answer) if answer else None
    others = [c for c in table.columns if c != answer_column and c not in input_columns.values()]
    rows = []
    for cells in (record.cells for record in table.records):
        parts = {name: as_text(cells.get(column)) for name, column in input_columns.items()}
        lines = "\n".join(f"{name}: {text}" for name, text in parts.items() if text.strip())
        row: Row = {
            "input": "".join(parts.values()) if len(parts) == 1 else lines,
            "answer": as_text(cells.get(answer_column)).strip() if answer_column else "",
            "additional_context": {},
        }
        if others:
            row["columns"] = {name: as_plain(cells.get(name)) for name in others}
        rows.append(row)
    return rows
