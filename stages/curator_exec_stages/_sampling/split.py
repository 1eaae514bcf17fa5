"""The stage that assigns each row to a split, such as train or validation."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from curator_exec import ProcessingStage, RunInfo, SpecError, count
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import FIELD, note_fields, refuse_overwrite, require_fields
from curator_exec_stages._base.keys import FIELDS, field_list, key_digests
from curator_exec_stages._base.numbers import are_shares
from curator_exec_stages._base.text_stage import checked_batch
from curator_exec_stages._documents.batch import DocumentBatch

_USUAL_FIELD = "split"
_FRACTIONS = checks.Rule(
    lambda v: are_shares(v) and all(map(checks.TEXT.test, v)),
    'names with fractions that add up to 1, such as {"train": 0.99, "val": 0.01}',
)


@dataclasses.dataclass(eq=False)
class Split(ProcessingStage[DocumentBatch, DocumentBatch]):
    """Adds the field `split`, from a stable hash of `by`: equal values stay together, and new input moves nothing.

    The shares are met on average, and not exactly. Rows without a value all go to one split. The metrics
    `rows_in_train` and so on have the counts.

    Args:
        fractions: The share of the distinct values that each split should get.
        by: The field that decides, or a list of fields. Their values may be of any JSON type.
        seed: Another seed gives an independent split.
        output_field: The field to add. Splits into different fields are independent, also with one seed.
        overwrite: Whether to replace a split that rows already have.
    """

    fractions: Mapping[str, float]
    by: str | Sequence[str] = "text"
    seed: int = 0
    output_field: str = dataclasses.field(default=_USUAL_FIELD, kw_only=True)
    overwrite: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        problems = checks.attribute_problems(
            self,
            fractions=_FRACTIONS,
            by=FIELDS,
            seed=checks.whole(),
            output_field=FIELD,
            overwrite=checks.FLAG,
        )
        if not problems and self.output_field in self.inputs():
            problems.append(f"output_field={self.output_field!r} would overwrite by: use another name")
        if problems:
            raise SpecError(*(f"Split: {problem}" for problem in problems))

    def params(self) -> Mapping[str, Any]:
        return {name: value for name, value in super().params().items() if name != "overwrite"}

    @property
    def _results_version(self) -> int | None:
        return None if self.output_field == _USUAL_FIELD else 2

    def _salt(self) -> str:
        """Users' splits depend on this, so it must never change."""
        return f"{self.seed}:" if self.output_field == _USUAL_FIELD else f"{self.seed}:{self.output_field}:"

    def before_run(self, run: RunInfo) -> None:
        # Branches may well split alike. A split that follows another, with the same hash, would repeat its choice.
        earlier = _splits_with_one_hash(run.run_id, self._salt(), field_list(self.by))
        for stage, names in earlier.items():
            if self.overwrite or names.isdisjoint(self.fractions):
                raise SpecError(
                    f"{run.stage} would divide the rows by the same hash as {stage}, so its fractions would not "
                    "hold: give one of them another seed or another output_field"
                )
        earlier[run.stage] = set(self.fractions)

    def inputs(self) -> Sequence[str]:
        return field_list(self.by)

    def outputs(self) -> Sequence[str]:
        return (self.output_field,)

    def process(self, task: DocumentBatch) -> DocumentBatch:
        note_fields(checked_batch(task), *self.inputs())
        refuse_overwrite(task, self.outputs(), overwrite=self.overwrite)
        # Sorted, because the order of a mapping does not survive every pipeline file.
        names = sorted(name for name, fraction in self.fractions.items() if fraction)
        bounds = [
            int(end * 2**64) for end in itertools.accumulate(self.fractions[name] for name in names[:-1])
        ]
        salt = self._salt().encode()
        points = (
            hashlib.sha256(salt + (digest or b"")).digest()[:8] for digest in key_digests(task, self.by)
        )
        splits = [names[bisect.bisect_right(bounds, int.from_bytes(point))] for point in points]
        for name, rows in Counter(splits).items():
            count(f"rows_in_{name}", rows)
        return task.with_column(self.output_field, splits)

    def after_run(self, run: RunInfo) -> None:
        require_fields(run)


@functools.lru_cache(maxsize=64)
def _splits_with_one_hash(run_id: str, salt: str, by: tuple[str, ...]) -> dict[str, set[str]]:
    """The names of the splits, by stage, that the driver has met so far in one run."""
    return {}
