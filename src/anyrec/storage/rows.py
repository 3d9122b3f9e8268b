"""Reads the arrays that a file holds as numpy would: some of their rows, a box, or a whole `.npy`."""

import io
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import IO, Any

import numpy as np

from anyrec.schema import Array, Shape
from anyrec.storage.file import File
from anyrec.threads import Pool

NPY_HEADER_SIZE = slice(8, 10)  # in version 1, after the magic string and the version
MAX_HEADER_BYTES = 1 << 16  # more than numpy reads
GAP_BYTES = 4 << 10  # reading this much more costs less than another call
BOX_GAP_BYTES = 12 << 10  # the same where only a part of it is copied again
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


def read_box(file: File, start: int, shape: Shape, dtype: np.dtype[Any], box: Sequence[slice]) -> Array:
    """Return `array[box]` of the array in C order at `start`. There is a rising slice for each axis."""
    counts = []
    steps = []
    stride = math.prod(shape) * dtype.itemsize
    for side, part in zip(shape, box, strict=True):
        stride //= side or 1
        kept = range(side)[part]
        start += kept.start * stride
        counts.append(len(kept))
        steps.append(kept.step * stride)
    if 0 in counts:
        return np.empty(counts, dtype)
    return _read_runs(file, start, counts, steps, dtype)


def _read_runs(file: File, start: int, counts: list[int], steps: list[int], dtype: np.dtype[Any]) -> Array:
    """Each read takes a run of the last axes, as many of them as leave only small gaps."""
    cut = len(counts)
    size = dtype.itemsize
    while cut and (counts[cut - 1] == 1 or steps[cut - 1] - size <= BOX_GAP_BYTES):
        cut -= 1
        size += (counts[cut] - 1) * steps[cut]
    if size > MAX_SPAN_BYTES and size > math.prod(counts[cut:]) * dtype.itemsize:  # its gaps would burst the memory
        axis = next(axis for axis in range(cut, len(counts)) if counts[axis] > 1)
        halves = []
        for half in (range(counts[axis] // 2), range(counts[axis] // 2, counts[axis])):
            sides = [*counts[:axis], len(half), *counts[axis + 1 :]]
            halves.append(_read_runs(file, start + half.start * steps[axis], sides, steps, dtype))
        return np.concatenate(halves, axis, dtype=dtype)
    if not cut and (size < LARGE_ROW_BYTES or size > math.prod(counts) * dtype.itemsize):
        return np.ndarray(counts, dtype, file.read(start, size), strides=steps).copy()
    starts = [start]
    for count, step in zip(counts[:cut], steps, strict=False):
        starts = [at for first in starts for at in range(first, first + count * step, step)]
    runs = np.empty((len(starts), *counts[cut:]), dtype)
    if size * len(starts) == runs.nbytes:
        _fill(file, np.array(starts), size, runs)
    else:
        with file.reading(starts, [size] * len(starts)) as stored:
            for at, data in enumerate(stored):
                runs[at] = np.ndarray(counts[cut:], dtype, data, strides=steps[cut:])
    return runs.reshape(counts)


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
    version = np.lib.format.read_magic(stream)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    if version == (3, 0):  # it is version 2 in UTF-8, for which numpy has no public reader
        text = stream.read()[4:].decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return np.lib.format.read_array_header_2_0(stream)


def read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    """Do as `parse_header` does at the start of a stream, and leave that at the array's first byte."""
    start = stream.read(NPY_HEADER_SIZE.start)
    size = stream.read(2 if start.endswith(b"\1\0") else 4)
    return parse_header(start + size + stream.read(min(int.from_bytes(size, "little"), MAX_HEADER_BYTES)))


def npy_view(data: bytes | memoryview) -> Array:
    """Return the array in a `.npy` that anyrec wrote, without a copy."""
    start = NPY_HEADER_SIZE.stop + int.from_bytes(data[NPY_HEADER_SIZE], "little")
    shape, _, dtype = parse_header(bytes(data[:start]))
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
