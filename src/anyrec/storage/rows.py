"""Reads the arrays that a file holds as numpy would: some of their rows, or a whole `.npy`."""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np

from anyrec.schema import Array, Shape
from anyrec.storage.file import File
from anyrec.threads import Pool

NPY_HEADER_SIZE = slice(8, 10)  # in version 1, after the magic string and the version
GAP_BYTES = 4 << 10  # reading this much more costs less than another call
MAX_SPAN_BYTES = 16 << 20
SHARED_BYTES = 1 << 20  # one thread's task
LARGE_ROW_BYTES = 16 << 10  # from here on, a copy costs more than a call's bookkeeping


def read_rows(
    file: File, starts: Array, shape: Shape, stored: np.dtype[Any], axes: Shape, dtype: np.dtype[Any], pool: Pool
) -> Array:
    """Return the rows at these offsets, each of `shape` and type `stored`, transposed by `axes` and cast to `dtype`."""
    size = math.prod(shape) * stored.itemsize
    if len(starts) == 1 and size < LARGE_ROW_BYTES:
        row = np.ndarray((1, *shape), stored, file.read_many([starts.item()], [size])[0])
        return row.transpose(axes).astype(dtype, order="C")
    is_as_stored = dtype == stored and axes == tuple(range(len(axes)))
    if is_as_stored:
        rows = pool.empty((len(starts), *shape), stored)
        _fill(file, starts, size, rows)
        return rows
    out = pool.empty((len(starts), *(shape[axis - 1] for axis in axes[1:])), dtype)

    def convert(span: range) -> None:
        rows = np.empty((len(span), *shape), stored)
        _fill(file, starts[span.start : span.stop], size, rows)
        out[span.start : span.stop] = rows.transpose(axes)

    if file.remote or out.nbytes < SHARED_BYTES:  # a server's reads are best asked for at once
        convert(range(len(starts)))
    else:
        pool.map(convert, pool.slices(len(starts), max(1, SHARED_BYTES // size)))
    return out


def _fill(file: File, starts: Array, size: int, out: Array) -> None:
    count = len(starts)
    target = out.reshape(-1).view(np.uint8)
    if count <= 1:
        file.read_into(starts.tolist(), size, target.data)
        return
    first = int(starts.min())
    span = int(starts.max()) + size - first
    if span == count * size and (np.diff(starts) == size).all():
        file.read_into([first], span, target.data)
    elif size < GAP_BYTES and span <= min(count * GAP_BYTES, MAX_SPAN_BYTES):
        at_each_byte = np.ndarray((span - size + 1,), f"V{size}", file.read(first, span), strides=(1,))
        target.view(f"V{size}")[:] = at_each_byte[starts - first]
    elif size < LARGE_ROW_BYTES:
        target.data[:] = b"".join(file.read_many(starts.tolist(), [size] * count))
    else:
        file.read_into(starts.tolist(), size, target.data)


@lru_cache(maxsize=256)  # a dataset's arrays mostly share their shapes
def parse_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the type."""
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def npy_view(data: bytes | memoryview) -> Array:
    """Return the array in a `.npy` that anyrec wrote, without a copy."""
    start = NPY_HEADER_SIZE.stop + int.from_bytes(data[NPY_HEADER_SIZE], "little")
    shape, _, dtype = parse_header(bytes(data[:start]))
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
