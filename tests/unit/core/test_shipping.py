"""Workers run the driver's copy of the user's code, or fail. One folder is swapped for another, as a node would have it."""

import shutil
import subprocess
import sys

import pytest

DRIVER = """
import pickle, sys, steps
from curator_exec._worker.shipping import LocalCode
sys.stdout.buffer.write(pickle.dumps(LocalCode.gather()))
"""
WORKER = """
import importlib, pickle, sys
code = pickle.load(sys.stdin.buffer)
sys.path.insert(0, code.cwd)  # As Ray does.
code.install(sys.argv[1])
try:
    print(importlib.import_module(sys.argv[2]).VERSION)
except ImportError as error:
    print(error)
"""
STEPS = """
def late():
    from rules.deep import limits
    import json, plain as p, second.part
    importlib.import_module("named.part")
"""
SHIPPED = ["rules/deep/limits", "plain", "second/part", "named/part"]


def write(folder, names, version):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(f"VERSION = {version!r}")


@pytest.fixture
def project(tmp_path):
    write(folder := tmp_path / "project", [*SHIPPED, "hidden/part"], "new")
    (folder / "steps.py").write_text(STEPS)
    (folder / "main.py").write_text(DRIVER)
    return folder


@pytest.fixture
def on_worker(project, tmp_path):
    code = subprocess.check_output([sys.executable, "-B", project / "main.py"], cwd=project)
    command = [sys.executable, "-B", "-c", WORKER, tmp_path / "run"]
    return lambda name: subprocess.check_output([*command, name], input=code, cwd="/").decode().strip()


def replace_by_copy(project):
    shutil.copytree(project.rename(project.with_name("drivers")), project)


def test_late_imports_of_packages_without_an_init_file_are_the_drivers(project, on_worker):
    replace_by_copy(project)
    write(project, SHIPPED, "old")
    assert [on_worker(name.replace("/", ".")) for name in SHIPPED] == ["new"] * len(SHIPPED)


def test_a_module_that_was_not_sent_is_taken_only_from_the_drivers_own_folder(project, on_worker):
    assert on_worker("hidden.part") == "new"
    replace_by_copy(project)
    write(project, ["hidden/part", "deleted_since"], "old")
    for name in ("hidden.part", "deleted_since"):
        assert f"is not known to be the driver's copy of {name!r}" in on_worker(name)


def test_an_old_package_does_not_hide_the_drivers(project, on_worker):
    replace_by_copy(project)
    write(project, ["second/__init__", "second/part"], "old")
    assert "is not known to be the driver's copy" in on_worker("second.part")
