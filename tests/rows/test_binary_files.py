"""Excel workbooks and Parquet, each skipped where its extra is not installed."""

import datetime
import json
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from flashevolve.data import load
from flashevolve.errors import ConfigError
from flashevolve.rows import table as limits

SHEET = [["text", "label"], ["a", "x"], ["b", "y"], ["c", "x"]]


def workbook(folder: Path, sheets: Mapping[str, Sequence[Sequence[object]]]) -> str:
    book = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return str(folder / "book.xlsx")


def parquet(folder: Path, columns: Mapping[str, object]) -> str:
    table = pytest.importorskip("pyarrow").table(columns)
    pytest.importorskip("pyarrow.parquet").write_table(table, folder / "data.parquet")
    return str(folder / "data.parquet")


def answers(path: str) -> list[str]:
    return [row["answer"] for row in load(path, val=path).rows]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1.256, "0.0", "1.256"),
        (0.07, "0%", "7%"),
        (8.0, "General", "8"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        ("NA", "General", "NA"),
        (datetime.date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
        ("#DIV/0!", "General", ""),
    ],
)
def test_a_cell_reads_as_typed(
    tmp_path: Path, value: object, number_format: str, shown: str
) -> None:
    path = workbook(tmp_path, {"Data": SHEET})
    book = pytest.importorskip("openpyxl").load_workbook(path)
    book["Data"].cell(2, 2, value).number_format = number_format
    book.save(path)
    assert answers(path) == [shown, "y", "x"]


def test_the_table_is_found_among_titles_and_notes(tmp_path: Path) -> None:
    offset: list[list[object]] = [[None, *row] for row in SHEET]
    offset[2] += [None, "check this one"]
    path = workbook(tmp_path, {"Read me": [["Notes"]], "Data": [["Survey"], [], *offset]})
    assert answers(path) == ["x", "y", "x"]


def test_two_sheets_of_rows_need_a_choice(tmp_path: Path) -> None:
    path = workbook(tmp_path, {"Train": SHEET, "Val": [SHEET[0], ["d", "z"]]})
    with pytest.raises(ConfigError, match=r"'Train', 'Val'.*book\.xlsx#Train"):
        load(path)
    with pytest.raises(ConfigError, match="no sheet 'Test'"):
        load(f"{path}#Test")
    assert answers(f"{path}#val") == ["z"]


def test_parquet_values_become_text_and_plain_data(tmp_path: Path) -> None:
    arrow = pytest.importorskip("pyarrow")
    columns = {
        "Text": ["a", "b", "c"],
        "label": arrow.array([0.1, float("nan"), None], "float32"),
        "meta": [{"on": datetime.date(2024, 3, 1), "tags": [1]}, None, None],
    }
    path = parquet(tmp_path, columns)
    assert answers(path) == ["0.1", "", ""]
    extra = load(path, val=path).rows[0]["columns"]
    assert json.dumps(extra) == '{"meta": {"on": "2024-03-01", "tags": [1]}}'


def test_the_size_limit_counts_unpacked_data(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    paths = [
        workbook(tmp_path, {"Data": [SHEET[0], *([f"{n}" * 9000, "x"] for n in range(30))]}),
        parquet(tmp_path, {"text": ["a" * 9000] * 30, "label": ["x"] * 30}),
    ]
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    for path in paths:
        assert Path(path).stat().st_size < limits.MAX_BYTES
        with pytest.raises(ConfigError, match="MB of data"):
            load(path)


def test_a_cut_off_file_is_refused(tmp_path: Path) -> None:
    for path in workbook(tmp_path, {"Data": SHEET}), parquet(tmp_path, {"text": ["a"]}):
        Path(path).write_bytes(Path(path).read_bytes()[:100])
        with pytest.raises(ConfigError, match="is not a readable"):
            load(path)


def test_a_missing_extra_is_named(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "data.parquet").write_bytes(b"PAR1")
    with zipfile.ZipFile(tmp_path / "data.xlsx", "w") as archive:
        archive.writestr("sheet", "")
    for extra, module in {"xlsx": "openpyxl", "parquet": "pyarrow"}.items():
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ConfigError, match=rf"pip install 'flashevolve\[{extra}\]'"):
            load(str(tmp_path / f"data.{extra}"))
