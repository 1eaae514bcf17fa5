"""Tables that a program already holds: pandas, Polars, Arrow, Hugging Face and Ray Data."""

from __future__ import annotations

import copy
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec import CompositeStage, PreviewInfo, ProcessingStage, RunInfo, SpecError
from curator_exec.toolkit import checks
from curator_exec_stages._base.file_reader import refuse_skipping
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.reading import value_size
from curator_exec_stages._documents.batch import DocumentBatch, from_store
from curator_exec_stages._documents.origin import InMemory
from curator_exec_stages._documents.stores import ArrowRows, DictRows, Store
from curator_exec_stages._formats.ray_dataset import Block, StoredDataset

# Some rows: their typed columns, and the values of those columns that hold Python objects.
Chunk = tuple[Any, dict[str, list[Any]]]
# Where Hugging Face notes what Arrow's types do not say, such as the names of a label's classes.
_FEATURES = b"huggingface"
_SAMPLE_ROWS = 1000
_KINDS = "a pandas, Polars or Arrow table, a Hugging Face dataset or a ray.data.Dataset"


class TableReader(CompositeStage):
    """Reads a table into `DocumentBatch` tasks. A checkpoint knows each batch by its contents.

    Rows keep their order. A NaN in pandas becomes null, and a Hugging Face dataset's images and audio stay encoded. A
    table in memory is copied to one worker, while a lazy one is read a batch at a time from files that the workers must
    see. A Ray dataset is executed first, and must fit in Ray's object store and its spill space.

    Args:
        table: A pandas, Polars or Arrow table, a Hugging Face dataset or a `ray.data.Dataset`. In a pipeline
            file, the name of one or of a function that returns one, as "module:name". A pandas index becomes a
            field, named "index" if it has no name, unless it is unnamed and holds integers.
        batch_rows: The most rows in a batch.
        batch_bytes: About the most data in a batch.
    """

    def __init__(self, table: Any, *, batch_rows: int = 10_000, batch_bytes: int = 8 << 20) -> None:
        self.batch_rows, self.batch_bytes = batch_rows, batch_bytes
        refuse("TableReader", vars(self), batch_rows=checks.whole(1), batch_bytes=checks.whole(1))
        self._table = _checked(_named(table) if isinstance(table, str) else table)
        self._most_rows = sys.maxsize

    def params(self) -> Mapping[str, Any]:
        return {"batch_rows": int(self.batch_rows), "batch_bytes": int(self.batch_bytes)}

    def decompose(self) -> Sequence[ProcessingStage[Any, Any]]:
        name = self.name or type(self).__name__
        lister: type[_List] = _ListBlocks if _is(self._table, "ray.data", "Dataset") else _ListSlices
        if _is(self._table, "datasets", "IterableDataset") and self._table.features is None:
            lister = _ListRows
        return [lister(self, f"{name}.list"), _ReadSlices(self.params(), name)]

    def for_preview(self, preview: PreviewInfo) -> Self:
        reader, table = copy.copy(self), self._table
        reader.batch_rows, reader._most_rows = min(self.batch_rows, preview.rows), preview.rows
        if _is(table, "ray.data", "Dataset"):
            reader._table = table.limit(preview.rows)
        elif _is(table, "pandas", "DataFrame") or _is(table, "polars", "DataFrame", "LazyFrame"):
            reader._table = table.head(preview.rows)
        elif _is(table, "pyarrow", "Table"):  # A mere slice would be pickled with the whole of its buffers.
            reader._table = _from_bytes(_to_bytes(table.slice(0, preview.rows)))
        return reader


def _is(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of these classes, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], c) for c in classes)
    )


def _named(name: str) -> Any:
    try:
        table = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SpecError(
            f'TableReader: table={name!r}: {error}. Use {_KINDS}, or "module:name"; '
            "for files, use a reader such as ParquetReader"
        ) from error
    return table() if callable(table) else table


def _checked(table: Any) -> Any:
    """`table`, in a form that can be read more than once."""
    if _is(table, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise SpecError(
            f"TableReader: the dataset has the splits {', '.join(map(str, table))}: pass one, as in table['train']"
        )
    if _is(table, "pandas", "DataFrame"):
        table = _with_index_as_columns(table)
        table = table.set_axis(list(map(str, table.columns)), axis="columns")
        names = list(table.columns)
    elif _is(table, "ray.data", "Dataset") or _chunker(table):
        names = table.column_names if _is(table, "pyarrow", "Table") else []
    elif hasattr(table, "__arrow_c_stream__") and not (
        _is(table, "pandas", "Series") or _is(table, "polars", "Series")
    ):
        import pyarrow as pa

        return _checked(pa.table(table))
    else:
        raise SpecError(
            f"TableReader: table is a {type(table).__name__}: use {_KINDS}. "
            "For a list of dictionaries, use run([DocumentBatch(rows)])"
        )
    if len(set(names)) < len(names):
        raise SpecError(
            f"TableReader: the table has two columns named {max(names, key=names.count)!r}: rename one"
        )
    return table


def _with_index_as_columns(frame: Any) -> Any:
    """`frame` with its labels as columns. An unnamed index of integers only tells where the rows once stood."""
    index = frame.index
    if index.names == [None] and (index.inferred_type == "integer" or index.empty):
        return frame
    frame = frame.copy(deep=False)
    for level, name in reversed(list(enumerate(index.names))):
        labels = index.get_level_values(level)
        if name is None:
            name = "index" if index.nlevels == 1 else f"level_{level}"
            while name in frame.columns:
                name += "_"
        if name not in frame.columns or frame[name].to_numpy().tolist() != labels.to_numpy().tolist():
            frame.insert(0, name, labels, allow_duplicates=True)  # Refused later, as two columns of one name.
    return frame


def _chunker(table: Any) -> Callable[[int], Iterator[Chunk]] | None:
    """A function that reads `table` in chunks of at most a given number of rows, if it is of a known kind."""
    if _is(table, "pandas", "DataFrame"):
        return lambda rows: (_from_pandas(table.iloc[at : at + rows]) for at in range(0, len(table), rows))
    if _is(table, "pyarrow", "Table"):
        return lambda rows: ((table.slice(at, rows), {}) for at in range(0, len(table), rows))
    if _is(table, "pyarrow.dataset", "Dataset"):
        ahead = {"batch_readahead": 1, "fragment_readahead": 1}
        return lambda rows: ((_as_table(part), {}) for part in table.to_batches(batch_size=rows, **ahead))
    if _is(table, "polars", "DataFrame"):
        return lambda rows: ((part.to_arrow(), {}) for part in table.iter_slices(rows))
    if _is(table, "polars", "LazyFrame"):
        return lambda rows: ((part.to_arrow(), {}) for part in table.collect_batches(chunk_size=rows))
    if (
        _is(table, "datasets", "Dataset") and table.format["type"] == "custom"
    ):  # Arrow would skip the transform.
        return lambda rows: map(_from_lists, table.iter(rows))
    if _is(table, "datasets", "Dataset", "IterableDataset"):
        return lambda rows: (_with_features(part, table) for part in table.with_format("arrow").iter(rows))
    return None


def _with_features(part: Any, dataset: Any) -> Chunk:
    return part.replace_schema_metadata(dataset.features.arrow_schema.metadata), {}


def _as_table(record_batch: Any) -> Any:
    import pyarrow as pa

    return pa.Table.from_batches([record_batch])


def _from_lists(columns: Mapping[str, list[Any]]) -> Chunk:
    import pyarrow as pa

    return pa.table({name: pa.nulls(len(values)) for name, values in columns.items()}), dict(columns)


def _from_pandas(frame: Any) -> Chunk:
    """Columns of objects stay Python values: Arrow would refuse mixed kinds, and give all objects the same keys."""
    import pyarrow as pa

    typed, objects = {}, {}
    for name, column in frame.items():
        if column.dtype == object:
            objects[name] = [
                None if null else value for value, null in zip(column, column.isna(), strict=True)
            ]
        typed[name] = pa.nulls(len(column)) if name in objects else pa.array(column, from_pandas=True)
    return pa.table(typed), objects


def _within(chunk: Chunk, most_bytes: int) -> Iterator[Chunk]:
    """`chunk` in equal parts of about `most_bytes` at most."""
    table, objects = chunk
    size = table.nbytes + sum(
        len(v) for values in objects.values() for v in values if isinstance(v, str | bytes)
    )
    rows = max(len(table) * most_bytes // max(size, 1), 1)
    for at in range(0, len(table), rows):
        yield table.slice(at, rows), {name: values[at : at + rows] for name, values in objects.items()}


def _to_bytes(table: Any) -> bytes:
    import pyarrow as pa

    features = (table.schema.metadata or {}).get(_FEATURES)
    table, sink = table.replace_schema_metadata(features and {_FEATURES: features}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(sink.getvalue())


def _from_bytes(data: bytes) -> Any:
    import pyarrow as pa

    return pa.ipc.open_stream(data).read_all()


@attrs.frozen
class _Slice:
    """The rows from number `start` on, as an Arrow stream and the columns that it leaves null."""

    start: int
    data: bytes = attrs.field(repr=False)
    objects: dict[str, list[Any]] = attrs.field(repr=False)


@attrs.frozen
class _Rows:
    """The rows from number `start` on, of a stream that has no schema."""

    start: int
    rows: list[dict[str, Any]] = attrs.field(repr=False)


class _Part(ProcessingStage[Any, Any]):
    """One of the two stages that the reader stands for."""

    _is_base = True

    def __init__(self, params: Mapping[str, Any], name: str) -> None:
        self._params, self._label = params, name

    def _default_name(self) -> str:
        return self._label

    def params(self) -> Mapping[str, Any]:
        return self._params


class _List(_Part):
    """Yields the run's sources. It alone is sent the table."""

    _is_base = True

    def __init__(self, reader: TableReader, name: str) -> None:
        super().__init__(reader.params(), name)
        self._table, self._most_rows = reader._table, reader._most_rows

    def preflight(self) -> None:
        refuse_skipping(self)

    def _data_sample(self) -> object:
        """Tells this table from another, so that a writer does not replace what was made of that one."""
        reader: Any = copy.copy(self)
        reader._params = {"batch_rows": _SAMPLE_ROWS, "batch_bytes": sys.maxsize}
        return next(reader.process(None), None)


def _refuse_input(task: object) -> None:
    if task is not None:
        raise TypeError("a reader finds its own input: put it first, and call run() without inputs")


class _ListSlices(_List):
    def process(self, task: None) -> Iterator[_Slice]:
        _refuse_input(task)
        chunks, start = _chunker(self._table), 0
        assert chunks
        for chunk in chunks(self._params["batch_rows"]):
            for table, objects in _within(chunk, self._params["batch_bytes"]):
                yield _Slice(start, _to_bytes(table), objects)
                if (start := start + len(table)) >= self._most_rows:
                    return


class _ListRows(_List):
    """For a streamed dataset without features. Arrow would take each batch's columns from its first row."""

    def process(self, task: None) -> Iterator[_Rows]:
        _refuse_input(task)
        held: list[dict[str, Any]] = []
        start = size = 0
        for row in itertools.islice(self._table.with_format(None), self._most_rows):
            held.append({name: _encoded(value) for name, value in row.items()})
            size += value_size(held[-1])
            if len(held) == self._params["batch_rows"] or size >= self._params["batch_bytes"]:
                yield _Rows(start, held)
                start, held, size = start + len(held), [], 0
        if held:
            yield _Rows(start, held)


def _encoded(value: Any) -> Any:
    """`value`, with a decoded picture as Hugging Face stores one."""
    is_picture = _is(value, "PIL.Image", "Image")
    return sys.modules["datasets"].Image().encode_example(value) if is_picture else value


class _ListBlocks(_List):
    def __init__(self, reader: TableReader, name: str) -> None:
        super().__init__(reader, name)
        self._table = StoredDataset(self._table)

    def _data_sample(self) -> object:
        return self._table.sample()

    def before_run(self, run: RunInfo) -> None:
        self._table = self._table.executed(digests=run.checkpointed)

    def after_run(self, run: RunInfo) -> None:
        self._table.release()

    def process(self, task: None) -> Iterator[Block]:
        _refuse_input(task)
        yield from self._table.blocks


class _ReadSlices(_Part):
    def process(self, task: _Slice | _Rows | Block) -> Iterator[DocumentBatch]:
        if isinstance(task, _Rows):
            yield _numbered(DictRows(task.rows), task.start)
            return
        if isinstance(task, _Slice):
            yield _batch((_from_bytes(task.data), task.objects), task.start)
            return
        block, start = task.fetch(), task.start
        chunks = _chunker(_checked(block))
        assert chunks
        for chunk in chunks(self._params["batch_rows"]):
            for table, objects in _within(chunk, self._params["batch_bytes"]):
                yield _batch((_from_bytes(_to_bytes(table)), objects), start)  # A copy lets go of the block.
                start += len(table)


def _numbered(store: Store, start: int) -> DocumentBatch:
    numbers = range(start + 1, start + len(store) + 1)
    return from_store(store, InMemory("the table", "row"), numbers, f"table-{start:012d}")


def _batch(chunk: Chunk, start: int) -> DocumentBatch:
    table, objects = chunk
    batch = _numbered(ArrowRows(table), start)
    for name, values in objects.items():
        batch = batch.with_column(name, values)
    return batch
