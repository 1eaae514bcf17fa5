"""What this process may use of the machine that it runs on."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

DEVICE_VARIABLES = {
    "GPU": "CUDA_VISIBLE_DEVICES",
    "neuron_cores": "NEURON_RT_VISIBLE_CORES",
    "HPU": "HABANA_VISIBLE_MODULES",
    "TPU": "TPU_VISIBLE_CHIPS",
}
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"),
)


def thread_variables(cpus: float) -> dict[str, str]:
    """The environment variables that hold numerical libraries to a thread for each whole CPU."""
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, math.floor(cpus))))


def usable_cpus(root: str = "/") -> int:
    """The CPUs in this process's affinity mask, or as many as its cgroups allow if that is fewer."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    limits = _cgroup_limits(Path(root), "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max")
    return max(
        1, math.floor(min([len(os.sched_getaffinity(0)), *(quota / period for quota, period in limits)]))
    )


def usable_memory_gb(root: str = "/") -> float:
    """The machine's RAM, or as much as this process's cgroups allow if that is less."""
    limits = _cgroup_limits(Path(root), "memory", ("memory.limit_in_bytes",), "memory.max")
    return (
        min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])
        / 2**30
    )


def peak_memory() -> int:
    """The most RAM that this process has held, in bytes."""
    with contextlib.suppress(OSError, IndexError):  # On Linux, getrusage would report the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cgroup_limits(root: Path, controller: str, v1_files: Sequence[str], v2_file: str) -> Iterator[list[int]]:
    """The limit of each cgroup from the process's own up to the top, in either version of the interface."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):
            continue
        files = v1_files if controllers else (v2_file,)
        own = PurePosixPath(path).relative_to("/")
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                numbers = list(map(int, " ".join((folder / name).read_text() for name in files).split()))
                if numbers[0] > 0:
                    yield numbers


def listed_devices(resource_name: str) -> list[str]:
    """The ids in the variable that names this process's devices of one kind. It may hold ranges, as in "0,4-7"."""
    ids: list[str] = []
    for entry in filter(None, os.environ.get(DEVICE_VARIABLES[resource_name], "").split(",")):
        first, _, last = entry.strip().partition("-")
        is_range = first.isdigit() and last.isdigit()
        ids += map(str, range(int(first), int(last) + 1)) if is_range else [entry.strip()]
    return ids


def gpu_ids() -> list[str]:
    """The NVIDIA devices that this process may use, as CUDA_VISIBLE_DEVICES names them. A MIG slice is one."""
    import re
    import subprocess

    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that names no device. Slurm writes "NoDevFiles" for a job without GPUs.
        return list(
            itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, map(str.strip, visible.split(",")))
        )
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, check=True, timeout=30, text=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = re.findall(r"^GPU (\d+):.*((?:\n\s+MIG.*)*)", listed, re.M)
    return [
        device for index, slices in gpus for device in re.findall(r"UUID: (MIG-[^)]+)", slices) or [index]
    ]


def gpu_memory_gb() -> list[float]:
    """The memory of each NVIDIA GPU. One that is split by MIG counts as its slices. Empty if none is known."""
    import subprocess
    from xml.etree import ElementTree

    try:
        report = subprocess.run(
            ["nvidia-smi", "-q", "-x"], capture_output=True, check=True, timeout=30
        ).stdout
        devices = (
            device
            for gpu in ElementTree.fromstring(report).findall("gpu")
            for device in gpu.findall("mig_devices/mig_device") or [gpu]
        )
        return [float(d.findtext("fb_memory_usage/total", "").removesuffix("MiB")) / 1024 for d in devices]
    except (OSError, subprocess.SubprocessError, ElementTree.ParseError, ValueError):
        return []
