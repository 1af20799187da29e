"""Defines the table that every reader returns, its limits, and how its header is found."""

import difflib
import re
import statistics
import unicodedata
from collections.abc import Iterable, Sequence

import attrs

from flashevolve.errors import ConfigError


@attrs.frozen
class Record:
    """One row of a file, at a `position` such as "line 7". `cells` may lack empty columns."""

    position: str
    cells: dict[str, object]


@attrs.frozen
class Table:
    """A file's columns and rows. `columns` repeats a name when the file does."""

    source: str
    columns: tuple[str, ...]
    records: list[Record]
    warnings: tuple[str, ...] = ()
    images: tuple[str, ...] = ()  # the columns that a hub data set declares to be images


def excerpt(text: str, length: int = 40) -> str:
    """Quote a file's text in a message: short, and with control characters escaped."""
    return repr(text if len(text) <= length else text[:length] + "…")


def listing(items: Iterable[str], most: int = 30) -> str:
    everything = list(items)
    shown, hidden = ", ".join(everything[:most]), len(everything) - most
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


# Limits. docs/reference/data.md states those on bytes and rows.


MAX_BYTES = 200_000_000
MAX_LINE_BYTES = 32_000_000
MAX_IMAGE_BYTES = 20_000_000
MAX_ROWS = 500_000
MAX_COLUMNS = 5_000
MAX_CELLS = 10_000_000
MAX_DEPTH = 64

_USE_A_SAMPLE = "Use a sample: a few thousand rows are plenty to evolve a prompt."


def check_bytes(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"{source} holds over {MAX_BYTES // 10**6} MB of data. {_USE_A_SAMPLE}")


def check_line(source: str, line: int, size: int) -> None:
    if size > MAX_LINE_BYTES:
        raise ConfigError(
            f"{source}, line {line} holds over {MAX_LINE_BYTES // 10**6} MB, the limit for one "
            "line. Shorten that row, or if the line holds many rows, save one to a line."
        )


def check_image(place: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ConfigError(
            f"{place}: the image is over {MAX_IMAGE_BYTES // 10**6} MB. Scale it down."
        )


def check_shape(source: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise ConfigError(f"{source} has over {MAX_ROWS:,} rows. {_USE_A_SAMPLE}")
    if columns > MAX_COLUMNS:
        raise ConfigError(f"{source} has over {MAX_COLUMNS:,} columns. Keep those you need.")
    if rows * columns > MAX_CELLS:
        raise ConfigError(f"{source} has over {MAX_CELLS:,} cells. {_USE_A_SAMPLE}")


def too_deep(place: str) -> ConfigError:
    return ConfigError(f"{place}: values nest over {MAX_DEPTH} levels deep. Flatten them.")


# Columns by name


_INPUT_NAME = re.compile(
    "(input|question|prompt|text|review|query|problem|sentence|message|instruction|context|"
    "passage|document|content|comment|tweet|utterance|choice|option)s?( text)?"
)
_ASKING_NAME = re.compile("question|instruction|query")
_SUPPORTING_NAME = re.compile("(context|passage|document|input)s?")
ANSWER_NAME = re.compile(
    "(expected ?|correct |gold |true |final |preferred |model ?)?(answer|label|target|output|"
    "sentiment|class|category|intent|response|completion|solution)s?|expected|gold|ground truth"
)
_EXPECTED_NAME = re.compile(r"(expected|correct |gold|ground truth|ideal|reference).*")
_PRODUCED_NAME = re.compile(r"(model ?)?(output|response|completion)s?(\..+)?")
_RARER_ANSWER_NAME = re.compile(
    "(ideal|reference|golden)s?( answers?| reply| response| output)?|answer ?(key|index|idx)|"
    "correct( option| choice)?|(expected )?reply|expected json|tags?|annotations"
)
# Exports and logs wrap what was asked, or a whole row, in an object of one of these names.
REQUEST_NAME = re.compile("(model ?)?inputs?|request( body)?|body|params|kwargs|vars|data|item")
_ENVELOPES = re.compile(rf"(({REQUEST_NAME.pattern})\.)+|(in|out)put_(?!\d)", re.IGNORECASE)
_BOOKKEEPING_NAME = re.compile(
    r"(.* )?(id|idx|index|key)|#|row|column \d+|unnamed: \d+|(trace|span|dataset|record)id"
    r"|dataset ?name|(created|updated)( ?at)?|lead time|annotator"
)


def name_key(name: str) -> str:
    """Return a column's name without the differences that nobody means: case, spacing, width."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", " ", visible).strip().casefold()


def field_name(column: str) -> str:
    """Return a column's name without the envelopes around it: `ticket` for `inputs.ticket`."""
    envelopes = _ENVELOPES.match(column)
    return column[envelopes.end() :] if envelopes else column


def is_inside(path: str, column: str) -> bool:
    """Say whether a path leads into a column."""
    return path.startswith(f"{column}.")


def names_the_columns(cells: Sequence[str], wanted: Sequence[str]) -> bool:
    """Say whether the cells hold the wanted names or, with none wanted, an obvious pair."""
    keys = {name_key(cell) for cell in cells if len(cell) < 10_000}
    if wanted:
        return all(keys & {name_key(name), name_key(name.partition(".")[0])} for name in wanted)
    return any(map(_INPUT_NAME.fullmatch, keys)) and any(map(ANSWER_NAME.fullmatch, keys))


def columns_named(table: Table, name: str) -> list[str]:
    """Return the columns that `name` could mean, by the closest kind of match that there is."""
    key = name_key(name)
    return (
        [column for column in table.columns if column == name]
        or [column for column in table.columns if name_key(column) == key]
        or [column for column in table.columns if name_key(field_name(column)) == key]
    )


def find_column(table: Table, name: str) -> str:
    """Return the table's own spelling of `name`."""
    matches = columns_named(table, name)
    if len(matches) > 1:
        raise ConfigError(
            f"{table.source} has {len(matches)} columns named {name!r}. Rename all but one."
        )
    if not matches:
        near = difflib.get_close_matches(name, table.columns, n=1)
        hint = f" Did you mean {excerpt(near[0])}?" if near else ""
        raise ConfigError(f"{table.source} has no column {name!r}.{hint} {_inventory(table)}")
    return matches[0]


def is_answer_name(column: str) -> bool:
    return any(usual.fullmatch(name_key(column)) for usual in (ANSWER_NAME, _RARER_ANSWER_NAME))


def named_like_inputs(columns: Sequence[str]) -> list[str]:
    return named_like(_INPUT_NAME, columns)


def belong_together(inputs: Sequence[str]) -> bool:
    """Say whether the columns are a question and what it is about, as in SQuAD or Alpaca."""
    asking, supporting = named_like(_ASKING_NAME, inputs), named_like(_SUPPORTING_NAME, inputs)
    return len(asking) == 1 and len(supporting) == len(inputs) - 1


def named_like_answers(columns: Sequence[str]) -> list[str]:
    """Return the columns with the likeliest names. What was expected outranks what was produced."""
    roots = {column: name_key(column).partition(".")[0] for column in columns}
    answers = [column for column in columns if is_answer_name(roots[column])]
    if any(_EXPECTED_NAME.fullmatch(roots[column]) for column in answers):
        answers = [column for column in answers if not is_produced_name(column)]
    if any(roots[column] in ("answer", "final answer") for column in answers):
        answers = [column for column in answers if roots[column] != "solution"]
    return (
        [column for column in answers if ANSWER_NAME.fullmatch(roots[column])]
        or answers
        or [column for column in columns if is_answer_name(field_name(column))]
        or [column for column in columns if column.startswith("output_")]
    )


def is_produced_name(column: str) -> bool:
    return _PRODUCED_NAME.fullmatch(name_key(column)) is not None


def named_like(usual: re.Pattern[str], columns: Sequence[str]) -> list[str]:
    """Return the columns with a usual name or, failing that, the fields that have one."""
    whole = [column for column in columns if usual.fullmatch(name_key(column))]
    return whole or [column for column in columns if usual.fullmatch(name_key(field_name(column)))]


def candidates(columns: Sequence[str]) -> list[str]:
    """Return the columns that are not ids or row numbers."""
    return [name for name in columns if not _BOOKKEEPING_NAME.fullmatch(name_key(field_name(name)))]


def only(table: Table, role: str, found: Sequence[str]) -> str:
    """Return the one column found for the input or the answer, or ask the user to name it."""
    if len(set(found)) != 1:
        several = ", once for each that the model needs" if role == "input" else ""
        judge = (
            " Rows with no answers need --metric judge." if role == "answer" and not found else ""
        )
        raise ConfigError(
            f"{table.source}: cannot tell which column holds the {role}. "
            f"Name it with --{role}{several}.{judge} {_inventory(table)}"
        )
    return find_column(table, found[0])


def _inventory(table: Table) -> str:
    objects = ((name, x) for name, x in table.records[0].cells.items() if isinstance(x, dict))
    hint = "(If those are values, add a first row that names the columns.)"
    if paths := [excerpt(f"{name}.{key}") for name, fields in objects for key in fields]:
        hint = f"A path names a field inside one, such as {listing(paths, most=6)}."
    return f"Its columns are {listing(map(excerpt, table.columns))}. {hint}"


# Grids, and their headers


HEADER_SEARCH_ROWS = 50


@attrs.frozen
class GridRow:
    position: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def collect(source: str, rows: Iterable[tuple[str, Sequence[str]]]) -> list[GridRow]:
    """Return the rows that hold anything, tidied, and stop reading at a limit."""
    grid: list[GridRow] = []
    for position, cells in rows:
        tidied = [_tidy(cell) for cell in cells]
        if any(tidied):
            check_shape(source, len(grid), len(tidied))
            grid.append(GridRow(position, tidied))
    return grid


def find_named_header(grid: Sequence[GridRow], wanted: Sequence[str]) -> int | None:
    top = grid[:HEADER_SEARCH_ROWS]
    # A title may be nothing but a column's name.
    least = min(2, max((row.filled for row in top), default=0))
    for index, row in enumerate(top):
        if row.filled >= least and names_the_columns(row.cells, wanted):
            return index
    return None


def to_table(source: str, grid: Sequence[GridRow], wanted: Sequence[str]) -> Table:
    if not grid:
        return Table(source, (), [])
    start = _find_header(grid, wanted)
    header = grid[start].cells
    body = [row for row in grid[start + 1 :] if not _repeats(header, row.cells)]
    names = {
        index: " ".join(name.split()) or f"column {index + 1}"
        for index, name in enumerate(header)
        if name or any(index < len(row.cells) and row.cells[index] for row in body)
    }
    for row in body:
        _check_width(source, header, row)
    return Table(source, tuple(names.values()), [_record(names, row) for row in body])


def _tidy(cell: str) -> str:
    # In a cell of several lines, the first line's indentation may matter.
    trimmed = cell.strip()
    return cell.rstrip() if "\n" in trimmed else trimmed


def _find_header(grid: Sequence[GridRow], wanted: Sequence[str]) -> int:
    for names in (wanted, ()):
        if (index := find_named_header(grid, names)) is not None:
            return index
    top = grid[:HEADER_SEARCH_ROWS]
    usual = statistics.median_high(row.filled for row in top)
    if usual == 1 and " " in "".join(top[0].cells):  # a title above a file of one column
        return next((n for n, row in enumerate(top) if named_like_inputs(row.cells)), 0)
    # An index column has no name, so the header may be one cell short.
    least = usual - 1 if usual > 2 else usual
    return next(index for index, row in enumerate(top) if row.filled >= least)


def _repeats(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Say whether a row repeats the header, as in files joined end to end."""
    pairs = zip(header, cells, strict=False)
    return len(cells) == len(header) and all(name_key(a) == name_key(b) for a, b in pairs)


def _check_width(source: str, header: Sequence[str], row: GridRow) -> None:
    if len(row.cells) <= len(header):
        return
    named = max(index for index, name in enumerate(header) if name) + 1
    if any(row.cells[named:]):
        raise ConfigError(
            f"{source}, {row.position}: {len(row.cells)} cells under a header of {len(header)}. "
            "Put double quotes around a value that holds the separator, or name the extra column."
        )


def _record(names: dict[int, str], row: GridRow) -> Record:
    cells = enumerate(row.cells)
    return Record(row.position, {names[index]: cell for index, cell in cells if index in names})
