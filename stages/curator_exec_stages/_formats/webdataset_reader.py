"""The reader of WebDataset tars."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator

from curator_exec import SpecError, storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.listing import Paths
from curator_exec_stages._base.media_reading import MAX_FILE_BYTES, MediaReader
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import Span
from curator_exec_stages._base.reading import Sized, batched, value_size
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._formats.sample_files import KEY, Sample, SampleFile, sample_of, sample_store
from curator_exec_stages._formats.tar_samples import TAR_EXTENSIONS, tar_samples

_MOST_SHARDS = 1_000_000


class WebDatasetReader(MediaReader):
    """Reads WebDataset tars as rows, with the field `__key__` and a field for each of a sample's files.

    A sample is the files whose names agree up to the first dot, and the rest of a name is its field: `0001.jpg` and
    `0001.seg.png` give `jpg` and `seg.png`. The extensions txt, text, caption and transcript give text, json gives its
    value, and cls an integer. Every other file gives bytes.

    A damaged tar, or a sample whose file cannot be decoded or is too large, is one of the run's `failures`, and the
    rest go on. To stop at the first, use `.with_({"WebDatasetReader": {"on_error": "raise"}})`. A tar that is
    compressed or remote takes its unpacked size in `TMPDIR` while it is read.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them. Braces name several tars, as in
            `shards/{000..099}.tar`, and each must exist. A `key=value` subfolder adds a field.
        decode: False gives every file as bytes.
        prefix_keys: Put the tar's name before each key, for datasets whose keys repeat from tar to tar.
        max_file_bytes: A sample with a larger file is refused.
        batch_bytes: About how much data makes one batch.
        storage_options: Passed to fsspec for a URL.
    """

    _extensions = TAR_EXTENSIONS

    def __init__(
        self,
        path: Paths,
        *,
        decode: bool = True,
        prefix_keys: bool = False,
        max_file_bytes: int = MAX_FILE_BYTES,
        batch_bytes: int = 32 << 20,
        storage_options: Options = None,
    ) -> None:
        super().__init__(
            path,
            max_file_bytes=max_file_bytes,
            batch_bytes=batch_bytes,
            files_per_task=1,
            storage_options=storage_options,
        )
        refuse(type(self).__name__, locals(), decode=checks.FLAG, prefix_keys=checks.FLAG)
        self.decode, self.prefix_keys = decode, prefix_keys

    def _paths(self) -> list[str]:
        return [shard for path in self.path for shard in _expanded(path)]

    def _read(self, span: Span) -> Iterator[Sized]:
        origin = Origin(span.file.shown, "sample")
        return batched(
            self._samples(span.file), origin, sample_store, lambda s: value_size(s.row), self.batch_bytes
        )

    def _samples(self, tar: InputFile) -> Iterator[tuple[int, Sample]]:
        prefix = f"{tar.name}/" if self.prefix_keys else ""
        for number, (key, members) in enumerate(tar_samples(tar, self._options, self._preview_rows), 1):
            try:
                for member in members:
                    self._check_size(member.size, f"its file .{member.field}")
                sample = self._sample(prefix + key, [member.read() for member in members])
            except ValueError as error:
                self._broken(f"{tar.shown}, sample {key!r}: {error}", tar.shown)
            else:
                yield number, sample

    def _sample(self, key: str, files: list[SampleFile]) -> Sample:
        if self.decode:
            return sample_of({KEY: key}, files, is_strict=True)
        return Sample({KEY: key, **{file.field: file.content for file in files}}, {})


def _expanded(path: str) -> list[str]:
    """The paths that the braces in `path` stand for."""
    import braceexpand

    paths = [path]
    if not os.path.lexists(path):
        with contextlib.suppress(ValueError):  # A brace that is not closed is a part of the name.
            paths = list(itertools.islice(braceexpand.braceexpand(path, escape=False), _MOST_SHARDS + 1))
    if len(paths) > _MOST_SHARDS:
        raise SpecError(
            f"{storage.shown(path)} names more than {_MOST_SHARDS:,} tars: give their folder instead"
        )
    return paths
