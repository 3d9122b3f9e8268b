"""As much of FlatBuffers as Arrow's message headers use."""

import struct
from typing import Any, NamedTuple

import numpy as np

from anyrec.schema import Array


class Table(NamedTuple):
    data: bytes
    at: int

    @classmethod
    def pointed_to(cls, data: bytes, pointer: int) -> "Table":
        return cls(data, pointer + _unpack("I", data, pointer))

    def scalar(self, slot: int, code: str) -> int:
        at = self._find(slot)
        return int(_unpack(code, self.data, at)) if at else 0

    def table(self, slot: int) -> "Table":
        if not (at := self._find(slot)):
            raise ValueError(f"a table lacks its part {slot}")
        return Table.pointed_to(self.data, at)

    def tables(self, slot: int) -> list["Table"]:
        start, count = self._vector(slot, 4)
        return [Table.pointed_to(self.data, start + 4 * i) for i in range(count)]

    def text(self, slot: int) -> bytes:
        start, count = self._vector(slot, 1)
        return self.data[start : start + count]

    def longs(self, slot: int, width: int = 1) -> Array:
        """A vector of structs that hold `width` int64 each."""
        start, count = self._vector(slot, 8 * width)
        return np.frombuffer(self.data, "<i8", count * width, start).reshape(count, width)

    def _find(self, slot: int) -> int:
        slots = self.at - _unpack("i", self.data, self.at)
        offset = _unpack("H", self.data, slots + 4 + 2 * slot) if 4 + 2 * slot < _unpack("H", self.data, slots) else 0
        return int(offset and self.at + offset)

    def _vector(self, slot: int, item_size: int) -> tuple[int, int]:
        if not self._find(slot):
            return 0, 0
        start = self.table(slot).at + 4
        count = _unpack("I", self.data, start - 4)
        if start + count * item_size > len(self.data):
            raise ValueError("a vector runs past the end")
        return start, count


def _unpack(code: str, data: bytes, at: int) -> Any:
    if at < 0:
        raise ValueError("an offset points before the start")
    return struct.unpack_from("<" + code, data, at)[0]
