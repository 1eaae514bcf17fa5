"""What an index holds, and which of its rows count for a run. Nothing here touches a file.

An index has the rows of each finished run, by source. When a source is run again, its rows must not be taken for
copies of themselves. So its earlier rows do not count, and the run replaces them. Nor do the rows count that were
dropped since it first came, as they may have been dropped in its favour.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import attrs
import msgspec

from curator_exec import SpecError
from curator_exec_stages._base.exchange.parts import Part
from curator_exec_stages._base.exchange.store import size_of

OnChangedFile = Literal["error", "add", "replace"]
NO_FILE = ""  # The source of all of a run's rows that do not know their file.
_DIGESTS = 1 << 128


class Source(msgspec.Struct):
    """The rows that a run got from one file.

    Attributes:
        files: The file with its version, which may be unknown. For `NO_FILE`, all the files that the run read.
        texts: The sum of the texts' digests, which does not depend on batches.
        dropped: How many of the rows were duplicates.
    """

    files: dict[str, str]
    texts: str
    dropped: int = 0


class Batch(msgspec.Struct):
    """The files with one batch's keys, shingles and labels. Its rows name their source by its place in `sources`."""

    size: int
    sources: list[str]
    keys: str
    shingles: str
    labels: str

    @property
    def files(self) -> list[str]:
        return [name for name in (self.keys, self.shingles, self.labels) if name]


class Run(msgspec.Struct):
    """A finished run, less the sources that later ones replaced. `since` is the first run that had any of them."""

    number: int
    since: int
    sources: dict[str, Source]
    batches: list[Batch]


@attrs.frozen(kw_only=True, slots=False)
class Earlier(Part):
    """A batch of the index, as one run sees it.

    Attributes:
        counting: For each of its sources, whether its rows count.
        with_dropped: Whether its dropped rows count too.
    """

    counting: tuple[bool, ...]
    with_dropped: bool
    shingles: str
    labels: str


def sources_of(digests: Iterable[tuple[str, int]], read: Mapping[str, str]) -> dict[str, Source]:
    """A run's sources, from its batches' sums of digests and from the versions of the files that it `read`."""
    sums: dict[str, int] = {}
    for name, digest in digests:
        sums[name] = (sums.get(name, 0) + digest) % _DIGESTS
    return {
        name: Source(dict(read) if name == NO_FILE else {name: read.get(name, "")}, f"{total:032x}")
        for name, total in sums.items()
    }


class Comparison:
    """The index's `runs` beside the `sources` of a new run, and all the files that it `read`."""

    def __init__(
        self, runs: Sequence[Run], sources: dict[str, Source], read: Mapping[str, str], changed: OnChangedFile
    ) -> None:
        self._runs, self._sources = runs, sources
        versions = {**dict.fromkeys(sources.keys() - {NO_FILE}, ""), **read}
        self._replaced: set[tuple[int, str]] = set()
        same_files: set[str] = set()
        other_versions: dict[str, tuple[int, str]] = {}  # The latest of each file.
        for run in runs:
            for name, old in run.sources.items():
                same_texts = name in sources and sources[name].texts == old.texts
                if same_texts or (
                    old.files and all(v and versions.get(f) == v for f, v in old.files.items())
                ):
                    self._replaced.add((run.number, name))
                    same_files.update(old.files)
                else:
                    other_versions |= {file: (run.number, name) for file in old.files if file in versions}
        unclear = sorted(other_versions.keys() - same_files)
        if unclear and changed == "error":
            raise SpecError(
                f"the index has other rows from {unclear[0]}{f' and {len(unclear) - 1:,} more' * (len(unclear) > 1)}. "
                'If this is new data under an old name, pass on_changed_file="add": the old rows then count as '
                'earlier. If it is meant to take their place, pass on_changed_file="replace"'
            )
        if changed == "replace":
            self._replaced.update(other_versions[file] for file in unclear)
        self._number = max((run.number for run in runs), default=0) + 1
        affected = {number for number, _ in self._replaced}
        self._since = min((run.since for run in runs if run.number in affected), default=self._number)

    def earlier(self, *, dropped_rows_match: bool) -> list[Earlier]:
        """The batches that have rows which count as earlier than the new run's."""
        return [
            Earlier(
                rows="",
                size=batch.size,
                weight=size_of(batch.keys),
                keys=(batch.keys,),
                findings=(),
                counting=tuple(name in run.sources for name in batch.sources),
                with_dropped=dropped_rows_match and run.number < self._since,
                shingles=batch.shingles,
                labels=batch.labels,
            )
            for run in self._remaining()
            for batch in run.batches
        ]

    def changes_nothing(self) -> bool:
        """Whether the new run repeats one run of the index, with the same result."""
        return any(
            self._replaced == {(run.number, name) for name in run.sources}
            and _results(run.sources) == _results(self._sources)
            for run in self._runs
        )

    def with_run(self, batches: list[Batch]) -> list[Run]:
        """The index's runs once the new one has finished."""
        return [*self._remaining(), Run(self._number, self._since, self._sources, batches)]

    def _remaining(self) -> Iterable[Run]:
        for run in self._runs:
            left = {
                name: old for name, old in run.sources.items() if (run.number, name) not in self._replaced
            }
            if left:
                batches = [batch for batch in run.batches if not left.keys().isdisjoint(batch.sources)]
                yield Run(run.number, run.since, left, batches)


def _results(sources: Mapping[str, Source]) -> dict[str, tuple[str, int]]:
    return {name: (source.texts, source.dropped) for name, source in sources.items()}
