import json
import struct
from pathlib import Path

import numpy as np
import pytest

from curator_exec import Branch, CuratorError, Pipeline, SpecError, StageError, stage
from curator_exec_stages import (
    DocumentBatch,
    JsonlReader,
    ParquetReader,
    ParquetWriter,
    Shuffle,
    Tokenize,
    TokenWriter,
)
from curator_exec_stages._tokens import writer


@pytest.fixture(autouse=True)
def _in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenizer(size=10, path="tokenizer.json"):
    """A word-level tokenizer in which "w7" is 7."""
    vocabulary = {"?": 0, "</s>": 1} | {f"w{n}": n for n in range(2, size)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    unused = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"])
    words = {"type": "WhitespaceSplit"}
    Path(path).write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "pre_tokenizer": words, "model": model, **unused})
    )
    return path


def run(*stages, rows=None, **options):
    inputs = None if rows is None else [DocumentBatch(rows, name="a")]
    return Pipeline("tokens", list(stages)).run(inputs, backend="local", **options)


def documents(prefix):
    """The type of the ids and each document's ids, read by the layout that Megatron documents."""
    index, data = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
    magic, version, code, sequences, bounds = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * sequences + 8 * bounds)
    kind = {8: "uint16", 4: "int32"}[code]
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    starts = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
    assert np.frombuffer(index, "<i8", bounds, 34 + 12 * sequences).tolist() == list(range(sequences + 1))
    assert len(data) == lengths.sum() * np.dtype(kind).itemsize
    return kind, [np.frombuffer(data, kind, n, at).tolist() for n, at in zip(lengths, starts, strict=True)]


def with_special_tokens(kind="WordLevel", **settings):
    """A model's folder in which "</s>", which is 1, is special. `settings` are its other JSON files."""
    definition = json.loads(Path(tokenizer()).read_text())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition["added_tokens"] = [{"id": 1, "content": "</s>", "special": True, **flags}]
    vocabulary = definition["model"]["vocab"]
    if kind == "Unigram":
        definition["model"] = {"type": kind, "unk_id": 0, "vocab": [[token, -1.0] for token in vocabulary]}
    if kind == "BPE":
        vocabulary |= {token: n for n, token in enumerate(["<", "/", "s", ">", "</", "s>"], 10)}
        definition["model"] = {"type": kind, "vocab": vocabulary, "merges": ["< /", "s >", "</ s>"]}
    for name, content in {"tokenizer": definition, **settings}.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    return "."


@pytest.mark.parametrize(("kind", "spelt"), [("WordLevel", [0]), ("Unigram", [0]), ("BPE", [14, 15])])
def test_a_text_cannot_spell_a_special_token_unless_allowed(kind, spelt):
    def ids(**options):
        tokenize = Tokenize(with_special_tokens(kind), eos_token="</s>", **options)
        return run(tokenize, rows=[{"text": "</s> </s>"}]).outputs[0].column("tokens")

    assert ids() == [[*spelt, *spelt, 1]]
    assert ids(split_special_tokens=False) == [[1, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_config": {"eos_token": "</s>"}, "config": {"eos_token_id": 5}},
        {"special_tokens_map": {"eos_token": {"content": "</s>"}}},
        {"config": {"eos_token_id": 1}},
    ],
)
def test_shards_end_each_document_with_the_tokenizers_own_token(settings):
    rows, folder = [{"text": "w2 w3"}, {"text": ""}, {"text": "w4"}], with_special_tokens(**settings)
    run(Tokenize(folder), TokenWriter("own"), rows=rows)
    run(Tokenize("tokenizer.json"), TokenWriter("file"), rows=rows)
    run(Tokenize(folder, eos_token=False), TokenWriter("none"), rows=rows)
    assert documents("own/a")[1] == documents("file/a")[1] == [[2, 3, 1], [4, 1]]
    assert documents("none/a")[1] == [[2, 3], [4]]


def test_shards_need_to_be_told_an_end_token_that_no_file_names():
    tokenize, rows = Tokenize(with_special_tokens()), [{"text": "w2"}]
    assert run(tokenize, rows=rows).outputs[0].column("tokens") == [[2]]
    with pytest.raises(CuratorError, match=r"which token ends a document.*eos_token.*</s>"):
        run(tokenize, TokenWriter("out"), rows=rows)


def test_ids_follow_a_field_path_and_rows_without_text_get_null():
    rows = [{"m": [{"c": "w2 w3"}, {"c": "w4"}]}, {"m": []}, {"m": [{"c": "\ud800 w5 </s>"}]}]
    result = run(Tokenize(tokenizer(), "ids", text_field="m[*].c", eos_token="</s>"), rows=rows)
    assert result.outputs[0].column("ids") == [[2, 3, 4, 1], None, [0, 5, 1]]
    assert result.stages["Tokenize"].metrics == {"tokens": 7}


@pytest.mark.parametrize(
    ("size", "kind"), [(10, "uint16"), pytest.param(65_500, "int32", marks=pytest.mark.slow)]
)
def test_the_vocabulary_decides_the_width_whatever_ids_occur(size, kind):
    rows = [{"text": "w2 w3"}, {"text": ""}, {"text": None}, {"text": "w9"}]
    result = run(Tokenize(tokenizer(size)), TokenWriter("out"), rows=rows)
    assert documents("out/a") == (kind, [[2, 3], [9]])
    assert result.stages["TokenWriter"].drops == {"no_tokens": 2}


@pytest.mark.parametrize(("size", "kind"), [(None, "int32"), (65_499, "uint16"), (65_500, "int32")])
def test_ids_from_an_earlier_run(size, kind):
    run(ParquetWriter("ids"), rows=[{"tokens": [65_498, 0]}, {"tokens": np.array([1])}])
    run(ParquetReader("ids"), TokenWriter("out", vocab_size=size))
    assert documents("out/a") == (kind, [[65_498, 0], [1]])


def test_each_branchs_writer_follows_its_own_tokenizer_and_a_shared_writer_the_largest(monkeypatch):
    monkeypatch.setattr(writer, "_SMALL_VOCABULARY", 15)
    large, small = Tokenize(tokenizer(20, "large.json")), Tokenize(tokenizer())
    rows = [{"text": "w2 w17"}]
    run(Branch({"a": [large, TokenWriter("a")], "b": [small, TokenWriter("b")]}), rows=rows)
    assert [documents("a/a"), documents("b/a")] == [("int32", [[2, 17]]), ("uint16", [[2, 0]])]
    paths = run(Branch({"a": [large], "b": [small]}), TokenWriter("both"), rows=rows).outputs
    assert [documents(path.removesuffix(".bin"))[0] for path in paths] == ["int32", "int32"]


def test_each_partition_gets_a_pair():
    rows = [{"text": f"w{n}", "split": "val" if n == 3 else "train"} for n in range(2, 5)]
    run(Tokenize(tokenizer()), TokenWriter("out", partition_by="split"), rows=rows)
    assert [documents(f"out/split={name}/a")[1] for name in ("train", "val")] == [[[2], [4]], [[3]]]


@pytest.mark.parametrize("ids", [[10], [-1], [1.5], ["1"], "12", 3, [[1]], [None]])
def test_what_is_no_list_of_ids_names_its_row(ids):
    with pytest.raises(
        StageError, match=r"row 2: (the )?field 'tokens' (holds .* below 10|must hold a list|does not fit)"
    ):
        run(TokenWriter("out", vocab_size=10), rows=[{"tokens": [1]}, {"tokens": ids}])


def test_a_mask_is_written_beside_the_ids_that_have_one():
    rows = [{"tokens": [2, 3], "loss_mask": [0, 1]}, {"tokens": []}, {"tokens": [4]}]
    run(TokenWriter("out"), rows=rows)
    assert Path("out/a.mask").read_bytes() == bytes([0, 1, 1])
    run(TokenWriter("out", mask_field=None), rows=rows)
    assert not Path("out/a.mask").exists()
    for mask, problem in ([1], "has 1 values for 2 tokens"), ([1, 2], "holds 2"):
        with pytest.raises(StageError, match=f"row 1: .*'loss_mask' {problem}"):
            run(TokenWriter("bad"), rows=[{"tokens": [2, 3], "loss_mask": mask}])


def test_texts_get_their_end_token_before_the_stages_between_only_if_a_writer_follows():
    tokenize, rows = (
        Tokenize(with_special_tokens(config={"eos_token_id": 1})),
        [{"text": "w2"}, {"text": "w3"}],
    )
    joined = stage(
        lambda batch: DocumentBatch([{"tokens": batch.array("tokens").flatten().to_pylist()}], name="a")
    )
    run(tokenize, joined, TokenWriter("out"), rows=rows)
    assert documents("out/a")[1] == [[2, 1, 3, 1]]
    assert run(tokenize, joined, rows=rows).outputs[0].column("tokens") == [[2, 3]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_does_not_pass_ids_to_a_writer_that_needs_other_endings(order):
    Path("a.jsonl").write_text('{"text": "w2"}\n')
    folder, (first, second) = (
        with_special_tokens(config={"eos_token_id": 1}),
        [ParquetWriter("p"), TokenWriter("t")][::order],
    )

    def shuffled(writer, **options):
        tokenize = Tokenize(f"{folder}/tokenizer.json", **options)
        run(JsonlReader("a.jsonl"), tokenize, Shuffle(), writer, checkpoint_dir="ck", on_change="redo")

    shuffled(first)
    with pytest.raises(CuratorError, match="end tokens, as a TokenWriter has been added or removed"):
        shuffled(second)
    shuffled(TokenWriter("t"), eos_token="</s>")
    assert documents("t/part-00000")[1] == [[2, 1]]


def test_mistakes_are_named():
    rows = [{"text": "w2"}, {"text": 5, "body": "w2"}]
    Path("other.json").write_text("{}")
    for name in ("other.json", "missing.json", "."):
        with pytest.raises(SpecError, match=r"cannot be read as a tokenizer\.json"):
            run(Tokenize(name), rows=rows)
    with pytest.raises(SpecError, match="eos_token='<eod>': use a token of the vocabulary"):
        run(Tokenize(tokenizer(), eos_token="<eod>"), rows=rows)
    with pytest.raises(StageError, match=r"row 2: the field 'text' holds a value \(int\)"):
        run(Tokenize("."), rows=rows)
    with pytest.raises(SpecError, match="would replace"):
        run(Tokenize("."), rows=rows, report="tokenizer.json")
    with pytest.raises(SpecError, match="use a path without"):
        Tokenize(".", "messages[*].ids")
    with pytest.raises(StageError, match="no row has the field 'txt'"):
        run(Tokenize(".", text_field="txt"), rows=rows)
    with pytest.raises(StageError, match="no row has the field 'tokens'"):
        run(TokenWriter("out"), rows=rows)


def test_a_checkpoint_notices_another_tokenizer_under_the_same_name():
    Path("a.jsonl").write_text('{"text": "w2 w11"}\n')
    stages = JsonlReader("a.jsonl"), Tokenize(tokenizer()), TokenWriter("out")
    run(*stages, checkpoint_dir="ck")
    assert run(*stages, checkpoint_dir="ck").sources_skipped == 1
    tokenizer(12)
    with pytest.raises(SpecError, match="tokenizer was"):
        run(*stages, checkpoint_dir="ck")
