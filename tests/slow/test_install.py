"""The package works when installed outside the checkout."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from curator_exec._planning.registry import find_backend

ROOT = Path(__file__).parents[2]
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


def test_an_install_runs_the_job(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "install", *OFFLINE, "--target", tmp_path / "site", ROOT], check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "out" / "a.jsonl").read_text() == '{"text": "one two"}\n'


def brought_by(requirement, found):
    """Add to `found` each distribution, with its extra, that installing `requirement` brings."""
    for extra in ("", *requirement.extras):
        if (key := (canonicalize_name(requirement.name), extra)) not in found:
            found.add(key)
            for needed in map(Requirement, metadata.requires(requirement.name) or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    brought_by(needed, found)
    return found


@pytest.mark.parametrize(("backend", "extra"), [("ray_data", ""), ("xenna", "[xenna]")])
def test_an_engine_imports_with_only_its_declared_dependencies(backend, extra):
    if missing := find_backend(backend).missing():
        pytest.skip(missing)
    declared = {name for name, _ in brought_by(Requirement(f"curator-exec{extra}"), set())}
    declared |= {"psutil", "colorama"}  # Ray carries its own copies.
    declared.add("ipython")  # Ray takes its name in sys.modules to mean that a notebook is running.
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not declared & set(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]
    assert "pytest" in hidden
    code = f"""
import sys
sys.modules.update(dict.fromkeys({hidden}))
from curator_exec._planning.registry import find_backend
find_backend({backend!r})._scheduler.load()
import curator_exec_backends._ray.engine
"""
    subprocess.run([sys.executable, "-c", code], check=True)
