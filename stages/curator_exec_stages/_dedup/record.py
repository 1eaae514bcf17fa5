"""The record of removed rows. Workers store their part of it, and the driver streams those into one JSONL file."""

from __future__ import annotations

import itertools
import json
import operator
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from curator_exec import SpecError, claim_output
from curator_exec.toolkit import atomic_write
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._dedup.labels import LabelReader

_OPENING = b'{"removed_id":'
_CLAIM = "record:"


class Explanation(NamedTuple):
    """Why a row went. The first three fields are labels."""

    removed: bytes
    matched: bytes
    kept: bytes
    similarity: float
    kept_in_reference: bool


def check_path(path: Path) -> None:
    """Refuse a path whose content would be lost by writing the record there."""
    if path.is_dir():
        raise SpecError(f"removed_path={str(path)!r} is a folder: name a file, such as removed.jsonl")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING):
                raise SpecError(
                    f"removed_path={str(path)!r} holds something other than a record of removed rows, "
                    "and would be replaced: choose another name"
                )


def check_writable(path: Path) -> None:
    """Fail now, not after all the work, if the record cannot be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def add(group: int, name: str, block: int) -> None:
    """On a worker: put one batch's explanations in the record. As a claim, they last from an earlier run too."""
    claim_output(_CLAIM + json.dumps([group, name, block]))


def added(store: Store, claims: Iterable[str]) -> Iterator[Explanation]:
    """On the driver: what `add` was given, in input order."""
    blocks = sorted(json.loads(claim.removeprefix(_CLAIM)) for claim in claims if claim.startswith(_CLAIM))
    for name, own in itertools.groupby(blocks, operator.itemgetter(1)):
        stored = store.read(name)
        for _, _, block in own:
            yield from pickle.loads(stored[block])


def write(explanations: Iterable[Explanation], path: Path) -> None:
    """On the driver: replace `path` with one line per removed row."""
    encode, describe = json.JSONEncoder(ensure_ascii=False).encode, LabelReader().read
    with atomic_write(path, temporary=str(path.with_name(f".{path.name}.partial"))) as file:
        for *labels, similarity, kept_in_reference in explanations:
            line = {}
            for role, label in zip(("removed", "matched", "kept"), labels, strict=True):
                line[f"{role}_id"], line[f"{role}_at"] = describe(label)
            line |= {"similarity": similarity, "kept_in_reference": kept_in_reference}
            file.write(f"{encode(line)}\n".encode(errors="backslashreplace"))
