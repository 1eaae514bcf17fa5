"""ChatStage with `server=`: on a stand-in, and on llama.cpp if `llama-server` is on the PATH."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from curator_exec import Pipeline, Resources, StageError
from curator_exec_stages import ChatStage, DocumentBatch

STAND_IN = Path(__file__).with_name("stand_in_server.py")


def stand_in(tmp_path, *more, **options):
    command = [sys.executable, "-I", STAND_IN, "{port}", tmp_path / "pids", *more]
    return ChatStage("{text}", model="m", server=command, **options)


def run(stages, *batches, backend="local"):
    inputs = [DocumentBatch({"text": text} for text in texts) for texts in batches]
    result = Pipeline("p", stages).run(inputs, backend=backend)
    return [row for batch in result.outputs for row in batch.to_pylist()], result


def wait_until_all_have_ended(tmp_path):
    """Returns how many servers there were."""
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    return len(pids) // 2


def test_a_server_that_dies_is_started_again_and_ends_with_the_run(tmp_path):
    rows, result = run([stand_in(tmp_path)], ["a", "die", "b", "c"])
    assert [row["text"] for row in rows if row["response"]] == ["a", "die", "b", "c"]
    assert result.stages["ChatStage"].metrics["server_restarts"] == 1
    assert wait_until_all_have_ended(tmp_path) == 2


def test_a_row_that_kills_the_server_fails_alone(tmp_path):
    stage = stand_in(tmp_path, server_retries=1).with_(on_error="skip")
    rows, result = run([stage], ["a", "poison", "b", "c"])
    assert [row["text"] for row in rows] == ["a", "b", "c"]
    assert "row 2" in result.failures[0].input


def test_a_server_that_does_not_start_is_quoted():
    stage = ChatStage("{text}", model="m", server=["sh", "-c", "echo no such model >&2; exit 7", "{port}"])
    with pytest.raises(
        StageError, match=r"did not start: it exited with status 7\. Its last output:\s+no such model"
    ):
        run([stage], "a")


def test_vllm_is_kept_to_loopback(tmp_path):
    assert run([stand_in(tmp_path, "bin/vllm")], "a")[0][0]["response"].endswith("vllm --host 127.0.0.1")


def test_the_cache_knows_the_model_and_not_the_port(tmp_path):
    def hits(weights):
        (tmp_path / "m.gguf").write_text(weights)
        stage = stand_in(tmp_path, f"--model={tmp_path}/m.gguf", cache_dir=tmp_path / "cache")
        return run([stage], "a")[1].stages["ChatStage"].metrics.get("cache_hits", 0)

    assert [hits("old"), hits("old"), hits("retrained")] == [0, 1, 0]


@pytest.mark.slow
def test_each_worker_has_its_own_server_which_does_not_outlive_it(tmp_path):
    def prompt(row):
        if row["text"] == "kill" and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row["text"]

    stage = ChatStage(prompt, model="m", server=stand_in(tmp_path).server)
    stage = stage.with_(num_workers=2, resources=Resources(cpus=0.5), env={"WORKER_SAYS": "hello"})
    rows, _ = run([stage], "a", ["kill"], "b", "c", backend="multiprocess")
    assert [row["response"].split()[1] for row in rows] == ["hello"] * 4
    assert wait_until_all_have_ended(tmp_path) >= 2


def write_tiny_llama(path):
    """A model with random weights and a token for each byte. Only a schema makes sense of what it says."""
    gguf = pytest.importorskip("gguf")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    width, chance, writer = 64, np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    )
    shapes = {
        "token_embd": (len(tokens), width),
        "output_norm": width,
        "blk.0.attn_norm": width,
        "blk.0.ffn_norm": width,
    }
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_llama_cpp_answers_every_row_that_fits_though_it_is_killed(tmp_path):
    def prompt(row):
        if row["text"].startswith("9 "):
            (server,) = (p for p in psutil.Process().children() if p.name() == "llama-server")
            server.kill()
        return row["text"]

    write_tiny_llama(tmp_path / "tiny.gguf")
    # Four slots share 512 tokens, so these prompts fit one at a time, and the last one never does.
    command = ["llama-server", "-m", tmp_path / "tiny.gguf", "--port", "{port}", "-c", 512, "-t", 1]
    texts = [*(f"{n} " + "x" * 300 for n in range(16)), "x" * 600]
    schema = {"enum": ["yes", "no"]}
    stage = ChatStage(prompt, model="tiny", server=command, schema=schema, n=2, extra_body={"seed": 1}).with_(
        on_error="skip", concurrency=4
    )
    rows, result = run([stage], texts)
    assert [row["text"] for row in rows] == texts[:-1]
    assert all(len(row["response"]) == 2 and set(row["response"]) <= {"yes", "no"} for row in rows)
    assert "context size" in result.failures[0].error
    assert result.stages["ChatStage"].metrics["server_restarts"] >= 1
    assert not [p for p in psutil.Process().children() if p.name() == "llama-server"]
