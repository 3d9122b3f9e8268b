"""Reads one array or attribute of an HDF5 or MATLAB v7.3 file, or one column of a table."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from anyrec.errors import DataError, Error, FormatError
from anyrec.formats.hdf5.chunks import Chunks
from anyrec.formats.hdf5.handles import Located
from anyrec.formats.hdf5.layout import chunk_table, fill_value, filters_of, is_direct
from anyrec.formats.hdf5.nodes import MAX_DEPTH, ValueReader, child, facts_of, facts_of_type, member_names
from anyrec.formats.variables import Picks, Variable, batch_axes
from anyrec.schema import Array, Shape, Tile
from anyrec.storage.cache import CacheEntry
from anyrec.storage.kept import Kept
from anyrec.storage.rows import read_box, read_rows
from anyrec.threads import SERIAL, Pool

# What MATLAB, NetCDF, PyTables, HDF5's own conventions and anyrec keep for themselves.
_OWN = re.compile(
    r"MATLAB_.*|H5PATH|__anyrec__.*|DIMENSION_(LIST|LABELS)|REFERENCE_LIST|_Netcdf4.*|_NCProperties|_nc3_strict"
    r"|CLASS|NAME|TITLE|VERSION|FLAVOR|FILTERS|EXTDIM|NROWS|FIELD_\d+_(NAME|FILL)|PYTABLES_FORMAT_VERSION"
)

MIN_CACHED_CHUNKS = 512  # fewer are listed sooner than a cache entry is read


def user_attributes(node_id: Any) -> dict[str, Any]:
    """Return an object's attributes without the format's own. References and types that numpy lacks are None."""
    if not h5py.h5a.get_num_attrs(node_id):
        return {}
    stored = h5py.AttributeManager(h5py.HLObject(node_id))
    found = {}
    for name in stored:
        if not isinstance(name, str) or _OWN.fullmatch(name):
            continue
        try:
            value = stored[name]
        except (TypeError, OSError) as error:
            if isinstance(error, Error):
                raise
            value = h5py.Empty(None)
        found[name] = _decoded(value)
    return found


def _decoded(value: Any) -> Any:
    if isinstance(value, h5py.Empty | h5py.Reference):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        return list(map(_decoded, value))
    return value


class Hdf5Variable(Variable):
    """Reads an array's samples from its bytes where their layout is known, and all else through h5py."""

    def __init__(self, place: Located, name: str, node: Any, *, matlab: bool) -> None:
        self._facts = facts_of(node, matlab)
        super().__init__(place.handle.file, name, *self._facts)
        self._place = place
        self._matlab = matlab
        self._chunk: Shape | None = getattr(node, "chunks", None)
        self._filters = filters_of(node) if self._chunk else ()
        self._lacking = [step for step in self._filters if not h5py.h5z.filter_avail(step.number)]  # in h5py
        self._direct = False
        self._chunks: dict[int, Chunks | None] = {}
        self._stored_dtype = self._facts.dtype
        if self.kind in ("numeric", "cell"):
            self._stored_shape: Shape = node.shape
            self._stored_dtype = node.dtype
            is_complex = node.dtype.names and self.dtype.kind == "c"
            self._direct = math.prod(self.shape) > 0 and not is_complex and is_direct(node, self._filters)
        if self._direct and not self._chunk:
            self._start: int = node.id.get_offset()
            self._row_bytes = np.int64(math.prod(node.shape[1:]) * node.dtype.itemsize)

    @property
    def attrs(self) -> Mapping[str, Any]:
        with self._place.handle.opened() as opened:
            return user_attributes(opened.node(self._place.path).id)

    def _block(self, picks: Picks) -> Any:
        slices = tuple(pick for pick in picks if isinstance(pick, slice))
        if self._is_read_in_boxes and len(slices) == len(picks):
            return self._box(slices, None)
        if self._lacking:
            return self.values(self.stored(picks), self._facts)
        with self._place.handle.opened() as opened:
            return ValueReader(opened.root, self._matlab).block(opened.node(self._place.path), self._facts, picks)

    @property
    def _is_read_in_boxes(self) -> bool:
        return self._direct and self.kind == "numeric" and (not self._chunk or self._layout(0) is not None)

    def _box(self, box: tuple[slice, ...], kept: Kept | None) -> Array:
        if not self._is_read_in_boxes:
            return super()._box(box, kept)
        if self._matlab:
            box = box[::-1]
        chunks = self._chunk and self._layout(0)
        if chunks:
            found = chunks.box(box, kept)
        else:
            found = read_box(self.file, self._start, self._stored_shape, self._stored_dtype, box)
        if self._matlab:
            found = found.T
        return found.astype(self.dtype, copy=False)

    def stored(self, picks: Picks) -> Array:
        """Read a part of the elements as they are stored."""
        if not self._lacking:
            with self._place.handle.opened() as opened:
                return ValueReader(opened.root, self._matlab).stored(opened.node(self._place.path), picks)
        chunks = self._layout(0)
        if chunks is None:
            raise FormatError(
                f"{self.file.name}: {self.name} is compressed with {self._lacking[0]}, which anyrec does not support "
                "for such an array. Install hdf5plugin, and import it before you open the file"
            )
        rows = np.arange(len(self))[picks[0]]
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self._stored_dtype)[:, *picks[1:]]
        return chunks.take(rows, self._axes(0), self._stored_dtype, SERIAL)[:, *picks[1:]]

    def values(self, stored: Array, facts: Any) -> Array:
        """Turn stored elements into the values that `facts` describe."""
        with self._place.handle.opened() as opened:
            return ValueReader(opened.root, self._matlab).values(stored, facts)

    def members(self) -> Mapping[str, Variable]:
        if not self._matlab:
            return _columns(self, (), self._stored_dtype)
        if self.kind != "struct" or 0 in self.shape:
            return {}
        if self.name.count("/") > MAX_DEPTH:
            raise DataError(f"{self.file.name}: structs are nested past the limit of {MAX_DEPTH} levels")
        handle, path = self._place
        with handle.opened() as opened:
            node = opened.node(path)
            members = {}
            for name in member_names(node):
                place = Located(handle, f"{path}/{name}")
                members[name] = Hdf5Variable(place, f"{self.name}/{name}", child(node, name), matlab=True)
            return members

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        if self._direct and self.kind == "numeric":
            axes = self._axes(axis, reverse)
            if not self._chunk and axes[0] == 0:
                starts = rows * self._row_bytes + self._start
                return read_rows(self.file, starts, self._stored_shape[1:], self._stored_dtype, axes, dtype, pool)
            chunks = self._layout(axis)
            if chunks is not None:
                return chunks.take(rows, axes, dtype, pool)
        return super().take(rows, axis, dtype, pool, reverse=reverse)

    def tiles(self, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Iterator[Tile] | None:
        chunks = self._layout(axis)
        if chunks is None or self.kind != "numeric":
            return None
        return chunks.tiles(self._axes(axis, reverse), dtype, pool)

    def do_without_chunk_list(self) -> None:
        """Read through HDF5's own look-up if the list of all chunks is damaged, as that still finds many."""
        try:
            self._layout(0)
        except DataError:
            self._direct = False

    def samples_per_chunk(self, axis: int) -> int:
        stored_axis = self._axes(axis)[0]
        chunk = self._chunk
        if chunk is None:
            slabs = stored_axis and self._layout(axis)
            if not slabs:
                return 1
            chunk = slabs.chunk
        if stored_axis >= len(chunk):
            return 1
        return min(chunk[stored_axis], self.shape[axis])

    def _axes(self, sample_axis: int, reverse: bool = False) -> Shape:
        """Return the file's axes in a batch's order."""
        axes = batch_axes(len(self.shape), sample_axis, reverse)
        if self._matlab:  # it stores every array transposed
            return tuple(self.ndim - 1 - axis for axis in axes)
        return axes

    def _layout(self, axis: int) -> Chunks | None:
        """Return where the array's bytes lie, or None for one that only HDF5 itself can read."""
        if not self._direct:
            return None
        if axis not in self._chunks:
            self._chunks.setdefault(axis, self._find_layout(axis))  # threads that race get the same
        return self._chunks[axis]

    def _find_layout(self, axis: int) -> Chunks | None:
        shape, dtype = self._stored_shape, self._stored_dtype
        if self._chunk is None:
            return Chunks.of_contiguous(self.file, self.name, shape, dtype, self._start, self._axes(axis)[0])
        with self._place.handle.opened() as opened:
            fill = fill_value(opened.node(self._place.path))
        if math.prod(shape) < MIN_CACHED_CHUNKS * math.prod(self._chunk) and not self.file.remote:
            table = self._list_chunks()
        else:
            table = CacheEntry("chunks", [self.file], self._place.path).arrays(self._list_chunks)
        if not table:
            return None
        columns = table["offsets"], table["sizes"], table["skipped"]
        return Chunks(self.file, self.name, shape, self._chunk, dtype, fill, *columns, self._filters)

    def _list_chunks(self) -> dict[str, Array]:
        with self._place.handle.opened() as opened:
            return chunk_table(opened.node(self._place.path), self.file, is_filtered=bool(self._filters))


def _columns(table: Hdf5Variable, names: tuple[str, ...], dtype: np.dtype[Any]) -> dict[str, Variable]:
    """Return the columns of a table, or of its column at `names` that has columns itself."""
    if not table.shape or dtype.names in (None, ("real", "imag")):
        return {}
    return {name: _Column(table, (*names, name), dtype[name]) for name in dtype.names or ()}


class _Column(Variable):
    """One member of a compound type."""

    def __init__(self, table: Hdf5Variable, names: tuple[str, ...], stored: np.dtype[Any]) -> None:
        self._table = table
        self._names = names
        self._stored_dtype = stored
        self._facts = facts_of_type(table.shape, stored)
        super().__init__(table.file, "/".join([table.name, *names]), *self._facts)

    def members(self) -> Mapping[str, Variable]:
        return _columns(self._table, self._names, self._stored_dtype)

    def _of(self, rows: Array) -> Array:
        for name in self._names:
            rows = rows[name]
        return rows

    def _block(self, picks: Picks) -> Any:
        outer = self._table.ndim
        column = self._of(self._table.stored(picks[:outer]))
        return self._table.values(column[..., *picks[outer:]], self._facts)

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        if axis or reverse or {self.kind, self._table.kind} != {"numeric"} or self.dtype.kind == "c":
            return super().take(rows, axis, dtype, pool, reverse=reverse)
        return np.ascontiguousarray(self._of(self._table.take(rows, axis, self._table.dtype, pool)), dtype)

    def samples_per_chunk(self, axis: int) -> int:
        if axis >= self._table.ndim:
            return self.shape[axis]
        return self._table.samples_per_chunk(axis)
