"""Which workers start and stop, and how long a step may wait for room, on a fake clock."""

from collections import Counter

import pytest

from curator_exec import CapacityError, Pipeline, Resources, stage
from curator_exec._planning.needs import amounts_of
from curator_exec._scheduler.layout import surplus, vacancies
from curator_exec._scheduler.watchdog import CapacityWatchdog
from curator_exec._scheduler.workers import WorkerHandle, WorkerPool
from curator_exec.backend import Cluster, Node, WorkerSlot

NODE = Node(id="a", cpus=2, gpus=1)


def pools_of(*settings):
    spec = Pipeline("p", [stage(abs, **each) for each in settings]).compile(fuse=False)
    return [WorkerPool(step) for step in spec.steps]


def add_worker(pool, state, bundles=()):
    step = pool.step
    slot = WorkerSlot(
        id=str(len(pool.workers)),
        step=step,
        plan=None,
        node=NODE,
        resources=step.settings.resources,
        runner=None,
    )
    pool.workers[slot.id] = worker = WorkerHandle(slot, pool, 0, 0, state, list(bundles))
    return worker


def on_node(*counts):
    return {position: Counter({NODE.key: count}) for position, count in enumerate(counts)}


def test_workers_at_work_are_the_last_to_go():
    (pool,) = pools = pools_of({})
    starting, idle, busy = (
        add_worker(pool, "starting"),
        add_worker(pool, "ready"),
        add_worker(pool, "ready", [1]),
    )
    assert [surplus(pools, on_node(n)) for n in (3, 2, 1, 0)] == [
        [],
        [starting],
        [idle, starting],
        [busy, idle, starting],
    ]


def test_a_worker_that_is_leaving_still_holds_its_cpu():
    first, second = pools = pools_of({}, {})
    add_worker(first, "stopping")
    assert vacancies(pools, on_node(0, 2), [NODE], {}) == ([(second, NODE)], [second])


@pytest.mark.parametrize("sizing", [{"num_workers": 1}, {"num_workers_per_node": 1}])
def test_a_replacement_waits_until_the_old_worker_has_gone(sizing):
    (pool,) = pools = pools_of(sizing)
    add_worker(pool, "stopping")
    assert vacancies(pools, on_node(1), [NODE], {}) == ([], [pool])


def test_what_other_jobs_hold_is_not_taken():
    (pool,) = pools = pools_of({})
    assert vacancies(pools, on_node(2), [NODE], {NODE.key: amounts_of(Resources(cpus=1))}) == (
        [(pool, NODE)],
        [pool],
    )


def test_a_small_gpu_share_waits_until_the_large_one_is_placed():
    small, large = pools = pools_of({"resources": Resources(gpus=0.4)}, {"resources": Resources(gpus=0.6)})
    assert vacancies(pools, on_node(1, 1), [NODE], {}) == ([(large, NODE)], [small])
    add_worker(large, "starting")
    assert vacancies(pools, on_node(1, 1), [NODE], {}) == ([(small, NODE)], [])


def waiting(cpus, *, can_grow=False):
    """A function of the time for a step that has no room, and what the user is told."""
    told, steps = [], [pool.step for pool in pools_of({"resources": Resources(cpus=cpus)})]
    watchdog, cluster = CapacityWatchdog(told.append, timeout_s=300), Cluster(nodes=[NODE], can_grow=can_grow)
    others = {NODE.key: amounts_of(Resources(cpus=2))}
    return lambda now, blocked=steps: watchdog.update(now, blocked, steps, cluster, others, ()), told


def test_a_wait_for_other_jobs_is_told_once_and_ends_at_the_timeout():
    at, told = waiting(1)
    assert [at(0), at(1)] == [None, None]
    assert at(2) == at(299) == "resources that other jobs hold (2 CPU)"
    assert len(told) == 1
    with pytest.raises(CapacityError, match="startup_timeout_s=300"):
        at(301)


def test_the_clock_starts_again_after_progress():
    at, _ = waiting(1)
    at(0), at(200, blocked=[]), at(400)
    assert at(600)


def test_only_a_cluster_that_can_grow_is_waited_for():
    at, _ = waiting(8, can_grow=True)
    assert at(0) == at(200) == "the autoscaler to add nodes"
    at, _ = waiting(8)
    assert at(0) == "a node to replace the lost one"
    with pytest.raises(CapacityError, match="The cluster has"):
        at(16)
