"""TextClassifierStage."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from curator_exec import NodeInfo, WorkerInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._base import devices
from curator_exec_stages._base.text_stage import NO_TEXT, TextStage
from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._inference.model_folder import (
    ModelFolder,
    fetch_files,
    model_problems,
    name_or_folder,
)

if TYPE_CHECKING:
    from curator_exec_stages._inference.encoders import Forward

_DEVICES = (devices.CPU, devices.GPU)
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
# A CPU is fastest while a pass stays in its cache; a GPU needs a large one to be busy.
_TOKENS_PER_PASS = {devices.CPU: 512, devices.GPU: 16384}


@dataclasses.dataclass(kw_only=True, eq=False)
class TextClassifierStage(TextStage):
    """Adds a sequence classifier's label to each row, and its score. A row without text gets nulls.

    The model runs where the stage's `resources` say: on CPUs, or on a GPU or a share of one.

    Attributes:
        model: A Hugging Face name, "owner/model", or a folder that every node has.
        output_field: The field for the label. The score goes in this name followed by "_score".
        scores_field: A field for the scores of all labels.
        revision: The model's commit, branch or tag.
        runtime: "auto" takes the model's ONNX export if it has one, and otherwise its safetensors, with PyTorch.
        onnx_file: The export, if it is not "onnx/model.onnx" or "model.onnx".
        max_tokens: A longer text is cut. By default, and at most, the model's own limit.
        activation: How logits become scores. "auto" is "none" for a regression head or a single output,
            "sigmoid" for a multi-label head, and otherwise "softmax".
    """

    model: str | os.PathLike[str] = dataclasses.field(kw_only=False)
    output_field: str = dataclasses.field(default="label", kw_only=False)
    scores_field: str | None = None
    revision: str | None = None
    runtime: Literal["auto", "onnx", "torch"] = "auto"
    onnx_file: str | None = None
    max_tokens: int | None = None
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model = name_or_folder(self.model)
        self._forward: Forward | None = None

    def outputs(self) -> Sequence[str]:
        return (self.output_field, f"{self.output_field}_score", *filter(None, [self.scores_field]))

    def preflight(self) -> None:
        devices.requested_device(self.resources, _DEVICES)
        require(self, "inference", "tokenizers", "huggingface_hub")
        if os.path.isabs(self.model) and os.path.isdir(self.model):  # The driver need not have the folder.
            self._export(self._folder())

    def setup_on_node(self, node: NodeInfo) -> None:
        model = os.fspath(self.model)
        fetch_files(model, self.revision, _SMALL_FILES + [f"{name}*" for name in self._exports()])
        if self._export(self._folder()) is None:
            fetch_files(model, self.revision, ["*.safetensors"])
        elif devices.requested_device(self.resources, _DEVICES) == devices.GPU:
            devices.check_cuda_build()

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference import encoders

        device, folder = devices.granted_device(self.resources, _DEVICES, worker), self._folder()
        if export := self._export(folder):
            self._forward = encoders.onnx_forward(devices.onnx_session(export, device, self.resources))
        else:
            self._forward = encoders.torch_classifier(
                folder.path, device, devices.thread_count(self.resources)
            )
        # transformers adjusts some tokenizers as it loads them, so its version is the one its models expect.
        saved = export and folder.find("tokenizer.json")
        self._tokenizer = Tokenizer(saved.read_text("utf-8") if saved else encoders.converted(folder.path))
        self._max_tokens = min(self.max_tokens or folder.token_limit, folder.token_limit)
        self._pad_id, self._config = folder.pad_id, folder.config
        self._tokens_per_pass = 0 if folder.pad_id is None else _TOKENS_PER_PASS[device]

    def process(self, task: DocumentBatch) -> DocumentBatch:
        from curator_exec_stages._inference import encoders

        if self._forward is None:
            raise RuntimeError("the model is not loaded: run this stage in a pipeline, or call setup first")
        texts = self._texts(task)
        tokens = encoders.tokenized(self._tokenizer, texts, self._max_tokens)
        count(NO_TEXT, len(texts) - len(tokens))
        names = self._config.get("id2label") or {}
        scores: list[dict[str, float]] = [{} for _ in texts]
        for rows in _passes(tokens, self._tokens_per_pass):
            logits = self._forward(*encoders.padded([tokens[row] for row in rows], self._pad_id or 0))
            if logits.ndim != 2:
                raise ValueError(
                    f"the model's first output has the shape {logits.shape}: it is no sequence classifier"
                )
            activated = encoders.activated(logits, self._activation(logits.shape[1]))
            for row, values in zip(rows, activated.tolist(), strict=True):
                scores[row] = {names.get(str(n), f"LABEL_{n}"): value for n, value in enumerate(values)}
        labels = [max(found, key=found.__getitem__, default=None) for found in scores]
        best = [max(found.values(), default=None) for found in scores]
        columns: list[Sequence[object]] = [labels, best, [found or None for found in scores]]
        for field, column in zip(self.outputs(), columns, strict=False):
            task = task.with_column(field, column)
        return task

    def teardown(self) -> None:
        self._forward = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from model_problems(self.model, self.revision)
        yield from checks.attribute_problems(
            self,
            runtime=checks.one_of("auto", "onnx", "torch"),
            onnx_file=checks.optional(checks.TEXT),
            max_tokens=checks.optional(checks.whole(3)),
            activation=checks.one_of("auto", "softmax", "sigmoid", "none"),
        )
        yield from self._output_problems("output_field", *(["scores_field"] if self.scores_field else []))
        if (field := f"{self.output_field}_score") in (self.text_field, self.scores_field):
            yield f"output_field={self.output_field!r}: its score would overwrite {field!r}; use another name"

    def _folder(self) -> ModelFolder:
        return ModelFolder(os.fspath(self.model), self.revision)

    def _exports(self) -> Sequence[str]:
        if self.runtime == "torch":
            return ()
        return (self.onnx_file,) if self.onnx_file else _ONNX_FILES

    def _export(self, folder: ModelFolder) -> Path | None:
        """The ONNX file to run, or None for PyTorch, once it is known that its libraries are installed."""
        export = folder.find(*self._exports())
        if export is None and self._exports() and (self.runtime == "onnx" or self.onnx_file):
            raise FileNotFoundError(f"the model {self.model} has no {' or '.join(self._exports())}")
        if export is None:
            require(f"{self.model}, without an ONNX export,", "torch", "torch", "transformers")
        else:
            require(self, "inference", "onnxruntime")
            if not folder.find("tokenizer.json"):
                require(f"{self.model}, without a tokenizer.json,", "torch", "transformers")
        return export

    def _activation(self, width: int) -> str:
        if self.activation != "auto":
            return self.activation
        kind = self._config.get("problem_type")
        if kind == "multi_label_classification":
            return "sigmoid"
        return "none" if kind == "regression" or width == 1 else "softmax"


def _passes(tokens: dict[int, list[int]], budget: int) -> Iterator[list[int]]:
    """Rows of about equal length, as many as fit in `budget` tokens with their padding, and at least one."""
    rows: list[int] = []
    for row in sorted(tokens, key=lambda row: len(tokens[row])):
        if rows and (len(rows) + 1) * len(tokens[row]) > budget:
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows
