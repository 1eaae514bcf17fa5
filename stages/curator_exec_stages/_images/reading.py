"""Reading WebDataset tars and folders of images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from curator_exec import storage
from curator_exec.toolkit import checks
from curator_exec_stages._base.file_reader import ListingReader, ReaderPart
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.left_out import refuse_left_out
from curator_exec_stages._base.listing import Listing, Paths, list_files, shared_folder
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.pieces import numbered, part_name
from curator_exec_stages._base.reading import batched, value_size
from curator_exec_stages._base.storage import Options
from curator_exec_stages._documents.batch import DocumentBatch, from_store, join
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._formats.sample_files import Sample, SampleFile, as_key, sample_store
from curator_exec_stages._formats.tar_samples import TAR_EXTENSIONS, tar_samples
from curator_exec_stages._images.decoding import IMAGE_EXTENSIONS, is_image
from curator_exec_stages._images.samples import ImageBatch, image_row

_EXTENSIONS = (*TAR_EXTENSIONS, *(f".{extension}" for extension in IMAGE_EXTENSIONS))
_UNREADABLE = (".heic", ".heif", ".jxl", ".zip")
_COMPANIONS = (".txt", ".json", ".cls", ".caption")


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

    A sample's id is its key in a tar, or a loose image's path below the folder. A loose image takes along the .txt,
    .json, .cls or .caption file of the same name. A tar that is cut short, is damaged or holds a name twice is an error.

    Args:
        path: A file, a folder, a glob or a URL, or a list of them.
        prefix_ids: Put the tar's name before each id, for datasets whose keys repeat from tar to tar.
        images_per_batch: How many loose images make one batch.
        batch_bytes: About the most data in a batch. A smaller tar is one batch.
        storage_options: Passed to fsspec for a URL.
    """

    def __init__(
        self,
        path: Paths,
        *,
        prefix_ids: bool = False,
        images_per_batch: int = 1000,
        batch_bytes: int = 256 << 20,
        storage_options: Options = None,
    ) -> None:
        super().__init__(path, storage_options)
        refuse(
            type(self).__name__,
            locals(),
            prefix_ids=checks.FLAG,
            images_per_batch=checks.whole(1),
            batch_bytes=checks.whole(1),
        )
        self.prefix_ids = prefix_ids
        self.images_per_batch = int(images_per_batch)
        self.batch_bytes = int(batch_bytes)

    def _reading_stage(self, name: str) -> ReaderPart:
        return ReadImages(self, name)

    def _listing(self, limit: int | None = None) -> Listing:
        found = list_files(self.path, _EXTENSIONS, self._options, may_repeat=IMAGE_EXTENSIONS, limit=limit)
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
                if len(groups[-1]) == most or size >= self.batch_bytes:
                    groups.append([])
                    size = 0
                groups[-1].append(file)
                size += file.size
        for number, group in enumerate(filter(None, groups)):
            samples = tuple((image, *companions.get(_stem(image), ())) for image in group)
            yield LooseImages(part_name("images", number), samples)


class ReadImages(ReaderPart):
    """Turns a tar, or a group of loose images, into batches."""

    fan_out = False
    _can_pause = True

    def process(self, task: Tar | LooseImages) -> Iterator[ImageBatch]:
        if isinstance(task, LooseImages):
            place = storage.locate(task.samples[0][0].path)
            yield ImageBatch(join(list(place.map(self._loose_row, task.samples))), name=task.name)
            return
        origin, most = Origin(task.file.shown, "sample"), self._reader.batch_bytes
        sized = batched(self._tar_rows(task.file), origin, sample_store, lambda s: value_size(s.row), most)
        for name, batch in numbered(task.file.name, (batch for batch, _ in sized if len(batch)), "batch"):
            yield ImageBatch(batch, name=name)

    def _loose_row(self, files: Sequence[InputFile]) -> DocumentBatch:
        contents = []
        for file in files:
            with self._reader._open(file) as opened:
                contents.append(SampleFile(file.path.rpartition(".")[2].lower(), opened.read()))
        image = files[0]
        row = image_row(image.relative, as_key(image.name), contents)
        return from_store(sample_store([row]), Origin(image.shown, "row"), [1])

    def _tar_rows(self, tar: InputFile) -> Iterator[tuple[int, Sample]]:
        reader = self._reader
        prefix = f"{tar.name}/" if reader.prefix_ids else ""
        for number, (key, members) in enumerate(tar_samples(tar, reader._options, reader._preview_rows), 1):
            yield number, image_row(prefix + key, key, (member.read() for member in members))


def _stem(file: InputFile) -> str:
    return file.path.rpartition(".")[0]
