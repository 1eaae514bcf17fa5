"""What an input costs the driver, with 1 and with 8 unfused steps.

    python benchmarks/executors/driver_cpu.py [--engines ...] [--inputs 300]

Packing is turned off, so each input is a message. "Ours" is the CPU time of the thread that runs the pipeline, and of
those that talk to workers and feeds. "Process" adds Ray's client, and the scheduler of Ray Data or Xenna. The clock
starts at the first output, so starting workers is left out.
"""

import argparse
import sys
import threading
import time
from unittest import mock

from curator_exec import Pipeline, Resources, stage
from curator_exec._driver import feeder
from curator_exec._planning import bundle_size
from curator_exec_backends.testing import SimulatedCluster

ENGINES = ["ray_data", "ray_actor_pool", "xenna"]


def our_cpu_s():
    ours = [thread for thread in threading.enumerate() if thread.name == "curator-exec-hub"]
    return time.thread_time() + sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in ours)


def cost_ms(engine, steps, inputs):
    """The CPU time for each input: ours, and the whole process's."""
    pipeline = Pipeline("p", [stage(abs, num_workers=1, resources=Resources(cpus=0.25))] * steps)
    clocks, total = [], 0
    with mock.patch.object(bundle_size, "MOST_TASKS", 1), mock.patch.object(feeder, "MOST_TASKS", 1):
        for count, output in enumerate(pipeline.stream(range(inputs + 1), backend=engine, progress=False)):
            total += output
            if count in (0, inputs):
                clocks.append((our_cpu_s(), time.process_time()))
    if total != sum(range(inputs + 1)):
        sys.exit(f"wrong outputs on {engine}")
    return [(end - start) / inputs * 1000 for start, end in zip(*clocks, strict=True)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--inputs", type=int, default=300)
    args = parser.parse_args()
    print(
        "| Engine | Ours, 1 step | Ours, 8 steps | Process, 1 step | Process, 8 steps |\n|---|--:|--:|--:|--:|"
    )
    with SimulatedCluster(head_cpus=2):
        for engine in args.engines:
            figures = zip(*(cost_ms(engine, steps, args.inputs) for steps in (1, 8)), strict=True)
            print(
                f"| {engine} | {' | '.join(f'{ms:.1f} ms' for pair in figures for ms in pair)} |", flush=True
            )


if __name__ == "__main__":
    main()
