"""The encoding of a text file."""

from __future__ import annotations

from curator_exec.toolkit import checks

# The encodings that a file's first bytes prove. Bytes cannot tell one 8-bit encoding from another.
_PROVABLE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
MARK_BYTES = 4  # The longest byte-order mark.


def encoding_of(start: bytes, otherwise: str) -> str:
    """The encoding that the first bytes of a file prove, if they prove one."""
    import chardet

    found = chardet.detect(
        start, include_encodings=_PROVABLE, no_match_encoding=None, empty_input_encoding="utf-8-sig"
    )
    return (found["encoding"] or otherwise).lower()


def wrong_encoding(encoding: str) -> str:
    """What to say about bytes that are not in `encoding`."""
    return (
        f"the text is not {encoding}: set encoding to the one that the file was saved in, such as "
        '"cp1252" for Windows in Western Europe and the Americas'
    )


def _is_codec(name: str) -> bool:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        return False
    return True


ENCODING = checks.Rule(_is_codec, 'a codec\'s name, such as "utf-8" or "cp1252"')
