"""What `datasets` finds in the folder of a `HuggingFaceWriter`."""

import os
from pathlib import Path

import pytest

from curator_exec import SpecError, StageError, stage
from curator_exec_stages import DocumentBatch, HuggingFaceWriter, JsonlReader, ParquetReader

datasets = pytest.importorskip("datasets")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda: datasets.load_dataset(os.path.abspath("out"), cache_dir="cache")


def rows_of(splits):
    return {name: split.to_list() for name, split in splits.items()}


def test_splits_stay_apart_and_share_their_features(run, read, put, load):
    put("in/a.jsonl", [{"n": 1, "split": "test"}, {"n": 2, "split": "held_out"}, {"n": 3, "split": "train"}])
    put("in/b.jsonl", [{"n": 4, "split": "train", "tags": ["x"]}])
    run(JsonlReader("in"), HuggingFaceWriter("out"))
    assert list(rows_of(load()).items()) == [
        ("train", [{"n": 3, "tags": None}, {"n": 4, "tags": ["x"]}]),
        ("test", [{"n": 1, "tags": None}]),
        ("held_out", [{"n": 2, "tags": None}]),
    ]
    assert sorted((row["n"], row["split"]) for row in read(ParquetReader("out")))[1] == (2, "held_out")


def test_the_names_of_labels_are_kept_even_if_the_first_file_has_none(run, load):
    label = datasets.ClassLabel(names=["bad", "good"])
    datasets.Dataset.from_dict({"text": ["late"]}).to_parquet("in/a.parquet")
    labelled = datasets.Dataset.from_dict({"text": ["early"], "label": [1], "part": ["test"]})
    labelled.cast_column("label", label).to_parquet("in/b.parquet")
    train = stage(lambda batch: batch.with_column("part", [part or "train" for part in batch.column("part")]))
    run(ParquetReader("in"), train, HuggingFaceWriter("out", "part"))
    assert [split.features["label"] for split in load().values()] == [label, label]


@pytest.mark.parametrize(("row", "field"), [({"n": 1}, "split"), ({"split": "test"}, None)])
def test_rows_without_splits_are_for_training(run, load, row, field):
    run(HuggingFaceWriter("out", field), inputs=[DocumentBatch([row], name="test")])
    assert rows_of(load()) == {"train": [row]}


def test_later_runs_update_the_splits_and_keep_what_the_user_wrote(run, put, load):
    def write(n, split, mode):
        run(JsonlReader(put("a.jsonl", [{"n": n, "split": split}])), HuggingFaceWriter("out", mode=mode))
        return {name: list(rows["n"]) for name, rows in load().items()}

    assert write(1, "train", "update") == {"train": [1]}
    card = Path("out/README.md")
    card.write_text(card.read_text().replace("configs", "license: mit\nconfigs") + "Fähren\n\n---\n", "utf-8")
    assert write(2, "train", "update") == {"train": [2]}
    assert write(3, "test", "append") == {"train": [2], "test": [3]}
    assert write(4, "validation", "overwrite") == {"validation": [4]}
    assert card.read_text("utf-8").startswith("---\nlicense: mit\n")
    assert card.read_text("utf-8").endswith("Fähren\n\n---\n")
    card.write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(SpecError, match=r"README\.md is not a dataset card"):
        write(5, "train", "update")


@pytest.mark.parametrize(
    ("first", "second", "field", "message"),
    [
        ({"split": "test"}, {"n": 1}, "split", r"rows in b\.parquet have no split"),
        ({"split": "test"}, {"split": "held-out"}, "split", r"b\.jsonl, line 1: .* cannot name a split"),
        ({"split": "test"}, {"split": "all"}, "split", "cannot name a split"),
        ({"split": "test"}, {"split": 1}, "split", "cannot name a split"),
        ({"part": "test"}, {"Part": "test"}, "part", r"b\.jsonl, line 1: the field 'part' is null or absent"),
    ],
)
def test_a_row_whose_split_is_unclear_fails_the_run(run, put, first, second, field, message):
    put("in/a.jsonl", [{"n": 0, **first}])
    put("in/b.jsonl", [second])
    with pytest.raises(StageError, match=message):
        run(JsonlReader("in"), HuggingFaceWriter("out", field))
    assert not os.path.exists("out/README.md")
