import itertools
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from curator_exec import Pipeline, ProcessingStage, count, count_dropped, stage
from curator_exec_backends.local.engine import LocalEngine


def test_the_last_gauges_hold_the_final_counts_and_no_workers(funnel, monkeypatch):
    published = []
    monkeypatch.setattr(LocalEngine, "observe", lambda _, gauges: published.append(gauges))
    result = funnel.run(range(10), backend="local")
    run = {"pipeline": "funnel", "run_id": result.run_id, "backend": "local"}
    last = {
        (name.removeprefix("curator_exec_"), *(text for key, text in tags.items() if key not in run)): value
        for name, tags, value in published[-1]
        if run.items() <= tags.items()
    }
    expected = {
        ("rows_in", "first"): 10,
        ("rows_out", "first"): 7,
        ("rows_out", "second"): 5,
        ("retries", "second"): 1,
        ("rows_dropped", "second", "large"): 2,
        ("metric", "first", "seen"): 10,
        ("tasks_queued", "first"): 0,
        ("workers_pending", "second"): 0,
        ("workers", "second", "this-machine"): 0,
    }
    assert {key: last[key] for key in expected} == expected


def test_names_made_from_data_do_not_flood_prometheus(monkeypatch):
    published = []
    monkeypatch.setattr(LocalEngine, "observe", lambda _, gauges: published.append(gauges))
    result = Pipeline("p", [stage(lambda n: count(f"host {n}"))]).run(range(500), backend="local")
    assert sum(name == "curator_exec_metric" for name, _, _ in published[-1]) == 100
    assert [len(stats.metrics) for stats in result.stages.values()] == [500]


def test_a_broken_exporter_is_reported_once_and_fails_no_run(funnel, monkeypatch, capsys):
    monkeypatch.setattr(LocalEngine, "observe", lambda *_: 1 / 0)
    assert funnel.run(range(10), backend="local").outputs == [3, 4, 5, 6, 7]
    assert capsys.readouterr().err.count("metrics could not be published: ZeroDivisionError") == 1


def scrape(pipeline):
    """One pipeline's samples, from the exporter of the test cluster's head."""
    import ray
    from prometheus_client.parser import text_string_to_metric_families

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]  # Set by the fixture.
    for node in ray.nodes():
        if "node:__internal_head__" in node["Resources"]:
            with direct.open(f"http://127.0.0.1:{node['MetricsExportPort']}/metrics", timeout=30) as response:
                lines = [line for line in response.read().decode().split("\n") if "ray_curator_exec_" in line]
            for family in text_string_to_metric_families("\n".join(lines)):
                yield from (sample for sample in family.samples if sample.labels["pipeline"] == pipeline)


def test_prometheus_can_scrape_counts_placement_and_pending_workers(cluster, tmp_path):
    """One engine stands for all three: they publish through the session that they share."""
    import ray

    pytest.importorskip("opentelemetry.exporter.prometheus", reason="Ray's exporter needs ray[default]")
    release, name = tmp_path / "release", 'with "quotes"'

    @stage(num_workers_per_node=1)
    def placed(n):
        return count_dropped("odd") if n % 2 else n

    class Stuck(ProcessingStage):
        def setup(self, worker):
            while not release.exists():
                time.sleep(0.05)

        def process(self, n):
            return n

    wanted = {
        ("workers", "placed", n["NodeID"]): 1 for n in ray.nodes() if n["Alive"] and "CPU" in n["Resources"]
    }
    wanted["workers_pending", "Stuck", None] = 1
    growing = [
        ("rows_out", "placed", None),
        ("rows_dropped", "placed", "odd"),
        ("tasks_queued", "Stuck", None),
    ]
    seen = {}

    def complete():
        return wanted.items() <= seen.items() and all(seen.get(key) for key in growing)

    def prometheus():
        deadline = time.monotonic() + 240
        try:
            while not complete() and time.monotonic() < deadline and not release.exists():
                time.sleep(0.5)
                for metric, labels, value, *_ in scrape(name):
                    detail = labels.get("node_id") or labels.get("reason") or None
                    seen[metric.removeprefix("ray_curator_exec_"), labels["stage"], detail] = value
        finally:
            release.touch()

    pipeline = Pipeline(name, [placed, Stuck().with_(num_workers=1)])
    with ThreadPoolExecutor() as threads:
        scraping = threads.submit(prometheus)
        try:
            inputs = itertools.takewhile(lambda _: not release.exists(), itertools.count())
            result = pipeline.run(inputs, backend="ray_actor_pool")
        finally:
            release.touch()
        scraping.result()
    assert {key: seen.get(key) for key in wanted} == wanted
    assert all(0 < seen[key] <= result.stages["placed"].rows_out for key in growing)
