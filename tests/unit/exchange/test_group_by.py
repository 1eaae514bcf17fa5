import random

import pyarrow as pa
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, GroupBy, JsonlReader, JsonlWriter
from curator_exec_stages._sampling import grouping, permuting


def run(*stages, inputs=None, **options):
    return Pipeline("test", stages).run(inputs, backend="local", **options)


def summary(rows):
    if len(rows) != 2:
        yield {"ids": [row["id"] for row in rows]}
        yield from rows[1:3]


def best(rows):
    return max(rows, key=lambda row: row["score"])


@pytest.mark.parametrize("seed", range(8))
def test_groups_equal_those_of_a_dictionary(through, monkeypatch, seed):
    rng = random.Random(seed)
    for module in (grouping, permuting):
        monkeypatch.setattr(module, "BATCH_BYTES", 3000)
    values = [*range(rng.choice([2, 60])), "1", [1], {"a": 1}]
    rows = [{"id": n, "m": {"key": "hot" if rng.random() < 0.4 else rng.choice(values)}} for n in range(150)]
    groups = {}
    for row in rows:
        groups.setdefault(repr(row["m"]), []).append(row)
    found = through(GroupBy("m.key", summary), rows, rng)
    assert found.rows == [result for group in groups.values() for result in summary(group)]
    assert found.drops["no_output"] == 2 * sum(len(group) == 2 for group in groups.values())
    assert found.drops.total() + len(found.rows) == len(rows)
    assert found.metrics["groups"] == len(groups)


@pytest.mark.parametrize("fn", [best, lambda rows: {**best(rows)}, lambda rows: [best(rows)]])
def test_a_chosen_row_keeps_its_line_and_its_exact_values(jsonl, tmp_path, fn):
    lines = ['{"k":1,"score":0.10,"text":"first"}', '{"k":1,"score":0.70,"text":"second"}']
    reader = JsonlReader(jsonl("a.jsonl", *lines))
    assert run(reader, GroupBy("k", fn)).outputs[0].locate(0).endswith("a.jsonl, line 2")
    run(reader, GroupBy("k", fn), JsonlWriter(tmp_path / "out"))
    assert (tmp_path / "out/part-00000.jsonl").read_text() == lines[1] + "\n"
    table = pa.table({"k": pa.array([1, 1], pa.int8()), "score": pa.array([1, 2], pa.float32())})
    assert run(GroupBy("k", fn), inputs=[DocumentBatch(table)]).outputs[0].to_arrow() == table.slice(1)


@pytest.mark.parametrize("job_bytes", [2000, 10**7])
def test_a_group_past_the_limit_is_refused_by_name_before_any_call(jsonl, shrink, tmp_path, job_bytes):
    shrink(job_bytes)
    data = jsonl("a.jsonl", *({"site": "big.example" if n % 2 else n} for n in range(100)))
    reader, state = JsonlReader(data, batch_bytes=200), tmp_path / "state"
    with pytest.raises(
        StageError, match=r"site='big\.example', which starts at .*a\.jsonl, line 2, has 50 rows"
    ):
        run(reader, GroupBy("site", lambda rows: 1 / 0, max_group_megabytes=0.005), checkpoint_dir=state)
    result = run(reader, GroupBy("site", lambda rows: rows[0]), checkpoint_dir=state)
    assert [result.stages[f"GroupBy{step}"].rows_out for step in (".index", ".exchange", "")] == [0, 0, 51]


@pytest.mark.parametrize(
    ("row", "fn", "fault"),
    [
        ({"K": 2}, list, "the row lacks the field 'k'. It has K"),
        ({"k": None}, list, "the field 'k' is null"),
        ({"k": 0}, lambda rows: {"x": 1 / rows[0]["k"]}, "ZeroDivisionError"),
        ({"k": 0}, lambda rows: None if rows[0]["k"] else "text", "TypeError: the function gave a str"),
    ],
)
def test_a_bad_row_or_result_is_named(jsonl, row, fn, fault):
    with pytest.raises(StageError, match=rf"a\.jsonl, line 2: {fault}"):
        run(JsonlReader(jsonl("a.jsonl", {"k": 1}, row)), GroupBy("k", fn))
