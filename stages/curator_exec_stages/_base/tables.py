"""Folders in which a log says which files are the table. Their other files hold deleted or outdated rows."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import unquote

from curator_exec import SpecError, storage
from curator_exec_stages._base.folder_fields import packed
from curator_exec_stages._extras import require

DELTA_LOG = "_delta_log"
# The format, a name in the table's folder, and for a common name, one that must be inside it.
_OTHER_FORMATS = (
    ("an Iceberg table", r"metadata", r".*\.metadata\.json(\.gz)?"),
    ("a Hudi table", r"\.hoodie", None),
    ("a Paimon table", r"snapshot", r"snapshot-\d+"),
    ("a Lance dataset", r"_versions", r".*\.manifest"),
    ("a Hive transactional table", r"(delete_)?delta_\d{7,}_\d{7,}(_\w+)?", None),
    ("a DuckLake table", r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet", None),
    ("the output of a Spark stream", r"_spark_metadata", None),
)
_ANY_MARK = re.compile("|".join(mark for _, mark, _ in _OTHER_FORMATS))
# With these, a table is still its live files, less the rows in their deletion vectors.
_READABLE_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}
_REMEDY = "Load it with its own library and pass that to TableReader, or export it to plain Parquet"


class LiveFile(NamedTuple):
    """What a Delta log says about one of the table's files. See `DatasetFile`."""

    fields: bytes
    deleted: bytes


def refuse_other_tables(folder: storage.Location, names: Collection[str]) -> None:
    """Raise if `folder`, which holds `names`, is a table of a format that is not read."""
    for name in filter(_ANY_MARK.fullmatch, names):
        for kind, mark, inner in _OTHER_FORMATS:
            if re.fullmatch(mark, name) and (
                inner is None or any(re.fullmatch(inner, child) for child in (folder / name).list())
            ):
                raise SpecError(
                    f"{folder} is {kind}, whose files may hold rows that were deleted or never committed. {_REMEDY}"
                )


def delta_files(folder: storage.Location) -> dict[str, LiveFile]:
    """The files of the Delta table's latest version, by their whole paths."""
    require(f"the Delta table {folder}", "delta", "deltalake")
    import deltalake
    import pyarrow as pa

    # The library has its own clients for stores, with other options. A copy of the log works for every fsspec URL.
    with tempfile.TemporaryDirectory() as scratch:
        copy = storage.locate(storage.locate(scratch).resolved())
        try:
            _copy_log(folder, copy)
            table = deltalake.DeltaTable(copy.path)
            _refuse_features(folder, table)
            deleted = _deleted_rows(folder, copy, table)
            actions = pa.table(table.get_add_actions(flatten=False))
            nulls = {
                field.name: pa.scalar(None, field.type) for field in pa.schema(table.schema().to_arrow())
            }
        except (deltalake.exceptions.DeltaError, KeyError, ValueError) as error:
            cause = str(error).replace(copy.path, str(folder))
            raise SpecError(f"the log of the Delta table {folder} cannot be read: {cause}") from error
    files, known = {}, {}
    for row, name in enumerate(map(unquote, actions["path"].to_pylist())):
        values = dict(actions["partition"][row].items()) if "partition" in actions.column_names else {}
        if (key := repr(values)) not in known:
            known[key] = packed(nulls | values)
        files[(folder / name).path] = LiveFile(known[key], deleted.get(name, b""))
    return files


def _copy_log(folder: storage.Location, copy: storage.Location) -> None:
    """Copies the log from its last checkpoint on."""
    log = folder / DELTA_LOG
    names = [entry.path[len(log.path) + 1 :] for entry in log.walk()]
    first = json.loads((log / "_last_checkpoint").read())["version"] if "_last_checkpoint" in names else 0
    needed = [name for name in names if not name[:20].isdecimal() or int(name[:20]) >= first]
    log.map(lambda name: (copy / DELTA_LOG / name).write((log / name).read()), needed)


def _refuse_features(folder: storage.Location, table: Any) -> None:
    unknown = sorted(set(table.protocol().reader_features or ()) - _READABLE_FEATURES)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        unknown.append("column mapping")
    if unknown:
        raise SpecError(f"the Delta table {folder} uses {unknown[0]}, which is not read here. {_REMEDY}")


def _deleted_rows(folder: storage.Location, copy: storage.Location, table: Any) -> dict[str, bytes]:
    """`DatasetFile.deleted` for each file that has a deletion vector, by its path in the table."""
    import numpy as np
    import pyarrow as pa

    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    vectors = [e.path[len(folder.path) + 1 :] for e in folder.walk() if "/deletion_vector_" in e.path]
    folder.map(lambda name: (copy / name).write((folder / name).read()), vectors)
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for address, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            name = unquote(address).partition(f"{copy.path}/")[2]
            deleted[name] = np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
    return deleted
