"""Runs under Xenna's own scheduler. There is a test for each private part that the adapter uses."""

import contextlib
import itertools
import os

import attrs
import pytest

from curator_exec import Pipeline, Resources, stage
from curator_exec.testing._probes import Log, Probe, after, wait_until
from curator_exec_backends.xenna import XennaBackend

pytestmark = pytest.mark.usefixtures("xenna", "cluster")


@pytest.fixture
def log(tmp_path):
    return Log(str(tmp_path / "events"))


def run(stages, inputs, backend="xenna"):
    result = Pipeline("p", stages).run(inputs, backend=backend, fuse=False)
    assert not [note for note in result.notes if "Xenna cannot" in note]
    return result


def test_the_loop_needs_no_dashboard_and_no_cpu_on_the_head():
    from cosmos_xenna.pipelines.private import monitoring, streaming

    def actor_of(_):
        import ray

        return ray.get_runtime_context().current_actor._ray_actor_creation_function_descriptor.class_name

    assert run([stage(actor_of)], [0]).outputs == ["StageWorker"]
    assert streaming.monitoring is monitoring


def test_the_pool_drops_nothing_after_four_deaths_in_a_row(log):
    def crash(n):
        if n == 1 and any(log.first_time(str(death)) for death in range(4)):
            os._exit(1)
        return n

    result = run([stage(crash, num_workers=1, on_error="skip")], range(3))
    assert (result.outputs, [failure.task_id for failure in result.failures]) == ([0, 2], ["1"])


def test_the_autoscaler_moves_a_worker_and_no_call_is_repeated(log):
    def has_moved():
        return len(log.of("setup", stage="slow")) == 2

    def until_it_has_moved():
        for n in range(1000):
            if has_moved():
                return
            yield n

    room_for_three = {"resources": Resources(cpus=1.5), "min_workers": 1, "max_workers": 2}
    stages = [
        Probe(log, "quick", lambda n: after(0.05, n)).with_(initial_workers=2, **room_for_three),
        Probe(log, "slow", lambda n: n if has_moved() else after(0.2 + n / 10, n)).with_(**room_for_three),
    ]
    outputs = run(stages, until_it_has_moved()).outputs
    assert outputs == list(range(len(outputs)))
    assert log.count("call", "task") == dict.fromkeys(outputs, 2)
    assert (len(log.of("setup")), len(log.of("teardown")), log.most_at_once()) == (4, 4, 3)


def test_the_run_follows_an_edited_plan(log, cluster):
    class Edited(XennaBackend):
        def translate(self, spec, cluster):
            plan = super().translate(spec, cluster)
            (step,) = plan.steps
            edits = {
                "stage_spec": attrs.evolve(step.stage_spec, num_workers=2, slots_per_actor=1),
                "options": attrs.evolve(
                    step.options, num_cpus=2, num_gpus=1, runtime_env={"env_vars": {"FLAVOUR": "mint"}}
                ),
            }
            return attrs.evolve(plan, steps=[attrs.evolve(step, max_calls=2, **edits)])

    result = run([Probe(log, action=lambda n: after(0.1, n)).with_(num_workers=1)], range(6), Edited())
    assert result.outputs == list(range(6))
    assert result.stages["probe"].workers_per_node == {cluster.ids["large"]: 2}
    assert {(e["CUDA_VISIBLE_DEVICES"], e["FLAVOUR"]) for e in log.of("setup")} == {
        ("0", "mint"),
        ("1", "mint"),
    }
    assert max(log.count("call", "pid").values()) == 2


def test_its_workers_reserve_in_ray_and_take_the_gpu_that_another_job_has_left(log, cluster):
    import ray

    needs = Resources(cpus=1, gpus=1, memory_gb=1, custom={"neuron_cores": 1})
    pipeline = Pipeline("p", [Probe(log).with_(num_workers=1, resources=needs)])
    first = pipeline.stream(itertools.count(), backend="xenna")
    with contextlib.closing(first):
        next(first)
        wait_until(lambda: ray.available_resources().get("neuron_cores") == 3)
        assert run(pipeline.stages, [0]).outputs == [0]
    assert sorted(log.count("setup", "CUDA_VISIBLE_DEVICES")) == ["0", "1"]


def test_workers_tear_down_when_xennas_loop_fails(log, monkeypatch):
    from curator_exec_backends.xenna.pool import LosslessPool

    def update(pool, usual=LosslessPool.update):
        if log.of("call") and log.first_time("failure"):
            raise RuntimeError("a fault of Xenna's")
        usual(pool)

    monkeypatch.setattr(LosslessPool, "update", update)
    assert run([Probe(log, action=lambda n: after(0.1, n)).with_(num_workers=1)], range(4)).outputs == [
        0,
        1,
        2,
        3,
    ]
    assert [e["kind"] for e in log.of() if e["kind"] in ("setup", "teardown")] == ["setup", "teardown"] * 2


def test_a_node_joins_and_is_lost(log, cluster):
    def inputs():
        numbers = itertools.count()
        while not log.of("call"):
            yield next(numbers)
        late = cluster.add_node("late", cpus=3)
        while not log.of("call", node=late):
            yield next(numbers)
        cluster.kill_node("late", wait=False)
        yield from itertools.islice(numbers, 10)
        log.add("end", count=next(numbers))

    probe = Probe(log, action=lambda n: after(0.1, n)).with_(
        num_workers_per_node=1, resources=Resources(cpus=3)
    )
    try:
        outputs = run([probe], inputs()).outputs
    finally:
        if "late" in cluster.ids:
            cluster.kill_node("late")
    assert outputs == list(range(log.of("end")[0]["count"]))
    assert log.most_at_once(node=cluster.ids["large"]) == 1
