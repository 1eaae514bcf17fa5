import random

import pytest

from curator_exec import CuratorError, storage
from curator_exec_stages._base.exchange.store import Store, size_of


def files(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("remote", [False, True])
def test_any_range_of_blocks_reads_back(tmp_path, memory_url, remote):
    rng, store = random.Random(0), Store(storage.locate(memory_url if remote else tmp_path))
    blocks = [rng.randbytes(rng.choice([0, 1, 100])) for _ in range(12)]
    name = store.write("run", blocks)
    assert (store.read(name), store.count_blocks(name)) == (blocks, 12)
    assert size_of(name) == len((store.folder / name).read())
    for start in range(12):
        for stop in range(start + 1, 13):
            assert store.fetch(store.locate(name, range(start, stop), 12)) == blocks[start:stop]


def test_a_repeated_write_leaves_one_file(tmp_path):
    store = Store(storage.locate(tmp_path))
    names = {store.write("run", [b"ab", b"c"]) for _ in range(2)}
    assert names == files(tmp_path)
    assert len(names) == 1
    assert store.write("run", [b"a", b"bc"]) not in names


def test_a_change_to_any_byte_is_reported_with_the_file(tmp_path):
    store = Store(storage.locate(tmp_path))
    name = store.write("run", [b"first", b"", b"third"])
    whole = (tmp_path / name).read_bytes()
    for at in range(len(whole)):
        for bit in (1, 2, 128):
            (tmp_path / name).write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(CuratorError, match=f"{name} is damaged"):
                store.read(name)


def test_a_block_is_read_as_it_was_written_or_not_at_all(tmp_path):
    store = Store(storage.locate(tmp_path))
    name = store.write("run", [b"first", b"second", b"third"])
    whole, refused = (tmp_path / name).read_bytes(), 0
    for at in range(len(whole)):
        (tmp_path / name).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert store.read_block(name, 1, 3) == b"second"
        except CuratorError:
            refused += 1
    assert refused == len(b"second") + 8 + 8 + 4  # The block, its two bounds and its checksum.


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CuratorError, match=r"00-50\.rows is missing"):
        Store(storage.locate(tmp_path)).read("00-50.rows")


def test_a_file_that_others_can_write_is_not_loaded(tmp_path):
    store = Store(storage.locate(tmp_path, private=True))
    name = store.save("rows", [1])
    assert (store.load(name), (tmp_path / name).stat().st_mode & 0o77) == ([1], 0)
    (tmp_path / name).chmod(0o666)
    with pytest.raises(CuratorError, match="is writable by other users"):
        store.load(name)
