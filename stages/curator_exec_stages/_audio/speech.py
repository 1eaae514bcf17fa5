"""Voice activity detection with Silero VAD."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._audio.recording import SAMPLE_RATE, Span

# The model hears 32 ms frames, each with the last 4 ms of the one before.
_FRAME, _CONTEXT = 512, 64
FRAME_S = _FRAME / SAMPLE_RATE
_FRAMES_PER_PASS = 512
_RELEASE = 0.7  # Speech goes on until its probability falls below this share of the threshold.
_SHORTEST_SPEECH_S = 0.25
_MARGIN_S = 0.1


def speech_probabilities(session: Any, samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """The probability of speech in each frame. `samples` must not be empty."""
    padded = np.pad(samples, (_CONTEXT, -len(samples) % _FRAME))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT + _FRAME)[::_FRAME]
    state = cell = np.zeros((1, 1, 128), np.float32)
    parts = []
    for first in range(0, len(frames), _FRAMES_PER_PASS):
        feed = {"input": frames[first : first + _FRAMES_PER_PASS].copy(), "h": state, "c": cell}
        part, state, cell = session.run(["speech_probs", "hn", "cn"], feed)
        parts.append(part.reshape(-1))
    return np.concatenate(parts)


def speech_spans(
    probabilities: Iterable[float], threshold: float, min_pause_s: float, end_s: float
) -> list[Span]:
    """The stretches of speech, in order. A pause shorter than `min_pause_s` does not end one."""
    spans: list[Span] = []
    speaking = False
    for frame, probability in enumerate(probabilities):
        speaking = probability >= (threshold * _RELEASE if speaking else threshold)
        if speaking:
            start = frame * FRAME_S
            joins = spans and start - spans[-1][1] < max(min_pause_s, 2 * _MARGIN_S)
            spans.append((spans.pop()[0] if joins else start, start + FRAME_S))
    return [
        (max(start - _MARGIN_S, 0.0), min(end + _MARGIN_S, end_s))
        for start, end in spans
        if end - start >= _SHORTEST_SPEECH_S
    ]
