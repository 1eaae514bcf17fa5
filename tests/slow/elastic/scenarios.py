"""Drivers for test_autoscaler.py. `python scenarios.py NAME ARGS` prints a function's value as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray.autoscaler.sdk import request_resources
from ray.autoscaler.v2.sdk import get_cluster_status

from curator_exec import CapacityError, Pipeline, Placement, ProcessingStage, Resources, stage
from curator_exec.backend import Node
from curator_exec.pool import Pool
from curator_exec_backends._ray.autoscaler import Autoscaler
from curator_exec_backends._ray.internals import cluster_status
from curator_exec_backends._ray.nodes import NodeReader
from curator_exec_backends.ray_actor_pool import RayActorPoolBackend


def here(_=None):
    return ray.get_runtime_context().get_node_id()


def pause_until_two_nodes_work(folder):
    Path(folder, here()).touch()
    if len(list(Path(folder).iterdir())) < 2:
        time.sleep(0.3)
    return here()


class OnEachNode(ProcessingStage):
    resources = Resources(cpus=0)

    def __init__(self, folder):
        self.folder = folder

    def num_workers_per_node(self):
        return 1

    def setup_on_node(self, node):
        with Path(self.folder, node.node_id).open("a") as record:
            record.write("once")

    def process(self, task):
        assert Path(self.folder, here()).exists()
        return task


def workers():
    return [
        node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" not in node["Resources"]
    ]


def demand():
    return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())


def await_empty():
    while workers():
        time.sleep(0.2)


def refusal(step, **options):
    try:
        Pipeline("refused", [step]).run([1], **{"backend": "ray_actor_pool", **options})
    except CapacityError as error:
        return {"error": str(error), "demand": demand()}


def grows(backend):
    await_empty()
    with tempfile.TemporaryDirectory() as seen, tempfile.TemporaryDirectory() as prepared:

        def inputs():
            """Work goes on until a second node has its workers, however slow this machine is."""
            while min(len(list(Path(folder).iterdir())) for folder in (seen, prepared)) < 2:
                yield seen
            yield from [seen] * 10

        stages = [stage(pause_until_two_nodes_work).with_(resources=Resources(cpus=2)), OnEachNode(prepared)]
        result = Pipeline("grows", stages).run(inputs(), backend=backend)
        left = demand()
        await_empty()
        return {
            "worked_on": sorted(set(result.outputs)),
            "prepared": {path.name: path.read_text() for path in Path(prepared).iterdir()},
            "per_node": result.stages["OnEachNode"].workers_per_node,
            "demand": left,
            "notes": result.notes,
        }


def pool_grows_and_lets_go():
    await_empty()
    with Pool(backend="ray_actor_pool") as pool, tempfile.TemporaryDirectory() as seen:
        nodes = set(pool.map(pause_until_two_nodes_work, [seen] * 2000, chunksize=1))
        await_empty()
        return {"nodes": len(nodes), "demand": demand()}


def labelled_gpu():
    def labels(_):
        return ray.get_runtime_context().get_node_labels()["zone"]

    request_resources(bundles=[{"elsewhere": 1}])
    step = stage(labels).with_(resources=Resources(cpus=0, gpus=0.5), labels={"zone": "b"})
    outputs = Pipeline("gpu", [step]).run([1], backend="ray_actor_pool").outputs
    demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands
    others = [b.bundle for d in demands.cluster_constraint_demand for b in d.bundles_by_count]
    request_resources(bundles=[])
    return {"outputs": outputs, "others": others, "zones": [n["Labels"].get("zone") for n in ray.nodes()]}


def strict_spread():
    await_empty()
    apart = Placement(spread="strict")
    step = stage(here).with_(num_workers=2, placement=apart, resources=Resources(cpus=0.25))
    # Both workers would fit on the node that this one holds.
    with Pool(min_processes=1, resources=Resources(cpus=0.25), backend="ray_actor_pool") as pool:
        pool.apply(int)
        result = Pipeline("strict", [step]).run(range(4), backend="ray_actor_pool")
        return {"per_node": list(result.stages["here"].workers_per_node.values()), "nodes": len(workers())}


def impossible():
    step = stage(here).with_(resources=Resources(custom={"quantum": 1}))
    declared = RayActorPoolBackend(spare_nodes=[{"cpus": 2, "count": 2}])
    return {
        "declared": refusal(step, backend=declared),
        "deadline": refusal(step, startup_timeout_s=0),
        "static": refusal(step, backend=RayActorPoolBackend(autoscaling=False)),
    }


def verdict():
    return {
        "shape": refusal(stage(here).with_(resources=Resources(cpus=64))),
        # The fake provider's node types cannot declare RAM, so that a request for any is refused.
        "ram": refusal(stage(here).with_(resources=Resources(memory_gb=1))),
        "count": refusal(stage(here).with_(num_workers=3, resources=Resources(cpus=0, gpus=1))),
    }


def can_grow():
    """Asked once the monitor has reported, and with CPUs in the list of nodes."""
    gcs = ray.experimental.internal_kv.internal_kv_get_gcs_client()
    while b"autoscaler_report" not in (gcs.internal_kv_get(b"__autoscaling_status", None) or b""):
        if cluster_status().autoscaling_state.last_seen_cluster_resource_state_version:
            break
        time.sleep(0.2)
    nodes = NodeReader(Pipeline("any", [stage(here)]).compile()).nodes()
    return Autoscaler(None, ()).describe([*nodes, Node(id="up", cpus=1)]).can_grow


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
