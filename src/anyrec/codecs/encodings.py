"""The one decoder of other tools' values. It infers their layers from a few, and then reads all the same way."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs import protobuf, values
from anyrec.codecs.image_files import file_type
from anyrec.codecs.values import WRAPPERS, Wrapper
from anyrec.errors import DataError, RefusedError, wrap_parse_errors
from anyrec.schema import Picture

MAX_WRAPPERS = 3
IMAGE = "image files"
JSON = "JSON"
NUMBER = "numbers"
TEXT = "text"
BYTES = "bytes"
DATUM = "Datum messages"
ANNOTATED_DATUM = "AnnotatedDatum messages"

_NPZ_START = re.compile(rb"PK\x03\x04.{26}[^/]{1,255}\.npy", re.DOTALL)
_JSON_START = re.compile(rb"\s*[\[{]")
_NUMBER = re.compile(rb"-?(0|[1-9]\d{0,17})(\.\d+(e[-+]?\d+)?)?")  # as Python prints it, so 007 is text
_CONTROL = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f]")
_MARKED = (IMAGE, ".npy", ".npz", "pickle", "torch.save", "arrow")  # no other bytes start like these
SERIALISED = ("pickle", "old-style pickle", "torch.save", "arrow", "msgpack")


def _text(data: bytes) -> str:
    with wrap_parse_errors("the text"):
        return data.decode()


def _number(data: bytes) -> int | float:
    if not _NUMBER.fullmatch(data):
        raise DataError(f"{data[:40]!r} is no number, as the field's other values are; dialect='raw' gives the bytes")
    if b"." in data:
        return float(data)
    return int(data)


_WITHOUT_CODE: dict[str, Callable[[bytes], Any]] = {
    IMAGE: Picture,
    JSON: values.from_json,
    DATUM: protobuf.datum,
    ANNOTATED_DATUM: protobuf.annotated_datum,
    NUMBER: _number,
    TEXT: _text,
    BYTES: bytes,
}
_WITH_PICKLES: dict[str, Callable[[bytes, Sequence[str]], Any]] = {
    ".npy": values.from_npy,
    ".npz": values.from_npz,
    **dict.fromkeys(SERIALISED, values.loads),
}


class Encoding(NamedTuple):
    """What a value is, and the layers around it from the outside in."""

    content: str = BYTES
    wrappers: tuple[Wrapper, ...] = ()

    def __str__(self) -> str:
        return " in ".join([self.content, *(wrapper.name for wrapper in reversed(self.wrappers))])

    @property
    def is_plain(self) -> bool:
        """Whether the bytes bear no mark of any codec."""
        return self.content in (BYTES, TEXT, NUMBER) and not self.wrappers

    def decoder(self, allow: Sequence[str] = ()) -> Callable[[bytes], Any]:
        """Return the function that decodes such values. Image files become a `Picture`."""
        read = _WITHOUT_CODE.get(self.content)
        if read and not self.wrappers:
            return read
        return partial(_decode, self, allow)


def _decode(encoding: Encoding, allow: Sequence[str], data: bytes) -> Any:
    content, wrappers = encoding
    for wrapper in wrappers:
        data = wrapper.unwrap(data)
    if content in _WITHOUT_CODE:
        return _WITHOUT_CODE[content](data)
    return _WITH_PICKLES[content](data, allow)


def infer_encoding(probes: Iterable[bytes]) -> Encoding:
    """Return the encoding of most of these values, so that a damaged one does not change it."""
    found = [encoding_of(probe) for probe in probes if probe]
    if not found:
        return Encoding()
    usual, count = Counter(found).most_common(1)[0]
    if usual.content == NUMBER and Encoding(TEXT) in found:
        return Encoding(TEXT)
    if usual.content in SERIALISED:  # these tell themselves apart
        alike = [other for other in found if other.content in SERIALISED]
        count = len(alike)
        if any(other.wrappers != usual.wrappers for other in alike):
            usual = Encoding(usual.content)
    if 2 * count > len(found):
        return usual
    if 2 * sum(other.content in (TEXT, NUMBER, JSON) and not other.wrappers for other in found) > len(found):
        return Encoding(TEXT)
    return Encoding()


def encoding_of(data: bytes, depth: int = 0) -> Encoding:
    """Return the encoding that one value seems to have."""
    for wrapper in WRAPPERS:
        if depth < MAX_WRAPPERS and wrapper.start.match(data):
            with suppress(DataError):
                inner = encoding_of(wrapper.unwrap(data), depth + 1)
                if wrapper.name != "base64" or not inner.is_plain:  # many a word is valid base64
                    return Encoding(inner.content, (wrapper, *inner.wrappers))
    return Encoding(next(filter(lambda content: _is_valid(content, data), _contents(data)), BYTES))


def _contents(data: bytes) -> Iterator[str]:
    """Yield what the bytes start like."""
    if file_type(data):
        yield IMAGE
    if data.startswith(values.NPY_MAGIC):
        yield ".npy"
    if _NPZ_START.match(data):
        yield ".npz"
    codec = values.codec_of(data)
    if codec in SERIALISED:
        yield codec
    if _JSON_START.match(data):
        yield JSON
    if protobuf.DATUM_START.match(data):
        yield DATUM
    if protobuf.ANNOTATED_DATUM_START.match(data):
        yield ANNOTATED_DATUM
    if _NUMBER.fullmatch(data):
        yield NUMBER
    if not _CONTROL.search(data):
        yield TEXT


def _is_valid(content: str, data: bytes) -> bool:
    if content in _MARKED:
        return True
    try:
        Encoding(content).decoder()(data)
    except RefusedError:
        return True
    except DataError:
        return False
    return True


def stored_bytes(value: Any) -> bytes | None:
    """Return the file that a value may hold: as bytes, as text, as an opaque value or as a vector of bytes."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, np.void | np.ndarray) and value.dtype.kind == "V" and not value.dtype.names:
        return value.tobytes()
    if isinstance(value, np.ndarray) and value.dtype in (np.uint8, np.int8) and value.size in value.shape:
        return value.tobytes()
    return None


class Embedded(NamedTuple):
    """Decodes the files that lie inside typed values, such as an HDF5 array's rows or a record's entries."""

    encoding: Encoding
    decode: Callable[[bytes], Any]

    @classmethod
    def inferred(cls, probes: Sequence[Any], allow: Sequence[str] = ()) -> "Embedded | None":
        """Return the decoder of these values, or None if they are just what their type says."""
        encoding = infer_encoding(stored_bytes(probe) or b"\0" for probe in probes)
        is_text = any(isinstance(probe, str) for probe in probes) and not encoding.wrappers
        if is_text or (encoding.content not in _MARKED and not encoding.wrappers):
            return None
        return cls(encoding, encoding.decoder(allow))

    def __call__(self, value: Any) -> Any:
        data = stored_bytes(value)
        if data is None:
            raise DataError(f"the value is a {type(value).__name__}, where the field's others are {self.encoding}")
        if self.encoding == Encoding(IMAGE):
            data = _without_padding(data)
        return self.decode(data)


def _without_padding(file: bytes) -> bytes:
    """Cut the zeros that fill up a row. Only JPEG and PNG are sure not to end in any."""
    if file.endswith(b"\0") and file_type(file) in ("jpg", "png"):
        return file.rstrip(b"\0")
    return file
