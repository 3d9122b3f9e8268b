"""Collects a field's values into one array, or into a list where they differ in shape."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from anyrec.schema import Absent, Array, Column, Shape, kind_of
from anyrec.threads import Pool


class Batch:
    """Threads fill it at once. The first array to arrive decides the shape that the rest hope to have."""

    def __init__(self, count: int, pool: Pool | None) -> None:
        """Without a pool to take the array's memory from, each value gets its own."""
        self._count, self._pool = count, pool
        self._block: Array | None = None
        self._others: dict[int, Any] = {}
        self._lock = threading.Lock()

    def slots(self, span: range, shape: Shape, dtype: Any) -> Iterable[Array]:
        """Memory for values of one shape."""
        first = self.slot(span.start, shape, dtype)
        if self._block is not None and span.start not in self._others:
            return list(self._block[span.start : span.stop])
        return [first, *(self.slot(at, shape, dtype) for at in span[1:])]

    def slot(self, at: int, shape: Shape, dtype: Any) -> Array:
        """Memory for the value at `at`."""
        if self._block is None and self._pool:
            with self._lock:
                if self._block is None:
                    self._block = self._pool.empty((self._count, *shape), dtype)
        block = self._block
        if block is not None and block.shape[1:] == shape and block.dtype == dtype:
            self._others.pop(at, None)
            return block[at, ...]
        own = self._others[at] = np.empty(shape, dtype)
        return own

    def put(self, at: int, value: Any) -> None:
        if self._pool and isinstance(value, np.ndarray) and value.dtype != object:
            self.slot(at, value.shape, value.dtype)[...] = value
        else:
            self._others[at] = value

    def column(self) -> Column:
        block = self._block
        if block is not None and not self._others:
            return block
        return [
            self._others[at] if at in self._others or block is None else block[at].copy() for at in range(self._count)
        ]


def stack(column: Column, dtype: str | None = None) -> Column:
    """Numbers, and arrays of one shape and type, as an array. `dtype` keeps a float field's whole numbers floats."""
    if isinstance(column, np.ndarray):
        return column
    samples = dict(zip(map(type, column), column, strict=True)).values()
    kinds = set(map(kind_of, samples))
    if kinds == {"number"}:
        numbers = np.array(column)
        if numbers.dtype == object or (
            numbers.dtype.kind == "f" and any(type(n) is int and abs(n) > 2**53 for n in column)
        ):
            return column
        if dtype and np.dtype(dtype).kind == "f" and np.array_equal(numbers.astype(dtype), numbers, equal_nan=True):
            return numbers.astype(dtype)
        return numbers
    if all(isinstance(value, np.ndarray) for value in samples) and len({(v.shape, v.dtype) for v in column}) == 1:
        return np.stack(column)
    return [None if value is Absent.FIELD else value for value in column]
