"""Texts to vectors: tokenize, run a transformer on its device, pool."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

Tokens = NDArray[np.int64]
Floats = NDArray[np.float32]
# From token ids and their mask, both (texts, tokens), to hidden states of (texts, tokens, width).
Forward = Callable[[Tokens, Tokens], Floats]


def onnx_forward(session: Any) -> Forward:
    """The forward pass of a transformer that was exported for feature extraction."""
    wanted = [model_input.name for model_input in session.get_inputs()]
    if unknown := sorted(set(wanted) - {"input_ids", "attention_mask", "token_type_ids"}):
        raise ValueError(f"the model takes {', '.join(unknown)}, so it is not a text encoder like BERT")
    output = session.get_outputs()[0].name

    def forward(ids: Tokens, mask: Tokens) -> Floats:
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return np.asarray(session.run([output], {name: feed[name] for name in wanted})[0], np.float32)

    return forward


def neuron_forward(path: Path, shape: tuple[int, int]) -> Forward:
    """The forward pass of a model traced by torch-neuronx, which takes only the shape it was traced with."""
    try:
        importlib.import_module("torch_neuronx")  # It registers the operators that the model uses.
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise RuntimeError("neuron_cores were asked for, but this node has no torch-neuronx") from error
    model = torch.jit.load(str(path))

    def forward(ids: Tokens, mask: Tokens) -> Floats:
        texts, tokens = ids.shape
        padding = ((0, shape[0] - texts), (0, shape[1] - tokens))
        states = model(*(torch.from_numpy(np.pad(array, padding)) for array in (ids, mask)))[0]
        return np.asarray(states.detach().float().numpy()[:texts, :tokens], np.float32)

    return forward


class TextEncoder:
    """A tokenizer and a transformer."""

    def __init__(self, tokenizer_path: Path, forward: Forward, max_tokens: int) -> None:
        self._forward = forward
        self._tokenizer = Tokenizer.from_file(tokenizer_path).compile()
        self._max_tokens = max_tokens

    def tokenize(self, text: str) -> tuple[list[int], bool]:
        """The token ids, and whether the text was cut to fit."""
        # A lone surrogate is legal in JSON, but the tokenizer refuses it.
        text = text.encode(errors="replace").decode()
        ids = self._ids(text, self._max_tokens + 1)
        return (self._ids(text, self._max_tokens), True) if len(ids) > self._max_tokens else (ids, False)

    def _ids(self, text: str, limit: int) -> list[int]:
        return self._tokenizer.encode(text, padding=None, truncation=Truncation(limit)).ids

    def embed(self, texts: list[list[int]], pooling: str, normalize: bool) -> Floats:
        """One vector for each tokenized text, from one forward pass."""
        lengths = np.array([len(text) for text in texts])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(texts)
        states = self._forward(ids, mask)
        if states.shape[:-1] != ids.shape:
            raise ValueError(
                f"the model's first output has the shape {states.shape}, not one vector per token"
            )
        weights = (mask / lengths[:, None]).astype(np.float32)
        vectors = states[:, 0] if pooling == "cls" else np.einsum("btw,bt->bw", states, weights)
        if normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.asarray(vectors, np.float32)
