"""A phase as one pipeline in serving mode.

Xenna's public `run_pipeline` needs Ray's dashboard and a free CPU on every node, the head included. So its
streaming loop is called directly, with a view of the cluster and without the monitor. The loop comes from a
private copy of its module, so that nothing changes for other users of Xenna in this process.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import attrs
import ray
from cosmos_xenna.pipelines.private import specs, streaming
from cosmos_xenna.ray_utils import actor_pool
from cosmos_xenna.utils.verbosity import VerbosityLevel

from curator_exec.backend import Bundle, StepSpec
from curator_exec_backends._ray.execution import Execution, Failed, Launch
from curator_exec_backends.xenna.autoscaler import INTERVAL_S, BoundedAutoscaler
from curator_exec_backends.xenna.planner import needs_of
from curator_exec_backends.xenna.pool import LosslessPool
from curator_exec_backends.xenna.sizer import Sizer, StageSizing
from curator_exec_backends.xenna.stage import ConcurrentStepStage, StepStage
from curator_exec_backends.xenna.translate import XennaPlan, shown_nodes

_END_S = 5.0


class PipelineExecution(Execution):
    """Runs Xenna's loop on a thread of its own, and is the loop's source and sink."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._closed = launch, threading.Event()
        self._pools: list[LosslessPool] = []
        self._inputs: queue.SimpleQueue[ray.ObjectRef[Bundle]] = queue.SimpleQueue()
        self._plans = cast(Sequence[XennaPlan], launch.plans)
        self._sizings = list(map(_sizing, launch.steps, self._plans, launch.useful_workers()))
        self._sizer = Sizer(self._sizings, shown_nodes(launch.steps, launch.nodes))
        self._positions = {step.index: position for position, step in enumerate(launch.steps)}
        self.least_workers = [sizing.initial for sizing in self._sizings]
        self.most_workers = [sizing.maximum for sizing in self._sizings]
        self._thread = threading.Thread(target=self._run, name="curator-exec-xenna", daemon=True)
        self._thread.start()

    def submit(self, bundle: Bundle | ray.ObjectRef[Bundle]) -> None:
        self._inputs.put(ray.put(bundle) if isinstance(bundle, Bundle) else bundle)

    def close(self, *, abort: bool) -> None:
        self._closed.set()
        self._thread.join(_END_S)

    def get(self, block: bool) -> ray.ObjectRef[Bundle] | None:
        """The next input. None ends the pipeline."""
        return None if self._closed.is_set() else self._inputs.get(block)

    def empty(self) -> bool:
        """Xenna warns of inputs that are left at the end. Here they are the driver's to account for."""
        return True

    def put(self, bundle: Bundle, **_: object) -> None:
        """Take an output. Its large buffers are copied, as views would keep it in the object store's memory."""
        for event in bundle.account.events:
            if event.kind == "worked" and event.step in self._positions:
                self._sizer.note_work(self._positions[event.step], event.seconds)
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(bundle, 5, buffer_callback=buffers.append)
        self._launch.emit(pickle.loads(data, buffers=map(bytes, buffers)) if buffers else bundle)

    def _run(self) -> None:
        try:
            _streaming(self._sizer, self._new_pool).run_pipeline(self._spec(), self._sizer.view)
        except BaseException as error:  # A panic in Xenna's planner is no `Exception`.
            self._launch.emit(Failed(str(error).strip()[-1000:] or repr(error)))
        self._closed.wait()
        while self._pools:
            self._pools.pop().kill()

    def _new_pool(self, *args: Any, **kwargs: Any) -> LosslessPool:
        self._pools.append(LosslessPool(self._plans[len(self._pools)].options, *args, **kwargs))
        return self._pools[-1]

    def _spec(self) -> specs.PipelineSpec:
        config = specs.PipelineConfig(
            execution_mode=specs.ExecutionMode.SERVING,
            enable_work_stealing=True,
            max_tasks_to_poll_per_chunk=256,
            mode_specific=specs.StreamingSpecificSpec(
                autoscale_interval_s=INTERVAL_S,
                scale_down_grace_after_ready_s=0,
                executor_verbosity_level=VerbosityLevel.NONE,
            ),
        )
        launch, stages = self._launch, []
        for step, plan, worker, sizing in zip(
            launch.steps, self._plans, launch.workers, self._sizings, strict=True
        ):
            kind = ConcurrentStepStage if step.settings.concurrent else StepStage
            named = type(step.name, (kind,), {})  # Xenna names a stage, and its actors, after the class.
            stage = named(worker, sizing.needs, plan.options.runtime_env.get("env_vars", {}))
            settings = specs.StageSpec(None, **attrs.asdict(plan.stage_spec)).override_with_pipeline_params(
                config
            )
            stages.append(attrs.evolve(settings, stage=stage))  # Only now, as that call makes a deep copy.
        return specs.PipelineSpec([], stages, config, serving_queues=specs.ServingQueues(self, self))


def _sizing(step: StepSpec, plan: XennaPlan, useful: int) -> StageSizing:
    return StageSizing(
        needs=needs_of(plan.options.num_cpus, plan.options.num_gpus or 0),
        minimum=min(plan.pool.minimum, useful),
        initial=min(plan.pool.initial, useful),
        maximum=plan.most_workers,
        start_on=plan.start_on,
        is_pinned=bool(plan.pinned),
        shrinks=bool(step.settings.sizing),
        bundles_at_once=plan.stage_spec.slots_per_actor if step.settings.concurrent else 1,
    )


def _streaming(sizer: Sizer, new_pool: Callable[..., LosslessPool]) -> Any:
    module: Any = importlib.util.module_from_spec(streaming.__spec__)
    streaming.__spec__.loader.exec_module(module)
    monitor = contextlib.nullcontext(SimpleNamespace(update=lambda *_: False))
    module.monitoring = SimpleNamespace(PipelineMonitor=lambda *_: monitor)
    module.ray = SimpleNamespace(get=ray.get, put=lambda stored: stored)  # Inputs come as references.
    module.actor_pool = SimpleNamespace(**{**vars(actor_pool), "ActorPool": new_pool})
    module.Autoscaler = functools.partial(BoundedAutoscaler, sizer)
    return module
