"""Reads the source of a user's modules that a function imports when it is called, as they may not be loaded yet."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path

from curator_exec._util.installation import OUR_PACKAGES, installed_folders


def imported_sources(modules: Iterable[str]) -> Iterator[tuple[str, Path, ast.Module]]:
    """The name, file and syntax tree of each of the user's modules that importing `modules` would run."""
    pending, seen = list(modules), set[str]()
    while pending:
        if not (name := pending.pop()) or name in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):  # The stage will report it.
            if path := _source_file(name):
                tree = ast.parse(path.read_bytes())
                yield name, path, tree
                pending += _imports_in(tree, name if path.name == "__init__.py" else parent)


def absolute_names(module: str, level: int, members: Iterable[str], package: str) -> list[str]:
    """The modules that `from MODULE import MEMBERS`, with `level` leading dots, may stand for."""
    with contextlib.suppress(ImportError):
        name = importlib.util.resolve_name("." * level + module, package)
        return [name, *(f"{name}.{member}" for member in members)]
    return []


def _imports_in(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from absolute_names(node.module or "", node.level, (a.name for a in node.names), package)


def _source_file(name: str) -> Path | None:
    package, *inner = name.split(".")
    if package in OUR_PACKAGES or not (spec := importlib.util.find_spec(package)):
        return None
    if inner:
        stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
        files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    else:
        files = [Path(spec.origin)] if spec.has_location and spec.origin else []
    return next((f for f in files if f.is_file() and not str(f).startswith(installed_folders())), None)
