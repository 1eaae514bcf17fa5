"""Stages that say who speaks when."""

from __future__ import annotations

import abc
import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec import NodeInfo, ProcessingStage, WorkerInfo, count
from curator_exec.toolkit import checks, report_failure
from curator_exec_stages._audio.recording import (
    SAMPLE_RATE,
    Recording,
    SpeakerTurn,
    as_field,
    turns_as_values,
)
from curator_exec_stages._audio.rows import recordings_in, with_samples
from curator_exec_stages._base import devices
from curator_exec_stages._base.fields import refuse_overwrite
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.weights import LocalFile, WheelFile
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._extras import require

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_WEIGHTS = (
    WheelFile(
        "silero-vad==6.3",
        "silero_vad/data/silero_vad_16k_sequence.onnx",
        "b8918bcf4e9e13870dd43a6eda22ab4faaa0afcb22b9c7cd6bc85900d30cffca",
    ),
    WheelFile(
        "resemblyzer==0.1.4",
        "resemblyzer/pretrained.pt",
        "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e",
    ),
)


class Diarizer(ProcessingStage[DocumentBatch, DocumentBatch]):
    """The base of diarizers. Define `diarize`, and load a model in `setup` as any stage would.

    It takes `Recording` tasks, or rows with an audio file's bytes in a field such as `wav`, `flac` or `bytes`. Rows keep
    their fields, and gain `turns` and `duration_s`. One whose audio cannot be read is dropped, and listed in `failures`.

    Attributes:
        keep_samples: Pass the audio on to later stages. It is 230 MB an hour, so by default it is let go.
        overwrite: Whether it may replace the `turns` that rows already have.
    """

    keep_samples: bool = False
    overwrite: bool = False

    @abc.abstractmethod
    def diarize(self, samples: NDArray[np.float32]) -> Iterable[tuple[float, float, object]]:
        """(start, end, speaker) for each turn in 16 kHz mono audio. Times are seconds; turns may overlap."""

    def process(self, task: DocumentBatch) -> DocumentBatch:
        if isinstance(task, Recording):
            return self._diarized(task)
        recordings = recordings_in(task)
        refuse_overwrite(task, ["turns"], overwrite=self.overwrite)
        reasons: list[str | None] = [None] * len(task)
        for at, row in enumerate(task.to_pylist()):
            try:
                decoded = with_samples(recordings[at], row, task.locate(at))
            except ValueError as error:
                reasons[at] = "bad_audio"
                report_failure(f"ValueError: {error}", files=task.take([at]).source_files)
            else:
                recordings[at] = attrs.evolve(self._diarized(decoded), samples=None)
        lengths = zip(task.column("duration_s"), recordings, strict=True)
        task = task.with_column(
            "duration_s", [r.duration_s if given is None else given for given, r in lengths]
        )
        return task.with_column("turns", [turns_as_values(r.turns) for r in recordings]).drop_rows(reasons)

    def _diarized(self, task: Recording) -> Recording:
        if (samples := task.samples) is None:
            raise ValueError(
                f"{task.path} has no samples any more: set keep_samples=True on the earlier diarizer"
            )
        turns = sorted(_checked(task.path, turn) for turn in self.diarize(samples))
        count("audio_s", task.duration_s)
        if not turns:
            count("no_speech")
        return attrs.evolve(task, turns=tuple(turns), samples=samples if self.keep_samples else None)


def _checked(path: str, turn: Any) -> SpeakerTurn:
    try:
        start, end, speaker = turn
        if 0 <= start <= end < math.inf and (name := as_field(str(speaker))):
            return SpeakerTurn(round(float(start), 3), round(float(end), 3), name)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{path}: diarize gave {turn!r}, not (start, end, speaker) with 0 <= start <= end")


@dataclasses.dataclass(kw_only=True, eq=False)
class ClusteringDiarizer(Diarizer):
    """Finds speech with Silero VAD, embeds it with Resemblyzer's voice encoder, and clusters the embeddings.

    It runs on CPUs and names one speaker at a time, so it misses the others where people talk at once.

    The models are Silero VAD (MIT licence) and Resemblyzer's encoder (Apache 2.0). Each node takes them from their
    makers' wheels, checks them against pinned sums, and keeps them in `~/.cache/curator-exec/models`. For nodes without
    a network, copy the two files from there into `model_dir`.

    Attributes:
        num_speakers: How many people speak in each recording, where that is known.
        max_speakers: Without `num_speakers`, the most to look for.
        speaker_distance: Without `num_speakers`, how unlike two voices must be to count as two people.
        speech_threshold: The probability at which speech starts.
        min_pause_s: A shorter silence does not end a turn.
        model_dir: A folder on every node that holds the two model files. By default they are downloaded.
    """

    num_speakers: int | None = None
    max_speakers: int = 8
    speaker_distance: float = 0.1
    speech_threshold: float = 0.3
    min_pause_s: float = 1.0
    model_dir: str | os.PathLike[str] | None = None
    keep_samples: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        refuse(
            type(self).__name__,
            vars(self),
            num_speakers=checks.optional(checks.whole(1)),
            max_speakers=checks.whole(1),
            speaker_distance=checks.number(0, 1),
            speech_threshold=checks.number(0, 1),
            min_pause_s=checks.number(0),
            model_dir=checks.optional(checks.PATH),
        )
        if self.model_dir is not None:
            self.model_dir = os.path.abspath(os.path.expanduser(self.model_dir))

    def preflight(self) -> None:
        devices.requested_device(self.resources, (devices.CPU,))
        require(self, "audio", "onnxruntime", "scipy", "threadpoolctl")

    def setup_on_node(self, node: NodeInfo) -> None:
        for file in self._files():
            file.fetch()

    def setup(self, worker: WorkerInfo) -> None:
        from curator_exec_stages._audio.voices import VoiceEncoder

        device = devices.granted_device(self.resources, (devices.CPU,), worker)
        detector, encoder = (file.locate() for file in self._files())
        self._models = devices.onnx_session(detector, device, self.resources), VoiceEncoder(encoder)

    def diarize(self, samples: NDArray[np.float32]) -> list[SpeakerTurn]:
        from threadpoolctl import threadpool_limits

        from curator_exec_stages._audio import clustering, speech

        detector, encoder = self._models
        probabilities = speech.speech_probabilities(detector, samples) if len(samples) else ()
        duration = len(samples) / SAMPLE_RATE
        spans = speech.speech_spans(probabilities, self.speech_threshold, self.min_pause_s, duration)
        if not (windows := list(clustering.windows_of(spans))):
            return []
        clips = [
            samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] for (start, end), _ in windows
        ]
        # Engines differ in the threads that they allow, and the thread count changes how sums are rounded.
        with threadpool_limits(devices.thread_count(self.resources)):
            speakers = clustering.speakers_of(
                windows, encoder.embed(clips), self.num_speakers, self.max_speakers, self.speaker_distance
            )
        return clustering.turns_of(windows, speakers)

    def teardown(self) -> None:
        del self._models

    def _files(self) -> Iterable[WheelFile | LocalFile]:
        if self.model_dir is None:
            return _WEIGHTS
        return [LocalFile(Path(self.model_dir, file.filename), file.sha256) for file in _WEIGHTS]
