"""Open a data file and hand it to the reader for its format."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs

from flashevolve.data import limits
from flashevolve.data.decoding import decode
from flashevolve.data.read_delimited import read_delimited
from flashevolve.data.read_hub import HUB_PREFIX, read_hub
from flashevolve.data.read_json import read_json
from flashevolve.data.read_parquet import read_parquet
from flashevolve.data.read_xlsx import read_xlsx
from flashevolve.data.table import Table
from flashevolve.errors import ConfigError

_WITH_SHEET = re.compile(r"(.+\.xls[xm])#(.+)", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\[\]])')
_OPENING_FENCE = re.compile(r"```\w* *(?=\n)")
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as plain .xlsx or CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"%PDF-": "a PDF. Save the examples as CSV, TSV, JSON, JSONL, xlsx or Parquet",
}


def read_table(source: str, wanted: Sequence[str] = ()) -> Table:
    """Read `source`, which has at least one row. The `wanted` names help to find its header."""
    table = _read_any(source, wanted)
    if not table.records:
        raise ConfigError(f"{source} has no rows. It needs column names and some examples.")
    return table


def _read_any(source: str, wanted: Sequence[str]) -> Table:
    if source.startswith(HUB_PREFIX):
        return read_hub(source)
    with_sheet = _WITH_SHEET.fullmatch(source)
    name, sheet = with_sheet.groups() if with_sheet else (source, None)
    content = read_bytes(name)
    for signature, problem in _UNREADABLE.items():
        if content.startswith(signature):
            raise ConfigError(f"{source} is {problem}.")
    if content.startswith(b"PK\x03\x04"):
        return read_xlsx(name, content, sheet, wanted)
    if content.startswith(b"PAR1"):
        return read_parquet(source, content)
    text, warnings = decode(source, content)
    text = unfence(text)
    is_json = Path(name).suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    read = read_json if is_json else read_delimited
    return attrs.evolve(read(source, text, wanted), warnings=warnings)


def unfence(text: str) -> str:
    """Examples pasted from a chat come in a Markdown code block. Line numbers stay the same."""
    fence = _OPENING_FENCE.match(text)
    return text[fence.end() :].rstrip().removesuffix("```") if fence else text


def read_bytes(name: str) -> bytes:
    try:
        path = Path(name).expanduser()
        limits.check_bytes(name, path.stat().st_size)
        with path.open("rb") as file:
            # A pipe reports no size.
            content = file.read(limits.MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"There is no file {name!r}. Check the path.") from None
    except IsADirectoryError:
        raise ConfigError(f"{name!r} is a folder. Name a file in it.") from None
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot read {name}: {error}") from None
    limits.check_bytes(name, len(content))
    return content
