"""The stage that adds an embedding of each row's image."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from curator_exec import NodeInfo, PathUse, ProcessingStage, RunInfo, SpecError, WorkerInfo, count
from curator_exec.toolkit import checks, report_failure
from curator_exec_stages._base import devices
from curator_exec_stages._base.fields import FIELD, FieldError, note_fields, refuse_overwrite, require_fields
from curator_exec_stages._base.model_folder import ModelFolder, model_problems
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._formats.sample_files import KEY, samples_in
from curator_exec_stages._images.decoding import ImageError, decoding, is_image
from curator_exec_stages._images.samples import image_field_of, place_of

if TYPE_CHECKING:
    from PIL.Image import Image

_DEVICES = (devices.CPU, devices.GPU)
# A model's preprocessing enlarges the shorter side, so a thin strip would take gigabytes.
_MOST_ASPECT = 200


@dataclasses.dataclass(kw_only=True, eq=False)
class ImageEmbeddingStage(ProcessingStage[DocumentBatch, DocumentBatch]):
    """Adds each row's image embedding, a list of 32-bit floats. It needs the `torch` and `images` extras.

    The vector is the one that `transformers` gives for the upright RGB image: the image features of a model such as
    CLIP, otherwise the pooled output, and for a model without a trained pooler, its first token. A row without an image
    gets null, and is counted as `no_image`. The model runs on CPUs, or on the GPU that `resources` ask for.

    Attributes:
        model: A Hugging Face name, such as "facebook/dinov2-small", or a folder that every node has. Its weights must
            be safetensors, and no code of its own is run.
        image_field: The field, or the path, that holds the image's bytes. None takes each row's one image, whatever
            its extension. Every file must have some row with this field.
        output_field: The field to add.
        revision: The model's commit, branch or tag.
        normalize: Scale each embedding to length 1, so that a dot product is a cosine.
        images_per_pass: How many images go through the model at once: by default 1 on CPUs, where a vector then
            never depends on its neighbours, and 32 on a GPU. A pass that runs out of memory is halved.
        on_bad_images: For an image that cannot be decoded, or is over 200 times as long as it is wide: "skip" drops the
            row and lists it in the run's `failures`, and "error" stops.
        overwrite: Whether `output_field` may replace a value that a row has.
    """

    model: str | os.PathLike[str] = dataclasses.field(kw_only=False)
    image_field: str | None = dataclasses.field(default="jpg", kw_only=False)
    output_field: str = dataclasses.field(default="embedding", kw_only=False)
    revision: str | None = None
    normalize: bool = False
    images_per_pass: int | None = None
    on_bad_images: Literal["skip", "error"] = "skip"
    overwrite: bool = False

    def __post_init__(self) -> None:
        problems = checks.attribute_problems(
            self,
            image_field=checks.optional(FIELD),
            output_field=FIELD,
            normalize=checks.FLAG,
            images_per_pass=checks.optional(checks.whole(1)),
            on_bad_images=checks.one_of("skip", "error"),
            overwrite=checks.FLAG,
        )
        if problems := [*model_problems(self.model, self.revision), *problems]:
            raise SpecError(*(f"{type(self).__name__}: {problem}" for problem in problems))
        self._model = ModelFolder(self.model, self.revision)
        self.model = self._model.name
        self._embed: Callable[[list[Image]], Any] | None = None

    def inputs(self) -> Sequence[str]:
        return (self.image_field,) if self.image_field else ()

    def outputs(self) -> Sequence[str]:
        return (self.output_field,)

    def params(self) -> Mapping[str, Any]:
        # The two that are left out only lift a refusal, so a run that was refused can be resumed with them.
        own = {k: v for k, v in super().params().items() if k not in ("on_bad_images", "overwrite")}
        return {**own, **self._model.params()}

    def declared_paths(self) -> Iterable[PathUse]:
        return self._model.declared_paths()

    def preflight(self) -> None:
        devices.requested_device(self.resources, _DEVICES)
        require(self, "images", "PIL")
        require(self, "torch", "torch", "transformers")

    def before_run(self, run: RunInfo) -> None:
        self._model.pin()

    def setup_on_node(self, node: NodeInfo) -> None:
        self._model.fetch("*.json", "*.safetensors")

    def setup(self, worker: WorkerInfo) -> None:
        device = devices.granted_device(self.resources, _DEVICES, worker)
        self._per_pass = self.images_per_pass or (1 if device == devices.CPU else 32)
        self._embed = self._load(device)

    def process(self, task: DocumentBatch) -> DocumentBatch:
        import pyarrow as pa

        contents = self._contents(checked_batch(task))
        note_fields(task, *self.inputs())
        refuse_overwrite(task, self.outputs(), overwrite=self.overwrite)
        vectors: list[Any] = [None] * len(task)
        reasons: list[str | None] = [None] * len(task)
        images = self._images(task, contents, reasons)
        while some := dict(itertools.islice(images, self._per_pass)):
            for row, vector in zip(some, self._vectors(list(some.values())), strict=True):
                vectors[row] = vector / ((vector @ vector) ** 0.5 or 1) if self.normalize else vector
        return task.with_column(self.output_field, pa.array(vectors, pa.list_(pa.float32()))).drop_rows(
            reasons
        )

    def teardown(self) -> None:
        self._embed = None

    def after_run(self, run: RunInfo) -> None:
        require_fields(run)

    def _load(self, device: str) -> Callable[[list[Image]], Any]:
        from curator_exec_stages._images.encoder import image_encoder

        target = devices.torch_device(device, devices.thread_count(self.resources))
        return image_encoder(self._model.file("config.json").parent, target)

    def _contents(self, batch: DocumentBatch) -> list[bytes | None]:
        """Each row's image. Raises for a row whose image would be passed over."""
        contents = []
        named = batch.column(self.image_field) if self.image_field else [None] * len(batch)
        for row, (value, sample) in enumerate(zip(named, samples_in(batch), strict=True)):
            if value is None:
                fields = [field for field, held in sample.row.items() if held is not None]
                images = [field for field in fields if is_image(field) or field == "bytes"]
                if images and self.image_field:
                    raise FieldError(
                        f"{batch.locate(row)}: the row has no {self.image_field!r}, but it has {images[0]!r}. Set "
                        "image_field to that, or to None to take each row's one image"
                    )
                if images or not self.image_field:
                    value = sample.row[image_field_of(fields, None, batch.locate(row))]
            content = (
                value.get("bytes", value) if isinstance(value, dict) else value
            )  # As Hugging Face stores one.
            if not isinstance(content, bytes | None):
                raise FieldError(
                    f"{batch.locate(row)}: its image is a {type(content).__name__}, not bytes. To read images from "
                    "their paths, use FileReader"
                )
            contents.append(content)
        if missing := contents.count(None):
            count("no_image", missing)
        return contents

    def _images(
        self, batch: DocumentBatch, contents: list[bytes | None], reasons: list[str | None]
    ) -> Iterator[tuple[int, Image]]:
        """Each image that can be decoded, with its position. The others get a reason."""
        for row, (content, key) in enumerate(zip(contents, batch.column(KEY), strict=True)):
            try:
                image = None if content is None else _upright_rgb(content, place_of(batch, row, key))
            except ImageError as error:
                if self.on_bad_images == "error":
                    raise
                reasons[row] = "bad_image"
                report_failure(f"ImageError: {error}", files=batch.take([row]).source_files)
                continue
            if image is not None:
                yield row, image

    def _vectors(self, images: list[Image]) -> Iterator[Any]:
        if self._embed is None:
            raise RuntimeError("the model is not loaded: run this stage in a pipeline, or call setup first")
        while images:
            some = images[: self._per_pass]
            try:
                vectors = self._embed(some)
            except Exception as error:
                if len(some) == 1 or not devices.is_out_of_memory(error):
                    raise
                count("out_of_memory")
                self._per_pass = len(some) // 2
            else:
                yield from vectors
                images = images[len(some) :]


def _upright_rgb(content: bytes, where: str) -> Image:
    from PIL import ImageOps

    with decoding(content, where) as image:
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise ImageError(
                f"{where} is {image.width} by {image.height} pixels, which is too thin for a model"
            )
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # Converting it would clip all but the darkest levels to white.
            return image.convert("I").point(lambda level: level / 257).convert("RGB")
        return image.convert("RGB")
