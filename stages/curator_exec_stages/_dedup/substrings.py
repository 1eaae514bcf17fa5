"""The key, the reducer and the edit of `SubstringDedup`.

A run of words is in an earlier text only if each of its windows is: the `length` words that start at one position.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curator_exec import count
from curator_exec_stages._base.exchange.runs import Table, mix
from curator_exec_stages._base.exchange.sorting import ranked
from curator_exec_stages._base.words import split_words
from curator_exec_stages._dedup.ngrams import Hashes, hash_words, in_groups, odd_constants, words_in

_WINDOW = np.dtype([("key", "<u8"), ("row", "<i8"), ("rest", "<u4"), ("position", "<u4")])


def window_records(texts: Sequence[str], length: int) -> NDArray[Any]:
    """A record for each window of each text. "key" and "rest" are two independent hashes of it."""
    found, first_row = [np.empty(0, _WINDOW)], 0
    for group in in_groups(texts):
        spaced = [" ".join(split_words(text)).encode(errors="surrogatepass") for text in group]
        words, ends = words_in(spaced, hash_words, b" ")
        starts = np.array([0, *ends[:-1]])
        counts = np.maximum(ends - starts - length + 1, 0)
        records = np.empty(counts.sum(), _WINDOW)
        records["row"] = np.repeat(np.arange(len(group)) + first_row, counts)
        records["position"] = positions = np.arange(len(records)) - np.repeat(
            counts.cumsum() - counts, counts
        )
        first_words = positions + np.repeat(starts, counts)
        records["key"] = mix(_windows(words, length)[first_words])
        records["rest"] = _windows(mix(words), length)[first_words] >> np.uint64(32)
        found.append(records)
        first_row += len(group)
    return np.concatenate(found)


def after_first_text(pieces: Iterable[Table]) -> Iterator[dict[str, Any]]:
    """The windows that an earlier text has."""
    for table, _, first_rows in ranked(pieces, "rest"):
        later = table.fields[table.fields["row"] > first_rows]
        yield {"row": later["row"], "position": later["position"]}


def without_windows(text: str, positions: NDArray[Any], length: int) -> str:
    """`text` less the words of these windows. Of the gaps around a cut, the one with more line breaks stays."""
    words, ordered = split_words(text), np.sort(positions).astype(int)
    apart = np.diff(ordered) > length
    firsts, lasts = ordered[np.append(True, apart)], ordered[np.append(apart, True)] + length - 1
    count("words_removed", int((lasts - firsts + 1).sum()))
    if firsts[0] == 0 and lasts[0] == len(words) - 1:
        return ""
    end, ends = 0, []
    for word in words[: lasts[-1] + 2]:
        ends.append(end := text.index(word, end) + len(word))
    pieces, resume = [], 0
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        before = ends[first - 1] if first else 0
        after = ends[last + 1] - len(words[last + 1]) if last + 1 < len(words) else len(text)
        left, right = text[before : ends[first] - len(words[first])], text[ends[last] : after]
        if not first or after == len(text):
            gap = right if first else left
        else:
            gap = max(left or right, right, key=lambda gap: gap.count("\n"))
            if not gap and len(split_words(words[first - 1] + words[last + 1])) == 1:
                gap = " "  # Words of a script without spaces stood between these two.
        pieces += [text[resume:before], gap]
        resume = after
    return "".join([*pieces, text[resume:]])


def _windows(words: Hashes, length: int) -> Hashes:
    """A hash of the window at each position. Each step joins two windows into one of up to twice their length."""
    covered = 1
    for factor in odd_constants((length - 1).bit_length()):
        step = min(covered, length - covered)
        words = words[:-step] * factor + words[step:]
        covered += step
    return words
