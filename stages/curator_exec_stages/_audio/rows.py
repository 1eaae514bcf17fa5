"""Makes recordings of rows, so that the audio stages can follow any reader and any stage for rows."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import attrs

from curator_exec_stages._audio.recording import SAMPLE_RATE, Recording, SpeakerTurn
from curator_exec_stages._documents.batch import DocumentBatch
from curator_exec_stages._formats.sample_files import KEY

AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "opus", "sph", "aif", "aiff")
MAX_DURATION_S = 4 * 3600


def recordings_in(task: object) -> list[Recording]:
    """A recording, without samples, for each row. A `Recording` is itself."""
    if isinstance(task, Recording):
        return [task]
    if not isinstance(task, DocumentBatch):
        raise TypeError(f"expected a Recording or rows, not {type(task).__name__}: put AudioReader first")
    return [_recording(row, task, at) for at, row in enumerate(task.to_pylist())]


def with_samples(recording: Recording, row: Mapping[str, Any], where: str) -> Recording:
    """`recording` with the decoded audio of its row. Raises ValueError if there is not exactly one that can be read."""
    from curator_exec_stages._audio.decode import decode_file

    held = [field for field, value in row.items() if isinstance(value, bytes)]
    found = [field for field in held if field.rpartition(".")[2].lower() in (*AUDIO_EXTENSIONS, "bytes")]
    if len(found) != 1:
        fault = f"several audio files ({', '.join(found)}): drop all but one" if found else "no audio"
        raise ValueError(f"{where} has {fault}")
    samples = decode_file(io.BytesIO(row[found[0]]), where, MAX_DURATION_S)
    return attrs.evolve(recording, samples=samples, duration_s=len(samples) / SAMPLE_RATE)


def _recording(row: Mapping[str, Any], batch: DocumentBatch, at: int) -> Recording:
    key, path = row.get(KEY), row.get("path")
    if key is None and path is None:
        raise ValueError(f"{batch.locate(at)}: the row has neither {KEY} nor path, to name its recording")
    name = os.path.splitext(os.path.basename(str(path)))[0] if key is None else unquote(str(key))
    spans = row.get("scored_spans")
    return Recording(
        name=name,
        path=path or f"{name}.wav",
        duration_s=row.get("duration_s") or 0.0,
        reference=_turns(row.get("reference_turns")),
        reference_path=row.get("reference_path"),
        scored_spans=None if spans is None else tuple(map(tuple, spans)),
        turns=_turns(row.get("turns")),
    )


def _turns(listed: Iterable[Mapping[str, Any]] | None) -> tuple[SpeakerTurn, ...] | None:
    return None if listed is None else tuple(SpeakerTurn(**turn) for turn in listed)
