import gzip
import os
import pickle
import stat
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from curator_exec import SpecError, storage


class Lake(MemoryFileSystem):
    """Addresses as on Azure, and objects as on GCS: one that is gzip-encoded is sent decompressed."""

    protocol, root_marker = "lake", ""
    store, pseudo_dirs = {}, [""]

    def __init__(self, account, **options):
        assert account == "account.example"
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        url = urllib.parse.urlsplit(str(path), allow_fragments=False)
        return f"/{url.username or url.netloc}/{url.path.strip('/')}".replace("//", "/").rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"account": urllib.parse.urlsplit(path).hostname}

    def info(self, path, **options):
        return super().info(path, **options) | ({"contentEncoding": "gzip"} if "encoded" in path else {})

    def cat_file(self, path, start=None, end=None, **options):
        data = super().cat_file(path, start, end, **options)
        return gzip.decompress(data) if "encoded" in path else data


@pytest.fixture
def lake():
    fsspec.register_implementation("lake", Lake, clobber=True)
    return storage.locate(f"lake://corpus@account.example/{uuid.uuid4().hex}")


@pytest.fixture(params=["disk", "lake", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request, tmp_path):
    return (
        storage.locate(tmp_path / "a") if request.param == "disk" else request.getfixturevalue(request.param)
    )


def mode(location):
    return stat.S_IMODE(os.stat(location.path).st_mode)


def test_files_are_written_listed_moved_and_removed(folder):
    def below(entries):
        return [entry.path.removeprefix(f"{folder.path}/") for entry in entries]

    assert (folder.info(), folder.list(), list(folder.walk())) == (None, {}, [])
    names = [".hidden/c", "a.txt", "k=a%2Fb c/b.txt", "k=a%2Fb c/empty"]
    folder.map(lambda name: (folder / name).write(b"" if "empty" in name else b"0123456789"), names)
    assert below(folder.walk()) == names
    assert below(folder.walk(lambda name: name[0] != ".")) == names[1:]
    assert below(folder.glob("*/*.txt")) == [names[2]]
    assert {name: entry.is_folder for name, entry in folder.list().items()} == {
        ".hidden": True,
        "a.txt": False,
        "k=a%2Fb c": True,
    }
    file = pickle.loads(pickle.dumps(folder / "a.txt"))
    assert (file.read(), file.read(2, 5), file.read(8), file.info().size) == (
        b"0123456789",
        b"234",
        b"89",
        10,
    )
    assert (file.list(), list(file.walk()), (folder / names[3]).read()) == ({}, [], b"")
    file.move_to(folder / names[3])
    assert (file.info(), (folder / names[3]).read()) == (None, b"0123456789")
    with pytest.raises(FileNotFoundError, match=r"a\.txt"):
        file.read()
    file.remove()
    folder.remove_tree()
    assert list(folder.walk()) == []


def test_a_file_appears_whole_or_not_at_all(folder):
    (file := folder / "a").write(b"old")

    def write_half():
        with file.publish() as opened:
            opened.write(b"new")
            opened.flush()
            assert file.read() == b"old"
            raise KeyError

    with pytest.raises(KeyError):
        write_half()
    with pytest.raises(FileExistsError):
        file.write(b"new", exclusive=True)
    assert (file.read(), list(folder.list())) == (b"old", ["a"])


def test_of_several_exclusive_writers_one_wins(store):
    def write(number):
        try:
            (store / "a").write(b"%d" % number, exclusive=True)
        except FileExistsError:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(write, range(8)))) == [(store / "a").read()]


@pytest.mark.parametrize("read_ahead", [None, 0])
def test_a_file_that_changed_since_it_was_listed_is_not_read(folder, read_ahead):
    (file := folder / "a").write(b"old")
    listed = folder.list()["a"]
    with file.open(expect=listed, read_ahead=read_ahead) as opened:
        assert opened.read() == b"old"
    file.write(b"longer")
    with (
        pytest.raises(OSError, match="changed during the run"),
        file.open(expect=listed, read_ahead=read_ahead),
    ):
        pass


def test_a_gzip_encoded_object_is_read_whole(lake):
    (file := lake / "encoded.txt").write(gzip.compress(b"ferry " * 1000))
    assert file.info().is_encoded
    with file.open(expect=file.info(), read_ahead=100) as opened:
        assert opened.read() == b"ferry " * 1000
    (file := lake / "encoded.txt.gz").write(gzip.compress(b"ferry"))
    with file.open(expect=file.info()) as opened:
        assert gzip.decompress(opened.read()) == b"ferry"


def test_private_files_and_folders_and_kept_modes(tmp_path):
    umask = os.umask(0o022)
    try:
        private = storage.locate(tmp_path / "above/state", private=True)
        (private / "work/a").write(b"")
        (public := storage.locate(tmp_path / "above/b")).write(b"")
    finally:
        os.umask(umask)
    assert [*map(mode, (private.parent, private, private / "work", private / "work/a"))] == [
        *(0o755, 0o700, 0o700, 0o600)
    ]
    assert mode(public) == 0o644
    os.chmod(public.path, 0o640)
    public.write(b"again")
    (public.parent / "c").write(b"moved")
    (public.parent / "c").move_to(public)
    assert (mode(public), public.read()) == (0o640, b"moved")


def test_what_others_can_write_is_not_trusted(tmp_path, monkeypatch):
    (file := storage.locate(tmp_path / "cache", private=True) / "a").write(b"data")
    file.parent.check_trusted()
    assert file.read_trusted(1) == b"ata"
    for location in (file, file.parent):
        os.chmod(location.path, 0o777)
    for check in (file.read_trusted, file.parent.check_trusted):
        with pytest.raises(SpecError, match="is writable by other users"):
            check()
    monkeypatch.setenv("CURATOR_EXEC_TRUST_STORAGE", "1")
    assert file.read_trusted() == b"data"


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_another_users_file_is_not_trusted(tmp_path):
    (file := storage.locate(tmp_path / "a")).write(b"data")
    os.chown(file.path, 4321, -1)
    with pytest.raises(SpecError, match="belongs to another user"):
        file.read_trusted()


def test_bad_addresses_are_named_without_their_password():
    for path in (None, " ", 3):
        with pytest.raises(SpecError, match=r"Reader: path=.*use a path or a URL"):
            storage.locate(path, owner="Reader")
    with pytest.raises(SpecError, match=r"^nowhere://host/a cannot be opened"):
        storage.locate("nowhere://me:hunter2@host/a").read()
    assert "hunter2" not in repr(storage.locate("s3://me:hunter2@bucket/a", {"secret": "hunter2"}))
