"""Starts Ray so that it binds loopback only and contacts nothing. All its private seams for that are here."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from unittest import mock

from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from curator_exec_backends._ray.environment import borrowed_environment


def forget_token() -> None:
    """Make Ray read its settings and its token from the environment again."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def private_start(token: str | None = None) -> Iterator[None]:
    """Nodes started in this block stay on loopback, and admit only callers that have `token`.

    The head's API server is left out: it is what probes cloud metadata addresses. So is the autoscaler's
    monitor, which has nothing to do. The token stays in memory, so nothing is written to the user's home.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN": token or secrets.token_hex(32),
    }
    with (
        borrowed_environment(**variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
    ):
        forget_token()
        yield
