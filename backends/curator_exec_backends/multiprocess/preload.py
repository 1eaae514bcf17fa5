"""Imports slow modules once, in the fork server, instead of in every worker.

A stage lists them in its class attribute `_preload`. Importing them must not open a device, or start a
thread that a fork would miss. Numerical libraries are held to one thread, and jemalloc restarts its own.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import sys
from typing import TYPE_CHECKING

from curator_exec.toolkit import thread_variables

if TYPE_CHECKING:
    from curator_exec.backend import PipelineSpec


def request_for(spec: PipelineSpec) -> bytes | None:
    """The message for the server. Libraries read the environment on import, so no step may want its own."""
    stages = [stage.stage for step in spec.steps for stage in step.stages]
    modules = sorted({name for stage in stages for name in getattr(stage, "_preload", ())})
    if not modules or any(step.settings.resources.cpus >= 2 or step.settings.env for step in spec.steps):
        return None
    return pickle.dumps((thread_variables(1), modules))


def load(request: bytes) -> None:
    """In the server: import the modules."""
    variables, modules = pickle.loads(request)
    os.environ.update(variables)
    gc.disable()
    for name in modules:
        with contextlib.suppress(Exception):  # A worker then meets the error, and reports it for its stage.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def reseed() -> None:
    """In a new worker. Unlike Python's own generator, numpy's would repeat its numbers in every fork."""
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
