"""What `translate` gives Xenna, and when it gives the phase to the actor pool instead."""

import json

import attrs
import pytest

from curator_exec import Pipeline, Placement, Resources, stage
from curator_exec.backend import Cluster, Node
from curator_exec_backends.xenna import XennaBackend

WORKER = {"cpus": 8, "gpus": 1, "gpu_memory_gb": 40, "memory_gb": 9, "custom": {"x": 4}, "labels": {"z": "a"}}
NODES = [Node(id="head", head=True), Node(id="a", **WORKER), Node(id="b", **WORKER)]


def plan_of(*settings, nodes=NODES):
    stages = [stage(abs, name=f"s{n}", **each) for n, each in enumerate(settings)]
    plan = XennaBackend().translate(Pipeline("p", stages).compile(fuse=False), Cluster(nodes=nodes))
    return plan, [json.loads(json.dumps(step.native)) for step in plan.steps]


def test_each_setting_has_its_place():
    resources = Resources(cpus=1, gpu_memory_gb=10)
    plan, (native,) = plan_of(
        {"num_workers_per_node": 2, "max_calls": 5, "resources": resources, "env": {"A": "b"}}
    )
    assert (plan.scheduler, plan.reason) == ("Xenna", "")
    assert native == {
        "stage_spec": {"num_workers": 4, "slots_per_actor": 2},
        "options": {"num_cpus": 1, "num_gpus": 0.25, "runtime_env": {"env_vars": {"A": "b"}}},
        "start_on": {"a": 2, "b": 2},
        "max_calls": 5,
        "child_process": True,
    }


def test_stages_without_a_count_go_to_the_autoscaler():
    _, (unsized, bounded) = plan_of({}, {"min_workers": 2, "initial_workers": 3, "max_workers": 4})
    assert unsized["autoscaler"] == {"min": 1, "initial": 12, "max": 16}
    assert bounded["autoscaler"] == {"min": 2, "initial": 3, "max": 4}
    assert [native["stage_spec"].get("num_workers") for native in (unsized, bounded)] == [None, None]


@pytest.mark.parametrize(
    ("settings", "start_on"),
    [
        ({"resources": Resources(memory_gb=4)}, {"a": 2, "b": 2}),
        ({"resources": Resources(custom={"x": 4})}, {"a": 1, "b": 1}),
        ({"placement": Placement(node="b"), "num_workers": 2}, {"b": 2}),
        ({"placement": Placement(spread="even"), "num_workers": 4}, {"a": 2, "b": 2}),
    ],
)
def test_its_planner_is_told_what_it_cannot_know(settings, start_on):
    plan, (native, other) = plan_of(settings, {"num_workers": 1})
    assert (plan.scheduler, native["start_on"], native["pinned"], "pinned" in other) == (
        "Xenna",
        start_on,
        True,
        False,
    )


def test_too_few_cpus():
    laptop = [Node(id="a", cpus=2)]
    _, natives = plan_of({}, {}, {}, nodes=laptop)
    assert sorted(native["options"]["num_cpus"] for native in natives) == [0.5, 0.5, 1]
    assert sum(native.get("takes_turns", False) for native in natives) == 2
    assert "promise them room" in plan_of({}, {}, {}, {}, nodes=laptop)[0].reason


def test_gpus_that_xenna_cannot_tell_apart():
    by_memory = {"resources": Resources(gpu_memory_gb=10), "num_workers": 1}
    unequal = [NODES[1], attrs.evolve(NODES[2], gpu_memory_gb=80)]
    assert "a different share of a GPU" in plan_of(by_memory, nodes=unequal)[0].reason


def test_a_head_with_cpus_is_hidden_from_the_planner_or_else_the_stage_is_pinned():
    nodes, off_head = (
        [Node(id="head", head=True, cpus=4), NODES[1]],
        {"placement": Placement(exclude_head=True)},
    )
    assert plan_of(off_head, nodes=nodes)[1][0]["autoscaler"]["max"] == 8
    assert list(plan_of(off_head, {}, nodes=nodes)[1][0]["start_on"]) == ["a"]


@pytest.mark.parametrize(
    ("has_curator", "advice"),
    [(False, "install curator-exec[xenna]"), (True, "NeMo Curator pins an older one")],
)
def test_another_release_gets_advice(monkeypatch, has_curator, advice):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.2.0")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: has_curator)
    assert advice in XennaBackend().missing()
