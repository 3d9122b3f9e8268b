"""Sources that read decoded samples from mapped files in the cache."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs import cells
from anyrec.errors import StorageError, accessing
from anyrec.schema import Array, Column, Columns
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.decoded import FIELDS, PACKED, PLACE, UNCACHED, estimated_bytes, fill
from anyrec.sources.opened import Opened
from anyrec.storage.local import LocalFile
from anyrec.threads import Pool

COPY_BYTES = 8 << 20  # what one thread copies at a time


def cached(parts: Sequence[Opened], root: Path) -> list[Source]:
    """Builds what is missing, unless the disk is too small for all of it."""
    entries = [part.samples_entry(root) for part in parts]
    with accessing(root):
        needed = sum(estimated_bytes(part) for part, entry in zip(parts, entries, strict=True) if entry.is_to_build())
        free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
        if needed > free and any(entry.is_to_build() for entry in entries):
            raise StorageError(
                f"the cache needs about {needed / 1e6:,.0f} MB, but {root} has {free / 1e6:,.0f} MB free. Name a "
                "folder on a larger disk with cache=, choose fewer fields, or free space with `anyrec cache clear`"
            )
        return [
            Cached(part, entry.ensure(partial(fill, part))) if len(part) else part
            for part, entry in zip(parts, entries, strict=True)
        ]


class Cached(View):
    def __init__(self, inner: Source, folder: Path) -> None:
        super().__init__(inner)
        listed = json.loads((folder / FIELDS).read_bytes()).items()
        self._fields = {name: _Field(folder, n, len(inner), **about) for n, (name, about) in enumerate(listed)}

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(self._fields if fields is None else fields)
        if not names or not all(name in self._fields and self._fields[name].has(positions) for name in names):
            return self.inner.fetch(positions, fields, pool)
        return {name: self._fields[name].take(positions, pool) for name in names}

    def column(self, field: str, pool: Pool) -> Column:
        return Source.column(self, field, pool)

    def sample_bytes(self) -> int:
        return sum(field.file.size for field in self._fields.values()) // len(self) + 64

    def crowded(self) -> dict[str, int]:
        return {}

    def shares_reads(self) -> bool:
        return False


class _Field:
    def __init__(self, folder: Path, number: int, count: int, layouts: list[Any], regular: bool) -> None:
        self.file, self._layouts = LocalFile(folder / f"{number}.values"), layouts
        self._bytes = _mapped(self.file, np.dtype(np.uint8))
        self._places = _mapped(LocalFile(folder / f"{number}.places"), PLACE)
        self._rows = self._bytes.view(layouts[0][0]).reshape(count, *layouts[0][1]) if regular else None

    def has(self, positions: Array) -> bool:
        return self._rows is not None or UNCACHED not in self._places["layout"][positions]

    def take(self, positions: Array, pool: Pool) -> Column:
        if (rows := self._rows) is None:
            offsets, sizes, layouts = (self._places[name][positions].tolist() for name in ("offset", "size", "layout"))
            self.file.announce(offsets, sizes)
            return list(map(self._value, offsets, sizes, layouts))
        if rows.ndim == 1:
            return np.asarray(rows[positions])
        size, out = rows.strides[0], pool.empty((len(positions), *rows.shape[1:]), rows.dtype)
        self.file.announce((positions * size).tolist(), [size] * len(positions))

        def copy(span: range) -> None:
            rows.take(positions[span.start : span.stop], 0, out[span.start : span.stop], mode="clip")

        pool.map(copy, pool.slices(len(positions), max(1, COPY_BYTES // max(1, size))))
        return out

    def _value(self, offset: int, size: int, layout: int) -> Any:
        data = self._bytes[offset : offset + size]
        if layout == PACKED:
            return cells.decode("object", data.tobytes())
        dtype, shape = self._layouts[layout]
        return data.copy().view(dtype).reshape(shape) if shape else data.view(dtype).item()


def _mapped(file: LocalFile, dtype: np.dtype[Any]) -> Array:
    return np.asarray(np.memmap(file.location, dtype, "r")) if file.size else np.empty(0, dtype)
