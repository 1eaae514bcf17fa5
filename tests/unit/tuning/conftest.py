import json
from pathlib import Path

import pytest

from curator_exec._cli.main import main


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURATOR_EXEC_BACKEND", "local")


@pytest.fixture
def corpus():
    """Writes files of rows to `raw`, and returns the rows. Row n has n % 7 words, and its id says where it is."""

    def corpus(files=3, rows=20):
        Path("raw").mkdir(exist_ok=True)
        written = []
        for file in range(files):
            own = [
                {"id": f"{file}.{n + 1}", "site": f"s{n % 2}", "text": " ".join([f"w{file}-{n}"] * (n % 7))}
                for n in range(rows)
            ]
            Path(f"raw/{file:03}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
            written += own
        return written

    return corpus


@pytest.fixture
def rows_in():
    def rows_in(folder):
        files = sorted(Path(folder).glob("*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    return rows_in


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        status = main(list(words))
        return status, "".join(capsys.readouterr())

    return command
