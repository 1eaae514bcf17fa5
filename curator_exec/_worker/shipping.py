"""Carries the user's own modules, which are installed nowhere, to workers on other machines."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import re
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import attrs

from curator_exec import storage
from curator_exec._util.installation import OUR_PACKAGES, installed_folders
from curator_exec._worker.codec import forget_classes

_MOST_BYTES = 16 * 2**20
_MOST_FILES = 2000
_MOST_LOOKS = 20_000  # At the names in one package, as a folder of data may be named like one.
_IMPORTS = re.compile(rb"""\bfrom +(\w+)[\w.]* +import\b|\bimport +([\w., ]+)|import_module\(f?["'](\w+)""")


@attrs.frozen
class LocalCode:
    """What a worker needs in order to run the driver's copy of the user's code.

    Attributes:
        cwd: The driver's working directory.
        roots: Python sources by import root and relative path, in the order of the search path.
        marks: For each root, what shows that a worker has that very folder, and not a copy of it.
    """

    cwd: str
    roots: Mapping[str, Mapping[str, bytes]] = attrs.field(factory=dict)
    marks: Mapping[str, set[object]] = attrs.field(factory=dict)

    @classmethod
    def gather(cls) -> LocalCode:
        """The modules imported from outside the installation, then their neighbours, up to a limit."""
        sources, imported = _Sources(), list(_imported())
        sources.add(imported)
        sources.add(_neighbours(imported))
        roots = sources.roots
        return cls(os.getcwd(), roots, {root: _marks(root, files) for root, files in roots.items()})

    def install(self, folder: str) -> None:
        """Make the modules importable: in place if this machine has the same files, or else in `folder`."""
        forget_classes()  # This process may have served an earlier run.
        with contextlib.suppress(OSError):
            os.chdir(self.cwd)
        copies = {}
        for number, (root, files) in reversed(list(enumerate(self.roots.items()))):
            # Ray names its copies of a job's folder after their content.
            if not (_marks(root, files) & self.marks[root] or "/_ray_pkg_" in root):
                copies[root] = files
            if not all(_holds(Path(root, name), source) for name, source in files.items()):
                root = os.path.join(folder, f"code{number}")
                for name, source in files.items():
                    storage.locate(Path(root, name)).write(source)  # Other workers write it too.
            if files and root not in sys.path:
                sys.path.insert(0, root)
        sys.meta_path[:] = (finder for finder in sys.meta_path if not isinstance(finder, _StaleCodeGuard))
        if copies:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _StaleCodeGuard(copies, folder))


@attrs.frozen
class _StaleCodeGuard:
    """Refuses a module from a node's own copy of a root, unless it is known to equal the driver's."""

    copies: Mapping[str, Mapping[str, bytes]]
    shipped_to: str

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if not (spec and _is_users(name, spec.origin)) or str(spec.origin).startswith(self.shipped_to):
            return spec
        root, file = _located(name, str(spec.origin))
        if (files := self.copies.get(str(root))) is None:
            return spec
        if not _holds(file, files.get(str(file.relative_to(root)))):
            raise ImportError(
                f"{file} on {socket.gethostname()} is not known to be the driver's copy of {name!r}. Import "
                "that module on the driver before the run, so that it is sent along, or install it on every node",
                name=name,
            )
        return spec


class _Sources:
    """The files that have been gathered, and the room that is left."""

    def __init__(self) -> None:
        entries = (os.path.abspath(entry) for entry in sys.path)
        self.roots: dict[str, dict[str, bytes]] = {
            entry: {} for entry in entries if not os.path.join(entry, "").startswith(installed_folders())
        }
        self._room, self._count = _MOST_BYTES, 0
        self._named = {*sys.stdlib_module_names, *OUR_PACKAGES}

    def add(self, candidates: Iterable[tuple[Path, Path]]) -> None:
        """Take these files, and then the user's modules that they name, which a stage may import only when called."""
        names: set[str] = set()
        for root, path in candidates:
            if self._count >= _MOST_FILES:
                return
            files, relative = self.roots.setdefault(str(root), {}), str(path.relative_to(root))
            with contextlib.suppress(OSError):
                if relative not in files and path.stat().st_size <= self._room:
                    files[relative] = source = path.read_bytes()
                    self._room, self._count = self._room - len(source), self._count + 1
                    listed = b",".join(itertools.chain.from_iterable(_IMPORTS.findall(source)))
                    names.update(re.findall(r"(?:^|,) *(\w+)", listed.decode()))
        if names := names - self._named:
            self._named |= names
            self.add(file for name in sorted(names) for file in _files_of(name))


def _is_users(name: str, file: object) -> bool:
    is_source = isinstance(file, str) and file.endswith(".py") and not file.startswith(installed_folders())
    return is_source and name.partition(".")[0] not in OUR_PACKAGES


def _located(name: str, file: str) -> tuple[Path, Path]:
    """The folder from which a module of this name is imported, and its file."""
    path = Path(os.path.abspath(file))
    depth = name.count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)], path


def _imported() -> Iterator[tuple[Path, Path]]:
    entries = {Path(os.path.abspath(entry)) for entry in sys.path}
    for name, module in list(sys.modules.items()):
        if _is_users(name, file := getattr(module, "__dict__", {}).get("__file__")):
            root, path = _located(name, str(file))
            top = path.relative_to(root).parts[0].removesuffix(".py")
            if name == "__main__" or root in entries or top == name.partition(".")[0]:
                yield root, path


def _neighbours(imported: Sequence[tuple[Path, Path]]) -> Iterator[tuple[Path, Path]]:
    """The rest of each imported package, the modules beside a module, and the packages beside the script."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    home = [Path(os.path.abspath(main)).parent] if _is_users("__main__", main) and main else []
    if not main and {"", os.getcwd()} & set(sys.path):  # As in a notebook.
        home = [Path.cwd()]
    for root in dict.fromkeys([*home, *(root for root, path in imported if path.parent == root)]):
        yield from ((root, path) for path in sorted(root.glob("*.py")))
    packages = [root / path.relative_to(root).parts[0] for root, path in imported if path.parent != root]
    packages += (path.parent for root in home for path in sorted(root.glob("*/__init__.py")))
    for package in dict.fromkeys(packages):
        yield from _package(package)


def _files_of(name: str) -> Iterator[tuple[Path, Path]]:
    """The files of a top-level module or package, if it is the user's. It is not imported."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations:
        for folder in spec.submodule_search_locations:
            yield from _package(Path(os.path.abspath(folder)))
    elif spec and _is_users(name, spec.origin):
        yield _located(name, str(spec.origin))


def _package(top: Path) -> Iterator[tuple[Path, Path]]:
    if top.name in OUR_PACKAGES or os.path.join(top, "").startswith(installed_folders()):
        return
    folders, looks = [top], _MOST_LOOKS
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, looks):
                looks -= 1
                if entry.name.endswith(".py"):
                    yield top.parent, Path(entry.path)
                elif entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir():
                    folders.append(Path(entry.path))


def _marks(root: str, files: Iterable[str]) -> set[object]:
    """Two machines that have a mark in common have the same folder. No copy keeps a file's inode and change time."""
    marks: set[object] = set()
    for name in ("", *itertools.islice(files, 1)):
        with contextlib.suppress(OSError):
            found = os.stat(os.path.join(root, name))
            marks |= {(name, found.st_ino, found.st_ctime_ns), (name, found.st_ino, socket.gethostname())}
    return marks


def _holds(path: Path, source: bytes | None) -> bool:
    try:
        return path.read_bytes() == source
    except OSError:
        return False
