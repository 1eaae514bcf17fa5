"""From stretches of speech to speaker turns: cut windows, group their embeddings, join neighbours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import cut_tree, linkage

from curator_exec_stages._audio.recording import Span, SpeakerTurn
from curator_exec_stages._audio.voices import Floats, unit

_WINDOW_S, _STEP_S = 1.6, 0.4
_RELIABLE_S = 1.0  # A shorter window is given a speaker, but has no say in who the speakers are.
_MOST_CLUSTERED = 2000  # Clustering needs memory for every pair, so a long recording is sampled.
_REFINEMENTS, _RESTARTS = 10, 10
_CHANCE = 2 / 3  # Over its size: about how far a small cluster strays from the voice that it belongs to.


class Window(NamedTuple):
    """`heard` is what the encoder listens to; `owned` is the part of it that takes the window's speaker."""

    heard: Span
    owned: Span


def windows_of(spans: Iterable[Span]) -> Iterator[Window]:
    """Overlapping windows, whose owned parts tile `spans` exactly."""
    for start, end in spans:
        slack = max(end - start - _WINDOW_S, 0)
        starts = np.linspace(start, start + slack, math.ceil(slack / _STEP_S) + 1).tolist()
        edges = [start, *((a + b + _WINDOW_S) / 2 for a, b in itertools.pairwise(starts)), end]
        for first, owned in zip(starts, itertools.pairwise(edges), strict=True):
            yield Window((first, min(first + _WINDOW_S, end)), owned)


def _centres(embeddings: Floats, labels: NDArray[np.intp]) -> tuple[Floats, NDArray[np.intp]]:
    """The centres that k-means reaches from `labels`, and how many embeddings each stands for."""
    for _ in range(_REFINEMENTS):
        used, sizes = np.unique(labels, return_counts=True)
        centres = unit(np.array([embeddings[labels == label].mean(axis=0) for label in used]))
        labels = (embeddings @ centres.T).argmax(axis=1)
    return centres, sizes


def _best_centres(
    embeddings: Floats, count: int, labels: NDArray[np.intp]
) -> tuple[Floats, NDArray[np.intp]]:
    """k-means from `labels` and from seeded random starts: one start can leave a turn with the wrong voice."""
    rng = np.random.default_rng(0)
    seeds = (embeddings[rng.choice(len(embeddings), count, replace=False)] for _ in range(_RESTARTS))
    starts = [labels, *((embeddings @ seed.T).argmax(axis=1) for seed in seeds)]
    found = (_centres(embeddings, start) for start in starts)
    return max(found, key=lambda result: float((embeddings @ result[0].T).max(axis=1).mean()))


def _separation(centres: Floats, sizes: NDArray[np.intp]) -> float:
    """The least cosine distance between two centres, less the part that small samples give by chance."""
    pairs = itertools.combinations(range(len(centres)), 2)
    gaps = (1 - centres[a] @ centres[b] - _CHANCE * (1 / sizes[a] + 1 / sizes[b]) for a, b in pairs)
    return float(min(gaps, default=math.inf))


def speakers_of(
    windows: list[Window],
    embeddings: Floats,
    num_speakers: int | None,
    max_speakers: int,
    min_distance: float,
) -> list[int]:
    """A speaker for each window: `num_speakers` of them, or as many as lie `min_distance` apart."""
    reliable = embeddings[[end - start > _RELIABLE_S for (start, end), _ in windows]]
    sample = reliable if len(reliable) >= (num_speakers or 1) else embeddings
    sample = sample[:: math.ceil(len(sample) / _MOST_CLUSTERED)]
    if len(sample) == 1:
        return [0] * len(windows)
    tree = linkage(sample, "ward")
    for count in range(min(num_speakers or max_speakers, len(sample)), 0, -1):
        centres, sizes = _best_centres(sample, count, cut_tree(tree, count)[:, 0])
        if num_speakers or _separation(centres, sizes) >= min_distance:
            break
    return [int(label) for label in (embeddings @ centres.T).argmax(axis=1)]


def turns_of(windows: list[Window], speakers: list[int]) -> list[SpeakerTurn]:
    """Touching windows of one speaker as one turn. Speakers are numbered in the order they first speak."""
    names = {label: f"speaker_{number}" for number, label in enumerate(dict.fromkeys(speakers))}
    turns: list[SpeakerTurn] = []
    for (_, (start, end)), label in zip(windows, speakers, strict=True):
        goes_on = turns and (turns[-1].end, turns[-1].speaker) == (start, names[label])
        turns.append(SpeakerTurn(turns.pop().start if goes_on else start, end, names[label]))
    return turns
