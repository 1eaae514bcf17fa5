"""Reading WebDataset tars and folders of images."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence

import attrs

from curator_exec import count_dropped, storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.file_reader import ListingReader, ReaderPart
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.left_out import refuse_left_out
from curator_exec_stages._base.listing import Listing, Paths, list_files, shared_folder
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import part_name
from curator_exec_stages._base.storage import Options
from curator_exec_stages._base.tars import tar_files
from curator_exec_stages._images.samples import (
    IMAGE_EXTENSIONS,
    IN_TAR,
    ImageBatch,
    ImageSample,
    as_key,
    is_image,
)

_EXTENSIONS = (
    ".tar",
    ".tar.gz",
    ".tar.bz2",
    ".tar.xz",
    ".tgz",
    *(f".{extension}" for extension in IMAGE_EXTENSIONS),
)
_UNREADABLE = (".heic", ".heif", ".jxl", ".zip")
_COMPANIONS = (".txt", ".json", ".cls", ".caption")
_LOOSE_BATCH_BYTES = 256 << 20


@attrs.frozen
class Tar:
    """A shard to read."""

    file: InputFile = attrs.field(repr=lambda file: file.shown)

    @property
    def source_files(self) -> tuple[str, ...]:
        """The files that a failure names."""
        return (self.file.shown,)


@attrs.frozen
class LooseImages:
    """Images to read as one batch, each followed by its companions."""

    name: str
    samples: tuple[tuple[InputFile, ...], ...] = attrs.field(
        repr=lambda samples: f"{len(samples)} images, {samples[0][0].relative} to {samples[-1][0].relative}"
    )

    @property
    def source_files(self) -> tuple[str, ...]:
        """The files that a failure names."""
        return tuple(files[0].shown for files in self.samples)


class ImageReader(ListingReader):
    """Reads WebDataset tars and loose images into `ImageBatch` tasks, without decoding them.

    A tar is one batch, and a sample's id is its key. A loose image's id is its path below the folder.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them.
        prefix_ids: Put the tar's name before each id, for datasets whose keys repeat from tar to tar.
        images_per_batch: How many loose images make one batch.
        storage_options: Passed to fsspec for a URL.
    """

    def __init__(
        self,
        path: Paths,
        *,
        prefix_ids: bool = False,
        images_per_batch: int = 1000,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, storage_options)
        refuse(type(self).__name__, locals(), prefix_ids=checks.FLAG, images_per_batch=checks.whole(1))
        self.prefix_ids = prefix_ids
        self.images_per_batch = int(images_per_batch)

    def _reading_stage(self, name: str) -> ReaderPart:
        return ReadImages(self, name)

    def _listing(self, limit: int | None = None) -> Listing:
        found = list_files(self.path, _EXTENSIONS, self._options, limit=limit)
        refuse_left_out(found.files, found.others, _EXTENSIONS + _UNREADABLE)
        stems = {_stem(file) for file in found.files if is_image(file.path)}
        beside = [f for f in found.others if f.path.lower().endswith(_COMPANIONS) and _stem(f) in stems]
        # Checkpoints know a companion by its path below the folder that the companions share.
        start = len(shared_folder(file.path.rpartition("/")[0] for file in beside))
        return found.with_files(
            [*found.files, *(attrs.evolve(f, relative=f.path[start + 1 :]) for f in beside)]
        )

    def _pieces(self, files: Sequence[InputFile]) -> Iterator[Tar | LooseImages]:
        companions: dict[str, list[InputFile]] = {}
        groups: list[list[InputFile]] = [[]]
        size, most = 0, min(self.images_per_batch, self._preview_rows or self.images_per_batch)
        for file in files:
            if not file.name:
                companions.setdefault(_stem(file), []).append(file)
            elif not is_image(file.path):
                yield Tar(file)
            else:
                if len(groups[-1]) == most or size >= _LOOSE_BATCH_BYTES:
                    groups.append([])
                    size = 0
                groups[-1].append(file)
                size += file.size
        for number, group in enumerate(filter(None, groups)):
            samples = tuple((image, *companions.get(_stem(image), ())) for image in group)
            yield LooseImages(part_name("images", number), samples)


class ReadImages(ReaderPart):
    """Turns a tar, or a group of loose images, into one batch."""

    def process(self, task: Tar | LooseImages) -> ImageBatch:
        if isinstance(task, Tar):
            return ImageBatch(self._tar_samples(task.file), name=task.file.name)
        place = storage.locate(task.samples[0][0].path)
        return ImageBatch(place.map(self._loose_sample, task.samples), name=task.name)

    def _loose_sample(self, files: Sequence[InputFile]) -> ImageSample:
        contents = {}
        for file in files:
            with self._reader._open(file) as opened:
                contents[file.path.rpartition(".")[2].lower()] = opened.read()
        image = files[0]
        return ImageSample(_as_id(image.relative), contents, key=as_key(image.name), origin=image.shown)

    def _tar_samples(self, tar: InputFile) -> Iterator[ImageSample]:
        # Grouping over the whole tar also serves those that `tar` packed in a folder's arbitrary order.
        samples: dict[str, dict[str, bytes]] = {}
        with self._reader._open(tar) as opened:
            for name, content in tar_files(opened, tar.shown, _belongs_to_sample):
                folder, slash, last = posixpath.normpath(name).lstrip("/").rpartition("/")
                stem, _, field = last.partition(".")
                if len(samples) == self._reader._preview_rows and folder + slash + stem not in samples:
                    break
                files = samples.setdefault(folder + slash + stem, {})
                if field in files:
                    raise ValueError(f"{tar.shown} holds {name!r} twice: give each sample a key of its own")
                files[field] = content
        prefix = f"{tar.name}/" if self._reader.prefix_ids else ""
        for key, files in samples.items():
            yield ImageSample(_as_id(prefix + key), files, key=key, origin=f"{tar.shown}{IN_TAR}{key!r}")


def _stem(file: InputFile) -> str:
    return file.path.rpartition(".")[0]


def _as_id(name: str) -> str:
    """`name` as text that Parquet can hold, even if it was not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _belongs_to_sample(name: str) -> bool:
    belongs = posixpath.basename(name).find(".") > 0
    if not belongs:
        count_dropped("hidden file, or file without an extension")
    return belongs
