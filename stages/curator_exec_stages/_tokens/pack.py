"""The stage that packs the tokens of all texts into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from curator_exec import RunInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.names import named_parts
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.exchange.stretches import Stretch, StretchStage
from curator_exec_stages._base.fields import FIELD, require_present
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._tokens import vocabularies
from curator_exec_stages._tokens.fitting import fitted

_TOKENS, _MASK = "tokens", "loss_mask"
# The tokens in a batch, and those among which best fit chooses. The last row of such a choice may be nearly empty.
BATCH_TOKENS = 1 << 21
_BATCHES_FITTED_AT_ONCE = 4
_FEWEST_ROWS_FITTED_AT_ONCE = 64


@attrs.frozen(kw_only=True, slots=False)
class Tokens(Part):
    """A stored batch, whose weight is its number of tokens."""

    has_mask: bool


@attrs.frozen
class Packing:
    """A stretch of tokens, and whether any row of the run has a mask."""

    stretch: Stretch
    with_mask: bool

    @property
    def num_rows(self) -> int:
        return self.stretch.num_rows


@attrs.define(slots=False)
class Pack(StretchStage):
    """Packs the tokens of all texts into rows of at most `length`. Every token is in one row, and nothing is padded.

    The new rows have only the fields `tokens`, `lengths` (of the pieces of texts in the row, in order) and, if any
    text has a mask, `loss_mask`. A text without a mask gets 1 throughout. Pack each split in a `Branch` of its own.
    A text without tokens is dropped with the reason `no_tokens`. No token is added: the end of a text is marked by
    `Tokenize`. The metrics `tokens` and `unused_places` say how full the rows are.

    Args:
        length: The most tokens in a row.
        field: The field that holds each text's list of ids, which are from 0 to below 2**31.
        method: "concat" joins the texts in order and cuts them anywhere, so all rows but the last are full.
            "best_fit" cuts only the texts that are longer than `length`. It fits the pieces of each 8 million tokens
            together, longest first, and then trades pieces between rows to close the gaps.
        mask_field: The field that holds the loss mask, or None to leave it out. By default it is that of the
            pipeline's `Tokenize`, if there is one.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    length: int
    field: str = _TOKENS
    method: Literal["concat", "best_fit"] = "concat"
    mask_field: str | None = attrs.field(default=_MASK, kw_only=True)
    _announced_mask: str | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            length=checks.whole(1, 1 << 24),
            field=FIELD,
            method=checks.one_of("concat", "best_fit"),
            mask_field=checks.optional(FIELD),
        )
        yield from super()._problems()

    def _fields(self) -> Sequence[str]:
        return (self.field,)

    def _outputs(self) -> Sequence[str]:
        return _TOKENS, "lengths", _MASK

    def _params(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in ("length", "field", "method", "mask_field")}

    def _before_run(self, run: RunInfo) -> None:
        """To `Tokenize` this stage is a writer, and to a writer it is where the ids come from."""
        announced = vocabularies.for_writer(run, self.field)
        if self.mask_field == _MASK:
            self._announced_mask = next(filter(None, (each.mask_field for each in announced)), None)
        for each in announced:
            vocabularies.announce(run, _TOKENS, attrs.evolve(each, mask_field=self.mask_field and _MASK))

    @property
    def _rows_in_batch(self) -> int:
        return max(BATCH_TOKENS // int(self.length), 1)

    @property
    def _stretch_size(self) -> int:
        rows = self._rows_in_batch
        if self.method == "best_fit":
            rows = max(rows * _BATCHES_FITTED_AT_ONCE, _FEWEST_ROWS_FITTED_AT_ONCE)
        return rows * int(self.length)

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._tokens.columns import mask_in, numbers_in_lists
        from curator_exec_stages._tokens.packing import Pieces

        ids, lengths = numbers_in_lists(batch, self.field, 1 << 31)
        if not lengths.all():
            require_present(batch.filter(lengths == 0), [self.field])
            batch = batch.drop_rows([None if length else "no_tokens" for length in lengths.tolist()])
        lengths, mask_field = lengths[lengths > 0], self._announced_mask or self.mask_field
        pieces = Pieces.of(ids, mask_in(batch, mask_field, lengths) if mask_field else b"", lengths)
        if self.method == "best_fit":
            pieces = pieces.no_longer_than(int(self.length))
        rows = store.save("tokens", pieces)
        return Tokens(rows=rows, size=len(batch), weight=len(ids), has_mask=pieces.mask is not None)

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        with_mask = any(part.has_mask for part in parts)
        return [Packing(stretch, with_mask) for stretch in (yield from super()._program(parts))]

    def _emit(self, store: Store, task: Packing) -> DocumentBatch | Iterator[DocumentBatch] | None:
        from curator_exec_stages._tokens import packing

        length, is_concat = int(self.length), self.method == "concat"
        pieces = packing.Pieces.join(
            [
                stored.between(start, stop) if is_concat else stored.starting_between(start, stop)
                for stored, start, stop in self._overlapped(store, task.stretch)
            ],
            with_mask=task.with_mask,
        )
        if is_concat:
            pieces, rows = packing.concatenated(pieces, length)
        else:
            rows = fitted(pieces.sizes.tolist(), length)
        count("tokens", len(pieces.ids))
        count("unused_places", len(rows) * length - len(pieces.ids))
        step = self._rows_in_batch
        return named_parts(
            task.stretch.name, (pieces.as_batch(rows[at : at + step]) for at in range(0, len(rows), step))
        )
