"""The base of the stages that make one call for each row of a batch."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from curator_exec import PathUse, PreviewInfo, ProcessingStage, RunInfo, SpecError, count, storage
from curator_exec.toolkit import CacheIdentity, FatalError, RowCalls, checks
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._inference.cache import AnswerCache


@attrs.define
class RowCall:
    """One row's call, through all its attempts.

    Attributes:
        request: The cache's key: all that decides the answer.
        metrics: What the attempts cost. Unlike `count`, this keeps the share of those that failed.
    """

    row: dict[str, Any]
    request: str = ""
    metrics: dict[str, int] = attrs.field(factory=dict)

    def count(self, name: str, amount: int = 1) -> None:
        """Add to one of the stage's metrics."""
        self.metrics[name] = self.metrics.get(name, 0) + amount


class RowStage(RowCalls, ProcessingStage[DocumentBatch, DocumentBatch]):
    """Splits a batch into calls, answers those that it can from `cache_dir`, and joins the outputs."""

    cache_dir: str | os.PathLike[str] | None
    _cache: AnswerCache | None = None
    _identity: CacheIdentity | None = None

    def __post_init__(self) -> None:
        if problems := list(self._problems()):
            raise SpecError(*(f"{type(self).__name__}: {problem}" for problem in problems))
        if self.cache_dir is not None:
            self._cache = AnswerCache(storage.locate(self.cache_dir, private=True, owner=type(self).__name__))

    def params(self) -> Mapping[str, Any]:
        return {name: value for name, value in super().params().items() if name != "cache_dir"}

    def declared_paths(self) -> Iterable[PathUse]:
        if self._cache and not self._cache.read_only:
            yield PathUse(
                self._cache.folder.path, "shared", argument="cache_dir", guard=self._saving_identity
            )

    @contextlib.contextmanager
    def _saving_identity(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._identity:
                with contextlib.suppress(OSError):  # Without the record, a cache can only miss.
                    self._identity.save()

    def for_preview(self, preview: PreviewInfo) -> Self:
        changed = copy.copy(self)
        changed._cache = self._cache and attrs.evolve(self._cache, read_only=True)
        return changed

    def before_run(self, run: RunInfo) -> None:
        if self._cache:
            self._cache.prepare()

    def _cache_version(self, run: RunInfo) -> str:
        """A digest of the stage's code, values and files, for a stage whose requests do not hold them all.

        Call it in `before_run`. It is empty if there is no cache.
        """
        if not self._cache:
            return ""
        self._identity = CacheIdentity(self, run.stage, self._cache.folder)
        if self._identity.changes:
            from loguru import logger

            logger.warning(
                "{}, so earlier answers in cache_dir are not used", "; ".join(self._identity.changes)
            )
        return self._identity.version

    def process(self, task: DocumentBatch) -> DocumentBatch:
        """Call a plain function on each row in turn, as a unit test would. A pipeline does not come here."""
        if self._is_async():
            raise TypeError(f"this {type(self).__name__} is async: run it in a pipeline")
        calls = self.split_rows(task)
        known = ((call, self.cached_outputs(call)) for call in calls)
        return self.join_rows(
            task, calls, [self.call_row(c) if found is None else found for c, found in known]
        )

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(self, cache_dir=checks.optional(checks.PATH))

    def split_rows(self, task: Any) -> list[RowCall]:
        if not isinstance(task, DocumentBatch):
            raise TypeError(
                f"expected a DocumentBatch, not {type(task).__name__}: put a reader first, "
                'or wrap rows as in DocumentBatch([{"text": "..."}])'
            )
        return list(map(RowCall, task.to_pylist()))

    def _cached(self, call: RowCall) -> list[Any] | None:
        try:
            found = self._cache.get(call.request) if self._cache else None
        except (OSError, SpecError) as error:  # It is no fault of the row's, so on_error must not skip it.
            raise FatalError(f"cannot read an answer from cache_dir: {error}") from None
        if found is not None:
            call.count("cache_hits")
        return found

    def _stored(self, call: RowCall, outputs: list[Any], *, replace: bool = False) -> list[Any]:
        try:
            return self._cache.put(call.request, outputs, replace=replace) if self._cache else outputs
        except OSError as error:
            raise FatalError(f"cannot store an answer in cache_dir: {error}") from None

    def join_rows(
        self, task: Any, rows: Sequence[RowCall], outputs: Sequence[list[Any] | None]
    ) -> DocumentBatch:
        for call in rows:
            for name, amount in call.metrics.items():
                count(name, amount)
        positions = [at for at, found in enumerate(outputs) for _ in found or ()]
        return self._with_outputs(task.take(positions), [one for found in outputs for one in found or ()])

    def _with_outputs(self, sources: DocumentBatch, outputs: list[Any]) -> DocumentBatch:
        """The stage's result, given each output and the row that it came from."""
        raise NotImplementedError

    def single_row(self, task: Any, position: int) -> tuple[str, DocumentBatch]:
        return task.locate(position), task.take([position])
