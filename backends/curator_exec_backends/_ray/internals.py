"""Every private part of Ray that the adapters use. A name that this release of Ray lacks is an error, and never skipped.

The one exception is the program that is a node on Spark, `spark/_node.py`, which builds a node from Ray's parts.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import re
import secrets
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import ray
from ray.exceptions import RayError

from curator_exec import BackendError
from curator_exec_backends._ray.environment import borrowed_environment, muted

RAY_VERSION = tuple(map(int, ray.__version__.split(".")[:2]))
_RPC_S = 10
_CONSTANTS, _NODE, _WORKER = "ray._private.ray_constants", "ray._private.node:Node", "ray._private.worker"


def private(owner: Any, name: str) -> Any:
    """An attribute of an object, or of the module or class that `owner` names."""
    try:
        return getattr(pkgutil.resolve_name(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        raise BackendError(
            f"Ray {ray.__version__} has no {name} in {owner if isinstance(owner, str) else type(owner).__name__}, "
            "which curator-exec relies on: install the release of Ray that its constraints.txt names"
        ) from error


@contextlib.contextmanager
def _replaced(owner: str, name: str, value: object) -> Iterator[None]:
    before = private(owner, name)
    setattr(pkgutil.resolve_name(owner), name, value)
    try:
        yield
    finally:
        setattr(pkgutil.resolve_name(owner), name, before)


def _do_nothing(*_: object, **__: object) -> None:
    pass


# Starting and connecting


def forget_token() -> None:
    """Make Ray read its settings and its token from the environment again."""
    private("ray._raylet:Config", "initialize")("")
    if RAY_VERSION >= (2, 52):  # Earlier releases have no tokens.
        private("ray._raylet:AuthenticationTokenLoader", "instance")().reset_cache()


def is_on_a_node() -> bool:
    """Whether a Ray node runs on this machine. A driver needs one beside it."""
    return bool(private("ray._private.services", "find_gcs_addresses")())


def memory_options(total: int, object_store: int) -> dict[str, int]:
    """The arguments of `ray.init` for a node that may use `total` bytes, with `object_store` among them."""
    return {"object_store_memory": object_store, "_memory": max(0, total - object_store)}


def on_loopback() -> contextlib.AbstractContextManager[None]:
    """Inside this block, Ray takes this machine's address to be loopback, and looks up no route."""
    return _replaced(_CONSTANTS, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def private_start(token: str | None = None, *, metrics: bool = False) -> Iterator[None]:
    """Nodes started in this block stay on loopback and, where Ray has tokens, admit only callers with `token`.

    The head's API server is left out: it is what probes cloud metadata addresses. So is the autoscaler's
    monitor, which has nothing to do. The token stays in memory, so nothing is written to the user's home.
    Without `metrics` a node gets the agent of a minimal install, which starts sooner and serves nothing.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token or secrets.token_hex(32),
    }
    minimal_agent = _replaced("ray._private.utils", "get_dashboard_dependency_error", ImportError)
    with (
        borrowed_environment(**variables),
        on_loopback(),
        _replaced(_NODE, "start_api_server", _do_nothing),
        _replaced(_NODE, "start_monitor", _do_nothing),
        _replaced(_NODE, "_get_unused_port", _unused_port),  # Older releases try theirs on every interface.
        contextlib.nullcontext() if metrics else minimal_agent,
    ):
        forget_token()
        yield


def _unused_port(_node: object, allocated_ports: Collection[object] | None = None) -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := int(probe.getsockname()[1])) not in (allocated_ports or ()):
                return port


def without_log_monitor() -> contextlib.AbstractContextManager[None]:
    """Leaves out the process that forwards what workers print. Their journals do that already."""
    return _replaced(_NODE, "start_log_monitor", _do_nothing)


def without_upload() -> contextlib.AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the working folder, data and all. The user may still ask for that."""
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    return contextlib.nullcontext() if name in os.environ else _replaced(_CONSTANTS, name, False)


def without_death_reports() -> contextlib.AbstractContextManager[None]:
    """Keeps Ray from printing a report of each worker's death."""
    return _replaced(_WORKER, "print_to_stdstream", _do_nothing)


def with_quiet_core() -> contextlib.AbstractContextManager[None]:
    """Ray's core in the driver prints a needless error for Ray Data's actors. The cluster keeps its own logs."""
    connect: Callable[..., Any] = private(_WORKER, "connect")

    def quietly(*args: Any, **kwargs: Any) -> Any:
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        with borrowed_environment(RAY_BACKEND_LOG_LEVEL=level), muted(1), muted(2):  # It announces the level.
            return connect(*args, **kwargs)

    return _replaced(_WORKER, "connect", quietly)


# Questions that Ray has no public way to ask


def session_folder() -> str:
    """The folder of Ray's session on this node."""
    return str(private(private(_WORKER, "global_worker").node, "get_session_dir_path")())


def free_resources() -> Mapping[str, Mapping[str, float]]:
    """What each node has left, by its id."""
    free: Mapping[str, Mapping[str, float]] = private("ray._private.state", "available_resources_per_node")()
    return free


def cluster_status() -> Any:
    """What version 2 of the autoscaler knows."""
    reply = private("ray.core.generated.autoscaler_pb2", "GetClusterStatusReply")()
    reply.ParseFromString(private(_gcs(), "get_cluster_status")(timeout_s=_RPC_S))
    return reply


def autoscaler_version() -> int | None:
    """None on a static cluster, whose monitor reports too, but knows no instances and no named node types."""
    with contextlib.suppress(RayError):
        key = private(_CONSTANTS, "DEBUG_AUTOSCALING_STATUS").encode()
        if record := _gcs().internal_kv_get(key, None, timeout=_RPC_S):
            types = json.loads(record).get("autoscaler_report", {}).get("active_nodes", ())
            return 1 if any(not re.fullmatch("node_[0-9a-f]{56}", name) for name in types) else None
        status = cluster_status()
        has_reported = status.autoscaling_state.last_seen_cluster_resource_state_version
        if has_reported and any(node.instance_id for node in status.cluster_resource_state.node_states):
            return 2
    return None


def infeasible_groups() -> set[str]:
    """The ids of the placement groups that version 2 cannot grant. It has the last word once no node is due."""
    with contextlib.suppress(RayError):
        state = cluster_status().autoscaling_state
        if not state.pending_instances and not state.pending_instance_requests:
            return {gang.details.partition(":")[0] for gang in state.infeasible_gang_resource_requests}
    return set()


def _gcs() -> Any:
    return private("ray.experimental.internal_kv", "internal_kv_get_gcs_client")()


# Ray Data


def tune_dataset(context: Any, *, may_shrink: bool) -> None:
    """Change the settings of one dataset's `DataContext`, whose fields differ from release to release."""
    settings: dict[str, object] = {
        "target_max_block_size": 1,  # Each bundle is a block of its own, and leaves at once.
        # The driver bounds what is under way. Ray Data's own bounds count on the feed's end to unblock them.
        "op_resource_reservation_enabled": False,
        "downstream_capacity_backpressure_ratio": None,
        # How far a task may be ahead of the executor. With the default of 2, a feed carries ten bundles a second.
        "_max_num_blocks_in_streaming_gen_buffer": 16,
        "max_errored_blocks": 0,
        "actor_task_retry_on_errors": False,
        "wait_for_min_actors_s": -1,
        "memory_usage_poll_interval_s": None,
        "enable_progress_bars": False,
        "enable_operator_progress_bars": False,
        "print_on_execution_start": False,
        "enable_auto_log_stats": False,
    }
    if RAY_VERSION < (2, 55):
        # Without it, Ray Data kills the actors that a pool lets go of. With it, their stop waits for a call.
        settings["_enable_actor_pool_on_exit_hook"] = may_shrink
    if RAY_VERSION >= (2, 56):
        settings["retried_map_errors"] = False
    if RAY_VERSION >= (2, 58):
        settings["execution_no_progress_timeout_s"] = -1  # A slow call, or a quiet input, is no fault.
    for name, value in settings.items():
        private(context, name)
        setattr(context, name, value)
