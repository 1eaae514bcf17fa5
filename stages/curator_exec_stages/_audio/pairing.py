"""Finding each recording's reference among RTTM, UEM and CHAT files."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from curator_exec import SpecError
from curator_exec_stages._audio import references
from curator_exec_stages._audio.recording import Recording, file_id
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.messages import some

EXTENSIONS = (".rttm", ".uem", ".cha")
_MOST_PROBLEMS = 20


class _Entry(NamedTuple):
    """What one file says about one file id: turns, or for UEM, spans."""

    file: InputFile
    items: tuple[Any, ...]
    untimed: int = 0


def _folder(file: InputFile) -> str:
    return os.path.dirname(file.relative)


def _entries(file: InputFile, wanted: set[str]) -> Iterator[tuple[str, _Entry]]:
    path, own_id = Path(file.path), file_id(file.path)
    match path.suffix.lower():
        case ".uem":
            yield from ((key, _Entry(file, tuple(spans))) for key, spans in references.read_uem(path).items())
        case ".rttm":  # A file with no turns says that nobody speaks in the recording that it is named after.
            found = references.read_rttm(path) or {own_id: []}
            yield from ((key, _Entry(file, tuple(turns))) for key, turns in found.items())
        case ".cha" if own_id in wanted:
            turns, untimed = references.read_chat(path)
            yield own_id, _Entry(file, tuple(turns), untimed)
        case suffix if suffix not in EXTENSIONS:
            raise ValueError(f"{path}: a reference's name ends in {', '.join(EXTENSIONS)}")


def _choose(audio: InputFile, namesakes: list[InputFile], entries: list[_Entry]) -> _Entry | None:
    """The entry in the recording's own subfolder, or else the one that is in no namesake's subfolder."""
    folders = set(map(_folder, namesakes))
    beside = [entry for entry in entries if _folder(entry.file) == _folder(audio)]
    chosen = beside or [entry for entry in entries if _folder(entry.file) not in folders]
    paths = some(entry.file.path for entry in chosen)
    if len(chosen) > 1:
        raise ValueError(f"{audio.path} is named by several references ({paths}): choose with references=")
    if chosen and not beside and len(folders) > 1:
        raise ValueError(
            f"{paths} could describe any of {some(file.path for file in namesakes)}: "
            "put each reference in the same subfolder as its recording"
        )
    return chosen[0] if chosen else None


def pair(audio: Sequence[InputFile], files: Sequence[InputFile]) -> tuple[list[Recording], int]:
    """Each recording with its reference, and how many CHAT utterances had no time mark."""
    namesakes = collections.defaultdict(list)
    for file in audio:
        namesakes[file_id(file.path)].append(file)
    turns: dict[str, list[_Entry]] = collections.defaultdict(list)
    spans: dict[str, list[_Entry]] = collections.defaultdict(list)
    recordings, untimed, wanted = [], 0, set(namesakes)
    problems: list[str] = []
    for file in files:
        with _noted(problems):
            for key, entry in _entries(file, wanted):
                (spans if file.path.lower().endswith(".uem") else turns)[key].append(entry)
    for file in audio:
        with _noted(problems):
            key = file_id(file.path)
            reference, scored = (_choose(file, namesakes[key], found[key]) for found in (turns, spans))
            untimed += reference.untimed if reference else 0
            recordings.append(
                Recording(
                    name=file.name,
                    path=file.path,
                    reference=reference.items if reference else None,
                    reference_path=reference.file.path if reference else None,
                    scored_spans=scored.items if scored else None,
                )
            )
    if problems:
        rest = len(problems) - _MOST_PROBLEMS
        raise SpecError(*problems[:_MOST_PROBLEMS], *([f"and {rest} more"] if rest > 0 else []))
    return recordings, untimed


@contextlib.contextmanager
def _noted(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        problems.append(str(error))
