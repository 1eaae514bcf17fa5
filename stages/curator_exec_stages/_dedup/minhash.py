"""Text to hashed word n-grams (shingles) and MinHash signatures, many texts to each NumPy call."""

from __future__ import annotations

import functools
import hashlib
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

NUM_HASHES = 128
_GROUP_CHARS = 1 << 18  # Small enough for the processor's cache.
_LONGEST_PIECE = 1 << 20
_BASE = 0x9E3779B97F4A7C15

_UNKNOWN, _GAP, _LETTER, _WHOLE_WORD = range(4)
# Scripts written without spaces. Taking a clause as one word would hide all but identical copies.
_UNSPACED = ("CJK ", "HIRAGANA ", "KATAKANA ", "HALFWIDTH KATAKANA ", "THAI ", "LAO ", "KHMER ", "MYANMAR ")
_kind_of_code = np.zeros(0x110000, np.uint8)


def signatures(texts: Sequence[str], ngram: int = 5) -> NDArray[np.uint32]:
    """One row of `NUM_HASHES` minima per text. Two rows agree in about their Jaccard share of places."""
    groups = [signatures_of(sets) for sets in shingle_sets(texts, ngram)]
    return np.concatenate(groups) if groups else np.empty((0, NUM_HASHES), np.uint32)


def shingle_sets(texts: Sequence[str], ngram: int) -> Iterator[list[Hashes]]:
    """Each text's sorted, distinct shingles, a group of texts at a time. No set is empty."""
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= _GROUP_CHARS or end == len(texts):
            yield _shingle_group(texts[start:end], ngram)
            start, size = end, 0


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


def mix(values: Hashes) -> Hashes:
    """Scramble `values` one to one, with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.cache
def odd_constants(count: int) -> Hashes:
    """Multipliers that look random, and are the same in every process and NumPy release."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_BASE)) | np.uint64(1)


def _shingle_group(texts: Sequence[str], ngram: int) -> list[Hashes]:
    lowered = [unicodedata.normalize("NFC", text).lower() for text in texts]
    words, positions = _words(lowered)
    ends = np.searchsorted(positions, np.cumsum([len(text) + 1 for text in lowered])).tolist()
    factors = odd_constants(ngram)
    windows = np.zeros(max(len(words) - ngram + 1, 0), np.uint64)
    for offset, factor in enumerate(factors):
        windows += words[offset : offset + len(windows)] * factor
    sets = []
    for text, start, end in zip(texts, [0, *ends], ends, strict=False):
        if end - start >= ngram:
            found = np.sort(windows[start : end - ngram + 1])
            repeats = found[1:] == found[:-1]
            sets.append(found[np.concatenate(([True], ~repeats))] if repeats.any() else found)
        elif end > start:
            sets.append((words[start:end] * factors[: end - start]).sum(keepdims=True))
        else:  # Only punctuation or symbols: it can match nothing but its exact copies.
            sets.append(
                np.frombuffer(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "<u8")
            )
    return sets


def _words(texts: list[str]) -> tuple[Hashes, NDArray[np.intp]]:
    """The hash of each word of `texts`, and where it starts once they are joined by spaces."""
    hashes, positions = [], []
    offset = 0
    # Only a group's last text can be long. Cutting it at its own fixed places bounds memory and keeps
    # its shingles independent of its neighbours.
    cuts = range(_LONGEST_PIECE, len(texts[-1]), _LONGEST_PIECE)
    first = " ".join([*texts[:-1], texts[-1][:_LONGEST_PIECE]])
    for piece in (first, *(texts[-1][cut : cut + _LONGEST_PIECE] for cut in cuts)):
        found, starts = _hash_words(piece)
        hashes.append(found)
        positions.append(starts + offset)
        offset += len(piece)
    return np.concatenate(hashes), np.concatenate(positions)


def _hash_words(text: str) -> tuple[Hashes, NDArray[np.intp]]:
    codes = np.frombuffer(f" {text} ".encode("utf-32-le", "surrogatepass"), "<u4")
    kinds = _kinds(codes)
    apart = (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    before = np.flatnonzero(apart & (kinds[1:] != _GAP))
    last = np.flatnonzero(apart & (kinds[:-1] != _GAP))
    # A polynomial hash of any stretch is a difference of two running sums, shifted back to its start.
    powers, inverses = _powers(max(len(codes), 2 * _GROUP_CHARS).bit_length())
    sums = np.cumsum(codes * powers[: len(codes)])
    return mix((sums[last] - sums[before]) * inverses[before]), before


@functools.cache
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    bases = (_BASE, pow(_BASE, -1, 1 << 64))
    up, down = (np.cumprod(np.full(1 << bits, base, np.uint64), dtype=np.uint64) for base in bases)
    return up, down


def _kinds(codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
    kinds = _kind_of_code.take(codes)
    if kinds.all():
        return kinds
    for code in np.unique(codes[kinds == _UNKNOWN]).tolist():
        char = chr(code)
        if not (char.isalnum() or char == "_" or unicodedata.category(char) in ("Mn", "Mc")):
            _kind_of_code[code] = _GAP
        else:
            _kind_of_code[code] = _WHOLE_WORD if unicodedata.name(char, "").startswith(_UNSPACED) else _LETTER
    return _kind_of_code.take(codes)
