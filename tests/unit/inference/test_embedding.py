import fnmatch
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from curator_exec import NodeInfo, Pipeline, Resources, SpecError, StageError, UnsupportedError, WorkerInfo
from curator_exec_stages import DocumentBatch, JsonlReader, SemanticDedup, TextEmbeddingStage

TEXTS = ["This is an example sentence", "Each sentence is converted"]
TINY = Path(__file__).with_name("tiny_embedder")
NODE = NodeInfo(node_id="node")
CUDA = "CUDAExecutionProvider"


def loaded(stage, **devices):
    stage.setup(WorkerInfo(node_id="node", worker_id="worker", devices=devices))
    return stage


def embed(stage, texts):
    return np.array(stage.process(DocumentBatch({"text": text} for text in texts)).column("embedding"))


@pytest.fixture(scope="module")
def default(model_folder):
    return loaded(TextEmbeddingStage())


# The expected numbers are from sentence-transformers/all-MiniLM-L6-v2's own weights, through BERT in float64.
def test_embeddings_are_those_of_the_original_model(default):
    vectors = embed(default, TEXTS)
    assert vectors.shape == (2, 384)
    expected = [[0.0676569, 0.0634959, 0.0487131], [0.0864386, 0.1027626, 0.0053945]]
    assert vectors[:, :3] == pytest.approx(np.array(expected), abs=1e-5)


def test_pooling_scaling_and_prefix(model_folder):
    raw = loaded(TextEmbeddingStage(model_folder, normalize=False, prefix="This is "))
    assert np.linalg.norm(embed(raw, ["an example sentence"])) == pytest.approx(5.16348, abs=1e-3)
    first = loaded(TextEmbeddingStage(normalize=False, pooling="cls"))
    assert embed(first, TEXTS)[0, :3] == pytest.approx([0.036565, -0.016162, 0.168245], abs=1e-3)


def test_a_row_gets_its_own_embedding_whatever_its_neighbours(default):
    texts = [f"{n} " + "word " * (n * 7 % 23) for n in range(40)]
    assert embed(default, texts) == pytest.approx(
        np.concatenate([embed(default, [t]) for t in texts]), abs=1e-5
    )


def test_no_row_is_lost_and_odd_ones_are_counted(model_folder):
    texts = ["a b c", None, " \n", "a b c d", "\ud800", "你好"]
    rows = [*({"id": n, "text": text} for n, text in enumerate(texts)), {"id": 6}]
    stage = TextEmbeddingStage(max_tokens=5, embedding_field="vector")
    result = Pipeline("p", stages=[stage]).run([DocumentBatch(rows), DocumentBatch([])], backend="local")
    found = result.outputs[0].to_pylist()
    vectors = [row.pop("vector") for row in found]
    assert found == rows
    assert [vector and len(vector) for vector in vectors] == [384, None, None, 384, 384, 384, None]
    assert vectors[3] == pytest.approx(vectors[0], abs=1e-6)
    assert result.stages["TextEmbeddingStage"].metrics == {"no_text": 3, "truncated": 1}


def test_a_value_that_is_not_text_names_file_and_line(model_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": 7}\n')
    with pytest.raises(StageError, match=r"a\.jsonl, line 2: the field 'text' holds .*int"):
        Pipeline("p", stages=[JsonlReader(tmp_path), TextEmbeddingStage()]).run(backend="local")


def test_a_download_with_another_checksum_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *args, **options: __file__)
    with pytest.raises(ValueError, match="has SHA-256"):
        TextEmbeddingStage().setup_on_node(NODE)


def tiny_model(tmp_path, finish):
    """A small network, with the sentence-transformers files of `finish`. Also the embeddings that the library gives."""
    folder = shutil.copytree(TINY / finish, tmp_path / finish)
    shutil.copytree(
        TINY.with_name("tiny_classifier"), folder, ignore=lambda *_: ["expected.json"], dirs_exist_ok=True
    )
    (folder / "onnx").mkdir()
    shutil.copy(TINY / "model.onnx", folder / "onnx")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("finish", ["poolings", "layers"])
def test_the_prompt_pooling_and_layers_are_those_of_sentence_transformers(finish, tmp_path):
    folder, expected = tiny_model(tmp_path, finish)
    found = embed(loaded(TextEmbeddingStage(folder, normalize=False)), expected)
    assert found == pytest.approx(np.array(list(expected.values())), abs=1e-4)


@pytest.mark.parametrize(
    ("flag", "pooling"), [("cls_token", "cls"), ("max_tokens", "max"), ("lasttoken", "lasttoken")]
)
def test_an_older_model_declares_its_pooling_by_a_flag(flag, pooling, tmp_path):
    folder, texts = tiny_model(tmp_path, "poolings")
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    declared, named, mean = (
        embed(loaded(TextEmbeddingStage(folder, pooling=p)), texts) for p in ("auto", pooling, "mean")
    )
    assert declared.tolist() == named.tolist() != mean.tolist()


def test_a_layer_that_cannot_be_applied_is_not_left_out(tmp_path):
    folder, _ = tiny_model(tmp_path, "layers")
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"2_Dense/model\.safetensors is missing"):
        loaded(TextEmbeddingStage(folder))
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.LSTM", "path": "1_LSTM"}]')
    with pytest.raises(ValueError, match="has a LSTM layer, which this stage cannot apply"):
        loaded(TextEmbeddingStage(folder))


def test_every_node_fetches_the_commit_that_the_driver_saw_and_only_what_it_needs(tmp_path, monkeypatch):
    folder, expected = tiny_model(tmp_path, "layers")
    commit, fetched = "c" * 40, set()

    def download(repo, revision, allow_patterns):
        names = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
        fetched.update(
            (revision, name) for pattern in allow_patterns for name in fnmatch.filter(names, pattern)
        )

    def cached(repo, name, revision):
        return str(folder / name) if (revision, name) in fetched else None

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, revision: f"{commit}/{name}")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    stage = TextEmbeddingStage("owner/tiny", normalize=False)
    (batch,) = Pipeline("p", [stage]).run([DocumentBatch([{"text": "bad"}])], backend="local").outputs
    assert batch.column("embedding")[0] == pytest.approx(expected["bad"], abs=1e-4)
    assert {revision for revision, _ in fetched} == {commit}
    assert (commit, "model.safetensors") not in fetched
    assert commit in stage.params().values()


def test_a_folder_without_the_model_names_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"{tmp_path}/models/e5/tokenizer.json"):
        TextEmbeddingStage("./models/e5").setup_on_node(NODE)


@pytest.mark.parametrize(
    "options",
    [
        {"model": ""},
        {"max_tokens": 513},
        {"max_tokens": "256"},
        {"texts_per_pass": 0},
        {"pooling": "median"},
        {"embedding_field": "text"},
        {"prefix": None},
        {"revision": "main", "model": "/models/e5"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(SpecError, match=f"{next(iter(options))}="):
        TextEmbeddingStage(**options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnsupportedError, match=r"needs onnxruntime.*\[inference\]"):
        TextEmbeddingStage().preflight()


def test_importing_the_stages_loads_no_heavy_library():
    code = "import sys, curator_exec_stages._audio, curator_exec_stages._inference; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "onnxruntime", "tokenizers", "scipy", "soundfile"} & set(modules.split())


@pytest.mark.parametrize(
    ("resources", "devices", "message"),
    [
        (Resources(gpus=0.5), {}, "was given no GPU"),
        (Resources(gpus=0.5), {"GPU": ("3",)}, "install onnxruntime-gpu"),
        (Resources(gpu_memory_gb=4), {"GPU": ("3",)}, "install onnxruntime-gpu"),
        (Resources(gpus=2), {"GPU": ("0", "1")}, "a worker uses one GPU"),
        (Resources(custom={"TPU": 1}), {"TPU": ("0",)}, "runs on one of"),
        (Resources(gpus=1, custom={"neuron_cores": 1}), {}, "runs on one of"),
    ],
)
def test_a_device_that_cannot_be_used_is_an_error(resources, devices, message, model_folder, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises((RuntimeError, ValueError), match=message):
        loaded(TextEmbeddingStage().with_(resources=resources), **devices)


def test_cuda_is_asked_for_and_a_fall_back_to_the_cpu_is_caught(model_folder, monkeypatch):
    real, asked = onnxruntime.InferenceSession, []

    def falls_back(path, options, providers):
        asked.append((providers, options.intra_op_num_threads))
        return real(path, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "InferenceSession", falls_back)
    with pytest.raises(RuntimeError, match="could not start CUDA"):
        loaded(TextEmbeddingStage().with_(resources=Resources(cpus=2, gpu_memory_gb=4)), GPU=("3",))
    assert asked == [([(CUDA, {"device_id": 0, "gpu_mem_limit": 4 << 30})], 2)]


def test_neuron_cores_get_the_traced_shape_or_an_error(default, model_folder, tmp_path, monkeypatch):
    neuron = Resources(custom={"neuron_cores": 1})
    with pytest.raises(ValueError, match="traced for them"):
        TextEmbeddingStage().with_(resources=neuron).preflight()
    (tmp_path / "tokenizer.json").symlink_to(model_folder / "tokenizer.json")
    (tmp_path / "model.neuron").touch()
    stage = TextEmbeddingStage(tmp_path, texts_per_pass=3, max_tokens=12).with_(resources=neuron)
    monkeypatch.setitem(sys.modules, "torch_neuronx", None)
    with pytest.raises(RuntimeError, match="has no torch-neuronx"):
        loaded(stage, neuron_cores=("1",))

    def traced(ids, mask):  # Stands in for the hardware: the real network, held to one shape.
        assert ids.shape == mask.shape == (3, 12)
        tensor = SimpleNamespace(numpy=lambda: default._passes._forward(ids, mask))
        tensor.detach = tensor.float = lambda: tensor
        return (tensor,)

    torch = SimpleNamespace(from_numpy=np.asarray, jit=SimpleNamespace(load=lambda path: traced))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch_neuronx", SimpleNamespace())
    found = embed(loaded(stage, neuron_cores=("1",)), TEXTS * 2)
    assert found == pytest.approx(embed(default, TEXTS * 2), abs=1e-5)


def test_semantic_dedup_takes_the_embeddings(model_folder):
    pytest.importorskip("faiss")
    texts = ["The cat sat on the mat.", None, "Interest rates rose again.", "A cat sat on the mat!"]
    batches = [DocumentBatch({"text": text} for text in some) for some in (texts, [], [None])]
    stages = [TextEmbeddingStage(model_folder), SemanticDedup(threshold=0.9)]
    outputs = Pipeline("test", stages).run(batches, backend="local").outputs
    assert [batch.column("text") for batch in outputs] == [texts[:3], [], [None]]
