"""Writes a source's decoded samples into the cache, and reads them from its mapped files."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs import field_values
from anyrec.errors import DataError, Error, StorageError
from anyrec.imaging.decoder import decoded_apart
from anyrec.keys import offsets_of
from anyrec.lazy import cached_property
from anyrec.progress import progress
from anyrec.schema import (
    Absent,
    Array,
    Column,
    Columns,
    Field,
    Picture,
    Region,
    Shape,
    Tile,
    array_bytes,
    evenly_spaced,
)
from anyrec.sources.base import (
    MAX_IN_SLICE,
    SMALL_SAMPLE_BYTES,
    Fields,
    Source,
    View,
    each_or_error,
    in_steps,
    window_size,
)
from anyrec.sources.facts import ReadCost
from anyrec.sources.options import WithOptions
from anyrec.storage.cache import MAPPED_ABOVE, CacheEntry, Contents
from anyrec.storage.local import LocalFile
from anyrec.threads import SERIAL, Pool

FIELDS = "fields.json"
PLACE = np.dtype([("offset", "<i8"), ("size", "<i8"), ("layout", "<i4")])
# In place of a layout's number:
PACKED = -1  # the value is stored as msgpack
UNCACHED = -2  # the value must be read from the source
DECODED_SLICE_BYTES = 8 << 20
PROBES = 32
MAX_DEPTH = 32
PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

ArrayType = tuple[str, Shape]

COPY_BYTES = 8 << 20  # what one thread copies at a time
ADVICE = "Name a folder on a larger disk with cache=, choose fewer fields, or free space with `anyrec cache clear`"


class CachedValue(NamedTuple):
    """One value as the cache holds it."""

    layout: ArrayType | int
    data: Any
    from_array: bool = False  # the source gave the whole column as an array


def estimated_bytes(source: Source) -> int:
    """Return the size of a source in the cache: exact for arrays of one shape, and from a few samples for the rest."""
    fixed = {name: field for name, field in source.schema.items() if field.dtype and field.shape}
    others = [name for name in source.schema if name not in fixed]
    sample_bytes = array_bytes(fixed) + PLACE.itemsize * len(source.schema)
    if others and len(source):
        probes = [_stored(source, np.array([at]), others)[0] for at in evenly_spaced(len(source), PROBES)]
        sample_bytes += sum(len(value.data) for probe in probes for value in probe.values()) // len(probes)
    return len(source) * sample_bytes


def fill(source: Source, folder: Path) -> None:
    """Write all samples into a cache entry's folder."""
    writers = {name: _FieldWriter(folder, number, field) for number, (name, field) in enumerate(source.schema.items())}
    with Pool() as pool:
        left = dict(writers)
        for name in source.cost.samples_per_chunk:
            if writers[name].write_tiles(source.tiles(name, pool), len(source)):
                del left[name]
        if left:
            _write_by_sample(source, left, pool)
    (folder / FIELDS).write_text(json.dumps({name: writer.finish() for name, writer in writers.items()}))


def _write_by_sample(source: Source, writers: dict[str, "_FieldWriter"], pool: Pool) -> None:
    fields = None
    if len(writers) < len(source.schema):
        fields = list(writers)
    step = window_size(estimated_bytes(source) // len(source), DECODED_SLICE_BYTES, MAX_IN_SLICE)
    slices = in_steps(range(len(source)), step)
    with progress("caching", len(source)) as advance:
        for samples in pool.prefetch(lambda part: _stored(source, part, fields), slices):
            for sample in samples:
                # Records of their own kind can have fields that the schema lacks. Those stay with the source.
                if not sample.keys() <= source.schema.keys():
                    sample.clear()
            for name, writer in writers.items():
                writer.write([sample.get(name, _UNCACHED) for sample in samples])
            advance(len(samples))


def _stored(source: Source, positions: Array, fields: Sequence[str] | None) -> list[dict[str, CachedValue]]:
    """Read samples for the cache. A damaged one has no fields here, so that reading it later raises its own error."""

    def read(part: Array) -> list[dict[str, CachedValue]]:
        columns: Columns = source.fetch(part, fields, SERIAL)
        found = {name: _values(source, name, column) for name, column in columns.items()}
        return [
            {name: values[at] for name, values in found.items() if name in source.schema or values[at] != _ABSENT}
            for at in range(len(part))
        ]

    return [{} if isinstance(sample, DataError) else sample for sample in each_or_error(read, positions)]


_UNCACHED = CachedValue(UNCACHED, b"")
_ABSENT = CachedValue(PACKED, field_values.encode("object", Absent.FIELD))


def _values(source: Source, name: str, column: Column) -> list[CachedValue]:
    if isinstance(column, np.ndarray):
        if not _is_numeric(column):
            return [_UNCACHED] * len(column)
        return [_raw(column[at, ...])._replace(from_array=True) for at in range(len(column))]
    has_ints = source.schema.get(name) == Field("number", "int64")

    def stored(value: Any) -> CachedValue:
        if _is_numeric(value) and value.ndim:
            return _raw(value)
        if has_ints and type(value) is int and abs(value) < 2**63:
            return _raw(np.asarray(value))
        if _packs_exactly(value):
            with suppress(DataError):
                return CachedValue(PACKED, field_values.encode("object", value))
        return _UNCACHED

    return list(map(stored, decoded_apart(column, str, SERIAL)))


def _is_numeric(value: Any) -> bool:
    """Subclasses and a dtype's metadata, such as a mask or an HDF5 enum's names, would be lost."""
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and not value.dtype.metadata


def _packs_exactly(value: Any, depth: int = 0) -> bool:
    """Tell whether msgpack gives the value back with the same types throughout."""
    kind = type(value)
    if kind in PLAIN_TYPES or value is Absent.FIELD:
        return True
    if isinstance(value, np.generic):
        return _is_numeric(np.asarray(value))
    if kind is np.ndarray and value.dtype != object:
        return value.dtype.kind in "biufcSU" and not value.dtype.metadata
    if depth > MAX_DEPTH:
        return False
    if kind is np.ndarray:
        items = value.flat
    elif kind is dict:
        items = [*value, *value.values()]
    elif kind in (list, tuple, set):
        items = value
    else:
        return False
    return all(type(item) in PLAIN_TYPES or _packs_exactly(item, depth + 1) for item in items)


def _raw(array: Array) -> CachedValue:
    return CachedValue((array.dtype.str, array.shape), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class _FieldWriter:
    """Opens its files for each write, as a source may have more fields than a process has descriptors."""

    def __init__(self, folder: Path, number: int, field: Field) -> None:
        self._values = folder / f"{number}.values"
        self._places = folder / f"{number}.places"
        self._field = field
        self._is_regular = True
        self._comes_in_arrays = True
        self._layouts: dict[ArrayType, int] = {}

    def finish(self) -> dict[str, Any]:
        """Return what a reader needs to know. Values of one layout need no list of places."""
        is_regular = self._is_regular and len(self._layouts) == 1
        if is_regular:
            self._places.unlink(missing_ok=True)
        return {"layouts": list(self._layouts), "regular": is_regular, "arrays": self._comes_in_arrays}

    def write(self, values: Sequence[CachedValue]) -> None:
        places = np.empty(len(values), PLACE)
        places["size"] = [len(value.data) for value in values]
        places["layout"] = [self._number_of(value.layout) for value in values]
        self._is_regular &= not places["layout"].any()
        self._comes_in_arrays &= all(value.from_array or value.layout == UNCACHED for value in values)
        with self._values.open("ab") as stream:
            places["offset"] = stream.tell() + offsets_of(places["size"])[:-1]
            stream.writelines(value.data for value in values)
        with self._places.open("ab") as stream:
            stream.write(places.tobytes())

    def _number_of(self, layout: ArrayType | int) -> int:
        if isinstance(layout, int):
            return layout
        return self._layouts.setdefault(layout, len(self._layouts))

    def write_tiles(self, tiles: Iterator[Tile] | None, count: int) -> bool:
        """Write a whole field by the file's chunks, so that each is inflated once. Tell whether that was possible."""
        sample = self._field.shape
        if tiles is None or not sample:
            return False
        with progress("caching", count * math.prod(sample)) as advance, self._values.open("wb") as stream:
            for corner, block in tiles:
                shape = (count, *sample[len(sample) - block.ndim + 1 :])  # a dialect may add a leading axis of 1
                # From the last axis that the block does not fill, its elements are contiguous in the file.
                cut = max((axis for axis, side in enumerate(shape) if block.shape[axis] < side), default=0)
                for run in np.ndindex(block.shape[:cut]):
                    place = np.add(corner, (*run, *[0] * (block.ndim - cut)))
                    stream.seek(int(np.ravel_multi_index(tuple(place), shape)) * block.itemsize, os.SEEK_SET)
                    stream.write(block[run].data)
                self._layouts[block.dtype.str, sample] = 0
                advance(block.size)
        return True


def cached(parts: Sequence[WithOptions], root: Path, build_id: str | None = None) -> list[Source]:
    """Build what is missing, unless the disk is too small for all of it.

    What code of an unknown version has made is shared only by calls with one `build_id`.
    """
    build_id = build_id or secrets.token_hex()
    entries = {part: part.samples_entry(root, build_id) for part in parts if len(part)}
    try:
        _check_room(entries, root)
        built = {part: Cached(part, entry) for part, entry in entries.items()}
    except Error:
        raise
    except OSError as error:
        raise StorageError(f"cannot build the cache in {root}: {error.strerror or error}. {ADVICE}") from error
    return [built.get(part, part) for part in parts]


def _check_room(entries: dict[WithOptions, CacheEntry], root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    missing = {part: entry for part, entry in entries.items() if entry.is_to_build()}
    for entry in missing.values():
        entry.make_room()
    needed = sum(map(estimated_bytes, missing))
    free = shutil.disk_usage(root).free
    if needed > free and any(entry.is_to_build() for entry in missing.values()):
        raise StorageError(
            f"the cache needs about {needed / 1e6:,.0f} MB, but {root} has {free / 1e6:,.0f} MB free. {ADVICE}"
        )


class Cached(View):
    """One file's decoded samples, from the cache. What the cache cannot hold is still read from the file."""

    def __init__(self, inner: WithOptions, entry: CacheEntry) -> None:
        super().__init__(inner)
        self._has_chosen_fields = inner.has_chosen_fields
        contents = entry.contents(partial(fill, inner))
        listed = json.loads(contents[FIELDS].tobytes())
        self._fields = {
            name: _Field(entry.path, contents, number, len(inner), self.schema[name].kind == "picture", **about)
            for number, (name, about) in enumerate(listed.items())
        }

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(self._fields if fields is None else fields)
        hits = [name for name in names if self._holds(name, positions, pool)]
        if not hits:
            return self.inner.fetch(positions, fields, pool)
        columns = {name: self._fields[name].take(name, positions, pool) for name in hits}
        if len(hits) < len(names):
            columns |= self.inner.fetch(positions, [name for name in names if name not in hits], pool)
        if fields is None:
            names = [name for name in names if self._is_listed(columns[name])]
        return {name: columns[name] for name in names}

    def _holds(self, name: str, positions: Array, pool: Pool) -> bool:
        if name not in self._fields:
            return False
        if pool.wants_files and self.schema[name].kind == "picture":
            return False
        return self._fields[name].has(positions)

    def _is_listed(self, column: Column) -> bool:
        """A field that none of the records has is left out, unless `open` was given its name."""
        if isinstance(column, np.ndarray) or self._has_chosen_fields:
            return True
        return any(value is not Absent.FIELD for value in column)

    @cached_property
    def cost(self) -> ReadCost:
        return ReadCost(sum(field.size for field in self._fields.values()) // len(self) + SMALL_SAMPLE_BYTES)


class _Field:
    """One field in the cache: rows of one array where all values have one layout, and else values by place."""

    def __init__(
        self,
        folder: Path,
        contents: Contents,
        number: int,
        count: int,
        holds_images: bool,
        layouts: list[Any],
        regular: bool,
        arrays: bool,
    ) -> None:
        self._layouts = layouts
        self._holds_images = holds_images
        self._comes_in_arrays = arrays
        self._bytes = contents[f"{number}.values"]
        self.size = len(self._bytes)
        self._rows: Array | None = None
        if regular:
            dtype, shape = layouts[0]
            self._rows = self._bytes.view(dtype).reshape(count, *shape)
        else:
            self._places = contents[f"{number}.places"].view(PLACE)
        self._file: LocalFile | None = None
        with suppress(StorageError):  # it only speeds up cold reads, and the entry may be gone already
            self._file = LocalFile(folder / f"{number}.values")

    def _readahead(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if self._file and self.size > MAPPED_ABOVE:
            self._file.readahead(offsets, sizes)

    def has(self, positions: Array) -> bool:
        return self._rows is not None or UNCACHED not in self._places["layout"][positions]

    def take(self, name: str, positions: Array, pool: Pool) -> Column:
        rows = self._rows
        if rows is None:
            return self._take_by_place(name, positions, pool)
        if rows.ndim == 1:
            return np.asarray(rows[positions])
        if pool.wants_region(name, rows.strides[0]):
            return [_region(rows[position]) for position in positions.tolist()]
        if len(positions) == 1:
            return rows[positions]
        size = rows.strides[0]
        out = pool.empty((len(positions), *rows.shape[1:]), rows.dtype)
        self._readahead((positions * size).tolist(), [size] * len(positions))

        def copy(span: range) -> None:
            rows.take(positions[span.start : span.stop], 0, out[span.start : span.stop], mode="clip")

        pool.map(copy, pool.slices(len(positions), window_size(size, COPY_BYTES, most=None)))
        return out

    def _take_by_place(self, name: str, positions: Array, pool: Pool) -> Column:
        places = self._places[positions]
        offsets = places["offset"].tolist()
        sizes = places["size"].tolist()
        layouts = places["layout"].tolist()
        if name in pool.lazy and pool.wants_region(name, max(sizes)) and all(map(self._has_axes, layouts)):
            return list(map(self._unread, offsets, sizes, layouts))
        self._readahead(offsets, sizes)
        if self._holds_images and PACKED not in layouts:
            return list(map(self._picture, offsets, sizes, layouts))
        values = list(map(self._value, offsets, sizes, layouts))
        if self._comes_in_arrays and len(set(layouts)) == 1:
            dtype, _ = self._layouts[layouts[0]]
            return np.array(values, dtype)
        return values

    def _has_axes(self, layout: int) -> bool:
        return layout != PACKED and bool(self._layouts[layout][1]) and not self._holds_images

    def _unread(self, offset: int, size: int, layout: int) -> Region:
        dtype, shape = self._layouts[layout]
        return _region(self._bytes[offset : offset + size].view(dtype).reshape(shape))

    def _picture(self, offset: int, size: int, layout: int) -> Picture:
        """Give an image without a copy, so that only what an op keeps of it is touched."""
        dtype, shape = self._layouts[layout]
        return Picture(self._bytes[offset : offset + size].view(dtype).reshape(shape))

    def _value(self, offset: int, size: int, layout: int) -> Any:
        data = self._bytes[offset : offset + size]
        if layout == PACKED:
            return field_values.decode("object", data.tobytes())
        dtype, shape = self._layouts[layout]
        if shape:
            return data.copy().view(dtype).reshape(shape)
        return data.view(dtype).item()


def _region(mapped: Array) -> Region:
    return Region.of(mapped.__getitem__, mapped.dtype, mapped.shape)
