"""Turns Spark's settings and the caller's wishes into Ray nodes. It is arithmetic only, and starts nothing."""

from __future__ import annotations

import contextlib
import decimal
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from curator_exec import CapacityError, SpecError
from curator_exec.toolkit import checks

TASK_CPUS = "spark.task.cpus"
TASK_GPUS = "spark.task.resource.gpu.amount"
_EXECUTOR_GPUS = "spark.executor.resource.gpu.amount"
_WORKER_GPUS = "spark.worker.resource.gpu.amount"
_UNIT = 10_000  # Ray counts in ten-thousandths.
_GPU_RULE = "0, a fraction from 0.0001 to 0.5, or a whole number: Spark gives a task no other amount"
_LEAST_STORE = 80 * 2**20
_LEAST_LOCAL_TASK_CPUS = decimal.Decimal("0.1")  # Each task that holds a part of a core is a Python process.


@attrs.frozen(kw_only=True)
class Wish:
    """What the caller asked for. None leaves a value to Spark's settings."""

    nodes: int | None = None
    cpus: int | None = None
    gpus: float | None = None

    def problems(self) -> list[str]:
        count = checks.optional(checks.whole(1))
        gpus = checks.Rule(lambda v: v is None or _is_gpu_amount(v), _GPU_RULE)
        return checks.problems(
            {"nodes": self.nodes, "cpus_per_node": self.cpus, "gpus_per_node": self.gpus},
            {"nodes": count, "cpus_per_node": count, "gpus_per_node": gpus},
        )


@attrs.frozen(kw_only=True)
class Layout:
    """The Ray nodes, and the Spark tasks that hold their resources.

    Attributes:
        tasks_per_node: Above 1 only on a `local` master, whose tasks cannot be resized.
        resize: Whether the tasks need a resource profile of their own.
    """

    nodes: int
    cpus: int
    gpus: float
    tasks_per_node: int = 1
    resize: bool = False

    def __str__(self) -> str:
        return f"{self.nodes} x ({self.cpus} CPU, {self.gpus:g} GPU)"


@attrs.frozen
class _Executors:
    """None stands for what the settings do not tell."""

    count: int | None
    cores: int | None
    gpus: int


def is_on_one_machine(master: str) -> bool:
    return master.startswith("local")


def lay_out(wish: Wish, conf: Mapping[str, str], machine_cores: int) -> Layout:
    """Raises `CapacityError` if the settings show that Spark cannot give it."""
    master = conf["spark.master"]
    gpus = wish.gpus if wish.gpus is not None else _task_gpus(conf)
    gpus = math.floor(round(gpus * _UNIT, 6)) / _UNIT
    threads = re.fullmatch(r"local(?:\[\s*([1-9]\d*|\*)\s*(?:,\s*\d+\s*)?\])?", master)
    if not threads:
        nodes, cpus = _fit(wish, gpus, _executors(conf), conf)
        is_default = wish.gpus is None and conf.get(TASK_CPUS, "1").strip() in (f"{cpus}", f"{cpus}.0")
        return Layout(nodes=nodes, cpus=cpus, gpus=gpus, resize=not is_default)
    if gpus or _task_gpus(conf):
        raise CapacityError(
            f"the master {master} gives tasks no GPUs, and never starts one while {TASK_GPUS} is set. "
            "Use a cluster, or local-cluster[1,CORES,MB] with a GPU discovery script"
        )
    cores = machine_cores if threads[1] == "*" else int(threads[1] or 1)
    step = _task_cpus(conf) or 1
    if step < _LEAST_LOCAL_TASK_CPUS:
        raise SpecError(f"{TASK_CPUS}={conf[TASK_CPUS]!r}: on {master}, use {_LEAST_LOCAL_TASK_CPUS} or more")
    _, cpus = _fit(wish, 0, _Executors(1, cores, 0), conf)
    tasks = math.ceil(cpus / step)
    room = int(cores // step) // tasks
    if (nodes := wish.nodes or room or 1) > room:
        raise CapacityError(
            f"asked for {Layout(nodes=nodes, cpus=cpus, gpus=0)}, but in tasks of {step} CPU the {cores} cores "
            f"of {master} are enough for {room}: ask for fewer or smaller nodes"
        )
    return Layout(nodes=nodes, cpus=cpus, gpus=0, tasks_per_node=tasks)


def _fit(wish: Wish, gpus: float, executors: _Executors, conf: Mapping[str, str]) -> tuple[int, int]:
    """The number of nodes, and the CPUs of each."""
    if gpus > executors.gpus:
        raise CapacityError(
            f"a node needs {gpus:g} GPU, but a Spark executor has {executors.gpus}: "
            f"set {_EXECUTOR_GPUS}, or lower gpus_per_node"
        )
    by_gpus = _shares(executors.gpus, gpus) if gpus else None
    cpus = wish.cpus or math.ceil(_task_cpus(conf) or 0)  # A Ray node has whole CPUs.
    if not cpus:  # Nobody chose, so the nodes of an executor divide its cores.
        sharing = math.ceil(wish.nodes / executors.count) if wish.nodes and executors.count else by_gpus
        cpus = max(1, (executors.cores or 1) // (sharing or 1))
    if executors.cores and cpus > executors.cores:
        raise CapacityError(
            f"a node needs {cpus} CPUs, but a Spark executor has {executors.cores}: "
            "give the executors more cores, or lower cpus_per_node"
        )
    limits = {"cores": executors.cores and executors.cores // cpus, "GPUs": by_gpus}
    known = {name: slots for name, slots in limits.items() if slots}
    if not executors.count or not known:
        if not wish.nodes:
            raise SpecError("Spark's settings do not tell how many nodes it has room for: give `nodes`")
        return wish.nodes, cpus
    scarce = min(known, key=known.__getitem__)
    room = executors.count * known[scarce]
    if wish.nodes and wish.nodes > room:
        raise CapacityError(
            f"asked for {Layout(nodes=wish.nodes, cpus=cpus, gpus=gpus)}, but the {scarce} of Spark's "
            f"{executors.count} executor(s) are enough for {room}: ask for fewer or smaller nodes"
        )
    return wish.nodes or room, cpus


def _shares(devices: int, gpus: float) -> int:
    """How many nodes the devices serve. A fraction cannot span two of them."""
    return devices * (_UNIT // round(gpus * _UNIT)) if gpus < 1 else devices // int(gpus)


def _executors(conf: Mapping[str, str]) -> _Executors:
    master = conf["spark.master"]
    cores, gpus = _whole(conf, "spark.executor.cores"), _whole(conf, _EXECUTOR_GPUS) or 0
    if shape := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\]", master):
        workers, worker_cores, worker_mb = map(int, shape.groups())
        each = {
            "spark.executor.cores": (cores or worker_cores, worker_cores),
            "spark.executor.memory": (_mebibytes(conf, "spark.executor.memory"), worker_mb),
            _EXECUTOR_GPUS: (gpus, _whole(conf, _WORKER_GPUS) or 0),
        }
        for key, (needed, present) in each.items():
            if needed > present or not workers:
                fix = f"set {_WORKER_GPUS}" if key == _EXECUTOR_GPUS else "lower it"
                raise CapacityError(
                    f"no executor can start: {key} is {needed}, but a worker of {master} has {present}: {fix}"
                )
        count = workers * min(present // needed for needed, present in each.values() if needed)
        return _Executors(count, cores or worker_cores, gpus)
    if is_on_one_machine(master):
        raise SpecError(
            f"master={master!r}: use local, local[N], local[*] or local-cluster[WORKERS,CORES,MB]"
        )
    is_standalone = master.startswith("spark://")
    if conf.get("spark.dynamicAllocation.enabled", "").strip().lower() == "true":
        most = _whole(conf, "spark.dynamicAllocation.maxExecutors")
    elif is_standalone:
        total = _whole(conf, "spark.cores.max")
        most = total // cores if total and cores else None
    else:
        most = _whole(conf, "spark.executor.instances")
    return _Executors(most, cores or (None if is_standalone else 1), gpus)


def visible_devices(addresses: Sequence[str], visible: str | None) -> str:
    """CUDA_VISIBLE_DEVICES for a task's GPUs. Where the executor sets that too, numbers are places in its list."""
    listed = [name.strip() for name in (visible or "").split(",") if name.strip()]
    names = [address.strip() for address in addresses]
    if visible is None:
        return ",".join(names)
    if any(name.isdigit() and int(name) >= len(listed) for name in names):
        raise CapacityError(
            f"Spark gave the GPUs {names}, but the executor has CUDA_VISIBLE_DEVICES={visible!r}"
        )
    return ",".join(listed[int(name)] if name.isdigit() else name for name in names)


def default_memory(cpus: int, machine_cores: int, machine_bytes: int, shared_bytes: int) -> tuple[int, int]:
    """A node's memory and object store. Nodes may share a machine, so each gets a part like that of its CPUs."""
    share = min(1.0, max(cpus, 1) / machine_cores)
    store = max(_LEAST_STORE, int(share * min(0.3 * machine_bytes, 0.9 * shared_bytes)))
    return int(share * 0.7 * machine_bytes), store


def _is_gpu_amount(value: Any) -> bool:
    return checks.is_number(value) and (1 / _UNIT <= value <= 0.5 or (value >= 0 and value % 1 == 0))


def _task_gpus(conf: Mapping[str, str]) -> float:
    try:
        if _is_gpu_amount(amount := float(conf.get(TASK_GPUS, "0"))):
            return amount
    except ValueError:
        pass
    raise SpecError(f"{TASK_GPUS}={conf[TASK_GPUS]!r}: use {_GPU_RULE}")


def _task_cpus(conf: Mapping[str, str]) -> decimal.Decimal | None:
    """From Spark 4.3 on, this may be a fraction."""
    if TASK_CPUS not in conf:
        return None
    with contextlib.suppress(decimal.InvalidOperation):
        if 0 < (amount := decimal.Decimal(conf[TASK_CPUS])) < 2**31:
            return amount
    raise SpecError(f"{TASK_CPUS}={conf[TASK_CPUS]!r}: use a number above 0")


def _whole(conf: Mapping[str, str], key: str) -> int | None:
    if key not in conf:
        return None
    if not conf[key].strip().isdecimal():
        raise SpecError(f"{key}={conf[key]!r}: use a whole number")
    return int(conf[key])


def _mebibytes(conf: Mapping[str, str], key: str) -> int:
    if not (size := re.fullmatch(r"(\d+)(?:([kmgt])b?)?", conf.get(key, "1g").strip().lower())):
        raise SpecError(f"{key}={conf[key]!r}: use a size such as 512m or 4g")
    return int(int(size[1]) * 1024 ** ("kmgt".index(size[2] or "m") - 1))
