"""The pipeline that users build and run."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, Unpack

from curator_exec._authoring.composite import Member, Parent, expand, why_not_a_stage
from curator_exec._authoring.stage import Stage
from curator_exec._driver.options import RunKeywords, RunOptions
from curator_exec._model.errors import SpecError
from curator_exec._model.paths import PathUse
from curator_exec._planning.registry import find_backend
from curator_exec._util import checks

if TYPE_CHECKING:  # Workers import this package too, and need none of these.
    from curator_exec._driver.run import Run
    from curator_exec._explain.explanation import Explanation
    from curator_exec._model.cluster import Cluster
    from curator_exec._planning.backend import Backend
    from curator_exec._reporting.result import RunResult
    from curator_exec._spec.spec import PipelineSpec


class Stream(Iterator[Any]):
    """A run's outputs, as they finish. The run advances only while they are being read."""

    def __init__(self, run: Run) -> None:
        self.result: RunResult = run.result
        """The counts so far. They are final once the stream has ended; `outputs` stays empty."""
        self._outputs = _flatten(run)

    def __next__(self) -> Any:
        return next(self._outputs)

    def close(self) -> None:
        """Stop the run and tear its workers down."""
        self._outputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _flatten(run: Run) -> Generator[Any, None, None]:
    batches = run.execute(streaming=True)
    try:
        for _, outputs in batches:
            yield from outputs
    finally:
        batches.close()


class Pipeline:
    """A named sequence of stages."""

    _paths: tuple[PathUse, ...] = ()

    def __init__(self, name: str, stages: Iterable[Stage] = ()) -> None:
        if not isinstance(name, str) or not name.strip():
            raise SpecError(
                f'Pipeline({name!r}): the name comes first, as in Pipeline("clean", stages=[...])'
            )
        if not isinstance(stages, Iterable):
            raise SpecError(f"pipeline {name!r}: stages={stages!r}: use a list of stages")
        self.name = name
        self.stages = list(stages)
        if problems := [problem for stage in self.stages if (problem := why_not_a_stage(stage))]:
            raise SpecError(*problems)

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, stages={self.stages!r})"

    @staticmethod
    def from_yaml(path: str | os.PathLike[str]) -> Pipeline:
        """The pipeline in a YAML file, as `curator-exec run` reads it.

        The file's inputs, backend and run options are the defaults of its `run`, `stream` and `preview`. Raises one
        `SpecError` with every problem of the file.

        A value is read as the type that its argument declares, and one value stands for a list of one. An argument that
        is an object takes a mapping with a `type`. In `with`, the mappings `resources`, `placement`, `env` and `labels`
        change only the entries that they name, and null removes one. A repeated key, a tag and a second document are
        refused, and so is a file of over 16 MiB, a million values or 50 levels.
        """
        from curator_exec._config.yaml_pipeline import YamlPipeline

        return YamlPipeline(os.fspath(path))

    def add_stage(self, stage: Stage) -> Self:
        """Append a stage, and return this pipeline."""
        if problem := why_not_a_stage(stage):
            raise SpecError(problem)
        self.stages.append(stage)
        return self

    def compile(self, *, fuse: bool = True) -> PipelineSpec:
        """The frozen, backend-neutral spec. Raises one `SpecError` with every problem."""
        return self._compile(fuse, False)

    def explain(
        self,
        backend: str | Backend | None = None,
        cluster: Cluster | str | os.PathLike[str] | None = None,
        *,
        fuse: bool = True,
    ) -> Explanation:
        """The steps, why they are fused or not, and the backend's own settings for each. Starts nothing.

        Without `backend`, all are shown side by side. `cluster` is a cluster file, by default this machine.
        """
        from curator_exec._explain.explanation import explain

        return explain(self.compile(fuse=fuse), backend, cluster)

    def preview(self, inputs: Iterable[Any] | None = None, rows: int = 1000) -> RunResult:
        """Run `rows` rows in this process, and print what each stage drops and changes.

        A reader takes them from the beginnings of files all across its input. Of `inputs`, they are the first.

        Writers are left out, so `outputs` are what would be written. A stage of your own that writes should
        define `for_preview`.
        """
        from curator_exec._preview.run import preview
        from curator_exec._reporting.terminal import Terminal

        if problems := checks.problems({"rows": rows}, {"rows": checks.whole(1)}):
            raise SpecError(*problems)
        _check_inputs(inputs)
        result, text = preview(self.name, self._expand, inputs, int(rows))
        Terminal().print(text, stdout=True)
        return result

    def run(self, inputs: Iterable[Any] | None = None, **options: Unpack[RunKeywords]) -> RunResult:
        """Run to the end.

        Args:
            inputs: Any iterable, consumed lazily. None calls the first stage once, with None, as a source.
            backend: A name or a backend object. By default `CURATOR_EXEC_BACKEND`, or else "auto". That is
                "ray_data" if this process is connected to Ray, or `address` or `RAY_ADDRESS` is set, and
                otherwise "multiprocess".
            address: The Ray cluster: "HOST:PORT", "auto" for the one that this machine belongs to, or "local"
                for an embedded one. By default the caller's connection, `RAY_ADDRESS`, or an embedded one.
            checkpoint_dir: Record finished source tasks here, and skip those that it already holds.
            on_change: When a stage differs from the checkpoint's. By default changed code is run again and changed
                arguments are refused. "keep" accepts the old work; "redo" starts from the last unchanged barrier.
            key: Gives a source task its identity in the checkpoint, if its value does not.
            shard: `(i, n)` or "i/n" does share i of n of the sources, counted from 0, and "slurm" takes the share
                of this task of a job array. The n runs may overlap, and write to the same folders. All must
                see the same sources in the same order. Each keeps its checkpoint in a subfolder of
                `checkpoint_dir`. A pipeline with a barrier is refused.
            collect: False keeps no outputs on the driver.
            keep_failed: Keep each skipped task, as `Failure.task`.
            fuse: False gives every stage its own workers. Results are the same.
            startup_timeout_s: How long a stage may wait for nodes, or for what other jobs hold (300).
            grace_s: How long a worker may take to tear down (60).
            progress: True also prints the closing table, and False prints no progress at all.
            report: Write a report to this .json or .html file, whether or not the run succeeds.
            write_dropped: A folder or a URL that gets every row that any stage drops, as JSONL, or a writer for them.
                Each has the fields `drop_stage`, `drop_reason`, `drop_value` (what was measured, or the row that it
                matched) and `drop_source` (its file and line). The rows of a task that is skipped have the reason
                "failed". `curator-exec why` searches the folder. Only its owner can read it.
            verbose: Let the engine's own log lines through.
        """
        backend = find_backend(options.get("backend"), has_address=bool(options.get("address")))
        options["backend"] = backend
        with backend.warming_up():
            return self._prepare(inputs, options).collect()

    def stream(self, inputs: Iterable[Any] | None = None, **options: Unpack[RunKeywords]) -> Stream:
        """As `run`, but yields outputs as they finish. Closing the stream stops the run.

        An iterator of inputs may block, for example on a queue that you fill from these outputs, because it is drawn on
        a thread of its own. One that holds a SQLite connection or a `threading.local` stays on the caller's thread, and
        must not wait for outputs.
        """
        return Stream(self._prepare(inputs, options))

    def _prepare(self, inputs: Iterable[Any] | None, keywords: RunKeywords) -> Run:
        from curator_exec._driver.run import Run

        options = RunOptions.checked(keywords)
        _check_inputs(inputs)
        follows_sources = options.checkpoint_dir is not None or options.shard is not None
        spec = self._compile(options.fuse, follows_sources and inputs is None)
        return Run(spec, inputs, options, paths=self._paths)

    def _expand(self, swap: Callable[[Parent], Stage] | None = None) -> list[Member]:
        return expand(self.stages, swap)

    def _compile(self, fuse: bool, split_source: bool) -> PipelineSpec:
        from curator_exec._spec.compiler import compile_members

        return compile_members(self.name, self._expand(), fuse=fuse, split_source=split_source)


def _check_inputs(inputs: object) -> None:
    kind = type(inputs)
    if hasattr(kind, "columns") and (hasattr(kind, "shape") or hasattr(kind, "schema")):
        raise SpecError(
            f"inputs is a table ({kind.__name__}), and iterating it would not give its rows: make "
            "curator_exec_stages.TableReader(table) the first stage, and pass no inputs"
        )
    is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    if isinstance(inputs, str | bytes | os.PathLike) or not (inputs is None or is_iterable):
        raise SpecError(f"inputs={inputs!r:.80}: use an iterable of tasks, as in [{inputs!r:.80}]")
