"""Speaker embeddings from Resemblyzer's GE2E voice encoder, a three-layer LSTM, run with NumPy."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._audio.recording import SAMPLE_RATE

Floats = NDArray[np.float32]

# What the encoder was trained on: 40 mel bands of power (not its logarithm), 25 ms frames every 10 ms.
_BANDS, _FRAME, _HOP = 40, 400, 160
_LOUDNESS = 10 ** (-30 / 20)
_LAYERS = 3
_CLIPS_PER_PASS = 64


class _TensorLayouts(pickle.Unpickler):
    """Reads a PyTorch checkpoint's pickle, giving each tensor as (storage, offset, shape)."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch.FloatStorage": None,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, *_: (storage, offset, shape),
        }
        return known[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Any:
        return pid[2]


def _read_weights(path: Path) -> dict[str, Floats]:
    # The file is five pickles (three of them a header), then each storage as a count and its floats.
    with path.open("rb") as file:
        *_, checkpoint, keys = (_TensorLayouts(file).load() for _ in range(5))
        storages = {
            k: np.frombuffer(file.read(4 * int.from_bytes(file.read(8), "little")), "<f4") for k in keys
        }
    return {
        name: storages[key][offset : offset + int(np.prod(shape))].reshape(shape)
        for name, (key, offset, shape) in checkpoint["model_state"].items()
    }


def _mel_filters() -> Floats:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz (15 mel)."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, _BANDS + 2)
    hertz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(_FRAME, 1 / SAMPLE_RATE)
    corners = [hertz[band : band + 3] for band in range(_BANDS)]
    return np.array([np.interp(bins, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners], np.float32).T


def _sigmoid(values: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values), np.float32)


def unit(vectors: Floats) -> Floats:
    """Each row scaled to length 1; a row of zeros stays as it is."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


class VoiceEncoder:
    """Turns clips of 16 kHz speech into unit vectors that lie close together for one voice."""

    def __init__(self, path: Path) -> None:
        self._weights = _read_weights(path)
        self._filters = _mel_filters()
        self._window = np.hanning(_FRAME + 1)[:-1].astype(np.float32)

    def embed(self, clips: Sequence[Floats]) -> Floats:
        """One row for each clip. Clips may differ in length; the encoder was trained on 1.6 s."""
        starts = range(0, len(clips), _CLIPS_PER_PASS)
        return np.concatenate([self._encode(clips[i : i + _CLIPS_PER_PASS]) for i in starts])

    def _spectrogram(self, clip: Floats) -> Floats:
        level = max(float(np.sqrt(np.mean(np.square(clip)))), 1e-8)
        padded = np.pad(clip * (_LOUDNESS / level), _FRAME // 2)
        frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::_HOP]
        return np.asarray(np.abs(np.fft.rfft(frames * self._window)) ** 2 @ self._filters, np.float32)

    def _encode(self, clips: Sequence[Floats]) -> Floats:
        spectrograms = [self._spectrogram(clip) for clip in clips]
        lengths = np.array([len(s) for s in spectrograms])
        steps = np.zeros((lengths.max(), len(clips), _BANDS), np.float32)
        for index, spectrogram in enumerate(spectrograms):
            steps[: len(spectrogram), index] = spectrogram
        for layer in range(_LAYERS):
            steps = self._lstm(layer, steps)
        last = steps[lengths - 1, np.arange(len(clips))]
        return unit(np.maximum(last @ self._weights["linear.weight"].T + self._weights["linear.bias"], 0))

    def _lstm(self, layer: int, steps: Floats) -> Floats:
        w_in, w_state, b_in, b_state = (
            self._weights[f"lstm.{part}_l{layer}"]
            for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        count, clips, width = steps.shape
        driven = (steps.reshape(-1, width) @ w_in.T + (b_in + b_state)).reshape(count, clips, -1)
        states = np.empty((count, clips, w_state.shape[1]), np.float32)
        state = cell = np.zeros_like(states[0])
        for step in range(count):
            admit, keep, new, emit = np.split(driven[step] + state @ w_state.T, 4, axis=1)
            cell = _sigmoid(keep) * cell + _sigmoid(admit) * np.tanh(new)
            state = states[step] = _sigmoid(emit) * np.tanh(cell)
        return states
