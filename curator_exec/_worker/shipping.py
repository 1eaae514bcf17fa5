"""Carries the user's own modules, which are installed nowhere, to workers on other machines."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from curator_exec import storage
from curator_exec._util.installation import OUR_PACKAGES, installed_folders
from curator_exec._worker.codec import forget_classes

_MOST_BYTES = 16 * 2**20
_MOST_FILES = 2000


@attrs.frozen
class LocalCode:
    """The driver's working directory, and Python sources by import root and relative path."""

    cwd: str
    roots: Mapping[str, Mapping[str, bytes]]

    @classmethod
    def gather(cls) -> LocalCode:
        """Modules imported from outside the installation, then those beside the script, up to a limit."""
        roots: dict[str, dict[str, bytes]] = {}
        room, seen = _MOST_BYTES, 0
        for root, path in _candidates():
            files, relative = roots.setdefault(str(root), {}), str(path.relative_to(root))
            if relative in files:
                continue
            if (seen := seen + 1) > _MOST_FILES:
                break
            with contextlib.suppress(OSError):
                if path.stat().st_size <= room:
                    files[relative] = path.read_bytes()
                    room -= len(files[relative])
        return cls(os.getcwd(), roots)

    def install(self, folder: str) -> None:
        """Make the modules importable: in place if this machine has the same files, or else in `folder`."""
        forget_classes()  # This process may have served an earlier run.
        with contextlib.suppress(OSError):
            os.chdir(self.cwd)
        for number, (root, files) in reversed(list(enumerate(self.roots.items()))):
            if not all(_holds(Path(root, name), source) for name, source in files.items()):
                root = os.path.join(folder, f"code{number}")
                for name, source in files.items():
                    _write(Path(root, name), source)
            if root not in sys.path:
                sys.path.insert(0, root)


def _holds(path: Path, source: bytes) -> bool:
    try:
        return path.read_bytes() == source
    except OSError:
        return False


def _write(path: Path, source: bytes) -> None:
    storage.locate(path).write(source)  # In one step, since the node's other workers write it too.


def _candidates() -> Iterator[tuple[Path, Path]]:
    prefixes = installed_folders()
    entries = {Path(os.path.abspath(p)) for p in sys.path if not os.path.join(p, "").startswith(prefixes)}
    tops: dict[Path, Path] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(prefixes):
            continue
        path, parts = Path(os.path.abspath(file)), name.split(".")
        depth = len(parts) - (path.name != "__init__.py")
        if parts[0] in OUR_PACKAGES or depth >= len(path.parents):
            continue
        root = path.parents[depth]
        if name == "__main__":
            tops |= dict.fromkeys(sorted([*root.glob("*.py"), *root.glob("*/__init__.py")]), root)
        elif root in entries or path.relative_to(root).parts[0] in (parts[0], f"{parts[0]}.py"):
            yield root, path
            tops[root / parts[0] / "__init__.py"] = root
            if len(parts) == 1:  # A stage may import its module's neighbours only when it is called.
                tops |= dict.fromkeys(sorted(root.glob("*.py")), root)
    for top, root in tops.items():
        if top.name != "__init__.py":
            yield root, top
        elif top.exists() and top.parent.name not in OUR_PACKAGES:
            yield from ((root, path) for path in top.parent.rglob("*.py"))
