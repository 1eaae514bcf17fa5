"""A pipeline on Ray on Spark, on this machine. Spark gives each of two nodes half of one declared GPU."""

import argparse
import os
import sys
from pathlib import Path

from curator_exec import CuratorError, Pipeline, ProcessingStage, Resources
from curator_exec_backends.spark import ray_on_spark

SPARK = {
    "spark.worker.resource.gpu.amount": "1",
    "spark.worker.resource.gpu.discoveryScript": str(Path(__file__).resolve().with_name("discover_gpus.sh")),
    "spark.executor.resource.gpu.amount": "1",
    "spark.task.resource.gpu.amount": "0.5",
}


class Score(ProcessingStage[str, tuple[str, int]]):
    resources = Resources(cpus=0.5, gpus=0.5)

    def num_workers_per_node(self) -> int:
        return 1

    def process(self, task: str) -> tuple[str, int]:
        return os.environ["CUDA_VISIBLE_DEVICES"], len(task)  # Stands for a model.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="ray_data, ray_actor_pool or xenna")
    parser.add_argument("--cpus-per-node", type=int, help="instead of half of the executor's 4 cores")
    parser.add_argument("--gpus-per-node", type=float, help="instead of Spark's 0.5")
    args = parser.parse_args()
    texts = [f"document {number}" for number in range(20)]
    try:
        with ray_on_spark(
            master="local-cluster[1,4,1024]",
            conf=SPARK,
            cpus_per_node=args.cpus_per_node,
            gpus_per_node=args.gpus_per_node,
        ) as address:
            result = Pipeline("spark", [Score()]).run(texts, backend=args.backend, address=address)
    except CuratorError as error:
        print(error, file=sys.stderr)
        return 1
    devices = ", ".join(sorted({device for device, _ in result.outputs}))
    nodes = len(result.stages["Score"].workers_per_node)
    print(f"scored {len(result.outputs)} texts on {nodes} node(s), with GPU {devices}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
