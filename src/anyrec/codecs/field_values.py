"""Encodes one field of one sample as anyrec stores it: an image's file, bytes, UTF-8, `.npy`, or msgpack."""

import io
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgpack
import numpy as np
from deflate import crc32

from anyrec.codecs.images import file_of
from anyrec.codecs.limits import check_depth
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.schema import Absent, Array, Kind, Picture, Shape
from anyrec.storage.rows import npy_view, parse_header

# msgpack has only lists and maps, so every other type is a list led by one of these extension codes.
TUPLE, SET, ARRAY, SCALAR, OBJECT_ARRAY, COMPLEX, ABSENT = range(7)
_TAGS = [msgpack.ExtType(code, b"") for code in range(7)]
_ATOMS = {type(None), bool, int, float, str, bytes}


def encode(kind: Kind, value: Any) -> bytes:
    """Return the bytes that store a value of this kind."""
    if kind == "object":
        try:
            return bytes(msgpack.packb(_flatten(value, 0), unicode_errors="surrogatepass"))
        except OverflowError as error:
            raise DataError("an integer does not fit 64 bits; write it as text") from error
    if kind == "array":
        return _npy_header(value.dtype, value.shape) + bytes(value.tobytes())
    if kind == "text":
        return str.encode(value, errors="surrogatepass")
    if isinstance(value, Picture):
        return file_of(value)
    return bytes(value)


def decode(kind: Kind, data: bytes) -> Any:
    """Return the value that `encode` stored. An image comes as its file's bytes."""
    if kind in ("picture", "bytes"):
        return data
    with wrap_parse_errors(f"the stored {kind}"):
        if kind == "text":
            return data.decode(errors="surrogatepass")
        if kind == "object":
            return msgpack.unpackb(data, list_hook=_unflatten, strict_map_key=False, unicode_errors="surrogatepass")
        return npy_view(data).copy()


def encode_each(arrays: Array) -> tuple[list[bytes], list[int]]:
    """Return what `encode` and `array_checksum` give for each array along the first axis. None may be empty."""
    flat = np.ascontiguousarray(arrays).reshape(len(arrays), -1)
    elements = flat.view(f"V{flat[0].nbytes}").ravel().tolist()
    header = _npy_header(arrays.dtype, arrays.shape[1:])
    start = _checksum_start(arrays.dtype, arrays.shape[1:])
    return [header + data for data in elements], list(map(crc32, elements, repeat(start)))


def array_checksum(array: Array) -> int:
    """Return a CRC of type, shape and elements. It omits the `.npy` header, whose padding differs between releases."""
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return crc32(elements.data, _checksum_start(array.dtype, array.shape))


@lru_cache(maxsize=256)
def _checksum_start(dtype: np.dtype[Any], shape: Shape) -> int:
    return crc32(f"{dtype_name(dtype)}{list(shape)}".encode())


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return `dtype.name`, which numpy works out anew each time, at more than the cost of a small array's checksum."""
    return dtype.name


@lru_cache(maxsize=256)
def _npy_header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    """Return a `.npy` header. Raise unless it gives the type back, and the array's bytes are all of its content."""
    stream = io.BytesIO()
    if dtype.itemsize and not dtype.hasobject:
        with suppress(ValueError, TypeError):
            descr = np.lib.format.dtype_to_descr(_without_metadata(dtype))
            np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
            if parse_header(stream.getvalue()) == (shape, False, dtype):
                return stream.getvalue()
    raise DataError(f"an array of {str(dtype)[:200]} cannot be stored; write a dict of its columns, or .tolist()")


def _without_metadata(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """h5py attaches metadata to a dtype, and numpy warns that `.npy` cannot hold it."""
    if dtype.subdtype:
        return np.dtype((_without_metadata(dtype.base), dtype.shape))
    if dtype.names is None or dtype.fields is None:
        return np.dtype(dtype.str)
    fields = [dtype.fields[name] for name in dtype.names]
    layout: Any = {
        "names": dtype.names,
        "formats": [_without_metadata(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    bare: np.dtype[Any] = np.dtype(layout)
    return bare


def _flatten(value: Any, depth: int) -> Any:
    if type(value) in _ATOMS:
        return value
    check_depth(depth)
    if isinstance(value, str | bytes):  # numpy's too, which as arrays would lose their last NULs
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == object:
            return _tagged(OBJECT_ARRAY, [list(value.shape), *value.flat], depth)
        if isinstance(value, np.ndarray):
            return _tagged(ARRAY, [encode("array", value)], depth)
        return _tagged(SCALAR, [encode("array", value)], depth)
    if isinstance(value, int | float | bytearray):
        return value
    if isinstance(value, list):
        if _ATOMS.issuperset(map(type, value)):
            return value
        return [_flatten(item, depth + 1) for item in value]
    if isinstance(value, dict):
        _check_keys(value)
        return {_flatten(name, depth + 1): _flatten(item, depth + 1) for name, item in value.items()}
    if isinstance(value, tuple):
        return _tagged(TUPLE, value, depth)
    if isinstance(value, set | frozenset):
        _check_keys(value)
        return _tagged(SET, value, depth)
    if isinstance(value, complex):
        return _tagged(COMPLEX, [value.real, value.imag], depth)
    if isinstance(value, Picture):
        return file_of(value)
    if value is Absent.FIELD:
        return _tagged(ABSENT, [], depth)
    raise DataError(f"a value of type {type(value).__name__} cannot be stored")


def _tagged(code: int, items: Iterable[Any], depth: int) -> tuple[Any, ...]:
    """Return the items behind their tag as a tuple, which msgpack writes as a list, and which can be a dict's key."""
    return _TAGS[code], *(_flatten(item, depth + 1) for item in items)


def _check_keys(keys: Iterable[Any]) -> None:
    """A frozenset is read as a set, which can be no key."""
    for key in keys:
        if isinstance(key, frozenset):
            raise DataError("a frozenset cannot be stored in a set or as a key; use a tuple")
        if isinstance(key, tuple):
            _check_keys(key)


def _unflatten(items: list[Any]) -> Any:
    if not items or not isinstance(items[0], msgpack.ExtType):
        return items
    code = items[0].code
    rest = items[1:]
    if code == ARRAY:
        return decode("array", rest[0])
    if code == SCALAR:
        return decode("array", rest[0])[()]
    if code == OBJECT_ARRAY:
        shape, *elements = rest
        return np.fromiter(elements, object, len(elements)).reshape(shape)
    if code == COMPLEX:
        return complex(*rest)
    if code == ABSENT:
        return Absent.FIELD
    return {TUPLE: tuple, SET: set}[code](rest)
