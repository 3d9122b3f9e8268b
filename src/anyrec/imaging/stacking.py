"""Collects a field's values into one array, where that keeps each of them, and else into a list."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyrec.codecs.images import copy_pixels, owned
from anyrec.imaging.values import Normalized
from anyrec.lazy import is_instance
from anyrec.schema import Absent, Array, Column, Shape, kind_of
from anyrec.threads import Pool


def stack(column: Column, dtype: str | None = None, *, promote: bool = True) -> Column:
    """Join numbers, arrays or tensors of one shape into one. Values that no single type holds exactly stay a list.

    `dtype` keeps a float field's whole numbers floats. Without `promote`, arrays of different types stay a list.
    """
    if isinstance(column, np.ndarray):
        return column
    examples = list(dict(zip(map(type, column), column, strict=True)).values())
    stacked = None
    if set(map(kind_of, examples)) == {"number"}:
        stacked = _stack_numbers(column, examples, dtype)
    elif all(isinstance(value, np.ndarray) for value in examples):
        if promote or len({value.dtype for value in column}) == 1:
            stacked = _stack_arrays(column)
    elif all(is_instance(value, "torch", "Tensor") for value in examples):
        stacked = _stack_tensors(column)
    if stacked is not None:
        return stacked
    return [None if value is Absent.FIELD else value for value in column]


def common_dtype(arrays: Sequence[Array]) -> np.dtype[Any] | None:
    """Return a type that holds every value of the arrays exactly, or None. Whole numbers stay whole."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.result_type(*dtypes)
    kinds = {dtype.kind for dtype in dtypes}
    if kinds in ({"U"}, {"S"}):
        return np.result_type(*dtypes)
    if not kinds <= set("biufc"):
        return None
    candidates = [np.result_type(*dtypes)]
    if kinds <= set("biu") and candidates[0].kind == "f":  # what numpy makes of int64 with uint64
        candidates = [np.dtype(np.int64), np.dtype(np.uint64)]
    return next((dtype for dtype in candidates if all(_holds(dtype, array) for array in arrays)), None)


def _holds(dtype: np.dtype[Any], array: Array) -> bool:
    """Whether the numbers keep their values in the type. Whole numbers need the range in which it has them all."""
    if array.dtype.kind in "fc":
        if np.can_cast(array.dtype, dtype):
            return True
        with np.errstate(over="ignore"):
            return array.dtype.kind == dtype.kind and np.array_equal(array.astype(dtype), array, equal_nan=True)
    if not array.size:
        return True
    least, most = int(array.min()), int(array.max())
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max)
    return bool(max(-least, most) <= 2 ** (np.finfo(dtype).nmant + 1))


def _stack_numbers(column: list[Any], examples: list[Any], dtype: str | None) -> Array | None:
    numbers = np.array(column)
    has_ints = any(isinstance(value, int | np.integer) for value in examples)
    if has_ints and numbers.dtype.kind in "fc":  # numpy may have rounded them
        exact = _stack_arrays([np.asarray(value) for value in column])
        if exact is None:
            return None
        numbers = exact
    if numbers.dtype == object:
        return None
    if dtype and np.dtype(dtype).kind == "f" and _holds(np.dtype(dtype), numbers):
        return numbers.astype(dtype)
    return numbers


def _stack_arrays(arrays: list[Array]) -> Array | None:
    if len({array.shape for array in arrays}) != 1:
        return None
    dtype = common_dtype(arrays)
    if dtype is None:
        return None
    return np.stack(arrays, dtype=dtype, casting="unsafe")


def _stack_tensors(tensors: list[Any]) -> Any:
    if len({(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}) != 1:
        return None
    return sys.modules["torch"].stack(tensors)


class Slots:
    """The places of one field in a batch, which threads fill at once.

    The first array to arrive decides the shape of a block, into which all others of that shape go.
    """

    def __init__(self, count: int, pool: Pool) -> None:
        self._count = count
        self._pool = pool
        self._block: Array | None = None
        self._others: dict[int, Any] = {}
        self._lock = threading.Lock()

    def put(self, at: int, value: Any) -> None:
        """Keep a value. An array may be a view, or read-only."""
        if type(value) is Normalized:
            block = self.block_for(value.planes.shape, value.dtype)
            if block is None:
                self._others[at] = value.pixels()
            else:
                value.into(block[at])
            return
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            self._others[at] = value
            return
        block = self.block_for(value.shape, value.dtype)
        if block is None:
            self._others[at] = owned(value)
        else:
            copy_pixels(value, block[at, ...])

    def column(self) -> Column:
        """Return the block if it has all values, and else a list."""
        block = self._block
        if block is None:
            return [self._others[at] for at in range(self._count)]
        if not self._others:
            return block
        return [self._others[at] if at in self._others else block[at].copy() for at in range(self._count)]

    def block_for(self, shape: Shape, dtype: np.dtype[Any]) -> Array | None:
        """Return the memory for all values, or None if the block is for another shape or type."""
        if self._block is None:
            with self._lock:
                if self._block is None:
                    self._block = self._pool.empty((self._count, *shape), dtype)
        block = self._block
        if block is None or block.shape[1:] != shape or block.dtype != dtype:
            return None
        return block
