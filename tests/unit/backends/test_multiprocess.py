"""What is particular to the multiprocess backend. The conformance suite covers the rest."""

import importlib
import os
import resource
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from curator_exec import BackendError, CapacityError, Pipeline, ProcessingStage, Resources, SpecError, stage
from curator_exec.backend import Cluster, Node
from curator_exec.pool import Pool
from curator_exec.testing._probes import Log, Probe, is_alive, wait_until
from curator_exec_backends.multiprocess import MultiprocessBackend, store
from curator_exec_backends.multiprocess.devices import Devices


def test_devices_are_packed_and_follow_what_the_caller_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,7")
    devices = Devices(Node(id="n", gpus=3))
    taken = [devices.take(str(n), Resources(gpus=share)) for n, share in enumerate([0.5, 2, 0.5, 0])]
    assert taken == [{"GPU": ("5",)}, {"GPU": ("3", "7")}, {"GPU": ("5",)}, {}]
    devices.release("1")
    assert devices.take("4", Resources(gpus=1)) == {"GPU": ("3",)}


def test_only_the_devices_of_a_slurm_job_are_used(monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "4-6,9")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "NoDevFiles")
    (node,) = MultiprocessBackend(resources={"neuron_cores": 4}).own_cluster().nodes
    taken = Devices(node).take("w", Resources(custom={"neuron_cores": 4}))
    assert (node.gpus, taken) == (0, {"neuron_cores": ("4", "5", "6", "9")})


def test_this_machine_has_its_gpus_and_mig_slices(tmp_path, monkeypatch):
    memory = "<fb_memory_usage><total>{} MiB</total></fb_memory_usage>".format
    slices = f"<mig_devices><mig_device>{memory(10240)}</mig_device></mig_devices>"
    report = f"<log><gpu>{memory(81920)}</gpu><gpu>{slices}</gpu></log>"
    listed = "GPU 0: H (UUID: GPU-a)\nGPU 1: H (UUID: GPU-b)\n  MIG 1g.10gb Device 0: (UUID: MIG-c)"
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && echo "{listed}" || echo "{report}"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (node,) = MultiprocessBackend().own_cluster().nodes
    assert (node.gpus, node.gpu_memory_gb) == (2, 10)
    assert Devices(node).take("w", Resources(gpus=2)) == {"GPU": ("0", "MIG-c")}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [(node.gpus, node.gpu_memory_gb) for node in Cluster.this_machine().nodes] == [(1, 80)]


def test_a_payload_goes_to_disk_when_shared_memory_is_small(tmp_path, monkeypatch):
    folders = [str(tmp_path / name) for name in ("memory", "disk")]
    list(map(os.mkdir, folders))
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(64 * 2**20))
    paths = [store.write(folders, store.pack(bytes(size))) for size in (2**20, 20 * 2**20)]
    assert list(map(os.path.dirname, paths)) == folders
    assert store.read(paths[1]) == bytes(20 * 2**20)


def test_bad_options_are_named():
    with pytest.raises(SpecError, match="num_cpus=-1: use a whole number"):
        MultiprocessBackend(num_cpus=-1)


@pytest.mark.slow
def test_workers_see_only_their_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    log, backend = Log(str(tmp_path / "log")), MultiprocessBackend(num_cpus=5, num_gpus=2)
    half = Probe(log, "half").with_(num_workers=3, resources=Resources(gpus=0.5))
    plain = Probe(log, "plain").with_(num_workers=1, env={"FLAVOUR": "mint"}, resources=Resources(cpus=2))
    Pipeline("p", [half, plain]).run(range(3), backend=backend)
    assert log.count("setup", "CUDA_VISIBLE_DEVICES") == {"0": 2, "1": 1, "": 1}
    assert [(e["FLAVOUR"], e["OMP_NUM_THREADS"]) for e in log.of("setup", stage="plain")] == [("mint", "2")]
    with pytest.raises(CapacityError, match="only 4 fit"):
        Pipeline("p", [half.with_(num_workers=5)]).run([1], backend=backend)


@pytest.mark.slow
def test_stages_take_turns_on_one_cpu():
    stages = [stage(lambda n: n + 1) for _ in range(4)]
    result = Pipeline("p", stages).run(range(50), backend=MultiprocessBackend(num_cpus=1), fuse=False)
    assert result.outputs == list(range(4, 54))


@pytest.mark.slow
def test_a_full_disk_is_named():
    def make(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        return bytes(2**21)

    with pytest.raises(BackendError, match="set TMPDIR"):
        Pipeline("p", [stage(make), stage(len)]).run([0], backend="multiprocess", fuse=False)


@pytest.mark.slow
def test_tasks_whose_folder_was_cleared_are_computed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("curator_exec_backends.multiprocess.launcher._SHARED_MEMORY", str(tmp_path))
    log = Log(str(tmp_path / "log"))

    def clear(data):
        if log.first_time("clear"):
            wait_until(lambda: len(log.of("call")) == 4)
            for path in tmp_path.glob("curator-exec-*/*"):
                if path.stat().st_size > 2**20:
                    path.unlink()
        return len(data)

    stages = [Probe(log, action=bytes).with_(num_workers=1), stage(clear, num_workers=1)]
    assert (
        Pipeline("p", stages).run([2**21] * 4, backend=MultiprocessBackend(num_cpus=2)).outputs == [2**21] * 4
    )
    assert len(log.of("call")) > 4


@pytest.mark.slow
def test_a_pool_runs_on_it():
    with Pool(2, backend="multiprocess") as pool:
        assert pool.map(abs, range(-50, 0)) == list(range(50, 0, -1))
        assert pool.apply(os.getpid) != os.getpid()


UNGUARDED = """
import glob, os, subprocess, sys, time
from curator_exec import Pipeline, stage

def hold(data):
    child = subprocess.Popen(["sleep", "600"])
    folders = {os.path.dirname(line.split()[-1]) for line in open("/proc/self/maps") if "/curator-exec-" in line}
    with open("draft", "w") as file:
        print(os.getpid(), os.getppid(), child.pid, "ray" in sys.modules, *folders, file=file)
    os.rename("draft", "seen")
    time.sleep(600)

Pipeline("p", [stage(bytes), stage(hold)]).run([2**20], backend="multiprocess", fuse=False)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_killed_driver_leaves_no_process_and_no_payload(tmp_path):
    (tmp_path / "job.py").write_text(UNGUARDED)
    with subprocess.Popen(
        [sys.executable, "job.py"], cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as driver:
        wait_until(lambda: (tmp_path / "seen").exists() or driver.poll() is not None)
        driver.send_signal(signal.SIGKILL)
    words = (tmp_path / "seen").read_text().split()
    assert words[3] == "False"
    assert words[4:]
    wait_until(lambda: not any(is_alive(int(pid)) for pid in words[:3]), 30)
    assert not any(Path(folder).exists() for folder in words[4:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpus", "env", "preloaded"), [(1, {}, True), (2, {}, False), (1, {"A": "b"}, False)]
)
def test_modules_are_preloaded_for_workers_of_one_thread_and_numpy_is_reseeded(cpus, env, preloaded):
    class Draws(ProcessingStage):
        _preload = ("numpy.random", "no_such_module")

        def process(self, task):
            return "numpy.random" in sys.modules, importlib.import_module("numpy.random").random()

    pipeline = Pipeline("p", [Draws().with_(max_calls=1, env=env, resources=Resources(cpus=cpus))])
    outputs = pipeline.run(range(2), backend=MultiprocessBackend(num_cpus=2)).outputs
    assert [loaded for loaded, _ in outputs] == [preloaded] * 2
    assert outputs[0] != outputs[1]
