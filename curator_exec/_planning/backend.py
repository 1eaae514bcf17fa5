"""The contract between the core and a backend."""

from __future__ import annotations

import abc
import contextlib
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:  # A backend is found and warmed up before any of these is loaded.
    from curator_exec._model.cluster import Cluster
    from curator_exec._planning.engine import Engine
    from curator_exec._planning.plan import Plan
    from curator_exec._spec.spec import PipelineSpec


class Backend(abc.ABC):
    """An engine adapter. Register a subclass under the entry-point group `curator_exec.backends`."""

    name: ClassVar[str]

    single_process: ClassVar[bool] = False
    """True if the workers are objects in the caller's process. They reserve nothing, and print at once."""

    single_machine: ClassVar[bool] = False
    """True if the workers are processes on the caller's machine, so that no node has to be checked."""

    def missing(self) -> str | None:
        """What must be installed before this backend can run, if anything. `translate` works without it."""
        return None

    @abc.abstractmethod
    def translate(self, spec: PipelineSpec, cluster: Cluster) -> Plan:
        """The engine's own settings for each step. Pure: it imports no engine and checks nothing."""

    @abc.abstractmethod
    def open(self, spec: PipelineSpec, address: str | None, verbose: bool) -> Engine:
        """Connect to the cluster at `address`, or find or start one."""

    def warming_up(self) -> contextlib.AbstractContextManager[None]:
        """`Pipeline.run` takes place inside this block. It may start what `open` will need, if that is harmless."""
        return contextlib.nullcontext()

    def own_cluster(self) -> Cluster | None:
        """The cluster that this backend always runs on, if that is known without connecting."""
        return None

    def for_pool(self) -> Backend:
        """The backend that a `Pool` uses in place of this one. A pool needs the core's scheduler."""
        return self
