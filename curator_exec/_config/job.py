"""What the command reads from a file: a pipeline, its inputs and how to run it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from curator_exec._config import failed
from curator_exec._config.arguments import Signature, call, mapping_in
from curator_exec._config.loaded import LoadedPipeline
from curator_exec._config.problems import errors_at, place_of_all
from curator_exec._config.values import Value
from curator_exec._model.errors import SpecError, UnsupportedError
from curator_exec._model.paths import PathUse
from curator_exec._planning.backend import Backend
from curator_exec._planning.registry import find_backend

if TYPE_CHECKING:
    from curator_exec._reporting.result import RunResult


def cluster_sections() -> Mapping[str, Any]:
    """The entry point of each section that starts a cluster, by key."""
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group="curator_exec.clusters")}


@attrs.frozen(kw_only=True)
class Job:
    """A loaded file.

    Attributes:
        inputs: Gives the inputs, and is called only for a run. None makes the first stage the source.
        options: Run options by keyword. `keep_failed` is a file's path here.
        backend: The file's backend: its name, and its options.
        cluster: The key and content of the section that starts a cluster.
    """

    path: str
    pipeline: LoadedPipeline
    inputs: Callable[[], Iterable[Any]] | None
    options: Mapping[str, Any] = attrs.field(factory=dict)
    backend: tuple[Value, Mapping[str, Value]] | None = None
    cluster: tuple[str, Value] | None = None

    def find_backend(self, flag: str | None, *, has_address: bool) -> Backend:
        """The backend chosen by the flag, the variable, the file or the default, in that order."""
        chosen = flag or os.environ.get("CURATOR_EXEC_BACKEND")
        if not chosen or (self.backend and self.backend[0].text == chosen):
            return self.own_backend(has_address=has_address) or self._named(None, has_address)
        with errors_at("--backend" if flag else "CURATOR_EXEC_BACKEND"):
            return self._named(chosen, has_address)

    def own_backend(self, *, has_address: bool) -> Backend | None:
        """The file's backend, with its options."""
        if self.backend is None:
            return None
        name, options = self.backend
        with errors_at(name.place):
            backend = self._named(name.text, has_address)
        return call(type(backend), options, f"the backend {name.text!r}", name.place) if options else backend

    def _named(self, name: str | None, has_address: bool) -> Backend:
        return find_backend(name, has_address=has_address or self.cluster is not None)

    def run(
        self, pipeline: LoadedPipeline, inputs: Iterable[Any] | None, options: Mapping[str, Any]
    ) -> RunResult:
        """Run `pipeline` with the file's cluster, and on the file's inputs unless others are given.

        Args:
            options: As for `Pipeline.run`, but `backend` is an object, and `keep_failed` may be a file's path.
        """
        pipeline.declare(PathUse(self.path, "input", argument="FILE"))
        keeps_failed, backend = options.get("keep_failed"), options["backend"]
        if isinstance(keeps_failed, str):
            failed.check_writable(keeps_failed)
            pipeline.declare(PathUse(keeps_failed, "file", argument="keep_failed"))
        keywords: Any = {**options, "keep_failed": bool(keeps_failed)}
        with contextlib.ExitStack() as stack:
            if self.cluster and not options.get("address") and not _runs_here(backend):
                has_inputs = inputs is not None or self.inputs is not None
                pipeline.compile_for(options, has_inputs=has_inputs)  # Refuse before the cluster starts.
                if missing := backend.missing():
                    raise UnsupportedError(missing)
                keywords["address"] = stack.enter_context(self.started_cluster())
            result = pipeline.run(self.inputs_or(inputs), **keywords)
        if isinstance(keeps_failed, str):
            failed.keep_failed(result.failures, keeps_failed)
        return result

    def inputs_or(self, given: Iterable[Any] | None) -> Iterable[Any] | None:
        """The inputs that are given, or else the file's."""
        return self.inputs() if given is None and self.inputs else given

    @contextlib.contextmanager
    def started_cluster(self) -> Iterator[str]:
        """Runs the file's cluster for the length of the block, and gives its address."""
        assert self.cluster
        key, section = self.cluster
        with errors_at(section.place):
            start = cluster_sections()[key].load()
        values = mapping_in(section, key)
        arguments = Signature.of(start).bind(values, key, section.place)
        with contextlib.ExitStack() as stack:
            with errors_at(place_of_all(values, section.place), only=SpecError):
                address = stack.enter_context(start(**arguments))
            yield address


def _runs_here(backend: Backend) -> bool:
    return backend.single_process or backend.own_cluster() is not None


@contextlib.contextmanager
def importable(*folders: str) -> Iterator[None]:
    """Puts `folders` first on the module search path."""
    before = list(sys.path)
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.path[:] = before
