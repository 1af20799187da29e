"""CSV, TSV, JSON and JSONL, as people really save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashevolve.data import Dataset, load
from flashevolve.errors import ConfigError
from flashevolve.rows import table

PAIRS = [("Café, très bon", "007"), ('Said "no"; left', "NA"), ("Two\nlines", "1.50")]
CSV = 'text,label\n"Café, très bon",007\n"Said ""no""; left",NA\n"Two\nlines",1.50\n'
BODY = CSV.partition("\n")[2]
OBJECTS = [{"text": text, "label": label} for text, label in PAIRS]
JSONL = "".join(json.dumps(item) + "\n" for item in OBJECTS)


def read(folder: Path, content: str | bytes, name: str = "data.csv") -> Dataset:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load(str(path), val=str(path))


def pairs(dataset: Dataset) -> list[tuple[str, str]]:
    return [(row["input"], row["answer"]) for row in dataset.rows]


def delimited(rows: list[tuple[str, str]], separator: str) -> str:
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("text", "label"), *rows])
    return out.getvalue()


CSV_VARIANTS: dict[str, str | bytes] = {
    "clean": CSV,
    "semicolons": delimited(PAIRS, ";"),
    "tabs": delimited(PAIRS, "\t"),
    "pipes": delimited(PAIRS, "|"),
    "separator hint": "sep=:\n" + delimited(PAIRS, ":"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    **{name: CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "titles": "Reviews\nExported by,Sam\n,\n" + CSV,
    "empty rows": "\n" + CSV.replace("007\n", "007\n\n,\n") + " \n",
    "untidy names": " Text , LABEL\u00a0\n" + BODY,
    "padding": CSV.replace('",007', '"  ,  007 '),
    "nul padding": CSV.replace("007", "007\0\0"),
    "trailing separators": CSV.replace("label", "label,").replace("NA", "NA,"),
    "header again": CSV.replace("NA\n", "NA\n\ufefftext,label\n"),
    "code block": f"```csv\n{CSV}```\n",
}
JSON_VARIANTS = {
    "lines": JSONL,
    "blank lines and marks": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n\ufeff"),
    "keys in another case": JSONL.replace('"label": "NA"', '" Label": "NA"'),
    "bare number": JSONL.replace('"1.50"', "1.50"),
    "indented objects": "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
    "array": json.dumps(OBJECTS),
    "wrapped": json.dumps({"version": 2, "authors": [{"name": "Sam"}], "data": OBJECTS}),
    "by id": json.dumps({f"r{n}": item for n, item in enumerate(OBJECTS)}),
    "columns": json.dumps({key: [item[key] for item in OBJECTS] for key in OBJECTS[0]}),
    "pandas": json.dumps({key: dict(enumerate(o[key] for o in OBJECTS)) for key in OBJECTS[0]}),
    "pandas split": json.dumps({"columns": ["text", "label"], "index": [0, 1, 2], "data": PAIRS}),
    "arrays": json.dumps([("text", "label"), *PAIRS]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_a_csv_variant_reads_like_the_clean_file(tmp_path: Path, variant: str) -> None:
    assert pairs(read(tmp_path, CSV_VARIANTS[variant])) == PAIRS


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_a_json_variant_reads_like_the_clean_file(tmp_path: Path, variant: str, name: str) -> None:
    assert pairs(read(tmp_path, JSON_VARIANTS[variant], name)) == PAIRS


CELLS = st.text('ab ,;|\t"\né', min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;|\t"))
def test_what_a_csv_writer_saves_comes_back(rows: list[tuple[str, str]], separator: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        assert pairs(read(Path(folder), delimited(rows, separator))) == rows


@pytest.mark.parametrize("texts", [['"Great" film', "ok"], ['"Unclosed', "ok", 'a 12"']])
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path: Path, texts: list[str]) -> None:
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert pairs(read(tmp_path, content)) == [(text, "x") for text in texts]


def test_a_long_cell_is_read_whole(tmp_path: Path) -> None:
    rows = [("word, " * 300_000 + "end", "x")]
    assert pairs(read(tmp_path, delimited(rows, ","))) == rows


def test_a_guessed_encoding_is_reported(tmp_path: Path) -> None:
    assert "Windows-1252: line 2" in read(tmp_path, CSV.encode("cp1252")).warnings[0]


def test_damaged_utf8_is_shown_as_it_was_read(tmp_path: Path) -> None:
    assert "CafÃ©" in read(tmp_path, CSV.encode() + b"\xe9,x\n").warnings[0]


@pytest.mark.parametrize("text", ["cafÃ© â€™", "Ω≈ç√∫", "\x1b[0m x\x07", "charset=cp1252 é"])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path: Path, text: str) -> None:
    assert pairs(read(tmp_path, f"q,answer\n{text},x\n")) == [(text, "x")]


def test_json_values_become_text_as_typed(tmp_path: Path) -> None:
    content = '{"text": {"é": [1.50, null]}, "label": true}\n{"text": "cut \\ud83d", "label": 0}'
    assert pairs(read(tmp_path, content)) == [('{"é": [1.50, null]}', "true"), ("cut \ufffd", "0")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "good, cheap,x\n", "a.csv, line 6: 3 cells under a header of 2"),
        ("a.csv", CSV + '"open,x\nmore,y\n', "a.csv, line 6: a cell opens with a double quote"),
        ("a.csv", "text,label\nхороший фильм,да\n".encode("cp1251"), "Save it as UTF-8"),
        ("a.csv", b"text,label\0\1\2\n", "binary data"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text,label\na,\n", "no row has a value in 'text' and 'label'"),
        ("a.csv", "text,label,label\na,b,c\n", "2 columns named 'label'"),
        ("a.csv.gz", b"\x1f\x8b\x08", "Unpack it first"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or password-protected"),
        ("a.jsonl", JSONL + "{'text': 1}", "a.jsonl, line 4, column 2: not valid JSON"),
        ("a.jsonl", JSONL + '{"text": 1, "text": 2}', "line 4: .* key 'text' twice"),
        ("a.jsonl", JSONL + "42", "line 4: found '42' where a row should be"),
        ("a.json", "[]", "has no rows"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "lists of rows: 'train', 'te"),
        ("a.json", '{"text": ["a", "b"], "label": ["x"]}', "columns differ in length"),
        ("a.json", '[{"text": ' + "[" * 70 + "]" * 70 + "}]", "item 1: values nest over 64"),
        ("a.json", "[" * 100_000, "line 1: values nest over 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(
    tmp_path: Path, name: str, content: str | bytes, message: str
) -> None:
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize("content", [CSV, JSONL, json.dumps(OBJECTS)], ids=["csv", "jsonl", "json"])
@pytest.mark.parametrize(
    ("limit", "most", "message"),
    [("MAX_ROWS", 3, "over 2 rows"), ("MAX_COLUMNS", 2, "1 columns"), ("MAX_CELLS", 6, "5 cells")],
)
def test_limits_are_exact(
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    content: str,
    limit: str,
    most: int,
    message: str,
) -> None:
    monkeypatch.setattr(table, limit, most)
    assert pairs(read(tmp_path, content)) == PAIRS
    monkeypatch.setattr(table, limit, most - 1)
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


def test_paths_that_cannot_be_read(tmp_path: Path) -> None:
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    for name, message in {"huge.csv": "over 200 MB", "no.csv": "no file", "": "a folder"}.items():
        with pytest.raises(ConfigError, match=message):
            load(str(tmp_path / name))
