import io
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import (
    ImageBatch,
    ImageDuplicatesFinder,
    ImageDuplicatesRemovalStage,
    ImageReader,
    ImageSample,
)
from curator_exec_stages._images.hashing import distance
from curator_exec_stages._images.search import near_duplicates

Image = pytest.importorskip("PIL.Image")
TUTORIAL = Path(__file__).parents[3] / "tutorials" / "image_dedup" / "main.py"


@pytest.fixture
def find(tmp_path):
    def duplicates(images, **options):
        batch = ImageBatch(
            ImageSample(k, v if isinstance(v, dict) else {"png": v}) for k, v in images.items()
        )
        result = Pipeline("p", [ImageDuplicatesFinder(tmp_path / "ids", **options)]).run(
            [batch], backend="local"
        )
        rows = pq.read_table(result.outputs[0]).to_pylist()
        return {row["id"]: row["duplicate_of"] for row in rows}, result

    return duplicates


@pytest.fixture
def photographs(shared_data, tmp_path, pack, encode):
    """Tars of the nine photographs, of five copies of each, and of one cut image."""
    originals = {p.name: p.read_bytes() for p in sorted((shared_data / "images").glob("*.*g"))}
    copies, expected = {}, {}
    for name, content in originals.items():
        key, image = name.partition(".")[0], Image.open(shared_data / "images" / name)
        made = {
            name.replace(".", "_same."): content,
            f"{key}_q30.jpg": encode(image, "JPEG", quality=30),
            f"{key}_half.jpg": encode(image.reduce(2), "JPEG", quality=70),
            f"{key}_64.jpg": encode(image.resize((64, 64)), "JPEG"),
            f"{key}_224.webp": encode(image.resize((224, 224), Image.Resampling.BILINEAR), "WEBP", method=0),
        }
        copies |= made
        expected |= {copy.partition(".")[0]: key for copy in made}
    pack(tmp_path / "in" / "copies.tar", {**copies, "cut.jpg": originals["rocket.jpg"][:5000]})
    pack(tmp_path / "in" / "originals.tar", originals)
    assert len(originals) == 9
    return expected, {"copies.tar": {"cut.jpg": originals["rocket.jpg"][:5000]}, "originals.tar": originals}


@pytest.fixture
def check_tutorial(photographs, tmp_path, run_script, unpack):
    def check(backend):
        printed = run_script(TUTORIAL, tmp_path / "in", tmp_path / "out", "--backend", backend)
        rows = pq.read_table(tmp_path / "out" / "duplicates").to_pylist()
        assert {row["id"]: row["duplicate_of"] for row in rows} == photographs[0]
        assert all(row["exact"] == row["id"].endswith("_same") for row in rows)
        assert unpack(tmp_path / "out" / "images") == photographs[1]
        assert "copies.tar, sample 'cut' cannot be decoded" in printed
        assert "55 images, 45 duplicates removed, 10 kept (1 unreadable)" in printed

    return check


@pytest.mark.slow
def test_the_tutorial_catches_copies_and_keeps_the_textures_apart(check_tutorial):
    check_tutorial("local")


def test_the_tutorial_gives_the_same_on_each_engine(engine, check_tutorial):
    check_tutorial(engine)


@pytest.mark.slow
def test_the_tutorial_runs_on_a_folder_without_duplicates(shared_data, tmp_path, run_script):
    printed = run_script(TUTORIAL, shared_data / "images", tmp_path, "--backend", "local")
    assert "9 images, 0 duplicates removed, 9 kept (0 unreadable)" in printed


def test_each_corrupt_image_is_a_failure_and_its_neighbours_go_on(find, picture, encode):
    good = encode(picture(0))
    bad = {"cut": good[:900], "empty": b"", "page": b"<html>", "caption": {"txt": b"no image"}}
    found, result = find({"a": good, **bad, "b": good})
    assert found == {"b": "a"}
    assert [f.stage for f in result.failures] == ["check_images"] * 4
    assert all(name in failure.error for name, failure in zip(bad, result.failures, strict=True))


def test_the_list_replaces_an_earlier_list_and_no_other_file(find, picture, encode, tmp_path):
    images, path = {"a": encode(picture(0)), "b": encode(picture(0))}, tmp_path / "ids" / "duplicates.parquet"
    assert find({})[0] == {}
    assert find(images)[0] == {"b": "a"}
    for write in lambda: path.write_text("notes"), lambda: pq.write_table(pa.table({"id": ["mine"]}), path):
        write()
        before = path.read_bytes()
        with pytest.raises(SpecError, match=r"duplicates\.parquet"):
            find(images)
        assert path.read_bytes() == before


def test_a_corrupt_image_can_stop_the_run(tmp_path, pack):
    reader = ImageReader(pack(tmp_path / "a.tar", {"1.jpg": b"<html>"}))
    finder = ImageDuplicatesFinder(tmp_path / "ids").with_({"check_images": {"on_error": "raise"}})
    with pytest.raises(StageError, match=r"a\.tar, sample '1' is not an image"):
        Pipeline("p", [reader, finder]).run(backend="local")


def test_a_resumed_search_compares_new_tars_with_the_old(tmp_path, pack, picture, encode):
    pipeline = Pipeline("p", [ImageReader(tmp_path / "in"), ImageDuplicatesFinder(tmp_path / "ids")])
    pack(tmp_path / "in" / "b.tar", {"old.png": encode(picture(0))})
    pipeline.run(backend="local", checkpoint_dir=tmp_path / "checkpoint")
    pack(tmp_path / "in" / "a.tar", {"new.png": encode(picture(0, (80, 60))), "bad.png": b""})
    for _ in range(2):
        result = pipeline.run(backend="local", checkpoint_dir=tmp_path / "checkpoint")
        assert len(result.failures) == 1
        assert pq.read_table(tmp_path / "ids").column("id").to_pylist() == ["new"]


def test_a_picture_matches_itself_however_it_is_stored(find, picture, encode):
    import numpy as np

    image, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    shape = Image.new("RGBA", image.size)
    shape.putalpha(Image.eval(image.convert("L"), lambda level: 255 - level))
    stored = {
        "turned": encode(image.rotate(90, expand=True), "JPEG", exif=exif),
        "grey": encode(image.convert("L")),
        "palette": encode(image.quantize(), "GIF"),
        "cmyk": encode(image.convert("CMYK"), "JPEG"),
        "deep": encode(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)),
        "float": encode(Image.fromarray(np.asarray(image.convert("L")).astype(np.float32) / 255), "TIFF"),
        "alpha": encode(shape),
    }
    found, _ = find({"large": encode(image.resize((320, 240))), "other": encode(picture(1)), **stored})
    assert found == dict.fromkeys(stored, "large")


def test_one_shape_in_other_colours_stays_apart(find, picture, encode):
    from PIL import ImageDraw

    images = {}
    for ground, cross in [
        ("red", "white"),
        ("navy", "white"),
        ("black", "white"),
        ("red", "yellow"),
        ("grey", "white"),
    ]:
        flag = Image.new("RGB", (160, 100), ground)
        ImageDraw.Draw(flag).rectangle((50, 0, 69, 99), cross)
        ImageDraw.Draw(flag).rectangle((0, 40, 159, 59), cross)
        images[f"{cross} on {ground}"] = encode(flag)
    images["small"] = encode(Image.open(io.BytesIO(images["yellow on red"])).reduce(2), "JPEG")
    images |= {"grey": encode(picture(0, (320, 240)).convert("L")), "colour": encode(picture(0))}
    assert find(images)[0] == {"small": "yellow on red"}


def test_plain_images_and_animations_match_only_by_their_bytes(find, picture, encode):
    from PIL import ImageOps

    ramp = Image.linear_gradient("L")
    images = {colour: encode(Image.new("RGB", (50, 50), colour)) for colour in ("red", "blue", "black")}
    images |= {
        f"to {colour}": encode(ImageOps.colorize(ramp, "black", colour)) for colour in ("lime", "white")
    }
    images |= {
        f"film {n}": encode(picture(0), "GIF", save_all=True, append_images=[picture(n)]) for n in (1, 2)
    }
    found, result = find({**images, "red again": images["red"]})
    assert found == {"red again": "red"}
    assert result.stages["hash_images"].metrics == {"compared_by_bytes_only": 8}


def test_pages_with_one_layout_stay_apart(find, encode):
    from PIL import ImageDraw

    rng, pages = random.Random(0), {}
    for number in range(6):
        page = Image.new("L", (300, 300), 255)
        lines = ("".join(rng.choices("abcdefghilmnoprstu    ", k=50)) for _ in range(16))
        ImageDraw.Draw(page).text((30, 30), "\n".join(lines), fill=0)
        pages[str(number)] = encode(page)
    assert find(pages)[0] == {}


def test_exact_only(find, picture, encode):
    images = {"a": encode(picture(0)), "b": encode(picture(0)), "c": encode(picture(0), "JPEG")}
    assert find(images, max_distance=None)[0] == {"b": "a"}


def test_a_sample_with_two_images_needs_a_choice(find, picture, encode):
    mask = encode(picture(9))
    images = {str(n): {"jpg": encode(picture(n), "JPEG"), "png": mask} for n in range(2)}
    assert "image_field" in find(images)[1].failures[0].error
    assert find(images, image_field="jpg")[0] == {}
    assert find(images, image_field="png")[0] == {"1": "0"}


def test_keys_that_repeat_between_tars_are_refused_or_prefixed(tmp_path, pack, picture, encode):
    pack(tmp_path / "in" / "a.tar", {"0.png": encode(picture(0))})
    pack(tmp_path / "in" / "b.tar", {"0.png": encode(picture(0))})
    finder = ImageDuplicatesFinder(tmp_path / "ids")
    with pytest.raises(StageError, match=r"'0' is in both 'a' and 'b'.*prefix_ids=True"):
        Pipeline("p", [ImageReader(tmp_path / "in"), finder]).run(backend="local")
    reader = ImageReader(tmp_path / "in", prefix_ids=True)
    Pipeline("p", [reader, finder]).run(backend="local")
    kept = Pipeline("p", [reader, ImageDuplicatesRemovalStage(tmp_path / "ids")]).run(backend="local")
    assert [sample.id for batch in kept.outputs for sample in batch] == ["a/0"]


@pytest.mark.parametrize("limit", [0, 1, 4, 8, 12])
def test_the_search_equals_comparing_all_pairs(limit):
    rng = random.Random(limit)
    hashes = [rng.randbytes(40) for _ in range(30)]
    while len(hashes) < 400:
        flips = rng.sample(range(256, 320), rng.randint(0, limit + 1)) + rng.sample(
            range(256), rng.choice([0, 9, 40])
        )
        hashes.append((int.from_bytes(rng.choice(hashes)) ^ sum(1 << bit for bit in flips)).to_bytes(40))
    kept, expected = [], []
    for position, hashed in enumerate(hashes):
        apart, nearest = min(((distance(hashed, hashes[k]), k) for k in kept), default=(64, None))
        expected.append((position, nearest, apart)) if apart <= limit else kept.append(position)
    assert list(near_duplicates(hashes, limit)) == expected != []


def remove(removal, *batches, **options):
    tasks = [ImageBatch(ImageSample(name, {"jpg": b""}) for name in ids) for ids in batches]
    result = Pipeline("p", [removal]).run(tasks, backend="local", **options)
    return [[sample.id for sample in batch] for batch in result.outputs], result


def test_removal_copes_with_empty_files_and_any_kind_of_id_column(tmp_path):
    columns = [[], pa.array([], pa.string()), [None], ["a", None], [7], pa.array(["b"]).dictionary_encode()]
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"key": column}), tmp_path / f"{number}.parquet")
    pq.write_table(pa.table({}), tmp_path / "no-columns.parquet")
    (tmp_path / "no-bytes.parquet").touch()
    (tmp_path / "_SUCCESS").touch()
    kept, result = remove(ImageDuplicatesRemovalStage(tmp_path, "key"), ["a", "c", "007", "70"], ["b"], [])
    assert kept == [["c", "70"], [], []]
    assert result.stages["ImageDuplicatesRemovalStage"].drops == {"duplicate": 3}


def test_removal_loads_once_and_leaves_sizing_to_with(tmp_path):
    pq.write_table(pa.table({"id": ["a"]}), tmp_path / "ids.parquet")

    class Deleting(ImageDuplicatesRemovalStage):
        def process(self, task):
            (tmp_path / "ids.parquet").unlink(missing_ok=True)
            return super().process(task)

    assert Deleting(tmp_path).num_workers_per_node() is None
    assert remove(Deleting(tmp_path).with_(num_workers_per_node=1), ["a", "b"], ["a"])[0] == [["b"], []]


def test_removal_does_not_resume_with_other_ids(tmp_path):
    removal = ImageDuplicatesRemovalStage(tmp_path)
    seen = []
    for ids in (["a"], ["a"], ["b"]):
        pq.write_table(pa.table({"id": ids}), tmp_path / "ids.parquet")
        seen.append(removal.params())
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"no file ending in \.parquet"),
        (b"PAR1", "not a whole Parquet"),
        ({"key": ["a"]}, "no column 'id'"),
        ({"id": [1.5]}, "holds double"),
    ],
)
def test_removal_refuses_what_it_cannot_use(tmp_path, content, message):
    if isinstance(content, dict):
        pq.write_table(pa.table(content), tmp_path / "ids.parquet")
    elif content:
        (tmp_path / "ids.parquet").write_bytes(content)
    with pytest.raises(SpecError, match=message):
        ImageDuplicatesRemovalStage(tmp_path).preflight()
