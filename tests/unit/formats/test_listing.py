import gzip
import os
import shutil
from pathlib import Path

import pytest

from curator_exec import Pipeline, PreviewInfo, SpecError, StageError
from curator_exec_stages import (
    AudioReader,
    CsvReader,
    ExactDedup,
    ImageReader,
    JsonlReader,
    JsonlWriter,
    WarcReader,
    WordCountFilter,
)


@pytest.fixture
def ids(read):
    return lambda path, **options: [row["id"] for row in read(JsonlReader(path, **options))]


def test_files_folders_globs_and_lists(ids, put):
    for name in ("b.jsonl", "a.JSONL", "sub/c.ndjson", "odd [1].jsonl"):
        put(f"in/{name}", [{"id": name[0]}])
    put("in/z.json.gz", gzip.compress(b'{"id": "z"}'))
    assert ids("in") == ids("in/") == ids("in/*") == ["a", "b", "o", "s", "z"]
    assert ids("in/**/*.ndjson") == ["s"]
    assert ids("in/odd [1].jsonl") == ["o"]
    assert ids(["in/b.jsonl", "in/sub", "in/b*"]) == ["b", "s"]


def test_a_named_file_is_read_whatever_its_extension(ids, put):
    assert ids(put("data.txt", [{"id": 1}])) == [1]


def test_plain_json_is_read_where_there_is_no_jsonl_and_may_describe_jsonl(ids, put):
    put("in/info.json", [{"id": 0}])
    assert ids("in") == [0]
    put("in/a.jsonl", [{"id": 1, "text": "a"}])
    assert ids("in") == [1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.json", [{"id": 2}]),
        ("b.json", [{"x": 2}, {"x": 3}]),
        ("b.json", '[\n {"x": 2},\n {"x": 3}\n]'),
        ("b.jsonl.lz4", "packed"),
        ("a.jsonl.1", [{"id": 2}]),
        ("sub/b.parquet", "PAR1"),
        ("b.xlsx", "PK"),
    ],
    ids=range(7),
)
def test_a_file_of_rows_is_left_out_only_on_request(ids, put, name, content):
    put("in/a.jsonl", [{"id": 1}])
    put(f"in/{name}", content)
    with pytest.raises(SpecError, match=rf"would not be read: \S+/{name}\. .*\*\*/\*\.jsonl"):
        ids("in")
    assert ids("in/**/*.jsonl") == [1]


@pytest.mark.parametrize(
    ("reader", "names", "message"),
    [
        (JsonlReader, ["a.jsonl", "a.jsonl.gz"], "two forms"),
        (CsvReader, ["a.csv.gz", "a.csv.zst"], "two forms"),
        (ImageReader, ["a.tar", "a.tar.gz"], "two forms"),
        (WarcReader, ["warc/a.warc.gz", "wet/a.warc.wet.gz"], "two forms"),
        (ImageReader, ["a.png", "b.heic"], "would not be read"),
        (AudioReader, ["a.wav", "b.m4a"], "would not be read"),
    ],
    ids=range(6),
)
def test_every_reader_refuses_twins_and_data_that_it_cannot_read(run, put, reader, names, message):
    for name in names:
        put(f"in/{name}", "data")
    with pytest.raises(SpecError, match=message) as refusal:
        run(reader("in"))
    assert names[1] in str(refusal.value)


def test_a_list_of_paths_reads_files_that_only_look_like_twins(ids, put):
    put("in/a.jsonl", [{"id": 1}])
    put("in/a.jsonl.gz", gzip.compress(b'{"id": 2}'))
    assert ids(["in/*.jsonl", "in/*.gz"]) == [1, 2]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "missing does not exist"),
        ("in", r"in has no file ending in \.jsonl.*it holds a\.parquet"),
        ("in/*.jsonl", r"nothing matches .*in/\*\.jsonl"),
        ("nowhere://a", "nowhere://a cannot be opened"),
    ],
)
def test_no_input_is_an_error_before_any_work(run, put, path, message):
    put("in/a.parquet", b"")
    with pytest.raises(SpecError, match=message):
        run(JsonlReader(path), JsonlWriter("out"))
    assert not os.path.exists("out")


def test_no_file_is_skipped_without_a_word(run, put, warnings):
    others = ["notes.txt", ".hidden.jsonl", "_temporary/0/b.jsonl", "a.jsonl.zip"]
    for name in ["a.jsonl", *others]:
        put(f"in/{name}", [{"id": 1}])
    result = run(JsonlReader("in"))
    assert result.stages["JsonlReader"].rows_out == 1
    assert result.stages["JsonlReader.list"].metrics == {"files": 1, "files_skipped": 4}
    assert all(name in "".join(warnings) for name in others)


def test_links_are_followed_once(ids, put):
    put("elsewhere/b.jsonl", [{"id": "b"}])
    put("in/a.jsonl", [{"id": "a"}])
    os.symlink("../elsewhere", "in/linked")
    os.symlink(".", "in/loop")
    assert ids("in") == ["a", "b"]
    os.symlink("gone", "in/broken.jsonl")
    with pytest.raises(SpecError, match=r"broken\.jsonl cannot be read"):
        ids("in")


def test_an_empty_file_has_no_rows(ids, put):
    assert ids(put("a.jsonl", b"")) == []


def test_many_small_files_are_grouped_in_order(batches, put):
    for n in range(200):
        put(f"in/{n:03d}.jsonl", [{"id": n}])
    found = batches(JsonlReader("in"))
    assert len(found) < 20
    assert [row["id"] for batch in found for row in batch] == list(range(200))
    assert found[-1].locate(len(found[-1]) - 1).endswith("199.jsonl, line 1")
    assert [len(batch) for batch in batches(JsonlReader("in", files_per_task=80))] == [80, 80, 40]
    put("in/100a.jsonl", [{"id": -1}])
    assert len({batch.name for batch in batches(JsonlReader("in"))} - {batch.name for batch in found}) <= 2


def test_a_large_file_becomes_many_sources(run, put):
    result = run(JsonlReader(put("a.jsonl", [{"text": "x" * 87}] * 100), batch_bytes=1000))
    assert result.stages["JsonlReader.list"].tasks_out == 10
    assert [len(batch) for batch in result.outputs] == [10] * 10


def test_a_reader_takes_no_inputs(run, put):
    with pytest.raises(StageError, match="finds its own input"):
        run(JsonlReader(put("a.jsonl", [{}])), inputs=["a.jsonl"])


def test_each_link_to_a_file_is_read_and_a_folder_only_once(ids, put, warnings):
    put("blobs/1", [{"id": 1}])
    put("in/v2/c.jsonl", [{"id": 2}])
    for name in "ab":
        os.symlink("../blobs/1", f"in/{name}.jsonl")
    os.symlink("v2", "in/latest")
    assert ids("in") == [1, 1, 2]
    assert "v2/c.jsonl" in warnings[0]


def test_a_link_to_another_input_file_is_read_only_on_request(ids, put):
    put("in/may.jsonl", [{"id": 1}])
    os.symlink("may.jsonl", "in/latest.jsonl")
    with pytest.raises(SpecError, match=r"latest\.jsonl is a link to \S+may\.jsonl"):
        ids("in")
    assert ids("in/m*.jsonl") == [1]
    assert ids(["in/may.jsonl", "in/latest.jsonl"]) == [1, 1]


def test_data_in_a_folder_with_an_underscore_is_not_passed_over(ids, put):
    put("in/a.jsonl", [{"id": 1}])
    put("in/_unsorted/b.jsonl", [{"id": 2}])
    with pytest.raises(SpecError, match=r"starts with _: \S+_unsorted/b\.jsonl"):
        ids("in")
    assert ids("in/**") == [1]
    assert ids(["in/**", "in/_unsorted"]) == [1, 2]


@pytest.mark.parametrize("path", ["in", "in/**", "in/**/*.jsonl", "in/*"])
def test_folders_of_unfinished_work_are_not_data(ids, put, path):
    for name in ("_a", "_day=1/b", "x/_temporary/0/c", "_staging/d", "x/.ipynb_checkpoints/e"):
        put(f"in/{name}.jsonl", [{"id": name[-1]}])
    assert ids(path) == ["a", "b"]


def test_such_a_folder_is_read_when_it_is_asked_for(ids, put):
    put("in/x/_staging/a.jsonl", [{"id": 1}])
    assert ids("in/x/_staging") == ids("in/*/_staging/*.jsonl") == ids("in/*/_*") == [1]


def test_output_made_from_the_input_is_not_read_with_it(ids, run, put):
    put("raw/a.jsonl", [{"id": 1}])
    for _ in range(2):
        run(JsonlReader("raw"), JsonlWriter("raw/v1"))
    assert ids("raw") == ids("raw/v1") == ids("raw/v*/*.jsonl") == [1]
    os.rename("raw", "data")
    with pytest.raises(SpecError, match=r"data/v1 was made from \S+data, so"):
        ids("data")


def test_two_steps_of_one_dataset_are_read_together_only_on_request(ids, run, put):
    run(JsonlReader(put("a.jsonl", [{"id": 1}])), JsonlWriter("out/first"))
    run(JsonlReader("out/first"), JsonlWriter("out/second"))
    with pytest.raises(SpecError, match=r"second was made from \S+first"):
        ids("out")
    assert ids(["out/first", "out/second"]) == [1, 1]


def test_dropped_rows_are_read_only_when_they_are_asked_for(ids, run, put):
    put("a.jsonl", [{"id": 1, "text": "a b"}, {"id": 2, "text": "a"}])
    run(
        JsonlReader("a.jsonl"), WordCountFilter(2, write_dropped="out/dropped/short"), JsonlWriter("out/kept")
    )
    assert ids("out") == ids("out/**/*.jsonl") == [1]
    assert ids("out/dropped") == ids("out/dropped/short") == [2]


def test_a_corpus_that_grows_against_itself_is_read_whole(read, run, put, warnings):
    for month, texts in [(1, "a"), (2, "ab"), (2, "ab"), (3, "abc")]:
        reader = JsonlReader(put(f"{month}.jsonl", [{"text": text} for text in texts]))
        dedup = ExactDedup(reference="corpus" if month > 1 else None)
        run(reader, dedup, JsonlWriter(f"corpus/month={month}"))
    warnings.clear()
    assert read(JsonlReader("corpus")) == [{"text": t, "month": n} for n, t in enumerate("abc", 1)]
    assert warnings == []


@pytest.mark.parametrize("path", ["out", "out/*", "out/half"])
def test_a_folder_whose_run_did_not_finish_is_refused(ids, run, put, path):
    put("in/a.jsonl", [{"id": 1}])
    run(JsonlReader("in"), JsonlWriter("out/whole"))
    put("in/b.jsonl", "not JSON")
    with pytest.raises(StageError):
        run(JsonlReader("in"), JsonlWriter("out/half"), checkpoint_dir="state")
    with pytest.raises(SpecError, match="out/half has not finished"):
        ids(path)


@pytest.fixture
def scanned(monkeypatch):
    """The names of the folders below `in` that were listed."""
    seen, scandir = [], os.scandir

    def watch(path="."):
        if isinstance(path, str) and path.startswith(os.path.abspath("in")):
            seen.append(os.path.basename(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", watch)
    return seen


def test_compiling_lists_nothing_and_a_run_lists_once(put, scanned):
    put("in/a.jsonl.gz", gzip.compress(b"{}"))
    pipeline = Pipeline("once", [JsonlReader("in"), JsonlWriter("out")])
    pipeline.compile()
    assert scanned == []
    pipeline.run(backend="local", checkpoint_dir="state")
    assert scanned == ["in"]
    put("in/b.jsonl", [{}])
    assert len(pipeline.run(backend="local").outputs) == 2


@pytest.mark.parametrize(("empty", "sampled"), [(0, [0, 13]), (15, [15, 18])])
def test_a_preview_reads_across_the_files_and_no_more_than_it_needs(run, put, empty, sampled):
    for n in range(20):
        put(f"in/{n:02d}/a.jsonl", [] if n < empty else [{"id": n}] if n in sampled else "unread")
    result = run(JsonlReader("in").for_preview(PreviewInfo(rows=2, folder=".")))
    assert [row["id"] for batch in result.outputs for row in batch] == sampled


@pytest.mark.parametrize("how", ["rewritten", "relinked"])
def test_resume_notices_other_content_of_equal_size_and_time(run, put, written, how):
    def save(name, middle):
        os.utime(put(name, [{"v": "x" * 500_000}, {"v": middle}, {"v": "x" * 500_000}]), (0, 0))

    def resume():
        skipped = run(JsonlReader("in"), JsonlWriter("out"), checkpoint_dir="state").sources_skipped
        return skipped, written()[1]["v"]

    put("in/b.jsonl", [{}])
    for value in ("old", "new", "old"):
        save(f"blobs/{value}", value)
        if how == "rewritten":
            save("in/a.jsonl", value)
        else:
            Path("in/a.jsonl").unlink(missing_ok=True)
            os.symlink(f"../blobs/{value}", "in/a.jsonl")
        assert resume()[1] == value
        assert resume() == (2, value)


def test_resume_keeps_its_work_when_the_input_is_copied_into_place_again(run, put):
    put("in/a.jsonl", [{"id": 1}])
    run(JsonlReader("in"), JsonlWriter("out"), checkpoint_dir="state")
    os.rename("in", "archive")
    shutil.copytree("archive", "in")
    assert run(JsonlReader("in"), JsonlWriter("out"), checkpoint_dir="state").sources_skipped == 1


@pytest.mark.parametrize(
    ("reader", "name"), [(CsvReader, "a.csv"), (JsonlReader, "a.jsonl"), (ImageReader, "a.png")]
)
def test_a_git_lfs_pointer_is_not_data(run, put, reader, name):
    put(name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n")
    with pytest.raises(StageError, match=f"{name} is a Git LFS pointer"):
        run(reader(name))


@pytest.mark.parametrize(
    ("reader", "name"), [(JsonlReader, "a.jsonl"), (ImageReader, "a.tar"), (AudioReader, "a.wav")]
)
def test_a_skipped_task_of_any_reader_names_its_file(run, put, reader, name):
    path = put(name, "damaged")
    (failure,) = run(reader(path).with_({reader.__name__: {"on_error": "skip"}})).failures
    assert failure.files == (str(path.resolve()),)


def test_the_stage_that_lists_cannot_skip(run, put):
    with pytest.raises(SpecError, match="would give up all the input"):
        run(JsonlReader(put("a.jsonl", [{}])).with_({"JsonlReader.list": {"on_error": "skip"}}))


def test_a_large_file_that_cannot_be_split_costs_no_other(run, put):
    put("in/a.csv", gzip.compress(os.urandom(200)))
    put("in/b.csv", "id\n1\n")
    result = run(CsvReader("in", batch_bytes=100).with_({"CsvReader": {"on_error": "skip"}}))
    assert (result.outputs[0].column("id"), len(result.failures)) == (["1"], 1)
