"""The filter that drops rows which quote a benchmark."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from curator_exec import PathUse, RunInfo, WorkerInfo
from curator_exec.toolkit import FatalError, checks
from curator_exec_stages._base.fields import field_names, has_field, missing_field
from curator_exec_stages._base.filtering import DocumentFilter, Reason
from curator_exec_stages._base.keys import FIELDS, field_list
from curator_exec_stages._documents.batch import DocumentBatch, find, rows_by_origin
from curator_exec_stages._documents.paths import is_list
from curator_exec_stages._formats.reference import REFERENCE, ListedReference, Reference

if TYPE_CHECKING:
    from curator_exec_stages._dedup.overlap import NgramSet

_REASON = "contaminated"
_OF = " of the reference set"
_MIN_WORDS = 3
# A reference text of fewer words than this is a common phrase, and no quotation, if so many rows of one batch have it.
_PHRASE_WORDS, _PHRASE_ROWS, _PHRASE_SHARE = 8, 15, 0.05


@dataclasses.dataclass(eq=False)
class Decontaminate(DocumentFilter):
    """Drops each row that shares a word n-gram with a reference set, such as the benchmarks of an evaluation.

    Every worker reads the reference set and holds its n-grams. Rows without text are kept.

    The set takes about 8 bytes for each of its words. Words are those of `FuzzyDedup`, so case and spacing make no
    difference. The reason is `contaminated`. It also takes the arguments of `DocumentFilter`.

    Args:
        reference: A path to JSONL, Parquet, CSV or WARC files, a list of paths, or a reader.
        ngram: The words in an n-gram. A shorter reference text must occur whole.
        reference_fields: The fields of the reference set that hold text; by default, `text_field`. Each value
            is a text of its own, as is each item of a list. Every file must have one of these fields, and
            every field must be in some file.
        min_words: A reference text of fewer words, such as the answer "No", drops only the rows that have no other
            words. By default this is 3, and the run stops if a somewhat longer text turns out to be a common
            phrase. With a number, it does not.
    """

    reference: Any
    ngram: int = 13
    reference_fields: str | Sequence[str] | None = None
    on_missing: Literal["drop", "keep", "error"] = dataclasses.field(default="keep", kw_only=True)
    min_words: int | None = dataclasses.field(default=None, kw_only=True)
    _results_version = 2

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
            self,
            reference=REFERENCE,
            ngram=checks.whole(1, 1000),
            reference_fields=checks.optional(FIELDS),
            min_words=checks.optional(checks.whole(1)),
        )

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        from curator_exec_stages._dedup.ngrams import words_of

        reasons: list[str | None] = []
        phrases: Counter[str] = Counter()
        for text, words in zip(texts, self._loaded().overlaps([text or "" for text in texts]), strict=True):
            if text is None or words is None:
                reasons.append(missing if text is None else None)
            else:
                is_short = self.min_words is None and words.stop - words.start < min(
                    _PHRASE_WORDS, self.ngram
                )
                found = words_of(text) if is_short or self._keeps_dropped else []
                shared = " ".join(found[words])
                phrases[shared] += is_short and len(found) > words.stop - words.start
                reasons.append(Reason(_REASON, shared, f'shares "{shared}"'))
        for phrase, rows in phrases.most_common(1):
            if rows >= max(_PHRASE_ROWS, _PHRASE_SHARE * len(batch)):
                raise FatalError(
                    f'the short reference text "{phrase}" is in {rows:,} of the {len(batch):,} rows that start at '
                    f"{batch.locate(0)}, so it is a common phrase and no sign of contamination. Pass "
                    f"min_words={_PHRASE_WORDS} to pass over such texts, or min_words={_MIN_WORDS} to drop these rows"
                )
        return batch, reasons

    def _files(self) -> ListedReference:
        return self._listed or self._reference.listed()

    def _loaded(self) -> NgramSet:
        if self._ngrams is None:
            from curator_exec_stages._dedup.overlap import NgramSet

            ngrams = NgramSet(self._reference_texts(), int(self.ngram), int(self.min_words or _MIN_WORDS))
            if not len(ngrams):
                raise ValueError("the reference set has no words, so nothing would be checked")
            self._ngrams = ngrams
        return self._ngrams

    def _reference_texts(self) -> Iterator[list[str]]:
        files, fields = self._files(), field_list(self.reference_fields or self.text_field)
        used_fields: set[str] = set()
        used_files: set[str] = set()
        other_names: dict[str, list[str]] = {}
        for piece in files.pieces():
            for batch in files.reader.read(piece):
                for origin, rows in rows_by_origin(batch):
                    own = batch.take(rows)
                    other_names.setdefault(origin.path, field_names(own))
                    for field in (field for field in fields if has_field(own, field)):
                        used_fields.add(field)
                        used_files.add(origin.path)
                        yield list(_texts_at(own, field))
        for path, names in other_names.items():
            if path not in used_files:
                raise ValueError(f"{missing_field(fields[0], names, _OF, path)} (set reference_fields)")
        for field in fields if other_names else ():
            if field not in used_fields:
                names = list(itertools.chain(*other_names.values()))
                raise ValueError(f"{missing_field(field, names, _OF)} (set reference_fields)")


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
