"""Nodes that lack what a run needs."""

import shutil
from pathlib import Path

import pytest
from host_loss import JOB, write_rows

import curator_exec
from curator_exec._planning.registry import find_backend


def copy_job(source, target):
    return f"stages: [{{type: JsonlReader, path: {source}}}, {{type: JsonlWriter, path: {target}}}]"


def test_each_engine_refuses_a_node_that_lacks_the_input_or_the_output(network, head, worker):
    write_rows(head.disk / "raw", 3)
    write_rows(network.shared / "raw", 3)
    head.write("input.yaml", copy_job("raw", network.shared / "clean"))
    head.write("output.yaml", copy_job(network.shared / "raw", "clean"))
    for backend in (
        name for name in ("ray_data", "ray_actor_pool", "xenna") if not find_backend(name).missing()
    ):
        for file, problem in (("input", "cannot read"), ("output", "cannot write into")):
            job = head.start(f"curator-exec run {file}.yaml --address auto --backend {backend}")
            assert job.wait() == 1
            assert f"the node worker {problem}" in job.output
    assert not list(network.root.rglob("clean/**/*.jsonl"))


@pytest.mark.usefixtures("worker")
def test_a_node_that_joins_with_another_curator_exec_does_no_work(network, head):
    late = network.add("late", PYTHONPATH=str(network.home / "other"))
    other = shutil.copytree(Path(curator_exec.__file__).parent, late.disk / "other" / "curator_exec")
    with open(other / "__init__.py", "a") as source:
        source.write("# Another release.\n")
    write_rows(network.shared / "raw", 40)
    head.write("loss.py", JOB)
    job = head.start(f"python loss.py {network.shared} ray_actor_pool call")
    job.until((network.shared / "worker.busy").exists)
    late.start_ray(head)
    assert job.wait() == 1
    assert "the node late has another curator-exec" in job.output
    assert not (network.shared / "late.busy").exists()
