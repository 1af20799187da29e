"""Loads the user's files as training, validation and held-out rows.

So rows that are added later move no other, and rows that ask the same stay together.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows.cells import ImageReader
from flashevolve.rows.examples import (
    Example,
    Examples,
    MetricName,
    RowMaker,
    drop_system_turn,
    shared_system_turn,
    with_columns,
)
from flashevolve.rows.layout import Wanted, choose_layout, rubric_columns
from flashevolve.rows.readers import read_table
from flashevolve.rows.row import Row, shown_input, turns_of
from flashevolve.rows.table import excerpt, find_column, name_key
from flashevolve.rows.variables import variables_in

# Puts each row in the training, validation or held-out set, by a hash of the row alone.


# Every candidate is scored on all the validation rows, so more of them buys fewer proposals.
MAX_SCORING_ROWS = 300

_NAMES = ("training", "validation", "held-out")
# Without a held-out set, its 30% go 4 to 3 to the others, whose own rows stay where they are.
_BOUNDS = {3: [(0.4, 0), (0.7, 1), (1.0, 2)], 2: [(0.4, 0), (0.7, 1), (0.7 + 1.2 / 7, 0), (1.0, 1)]}

Group = list[Example]


class Splits(NamedTuple):
    sets: list[list[Example]]
    warnings: list[str]


def split_rows(source: str, examples: Sequence[Example], *, parts: int, seed: int) -> Splits:
    """Return the training rows, then `parts - 1` sets to score on, sized about 4:3 or 4:3:3."""
    groups: dict[str, Group] = {}
    for example in examples:
        groups.setdefault(example.key, []).append(example)
    if len(groups) < parts:
        raise ConfigError(
            f"{source} has too few rows to split: it takes {parts} different inputs, and it has "
            f"{len(groups)}. Add rows (30 or more work best), or pass a second file as --val."
        )
    sets: list[list[Group]] = [[] for _ in range(parts)]
    for key in sorted(groups, key=lambda key: _draw(f"order {seed} {key}")):
        draw = _draw(f"set {seed} {key}")
        sets[next(index for bound, index in _BOUNDS[parts] if draw < bound)].append(groups[key])
    warnings = [_fill(source, sets, index) for index in range(parts) if not sets[index]]
    rows = [list(itertools.chain(*each)) for each in sets]
    if spare := sum(len(each[MAX_SCORING_ROWS:]) for each in rows[1:]):
        warnings.append(
            f"{source}: a set to score on stops at {MAX_SCORING_ROWS} rows, so {spare:,} rows are "
            "not used. To use them all, split the file yourself, and pass --val and --test."
        )
    return Splits([rows[0], *(each[:MAX_SCORING_ROWS] for each in rows[1:])], warnings)


def _draw(text: str) -> float:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def _fill(source: str, sets: list[list[Group]], empty: int) -> str:
    """Lend an empty set a row, and return a warning. The held-out set is the last to lend."""
    lender = next(index for index, groups in enumerate(sets) if len(groups) > 1)
    sets[empty].append(lent := sets[lender].pop())
    return (
        f"{source} has so few rows that none fell in the {_NAMES[empty]} set, which borrows "
        f"{lent[0].position}. With more rows, that one goes back to the {_NAMES[lender]} set."
    )


# Loads the user's files as training, validation and held-out rows.


_FEW_VALIDATION_ROWS = 10


@attrs.frozen
class Dataset:
    """A run's rows. `rows` is the main file in its own order, with what no set holds.

    `system_prompt` is the system turn that all chat rows shared, and no longer hold. `variables`
    are those of the prompt that the rows fill.
    """

    inputs: tuple[str, ...]
    answer: str
    guessed: bool
    rows: list[Row] = attrs.field(repr=False)
    train: list[Row] = attrs.field(repr=False)
    val: list[Row] = attrs.field(repr=False)
    test: list[Row] = attrs.field(repr=False)
    warnings: tuple[str, ...] = ()
    system_prompt: str = ""
    variables: tuple[str, ...] = ()
    _places: dict[int, str] = attrs.field(factory=dict, repr=False, eq=False)

    @property
    def used(self) -> list[Row]:
        """Return the rows of all three sets."""
        return [*self.train, *self.val, *self.test]

    def place_of(self, row: Row) -> str:
        """Say where a row of one of the sets came from, as in "data.csv, line 7"."""
        return self._places.get(id(row), "In the data")


def load(
    data: str,
    *,
    inputs: Sequence[str] = (),
    answer: str | None = None,
    val: str | None = None,
    test: str | None = None,
    seed: int = 0,
    prompt: str = "",
    strict: bool = False,
    rubric: str = "",
    metric: str | MetricName | None = None,
    schema: bool = False,
    keep: Sequence[str] = (),
    split: bool = True,
) -> Dataset:
    """Read `data` and, without `val`, split it. Columns that are not named are guessed.

    Pass `answer=""` for rows with no answers. The variables of `prompt` and of a judge's `rubric`
    take their columns, and `strict` refuses any of the prompt's that has none. `metric` is a name
    as `choose_metric` takes it, and `schema` says that one will be given. Only a user's own metric
    gets every other column; `keep` names more to keep. Without `split`, all rows are in `val`.
    """
    name = MetricName.parse(metric)
    if name == MetricName():
        name = MetricName("judge" if rubric else "json" if schema else "")
    wanted = Wanted(
        inputs=inputs,
        answer=answer,
        prompt=prompt,
        strict=strict,
        needs_answer=name.text != "judge" and not schema,
    )
    table = read_table(data, [each for each in (*inputs, answer) if each])
    layout = choose_layout(table, wanted, images := _images_beside(data))
    kept = [*rubric_columns(table, rubric), *(find_column(table, each) for each in keep)]
    maker = RowMaker(
        layout=layout, metric=name, also_as_columns=kept, needs_answer=wanted.needs_answer
    )
    main = maker.examples(table, images)
    system = shared_system_turn(main)
    if not prompt and set(map(name_key, variables_in(system))) & set(map(name_key, table.columns)):
        layout = choose_layout(table, attrs.evolve(wanted, prompt=system), images)
        maker = attrs.evolve(maker, layout=layout)
        main = maker.examples(table, images)
    given_val, given_test = (
        maker.examples(read_table(path, layout.required), _images_beside(path)) if path else None
        for path in (val, test)
    )
    files = [file for file in (main, given_val, given_test) if file]
    for example in itertools.chain(*(file.every for file in files)):
        drop_system_turn(example.row, system)
    if split:
        sets, notes = _sets(main, given_val, given_test, seed)
    else:
        sets, notes = [[], main.usable, []], []
    rows = [[e.row if name.own else with_columns(e.row, kept) for e in each] for each in sets]
    sources = {id(example): file.source for file in files for example in file.usable}
    places = {
        id(row): f"{sources[id(example)]}, {example.position}"
        for row, example in zip(itertools.chain(*rows), itertools.chain(*sets), strict=True)
    }
    return Dataset(
        layout.sent,
        layout.answer or "".join(layout.assertions[:1]),
        not inputs or answer is None,
        [example.row for example in main.every],
        rows[0],
        rows[1],
        rows[2],
        warnings=(*layout.warnings, *_warnings(files), *notes),
        system_prompt=system,
        variables=tuple(layout.variables),
        places=places,
    )


def _images_beside(path: str) -> ImageReader:
    return ImageReader(Path(path).expanduser().parent)


def _sets(
    main: Examples, val: Examples | None, test: Examples | None, seed: int
) -> tuple[list[list[Example]], list[str]]:
    held_out = test.usable if test else []
    sets, warnings = [main.usable, val.usable if val else []], list[str]()
    if not val:
        sets, warnings = split_rows(main.source, main.usable, parts=2 if test else 3, seed=seed)
    if len(sets[1]) < _FEW_VALIDATION_ROWS:
        warnings.append(
            f"Validation rows: only {len(sets[1])}. Scores will be noisy; more examples would help."
        )
    return [*sets, held_out][:3], warnings


def _warnings(files: Sequence[Examples]) -> Iterator[str]:
    for file in files:
        yield from file.warnings
        turns = (turn for example in file.usable for turn in turns_of(example.row))
        if any(turn["role"] == "system" for turn in turns):
            yield (
                f"{file.source}: the rows' system turns differ, so none is the seed. "
                "Each row's own is sent after the prompt."
            )
    for first, second in itertools.combinations(files, 2):
        known = {example.key for example in first.usable}
        if shared := [example.row for example in second.usable if example.key in known]:
            yield (
                f"{second.source} shares {len(shared):,} of its {len(second.usable):,} rows with "
                f"{first.source}, such as {excerpt(shown_input(shared[0]))}. "
                "Scores may be too high."
            )
