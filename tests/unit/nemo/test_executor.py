"""Curator's pipelines on `Executor`."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import tomllib
import types
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytest.importorskip("nemo_curator", reason="NeMo Curator is not installed: scripts/setup installs it")

from nemo_curator.backends.base import BaseExecutor, BaseStageAdapter
from nemo_curator.backends.utils import RayStageSpecKeys
from nemo_curator.pipeline import Pipeline
from nemo_curator.stages.base import ProcessingStage
from nemo_curator.stages.resources import Resources
from nemo_curator.stages.text.filters import Score, ScoreFilter
from nemo_curator.stages.text.filters.heuristic import WordCountFilter
from nemo_curator.stages.text.io.reader import JsonlReader
from nemo_curator.stages.text.io.writer import JsonlWriter, ParquetWriter
from nemo_curator.stages.text.modifiers import Modify, UrlRemover
from nemo_curator.stages.text.modules import AddId, DocumentJoiner, DocumentSplitter
from nemo_curator.tasks import EmptyTask, FailedTask, FileGroupTask, Task

import curator_exec
from curator_exec import SpecError, StageError, UnsupportedError
from curator_exec.backend import Cluster, Node
from curator_exec.toolkit import untracked
from curator_exec_backends import nemo_curator as nemo
from curator_exec_backends.nemo_curator import Executor, _settings

slow = pytest.mark.slow


@dataclasses.dataclass
class Item(Task):
    @property
    def num_items(self):
        return 1

    def validate(self):
        return True


@dataclasses.dataclass
class Numbers(ProcessingStage):
    count: int

    def process(self, task):
        return [Item("d", n, task._stage_perf, task._metadata) for n in range(self.count)]


class Same(ProcessingStage):
    def process(self, task):
        return task


class Sum(Same):
    batch_size = 4

    def process_batch(self, tasks):
        return [Item("d", [task.data for task in tasks])]


@dataclasses.dataclass
class FailsOn(ProcessingStage):
    """Fails for the tasks that hold `value`, while the file `flag` exists."""

    flag: Path
    value: int
    raises: bool = True

    def __post_init__(self):
        untracked(self.flag)  # It stands for a passing fault, and not for an input.

    def process(self, task):
        if self.flag.exists() and self.value in (task.data if isinstance(task.data, list) else [task.data]):
            if self.raises:
                raise ValueError("bad")
            return FailedTask()
        return task


class OneByOne(BaseExecutor):
    """What Curator's executors do, without Ray: its adapter for each stage, and a pickle between stages."""

    def execute(self, stages, initial_tasks=None):
        tasks = initial_tasks or [EmptyTask()]
        for stage in stages:
            adapter = BaseStageAdapter(stage)
            adapter.setup()
            tasks = [
                pickle.loads(pickle.dumps(out)) for task in tasks for out in adapter.process_batch([task])
            ]
        return tasks


def run(stages, tasks=None, backend="local", **options):
    executor = Executor(backend, progress=False, **options)
    return Pipeline("p", stages=stages).run(executor, tasks), executor.result


def data(tasks):
    return [task.data for task in tasks]


def assert_as_curator(backend, corpus, out):
    def outcome(executor):
        shutil.rmtree(out, ignore_errors=True)
        stages = [
            JsonlReader(str(corpus)),
            AddId("id"),
            ScoreFilter(WordCountFilter(min_words=10), score_field="words"),
            DocumentSplitter("\n\n"),
            Modify(UrlRemover()),
            DocumentJoiner("|", document_id_field="id"),
            Score(len, "length"),
            JsonlWriter(str(out)),
        ]
        tasks = Pipeline("p", stages=stages).run(executor)
        seen = [
            (t.task_id, t.data, t._metadata, [p.stage_name for p in t._stage_perf], *vars(t)) for t in tasks
        ]
        return seen, {path.name: path.read_bytes() for path in out.iterdir()}

    expected = outcome(OneByOne())
    assert sum(text.count(b"|") for text in expected[1].values()) == 8
    assert outcome(Executor(backend, progress=False)) == expected


@pytest.mark.parametrize("backend", ["local", pytest.param("multiprocess", marks=slow)])
def test_stock_stages_give_curators_rows_ids_and_file_names(backend, corpus, tmp_path):
    assert_as_curator(backend, corpus, tmp_path / "out")


def test_stock_stages_on_an_engine(engine, corpus, tmp_path):
    assert_as_curator(engine, corpus, tmp_path / "out")


def test_the_report_counts_rows_under_the_pipelines_name(corpus, tmp_path):
    words = [ScoreFilter(WordCountFilter(min_words=n)) for n in (6, 10)]
    stages = [JsonlReader(str(corpus)), *words, ParquetWriter(str(tmp_path / "out"))]
    _, result = run(stages, report=tmp_path / "report.json")
    assert {name: (stats.rows_in, stats.rows_out) for name, stats in result.stages.items()} == {
        "file_partitioning": (0, 3),
        "jsonl_reader": (3, 12),
        "word_count": (12, 10),
        "word_count_2": (10, 8),
        "parquet_writer": (8, 8),
    }
    assert json.loads((tmp_path / "report.json").read_text())["name"] == "p"


@pytest.mark.parametrize("tasks", [None, [], [EmptyTask()]])
def test_no_initial_tasks_means_one_empty_task(tasks):
    outputs, _ = run([Numbers(2)], tasks)
    assert [(task.task_id, task.data) for task in outputs] == [("0_0", 0), ("0_1", 1)]


def test_a_batch_may_drop_keep_or_merge_its_tasks():
    class Even(Same):
        batch_size = 4

        def process_batch(self, tasks):
            self._log_metric("calls", 1)
            return [None if task.data % 2 else task for task in tasks]

    outputs, result = run([Even()], [Item("d", n) for n in range(8)])
    assert [task.task_id for task in outputs] == ["0_0_0", "0_2_0", "0_4_0", "0_6_0"]
    assert result.stages["Even"].metrics == {"calls": 2}
    assert data(run([Numbers(6), Sum()])[0]) == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("fuse", [True, False])
def test_siblings_share_nothing(fuse):
    class Thrice(ProcessingStage):
        def process(self, task):
            task._metadata["marks"], task.data = [], []
            return [task, task, Item("d", task.data, task._stage_perf, task._metadata)]

    class Mark(ProcessingStage):
        def process(self, task):
            task._metadata["marks"].append(task.task_id)
            task.data.append(task.task_id)
            return task

    assert not settings(Thrice()).fan_out  # So it is fused with the next stage.
    outputs, _ = run([Thrice(), Mark()], [Item("d", 0)], fuse=fuse)
    assert data(outputs) == [task._metadata["marks"] for task in outputs] == [["0_0_0"], ["0_0_1"], ["0_0_2"]]
    assert [[perf.stage_name for perf in task._stage_perf] for task in outputs] == [
        ["ProcessingStage"] * 2
    ] * 3


def test_hooks_get_curators_types_by_position(tmp_path):
    log = tmp_path / "log"

    class Hooks(Same):
        def setup_on_node(self, a, b):
            log.write_text(f"{type(a).__name__} {type(b).__name__} {bool(a.node_id)}")

        def setup(self, c):
            self.seen = f"{log.read_text()} {bool(c.worker_id)}"

        def teardown(self):
            log.write_text(f"{self.seen} done")

    run([Numbers(1), Hooks()])
    assert log.read_text() == "NodeInfo WorkerMetadata True True done"


def settings(stage, **keywords):
    return Executor(**keywords).convert(Pipeline("p", stages=[stage])).compile().stages[0].settings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"resources": Resources(cpus=2, gpus=0.5)}, {"resources": curator_exec.Resources(cpus=2, gpus=0.5)}),
        ({"resources": Resources(gpu_memory_gb=10)}, {"resources": curator_exec.Resources(gpu_memory_gb=10)}),
        ({"ray_stage_spec": {"ray_num_cpus": 0.25}}, {"resources": curator_exec.Resources(cpus=0.25)}),
        ({"batch_size": 3, "num_workers": 2}, {"batch_size": 3, "num_workers": 2}),
        ({"num_workers": -1}, {}),
        ({"num_workers_per_node": 0.5}, {"num_workers_per_node": 0.5}),
        ({"xenna_stage_spec": {"num_workers_per_node": 2}}, {"num_workers_per_node": 2}),
        (
            {"ray_stage_spec": {"min_workers": 2, "max_workers": 4, "initial_workers": 3}},
            {"min_workers": 2, "max_workers": 4, "initial_workers": 3},
        ),
        (
            {"ray_stage_spec": {RayStageSpecKeys.MAX_CALLS_PER_WORKER: 5, "is_fanout_stage": True}},
            {"max_calls": 5, "fan_out": True},
        ),
        (
            {"xenna_stage_spec": {"num_run_attempts_python": 3, "ignore_failures": True}},
            {"retries": 2, "on_error": "skip"},
        ),
        ({"runtime_env": {"env_vars": {"A": "1"}}}, {"env": {"A": "1"}}),
        ({"ray_stage_spec": {"is_lsh_stage": False, "ray_remote_args": {}}}, {}),
    ],
)
def test_settings_are_mapped(theirs, ours):
    native = curator_exec.stage(lambda task: task).with_(name="Same", **ours)
    assert (
        settings(Same().with_(**theirs)) == curator_exec.Pipeline("p", [native]).compile().stages[0].settings
    )


def test_listing_files_keeps_no_cpu_from_the_other_stages(corpus):
    stages = [JsonlReader(str(corpus)), Same().with_(num_workers=1)]
    two_cpus = Cluster(nodes=[Node(id="n", cpus=2)])
    assert "It fits" in str(Executor("ray_actor_pool").explain(Pipeline("p", stages=stages), two_cpus))


def test_the_config_gives_defaults_that_a_stage_overrides():
    config = {"ignore_failures": True, "runtime_env": {"env_vars": {"A": "1", "B": "1"}}}
    got = settings(Same().with_(runtime_env={"env_vars": {"B": "2"}}), config=config, ignore_head_node=True)
    assert (got.on_error, got.env, got.placement.exclude_head) == ("skip", {"A": "1", "B": "2"}, True)
    assert (
        settings(Same().with_(xenna_stage_spec={"ignore_failures": False}), config=config).on_error == "raise"
    )
    assert Executor(config).config == config


def test_every_refusal_comes_at_once_and_by_name():
    stages = [
        Same().with_(name="a", ray_stage_spec={"is_shuffle_stage": True, "ray_remote_args": {"memory": 1}}),
        Same().with_(name="b", runtime_env={"pip": ["x"]}, xenna_stage_spec={"slots": 2}),
        Same().with_(name="c", batch_size=0),
        Same().with_(name="d", num_workers=1, xenna_stage_spec={"num_workers_per_node": 1}),
        Same().with_(name="e", num_workers_per_node=2, xenna_stage_spec={"num_workers_per_node": 1}),
    ]
    with pytest.raises(SpecError) as caught:
        run(stages, config={"reserved_cpus": 2})
    starts = [
        "the executor's config: reserved_cpus=2",
        "stage 'a': is_shuffle_stage=True",
        "stage 'a': ray_remote_args=",
        "stage 'b': slots=2",
        "stage 'b': runtime_env['pip']",
        "stage 'c': batch_size=0",
        "stage 'd': num_workers=1 and num_workers_per_node=1",
        "stage 'e': num_workers_per_node is set twice",
    ]
    assert [p[: len(start)] for p, start in zip(caught.value.problems, starts, strict=True)] == starts


def test_every_key_of_ray_stage_spec_is_known():
    for key in RayStageSpecKeys:
        try:
            settings(Same().with_(ray_stage_spec={key: key is RayStageSpecKeys.IS_FANOUT_STAGE or 1}))
        except SpecError as error:
            assert "is not a setting here" not in str(error)  # noqa: PT017


def test_ignored_settings_are_named(logged):
    run([Numbers(1).with_(xenna_stage_spec={"slots_per_actor": 4})], config={"execution_mode": "batch"})
    first, second = (line for line in logged if line.startswith("WARNING"))
    assert first.startswith("WARNING execution_mode is ignored")
    assert second.startswith("WARNING slots_per_actor is ignored")
    assert "stage 'Numbers'" in second


def test_explain_leaves_the_pipeline_as_it_was(corpus):
    pipeline = Pipeline("p", stages=[JsonlReader(str(corpus)), last := AddId("id")])
    assert "jsonl_reader+add_id" in str(Executor("ray_actor_pool").explain(pipeline))
    assert (len(pipeline.stages), last.is_sink_stage) == (2, False)


def test_slurm_shards_divide_the_sources(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    assert settings(Same()).env == {"SLURM_ARRAY_TASK_COUNT": "2"}
    monkeypatch.setattr(_settings, "_FORWARDED", ())  # With `env`, each run would start a process.
    shards = []
    for shard in "01":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", shard)
        shards.append(data(run([Numbers(10), Same()])[0]))
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == list(range(10))
    assert data(run([Numbers(10), Same()], shard="slurm")[0]) == [1, 3, 5, 7, 9]


@pytest.fixture
def flag(tmp_path):
    (path := tmp_path / "flag").touch()
    return path


def test_an_exception_names_the_stage(flag):
    with pytest.raises(StageError, match=r"'FailsOn' failed on task 1 .*ValueError: bad"):
        run([Numbers(3), FailsOn(flag, 1)])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_failed_task_is_reported_and_redone(batch_size, flag, tmp_path):
    class Batched(FailsOn):
        def process_batch(self, tasks):
            return [self.process(task) for task in tasks]

    stages = [Numbers(3), Batched(flag, 1, raises=False).with_(batch_size=batch_size), Same()]
    outputs, result = run(stages, checkpoint_dir=tmp_path / "ck")
    assert (data(outputs), [failure.task_id for failure in result.failures]) == ([0, 2], ["1"])
    flag.unlink()
    for skipped in (2, 3):
        outputs, result = run(stages, checkpoint_dir=tmp_path / "ck")
        assert (data(outputs), result.sources_skipped) == ([0, 1, 2], skipped)


def test_a_failed_task_among_siblings_keeps_the_others(flag, tmp_path):
    class Partly(ProcessingStage):
        def process(self, task):
            return [task, FailedTask()] if task.data else task

    for skipped in (0, 1):
        outputs, result = run([Numbers(2), Partly()], checkpoint_dir=tmp_path / "ck")
        assert (data(outputs), result.sources_skipped) == ([0, 1], skipped)


@pytest.mark.parametrize("backend", ["local", pytest.param("multiprocess", marks=slow)])
def test_resume_loses_nothing_after_a_merging_batch(backend, flag, tmp_path):
    stages = [Numbers(8), Sum(), FailsOn(flag, 5).with_(xenna_stage_spec={"ignore_failures": True})]
    run(stages, backend=backend, checkpoint_dir=tmp_path / "ck")
    flag.unlink()
    second, _ = run(stages, backend=backend, checkpoint_dir=tmp_path / "ck")
    assert [5] in data(second)
    assert sorted(n for task in second for n in task.data) == list(range(8))


@pytest.mark.parametrize("renew", [False, True])
def test_resume_loses_nothing_after_a_batch_that_reorders(renew, flag, tmp_path):
    class Reverses(Sum):
        def process_batch(self, tasks):
            return [Item("d", task.data, task._stage_perf) if renew else task for task in tasks[::-1]]

    stages = [Numbers(4), Reverses(), FailsOn(flag, 0).with_(xenna_stage_spec={"ignore_failures": True})]
    assert sorted(data(run(stages, checkpoint_dir=tmp_path / "ck")[0])) == [1, 2, 3]
    flag.unlink()
    outputs, result = run(stages, checkpoint_dir=tmp_path / "ck")
    assert (sorted(data(outputs)), result.sources_skipped) == ([0, 1, 2, 3], 3)


def test_a_merging_writer_is_not_called_twice_for_a_checkpoint(tmp_path):
    class Writes(Sum):
        def process_batch(self, tasks):
            return [FileGroupTask("d", ["merged"])]

    assert data(run([Numbers(4), Writes()], checkpoint_dir=tmp_path / "a")[0]) == [["merged"]]
    with pytest.raises(StageError, match=r"turned 4 tasks into 1.*batch_size=1"):
        run([Numbers(4), Writes(), Same()], checkpoint_dir=tmp_path / "b")


def test_resume_redoes_only_new_and_changed_files(corpus, rows_in, tmp_path):
    def job(min_words=1):
        words = ScoreFilter(WordCountFilter(min_words=min_words))
        stages = [JsonlReader(str(corpus)), words, JsonlWriter(str(tmp_path / "out"))]
        return run(stages, checkpoint_dir=tmp_path / "ck")[1].sources_skipped

    assert [job(), job()] == [0, 3]
    (corpus / "00.jsonl").write_text('{"n": 20, "text": "new"}\n')
    (corpus / "2.jsonl").write_text('{"n": 21, "text": "changed"}\n')
    assert job() == 2
    assert [row["n"] for row in rows_in(tmp_path / "out")] == [*range(8), 20, 21]
    with pytest.raises(SpecError, match="filter_obj"):
        job(min_words=2)


def test_initial_tasks_resume_and_stay_unchanged(tmp_path):
    tasks = [Item("d", n) for n in range(3)]
    skipped = [run([Same()], tasks, checkpoint_dir=tmp_path)[1].sources_skipped for _ in range(2)]
    assert skipped == [0, 3]
    assert not hasattr(tasks[0], "resume_key")


def test_stages_that_cannot_resume_are_refused(tmp_path):
    fans_in = Same()
    fans_in.is_resumable = False
    for stage, reason in (
        (fans_in, "is_resumable"),
        (JsonlWriter(str(tmp_path / "o"), mode="overwrite"), "mode="),
    ):
        with pytest.raises(SpecError, match=f"cannot resume from checkpoint_dir: {reason}"):
            run([Numbers(1), stage], checkpoint_dir=tmp_path / "ck")


def test_a_manifest_that_a_second_worker_empties_fails_the_run(flag, monkeypatch, tmp_path):
    class ManifestWriterStage(Same):  # Curator's own needs torch.
        output_path = tmp_path / "manifest"

        def setup(self, _):
            self.output_path.write_text("")

        def process(self, task):
            if task.data == 3 and flag.exists():
                flag.unlink()
                sys.exit(1)
            with self.output_path.open("a") as file:
                file.write(str(task.data))
            return task

    module = types.SimpleNamespace(ManifestWriterStage=ManifestWriterStage)
    monkeypatch.setitem(sys.modules, "nemo_curator.stages.audio.common", module)
    stages = [Numbers(4), ManifestWriterStage().with_(num_workers=1)]
    with pytest.raises(StageError, match=r"also wrote .*manifest"):
        run(stages)
    run(stages)
    assert ManifestWriterStage.output_path.read_text() == "0123"


def test_checkpoint_path_is_refused_where_curators_actor_is_out_of_reach(monkeypatch, tmp_path):
    def without_ray(pipeline, executor, tasks, path):
        return executor.execute(pipeline.stages, tasks)

    monkeypatch.setattr(Pipeline, "_run_with_resumability", without_ray)
    with pytest.raises(UnsupportedError, match=r"checkpoint_path needs a Ray backend.*checkpoint_dir"):
        Pipeline("p", stages=[Numbers(1)]).run(Executor("local"), checkpoint_path=tmp_path)


def test_the_public_names():
    assert nemo.__all__ == ["Executor", "adapt"]
    assert issubclass(Executor, BaseExecutor)


@slow
def test_the_package_imports_without_curator_and_says_what_to_install():
    code = """
import sys, curator_exec_backends.nemo_curator as package
from curator_exec_backends.nemo_curator._convert import convert
assert convert(object()) is None and "nemo_curator" not in sys.modules
sys.modules["nemo_curator"] = None
package.Executor
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ, check=False
    )
    assert "UnsupportedError: Executor needs NeMo Curator: install curator-exec[nemo]" in done.stderr


def test_the_xenna_backend_says_what_works_beside_curators_older_xenna(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "0.2.0" if name == "cosmos-xenna" else version(name)
    )
    with pytest.raises(
        UnsupportedError, match=r"NeMo Curator pins an older one\. Use the backend 'ray_actor_pool'"
    ):
        run([Numbers(1)], backend="xenna")


def test_no_extra_that_joins_curator_asks_for_what_its_environment_cannot_have():
    extras = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = extras["optional-dependencies"]
    wanted = [Requirement(line) for lines in extras.values() for line in lines]
    # Curator's transformers 5.27 needs a tokenizers below 1, and a resolver would go back to 4.17 for a later one.
    assert all("0.23.3" in each.specifier for each in wanted if each.name == "tokenizers")
    assert not any("nemo" in each.extras for each in wanted)


@slow
def test_the_fork_server_holds_curator_and_is_still_safe_to_fork():
    class LooksAtServer(ProcessingStage):
        def process(self, task):
            server = Path("/proc", str(os.getppid()))
            threads = [path.read_text().strip() for path in server.glob("task/*/comm")]
            return Item("d", ("pandas" in (server / "maps").read_text(), threads))

    ((preloaded, threads),) = data(run([LooksAtServer()], backend="multiprocess")[0])
    assert preloaded
    assert len([name for name in threads if not name.startswith("jemalloc")]) == 1
