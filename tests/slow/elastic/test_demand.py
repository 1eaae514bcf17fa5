"""What a run asks for. The engine is the local one, on a make-believe cluster that grants every demand."""

import time

import pytest

from curator_exec import CapacityError, Pipeline, Placement, Resources, stage
from curator_exec.backend import Cluster, Node, Plan, PoolPlan
from curator_exec_backends._ray.autoscaler import Autoscaler, _parts
from curator_exec_backends.local import LocalBackend
from curator_exec_backends.local.engine import LocalEngine


class Obliging(LocalEngine):
    """Adds a node of 2 CPUs whenever a worker that it could hold is lacking."""

    def __init__(self):
        super().__init__()
        self.nodes, self.requests = [Node(id="head", head=True)], []

    def start(self, slot):
        slot.runner.echo = print  # Its workers are still objects in this process.
        super().start(slot)

    def cluster(self):
        return Cluster(nodes=self.seen(), can_grow=True)

    def seen(self):
        if self.requests and any(not d.settings.resources.gpus for d in self.requests[-1]):
            self.nodes.append(Node(id=f"node{len(self.nodes)}", cpus=2))
        return list(self.nodes)

    def request_nodes(self, lacking):
        self.requests.append(list(lacking))
        return ()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("curator_exec._scheduler.engine._SURVEY_S", 0.05)
    engine = Obliging()

    class Backend(LocalBackend):
        single_process = False

        def translate(self, spec, cluster):
            return Plan(steps=list(map(PoolPlan.of, spec.steps)))

        def open(self, *_):
            return engine

    def start(stages, inputs, **options):
        inputs = range(inputs) if isinstance(inputs, int) else inputs
        return Pipeline("demand", stages).run(inputs, backend=Backend(), **options)

    start.engine = engine
    return start


@stage
def slow(task):
    time.sleep(0.02)
    return task


@stage
def quick(task):
    return task


def test_a_backlog_asks_for_nodes_and_the_demand_ends_with_it(run):
    assert run([slow.with_(resources=Resources(cpus=2))], 150).outputs == list(range(150))
    assert len(run.engine.nodes) > 2
    assert run.engine.requests[-1] == []


def test_a_per_node_stage_asks_for_one_node(run):
    assert len(run([slow.with_(num_workers_per_node=1)], 100).outputs) == 100
    assert len(run.engine.nodes) == 2


def test_no_nodes_are_summoned_that_a_per_node_stage_would_fill(run):
    stages = [quick.with_(num_workers_per_node=2), slow]
    assert len(run(stages, 150).outputs) == 150
    assert len(run.engine.nodes) == 2


def test_a_strict_pool_asks_for_one_node_a_worker(run):
    result = run([slow.with_(num_workers=3, placement=Placement(spread="strict"))], 10)
    assert list(result.stages["slow"].workers_per_node.values()) == [1, 1, 1]
    assert len(run.engine.nodes) == 4


def test_a_stage_summons_nothing_more_while_another_is_waited_for(run):
    with pytest.raises(CapacityError, match="startup_timeout_s"):
        run([slow, quick.with_(resources=Resources(gpus=1), num_workers=1)], 1000, startup_timeout_s=1)
    assert len(run.engine.nodes) == 2


def test_the_wait_for_a_later_stages_node_begins_while_earlier_ones_work(run):
    seen = []
    inputs = (seen.append(n) or n for n in range(10_000))
    with pytest.raises(CapacityError, match="stage 'quick' needs a worker with 1 CPU, 1 GPU"):
        run([slow, quick.with_(resources=Resources(gpus=1))], inputs, startup_timeout_s=1)
    assert len(seen) < 10_000


def test_spare_nodes_that_have_arrived_are_left_out(monkeypatch):
    monkeypatch.setattr("curator_exec_backends._ray.autoscaler.autoscaler_version", lambda: None)
    entries = [{"name": "plain", "cpus": 4, "count": 2}, {"name": "chip", "cpus": 4, "custom": {"chip": 1}}]
    autoscaler = Autoscaler(None, Cluster.from_dict({"spare": entries}).spare)
    head, plain = Node(id="h", cpus=4, head=True), Node(id="p", cpus=4, memory_gb=15.2)
    chip = Node(id="c", cpus=4, custom={"chip": 1, "accelerator_type:X": 1})

    def spare(*nodes):
        cluster = autoscaler.describe([head, *nodes])
        assert cluster.can_grow == bool(cluster.spare)
        return sorted(node.id for node in cluster.spare)

    assert spare() == spare(Node(id="other", cpus=8)) == ["chip", "plain-0", "plain-1"]
    assert spare(chip) == ["plain-0", "plain-1"]
    assert spare(plain) == ["chip", "plain-0"]
    assert spare(plain, chip, plain) == []


def test_groups_that_are_granted_whole_can_fill_any_capacity():
    for count in range(1, 70):
        parts = sorted(_parts(count), reverse=True)
        assert sum(parts) == count
        for room in range(count + 1):
            for part in parts:
                room -= part if part <= room else 0
            assert room == 0
