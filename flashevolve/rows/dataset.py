"""Loads the user's files as training, validation and held-out rows, and checks rows from Python.

A row's set is drawn from a hash of what it asks, or of its group, so rows that are added later move
no other, and rows that would give each other away stay together. A held-out row must be evidence of
its own: a copy of another, or of a row that a search has used, is left out.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from flashevolve._util.diagnostics import announce
from flashevolve.errors import ConfigError
from flashevolve.rows.answers import option_columns
from flashevolve.rows.cells import ImageReader, as_text, is_image_name, value_at
from flashevolve.rows.examples import (
    Example,
    Examples,
    MetricName,
    RowMaker,
    drop_system_turn,
    row_key,
    shared_system_turn,
    with_columns,
)
from flashevolve.rows.layout import Wanted, choose_layout, opened, rubric_columns
from flashevolve.rows.readers import read_table
from flashevolve.rows.row import (
    Row,
    is_chat,
    is_whole_request,
    own_images,
    prompt_of,
    shown_input,
    texts_under,
    turns_of,
)
from flashevolve.rows.table import (
    REQUEST_NAME,
    Record,
    Table,
    columns_named,
    excerpt,
    find_column,
    named_like,
    named_like_answers,
)
from flashevolve.rows.templates import needed
from flashevolve.rows.tools import is_tool_column, read_tools
from flashevolve.rows.variables import variables_in
from flashevolve.values import Json, plain

GROUP = "split_group"
"""The key of a row that holds its group's label, if it is in one."""

_FEW_VALIDATION_ROWS = 10
_LONG_TEXT = 300  # characters, which different rows do not share by chance

# Every candidate is scored on all the validation rows, so more of them buys fewer proposals.
MAX_SCORING_ROWS = 300

FEW_ROWS = 100
"""With fewer rows than this, a held-out part could show only a large gain."""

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
    first: dict[str, str] = {}
    for example in examples:
        label = first.setdefault(example.key, example.row.get(GROUP, example.key))
        groups.setdefault(label, []).append(example)
    is_grouped = any(GROUP in example.row for example in examples)
    if len(groups) < parts:
        units = "groups" if is_grouped else "inputs"
        raise ConfigError(
            f"{source} has too few rows to split: it takes {parts} different {units}, and it has "
            f"{len(groups)}. Add rows (30 or more work best), or pass a second file as --val."
        )
    sets: list[list[Group]] = [[] for _ in range(parts)]
    for key in sorted(groups, key=lambda key: _draw(f"order {seed} {key}")):
        draw = _draw(f"set {seed} {key}")
        sets[next(index for bound, index in _BOUNDS[parts] if draw < bound)].append(groups[key])
    warnings = [_fill(source, sets, index) for index in range(parts) if not sets[index]]
    if is_grouped:  # a row of each group in turn, so that a set that is cut short keeps them all
        sets = [
            [list(filter(None, turn)) for turn in itertools.zip_longest(*each)] for each in sets
        ]
    rows = [list(itertools.chain(*each)) for each in sets]
    if spare := sum(len(each[MAX_SCORING_ROWS:]) for each in rows[1:]):
        warnings.append(
            f"{source}: a set to score on stops at {MAX_SCORING_ROWS} rows, so {spare:,} rows are "
            "not used. To use them all, split the file yourself, and pass --val and --test."
        )
    return Splits([rows[0], *(each[:MAX_SCORING_ROWS] for each in rows[1:])], warnings)


def folds_of(rows: Sequence[Json], folds: int, seed: int, seen: Collection[str]) -> list[list[int]]:
    """Deal the groups of rows into folds, each answer in turn, and return each fold's places.

    Rows that an earlier search has `seen` are in no fold.
    """
    labels, fresh, groups = groups_of(rows), unseen(rows, set(seen)), dict[str, list[int]]()
    for place, label in enumerate(labels):
        groups.setdefault(label, []).append(place)
    answers = {labels[place]: str(rows[place].get("answer")) for place in fresh}
    if not (isinstance(folds, int) and 2 <= folds <= len(answers)):
        raise ConfigError(
            "cross-validation takes two or more folds, and no more than there are groups or "
            f"different new rows; got {folds!r} for {len(answers):,}"
        )
    order = sorted(answers, key=lambda label: (answers[label], _draw(f"fold {seed} {label}")))
    return [sorted(n for label in order[k::folds] for n in groups[label]) for k in range(folds)]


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


def group_label(value: object) -> str:
    """Return the label of the group that a cell names. The cell may be a whole document."""
    return hashlib.blake2b(
        as_text(value).strip().encode(errors="replace"), digest_size=8
    ).hexdigest()


def grouped(examples: Sequence[Example], table: Table, column: str | None) -> None:
    """Label a table's rows with their groups. A row whose cell is empty is in none."""
    name = column and find_column(table, column)
    for example, record in zip(examples, table.records, strict=True):
        if name and as_text(cell := record.cells.get(name)).strip():
            example.row[GROUP] = group_label(cell)


def groups_of(rows: Iterable[Json]) -> list[str]:
    """Return a label for each row, which it shares with its group and with its copies."""
    first: dict[str, str] = {}
    return [first.setdefault(key := _key_of(row), _group_of(row) or key) for row in rows]


def keys_of(rows: Iterable[Json]) -> set[str]:
    """Return what identifies these rows and their groups."""
    return {key for row in rows for key in (_key_of(row), _group_of(row)) if key}


def unseen(rows: Sequence[Json], seen: Collection[str]) -> list[int]:
    """Return the places of the rows that are no copies, and whose keys are not among `seen`."""
    places: dict[str, int] = {}
    for place, row in enumerate(rows):
        if (key := _key_of(row)) not in seen and _group_of(row) not in seen:
            answer = row.get("answer") if isinstance(row, dict) else None
            places.setdefault(f"{key} {answer}", place)
    return list(places.values())


def _group_of(row: Json) -> str | None:
    return row.get(GROUP) if isinstance(row, dict) else None


def _key_of(row: Json) -> str:
    if isinstance(row, dict) and isinstance(row.get("input"), str):
        values = found if isinstance(found := row.get("variables"), dict) else {}
        return row_key(row, [row["input"], *map(as_text, values.values())])[:16]
    return group_label(json.dumps(row, sort_keys=True, default=repr))


@attrs.frozen
class Dataset:
    """A run's rows. `rows` is the main file in its own order, with what no set holds.

    `system_prompt` is the system turn that all chat rows shared, and no longer hold. `variables`
    are those of the prompt that the rows fill. If it `is_whole`, every row both trains and
    validates.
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
    is_whole: bool = False
    _places: dict[int, str] = attrs.field(factory=dict, repr=False, eq=False)

    @property
    def used(self) -> list[Row]:
        """Return the rows of all three sets."""
        return self.val if self.is_whole else [*self.train, *self.val, *self.test]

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
    prompt: str | Mapping[str, str] = "",
    tools: Sequence[Mapping[str, Any]] = (),
    strict: bool = False,
    is_jinja: bool = False,
    rubric: str = "",
    metric: str | MetricName | None = None,
    schema: bool = False,
    keep: Sequence[str] = (),
    split: bool = True,
    group: str | None = None,
    whole_below: float = 0,
) -> Dataset:
    """Read `data` and, without `val`, split it. Columns that are not named are guessed.

    Pass `answer=""` for rows with no answers. The variables of `prompt` and of a judge's `rubric`
    take their columns, and `strict` refuses any of the prompt's that has none. `metric` is a name
    as `choose_metric` takes it, and `schema` says that one will be given. Only a user's own metric
    gets every other column; `keep` names more to keep. Without `split`, `data` is all in `val`.
    Rows with one value in the column `group` go to one set, and count as one observation.
    `tools` are offered with every row, in place of its own. Fewer rows than `whole_below` are not
    split, unless `val` or `test` is given. `is_jinja` says that the prompt is, even with no tags.
    """
    seed_prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
    name = MetricName.parse(metric)
    if name == MetricName():
        name = MetricName("judge" if rubric else "json" if schema else "")
    wanted = Wanted(
        inputs=inputs,
        answer=answer,
        prompt=prompt_of(seed_prompt),
        strict=strict,
        is_whole=is_whole_request(seed_prompt),
        needs_answer=name.text != "judge" and not schema,
        answer_is_json=schema or name.text == "json",
        others=[*variables_in(rubric), *keep, *filter(None, [group])],
    )
    table = opened(read_table(data, [each for each in (*inputs, answer) if each]), wanted.names)
    layout = choose_layout(table, wanted, images := _images_beside(data))
    kept = [*rubric_columns(table, rubric), *(find_column(table, each) for each in keep)]
    maker = RowMaker(
        layout=layout,
        metric=name,
        also_as_columns=kept,
        needs_answer=wanted.needs_answer,
        offered=read_tools("tools", list(tools)),
        is_jinja=is_jinja,
    )
    main = maker.examples(table, images)
    system = shared_system_turn(main)
    if not wanted.prompt and any(columns_named(table, name) for name in needed(system)):
        layout = choose_layout(table, attrs.evolve(wanted, prompt=system), images)
        maker = attrs.evolve(maker, layout=layout)
        main = maker.examples(table, images)
    grouped(main.every, table, group)

    def read(path: str) -> Examples:
        other = opened(read_table(path, layout.required), [*layout.required, *wanted.others])
        examples = maker.examples(other, _images_beside(path))
        grouped(examples.every, other, group)
        return examples

    given_val, given_test = (read(path) if path else None for path in (val, test))
    files = [file for file in (main, given_val, given_test) if file]
    for example in itertools.chain(*(file.every for file in files)):
        drop_system_turn(example.row, system)
    is_whole = not (val or test) and len(main.usable) < whole_below
    if is_whole := is_whole and len(set(groups_of(x.row for x in main.usable))) >= len(_NAMES):
        sets, notes = [main.usable, main.usable, []], list[str]()
    elif split:
        sets, notes = _sets(main, given_val, given_test, seed)
    else:
        sets, notes = with_fresh_test([], main.usable, given_test.usable if given_test else [])
    rows = [[e.row if name.own else with_columns(e.row, kept) for e in each] for each in sets]
    sources = {id(example): file.source for file in files for example in file.usable}
    places = {
        id(row): f"{sources[id(example)]}, {example.position}"
        for row, example in zip(itertools.chain(*rows), itertools.chain(*sets), strict=True)
    }
    return Dataset(
        layout.sent,
        layout.answer or "".join(layout.assertions[:1]),
        not (inputs or wanted.is_whole) or answer is None,
        [example.row for example in main.every],
        rows[0],
        rows[1],
        rows[2],
        warnings=(
            *layout.warnings,
            *_warnings(files, given_test),
            *notes,
            *([] if group else _shared_input(main)),
        ),
        system_prompt=system,
        variables=tuple(layout.variables),
        is_whole=is_whole,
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
    sets, more = with_fresh_test(*[*sets, held_out][:3])
    return sets, [*warnings, *more]


def with_fresh_test(train: Group, val: Group, test: Group) -> Splits:
    """Return the three sets, less the held-out rows that would be no evidence of their own."""
    searched = (*train, *val)
    asked = {example.key for example in searched}
    # The keys catch what the rows cannot, such as copies that differ in a column of ids.
    new = list({(x.key, x.row["answer"]): x for x in test if x.key not in asked}.values())
    fresh = unseen([each.row for each in new], keys_of(each.row for each in searched))
    warning = (
        f"Held-out rows: {len(test) - len(fresh):,} of {len(test):,} are left out, since they "
        "repeat another, or a row or group that the search uses."
    )
    return Splits(
        [train, val, [new[n] for n in fresh]], [warning] if len(fresh) < len(test) else []
    )


def _shared_input(file: Examples) -> Iterator[str]:
    """Warn if most rows share a long text with some others, as questions on a document do."""

    def passages(row: Row) -> set[str]:
        whole = shown_input(row)
        parts = [whole[:_LONG_TEXT], whole[-_LONG_TEXT:], *whole.split("\n")]
        return {part for part in parts if len(part) >= _LONG_TEXT}

    rows = [passages(row) for row in {each.key: each.row for each in file.usable}.values()]
    counts = Counter(itertools.chain(*rows))
    # A text that nearly every row has is a template, and sets none apart.
    shared = {text for text, times in counts.items() if 1 < times <= 0.8 * len(rows)}
    if 2 * (sharing := sum(not shared.isdisjoint(each) for each in rows)) > len(rows):
        yield (
            f"{file.source}: {sharing:,} rows share a long text with others, such as "
            f"{excerpt(min(shared))}. A gain may hold only for those texts. Give --group COL, "
            "with the column that says which text a row is about."
        )


def _warnings(files: Sequence[Examples], test: Examples | None) -> Iterator[str]:
    for file in files:
        yield from file.warnings
        turns = (turn for example in file.usable for turn in turns_of(example.row))
        if any(turn["role"] == "system" for turn in turns):
            yield (
                f"{file.source}: the rows' system turns differ, so none is the seed. "
                "Each row's own is sent after the prompt."
            )
    for first, second in itertools.combinations((x for x in files if x is not test), 2):
        known = {example.key for example in first.usable}
        if shared := [example.row for example in second.usable if example.key in known]:
            yield (
                f"{second.source} shares {len(shared):,} of its {len(second.usable):,} rows with "
                f"{first.source}, such as {excerpt(shown_input(shared[0]))}. "
                "Scores may be too high."
            )


# Rows from Python, which are converted if they are in a file's forms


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


def in_a_file_form(rows: Sequence[Any], seed: Mapping[str, str], keys: Iterable[str]) -> bool:
    """Say whether rows lack text under `keys` because they hold chats, lists or the like."""
    if not all(isinstance(row, Mapping) for row in rows):
        return False
    if any(is_tool_column("tools", [x.get("tools")]) and "calls" not in x for x in rows):
        return True
    variables = needed(prompt_of(seed))
    paths = [name.split(".") for name in variables if "." in name]
    if any(value_at(dict(rows[0]), steps) is not None for steps in paths):
        return True
    unusual = [row for row in rows if not all(isinstance(row.get(key), str) for key in keys)]
    if not unusual:
        return is_whole_request(seed) and not any("variables" in row for row in rows)
    names = list(map(str, unusual[0]))
    return (
        any(is_chat(value) for value in unusual[0].values())
        or any(isinstance(unusual[0].get(x), dict) for x in named_like(REQUEST_NAME, names))
        or any(name.startswith("expected") for name in named_like_answers(names))
        or isinstance(unusual[0].get("answer", unusual[0].get("answers")), list | dict)
        or any(name.startswith("__expected") or is_image_name(name) for name in names)
        or bool(option_columns(names) or set(names) & set(variables))
    )


def converted(
    name: str,
    given: Sequence[Any],
    seed: Mapping[str, str],
    *,
    metric: MetricName,
    needs_answer: bool,
    rubric: str,
) -> list[Row]:
    """Read rows as `flashevolve.data.load` reads a file's."""
    cells = [{str(key): value for key, value in row.items()} for row in given]
    columns = tuple(dict.fromkeys(key for row in cells for key in row))
    is_text = any(isinstance(row.get("input"), str) for row in cells)
    wanted = Wanted(
        inputs=["input"] if is_text else [],
        answer="answer" if "answer" in columns else None,
        prompt=prompt_of(seed),
        is_whole=is_whole_request(seed),
        needs_answer=needs_answer,
        answer_is_json=metric.text == "json",
        others=variables_in(rubric),
    )
    records = [Record(f"row {n}", row) for n, row in enumerate(cells)]
    table = opened(Table(name, columns, records), wanted.names)
    images = ImageReader(Path())
    layout = choose_layout(table, wanted, images)
    kept = rubric_columns(table, rubric)
    maker = RowMaker(layout=layout, metric=metric, also_as_columns=kept, needs_answer=needs_answer)
    made = maker.examples(table, images)
    if unusable := next((each for each in made.every if not each.usable), None):
        raise ConfigError(f"{name}, {unusable.position} has an empty input or answer.")
    for warning in () if is_text else (*layout.warnings, *table.warnings):
        announce(warning)
    system = shared_system_turn(made)
    for example in made.every:
        drop_system_turn(example.row, system)
    if not metric.own:
        return [with_columns(example.row, kept) for example in made.every]
    originals = {record.position: row for record, row in zip(records, given, strict=True)}
    return [_remembering(each.row, originals[each.position]) for each in made.every]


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
