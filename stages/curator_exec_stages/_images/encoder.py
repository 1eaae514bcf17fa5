"""Runs a vision model with PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers


def image_encoder(folder: Path, target: str) -> Callable[[list[Any]], Any]:
    """A function from Pillow images to an array with a vector for each, in float32 on the device `target`."""
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    model, loading = transformers.AutoModel.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    # transformers fills missing weights with random numbers. A classifier is saved without its pooler.
    missing = sorted(loading["missing_keys"])
    if untrained := [name for name in missing if not name.startswith("pooler.")]:
        raise ValueError(f"{folder} is no trained vision model: it lacks {', '.join(untrained[:5])}")
    forward = getattr(model.to(target).eval(), "get_image_features", model)

    def embed(images: list[Any]) -> Any:
        with torch.inference_mode():
            output = forward(**processor(images=images, return_tensors="pt").to(target))
        pooled = output if isinstance(output, torch.Tensor) else output.get("pooler_output")
        if pooled is None or missing:
            if output.last_hidden_state.ndim != 3:
                raise ValueError(
                    f"{folder} has neither a trained pooler nor a first token to stand for the image"
                )
            pooled = output.last_hidden_state[:, 0]
        return pooled.flatten(1).cpu().numpy()

    return embed
