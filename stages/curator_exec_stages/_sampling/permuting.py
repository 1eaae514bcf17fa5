"""The rounds of a shuffle: give each row a random key, and sort by it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from curator_exec_stages._base.exchange import shares as layout
from curator_exec_stages._base.exchange.names import expected_rows, part_name
from curator_exec_stages._base.exchange.parts import Part, groups_with_first_rows
from curator_exec_stages._base.exchange.regrouping import regroup
from curator_exec_stages._base.exchange.rounds import Program, job
from curator_exec_stages._base.exchange.shares import Run, Share, bits_to_split, flat
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.reading import BATCH_BYTES
from curator_exec_stages._documents.batch import DocumentBatch, renamed

_JOINED_AT_ONCE = 1 / 3  # The share of a job. The allocator reuses buffers of this size, but not larger ones.


@attrs.frozen
class KeyRange:
    """The rows of one range of keys, to be passed on in `batches` batches."""

    share: Share
    name: str
    batches: int
    num_rows: int


def permute(parts: Sequence[Part], seed: int) -> Program[list[KeyRange]]:
    """The program of `Shuffle`."""
    groups = groups_with_first_rows(part for part in parts if part.size)
    scattered = yield [job(_scatter, group, first_row, seed) for group, first_row in groups]
    return (yield from key_ranges(flat(scattered), parts))


def key_ranges(written: Sequence[Run], parts: Sequence[Part]) -> Program[list[KeyRange]]:
    """The tasks that pass on the rows of `parts` in the order of the keys that they have in `written`."""
    weight = sum(part.weight for part in parts)
    batch_bits = bits_to_split(weight, BATCH_BYTES)
    # Ranges are smaller than a job while that costs no further round, to give more workers a share.
    bits = max(bits_to_split(weight), min(batch_bits, layout.FAN_BITS))
    shares = yield from regroup(written, bits)
    batches, size = 1 << max(batch_bits - bits, 0), sum(part.size for part in parts)
    return [
        KeyRange(share, part_name(index, 1 << bits), batches, expected_rows(size, at, len(shares)))
        for at, (index, share) in enumerate(shares.items())
    ]


def sorted_batches(store: Store, task: KeyRange) -> Iterator[DocumentBatch]:
    """A range's rows, in the order of their keys."""
    import numpy as np

    from curator_exec_stages._base.exchange import rows, runs

    if not (tables := list(runs.read_share(store, task.share))):
        return
    table = tables[0] if len(tables) == 1 else runs.Table.join(tables)
    pieces = [piece for piece in np.array_split(np.argsort(table.keys), task.batches) if len(piece)]
    for index, piece in enumerate(pieces):
        name = task.name if task.batches == 1 else f"{task.name}.batch-{index:05d}"
        yield renamed(rows.taken(table.values, piece), name)


def _scatter(store: Store, parts: Sequence[Part], first_row: int, seed: int) -> list[Run]:
    from curator_exec_stages._base.exchange import rows, runs

    def tables() -> Iterator[runs.Table]:
        for some, before in groups_with_first_rows(parts, _JOINED_AT_ONCE):
            batch = rows.joined(store.map(store.load, [part.rows for part in some]))
            yield runs.Table.of(batch, key=runs.random_keys(first_row + before, len(batch), b"%d" % seed))

    return runs.write_run(store, tables())
