"""A pipeline that brings up its own machines: CPU nodes to decode, and one with Neuron cores to score."""

import argparse
import sys
import time

from curator_exec import CuratorError, NodeInfo, Pipeline, ProcessingStage, Resources, stage


@stage
def decode(clip: int) -> int:
    time.sleep(0.25)  # Stands for real work.
    return clip


class Score(ProcessingStage[int, int]):
    resources = Resources(cpus=0.5, custom={"neuron_cores": 1})

    def num_workers_per_node(self) -> int:
        return 2

    def setup_on_node(self, node: NodeInfo) -> None:
        print(f"fetching the model on the node {node.node_id[:12]}")

    def process(self, task: int) -> int:
        return task * task


pipeline = Pipeline("scale_from_zero", [decode, Score()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="ray_data, ray_actor_pool or xenna")
    parser.add_argument("--clips", type=int, default=300)
    args = parser.parse_args()
    try:
        result = pipeline.run(range(args.clips), backend=args.backend, startup_timeout_s=300)
    except CuratorError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"scored {len(result.outputs)} clips; their sum is {sum(result.outputs)}")
    for name, stats in result.stages.items():
        print(f"{name}: workers on each node: {sorted(stats.workers_per_node.values())}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
