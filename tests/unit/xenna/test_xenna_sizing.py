"""Xenna's real planner under our bounds, with measurements made up and no cluster."""

import random
from collections import Counter

import pytest

from curator_exec.backend import Node

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("xenna")]


class Pools:
    """Each stage is (cpus, least, initial, most), and then optionally a dictionary of further settings."""

    def __init__(self, nodes, *stages):
        from curator_exec_backends.xenna.planner import needs_of
        from curator_exec_backends.xenna.sizer import Sizer, StageSizing

        sizings = []
        for cpus, least, initial, most, *more in stages:
            options = dict(*more)
            needs = needs_of(cpus, options.pop("gpus", 0))
            sizings.append(StageSizing(needs=needs, minimum=least, initial=initial, maximum=most, **options))
        self.sizer = Sizer(sizings, nodes)
        self.layout = self.sizer.start()

    def after(self, seconds, loads=None, may_remove=True):
        self.sizer.measure(loads or [50] * len(seconds), [[(s, 1)] if s else [] for s in seconds])
        self.layout = self.sizer.resize(self.layout, may_remove=may_remove)
        return [len(workers) for workers in self.layout]

    def nodes_of(self, position):
        return Counter(worker.resources[0].node for worker in self.layout[position].values())


def machine(cpus, **more):
    return [Node(id="a", cpus=cpus, **more)]


def test_a_pinned_stage_grows_only_where_it_has_places():
    nodes = [Node(id=name, cpus=8) for name in "ab"]
    pools = Pools(nodes, (1, 1, 1, 6, {"start_on": {"a": 1, "b": 2}, "is_pinned": True}))
    assert (pools.after([1]), pools.nodes_of(0)) == ([3], {"a": 1, "b": 2})


def test_the_slow_stage_gets_the_workers():
    pools = Pools(machine(8), (1, 1, 3, 8), (1, 1, 3, 8), (1, 1, 2, 8))
    assert pools.after([0.05, 0.4, None]) == [3, 3, 2]
    assert pools.after([0.05, 0.4, 0.05], may_remove=False) == [3, 3, 2]
    running = set(pools.layout[1])
    assert pools.after([0.05, 0.4, 0.05]) == [1, 6, 1]
    assert running < set(pools.layout[1])


def test_a_small_gain_moves_no_worker():
    pools = Pools(machine(3), (1, 1, 2, 3), (1, 1, 1, 3))
    assert pools.after([1, 1.02]) == [2, 1]
    assert pools.after([1, 3]) == [1, 2]


def test_a_pool_follows_its_load():
    pools = Pools(machine(64), (1, 2, 3, 20, {"shrinks": True}), (1, 1, 1, 64))
    assert pools.after([1, 1], loads=[9, 4]) == [9, 4]
    assert pools.after([1, 1], loads=[99, 4]) == [20, 4]
    assert [pools.after([1, 1], loads=[0, 0]) for _ in range(5)] == [[20, 4]] * 4 + [[2, 4]]


def test_named_nodes_are_used():
    nodes = [Node(id="a", cpus=2), Node(id="b", cpus=8)]
    pools = Pools(nodes, (1, 1, 1, 10), (1, 4, 4, 4, {"start_on": {"a": 2, "b": 2}}))
    assert pools.after([9, 0.1]) == [6, 4]
    assert pools.nodes_of(1) == {"a": 2, "b": 2}


def test_fractions_add_up_and_other_jobs_keep_their_cpus():
    tenths = (0.1, 10, 10, 10, {"gpus": 0.1})
    pools = Pools(machine(3, gpus=1, in_use={"CPU": 1}), tenths, (0, 1, 1, 8), (1, 1, 1, 3))
    assert pools.after([1, 1, 1]) == [10, 8, 1]


@pytest.mark.parametrize("seed", range(40))
def test_bounds_and_room_always_hold(seed):
    chance = random.Random(seed)
    nodes = [Node(id=str(n), cpus=chance.choice([8, 9, 16])) for n in range(chance.randint(2, 4))]
    stages = []
    for _ in range(chance.randint(1, 4)):
        least, initial = sorted(chance.choices([1, 2], k=2))
        most = chance.choice([initial, 3, 5, 40])
        stages.append(
            (chance.choice([0, 0.5, 1, 1.5]), least, initial, most, {"shrinks": chance.random() < 0.5})
        )
    pools = Pools(nodes, *stages)
    for _ in range(12):
        counts = pools.after(
            [chance.choice([None, 0.01, 0.3, 9]) for _ in stages],
            [chance.choice([0, 0, 3, 99]) for _ in stages],
            may_remove=chance.random() < 0.8,
        )
        assert all(stage[1] <= count <= stage[3] for stage, count in zip(stages, counts, strict=True))
        for node in nodes:
            assert sum(stage[0] * pools.nodes_of(n)[node.id] for n, stage in enumerate(stages)) <= node.cpus


def test_bundles_that_only_wait_for_other_processes_need_no_workers():
    pools = Pools(machine(8), (1, 1, 1, 8))
    pools.sizer.note_work(0, 0.001)
    assert pools.after([1], loads=[20]) == [1]
