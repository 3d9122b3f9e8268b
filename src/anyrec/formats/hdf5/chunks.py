"""Reads the chunks of an HDF5 array and undoes their filters, on threads and without h5py's global lock."""

import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import deflate
import numpy as np

from anyrec.errors import DataError
from anyrec.lazy import cached_property
from anyrec.schema import Array, Shape, Tile
from anyrec.storage.file import File
from anyrec.storage.kept import Kept
from anyrec.storage.rows import read_box, read_rows
from anyrec.threads import Pool

Buffer: TypeAlias = Any  # bytes, or anything else that has them
Settings: TypeAlias = tuple[int, ...]

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
CHECKSUM_BYTES = 4
_BLOCKS_HEAD = struct.Struct(">QI")  # the size of all, and of each block
_BLOSC_HEAD = struct.Struct("<4xI4xI")  # the sizes before and after compression
_BITSHUFFLE_GROUP = 8  # elements
_BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD = 2, 3

TASK_BYTES = 16 << 20
STRIP_BYTES = 4 << 20
TILE_BYTES = 96 << 20
SLAB_BYTES = 1 << 20
SMALL_SLAB_BYTES = 1024
SHARED_BYTES = 256 << 10  # less is not worth handing to other threads
SHARED_CHUNK_BYTES = 8 << 10  # a smaller one inflates sooner than the GIL changes hands
FEW_ROWS = 8

_RECENT = Kept(16 << 20)  # for those who slice an array row by row


class ChunkFilter(NamedTuple):
    """One step of an array's pipeline."""

    number: int
    settings: Settings
    name: str

    def __str__(self) -> str:
        return f"{self.name or 'a filter'} (filter {self.number})"

    @property
    def is_known(self) -> bool:
        """Whether `unfiltered` can undo it."""
        return self.number in _UNDO


def unfiltered(data: Buffer, filters: tuple[ChunkFilter, ...], skipped: int, size: int) -> Buffer:
    """Return a chunk's `size` bytes. `skipped` has a bit for each filter that was not applied to it."""
    if len(filters) == 1 and not skipped:
        return _UNDO[filters[0].number](data, size, filters[0].settings)
    applied = [step for at, step in enumerate(filters) if not skipped >> at & 1]
    while applied:
        number, settings, _ = applied.pop()
        checksums = sum(step.number == FLETCHER32 for step in applied)
        data = _UNDO[number](data, size + checksums * CHECKSUM_BYTES, settings)
    return data


def _codecs() -> Any:
    import imagecodecs

    return imagecodecs


def _unshuffle(data: Buffer, size: int, settings: Settings) -> Buffer:
    width = settings[0]
    if width <= 1:
        return data
    shuffled = np.frombuffer(data, np.uint8)
    whole = len(shuffled) // width * width
    out = np.empty_like(shuffled)
    for at, plane in enumerate(shuffled[:whole].reshape(width, -1)):
        out[at:whole:width] = plane
    out[whole:] = shuffled[whole:]
    return out.data


def _check_fletcher32(data: Buffer, size: int, settings: Settings) -> Buffer:
    content = memoryview(data)[:-CHECKSUM_BYTES]
    right = _codecs().h5checksum_fletcher32(content).to_bytes(CHECKSUM_BYTES, "little")
    swapped = bytes(right[at] for at in (1, 0, 3, 2))  # as HDF5 wrote it before 1.6.3
    if bytes(data[-CHECKSUM_BYTES:]) not in (right, swapped):
        raise ValueError("its checksum is wrong")
    return content


def _from_blosc(data: Buffer, size: int, settings: Settings) -> Buffer:
    if _BLOSC_HEAD.unpack_from(data) != (size, len(data)):  # the library trusts these
        raise ValueError("its Blosc header states other sizes")
    return _codecs().blosc_decode(data, numthreads=1, out=size)


def _from_lz4_block(data: Buffer, size: int) -> Buffer:
    import lz4.block

    return lz4.block.decompress(data, size)


def _from_zstd(data: Buffer, size: int, settings: Settings = ()) -> Buffer:
    return _codecs().zstd_decode(data, out=size)


def _blocks(data: Buffer, size: int, covered: int) -> Iterator[tuple[Buffer, int]]:
    """Yield the blocks that hold the first `covered` bytes, each with its full size. The rest comes with size 0."""
    stated, block_size = _BLOCKS_HEAD.unpack_from(data)
    if stated != size or not block_size:
        raise ValueError("its header states other sizes")
    rest = memoryview(data)[_BLOCKS_HEAD.size :]
    for start in range(0, covered, block_size):
        end = 4 + struct.unpack_from(">I", rest)[0]
        yield rest[4:end], min(block_size, covered - start)
        rest = rest[end:]
    yield rest, 0


def _from_lz4(data: Buffer, size: int, settings: Settings) -> Buffer:
    blocks = _blocks(data, size, size)
    return b"".join(block if len(block) == full else _from_lz4_block(block, full) for block, full in blocks if full)


def _from_bitshuffle(data: Buffer, size: int, settings: Settings) -> Buffer:
    width, block_elements, compression = (*settings[2:], 0, 0)[:3]
    if compression:
        decompress = {_BITSHUFFLE_LZ4: _from_lz4_block, _BITSHUFFLE_ZSTD: _from_zstd}[compression]
        block_elements = _BLOCKS_HEAD.unpack_from(data)[1] // width
        blocks = _blocks(data, size, size - size % (_BITSHUFFLE_GROUP * width))
        data = b"".join(decompress(block, full) if full else block for block, full in blocks)
    if len(data) != size or size % width:
        raise ValueError(f"it holds {len(data)} bytes, not {size}")
    elements = np.frombuffer(data, f"V{width}")
    return _codecs().bitshuffle_decode(elements, blocksize=block_elements).tobytes()


_UNDO: dict[int, Callable[[Buffer, int, Settings], Buffer]] = {
    DEFLATE: lambda data, size, _: deflate.zlib_decompress(data, size),
    SHUFFLE: _unshuffle,
    FLETCHER32: _check_fletcher32,
    32000: lambda data, size, _: _codecs().lzf_decode(data, out=size),
    32001: _from_blosc,
    32004: _from_lz4,
    32008: _from_bitshuffle,
    32015: _from_zstd,
}


class LayerRows(NamedTuple):
    """Holds the wanted samples that lie in one layer of chunks."""

    layer: int
    slots: Any  # in the output
    within: Any  # in the chunk


class Strip(NamedTuple):
    """Holds neighbouring chunks of a layer, which are copied to the output in one step."""

    places: list[Shape]  # in the grid
    target: tuple[slice, ...]  # in the output
    used: tuple[slice, ...]  # of the strip


@dataclass(frozen=True)
class Chunks:
    """Reads one array's chunks. All shapes are in the order of the file's axes."""

    file: File
    name: str
    shape: Shape
    chunk: Shape
    dtype: np.dtype[Any]
    fill: Any
    offsets: Array  # by place in the grid of chunks
    sizes: Array  # 0 for a chunk that was never written
    skipped: Array  # a bit for each filter that was not applied
    filters: tuple[ChunkFilter, ...] = ()
    padded: bool = True  # chunks at the edge are stored at full size

    @classmethod
    def of_contiguous(
        cls, file: File, name: str, shape: Shape, dtype: np.dtype[Any], start: int, axis: int
    ) -> "Chunks":
        """Cut an array that has no chunks into slabs, which are each one read. `axis` counts the samples."""
        strides = [math.prod(shape[cut + 1 :]) * dtype.itemsize for cut in range(len(shape))]
        cut = next(cut for cut, stride in enumerate(strides) if stride <= SLAB_BYTES)
        slab_bytes = SLAB_BYTES
        if cut == axis:
            slab_bytes = SMALL_SLAB_BYTES  # which leaves other samples out
        thickness = min(shape[cut], max(1, slab_bytes // strides[cut]))
        chunk = (1,) * cut + (thickness,) + shape[cut + 1 :]

        corners = np.ix_(*(np.arange(0, side, step) for side, step in zip(shape, chunk, strict=True)))
        offsets = start + np.ravel_multi_index(corners, shape) * dtype.itemsize
        thicknesses = np.minimum(thickness, shape[cut] - corners[cut])  # the last slab may be thinner
        sizes = np.broadcast_to(thicknesses * strides[cut], offsets.shape)
        skipped = np.broadcast_to(0, offsets.shape)
        return cls(file, name, shape, chunk, dtype, 0, offsets, sizes, skipped, padded=False)

    @cached_property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    def take(self, rows: Array, axes: Shape, dtype: np.dtype[Any], pool: Pool) -> Array:
        """Read the samples at `rows`. `axes` lists the file's axes in the output's order, the sample axis first."""
        if axes[0] == 0 and self.chunk[1:] == self.shape[1:]:
            return self._take_whole(rows, axes, dtype, pool)
        return self._gather(rows, axes, [range(self.shape[axis]) for axis in axes[1:]], dtype, pool)

    def _take_whole(self, rows: Array, axes: Shape, dtype: np.dtype[Any], pool: Pool) -> Array:
        """Read samples that each lie within one chunk, which needs little planning."""
        depth = self.chunk[0]
        offsets, sizes, skipped = self._columns
        if not self.filters and self._is_all_written:
            starts = offsets[rows // depth] + rows % depth * (self._chunk_bytes // depth)
            return read_rows(self.file, starts, self.shape[1:], self.dtype, axes, dtype, pool)
        if len(rows) == 1:
            layer, row = divmod(rows.item(), depth)
            start = offsets.item(layer)
            chunk = self._unpack(self.file.read_many([start], [sizes.item(layer)])[0], start, skipped.item(layer))
            return chunk[row : row + 1].transpose(axes).astype(dtype, order="C")
        out = pool.empty((len(rows), *(self.shape[axis] for axis in axes[1:])), dtype)
        as_stored = out.transpose(np.argsort(axes)) if len(axes) > 2 else out
        slots: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for slot, row in enumerate(rows.tolist()):
            slots[row // depth].append((slot, row % depth))
        layers = sorted(slots)

        def run(span: range) -> None:
            own = layers[span.start : span.stop]
            starts = list(map(offsets.item, own))
            with self.file.reading(starts, list(map(sizes.item, own))) as stored:
                for layer, chunk in zip(own, map(self._unpack, stored, starts, map(skipped.item, own)), strict=True):
                    if len(slots[layer]) > FEW_ROWS:
                        targets, within = np.array(slots[layer]).T
                        as_stored[targets] = chunk[within]
                        continue
                    for slot, row in slots[layer]:
                        as_stored[slot] = chunk[row]

        if len(layers) * self._chunk_bytes < SHARED_BYTES or self._chunk_bytes < SHARED_CHUNK_BYTES:
            run(range(len(layers)))
        else:
            pool.map(run, pool.slices(len(layers), max(1, TASK_BYTES // self._chunk_bytes)))
        return out

    @cached_property
    def _columns(self) -> tuple[Array, Array, Array]:
        return self.offsets.ravel(), self.sizes.ravel(), self.skipped.ravel()

    @cached_property
    def _is_all_written(self) -> bool:
        return bool((self.sizes == self._chunk_bytes).all())

    def box(self, box: Sequence[slice], kept: Kept | None) -> Array:
        """Return `array[box]`, for a rising slice of each axis. The chunks that it needs only in part are kept."""
        sides = [range(side)[part] for side, part in zip(self.shape, box, strict=True)]
        out = np.empty(list(map(len, sides)), self.dtype)
        kept = kept or _RECENT
        pieces = [tuple(zip(*along, strict=True)) for along in itertools.product(*map(_pieces, sides, self.chunk))]
        # A server is asked for all at once. With nothing to read, this still tells if the file has changed.
        missing = [place for place, _, _ in pieces if self.file.remote and (self._token, place) not in kept]
        stored = self.file.read_many(list(map(self.offsets.item, missing)), list(map(self.sizes.item, missing)))
        fetched = dict(zip(missing, stored, strict=True))
        for place, target, within in pieces:
            part = out[target]
            if not self.filters and self.sizes.item(place) == self._chunk_bytes > SHARED_BYTES and not fetched:
                part[...] = read_box(self.file, self.offsets.item(place), self.chunk, self.dtype, within)
            elif part.nbytes == self._chunk_bytes and (self._token, place) not in kept:
                part[...] = self._chunk_at(place, fetched)
            else:
                part[...] = kept.get((self._token, place), partial(self._chunk_at, place, fetched))[within]
        return out

    @cached_property
    def _token(self) -> object:
        """Stands for this array among the kept chunks, and keeps no file open."""
        return object()

    def _chunk_at(self, place: Shape, fetched: dict[Shape, bytes]) -> Array:
        offset = self.offsets.item(place)
        data = fetched.get(place) or self.file.read(offset, self.sizes.item(place))
        return self._unpack(data, offset, self.skipped.item(place))

    def tiles(self, axes: Shape, dtype: np.dtype[Any], pool: Pool) -> Iterator[Tile]:
        """Read the whole array in blocks of whole chunks, and yield each with its corner."""
        shape = [self.shape[axis] for axis in axes]
        tile = [self.chunk[axis] for axis in axes]
        for axis in reversed(range(len(axes))):  # the last axes grow first, so a tile's runs are long
            times = max(1, TILE_BYTES // (math.prod(tile) * dtype.itemsize))
            tile[axis] = min(shape[axis], tile[axis] * times)
        starts = [range(0, side, step) for side, step in zip(shape, tile, strict=True)]
        for corner in itertools.product(*starts):
            rows, *box = (range(at, min(at + step, side)) for at, step, side in zip(corner, tile, shape, strict=True))
            yield corner, self._gather(np.arange(rows.start, rows.stop), axes, box, dtype, pool)

    def _gather(self, rows: Array, axes: Shape, box: Sequence[range], dtype: np.dtype[Any], pool: Pool) -> Array:
        """Read the part `box` of each sample at `rows`."""
        out = pool.empty((len(rows), *map(len, box)), dtype)
        strips = self._strips(axes, box)
        work = list(itertools.product(_by_layer(rows, self.chunk[axes[0]]), strips))
        tables = [table.transpose(axes) for table in (self.offsets, self.sizes, self.skipped)]

        def run(span: range) -> None:
            part = work[span.start : span.stop]
            places = [(wanted.layer, *place) for wanted, strip in part for place in strip.places]
            index = tuple(np.array(places).T)
            offsets, sizes, skipped = (table[index].tolist() for table in tables)
            with self.file.reading(offsets, sizes) as stored:
                chunks = map(self._unpack, stored, offsets, skipped)
                for wanted, (strip_places, target, used) in part:
                    if len(strip_places) == 1:
                        found = next(chunks)
                    else:
                        found = self._joined(chunks, len(strip_places), dtype)
                    out[wanted.slots, *target] = found.transpose(axes)[wanted.within, *used]

        per_task = max(1, TASK_BYTES // (self._chunk_bytes * len(strips[0].places)))
        pool.map(run, pool.slices(len(work), per_task))
        return out

    def _strips(self, axes: Shape, box: Sequence[range]) -> list[Strip]:
        """Cover the part `box` of one layer with strips."""
        depth, *steps = (self.chunk[axis] for axis in axes)
        widths = [1] * len(steps)
        # Transposed one by one, MATLAB's chunks would scatter short runs over the output. Joined, they give whole rows.
        if widths and axes[-1] == 0 and depth == 1:
            widths[-1] = max(1, STRIP_BYTES // self._chunk_bytes)
        strips = [Strip([()], (), ())]
        for span, step, width in zip(box, steps, widths, strict=True):
            edges = itertools.pairwise([*span[:: step * width], span.stop])
            narrower = []
            for (places, target, used), (start, stop) in itertools.product(strips, edges):
                places = [(*place, at) for place in places for at in range(start // step, -(-stop // step))]
                part = slice(start - span.start, stop - span.start)
                narrower.append(Strip(places, (*target, part), (*used, slice(stop - start))))
            strips = narrower
        return strips

    def _joined(self, chunks: Iterator[Array], count: int, dtype: np.dtype[Any]) -> Array:
        """Join chunks along the file's first axis. Each is cast as it comes, while the processor's cache has it."""
        joined = np.empty((count, *self.chunk), dtype)
        for at in range(count):
            joined[at] = next(chunks)
        return joined.reshape(-1, *self.chunk[1:])

    def _unpack(self, data: Any, offset: int, skipped: int) -> Array:
        if not data:
            return np.broadcast_to(self.fill, self.chunk)
        try:
            if self.filters:
                data = unfiltered(data, self.filters, skipped, self._chunk_bytes)
            elif not self.padded:
                data = data.ljust(self._chunk_bytes, b"\0")
            if len(data) != self._chunk_bytes:
                raise ValueError(f"it holds {len(data)} bytes, not {self._chunk_bytes}")
            return np.ndarray(self.chunk, self.dtype, data)
        except Exception as error:  # each codec has an error class of its own
            raise DataError(
                f"{self.file.name}: the chunk of {self.name} at offset {offset} is damaged ({error}). "
                "`anyrec repair` saves the other samples"
            ) from error


def _pieces(side: range, thickness: int) -> Iterator[tuple[int, slice, slice]]:
    """Follow one side of a box. Yield each chunk's number, with the places in the box and in the chunk."""
    at = 0
    while at < len(side):
        number, first = divmod(side[at], thickness)
        count = min(len(side) - at, len(range(first, thickness, side.step)))
        yield number, slice(at, at + count), slice(first, first + count * side.step, side.step)
        at += count


def _by_layer(rows: Array, depth: int) -> list[LayerRows]:
    """Sort the rows into layers of chunks, which are each `depth` samples deep."""
    order = np.argsort(rows, kind="stable")
    layers, within = np.divmod(rows[order], depth)
    starts = np.flatnonzero(np.diff(layers, prepend=-1)).tolist()
    return [
        LayerRows(int(layers[start]), _as_slice(order[start:end]), _as_slice(within[start:end]))
        for start, end in itertools.pairwise([*starts, len(rows)])
    ]


def _as_slice(index: Array) -> slice | Array:
    """Return a slice where one will do, as it spares numpy a copy."""
    if len(index) > 1 and (np.diff(index) != 1).any():
        return index
    first = int(index[0])
    return slice(first, first + len(index))
