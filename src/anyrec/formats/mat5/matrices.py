"""Parses the matrices of MATLAB's v4 and v5 files.

scipy's reader will not do: it cuts 16-bit characters to a byte, fails on surrogate pairs, and gives either
imaginary parts or true classes, but not both.
"""

import math
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyrec.formats.variables import MATLAB_DTYPES, NO_CHARACTER, VariableKind, objects, sparse_matrix
from anyrec.schema import Array, Shape
from anyrec.storage.file import File

# Sizes in bytes.
FILE_HEADER = 128
TAG = 8
V4_HEADER = 20
MAX_HEAD = 4096

# An element's type.
MATRIX = 14
COMPRESSED = 15
UTF8 = 16

# A matrix's class, and the flags beside it.
OBJECT = 3
SPARSE = 5
OPAQUE = 17
CLASS_BITS = 0xFF
LOGICAL = 0x200
COMPLEX = 0x800

# A v4 matrix's type has four decimal digits: its byte order, a zero, its dtype and its kind.
V4_BIG_ENDIAN = 1000
V4_TEXT = 1
V4_SPARSE = 2

_ELEMENT_DTYPES = {
    1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8", 17: "u2", 18: "u4",
}  # fmt: skip
_CLASSES = (
    "", "cell", "struct", "object", "char", "double", "double", "single",
    "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "function_handle",
)  # fmt: skip
_KINDS: dict[str, VariableKind] = {"cell": "cell", "struct": "struct", "char": "char"}
_V4_DTYPES = ("f8", "f4", "i4", "i2", "u2", "u1")


class MatrixHead(NamedTuple):
    """Describes a matrix without its content."""

    name: str
    kind: VariableKind
    shape: Shape
    matlab_class: str
    is_complex: bool = False


class Matrix(NamedTuple):
    """Holds a parsed matrix."""

    head: MatrixHead
    # Numbers; a char array's codes; a sparse array; a cell's array of matrices; a struct's dict of such arrays.
    content: Any


def variables(file: File) -> Iterator[tuple[MatrixHead, Callable[[], Any]]]:
    """Yield each variable's head, and a function that reads its content."""
    order = {b"IM": "<", b"MI": ">"}.get(file.peek(FILE_HEADER - 2, 2))
    if order is None:
        return _v4_variables(file)
    return _v5_variables(file, order)


def _v5_variables(file: File, order: str) -> Iterator[tuple[MatrixHead, Callable[[], Any]]]:
    at = FILE_HEADER
    while at < file.size:
        kind, size = struct.unpack(order + "II", file.read(at, TAG))
        file.read(at + TAG + size - 1, 1)  # shows a cut
        start = file.peek(at, MAX_HEAD)
        if kind == COMPRESSED:
            start = zlib.decompressobj().decompress(start[TAG : TAG + size], MAX_HEAD)
        head = _Parser(start, order, TAG).head()
        if head.name:  # the nameless one is MATLAB's own workspace
            yield head, partial(_v5_content, file, order, at)
        at += TAG + size


def _v5_content(file: File, order: str, at: int) -> Any:
    kind, size = struct.unpack(order + "II", file.read(at, TAG))
    if kind == COMPRESSED:
        data = _inflated(file.read(at + TAG, size), order)
    else:
        data = file.read(at, TAG + size)
    return _Parser(data, order, 0).only_matrix().content


def _inflated(stream: bytes, order: str) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(stream)
    _, size = struct.unpack_from(order + "II", data)
    # Some writers flush the stream without ending it, which MATLAB accepts.
    if not inflater.eof and len(data) != TAG + size:
        raise ValueError("its compressed stream does not end")
    return data


class _Parser:
    """Reads the elements of a v5 variable one after another."""

    def __init__(self, data: bytes, order: str, at: int) -> None:
        self._data = memoryview(data)
        self._order = order
        self._at = at
        self._tag = struct.Struct(order + "II")

    def only_matrix(self) -> Matrix:
        matrix = self.matrix()
        if any(self._data[self._at :]):
            raise ValueError("it holds more than its shape says")
        return matrix

    def matrix(self) -> Matrix:
        kind, size = self._tag.unpack_from(self._data, self._at)
        if kind != MATRIX:
            raise ValueError(f"an element of type {kind} stands where a matrix should")
        self._at += TAG
        if not size:  # an element that was never assigned
            return Matrix(MatrixHead("", "numeric", (0, 0), "double"), np.empty((0, 0)))
        end = self._at + size
        head = self.head()
        if head.kind == "object":
            self._at = end
            return Matrix(head, None)
        return Matrix(head, self._READERS[head.kind](self, head))

    def head(self) -> MatrixHead:
        (flags,) = struct.unpack_from(self._order + "I", self._element()[1])
        class_number = flags & CLASS_BITS
        if class_number == OPAQUE:
            name = self._name()
            self._name()  # of the type system
            return MatrixHead(name, "object", (), self._name())
        shape = tuple(self._numbers().tolist())
        if len(shape) < 2 or min(shape) < 0:
            raise ValueError(f"a matrix claims the shape {shape}")
        name = self._name()
        if class_number == OBJECT:
            return MatrixHead(name, "object", shape, self._name())
        if flags & LOGICAL:
            class_name = "logical"
        else:
            class_name = _CLASSES[class_number]
        kind = _KINDS.get(class_name, "object")
        if class_number == SPARSE:
            kind = "sparse"
        elif class_name in MATLAB_DTYPES:
            kind = "numeric"
        return MatrixHead(name, kind, shape, class_name, bool(flags & COMPLEX))

    def _element(self) -> tuple[int, memoryview]:
        """Read the next element's type and bytes."""
        kind, size = self._tag.unpack_from(self._data, self._at)
        if kind >> 16:  # up to four bytes lie in the tag itself
            size, kind = divmod(kind, 1 << 16)
            start = self._at + 4
            self._at += TAG
        else:
            start = self._at + TAG
            self._at = start + size + -size % 8
        if start + size > min(self._at, len(self._data)):
            raise ValueError("an element runs past its end")
        return kind, self._data[start : start + size]

    def _numbers(self) -> Array:
        kind, data = self._element()
        return np.frombuffer(data, self._order + _ELEMENT_DTYPES[kind])

    def _name(self) -> str:
        return _name_of(bytes(self._element()[1]))

    def _numeric(self, head: MatrixHead) -> Array:
        return _in_class(self._numbers(), self._numbers, head).reshape(head.shape, order="F")

    def _char(self, head: MatrixHead) -> Array:
        kind, data = self._element()
        if not data:  # some writers leave blanks out
            return np.broadcast_to(np.uint16(ord(" ")), head.shape)
        if kind == UTF8:
            return _from_utf8(bytes(data), head.shape)
        unsigned = _ELEMENT_DTYPES[kind].replace("i", "u")
        codes = np.frombuffer(data, self._order + unsigned)
        return _narrowest(codes).reshape(head.shape, order="F")

    def _sparse(self, head: MatrixHead) -> Any:
        rows = self._numbers()
        starts = self._numbers()[: head.shape[1] + 1].astype(np.int64)
        count = int(starts[-1])
        kind, data = self._element()
        dtype = np.dtype(self._order + _ELEMENT_DTYPES[kind])
        if head.matlab_class == "logical" and len(data) < count * dtype.itemsize:
            dtype = np.dtype(np.uint8)  # MATLAB tags these bytes as doubles
        values = _in_class(np.frombuffer(data, dtype), self._numbers, head)
        return sparse_matrix(values[:count].copy(), rows[:count], starts, head.shape)

    def _cell(self, head: MatrixHead) -> Array:
        return _arranged([self.matrix() for _ in range(math.prod(head.shape))], head.shape)

    def _struct(self, head: MatrixHead) -> dict[str, Array]:
        width = int(self._numbers()[0])
        packed = bytes(self._element()[1])
        stated = [_name_of(packed[at : at + width]) for at in range(0, len(packed), width or 1)]
        names = _told_apart(stated)
        matrices = [self.matrix() for _ in range(math.prod(head.shape) * len(names))]
        return {name: _arranged(matrices[at :: len(names)], head.shape) for at, name in enumerate(names)}

    _READERS = {"numeric": _numeric, "char": _char, "sparse": _sparse, "cell": _cell, "struct": _struct}


def _name_of(data: bytes) -> str:
    return data.partition(b"\0")[0].decode()


def _told_apart(names: list[str]) -> list[str]:
    """MATLAB can repeat a field's name. The repeats are numbered as scipy numbers them."""
    if len(set(names)) == len(names):
        return names
    distinct = list(names)
    for at, name in enumerate(names):
        repeat = names[:at].count(name)
        if repeat:
            distinct[at] = f"_{repeat}_{name}"
    return distinct


def _arranged(matrices: list[Matrix], shape: Shape) -> Array:
    return objects(matrices, shape[::-1]).T


def _in_class(real: Array, imaginary: Callable[[], Array], head: MatrixHead) -> Array:
    """Return the numbers in the type of their class. MATLAB may store them in a narrower one."""
    dtype = MATLAB_DTYPES[head.matlab_class]
    if not head.is_complex:
        return real.astype(dtype, copy=False)
    numbers = real.astype(np.result_type(dtype, np.complex64))
    numbers.imag = imaginary().reshape(real.shape)
    return numbers


def _narrowest(codes: Array) -> Array:
    """Return a char array's codes as uint16, as in MATLAB, unless one is too large for that."""
    if codes.max(initial=0) < 1 << 16:
        return codes.astype(np.uint16)
    return codes.astype(np.uint32)


def _from_utf8(data: bytes, shape: Shape) -> Array:
    """Writers differ in what the shape counts: UTF-16 units (MATLAB), characters (scipy) or bytes (Octave)."""
    if len(data) == math.prod(shape) and not data.isascii():
        return _from_byte_rows(np.frombuffer(data, np.uint8).reshape(shape, order="F"))
    text = data.decode("utf-8", "surrogatepass")
    if len(text) == math.prod(shape):
        return _narrowest(_codes_of(text)).reshape(shape, order="F")
    units = np.frombuffer(text.encode("utf-16-le", "surrogatepass"), "<u2")
    return units.reshape(shape, order="F")


def _from_byte_rows(stored: Array) -> Array:
    """Decode each row's characters, which are fewer than its bytes, and fill the rest with NO_CHARACTER."""
    rows = np.moveaxis(stored, 1, -1)
    codes = np.full(rows.shape, NO_CHARACTER, np.uint32)
    for at in np.ndindex(rows.shape[:-1]):
        found = _codes_of(rows[at].tobytes().decode())
        codes[at][: len(found)] = found
    return np.moveaxis(codes, -1, 1)


def _codes_of(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _v4_variables(file: File) -> Iterator[tuple[MatrixHead, Callable[[], Any]]]:
    at = 0
    while at < file.size:
        header = file.read(at, V4_HEADER)
        if int.from_bytes(header[:4], "little") < V4_BIG_ENDIAN:
            order = "<"
            first_type = 0
        else:
            order = ">"
            first_type = V4_BIG_ENDIAN
        digits, rows, columns, is_complex, name_size = struct.unpack(order + "5I", header)
        dtype_number, kind = divmod(digits - first_type, 10)
        if not 0 <= dtype_number < 10 or kind > V4_SPARSE or is_complex > 1:
            raise ValueError(f"the variable at offset {at} has the unknown type {digits}")
        name = _name_of(file.read(at + V4_HEADER, name_size))
        dtype = np.dtype(order + _V4_DTYPES[dtype_number])
        start = at + V4_HEADER + name_size
        parts = 1
        if is_complex and kind != V4_SPARSE:
            parts = 2
        stored = partial(_v4_numbers, file, start, dtype, (rows, columns, parts))
        at = start + rows * columns * parts * dtype.itemsize
        file.read(at - 1, 1)  # shows a cut
        if kind == V4_TEXT:
            head = MatrixHead(name, "char", (rows, columns), "char")
        elif kind == V4_SPARSE:
            height, width = stored()[-1, :2, 0]
            head = MatrixHead(name, "sparse", (int(height), int(width)), "double", is_complex=columns == 4)
        else:
            head = MatrixHead(name, "numeric", (rows, columns), "double", bool(is_complex))
        yield head, partial(_v4_content, head, stored)


def _v4_numbers(file: File, start: int, dtype: np.dtype[Any], shape: Shape) -> Array:
    data = file.read(start, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape, order="F")


def _v4_content(head: MatrixHead, stored: Callable[[], Array]) -> Any:
    """`stored` gives [rows, columns, real and imaginary part]."""
    numbers = stored()
    if head.kind == "char":
        return _narrowest(numbers[:, :, 0])
    if head.kind == "numeric":
        return _in_class(numbers[:, :, 0], lambda: numbers[:, :, 1], head)

    from scipy.sparse import csc_array

    table = numbers[:-1, :, 0]  # row and column, counted from 1, and the value; the last line has the shape
    values = _in_class(table[:, 2], lambda: table[:, 3], head)
    rows, columns = table[:, :2].T.astype(np.int64) - 1
    return csc_array((values, (rows, columns)), head.shape)
