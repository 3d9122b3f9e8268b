"""A cell is one field of one sample as anyrec stores it: a picture's file, bytes, UTF-8, `.npy`, or msgpack."""

import io
import math
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np
from deflate import crc32

from anyrec.codecs.limits import check_depth
from anyrec.codecs.picture import file_of
from anyrec.errors import DataError, parsing
from anyrec.schema import Absent, Array, Kind, Picture, Shape

# msgpack has only lists and maps, so every other type is a list led by one of these extension codes.
TUPLE, SET, ARRAY, SCALAR, OBJECT_ARRAY, COMPLEX, ABSENT = range(7)


def encode(kind: Kind, value: Any) -> bytes:
    if kind == "object":
        try:
            return bytes(msgpack.packb(_flatten(value, 0), unicode_errors="surrogatepass"))
        except OverflowError as error:
            raise DataError("an integer does not fit 64 bits") from error
    if kind == "array":
        return _npy_header(value.dtype, value.shape) + bytes(value.tobytes())
    if kind == "text":
        return str(value).encode(errors="surrogatepass")
    return file_of(value) if isinstance(value, Picture) else bytes(value)


def decode(kind: Kind, cell: bytes) -> Any:
    if kind in ("picture", "bytes"):
        return cell
    with parsing(f"the stored {kind}"):
        if kind == "text":
            return cell.decode(errors="surrogatepass")
        if kind == "object":
            return msgpack.unpackb(cell, list_hook=_unflatten, strict_map_key=False, unicode_errors="surrogatepass")
        start = 10 + int.from_bytes(cell[8:10], "little")
        shape, dtype = _parse_npy_header(cell[:start])
        return np.frombuffer(cell, dtype, math.prod(shape), start).reshape(shape).copy()


def array_checksum(array: Array) -> int:
    """Covers type, shape and elements, and not the `.npy` header, whose padding differs between numpy's releases."""
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return crc32(elements.data, crc32(f"{dtype_name(array.dtype)}{list(array.shape)}".encode()))


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """numpy works it out anew each time, which costs more than a small array's checksum."""
    return dtype.name


@lru_cache(maxsize=256)
def _npy_header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    stream = io.BytesIO()
    description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, description)
    return stream.getvalue()


@lru_cache(maxsize=256)
def _parse_npy_header(header: bytes) -> tuple[Shape, np.dtype[Any]]:
    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    return shape, dtype


def _flatten(value: Any, depth: int) -> Any:
    def tagged(code: int, *items: Any) -> list[Any]:
        return [msgpack.ExtType(code, b""), *(_flatten(item, depth + 1) for item in items)]

    check_depth(depth)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == object:
            return tagged(OBJECT_ARRAY, list(value.shape), *value.flat)
        return tagged(ARRAY if isinstance(value, np.ndarray) else SCALAR, encode("array", value))
    if value is None or isinstance(value, int | float | str | bytes | bytearray):
        return value
    if isinstance(value, list):
        return [_flatten(item, depth + 1) for item in value]
    if isinstance(value, dict) and all(name is None or isinstance(name, int | float | str | bytes) for name in value):
        return {name: _flatten(item, depth + 1) for name, item in value.items()}
    if isinstance(value, tuple | set | frozenset):
        return tagged(TUPLE if isinstance(value, tuple) else SET, *value)
    if isinstance(value, complex):
        return tagged(COMPLEX, value.real, value.imag)
    if isinstance(value, Picture):
        return file_of(value)
    if value is Absent.FIELD:
        return tagged(ABSENT)
    raise DataError(f"a value of type {type(value).__name__} cannot be stored")


def _unflatten(items: list[Any]) -> Any:
    if not items or not isinstance(items[0], msgpack.ExtType):
        return items
    code, rest = items[0].code, items[1:]
    if code in (ARRAY, SCALAR):
        array = decode("array", rest[0])
        return array if code == ARRAY else array[()]
    if code == OBJECT_ARRAY:
        return np.fromiter(rest[1:], object, len(rest) - 1).reshape(rest[0])
    if code == COMPLEX:
        return complex(*rest)
    return Absent.FIELD if code == ABSENT else {TUPLE: tuple, SET: set}[code](rest)
