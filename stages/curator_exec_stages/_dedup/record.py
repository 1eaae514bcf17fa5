"""The record of removed rows. Workers store their part of it, and the driver streams those into one JSONL file."""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from curator_exec import claim_output, persistence
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup.labels import read_label

_OPENING = b'{"removed_id":'
_CLAIM = "record:"


class Explanation(NamedTuple):
    """Why a row went. The first three fields are labels."""

    removed: bytes
    matched: bytes
    kept: bytes
    similarity: float
    kept_in_reference: bool


def is_record(opening: bytes) -> bool:
    """Whether a file that starts with these bytes is an earlier record, and so may be replaced."""
    return opening.startswith(_OPENING)


def add(group: int, name: str, block: int) -> None:
    """On a worker: put one batch's explanations in the record. As a claim, they last from an earlier run too."""
    claim_output(_CLAIM + json.dumps([group, name, block]))


def added(store: Store, claims: Iterable[str]) -> Iterator[Explanation]:
    """On the driver: what `add` was given, in input order."""
    blocks = sorted(json.loads(claim.removeprefix(_CLAIM)) for claim in claims if claim.startswith(_CLAIM))
    for name, own in itertools.groupby(blocks, operator.itemgetter(1)):
        stored = store.read(name)
        for _, _, block in own:
            yield from persistence.loads(stored[block])


def write(explanations: Iterable[Explanation], file: IO[bytes]) -> None:
    """On the driver: write one line for each removed row."""
    encode, describe = json.JSONEncoder(ensure_ascii=False).encode, read_label
    for *labels, similarity, kept_in_reference in explanations:
        line = {}
        for role, label in zip(("removed", "matched", "kept"), labels, strict=True):
            line[f"{role}_id"], line[f"{role}_at"] = describe(label)
        line |= {"similarity": similarity, "kept_in_reference": kept_in_reference}
        file.write(f"{encode(line)}\n".encode(errors="backslashreplace"))
