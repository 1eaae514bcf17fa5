"""The stage that labels each row's text with a classifier."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from curator_exec import NodeInfo, WorkerInfo, observe
from curator_exec.toolkit import checks
from curator_exec_stages._base import devices
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._inference.model_stage import ModelStage

_DEVICES = (devices.CPU, devices.GPU)
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_MOST_LABELS_OBSERVED = 8
_USUAL_TOKEN_LIMIT = 512
# A CPU is fastest while a pass stays in its cache; a GPU needs a large one to be busy.
_TOKENS_PER_PASS = {devices.CPU: 512, devices.GPU: 16384}


@dataclasses.dataclass(kw_only=True, eq=False)
class TextClassifierStage(ModelStage):
    """Adds a sequence classifier's label to each row, and its score. A row without text gets nulls.

    The model runs where the stage's `resources` say: on CPUs, or on a GPU or a share of one.
    A pass that runs out of memory is halved, for the rest of the run, and counted as `out_of_memory`.
    It needs the `inference` extra, or `torch` for safetensors.

    `text_field`, `on_non_text`, `optional_field` and `overwrite` are as for `DocumentFilter`.

    Args:
        model: A Hugging Face name, "owner/model", or a folder that every node has. Code in a model's
            repository is never run.
        output_field: The field for the label. The score goes in this name followed by "_score".
        scores_field: A field for the scores of all labels.
        revision: The model's commit, branch or tag.
        runtime: "auto" takes the model's ONNX export if it has one, and otherwise its safetensors, with PyTorch.
        onnx_file: The export, if it is not "onnx/model.onnx" or "model.onnx".
        max_tokens: A longer text is cut, on the side that the model's tokenizer names, and counted as `truncated`.
            By default, and at most, the model's own limit.
        activation: How logits become scores. "auto" is "none" for a regression head or a single output,
            "sigmoid" for a multi-label head, and otherwise "softmax".
    """

    model: str | os.PathLike[str] = dataclasses.field(kw_only=False)
    output_field: str = dataclasses.field(default="label", kw_only=False)
    scores_field: str | None = None
    runtime: Literal["auto", "onnx", "torch"] = "auto"
    onnx_file: str | None = None
    max_tokens: int | None = None
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    _results_version = 2  # Release 0.2.0 padded and cut on the right, whatever the model expected.

    def outputs(self) -> Sequence[str]:
        return (self.output_field, f"{self.output_field}_score", *filter(None, [self.scores_field]))

    def preflight(self) -> None:
        devices.requested_device(self.resources, _DEVICES)
        require(self, "inference", "tokenizers", "huggingface_hub")
        if self._model.is_here:
            self._export()

    def setup_on_node(self, node: NodeInfo) -> None:
        self._model.fetch(*_SMALL_FILES, *(f"{name}*" for name in self._exports()))
        if self._export() is None:
            self._model.fetch("*.safetensors")
        elif devices.requested_device(self.resources, _DEVICES) == devices.GPU:
            devices.check_cuda_build()

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._inference import encoders, passes

        device = devices.granted_device(self.resources, _DEVICES, worker)
        folder, self._config = self._model.file("config.json").parent, self._model.json("config.json")
        if export := self._export():
            forward = encoders.onnx_forward(devices.onnx_session(export, device, self.resources))
        else:
            forward = encoders.torch_classifier(folder, device, devices.thread_count(self.resources))
        # transformers adjusts some tokenizers as it loads them, so its version is the one its models expect.
        saved = export and self._model.find("tokenizer.json")
        definition = saved.read_text("utf-8") if saved else encoders.converted(folder)
        limit = passes.token_limit(self._model) or _USUAL_TOKEN_LIMIT
        tokenizer = passes.CuttingTokenizer(self._model, definition, min(self.max_tokens or limit, limit))
        pad_id = self._config.get("pad_token_id")
        self._passes = passes.Passes(forward, tokenizer, pad_id, tokens=_TOKENS_PER_PASS[device])

    def process(self, task: DocumentBatch) -> DocumentBatch:
        from curator_exec_stages._inference.encoders import activated

        outputs = self._loaded().run(self._texts(task), task.locate)
        names = self._config.get("id2label") or {}
        scores: list[dict[str, float]] = [{} for _ in range(len(task))]
        for row, logits in outputs:
            if logits.ndim != 1:
                raise ValueError(
                    f"the model gives a text an output of the shape {logits.shape}: it is no sequence classifier"
                )
            values = activated(logits, self._activation(len(logits))).tolist()
            scores[row] = {names.get(str(n), f"LABEL_{n}"): value for n, value in enumerate(values)}
        labels = [max(found, key=found.__getitem__, default=None) for found in scores]
        best = [max(found.values(), default=None) for found in scores]
        for label in next(filter(None, scores), ()) if len(names) <= _MOST_LABELS_OBSERVED else ():
            observe(label, [found.get(label) for found in scores])
        observe(f"{self.output_field}_score", best)
        columns: list[Sequence[object]] = [labels, best, [found or None for found in scores]]
        for field, column in zip(self.outputs(), columns, strict=False):
            task = task.with_column(field, column)
        return task

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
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

    def _exports(self) -> Sequence[str]:
        if self.runtime == "torch":
            return ()
        return (self.onnx_file,) if self.onnx_file else _ONNX_FILES

    def _export(self) -> Path | None:
        """The ONNX file to run, or None for PyTorch, once it is known that its libraries are installed."""
        self._model.file("config.json")
        export = self._model.find(*self._exports())
        if export is None and self._exports() and (self.runtime == "onnx" or self.onnx_file):
            raise FileNotFoundError(f"the model {self.model} has no {' or '.join(self._exports())}")
        if export is None:
            require(f"{self.model}, without an ONNX export,", "torch", "torch", "transformers")
        else:
            require(self, "inference", "onnxruntime")
            if not self._model.find("tokenizer.json"):
                require(f"{self.model}, without a tokenizer.json,", "torch", "transformers")
        return export

    def _activation(self, width: int) -> str:
        if self.activation != "auto":
            return self.activation
        kind = self._config.get("problem_type")
        if kind == "multi_label_classification":
            return "sigmoid"
        return "none" if kind == "regression" or width == 1 else "softmax"
