"""TextEmbeddingStage."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from curator_exec import NodeInfo, WorkerInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._base import devices
from curator_exec_stages._base.text_stage import NO_TEXT, TextStage
from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._base.weights import HubFile, LocalFile
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._inference.model_folder import model_problems, name_or_folder

if TYPE_CHECKING:
    from curator_exec_stages._inference.encoders import Forward

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_DEFAULT_CHECKSUMS = {
    "onnx/model.onnx": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
    "tokenizer.json": "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
}
_DEFAULT_MOST_TOKENS = 512
_STRING = checks.Rule(lambda v: isinstance(v, str), "text")
_DEVICES = (devices.CPU, devices.GPU, devices.NEURON)


@dataclasses.dataclass(kw_only=True, eq=False)
class TextEmbeddingStage(TextStage):
    """Adds each row's sentence embedding. A row without text gets null.

    The model runs where the stage's `resources` say: on CPUs, on a GPU or a share of one, or on Neuron cores.

    Attributes:
        model: A Hugging Face name, "owner/model", or a folder that every node has. A `Path`, or text such as
            "./models/e5" or "/models/e5", is a folder.
        revision: The model's commit, branch or tag. The default model is pinned to one commit.
        onnx_file: The network, inside the model's folder, for CPUs and GPUs.
        neuron_file: The network for Neuron cores, traced for `texts_per_pass` texts of `max_tokens` tokens.
        embedding_field: The field to add.
        max_tokens: A longer text is cut to its first `max_tokens` tokens.
        texts_per_pass: How many texts go through the model at once: by default 4 on CPUs, and 32 elsewhere.
        pooling: The "mean" of the tokens' vectors, or the first ("cls") token's. The model's card says which.
        normalize: Scale each embedding to length 1, so that a dot product is a cosine.
        prefix: Put before each text, for models that expect something like "passage: ".
    """

    model: str | os.PathLike[str] = dataclasses.field(default=_DEFAULT_MODEL, kw_only=False)
    revision: str | None = None
    onnx_file: str = "onnx/model.onnx"
    neuron_file: str = "model.neuron"
    embedding_field: str = "embedding"
    max_tokens: int = 256
    texts_per_pass: int | None = None
    pooling: Literal["mean", "cls"] = "mean"
    normalize: bool = True
    prefix: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model = name_or_folder(self.model)
        self._forward: Forward | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._output_problems("embedding_field")
        yield from model_problems(self.model, self.revision)
        yield from checks.attribute_problems(
            self,
            pooling=checks.one_of("mean", "cls"),
            normalize=checks.Rule(lambda v: v in (True, False), checks.FLAG.allowed),
            texts_per_pass=checks.optional(checks.whole(1)),
            max_tokens=checks.whole(3, _DEFAULT_MOST_TOKENS if self.model == _DEFAULT_MODEL else math.inf),
            onnx_file=_STRING,
            neuron_file=_STRING,
            prefix=_STRING,
        )

    def outputs(self) -> Sequence[str]:
        return (self.embedding_field,)

    def preflight(self) -> None:
        device = devices.requested_device(self.resources, _DEVICES)
        if device == devices.NEURON and self.model == _DEFAULT_MODEL:
            raise ValueError(
                f"neuron_cores need a network that was traced for them, and {_DEFAULT_MODEL} has none: pass "
                f"model=FOLDER, a folder with tokenizer.json and {self.neuron_file} (see docs/embedding.md)"
            )
        runtime = () if device == devices.NEURON else ("onnxruntime",)
        require(self, "inference", "tokenizers", "huggingface_hub", *runtime)

    def setup_on_node(self, node: NodeInfo) -> None:
        device = devices.requested_device(self.resources, _DEVICES)
        if device == devices.GPU:
            devices.check_cuda_build()
        for file in self._files(device):
            file.fetch()

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference import encoders

        device = devices.granted_device(self.resources, _DEVICES, worker)
        tokenizer, network = (file.locate() for file in self._files(device))
        # A CPU is fastest while a pass stays in its cache; an accelerator needs a large one to be busy.
        self._per_pass = self.texts_per_pass or (4 if device == devices.CPU else 32)
        if device == devices.NEURON:
            self._forward = encoders.neuron_forward(network, (self._per_pass, self.max_tokens))
        else:
            self._forward = encoders.onnx_forward(devices.onnx_session(network, device, self.resources))
        self._tokenizer = Tokenizer(tokenizer.read_text("utf-8"))

    def process(self, task: DocumentBatch) -> DocumentBatch:
        from curator_exec_stages._inference.encoders import embed, tokenized

        if self._forward is None:
            raise RuntimeError("the model is not loaded: run this stage in a pipeline, or call setup first")
        texts = self._texts(task)
        tokens = tokenized(self._tokenizer, texts, self.max_tokens, self.prefix)
        count(NO_TEXT, len(texts) - len(tokens))
        vectors: dict[int, list[float]] = {}
        by_length = sorted(tokens, key=lambda row: len(tokens[row]))  # Neighbours then need little padding.
        for first in range(0, len(by_length), self._per_pass):
            rows = by_length[first : first + self._per_pass]
            embedded = embed(self._forward, [tokens[row] for row in rows], self.pooling, self.normalize)
            vectors.update(zip(rows, embedded.tolist(), strict=True))
        return task.with_column(self.embedding_field, [vectors.get(row) for row in range(len(texts))])

    def teardown(self) -> None:
        self._forward = None

    def _files(self, device: str) -> list[HubFile | LocalFile]:
        model = os.fspath(self.model)
        names = ("tokenizer.json", self.neuron_file if device == devices.NEURON else self.onnx_file)
        if os.path.isabs(model):
            return [LocalFile(Path(model, name)) for name in names]
        if model == _DEFAULT_MODEL and self.revision is None:
            return [HubFile(model, name, _DEFAULT_REVISION, _DEFAULT_CHECKSUMS.get(name)) for name in names]
        return [HubFile(model, name, self.revision) for name in names]
