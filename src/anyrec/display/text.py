"""Values as short texts that are safe to print."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np

from anyrec.codecs.recordings import file_in, recording_type
from anyrec.keys import printable

SUMMARY_LENGTH = 80

# Also what overrides the direction of the text around it. Joiners and wide spaces are part of many scripts.
_CONTROL_CODES = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPES = re.compile(r"\\(?:x[0-9a-f]{2}|u20[26][0-9a-f]|[tnr])")


def escaped(value: object) -> str:
    """Return a value's text with its control codes, line breaks included, written as escapes."""
    return _CONTROL_CODES.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def unescaped(text: str) -> str:
    """Return the key that was shown as this text. A byte that is no UTF-8 becomes its surrogate."""

    def character(found: re.Match[str]) -> str:
        plain = found[0].encode().decode("unicode_escape")
        if found[0].startswith("\\x") and not plain.isascii():
            return plain.encode("latin-1").decode(errors="surrogateescape")
        return plain

    return _ESCAPES.sub(character, text)


def spellings(text: str) -> list[str]:
    """Return the text, and the same with its accents composed and decomposed."""
    return list(dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)]))


def folded(text: str) -> str:
    """Return what a search compares, in which neither case nor the storage of accents counts."""
    return normalize("NFC", normalize("NFD", text).casefold())


def shown(value: object, max_length: int = 200) -> str:
    """Return any value as a short text that has no control codes but line breaks."""
    if isinstance(value, bytes):
        value = printable(value)
    text = str(value)
    if len(text) > max_length:
        text = f"{text[: max_length - 1]}…"
    return "\n".join(map(escaped, text.split("\n")))


def summary(value: Any) -> str:
    """Describe a value in a few words."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    _, media_type = recording_type(value)
    if media_type:
        return f"{len(file_in(value)):,} bytes of {media_type}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, dict | list | tuple | set):
        return f"{type(value).__name__} of {len(value)}"
    if isinstance(value, np.generic):
        return shown(value, SUMMARY_LENGTH)
    return shown(repr(value), SUMMARY_LENGTH)
