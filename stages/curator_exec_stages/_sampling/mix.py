"""The stage that samples each source to its share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs

from curator_exec import count
from curator_exec.toolkit import checks
from curator_exec_stages._base.exchange.names import named_parts
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.rounds import Program, joined_if_small
from curator_exec_stages._base.exchange.stage import GlobalStage
from curator_exec_stages._base.exchange.store import Store
from curator_exec_stages._base.fields import FIELD, FieldError, require_values
from curator_exec_stages._base.numbers import are_shares, as_fraction, numbers_in
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._documents.changed import arrays_in
from curator_exec_stages._documents.paths import is_list

_SHARES = checks.Rule(
    lambda v: are_shares(v) and all(isinstance(name, str) for name in v),
    'sources with shares that add up to 1, such as {"web": 0.7, "news": 0.3}',
)


def _by_text(shares: Any) -> Any:
    """A pipeline file gives every key as text, so sources are compared as text."""
    if not isinstance(shares, Mapping):
        return shares
    return {str(name) if type(name) is int else name: share for name, share in shares.items()}


@attrs.define(slots=False)
class Mix(GlobalStage):
    """Takes a random sample in which each source has its share of `total`, to within one row.

    The sample depends only on the arguments and on the order of the input. Rows stay in that order, and the copies
    of a repeated row follow it, so put a `Shuffle` after this stage. A row is dropped with the reason `not_sampled`,
    or `not_in_mix` if its source has no share. The metrics `size_of_SOURCE` say what each source gave.

    Args:
        shares: The share of each source. They add up to 1.
        by: The field that names a row's source, with text or a whole number.
        total: The size of the sample. By default, the largest that every source can fill.
        size_field: The field that gives a row's size: a number, or a list such as its tokens, whose length counts.
            By default each row has the size 1.
        max_epochs: How often a source that is too small may be gone through. No row comes again before all of its
            source's rows have come. If that is still too little, an error says how much the source has.
        seed: Another seed gives an independent sample.
        work_dir: A folder or an object-store URL for work files. On several machines, it or the checkpoint
            must be a place that they all share.
        storage_options: For fsspec, when `work_dir` is a URL.
    """

    shares: Mapping[Any, float] = attrs.field(converter=_by_text)
    by: str = "source"
    total: float | None = None
    size_field: str | None = None
    max_epochs: float = 1
    seed: int = 0

    def _problems(self) -> Iterator[str]:
        yield from checks.attribute_problems(
            self,
            shares=_SHARES,
            by=FIELD,
            total=checks.optional(checks.POSITIVE),
            size_field=checks.optional(FIELD),
            max_epochs=checks.POSITIVE,
            seed=checks.whole(),
        )
        yield from super()._problems()

    @property
    def _sources(self) -> list[str]:
        """Sorted, because the order of a mapping does not survive every pipeline file."""
        return sorted(source for source, share in self.shares.items() if share)

    def _fields(self) -> Sequence[str]:
        return (self.by, *filter(None, [self.size_field]))

    def _params(self) -> Mapping[str, Any]:
        others = {name: getattr(self, name) for name in ("by", "total", "size_field", "max_epochs", "seed")}
        return {"shares": {source: self.shares[source] for source in self._sources}, **others}

    def _index(self, store: Store, batch: DocumentBatch) -> Part:
        from curator_exec_stages._sampling.mixing import measured

        values = batch.column(self.by)
        require_values(batch, self.by, values)
        for row in (row for row, value in enumerate(values) if type(value) not in (str, int)):
            kind = type(values[row]).__name__
            raise FieldError(
                f"{batch.locate(row)}: the field {self.by!r} holds {kind}, not the name of a source"
            )
        return measured(store, batch, self._sources, list(map(str, values)), self._sizes(batch))

    def _sizes(self, batch: DocumentBatch) -> list[Any]:
        if (field := self.size_field) is None:
            return [1] * len(batch)
        array: Any = arrays_in(batch._store).get(field)
        if hasattr(array, "value_lengths"):
            values = array.value_lengths().to_pylist()  # Without making an object of every token.
        else:
            values = [len(value) if is_list(value) else value for value in batch.column(field)]
        require_values(batch, field, sizes := numbers_in(batch, field, values))
        for row in (row for row, size in enumerate(sizes) if not 0 <= size < 2**63):
            raise FieldError(f"{batch.locate(row)}: the field {field!r} holds {sizes[row]}, which is no size")
        return sizes

    def _program(self, parts: Sequence[Any]) -> Program[list[Any]]:
        from curator_exec_stages._sampling.mixing import sample

        held = list(map(sum, zip(*(part.totals for part in parts), strict=True)))
        if 0 in held and not self._preview:
            others = ", ".join(sorted({other for part in parts for other in part.others})[:20])
            raise ValueError(
                f"the source {self._sources[held.index(0)]!r} has 0 {self._unit}, so it cannot have a share. The "
                f"sources that rows name in {self.by!r} and that have no share are: {others or 'none'}"
            )
        size = sum(part.weight for part in parts)
        return joined_if_small(size, len(parts), sample, parts, held, self._amounts(held), int(self.seed))

    def _amounts(self, held: Sequence[int]) -> list[int]:
        """How much to take of each source, given how much each has. Both are in `UNITS`."""
        from curator_exec_stages._sampling.cutoffs import UNITS

        # A preview has only some rows, so it mixes as much as it can of the sources that it has.
        shares = [
            as_fraction(self.shares[source]) * bool(size)
            for source, size in zip(self._sources, held, strict=True)
        ]
        limits = [size * as_fraction(self.max_epochs) for size in held]
        scale = min((limit / share for limit, share in zip(limits, shares, strict=True) if share), default=0)
        if self.total is not None and not self._preview:
            scale = as_fraction(self.total) * UNITS / sum(shares)
        amounts = _rounded([scale * share for share in shares], limits, step=1 if self.size_field else UNITS)
        for source, size, amount, limit in zip(self._sources, held, amounts, limits, strict=True):
            if amount > limit:
                raise ValueError(
                    f"the source {source!r} has {size / UNITS:,.15g} {self._unit}, but its share of the total is "
                    f"{amount / UNITS:,.15g}. Lower total or its share, or pass "
                    f"max_epochs={math.ceil(amount / size)} to repeat its rows"
                )
        return amounts

    @property
    def _unit(self) -> str:
        return f"in {self.size_field!r}" if self.size_field else "rows"

    def _emit(self, store: Store, task: Any) -> DocumentBatch | Iterator[DocumentBatch] | None:
        from curator_exec_stages._sampling.mixing import copies_of, repeated

        batch, (sources, sizes) = store.load(task.part.rows), store.load(task.part.keys[0])
        copies = copies_of(task, sources, sizes, int(self.seed))
        for index, source in enumerate(self._sources):
            count(f"size_of_{source}", (copies * sizes)[sources == index].sum().item())
        reasons = [
            None if n else "not_in_mix" if source < 0 else "not_sampled"
            for n, source in zip(copies.tolist(), sources.tolist(), strict=True)
        ]
        return named_parts(batch.name, repeated(batch.drop_rows(reasons), copies[copies > 0], len(batch)))


def _rounded(exact: Sequence[Fraction], limits: Sequence[Fraction], step: int) -> list[int]:
    """Multiples of `step` with the same sum. Those with the largest remainders are rounded up, if their limits allow."""
    amounts = [amount // step * step for amount in exact]
    with_room = [at for at, limit in enumerate(limits) if amounts[at] + step <= limit]
    with_room.sort(key=lambda at: amounts[at] - exact[at])
    for at in with_room[: (sum(exact) - sum(amounts)) // step]:
        amounts[at] += step
    return amounts
