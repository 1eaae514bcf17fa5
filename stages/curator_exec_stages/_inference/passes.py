"""Takes texts through a model in passes: cut to its limit, padded where that is harmless, and within its memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from curator_exec import count
from curator_exec_stages._base.devices import is_out_of_memory
from curator_exec_stages._base.model_folder import ModelFolder
from curator_exec_stages._base.text_stage import NO_TEXT
from curator_exec_stages._base.tokenizer import Tokenizer
from curator_exec_stages._documents import jsontext
from curator_exec_stages._inference.encoders import Floats, Forward

_CHARACTERS_PER_TOKEN = 16  # So much text nearly always holds more tokens than are wanted.
_SPARE_TOKENS = 64  # Cutting a text can change the few tokens next to the cut.
_NO_LIMIT = 10**6  # transformers writes a huge `model_max_length` when it knows none.
# These number their positions from just after the padding token's id, and so have fewer to give.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
_SAMPLE, _SAMPLE_PADDING, _ROUNDING = "a b c the end", 8, 2e-3


def token_limit(model: ModelFolder) -> int | None:
    """How many tokens the model takes, if its files say."""
    config = model.json("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= config.get("pad_token_id", 1) + 1
    limits = (positions, model.json("tokenizer_config.json").get("model_max_length"))
    return min((int(n) for n in limits if n and 0 < n < _NO_LIMIT), default=None)


class CuttingTokenizer:
    """A model's tokenizer, which cuts a long text on the side that the model's files name."""

    def __init__(self, model: ModelFolder, definition: str, max_tokens: int) -> None:
        self._tokenizer, self.max_tokens = Tokenizer(definition), max_tokens
        saved = jsontext.decode(bytes(jsontext.split(definition.encode()).get("truncation", b"null"))) or {}
        side = model.json("tokenizer_config.json").get("truncation_side", saved.get("direction", "right"))
        self._keeps_end = side.lower() == "left"
        # The special tokens around a text are those that an empty text shares with any other.
        empty, other = self._tokenizer.encode_batch(["", "a"])
        self._opening = next((n for n, token in enumerate(empty) if token != other[n]), len(empty))
        self.closing = len(empty) - self._opening

    def encode(self, text: str) -> tuple[list[int], bool]:
        """At most `max_tokens` ids, special tokens included, and whether the text was cut to fit."""
        enough = self.max_tokens + _SPARE_TOKENS
        size = enough * _CHARACTERS_PER_TOKEN
        (ids,) = self._tokenizer.encode_batch([text[-size:] if self._keeps_end else text[:size]])
        if len(ids) < enough and size < len(text):
            (ids,) = self._tokenizer.encode_batch([text])
        if (excess := len(ids) - self.max_tokens) <= 0:
            return ids, False
        cut = self._opening if self._keeps_end else self.max_tokens - self.closing
        return ids[:cut] + ids[cut + excess :], True


class Passes:
    """Runs texts of like length together. A pass holds at most `texts` texts, and `tokens` tokens with its padding.

    A model's files often do not say on which side it expects padding, and some models take none. So a sample is run
    with and without padding, and texts are padded only on a side where that left the result the same. If there is no
    such side, only texts of equal length share a pass.
    """

    def __init__(
        self,
        forward: Forward,
        tokenizer: CuttingTokenizer,
        pad_id: int | None,
        *,
        texts: float = math.inf,
        tokens: float = math.inf,
    ) -> None:
        self._forward, self._tokenizer, self._pad_id = forward, tokenizer, pad_id
        self._most_texts, self._most_tokens = texts, tokens
        self._side = None if pad_id is None else self._harmless_side()

    def run(self, texts: Sequence[str | None], locate: Callable[[int], str]) -> Iterator[tuple[int, Floats]]:
        """The position of each text that is not blank, and the model's output for it, without its padding."""
        tokens: dict[int, list[int]] = {}
        for row, text in enumerate(texts):
            ids, was_cut = self._tokenizer.encode(text) if text and not text.isspace() else ([], False)
            if ids:
                tokens[row] = ids
            if was_cut:
                count("truncated")
        count(NO_TEXT, len(texts) - len(tokens))
        waiting = sorted(tokens, key=lambda row: len(tokens[row]))
        lengths, start = [len(tokens[row]) for row in waiting], 0
        while start < len(waiting):
            stop = self._end_of_pass(lengths, start)
            rows, width = waiting[start:stop], lengths[stop - 1]
            try:
                outputs = self._outputs([tokens[row] for row in rows], width, self._side)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(rows) == 1:
                    raise MemoryError(
                        f"{locate(rows[0])}: the model ran out of memory on this text alone, which has {width:,} "
                        "tokens: lower max_tokens, or give each worker more memory"
                    ) from error
                count("out_of_memory")
                self._most_tokens = len(rows) * width // 2  # For all later passes too.
            else:
                yield from zip(rows, outputs, strict=True)
                start = stop

    def _end_of_pass(self, lengths: list[int], start: int) -> int:
        for at in range(start + 1, len(lengths)):
            size, length = at - start + 1, lengths[at]
            too_large = size > self._most_texts or size * length > self._most_tokens
            if too_large or (self._side is None and length != lengths[start]):
                return at
        return len(lengths)

    def _outputs(self, texts: list[list[int]], width: int, side: str | None) -> list[Floats]:
        places = np.arange(width)[::-1] if side == "left" else np.arange(width)
        mask = places < np.array([len(text) for text in texts])[:, None]
        ids = np.full(mask.shape, self._pad_id or 0, np.int64)
        ids[mask] = np.concatenate(texts)
        outputs = self._forward(ids, mask.astype(np.int64))
        if outputs.shape[:-1] == ids.shape:  # A vector for each token.
            return [states[kept] for states, kept in zip(outputs, mask, strict=True)]
        return list(outputs)

    def _harmless_side(self) -> str | None:
        sample, _ = self._tokenizer.encode(_SAMPLE)
        width = min(len(sample) + _SAMPLE_PADDING, self._tokenizer.max_tokens)
        if width == len(sample):
            sample = sample[:1] + sample[2:]
        # An unknown word may have the padding's id, and would hide a difference.
        sample = [int(not token) if token == self._pad_id else token for token in sample]
        (plain,) = self._outputs([sample], len(sample), None)
        for side in ("right", "left"):
            (padded,) = self._outputs([sample], width, side)
            if np.abs(padded - plain).max() <= _ROUNDING * np.abs(plain).max():
                return side
        return None
