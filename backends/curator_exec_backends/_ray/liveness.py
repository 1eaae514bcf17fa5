"""Notices within about ten seconds that a host has vanished without closing its connections. Ray needs a minute.

A thread opens connections to the port of each node's raylet. The host's kernel accepts them however busy the node
is. Misses are counted, and not timed, so that a process that was itself suspended blames nobody.
"""

from __future__ import annotations

import contextlib
import itertools
import selectors
import socket
import threading
import time
from collections.abc import Collection, Iterator, Sequence

import attrs
import ray

from curator_exec_backends._ray.translate import NODE_LABEL, ActorOptions

LOOK_S = 1.0
"""How often a process that waits for a node should ask whether it is silent."""

_ROUND_S = 2.0
_MOST_MISSES = 5
_AT_ONCE = 256  # Open sockets.
_INTEREST_S = 15.0  # A node that nobody has asked about for this long is left alone.


@attrs.define(eq=False)
class _Host:
    address: tuple[str, int]
    asked_at: float = 0
    misses: int = 0


class _Watch:
    lock = threading.Lock()
    hosts: dict[str, _Host | None] = {}  # By node id. None is for a node on this process's own host.
    is_running = False


def silent_nodes(node_ids: Collection[str]) -> set[str]:
    """Those of these nodes that have stopped answering. Asking starts the watch on them, and keeps it going."""
    if not _Watch.hosts.keys() >= set(node_ids):
        _learn(node_ids)
    with _Watch.lock:
        hosts = {node_id: host for node_id in node_ids if (host := _Watch.hosts[node_id])}
        for host in hosts.values():
            host.asked_at = time.monotonic()
        if hosts and not _Watch.is_running:
            _Watch.is_running = True
            threading.Thread(target=_watch, name="curator-exec-hosts", daemon=True).start()
        return {node_id for node_id, host in hosts.items() if host.misses >= _MOST_MISSES}


def off_silent_nodes(options: ActorOptions) -> ActorOptions:
    """`options` with the silent nodes barred, as Ray would still place workers there."""
    with _Watch.lock:
        silent = [node_id for node_id, host in _Watch.hosts.items() if host and host.misses >= _MOST_MISSES]
    rule = options.label_selector.get(NODE_LABEL, "!in()")
    if not silent or not rule.startswith("!in("):  # Any other rule names nodes that a fresh plan has chosen.
        return options
    barred = ",".join(filter(None, [rule.removeprefix("!in(").removesuffix(")"), *silent]))
    return attrs.evolve(options, label_selector={**options.label_selector, NODE_LABEL: f"!in({barred})"})


def _learn(node_ids: Collection[str]) -> None:
    addresses = {n["NodeID"]: (n["NodeManagerAddress"], n["NodeManagerPort"]) for n in ray.nodes()}
    own = addresses[ray.get_runtime_context().get_node_id()][0]
    with _Watch.lock:
        for node_id in {*node_ids, *addresses}:
            address = addresses.get(node_id)
            _Watch.hosts.setdefault(node_id, _Host(address) if address and address[0] != own else None)


def _watch() -> None:
    while True:
        began, watched = time.monotonic(), []
        with _Watch.lock:
            for host in filter(None, _Watch.hosts.values()):
                if began - host.asked_at < _INTEREST_S:
                    watched.append(host)
                else:
                    host.misses = 0
            if not watched:
                _Watch.is_running = False
                return
        remaining = iter(watched)
        while batch := list(itertools.islice(remaining, _AT_ONCE)):
            with contextlib.suppress(OSError):  # Such as too many open files, which says nothing of a host.
                answered = set(_answering(batch))
                for host in batch:
                    host.misses = 0 if host in answered else host.misses + 1
        time.sleep(max(0, began + _ROUND_S - time.monotonic()))


def _answering(hosts: Sequence[_Host]) -> Iterator[_Host]:
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as sockets:
        for host in hosts:
            family, kind, _, _, address = socket.getaddrinfo(*host.address, type=socket.SOCK_STREAM)[0]
            probe = sockets.enter_context(socket.socket(family, kind))
            probe.setblocking(False)
            probe.connect_ex(address)
            selector.register(probe, selectors.EVENT_WRITE, (host, probe))
        deadline = time.monotonic() + _ROUND_S
        while selector.get_map() and (ready := selector.select(max(0, deadline - time.monotonic()))):
            for key, _ in ready:
                host, probe = key.data
                selector.unregister(probe)
                with contextlib.suppress(OSError):
                    probe.getpeername()  # It fails unless the connection was made.
                    yield host
