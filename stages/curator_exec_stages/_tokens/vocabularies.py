"""What `Tokenize` and a later `TokenWriter` tell each other. The driver calls their `before_run` in pipeline order."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from curator_exec import RunInfo


@attrs.frozen
class Vocabulary:
    """What a writer needs to know of the ids in a field.

    Attributes:
        mask_field: The field that holds their loss mask, if they have one.
        end_documents: Makes the stage end each document with a token, as shards have nothing else between them.
    """

    size: int
    mask_field: str | None
    end_documents: Callable[[], None]


@attrs.define
class _Field:
    vocabularies: list[Vocabulary] = attrs.field(factory=list)
    has_writer: bool = False


@functools.lru_cache(maxsize=16)
def _field(run_id: str, name: str) -> _Field:
    return _Field()


def announce(run: RunInfo, field: str, vocabulary: Vocabulary) -> None:
    """Say that a stage puts ids of this vocabulary in `field`."""
    known = _field(run.run_id, field)
    # Branches may share a writer. A branch that has its own writer does not bear on the next.
    known.vocabularies = [vocabulary] if known.has_writer else [*known.vocabularies, vocabulary]
    known.has_writer = False


def for_writer(run: RunInfo, field: str) -> list[Vocabulary]:
    """The vocabularies whose ids reach a writer in `field`."""
    known = _field(run.run_id, field)
    known.has_writer = True
    return known.vocabularies
