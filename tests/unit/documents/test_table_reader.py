import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, FunctionFilter, JsonlWriter, TableReader, WordCountFilter

ROWS = [{"id": n, "text": "word " * n, "meta": {"url": f"u{n}"}} for n in range(7)]


def frame():
    return pd.DataFrame(ROWS)


def polars(lazy):
    table = pytest.importorskip("polars").DataFrame(ROWS)
    return table.lazy() if lazy else table


def hugging_face(rows=ROWS):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def arrow_dataset():
    import pyarrow.dataset

    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    return pyarrow.dataset.dataset("a.parquet")


def read(reader, *stages, **options):
    return Pipeline("t", [reader, *stages]).run(**{"backend": "local", **options})


def rows_of(result):
    return DocumentBatch.concat(result.outputs).to_pylist()


def ids_in(folder):
    return [json.loads(line)["id"] for path in sorted(folder.glob("*.jsonl")) for line in path.open()]


QUICK = {
    "pandas": frame,
    "pandas with an index": lambda: frame().set_index("id"),
    "arrow": lambda: pa.Table.from_pylist(ROWS),
    "arrow stream": lambda: pa.Table.from_pylist(ROWS).to_reader(2),
    "arrow dataset": arrow_dataset,
}
SLOW = {
    "polars": lambda: polars(False),
    "polars lazy": lambda: polars(True),
    "hugging face": lambda: hugging_face(ROWS[::-1]).sort("id"),
    "hugging face stream": lambda: hugging_face().to_iterable_dataset().map(lambda row: row),
    "hugging face transform": lambda: hugging_face([{"n": n} for n in range(7)]).with_transform(
        lambda rows: {field: [ROWS[n][field] for n in rows["n"]] for field in ROWS[0]}
    ),
}


@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def test_every_kind_of_table_gives_its_rows_and_resumes(kind):
    reader = TableReader((QUICK | SLOW)[kind](), batch_rows=3)
    result = read(reader, checkpoint_dir="state")
    assert (list(map(len, result.outputs)), rows_of(result)) == ([3, 3, 1], ROWS)
    assert result.outputs[1].locate(1) == "the table, row 5"
    assert read(reader, checkpoint_dir="state").sources_skipped == 3


def test_pandas_values_are_not_retyped():
    table = pd.DataFrame(
        {"any": [1, "a", float("nan")], 0: [{"a": 1}, {"b": 2}, None], "a.b": [b"x", 2, 3.5]}
    )
    table["n"] = pd.array([2**60 + 1, None, 3], "Int64")
    assert rows_of(read(TableReader(table.iloc[::-1])))[::-1] == [
        {"any": 1, "0": {"a": 1}, "a.b": b"x", "n": 2**60 + 1},
        {"any": "a", "0": {"b": 2}, "a.b": 2, "n": None},
        {"any": None, "0": None, "a.b": 3.5, "n": 3},
    ]
    assert read(TableReader(table.iloc[:0])).outputs == []


@pytest.mark.parametrize(
    ("index", "fields"),
    [
        (pd.Index(["a", "b"]), {"index": "b"}),
        (pd.Index([4, 9]), {}),
        (pd.Index(["x", "y"], name="text"), {}),
        (pd.MultiIndex.from_tuples([("a", 0), ("b", 1)], names=[None, "n"]), {"level_0": "b", "n": 1}),
    ],
)
def test_a_pandas_index_of_labels_becomes_fields(index, fields):
    table = pd.DataFrame({"text": ["x", "y"]}, index=index)
    assert rows_of(read(TableReader(table)))[1] == {**fields, "text": "y"}
    assert list(table.columns) == ["text"]


@pytest.mark.slow
def test_a_stream_of_uneven_rows_gives_them_as_they_are():
    def rows():
        yield from [{"a": None}, {"a": "x", "b": {"c": 1}}, {"a": 2, "b": {"d": 2}}]

    stream = pytest.importorskip("datasets").IterableDataset.from_generator(rows)
    result = read(TableReader(stream, batch_rows=2))
    assert (list(map(len, result.outputs)), rows_of(result)) == ([2, 1], list(rows()))


@pytest.mark.slow
def test_hugging_face_features_are_kept():
    datasets = pytest.importorskip("datasets")
    table = hugging_face([{"label": 0}]).cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    for source in (table, table.to_iterable_dataset()):
        (batch,) = read(TableReader(source)).outputs
        assert datasets.Features.from_arrow_schema(batch.to_arrow().schema) == table.features


def test_a_frame_comes_back_as_it_went_in():
    table = frame().assign(at=pd.Timestamp("2020-01-02T03:04:05.123456789Z"), kind=pd.Categorical(["a"] * 7))
    back = DocumentBatch.concat(
        read(TableReader(table, batch_rows=2), WordCountFilter(3)).outputs
    ).to_pandas()
    pd.testing.assert_frame_equal(back, table[3:].reset_index(drop=True))


def test_large_rows_make_short_batches():
    for dtype in object, "str":
        table = pd.DataFrame({"text": pd.Series(["x" * 1000] * 10, dtype=dtype)})
        assert list(map(len, read(TableReader(table, batch_bytes=4500)).outputs)) == [4, 4, 2]


def test_a_resume_redoes_the_batches_whose_contents_changed(tmp_path):
    def run(table):
        writer = JsonlWriter("out", mode="overwrite")
        return read(TableReader(table, batch_rows=2), writer, checkpoint_dir="state")

    run(frame())
    table = frame()[:6]
    table.loc[2, "id"] = 20
    table.at[4, "meta"] = {"url": "moved"}
    assert run(table).sources_skipped == 1
    assert ids_in(tmp_path / "out") == [0, 1, 20, 3, 4, 5]


def test_an_error_names_the_row():
    with pytest.raises(StageError, match="the table, row 1: ZeroDivisionError"):
        read(TableReader(frame()), FunctionFilter(lambda text: 1 / len(text)))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ROWS, "DocumentBatch"),
        ("data/a.parquet", "ParquetReader"),
        (pd.Series([1]), "is a Series"),
        (pd.DataFrame({"a": [1]}, index=pd.Index([2], name="a")), "two columns named 'a'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
    ],
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(SpecError, match=message):
        TableReader(table)


def test_a_pipeline_file_can_name_a_table(tmp_path, monkeypatch):
    (tmp_path / "made_table.py").write_text("import pyarrow\ndef load(): return pyarrow.table({'id': [1]})\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert rows_of(read(TableReader("made_table:load"))) == [{"id": 1}]


def test_a_ray_dataset_is_read_in_order_and_resumes(engine, tmp_path):
    import ray

    def run(last):
        table = ray.data.range(9, override_num_blocks=3).map(
            lambda row: {"id": row["id"] if row["id"] < 8 else last}
        )
        stages = TableReader(table, batch_rows=2), JsonlWriter(tmp_path / "out")
        return read(*stages, backend=engine, checkpoint_dir=tmp_path / "state")

    run(8)
    assert ids_in(tmp_path / "out") == list(range(9))
    assert run(80).sources_skipped == 2
    assert ids_in(tmp_path / "out") == [*range(8), 80]


@pytest.mark.slow
def test_a_preview_reads_only_the_start_of_an_endless_dataset(tmp_path):
    def endless():
        while True:
            yield {"text": "a b"}

    table = pytest.importorskip("datasets").IterableDataset.from_generator(endless)
    assert rows_of(Pipeline("t", [TableReader(table)]).preview(rows=5)) == [{"text": "a b"}] * 5
