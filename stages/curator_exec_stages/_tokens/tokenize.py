"""Tokenize."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from curator_exec import PathUse, RunInfo, SpecError, WorkerInfo, count
from curator_exec.toolkit import checks
from curator_exec_stages._base.model_folder import ModelFolder
from curator_exec_stages._base.storage import PathLike
from curator_exec_stages._base.text_stage import TextStage
from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._extras import require
from curator_exec_stages._tokens import special, vocabularies
from curator_exec_stages._tokens.vocabularies import Vocabulary

_FILE = "tokenizer.json"
_TEXTS_AT_ONCE = 64  # The library keeps offsets and strings for each token, which take far more than the ids.


@dataclasses.dataclass(eq=False)
class Tokenize(TextStage):
    """Adds each text's token ids as a list. A row without text gets null.

    The driver reads the tokenizer and sends it to the workers, so no other node needs the file or the hub.

    Attributes:
        tokenizer: A `tokenizer.json`, a folder that holds one, or a model's name on the Hugging Face hub.
        output_field: The field for the ids.
        add_special_tokens: Whether to add what the tokenizer's own template puts around a text.
        eos_token: A token, such as "<|endoftext|>", to end each document that does not end with it already.
            By default, a `TokenWriter` in the same pipeline adds the tokenizer's own end token. False adds none.
        split_special_tokens: Whether a special token that a text spells out is ordinary text. Use False for texts
            to which you have applied a chat template.
        revision: The branch, tag or commit on the hub.
    """

    tokenizer: PathLike
    output_field: str = "tokens"
    _: dataclasses.KW_ONLY
    add_special_tokens: bool = True
    eos_token: str | Literal[False] | None = None
    split_special_tokens: bool = True
    revision: str | None = None
    _results_version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._definition = self._file = ""
        self._vocabulary = Vocabulary(0)
        self._eos_id: int | None = None

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._output_problems("output_field")
        yield from checks.attribute_problems(
            self,
            tokenizer=checks.Rule(checks.PATH.test, f"the path of a {_FILE}, or a name on the hub"),
            add_special_tokens=checks.FLAG,
            eos_token=checks.optional(
                checks.Rule(lambda v: v is False or (isinstance(v, str) and v), "a token's text, False")
            ),
            split_special_tokens=checks.FLAG,
            revision=checks.optional(checks.TEXT),
        )

    def outputs(self) -> Sequence[str]:
        return (self.output_field,)

    def declared_paths(self) -> Iterator[PathUse]:
        if self._file:
            yield PathUse(self._file, "input", argument="tokenizer")

    def params(self) -> Mapping[str, Any]:
        # What is in the file decides the ids, wherever it came from.
        if not self._definition:
            self.preflight()
        own = {name: value for name, value in super().params().items() if name != "revision"}
        digest = hashlib.sha256(self._definition.encode()).hexdigest()[:16]
        return {**own, "tokenizer": f"SHA-256 {digest}", "the end token": self._vocabulary.end_id}

    def preflight(self) -> None:
        require(self, "inference", "tokenizers")
        path, settings = self._locate()
        try:
            definition = path.read_text("utf-8-sig")
            tokenizer = Tokenizer(definition)
        except Exception as error:  # The library raises Exception itself.
            raise SpecError(f"{type(self).__name__}: {path} cannot be read as a {_FILE}: {error}") from None
        vocabulary = tokenizer.library.get_vocab()
        if self.eos_token and self.eos_token not in vocabulary:
            raise SpecError(
                f"{type(self).__name__}: eos_token={self.eos_token!r}: use a token of the vocabulary in {path}"
            )
        self._definition, self._file, self._eos_id = (
            definition,
            os.path.abspath(path),
            vocabulary.get(self.eos_token),
        )
        self._vocabulary = Vocabulary(max(vocabulary.values(), default=0) + 1)
        if self.eos_token is None:
            end_id = special.end_token_id(tokenizer, settings)
            candidates = special.special_tokens(json.loads(definition)) if end_id is None else []
            self._vocabulary = Vocabulary(self._vocabulary.size, end_id, tuple(candidates))

    def _locate(self) -> tuple[Path, Callable[[str], Any]]:
        """The tokenizer's file, and a function that reads the model's other JSON files."""
        name = os.fspath(self.tokenizer)
        path = Path(name).expanduser()
        if not path.is_dir() and (
            path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~"))
        ):
            return path, ModelFolder(path.parent).json if path.name == _FILE else lambda file: {}
        folder = ModelFolder(self.tokenizer, self.revision)
        if not folder.is_here:
            require(self, "inference", "huggingface_hub")
        folder.fetch(_FILE, *special.SETTINGS_FILES)
        return path / _FILE if folder.is_here else folder.file(_FILE), folder.json

    def before_run(self, run: RunInfo) -> None:
        vocabularies.announce(run, self.output_field, self._vocabulary)

    def setup(self, worker: WorkerInfo) -> None:
        definition = (
            special.without_spellings(self._definition) if self.split_special_tokens else self._definition
        )
        self._tokenizer = Tokenizer(definition, threads=max(int(self.resources.cpus), 1))

    def process(self, task: DocumentBatch) -> DocumentBatch:
        texts = {row: text for row, text in enumerate(self._texts(task)) if text is not None}
        rows = list(texts)
        tokens: list[list[int] | None] = [None] * len(task)
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            chunk = rows[start : start + _TEXTS_AT_ONCE]
            encoded = self._tokenizer.encode_batch(
                [texts[row] for row in chunk], special_tokens=self.add_special_tokens
            )
            for row, ids in zip(chunk, encoded, strict=True):
                if self._eos_id is not None and ids[-1:] != [self._eos_id]:
                    ids = [*ids, self._eos_id]
                tokens[row] = ids
        count("tokens", sum(map(len, filter(None, tokens))))
        return task.with_column(self.output_field, tokens)
