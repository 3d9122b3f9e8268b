"""Writes a source's decoded samples into a cache entry: for each field its values end to end, and where each lies."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from anyrec.codecs import cells
from anyrec.containers.variables import Tile
from anyrec.errors import DataError
from anyrec.imaging.render import Rendering
from anyrec.keys import bounds_of
from anyrec.progress import progress
from anyrec.schema import Absent, Array, Column, Columns, Field, Shape, kind_of, spread
from anyrec.sources.base import Source, each_or_error
from anyrec.threads import SERIAL, Pool

FIELDS = "fields.json"
PLACE = np.dtype([("offset", "<i8"), ("size", "<i8"), ("layout", "<i4")])
PACKED, UNCACHED = -1, -2  # in place of a layout: the value is a msgpack cell, or must be read from the source
SLICE_BYTES = 8 << 20
PROBES = 32

Layout = tuple[str, Shape]
Stored = tuple[Layout | int, Any]  # and the value's bytes


def estimated_bytes(source: Source) -> int:
    """Exact for arrays of one shape, and from a few samples for the rest."""
    fixed = {name: field for name, field in source.schema.items() if field.dtype and field.shape}
    size = sum(np.dtype(field.dtype).itemsize * math.prod(field.shape or ()) for field in fixed.values())
    others = [name for name in source.schema if name not in fixed]
    probes = spread(len(source), PROBES if others else 0)
    probed = sum(len(data) for at in probes for _, data in _stored(source, np.array([at]), others)[0].values())
    return len(source) * (size + probed // max(1, len(probes)) + PLACE.itemsize * len(source.schema))


def fill(source: Source, folder: Path) -> None:
    with ExitStack() as stack, Pool() as pool:
        fields = {name: _FieldWriter(stack, folder, n, field) for n, (name, field) in enumerate(source.schema.items())}
        tiled = [name for name in source.crowded() if fields[name].write_tiles(source.tiles(name, pool), len(source))]
        names = [name for name in fields if name not in tiled]
        step = max(1, min(256, SLICE_BYTES * len(source) // (estimated_bytes(source) or 1)))
        starts = range(0, len(source) if names else 0, step)
        parts = (np.arange(start, min(start + step, len(source))) for start in starts)
        with progress("caching", len(source)) as advance:
            for samples in pool.ahead(lambda part: _stored(source, part, names if tiled else None), parts):
                for name in names:
                    # Records of their own kind can have fields that the schema lacks. Those stay with the source.
                    usual = (sample if sample.keys() <= fields.keys() else {} for sample in samples)
                    fields[name].write([sample.get(name, (UNCACHED, b"")) for sample in usual])
                advance(len(samples))
    (folder / FIELDS).write_text(json.dumps({name: field.about() for name, field in fields.items()}))


def _stored(source: Source, positions: Array, fields: Sequence[str] | None) -> list[dict[str, Stored]]:
    """A damaged sample has no fields here, so that reading it later raises its own error."""

    def read(part: Array) -> list[dict[str, Stored]]:
        columns: Columns = source.fetch(part, fields, SERIAL)
        found = {name: _values(source, name, column) for name, column in columns.items()}
        return [
            {name: values[at] for name, values in found.items() if name in source.schema or values[at] != _ABSENT}
            for at in range(len(part))
        ]

    return [{} if isinstance(sample, DataError) else sample for sample in each_or_error(read, positions)]


_ABSENT = PACKED, cells.encode("object", Absent.FIELD)


def _values(source: Source, name: str, column: Column) -> list[Stored]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return [_raw(column[at, ...]) for at in range(len(column))]
    has_ints = source.schema.get(name) == Field("number", "int64")

    def stored(value: Any) -> Stored:
        if (kind_of(value) == "array" and value.ndim) or (has_ints and type(value) is int and abs(value) < 2**63):
            return _raw(np.asarray(value))
        with suppress(DataError):
            return PACKED, cells.encode("object", value)
        return UNCACHED, b""

    return list(map(stored, Rendering(column, str, stacked=False).run(SERIAL)))


def _raw(array: Array) -> Stored:
    return (array.dtype.str, array.shape), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class _FieldWriter:
    def __init__(self, stack: ExitStack, folder: Path, number: int, field: Field) -> None:
        self._values: BinaryIO = stack.enter_context((folder / f"{number}.values").open("wb"))
        self._places: BinaryIO = stack.enter_context((folder / f"{number}.places").open("wb"))
        self._field, self._is_regular = field, True
        self._layouts: dict[Layout, int] = {}

    def about(self) -> dict[str, Any]:
        return {"layouts": list(self._layouts), "regular": self._is_regular and len(self._layouts) == 1}

    def write(self, values: Sequence[Stored]) -> None:
        places = np.empty(len(values), PLACE)
        places["size"] = [len(data) for _, data in values]
        places["offset"] = self._values.tell() + bounds_of(places["size"])[:-1]
        places["layout"] = [
            layout if isinstance(layout, int) else self._layouts.setdefault(layout, len(self._layouts))
            for layout, _ in values
        ]
        self._is_regular &= not places["layout"].any()
        self._values.writelines(data for _, data in values)
        self._places.write(places.tobytes())

    def write_tiles(self, tiles: Iterator[Tile] | None, count: int) -> bool:
        """Follows the file's chunks, so that each is inflated once however many samples share it."""
        if tiles is None or not (sample := self._field.shape):
            return False
        with progress("caching", count * math.prod(sample)) as advance:
            for corner, block in tiles:
                shape = (count, *sample[len(sample) - block.ndim + 1 :])  # a dialect may add a leading axis of 1
                cut = max((axis for axis, side in enumerate(shape) if block.shape[axis] < side), default=0)
                for run in np.ndindex(block.shape[:cut]):
                    place = np.add(corner, (*run, *[0] * (block.ndim - cut)))
                    self._values.seek(int(np.ravel_multi_index(tuple(place), shape)) * block.itemsize, os.SEEK_SET)
                    self._values.write(block[run].data)
                self._layouts[block.dtype.str, sample] = 0
                advance(block.size)
        return True
