"""Decodes audio files to 16 kHz mono."""

from __future__ import annotations

import io
import os
import re
from typing import IO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from curator_exec_stages._audio.recording import SAMPLE_RATE

_BLOCK_FRAMES = 1 << 20
_WAV_OR_AIFF_SIZE = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts about 2 or 4 GB in the header.
_RF64_FRAMES = re.compile(r"does not match value from 'ds64' chunk of (\d+)")
_SPHERE_FRAMES = re.compile(rb"^sample_count -i (\d+)", re.MULTILINE)
_SPHERE_HEADER = 1024
_MP3_SLACK = 4 * 1152  # Encoders disagree on whether the frames that they add are counted.
_LONGEST_TRAILER, _TAG_FOOTERS = 8192, 160
_UNKNOWN_FRAMES = 2**63 - 1  # What a FLAC file that was written to a pipe claims.
_REDO = "save it again, for instance with ffmpeg"


class _Forwards(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read of a seekable file, which garbles the next frames of an MP3."""

    def seekable(self) -> bool:
        return False


def decode(path: str, max_duration_s: float) -> NDArray[np.float32]:
    """The mean of the file's channels, resampled."""
    with open(path, "rb", buffering=0) as raw:
        return decode_file(raw, path, max_duration_s)


def decode_file(raw: IO[bytes], path: str, max_duration_s: float) -> NDArray[np.float32]:
    """As `decode`, for an unbuffered file or one in memory. `path` is for messages."""
    header = raw.read(_SPHERE_HEADER)
    raw.seek(0)
    if header.startswith(b"NIST_1A") and b"shorten" in header:
        raise ValueError(f"{path} is compressed with shorten: convert it with `sph2pipe -f wav`")
    try:
        with _Forwards(raw if isinstance(raw, io.BytesIO) else raw.fileno(), closefd=False) as file:
            most_frames = max_duration_s * file.samplerate
            too_long = most_frames < file.frames < _UNKNOWN_FRAMES
            samples, frames = _resample(file, 0 if too_long else most_frames)
            if too_long or frames > most_frames:
                raise ValueError(f"{path} lasts longer than max_duration_s={max_duration_s:g}")
            end = f"{frames / file.samplerate:g} s"
            if _is_cut_short(file, header, frames):
                raise ValueError(f"{path} is cut short: it breaks off at {end}")
            if (file.format == "MP3" or not frames) and _has_audio_left(raw):
                raise ValueError(f"{path} holds more than the {end} that its header gives: {_REDO}")
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as audio: {error.error_string}") from None
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite")
    return samples


def _is_cut_short(file: soundfile.SoundFile, header: bytes, frames: int) -> bool:
    """libsndfile reads what there is of such a file, and mentions the rest in its log at most."""
    log = file.extra_info
    match file.format:
        case "NIST":
            return any(frames < int(promised) for promised in _SPHERE_FRAMES.findall(header))
        case "RF64":
            return any(frames < int(promised) for promised in _RF64_FRAMES.findall(log))
        case "OGG":
            return "lacks an end-of-stream bit" in log and "Junk after the last page" in log
        case "MP3":  # At a constant bit rate the length may be only a guess from the file's size.
            return ": constant" not in log and bool(frames < file.frames - _MP3_SLACK)
    sizes = _WAV_OR_AIFF_SIZE.findall(log)
    return frames < file.frames < _UNKNOWN_FRAMES or any(
        int(found) < int(said) < _UNKNOWN_SIZE for said, found in sizes
    )


def _has_audio_left(raw: IO[bytes]) -> bool:
    """libsndfile stops at the stated length, which is too short in joined MP3s and unfinished recordings."""
    read, size = raw.tell(), raw.seek(0, os.SEEK_END)
    if size - read < _LONGEST_TRAILER:
        return False
    raw.seek(-_TAG_FOOTERS, os.SEEK_END)
    return b"APETAGEX" not in raw.read()  # Such a tag may hold a picture.


def _resample(file: soundfile.SoundFile, most_frames: float) -> tuple[NDArray[np.float32], int]:
    """The samples, and how many frames they came from. Reading stops soon after `most_frames`."""
    stream = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1, dtype="float32")
    parts, frames = [], 0
    while True:
        wanted = min(_BLOCK_FRAMES, file.frames - frames)  # More would be decoded, then thrown away.
        block = file.read(wanted, dtype="float32", always_2d=True).mean(axis=1)
        frames += len(block)
        last = len(block) < _BLOCK_FRAMES or frames > most_frames
        parts.append(block if file.samplerate == SAMPLE_RATE else stream.resample_chunk(block, last=last))
        if last:
            return np.concatenate(parts), frames
