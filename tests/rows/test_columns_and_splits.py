from collections.abc import Iterable
from pathlib import Path

import pytest

from flashevolve.data import Dataset, Row, load
from flashevolve.errors import ConfigError

SETS = ("train", "val", "test")


def write(path: Path, rows: Iterable[str], header: str = "text,label") -> str:
    path.write_text("\n".join([header, *rows]))
    return str(path)


def numbered(path: Path, count: int) -> str:
    return write(path, (f"{path.stem} {n},{n % 2}" for n in range(count)))


def wide(folder: Path, header: str) -> str:
    width = len(header.split(","))
    rows = (",".join(f"{letter}{n}" for letter in "abcd"[:width]) for n in range(3))
    return write(folder / "data.csv", rows, header)


def sizes(dataset: Dataset) -> tuple[int, int, int]:
    return len(dataset.train), len(dataset.val), len(dataset.test)


def inputs(rows: list[Row]) -> set[str]:
    return {row["input"].lower() for row in rows}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Question,Answer", ("Question", "Answer")),
        ("label,source,review_text", ("review_text", "label")),
        (",id,symptoms,label", ("symptoms", "label")),
        ("text,diagnosis", ("text", "diagnosis")),
        ("title,context,question,answers", ("context", "question", "answers")),
        ("instruction,input,output", ("instruction", "input", "output")),
    ],
)
def test_obvious_columns_are_guessed(
    tmp_path: Path, header: str, expected: tuple[str, ...]
) -> None:
    dataset = load(wide(tmp_path, header))
    assert (*dataset.inputs, dataset.answer) == expected
    assert dataset.guessed


@pytest.mark.parametrize("header", ["foo,bar", "prompt,question,answer", "text,label,target"])
def test_other_columns_are_listed(tmp_path: Path, header: str) -> None:
    listed = ", ".join(map(repr, header.split(",")))
    with pytest.raises(ConfigError, match=f"cannot tell which column.*{listed}"):
        load(wide(tmp_path, header))


def test_named_inputs_combine_and_the_other_columns_are_kept(tmp_path: Path) -> None:
    path = wide(tmp_path, "Title,Body Text,Team,id")
    dataset = load(path, inputs=["body_text", "title"], answer=" TEAM")
    assert (dataset.inputs, dataset.answer) == (("Body Text", "Title"), "Team")
    assert not dataset.guessed
    assert dataset.rows[0] == {
        "input": "Body Text: b0\nTitle: a0",
        "answer": "c0",
        "additional_context": {},
        "columns": {"id": "d0"},
    }


def test_wrong_names_are_refused(tmp_path: Path) -> None:
    path = wide(tmp_path, "text,label")
    with pytest.raises(ConfigError, match=r"no column 'lable'\. Did you mean 'label'"):
        load(path, answer="lable")
    with pytest.raises(ConfigError, match="both an input and the answer"):
        load(path, inputs=["text"], answer="Text")


def test_rows_may_have_no_answers(tmp_path: Path) -> None:
    path = write(tmp_path / "a.csv", ["a, b", "c", "d"], header="prompt")
    dataset = load(path, inputs=["prompt"], answer="")
    assert [row["input"] for row in dataset.rows] == ["a, b", "c", "d"]
    assert sizes(dataset) == (1, 1, 1)


def test_odd_rows_are_reported(tmp_path: Path) -> None:
    dataset = load(write(tmp_path / "a.csv", ["a,1", "b,", ",2", "c,3", "Total,6"]))
    assert (len(dataset.rows), sizes(dataset)) == (5, (1, 1, 1))
    skipped, total, *_, few = dataset.warnings
    assert "left out 2 of 5 rows for an empty input or answer (line 3, line 4)" in skipped
    assert "line 6: this looks like a total" in total
    assert "only 1" in few


@pytest.mark.parametrize("count", [3, 4, 10, 100])
def test_every_row_lands_in_one_set_and_none_is_empty(tmp_path: Path, count: int) -> None:
    dataset = load(numbered(tmp_path / "a.csv", count))
    assert all(sizes(dataset))
    assert len(dataset.used) == count
    assert inputs(dataset.used) == inputs(dataset.rows)


def test_a_borrowed_row_is_named(tmp_path: Path) -> None:
    path = numbered(tmp_path / "a.csv", 3)
    warnings = [each for seed in range(3) for each in load(path, seed=seed).warnings]
    assert any("set, which borrows line" in warning for warning in warnings)


def test_the_sets_are_near_four_to_three_to_three(tmp_path: Path) -> None:
    assert sizes(load(numbered(tmp_path / "a.csv", 900))) == pytest.approx((360, 270, 270), abs=35)


@pytest.mark.parametrize(("before", "after"), [(130, 150), (40, 41), (900, 2000)])
def test_added_rows_move_no_other(tmp_path: Path, before: int, after: int) -> None:
    old = load(numbered(tmp_path / "a.csv", before))
    lines = [f"A  {n},{n % 3}" for n in reversed(range(after))]
    new = load(write(tmp_path / "b.csv", lines))
    was, now = (
        {" ".join(row["input"].lower().split()): name for name in SETS for row in getattr(d, name)}
        for d in (old, new)
    )
    assert all(now.get(text, name) == name for text, name in was.items())
    assert len(was.keys() - now.keys()) == 0 or "rows are not used" in new.warnings[0]
    assert max(sizes(new)[1:]) <= 300


def test_a_held_out_file_moves_no_row_between_the_other_sets(tmp_path: Path) -> None:
    data, test = numbered(tmp_path / "a.csv", 100), numbered(tmp_path / "b.csv", 5)
    assert inputs(load(data).train) < inputs(load(data, test=test).train)
    assert inputs(load(data).val) < inputs(load(data, test=test).val)


def test_without_a_split_the_rows_keep_their_order_and_places(tmp_path: Path) -> None:
    dataset = load(path := numbered(tmp_path / "a.csv", 2), split=False)
    assert [dataset.place_of(row) for row in dataset.val] == [f"{path}, line 2", f"{path}, line 3"]
    assert (dataset.train, dataset.test, dataset.warnings) == ([], [], ())


def test_only_the_users_metric_gets_unused_columns(tmp_path: Path) -> None:
    path = wide(tmp_path, "text,label,phone,tone")
    assert not any("columns" in row for row in load(path).used)
    assert set(load(path, metric="mine:score").val[0]["columns"]) == {"phone", "tone"}
    assert set(load(path, rubric="Is it {Tone}?").val[0]["columns"]) == {"tone"}


def test_the_seed_decides_the_split(tmp_path: Path) -> None:
    path = numbered(tmp_path / "a.csv", 50)
    assert load(path, seed=1) == load(path, seed=1)
    assert inputs(load(path, seed=1).val) != inputs(load(path, seed=2).val)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("texts", [["a", "A", "b", "B", "c", "d"] * 5, ["a"] * 50 + ["b", "c"]])
def test_rows_with_one_input_stay_together(tmp_path: Path, texts: list[str], seed: int) -> None:
    dataset = load(write(tmp_path / "a.csv", (f"{text},x" for text in texts)), seed=seed)
    sets = [inputs(rows) for rows in (dataset.train, dataset.val, dataset.test)]
    assert all(sets)
    assert sum(map(len, sets)) == len(inputs(dataset.rows))


def test_too_few_rows_are_refused(tmp_path: Path) -> None:
    with pytest.raises(ConfigError, match="takes 3 different inputs, and it has 2"):
        load(numbered(tmp_path / "a.csv", 2))


def test_given_files_are_used_whole(tmp_path: Path) -> None:
    data, val, test = (numbered(tmp_path / f"{n}.csv", n) for n in (70, 400, 11))
    assert sizes(load(data, val=val)) == (70, 400, 0)
    assert sizes(load(data, test=test)) == (38, 32, 11)
    assert sizes(load(data, val=val, test=test)) == (70, 400, 11)
    assert load(data, val=val, test=test).warnings == ()
    with pytest.raises(ConfigError, match=r"empty\.csv has no rows"):
        load(data, val=numbered(tmp_path / "empty.csv", 0))


def test_rows_in_two_files_are_reported(tmp_path: Path) -> None:
    val = write(tmp_path / "val.csv", ["1,Data 3", "0,new"], header="LABEL,Text")
    dataset = load(numbered(tmp_path / "data.csv", 20), val=val)
    assert "val.csv shares 1 of its 2 rows" in dataset.warnings[0]
