"""Branch."""

import asyncio
import json
import os
import random
from pathlib import Path

import attrs
import pytest

from curator_exec import (
    Barrier,
    Branch,
    CompositeStage,
    Pipeline,
    ProcessingStage,
    SpecError,
    StageError,
    stage,
    task_ids,
)
from curator_exec_stages import (
    ExactDedup,
    FunctionFilter,
    JsonlReader,
    JsonlWriter,
    LimitPerKey,
    Reshard,
    Shuffle,
)


def run(stages, inputs=None, **options):
    return Pipeline("p", stages).run(inputs, **{"backend": "local", "progress": False, **options})


def tag(text, **settings):
    return stage(name=text, **settings)(lambda task: f"{task}{text}")


class Reverse(Barrier):
    def regroup(self, tasks):
        return tasks[::-1]


class Sizes(ProcessingStage):
    batch_size = 4

    def process_batch(self, tasks):
        return [(task, len(tasks)) for task in tasks]


@pytest.mark.parametrize("fuse", [True, False])
def test_every_task_goes_down_every_branch_with_its_own_copy(fuse):
    def appends(item):
        return stage(name="add")(lambda task: task.append(item) or task)

    result = run(
        [Branch({"a": [appends("a")], "b": [appends("b")], "c": []}), appends("z")], [[0], [1]], fuse=fuse
    )
    assert result.outputs == [[n, *rest] for n in (0, 1) for rest in ("az", "bz", "z")]
    counts = {name: (stats.tasks_in, stats.tasks_out) for name, stats in result.stages.items()}
    assert counts == {"Branch": (2, 6), "a.add": (2, 2), "b.add": (2, 2), "add": (6, 6)}


def test_branches_with_equal_settings_share_their_workers():
    spec = Pipeline("p", [tag("in"), Branch({"a": [tag("a")], "b": [tag("b")]}), tag("out")]).compile()
    assert [step.name for step in spec.steps] == ["in+Branch+a.a+b.b+out"]


def test_a_stage_sees_the_ids_that_it_would_see_alone_and_later_ones_see_the_branch():
    ids = stage(name="ids")(lambda task: (*task, task_ids()[0]))
    outputs = run([Branch({"a": [ids], "b": [ids]}), ids], [(), ()]).outputs
    assert outputs == [((n,), (n, branch)) for n in (0, 1) for branch in (0, 1)]


def test_a_batch_holds_only_its_own_branchs_tasks():
    result = run([Branch({"a": [tag("a")], "b": [Sizes()], "c": [tag("c")]})], range(8))
    assert result.outputs[0::3] + result.outputs[2::3] == [f"{n}{name}" for name in "ac" for n in range(8)]
    assert [n for n, _ in result.outputs[1::3]] == list(range(8))
    assert 1 < max(size for _, size in result.outputs[1::3]) <= 4


def test_async_and_threaded_stages_take_only_their_own():
    @stage
    async def waits(n):
        await asyncio.sleep(0)
        yield n, task_ids()[0]

    result = run([Branch({"a": [waits], "b": [tag("b", concurrency=3)], "c": []})], range(5))
    assert result.outputs == [output for n in range(5) for output in ((n, (n,)), f"{n}b", n)]
    assert [result.stages[name].tasks_in for name in ("a.waits", "b.b")] == [5, 5]


def test_a_barrier_that_repeats_sees_its_own_branch_alone():
    class UntilLarge(Barrier):
        def regroup(self, tasks):
            return tasks

        def runs_phase_again(self, outputs):
            return max(outputs) < 8

    doubling = [Reverse(), stage(lambda n: 2 * n), UntilLarge()]
    result = run([Branch({"a": [stage(lambda n: n + 100)], "b": doubling, "c": [tag("c")]})], [1, 2])
    assert result.outputs == [101, 102, 8, 4, "1c", "2c"]


@pytest.mark.slow
def test_a_crash_is_charged_to_the_branch_that_caused_it():
    dies = stage(name="dies", on_error="skip")(lambda n: os._exit(1) if n == 1 else n)
    result = run([Branch({"a": [tag("a")], "b": [dies], "c": [tag("c")]})], range(3), backend="multiprocess")
    assert result.outputs == ["0a", 0, "0c", "1a", "1c", "2a", 2, "2c"]
    assert [(failure.stage, failure.task_id) for failure in result.failures] == [("b.dies", "1.1")]


def test_a_failure_costs_one_branch_its_task():
    invert = stage(name="invert", on_error="skip")(lambda n: 1 // n)
    result = run([Branch({"a": [], "b": [invert]})], [0, 1], keep_failed=True)
    assert result.outputs == [0, 1, 1]
    assert [(f.stage, f.task_id, f.task) for f in result.failures] == [("b.invert", "0.1", 0)]


def test_a_barrier_regroups_its_own_branch_and_outputs_then_come_by_branch():
    result = run([Branch({"a": [tag("a")], "b": [Reverse(), tag("b")], "c": []})], range(3))
    assert result.outputs == ["0a", "1a", "2a", "2b", "1b", "0b", 0, 1, 2]
    assert result.stages["b.Reverse"].tasks_in == 3


def test_branches_run_up_to_their_barriers_first_and_past_them_last():
    def line(name):
        return [tag("in"), Reverse(), tag("mid"), Reverse(), tag("out")]

    spec = Pipeline("p", [Branch({"a": line("a"), "b": line("b"), "c": [tag("only")]})]).compile()
    assert " ".join(each.name for each in spec.stages) == (
        "Branch a.in b.in c.only a.Reverse a.mid a.Reverse_2 b.Reverse b.mid b.Reverse_2 a.out b.out"
    )


def random_stages(rng, barriers, depth=0):
    """Stages, and a function that gives their outputs for a list of inputs."""
    stages, models = [], []
    for _ in range(rng.randrange(bool(not depth), 4)):
        kind, letter = rng.choice(["tag", "drop", "twice", "barrier", "branch"]), rng.choice("abcdef")
        if kind == "branch" and depth < 2:
            arms = {name: random_stages(rng, barriers, depth + 1) for name in "xyz"[: rng.randint(1, 3)]}
            stages.append(Branch({name: inner for name, (inner, _) in arms.items()}))
            models.append(
                lambda task, arms=arms: [out for _, model in arms.values() for out in model([task])]
            )
        elif kind == "barrier" and barriers:
            stages.append(Reverse())
        else:
            function = {
                "drop": lambda task, letter=letter: [task] * (letter not in task),
                "twice": lambda task: [task + "0", task + "1"],
            }.get(kind, lambda task, letter=letter: [task + letter])
            stages.append(stage(fan_out=rng.random() < 0.3)(lambda task, f=function: (t for t in f(task))))
            models.append(function)

    def model(tasks):
        for each in models:
            tasks = [output for task in tasks for output in each(task)]
        return tasks

    return stages, model


@pytest.mark.parametrize("barriers", [False, True])
def test_nested_branches_give_what_each_would_alone(barriers):
    rng = random.Random(5)
    for _ in range(15):
        stages, model = random_stages(rng, barriers)
        order = sorted if barriers else list
        assert order(run(stages, ["a", "-", "e"]).outputs) == order(model(["a", "-", "e"]))


def test_children_are_tuned_by_name_also_through_a_composite():
    class Recipe(CompositeStage):
        def decompose(self):
            return [
                Branch({"a": [tag("t")], "b": [Branch({"x": [tag("t")]}).with_({"x.t": {"retries": 1}})]})
            ]

    spec = Pipeline("p", [Recipe().with_({"a.t": {"retries": 2}})]).compile()
    assert {s.name: s.settings.retries for s in spec.stages} == {
        "Branch": 0,
        "a.t": 2,
        "b.Branch": 0,
        "b.x.t": 1,
    }
    assert [group.name for group in spec.groups] == ["Branch", "a.t", "b.Branch", "b.x.t"]


def test_a_column_is_known_in_its_own_branch_and_after_the_merge():
    @attrs.define
    class Columns(ProcessingStage):
        reads: str = ""
        adds: str = ""

        def inputs(self):
            return list(self.reads)

        def outputs(self):
            return list(self.adds)

        def process(self, task):
            return task

    Pipeline("p", [Columns(adds="t"), Branch({"a": [Columns("t", "u")], "b": []}), Columns("u")]).compile()
    with pytest.raises(SpecError, match=r"'b\.Columns' reads the column 'u'"):
        Pipeline("p", [Columns(adds="t"), Branch({"a": [Columns("t", "u")], "b": [Columns("u")]})]).compile()


@pytest.mark.parametrize(
    ("branches", "message"),
    [
        ({}, "map 1 to"),
        ([[]], "map 1 to"),
        ({"": []}, "name it with text"),
        ({"a": [len]}, "branch 'a': 'len' is not"),
    ],
)
def test_wrong_branches_are_refused(branches, message):
    with pytest.raises(SpecError, match=message):
        Branch(branches)


def test_sources_inside_branches_are_merged_and_resumed(tmp_path):
    sources = [Branch({name: [stage(lambda _, name=name: (name + n for n in "01"))] for name in "ab"})]
    assert run(sources).outputs == ["a0", "a1", "b0", "b1"]
    assert [run(sources, checkpoint_dir=tmp_path).sources_skipped for _ in range(2)] == [0, 4]


@pytest.mark.parametrize("middle", [[], [Shuffle()]])
def test_readers_inside_branches_resume_as_their_files_come_and_change(write, middle):
    def job(out):
        readers = Branch({name: [JsonlReader(name)] for name in ("news", "books")})
        return [
            readers,
            FunctionFilter(lambda text: 1 / len(text)),
            *middle,
            JsonlWriter(out, mode="overwrite"),
        ]

    def put(path, text):
        write(f"{path}.jsonl", json.dumps({"text": text}) + "\n")

    for path, text in {"news/1": "ferry", "books/1": "whale", "books/2": ""}.items():
        put(path, text)
    with pytest.raises(StageError, match="ZeroDivisionError"):
        run(job("out"), checkpoint_dir="state")
    for path, text, skipped in [("books/2", "mended", None), ("news/0", "first", 3), ("books/1", "other", 3)]:
        put(path, text)
        result = run(job("out"), checkpoint_dir="state")
        clean = run(job("clean"))
        assert files("out") == files("clean")
        assert [Path(path).name for path in result.outputs] == [Path(path).name for path in clean.outputs]
        assert skipped in (None, result.sources_skipped)
    assert "".join(files("out").values()).count("\n") == 4


@pytest.fixture
def corpus(write):
    for shard in range(3):
        rows = [{"id": f"{shard}-{n}", "text": f"text {(shard + n) % 4}"} for n in range(3)]
        write(f"raw/{shard}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def files(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("*.jsonl")}


def lines(prefix, *extra):
    return {
        "all": [JsonlWriter(f"{prefix}all")],
        "odd": [
            FunctionFilter(lambda text: text[-1] in "13"),
            ExactDedup(),
            *extra,
            JsonlWriter(f"{prefix}odd"),
        ],
        "unique": [ExactDedup(), JsonlWriter(f"{prefix}unique")],
    }


def check_files_match_separate_runs():
    for name, stages in lines("alone/").items():
        run([JsonlReader("raw"), *stages])
        assert files(name) == files(f"alone/{name}") != {}


def test_branches_write_the_files_that_separate_runs_would_also_after_a_resume(corpus):
    @stage
    def gate(batch):
        Path("open").read_bytes()
        return batch

    stages = [JsonlReader("raw"), Branch(lines("", gate))]
    with pytest.raises(StageError, match=r"odd\.gate"):
        run(stages, checkpoint_dir="c")
    Path("open").touch()
    assert run(stages, checkpoint_dir="c").sources_skipped == 3
    check_files_match_separate_runs()


def test_branches_write_the_same_files_on_each_engine(corpus, engine):
    run([JsonlReader("raw"), Branch(lines(""))], backend=engine, checkpoint_dir="c")
    check_files_match_separate_runs()


def test_global_stages_in_branches_give_what_they_would_alone(corpus):
    def rows(folder):
        return [text for _, text in sorted(files(folder).items())]

    def recipes(prefix):
        return {
            "mixed": [Shuffle(seed=1), Reshard(rows=4), JsonlWriter(f"{prefix}mixed")],
            "capped": [LimitPerKey("text", 1), JsonlWriter(f"{prefix}capped")],
            "plain": [JsonlWriter(f"{prefix}plain")],
        }

    run([JsonlReader("raw"), Branch(recipes(""))])
    for name, stages in recipes("alone/").items():
        run([JsonlReader("raw"), *stages])
        assert rows(name) == rows(f"alone/{name}") != []


def test_a_writer_after_the_merge_keeps_every_branchs_rows(corpus):
    run([JsonlReader("raw"), Branch({"a": [ExactDedup()], "b": [], "c": [ExactDedup()]}), JsonlWriter("out")])
    assert "".join(files("out").values()).count("\n") == 4 + 9 + 4


YAML = """
    inputs: [1]
    stages:
      - type: Branch
        with: {a.Add: {retries: 1}}
        branches:
          a: [{type: 'mine:Add', amount: 10}]
          b:
            - type: Branch
              branches: {x: ['mine:Add'], y: }
      - {type: 'mine:Save', path: out}
"""


def test_yaml_has_branches_whose_stages_can_be_set(write, command, saved, settings):
    assert command("run", write("p.yaml", YAML), "--set", "b.x.Add.amount=100").status == 0
    assert saved() == [1, 11, 101]
    found = settings("p.yaml", "--set", "b.x.Add.retries=2")
    assert (found["a.Add"]["retries"], found["b.x.Add"]["retries"]) == (1, 2)


def test_a_fault_inside_a_yaml_branch_has_its_line(write, refusal):
    assert "p.yaml:6: stage 'a.Add' has no 'amont'" in refusal(
        "run", write("p.yaml", YAML.replace("amount", "amont"))
    )
    assert "no stage 'a.Ad'. Did you mean 'a.Add'?" in refusal(
        "run", write("p.yaml", YAML), "--set", "a.Ad.retries=1"
    )
