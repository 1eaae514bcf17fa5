"""Run 200 one-CPU jobs on a cluster that may have no worker nodes yet."""

import time
from collections import Counter

import ray

from curator_exec import Resources
from curator_exec.pool import Pool


def job(seconds: float) -> str:
    time.sleep(seconds)  # Stands for real work.
    return str(ray.get_runtime_context().get_node_id())


if __name__ == "__main__":
    with Pool(resources=Resources(cpus=1)) as pool:
        began = time.monotonic()
        nodes = Counter(pool.map(job, [2] * 200))
        print(f"{nodes.total()} jobs in {time.monotonic() - began:.0f} s; by node: {sorted(nodes.values())}")
