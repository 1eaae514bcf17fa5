"""What Ray Data is told, and when the actor pool takes over. No cluster is needed."""

import random
from collections import Counter

import pytest

from curator_exec import Barrier, Pipeline, Resources, stage
from curator_exec.backend import Cluster, Node, PoolLayout
from curator_exec_backends._ray.planner import is_worth_restarting
from curator_exec_backends._ray.translate import ActorPoolPlan
from curator_exec_backends.ray_data import RayDataBackend
from curator_exec_backends.ray_data.translate import translate

EIGHT = Cluster(nodes=[Node(id="a", cpus=8)])


def plan_of(*stages, cluster=EIGHT):
    return RayDataBackend().translate(Pipeline("p", stages).compile(fuse=False), cluster)


def sizes(steps):
    return [
        tuple(step.native["compute"][f"{end}_size"] for end in ("min", "initial", "max")) for step in steps
    ]


def test_explicit_bounds_go_to_its_autoscaler_and_the_core_sizes_the_rest():
    bounded = stage(abs, min_workers=1, initial_workers=2, max_workers=3)
    plan = plan_of(bounded, stage(str, num_workers=2), stage(len))
    assert (plan.scheduler, plan.reason) == ("Ray Data", "")
    assert sizes(plan.steps) == [(1, 2, 3), (2, 2, 2), (3, 3, 3)]


def test_unsized_steps_are_sized_by_their_measured_times():
    steps = Pipeline("p", [stage(abs), stage(str), stage(len)]).compile(fuse=False).steps
    assert sizes(
        translate(steps, PoolLayout.for_steps(steps, EIGHT.nodes, [0.05, 0.4, 0.05]), EIGHT.nodes)
    ) == [(1, 1, 1), (6, 6, 6), (1, 1, 1)]


@pytest.mark.parametrize(
    ("then", "left_s", "expected"), [([1, 6, 1], 50, True), ([1, 6, 1], 5, False), ([2, 3, 3], 500, False)]
)
def test_a_restart_must_pay_for_itself(then, left_s, expected):
    assert is_worth_restarting([1, 8, 1], [3, 3, 2], then, left_s=left_s, restart_s=3) is expected


@pytest.mark.parametrize(
    ("stages", "is_its_own"),
    [
        ([stage(abs, max_calls=1)], True),
        ([stage(abs, max_calls=2)], False),
        ([stage(abs, max_calls=1, num_workers=2)], False),
        ([stage(abs, max_calls=1, timeout_s=5)], False),
        ([stage(abs, max_calls=1), stage(str)], False),
    ],
)
def test_its_own_max_calls_is_used_only_where_it_is_exact(stages, is_its_own):
    native = plan_of(*stages).steps[0].native
    assert ("max_calls" in native["compute"], native["child_process"]) == (is_its_own, not is_its_own)


@pytest.mark.parametrize(
    ("stages", "cluster", "reason"),
    [
        ([stage(abs)] * 4, Cluster(nodes=[Node(id="a", cpus=2)]), "cannot promise them room"),
        (
            [stage(abs)] * 4,
            Cluster(nodes=[], can_grow=True, spare=[Node(id="a", cpus=2)]),
            "cannot promise them room",
        ),
        (
            [stage(abs, resources=Resources(gpu_memory_gb=10))],
            Cluster(nodes=[Node(id=str(gb), cpus=4, gpus=1, gpu_memory_gb=gb) for gb in (20, 40)]),
            "a different share of a GPU",
        ),
    ],
)
def test_the_actor_pool_takes_what_it_cannot_honour(stages, cluster, reason):
    plan = plan_of(*stages, cluster=cluster)
    assert (plan.scheduler, reason in plan.reason) == ("curator-exec", True)
    assert all(isinstance(step, ActorPoolPlan) for step in plan.steps)


@pytest.mark.parametrize("nodes", [EIGHT.nodes, [Node(id="head", head=True)]], ids=["some nodes", "none"])
def test_it_stays_in_charge_of_concurrent_steps_and_on_a_cluster_that_can_grow(nodes):
    plan = plan_of(
        stage(abs, num_workers=3), stage(str, concurrency=4), cluster=Cluster(nodes=nodes, can_grow=True)
    )
    assert (plan.scheduler, sizes(plan.steps)[0]) == ("Ray Data", (3, 3, 3))
    assert [step.compute.max_concurrent_calls_per_actor for step in plan.steps] == [None, 8]


def test_each_phase_has_its_own_scheduler():
    class Wait(Barrier):
        def regroup(self, tasks):
            return tasks

    plan = plan_of(stage(abs), Wait(), *[stage(str, resources=Resources(cpus=8))] * 3)
    assert plan.scheduler == "Ray Data and curator-exec"
    assert "the phase that starts at 'str'" in plan.reason
    assert ["compute" in step.native for step in plan.steps] == [True, False, False, False]


@pytest.mark.parametrize("seed", range(40))
def test_planned_pools_all_find_room_in_any_order_of_starting(seed):
    rng = random.Random(seed)
    nodes = [Node(id=f"n{n}", cpus=rng.choice([2, 3, 4, 8])) for n in range(rng.randint(1, 4))]
    sizings = [{}, {}, {"num_workers": 1}, {"num_workers": 2}, {"num_workers_per_node": 1}]
    pools = None
    while pools is None:
        cpus = [rng.choice([0.5, 1, 1, 2]) for _ in range(rng.randint(1, 4))]
        stages = [stage(abs, resources=Resources(cpus=each), **rng.choice(sizings)) for each in cpus]
        pools = PoolLayout.for_steps(Pipeline("p", stages).compile(fuse=False).steps, nodes)
    for _ in range(20):
        free, placed = {node.id: node.cpus for node in nodes}, Counter()
        starts = [n for n, pool in enumerate(pools) for _ in range(pool.initial)]
        for n in rng.sample(starts, len(starts)):
            pool = pools[n]
            need = cpus[n] / (1 + pool.shares_cpus)
            room = [at for at in pool.nodes if free[at] >= need and placed[n, at] < (pool.per_node or 999)]
            assert room, (cpus, pools)
            free[at := rng.choice(room)] -= need
            placed[n, at] += 1
