"""How time and the driver's memory grow with the input, and what one message costs the driver.

    python benchmarks/executors/scale.py

Exits with 1 if a million tiny tasks take a minute on the actor pool, if ten times the input takes more than ten
times as long, or if the driver's memory grows by more than 100 MB.
"""

import argparse
import dataclasses
import sys
import time
from pathlib import Path
from unittest import mock

from our_side import pipeline_of
from workloads import WORKLOADS

from curator_exec._running import pace
from curator_exec_backends.testing import SimulatedCluster

ENGINES = ["ray_data", "ray_actor_pool", "xenna"]


def _driver_mb():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def stream(workload, engine):
    """Seconds, and the peak growth of this process's memory."""
    before, started, peak, total = _driver_mb(), time.perf_counter(), 0, 0
    inputs = (n for n in range(workload.tasks))
    for count, output in enumerate(pipeline_of(workload).stream(inputs, backend=engine, progress=False)):
        total += output
        if count % max(1, workload.tasks // 100) == 0:
            peak = max(peak, _driver_mb() - before)
    if total != sum(range(workload.tasks)):
        sys.exit(f"wrong outputs on {engine}")
    return time.perf_counter() - started, peak


def message_cost_ms(engine, messages=1000):
    """The driver's CPU time for each further message, with packing turned off."""
    used = []
    with mock.patch.object(pace, "MOST_TASKS", 1):
        for tasks in (100, 100 + messages):
            before = time.process_time()
            stream(dataclasses.replace(WORKLOADS["tiny"], tasks=tasks), engine)
            used.append(time.process_time() - before)
    return (used[1] - used[0]) / messages * 1000


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--workloads", nargs="*", default=["tiny", "big", "tiny-unfused", "big-unfused"])
    args, missed = parser.parse_args(), []
    cpus = max((WORKLOADS[name].cpus for name in args.workloads), default=2)
    with SimulatedCluster(head_cpus=cpus, object_store_mb=4000):
        for engine in args.engines:
            stream(WORKLOADS["one"], engine)
            seconds, grown = stream(dataclasses.replace(WORKLOADS["tiny"], tasks=10**6), engine)
            print(f"{engine}: a million tiny tasks in {seconds:.1f} s, driver +{grown:.0f} MB", flush=True)
            missed += [f"a million on {engine}"] * (
                grown > 100 or (engine == "ray_actor_pool" and seconds > 60)
            )
            print(
                f"{engine}: {message_cost_ms(engine):.2f} ms of the driver's CPU for each message", flush=True
            )
            for name in args.workloads:
                once, _ = stream(WORKLOADS[name], engine)
                tenfold, grown = stream(
                    dataclasses.replace(WORKLOADS[name], tasks=10 * WORKLOADS[name].tasks), engine
                )
                print(
                    f"{engine}: {name} {once:.1f} s, ten times that {tenfold:.1f} s, driver +{grown:.0f} MB",
                    flush=True,
                )
                missed += [f"{name} on {engine}"] * (tenfold > 10 * once or grown > 100)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
