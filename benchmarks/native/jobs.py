"""One job, done by one tool: `python jobs.py JOB TOOL INPUT OUTPUT [TOKENIZER]`. A backend's name means ours.

The other tools get the shortest fast program. None of them can resume, and those that remove duplicates keep every
key in memory. Each imports what it needs itself, as its imports are part of its cost.
"""

import sys
from pathlib import Path

END_TOKEN = "<|endoftext|>"


def ours(job, backend, source, output, tokenizer=None):
    import curator_exec_stages as stages
    from curator_exec import Pipeline

    steps = {
        "tokens": lambda: [stages.Tokenize(tokenizer, eos_token=END_TOKEN), stages.TokenWriter(output)],
        "parquet": lambda: [stages.ParquetWriter(output)],
        "exact": lambda: [stages.ExactDedup(), stages.JsonlWriter(output)],
        "shuffle": lambda: [stages.Shuffle(seed=0), stages.JsonlWriter(output)],
        "fuzzy": lambda: [stages.FuzzyDedup(threshold=0.8), stages.JsonlWriter(output)],
    }
    Pipeline(job, [stages.JsonlReader(source), *steps[job]()]).run(backend=backend)


def texts_of(path):
    import msgspec

    decoder = msgspec.json.Decoder(msgspec.defstruct("Document", [("text", str)]))
    return [document.text for document in decoder.decode_lines(path.read_bytes())]


def tokens_with_tokenizers(files, output, tokenizer):
    import numpy as np
    import tokenizers

    tokenizers.set_max_threads(1)  # More threads cost more CPU time.
    loaded = tokenizers.Tokenizer.from_file(tokenizer).compile()
    for path in files:
        documents = [np.from_dlpack(found.ids_dlpack) for found in loaded.encode_batch(texts_of(path))]
        ids = np.concatenate(documents).astype(np.uint16)
        ended = np.insert(ids, np.cumsum(list(map(len, documents))), loaded.token_to_id(END_TOKEN))
        ended.tofile(output / f"{path.stem}.bin")


def parquet_with_pyarrow(files, output):
    from pyarrow import json, parquet

    for path in files:
        parquet.write_table(json.read_json(path), output / f"{path.stem}.parquet", compression="zstd")


def exact_with_polars(files, output):
    import polars as pl

    distinct = pl.scan_ndjson(files).unique("text", keep="first", maintain_order=True)
    distinct.sink_ndjson(output / "0.jsonl")


def shuffle_with_duckdb(files, output):
    import duckdb

    # Read as a CSV file of one column, a line is moved without being parsed.
    whole_lines = {"header": False, "sep": "\x1f", "quotechar": "", "escapechar": ""}
    lines = duckdb.read_csv(list(map(str, files)), columns={"line": "text"}, auto_detect=False, **whole_lines)
    lines.order("random()").write_csv(str(output / "0.jsonl"), **whole_lines)


def fuzzy_with_rensa(files, output, bands=21, rows=6, ngram=5):
    """With the bands of `FuzzyDedup(0.8)`. Unlike ours, it does not check that rows which share a band are alike."""
    import itertools

    import numpy as np
    import polars as pl
    from rensa import RMinHash

    keys, multiplier = [], np.uint64(0x100000001B3)
    for path in files:
        words = pl.Series(texts_of(path)).str.to_lowercase().str.replace_many({"\n": " "}).str.split(" ")
        counts = words.list.len().to_numpy().astype(np.int64)
        ends, hashes = np.cumsum(counts), words.explode().hash().to_numpy()
        shingles = np.zeros_like(hashes)
        for ahead in range(ngram):
            following = np.roll(hashes, -ahead)
            following[(ends[:, None] - np.arange(1, ahead + 1)).ravel()] = 0  # These are in the next text.
            shingles *= multiplier
            shingles += following
        starts = np.concatenate([[0], ends]).astype(np.uint64)
        signed = RMinHash.digest_matrix_from_flat_token_hashes(shingles, starts, 128, 0).to_rows()
        banded = np.array(signed, np.uint64)[:, : bands * rows].reshape(-1, bands, rows)
        keys.append(banded @ multiplier ** np.arange(rows, dtype=np.uint64))
    is_new = pl.DataFrame(np.concatenate(keys)).select(pl.all_horizontal(pl.all().is_first_distinct()))
    verdicts = iter(is_new.to_series())
    for path in files:
        with open(path, "rb") as lines, open(output / path.name, "wb") as kept:
            kept.writelines(itertools.compress(lines, verdicts))


PEERS = {
    "tokens": ("tokenizers", tokens_with_tokenizers),
    "parquet": ("pyarrow", parquet_with_pyarrow),
    "exact": ("polars", exact_with_polars),
    "shuffle": ("duckdb", shuffle_with_duckdb),
    "fuzzy": ("rensa", fuzzy_with_rensa),
}


def main(job, tool, source, output, *tokenizer):
    peer, function = PEERS[job]
    if tool == peer:
        Path(output).mkdir(parents=True)
        function(sorted(Path(source).glob("*.jsonl")), Path(output), *tokenizer)
    else:
        ours(job, tool, source, output, *tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
