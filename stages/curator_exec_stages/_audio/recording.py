"""The task that audio stages pass along."""

from __future__ import annotations

import functools
import io
import operator
import os
import re
import unicodedata
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from curator_exec_stages._documents.batch import DocumentBatch, from_store
from curator_exec_stages._documents.origin import Origin
from curator_exec_stages._documents.stores import DictRows
from curator_exec_stages._formats.sample_files import KEY, as_key

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SAMPLE_RATE = 16_000

Span = tuple[float, float]


class SpeakerTurn(NamedTuple):
    """One speaker's stretch of speech, in seconds from the start of the recording."""

    start: float
    end: float
    speaker: str


def as_field(text: str) -> str:
    """`text` as one field of an RTTM line, which cannot hold white space."""
    # A file name from macOS spells an accented letter as two characters; an editor writes it as one.
    return re.sub(r"\s+", "_", unicodedata.normalize("NFC", text.strip()))


def file_id(path: str) -> str:
    """The file's name, without folders or extension, as RTTM and UEM files would write it."""
    return as_field(os.path.splitext(os.path.basename(path))[0])


def _same_samples(left: NDArray[np.float32] | None, right: NDArray[np.float32] | None) -> bool:
    return left is right if left is None or right is None else left.tobytes() == right.tobytes()


def turns_as_values(turns: tuple[SpeakerTurn, ...] | None) -> list[dict[str, Any]] | None:
    """Turns as a row holds them."""
    return None if turns is None else [turn._asdict() for turn in turns]


def _public(kind: type, fields: list[Any]) -> list[Any]:
    return [field for field in fields if not field.name.startswith("_")]


@attrs.frozen(kw_only=True, field_transformer=_public)
class Recording(DocumentBatch):
    """An audio file and what is known about it. Change one with `attrs.evolve`.

    It is also a `DocumentBatch` of one row, so every stage for rows takes it. The row has the fields `__key__`, `path`,
    `duration_s`, `wav` (the samples as a WAV file), `reference_turns`, `reference_path`, `scored_spans` and `turns`.

    Attributes:
        name: The path below the reader's folder, without the extension. Outputs are named after it.
        path: The audio file.
        duration_s: Its length in seconds.
        samples: 16 kHz mono float32, or None once a diarizer has let go of them.
        reference: The true turns, if a reference names this recording.
        reference_path: The file that they came from.
        scored_spans: The (start, end) pairs that a UEM file says to score, if one names this recording.
        turns: What a diarizer found.
    """

    name: str
    path: str
    duration_s: float = 0.0
    samples: NDArray[np.float32] | None = attrs.field(
        default=None, repr=False, hash=False, eq=attrs.cmp_using(eq=_same_samples, require_same_type=False)
    )
    reference: tuple[SpeakerTurn, ...] | None = attrs.field(default=None, repr=False)
    reference_path: str | None = None
    scored_spans: tuple[Span, ...] | None = attrs.field(default=None, repr=False)
    turns: tuple[SpeakerTurn, ...] | None = attrs.field(default=None, repr=False)

    # These are no fields here, so they are never stored. They come from `_row`, when a stage first asks for them.
    _store: Any = attrs.field(init=False)
    _origins: Any = attrs.field(init=False)
    _places: Any = attrs.field(init=False)
    __reduce__ = object.__reduce__  # type: ignore[assignment]

    @functools.cached_property
    def _row(self) -> DocumentBatch:
        row = {
            KEY: as_key(self.name),
            "path": self.path,
            "duration_s": self.duration_s,
            "wav": None if self.samples is None else _as_wav(self.samples),
            "reference_turns": turns_as_values(self.reference),
            "reference_path": self.reference_path,
            "scored_spans": None if self.scored_spans is None else list(map(list, self.scored_spans)),
            "turns": turns_as_values(self.turns),
        }
        return from_store(DictRows([row]), Origin(self.path, "row"), [1])

    @property
    def num_rows(self) -> int:
        return 1

    def __len__(self) -> int:
        return 1

    def check_output(self) -> None:
        """A loop over its row gives copies, which cannot be mistaken for its attributes."""

    @property
    def file_id(self) -> str:
        """How RTTM and UEM files refer to this recording."""
        return file_id(self.path)

    @property
    def source_files(self) -> tuple[str, ...]:
        """The audio file, which a failure names."""
        return (self.path,)

    def diarized(self) -> tuple[SpeakerTurn, ...]:
        """`turns`, or an error if no diarizer has run."""
        if self.turns is None:
            raise ValueError(f"{self.path} has no speaker turns yet: put a diarizer before this stage")
        return self.turns


for _name in ("_store", "_origins", "_places", "_parsed", "_loops"):
    setattr(Recording, _name, property(operator.attrgetter(f"_row.{_name}")))


def _as_wav(samples: NDArray[np.float32]) -> bytes:
    """The samples, exactly. libsndfile would add the time of day to the file."""
    from scipy.io import wavfile

    wavfile.write(file := io.BytesIO(), SAMPLE_RATE, samples)
    return file.getvalue()
