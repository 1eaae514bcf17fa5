"""Hashes the words and word n-grams of many texts in each NumPy call.

A word is a lower-cased run of letters, digits, combining marks and underscores, in NFC. Scripts that are written
without spaces are first cut into words as the filters cut them.
"""

from __future__ import annotations

import functools
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from curator_exec_stages._base.exchange.runs import mix
from curator_exec_stages._base.words import normalize, separate_words
from curator_exec_stages._dedup.symbols import NEVER_BEFORE_A_WORD, find_symbols, may_be_symbol

Hashes = NDArray[np.uint64]
Offsets = NDArray[np.int64]

_GROUP_CHARS = 1 << 18  # Small enough for the processor's cache.
_PIECE = re.compile(rb".{0,%d}\S*" % (8 * _GROUP_CHARS), re.DOTALL)  # No text of a larger group is that long.
_BASE = 0x9E3779B97F4A7C15
_SPACE = ord(" ")
_ASCII = bytes(range(128))
# Latin letters and the usual punctuation are in NFC wherever they stand, and are written with spaces.
_UNUSUAL = re.compile("[^\x80-\u02ff\u2002-\u20cf]")
# ASCII letters in lower case, and a space for all other ASCII. The bytes of other characters stay.
_FOLDED = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)).lower())
_ASCII_SYMBOLS = bytes(code < 128 and may_be_symbol(chr(code)) for code in range(256))
# Most hyphens and brackets have two letters after them, and so need no closer look.
_IS_PUNCTUATION = np.isin(np.arange(256), list(NEVER_BEFORE_A_WORD.encode()))
_IS_LETTER = np.isin(np.arange(256), list(string.ascii_letters.encode()))

_KNOWN, _GAP, _SYMBOL = 1, 2, 4
_kind_of_code = np.zeros(0x110000, np.uint8)


class Words(NamedTuple):
    """The words of several texts, one after another. `ends` says where each text's words end."""

    texts: Sequence[str]
    hashes: Hashes
    ends: list[int]


def hashed_words(texts: Sequence[str], *, symbols: bool = False) -> Iterator[Words]:
    """The words of `texts`, a group of texts at a time. With `symbols`, each symbol that counts is a word too."""
    find = functools.partial(_find, symbols=symbols)
    for group in in_groups(texts):
        # Some symbols count only beside a space, so a line break goes between texts.
        yield Words(group, *words_in(list(map(_plain, group)), find, b"\n"))


def words_in(
    texts: Sequence[bytes], find: Callable[[bytes], tuple[Hashes, Offsets]], separator: bytes
) -> tuple[Hashes, list[int]]:
    """For one group: the hashes of the words that `find` gives, and where each text's words end.

    `separator` is one byte that `find` takes for a gap.
    """
    if len(texts) == 1:  # A long text is taken in pieces, which bounds memory.
        hashes = np.concatenate([find(piece[0])[0] for piece in _PIECE.finditer(texts[0])])
        return hashes, [len(hashes)]
    hashes, starts = find(separator.join(texts))
    return hashes, np.searchsorted(starts, np.cumsum([len(text) + 1 for text in texts])).tolist()


def in_groups(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Consecutive texts, as many at a time as suit one NumPy call. A long text is alone."""
    start = size = 0
    for at, text in enumerate(texts):
        if size and size + len(text) >= _GROUP_CHARS:
            yield texts[start:at]
            start, size = at, 0
        size += len(text) + 1
    if size:
        yield texts[start:]


def words_of(text: str) -> list[str]:
    """The words themselves, to show to a user."""
    return [word.decode() for word in _WideCharacters(_plain(text)).folded().split()]


def hash_words(data: bytes | bytearray) -> tuple[Hashes, Offsets]:
    """The hash of each run of bytes that has no space, and where it starts. A word is read eight bytes at a time."""
    padded = np.frombuffer(b"".join([b" ", data, b" " * 8]), np.uint8)
    in_word = padded != _SPACE
    edges = np.flatnonzero(in_word[1:] != in_word[:-1])
    starts, lengths = edges[0::2].copy(), edges[1::2] - edges[0::2]
    eights: Hashes = np.ndarray(len(data), "<u8", padded, offset=1, strides=1)

    def chunks(at: Offsets, left: Offsets) -> Hashes:
        """The bytes from `at` on, at most eight and at most `left`, which also tells a word's chunks apart."""
        unwanted = (8 - np.minimum(left, 8)).view(np.uint64) << np.uint64(3)
        return mix((eights[at] << unwanted) + left.view(np.uint64) * np.uint64(_BASE))

    hashes = chunks(starts, lengths)
    if len(long := np.flatnonzero(lengths > 8)):
        counts = (lengths[long] - 1) >> 3
        firsts, owners = np.cumsum(counts) - counts, np.repeat(long, counts)
        offsets = (np.arange(1, len(owners) + 1) - np.repeat(firsts, counts)) << 3
        later = np.add.reduceat(chunks(starts[owners] + offsets, lengths[owners] - offsets), firsts)
        hashes[long] = mix(hashes[long] + later)
    return hashes, starts


def windows(words: Hashes, length: int) -> Hashes:
    """The hash of the `length` words that start at each position."""
    sums = np.zeros(max(len(words) - length + 1, 0), np.uint64)
    for offset, factor in enumerate(odd_constants(length)):
        sums += words[offset : offset + len(sums)] * factor
    return sums


@functools.cache
def odd_constants(count: int) -> Hashes:
    """Multipliers that look random, and are the same in every process and NumPy release."""
    return mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_BASE)) | np.uint64(1)


def _plain(text: str) -> bytes:
    """`text` in UTF-8 and NFC, with its words apart, and with no capitals outside ASCII. Most texts need no change."""
    data = text.encode(errors="surrogatepass")
    if len(data) > len(text):
        rest = data.translate(None, _ASCII).decode(errors="surrogatepass")
        if _UNUSUAL.search(rest) or rest != rest.lower():
            return separate_words(normalize(text).lower()).encode(errors="surrogatepass")
    return data


def _find(data: bytes, symbols: bool) -> tuple[Hashes, Offsets]:
    wide = _WideCharacters(data)
    hashes, starts = hash_words(wide.folded())
    if not symbols:
        return hashes, starts
    places, codes = wide.symbols()
    among_words = np.searchsorted(starts, places)
    return np.insert(hashes, among_words, mix(codes)), np.insert(starts, among_words, places)


class _WideCharacters:
    """The characters outside ASCII in some UTF-8. Only these need a look-up, and in English they are few."""

    def __init__(self, data: bytes) -> None:
        self._data, values = data, np.frombuffer(data, np.uint8)
        self._places = np.flatnonzero(values >= 0x80)
        own = values[self._places]
        self._opens = own >= 0xC0
        codes = own.tobytes().decode(errors="surrogatepass").encode("utf-32-le", "surrogatepass")
        self._kinds = _kinds(np.frombuffer(codes, "<u4"))[np.cumsum(self._opens) - 1]  # For each byte.

    def folded(self) -> bytearray:
        """The data in lower case, with a space for each byte that is in no word."""
        folded = bytearray(self._data.translate(_FOLDED))
        np.frombuffer(folded, np.uint8)[self._places[self._kinds & _GAP != 0]] = _SPACE
        return folded

    def symbols(self) -> tuple[Offsets, Hashes]:
        """Where the symbols that count are in the data, and their code points."""
        narrow = np.flatnonzero(np.frombuffer(self._data.translate(_ASCII_SYMBOLS), bool))
        values = np.frombuffer(self._data, np.uint8)
        own, *following = (values.take(narrow + step, mode="clip") for step in range(3))
        before_word = _IS_LETTER[following].all(axis=0) & (narrow + 2 < len(values))
        narrow = narrow[~(_IS_PUNCTUATION[own] & before_word)]
        places = np.sort(np.append(narrow, self._places[self._opens & (self._kinds & _SYMBOL != 0)]))
        in_text = places - np.searchsorted(self._places[~self._opens], places)
        codes = np.array(find_symbols(self._data.decode(errors="surrogatepass"), in_text.tolist()), np.uint64)
        return places[codes != 0], codes[codes != 0]


def _kinds(codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
    for code in set(codes[_kind_of_code.take(codes) == 0].tolist()):
        char = chr(code)
        is_letter = char.isalnum() or unicodedata.category(char) in ("Mn", "Mc")
        _kind_of_code[code] = _KNOWN | _GAP * (not is_letter) | _SYMBOL * may_be_symbol(char)
    return _kind_of_code.take(codes)
