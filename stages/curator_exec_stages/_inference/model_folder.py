"""A model in the Hugging Face layout: fetching its files, and reading its settings."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from curator_exec.toolkit import checks
from curator_exec_stages._base.weights import HubFile

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_NO_LIMIT = 10**6  # transformers writes a huge `model_max_length` when it knows none.
_USUAL_LIMIT = 512
# These number their positions from just after the padding token's id, and so have fewer to give.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


def name_or_folder(model: str | os.PathLike[str]) -> str:
    """`model` if it reads as "owner/model", and otherwise the absolute path of the folder."""
    if isinstance(model, str) and _HUB_NAME.fullmatch(model):
        return model
    return os.path.abspath(os.path.expanduser(model))


def model_problems(model: Any, revision: object) -> Iterator[str]:
    """What is wrong with a stage's `model` and `revision`."""
    if not checks.PATH.test(model):
        yield f'model={model!r}: use "owner/model" or the path of a folder'
    elif revision is not None and os.path.isabs(folder := name_or_folder(model)):
        yield f"revision={revision!r}: the folder {folder} has no revisions"
    yield from checks.problems({"revision": revision}, {"revision": checks.optional(checks.TEXT)})


def fetch_files(model: str, revision: str | None, patterns: list[str]) -> None:
    """Download the model's files that match `patterns` into this node's cache. A folder needs nothing."""
    if os.path.isabs(model):
        return
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, revision=revision, allow_patterns=patterns)
    except Exception as error:  # The hub's client has no common base for its errors.
        raise OSError(
            f'cannot fetch the model {model!r}. Check the name and the network; a folder is written "./{model}". '
            f"The hub said: {error}"
        ) from error


class ModelFolder:
    """The files of a model that is on this node. It never uses the network."""

    def __init__(self, model: str, revision: str | None) -> None:
        local = os.path.isabs(model)
        self.path = Path(model) if local else HubFile(model, "config.json", revision).locate().parent
        if not (self.path / "config.json").is_file():
            raise FileNotFoundError(
                f'{self.path / "config.json"} is missing: use "owner/model", or a folder that every node has'
            )
        self.config = self._json("config.json")
        self._tokenizer_config = self._json("tokenizer_config.json")

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has."""
        return next((path for name in names if (path := self.path / name).is_file()), None)

    @property
    def token_limit(self) -> int:
        """How many tokens the model takes."""
        positions = self.config.get("max_position_embeddings") or self.config.get("n_positions")
        if positions and self.config.get("model_type") in _OFFSET_POSITIONS:
            positions -= self.config.get("pad_token_id", 1) + 1
        limits = (positions, self._tokenizer_config.get("model_max_length"))
        return min((int(n) for n in limits if n and 0 < n < _NO_LIMIT), default=_USUAL_LIMIT)

    @property
    def pad_id(self) -> int | None:
        """The token that can follow a text without changing its result, if there is one."""
        return (
            None if self._tokenizer_config.get("padding_side") == "left" else self.config.get("pad_token_id")
        )

    def _json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return dict(json.loads(path.read_bytes())) if path else {}
