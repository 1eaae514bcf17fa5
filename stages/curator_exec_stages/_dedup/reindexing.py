"""The round that indexes stored batches again, when a checkpoint holds some that were indexed in another way."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from curator_exec_stages._base.exchange.rounds import Job, Program, job
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup.index import Indexed, Matching
from curator_exec_stages._formats.reference import PieceReader, Reference


def indexed_again(
    parts: Sequence[Any], matching: Matching, reference: Reference | None
) -> Program[list[Indexed]]:
    """`parts` as `matching` indexes them. The reference set was not stored, so it is read again."""
    jobs = [job(_index_piece, piece, matching) for piece in reference.listed().pieces()] if reference else []
    found = yield jobs + [job(_index_stored, part, matching) for part in parts if part.rows]
    return list(itertools.chain.from_iterable(found))


def is_current(part: Any, matching: Matching) -> bool:
    """Whether `part` was indexed as `matching` asks."""
    return isinstance(part, Indexed) and part.signature == matching.signature


def with_reader(task: Any, reader: PieceReader) -> Any:
    """`task`, ready to run. A job is stored without the reference set's reader, which may hold secrets."""
    if isinstance(task, Job) and task.function is _index_piece:
        return attrs.evolve(task, arguments=(reader, *task.arguments[-2:]))
    return task


def _index_piece(store: Store, reader: PieceReader, piece: Any, matching: Matching) -> list[Indexed]:
    return [matching.index(store, batch, "") for batch in reader.read(piece)]


def _index_stored(store: Store, part: Any, matching: Matching) -> list[Indexed]:
    if is_current(part, matching):
        return [part]
    return [matching.index(store, store.load(part.rows), part.rows)]
