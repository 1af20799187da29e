import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

from flashevolve.data import Contains, Dataset, Exact, Label, Number, choose_metric, load
from flashevolve.errors import ConfigError

ROOT = Path(__file__).parents[2]
PUBLIC_DATA = ROOT.parent / "shared" / "data"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_scoring", None)


def answered(answers: list[str]) -> Dataset:
    rows = "".join(f"q{n};{answer}\n" for n, answer in enumerate(answers))
    Path("data.csv").write_text("question;answer\n" + rows)
    return load("data.csv")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["yes", "no", "yes", "Yes.", "no"], ("label", Label(["no", "yes"]))),
        (["0", "1"] * 3, ("label", Label(["0", "1"]))),
        ([str(n) for n in range(10)] * 3, ("number", Number())),
        (["1,234.50", "$8", "so #### 72"], ("number", Number())),
        (["1,5", "2,25", "3"], ("number", Number())),
        (["007", "012", "045"], ("contains", Contains())),
        (["Paris", "Rome", "Oslo"], ("contains", Contains())),
    ],
)
def test_the_default_suits_the_answers(answers: list[str], expected: object) -> None:
    assert choose_metric(None, answered(answers)) == expected


def test_a_named_metric_wins() -> None:
    assert choose_metric("exact", answered(["1", "2", "3"])) == ("exact", Exact())


@pytest.mark.parametrize(
    ("name", "answers", "message"),
    [
        ("number", ["1", "two", "3"], "data.csv, line 3: the answer 'two' is not a number"),
        (None, ["1", "2", "3", "n/a"], "line 5: the answer 'n/a' is not a number"),
        (None, ["1,5", "1.234", "3"], "line 3: the answer '1.234' is ambiguous"),
        ("label", ["x", "x", "X"], "the data has 1"),
        ("bleu", ["1", "2", "3"], "no metric 'bleu'. Use label, exact, contains, number"),
    ],
)
def test_a_metric_that_cannot_apply_is_refused(
    name: str | None, answers: list[str], message: str
) -> None:
    with pytest.raises(ConfigError, match=message):
        choose_metric(name, answered(answers))


@pytest.mark.parametrize("reference", ["my_scoring:score", "sub/json.py:score"])
def test_a_users_metric_is_imported(reference: str) -> None:
    Path("sub").mkdir()
    for name in "my_scoring.py", "sub/json.py":
        Path(name).write_text("def score(row, reply): return len(reply) / int(row['answer'])")
    name, metric = choose_metric(reference, answered(["1", "2", "3"]))
    assert (name, metric({"answer": "4"}, "ab")) == (reference, 0.5)


@pytest.mark.parametrize(
    ("reference", "code", "message"),
    [
        ("absent_module:score", "", "no module 'absent_module'"),
        ("absent.py:score", "", "no file 'absent.py'"),
        ("my_scoring:", "", "as module:function"),
        ("my_scoring:score", "def grade(a, b): ...", "no function 'score'.*: grade"),
        ("my_scoring:score", "def score(reply): ...", r"two arguments, \(row, reply\)"),
        ("my_scoring:score", "import absent_module", "raised ModuleNotFoundError"),
        ("my_scoring.py:score", "def (", "raised SyntaxError.*line 1"),
    ],
)
def test_a_broken_metric_is_explained(reference: str, code: str, message: str) -> None:
    Path("my_scoring.py").write_text(code)
    with pytest.raises(ConfigError, match=message):
        choose_metric(reference, answered(["1", "2", "3"]))


def test_the_example_file_is_balanced() -> None:
    dataset = load(str(ROOT / "examples" / "reviews.csv"))
    assert Counter(row["answer"] for row in dataset.rows) == {"negative": 60, "positive": 60}
    assert choose_metric(None, dataset) == ("label", Label(["negative", "positive"]))
    assert dataset.warnings == ()


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public data sets are not here")
@pytest.mark.parametrize(
    ("file", "count", "expected"),
    [
        ("reviews/reviews.csv", 130, "label"),
        ("symptom2disease/train.jsonl", 130, "label"),
        ("gsm8k/train.jsonl", 300, "number"),
        ("formula/train.jsonl", 500, "number"),
        ("finer/train.jsonl", 60, "list"),
    ],
)
def test_public_data_sets_need_no_options(file: str, count: int, expected: str) -> None:
    dataset = load(str(PUBLIC_DATA / file))
    name, metric = choose_metric(None, dataset)
    assert (len(dataset.rows), name) == (count, expected)
    assert all(metric(row, row["answer"])[0] == 1 for row in dataset.rows)
