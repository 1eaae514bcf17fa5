"""The key, the reducer and the edit of `LineDedup`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from curator_exec import count
from curator_exec_stages._base.exchange.runs import Table
from curator_exec_stages._base.exchange.sorting import ranked
from curator_exec_stages._base.words import count_words


def line_records(texts: Sequence[str], min_words: int) -> NDArray[Any]:
    """A record for each different line of each text, if it is long enough. "key" and "rest" are its hash."""
    digests, rows, positions = [], [], []
    for row, text in enumerate(texts):
        for line, position in {line.strip(): at for at, line in enumerate(text.split("\n"))}.items():
            if line and count_words(line, min_words) >= min_words:
                digests.append(xxhash.xxh3_128_digest(line.encode(errors="surrogatepass")))
                rows.append(row)
                positions.append(position)
    key, rest = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2).T
    return Table.of(key=key, row=np.array(rows, "<i8"), rest=rest, position=np.array(positions, "<u4")).fields


def in_later_texts(pieces: Iterable[Table], keep: int) -> Iterator[dict[str, Any]]:
    """The lines that `keep` earlier texts have."""
    for table, before, _ in ranked(pieces, "rest"):
        later = table.fields[before >= keep]
        yield {"row": later["row"], "position": later["position"]}


def without_lines(text: str, positions: Iterable[int]) -> str:
    """`text` less the lines at these positions, and less its other copies of them."""
    lines = text.split("\n")
    repeated = {lines[at].strip() for at in positions}
    left = [line for line in lines if line.strip() not in repeated]
    count("lines_removed", len(lines) - len(left))
    if (
        left and lines[-1].strip() in repeated
    ):  # The text still ends without a line break, also a Windows one.
        left[-1] = left[-1].removesuffix("\r")
    return "\n".join(left)
