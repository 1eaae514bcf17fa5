"""Texts to sets of hashed word n-grams (shingles), and those to MinHash signatures."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._dedup.ngrams import Hashes, Words, hashed_words, odd_constants, windows
from curator_exec_stages._dedup.symbols import spelled_out

NUM_HASHES = 128


def signatures(texts: Sequence[str], ngram: int = 5) -> NDArray[np.uint32]:
    """One row of `NUM_HASHES` minima per text. Two rows agree in about their Jaccard share of places."""
    groups = [signatures_of(sets) for sets in shingle_sets(texts, ngram)]
    return np.concatenate(groups) if groups else np.empty((0, NUM_HASHES), np.uint32)


def shingle_sets(texts: Sequence[str], ngram: int) -> Iterator[list[Hashes]]:
    """Each text's sorted, distinct shingles, a group of texts at a time. No set is empty."""
    for words in hashed_words(list(map(spelled_out, texts))):
        yield list(_shingle_group(words, ngram))


def signatures_of(sets: Sequence[Hashes]) -> NDArray[np.uint32]:
    """The signatures of sets of shingles."""
    starts = np.cumsum([0, *map(len, sets[:-1])])
    shingles = np.concatenate(sets).astype(np.uint32)
    permuted = np.empty_like(shingles)
    minima = np.empty((NUM_HASHES, len(sets)), np.uint32)
    for factor, row in zip(odd_constants(NUM_HASHES).astype(np.uint32), minima, strict=True):
        np.minimum.reduceat(np.multiply(shingles, factor, out=permuted), starts, out=row)
    return minima.T


def jaccard(first: Hashes, second: Hashes) -> float:
    """The exact Jaccard similarity of two sets of shingles."""
    merged = np.concatenate((first, second))
    merged.sort(kind="stable")  # Merges the two sorted runs in one pass.
    common = int(np.count_nonzero(merged[1:] == merged[:-1]))
    return common / (len(merged) - common)


def _shingle_group(words: Words, ngram: int) -> Iterator[Hashes]:
    shingles, factors = windows(words.hashes, ngram), odd_constants(ngram)
    for text, start, end in zip(words.texts, [0, *words.ends], words.ends, strict=False):
        if end - start >= ngram:
            found = np.sort(shingles[start : end - ngram + 1])
            repeats = found[1:] == found[:-1]
            yield found[np.concatenate(([True], ~repeats))] if repeats.any() else found
        elif end > start:
            yield (words.hashes[start:end] * factors[: end - start]).sum(keepdims=True)
        else:  # Only punctuation: it can match nothing but its exact copies.
            yield np.frombuffer(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "<u8")
