"""The stage that adds an embedding of each row's text."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curator_exec import NodeInfo, WorkerInfo
from curator_exec.toolkit import checks
from curator_exec_stages._base import devices
from curator_exec_stages._base.model_folder import ModelFolder
from curator_exec_stages._base.weights import verify
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._inference.model_stage import ModelStage

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_DEFAULT_CHECKSUMS = {
    "onnx/model.onnx": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
    "tokenizer.json": "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
}
_DEFAULT_MOST_TOKENS = 512
_POOLINGS = ("mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens")
_SETTINGS_AND_LAYERS = ("*config*.json", "modules.json", "[0-9]*_*/model.safetensors")
_STRING = checks.Rule(lambda v: isinstance(v, str), "text")
_DEVICES = (devices.CPU, devices.GPU, devices.NEURON)


@dataclasses.dataclass(kw_only=True, eq=False)
class TextEmbeddingStage(ModelStage):
    """Adds each row's sentence embedding. A row without text gets null.

    The model runs where the stage's `resources` say: on CPUs, on a GPU or a share of one, or on Neuron cores.
    A pass that runs out of memory is halved, for the rest of the run, and counted as `out_of_memory`.
    It needs the `inference` extra.

    `text_field`, `on_non_text`, `optional_field` and `overwrite` are as for `DocumentFilter`.

    Args:
        model: A Hugging Face name, "owner/model", or a folder that every node has. The Dense, LayerNorm and
            Normalize layers of a sentence-transformers model are applied, and any other layer is refused.
        revision: The model's commit, branch or tag. The default model is pinned to one commit.
        onnx_file: The network, inside the model's folder, for CPUs and GPUs. Its first output is a vector for
            each token.
        neuron_file: The network for Neuron cores, traced for `texts_per_pass` texts of `max_tokens` tokens.
        embedding_field: The field to add.
        max_tokens: A longer text is cut, and counted as `truncated`. At most the model's own limit.
        texts_per_pass: How many texts go through the model at once: by default 4 on CPUs, and 32 elsewhere.
        pooling: How the tokens' vectors become one. "auto" is what the model's `modules.json` declares, or "mean"
            if it has no such file. Also "mean", "cls", "max", "lasttoken", "weightedmean" or "mean_sqrt_len_tokens".
        normalize: Scale each embedding to length 1, so that a dot product is a cosine.
        prefix: Put before each text, for models that expect something like "passage: ". By default the
            model's default prompt, if it has one.
    """

    model: str | os.PathLike[str] = dataclasses.field(default=_DEFAULT_MODEL, kw_only=False)
    onnx_file: str = "onnx/model.onnx"
    neuron_file: str = "model.neuron"
    embedding_field: str = "embedding"
    max_tokens: int = 256
    texts_per_pass: int | None = None
    pooling: str = "auto"
    normalize: bool = True
    prefix: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._is_default:
            self._model = ModelFolder(_DEFAULT_MODEL, _DEFAULT_REVISION)

    @property
    def _is_default(self) -> bool:
        return self.model == _DEFAULT_MODEL and self.revision is None

    @property
    def _results_version(self) -> int | None:
        """Release 0.2.0 left out a model's own pooling and later layers, of which the default model has none."""
        return None if self._is_default else 2

    def params(self) -> Mapping[str, Any]:
        params = super().params()
        return {**params, "pooling": "mean"} if self._is_default and self.pooling == "auto" else params

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._output_problems("embedding_field")
        yield from checks.attribute_problems(
            self,
            pooling=checks.one_of("auto", *_POOLINGS),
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
        require(self, "inference", "tokenizers", "huggingface_hub", "safetensors", *runtime)

    def setup_on_node(self, node: NodeInfo) -> None:
        device = devices.requested_device(self.resources, _DEVICES)
        if device == devices.GPU:
            devices.check_cuda_build()
        network = self._network(device)
        # A large network keeps its weights in a file beside it.
        others = () if self._is_default else (f"{network}*", *_SETTINGS_AND_LAYERS)
        self._model.fetch("tokenizer.json", network, *others)
        for name in ("tokenizer.json", network):
            verify(self._model.file(name), _DEFAULT_CHECKSUMS.get(name) if self._is_default else None)

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference import encoders, passes
        from curator_exec_stages._inference.pooling import SentenceLayers

        device = devices.granted_device(self.resources, _DEVICES, worker)
        network = self._model.file(self._network(device))
        # A CPU is fastest while a pass stays in its cache; an accelerator needs a large one to be busy.
        per_pass = self.texts_per_pass or (4 if device == devices.CPU else 32)
        if device == devices.NEURON:
            forward = encoders.neuron_forward(network, (per_pass, self.max_tokens))
        else:
            forward = encoders.onnx_forward(devices.onnx_session(network, device, self.resources))
        max_tokens = min(self.max_tokens, passes.token_limit(self._model) or self.max_tokens)
        definition = self._model.file("tokenizer.json").read_text("utf-8")
        tokenizer = passes.CuttingTokenizer(self._model, definition, max_tokens)
        self._layers = SentenceLayers(self._model, tokenizer, self.pooling, self.prefix, self.normalize)
        pad_id = self._model.json("config.json").get("pad_token_id") or 0
        self._passes = passes.Passes(forward, tokenizer, pad_id, texts=per_pass)

    def process(self, task: DocumentBatch) -> DocumentBatch:
        import numpy as np

        from curator_exec_stages._documents.arrays import list_array

        passes, vectors = self._loaded(), [np.empty(0, np.float32)] * len(task)
        for row, states in passes.run(list(map(self._layers.prepared, self._texts(task))), task.locate):
            vectors[row] = self._layers.embedding(states)
        # Doubles, so that new files have the type of those that earlier releases wrote.
        numbers, lengths = np.concatenate([[], *vectors], dtype=float), np.array(list(map(len, vectors)), int)
        return task.with_column(self.embedding_field, list_array(numbers, lengths, lengths > 0))

    def _network(self, device: str) -> str:
        return self.neuron_file if device == devices.NEURON else self.onnx_file
