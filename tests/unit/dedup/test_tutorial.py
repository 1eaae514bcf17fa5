"""tutorials/text_curation, run by its command."""

import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from curator_exec._cli.main import main

pytestmark = pytest.mark.slow
TUTORIAL = Path(__file__).parents[3] / "tutorials" / "text_curation"


@pytest.fixture
def curate(kit, tmp_path, monkeypatch):
    def run(backend, source, *settings):
        """The dataset's rows, and the record of duplicates."""
        folder = tmp_path / backend
        folder.mkdir()
        monkeypatch.chdir(folder)
        changes = [f"--set={setting}" for setting in (f"JsonlReader.path={source}", *settings)]
        assert main(["run", str(TUTORIAL / "pipeline.yaml"), "--backend", backend, *changes]) == 0
        return pq.read_table(folder / "curated").to_pylist(), kit.read(folder / "curated-duplicates.jsonl")

    return run


def test_the_tuning_loop_prints_what_the_tutorial_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURATOR_EXEC_BACKEND", "local")
    (tmp_path / "tutorials").symlink_to(TUTORIAL.parent)
    section = (TUTORIAL / "README.md").read_text().partition("## Tune it")[2].partition("\n## ")[0]
    for command in re.findall(r"^curator-exec (.*)", section, re.M):
        assert main(command.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for line in "".join(re.findall(r"```text\n(.*?)```", section, re.S)).splitlines():
        assert all(" ".join(part.split()) in printed for part in line.split("..."))
    dropped = [
        json.loads(line) for file in Path("dropped").glob("*.jsonl") for line in file.read_text().splitlines()
    ]
    assert len(dropped) == 13 - 6
    assert "crawl-1.jsonl, line 1" in next(
        row["drop_value"] for row in dropped if row["id"] == "bread-mirror"
    )


def test_the_sample_ends_as_the_tutorial_says(curate):
    rows, record = curate("local", TUTORIAL / "sample")
    texts = {row["id"]: row["text"] for row in rows}
    assert list(texts) == ["bread", "tides", "bicycle", "garden", "cafe", "bees"]
    assert [row["url"] for row in rows] == [f"https://example.org/{name}" for name in texts]
    assert texts["cafe"].startswith("The café at")
    assert texts["bees"].startswith("A colony")
    assert "write to <EMAIL> or call <PHONE> before" in texts["garden"]
    assert {r["removed_id"]: r["kept_id"] for r in record} == {
        "bread-mirror": "bread",
        "tides-reprint": "tides",
    }


def test_every_engine_gives_the_same_rows_from_smaller_batches(curate, engine):
    rows, record = curate(engine, TUTORIAL / "sample", "JsonlReader.batch_bytes=1500")
    assert (len(rows), len(record)) == (6, 2)
    assert (rows, record) == curate("local", TUTORIAL / "sample")


def test_real_press_releases_come_through_with_their_other_fields(curate, kit, shared_data):
    source = shared_data / "text" / "congress-press" / "2013-01.jsonl"
    rows, record = curate("local", source)
    raw = {row["url"]: row for row in kit.read(source)}
    assert len(raw) / 2 < len(rows) < len(raw) - len(record) < len(raw)
    assert all({**row, "text": None} == {**raw[row["url"]], "text": None} for row in rows)
    assert len({row["text"] for row in rows}) == len(rows)
