"""Computes the hashed word n-grams (shingles) of texts, and their MinHash signatures."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._dedup.ngrams import Hashes, Offsets, Words, hashed_words, odd_constants, windows

NUM_HASHES = 128


class Shingled(NamedTuple):
    """The shingles of several texts, one after another and with their repeats. Each text has at least one."""

    hashes: Hashes
    sizes: Offsets

    @property
    def starts(self) -> Offsets:
        return np.cumsum(self.sizes) - self.sizes


def shingled(texts: Sequence[str], ngram: int) -> Iterator[Shingled]:
    """The shingles of `texts`, a group of texts at a time."""
    return (_shingles(words, ngram) for words in hashed_words(texts, symbols=True))


def signatures(texts: Shingled) -> NDArray[np.uint32]:
    """One column of `NUM_HASHES` minima per text. Two columns agree in about their Jaccard share of places."""
    shingles, starts = texts.hashes.astype(np.uint32), texts.starts
    permuted = np.empty_like(shingles)
    minima = np.empty((NUM_HASHES, len(starts)), np.uint32)
    for factor, row in zip(odd_constants(NUM_HASHES).astype(np.uint32), minima, strict=True):
        np.minimum.reduceat(np.multiply(shingles, factor, out=permuted), starts, out=row)
    return minima


def jaccard(first: Hashes, second: Hashes) -> float:
    """The exact Jaccard similarity of two texts' shingles, as sets."""
    if len(first) == len(second) and first.tobytes() == second.tobytes():
        return 1.0
    union = _count_distinct(np.concatenate((first, second)))
    return (_count_distinct(first.copy()) + _count_distinct(second.copy()) - union) / union


def _count_distinct(hashes: Hashes) -> int:
    hashes.sort()
    return 1 + int(np.count_nonzero(hashes[1:] != hashes[:-1]))


def _shingles(words: Words, ngram: int) -> Shingled:
    ends = np.array(words.ends)
    lengths = np.diff(ends, prepend=0)
    # With zeros after each text, one that is shorter than an n-gram gets a single shingle of all its words.
    gaps = np.repeat(ends, np.maximum(ngram - lengths, 0))
    padded = np.maximum(lengths, ngram)
    found = windows(np.insert(words.hashes, gaps, 0) if len(gaps) else words.hashes, ngram)
    across_texts = np.cumsum(padded)[:-1, None] - np.arange(1, ngram)
    shingles = Shingled(np.delete(found, across_texts.ravel()), padded - ngram + 1)
    for text, at in zip(np.flatnonzero(lengths == 0).tolist(), shingles.starts[lengths == 0], strict=True):
        # Only punctuation: it can match nothing but its exact copies.
        digest = hashlib.sha256(words.texts[text].encode(errors="surrogatepass")).digest()
        shingles.hashes[at] = int.from_bytes(digest[:8])
    return shingles
