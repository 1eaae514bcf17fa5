"""Conformance tests of sizing, resources and placement, as seen from inside workers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from curator_exec import CapacityError, Pipeline, Placement, Resources, stage
from curator_exec.testing._probes import Log, Probe, wait_until


def _where(log: Log, cluster: Any, stage_name: str) -> dict[str, int]:
    names = {node_id: name for name, node_id in cluster.ids.items()}
    return {names[node]: count for node, count in log.count("setup", "node", stage=stage_name).items()}


class Placing:
    def test_per_node_is_exact_behind_a_stage_that_holds_cpus(
        self, backend: Any, cluster: Any, log: Log
    ) -> None:
        first = Probe(log, "first").with_(num_workers=1, resources=Resources(cpus=2))
        second = Probe(log, "second").with_(
            num_workers_per_node=2, resources=Resources(custom={"neuron_cores": 1})
        )
        assert Pipeline("p", [first, second]).run(range(20), backend=backend).outputs == list(range(20))
        assert _where(log, cluster, "second") == {"large": 2, "small": 2}
        seen = [(e["node"], e["NEURON_RT_VISIBLE_CORES"]) for e in log.of("setup", stage="second")]
        assert sorted(seen) == sorted(
            (cluster.ids[name], core) for name in ("large", "small") for core in "01"
        )
        assert log.count("setup", "NEURON_RT_NUM_CORES", stage="second") == {"1": 4}
        assert log.count("setup", "OMP_NUM_THREADS") == {"2": 1, "1": 4}
        assert [e["NEURON_RT_VISIBLE_CORES"] for e in log.of("setup", stage="first")] == [""]

    def test_per_node_is_a_cap_and_takes_fractions(self, backend: Any, cluster: Any, log: Log) -> None:
        wide = Probe(log, "wide").with_(num_workers_per_node=2, resources=Resources(cpus=1.5))
        half = Probe(log, "half").with_(num_workers_per_node=0.5, resources=Resources(cpus=0))
        result = Pipeline("p", [wide, half]).run(range(6), backend=backend)
        assert _where(log, cluster, "wide") == {"large": 2, "small": 1}
        assert any("only 3 of 4 workers fit" in note for note in result.notes)
        assert _where(log, cluster, "half") in ({"large": 1}, {"small": 1})

    def test_gpus_are_shared_and_hidden_from_others(self, backend: Any, cluster: Any, log: Log) -> None:
        half = Probe(log, "half").with_(num_workers=3, resources=Resources(cpus=0.5, gpus=0.5))
        by_memory = Probe(log, "by_memory").with_(
            num_workers=1, resources=Resources(cpus=0.5, gpu_memory_gb=40)
        )
        plain = Probe(log, "plain").with_(num_workers=1, labels={"zone": "a"}, env={"FLAVOUR": "mint"})
        Pipeline("p", [half, by_memory, plain]).run(range(6), backend=backend)
        assert log.count("setup", "CUDA_VISIBLE_DEVICES") == {"0": 2, "1": 2, "": 1}
        assert log.count("setup", "node") == {cluster.ids["large"]: 5}
        for event in log.of("setup"):
            gpu = event["CUDA_VISIBLE_DEVICES"]
            assert (event["devices"], event["FLAVOUR"]) == (({"GPU": [gpu]}, None) if gpu else ({}, "mint"))

    def test_placement_is_followed(self, backend: Any, cluster: Any, log: Log) -> None:
        small, two = cluster.ids["small"], {"num_workers": 2}
        stages = [
            Probe(log, "soft").with_(
                placement=Placement(node=small, soft=True), resources=Resources(cpus=0.5, memory_gb=3), **two
            ),
            Probe(log, "strict").with_(placement=Placement(spread="strict", exclude_head=True), **two),
            Probe(log, "pinned").with_(
                placement=Placement(node=small), resources=Resources(cpus=0.5), num_workers=1
            ),
        ]
        Pipeline("p", stages).run(range(4), backend=backend)
        assert _where(log, cluster, "soft") == _where(log, cluster, "strict") == {"large": 1, "small": 1}
        assert _where(log, cluster, "pinned") == {"small": 1}

    def test_workers_run_inside_a_reserved_group(self, backend: Any, cluster: Any, log: Log) -> None:
        with cluster.reserved([{"CPU": 4}, {"CPU": 2}]) as group:  # Nothing is left outside it.
            inside = Probe(log).with_(
                num_workers=1, resources=Resources(cpus=3), placement=Placement(group=group)
            )
            assert Pipeline("p", [inside]).run([1], backend=backend, startup_timeout_s=5).outputs == [1]
        assert _where(log, cluster, "probe") == {"large": 1}

    def test_a_pool_grows_and_shrinks_within_its_bounds(self, backend: Any, log: Log) -> None:
        def inputs() -> Iterator[float]:
            while len(log.of("setup")) < 3:
                yield 0.2
            while len(log.of("teardown")) < 2:
                time.sleep(0.05)
                yield 0

        sleeper = Probe(log, action=lambda seconds: time.sleep(seconds)).with_(min_workers=1, max_workers=3)
        Pipeline("p", [sleeper]).run(inputs(), backend=backend)
        kinds = [event["kind"] for event in log.of()]
        assert (log.most_at_once(), kinds.count("teardown")) == (3, 3)
        assert "setup" in kinds[kinds.index("call") :]

    def test_stages_take_turns_on_too_few_cpus(self, backend: Any, log: Log) -> None:
        stages = [Probe(log, f"s{n}", lambda n: n + 1).with_(labels={"zone": "b"}) for n in range(4)]
        assert Pipeline("p", stages).run([0], backend=backend, fuse=False).outputs == [4]
        assert log.most_at_once() <= 2

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"num_workers": 7}, r"7 workers of 1 CPU.*only 6 fit: use with_\(num_workers=6\)"),
            ({"num_workers": 6}, r"starve each other.*num_workers=5"),
            ({"resources": Resources(cpus=5)}, "the most cpus on one node is 4"),
            ({"resources": Resources(memory_gb=5)}, "the most memory_gb on one node is 4"),
            ({"resources": Resources(gpu_memory_gb=81)}, "the largest GPU has 80 GB"),
            ({"resources": Resources(custom={"fpga": 1})}, "has any custom..fpga"),
            ({"labels": {"zone": "c"}}, "no node that it may use matches"),
            ({"num_workers": 3, "placement": Placement(spread="strict")}, "only 2 fit with spread"),
        ],
    )
    def test_what_cannot_fit_is_refused(self, backend: Any, log: Log, settings: Any, message: str) -> None:
        with pytest.raises(CapacityError, match=message) as caught:
            Pipeline("p", [stage(str), Probe(log, "greedy").with_(**settings)]).run([1], backend=backend)
        assert "'greedy'" in str(caught.value)
        assert "node with 4 CPU" in str(caught.value)
        assert not log.of()

    def test_waiting_for_other_jobs_has_a_deadline(self, backend: Any, cluster: Any, log: Log) -> None:
        pipeline = Pipeline("p", [Probe(log)])
        with ThreadPoolExecutor(1) as thread, cluster.reserved([{"CPU": 4}, {"CPU": 2}]):
            with pytest.raises(
                CapacityError, match=r"startup_timeout_s=1 for resources that other jobs hold \(6 CPU"
            ):
                pipeline.run([1], backend=backend, startup_timeout_s=1)
            stream = pipeline.stream([1], backend=backend)
            outputs = thread.submit(list, stream)
            wait_until(lambda: stream.result._steps[0].waiting or outputs.done())
            assert not log.of()
        assert outputs.result() == [1]
