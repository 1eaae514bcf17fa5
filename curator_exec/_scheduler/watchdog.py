"""Says what a step without room is waiting for, and ends the wait when it is hopeless or overdue."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from curator_exec._model.cluster import Cluster
from curator_exec._model.errors import CapacityError
from curator_exec._planning.fit import asks, describe, phase_shortfalls
from curator_exec._planning.needs import UNIT, Amounts
from curator_exec._scheduler.workers import WorkerHandle
from curator_exec._spec.spec import StepSpec

_QUIET_S = 1.5  # A shorter wait is only the engine catching up with what was released.
_REPLACEMENT_S = 15  # How long a cluster that cannot grow is given to bring a lost node back.
_SLOWEST_PROCESS_S = 120


class CapacityWatchdog:
    """Times a phase that cannot go on for lack of room. Each method is given the time."""

    def __init__(self, tell: Callable[[str], None], timeout_s: float) -> None:
        self._tell, self._timeout_s = tell, timeout_s
        self._since: float | None = None
        self._unfilled_since: float | None = None
        self._told: set[str] = set()

    def update(
        self,
        now: float,
        blocked: Sequence[StepSpec],
        steps: Sequence[StepSpec],
        cluster: Cluster,
        others: Mapping[str, Amounts],
        hopeless: Collection[StepSpec],
    ) -> str | None:
        """What `blocked`, those of the phase's `steps` that have no room, wait for, once that is worth saying."""
        if not blocked:
            self._since = None
            self._told.clear()
            return None
        self._since = now if self._since is None else self._since
        waited, problems = now - self._since, phase_shortfalls(steps, cluster.nodes)
        has = f"The cluster has: {describe(cluster.nodes)}."
        if any(step in hopeless for step in blocked) and problems:
            verdict = "The autoscaler cannot add that: no node type has it, or max_workers is too low."
            raise CapacityError("\n".join([*problems, f"{verdict} {has}"]))
        may_gain_nodes = cluster.can_grow or cluster.has_silent_nodes
        if problems and not may_gain_nodes and waited > min(self._timeout_s, _REPLACEMENT_S):
            raise CapacityError("\n".join([*problems, has]))
        what = f"resources that other jobs hold ({_held(others)})"
        if problems or (cluster.can_grow and not any(others.values())):
            what = "the autoscaler to add nodes" if cluster.can_grow else "a node to replace the lost one"
        needs = "; ".join(f"stage {step.name!r} needs {asks(step)}" for step in blocked)
        if waited > max(self._timeout_s, _QUIET_S):
            raise CapacityError(
                f"{needs}, and waited more than startup_timeout_s={self._timeout_s:g} for {what}. "
                f"Raise startup_timeout_s, make room, or ask for less.\n{has}"
            )
        if waited < min(_QUIET_S, self._timeout_s / 2) and not problems:
            return None
        if needs not in self._told:
            self._told.add(needs)
            self._tell(f"{needs}: waiting up to {self._timeout_s:g} s for {what}")
        return what

    def check_filled(self, now: float, unfilled: Sequence[StepSpec]) -> None:
        """Raise if workers that fit on paper have found no room, with none left to come or go."""
        self._unfilled_since = (self._unfilled_since or now) if unfilled else None
        if self._unfilled_since and now - self._unfilled_since > _REPLACEMENT_S:
            raise CapacityError(
                f"stage {unfilled[0].name!r} needs {asks(unfilled[0])}, but the free shares are spread over "
                "several GPUs. Give the stages equal shares, or ask for fewer workers"
            )

    def check_placed(self, now: float, workers: Iterable[WorkerHandle]) -> None:
        """Raise if the engine has given a worker no process, although there seems to be room."""
        limit = max(self._timeout_s, _SLOWEST_PROCESS_S)
        for worker in workers:
            if worker.state == "asked" and now - worker.since > limit:
                raise CapacityError(
                    f"stage {worker.pool.step.name!r}: the engine started no worker with {worker.slot.resources} "
                    f"on the node {worker.slot.node.id[:12]} within {limit:g} s. See that node's logs"
                )


def _held(others: Mapping[str, Amounts]) -> str:
    totals: dict[str, float] = {}
    for amounts in others.values():
        for name, units in amounts.items():
            totals[name] = totals.get(name, 0) + units / UNIT
    return ", ".join(f"{n:g} {'GB of RAM' if name == 'memory' else name}" for name, n in totals.items())
