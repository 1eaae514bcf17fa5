import contextlib
import dataclasses
import errno
import fcntl
import os
import random
import shutil
import sys
import types
from pathlib import Path

import pytest
from backports import zstd

from curator_exec import (
    BackendError,
    Barrier,
    CuratorError,
    Pipeline,
    ProcessingStage,
    SpecError,
    StageError,
    claim_output,
    revoke_output,
    stage,
    storage,
)
from curator_exec._driver import checkpoint, record_log
from curator_exec._driver.inputs import NOT_YET, InputReader
from curator_exec.toolkit import untracked


class Scale(ProcessingStage):
    def __init__(self, factor=2):
        self.factor = factor

    def process(self, task):
        return task * self.factor


class Total(Barrier):
    def regroup(self, tasks):
        return [sum(tasks)]


@pytest.fixture
def run(tmp_path):
    return lambda stages, inputs, **options: Pipeline("p", stages).run(
        inputs, **{"backend": "local", "checkpoint_dir": tmp_path / "state", **options}
    )


@pytest.fixture
def records(tmp_path):
    """The files of the checkpoint's records, in order."""
    return lambda: sorted((tmp_path / "state/records").iterdir())


class Writes(ProcessingStage):
    """Claims a name for each task. What it is asked to revoke, and what it sees, are no part of its identity."""

    def __init__(self, name_of=str):
        self.name_of, self.to_revoke, self.claimed = name_of, untracked([]), untracked([])

    def before_run(self, run):
        for name in self.to_revoke:
            revoke_output(name)

    def process(self, task):
        claim_output(self.name_of(task))
        return task

    def after_run(self, run):
        self.claimed[:] = sorted(run.claimed)


def test_sources_are_known_by_value_not_position_or_sizing(run):
    assert run([Scale()], [1, 2, 2]).outputs == [2, 4, 4]
    again = run([Scale().with_(num_workers=3, retries=1)], [9, 2, 2, 2, 1])
    assert (again.outputs, again.sources_skipped) == ([18, 4, 4, 4, 2], 3)


def test_a_changed_file_is_redone(run, tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for file in files:
        file.write_text("old")
    read = stage(Path.read_text)
    assert run([read], files).outputs == ["old", "old"]
    files[1].write_text("newer")
    assert run([read], files).outputs == ["old", "newer"]


def test_a_changed_input_redoes_what_follows_a_barrier(run):
    stages = [Scale(), Total(), Scale(10)]
    results = [run(stages, inputs) for inputs in ([1, 2], [1, 2], [1, 5], [1])]
    assert [result.outputs for result in results] == [[60], [60], [120], [20]]
    assert [result.stages["Total"].tasks_in for result in results] == [2, 0, 2, 1]


def test_a_barrier_may_refuse_its_stored_outputs(run):
    class Forgetful(Total):
        def can_reuse(self, outputs):
            return outputs != [6]

    stages = [Scale(), Forgetful(), Scale(10).with_(name="last")]
    results = [run(stages, inputs) for inputs in ([1, 2], [1, 2], [1], [1])]
    assert [result.stages["last"].tasks_in for result in results] == [1, 1, 1, 0]


@pytest.mark.parametrize("earlier", ["stream", "collect=False"])
def test_outputs_that_were_not_stored_cannot_pass_for_the_whole(run, tmp_path, earlier):
    pipeline, options = Pipeline("p", [Scale()]), {"backend": "local", "checkpoint_dir": tmp_path / "state"}
    if earlier == "stream":
        assert list(pipeline.stream([1], **options)) == [2]
        assert list(pipeline.stream([1, 2], **options)) == [4]
    else:
        pipeline.run([1, 2], collect=False, **options)
    result = run([Scale()], [1, 2, 3])
    assert (result.sources_skipped, result.stages["Scale"].tasks_in) == (2, 1)
    for use in (list, len, bool, lambda outputs: outputs[0], lambda outputs: outputs == [6]):
        with pytest.raises(CuratorError, match="outputs are not whole: 2 of its sources"):
            use(result.outputs)


def test_stored_outputs_are_of_the_classes_that_the_script_defines_now(run, monkeypatch):
    def start_script():
        monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
        script.Point = dataclasses.make_dataclass("Point", ["x"], namespace={"__module__": "__main__"})
        script.Point.__module__ = "__main__"
        return script.Point

    point = stage(lambda x: sys.modules["__main__"].Point(x))
    start_script()
    run([point], [1])
    now = start_script()
    again = run([point], [1], on_change="keep")
    assert (again.outputs, again.sources_skipped) == ([now(1)], 1)


@pytest.mark.parametrize(
    ("stages", "change"),
    [
        ([Scale(3)], "in stage 'Scale' .Scale., factor was 2 and now is 3"),
        ([Scale(), stage(abs)], "its stages were 'Scale' .Scale. and now are .*'abs'"),
    ],
)
def test_a_changed_pipeline_is_refused_with_the_change(run, stages, change):
    run([Scale()], [1])
    with pytest.raises(SpecError, match=change):
        run(stages, [1])
    assert run([Scale()], [1]).sources_skipped == 1


def test_a_changed_lambda_is_noticed(run):
    run([stage(lambda n: n > 9)], [1])
    assert run([stage(lambda n: n > 0)], [1]).outputs == [True]


def test_an_input_without_identity_needs_a_key(run):
    inputs = [(1, object()), (2, object())]
    with pytest.raises(SpecError, match="pass key="):
        run([stage(len)], inputs)
    assert [run([stage(len)], inputs, key=lambda pair: pair[0]).sources_skipped for _ in "12"] == [0, 2]


def test_two_live_runs_cannot_share_a_folder(run, tmp_path):
    with Pipeline("p", [Scale()]).stream(
        range(9), backend="local", checkpoint_dir=tmp_path / "state"
    ) as first:
        next(first)
        with pytest.raises(SpecError, match="another run is writing to the checkpoint"):
            run([Scale()], range(9))
    assert run([Scale()], range(9)).outputs[-1] == 16


def test_two_tasks_cannot_claim_one_name(run):
    with pytest.raises(StageError, match=r"task 0 also wrote same\.tar"):
        run([stage(lambda _: claim_output("same.tar"))], [1, 2])


def test_a_name_that_a_skipped_source_has_cannot_be_claimed(run):
    writer = Writes(lambda n: f"file-{n % 10}")
    run([writer], [1])
    with pytest.raises(StageError, match="a source that is finished already also wrote file-1"):
        run([writer], [1, 11])


def test_a_source_whose_file_was_replaced_or_revoked_is_done_again(run):
    writer = Writes(lambda n: f"file-{n % 10}\0by {n}")
    run([writer], [1, 2, 3])
    with pytest.raises(StageError):  # It ends before the checkpoint drops the sources that it lacks.
        run([writer], [11, None])
    writer.to_revoke.append("file-2")
    assert run([writer], [1, 2, 3]).sources_skipped == 1
    assert writer.claimed == ["file-1", "file-2", "file-3"]


def test_a_claim_without_a_name_may_be_shared_and_lasts_as_long_as_one_of_its_sources(run):
    writer = Writes(lambda n: f"\0odd: {n % 2}")
    for inputs, claimed in (([1, 2, 3], ["\0odd: 0", "\0odd: 1"]), ([3], ["\0odd: 1"]), ([2], ["\0odd: 0"])):
        run([writer], inputs)
        assert writer.claimed == claimed


def test_any_series_of_runs_gives_what_clean_runs_give(run, store, monkeypatch):
    monkeypatch.setattr(record_log, "_MERGED_AT_ONCE", 3)
    rng, failing = random.Random(0), untracked(set())

    def spread(n):
        if n in failing:
            raise OSError("not now")
        yield from (f"{n}:{k}" for k in range(n % 3))

    class Sort(Barrier):
        def regroup(self, tasks):
            return sorted(set(tasks))

    writer = Writes()
    stages, inputs, skipped = [stage(spread), Sort(), writer], [], 0
    for _ in range(15 if store.local else 5):
        inputs = rng.choice([inputs or [1], rng.choices(range(9), k=6)])
        failing.clear()
        if rng.random() < 0.3:
            failing.add(rng.choice(inputs))
            with contextlib.suppress(StageError):
                run(stages, inputs, checkpoint_dir=store.path, on_change="keep")
            continue
        writer.to_revoke[:] = rng.sample(writer.claimed, len(writer.claimed) // 2)
        result = run(stages, inputs, checkpoint_dir=store.path, on_change="keep")
        expected = sorted({f"{n}:{k}" for n in inputs for k in range(n % 3)})
        assert result.outputs == writer.claimed == expected
        skipped += result.sources_skipped
    assert skipped


def test_records_are_written_once_and_stay_few(run, records, monkeypatch):
    written, publish = [], type(storage.locate("/")).publish

    def noting(location, **options):
        written.append(location.path)
        return publish(location, **options)

    monkeypatch.setattr(type(storage.locate("/")), "publish", noting)
    monkeypatch.setattr(checkpoint, "_SPARE_S", 1e9)
    monkeypatch.setattr(record_log, "_MERGED_AT_ONCE", 4)
    run([Scale()], one_at_a_time(100))
    names = [path for path in written if "/records/" in path]
    assert len(set(names)) == len(names) > 30
    assert len(records()) <= 12
    assert run([Scale()], range(100)).sources_skipped == 100

    for _ in "12":  # The second run finds that most records are of sources that are gone.
        run([Scale()], [7])
    assert b'"keys":["' in (text := b"".join(zstd.decompress(file.read_bytes()) for file in records()))
    assert text.count(b'"finished"') == 1


def one_at_a_time(count):
    for n in range(count):
        yield from (n, NOT_YET)


def test_finished_inputs_are_passed_over_in_few_draws(run, monkeypatch):
    run([Scale()], range(3000))
    draws, draw = [], InputReader.draw
    monkeypatch.setattr("curator_exec._driver.inputs._LONGEST_DRAW_S", 60)
    monkeypatch.setattr(InputReader, "draw", lambda reader, most: draws.append(most) or draw(reader, most))
    result = run([Scale()], range(3010))
    assert (result.outputs, result.sources_skipped) == (list(range(0, 6020, 2)), 3000)
    assert len(draws) < 30


def test_a_slow_store_gets_fewer_files(run, records, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SPARE_S", 0)
    run([Scale()], one_at_a_time(30))
    assert len(records()) == 3  # One for the start, one for the sources and one for the end.
    assert run([Scale()], range(30)).sources_skipped == 30


def test_a_run_that_has_lost_its_lease_stores_nothing_more(run, records, tmp_path):
    def lose(n):
        (tmp_path / "state/lease").unlink()
        with contextlib.suppress(BackendError):
            storage.held_lease(storage.locate(tmp_path / "state/lease")).confirm()
        return n

    with pytest.raises(BackendError, match="has lost its lease on the checkpoint"):
        run([stage(lose)], [1])
    assert len(records()) == 1


def test_it_is_private_and_nothing_is_loaded_if_others_can_write_to_it(run, records, tmp_path):
    run([Scale(), Total()], [1, 2])
    paths = [tmp_path / "state", *(tmp_path / "state").rglob("*")]
    assert {path.stat().st_mode & 0o77 for path in paths} == {0}
    for path in paths:
        path.chmod((mode := path.stat().st_mode) | 0o2)
        with pytest.raises(SpecError, match="is writable by other users"):
            run([Scale(), Total()], [1, 2])
        path.chmod(mode)


def test_a_full_disk_leaves_the_checkpoint_usable(run, monkeypatch):
    append = record_log.RecordLog.append

    def until_full(log, records):
        if log._last == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(log, records)

    with monkeypatch.context() as patch:
        patch.setattr(record_log.RecordLog, "append", until_full)
        with pytest.raises(BackendError, match=r"cannot be written .*No space left"):
            run([Scale()], one_at_a_time(20))
    again = run([Scale()], range(20))
    assert 0 < again.sources_skipped < 20
    assert again.outputs == list(range(0, 40, 2))


def test_a_damaged_or_newer_checkpoint_is_named(run, records):
    run([Scale()], [1])
    whole = (first := records()[0]).read_bytes()
    first.write_bytes(
        zstd.compress(b'{"type": "written", "format": 99, "time": 0, "more": 1}\n{"type": "new"}\n')
    )
    with pytest.raises(SpecError, match="has format 99"):
        run([Scale()], [1])
    for damaged in (b"", whole[:-3], whole[:-1] + bytes([whole[-1] ^ 1]), b"nonsense"):
        first.write_bytes(damaged)
        with pytest.raises(BackendError, match=f"is damaged .{first.name}"):
            run([Scale()], [1])
    first.unlink()
    with pytest.raises(BackendError, match="number 1 is missing"):
        run([Scale()], [1])


@pytest.mark.parametrize("kept", [0, 40, None])
def test_news_that_a_power_cut_has_lost_costs_only_its_work(run, records, kept):
    run([Scale()], [1])
    [unsynced] = [file for file in records() if "unsynced" in file.name]
    unsynced.unlink() if kept is None else os.truncate(unsynced, kept)
    results = [run([Scale()], [1]) for _ in "12"]
    assert [(result.outputs, result.sources_skipped) for result in results] == [([2], 0), ([2], 1)]


@pytest.fixture
def format_1(tmp_path):
    """A checkpoint of a run over [1, 2] with the stages that are returned."""
    (tmp_path / "state").mkdir()
    shutil.copy(Path(__file__).parent / "checkpoint-format-1.sqlite", tmp_path / "state/checkpoint.sqlite")
    return [Scale(), Total(), Scale(10)]


def test_format_1_still_opens(run, format_1, tmp_path):
    assert not any(stats.tasks_in for stats in run(format_1, [1, 2]).stages.values())
    assert sorted(os.listdir(tmp_path / "state")) == ["records", "work"]
    grown = run(format_1, [1, 2, 3])
    assert (grown.outputs, grown.sources_skipped) == ([120], 2)


@pytest.mark.slow
def test_an_earlier_format_that_was_copied_to_a_store_opens_there(run, format_1, s3, tmp_path):
    (s3 / "checkpoint.sqlite").write((tmp_path / "state/checkpoint.sqlite").read_bytes())
    grown = run(format_1, [1, 2, 3], checkpoint_dir=s3.path)
    assert (grown.outputs, grown.sources_skipped) == ([120], 2)
    assert list(s3.list()) == ["records"]


def test_an_earlier_format_stays_as_it_is_when_the_run_is_refused(run, format_1, tmp_path):
    before = (database := tmp_path / "state/checkpoint.sqlite").read_bytes()
    with pytest.raises(SpecError, match="another pipeline"):
        run([Scale(3)], [1])
    with (tmp_path / "state/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(SpecError, match="a run of an earlier release is using"):
            run(format_1, [1])
    database.chmod(0o666)
    with pytest.raises(SpecError, match="is writable by other users"):
        run(format_1, [1])
    assert database.read_bytes() == before
