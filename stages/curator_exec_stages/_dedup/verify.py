"""Candidate pairs to matches."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from curator_exec import count
from curator_exec_stages._dedup import buckets, minhash
from curator_exec_stages._dedup.options import Options
from curator_exec_stages._dedup.plan import Match, Plan, RowFiles


def matches(folder: Path, plan: Plan, segment: int, options: Options) -> Iterator[Match]:
    """Each duplicate in a segment, with the earliest of its candidates that really is similar enough."""
    candidates = buckets.candidates(folder, plan, segment)
    if options.ngram is None:  # These pairs agree in 192 bits of a cryptographic hash.
        yield from (Match(row, others[0], 1.0) for row, others in candidates)
        return
    compared = 0
    with RowFiles(folder, plan, lambda segment: segment.shingles) as shingles:
        for row, others in candidates:
            own = np.frombuffer(shingles.read(row), "<u8")
            for other in others:
                compared += 1
                similarity = minhash.jaccard(own, np.frombuffer(shingles.read(other), "<u8"))
                if similarity >= options.threshold:
                    yield Match(row, other, similarity)
                    break
    count("pairs_compared", compared)
