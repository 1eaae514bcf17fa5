"""Imports Xenna without its side effects: it would remove the process's loguru handlers and set a variable."""

from __future__ import annotations

import importlib
import sys

import loguru

from curator_exec_backends._ray.environment import borrowed_environment


def import_quietly() -> None:
    """Import Xenna's logging module, bound to a loguru logger of its own."""
    if "cosmos_xenna.utils.python_log" in sys.modules:
        return
    internals = importlib.import_module("loguru._logger")
    shared = loguru.logger
    loguru.logger = internals.Logger(internals.Core(), None, 0, False, False, False, False, True, [], {})
    try:
        with borrowed_environment():
            importlib.import_module("cosmos_xenna.utils.python_log")
    finally:
        loguru.logger = shared
