"""Ray Data schedules, and does so from the plan."""

import os
import threading

import attrs
import ray

from curator_exec import Pipeline, ProcessingStage, Resources, stage
from curator_exec.testing._probes import Log, Probe, after, is_alive, wait_until
from curator_exec_backends._ray.execution import SourceExecution
from curator_exec_backends.ray_data import RayDataBackend
from curator_exec_stages import JsonlReader


def test_a_run_follows_an_edited_plan_under_its_stages_name(cluster, tmp_path):
    class Edited(RayDataBackend):
        def translate(self, spec, cluster):
            plan = super().translate(spec, cluster)
            (step,) = plan.steps
            edits = {
                "compute": attrs.evolve(step.compute, min_size=2, initial_size=2, max_size=2),
                "options": attrs.evolve(step.options, num_cpus=1.5),
            }
            return attrs.evolve(plan, steps=[attrs.evolve(step, max_calls=2, **edits)])

    log, seen = Log(str(tmp_path / "events")), []
    pipeline = Pipeline("edited/by hand", [Probe(log).with_(num_workers=1)])
    for _ in pipeline.stream(range(8), backend=Edited()):
        names = [
            actor["ActorClassName"]
            for actor in ray._private.state.actors().values()
            if actor["State"] == "ALIVE"
        ]
        seen.append((names.count("MapWorker(MapBatches(probe))"), ray.available_resources().get("CPU")))
    assert (len(seen), seen[-1]) == (8, (2, 3))
    assert max(log.count("call", "pid").values()) == 2

    stats = ray.get_actor("datasets_stats_actor", namespace="_dataset_stats_actor")
    (dataset,) = (d for name, d in ray.get(stats.get_datasets.remote()).items() if name.startswith("edited"))
    assert "MapBatches(probe)" in [operator["name"] for operator in dataset["operators"].values()]


def test_its_own_max_calls_gives_each_task_a_process(cluster, tmp_path):
    def two(_):
        yield from (0, 1)

    log = Log(str(tmp_path / "events"))
    pipeline = Pipeline(
        "p",
        [
            stage(two),
            Probe(log, action=lambda _: ray.is_initialized()).with_(max_calls=1),
        ],
    )
    assert pipeline.run(backend="ray_data").outputs == [True, True]  # In a child process it is not.
    assert list(log.count("call", "pid").values()) == [1, 1]
    assert log.count("teardown", "pid") == log.count("setup", "pid")
    wait_until(lambda: not any(map(is_alive, log.count("setup", "pid"))))


def test_workers_that_start_beside_a_reader_do_not_keep_it_from_listing(cluster, tmp_path, monkeypatch):
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text(f'{{"n": {number}}}\n')
    log, submit, start = Log(str(tmp_path / "events")), SourceExecution.submit, SourceExecution._new_actor

    def ask_late(self, bundle):
        def ask():
            wait_until(lambda: log.of("setup"))
            self._actor = start(self)
            submit(self, bundle)

        threading.Thread(target=ask, daemon=True).start()

    # Ray may grant requests in any order. Here the source's comes after one that takes every CPU.
    monkeypatch.setattr(SourceExecution, "_new_actor", lambda self: None)
    monkeypatch.setattr(SourceExecution, "submit", ask_late)
    listing, reading = JsonlReader(tmp_path).decompose()
    probe = Probe(log, action=lambda batch: batch.column("n"))
    stages = [listing, *(each.with_(resources=Resources(cpus=2)) for each in (reading, probe))]
    result = Pipeline("p", stages).run(backend="ray_data")
    assert (result.outputs, result.notes) == ([[0], [1], [2]], [])
    assert log.count("teardown", "pid") == log.count("setup", "pid")


def test_workers_set_up_while_a_slow_source_lists_and_several_feeds_share_the_input(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr("curator_exec_backends.ray_data.dataset._WORKERS_PER_FEED", 0.5)
    log = Log(str(tmp_path / "events"))

    def listing(_):
        wait_until(lambda: log.of("setup"))
        yield from range(20)

    pipeline = Pipeline(
        "p", [stage(listing), Probe(log, action=lambda n: after(0.02, n)).with_(num_workers=1)]
    )
    result = pipeline.run(backend="ray_data")
    assert (result.outputs, result.notes) == (list(range(20)), [])


def test_the_run_says_why_the_actor_pool_took_over(cluster):
    result = Pipeline("p", [stage(abs, resources=Resources(cpus=4))] * 3).run(
        [-1], backend="ray_data", fuse=False
    )
    assert result.outputs == [1]
    assert result.notes[-1] == (
        "scheduled by curator-exec: Ray Data cannot schedule this pipeline, because its steps must all have their "
        "workers at once, and these nodes cannot promise them room"
    )


def test_a_long_call_streams_and_a_death_in_its_middle_repeats_no_output(cluster, tmp_path):
    log = Log(str(tmp_path / "events"))

    class Reader(ProcessingStage):
        _can_pause = True

        def process(self, _):
            for n in range(6):
                if n == 3 and log.first_time("death"):
                    wait_until(lambda: log.of("call"))
                    os._exit(1)
                yield n, bytes(4 * 2**20)

    stages = [Reader().with_(num_workers=1), Probe(log, action=lambda task: task[0]).with_(num_workers=1)]
    result = Pipeline("p", stages).run([0], backend="ray_data")
    assert (result.outputs, result.stages["Reader"].tasks_out) == (list(range(6)), 6)
