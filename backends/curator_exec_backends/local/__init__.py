"""Runs a pipeline in the calling process, without Ray: for debuggers, unit tests and as the reference."""

from __future__ import annotations

import attrs

from curator_exec.backend import Backend, Cluster, Engine, PipelineSpec, Plan
from curator_exec_backends.local.engine import LocalEngine
from curator_exec_backends.local.translate import translate

__all__ = ["LocalBackend"]


@attrs.frozen
class LocalBackend(Backend):
    """One worker for each step, called one after another on the caller's thread."""

    name = "local"
    single_process = True

    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        return translate(spec)

    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        return LocalEngine()
