"""Turns text into token ids with either API of `tokenizers`: 1.0, or the 0.x that transformers 5 needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_TEXTS_AT_ONCE = (
    128  # Before 1.0, the library keeps offsets and strings for each token, which outweigh the ids.
)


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
        return [encoding.ids for encoding in self._encodings(texts, special_tokens)]

    def encode_flat(
        self, texts: Sequence[str], *, special_tokens: bool = True
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids of all texts, end to end, and how many each has. With 1.0, no id becomes a Python integer."""
        import numpy as np

        parts, lengths = [np.empty(0, np.int32)], list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            found = self._encodings(texts[start : start + _TEXTS_AT_ONCE], special_tokens)
            each = [np.from_dlpack(e.ids_dlpack) for e in found] if self._options else [e.ids for e in found]
            parts.append(np.concatenate(each, dtype=np.int32, casting="unsafe"))
            lengths += map(len, each)
        return np.concatenate(parts), np.array(lengths, np.int64)

    def _encodings(self, texts: Iterable[str], special_tokens: bool) -> Any:
        listed = list(texts)
        try:
            return self.library.encode_batch(listed, add_special_tokens=special_tokens, **self._options)
        except (TypeError, UnicodeError):  # A lone surrogate is legal in JSON, but the library refuses it.
            valid = [text.encode(errors="replace").decode() for text in listed]
            return self.library.encode_batch(valid, add_special_tokens=special_tokens, **self._options)
