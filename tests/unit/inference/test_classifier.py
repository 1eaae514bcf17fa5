import importlib.util
import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from curator_exec import NodeInfo, Pipeline, Resources, SpecError, StageError, UnsupportedError, WorkerInfo
from curator_exec_stages import DocumentBatch, TextClassifierStage

TINY = Path(__file__).with_name("tiny_classifier")
EXPECTED = json.loads((TINY / "expected.json").read_text())
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the torch extra")


def classify(stage, texts):
    result = Pipeline("p", [stage]).run([DocumentBatch({"text": text} for text in texts)], backend="local")
    return result.outputs[0].to_pylist(), result.stages["TextClassifierStage"].metrics


def changed_model(tmp_path, **config):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize("runtime", ["auto", pytest.param("torch", marks=[needs_torch, pytest.mark.slow])])
@pytest.mark.parametrize(
    ("head", "activation"),
    [(None, "softmax"), ("multi_label_classification", "sigmoid"), ("regression", "none")],
)
def test_scores_are_those_of_transformers(runtime, head, activation, tmp_path):
    stage = TextClassifierStage(
        changed_model(tmp_path, problem_type=head), runtime=runtime, scores_field="all"
    )
    rows, metrics = classify(stage, EXPECTED[activation])
    for row, expected in zip(rows, EXPECTED[activation].values(), strict=True):
        assert row["all"] == pytest.approx(expected, abs=1e-5)
        assert row["label"] == max(expected, key=expected.get)
        assert row["label_score"] == row["all"][row["label"]]
    assert metrics["truncated"] == 1


def test_no_row_is_lost_and_odd_ones_are_counted():
    rows, metrics = classify(
        TextClassifierStage(TINY, "kind", max_tokens=5), ["bad", None, " ", "bad " * 9999]
    )
    assert [row["kind_score"] for row in rows] == [rows[0]["kind_score"], None, None, rows[0]["kind_score"]]
    assert [row["kind"] is None for row in rows] == [False, True, True, False]
    assert metrics == {"no_text": 2, "truncated": 1}


def test_roberta_has_two_positions_fewer_than_it_says(tmp_path):
    folder = changed_model(tmp_path, model_type="roberta", pad_token_id=1)
    assert classify(TextClassifierStage(folder), ["a " * 28, "a " * 29])[1]["truncated"] == 1


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        (
            "tokenizer.json",
            {"truncation": {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}},
        ),
    ],
)
def test_a_text_is_cut_on_the_side_that_the_tokenizer_names(file, change, tmp_path):
    path = changed_model(tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    rows, _ = classify(
        TextClassifierStage(path.parent, max_tokens=5), ["x y z", "a " * 9999 + "x y z", "a a a"]
    )
    assert rows[0]["label_score"] == pytest.approx(rows[1]["label_score"]) != rows[2]["label_score"]


@pytest.fixture
def network(monkeypatch):
    """Replaces the model's network by a function of the ids and the mask. Returns the shapes of its passes."""

    def replace(function):
        def run(session, outputs, feed):
            shapes.append(feed["input_ids"].shape)
            return [function(feed["input_ids"], feed["attention_mask"]).reshape(-1, 1)]

        shapes = []
        monkeypatch.setattr("onnxruntime.InferenceSession.run", run)
        return shapes

    return replace


def random_texts(seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices("abcdefgh", k=chance.randint(1, 20))) for _ in range(40)]


@pytest.mark.parametrize(
    ("function", "is_padded"),
    [
        pytest.param(lambda ids, mask: ids[:, 1], True, id="reads the start"),
        pytest.param(lambda ids, mask: ids[:, -2], True, id="reads the end"),
        pytest.param(lambda ids, mask: ids.mean(axis=1), False, id="ignores the mask"),
    ],
)
def test_padding_never_changes_a_score(function, is_padded, network):
    shapes, texts = network(function), random_texts(0)
    rows, _ = classify(TextClassifierStage(TINY), texts)
    assert (len(shapes) < 10) == is_padded
    alone = Pipeline("p", [TextClassifierStage(TINY)]).run(
        [DocumentBatch([{"text": t}]) for t in texts], backend="local"
    )
    assert rows == [batch.to_pylist()[0] for batch in alone.outputs]


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("CUDA out of memory"), Exception("std::bad_alloc")]
)
def test_a_pass_that_runs_out_of_memory_is_halved(error, network):
    def limited(ids, mask):
        if ids.size > room:
            raise error
        return ids.sum(axis=1)

    network(limited)
    texts, room = random_texts(1), 10_000
    expected, _ = classify(TextClassifierStage(TINY), texts)
    room = 70
    rows, metrics = classify(TextClassifierStage(TINY), texts)
    assert (rows, metrics["out_of_memory"]) == (expected, 3)
    room = 25
    with pytest.raises(StageError, match="row 2: the model ran out of memory on this text alone"):
        classify(TextClassifierStage(TINY), ["a", "a " * 30])


def test_the_node_fetches_no_more_than_the_export_and_the_worker_only_loads(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, **k: asked.extend(k["allow_patterns"]))
    monkeypatch.setattr(
        "huggingface_hub.try_to_load_from_cache",
        lambda _, name, **k: str(TINY / name) if (TINY / name).exists() else None,
    )
    classify(TextClassifierStage("owner/tiny", revision="c" * 40), ["bad"])
    assert asked.count("onnx/model.onnx*") == 1
    assert "*.safetensors" not in asked


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(StageError, match=r"nowhere/config\.json is missing"):
        classify(TextClassifierStage(tmp_path / "nowhere"), ["a"])
    with pytest.raises(FileNotFoundError, match=r"has no small\.onnx"):
        TextClassifierStage(TINY, onnx_file="small.onnx").preflight()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UnsupportedError, match=r"needs torch.*\[torch\]"):
        TextClassifierStage(TINY, runtime="torch").preflight()


def test_a_gpu_that_cannot_be_used_is_an_error(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(RuntimeError, match="install onnxruntime-gpu"):
        TextClassifierStage(TINY).with_(resources=Resources(gpus=1)).setup_on_node(NodeInfo(node_id="n"))


@pytest.mark.parametrize(
    "options", [{"output_field": "text"}, {"runtime": "jax"}, {"max_tokens": 0}, {"revision": "main"}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(SpecError, match=f"{next(iter(options))}="):
        TextClassifierStage(TINY, **options)


@needs_torch
@pytest.mark.slow
def test_a_model_without_a_trained_head_is_refused(tmp_path):
    import transformers

    folder = changed_model(tmp_path)
    transformers.AutoModel.from_pretrained(TINY).save_pretrained(folder)
    with pytest.raises(ValueError, match=r"no trained sequence classifier: it lacks classifier\.bias"):
        TextClassifierStage(folder, runtime="torch").setup(WorkerInfo(node_id="n", worker_id="w"))


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "function"), [(SST2, None), ("cross-encoder/ms-marco-MiniLM-L6-v2", "none")]
)
def test_a_published_model_agrees_with_transformers(model, function):
    import transformers

    texts = [
        "A dull, tired film.",
        "Warm, and very funny!",
        "It was [SEP] fine, I suppose. " * 80,
        "Ça va 你好",
    ]
    rows, metrics = classify(TextClassifierStage(model), texts)
    theirs = transformers.pipeline("text-classification", model)(
        texts, truncation=True, function_to_apply=function
    )
    assert [row["label"] for row in rows] == [one["label"] for one in theirs]
    assert [row["label_score"] for row in rows] == pytest.approx([one["score"] for one in theirs], abs=1e-5)
    assert metrics["truncated"] == 1
