"""The reference set: rows that count as earlier than all of the input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from curator_exec import SpecError
from curator_exec_stages import _formats
from curator_exec_stages._formats.listing import absolute_paths, list_files
from curator_exec_stages._formats.reading import DocumentReader


@attrs.frozen
class Reference:
    """A reader, or paths whose format is looked up when the run starts."""

    source: DocumentReader | tuple[str, ...]

    def params(self) -> Mapping[str, Any]:
        if isinstance(self.source, tuple):
            return {"path": self.source}
        return {"reader": type(self.source).__name__, **self.source.params()}

    def reader(self) -> DocumentReader:
        if not isinstance(self.source, tuple):
            return self.source
        jsonl = _formats.JsonlReader
        endings = (*jsonl._extensions, ".parquet")
        files = list_files(self.source, endings, otherwise=jsonl._fallback_extensions).files
        is_parquet = {file.path.lower().endswith(".parquet") for file in files}
        if len(is_parquet) > 1:
            raise SpecError(
                f"the reference set {', '.join(self.source)} holds both JSONL and Parquet files: "
                "pass a reader, or a glob, for one of them"
            )
        return _formats.ParquetReader(self.source) if True in is_parquet else jsonl(self.source)


def as_reference(value: object) -> Reference:
    """The `reference` argument, checked."""
    if isinstance(value, DocumentReader):
        return Reference(value)
    try:
        return Reference(absolute_paths(value, "reference"))
    except SpecError:
        raise SpecError(
            f"reference={value!r}: use a path, a list of paths, or a reader of documents"
        ) from None
