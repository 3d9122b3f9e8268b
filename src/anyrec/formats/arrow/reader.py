"""Reads rows straight from an Arrow file's buffers.

pyarrow would read a whole batch for one row, or map the file, which kills the process if that is cut meanwhile.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from anyrec.codecs import arrow
from anyrec.errors import FormatError, wrap_parse_errors
from anyrec.formats.base import START_BYTES
from anyrec.formats.table import DTYPES, Convert, Table
from anyrec.keys import offsets_of
from anyrec.schema import Array, Column
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.threads import Pool

BATCH_LENGTH = 0
BATCH_COMPRESSION = 3
FREE_VALUES = 1 << 20  # nulls take no bytes, so the file's size alone cannot bound their number
_OFFSETS = {"string": "<i4", "binary": "<i4", "list": "<i4", "map": "<i4"}
_OFFSETS |= {"large_string": "<i8", "large_binary": "<i8", "large_list": "<i8"}
_NOT_PLAIN = ("dictionary", "_view", "_union", "run_end_encoded")
_ADVICE = "which `datasets` does not write. Save the table as Parquet"

Span = tuple[int, int, int]  # a batch, and the start and stop of some values in it


class _Node(NamedTuple):
    """A column, or a column inside one."""

    kind: Any
    family: str  # the type's name without its parameters
    number: int
    buffer: int  # the first of its own, which says what is null
    children: list["_Node"]


class Arrow(Table):
    """The batches of a stream, which a file with a footer holds too."""

    format = "arrow"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with wrap_parse_errors(file.name):
            index = CacheEntry("batches", [file]).arrays(self._index)
            self.schema = pa.ipc.read_schema(pa.py_buffer(index["schema"].tobytes()))
            numbers = count(), count()
            self._columns = {field.name: self._node(field.type, *numbers) for field in self.schema}
        self.bounds = offsets_of(index["rows"])
        self._nodes = index["nodes"]  # by batch: each node's length, and its number of nulls
        self._buffers = index["buffers"]  # by batch: each buffer's offset in the file, and its size

    def _messages(self) -> Iterator[tuple[bytes, arrow.FlatTable, int, int]]:
        """Yield each message's bytes and header, and the offset and size of its body."""
        has_footer = self.file.peek(0, 1) == b"A"
        at = self.file.peek(0, START_BYTES).index(arrow.CONTINUATION)
        while (prefix := self.file.read(at, 8)) != arrow.CONTINUATION + bytes(4):
            data = self.file.read(at + 8, int.from_bytes(prefix[4:], "little"))
            message = arrow.FlatTable.pointed_to(data, 0)
            size = message.scalar(arrow.MESSAGE_BODY_SIZE, "Q")
            at += 8 + len(data) + size
            yield prefix + data, message.table(arrow.MESSAGE_HEADER), at - size, size
        if at + 8 != self.file.size and not has_footer:
            raise ValueError("more bytes follow its end")

    def _index(self) -> dict[str, Array]:
        messages = self._messages()
        schema = next(messages)[0]
        for field in pa.ipc.read_schema(pa.py_buffer(schema)):
            self._node(field.type, count(), count())  # a refused type brings messages that are no batches
        rows, nodes, buffers = [], [], []
        for _, batch, body, size in messages:
            if batch.scalar(BATCH_COMPRESSION, "I"):
                raise FormatError(f"{self.file.name} is compressed, {_ADVICE}")
            rows.append(batch.scalar(BATCH_LENGTH, "Q"))
            nodes.append(batch.longs(arrow.BATCH_NODES, width=2))
            places = batch.longs(arrow.BATCH_BUFFERS, width=2)
            is_inside = (places >= 0).all() and (places[:, 1] <= size - places[:, 0]).all()
            if not is_inside or not rows[-1] == nodes[-1][0, 0] <= nodes[-1].max() <= FREE_VALUES + 8 * size:
                raise ValueError(f"the batch at byte {body} does not hold what it states")
            buffers.append(places + np.array([body, 0]))
        arrays = {"rows": np.array(rows, np.int64), "nodes": np.array(nodes), "buffers": np.array(buffers)}
        return {"schema": np.frombuffer(schema, np.uint8), **arrays}

    def _node(self, kind: Any, nodes: Iterator[int], buffers: Iterator[int]) -> _Node:
        """Number the nodes and buffers of a type as each batch lists them."""
        stored = getattr(kind, "storage_type", kind)
        family = str(stored).partition("<")[0]
        if family.endswith(_NOT_PLAIN):
            raise FormatError(f"{self.file.name} has a column of the type {family}, {_ADVICE}")
        own = [next(buffers) for _ in range(stored.num_buffers * (family != "null"))]
        number = next(nodes)
        inner = [(field.name, field.type) for field in map(stored.field, range(stored.num_fields))]  # names may be bad
        children = [self._node(own, nodes, buffers) for _, own in inner]
        return _Node(kind, family, number, min(own, default=0), children)

    def _spans(self, rows: Array) -> list[Span]:
        """Return where rows lie. Neighbours are read together."""
        batches = self.bounds.searchsorted(rows, "right") - 1
        starts = rows - self.bounds[batches]
        if len(rows) == 1:
            return [(batches.item(), starts.item(), starts.item() + 1)]
        firsts = np.flatnonzero((np.diff(rows, prepend=-1) != 1) | (starts == 0))
        stops = starts[firsts] + np.diff(firsts, append=len(rows))
        return list(zip(batches[firsts].tolist(), starts[firsts].tolist(), stops.tolist(), strict=True))

    def take(self, rows: Array, converters: dict[str, Convert], pool: Pool) -> dict[str, Column]:
        spans = self._spans(rows)
        columns: dict[str, Column] = {}
        for name, convert in converters.items():
            node = self._columns[name]
            with wrap_parse_errors(f"{self.file.name}: the column {name!r}"):
                dtype = DTYPES.get(node.kind.id)
                if dtype is not None and node.family != "bool" and not self._checked(node, spans)[1]:
                    data = bytearray().join(self._read(node.buffer + 1, spans, dtype.itemsize))
                    columns[name] = np.frombuffer(data, dtype)  # numbers without nulls need no Arrow
                    continue
                array = self._array(node, spans)
                array.validate(full=True)
            columns[name] = self.converted(array, name, convert)
        return columns

    def _checked(self, node: _Node, spans: list[Span]) -> tuple[int, bool]:
        """Return how many values the spans hold, and whether their batches have nulls."""
        length = nulls = 0
        for batch, start, stop in spans:
            if not 0 <= start < stop <= self._nodes.item(batch, node.number, 0):
                raise ValueError("an offset leads outside its values")
            length += stop - start
            nulls |= self._nodes.item(batch, node.number, 1)
        return length, nulls != 0

    def _array(self, node: _Node, spans: list[Span]) -> Any:
        """Return a node's values in these spans, end to end."""
        kind = getattr(node.kind, "storage_type", node.kind)
        spans = [span for span in spans if span[1] != span[2]]
        length, has_nulls = self._checked(node, spans)
        if node.family == "null":
            return pa.nulls(length)
        buffers: list[Any] = [None]
        if has_nulls:
            buffers[0] = self._bits(node.buffer, spans, lambda batch: self._nodes.item(batch, node.number, 1))
        if node.family in _OFFSETS:
            offsets, spans = self._offsets(node.buffer + 1, spans, np.dtype(_OFFSETS[node.family]))
            buffers.append(offsets)
            if not node.children:
                buffers.append(b"".join(self._read(node.buffer + 2, spans, 1)))
        elif node.family == "fixed_size_list":
            spans = [(batch, start * kind.list_size, stop * kind.list_size) for batch, start, stop in spans]
        elif node.family == "bool":
            buffers.append(self._bits(node.buffer + 1, spans, lambda batch: True))
        elif node.family != "struct":
            buffers.append(b"".join(self._read(node.buffer + 1, spans, kind.bit_width // 8)))
        children = [self._array(child, spans) for child in node.children]
        buffers = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
        array = pa.Array.from_buffers(kind, length, buffers, children=children)
        if kind is node.kind:
            return array
        return node.kind.wrap_array(array)

    def _read(self, buffer: int, spans: list[Span], width: int) -> list[bytes]:
        offsets, sizes = [], []
        for batch, start, stop in spans:
            if not 0 <= start <= stop or stop * width > self._buffers.item(batch, buffer, 1):
                raise ValueError("a value lies outside its buffer")
            offsets.append(self._buffers.item(batch, buffer, 0) + start * width)
            sizes.append((stop - start) * width)
        return self.file.read_many(offsets, sizes)

    def _offsets(self, buffer: int, spans: list[Span], dtype: np.dtype[Any]) -> tuple[Array, list[Span]]:
        """Return offsets that count from 0, and the spans of the values that they lead to."""
        parts = self._read(buffer, [(batch, start, stop + 1) for batch, start, stop in spans], dtype.itemsize)
        offsets, inner = [0], []
        for (batch, _, _), part in zip(spans, parts, strict=True):
            own = np.frombuffer(part, dtype).tolist()
            shift = offsets[-1] - own[0]
            offsets += [offset + shift for offset in own[1:]]
            inner.append((batch, own[0], own[-1]))
        return np.array(offsets, dtype), inner

    def _bits(self, buffer: int, spans: list[Span], is_stored: Callable[[int], bool]) -> Array:
        """Return the bits in these spans. Where a batch does not store them, they are all set."""
        in_bytes = [(batch, start // 8, (stop + 7) // 8) for batch, start, stop in spans if is_stored(batch)]
        parts = iter(self._read(buffer, in_bytes, 1))
        bits = [np.ones(0, np.uint8)]
        for batch, start, stop in spans:
            own = np.ones(start % 8 + stop - start, np.uint8)
            if is_stored(batch):
                own = np.unpackbits(np.frombuffer(next(parts), np.uint8), count=len(own), bitorder="little")
            bits.append(own[start % 8 :])
        return np.packbits(np.concatenate(bits), bitorder="little")
