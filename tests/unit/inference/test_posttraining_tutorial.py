"""tutorials/posttraining keeps each release's best summary, and a killed run pays again only for what was in flight."""

import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from curator_exec._cli.main import main

TUTORIALS = Path(__file__).parents[3] / "tutorials"
RUN = ["run", "tutorials/posttraining/pipeline.yaml", "-q", "--backend=local"]


@pytest.mark.slow
def test_a_killed_run_ends_as_a_dataset_of_the_best_answers(server, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    Path("tutorials").symlink_to(TUTORIALS)
    Path("data/press").mkdir(parents=True)
    members = [{"party": "A", "state": "OH"}, {"party": "B", "state": "ME"}]
    rows = ({"url": f"u{n}", "member": members[n % 2], "text": f"release{n} " * 100} for n in range(14))
    Path("data/press/a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    requests = itertools.count(1)

    def answer(prompt, times_seen):
        if next(requests) == 30:
            killed.kill()
        release = int(re.search(r"release(\d+)", prompt)[1])
        if judged := re.search(
            r"summary(\d)", prompt
        ):  # Each release has another best, and the first no good one.
            return json.dumps({"score": 5 if release and int(judged[1]) == release % 4 else 2})
        choices = [{"message": {"content": f"summary{k}"}, "finish_reason": "stop"} for k in range(4)]
        return {"raw": json.dumps({"choices": choices}).encode()}

    server.answer = answer
    killed = subprocess.Popen([sys.executable, "-m", "curator_exec", *RUN])
    assert killed.wait() == -signal.SIGKILL
    assert main(RUN) == 0

    assert len(set(server.prompts)) == 10 + 40
    assert len(server.prompts) <= 10 + 40 + 4
    splits = datasets.load_dataset("./summaries", cache_dir="cache")
    assert set(splits) == {"train", "test"}
    found = {
        row["url"]: (row["region"], row["messages"][1]["content"])
        for split in splits.values()
        for row in split
    }
    assert found == {f"u{n}": (["Midwest", "Northeast"][n % 2], f"summary{n % 4}") for n in range(1, 10)}
