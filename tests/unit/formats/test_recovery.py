"""What a folder holds after a run that fails, is killed, is resumed or loses its lease: on a disk, and on S3."""

import contextlib
import itertools
import json
import os
import random
import shutil
import stat
import time
from pathlib import Path

import pytest

from curator_exec import BackendError, Pipeline, ProcessingStage, SpecError, StageError, count, stage, storage
from curator_exec.toolkit import untracked
from curator_exec_stages import (
    ExactDedup,
    JsonlReader,
    JsonlWriter,
    ParquetReader,
    ParquetWriter,
    WordCountFilter,
)

MANIFEST = ".curator-exec.json"


def files(folder, hidden=False):
    found = {entry.path[len(folder.path) + 1 :]: entry for entry in folder.walk()}
    return {name: (folder / name).read() for name in found if hidden or name[0] != "."}


def ids(folder):
    """What a program finds that reads `**/*.jsonl`, hidden folders included."""
    contents = [folder.at(entry.path).read() for entry in folder.walk() if entry.path.endswith(".jsonl")]
    return sorted(json.loads(line)["id"] for data in contents for line in data.splitlines())


def visible_ids(folder):
    return sorted(json.loads(line)["id"] for data in files(folder).values() for line in data.splitlines())


@pytest.fixture
def disk(tmp_path):
    return storage.locate(tmp_path / "out")


@pytest.fixture
def inputs(put):
    def inputs(**ids):
        for name, n in ids.items():
            put(f"in/{name}.jsonl", [{"id": n, "text": "some words", "odd": n % 2}])
            os.utime(f"in/{name}.jsonl", (n, n))
        return JsonlReader("in")

    return inputs


class Fails(ProcessingStage):
    """Fails on the path whose stem a file `fail-STEM` names. With `fail-end`, it fails after the writer has finished."""

    def process(self, task):
        self.check(os.path.basename(str(task)).partition(".")[0])
        return task

    def after_run(self, run):
        self.check("end")

    def check(self, place):
        if os.path.exists(f"fail-{place}"):
            os.remove(f"fail-{place}")
            raise RuntimeError("told to")


@pytest.fixture
def fail(run, put):
    def fail(place, *stages, **options):
        put(f"fail-{place}", "")
        with pytest.raises(StageError, match="told to"):
            run(*stages, **options)

    return fail


@pytest.mark.parametrize(("mode", "place"), [("update", "b"), ("update", "end"), ("append", "end")])
def test_a_failed_run_leaves_the_earlier_output(run, read, fail, inputs, store, warnings, place, mode):
    run(inputs(a=1, b=2, c=3), JsonlWriter(store.path, partition_by="odd"))
    before = files(store, hidden=True)
    stages = inputs(a=11, b=13, d=15), JsonlWriter(store.path, mode=mode, partition_by="odd"), Fails()
    fail(place, *stages)
    assert files(store, hidden=True) == before
    assert (len(read(JsonlReader(store.path))), warnings) == (3, [])
    run(*stages)
    assert ids(store) == ([1, 2, 3, 3] if mode == "append" else [3]) + [11, 13, 15]
    assert ("odd=0" in store.list()) == (mode == "append") or not store.local


def test_a_mistyped_field_costs_neither_output_nor_dropped_rows(run, inputs, disk, written):
    def stages(field, least):
        aside = WordCountFilter(least, write_dropped="dropped")
        return inputs(a=1, b=2), aside, WordCountFilter(1, text_field=field), JsonlWriter("out")

    run(*stages("text", 9))
    run(inputs(), JsonlWriter("out"))
    with pytest.raises(StageError, match="no row has the field 'txt'"):
        run(*stages("txt", 1))
    assert (ids(disk), len(written("dropped"))) == ([1, 2], 2)


@pytest.mark.parametrize("mode", ["update", "overwrite"])
@pytest.mark.parametrize(
    "middle", [stage(lambda batch: 1 / 0).with_(on_error="skip"), stage(lambda batch: None)]
)
def test_no_rows_do_not_replace_earlier_rows(run, inputs, disk, middle, mode):
    run(inputs(a=1), JsonlWriter("out"))
    with pytest.raises(StageError, match="no row got this far"):
        run(inputs(a=2), middle, JsonlWriter("out", mode=mode))
    assert ids(disk) == [1]


def test_every_path_that_is_handed_on_leads_to_the_new_rows(run, inputs, disk):
    @stage
    def opens(path):
        count(f"{os.path.basename(path)} holds {json.loads(Path(path).read_text())['id']}")
        return path

    for number in (1, 2):
        result = run(inputs(a=number), JsonlWriter("out"), opens)
        assert result.outputs == [f"{disk.path}/a.jsonl"]
        assert result.stages["opens"].metrics == {f"a.jsonl holds {number}": 1}
    with Pipeline("formats", [inputs(a=3), JsonlWriter("out")]).stream(backend="local") as paths:
        assert json.loads(Path(next(iter(paths))).read_text())["id"] == 3


def test_side_files_are_replaced_with_the_output_and_replace_nothing_else(run, fail, inputs, store):
    def stages(name, **ids):
        dedup = ExactDedup(removed_path=(store / name).path, storage_options=store.options)
        return inputs(**ids), dedup, JsonlWriter("out"), Fails()

    for second in (2, 3):
        run(*stages("removed.jsonl", a=1, b=second), report=(store / "report.json").path)
    before = files(store, hidden=True)
    assert (json.loads(before["removed.jsonl"])["removed_id"], len(before)) == (3, 2)
    fail("end", *stages("removed.jsonl", b=4))
    with pytest.raises(SpecError, match=r"removed_path=.* would replace a file that holds other data"):
        run(*stages("report.json"))
    (store / "mine.json").write(b"{}")
    with pytest.raises(SpecError, match=r"report=.* would replace a file that holds other data"):
        run(inputs(), report=(store / "mine.json").path)
    assert files(store, hidden=True) == {**before, "mine.json": b"{}"}


def test_a_failed_run_leaves_the_earlier_dropped_rows_and_nothing_else(run, fail, inputs, disk):
    run(inputs(a=1), WordCountFilter(9), Fails(), write_dropped="out")
    before = files(disk, hidden=True)
    fail("end", inputs(a=2), WordCountFilter(9), Fails(), write_dropped="out")
    assert (files(disk, hidden=True), len(before)) == (before, 2)


def test_ctrl_c_leaves_the_earlier_output(run, inputs, disk):
    def interrupt(path):
        raise KeyboardInterrupt

    run(inputs(a=1), JsonlWriter("out"))
    with pytest.raises(KeyboardInterrupt):
        run(inputs(a=2), JsonlWriter("out"), stage(interrupt))
    assert ids(disk) == [1]


@pytest.mark.parametrize("mode", ["update", "append"])
def test_a_failed_rerun_resumes(run, fail, inputs, store, warnings, mode):
    run(inputs(a=1, b=2, c=3), JsonlWriter(store.path))
    stages = inputs(a=11, b=12, c=13), JsonlWriter(store.path, mode=mode), Fails()
    for place in ("c", "end"):
        fail(place, *stages, checkpoint_dir="ck")
        assert visible_ids(store) == [1, 2, 3]
    result = run(*stages, checkpoint_dir="ck")
    assert (result.sources_skipped, len(result.outputs)) == (3, 3)
    assert all(store.at(path).info() for path in result.outputs)
    assert ids(store) == [1, 2, 3] * (mode == "append") + [11, 12, 13]
    assert (files(store, hidden=True).keys() - files(store).keys(), warnings) == ({MANIFEST}, [])


def test_a_failed_update_of_a_parquet_dataset_leaves_it_as_it_was(run, read, fail, put, inputs, store):
    stages = inputs(a=1, b=2, c=3), ParquetWriter(store.path, mode="overwrite"), Fails()
    run(*stages, checkpoint_dir="ck")
    before = files(store)
    put("in/b.jsonl", [{"id": 20, "new": True}])
    os.remove("in/c.jsonl")
    fail("end", *stages, checkpoint_dir="ck")
    assert files(store) == before
    for _ in range(2):
        assert run(*stages, checkpoint_dir="ck").sources_skipped == 2
    assert [(row["id"], row["new"]) for row in read(ParquetReader(store.path))] == [(1, None), (20, True)]


@pytest.mark.parametrize("finished", [False, True])
def test_resume_redoes_the_files_that_were_cut_changed_or_removed(
    run, fail, inputs, store, warnings, finished
):
    stages = inputs(a=1, b=2, c=3, d=4, e=5), JsonlWriter(store.path), Fails()
    run(*stages, checkpoint_dir="ck") if finished else fail("end", *stages, checkpoint_dir="ck")
    whole = files(store)
    (store / "a.jsonl").write(b"")
    (store / "b.jsonl").write(whole["b.jsonl"].replace(b"2", b"7"))
    (store / "c.jsonl").write(whole["c.jsonl"])  # As after a copy.
    (store / "d.jsonl").remove()
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 2
    assert files(store) == whole
    assert warnings[0].endswith("are written again: a.jsonl, b.jsonl, d.jsonl")


@pytest.mark.parametrize("mode", ["update", "append", "error"])
def test_work_that_is_redone_leaves_no_stale_rows(run, put, inputs, disk, mode):
    put("in/short.jsonl", [{"id": 3, "text": "word"}])
    for least, expected in ((1, [1, 2, 3]), (2, [1, 2]), (0, [1, 2, 3])):
        stages = inputs(a=1, b=2), WordCountFilter(least), JsonlWriter("out", mode=mode)
        run(*stages, checkpoint_dir="ck", on_change="redo")
        assert ids(disk) == expected


def test_a_rerun_keeps_each_files_mode_also_while_it_is_staged(run, inputs):
    def mode_of(path):
        return stat.S_IMODE(os.stat(path).st_mode)

    run(inputs(a=1), JsonlWriter("out"))
    os.chmod("out/a.jsonl", 0o640)
    assert run(inputs(a=2), JsonlWriter("out"), stage(mode_of)).outputs == [mode_of("out/a.jsonl")] == [0o640]


class Killed(BaseException):
    pass


@pytest.fixture
def killed_at(store, monkeypatch):
    """Runs a function, whose n-th change to the output's storage and all later ones fail, as after kill -9.

    Returns whether it was killed.
    """
    left = [float("inf")]

    def count(is_change):
        left[0] -= is_change
        if is_change and left[0] < 0:
            raise Killed

    def mortal(function):
        def call(path, *arguments, **options):
            count(str(path).startswith(store.path) or options.get("dir_fd") is not None)
            return function(path, *arguments, **options)

        return call

    if store.local:
        for name in ("replace", "link", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    else:
        from s3fs import S3FileSystem

        def mortal_request(function):
            def call(*arguments, **options):
                count(True)
                return function(*arguments, **options)

            return call

        system = S3FileSystem(**store.options)
        for name in ("pipe_file", "put_file", "cp_file", "rm_file"):
            monkeypatch.setattr(system, name, mortal_request(getattr(system, name)))

    def killed_at(n, function):
        left[0] = n
        with contextlib.suppress(Killed):
            function()
        was_killed, left[0] = left[0] < 0, float("inf")
        return was_killed

    return killed_at


@pytest.mark.parametrize(
    ("earlier", "mode", "checkpoint"),
    [(True, "update", None), (True, "update", "ck"), (True, "append", "ck"), (False, "update", "ck")],
)
def test_a_kill_at_any_storage_call_leaves_the_old_output_or_the_new(
    run, batches, inputs, store, killed_at, earlier, mode, checkpoint
):
    """On a disk it tries each call in turn, and on S3, where a run takes longer, a seeded sample."""
    rng = random.Random(f"{earlier}{mode}{checkpoint}")
    old, new = [1, 2] * earlier, [1, 2] * (mode == "append") + [11, 13]

    def job():
        run(
            inputs(a=11, b=13),
            JsonlWriter(store.path, mode=mode, partition_by="odd"),
            checkpoint_dir=checkpoint,
        )

    for call in (
        itertools.count() if store.local else itertools.accumulate(rng.randint(3, 6) for _ in range(99))
    ):
        store.remove_tree()
        shutil.rmtree("ck", ignore_errors=True)
        if earlier:
            run(inputs(a=1, b=2), JsonlWriter(store.path, partition_by="odd"))
        if not killed_at(call, job):
            break
        manifest = json.loads((store / MANIFEST).read()) if (store / MANIFEST).info() else {"finished": False}
        if manifest["finished"] and not (manifest["moves"] or manifest["removals"]):
            assert ids(store) in (old, new)
        if rng.random() < 0.5:
            killed_at(rng.randrange(call + 1), job)
        try:
            found = sorted(row["id"] for batch in batches(JsonlReader(store.path)) for row in batch)
        except SpecError:
            assert not earlier
        else:
            assert found == ids(store)
            assert found in (old or new, new)
        job()
        assert ids(store) == new
        assert files(store, hidden=True).keys() - files(store).keys() == {MANIFEST}
    assert call > 8


@pytest.mark.parametrize("earlier", [True, False])
def test_a_kill_of_the_last_shard_leaves_the_old_output_or_the_new(
    run, read, inputs, store, killed_at, earlier
):
    rng = random.Random(earlier)

    def job(number=1):
        run(inputs(a=11, b=13), JsonlWriter(store.path), shard=(number, 2))

    for call in itertools.accumulate(rng.randint(1, 3 if store.local else 8) for _ in range(99)):
        store.remove_tree()
        if earlier:
            run(inputs(a=1, b=2), JsonlWriter(store.path))
        job(0)
        if not killed_at(call, job):
            break
        with contextlib.nullcontext() if earlier else contextlib.suppress(SpecError):
            assert [row["id"] for row in read(JsonlReader(store.path))] == ids(store)
            assert ids(store) in ([1, 2], [11, 13])
        job()
        assert [row["id"] for row in read(JsonlReader(store.path))] == ids(store) == [11, 13]
        assert not list((store / ".curator-exec-work").walk())
    assert call > 8


@pytest.mark.slow
def test_a_first_run_copies_nothing(run, inputs, s3, monkeypatch):
    from s3fs import S3FileSystem

    monkeypatch.setattr(S3FileSystem(**s3.options), "cp_file", lambda *_: pytest.fail("an object was copied"))
    run(inputs(a=1, b=2), JsonlWriter(s3.path, storage_options=s3.options))
    assert ids(s3) == [1, 2]


class Haunted(JsonlWriter):
    """Before each write, and after the run, another attempt at the same task writes other rows and is given up."""

    late = untracked([])

    def process(self, task):
        import contextvars

        def other_attempt():
            contextvars.Context().run(JsonlWriter.process, self, task.with_column("id", [666]))

        self.late.append(other_attempt)
        other_attempt()
        path = super().process(task)
        other_attempt()
        return path


def test_the_write_of_an_attempt_that_was_given_up_is_never_published(run, inputs, store):
    Haunted.late.clear()
    for number in (1, 2):
        run(inputs(a=number), Haunted(store.path))
        assert ids(store) == [number]
    before = files(store, hidden=True)
    for attempt in Haunted.late:
        with pytest.raises(OSError, match="is not open for this run"):
            attempt()
    assert (len(Haunted.late), files(store, hidden=True)) == (2, before)


def test_a_late_write_is_kept_out_of_a_store_that_ignores_conditions(run, inputs, disk, monkeypatch):
    monkeypatch.setattr(os, "link", os.replace)
    run(inputs(a=1), Haunted("out"))
    assert ids(disk) == [1]


def test_a_file_that_is_cut_during_the_run_is_not_published(run, inputs):
    with pytest.raises(StageError, match=r"lacks a\.jsonl as it was written"):
        run(inputs(a=1), JsonlWriter("out"), stage(lambda path: os.truncate(path, 3) or path))


def test_a_second_run_is_refused_while_the_first_lasts(run, inputs, store):
    url = store.path

    def meanwhile(path):
        with pytest.raises(SpecError, match="another run is writing to"):
            Pipeline("second", [JsonlReader("in"), JsonlWriter(url + "/")]).run(backend="local")
        return path

    assert len(run(inputs(a=1), JsonlWriter(url), stage(meanwhile)).outputs) == 1
    assert ids(store) == [1]


@pytest.mark.parametrize("suspended", ["before its writes", "after its writes"])
def test_a_run_that_lost_its_lease_leaves_the_next_runs_output(run, inputs, store, suspended):
    url = store.path

    @stage
    def is_suspended(task):
        lease = storage.locate(url) / storage.FOLDER_LEASE
        lease.write(json.dumps({**json.loads(lease.read()), "until": time.time() - 1}).encode())
        mark = stage(lambda batch: batch.with_column("id", [2]))
        Pipeline("formats", [JsonlReader("in"), mark, JsonlWriter(url)]).run(backend="local")
        return task

    stages = [JsonlWriter(url), is_suspended]
    with pytest.raises((StageError, BackendError), match=r"lost its lease"):
        run(inputs(a=1), *(stages if suspended == "after its writes" else reversed(stages)))
    assert (ids(store), files(store, hidden=True).keys()) == ([2], {MANIFEST, "a.jsonl"})
