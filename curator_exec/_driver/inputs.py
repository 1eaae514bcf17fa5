"""Draws a phase's inputs lazily, gives them ids, and encodes them."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from curator_exec._driver.background import Background, may_block
from curator_exec._driver.sources import SourceTracker
from curator_exec._model.errors import SpecError, StageError
from curator_exec._util.identity import UnstableError
from curator_exec._worker.bundle import Bundle
from curator_exec._worker.codec import NUMBER_BYTES, Encoded, Payload, decode, encode, size_of
from curator_exec._worker.ids import numbered
from curator_exec._worker.outbox import PART_BYTES

NOT_YET: Any = object()
"""An iterator of inputs yields this when it has nothing just now, so that the run goes on meanwhile."""

UNLIKE_EARLIER: Any = object()
"""An iterator of inputs yields this before tasks that may take another time than the earlier ones."""

_LONGEST_DRAW_S = 0.02
_MOST_SKIPPED_AT_ONCE = 10_000
_NUMBERS = frozenset({int, float})


class Inputs:
    """The caller's iterable, encoded. If it might block, it is drawn on a thread of its own, and only on demand.

    Args:
        identify: Gives a task its identity in the checkpoint, if there is one.
        never_blocks: The iterable yields `NOT_YET` instead.
    """

    def __init__(
        self,
        tasks: Iterable[Any],
        stage: str,
        identify: Callable[[Any], str] | None = None,
        *,
        never_blocks: bool = False,
    ) -> None:
        self.total = len(tasks) if isinstance(tasks, Sized) else None
        self._tasks, self._stage, self._identify = tasks, stage, identify
        self._iterator: Iterator[Any] | None = None
        self._background = Background() if not never_blocks and may_block(tasks) else None
        self._items: list[Encoded] = []
        self._identities: list[str] = []
        self._position = 0
        self._ended = False
        self._error: BaseException | None = None
        self.paused = self.unlike_earlier = False

    @property
    def exhausted(self) -> bool:
        """Whether every input has been taken."""
        return self._ended and not self._items and self._error is None

    def is_empty(self) -> bool:
        """Wait for the first input, and say whether there is none."""
        self._request(1, None)
        if self._error and not self._items:
            raise self._error
        return self.exhausted

    def first(self) -> Any:
        """A copy of the first input, after `is_empty` has waited for it."""
        return decode(self._items[0]) if self._items else None

    def take(self, most: int) -> tuple[list[Encoded], list[str]]:
        """Up to `most` inputs, with their identities. Returns early if they are large or slow to come."""
        if len(self._items) < most and not self._ended:
            self._request(most - len(self._items), 2 * _LONGEST_DRAW_S)
        if self._error and not self._items:
            raise self._error
        count = len(self._items)  # The thread may add more meanwhile.
        taken = self._items[:count], self._identities[:count]
        del self._items[:count], self._identities[:count]
        return taken

    def close(self) -> None:
        """Draw no more."""
        if self._background:
            self._background.close()

    def _request(self, count: int, timeout_s: float | None) -> None:
        if self._background is None:
            self._draw(count)
        elif self._background.busy:
            self.paused = True
        else:
            self.paused = not self._background.call(lambda: self._draw(count), timeout_s) or self.paused

    def _draw(self, count: int) -> None:
        clock, add, identify = time.monotonic, self._items.append, self._identify
        nbytes, deadline, self.paused = 0, clock() + _LONGEST_DRAW_S, False
        try:
            self._iterator = self._iterator if self._iterator is not None else iter(self._tasks)
            if self._draw_numbers(self._iterator, count):
                return
            for task in self._iterator:
                if type(task) is int and not identify:
                    add(task)
                    nbytes += NUMBER_BYTES
                elif task is NOT_YET:
                    self.paused = True
                    return
                elif task is UNLIKE_EARLIER:
                    self.unlike_earlier = True
                    continue
                else:
                    nbytes += self._add(task)
                self._position += 1
                count -= 1
                if not count or nbytes >= PART_BYTES or clock() > deadline:
                    return
        except BaseException as error:
            if self._background is None:
                raise
            self._error = error
        self._ended = True

    def _draw_numbers(self, iterator: Iterator[Any], count: int) -> bool:
        """Draw the next `count` inputs at once, if they are numbers that are all at hand."""
        tasks, at = self._tasks, self._position
        if self._identify or not isinstance(tasks, range | list | tuple) or at + count >= len(tasks):
            return False
        if type(tasks[at]) not in _NUMBERS or not _NUMBERS.issuperset(map(type, tasks[at : at + count])):
            return False
        self._items += itertools.islice(iterator, count)
        self._position += count
        return True

    def _add(self, task: object) -> int:
        try:
            identity = self._identify and self._identify(task)
        except UnstableError as error:
            raise SpecError(f"input {self._position} cannot be told from the others: {error}") from None
        try:
            item = encode(task, snapshot=True)
        except Exception as error:
            raise StageError(
                self._stage, str(self._position), f"the input cannot be pickled: {error}"
            ) from None
        if identity:
            self._identities.append(identity)
        self._items.append(item)
        return size_of(item)


class InputReader:
    """Makes bundles of the inputs that are not finished yet. No inputs stand for the one call of a source stage.

    Args:
        suffixes: After a barrier inside a branch: what is added to each input's id, to name its branch.
    """

    def __init__(
        self, inputs: Inputs | None, sources: SourceTracker, suffixes: Sequence[tuple[int, ...]] = ()
    ) -> None:
        self._inputs, self._sources, self._suffixes = inputs, sources, suffixes
        self._position = 0
        self._unfinished: collections.deque[tuple[int, Encoded]] = collections.deque()
        self._skipped_last = 0
        self.exhausted = False
        self.following = inputs.total if inputs else None
        """How many inputs have not been drawn yet, if that is known."""

    @property
    def paused(self) -> bool:
        """Whether the inputs had no more to give at the last draw, although they have not ended."""
        return self._inputs is not None and self._inputs.paused

    def draw(self, most: int) -> Bundle | None:
        """A bundle of up to `most` inputs, if there are any just now."""
        if (inputs := self._inputs) is None:
            self.exhausted = True
            return Bundle(ids=[()], payload=Payload([encode(None)]), nbytes=1)
        skips_some = self._sources.recorded or self._sources.shares
        positions, items = self._take_unfinished(inputs, most) if skips_some else self._take(inputs, most)[:2]
        self.exhausted = inputs.exhausted and not self._unfinished
        if inputs.total is not None:
            self.following = max(0, inputs.total - self._position) + len(self._unfinished)
        if not items:
            return None
        is_unlike, inputs.unlike_earlier = inputs.unlike_earlier, False
        return Bundle(
            ids=[(n, *self._suffixes[n]) for n in positions] if self._suffixes else numbered((), positions),
            payload=Payload(items),
            nbytes=NUMBER_BYTES * len(items)
            if _NUMBERS.issuperset(map(type, items))
            else sum(map(size_of, items)),
            following=self.following,
            unlike_earlier=is_unlike,
        )

    def _take(self, inputs: Inputs, most: int) -> tuple[Sequence[int], list[Encoded], list[str]]:
        items, identities = inputs.take(most)
        self._position += len(items)
        return range(self._position - len(items), self._position), items, identities

    def _take_unfinished(self, inputs: Inputs, most: int) -> tuple[Sequence[int], list[Encoded]]:
        """While inputs turn out to be finished, ever more are drawn at once, however few the engine has room for."""
        if not self._unfinished:
            ahead = min(2 * self._skipped_last, _MOST_SKIPPED_AT_ONCE)
            positions, items, identities = self._take(inputs, max(most, ahead))
            needs_work = self._sources.meet_all(list(itertools.zip_longest(positions, identities)))
            self._unfinished += itertools.compress(zip(positions, items, strict=True), needs_work)
            self._skipped_last = len(items) - len(self._unfinished)
        taken = [self._unfinished.popleft() for _ in range(min(most, len(self._unfinished)))]
        return [position for position, _ in taken], [item for _, item in taken]
