"""Properties of placement and the fit check, on seeded random clusters and stages."""

import itertools
import math
import random
import re
from collections import Counter

import pytest

from curator_exec import CapacityError, Pipeline, Placement, Resources, stage
from curator_exec._planning.fit import check_fit, floor_of, worker_count
from curator_exec._planning.placement import Request, place
from curator_exec.backend import Cluster, Node


def random_case(seed):
    rng = random.Random(seed)
    nodes = [Node(id="head", head=True)] + [
        Node(
            id=f"n{n}",
            cpus=rng.choice([2, 3, 4, 8]),
            gpus=rng.choice([0, 0, 1]),
            labels={"z": rng.choice("ab")},
        )
        for n in range(rng.randint(1, 3))
    ]
    stages = [
        stage(
            abs,
            resources=Resources(cpus=rng.choice([0.5, 1, 1, 2, 3]), gpus=rng.choice([0, 0, 0, 0.5])),
            labels=rng.choice([None, None, {"z": "a"}]),
            placement=rng.choice([None, None, None, Placement(spread="strict")]),
            **rng.choice(
                [{"num_workers": rng.randint(1, 3)}, {"num_workers_per_node": 1}, {"min_workers": 2}]
            ),
        )
        for _ in range(rng.randint(1, 3))
    ]
    return stages, nodes


def is_legal(steps, layout, nodes):
    """The rules, written again without the planner's books. No node here has more than one GPU."""
    for node in nodes:
        here = [(step.settings, counts[node.id]) for step, counts in zip(steps, layout, strict=True)]
        for field in ("cpus", "gpus"):
            if sum(getattr(s.resources, field) * count for s, count in here) > getattr(node, field):
                return False
        for settings, count in here:
            capped = settings.placement.spread == "strict" or "per_node" in str(settings.sizing)
            if (capped and count > 1) or (count and settings.labels and node.labels.get("z") != "a"):
                return False
    return True


def exists_layout(steps, nodes):
    ids = [node.id for node in nodes if node.cpus]
    choices = [map(Counter, itertools.combinations_with_replacement(ids, floor_of(step))) for step in steps]
    return any(is_legal(steps, layout, nodes) for layout in itertools.product(*choices))


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_a_plan_is_refused_exactly_when_no_layout_exists(first):
    outcomes = Counter()
    for seed in range(first, first + 100):
        stages, nodes = random_case(seed)
        spec = Pipeline("p", stages).compile()
        layout = place([Request(settings=s.settings, floor=floor_of(s), want=20) for s in spec.steps], nodes)
        outcomes[fits := exists_layout(spec.steps, nodes)] += 1
        assert (layout is not None) == fits, seed
        if fits:
            check_fit(spec, Cluster(nodes=nodes))
            assert is_legal(spec.steps, layout, nodes), seed
            assert all(c.total() >= floor_of(s) for s, c in zip(spec.steps, layout, strict=True)), seed
        else:
            with pytest.raises(CapacityError):
                check_fit(spec, Cluster(nodes=nodes))
    assert min(outcomes[True], outcomes[False]) > 10


def test_the_suggested_change_fits():
    followed = 0
    for seed in range(400):
        stages, nodes = random_case(seed)
        spec = Pipeline("p", stages).compile()
        try:
            check_fit(spec, Cluster(nodes=nodes))
        except CapacityError as error:
            if advice := re.search(r"To fit, on '(\w+)', use with_\((.*)\)", str(error)):
                changes = {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", advice[2])}
                fixed = [s.stage.with_(**changes) if s.name == advice[1] else s.stage for s in spec.stages]
                check_fit(Pipeline("p", fixed).compile(), Cluster(nodes=nodes))
                followed += 1
    assert followed > 10


@pytest.mark.parametrize("seed", range(20))
def test_per_node_counts_only_eligible_nodes(seed):
    rng = random.Random(seed)
    nodes = [Node(id=str(n), cpus=rng.choice([0, 1, 4, 8])) for n in range(rng.randint(1, 12))]
    nodes.append(Node(id="sure", cpus=4))
    per_node = rng.choice([0.1, 0.5, 1, 2])
    spec = Pipeline("p", [stage(abs, num_workers_per_node=per_node, resources=Resources(cpus=2))]).compile()
    expected = math.ceil(round(per_node * sum(node.cpus >= 4 for node in nodes), 6))
    assert worker_count(spec.steps[0], spec, Cluster(nodes=nodes)).maximum == expected


@pytest.mark.parametrize(("wanted", "card"), [(10, 80), (10, 250), (0.001, 250), (80, 80), (26.67, 80)])
def test_gpu_memory_rounds_up(wanted, card):
    share = Node(id="n", gpus=1, gpu_memory_gb=card).resolve(Resources(gpu_memory_gb=wanted)).gpus
    assert wanted <= share * card < wanted + card / 9999


def test_gpu_memory_is_never_guessed():
    spec = Pipeline("p", [stage(abs, resources=Resources(gpu_memory_gb=1))]).compile()
    with pytest.raises(CapacityError, match="never guessed"):
        check_fit(spec, Cluster(nodes=[Node(id="n", cpus=4, gpus=1)]))


def test_a_gpu_share_cannot_span_two_devices():
    spec = Pipeline("p", [stage(abs, resources=Resources(gpus=0.6), num_workers=3)]).compile()
    with pytest.raises(CapacityError, match="only 2 fit"):
        check_fit(spec, Cluster(nodes=[Node(id="n", cpus=8, gpus=2)]))
