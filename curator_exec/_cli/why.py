"""`curator-exec why`: finds rows in a folder of dropped rows, and says what happened to them."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from curator_exec import storage
from curator_exec._config.lookup import library_class
from curator_exec._model.errors import SpecError, suggest
from curator_exec._pipeline import Pipeline
from curator_exec._reporting.formatting import clip, counted, largest, number, printable

_ROWS_SHOWN = 20
_WIDTH = 110


class _Condition(NamedTuple):
    field: str
    text: str
    is_exact: bool

    @classmethod
    def parse(cls, given: str) -> _Condition:
        field, equals, text = given.partition("=")
        if not (field.removesuffix("~") and equals):
            raise SpecError(
                f"{given!r}: use FIELD=VALUE, as in id=17, or FIELD~=TEXT for a part of the value"
            )
        return cls(field.removesuffix("~"), text, not field.endswith("~"))

    def holds_for(self, value: object) -> bool:
        spelled = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if not self.is_exact:
            return self.text in spelled
        return self.text in (spelled, str(value), isinstance(value, float) and spelled.removesuffix(".0"))


def why(folder: str, given: Sequence[str]) -> tuple[bool, str]:
    """Whether any dropped row meets all the conditions, and the text to print."""
    conditions = list(map(_Condition.parse, given))
    lines, causes, fields, total = [], Counter[str](), set[str](), 0
    unseen = {condition.field for condition in conditions}
    for batch in _batches(folder):
        total += len(batch)
        fields.update(*batch.take([0]).to_pylist())
        if "drop_reason" not in fields:
            raise SpecError(
                f"{storage.shown(folder)} holds no dropped rows: name the folder of write_dropped"
            )
        for condition in conditions:
            values = batch.column(condition.field)
            if values.count(None) < len(values):
                unseen.discard(condition.field)
            batch = batch.filter(list(map(condition.holds_for, values)))
        for row in batch.to_pylist():
            lines += _explained(row) if causes.total() < _ROWS_SHOWN else []
            causes[f"{row.get('drop_stage') or 'a filter'} ({row['drop_reason']})"] += 1
    wanted = printable(" and ".join(given))
    if not causes:
        text = (
            f"No stage dropped a row with {wanted}, among the {counted(total, 'dropped row')} in the folder."
        )
        if total and len(conditions) == 1 and unseen:
            text += printable(f" None of them has the field {min(unseen)!r}. {suggest(min(unseen), fields)}")
        return False, text
    if causes.total() > 1:
        shown = f" The first {_ROWS_SHOWN} are shown." * (causes.total() > _ROWS_SHOWN)
        lines += ["", f"{counted(causes.total(), 'row')} with {wanted}: {largest(causes, 10)}.{shown}"]
    return True, "\n".join(lines)


def _batches(folder: str) -> Iterator[Any]:
    place = storage.locate(folder, owner="FOLDER")
    if (found := place.info()) is None:
        raise SpecError(f"{place}: there is no such folder. Run with --write-dropped FOLDER to make one")
    paths = (
        (entry.path for entry in place.walk(lambda name: name[0] != ".")) if found.is_folder else [place.path]
    )
    if first := next((path for path in paths if path.rpartition("/")[2][0] not in "._"), None):
        reader = library_class("ParquetReader" if first.endswith(".parquet") else "JsonlReader")
        assert reader
        stream = Pipeline("why", [reader(folder)]).stream(backend="local", progress=False)
        with contextlib.closing(stream):
            yield from filter(len, stream)


def _explained(row: dict[str, Any]) -> list[str]:
    value = row.get("drop_value")
    measured = "" if value is None else f": {value if isinstance(value, str) else number(value)}"
    own = {field: value for field, value in row.items() if not field.startswith("drop_")}
    lines = [
        f"{row.get('drop_stage') or 'A filter'} dropped it for {row['drop_reason']}{measured}",
        *([f"  from {row['drop_source']}"] if row.get("drop_source") else []),
        *([clip(f"  {json.dumps(own, ensure_ascii=False, default=str)[:1000]}", _WIDTH)] if own else []),
    ]
    return list(map(printable, lines))
