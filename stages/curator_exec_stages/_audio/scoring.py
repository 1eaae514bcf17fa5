"""Scores diarized recordings against their references."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from curator_exec import PathUse, PreviewInfo, ProcessingStage, RunInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._audio.recording import Recording, Span, SpeakerTurn
from curator_exec_stages._audio.rows import recordings_in
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode, OutputFolder
from curator_exec_stages._base.storage import PathLike
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._extras import require

_VERSION = 1
_EXTENSION = ".score.json"
_SYSTEMS = ("diarizer", "one_speaker", "one_speaker_on_speech")
# Our names for pyannote.metrics' components, all in seconds.
_COMPONENTS = {
    "speech_s": "total",
    "missed_s": "missed detection",
    "false_alarm_s": "false alarm",
    "confusion_s": "confusion",
}
_OVERRUN_S = 1.0


class DiarizationScorer(ProcessingStage[DocumentBatch, DocumentBatch]):
    """Scores each recording against its reference with pyannote.metrics, and passes it on.

    It writes a `.score.json` for each recording, and at the end `summary.json`, which also covers the
    recordings that a checkpoint let the run skip.

    The diarization error rate is missed speech, false alarms and confused speakers, over the reference's speech.
    Without a UEM file, only the span from the reference's first turn to its last is scored.

    The summary has `total` and `recordings`, each with the figures of the diarizer and of two baselines. `one_speaker`
    gives the whole recording to one person, and `one_speaker_on_speech` does so only where the diarizer found speech.
    It also lists the recordings with `no_reference`, and counts the `failures`.

    Args:
        path: The folder to write to.
        collar_s: Leave this much unscored on each side of every reference boundary, as NIST's md-eval does.
        skip_overlap: Leave unscored the times when the reference has several speakers.
        mode: For scores that are already there, as for a writer. With "append", the summary covers them too.
    """

    def __init__(
        self, path: PathLike, *, collar_s: float = 0.25, skip_overlap: bool = False, mode: Mode = "update"
    ) -> None:
        self._folder = OutputFolder(path, mode=mode, extensions=(_EXTENSION,), owner=type(self).__name__)
        self.path = self._folder.path
        self.collar_s = collar_s
        self.skip_overlap = skip_overlap
        refuse(type(self).__name__, locals(), collar_s=checks.number(0), skip_overlap=checks.FLAG)

    def preflight(self) -> None:
        require(self, "audio", "pyannote.metrics")
        self._folder = self._folder.for_run()
        self._folder.preflight()

    def declared_paths(self) -> Iterable[PathUse]:
        return self._folder.declared_paths()

    def for_preview(self, preview: PreviewInfo) -> None:
        return None

    def before_run(self, run: RunInfo) -> None:
        self._folder.before_run(run)

    def process(self, task: DocumentBatch) -> DocumentBatch:
        for recording in recordings_in(task):
            self._write_score(recording)
        return task

    def _write_score(self, task: Recording) -> None:
        turns = task.diarized()
        record: dict[str, Any] = {"name": task.name, "speakers": _speakers(turns)}
        if task.reference is None:
            count("no_reference")
        else:
            record["reference_speakers"] = _speakers(task.reference)
            spans = _spans_to_score(task, task.reference)
            outputs = (
                turns,
                [SpeakerTurn(0, task.duration_s, "one")],
                [turn._replace(speaker="one") for turn in turns],
            )
            for system, output in zip(_SYSTEMS, outputs, strict=True):
                record[system] = self._score(task.reference, output, spans)
        self._folder.write(self._folder.name_for(task.name, _EXTENSION), _encoded(record))

    def after_run(self, run: RunInfo) -> None:
        records = []
        for path in (at for name, at in self._folder.settle(run).items() if name.endswith(_EXTENSION)):
            records.append(json.loads(path.read()))
            if records[-1].pop("version", None) != _VERSION:
                raise ValueError(f"{path} is not in format version {_VERSION}: use a new checkpoint_dir")
        records.sort(key=lambda record: record["name"])
        scored = [record for record in records if "diarizer" in record]
        summary = {
            "collar_s": self.collar_s,
            "skip_overlap": self.skip_overlap,
            "total": {
                system: _with_rate({part: math.fsum(r[system][part] for r in scored) for part in _COMPONENTS})
                for system in _SYSTEMS
            },
            "recordings": scored,
            "no_reference": [record["name"] for record in records if "diarizer" not in record],
            "failures": run.failures,
        }
        if self._folder.is_complete:
            self._folder.put("summary.json", _encoded(summary))
        self._folder.seal()

    def _score(
        self, reference: Iterable[SpeakerTurn], output: Iterable[SpeakerTurn], spans: Iterable[Span]
    ) -> dict[str, float | None]:
        from pyannote.core import Segment, Timeline
        from pyannote.metrics.diarization import DiarizationErrorRate

        # pyannote's collar is the whole width, both sides together.
        metric = DiarizationErrorRate(collar=2 * self.collar_s, skip_overlap=self.skip_overlap)
        uem = Timeline([Segment(*span) for span in spans]).support()
        parts = metric.compute_components(_annotation(reference), _annotation(output), uem=uem)
        return _with_rate({ours: float(parts[theirs]) for ours, theirs in _COMPONENTS.items()})


def _encoded(record: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": _VERSION, **record}, indent=1).encode() + b"\n"


def _speakers(turns: Iterable[SpeakerTurn]) -> int:
    return len({turn.speaker for turn in turns})


def _spans_to_score(recording: Recording, reference: tuple[SpeakerTurn, ...]) -> tuple[Span, ...]:
    """The UEM's spans, or else the reference's extent: a transcript often covers only part of a call."""
    if not reference:
        return recording.scored_spans or ((0.0, recording.duration_s),)
    spans = recording.scored_spans or ((min(t.start for t in reference), max(t.end for t in reference)),)
    last = min(max(turn.end for turn in reference), max(end for _, end in spans))
    if last > recording.duration_s + _OVERRUN_S:
        raise ValueError(
            f"{recording.reference_path} has speech until {last:g} s, but {recording.path} lasts "
            f"{recording.duration_s:g} s: the audio is cut short, or the reference is another recording's"
        )
    return spans


def _annotation(turns: Iterable[SpeakerTurn]) -> Any:
    """The turns, those of one speaker joined where they touch or overlap: nobody speaks twice at once."""
    from pyannote.core import Annotation, Segment

    annotation = Annotation()
    for track, (start, end, speaker) in enumerate(turns):
        annotation[Segment(start, end), track] = speaker
    return annotation.support()


def _with_rate(seconds: Mapping[str, float]) -> dict[str, float | None]:
    """The components and their error rate, which is None where the reference has no speech to score."""
    errors = seconds["missed_s"] + seconds["false_alarm_s"] + seconds["confusion_s"]
    rate = round(errors / seconds["speech_s"], 6) if seconds["speech_s"] else None
    return {"der": rate, **{part: round(value, 6) for part, value in seconds.items()}}
