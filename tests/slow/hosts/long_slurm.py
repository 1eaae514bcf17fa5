"""The scripts in tutorials/slurm, on real Slurm with two machines."""

import os
import shutil
from pathlib import Path

import pytest
from host_loss import numbers_in, write_rows
from network import eventually

SCRIPTS = Path(__file__).parents[3] / "tutorials" / "slurm"
PIPELINE = """
import os, pathlib, socket, time
from curator_exec import Pipeline, stage
from curator_exec_stages import JsonlReader, JsonlWriter

@stage
def note(batch):
    (n,), job = (row["n"] for row in batch.to_pylist()), os.environ["SLURM_JOB_ID"]
    pathlib.Path(f"{job} {socket.gethostname()} {n}.seen").touch()
    while n >= 20 and job == "1" and "SLURM_ARRAY_JOB_ID" not in os.environ:  # Until the time limit.
        time.sleep(0.2)
    time.sleep(0.3)
    return batch

pipeline = Pipeline("slurm", [JsonlReader("raw"), note, JsonlWriter("clean")])
"""


@pytest.fixture
def login(network):
    """The first of two machines, on which jobs are submitted."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if not all(shutil.which(name, path=network.env["PATH"]) for name in programs):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    home, etc = network.home, network.shared / "etc"
    etc.mkdir()
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "one",
        "AuthInfo": f"socket={home}/munge",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        **{name: home / name for name in ("StateSaveLocation", "SlurmdSpoolDir")},
        **{
            f"Slurm{daemon}{kind}File": home / f"{daemon}.{kind}"
            for daemon in ("ctld", "d")
            for kind in ("Pid", "Log")
        },
        "NodeName": "one,two CPUs=2 RealMemory=4000",
        "PartitionName": "main Nodes=ALL Default=YES",
    }
    (etc / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Version 2 would look for systemd.
    (etc / "key").touch(0o600)
    (etc / "key").write_bytes(os.urandom(32))
    one, two = (network.add(name, SLURM_CONF=str(etc / "slurm.conf")) for name in ("one", "two"))
    files = " ".join(f"--{kind}-file={home}/munge.{kind}" for kind in ("pid", "log", "seed"))
    for host, daemons in ((one, "slurmctld; slurmd"), (two, "slurmd")):
        host.sh(f"munged --force --key-file={etc}/key --socket={home}/munge {files}; {daemons}")
    eventually(lambda: one.sh("sinfo --noheader --format='%D %T'").split() == ["2", "idle"])
    write_rows(network.shared / "raw", 30)
    (network.shared / "job.py").write_text(PIPELINE)
    return one


def submit(network, login, script):
    return login.start(f"cd {network.shared}; sbatch --wait {SCRIPTS / script} job.py --checkpoint-dir state")


def logs(network):
    return "\n".join(file.read_text() for file in sorted(network.shared.glob("slurm-*.out")))


def seen(network, job="*"):
    """The job, the host and the row of each call."""
    return [file.stem.split() for file in network.shared.glob(f"{job} *.seen")]


def test_a_ray_cluster_in_an_allocation_resumes_after_the_time_limit(network, login):
    first = submit(network, login, "cluster.sbatch")
    eventually(lambda: len(seen(network)) > 20 or first.process.poll() is not None, 400)
    assert {host for _, host, _ in seen(network)} == {"one", "two"}, logs(network)
    login.sh("scontrol update JobId=1 TimeLimit=1")
    eventually(lambda: not login.sh("squeue --noheader"), 240)
    assert "DUE TO TIME LIMIT" in logs(network)

    assert submit(network, login, "cluster.sbatch").wait(400) == 0, logs(network)
    assert numbers_in(network.shared / "clean") == list(range(30))
    assert 10 <= len(seen(network, job=2)) < 30
    eventually(lambda: ":6379" not in login.sh("ss -ltn"), 30)


def test_an_array_does_each_row_once(network, login):
    assert submit(network, login, "array.sbatch").wait() == 0, logs(network)
    assert numbers_in(network.shared / "clean") == list(range(30))
    jobs, hosts, _ = zip(*seen(network), strict=True)
    assert (len(jobs), len(set(jobs)), set(hosts)) == (30, 3, {"one", "two"})
