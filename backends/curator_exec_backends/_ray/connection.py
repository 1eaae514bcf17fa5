"""The process's connection to Ray. Runs that overlap share it, and the last to end undoes it."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from curator_exec import BackendError, SpecError, UnsupportedError
from curator_exec.toolkit import listed_devices, usable_memory_gb
from curator_exec_backends._ray import internals
from curator_exec_backends._ray.environment import borrowed_environment, borrowed_signal

_REACH_S = 5
_STORE_SHARE, _SMALLEST_STORE = 0.3, 80 * 2**20  # As in Ray.


class _Shared:
    lock = threading.RLock()
    users = 0
    embedded = False
    exits = contextlib.ExitStack()


@contextlib.contextmanager
def connect(address: str | None, embedded: Mapping[str, Any], *, verbose: bool) -> Iterator[bool]:
    """Use the caller's connection, `address`, `RAY_ADDRESS` or else a new cluster. Yields whether it is ours."""
    with _Shared.lock:
        if ray.is_initialized():
            _check_same(address)
        if not _Shared.users:
            with contextlib.ExitStack() as exits:
                if not verbose:
                    exits.enter_context(_quiet())
                address = address or os.environ.get("RAY_ADDRESS") or "local"
                _Shared.embedded = address == "local" and not ray.is_initialized()
                if not ray.is_initialized():
                    _init(address, embedded, verbose, exits)
                _Shared.exits = exits.pop_all()
        _Shared.users += 1
    try:
        yield _Shared.embedded
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.exits.close()


def _init(address: str, embedded: Mapping[str, Any], verbose: bool, exits: contextlib.ExitStack) -> None:
    options: dict[str, Any] = {"log_to_driver": verbose, "configure_logging": False}
    if address == "local":
        exits.callback(internals.forget_token)
        start = internals.private_start()
        options |= {**embedded, **_memory(embedded["object_store_memory"]), "include_dashboard": False}
    else:
        _check_reachable(address)
        _check_on_a_node(address)
        start = borrowed_environment()
    exits.callback(_shutdown)
    try:
        with start, borrowed_signal(signal.SIGTERM), contextlib.ExitStack() as changes:
            # Without this, older releases warn. The workers hide devices themselves.
            os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
            if address == "local" and (cores := listed_devices("neuron_cores")):  # Ray cannot read "4-7".
                changes.enter_context(borrowed_environment(NEURON_RT_VISIBLE_CORES=",".join(cores)))
            changes.enter_context(internals.without_upload())
            if not verbose:
                changes.enter_context(internals.without_log_monitor())
                changes.enter_context(internals.with_quiet_core())
            ray.init(address, **options)
    except Exception as error:
        what = "start an embedded Ray" if address == "local" else f"connect to Ray at {address}"
        raise BackendError(f"could not {what}: {error}") from error


def _memory(object_store: int | None) -> dict[str, int]:
    """Ray sees only the limit of the outermost cgroup, and a batch system sets a job's on one further in."""
    usable = int(usable_memory_gb() * 2**30)
    if usable >= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        return {}
    share = min(_STORE_SHARE * usable, 0.9 * shutil.disk_usage("/dev/shm").free)
    return internals.memory_options(usable, object_store or max(int(share), _SMALLEST_STORE))


def _shutdown() -> None:
    with borrowed_environment():
        ray.shutdown()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("ray", "ray.data"))}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with internals.without_death_reports():
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying a wrong address for minutes."""
    if "://" in address:
        raise UnsupportedError(
            f"address={address!r}: the driver must run inside the cluster. Give the head's HOST:PORT, "
            "or submit the script with `ray job submit`"
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise SpecError(f'address={address!r}: use "HOST:PORT", "auto" or "local"')
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_S).close()
    except OSError as error:
        raise BackendError(f"no Ray cluster answers at {address}: {error}") from None


def _check_on_a_node(address: str) -> None:
    """Ray itself would look for one for minutes."""
    if not internals.is_on_a_node():
        head = "HEAD:6379" if address == "auto" else address
        raise BackendError(
            f"address={address!r}, but this machine is no node of a Ray cluster, and the driver must run on one. "
            f"Submit the job with `ray job submit`, or join first with `ray start --address={head} --num-cpus=0`"
        )


def _check_same(address: str | None) -> None:
    if ray.util.client.ray.is_connected():
        raise UnsupportedError("this process uses Ray Client. Run the driver inside the cluster instead")
    current = ray.get_runtime_context().gcs_address
    # One head goes by several host names, so only the port can be compared.
    if address not in (None, "auto") and str(address).rpartition(":")[2] != current.rpartition(":")[2]:
        raise SpecError(f"address={address!r}, but this process is connected to Ray at {current}: drop one")
