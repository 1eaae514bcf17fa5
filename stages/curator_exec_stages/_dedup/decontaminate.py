"""Decontaminate."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from curator_exec import PathUse, RunInfo, WorkerInfo
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.parts import Part, absent_fields, require_fields
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._dedup.reference import REFERENCE, ListedReference, Reference
from curator_exec_stages._documents.batch import DocumentBatch, find
from curator_exec_stages._documents.paths import is_list

if TYPE_CHECKING:
    from curator_exec_stages._dedup.overlap import NgramSet

_REASON = "contaminated"


@dataclasses.dataclass(eq=False)
class Decontaminate(DocumentFilter):
    """Drops each row that shares a word n-gram with a reference set, such as the benchmarks of an evaluation.

    Every worker reads the reference set and holds its n-grams. Rows without text are kept.

    Args:
        reference: A path to JSONL, Parquet, CSV or WARC files, a list of paths, or a reader.
        ngram: The words in an n-gram. A shorter reference text must occur whole.
        reference_fields: The fields of the reference set that hold text; by default, `text_field`. Each value
            is a text of its own, as is each item of a list.
    """

    reference: Any
    ngram: int = 13
    reference_fields: str | Sequence[str] | None = None
    on_missing: Literal["drop", "keep", "error"] = dataclasses.field(default="keep", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reference = Reference.of(self.reference, None)
        self._listed: ListedReference | None = None
        self._ngrams: NgramSet | None = None

    def params(self) -> Mapping[str, Any]:
        reference = {"reference": self._reference.params(), "the reference set": self._files().version()}
        return {**super().params(), **reference}

    def preflight(self) -> None:
        super().preflight()
        self._listed, self._ngrams = self._reference.listed(), None

    def declared_paths(self) -> Iterator[PathUse]:
        yield from super().declared_paths()
        yield from self._files().declared_paths()

    def before_run(self, run: RunInfo) -> None:
        super().before_run(run)
        self._files().announce(run)

    def setup(self, worker: WorkerInfo) -> None:
        self._loaded()

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self, reference=REFERENCE, ngram=checks.whole(1, 1000), reference_fields=checks.optional(FIELDS)
        )

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        from curator_exec_stages._dedup.ngrams import words_of

        reasons: list[str | None] = []
        for text, words in zip(texts, self._loaded().overlaps([text or "" for text in texts]), strict=True):
            if text is None or words is None:
                reasons.append(missing if text is None else None)
            else:
                shared = " ".join(words_of(text)[words]) if self._preview else ""
                reasons.append(Reason(_REASON, f'shares "{shared}"'))
        return batch, reasons

    def _files(self) -> ListedReference:
        return self._listed or self._reference.listed()

    def _loaded(self) -> NgramSet:
        if self._ngrams is None:
            from curator_exec_stages._dedup.overlap import NgramSet

            if not len(ngrams := NgramSet(self._reference_texts(), int(self.ngram))):
                raise ValueError("the reference set has no words, so nothing would be checked")
            self._ngrams = ngrams
        return self._ngrams

    def _reference_texts(self) -> Iterator[list[str]]:
        files, fields, seen = self._files(), field_list(self.reference_fields or self.text_field), []
        for piece in files.pieces():
            for batch in files.reader.read(piece):
                seen.append(Part(rows="", size=len(batch), weight=0, absent=absent_fields(batch, fields)))
                for field in fields:
                    yield list(_texts_at(batch, field))
        try:
            require_fields(seen, " of the reference set")
        except ValueError as error:
            raise ValueError(f"{error} (set reference_fields)") from None


def _texts_at(batch: DocumentBatch, field: str) -> Iterator[str]:
    for row, found in enumerate(find(batch, field)):
        for _, value in found:
            for text in value if is_list(value) else [value]:
                if not isinstance(text, str | None):
                    raise TypeError(
                        f"{batch.locate(row)}: field {field!r} holds {type(text).__name__}, not text. "
                        "Name the fields or paths that hold text in reference_fields"
                    )
                yield text or ""
