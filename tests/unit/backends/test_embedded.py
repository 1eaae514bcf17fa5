"""What the embedded cluster takes from the machine, and what its workers are told."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from curator_exec_backends._ray import actor

SCRIPT = """
import json, os, ray
from curator_exec import Pipeline, Resources, stage
from curator_exec_backends.ray_actor_pool import RayActorPoolBackend

def look(_):
    return ray.cluster_resources()["CPU"], dict(ray.get_runtime_context().runtime_env)

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
licence = {"licence_group_x": 1}
pipeline = Pipeline("p", [stage(look, resources=Resources(custom=licence))])
print(json.dumps(pipeline.run([0], backend=RayActorPoolBackend(resources=licence)).outputs))
"""
IN_A_JOB = """
import json, os, ray
from curator_exec import Pipeline, Resources, stage
from curator_exec_backends._ray import connection
from curator_exec_backends.ray_actor_pool import RayActorPoolBackend

def look(_):
    return ray.cluster_resources(), os.environ["NEURON_RT_VISIBLE_CORES"]

connection.usable_memory_gb = lambda: 1
cores = {"neuron_cores": 4}
pipeline = Pipeline("p", [stage(look, resources=Resources(custom=cores))])
print(json.dumps(pipeline.run([0], backend=RayActorPoolBackend(resources=cores)).outputs))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("uv"), reason="needs CPU affinity and uv")
def test_under_uv_run_it_uploads_nothing_and_follows_affinity_and_resources(tmp_path, no_cluster_env):
    (tmp_path / "main.py").write_text(SCRIPT)
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "main.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=no_cluster_env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    ((cpus, runtime_env),) = json.loads(done.stdout)
    assert (cpus, runtime_env.keys() & {"working_dir", "py_executable"}) == (1, set())


def test_device_ids_are_in_order(monkeypatch):
    ids = {"GPU": ["10", "2", "9"], "TPU": []}
    context = SimpleNamespace(get_accelerator_ids=lambda: ids, get_node_id=lambda: "n", gcs_address="")
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    monkeypatch.setattr(actor, "_folder", str)
    monkeypatch.setenv("RAY_ADDRESS", "")  # So that it is put back.
    runner = SimpleNamespace(assignment=SimpleNamespace(step=0, run_id="run"))
    assert actor.enter_worker(runner, "w").devices == {"GPU": ("2", "9", "10")}


@pytest.mark.slow
def test_it_keeps_to_a_batch_jobs_memory_and_devices(tmp_path, run_script, no_cluster_env):
    (tmp_path / "main.py").write_text(IN_A_JOB)
    env = no_cluster_env | {"NEURON_RT_VISIBLE_CORES": "4-7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}
    ((total, cores),) = json.loads(run_script(tmp_path / "main.py", env=env))
    assert (total["memory"] + total["object_store_memory"]) / 2**30 == pytest.approx(1, abs=0.01)
    assert (total.get("GPU"), cores) == (None, "4,5,6,7")
