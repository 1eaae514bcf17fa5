"""Clusters of equal size for `SemanticDedup`, and the search for a vector's nearest ones.

Vectors are rounded to whole numbers, small enough for float32 to add up their products exactly. So a search depends on
neither the processor, nor threads, nor the size of a batch.
"""

from __future__ import annotations

import math
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.removal import Rows
from curator_exec_stages._dedup.vectors import Vectors

LENGTH = 2000
USUAL_PROBES = 4
_MOST_HANDICAP = 10**7  # With a product of two vectors, it stays below 2**24.
_STEPS = 3
_RECALL_AT_THRESHOLD = 0.98
_TRIAL_PAIRS = 3000


def rounded(vectors: NDArray[Any]) -> Vectors:
    """Vectors of whole numbers with the same directions, and with about the length `LENGTH`."""
    floats = vectors.astype(np.float32)
    floats *= LENGTH / np.sqrt(np.square(floats).sum(axis=1, keepdims=True)).clip(1e-9)
    return np.rint(floats, out=floats)


def nearest(vectors: Vectors, others: Vectors, count: int) -> tuple[Vectors, Rows]:
    """For each of `vectors`: its `count` highest products with `others`, and their positions."""
    products, places = faiss.knn(vectors, others, count, faiss.METRIC_INNER_PRODUCT)
    return products, places


def nearest_centres(points: Vectors, centres: Vectors, count: int) -> Rows:
    """The clusters of each point, nearest first. A centre's last number is added to its products."""
    return nearest(_with_column(points, 1), centres, count)[1]


def fit(points: Vectors, others: Vectors, count: int) -> Vectors:
    """Centres for `points`, by k-means, with handicaps under which each gets an equal share of `others`.

    Without those, the centre of a dense region would be among the nearest for all of it.
    """
    centres = _with_column(points[:count], 0)
    for _ in range(_STEPS):
        sums = centres[:, :-1] / LENGTH  # A centre that no point is nearest to stays.
        for centre, point in zip(nearest_centres(points, centres, 1)[:, 0].tolist(), points, strict=True):
            sums[centre] += point
        centres[:, :-1] = rounded(sums)
        _balance(centres, others)
    for _ in range(_STEPS - 1):
        _balance(centres, others)
    return centres


def probes_needed(points: Vectors, centres: Vectors, threshold: float) -> int:
    """To how many clusters each vector must go, so that a pair at `threshold` nearly always meets in one.

    That depends on how densely the vectors lie, so it is tried: on `points`, and on neighbours that are made for them.
    """
    points = points[:_TRIAL_PAIRS]
    away = np.roll(points, 1, axis=0) - np.roll(points, 2, axis=0)
    away -= points * ((away * points).sum(axis=1, keepdims=True) / LENGTH**2)
    neighbours = rounded(threshold * points + math.sqrt(1 - threshold**2) * rounded(away))
    most = min(len(centres), 64)
    ours, theirs = (nearest_centres(some, centres, most) for some in (points, neighbours))
    for probes in range(2, most):
        if (ours[:, :probes, None] == theirs[:, None, :probes]).any(
            axis=(1, 2)
        ).mean() >= _RECALL_AT_THRESHOLD:
            return probes
    return most


def _balance(centres: Vectors, points: Vectors) -> None:
    """Find the score that gets a centre among each point's nearest, and then what lets each centre reach its share."""
    bars = np.floor(nearest(_with_column(points, 1), centres, USUAL_PROBES + 1)[0][:, -2:].mean(axis=1))
    share = len(points) * USUAL_PROBES // len(centres)
    margins = nearest(_with_column(centres[:, :-1], 1), _with_column(points, -bars), share)[0][:, -1]
    centres[:, -1] = -margins.clip(-_MOST_HANDICAP, _MOST_HANDICAP)


def _with_column(vectors: Vectors, values: Any) -> Vectors:
    return np.column_stack([vectors, np.broadcast_to(np.float32(values), len(vectors))])
