"""Tells a serialised Python value's codec and the layers around it from their first bytes, and decodes it."""

import binascii
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from anyrec.codecs import arrow, unpickle
from anyrec.codecs.limits import MAX_INFLATED, Budget, is_small_tree
from anyrec.codecs.stand_ins import as_text
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.storage.rows import NPY_HEADER_SIZE, parse_header

NPY_MAGIC = b"\x93NUMPY"
_ZLIB_OR_GZIP = zlib.MAX_WBITS + 32
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_URL = re.compile(rb"data:[\w/+.-]+;base64,")
_FIRST_GUESS = 1 << 16  # of an inflated size

_MSGPACK_CONTAINERS = frozenset([*range(0x81, 0xA0), *range(0xDC, 0xE0)])


class Wrapper(NamedTuple):
    """A layer, with how its bytes start and what takes it off."""

    name: str
    start: re.Pattern[bytes]
    unwrap: Callable[[bytes], bytes]


def inflate(data: bytes) -> bytes:
    """Return a zlib or gzip stream's content."""
    return _decompressed(data, zlib.decompressobj(_ZLIB_OR_GZIP), MAX_INFLATED)


def _from_lz4(data: bytes) -> bytes:
    from lz4.frame import LZ4FrameDecompressor

    # Its decompressor allocates all that it may give, and LZ4 shrinks nothing more than 255 times.
    return _decompressed(data, LZ4FrameDecompressor(), min(MAX_INFLATED, 255 * len(data)))


def _decompressed(data: bytes, decompressor: Any, most: int) -> bytes:
    with wrap_parse_errors("the compressed value"):
        content: bytes = decompressor.decompress(data, most + 1)
    if len(content) > most:
        raise _too_large()
    if not decompressor.eof:
        raise DataError("the compressed value is cut short")
    if decompressor.unused_data and decompressor.unused_data.strip(b"\0"):
        raise DataError("more bytes follow the compressed value, so it is damaged or one of several")
    return content


def _from_zstd(data: bytes) -> bytes:
    """Try ever larger buffers, as the size that a frame states may be missing or false."""
    import imagecodecs

    size = max(_FIRST_GUESS, 8 * len(data))
    with wrap_parse_errors("the compressed value"):
        while True:
            try:
                return bytes(imagecodecs.zstd_decode(data, out=min(size, MAX_INFLATED)))
            except imagecodecs.ZstdError as error:
                if "too small" not in str(error):
                    raise
            if size >= MAX_INFLATED:
                raise _too_large()
            size *= 8


def _too_large() -> DataError:
    return DataError(f"the value inflates past the limit of {MAX_INFLATED >> 20} MiB")


def _from_base64(data: bytes) -> bytes:
    prefix = _DATA_URL.match(data)
    if prefix:
        data = data[prefix.end() :]
    digits = data.translate(_FROM_URL_SAFE, b"\r\n")
    with wrap_parse_errors("the base64 value"):
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)


WRAPPERS = (
    Wrapper("gzip", re.compile(rb"\x1f\x8b\x08"), inflate),
    Wrapper("zlib", re.compile(rb"\x78[\x01\x5e\x9c\xda]"), inflate),
    Wrapper("LZ4", re.compile(rb"\x04\x22\x4d\x18"), _from_lz4),
    Wrapper("Zstandard", re.compile(rb"\x28\xb5\x2f\xfd"), _from_zstd),
    Wrapper("base64", re.compile(_DATA_URL.pattern + rb"|[\w+/-]{12}"), _from_base64),
)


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
    if data and data[0] in _MSGPACK_CONTAINERS and not data.startswith((b"\x89PNG", NPY_MAGIC)):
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
            return unpickle.careful_loads(content, allow, budget)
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


def from_npy(data: bytes, allow: Sequence[str] = (), shared: Budget | None = None) -> Any:
    """Return the array in a `.npy` file, or the object that was saved in place of one."""
    with wrap_parse_errors("the .npy value"):
        end = NPY_HEADER_SIZE.start + 4
        if data.startswith(NPY_MAGIC + b"\1"):
            end = NPY_HEADER_SIZE.start + 2
        start = end + int.from_bytes(data[NPY_HEADER_SIZE.start : end], "little")
        shape, is_fortran, dtype = parse_header(data[:start])
        if dtype.hasobject:
            return unpickle.careful_loads(data[start:], allow, shared)[()]
        if not dtype.itemsize or len(data) - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"it has {len(data) - start} bytes for {list(shape)} of {dtype}")
        array = np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C")
        return array.astype(dtype.newbyteorder("="), order="C")


def from_npz(data: bytes, allow: Sequence[str] = ()) -> dict[str, Any]:
    """Return the arrays in a `.npz` file by name."""
    budget = Budget(len(data))
    with wrap_parse_errors("the .npz value"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = {name: unpickle.zip_member(archive, name, budget) for name in archive.namelist()}
        shared = Budget(sum(map(len, members.values())))  # as if they were one pickle
        return {name.removesuffix(".npy"): from_npy(members.pop(name), allow, shared) for name in list(members)}
