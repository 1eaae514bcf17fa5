import importlib.util
import io
import runpy
from pathlib import Path

import numpy as np
import pytest

from curator_exec import Pipeline, SpecError, StageError
from curator_exec_stages import DocumentBatch, ImageEmbeddingStage

Image = pytest.importorskip("PIL.Image")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the torch extra")


class Corners(ImageEmbeddingStage):
    """In the place of a model: the width, and the colour of the first pixel. It has room for two images."""

    def preflight(self):
        pass

    def _load(self, device):
        def embed(images):
            if len(images) > 2:
                raise RuntimeError("CUDA out of memory")
            return np.array([[image.width, *image.getpixel((0, 0))] for image in images], np.float32)

        return embed


def embedded(stage, rows):
    result = Pipeline("p", [stage]).run([DocumentBatch(rows)], backend="local")
    return result.outputs[0].column("embedding"), result


def test_the_model_sees_upright_rgb_images_and_a_broken_one_costs_its_row(tmp_path, encode):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = [
        encode(Image.new("RGB", (4, 9), (1, 2, 3)), exif=exif),
        b"<html>",
        None,
        {"bytes": encode(Image.new("L", (5, 5), 7)), "path": None},
        encode(Image.new("RGB", (1, 300))),
        encode(Image.new("I;16", (6, 6), 100 * 257)),
    ]
    rows = [{"jpg": image} for image in images]
    vectors, result = embedded(Corners(tmp_path, images_per_pass=8), rows)
    assert vectors == [[9, 1, 2, 3], None, [5, 7, 7, 7], [6, 100, 100, 100]]
    assert result.stages["Corners"].metrics == {"no_image": 1, "out_of_memory": 1}
    assert [
        ("row 2 is not an image" in f.error, "row 5 is 1 by 300" in f.error) for f in result.failures
    ] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(StageError, match="row 2 is not an image"):
        embedded(Corners(tmp_path, on_bad_images="error"), rows)


def test_no_image_is_passed_over_for_its_extension(tmp_path, encode):
    image = encode(Image.new("RGB", (3, 3), (4, 0, 0)))
    rows = [{"jpg": image}, {"png": image}]
    with pytest.raises(StageError, match="row 2: the row has no 'jpg', but it has 'png'"):
        embedded(Corners(tmp_path), rows)
    vectors, _ = embedded(Corners(tmp_path, image_field=None, normalize=True), rows)
    assert np.allclose(vectors, [[0.6, 0.8, 0, 0]] * 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"jpg": "a.jpg"}, "a str, not bytes"),
        ({"txt": ""}, "no row has the field 'jpg'"),
        ({"jpg": b"", "embedding": 1}, "overwrite"),
    ],
)
def test_mistakes_are_named(tmp_path, row, message):
    with pytest.raises((StageError, SpecError), match=message):
        embedded(Corners(tmp_path), [row])


@pytest.mark.slow
def test_the_tutorial_turns_shards_into_shards_without_copies(
    tmp_path, monkeypatch, capsys, pack, unpack, picture, encode
):
    def load(self, device):
        return lambda images: [np.asarray(i.resize((8, 8)), np.float32).ravel() - 128 for i in images]

    monkeypatch.setattr(ImageEmbeddingStage, "preflight", Corners.preflight)
    monkeypatch.setattr(ImageEmbeddingStage, "_load", load)
    originals = {f"{n}.png": encode(picture(n)) for n in range(5)}
    pack(tmp_path / "in/0.tar", originals)
    pack(tmp_path / "in/1.tar", {"0.jpg": encode(picture(3, (80, 60)), "JPEG"), "1.jpg": b"<html>"})
    main = runpy.run_path(Path(__file__).parents[3] / "tutorials/image_dedup/shards.py")["main"]
    options = ["--model", str(tmp_path / "model"), "--samples-per-shard", "3", "--backend", "local"]
    (tmp_path / "model").mkdir()
    main([str(tmp_path / "in/{0..1}.tar"), str(tmp_path / "out"), *options])

    assert "1 copies removed, 2 shards written, 1 failures" in capsys.readouterr().out
    written = {name: data for tar in unpack(tmp_path / "out").values() for name, data in tar.items()}
    assert {n[2:]: data for n, data in written.items() if n.endswith(".png")} == originals
    assert sum(name.endswith(".embedding") for name in written) == 5


@needs_torch
@pytest.mark.slow
def test_it_agrees_with_transformers(shared_data):
    import torch
    import transformers

    name, files = "facebook/dinov2-small", sorted((shared_data / "images").glob("*.*g"))[::3]
    vectors, _ = embedded(ImageEmbeddingStage(name), [{"jpg": file.read_bytes()} for file in files])
    images = [Image.open(file).convert("RGB") for file in files]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images=images, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output.numpy()
    assert np.abs(np.array(vectors) - expected).max() < 1e-4


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classifier", "clip", "resnet"])
def test_each_kind_of_model_gives_its_own_vector(tmp_path, picture, encode, kind):
    import torch
    import transformers as t

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {**small, "image_size": 16, "patch_size": 8}
    model, vector_of = {
        "classifier": lambda: (
            t.ViTForImageClassification(t.ViTConfig(**vision)),
            lambda pixels: model.vit(pixels).last_hidden_state[:, 0],
        ),
        "clip": lambda: (
            t.CLIPModel(t.CLIPConfig(text_config=small, vision_config=vision, projection_dim=5)),
            lambda pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
        ),
        "resnet": lambda: (
            t.ResNetForImageClassification(t.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])),
            lambda pixels: model.resnet(pixels).pooler_output.flatten(1),
        ),
    }[kind]()
    model.eval().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    content = encode(picture(0))
    inputs = t.AutoImageProcessor.from_pretrained(tmp_path)(
        images=Image.open(io.BytesIO(content)), return_tensors="pt"
    )
    with torch.no_grad():
        expected = vector_of(inputs["pixel_values"]).numpy()
    assert np.allclose(embedded(ImageEmbeddingStage(tmp_path), [{"jpg": content}])[0], expected, atol=1e-5)
