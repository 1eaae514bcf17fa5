"""Repeated calls, resumed runs, damaged files and the work folder."""

import shutil
from pathlib import Path

import pytest

from curator_exec import Barrier, CuratorError, Pipeline, ProcessingStage, SpecError, StageError
from curator_exec.toolkit import untracked
from curator_exec_stages import ExactDedup, FuzzyDedup, JsonlReader, JsonlWriter


class FailsWhile(ProcessingStage):
    def __init__(self, flag, batch):
        self.flag, self.batch = untracked(flag), batch

    def process(self, task):
        if task.name == self.batch and Path(self.flag).exists():
            raise OSError("told to fail")
        return task


class Meddles(Barrier):
    def __init__(self, action):
        self._action = action

    def regroup(self, tasks):
        self._action()
        return tasks


@pytest.fixture
def job(kit, tmp_path):
    kit.write(tmp_path / "in/b.jsonl", b1=kit.text(1), b2=kit.text(2), b3=kit.text(1))
    kit.write(tmp_path / "in/c.jsonl", c1=kit.near(2), c2=kit.text(3), c3=kit.text(4))
    kit.write(tmp_path / "old/a.jsonl", old4=kit.near(4))

    def run(**options):
        stages = [
            JsonlReader(tmp_path / "in"),
            FailsWhile(tmp_path / "first", "c"),
            ExactDedup(**options),
            FuzzyDedup(reference=tmp_path / "old", removed_path=tmp_path / "removed.jsonl", **options),
            FailsWhile(tmp_path / "last", "c"),
            JsonlWriter(tmp_path / "out", mode="overwrite"),
        ]
        result = Pipeline("job", stages).run(backend="local", checkpoint_dir=tmp_path / "checkpoint")
        record = {line["removed_id"]: line["kept_id"] for line in kit.read(tmp_path / "removed.jsonl")}
        return [row["id"] for row in kit.read(tmp_path / "out")], record, result

    return run


CLEAN = (["b1", "b2", "c2"], {"c1": "b2", "c3": "old4"})


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("flag", ["first", "last"])
def test_a_resumed_run_ends_like_a_clean_one(job, tmp_path, flag, shared):
    options = {"work_dir": tmp_path / "shared"} if shared else {}
    (tmp_path / flag).touch()
    with pytest.raises(StageError, match="told to fail"):
        job(**options)
    (tmp_path / flag).unlink()
    *outcome, result = job(**options)
    assert tuple(outcome) == CLEAN
    assert result.stages["ExactDedup.index"].tasks_in == (1 if flag == "first" else 0)
    *outcome, result = job(**options)
    assert tuple(outcome) == CLEAN
    assert result.stages["FuzzyDedup"].tasks_in == 0


@pytest.mark.parametrize("shared", [False, True])
def test_an_input_added_in_front_becomes_the_survivor_until_it_is_taken_away(job, kit, tmp_path, shared):
    options = {"work_dir": tmp_path / "shared"} if shared else {}
    assert job(**options)[:2] == CLEAN
    added = kit.write(tmp_path / "in/a.jsonl", a1=kit.near(1), a2=kit.text(3))
    rows, record, result = job(**options)
    assert (rows, record) == (["a1", "a2", "b2"], {"b1": "a1", "c1": "b2", "c3": "old4"})
    assert result.stages["ExactDedup.index"].tasks_in == 1
    added.unlink()
    assert job(**options)[:2] == CLEAN


def test_resuming_with_a_changed_reference_set_is_refused(job, kit, tmp_path):
    job()
    kit.write(tmp_path / "old/a.jsonl", old1=kit.text(1))
    with pytest.raises(SpecError, match="the reference set was '1 files"):
        job()


def test_every_call_can_be_repeated(kit, tmp_path):
    stages = FuzzyDedup(removed_path=tmp_path / "removed.jsonl").decompose()
    for stage in stages:
        if isinstance(stage, ProcessingStage):

            class FailsAfterItsWorkOnce(type(stage)):
                failed = False

                def process(self, task):
                    output = super().process(task)
                    self.failed = not self.failed
                    if self.failed:
                        raise OSError("lost")
                    return output

            stage.__class__, stage.retries, stage.retry_backoff_s = FailsAfterItsWorkOnce, 1, 0
    result = kit.run(stages, [kit.text(1), kit.text(2), kit.near(2), kit.near(1)], size=2)
    assert kit.ids(result) == [0, 1]
    assert dict(result.stages["FuzzyDedup"].drops) == {"near_duplicate": 2}
    assert [line["kept_id"] for line in kit.read(tmp_path / "removed.jsonl")] == [1, 0]


@pytest.mark.parametrize("kind", ["run", "shingles", "rows", "labels", "verdicts"])
def test_a_cut_file_is_named_and_stops_the_run(kit, tmp_path, kind):
    cut = []

    def cut_one():
        cut.append(next(tmp_path.glob(f"*/*.{kind}")))
        cut[0].write_bytes(cut[0].read_bytes()[:-20])

    stages = FuzzyDedup(work_dir=tmp_path, removed_path=tmp_path / "removed.jsonl").decompose()
    stages.insert(4 if kind == "verdicts" else 1, Meddles(cut_one))
    with pytest.raises(CuratorError, match="is damaged") as caught:
        kit.run(stages, [kit.text(1), kit.near(1)], size=1)
    assert str(cut[0]) in str(caught.value)


def test_a_worker_that_sees_another_folder_says_so(kit, tmp_path):
    def as_on_another_machine():
        (folder,) = filter(Path.is_dir, tmp_path.iterdir())
        shutil.rmtree(folder)
        folder.mkdir()

    with pytest.raises(CuratorError, match=r"is not shared.*Pass work_dir="):
        kit.run([Meddles(as_on_another_machine), ExactDedup(work_dir=tmp_path)], ["a"])


def test_without_a_checkpoint_the_work_folder_is_left_as_it_was(kit, tmp_path):
    (tmp_path / "mine.txt").touch()
    assert kit.ids(kit.run([ExactDedup(work_dir=tmp_path), FuzzyDedup(work_dir=tmp_path)], ["a", "a"])) == [0]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
