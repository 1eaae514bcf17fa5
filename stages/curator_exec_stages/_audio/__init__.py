"""Audio: reading recordings, diarizing them, and scoring and writing the result."""

from curator_exec_stages._audio.diarizer import ClusteringDiarizer, Diarizer
from curator_exec_stages._audio.reader import AudioReader
from curator_exec_stages._audio.recording import Recording, SpeakerTurn
from curator_exec_stages._audio.scoring import DiarizationScorer
from curator_exec_stages._audio.writer import RttmWriter

__all__ = [
    "AudioReader",
    "ClusteringDiarizer",
    "DiarizationScorer",
    "Diarizer",
    "Recording",
    "RttmWriter",
    "SpeakerTurn",
]
