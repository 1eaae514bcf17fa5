"""Turns what a user wrote into a `Location`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from curator_exec._model.errors import SpecError
from curator_exec.storage._disk import OnDisk
from curator_exec.storage._location import Location, kind_of
from curator_exec.storage._store import InStore  # noqa: F401  # For `kind_of` to find.


def locate(
    path: object, options: object = None, *, private: bool = False, owner: str = "storage"
) -> Location:
    """The location of a path or an fsspec URL. A relative path is meant from the folder that is current now.

    Args:
        options: Passed to fsspec for a URL.
        private: What is made at or below this location is for its owner alone.
        owner: What the path was given to, for errors.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise SpecError(f"{owner}: path={path!r}: use a path or a URL")
    if options is not None and not isinstance(options, Mapping):  # The value may hold a secret.
        raise SpecError(f'{owner}: storage_options: use a mapping, such as {{"endpoint_url": ...}}, or None')
    text = text.removeprefix("file://").removeprefix("local://")
    kind = kind_of(text)
    text = os.path.abspath(os.path.expanduser(text)) if kind is OnDisk else text.rstrip("/")
    return kind(text, dict(options or {}), text if private else None)
