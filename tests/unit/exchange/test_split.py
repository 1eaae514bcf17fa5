import pytest

from curator_exec import Branch, CuratorError, Pipeline
from curator_exec_stages import DocumentBatch, FunctionFilter, Split

HALVES = {"train": 0.5, "val": 0.5}


def run(*stages, rows=2000):
    batch = DocumentBatch({"text": f"page {n}"} for n in range(rows))
    return DocumentBatch.concat(Pipeline("split", list(stages)).run([batch], backend="local").outputs)


def test_the_usual_split_never_changes():
    assert (
        "".join(name[0] for name in run(Split(HALVES), rows=24).column("split")) == "vvvtttvvtvvvttvvttvvtttt"
    )


def test_a_split_of_a_sample_keeps_its_fractions():
    sample = Split({"keep": 0.2, "rest": 0.8}, output_field="sample")
    splits = run(sample, FunctionFilter("keep".__eq__, text_field="sample"), Split(HALVES)).column("split")
    assert 0.4 < splits.count("val") / len(splits) < 0.6


def test_a_second_split_by_the_same_hash_is_refused_except_in_another_branch():
    with pytest.raises(CuratorError, match=r"same hash.*another seed"):
        run(Split(HALVES), Split({"train": 0.9, "test": 0.1}, overwrite=True))
    assert len(run(Split(HALVES), Split(HALVES, seed=1, overwrite=True), rows=3)) == 3
    assert len(run(Branch({"a": [Split(HALVES)], "b": [Split(HALVES)]}), rows=3)) == 6
