"""The base of the filters, which counts, writes and previews the rows that they drop."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from curator_exec import PathUse, ProcessingStage, RunInfo, count_dropped
from curator_exec.storage import Location
from curator_exec.toolkit import DroppedRows, checks
from curator_exec_stages._base import dropped, measuring
from curator_exec_stages._base.text_stage import NO_TEXT, TextStage, checked_batch, each_text
from curator_exec_stages._documents.batch import DocumentBatch

if TYPE_CHECKING:
    from curator_exec import PreviewInfo
    from curator_exec_stages._base.writing import DocumentWriter

# A reason, a reason with what was measured, or None to keep the row.
Verdict = str | tuple[str, Any] | None


class Reason(str):
    """Why a row is dropped. `value` is what was measured, and `detail` adds the limit to it, for a preview."""

    value: object
    detail: str

    def __new__(cls, reason: str, value: object = None, detail: str = "") -> Self:
        made = super().__new__(cls, reason)
        made.value, made.detail = value, detail
        return made


@dataclasses.dataclass(kw_only=True, eq=False)
class DocumentFilter(TextStage):
    """Base of the filters: drops rows, and counts them by reason.

    Define `drop_reason` for a rule on one text, or `drop_reasons` for a rule on a whole batch.

    The built-in filters observe what they measure, under the name of its limit less the "min_" or "max_". A rule
    measures only the rows that have passed the rules before it.

    A row's reason is the first rule that it breaks. An empty string is text, and is judged as such. If a subclass
    defines `__post_init__`, `preflight`, `before_run` or `after_run`, it must call the base's too.

    The built-in filters share one notion of a token: a run of characters other than white space. In scripts without
    spaces it is a Han character, a few kana, or about a syllable. A Han character counts as four letters, and a kana or
    a Hangul syllable as two. White space around a line is ignored, and a blank line is not a line.

    Attributes:
        text_field: The field that holds the text, or a path such as "messages[*].content".
        on_non_text: What a number, a list or another value that is no string means there: an "error" that
            names file and line, or the same as a "missing" text.
        optional_field: Whether whole files may lack `text_field`. Some row of the run must still have it.
        overwrite: Whether the fields that the stage adds may replace values that rows already have.
        on_missing: What happens to a row whose text is null or absent: "drop" it with the reason
            `no_text`, "keep" it unjudged, or stop with an "error" that names file and line.
        write_dropped: A folder for the rows that this filter drops, as JSONL, or a writer for them. They gain the
            fields `drop_stage`, `drop_reason`, `drop_value` and `drop_source`. The run option of this name does
            the same for all stages.
    """

    on_missing: Literal["drop", "keep", "error"] = "drop"
    write_dropped: str | os.PathLike[str] | DocumentWriter | None = None
    # Annotations would make these fields.
    _stage_name = ""
    _keeps_dropped = False

    def drop_reason(self, text: str) -> Verdict:
        """Why the row with this text is dropped, or None to keep it.

        Return a pair, as in `("too_short", 3)`, to say what was measured. It becomes the row's `drop_value`.
        """
        raise NotImplementedError

    def drop_reasons(self, batch: DocumentBatch) -> Iterable[Verdict]:
        """One result of `drop_reason`'s kind for each row. List the fields that it reads in `inputs`."""
        raise NotImplementedError

    @functools.cached_property
    def _aside(self) -> dropped.DroppedRowsWriter | None:
        return None if self.write_dropped is None else dropped.DroppedRowsWriter(self.write_dropped)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._aside  # A relative path is meant from the folder that is current now.

    def inputs(self) -> Sequence[str]:
        return () if self._defines("drop_reasons") else super().inputs()

    def params(self) -> Mapping[str, Any]:
        params = dict(super().params())
        # A subclass that is no dataclass sets its options in __init__.
        if self.__dataclass_fields__ is DocumentFilter.__dataclass_fields__:
            params |= {k: v for k, v in vars(self).items() if k[0] != "_" and not hasattr(ProcessingStage, k)}
        return {**params, "write_dropped": self._aside and self._aside.params()}

    def for_preview(self, preview: PreviewInfo) -> Self:
        stage = copy.copy(self)
        stage._aside = None
        return stage

    def declared_paths(self) -> Iterator[PathUse]:
        if self._aside:
            yield from self._aside.declared_paths()

    def _output_folders(self) -> Iterable[Location]:
        return self._aside._output_folders() if self._aside else ()

    def preflight(self) -> None:
        if self._aside:
            self._aside = copy.copy(self._aside)  # The run's copy of the stage may share it with the user's.
            self._aside.preflight()

    def before_run(self, run: RunInfo) -> None:
        self._stage_name, self._keeps_dropped = run.stage, run.keeps_dropped or bool(self._aside)
        if self._aside:
            self._aside.before_run(run)

    def after_run(self, run: RunInfo) -> None:
        super().after_run(run)
        if self._aside:
            self._aside.after_run(run)

    def process(self, task: DocumentBatch) -> DocumentBatch:
        with measuring.observed():
            judged, reasons = self._judged(task)
        if not (given := list(filter(None, reasons))):
            return judged
        values = [getattr(reason, "value", None) for reason in given]
        count_dropped(given, task.filter(reasons), values=values)
        if self._aside:  # Its rows have the fields that the filter adds, such as a score.
            drops = DroppedRows(judged.filter(reasons), given, values)
            self._aside.write(self._aside.explained(self._stage_name or self._default_name(), drops))
        return judged.filter([reason is None for reason in reasons])

    def _judged(self, task: DocumentBatch) -> tuple[DocumentBatch, list[str | None]]:
        if self._defines("drop_reasons"):
            self._check_fields(checked_batch(task), *self.inputs())
            return task, self._judge_batch(task)
        texts = self._texts(task)
        if self.on_missing == "error" and None in texts:
            raise ValueError(f"{task.locate(texts.index(None))}: {self.text_field!r} is null or absent")
        return self._judge(task, texts, NO_TEXT if self.on_missing == "drop" else None)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from checks.attribute_problems(
            self,
            on_missing=checks.one_of("drop", "keep", "error"),
            write_dropped=dropped.TARGET,
        )
        if not any(map(self._defines, ("drop_reason", "drop_reasons", "_judge"))):
            yield "define drop_reason(self, text) or drop_reasons(self, batch)"

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(DocumentFilter, method)

    def _judge(
        self, batch: DocumentBatch, texts: list[str | None], missing: str | None
    ) -> tuple[DocumentBatch, list[str | None]]:
        """The batch with this filter's changes, and each row's reason to be dropped: None keeps it."""
        return batch, each_text(_reason_of, each_text(self.drop_reason, texts, batch, missing), batch, None)

    def _judge_batch(self, batch: DocumentBatch) -> list[str | None]:
        verdicts = list(self.drop_reasons(batch)) if batch else []
        if len(verdicts) != len(batch):
            raise ValueError(f"drop_reasons gave {len(verdicts)} results for {len(batch)} rows")
        return each_text(_reason_of, verdicts, batch, None)


def _reason_of(verdict: object) -> str:
    if isinstance(verdict, str) and verdict:
        return verdict
    match verdict:
        case (str(reason), value) if reason:
            return Reason(reason, value)
    raise TypeError(
        f"the rule returned a {type(verdict).__name__} that is no reason: return a reason as text, or None to keep the row"
    )
