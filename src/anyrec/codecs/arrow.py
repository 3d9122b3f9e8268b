"""Reads values written by `pyarrow.serialize`, which pyarrow 12 removed, with the FlatBuffers of their headers.

A value is a few counts, an Arrow stream with one column of nested unions, and then its tensors and buffers.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs import unpickle
from anyrec.codecs.limits import Budget, check_depth
from anyrec.codecs.stand_ins import as_text
from anyrec.errors import RefusedError, wrap_parse_errors
from anyrec.schema import Array

_OFFSET = struct.Struct("<i").unpack_from
_SHORT = struct.Struct("<H").unpack_from

# A column's type.
NULL = 1
INT = 2
FLOAT = 3
BINARY = 4
UTF8 = 5
BOOL = 6
DATE = 8
LIST = 12
STRUCT = 13
UNION = 14

# A message's kind.
SCHEMA = 1
BATCH = 3
TENSOR = 4

# The slots of Arrow's FlatBuffers tables, each named after its table.
MESSAGE_VERSION = 0
MESSAGE_KIND = 1
MESSAGE_HEADER = 2
MESSAGE_BODY_SIZE = 3
SCHEMA_FIELDS = 1
FIELD_NAME = 0
FIELD_TYPE = 2
FIELD_DETAILS = 3
FIELD_CHILDREN = 5
INT_BITS = 0
INT_IS_SIGNED = 1
FLOAT_PRECISION = 0
BATCH_NODES = 1
BATCH_BUFFERS = 2
TENSOR_TYPE = 0
TENSOR_DETAILS = 1
TENSOR_SHAPE = 2
TENSOR_STRIDES = 3
AXIS_SIZE = 0

MAX_COUNT = 1 << 20  # of the tensors or buffers that a value starts by claiming
MAX_NAME_BYTES = 32
MAX_CACHED_HEADER = 1 << 16
MAX_AXES = 64
TENSOR_ALIGNMENT = 64
SINCE_1_0 = 4  # the metadata version from which unions have no validity bits
ROLES = {9: "list", 10: "dict", 11: "tuple", 12: "set", 13: "tensor", 14: "ndarray", 15: "buffer"}
_REBUILT = ("dict", "tuple", "set")
CONTINUATION = b"\xff\xff\xff\xff"


class FlatTable(NamedTuple):
    """Reads the numbered slots of the table that starts at `at`."""

    data: bytes
    at: int

    @classmethod
    def pointed_to(cls, data: bytes, pointer: int) -> "FlatTable":
        """Return the table that the offset at `pointer` leads to."""
        return cls(data, pointer + _unpack("I", data, pointer))

    def scalar(self, slot: int, code: str) -> int:
        """Return the number of `struct`'s type `code` in a slot, or 0 for an empty one."""
        at = self._find(slot)
        if not at:
            return 0
        return int(_unpack(code, self.data, at))

    def table(self, slot: int) -> "FlatTable":
        """Return the table in a slot."""
        at = self._find(slot)
        if not at:
            raise ValueError(f"a table lacks its part {slot}")
        return FlatTable.pointed_to(self.data, at)

    def tables(self, slot: int) -> list["FlatTable"]:
        """Return the vector of tables in a slot."""
        start, count = self._vector(slot, 4)
        return [FlatTable.pointed_to(self.data, start + 4 * i) for i in range(count)]

    def text(self, slot: int) -> bytes:
        """Return the bytes of the string in a slot."""
        start, count = self._vector(slot, 1)
        return self.data[start : start + count]

    def longs(self, slot: int, width: int = 1) -> Array:
        """Return the vector of structs in a slot, as rows of `width` int64."""
        start, count = self._vector(slot, 8 * width)
        return np.frombuffer(self.data, "<i8", count * width, start).reshape(count, width)

    def _find(self, slot: int) -> int:
        """Return where a slot's value lies, or 0 for an empty slot."""
        vtable = self.at - _OFFSET(self.data, self.at)[0]
        if vtable < 0:
            raise ValueError("an offset points before the start")
        entry = 4 + 2 * slot  # the vtable starts with its own size and the table's
        if entry >= _SHORT(self.data, vtable)[0]:
            return 0
        offset: int = _SHORT(self.data, vtable + entry)[0]
        return offset and self.at + offset

    def _vector(self, slot: int, item_size: int) -> tuple[int, int]:
        at = self._find(slot)
        if not at:
            return 0, 0
        start = at + _unpack("I", self.data, at) + 4
        count = _unpack("I", self.data, start - 4)
        if start + count * item_size > len(self.data):
            raise ValueError("a vector runs past the end")
        return start, count


def _unpack(code: str, data: bytes, at: int) -> Any:
    if at < 0:
        raise ValueError("an offset points before the start")
    return struct.unpack_from("<" + code, data, at)[0]


class ColumnType(NamedTuple):
    """Describes a column of the schema, and the columns inside it."""

    name: str
    kind: int
    dtype: str
    children: tuple["ColumnType", ...]


class IpcMessage(NamedTuple):
    """Locates one message of the stream: its header, and where its body starts and ends."""

    table: FlatTable
    body: int
    end: int


class Padding(NamedTuple):
    """Holds the alignments that one release of pyarrow gave to what follows the stream."""

    before_data: int
    after_tensors: int


IN_0_9 = Padding(1, 1)
IN_0_10 = Padding(64, 1)
SINCE_0_11 = Padding(64, 64)


def stream_start(data: bytes) -> int | None:
    """Return where the Arrow stream starts, or None unless the bytes look like such a value."""
    if data[3:4] != b"\0":  # the top byte of its first count
        return None
    for start in (16, 8):
        try:
            counts = struct.unpack_from(f"<{start // 4 - 1}I", data)
            if max(counts) < MAX_COUNT:
                _message(data, start, SCHEMA)
                return start
        except (ValueError, struct.error):
            continue
    return None


def loads(data: bytes, allow: Sequence[str] = ()) -> Any:
    """Return the value. `allow` names further globals for the pickles inside it."""
    with wrap_parse_errors("the Arrow value"):
        return _ArrowReader(data, allow).read()


def _message(data: bytes, at: int, kind: int) -> IpcMessage:
    if data[at : at + 4] == CONTINUATION:
        at += 4
    (header_size,) = struct.unpack_from("<I", data, at)
    body = at + 4 + header_size
    parse = _cached_header if header_size <= MAX_CACHED_HEADER else _header
    table, own_kind, body_size = parse(data[at + 4 : body])
    end = body + body_size
    if own_kind != kind or end > len(data):
        raise ValueError(f"no whole message of kind {kind} at byte {at}")
    return IpcMessage(table, body, end)


def _header(data: bytes) -> tuple[FlatTable, int, int]:
    table = FlatTable.pointed_to(data, 0)
    return table, table.scalar(MESSAGE_KIND, "B"), table.scalar(MESSAGE_BODY_SIZE, "Q")


_cached_header = lru_cache(maxsize=64)(_header)  # the records of one dataset mostly share their schema


def _dtype(kind: int, details: FlatTable) -> str:
    if kind != INT:
        return ("<f2", "<f4", "<f8")[details.scalar(FLOAT_PRECISION, "H")]
    size = details.scalar(INT_BITS, "I") // 8
    if details.scalar(INT_IS_SIGNED, "B"):
        return f"<i{size}"
    return f"<u{size}"


@lru_cache(maxsize=16)  # the records of one dataset mostly share their schema
def _schema(message: FlatTable) -> ColumnType:
    budget = Budget(0)

    def node(field: FlatTable, depth: int) -> ColumnType:
        check_depth(depth // 3)  # one container takes up to three levels of fields
        kind = field.scalar(FIELD_TYPE, "B")
        children = field.tables(FIELD_CHILDREN)
        budget.spend(items=4 * len(children))
        dtype = "<i8"
        if kind in (INT, FLOAT):
            dtype = _dtype(kind, field.table(FIELD_DETAILS))
        name = field.text(FIELD_NAME)[:MAX_NAME_BYTES].decode()
        return ColumnType(name, kind, dtype, tuple([node(child, depth + 1) for child in children]))

    fields = message.table(MESSAGE_HEADER).tables(SCHEMA_FIELDS)
    return node(fields[0], 0)


def _trailer(data: bytes, stream: int, at: int) -> dict[str, list[Any]]:
    """Read the tensors and buffers after the stream. Their layout is not marked, but only one fills the value."""
    counts = struct.unpack_from(f"<{stream // 4}I", data)
    if not any(counts):
        return {}
    if stream == 8:
        layouts = [((counts[0], 0, counts[1]), padding) for padding in (SINCE_0_11, IN_0_10, IN_0_9)]
    else:  # 0.16 put a count of sparse tensors second
        layouts = [((counts[0], counts[2], counts[3]), SINCE_0_11), ((counts[0], counts[1], counts[2]), SINCE_0_11)]
    for (tensors, ndarrays, buffers), padding in layouts:
        with suppress(ValueError, struct.error):
            parts, end = _parts(data, at, tensors + ndarrays, buffers, padding)
            if end == len(data):
                arrays = [array.copy() for array in parts[: tensors + ndarrays]]
                blobs = [blob.tobytes() for blob in parts[tensors + ndarrays :]]
                return {"tensor": arrays[:tensors], "ndarray": arrays[tensors:], "buffer": blobs}
    raise ValueError("its arrays do not fill its end")


def _parts(data: bytes, at: int, tensors: int, buffers: int, padding: Padding) -> tuple[list[Array], int]:
    """Return views of the tensors and then of the buffers, and where the last one ends."""
    parts = []
    for _ in range(tensors):
        message = _message(data, at + -at % TENSOR_ALIGNMENT, TENSOR)
        tensor = message.table.table(MESSAGE_HEADER)
        at = message.body + -message.body % padding.before_data
        if any(data[message.body : at]):
            raise ValueError("padding holds data")
        dtype = np.dtype(_dtype(tensor.scalar(TENSOR_TYPE, "B"), tensor.table(TENSOR_DETAILS)))
        shape = [axis.scalar(AXIS_SIZE, "Q") for axis in tensor.tables(TENSOR_SHAPE)[:MAX_AXES]]
        size = dtype.itemsize * math.prod(shape)
        stored = np.frombuffer(data, np.uint8, size, at)
        strides = None
        if size:
            strides = tensor.longs(TENSOR_STRIDES).ravel().tolist() or None
        parts.append(np.ndarray(shape, dtype, stored, strides=strides))
        at += size
    at += -at % padding.after_tensors
    for _ in range(buffers):
        (size,) = struct.unpack_from("<Q", data, at)
        parts.append(np.frombuffer(data, np.uint8, size, at + 8))
        at += 8 + size
    return parts, at


class _ArrowReader:
    def __init__(self, data: bytes, allow: Sequence[str]) -> None:
        self.data = data
        self.allow = allow
        self.budget = Budget(len(data))
        start = stream_start(data)
        if start is None:
            raise ValueError("it does not start as pyarrow.serialize's output does")
        schema = _message(data, start, SCHEMA)
        batch = _message(data, schema.end, BATCH)
        self.root = _schema(schema.table)
        self.modern = schema.table.scalar(MESSAGE_VERSION, "H") >= SINCE_1_0
        header = batch.table.table(MESSAGE_HEADER)
        self.nodes: Iterator[list[int]] = iter(header.longs(BATCH_NODES, width=2).tolist())
        self.buffers: Iterator[list[int]] = iter(header.longs(BATCH_BUFFERS, width=2).tolist())
        self.body = memoryview(data)[batch.body : batch.end]
        end = batch.end + 4  # a size of zero ends the stream
        if data[batch.end : end] == CONTINUATION:
            end += 4
        self.trailer = _trailer(data, start, end)

    def read(self) -> Any:
        (value,) = self._column(self.root)
        return value

    def _role(self, node: ColumnType) -> str:
        """Return the Python type that a union's column stands for. Later releases name it by a number."""
        if node.name.isdigit():
            number = int(node.name)
            if self.modern:
                number -= 1
            return ROLES.get(number, "")
        if node.kind == STRUCT and len(node.children) == 1:
            return node.children[0].name
        return node.name

    def _bytes(self) -> memoryview:
        offset, size = next(self.buffers)
        if min(offset, size) < 0 or offset + size > len(self.body):
            raise ValueError("a buffer lies outside the value")
        return self.body[offset : offset + size]

    def _buffer(self, dtype: str, count: int) -> Array:
        return np.frombuffer(self._bytes(), dtype, count)

    def _numbers(self, code: str, count: int) -> list[int]:
        return list(struct.unpack_from(f"<{count}{code}", self._bytes()))

    def _bits(self, count: int) -> list[bool]:
        packed = self._buffer("u1", (count + 7) // 8)
        bits: list[bool] = np.unpackbits(packed, count=count, bitorder="little").view(bool).tolist()
        return bits

    def _column(self, node: ColumnType) -> list[Any]:
        count, nulls = next(self.nodes)
        if not 0 <= count <= 8 * len(self.data):
            raise ValueError(f"a column claims {count} values")
        self.budget.spend(items=count)
        if node.kind == NULL:
            return [None] * count
        if node.kind == UNION and self.modern:
            return self._union(node, count, [True] * count)
        if nulls:
            valid = self._bits(count)
        else:
            self._bytes()  # the buffer of validity bits is listed all the same
            valid = [True] * count
        if node.kind == UNION:
            return self._union(node, count, valid)
        values = self._values(node, count)
        if not nulls:
            return values
        return [value if present else None for value, present in zip(values, valid, strict=True)]

    def _values(self, node: ColumnType, count: int) -> list[Any]:
        if node.kind == BOOL:
            return self._bits(count)
        if node.kind == DATE:
            return [datetime(1970, 1, 1) + timedelta(microseconds=n) for n in self._buffer("<i8", count).tolist()]
        if node.kind in (INT, FLOAT):
            return list(self._buffer(node.dtype, count).tolist())
        if node.kind == STRUCT:
            columns = [self._column(child) for child in node.children]
            if len(columns) == 1:
                return columns[0]
            return list(zip(*columns, strict=True))
        if node.kind not in (BINARY, UTF8, LIST):
            raise ValueError(f"Arrow type {node.kind} has no place here")
        bounds = self._numbers("i", count and count + 1)  # an empty column may lack even the first
        content: list[Any] | bytes
        if node.kind == LIST:
            content = self._column(node.children[0])
        else:
            content = self._bytes().tobytes()
        if bounds and (bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(content)):
            raise ValueError("offsets are out of order")
        parts: list[Any] = [content[start:end] for start, end in pairwise(bounds)]
        if node.kind == UTF8:
            return [part.decode() for part in parts]
        return parts

    def _union(self, node: ColumnType, count: int, valid: list[bool]) -> list[Any]:
        choices = self._numbers("B", count)
        offsets = self._numbers("I", count)
        children = []
        for child in node.children:
            role = self._role(child)
            column = self._column(child)
            if role in _REBUILT or role in self.trailer:
                column = [self._rebuild(role, value) for value in column]
            if role in self.trailer:  # a part counts each time that it is named
                unpickle.plain(column, self.budget)
            children.append(dict(enumerate(column)))
        values = []
        for present, choice, offset in zip(valid, choices, offsets, strict=True):
            if present and node.children[choice].kind != NULL:
                # Each element is taken once, so that a small value cannot unfold into a huge one.
                values.append(children[choice].pop(offset))
            else:
                values.append(None)
        return values

    def _rebuild(self, role: str, value: Any) -> Any:
        if value is None:
            return None
        if role in self.trailer:
            return self.trailer[role][value]
        if role == "dict":
            return self._object(dict(value))
        if role == "tuple":
            return tuple(value)
        return set(value)

    def _object(self, fields: dict[Any, Any]) -> Any:
        """pyarrow stores what it has no type for as a dict with `_pytype_`."""
        if "_pytype_" not in fields and b"_pytype_" not in fields:
            return fields
        fields = {as_text(name): value for name, value in fields.items()}
        kind = as_text(fields["_pytype_"])
        if fields.get("pickle"):
            return unpickle.plain(unpickle.loads(fields["data"], self.allow), self.budget)
        if kind == "np.array":
            content = fields["data"][0]
            dtype = np.dtype(as_text(fields["data"][1]))
            if isinstance(content, np.ndarray):
                return content.view(dtype)
            if dtype.kind in "Ob":
                return np.array(content, dtype)
            return np.array(content)
        if kind in ("int", "long"):
            return int(fields["data"])
        if kind.endswith(("OrderedDict", "defaultdict", "Counter")):
            return dict(zip(*fields["data"][:2], strict=True))
        if kind.startswith("torch.") and isinstance(fields.get("data"), np.ndarray):
            return fields["data"]
        raise RefusedError(f"the Arrow value holds an object of type {kind!r}, which anyrec cannot rebuild")
