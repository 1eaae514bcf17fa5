import os
import random
import tarfile

import pytest

from curator_exec import Pipeline, SpecError, StageError, stage
from curator_exec_stages import ImageBatch, ImageReader, ImageSample, WebDatasetWriter


def run(*stages, **options):
    return Pipeline("p", stages).run(backend="local", **options)


def samples(path, **options):
    return {s.id: dict(s.files) for batch in run(ImageReader(path, **options)).outputs for s in batch}


@pytest.mark.parametrize("seed", range(5))
def test_tars_come_through_unchanged(tmp_path, pack, unpack, seed):
    rng = random.Random(seed)
    keys = ["0", "007", "v1.2/a", "ünï 文", "x" * 200, "50%", "a/b/c", os.fsdecode(b"caf\xe9")]
    for shard in ("a.tar", "b.tar"):
        names = [f"{k}.{e}" for k in rng.sample(keys, 4) for e in rng.sample(["jpg", "JSON", "seg.png"], 2)]
        rng.shuffle(names)
        pack(tmp_path / "in" / shard, {name: rng.randbytes(rng.choice([0, 1, 512, 700])) for name in names})
    result = run(ImageReader(tmp_path / "in"), WebDatasetWriter(tmp_path / "out"))
    assert unpack(tmp_path / "out") == unpack(tmp_path / "in")
    assert result.stages["WebDatasetWriter"].rows_out == 8
    with tarfile.open(tmp_path / "out" / "a.tar") as tar:
        written = [
            name.removesuffix(".seg.png").removesuffix(".jpg").removesuffix(".JSON")
            for name in tar.getnames()
        ]
    assert written[::2] == written[1::2]


def test_a_tar_as_people_pack_it(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for name in ("a.jpg", "._a.jpg", ".DS_Store", "README"):
        (folder / name).write_bytes(name.encode())
    os.link(folder / "a.jpg", folder / "b.jpg")
    (folder / "c.jpg").symlink_to("a.jpg")
    with tarfile.open(tmp_path / "x.tar.gz", "w:gz", format=tarfile.GNU_FORMAT) as tar:
        tar.add(folder, ".")
    assert samples(tmp_path / "x.tar.gz") == {key: {"jpg": b"a.jpg"} for key in "abc"}
    assert sum(run(ImageReader(tmp_path / "x.tar.gz")).stages["ImageReader"].drops.values()) == 3


@pytest.mark.parametrize("length", [0, 100, 512, 800, 1536, 1600, 2100, 3072])
def test_a_cut_tar_is_an_error_even_between_members(tmp_path, pack, length):
    path = pack(tmp_path / "x.tar", {"a.jpg": b"a" * 1000, "b.jpg": b"b" * 1000})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(StageError, match=r"x\.tar is cut short or damaged"):
        samples(path)


@pytest.mark.parametrize("mode", ["w:gz", "w:xz", "w:bz2"])
def test_a_damaged_compressed_tar_is_an_error(tmp_path, pack, mode):
    path = pack(tmp_path / "x.tar", {"a.jpg": random.Random(0).randbytes(200_000)}, mode)
    whole = path.read_bytes()
    for damaged in (whole[:-3], whole[:150_000] + b"\0\0\0" + whole[150_003:]):
        path.write_bytes(damaged)
        with pytest.raises(StageError, match=r"x\.tar is cut short or damaged"):
            samples(path)


def test_a_damaged_header_and_a_repeated_name_are_errors(tmp_path, pack):
    path = pack(tmp_path / "x.tar", {"a.jpg": b"a", "b.jpg": b"b"})
    path.write_bytes(path.read_bytes().replace(b"b.jpg", b"c.jpg"))
    with pytest.raises(StageError, match="damaged at byte 1,024"):
        samples(path)
    with pytest.raises(StageError, match=r"holds 'a\.jpg' twice"):
        samples(pack(path, [("a.jpg", b"1"), ("a.jpg", b"2")]))


def test_loose_images_keep_their_captions_and_get_distinct_keys(tmp_path, unpack):
    names = ["a.jpg", "a.txt", "b.jpg", "b.png", "my.trip.JPG", "sub/a.jpg", "notes.txt"]
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for name in names:
        (tmp_path / "in" / name).write_bytes(name.encode())
    read = samples(tmp_path / "in")
    assert list(read) == ["a.jpg", "b.jpg", "b.png", "my.trip.JPG", "sub/a.jpg"]
    run(ImageReader(tmp_path / "in", images_per_batch=2), WebDatasetWriter(tmp_path / "out"))
    assert len(unpack(tmp_path / "out")) == 3
    assert samples(tmp_path / "out") == {
        "a": {"jpg": b"a.jpg", "txt": b"a.txt"},
        "b%2Ejpg": {"jpg": b"b.jpg"},
        "b%2Epng": {"png": b"b.png"},
        "my%2Etrip": {"jpg": b"my.trip.JPG"},
        "sub/a": {"jpg": b"sub/a.jpg"},
    }


def test_a_folder_without_images_is_refused(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises((SpecError, StageError), match=r"no file ending in \.tar.*\.jpg"):
        samples(tmp_path)


def test_a_rerun_leaves_no_stale_tar_and_an_empty_batch_no_file(tmp_path, pack, unpack):
    pack(tmp_path / "in" / "a.tar", {"1.jpg": b"1"})
    pack(tmp_path / "in" / "b.tar", {"2.jpg": b"2"})
    reader, writer = ImageReader(tmp_path / "in"), WebDatasetWriter(tmp_path / "out")
    run(reader, writer)
    first = (tmp_path / "out" / "a.tar").read_bytes()
    run(reader, stage(lambda batch: batch.filter(s.id == "1" for s in batch)), writer)
    assert unpack(tmp_path / "out") == {"a.tar": {"1.jpg": b"1"}}
    assert (tmp_path / "out" / "a.tar").read_bytes() == first


def test_a_retried_write_succeeds_and_two_tasks_with_one_name_raise(tmp_path, unpack):
    class FailsOnce(WebDatasetWriter):
        def process(self, task):
            path = super().process(task)
            if not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise OSError("after the write")
            return path

    batch = ImageBatch([ImageSample("a", {"jpg": b"1"})], name="x")
    pipeline = Pipeline("p", [FailsOnce(tmp_path / "out").with_(retries=1)])
    pipeline.run([batch], backend="local")
    assert unpack(tmp_path / "out") == {"x.tar": {"a.jpg": b"1"}}
    with pytest.raises(StageError, match=r"x\.tar"):
        pipeline.run([batch, batch], backend="local")


def test_a_split_batch_gives_a_tar_for_each_part(tmp_path, pack, unpack):
    @stage
    def split(batch):
        for sample in batch:
            yield ImageBatch([sample], name=batch.name)

    run(
        ImageReader(pack(tmp_path / "a.tar", {"1.jpg": b"1", "2.jpg": b"2"})),
        split,
        WebDatasetWriter(tmp_path / "out"),
    )
    assert unpack(tmp_path / "out") == {
        "a.split-00000-00000.tar": {"1.jpg": b"1"},
        "a.split-00000-00001.tar": {"2.jpg": b"2"},
    }


@pytest.mark.parametrize("keys", [["../a"], ["/a"], ["a.b"], [""], ["a", "a"]])
def test_keys_that_would_not_read_back_are_refused(tmp_path, keys):
    batch = ImageBatch(ImageSample(str(n), {"jpg": b""}, key=key) for n, key in enumerate(keys))
    with pytest.raises(ValueError, match="key"):
        WebDatasetWriter(tmp_path).process(batch)
    assert not list(tmp_path.glob("*.tar"))


@pytest.mark.parametrize("named", [True, False])
def test_a_resumed_run_with_an_input_added_in_front_loses_no_tar(tmp_path, unpack, named):
    batches = [ImageBatch([ImageSample(key, {"jpg": b"1"})], name=key if named else None) for key in "ab"]
    pipeline = Pipeline("p", [WebDatasetWriter(tmp_path / "out")])
    pipeline.run(batches[1:], backend="local", checkpoint_dir=tmp_path / "checkpoint")
    assert pipeline.run(batches, backend="local", checkpoint_dir=tmp_path / "checkpoint").sources_skipped == 1
    assert sorted(name for tar in unpack(tmp_path / "out").values() for name in tar) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("seed", range(10))
def test_random_damage_to_a_gzipped_tar_never_reads_as_other_bytes(tmp_path, pack, seed):
    rng = random.Random(seed)
    path = pack(tmp_path / "x.tar.gz", {f"{n}.jpg": rng.randbytes(300) for n in range(5)}, "w:gz")
    damaged = bytearray(path.read_bytes())
    damaged[rng.randrange(40, len(damaged) - 20)] ^= 0xFF
    path.write_bytes(damaged)
    with pytest.raises(StageError, match=r"x\.tar\.gz is cut short or damaged"):
        samples(path)
