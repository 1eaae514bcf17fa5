"""Audio files to 16 kHz mono."""

from __future__ import annotations

import re

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from curator_exec_stages._audio.recording import SAMPLE_RATE

_BLOCK_FRAMES = 1 << 20
# libsndfile reads a WAV or AIFF file that was cut short, and mentions it only in its log.
_SHORT_DATA = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts about 2 or 4 GB in the header.


def decode(path: str, max_duration_s: float) -> NDArray[np.float32]:
    """The mean of the file's channels, resampled."""
    try:
        with open(path, "rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            for promised, found in _SHORT_DATA.findall(file.extra_info):
                if int(found) < int(promised) < _UNKNOWN_SIZE:
                    raise ValueError(f"{path} is cut short: it holds {found} of {promised} bytes of audio")
            if (duration := file.frames / file.samplerate) > max_duration_s:
                raise ValueError(
                    f"{path} lasts {duration:.0f} s by its header, over max_duration_s={max_duration_s:g}"
                )
            samples = _resample(file)
    except soundfile.LibsndfileError as error:
        hint = (
            " If it is shorten-compressed, convert it with sph2pipe." if path.lower().endswith(".sph") else ""
        )
        raise ValueError(f"{path} cannot be read as audio: {error.error_string}{hint}") from None
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite")
    return samples


def _resample(file: soundfile.SoundFile) -> NDArray[np.float32]:
    stream = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1, dtype="float32")
    parts = []
    while True:
        block = file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True).mean(axis=1)
        last = len(block) < _BLOCK_FRAMES
        parts.append(block if file.samplerate == SAMPLE_RATE else stream.resample_chunk(block, last=last))
        if last:
            return np.concatenate(parts)
