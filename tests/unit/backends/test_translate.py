import json

import pytest

from curator_exec import Pipeline, Resources, SpecError, stage
from curator_exec.backend import Cluster, Node
from curator_exec_backends.ray_actor_pool import RayActorPoolBackend
from curator_exec_backends.ray_data import RayDataBackend

CLUSTER = Cluster(
    nodes=[
        Node(id="head", head=True),
        *(Node(id=name, cpus=8, gpus=1, gpu_memory_gb=40, memory_gb=9, custom={"x": 4}) for name in "ab"),
    ]
)
SPEC = Pipeline(
    "p",
    [
        stage(
            abs,
            num_workers_per_node=2,
            max_calls=5,
            resources=Resources(cpus=1, gpu_memory_gb=10, memory_gb=2, custom={"x": 1}),
            env={"A": "b"},
        )
    ],
).compile()
OPTIONS = {
    "num_cpus": 1,
    "num_gpus": 0.25,
    "memory": 2 * 2**30,
    "resources": {"x": 1},
    "runtime_env": {"env_vars": {"A": "b"}},
}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        (
            RayDataBackend(),
            {
                "compute": {
                    "min_size": 4,
                    "initial_size": 4,
                    "max_size": 4,
                    "max_tasks_in_flight_per_actor": 2,
                },
                "options": {
                    **OPTIONS,
                    "resources": {"x": 1, "node:__internal_implicit_resource_step0": 0.5},
                    "label_selector": {"curator-exec/step": "!s0", "ray.io/node-id": "in(a,b)"},
                },
                "child_process": True,
            },
        ),
        (
            RayActorPoolBackend(),
            {"workers": "num_workers_per_node=2", "gpu_memory_gb": 10, "child_process": False},
        ),
    ],
)
def test_native_settings_are_plain_data(backend, expected):
    native = json.loads(json.dumps(backend.translate(SPEC, CLUSTER).steps[0].native))
    expected = {"options": OPTIONS, "max_calls": 5} | expected
    assert {name: native[name] for name in expected} == expected


def test_typed_options_are_checked():
    with pytest.raises(SpecError, match="backend 'ray_data': num_cpus='4': use a whole number"):
        RayDataBackend(num_cpus="4")
