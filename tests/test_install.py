"""The package works when installed outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check", "--quiet"]
JOB = """
import curator_exec, curator_exec_backends, curator_exec_stages as stages, pathlib
for package in (curator_exec, curator_exec_backends, stages):
    assert pathlib.Path(package.__file__).parents[1] == pathlib.Path("site").absolute()
    assert pathlib.Path(package.__file__).with_name("py.typed").exists()
pathlib.Path("a.jsonl").write_text('{"text": "one two"}\\n{"text": "one"}\\n')
job = [stages.JsonlReader("a.jsonl"), stages.WordCountFilter(min_words=2), stages.JsonlWriter("out")]
curator_exec.Pipeline("p", job).run(backend="local", report="report.html")
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_job(source, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    subprocess.run([*pip, "install", *OFFLINE, "--target", tmp_path / "site", package], check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "out" / "a.jsonl").read_text() == '{"text": "one two"}\n'
