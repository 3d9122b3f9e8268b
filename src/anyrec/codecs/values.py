"""Tells a serialised Python value's codec from its first bytes, and decodes it."""

import json
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from anyrec.codecs import arrow, unpickle
from anyrec.codecs.limits import Budget, is_small_tree
from anyrec.codecs.stand_ins import as_text
from anyrec.codecs.wrappers import inflate
from anyrec.errors import DataError, wrap_parse_errors

_MSGPACK_CONTAINERS = frozenset([*range(0x81, 0xA0), *range(0xDC, 0xE0)])


def codec_of(data: bytes) -> str | None:
    """Return the name of the codec that the bytes start like, or None."""
    if unpickle.is_pickle(data):
        return "pickle"
    if unpickle.is_torch_file(data):
        return "torch.save"
    if data.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if arrow.stream_start(data) is not None:
        return "arrow"
    if data and data[0] in _MSGPACK_CONTAINERS and not data.startswith((b"\x89PNG", b"\x93NUMPY")):
        return "msgpack"
    if unpickle.is_old_pickle(data):
        return "old-style pickle"
    return None


def loads(data: bytes, allow: Sequence[str] = ()) -> Any:
    """Return the value, whatever its codec. `allow` names further globals for pickles."""
    if unpickle.is_pickle(data):
        return unpickle.loads(data, allow)
    codec = codec_of(data)
    if codec == "gzip":
        data = inflate(data)
        codec = codec_of(data)
    if codec == "arrow":
        return arrow.loads(data, allow)
    if codec == "gzip":
        raise DataError("the value is compressed twice")
    # In msgpack, a first byte up to 0x80 is a whole value. Pickles of all protocols start with one.
    if len(data) > 1 and data[0] <= 0x80:
        return unpickle.loads(data, allow)
    return from_msgpack(data, allow)


def from_json(data: bytes) -> Any:
    """Return the value in JSON text."""
    with wrap_parse_errors("the JSON value"):
        value = json.loads(data)
    return _within_limits(value, len(data))


def _within_limits(value: Any, size: int) -> Any:
    if is_small_tree(value, size):
        return value
    return unpickle.plain(value, Budget(size))


def from_ase(data: bytes) -> Any:
    """Return the value in ASE's zlib-compressed JSON."""

    def rebuild(fields: dict[str, Any]) -> Any:
        if "__ndarray__" not in fields:
            return fields
        shape, dtype_name, flat = fields["__ndarray__"]
        dtype = np.dtype(dtype_name)
        if dtype.kind == "c":
            return np.array(flat, np.finfo(dtype).dtype).view(dtype).reshape(shape)
        if dtype.kind in "biuf":
            return np.array(flat, dtype).reshape(shape)
        return np.array(flat).reshape(shape)

    text = inflate(data)
    with wrap_parse_errors("the JSON value"):
        return unpickle.plain(json.loads(text, object_hook=rebuild), Budget(len(text)))


def from_msgpack(data: bytes, allow: Sequence[str]) -> Any:
    """Return the value in msgpack."""
    budget = Budget(len(data))  # for all the pickles in it together

    def rebuild(fields: dict[Any, Any]) -> Any:
        """Rebuild msgpack-numpy's arrays and scalars."""
        if "nd" not in fields and b"nd" not in fields:
            return fields
        named = {as_text(name): value for name, value in fields.items()}
        if not {"nd", "type", "data"} <= named.keys():
            return fields
        content = named["data"]
        if isinstance(content, str):
            content = content.encode()
        if as_text(named.get("kind")) == "O":
            return unpickle.plain(unpickle.loads(content, allow), budget)
        description = named["type"]
        if isinstance(description, list):  # the fields of a structured type
            description = [tuple(map(as_text, field)) for field in description]
        dtype = np.dtype(description)
        array = np.frombuffer(content, dtype).astype(dtype.newbyteorder("="))
        if named["nd"]:
            return array.reshape(named["shape"])
        return array[0]

    with wrap_parse_errors("the msgpack value"):
        try:
            value = msgpack.unpackb(data, object_hook=rebuild, strict_map_key=False)
        except UnicodeDecodeError:  # before msgpack 1.0, bytes and text had one type
            value = msgpack.unpackb(data, object_hook=rebuild, strict_map_key=False, raw=True)
        return _within_limits(value, len(data))
