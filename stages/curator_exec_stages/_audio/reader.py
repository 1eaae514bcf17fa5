"""The reader of audio files and their references."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from curator_exec import SpecError, count, storage
from curator_exec.toolkit import checks
from curator_exec_stages._audio import pairing
from curator_exec_stages._audio.recording import SAMPLE_RATE, Recording
from curator_exec_stages._audio.rows import AUDIO_EXTENSIONS, MAX_DURATION_S
from curator_exec_stages._base.file_reader import ListFiles, ListingReader, ReaderPart
from curator_exec_stages._base.input_file import InputFile
from curator_exec_stages._base.left_out import refuse_left_out
from curator_exec_stages._base.listing import Listing, Paths, absolute_paths, list_files
from curator_exec_stages._base.messages import some
from curator_exec_stages._extras import require

_EXTENSIONS = tuple(f".{extension}" for extension in AUDIO_EXTENSIONS)
_UNREADABLE = (".aac", ".amr", ".m4a", ".mka", ".webm", ".wma")


@attrs.frozen
class _Source:
    """A recording to decode. A checkpoint redoes it when the audio file or the reference changes."""

    recording: Recording
    size: int
    version: str

    @property
    def source_files(self) -> tuple[str, ...]:
        return self.recording.source_files


class AudioReader(ListingReader):
    """Reads audio files as 16 kHz mono `Recording` tasks, each with its reference if it has one.

    It takes WAV, FLAC, MP3, Ogg, Opus, AIFF and SPHERE files on a disk, and averages their channels. A file that is cut
    short fails by name, though a cut in an MP3 of constant bit rate may go unnoticed.

    An RTTM or UEM line belongs to the recording whose name, less the extension and with `_` for a space, is its file
    id. A CHAT file belongs to the recording of its own name. An empty RTTM file says that nobody speaks. A line that
    cannot be read, or a recording with two references, stops the run before it starts.

    Args:
        path: A file, a folder or a glob, or a list of them.
        references: Where the RTTM, UEM and CHAT files are. By default they are those among `path`; an empty
            list reads none.
        max_duration_s: A longer recording is an error, since each is held in memory whole.
    """

    def __init__(
        self, path: Paths, *, references: Paths | None = None, max_duration_s: float = MAX_DURATION_S
    ) -> None:
        owner = type(self).__name__
        super().__init__(path)
        self.references: tuple[str, ...] | None = None
        if references is not None:
            self.references = () if references in ([], ()) else absolute_paths(references, owner)
        self.max_duration_s = max_duration_s
        places = map(storage.locate, self.path + (self.references or ()))
        problems = [f"{place} is a URL: download or mount it first" for place in places if not place.local]
        if problems := problems + checks.attribute_problems(self, max_duration_s=checks.number(0)):
            raise SpecError(*(f"{owner}: {problem}" for problem in problems))

    def _listing_stage(self, name: str) -> ListFiles:
        return _ListRecordings(self, name)

    def _reading_stage(self, name: str) -> ReaderPart:
        return _Decode(self, name)

    def _listing(self, limit: int | None = None) -> Listing:
        """The recordings, then the references. Any of those may name the first recording, so `limit` is unused."""
        found = list_files(self.path, _EXTENSIONS)
        audio = [file for file in found.files if not _is_reference(file)]
        if not audio:
            raise SpecError(f"{some(self.path)} names references only: add the recordings")
        refuse_left_out(audio, found.others, _EXTENSIONS + _UNREADABLE)
        references = list(filter(_is_reference, found.files + found.others))
        found = found.with_files(references)
        if self.references is not None:
            references = (
                list(list_files(self.references, pairing.EXTENSIONS).files) if self.references else []
            )
        # Only a recording has a name.
        files = (*audio, *(attrs.evolve(file, name="") for file in references))
        return attrs.evolve(found, paths=self.path + (self.references or ()), files=files)

    def _check_input(self, listing: Listing) -> None:
        require(self, "audio", "soundfile", "soxr")
        recordings = [source.recording for source in _paired(listing.files)[0]]
        if self.references and all(recording.reference is None for recording in recordings):
            ids = some(recording.file_id for recording in recordings)
            raise SpecError(
                f"no reference in {some(self.references)} names any of {ids}: "
                "an RTTM file id or a CHAT file name must match an audio file name, less the extension"
            )

    def _pieces(self, files: Sequence[InputFile]) -> Iterator[_Source]:
        sources, untimed = _paired(files)
        count("untimed_utterances", untimed)
        yield from sources


def _is_reference(file: InputFile) -> bool:
    return file.path.lower().endswith(pairing.EXTENSIONS)


def _paired(files: Sequence[InputFile]) -> tuple[list[_Source], int]:
    audio = [file for file in files if file.name]
    recordings, untimed = pairing.pair(audio, [file for file in files if not file.name])
    return [_Source(r, file.size, file.version) for r, file in zip(recordings, audio, strict=True)], untimed


class _ListRecordings(ListFiles):
    def _count(self, listing: Listing) -> None:
        count("files", sum(bool(file.name) for file in listing.files))


class _Decode(ReaderPart):
    def process(self, task: _Source) -> Recording:
        from curator_exec_stages._audio.decode import decode

        samples = decode(task.recording.path, self._reader.max_duration_s)
        return attrs.evolve(task.recording, samples=samples, duration_s=len(samples) / SAMPLE_RATE)
