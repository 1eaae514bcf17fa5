"""tutorials/pretraining packs each good text once, month after month, on every backend and after a kill."""

import io
import json
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from curator_exec._cli.main import main
from curator_exec_stages import TextEmbeddingStage

TUTORIALS = Path(__file__).parents[2] / "tutorials"
SAMPLE = (TUTORIALS / "text_curation" / "sample" / "crawl-1.jsonl").read_text().splitlines()
ENGLISH = sorted({word for line in SAMPLE[:3] for word in re.findall(r" ([a-z]{4,})\b", line)})
WORDS = ["<|endoftext|>", "?", ".", "the", "and", *ENGLISH]
QUOTE = "The right of the People to keep and bear arms shall not be infringed."
FOOTER = "Please subscribe to our weekly newsletter."
LENGTH = 81  # Eight sentences of nine words and a stop, and the end token.
KILLED = """
import os, sys
from curator_exec._cli.main import main
from curator_exec_stages import TokenWriter
TokenWriter.process = lambda self, task: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


def text(seed):
    rng = random.Random(seed)
    return " ".join("the {} {} {} and {} {} {} {}.".format(*rng.sample(ENGLISH, 7)) for _ in range(8))


def write_month(folder, web, press):
    (folder / "web").mkdir(parents=True)
    with open(folder / "web" / "pages.warc.gz", "wb") as file:
        writer = WARCWriter(file)
        for url, page in web.items():
            headers = StatusAndHeaders("200 OK", [("Content-Type", "text/html")], protocol="HTTP/1.1")
            body = io.BytesIO(f"<html><body><p>{page}</p></body></html>".encode())
            writer.write_record(writer.create_warc_record(url, "response", body, http_headers=headers))
    (folder / "press").mkdir()
    rows = ({"url": f"https://press.example/{n}", "text": each} for n, each in enumerate(press))
    (folder / "press" / "press.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare(folder, patch):
    """Two months. Each has four good web pages and sixteen good releases, which just fill the mix."""
    patch.chdir(folder)
    (folder / "tutorials").symlink_to(TUTORIALS)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    patch.setenv("TOKENS", str(20 * LENGTH))

    def pages(seeds):
        return {f"https://web.example/{seed}": text(seed) for seed in seeds}

    bad = [text(0), f"{text(1)} the end.", "Menu", f"{text(90)} {QUOTE}\n{FOOTER}"]
    press = [*bad, f"{text(4)}\n{FOOTER}", *map(text, range(5, 20))]
    write_month(folder / "data" / "1", pages(range(4)) | {"https://www.spam.example/": text(91)}, press)
    write_month(folder / "data" / "2", pages(range(20, 24)), [text(5), *map(text, range(24, 40))])


def arguments(backend):
    tokenizer = ["--set=Tokenize.tokenizer=tokenizer.json", "--set=Tokenize.eos_token=<|endoftext|>"]
    return ["run", "tutorials/pretraining/pipeline.yaml", "-q", f"--backend={backend}", *tokenizer]


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/part-*")}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder in which both months have run."""
    try:
        TextEmbeddingStage()._model.file("onnx/model.onnx")
    except FileNotFoundError:
        pytest.skip("the embedding model is not in the cache: run .ci/fetch_models.py")
    folder = tmp_path_factory.mktemp("pretraining")
    with pytest.MonkeyPatch.context() as patch:
        prepare(folder, patch)
        for month in "12":
            patch.setenv("MONTH", month)
            assert main(arguments("local")) == 0
    return folder


@pytest.fixture
def first_month(job, tmp_path, monkeypatch):
    """The shards to expect. The current folder is ready for another run of that month."""
    prepare(tmp_path, monkeypatch)
    monkeypatch.setenv("MONTH", "1")
    expected = files(job / "shards" / "1")
    assert expected
    return expected


@pytest.mark.parametrize(("month", "seeds"), [("1", range(20)), ("2", range(20, 40))])
def test_the_shards_hold_each_good_text_once(job, month, seeds):
    ids = np.concatenate([np.fromfile(file, "<u2") for file in job.glob(f"shards/{month}/*/*.bin")])
    found = " ".join(WORDS[n] for n in ids).replace(" .", ".").split("<|endoftext|>")
    assert sorted(map(str.strip, found[:-1])) == sorted(map(text, seeds))


def test_why_finds_the_release_that_the_first_month_had(job, capsys):
    assert main(["why", str(job / "dropped" / "2"), "url=https://press.example/0"]) == 0
    assert "ExactDedup dropped it for in_index" in capsys.readouterr().out


def test_an_engine_gives_the_same_bytes(first_month, engine):
    assert main(arguments(engine)) == 0
    assert files(Path("shards/1")) == first_month


def test_a_killed_run_resumes_from_s3_on_another_backend(first_month, s3):
    checkpoint = f"--checkpoint-dir={s3.path}"
    killed = subprocess.run([sys.executable, "-c", KILLED, *arguments("local"), checkpoint], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert main([*arguments("multiprocess"), checkpoint]) == 0
    assert files(Path("shards/1")) == first_month
