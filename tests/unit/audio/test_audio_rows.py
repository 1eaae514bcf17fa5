import io
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline
from curator_exec_stages import (
    AudioReader,
    DiarizationScorer,
    Diarizer,
    FileReader,
    MapRows,
    ParquetWriter,
    Reshard,
    RttmWriter,
    Shuffle,
    WebDatasetReader,
    WebDatasetWriter,
)

soundfile = pytest.importorskip("soundfile")


class ByLoudness(Diarizer):
    def diarize(self, samples):
        for second in range(len(samples) // 16000):
            yield second, second + 1, "near" if samples[second * 16000 :][:16000].std() > 0.3 else "far"


def run(*stages):
    return Pipeline("audio", stages).run(backend="local")


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("[!.]*.*")}


@pytest.fixture(autouse=True)
def _calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("calls/may").mkdir(parents=True)
    for name, levels in {"a.1": [0.8, 0.1], "may/b": [0.1, 0.1, 0.8]}.items():
        wave = np.sin(np.arange(8000 * len(levels)) / 3) * np.repeat(levels, 8000)
        soundfile.write(f"calls/{name}.flac", wave, 8000)
    Path("calls/a.1.rttm").write_text("SPEAKER a.1 1 0 2 <NA> <NA> Ann <NA> <NA>\n")


@pytest.mark.slow
def test_stages_for_rows_between_the_audio_stages_change_no_result():
    pytest.importorskip("pyannote.metrics")
    run(AudioReader("calls"), ByLoudness(), DiarizationScorer("one/scores"), RttmWriter("one/rttm"))
    rows = [MapRows(lambda row: {**row, "n": 1}), Shuffle(), Reshard(rows=2)]
    run(AudioReader("calls"), *rows, ByLoudness(), DiarizationScorer("two/scores"), RttmWriter("two/rttm"))
    assert contents("one") == contents("two")
    assert len(contents("one")) == 5


def test_a_recording_is_a_row_with_its_exact_samples():
    first, _ = run(AudioReader("calls")).outputs
    (row,) = first.to_pylist()
    assert np.array_equal(soundfile.read(io.BytesIO(row["wav"]), dtype="float32")[0], first.samples)
    assert row["reference_turns"] == [{"start": 0, "end": 2, "speaker": "Ann"}]
    assert pickle.loads(pickle.dumps(first)) == first
    assert len(pickle.dumps(first)) < first.samples.nbytes + 2000

    run(AudioReader("calls"), ByLoudness(), ParquetWriter("table"))
    assert [len(turns) for turns in pq.read_table("table")["turns"].to_pylist()] == [2, 3]


def test_audio_goes_through_webdataset_shards():
    run(AudioReader("calls"), ByLoudness(), RttmWriter("direct"))
    run(AudioReader("calls"), WebDatasetWriter("shards"))
    run(WebDatasetReader("shards"), ByLoudness(), RttmWriter("from-shards"))
    assert contents("from-shards") == contents("direct") != {}


def test_broken_audio_in_a_row_costs_that_row():
    Path("calls/broken.flac").write_bytes(b"<html>")
    result = run(FileReader("calls", extensions=".flac", files_per_task=3), ByLoudness())
    (batch,) = result.outputs
    assert batch.column("duration_s") == [2, 3]
    assert batch.column("bytes")[0] == Path("calls/a.1.flac").read_bytes()
    (failure,) = result.failures
    assert "broken.flac, row 1 cannot be read as audio" in failure.error
