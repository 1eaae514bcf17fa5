"""Starts the Spark session, the Ray head and the worker nodes, and tells this process how to connect."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from curator_exec import BackendError, SpecError
from curator_exec.toolkit import checks
from curator_exec_backends._ray.environment import borrowed_environment, borrowed_signal
from curator_exec_backends.spark._job import worker_nodes
from curator_exec_backends.spark._process import NodeSettings, started_node
from curator_exec_backends.spark._session import has_outside_settings, new_context, running_context
from curator_exec_backends.spark._sizing import TASK_CPUS, TASK_GPUS, Wish, is_on_one_machine, lay_out

_HEAD_S = 120


@contextlib.contextmanager
def ray_on_spark(
    session: Any = None,
    *,
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
    nodes: int | None = None,
    cpus_per_node: int | None = None,
    gpus_per_node: float | None = None,
    memory_gb: float | None = None,
    object_store_memory_gb: float | None = None,
    timeout_s: float = 300,
) -> Iterator[str]:
    """Run a Ray cluster on Spark for the length of the block, and yield its address.

    The head runs beside this process and has no CPUs. Each other node is a Spark task. Inside the block, runs
    and child processes find the cluster by `RAY_ADDRESS`.

    The cluster does not grow, and holds its Spark tasks throughout, so leave room with `nodes` if the block also runs
    Spark jobs. Spark restarts a node that dies. Leaving the block ends the nodes and deletes their folders. On YARN and
    Kubernetes without dynamic allocation, it needs Spark 3.5.1 or later. A `local[N]` master gives tasks no GPUs, so
    use `local-cluster` for those.

    Ray admits only callers that have a random token. That travels inside the Spark task, so turn on Spark's encryption
    where the network is not trusted. Unless the master is local, the driver and the executors must reach each other on
    any port.

    Args:
        session: A SparkSession, which is left running. Default: the one that this process runs, or else a new
            one, which is stopped afterwards.
        master: The master of a new session. Default: Spark's own.
        conf: The settings of a new session.
        nodes: The number of worker nodes. Default: as many as Spark's settings have room for.
        cpus_per_node: Overrides `spark.task.cpus`, which is rounded up if it is a fraction. Without either,
            an executor's nodes divide its cores.
        gpus_per_node: Overrides `spark.task.resource.gpu.amount`. It may be a fraction, up to 0.5.
        memory_gb: The memory that a worker node offers to stages. Default: by its share of the machine's CPUs.
        object_store_memory_gb: The size of each node's object store. Default: by the same share.
        timeout_s: How long to wait for all the worker nodes.

    Raises:
        SpecError: An argument or a Spark setting is wrong.
        CapacityError: Spark cannot give these nodes.
        UnsupportedError: PySpark or Java is missing, or the session is a Spark Connect client.
        BackendError: Spark or Ray failed to start.
    """
    wish = Wish(nodes=nodes, cpus=cpus_per_node, gpus=gpus_per_node)
    _check(wish, master, conf, memory_gb, object_store_memory_gb, timeout_s)
    with contextlib.ExitStack() as exits:
        if (context := running_context(session)) is None:
            context = exits.enter_context(new_context(_settings_for(wish, master, conf or {})))
        elif master or conf:
            raise SpecError("master and conf are for a new Spark session, but one is running: drop them")
        settings = dict(context.getConf().getAll())
        layout = lay_out(wish, settings, context._jvm.java.lang.Runtime.getRuntime().availableProcessors())
        base = NodeSettings(
            host=_head_host(settings),
            token=secrets.token_hex(32),
            splits_gpus=bool(layout.gpus % 1),
            store_gb=object_store_memory_gb,
        )
        head, address = exits.enter_context(started_node(base, "", _HEAD_S))
        worker = attrs.evolve(base, address=address, cpus=layout.cpus, gpus=layout.gpus, memory_gb=memory_gb)
        exits.enter_context(worker_nodes(context, head, layout, worker, timeout_s))
        exits.enter_context(_admitted(address, base))
        yield address


def _check(wish: Wish, master: Any, conf: Any, memory_gb: Any, store_gb: Any, timeout_s: Any) -> None:
    problems = wish.problems() + checks.problems(
        {
            "memory_gb": memory_gb,
            "object_store_memory_gb": store_gb,
            "timeout_s": timeout_s,
            "master": master,
        },
        {
            "memory_gb": checks.optional(checks.number(0.01)),
            "object_store_memory_gb": checks.optional(checks.number(0.08)),
            "timeout_s": checks.number(1),
            "master": checks.optional(
                checks.Rule(checks.TEXT.test, "a master such as local[4], yarn or spark://HOST:PORT")
            ),
        },
    )
    if conf is not None and not (isinstance(conf, Mapping) and all(map(_is_setting, conf.items()))):
        problems.append(
            'conf: give values to settings by their full names, as in {"spark.executor.cores": "4"}'
        )
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        problems.append("this process is connected to another Ray cluster: call ray.shutdown() first")
    if problems:
        raise SpecError(*problems)


def _is_setting(entry: tuple[Any, Any]) -> bool:
    return str(entry[0]).startswith("spark.") and isinstance(entry[1], str | int | float | os.PathLike)


def _settings_for(wish: Wish, master: str | None, conf: Mapping[str, Any]) -> dict[str, str]:
    """The settings of a new session. What they show to be impossible is refused before Java starts."""
    overridden = [key for key, value in ((TASK_CPUS, wish.cpus), (TASK_GPUS, wish.gpus)) if value is not None]
    settings = {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in conf.items()
        if key not in overridden
    }
    if master:
        settings["spark.master"] = master.strip()
    if not has_outside_settings():
        settings.setdefault("spark.master", "local[*]")
        lay_out(wish, settings, os.cpu_count() or 1)
    return settings


def _head_host(settings: Mapping[str, str]) -> str:
    """The address at which executors reach the driver's machine."""
    if is_on_one_machine(settings["spark.master"]):
        return "127.0.0.1"
    host = settings["spark.driver.host"].strip("[]")
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])  # IPv4 first.
    except OSError as error:
        raise BackendError(f"spark.driver.host={host!r} has no address: {error}") from None


@contextlib.contextmanager
def _admitted(address: str, head: NodeSettings) -> Iterator[None]:
    """Lets this process and its children connect. A connection that is left open is closed."""
    variables = {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": head.token}
    with contextlib.ExitStack() as exits:
        with borrowed_environment():
            import ray

            from curator_exec_backends._ray.internals import forget_token, on_loopback
        if head.on_loopback:
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            exits.enter_context(on_loopback())
        exits.callback(forget_token)
        exits.enter_context(borrowed_environment(**variables))
        forget_token()
        exits.enter_context(borrowed_signal(signal.SIGTERM))
        exits.callback(ray.shutdown)
        yield
