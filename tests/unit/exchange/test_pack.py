import itertools
import random
from collections import Counter

import numpy as np
import pytest

from curator_exec import Pipeline, StageError
from curator_exec_stages import DocumentBatch, JsonlReader, Pack, TokenWriter
from curator_exec_stages._tokens import pack
from curator_exec_stages._tokens.fitting import fitted


def texts(rng, length, size=120):
    """Every token is another number. Some texts have a mask, which is 1 on odd tokens."""
    ids = itertools.count()
    sizes = (rng.choice([0, length, 5 * length + 1, *range(1, length)]) for _ in range(size))
    rows = [{"tokens": list(itertools.islice(ids, size))} for size in sizes]
    for row in rows[size // 2 :: 3]:
        row["loss_mask"] = [n % 2 for n in row["tokens"]]
    return rows


def pieces_in(row):
    cuts = itertools.pairwise(itertools.accumulate(row["lengths"], initial=0))
    return [row["tokens"][start:stop] for start, stop in cuts]


@pytest.fixture(params=range(6))
def packed(request, through, monkeypatch):
    def run(method):
        rng = random.Random(request.param)
        monkeypatch.setattr(pack, "BATCH_TOKENS", rng.choice([40, 10**6]))
        rows = texts(rng, length := rng.choice([2, 16]))
        found, again = (through(Pack(length, method=method), rows, rng) for _ in range(2))
        assert [(b.name, b) for b in found.batches] == [(b.name, b) for b in again.batches]
        masked_out = {n for row in rows if "loss_mask" in row for n in row["tokens"] if n % 2 == 0}
        for row in found.rows:
            assert row["loss_mask"] == [int(n not in masked_out) for n in row["tokens"]]
            assert sum(row["lengths"]) == len(row["tokens"]) <= length
        assert found.drops == Counter(no_tokens=sum(not row["tokens"] for row in rows))
        assert found.metrics["tokens"] + found.metrics["unused_places"] == length * len(found.rows)
        return [row["tokens"] for row in rows], length, found.rows

    return run


def test_concat_equals_cutting_one_long_list(packed):
    given, length, rows = packed("concat")
    stream = [(text, token) for text, tokens in enumerate(given) for token in tokens]
    cut = (stream[at : at + length] for at in range(0, len(stream), length))
    expected = [
        [[token for _, token in own] for _, own in itertools.groupby(row, lambda t: t[0])] for row in cut
    ]
    assert list(map(pieces_in, rows)) == expected


def test_best_fit_cuts_only_long_texts_and_needs_no_more_rows_than_a_plain_search(packed):
    given, length, rows = packed("best_fit")
    pieces = [tokens[at : at + length] for tokens in given for at in range(0, len(tokens), length)]
    assert sorted(piece for row in rows for piece in pieces_in(row)) == pieces
    rooms = []
    for size in sorted(map(len, pieces), reverse=True):
        if (room := min((room for room in rooms if room >= size), default=None)) is not None:
            rooms.remove(room)
        rooms.append((length if room is None else room) - size)
    assert len(rows) <= len(rooms) * (1 if pack.BATCH_TOKENS > 40 else 1.05)


@pytest.mark.parametrize("seed", range(3))
def test_trading_saves_rows_where_no_text_is_short(seed):
    rng = random.Random(seed)
    sizes = [min(100 + int(rng.lognormvariate(6, 0.7)), 2048) for _ in range(5000)]
    rows = fitted(sizes, 2048)
    assert sorted(itertools.chain(*rows)) == list(range(len(sizes)))
    assert max(sum(sizes[piece] for piece in row) for row in rows) == 2048
    assert len(rows) <= 1.004 * sum(sizes) / 2048  # Best fit alone needs 1.006 times.


def test_token_writer_takes_the_result(tmp_path):
    batch = DocumentBatch({"m": {"ids": ids}} for ids in ([1, 2, 3], [4], [5, 6, 7]))
    Pipeline("test", [Pack(3, "m.ids"), TokenWriter(tmp_path)]).run([batch], backend="local")
    assert np.fromfile(tmp_path / "part-00000.bin", "<i4").tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert not list(tmp_path.glob("*.mask"))


@pytest.mark.parametrize(
    "row",
    [
        {"text": "a"},
        {"tokens": "12"},
        {"tokens": [1.5]},
        {"tokens": [None]},
        {"tokens": [2**31]},
        {"tokens": [1], "loss_mask": [1, 1]},
    ],
)
def test_a_bad_row_is_named(jsonl, row):
    stages = [JsonlReader(jsonl("a.jsonl", {"tokens": [1]}, row)), Pack(4)]
    with pytest.raises(StageError, match=r"a\.jsonl, line 2"):
        Pipeline("test", stages).run(backend="local")
