"""The word n-grams of a reference set, and where other texts have them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from curator_exec_stages._base.words import has_unspaced
from curator_exec_stages._dedup.hash_set import HashSet
from curator_exec_stages._dedup.ngrams import Hashes, Words, hashed_words, odd_constants, windows


class NgramSet:
    """The 64-bit hashes of every `ngram` words in a row of some texts, and of each shorter text as a whole.

    A text of fewer than `min_words` words is a stub. It matches only a text that has just the same words.
    """

    def __init__(self, batches: Iterable[Sequence[str]], ngram: int, min_words: int) -> None:
        self._min_words = min(min_words, ngram)
        self._stubs: set[bytes] = set()
        self._lengths: set[int] = set()
        found = [self._ngrams(words, ngram) for texts in batches for words in hashed_words(texts)]
        self._hashes = HashSet(np.concatenate([np.empty(0, np.uint64), *found]))

    def __len__(self) -> int:
        return len(self._hashes) + len(self._stubs)

    def overlaps(self, texts: Sequence[str]) -> Iterator[slice | None]:
        """For each text, the positions of some words that are in the set, or None."""
        for words in hashed_words(texts):
            yield from self._overlaps(words)

    def _ngrams(self, words: Words, ngram: int) -> Hashes:
        whole, found = windows(words.hashes, ngram), [np.empty(0, np.uint64)]
        for text, start, end in zip(words.texts, [0, *words.ends], words.ends, strict=False):
            length = min(end - start, ngram)
            # Where words are written without spaces, it takes about two of them to say as much as one in English.
            if 0 < length < min(self._min_words * (2 if has_unspaced(text) else 1), ngram):
                self._stubs.add(words.hashes[start:end].tobytes())
            elif length:
                self._lengths.add(length)
                found.append(
                    whole[start : end - ngram + 1]
                    if length == ngram
                    else windows(words.hashes[start:end], length)
                )
        return np.unique(np.concatenate(found))

    def _overlaps(self, words: Words) -> list[slice | None]:
        found: list[slice | None] = [None] * len(words.texts)
        starts, ends = [0, *words.ends], np.array(words.ends)
        for text, (start, end) in enumerate(itertools.pairwise(starts) if self._stubs else ()):
            if end - start < 2 * self._min_words and words.hashes[start:end].tobytes() in self._stubs:
                found[text] = slice(0, end - start)
        sums = np.zeros(len(words.hashes), np.uint64)
        for offset, factor in enumerate(odd_constants(max(self._lengths, default=0))[: len(sums)]):
            sums = sums[: len(words.hashes) - offset]
            sums += words.hashes[offset:] * factor
            if offset + 1 not in self._lengths:
                continue
            hits = self._hashes.find(sums)
            owners = np.searchsorted(ends, hits, "right")
            within = hits + offset < ends[owners]
            texts, firsts = np.unique(owners[within], return_index=True)
            for text, hit in zip(texts.tolist(), hits[within][firsts].tolist(), strict=True):
                found[text] = slice(hit - starts[text], hit - starts[text] + offset + 1)
        return found
