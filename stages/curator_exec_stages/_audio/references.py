"""Reading RTTM, UEM and CHAT files."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from curator_exec_stages._audio.recording import Span, SpeakerTurn, as_field

# NIST's other kinds of RTTM line. They say nothing about who speaks when.
_OTHER_RTTM_TYPES = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
_SECONDS = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CONFIDENCE = re.compile(rf"<NA>|NA|[-+]?{_SECONDS.pattern}", re.IGNORECASE)
_BULLET = "\x15"
# 1200_3400, or as older transcripts have it, %snd:"4065"_1200_3400. A final dash means "skip the pause".
_BULLET_TIMES = re.compile(r'(?:%(?:snd|mov):"[^"]*"_)?(\d{1,12})_(\d{1,12})-?')


class Transcript(NamedTuple):
    """The turns of a CHAT file, and how many of its utterances had no time mark."""

    turns: list[SpeakerTurn]
    untimed: int


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place: "file, line 3"."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8") from None
    for number, line in enumerate(text.split("\n"), 1):
        if "\0" in line:
            raise ValueError(f"{path}, line {number}: found a NUL character; save the file as UTF-8 text")
        if line.strip():
            yield f"{path}, line {number}", line


def _records(path: Path) -> Iterator[tuple[str, list[str]]]:
    for place, line in _lines(path):
        if not line.lstrip().startswith((";", "#")):
            yield place, line.partition(";;")[0].split()


def _seconds(place: str, what: str, text: str) -> float:
    if not (_SECONDS.fullmatch(text) and math.isfinite(float(text))):
        raise ValueError(f"{place}: the {what} is not a time; write seconds, 0 or more, such as 1.25")
    return float(text)


def read_rttm(path: Path) -> dict[str, list[SpeakerTurn]]:
    """The speaker turns of each file id."""
    turns: dict[str, list[SpeakerTurn]] = {}
    for place, fields in _records(path):
        kind = fields[0].upper()
        if kind in _OTHER_RTTM_TYPES:
            continue
        if kind != "SPEAKER":
            raise ValueError(f"{place}: the first field is no RTTM line type; expected SPEAKER, then a space")
        if len(fields) not in (9, 10):
            raise ValueError(
                f"{place}: found {len(fields)} fields, not the 9 or 10 of "
                "'SPEAKER file channel start duration <NA> <NA> speaker <NA> <NA>'; names cannot hold spaces"
            )
        if fields[7] == "<NA>":
            raise ValueError(f"{place}: the eighth field should name the speaker, but is <NA>")
        if not _CONFIDENCE.fullmatch(fields[8]):
            raise ValueError(
                f"{place}: the ninth field is not a confidence or <NA>; names cannot hold spaces"
            )
        start, duration = _seconds(place, "start", fields[3]), _seconds(place, "duration", fields[4])
        turn = SpeakerTurn(start, round(start + duration, 6), fields[7])
        turns.setdefault(as_field(fields[1]), []).append(turn)
    return turns


def read_uem(path: Path) -> dict[str, list[Span]]:
    """The spans to score for each file id."""
    spans: dict[str, list[Span]] = {}
    for place, fields in _records(path):
        if len(fields) != 4:
            raise ValueError(f"{place}: found {len(fields)} fields, not the 4 of 'file channel start end'")
        start, end = _seconds(place, "start", fields[2]), _seconds(place, "end", fields[3])
        if end < start:
            raise ValueError(f"{place}: the end, {fields[3]}, is before the start, {fields[2]}")
        spans.setdefault(as_field(fields[0]), []).append((start, end))
    return spans


def read_chat(path: Path) -> Transcript:
    """One turn for each time mark on a speaker's line, or on the indented lines that continue it."""
    turns: list[SpeakerTurn] = []
    utterances, timed = 0, set()
    speaker = None
    for place, line in _lines(path):
        if match := re.match(r"\*([^\s:]+):", line):
            speaker, utterances = match[1], utterances + 1
        elif line.startswith(("@", "%")):
            speaker = None
        elif not line[0].isspace() or re.match(r"\s+\*[^\s:]+:", line):
            raise ValueError(f"{place}: a CHAT line starts with @, %, *SPEAKER: or, to continue one, a tab")
        if speaker is not None:
            for span in _time_marks(place, line):
                turns.append(SpeakerTurn(*span, speaker))
                timed.add(utterances)
    if not turns:
        raise ValueError(
            f"{path}: no utterance has a time mark (start_end in milliseconds, between two U+0015)"
        )
    return Transcript(turns, utterances - len(timed))


def _time_marks(place: str, line: str) -> Iterator[Span]:
    parts = line.split(_BULLET)
    if len(parts) % 2 == 0:
        raise ValueError(f"{place}: a time mark is not closed; it needs U+0015 on both sides")
    for mark in parts[1::2]:
        if not (match := _BULLET_TIMES.fullmatch(mark)) or int(match[2]) < int(match[1]):
            raise ValueError(f"{place}: a time mark is not start_end in milliseconds, in that order")
        yield int(match[1]) / 1000, int(match[2]) / 1000


def format_rttm(file_id: str, turns: tuple[SpeakerTurn, ...]) -> str:
    """RTTM text. Times are rounded before they are subtracted, so that touching turns still touch."""
    rounded = ((round(start, 3), round(end, 3), speaker) for start, end, speaker in turns)
    return "".join(
        f"SPEAKER {file_id} 1 {start:.3f} {end - start:.3f} <NA> <NA> {speaker} <NA> <NA>\n"
        for start, end, speaker in rounded
    )
