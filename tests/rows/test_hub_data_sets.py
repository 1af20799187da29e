"""Hugging Face data sets, loaded by the real library from a folder laid out as on the hub."""

import sys
from pathlib import Path

import pytest

from flashevolve.data import load
from flashevolve.errors import ConfigError
from flashevolve.rows import table
from flashevolve.rows.readers import read_table

CARD = """---
configs:
- config_name: films
  data_files:
  - {split: train, path: films/train.parquet}
  - {split: test, path: films/test.parquet}
- config_name: sums
  data_files:
  - {split: dev, path: sums/dev.parquet}
---
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    label = datasets.ClassLabel(names=["bad", "good"])
    features = datasets.Features(
        text=datasets.Value("string"), label=label, tags=datasets.List(label)
    )
    for split, labels in {"train": [0, 1, 1], "test": [-1]}.items():
        rows = [{"text": f"00{i}", "label": n, "tags": [1, 0]} for i, n in enumerate(labels)]
        datasets.Dataset.from_list(rows, features).to_parquet(f"owner/name/films/{split}.parquet")
    sums = datasets.Dataset.from_list([{"question": "1+1", "answer": 2}])
    sums.to_parquet("owner/name/sums/dev.parquet")
    Path("owner/name/README.md").write_text(CARD)


def cells(source):
    return [record.cells for record in read_table(source).records]


def test_class_labels_become_their_names():
    assert cells("hf:owner/name:films") == [
        {"text": f"00{i}", "label": label, "tags": ["good", "bad"]}
        for i, label in enumerate(["bad", "good", "good"])
    ]
    assert [row["label"] for row in cells("hf:owner/name:films#test")] == [None]


def test_the_only_split_needs_no_name():
    assert cells("hf:owner/name:sums") == [{"question": "1+1", "answer": 2}]


def test_a_split_that_is_too_large_can_be_sliced(monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    with pytest.raises(ConfigError, match=r"over 2 rows.*films#train\[:2000\]"):
        cells("hf:owner/name:films")
    assert [row["text"] for row in cells("hf:owner/name:films#train[1:]")] == ["001", "002"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:", "names no data set"),
        ("hf:owner/name", "films.*sums"),
        ("hf:owner/name:flims", "films.*sums"),
        ("hf:owner/name:films#dev", "Its splits are train, test"),
        ("hf:owner/name:films#train[x]", "Cannot load"),
    ],
)
def test_mistakes_list_the_choices(source, message):
    with pytest.raises(ConfigError, match=message):
        cells(source)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match=r"flashevolve\[datasets\]"):
        cells("hf:owner/name")


def test_an_image_column_is_sent():
    import datasets

    rows = [{"image": {"bytes": b"GIF89a", "path": "a.gif"}, "text": "What?", "label": "cat"}]
    pictures = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image(decode=False))
    pictures.to_parquet("owner/pictures/train.parquet")
    source = "hf:owner/pictures"
    assert load(source, split=False).val[0]["images"] == ["data:image/gif;base64,R0lGODlh"]


def test_splits_may_be_joined():
    assert [row["label"] for row in cells("hf:owner/name:films#train[2:]+test")] == ["good", None]
    with pytest.raises(ConfigError, match="no split 'dev'"):
        cells("hf:owner/name:films#train+dev")


def test_a_folder_saved_to_disk_gives_its_rows():
    import datasets

    films = datasets.load_dataset("owner/name", "films")
    films.save_to_disk("saved")
    for split in ("", "#test", "#train[1:]+test"):
        assert cells(f"hf:saved{split}") == cells(f"hf:owner/name:films{split}")
    assert cells("hf:saved/train") == cells("hf:owner/name:films")
