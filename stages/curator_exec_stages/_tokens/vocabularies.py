"""Tells `TokenWriter` about `Tokenize`'s vocabulary. The driver calls their `before_run` in pipeline order."""

from __future__ import annotations

import functools

import attrs

from curator_exec import RunInfo, SpecError


@attrs.frozen
class Vocabulary:
    """What a writer needs to know of the ids in a field.

    Attributes:
        end_id: The token that the writer must end each document with, if any.
        candidates: The tokenizer's special tokens, if it is not known which of them ends a document.
    """

    size: int
    end_id: int | None = None
    candidates: tuple[str, ...] = ()


@attrs.define
class _Field:
    vocabularies: list[Vocabulary] = attrs.field(factory=list)
    has_writer: bool = False


@functools.lru_cache(maxsize=64)
def _field(run_id: str, name: str) -> _Field:
    return _Field()


def announce(run: RunInfo, field: str, vocabulary: Vocabulary) -> None:
    """Say that a stage puts ids of this vocabulary in `field`."""
    known = _field(run.run_id, field)
    # Branches may share a writer. A branch that has its own writer does not bear on the next.
    known.vocabularies = [vocabulary] if known.has_writer else [*known.vocabularies, vocabulary]
    known.has_writer = False


def for_writer(run: RunInfo, field: str) -> Vocabulary | None:
    """The vocabulary whose ids reach a writer in `field`, if a stage has announced one."""
    known = _field(run.run_id, field)
    known.has_writer = True
    if not known.vocabularies:
        return None
    for candidates in (each.candidates for each in known.vocabularies if each.candidates):
        raise SpecError(
            f"{run.stage}: the tokenizer's files do not say which token ends a document, so the documents would run "
            f"together. Give Tokenize an eos_token, such as one of {list(candidates[:5])}, or eos_token=False"
        )
    if len(ends := {each.end_id for each in known.vocabularies}) > 1:
        raise SpecError(
            f"{run.stage} gets the ids of tokenizers with different end tokens: give each Tokenize its eos_token"
        )
    return Vocabulary(max(each.size for each in known.vocabularies), ends.pop())
