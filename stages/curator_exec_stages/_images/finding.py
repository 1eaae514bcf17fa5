"""The stage that lists the duplicates among images."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from curator_exec import Barrier, PathUse, SpecError, storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import (
    Advance,
    GlobalStage,
    SetAside,
    Start,
    Step,
    Work,
    absolute_if_path,
)
from curator_exec_stages._base.exchange.store import Store, size_of
from curator_exec_stages._images.fingerprints import CheckImages, Hashes, HashImages

_FILE = "duplicates.parquet"
_COLUMNS = {"id": "string", "duplicate_of": "string", "distance": "int32", "exact": "bool"}
_ROWS_PER_GROUP = 100_000
_LARGEST_DISTANCE = 12  # Beyond this, unrelated images match and the search approaches all pairs.


@attrs.define(slots=False)
class ImageDuplicatesFinder(GlobalStage):
    """Writes the ids of duplicate images to `duplicates.parquet` in a folder, and returns that file's path.

    It takes the rows of `ImageReader`, `WebDatasetReader` or `FileReader`. The file has a row for each image to remove,
    in input order: `id`, `duplicate_of` (the image kept), `distance`, and `exact` (whether their bytes are equal). Of
    each set of copies, the one with the most pixels, then the most bytes, then the lowest id, stays off the list. An
    image is listed only if it is close to one that is kept. Ids must be unique.

    An image that cannot be decoded is one of the run's `failures`, and is not listed. To stop at the first, use
    `.with_({"check_images": {"on_error": "raise"}})`.

    The hash is a pHash of the upright grey image, and a grid of mean colours must agree too. By default it catches
    resizing, JPEG compression down to quality 30 and a change of brightness, but not mirroring or a crop of 5%.
    Animations and almost plain images match only by their bytes, and are counted as `compared_by_bytes_only`.

    Args:
        removal_parquets_dir: The folder, or a URL, to give to `ImageDuplicatesRemovalStage` afterwards.
        max_distance: How many bits in 64 two perceptual hashes may differ in, up to 12. None finds equal bytes only.
        image_field: The field of the image to compare, where a sample has several.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `removal_parquets_dir` or `work_dir` is a URL.
    """

    removal_parquets_dir: str | os.PathLike[str] = attrs.field(converter=absolute_if_path)
    max_distance: int | None = attrs.field(default=8, kw_only=True)
    image_field: str | None = attrs.field(default=None, kw_only=True)

    def decompose(self) -> Sequence[Any]:
        hashing = [HashImages(self.image_field), CheckImages()]
        return hashing if self._preview else [*hashing, *super().decompose()]

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            removal_parquets_dir=checks.PATH,
            max_distance=checks.optional(checks.whole(0, _LARGEST_DISTANCE)),
            image_field=checks.optional(checks.Rule(checks.TEXT.test, "an extension such as 'jpg'")),
        )
        yield from super()._problems()

    def _steps(self) -> Sequence[type[Step]]:
        return StoreHashes, Start, Work, Advance, WriteList

    def _params(self) -> Mapping[str, Any]:
        return {"max_distance": None if self.max_distance is None else int(self.max_distance)}

    def _index(self, store: Store, batch: Hashes) -> Part:  # type: ignore[override]
        from curator_exec_stages._images.matching import store_fingerprints

        images = batch.images
        if self.max_distance is None:
            images = tuple(image._replace(perceptual=None, colours=b"") for image in images)
        keys = store_fingerprints(store, images)  # One file at most. It also stands for the rows.
        return Part(rows="".join(keys), size=len(images), weight=sum(map(size_of, keys)), keys=keys)

    def _program(self, parts: Sequence[Part]) -> Program[list[Any]]:
        from curator_exec_stages._images.matching import find_copies

        size = sum(part.weight for part in parts)
        return joined_if_small(size, len(parts), find_copies, parts, int(self.max_distance or 0))


class StoreHashes(SetAside):
    """Stores the fingerprints of each batch."""

    def process(self, task: Any) -> Part:
        return self._stage._index(self._folder.store, task)


class WriteList(Step, Barrier[list[str], str]):
    """Streams the list's rows from the work files into the Parquet file."""

    suffix = ""
    _stage: ImageDuplicatesFinder

    def preflight(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        file = self._file()
        file.parent.check_writable()
        if not ((entry := file.info()) and entry.size):
            return
        with contextlib.suppress(pa.ArrowException), file.open() as opened:
            if pq.read_schema(opened).names == list(_COLUMNS):
                return
        raise SpecError(
            f"ImageDuplicatesFinder would replace {file}, which is not a list of duplicates that it wrote: "
            "rename that file, or give another removal_parquets_dir"
        )

    def declared_paths(self) -> list[PathUse]:
        file = self._file()
        return [PathUse(file.path, "file", argument="removal_parquets_dir", storage_options=file.options)]

    def can_reuse(self, outputs: list[str]) -> bool:
        return False  # The file may have been removed or edited since.

    def regroup(self, tasks: list[list[str]]) -> list[str]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = (row for names in tasks for name in names for row in self._folder.store.load(name))
        schema = pa.schema(_COLUMNS)
        with self._file().publish() as file, pq.ParquetWriter(file, schema) as writer:
            while group := list(itertools.islice(rows, _ROWS_PER_GROUP)):
                writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))
        return [self._file().path]

    def _file(self) -> storage.Location:
        return storage.locate(self._stage.removal_parquets_dir, self._stage.storage_options) / _FILE
