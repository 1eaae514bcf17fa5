"""Runs a transformer on token ids, with ONNX Runtime, PyTorch or Neuron."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.devices import torch_device

Tokens = NDArray[np.int64]
Floats = NDArray[np.float32]
# From token ids and their mask, both (texts, tokens), to the model's first output.
Forward = Callable[[Tokens, Tokens], Floats]


def onnx_forward(session: Any) -> Forward:
    """The forward pass of an ONNX export."""
    wanted = {one.name: np.int32 if one.type == "tensor(int32)" else np.int64 for one in session.get_inputs()}
    if unknown := sorted(set(wanted) - {"input_ids", "attention_mask", "token_type_ids", "position_ids"}):
        raise ValueError(f"the model takes {', '.join(unknown)}, so it is not a text encoder like BERT")
    output = session.get_outputs()[0].name

    def forward(ids: Tokens, mask: Tokens) -> Floats:
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        feed["position_ids"] = np.maximum(mask.cumsum(axis=1) - 1, 0)
        typed = {name: feed[name].astype(kind, copy=False) for name, kind in wanted.items()}
        return np.asarray(session.run([output], typed)[0], np.float32)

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


def torch_classifier(folder: Path, device: str, threads: int) -> Forward:
    """The forward pass of a sequence classifier in safetensors, in float32 on the CPU or the worker's GPU."""
    import torch
    import transformers

    target = torch_device(device, threads)
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):  # transformers would fill them with random numbers.
        raise ValueError(f"{folder} is no trained sequence classifier: it lacks {', '.join(missing[:5])}")
    model.to(target).eval()

    def forward(ids: Tokens, mask: Tokens) -> Floats:
        feed = {"input_ids": ids, "attention_mask": mask}
        with torch.inference_mode():
            output = model(**{name: torch.from_numpy(array).to(target) for name, array in feed.items()})
        return np.asarray(output.logits.cpu().numpy(), np.float32)

    return forward


def converted(folder: Path) -> str:
    """The `tokenizer.json` that transformers makes of a model's tokenizer files, in whichever format."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes an empty one rather than fail.
        raise FileNotFoundError(f"{folder} has no tokenizer files: save the tokenizer beside the model")
    return str(tokenizer.backend_tokenizer.to_str())


def activated(logits: Floats, activation: str) -> Floats:
    """Scores from a classifier's logits."""
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)
    if activation == "softmax":
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)), np.float32)
    return logits
