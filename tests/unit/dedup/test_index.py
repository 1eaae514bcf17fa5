"""ExactDedup and FuzzyDedup with `index=`."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from curator_exec import CuratorError, Pipeline, SpecError, StageError, stage, storage
from curator_exec_stages import (
    DocumentBatch,
    EmailRedactor,
    ExactDedup,
    FunctionFilter,
    FuzzyDedup,
    JsonlReader,
    JsonlWriter,
)

both = pytest.mark.parametrize("kind", [ExactDedup, FuzzyDedup])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(kit, tmp_path):
    """Writes a file with a row for each letter. Equal letters have equal texts."""
    return lambda name, letters: kit.write(
        tmp_path / name, **{letter: kit.text(letter) for letter in letters}
    )


def kept(path, *before, dedup=None, after=(), **options):
    stages = [JsonlReader(path), *before, dedup or FuzzyDedup(index="index"), *after]
    result = Pipeline("test", stages).run(backend="local", **options)
    return "".join(row_id for batch in result.outputs for row_id in batch.column("id"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@stage
def fails(batch):
    raise OSError("stopped")


@both
@pytest.mark.parametrize("job_bytes", [10**7, 9000])
def test_monthly_runs_give_the_rows_of_one_run_and_can_be_repeated(kit, kind, job_bytes, shrink, tmp_path):
    rng, texts = random.Random(job_bytes), []
    for n in range(
        60
    ):  # An edited copy may be near the row that it copies, and no longer near that one's original.
        words = (
            rng.choice(texts) if n and rng.random() < 0.6 else f"{n}@example.com {kit.text(n, 60)}"
        ).split()
        if rng.random() < 0.6:
            words[rng.randrange(1, 60)] = f"edit{n}"
        texts.append(" ".join(words))
    months = [
        kit.write(tmp_path / f"in/{m}.jsonl", **{f"{n} ": texts[n] for n in range(m, m + 20)})
        for m in (0, 20, 40)
    ]
    expected = kept("in", dedup=kind())
    shrink(job_bytes)

    def monthly(path):
        return kept(path, dedup=kind(index="index"), after=[EmailRedactor()])

    first = list(map(monthly, months))
    assert "".join(first) == expected
    assert len(expected.split()) < 50
    index = contents(tmp_path / "index")
    assert [monthly(months[at]) for at in (2, 0, 1)] == [first[2], first[0], first[1]]
    assert contents(tmp_path / "index") == index
    assert monthly("in") == expected


@both
def test_rows_in_memory_are_known_by_their_texts_whatever_the_batches(kit, kind):
    def ids(texts, size):
        return kit.ids(kit.run([kind(index="index")], texts, size))

    assert [ids(["a", "b", "a"], 1), ids(["b", "c"], 1), ids(["a", "b", "a"], 3)] == [[0, 1], [1], [0, 1]]


@both
@pytest.mark.parametrize("rebuilds", [False, True])
def test_a_file_that_is_run_again_through_an_edited_pipeline_loses_no_row(write, kind, rebuilds):
    def run(path, without=""):
        forgets_files = stage(lambda batch: DocumentBatch(batch.to_pylist()))
        keep = stage(
            lambda batch: batch.filter(name not in without for name in batch.column("id")), name="keep"
        )
        return kept(path, keep, *[forgets_files] * rebuilds, dedup=kind(index="index"))

    january, february = write("in/1.jsonl", "abc"), write("2.jsonl", "bcd")
    assert [run(january, without="c"), run(february)] == ["ab", "cd"]
    assert [run(january), run(january), run(february), run(january)] == ["ab", "ab", "cd", "ab"]
    assert [run(january, without="a"), run(write("in/3.jsonl", "abe"))] == ["b", "ae"]
    write("in/4.jsonl", "def")
    assert run("in") == "abef"


def test_another_name_is_new_data_and_another_time_is_not(write):
    assert kept(write("1.jsonl", "ab")) == "ab"
    os.utime("1.jsonl", (0, 0))
    assert [kept("1.jsonl"), kept(write("copy.jsonl", "ab"))] == ["ab", ""]


@pytest.mark.parametrize(("choice", "second", "third"), [("add", "c", ""), ("replace", "bc", "a")])
def test_a_changed_file_is_refused_until_the_user_says_what_it_is(write, tmp_path, choice, second, third):
    kept(write("inbox.jsonl", "ab"))
    first_files = set(contents(tmp_path / "index"))
    write("inbox.jsonl", "bc")
    with pytest.raises(SpecError, match=r"other rows from .*inbox\.jsonl.*on_changed_file"):
        kept("inbox.jsonl", checkpoint_dir="checkpoint")
    dedup = FuzzyDedup(index="index", on_changed_file=choice)
    assert [kept("inbox.jsonl", dedup=dedup, checkpoint_dir="checkpoint"), kept("inbox.jsonl")] == [
        second
    ] * 2
    assert (first_files <= set(contents(tmp_path / "index"))) == (choice == "add")
    assert kept(write("next.jsonl", "ac")) == third


@pytest.mark.parametrize("when", ["process", "after_run"])
def test_a_failed_run_leaves_the_index_as_it_was(write, tmp_path, when):
    kept(write("1.jsonl", "ab"))
    index = contents(tmp_path / "index")
    last = fails if when == "process" else FunctionFilter(bool, text_field="absent", optional_field=True)
    with pytest.raises(StageError):
        kept(write("2.jsonl", "bc"), after=[last])
    assert contents(tmp_path / "index") == index
    assert kept(write("3.jsonl", "ac")) == "c"


def test_one_run_uses_an_index_at_a_time_and_one_that_lost_it_changes_nothing(write, tmp_path):
    @stage
    def is_overtaken(batch):
        with pytest.raises(CuratorError, match="index="):
            kept("2.jsonl")
        (tmp_path / "index" / storage.FOLDER_LEASE).unlink()
        being_copied.touch()
        return batch

    kept(write("1.jsonl", "a"))
    write("2.jsonl", "b")
    index, being_copied = contents(tmp_path / "index"), tmp_path / "index/data/other.keys.indexed"
    with pytest.raises(CuratorError, match="lost its lease"):
        kept(write("3.jsonl", "c"), is_overtaken)
    assert contents(tmp_path / "index").items() >= {*index.items(), (being_copied, b"")}
    kept("1.jsonl")
    assert contents(tmp_path / "index") == index


def test_a_resumed_run_sees_the_runs_that_finished_meanwhile(write, tmp_path):
    @stage
    def fails_once(batch):
        if not os.environ.get("MENDED"):
            raise OSError("stopped")
        return batch

    def february():
        return kept("2.jsonl", after=[fails_once], checkpoint_dir="checkpoint")

    kept(write("1.jsonl", "a"))
    write("2.jsonl", "abc")
    with pytest.raises(StageError):
        february()
    assert kept(write("3.jsonl", "b")) == "b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MENDED", "1")
        assert february() == "c"
        index = contents(tmp_path / "index")
        assert february() == "c"
    assert contents(tmp_path / "index") == index
    assert kept(write("4.jsonl", "cd")) == "d"


def test_drops_name_the_row_of_the_index_and_a_preview_adds_nothing(kit, write, tmp_path, memory_url):
    dedup = FuzzyDedup(
        index=f"{memory_url}/index", work_dir=f"{memory_url}/work", removed_path="removed.jsonl"
    )
    kept(write("1.jsonl", "ab"), dedup=dedup)
    assert kit.ids(Pipeline("test", [JsonlReader("1.jsonl"), dedup]).preview(rows=1)) == ["a"]
    assert kit.ids(Pipeline("test", [JsonlReader(write("seen.jsonl", "bc")), dedup]).preview()) == ["c"]
    result = Pipeline("test", [JsonlReader(write("2.jsonl", "cb")), dedup, JsonlWriter("out")]).run(
        backend="local"
    )
    assert result.stages["FuzzyDedup"].drops == {"in_index": 1}
    assert [line["matched_at"] for line in kit.read(tmp_path / "removed.jsonl")] == [
        f"{tmp_path}/1.jsonl, line 2"
    ]


def test_a_reference_set_counts_but_is_not_added(write):
    dedup = ExactDedup(index="index", reference=write("published.jsonl", "xy"))
    assert [
        kept(write(name, rows), dedup=dedup) for name, rows in [("1.jsonl", "ax"), ("2.jsonl", "aby")]
    ] == ["a", "b"]
    assert kept(write("3.jsonl", "bx"), dedup=ExactDedup(index="index")) == "x"


def test_what_is_no_index_for_this_stage_is_refused(write, tmp_path):
    kept(write("in/1.jsonl", "a"))
    with pytest.raises(SpecError, match=r"made by FuzzyDedup\(threshold=0.8, ngram=5\).* to ExactDedup"):
        kept("in", dedup=ExactDedup(index="index"))
    with pytest.raises(SpecError, match=r"holds '1.jsonl' but no index\.json"):
        kept("in", dedup=ExactDedup(index="in"))
    (keys,) = tmp_path.glob("index/data/*.keys.indexed")
    keys.write_bytes(keys.read_bytes()[::-1])
    with pytest.raises(CuratorError, match=f"the index's file .*{keys.name} is damaged"):
        kept(write("2.jsonl", "b"))
    (tmp_path / "index/index.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SpecError, match="has format 2"):
        kept("in")
    assert keys.exists()


@both
def test_an_index_of_format_1_opens(kit, kind):
    """The stored one holds the last two texts. If this fails, users' indexes would let duplicates through."""
    shutil.copytree(Path(__file__).parent / "index_1" / kind.__name__, "index", copy_function=shutil.copyfile)
    texts = ["new", "Ärger at 7 + 3 € 今天下雨 an_uncommonly_long_word, and more", "?!"]
    assert kit.ids(kit.run([kind(index="index", removed_path="removed.jsonl")], texts)) == [0]
