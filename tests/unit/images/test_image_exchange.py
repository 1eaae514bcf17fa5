import random

import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import (
    FileReader,
    ImageDuplicatesFinder,
    ImageDuplicatesRemovalStage,
    WebDatasetReader,
)
from curator_exec_stages._images.fingerprints import Fingerprint, Hashes
from curator_exec_stages._images.hashing import distance


@pytest.fixture
def small_jobs(shrink):
    shrink(8000)


def listed(images, size, folder, **options):
    """The finder's list for these fingerprints, in batches of `size`."""
    _, _, *steps = ImageDuplicatesFinder(folder, **options).decompose()
    batches = [Hashes(str(at), tuple(images[at : at + size])) for at in range(0, len(images), size)]
    (path,) = Pipeline("p", steps).run(batches, backend="local").outputs
    return pq.read_table(path).to_pylist()


def fingerprints(seed, total=240):
    """Chains of close hashes, images that have none, and one picture many times."""
    rng = random.Random(seed)
    hashes = [rng.randbytes(40) for _ in range(25)]
    while len(hashes) < total // 2:
        flips = rng.sample(range(256, 320), rng.randint(1, 9))
        hashes.append((int.from_bytes(rng.choice(hashes)) ^ sum(1 << bit for bit in flips)).to_bytes(40))
    hashes += [None] * 20 + [rng.randbytes(40)] * (total // 2 - 20)
    rng.shuffle(hashes)
    return [
        Fingerprint(f"image {n}", rng.randrange(4), rng.randrange(2), bytes([rng.randrange(9)] * 16), hashed)
        for n, hashed in enumerate(hashes)
    ]


def brute_force(images, limit):
    kept, rows = [], {}
    for image in sorted(images, key=lambda i: (-i.pixels, -i.size, i.id)):
        if image.perceptual:
            rivals = [
                (distance(image.perceptual, k.perceptual), at) for at, k in enumerate(kept) if k.perceptual
            ]
        else:
            rivals = [(0, at) for at, k in enumerate(kept) if not k.perceptual and k.digest == image.digest]
        apart, at = min(rivals, default=(65, 0))
        if apart > limit:
            kept.append(image)
        else:
            rows[image.id] = {
                "duplicate_of": kept[at].id,
                "distance": apart,
                "exact": kept[at].digest == image.digest,
            }
    return [{"id": image.id, **rows[image.id]} for image in images if image.id in rows]


@pytest.mark.parametrize(("seed", "limit"), [(0, 8), (1, 12), (2, 3), (3, 0)])
def test_the_rounds_equal_comparing_all_pairs(tmp_path, request, memory_url, seed, limit):
    images, expected = fingerprints(seed), brute_force(fingerprints(seed), limit)
    assert listed(images, 1000, tmp_path / "one", max_distance=limit) == expected
    request.getfixturevalue("small_jobs")
    assert listed(images, 30, tmp_path / "many", max_distance=limit, work_dir=memory_url) == expected
    assert (tmp_path / "one/duplicates.parquet").read_bytes() == (
        tmp_path / "many/duplicates.parquet"
    ).read_bytes()


def test_a_repeated_id_is_found_across_jobs(tmp_path, small_jobs):
    images = fingerprints(0)
    with pytest.raises(StageError, match="the id 'image 3' is in both"):
        listed([*images, images[100]._replace(id="image 3")], 30, tmp_path)


def test_it_takes_the_rows_of_any_reader_of_images(tmp_path, pack, picture, encode):
    images = {
        "a.png": encode(picture(0)),
        "b.jpg": encode(picture(0, (80, 60)), "JPEG"),
        "c.png": encode(picture(1)),
    }
    (tmp_path / "loose").mkdir()
    for name, content in images.items():
        (tmp_path / "loose" / name).write_bytes(content)
    for reader in (WebDatasetReader(pack(tmp_path / "a.tar", images)), FileReader(tmp_path / "loose")):
        Pipeline("find", [reader, ImageDuplicatesFinder(tmp_path / "ids")]).run(backend="local")
        kept = (
            Pipeline("remove", [reader, ImageDuplicatesRemovalStage(tmp_path / "ids")])
            .run(backend="local")
            .outputs
        )
        contents = [row.get("png") or row["bytes"] for batch in kept for row in batch]
        assert contents == [images["a.png"], images["c.png"]]


def test_a_finished_checkpoint_writes_a_list_that_was_removed(tmp_path, pack, picture, encode):
    reader = WebDatasetReader(pack(tmp_path / "a.tar", dict.fromkeys(["a.png", "b.png"], encode(picture(0)))))
    for hashed in (1, 0):
        result = Pipeline("p", [reader, ImageDuplicatesFinder(tmp_path / "ids")]).run(
            backend="local", checkpoint_dir=tmp_path / "checkpoint"
        )
        assert result.stages["hash_images"].tasks_in == hashed
        assert result.stages["ImageDuplicatesFinder.index"].rows_out == 2 * hashed
        assert pq.read_table(result.outputs[0])["id"].to_pylist() == ["b"]
        (tmp_path / "ids/duplicates.parquet").unlink()
