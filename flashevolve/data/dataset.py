"""Load the user's files as training, validation and held-out rows."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from flashevolve.data.columns import choose_columns
from flashevolve.data.examples import Examples, Row, input_key, to_examples
from flashevolve.data.files import read_table
from flashevolve.data.splits import split
from flashevolve.data.table import excerpt

_FEW_VALIDATION_ROWS = 10


@attrs.frozen
class Dataset:
    """`rows` is the main file in its own order, with the incomplete rows that no set holds.

    `answer_places` says where each distinct answer first appears, for messages.
    """

    inputs: tuple[str, ...]
    answer: str
    guessed: bool
    rows: list[Row] = attrs.field(repr=False)
    train: list[Row] = attrs.field(repr=False)
    val: list[Row] = attrs.field(repr=False)
    test: list[Row] = attrs.field(repr=False)
    warnings: tuple[str, ...] = ()
    answer_places: dict[str, str] = attrs.field(factory=dict, repr=False, eq=False)


def load(
    data: str,
    *,
    inputs: Sequence[str] = (),
    answer: str | None = None,
    val: str | None = None,
    test: str | None = None,
    seed: int = 0,
) -> Dataset:
    """Read `data` and, without `val`, split it. Columns that are not named are guessed.

    Pass `answer=""` for rows with no answers, which only a user's metric can score.
    """
    guessed = not inputs or answer is None
    table = read_table(data, [name for name in (*inputs, answer) if name])
    inputs, answer = choose_columns(table, inputs, answer)
    main = to_examples(table, inputs, answer)
    given_val, given_test = (_read_like(path, inputs, answer) for path in (val, test))
    train_rows, val_rows, test_rows = _sets(main, given_val, given_test, seed)
    files = [file for file in (main, given_val, given_test) if file]
    warnings = tuple(_warnings(files, val_rows))
    places = {text: place for file in files[::-1] for text, place in file.answer_places.items()}
    return Dataset(
        inputs, answer, guessed, main.rows, train_rows, val_rows, test_rows, warnings, places
    )


def _read_like(path: str | None, inputs: Sequence[str], answer: str) -> Examples | None:
    if path is None:
        return None
    table = read_table(path, [name for name in (*inputs, answer) if name])
    return to_examples(table, inputs, answer)


def _sets(
    main: Examples, val: Examples | None, test: Examples | None, seed: int
) -> list[list[Row]]:
    if val:
        return [main.usable, val.usable, test.usable if test else []]
    if test:
        return [*split(main.source, main.usable, parts=2, seed=seed), test.usable]
    return split(main.source, main.usable, parts=3, seed=seed)


def _warnings(files: Sequence[Examples], val: Sequence[Row]) -> Iterator[str]:
    for file in files:
        yield from file.warnings
    for first, second in itertools.combinations(files, 2):
        known = set(map(input_key, first.usable))
        if shared := [row for row in second.usable if input_key(row) in known]:
            yield (
                f"{second.source} shares {len(shared):,} of its {len(second.usable):,} rows with "
                f"{first.source}, such as {excerpt(shared[0]['input'])}. Scores may be too high."
            )
    if len(val) < _FEW_VALIDATION_ROWS:
        yield f"Validation rows: only {len(val)}. Scores will be noisy; more examples would help."
