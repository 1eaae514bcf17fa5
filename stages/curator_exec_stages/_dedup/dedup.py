"""ExactDedup and FuzzyDedup."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from curator_exec import CompositeStage, SpecError
from curator_exec_stages._dedup import steps
from curator_exec_stages._dedup.options import Options
from curator_exec_stages._dedup.reference import Reference, as_reference

_LONGEST_NGRAM = 64


def _absolute(path: Any) -> Any:
    if isinstance(path, os.PathLike):
        path = os.fspath(path)
    is_local = isinstance(path, str) and path and "://" not in path
    return os.path.abspath(os.path.expanduser(path)) if is_local else path


@attrs.define(kw_only=True, slots=False)
class _Dedup(CompositeStage):
    text_field: str = "text"
    id_field: str = "id"
    reference: Any = None
    removed_path: str | os.PathLike[str] | None = attrs.field(default=None, converter=_absolute)
    work_dir: str | os.PathLike[str] | None = attrs.field(default=None, converter=_absolute)
    name: str | None = None
    _reference: Reference | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        problems = list(self._problems())
        try:
            self._reference = None if self.reference is None else as_reference(self.reference)
        except SpecError as error:
            problems += error.problems
        if problems:
            raise SpecError(*(f"stage {self.name or type(self).__name__!r}: {p}" for p in problems))

    def _problems(self) -> Iterator[str]:
        for field in ("text_field", "id_field"):
            if not (isinstance(value := getattr(self, field), str) and value):
                yield f"{field}={value!r}: use the name of a field"
        for field in ("removed_path", "work_dir"):
            if not (
                (value := getattr(self, field)) is None or (isinstance(value, str) and os.path.isabs(value))
            ):
                yield f"{field}={value!r}: use a path on a local or mounted file system, or None"

    def _steps(self, threshold: float, ngram: int | None) -> Sequence[Any]:
        options = Options(
            label=self.name or type(self).__name__,
            threshold=threshold,
            ngram=ngram,
            text_field=self.text_field,
            id_field=self.id_field,
            reference=self._reference,
            removed_path=_absolute(self.removed_path),
            work_dir=_absolute(self.work_dir),
        )
        with_reference = [steps.ListReference, steps.IndexReference] if self._reference else []
        kinds = [steps.Index, *with_reference, steps.SplitKeys, steps.Pair, steps.JoinPairs, steps.Remove]
        return [kind(options, named=self.name is not None) for kind in kinds]


@attrs.define(kw_only=True, slots=False)
class ExactDedup(_Dedup):
    """Removes each row whose text equals that of an earlier row. Rows without text are kept.

    Args:
        text_field: The field to compare.
        id_field: The field that names a row in the record, beside its file and line.
        reference: Rows that count as earlier than all the input, and are not passed on: a path to JSONL,
            Parquet, CSV or WARC files, or a reader.
        removed_path: A JSONL file, written by the driver, that says which row each removed row matched.
        work_dir: Where to put intermediate files. On several machines, it or the checkpoint must be a
            folder that they all share.
    """

    def decompose(self) -> Sequence[Any]:
        return self._steps(1.0, None)


@attrs.define(kw_only=True, slots=False)
class FuzzyDedup(_Dedup):
    """Removes each row whose text is similar to that of an earlier row. Rows without text are kept.

    MinHash finds the candidates, and each is verified exactly. Other arguments are as for `ExactDedup`.

    Args:
        threshold: The least Jaccard similarity, over lower-cased word n-grams, that makes a duplicate.
        ngram: The number of words in an n-gram.
    """

    threshold: float = attrs.field(default=0.8, kw_only=False)
    ngram: int = 5

    def _problems(self) -> Iterator[str]:
        threshold: object = self.threshold
        if isinstance(threshold, bool) or not (
            isinstance(threshold, numbers.Real) and 0 < float(threshold) <= 1
        ):
            yield f"threshold={threshold!r}: use a number above 0 and up to 1, such as 0.8"
        if not (type(self.ngram) is int and 1 <= self.ngram <= _LONGEST_NGRAM):
            yield f"ngram={self.ngram!r}: use a whole number from 1 to {_LONGEST_NGRAM}"
        yield from super()._problems()

    def decompose(self) -> Sequence[Any]:
        return self._steps(float(self.threshold), self.ngram)
