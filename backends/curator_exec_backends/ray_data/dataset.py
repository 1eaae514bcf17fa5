"""A phase as one dataset: a feed, and then a `map_batches` for each step."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import attrs
import ray
import ray.data

from curator_exec.backend import Bundle
from curator_exec_backends._ray.execution import Execution, Failed, Launch
from curator_exec_backends._ray.host import Hosted
from curator_exec_backends._ray.internals import RAY_VERSION, tune_dataset
from curator_exec_backends._ray.liveness import off_silent_nodes
from curator_exec_backends._ray.step_worker import WorkerSpec
from curator_exec_backends._ray.translate import NODE_LABEL, ActorOptions
from curator_exec_backends.ray_data.blocks import MapStep, feed, from_block, map_once
from curator_exec_backends.ray_data.feeds import Inputs
from curator_exec_backends.ray_data.translate import IMPLICIT_RESOURCE, ActorPool, MapBatchesPlan, TaskPool

_ARROW = {"batch_format": "pyarrow", "zero_copy_batch": True}
_WORKERS_PER_FEED, _MOST_FEEDS = 16, 8
_END_S = (
    30.0  # Usually it ends at once. Ray must not be shut down under it, or its next call starts a new one.
)


class DatasetExecution(Execution):
    """Iterates over the dataset on a thread of its own."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._closed, self._inputs = launch, False, Hosted.create(Inputs)
        plans = list(_trimmed(launch))
        self.least_workers = [plan.pool.initial for plan in plans]
        self.most_workers = [plan.most_workers for plan in plans]
        feeds = min(math.ceil(max(self.most_workers) / _WORKERS_PER_FEED), _MOST_FEEDS)
        may_shrink = any(0 < plan.pool.minimum < plan.most_workers for plan in plans)
        self._dataset, salt = _feeds(self._inputs, feeds, may_shrink=may_shrink), os.urandom(4).hex()
        for step, plan, worker in zip(launch.steps, plans, launch.workers, strict=True):
            name, compute = _safe(step.name), plan.compute
            self._dataset = self._dataset.map_batches(
                **_task_pool(name, worker, compute)
                if isinstance(compute, TaskPool)
                else _actor_pool(name, worker, compute),
                batch_size=1 if plan.options.num_gpus else None,  # It wants a number where there are GPUs.
                **_ARROW,
                **off_silent_nodes(_with_own_limit(plan.options, salt)).as_arguments(),
            )
        self._dataset.set_name(_safe(launch.name))
        self._thread = threading.Thread(target=self._iterate, name="curator-exec-dataset", daemon=True)
        self._thread.start()

    def submit(self, bundle: Bundle | ray.ObjectRef[Bundle]) -> None:
        self._inputs.send("put", [ray.put(bundle) if isinstance(bundle, Bundle) else bundle])

    def close(self, *, abort: bool) -> None:
        self._closed = True
        self._inputs.send("end", abort)
        try:
            self._thread.join(_END_S)
        finally:
            self._inputs.delete()

    def _iterate(self) -> None:
        try:
            for block in self._dataset.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                if block.num_rows:
                    self._launch.emit(from_block(block, copy=True))
            failure = Failed("the dataset ended before its input")
        except Exception as error:
            failure = Failed(str(error).strip()[-1000:] or repr(error))
        del self._dataset  # It holds the actors.
        if not self._closed:
            self._launch.emit(failure)


def _safe(name: str) -> str:
    """Ray Data puts names into the names of its log files and metrics."""
    return re.sub(r"[^\w+.-]", "_", name, flags=re.ASCII)[:100]


def _feeds(inputs: Hosted, count: int, *, may_shrink: bool) -> Any:
    """Tasks beside the driver that last as long as the input."""
    seeds: Any = ray.data.from_items(list(range(count)), override_num_blocks=count)
    tune_dataset(seeds.context, may_shrink=may_shrink)
    # The caller's limits and ordering are not meant for this dataset.
    seeds.context.execution_options = ray.data.ExecutionOptions()
    here = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
    return seeds.map_batches(
        feed, fn_args=(inputs,), batch_size=None, num_cpus=0, label_selector=here, **_ARROW
    )


def _actor_pool(name: str, worker: WorkerSpec, compute: ActorPool) -> dict[str, Any]:
    """Ray Data names the operator after the class."""
    arguments: dict[str, Any] = {"fn": type(name, (MapStep,), {}), "fn_constructor_args": (worker,)}
    strategy = attrs.asdict(compute)
    if at_once := strategy.pop("max_concurrent_calls_per_actor"):
        if RAY_VERSION >= (2, 59):
            strategy["max_concurrent_calls_per_actor"] = at_once
        else:
            arguments["max_concurrency"] = at_once
        if RAY_VERSION >= (2, 53):  # Earlier releases let generators overlap anyway.
            strategy["enable_true_multi_threading"] = True
    return {**arguments, "compute": ray.data.ActorPoolStrategy(**strategy)}


def _task_pool(name: str, worker: WorkerSpec, compute: TaskPool) -> dict[str, Any]:
    def call(block: Any) -> Iterator[Any]:
        yield from map_once(block, worker)

    call.__name__ = name
    size = (
        {"compute": ray.data.TaskPoolStrategy(compute.size)}
        if RAY_VERSION >= (2, 51)
        else {"concurrency": compute.size}
    )
    return {"fn": call, "max_calls": compute.max_calls, **size}


def _trimmed(launch: Launch) -> Iterator[MapBatchesPlan]:
    """The plans. An unsized step starts no more workers than it is known to get tasks."""
    for plan, useful in zip(launch.plans, launch.useful_workers(), strict=True):
        assert isinstance(plan, MapBatchesPlan)
        if isinstance(pool := plan.compute, TaskPool):
            yield attrs.evolve(plan, compute=attrs.evolve(pool, size=min(pool.size, useful)))
        else:
            sizes = {"min_size": min(pool.min_size, useful), "initial_size": min(pool.initial_size, useful)}
            yield attrs.evolve(plan, compute=attrs.evolve(pool, **sizes))


def _with_own_limit(options: ActorOptions, salt: str) -> ActorOptions:
    """Without the salt, two runs would count against each other's limit for each node."""
    resources = {name + salt * name.startswith(IMPLICIT_RESOURCE): n for name, n in options.resources.items()}
    return attrs.evolve(options, resources=resources)
