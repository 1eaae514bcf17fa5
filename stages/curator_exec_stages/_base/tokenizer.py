"""Text to token ids, with either API of the `tokenizers` library: 1.0, or the 0.x that transformers 5 needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Tokenizer:
    """The tokenizer that the contents of a `tokenizer.json` describe, without its padding and truncation.

    Attributes:
        library: The library's own object, for `token_to_id` and `get_vocab`.
    """

    def __init__(self, definition: str, *, threads: int = 1) -> None:
        import tokenizers

        loaded: Any = tokenizers.Tokenizer.from_str(definition)
        self._options: dict[str, None] = {}
        if hasattr(loaded, "compile"):
            tokenizers.set_max_threads(threads)
            self.library, self._options = loaded.compile(), {"padding": None, "truncation": None}
        else:
            loaded.no_padding()
            loaded.no_truncation()
            self.library = loaded

    def encode_batch(self, texts: Iterable[str], *, special_tokens: bool = True) -> list[list[int]]:
        """The ids of each text."""
        # A lone surrogate is legal in JSON, but the library refuses it.
        valid = [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]
        encodings = self.library.encode_batch(valid, add_special_tokens=special_tokens, **self._options)
        return [encoding.ids for encoding in encodings]
