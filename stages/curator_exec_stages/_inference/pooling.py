"""What a sentence-transformers model does around its network: its prompt, its pooling and its later layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from curator_exec_stages._base.model_folder import ModelFolder
from curator_exec_stages._inference.encoders import Floats, activated
from curator_exec_stages._inference.passes import CuttingTokenizer

Layer = Callable[[Floats], Floats]

# Each takes the tokens' vectors and their positions, counted from 1. Several are joined in this order.
_POOLINGS: dict[str, Callable[[Floats, Any], Any]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, positions: np.average(states, axis=0, weights=positions),
    "lasttoken": lambda states, _: states[-1],
}
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: activated(x, "sigmoid"),
    "SiLU": lambda x: x * activated(x, "sigmoid"),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
_LAYER_NORM_EPSILON = 1e-5


class SentenceLayers:
    """Follows the model's `modules.json`. A model without one is pooled by the mean."""

    def __init__(
        self, model: ModelFolder, tokenizer: CuttingTokenizer, pooling: str, prefix: str, normalize: bool
    ) -> None:
        self._model = model
        declared: dict[str, Any] = {}
        self._layers: list[Layer] = []
        for module in model.json("modules.json"):
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if not module["type"].startswith("sentence_transformers."):
                raise self._unsupported(f"the layer {module['type']}")
            if kind == "Pooling":
                declared = self._config(folder)
            elif kind not in ("Transformer", "Dropout"):
                self._layers.append(self._layer(kind, folder))
        if self._layers[-1:] == [_unit]:  # The stage's own argument decides that.
            self._layers.pop()
        self._layers += [_unit] if normalize else []
        self._poolings = self._declared_poolings(declared) if pooling == "auto" else [pooling]
        settings = model.json("config_sentence_transformers.json")
        self._prefix = (
            prefix or (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        )
        self._lower_case = model.json("sentence_bert_config.json").get("do_lower_case", False)
        self._unpooled = 0  # How many tokens at the start are the prompt's, if the model leaves those out.
        if self._prefix and not declared.get("include_prompt", True):
            self._unpooled = len(tokenizer.encode(self._prefix)[0]) - tokenizer.closing

    def prepared(self, text: str | None) -> str | None:
        """`text` as the tokenizer is to get it, or None if it is blank."""
        if not text or text.isspace():
            return None
        return (self._prefix + text).lower() if self._lower_case else self._prefix + text

    def embedding(self, states: Floats) -> Floats:
        """One text's embedding, from a vector for each of its tokens."""
        if states.ndim != 2:
            raise ValueError(
                f"the model gives a text an output of the shape {states.shape}, not a vector per token"
            )
        first = min(self._unpooled, len(states) - 1)
        positions = np.arange(first, len(states)) + 1
        vector = np.concatenate([_POOLINGS[name](states[first:], positions) for name in self._poolings])
        for layer in self._layers:
            vector = layer(vector)
        return np.asarray(vector, np.float32)

    def _declared_poolings(self, config: dict[str, Any]) -> list[str]:
        # Older models have a flag for each, such as "pooling_mode_cls_token" or "pooling_mode_mean_tokens".
        flags = [
            (name, f"pooling_mode_{name}{end}") for name in _POOLINGS for end in ("", "_token", "_tokens")
        ]
        names = config.get("pooling_mode") or [name for name, flag in flags if config.get(flag)] or "mean"
        names = [names] if isinstance(names, str) else list(names)
        if unknown := set(names) - _POOLINGS.keys():
            raise self._unsupported(f"the pooling {min(unknown)}")
        return names

    def _layer(self, kind: str, folder: str) -> Layer:
        if kind == "Normalize":
            return _unit
        if kind not in ("Dense", "LayerNorm"):
            raise self._unsupported(f"a {kind} layer")
        weights = self._weights(folder)
        if kind == "LayerNorm":
            scale, shift = weights["norm.weight"], weights["norm.bias"]
            return lambda x: (x - x.mean()) / np.sqrt(x.var() + _LAYER_NORM_EPSILON) * scale + shift
        config = self._config(folder)
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise self._unsupported(f"a Dense layer with the activation {name}")
        if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
            raise self._unsupported(f"a Dense layer on {config['module_input_name']}")

        def dense(x: Floats) -> Floats:
            y = _ACTIVATIONS[name](weights["linear.weight"] @ x + weights.get("linear.bias", 0))
            if config.get("use_residual"):
                y = y + (weights["residual.weight"] @ x if "residual.weight" in weights else x)
            return y

        return dense

    def _config(self, folder: str) -> dict[str, Any]:
        self._model.file(f"{folder}/config.json")  # Without it, the embeddings would be silently wrong.
        return dict(self._model.json(f"{folder}/config.json"))

    def _weights(self, folder: str) -> dict[str, Floats]:
        import safetensors

        stored = self._model.file(f"{folder}/model.safetensors").read_bytes()
        tensors = safetensors.deserialize(stored)  # type: ignore[no-untyped-call]
        return {name: _floats(one["data"], one["dtype"]).reshape(one["shape"]) for name, one in tensors}

    def _unsupported(self, what: str) -> ValueError:
        return ValueError(f"the model {self._model.name} has {what}, which this stage cannot apply")


def _floats(data: bytes, kind: str) -> Floats:
    if kind == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, {"F16": "<f2", "F32": "<f4", "F64": "<f8"}[kind]).astype(np.float32)


def _unit(vector: Floats) -> Floats:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))
