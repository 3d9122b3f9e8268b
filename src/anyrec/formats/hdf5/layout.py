"""Asks HDF5 where an array's bytes lie, also those of a virtual dataset, and corrects the answers that are wrong."""

import array
import functools
import io
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np

from anyrec.errors import DataError, Error, FormatError
from anyrec.formats.hdf5.chunks import ChunkFilter
from anyrec.formats.variables import Picks, Variable
from anyrec.schema import Array, Shape
from anyrec.storage.file import File

MAX_CHUNKS = 1 << 28
MAX_CHUNK_BYTES = (1 << 32) - 1


def filters_of(node: h5py.Dataset) -> tuple[ChunkFilter, ...]:
    """Return the filters in the order in which they were applied."""
    properties = node.id.get_create_plist()
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple(ChunkFilter(number, settings, name.decode(errors="replace")) for number, _, settings, name in found)


def is_direct(node: h5py.Dataset, filters: tuple[ChunkFilter, ...]) -> bool:
    """Tell whether the file holds numpy's own bytes, behind filters that we can undo."""
    if not node.shape or node.dtype.hasobject or node.dtype.shape or not _is_numpys(node.id.get_type()):
        return False
    if not node.chunks:
        # Behind a user block, HDF5 gives an offset even for an array that was never written.
        return node.id.get_offset() is not None and node.id.get_storage_size() > 0
    return all(step.is_known for step in filters) and hasattr(node.id, "chunk_iter")


def _is_numpys(stored: Any) -> bool:
    """Tell whether a type's bytes mean what those of its dtype do."""
    if stored.get_size() != stored.dtype.itemsize:
        return False
    if isinstance(stored, h5py.h5t.TypeCompoundID) and stored.dtype.names:
        return all(_is_numpys(stored.get_member_type(at)) for at in range(stored.get_nmembers()))
    if isinstance(stored, h5py.h5t.TypeStringID):
        return bool(stored.get_strpad() != h5py.h5t.STR_SPACEPAD)
    return isinstance(stored, h5py.h5t.TypeBitfieldID) or stored == h5py.h5t.py_create(stored.dtype, logical=True)


def fill_value(node: h5py.Dataset) -> Any:
    """Return what h5py reads from a chunk that was never written."""
    properties = node.id.get_create_plist()
    is_defined = properties.fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
    if is_defined and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        return node.fillvalue
    return np.zeros((), node.dtype)


def chunk_table(node: h5py.Dataset, file: File, *, is_filtered: bool) -> dict[str, Array]:
    """Return `offsets`, `sizes` and the `skipped` filters by place in the grid of chunks, or nothing if in doubt."""
    name = node.name.lstrip("/")
    grid = [-(-side // step) for side, step in zip(node.shape, node.chunks, strict=True)]
    if math.prod(grid) > MAX_CHUNKS:
        raise DataError(f"{name} claims {math.prod(grid):,} chunks, past the limit of {MAX_CHUNKS:,}")
    listed = _listed_chunks(node)
    offsets, sizes, filter_masks = listed[:, :3].T
    places = listed[:, 3:] // node.chunks
    if _omits_user_block():
        offsets = offsets + node.file.userblock_size

    # The last chunk is the one that a wrong listing puts where no chunk is.
    has_late_unlimited_axis = node.maxshape.count(None) == 1 and node.maxshape[0] is not None
    if len(listed) and has_late_unlimited_axis and not _is_at(node, places[-1], file, offsets[-1]):
        places = _corrected_places(node, places)
        if not _is_at(node, places[-1], file, offsets[-1]):
            return {}

    has_valid_places = (places >= 0).all() and (places < grid).all()
    has_valid_sizes = (sizes > 0).all() and (sizes <= MAX_CHUNK_BYTES).all()
    dtypes = {"offsets": "int64", "sizes": "uint32", "skipped": "uint8"}
    table = {column: np.zeros(grid, dtype) for column, dtype in dtypes.items()}
    if has_valid_places and has_valid_sizes:
        table["offsets"][*places.T] = offsets
        table["sizes"][*places.T] = sizes
        table["skipped"][*places.T] = filter_masks
    if np.count_nonzero(table["sizes"]) != len(listed):
        raise DataError(f"the list of {name}'s chunks is damaged. `anyrec repair` saves the samples that can be found")

    # A writer may leave the chunks that overhang the edge unfiltered, which h5py has no way to tell us.
    overhangs = ((places + 1) * node.chunks > node.shape).any(axis=1)
    edge_sizes = sizes[overhangs & (filter_masks == 0)]
    if is_filtered and len(edge_sizes) and (edge_sizes == math.prod(node.chunks) * node.dtype.itemsize).all():
        return {}
    return table


def _listed_chunks(node: h5py.Dataset) -> Array:
    """Return a row for each stored chunk: its offset, size and filter mask, and its first element's coordinates."""
    numbers = array.array("q")
    node.id.chunk_iter(lambda it: numbers.extend((it.byte_offset, it.size, it.filter_mask, *it.chunk_offset)))
    return np.array(numbers, np.int64).reshape(-1, 3 + node.ndim)


def _is_at(node: h5py.Dataset, place: Array, file: File, offset: int) -> bool:
    """Tell whether the look-up that HDF5's own reads use finds the bytes at `offset` for this place in the grid."""
    try:
        _, data = node.id.read_direct_chunk(tuple((place * node.chunks).tolist()))
    except (RuntimeError, ValueError, OSError) as error:
        if isinstance(error, Error):
            raise
        return False
    return bool(data) and file.peek(int(offset), len(data)) == data


def _corrected_places(node: h5py.Dataset, places: Array) -> Array:
    """Return the true places of the chunks of an extensible array, HDF5 1.10's index for one unlimited axis.

    It numbers chunks with that axis moved to the front. `chunk_iter` decodes the numbers as if it had stayed.
    """
    axis = node.maxshape.index(None)
    limits = [-(-side // step) for side, step in zip(node.maxshape, node.chunks, strict=True) if side is not None]
    numbers = places[:, axis]
    for column, limit in zip(places.T[axis + 1 :], limits[axis:], strict=True):
        numbers = numbers * limit + column
    layers, within = np.divmod(numbers, math.prod(limits))
    columns = list(np.unravel_index(within, limits))
    columns.insert(axis, layers)
    return np.stack(columns, axis=1)


@functools.cache
def _omits_user_block() -> bool:
    """Tell whether this HDF5 counts a chunk's offset from the end of the user block, as those before 1.14.4 do."""
    stream = io.BytesIO()
    content = b"a chunk"
    with h5py.File(stream, "w", userblock_size=512) as root:
        node = root.create_dataset("x", data=np.frombuffer(content, np.uint8), chunks=True)
        offset = _listed_chunks(node)[0, 0]
    return not stream.getvalue().startswith(content, offset)


class _Part(NamedTuple):
    target: list[Array]
    variable: Variable
    source: list[Array]


def _places(space: Any, shape: Shape, where: str) -> list[Array]:
    """Return the selected places along each axis."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return list(map(np.arange, shape))
    if not space.is_regular_hyperslab():
        raise FormatError(f"{where} maps a region that is no regular block, which anyrec does not support")
    axes = list(zip(*space.get_regular_hyperslab(), strict=True))
    if any(h5py.h5s.UNLIMITED in axis for axis in axes):
        raise FormatError(f"{where} maps a region without an end, which anyrec does not support")
    return [
        (start + stride * np.arange(count)[:, None] + np.arange(block)).ravel() for start, stride, count, block in axes
    ]


def _long_axes(places: list[Array]) -> list[int]:
    return [axis for axis, along in enumerate(places) if len(along) != 1]


class Virtual(Variable):
    """A virtual dataset. `outline` has its shape, type and attributes, and `find` gives a source's variable."""

    def __init__(self, outline: Variable, sources: list[Any], fill: Any, find: Callable[[str, str], Variable]) -> None:
        super().__init__(outline.file, outline.name, outline.kind, outline.shape, outline.dtype)
        self._outline = outline
        self._fill = fill
        self._parts = [self._part(stated, find) for stated in sources]
        self._bounds = np.array([[(along[0], along[-1]) for along in part.target] for part in self._parts])

    def _part(self, stated: Any, find: Callable[[str, str], Variable]) -> _Part:
        where = f"{self.file.name}: the virtual dataset {self.name}"
        target = _places(stated.vspace, self.shape, where)
        variable = find(stated.file_name, stated.dset_name)
        if variable.kind == "object":
            variable[...]  # raises, naming the cause
        part = _Part(target, variable, _places(stated.src_space, variable.shape, where))
        sides = [[len(places[axis]) for axis in _long_axes(places)] for places in (part.target, part.source)]
        is_inside = len(part.source) == variable.ndim and all(
            len(along) and along[-1] < side for along, side in zip(part.source, variable.shape, strict=True)
        )
        if not is_inside or math.prod(sides[0]) != math.prod(sides[1]):
            raise DataError(f"{where} needs other elements than {variable.file.name} has in {variable.name}")
        if sides[0] != sides[1]:
            raise FormatError(
                f"{where} reshapes {variable.name} of {variable.file.name}, which anyrec does not support"
            )
        return part

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._outline.attrs

    def _block(self, picks: Picks) -> Any:
        wanted = [_wanted(pick, side) for pick, side in zip(picks, self.shape, strict=True)]
        out = np.full(list(map(len, wanted)), self._fill, self.dtype)
        is_near = np.ones(len(self._parts), bool)
        for axis, along in enumerate(wanted[: self.ndim * bool(self._parts)]):
            firsts, lasts = self._bounds[:, axis].T
            is_near &= along.searchsorted(firsts) < along.searchsorted(lasts, "right")
        for at in np.flatnonzero(is_near).tolist():
            _copy(self._parts[at], wanted, out)
        return out


def _wanted(pick: slice | Array, side: int) -> Array:
    if isinstance(pick, slice):
        return np.arange(*pick.indices(side))
    return pick


def _copy(part: _Part, wanted: list[Array], out: Array) -> None:
    """Copy what a source has of the wanted places."""
    slots = []
    steps = []
    for along, mapped in zip(wanted, part.target, strict=True):
        found = mapped.searchsorted(along).clip(max=len(mapped) - 1)
        slots.append(np.flatnonzero(mapped[found] == along))
        steps.append(found[slots[-1]])
    if not all(map(len, slots)):
        return
    places = list(part.source)
    for target_axis, axis in zip(_long_axes(part.target), _long_axes(part.source), strict=True):
        places[axis] = places[axis][steps[target_axis]]
    first, others = places[:1], places[1:]
    block = part.variable._block((*first, *(slice(along[0], along[-1] + 1) for along in others)))
    within = [*(np.arange(len(along)) for along in first), *(along - along[0] for along in others)]
    out[np.ix_(*slots)] = block[np.ix_(*within)].reshape(list(map(len, slots)))
