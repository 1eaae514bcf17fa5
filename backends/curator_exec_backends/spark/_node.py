"""The program that is one Ray node. It builds the node from Ray's private parts.

It reads its settings as a line of JSON and answers with its address. It answers each further empty line with the
number of worker nodes. When its input ends, as it also does if the parent is killed, it cleans up and exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from ray._common.utils import get_system_memory
from ray._private import accelerators, ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.utils import get_num_cpus, psutil  # Ray brings its own psutil.

from curator_exec_backends._ray.internals import private, private_start
from curator_exec_backends.spark._process import NodeSettings
from curator_exec_backends.spark._sizing import default_memory

_ROLL = b"curator_exec_spark"  # A worker node is listed here until it has cleaned up.
_RPC_S = 10


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the node was told to end"))
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    settings = NodeSettings(**json.loads(sys.stdin.readline()))
    with _running(settings) as node:
        print(node.gcs_address, file=answers)
        while not (dead := node.dead_processes()):
            if select.select([sys.stdin], [], [], 1)[0]:
                if sys.stdin.readline() != "\n":
                    return
                print(len(node.get_gcs_client().internal_kv_keys(b"", _ROLL, _RPC_S)), file=answers)
        sys.exit(f"Ray's {dead[0][0]} ended")


@contextlib.contextmanager
def _running(settings: NodeSettings) -> Iterator[Any]:
    with contextlib.ExitStack() as exits:
        last = exits.enter_context(contextlib.ExitStack())
        # Not TMPDIR: on YARN it is too long a path for Ray's sockets.
        folder = tempfile.mkdtemp(prefix="ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
        exits.callback(shutil.rmtree, folder, ignore_errors=True)
        exits.enter_context(private_start(settings.token))
        parameters = _parameters(settings, folder)
        if not settings.on_loopback:
            private(services, "node_ip_address_from_perspective")
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
            ray_constants.ENABLE_RAY_CLUSTER = True
            # Ray would take the address on the route to the internet, which need not lead to the head.
            services.node_ip_address_from_perspective = lambda *_: parameters.node_ip_address
        if settings.gpus % 1:
            _advertise(settings.gpus)
        node = Node.__new__(Node)  # So that a start that fails halfway is undone too.
        exits.callback(_kill, node)
        node.__init__(parameters, head=settings.is_head, shutdown_at_exit=False)
        if not settings.is_head:
            client, key = node.get_gcs_client(), node.node_id.encode()
            client.internal_kv_put(key, b"", True, _ROLL, _RPC_S)
            last.callback(_sign_off, client, key)
        yield node


def _kill(node: Any) -> None:
    if getattr(node, "all_processes", None):
        node.kill_all_processes(check_alive=False, allow_graceful=True)
    # The raylet's agents outlive it if it ends while they start. This process leads a session of its own.
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError):
            if os.getsid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)


def _sign_off(client: Any, key: bytes) -> None:
    with contextlib.suppress(Exception):  # The head may have gone first.
        client.internal_kv_del(key, False, _ROLL, 2)


def _parameters(settings: NodeSettings, folder: str) -> Any:
    total = get_system_memory()
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else total
    memory, store = default_memory(settings.cpus, max(1, get_num_cpus()), total, shared)
    # As a plain quantity, a GPU can be a fraction. Each node then has one device, so none needs telling apart.
    config = {"predefined_unit_instance_resources": ""} if settings.splits_gpus else {}
    return RayParams(
        gcs_address=None if settings.is_head else settings.address,
        node_ip_address=settings.host if settings.is_head else _address_towards(settings.host),
        num_cpus=settings.cpus,
        num_gpus=1 if settings.gpus % 1 else int(settings.gpus),
        # Spark gave no other accelerator, so Ray must detect none.
        resources={name: 0 for name in accelerators.get_all_accelerator_resource_names() if name != "GPU"},
        memory=int(settings.memory_gb * 2**30) if settings.memory_gb else memory,
        object_store_memory=int(settings.store_gb * 2**30) if settings.store_gb else store,
        temp_dir=folder,
        include_dashboard=False,
        # Nodes may share a machine, so every port is left to the system.
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        _system_config=config if settings.is_head else {},
    )


def _advertise(gpus: float) -> None:
    """Ray's Python side admits whole amounts only. The raylet takes any."""
    whole = ResourceAndLabelSpec.to_resource_dict
    ResourceAndLabelSpec.to_resource_dict = lambda self: {**whole(self), "GPU": gpus}


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


if __name__ == "__main__":
    main()
