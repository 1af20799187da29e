"""Reads a data file as a table: CSV, JSON, Excel, Parquet or a Hugging Face data set."""

import csv
import datetime
import importlib
import io
import itertools
import json
import math
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from flashevolve._util.markup import unfence
from flashevolve.errors import ConfigError
from flashevolve.rows import table
from flashevolve.rows.cells import Numeral, as_text, check_depth
from flashevolve.rows.row import is_chat
from flashevolve.rows.table import Record, Table, excerpt, listing, name_key, names_the_columns

_WITH_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\[\]])')
_YAML_START = re.compile(r"(?:(?:#.*|---|description: .*|)\n)*+(?:prompts|providers|tests):\s")
_PROMPTFOO_KEY = re.compile(r"^(?:prompts|providers|tests|- vars):", re.MULTILINE)
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_MOST_GARBLED = 0.5  # of charset-normalizer's measure, which other alphabets pass as Windows-1252
_SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
_CHUNK_BYTES = 1_000_000
_XLSX, _PARQUET = _BINARY = b"PK\x03\x04", b"PAR1"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as plain .xlsx or CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"%PDF-": "a PDF. Save the examples as CSV, TSV, JSON, JSONL, xlsx or Parquet",
}


def read_table(source: str, wanted: Sequence[str] = ()) -> Table:
    """Read `source`, which has at least one row. The `wanted` names help to find its header."""
    try:
        read = _read_any(source, wanted)
    except MemoryError:
        raise ConfigError(
            f"{source} does not fit in this machine's memory. Use a sample."
        ) from None
    if not read.records:
        raise ConfigError(f"{source} has no rows. It needs column names and some examples.")
    return read


def _read_any(source: str, wanted: Sequence[str]) -> Table:
    if source.startswith(HUB_PREFIX):
        return read_hub(source)
    with_sheet = _WITH_SHEET.fullmatch(source)
    name, sheet = with_sheet.groups() if with_sheet else (source, None)
    content = read_bytes(name)
    for signature, problem in _UNREADABLE.items():
        if content.startswith(signature):
            raise ConfigError(f"{source} is {problem}.")
    if content.startswith(_XLSX):
        return read_xlsx(name, content, sheet, wanted)
    if content.startswith(_PARQUET):
        return read_parquet(source, content)
    text, warnings = to_text(source, content)
    text = unfence(text)
    is_json = Path(name).suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    if not is_json and (Path(name).suffix.lower() in (".yaml", ".yml") or _YAML_START.match(text)):
        raise (
            _promptfoo_config(source)
            if _PROMPTFOO_KEY.search(text)
            else ConfigError(f"{source} is YAML. Save the examples as CSV, JSON or JSONL.")
        )
    read = read_json if is_json else read_delimited
    return attrs.evolve(read(source, text, wanted), warnings=warnings)


def _promptfoo_config(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is a promptfoo configuration, not a table of examples. Save its tests as a JSON "
        "list or as CSV, with the assertions of defaultTest in each, and give its prompt as "
        "--prompt-file."
    )


def read_text(name: str) -> tuple[str, tuple[str, ...]]:
    """Return a user's text file as `to_text` reads it."""
    return to_text(name, read_bytes(name))


def to_text(source: str, content: bytes) -> tuple[str, tuple[str, ...]]:
    """Return the text with line feeds for line ends, and a warning if its encoding is a guess."""
    from charset_normalizer import from_bytes

    allowed = [json.detect_encoding(content).removesuffix("-sig"), "cp1252"]
    readings = from_bytes(
        content, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False
    )
    found = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    guessed = found is not None and found.encoding == "cp1252"
    if found is None or (guessed and found.chaos > _MOST_GARBLED):
        raise ConfigError(f"{source} is not UTF-8, UTF-16 or Windows-1252 text. {_SAVE_AS_UTF8}")
    # Fixed-width exports pad with NULs; binary files have other control characters too.
    if "\0" in str(found) and re.search("[\x01-\x08]", str(found)):
        raise ConfigError(f"{source} holds binary data, not text. {_SAVE_AS_UTF8}")
    text = re.sub(r"\r+\n|\r", "\n", str(found).replace("\0", "").strip("\ufeff\x1a"))
    if not (guessed and (letter := re.search("[^\0-\x7f]", text))):
        return text, ()
    at = letter.start()
    line, sample = text.count("\n", 0, at) + 1, excerpt(text[max(0, at - 15) : at + 15])
    return text, (
        f"{source} is not UTF-8 and was read as Windows-1252: line {line} has {sample}. "
        "If that looks wrong, save the file as UTF-8.",
    )


def read_bytes(name: str) -> bytes:
    try:
        path = Path(name).expanduser()
        table.check_bytes(name, path.stat().st_size)
        with path.open("rb") as file:
            return b"".join(_chunks(name, file))
    except FileNotFoundError:
        raise ConfigError(f"There is no file {name!r}. Check the path.") from None
    except IsADirectoryError:
        raise ConfigError(f"{name!r} is a folder. Name a file in it.") from None
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot read {name}: {error}") from None


def _chunks(name: str, file: BinaryIO) -> Iterator[bytes]:
    """Read a file or a pipe in pieces, and stop as soon as it or one line is past its limit."""
    is_one_document = name.lower().endswith(".json")  # which may well be one long line
    size, line, line_size, has_lines = 0, 1, 0, True
    while chunk := file.read(_CHUNK_BYTES):
        if not size:
            has_lines = not chunk.startswith(_BINARY) and not is_one_document
        size += len(chunk)
        table.check_bytes(name, size)
        lengths = list(map(len, (chunk + b".").splitlines()))
        if has_lines:
            table.check_line(name, line, line_size + lengths[0] - (len(lengths) == 1))
        line_size = lengths[-1] - 1 + (line_size if len(lengths) == 1 else 0)
        line += len(lengths) - 1
        yield chunk


# CSV and TSV, whichever separator they really use


_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # which no text holds, for a file of one column
_SAMPLE_CHARACTERS = 1_000_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)


def read_delimited(source: str, text: str, wanted: Sequence[str]) -> Table:
    # The limit is global to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), table.MAX_BYTES))
    if hint := _EXCEL_HINT.match(text):
        separator, text = hint[1], text[hint.end() :]
    else:
        sample = text[:_SAMPLE_CHARACTERS]
        fits = {candidate: _fit(sample, candidate, wanted) for candidate in _SEPARATORS}
        separator = (
            max(fits, key=fits.__getitem__) if any(map(any, fits.values())) else _NO_SEPARATOR
        )
    return table.to_table(source, _parse(source, text, separator), wanted)


def _fit(sample: str, separator: str, wanted: Sequence[str]) -> tuple[bool, int]:
    """Rank a separator: does it reveal the header, and how many rows does it cut alike?"""
    reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    rows = list(itertools.islice(filter(any, reader), 4 * table.HEADER_SEARCH_ROWS))
    named = any(names_the_columns(row, wanted) for row in rows[: table.HEADER_SEARCH_ROWS])
    alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
    if named and len(wanted) != 1:
        return True, alike
    # Prose has commas and semicolons too, so a file may have one column though some rows are cut.
    top = rows[0] if rows else []
    is_header = len(top) == 1 and (names_the_columns(top, wanted) or table.named_like_inputs(top))
    return (False, 0) if is_header or 2 * alike <= len(rows) else (named, alike)


def _parse(source: str, text: str, separator: str) -> list[table.GridRow]:
    if separator == "\t" and _quotes_are_text(text):
        lines = enumerate(text.split("\n"), 1)
        return table.collect(source, ((f"line {n}", line.split("\t")) for n, line in lines))
    return table.collect(source, _quoted_rows(source, _unpad(text, separator), separator))


def _quotes_are_text(text: str) -> bool:
    """Say whether a TSV's cells were just joined with tabs, and not quoted by a spreadsheet."""
    if '"' not in text:
        return False
    reader = csv.reader(io.StringIO(_unpad(text, "\t")), delimiter="\t", strict=True)
    try:
        swallows_rows = any("\t" in cell and "\n" in cell for row in reader for cell in row)
    except csv.Error:
        return True
    return swallows_rows and len({line.count("\t") for line in text.split("\n") if line}) == 1


def _unpad(text: str, separator: str) -> str:
    """Drop the spaces after a quoted cell, which the csv module takes for an error."""
    if not re.search(f'" +(?:{re.escape(separator)}|$)', text, re.MULTILINE):
        return text
    edge = f"[^{re.escape(separator)}\n]"
    return re.sub(f'(?<!{edge}) *+("(?:[^"]++|"")*+") *+(?!{edge})', r"\1", text)


def _quoted_rows(source: str, text: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error:
        raise ConfigError(
            f"{source}, line {line}: a cell opens with a double quote but does not end with one. "
            'Put quotes around the whole cell, and write each quote inside it twice ("").'
        ) from None


# Parquet


BATCH_ROWS = 256


def read_parquet(source: str, content: bytes) -> Table:
    try:
        # By name, because pyarrow ships no types and may be absent where the code is checked.
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError:
        raise ConfigError(f"To read {source}, run: pip install 'flashevolve[parquet]'") from None
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        return Table(source, tuple(file.schema_arrow.names), _records(source, file))
    except ConfigError:
        raise
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"{source} is not a readable Parquet file ({error}). Export it again."
        ) from error


def _records(source: str, file: Any) -> list[Record]:
    metadata, names = file.metadata, file.schema_arrow.names
    table.check_shape(source, metadata.num_rows, len(names))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    table.check_bytes(source, sum(group.total_byte_size for group in groups))
    return arrow_records(source, names, file.iter_batches(BATCH_ROWS, use_threads=False))


def arrow_records(source: str, names: Sequence[str], batches: Iterable[Any]) -> list[Record]:
    records: list[Record] = []
    size = 0
    for batch in batches:
        # The recorded size counts a repeated value once.
        size += batch.nbytes
        table.check_bytes(source, size)
        for values in zip(*map(_values, batch.columns), strict=True):
            record = Record(f"row {len(records) + 1}", dict(zip(names, values, strict=True)))
            check_depth(f"{source}, {record.position}", record.cells)
            records.append(record)
    return records


def _values(column: Any) -> list[object]:
    if column.type == "float32":
        # Widened directly, 0.1 would become 0.10000000149011612.
        column = column.cast("string").cast("float64")
    return list(column.to_pylist())


# Hugging Face data sets, named as `hf:owner/name:config#split`


HUB_PREFIX = "hf:"

_FORM = "Write it as hf:OWNER/NAME, or as hf:OWNER/NAME:CONFIG#SPLIT."
_SAVED_TO_DISK = ("state.json", "dataset_dict.json")
_MEDIA = {"Audio", "Video", "Pdf"}


def read_hub(source: str) -> Table:
    location, _, split = source.removeprefix(HUB_PREFIX).partition("#")
    name, _, config = location.partition(":")
    if not name:
        raise ConfigError(f"{source!r} names no data set. {_FORM}")
    try:
        # By name, because it ships no types and may be absent where the code is checked.
        datasets = importlib.import_module("datasets")
        load_builder = datasets.load_dataset_builder
    except (ImportError, AttributeError):  # a user's folder of that name imports too
        raise ConfigError(f"To read {source}, run: pip install 'flashevolve[datasets]'") from None
    try:
        folder = Path(name).expanduser()
        if any((folder / marker).is_file() for marker in _SAVED_TO_DISK):
            return _table(source, _load_saved(source, datasets, folder, split))
        builder = load_builder(os.path.expanduser(name), config or None)  # noqa: PTH111
        return _table(source, _load(source, builder, split))
    except ConfigError:
        raise
    except Exception as error:  # the library raises those of the hub, the network and each format
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise ConfigError(f"Cannot load {source}: {cause}. {_FORM}") from error


def _load(source: str, builder: Any, split: str) -> Any:
    if builder.info.splits:  # most sets state them, so a mistake need not wait for the download
        _checked_split(source, builder.info.splits, split)
    builder.download_and_prepare()
    return builder.as_dataset(_checked_split(source, builder.info.splits, split))


def _load_saved(source: str, datasets: Any, folder: Path, split: str) -> Any:
    """Read a folder from `save_to_disk`, whose metadata some versions would take for its rows."""
    saved = datasets.load_from_disk(str(folder))
    sets = saved if isinstance(saved, dict) else {"train": saved}
    splits = {name: datasets.SplitInfo(name, x.data.nbytes, len(x)) for name, x in sets.items()}
    wanted = datasets.ReadInstruction.from_spec(_checked_split(source, splits, split))
    parts = wanted.to_absolute({name: len(rows) for name, rows in sets.items()})
    return datasets.concatenate_datasets(
        [sets[part.splitname].select(range(part.from_, part.to)) for part in parts]
    )


def _checked_split(source: str, splits: Any, wanted: str) -> str:
    """Return what to read, which may join splits and slice them, as in train[:500]+test."""
    wanted = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    location = source.partition("#")[0]
    for part in map(str.strip, wanted.split("+")):
        if (name := part.partition("[")[0]) not in splits:
            raise ConfigError(
                f"{source} has no split {excerpt(name)}. Its splits are {listing(splits)}. "
                f"Name one, as in {location}#{next(iter(splits))}."
            )
        try:
            if name == part:
                table.check_shape(source, splits[name].num_examples or 0, 1)
                table.check_bytes(source, splits[name].num_bytes or 0)
        except ConfigError as error:
            sample = f"{location}#{name}[:2000]"
            raise ConfigError(f"{error} For its first rows, name {sample!r}.") from None
    return str(wanted)


def _table(source: str, dataset: Any) -> Table:
    features = {k: v for k, v in dataset.features.items() if type(v).__name__ not in _MEDIA}
    names = list(features)
    table.check_shape(source, len(dataset), len(names))
    batches = dataset.select_columns(names).with_format("arrow").iter(BATCH_ROWS)
    records = [
        Record(record.position, _named(features, record.cells))
        for record in arrow_records(source, names, batches)
    ]
    images = tuple(name for name in names if type(features[name]).__name__ == "Image")
    return Table(source, tuple(names), records, images=images)


def _named(feature: Any, value: Any) -> Any:
    """Replace each class label's number by its name. Hidden labels are -1, and become empty."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _named(feature.get(key), each) for key, each in value.items()}
    if isinstance(value, list):
        return [_named(getattr(feature, "feature", None), each) for each in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    return value


# JSON and JSON Lines. The content, not the file's name, says which it is.


# Files joined end to end keep their byte-order marks.
_GAP = re.compile(r"[\s,\ufeff]*")


class _RepeatedKey(Exception):
    pass


def read_json(source: str, text: str, wanted: Sequence[str]) -> Table:
    documents = list(_documents(source, text))
    if len(documents) != 1:
        return _to_table(source, documents, wanted)
    items = _items(source, documents[0][1], wanted)
    return _to_table(source, [(f"item {n}", item) for n, item in enumerate(items, 1)], wanted)


def _documents(source: str, text: str) -> Iterator[tuple[str, object]]:
    decoder = json.JSONDecoder(
        parse_int=Numeral, parse_float=Numeral, object_pairs_hook=_unique_keys
    )
    line, counted, end, count = 1, 0, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted, count = line + text.count("\n", counted, start), start, count + 1
        table.check_shape(source, count, 1)
        value, end = _decode_at(decoder, text, start, source, line)
        yield f"line {line}", value


def _decode_at(
    decoder: json.JSONDecoder, text: str, start: int, source: str, line: int
) -> tuple[object, int]:
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        origin = f", in the value that starts on line {line}" if line != error.lineno else ""
        raise ConfigError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')}){origin}. Correct it there; JSON takes double "
            "quotes, and no comments or trailing commas."
        ) from None
    except _RepeatedKey as error:
        raise ConfigError(
            f"{source}, line {line}: an object here has the key {error} twice. Keep one."
        ) from None
    except RecursionError:
        raise table.too_deep(f"{source}, line {line}") from None


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKey(excerpt(Counter(key for key, _ in pairs).most_common(1)[0][0]))
    return result


def _items(source: str, document: object, wanted: Sequence[str]) -> list[Any]:
    """Return the rows of a file that holds one value, in any of the usual layouts."""
    match document:
        case list():
            return document
        case {"columns": list(header), "data": list(rows)}:
            return [header, *rows]
        case {"tests": _, "defaultTest": _} | {"tests": _, "prompts": _}:
            raise _promptfoo_config(source)
        case dict() if _is_one_row(source, document, wanted):
            return [document]
        case dict() if document and _holds_columns(document, wanted):
            return _transpose(source, document)
        case dict() if lists := _lists_of_rows(document, wanted):
            if len(lists) > 1:
                raise ConfigError(
                    f"{source} holds several lists of rows: {listing(map(excerpt, lists))}. "
                    "Save each in a file of its own, and pass the others as --val and --test."
                )
            return list(document[lists[0]])
        case dict() if all(isinstance(value, dict) for value in document.values()):
            return list(document.values())
    return [document]


def _is_one_row(source: str, document: dict[str, Any], wanted: Sequence[str]) -> bool:
    """Say whether a file's only object is a row, though it may hold lists of objects."""
    values = list(document.values())
    keys = [list(value) for value in values if isinstance(value, dict)]
    is_lines = source.lower().endswith((".jsonl", ".ndjson"))
    is_named = names_the_columns(list(document), wanted)
    if keys[1:] and keys == keys[:1] * len(values):  # as rows by id have, or pandas' columns
        return is_lines and is_named and not all(map(str.isdigit, keys[0]))
    if all(isinstance(x, list) and not (x and isinstance(x[0], dict)) for x in values):
        return False
    if is_named and not all(isinstance(x, list) for x in values):
        return True
    firsts = (document[key][0] for key in _lists_of_rows(document, wanted))
    holds_rows = any(names_the_columns(list(first), wanted) for first in firsts)
    return (is_lines and not holds_rows) or any(map(is_chat, values))


def _holds_columns(document: dict[str, Any], wanted: Sequence[str]) -> bool:
    """Say whether the layout is {column: [values]}, or pandas' {column: {row number: value}}."""
    columns = document.values()
    if not all(isinstance(column, list | dict) for column in columns):
        return False
    numbered = all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in columns)
    flat = all(isinstance(c, list) and not any(isinstance(v, dict) for v in c) for c in columns)
    return numbered or flat or names_the_columns(list(document), wanted)


def _transpose(source: str, document: dict[str, Any]) -> list[dict[str, object]]:
    if len({len(column) for column in document.values() if isinstance(column, list)}) > 1:
        lengths = (f"{excerpt(name)} has {len(column)}" for name, column in document.items())
        raise ConfigError(
            f"{source}: the columns differ in length ({listing(lengths)}). Fill the gaps with null."
        )
    rows: dict[object, dict[str, object]] = {}
    for name, column in document.items():
        table.check_shape(source, len(column), len(document))
        for index, value in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(index, {})[name] = value
    return list(rows.values())


def _lists_of_rows(document: dict[str, Any], wanted: Sequence[str]) -> list[str]:
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return [key for key in lists if names_the_columns(list(document[key][0]), wanted)] or lists


def _to_table(source: str, items: list[tuple[str, Any]], wanted: Sequence[str]) -> Table:
    table.check_shape(source, len(items), 1)
    for position, item in items:
        check_depth(f"{source}, {position}", item)
    items = [(position, _as_row(item)) for position, item in items]
    if all(isinstance(item, list) for _, item in items):
        rows = ((position, [as_text(cell) for cell in item]) for position, item in items)
        return table.to_table(source, table.collect(source, rows), wanted)
    spellings: dict[str, str] = {}
    records = [_record(source, *item, spellings) for item in items if item[1] not in (None, {})]
    columns = tuple(dict.fromkeys(name for record in records for name in record.cells))
    table.check_shape(source, len(records), len(columns))
    return Table(source, columns, records)


def _as_row(item: object) -> Any:
    """Give columns to a bare list of chat turns, and to the variables of a promptfoo test."""
    match item:
        case [{"role": _, "content": _}, *_]:
            return {"messages": item}
        case {"vars": dict(variables), "assert": list(assertions), **others}:
            options = others.get("options")
            if isinstance(options, dict) and "transform" in options:  # it acts on every assertion
                assertions = [{**x, **options} if isinstance(x, dict) else x for x in assertions]
            return {**variables, "assert": assertions}
    return item


def _record(source: str, position: str, item: object, spellings: dict[str, str]) -> Record:
    if not isinstance(item, dict):
        raise ConfigError(
            f"{source}, {position}: found {excerpt(as_text(item))} where a row should be. "
            'Write each row as an object, such as {"input": "...", "answer": "..."}.'
        )
    return Record(position, dict(zip(_respell(item, spellings), item.values(), strict=True)))


def _respell(keys: Iterable[str], spellings: dict[str, str]) -> list[str]:
    """Give each key the spelling that it first had, unless that would merge two of a row's."""
    typed = [as_text(key) for key in keys]
    usual = [spellings.setdefault(name_key(key), key.strip()) for key in typed]
    return usual if len(set(usual)) == len(usual) else typed


# Excel workbooks, as the sheet shows them


_LAST_EXCEL_ROW = 1_048_576
_PLAIN_FORMAT = re.compile(r"(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")

Sheets = dict[str, list[table.GridRow]]


def read_xlsx(source: str, content: bytes, sheet: str | None, wanted: Sequence[str]) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            table.check_bytes(source, sum(member.file_size for member in archive.infolist()))
        # openpyxl warns of styles and extensions, which have no bearing on the values.
        with warnings.catch_warnings(action="ignore"):
            sheets = _read_sheets(source, content, sheet)
    except ImportError:
        raise ConfigError(f"To read {source}, run: pip install 'flashevolve[xlsx]'") from None
    except ConfigError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged file causes.
        raise ConfigError(
            f"{source} is not a readable Excel workbook ({error}). Save it as .xlsx or CSV."
        ) from error
    if not sheets:
        return Table(source, (), [])
    title = _choose_sheet(source, sheets, wanted)
    return table.to_table(f"{source}#{title}", _pad(source, sheets[title]), wanted)


def _read_sheets(source: str, content: bytes, title: str | None) -> Sheets:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    if title is None:
        chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    else:
        chosen = [sheet for sheet in book.worksheets if sheet.title.casefold() == title.casefold()]
        if not chosen:
            titles = listing(map(excerpt, book.sheetnames))
            raise ConfigError(f"{source} has no sheet {title!r}. Its sheets are {titles}.")
    sheets = {sheet.title: table.collect(source, _rows(source, sheet)) for sheet in chosen}
    return {name: rows for name, rows in sheets.items() if rows}


def _choose_sheet(source: str, sheets: Sheets, wanted: Sequence[str]) -> str:
    titles = [
        title for title, rows in sheets.items() if table.find_named_header(rows, wanted) is not None
    ] or list(sheets)
    if len(titles) > 1:
        raise ConfigError(
            f"{source}: the rows could be on any of the sheets {listing(map(excerpt, titles))}. "
            f"Name one, as in {f'{source}#{titles[0]}'!r}."
        )
    return titles[0]


def _rows(source: str, sheet: Any) -> Iterator[tuple[str, list[str]]]:
    # Some programs record the wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_EXCEL_ROW:
            table.check_shape(source, number, 1)
        cells = [_shown(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        yield f"row {number}", cells


def _pad(source: str, rows: list[table.GridRow]) -> list[table.GridRow]:
    """Give all rows one width, since a note beside the table is one more column."""
    width = max(len(row.cells) for row in rows)
    table.check_shape(source, len(rows) - 1, width)
    return [
        table.GridRow(row.position, row.cells + [""] * (width - len(row.cells))) for row in rows
    ]


def _shown(cell: Any) -> str:
    match cell.value:
        case value if value is None or cell.data_type == "e":
            return ""
        case bool(value):
            return str(value).upper()
        case int(value) | float(value):
            return _shown_number(value, cell.number_format)
        case datetime.datetime() as moment if moment.time() == datetime.time():
            return moment.date().isoformat()
    return re.sub(r"(?:_x000D_|\r)\n?", "\n", str(cell.value))


def _shown_number(value: float, number_format: str | None) -> str:
    """Write a number as its format shows it, as in 007, 1.50 or 15%, but with no rounding."""
    layout = _PLAIN_FORMAT.fullmatch(number_format or "")
    percent = layout["percent"] if layout else ""
    scaled = value * 100 if percent else value
    # Excel keeps 15 digits; any more are the noise of binary arithmetic.
    text = str(scaled) if isinstance(scaled, int) else f"{scaled:.15g}"
    if layout is None or "e" in text:
        return text + percent
    whole, _, decimals = text.partition(".")
    decimals = decimals.ljust(len(layout["decimals"] or ""), "0")
    return whole.zfill(len(layout["whole"])) + (f".{decimals}" if decimals else "") + percent
