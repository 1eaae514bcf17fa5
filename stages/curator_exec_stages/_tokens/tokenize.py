"""The stage that adds the token ids of a text or a conversation."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from curator_exec import PathUse, RunInfo, SpecError, WorkerInfo, claim_output, count
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import FIELD
from curator_exec_stages._base.model_folder import ModelFolder
from curator_exec_stages._base.storage import PathLike
from curator_exec_stages._base.text_stage import TextStage, checked_batch, each_text
from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents import DocumentBatch, jsontext
from curator_exec_stages._extras import require
from curator_exec_stages._tokens import special, vocabularies

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from curator_exec_stages._tokens.chat_template import ChatTemplate

# Which rows have tokens, how many each of those has, and their ids end to end, followed by their masks if they have any.
_Encoded = tuple[list[bool], Any, list["NDArray[Any]"]]
_FILE = "tokenizer.json"
_TEMPLATE_FILE = "chat_template.jinja"
_ENDINGS = {True: "ids with end tokens", False: "ids without end tokens"}
_CHAT_OPTIONS = ("messages_field", "mask_field", "tools_field", "chat_template", "template_variables")


@dataclasses.dataclass(eq=False)
class Tokenize(TextStage):
    """Adds the token ids of each row's text or conversation, as a list of 32-bit integers. A row without one gets null.

    The driver reads the tokenizer and sends it to the workers, so no other node needs the file or the hub. Nothing is
    padded or truncated, and a lone surrogate is read as `?`.

    Ids follow `tokenizer.json`. For some models, `AutoTokenizer` in transformers 5 replaces parts of that file, and
    then gives other ids.

    Args:
        tokenizer: A `tokenizer.json`, a folder that holds one, or a model's name on the Hugging Face hub.
        output_field: The field for the ids.
        add_special_tokens: Whether to add what the tokenizer puts around a text. A conversation gets only what
            its template adds.
        eos_token: A token, such as "<|endoftext|>", to end each document that does not end with it already.
            By default, texts get the tokenizer's own end token if a `TokenWriter` follows in the pipeline.
            False adds none.
        split_special_tokens: Whether a special token that a text or a message spells out is ordinary text. Use False
            for texts to which you have applied a chat template yourself.
        revision: The branch, tag or commit on the hub.
        messages_field: The field that holds a conversation: a list of objects with `role` and `content`. It is used
            in the place of `text_field`, and gives the ids of `apply_chat_template` in transformers.
        mask_field: For a conversation, the field for the loss mask, which is 1 on the assistant's tokens. These are
            what the template marks with `{% generation %}`. If it marks nothing, they are each of the assistant's
            turns, without its header and with its closing tokens.
        tools_field: The field in which a row may have the definitions of its tools, as a list or as JSON text.
        chat_template: The Jinja source of a template to use instead of the model's own.
        template_variables: Further values for the template, such as `{"enable_thinking": False}`.
    """

    tokenizer: PathLike
    output_field: str = "tokens"
    _: dataclasses.KW_ONLY
    add_special_tokens: bool = True
    eos_token: str | Literal[False] | None = None
    split_special_tokens: bool = True
    revision: str | None = None
    messages_field: str | None = None
    mask_field: str = "loss_mask"
    tools_field: str = "tools"
    chat_template: str | None = None
    template_variables: Mapping[str, Any] | None = None
    _results_version = 2
    _preload = (__name__, "curator_exec_stages._documents.arrow", "pyarrow.compute")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._definition = self._file = self._template = ""
        self._variables: dict[str, Any] = {}
        self._size = 0
        self._end_id: int | None = None
        self._ends_documents = bool(self.eos_token)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._output_problems("output_field", *["mask_field"] * bool(self.messages_field))
        yield from checks.attribute_problems(
            self,
            tokenizer=checks.Rule(checks.PATH.test, f"the path of a {_FILE}, or a name on the hub"),
            add_special_tokens=checks.FLAG,
            eos_token=checks.optional(
                checks.Rule(lambda v: v is False or (isinstance(v, str) and v), "a token's text, False")
            ),
            split_special_tokens=checks.FLAG,
            revision=checks.optional(checks.TEXT),
            messages_field=checks.optional(FIELD),
            tools_field=FIELD,
            chat_template=checks.optional(
                checks.Rule(lambda v: isinstance(v, str) and "{{" in v, "the text of a Jinja template")
            ),
            template_variables=checks.optional(checks.Rule(lambda v: isinstance(v, Mapping), "a mapping")),
        )
        if self.messages_field is None and (self.chat_template or self.template_variables):
            yield "a chat template applies to conversations: give messages_field too"
        if self.messages_field and self.text_field != TextStage.text_field:
            yield "give text_field or messages_field, not both"

    def inputs(self) -> Sequence[str]:
        return (self.messages_field or self.text_field,)

    def outputs(self) -> Sequence[str]:
        return (self.output_field, self.mask_field) if self.messages_field else (self.output_field,)

    def declared_paths(self) -> Iterator[PathUse]:
        if self._file:
            yield PathUse(self._file, "input", argument="tokenizer")

    def params(self) -> Mapping[str, Any]:
        # What is in the file decides the ids, wherever it came from.
        if not self._definition:
            self.preflight()
        unused = ("revision",) if self.messages_field else ("revision", *_CHAT_OPTIONS)
        own = {name: value for name, value in super().params().items() if name not in unused}
        if self.messages_field:
            own |= {"chat_template": _digest(self._template), "template_variables": self._variables}
        return {**own, "tokenizer": _digest(self._definition), "the end token": self._end_id}

    def preflight(self) -> None:
        require(self, "inference", "tokenizers")
        path, folder = self._locate()
        settings: special.Settings = folder.json if folder else lambda file: {}
        try:
            definition = path.read_text("utf-8-sig")
            tokenizer = Tokenizer(definition)
        except Exception as error:  # The library raises Exception itself.
            raise self._refusal(f"{path} cannot be read as a {_FILE}: {error}") from None
        vocabulary = tokenizer.library.get_vocab()
        if self.eos_token and self.eos_token not in vocabulary:
            raise self._refusal(f"eos_token={self.eos_token!r}: use a token of the vocabulary in {path}")
        self._size, self._end_id = max(vocabulary.values(), default=0) + 1, vocabulary.get(self.eos_token)
        if self.messages_field:
            self._template = self.chat_template or self._template_of(folder)
            self._variables = {**special.named_tokens(settings), **(self.template_variables or {})}
            self._compiled_template()
        elif self.eos_token is None:
            self._end_id = special.end_token_id(tokenizer, settings)
        self._definition, self._file = definition, os.path.abspath(path)

    def _refusal(self, problem: str) -> SpecError:
        return SpecError(f"{type(self).__name__}: {problem}")

    def _locate(self) -> tuple[Path, ModelFolder | None]:
        """The tokenizer's file, and the model that it belongs to."""
        name = os.fspath(self.tokenizer)
        path = Path(name).expanduser()
        if not path.is_dir() and (
            path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~"))
        ):
            return path, ModelFolder(path.parent) if path.name == _FILE else None
        folder = ModelFolder(self.tokenizer, self.revision)
        if not folder.is_here:
            require(self, "inference", "huggingface_hub")
        folder.fetch(_FILE, *special.SETTINGS_FILES, *[_TEMPLATE_FILE] * bool(self.messages_field))
        return path / _FILE if folder.is_here else folder.file(_FILE), folder

    def _template_of(self, folder: ModelFolder | None) -> str:
        if folder and (file := folder.find(_TEMPLATE_FILE)):
            return file.read_text("utf-8-sig")
        stated = folder and folder.json("tokenizer_config.json").get("chat_template")
        if isinstance(stated, list):
            stated = next((named["template"] for named in stated if named["name"] == "default"), None)
        if not stated:
            raise self._refusal(
                f"{os.fspath(self.tokenizer)} has no chat template: use a chat model, or pass chat_template"
            )
        return str(stated)

    def _compiled_template(self) -> ChatTemplate:
        from curator_exec_stages._tokens.chat_template import ChatTemplate

        try:
            return ChatTemplate(self._template, self._variables)
        except Exception as error:  # A template is a program.
            raise self._refusal(f"the chat template fails: {type(error).__name__}: {error}") from None

    def before_run(self, run: RunInfo) -> None:
        mask_field = self.mask_field if self.messages_field else None
        vocabulary = vocabularies.Vocabulary(
            self._size, mask_field, functools.partial(self._end_documents, run)
        )
        vocabularies.announce(run, self.output_field, vocabulary)

    def after_run(self, run: RunInfo) -> None:
        super().after_run(run)
        self._refuse_other_endings(run)

    def _refuse_other_endings(self, run: RunInfo) -> None:
        """A checkpoint keeps this stage's work when only a later writer changes, but that writer decides the ids."""
        if f"\0{_ENDINGS[not self._ends_documents]}" in run.claimed:
            raise self._refusal(
                f"the checkpoint holds {_ENDINGS[not self._ends_documents]}, as a TokenWriter has been added or "
                'removed since. Give an eos_token, or False, and pass on_change="redo"'
            )

    def _end_documents(self, run: RunInfo) -> None:
        self._ends_documents = self._end_id is not None
        self._refuse_other_endings(run)
        if self._ends_documents or self.eos_token is False or self.messages_field:
            return
        if candidates := special.special_tokens(jsontext.decode(self._definition.encode())):
            raise self._refusal(
                "the tokenizer's files do not say which token ends a document, so the documents in a shard would "
                f"run together. Pass an eos_token, such as one of {candidates[:5]}, or eos_token=False"
            )

    def setup(self, worker: WorkerInfo) -> None:
        definition, splits = self._definition, self.split_special_tokens
        if self.messages_field:
            from curator_exec_stages._tokens.chat import ChatEncoder

            self._chat = ChatEncoder(definition, self._compiled_template(), split_special_tokens=splits)
            return
        if splits:
            definition, _ = special.without_spellings(definition)
        self._tokenizer = Tokenizer(definition, threads=max(int(self.resources.cpus), 1))

    def process(self, task: DocumentBatch) -> DocumentBatch:
        import numpy as np

        from curator_exec_stages._documents.arrays import list_array

        present, sizes, (ids, *masks) = (
            self._conversations(task) if self.messages_field else self._plain(task)
        )
        lengths = np.zeros(len(task), np.int64)
        lengths[present] = sizes
        if self._ends_documents:
            ends = lengths.cumsum()
            # An empty text is no document, unless the user has asked for an end token on each.
            lacks = np.array(present, bool) & (bool(self.eos_token) | (lengths > 0))
            lacks[lengths > 0] &= ids[ends[lengths > 0] - 1] != self._end_id
            ids = np.insert(ids, ends[lacks], self._end_id or 0)
            masks = [np.insert(mask, ends[lacks], 0) for mask in masks]
            lengths += lacks
        if self.eos_token is None:
            claim_output("", _ENDINGS[self._ends_documents])
        count("tokens", len(ids))
        for field, items in zip(self.outputs(), (ids, *masks), strict=True):
            task = task.with_column(field, list_array(items, lengths, present))
        return task

    def _plain(self, batch: DocumentBatch) -> _Encoded:
        texts = self._texts(batch)
        given = [text for text in texts if text is not None]
        ids, lengths = self._tokenizer.encode_flat(given, special_tokens=self.add_special_tokens)
        return [text is not None for text in texts], lengths, [ids]

    def _conversations(self, batch: DocumentBatch) -> _Encoded:
        import numpy as np

        (field,) = self.inputs()
        self._check_fields(checked_batch(batch), field)
        pairs = zip(batch.column(field), batch.column(self.tools_field), strict=True)
        rows = [
            None if messages is None or messages == [] else (messages, tools) for messages, tools in pairs
        ]
        encoded = list(filter(None, each_text(lambda row: self._chat.encode(*row), rows, batch, None)))
        ids = np.concatenate([np.empty(0, np.int32), *(ids for ids, _ in encoded)])
        masks = np.concatenate([np.empty(0, np.int8), *(mask for _, mask in encoded)])
        return [row is not None for row in rows], [len(ids) for ids, _ in encoded], [ids, masks]


def _digest(text: str) -> str:
    return f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
