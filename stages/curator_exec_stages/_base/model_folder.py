"""Finds a model in the Hugging Face layout, on the hub or in a folder. Every stage that takes one uses this."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from curator_exec import PathUse
from curator_exec.toolkit import checks

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def name_or_folder(model: str | os.PathLike[str]) -> str:
    """`model` if it reads as a name on the hub and is no folder here. Otherwise the absolute path of the folder."""
    if isinstance(model, str) and _HUB_NAME.fullmatch(model) and not os.path.isdir(model):
        return model
    return os.path.abspath(os.path.expanduser(model))


def model_problems(model: Any, revision: object) -> Iterator[str]:
    """What is wrong with a stage's `model` and `revision`."""
    if not checks.PATH.test(model):
        yield f'model={model!r}: use "owner/model" or the path of a folder'
    elif revision is not None and os.path.isabs(folder := name_or_folder(model)):
        yield f"revision={revision!r}: the folder {folder} has no revisions"
    yield from checks.problems({"revision": revision}, {"revision": checks.optional(checks.TEXT)})


class ModelFolder:
    """A model's files. Only `pin` and `fetch` use the network; the rest reads what is on this node.

    Attributes:
        name: The name on the hub, or the folder's absolute path.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = name_or_folder(model), revision
        self._is_local = os.path.isabs(self.name)
        self._asked, self._nonce = False, os.urandom(4).hex()

    def pin(self) -> None:
        """On the driver: fix the commit, so that every node gets the same one."""
        if self._is_local or self._is_pinned or self._asked:
            return
        from huggingface_hub import hf_hub_download

        self._asked = True
        for name in ("config.json", "tokenizer.json"):  # A file's place in the cache names its commit.
            with contextlib.suppress(Exception):  # The nodes may reach a hub that the driver cannot.
                self._revision = Path(hf_hub_download(self.name, name, revision=self._revision)).parent.name
                return

    def params(self) -> dict[str, str]:
        """What a stage adds to its own `params`, so that work is reused only for the same model."""
        self.pin()
        if self.is_here:
            return {}
        unknown = f"unknown: give the driver the model's folder, or pass a commit as revision ({self._nonce})"
        return {"model version": str(self._revision) if self._is_pinned else unknown}

    def declared_paths(self) -> Iterator[PathUse]:
        """What a stage adds to its own `declared_paths`."""
        if self.is_here:
            yield PathUse(self.name, "input", argument="model")

    @property
    def is_here(self) -> bool:
        """Whether the model is a folder that this machine has. The driver need not have it."""
        return self._is_local and os.path.isdir(self.name)

    def fetch(self, *patterns: str) -> None:
        """Download the files that match `patterns` into this node's cache. A folder needs nothing."""
        if self._is_local or (self._is_pinned and all(map(self._locate, patterns))):
            return
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(self.name, revision=self._revision, allow_patterns=list(patterns))
        except Exception as error:  # The hub's client has no common base for its errors.
            raise OSError(
                f"cannot fetch the model {self.name!r}. Check the name and the network, or pass the path of a "
                f"folder that holds the model. The hub said: {error}"
            ) from error

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has."""
        return next(filter(None, map(self._locate, names)), None)

    def file(self, name: str) -> Path:
        """A file that the model must have."""
        if found := self._locate(name):
            return found
        if self._is_local:
            raise FileNotFoundError(
                f'{Path(self.name, name)} is missing: use "owner/model", or a whole folder that every node has'
            )
        raise FileNotFoundError(f"the model {self.name} has no {name}, or this node's cache lacks it")

    def json(self, name: str) -> Any:
        """The value in a JSON file, or an empty dictionary if the model has no such file."""
        path = self._locate(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None

    def _locate(self, name: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, name, revision=self._revision)
        return Path(cached) if isinstance(cached, str) else None

    @property
    def _is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self._revision or ""))
