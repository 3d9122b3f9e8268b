"""Gives the true values of numbers that are packed, unsigned or missing by NetCDF's attributes (the CF convention)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anyrec.errors import wrap_parse_errors
from anyrec.formats.variables import Picks, Variable
from anyrec.schema import Array, Tile
from anyrec.threads import Pool

_PACKING = ("scale_factor", "add_offset")
_MISSING = ("_FillValue", "missing_value")
CF_ATTRIBUTES = frozenset(name.encode() for name in (*_PACKING, *_MISSING, "_Unsigned"))
_KIND_BY_UNSIGNED = {"true": "u", "false": "i"}


def _packs(attribute: Any, stored: np.dtype[Any]) -> bool:
    """Tell whether a factor or offset packs, by CF 8.1: it is a float for integers, or has the array's own type."""
    number = np.asarray(attribute)
    if number.size != 1:
        return False
    return number.dtype.name == stored.name or (number.dtype.kind == "f" and stored.kind in "iu")


def _pop_missing(attrs: dict[str, Any]) -> list[float]:
    """Take out the numbers that stand for a missing value. NaN does so anyway."""
    names = [name for name in _MISSING if np.asarray(attrs.get(name)).dtype.kind in "iuf"]
    return [number for name in names for number in np.ravel(attrs.pop(name)).tolist() if not np.isnan(number)]


class Unpacked(Variable):
    """An array as its attributes mean it. If it is packed or may miss values, it is of floats, and those are NaN."""

    def __init__(self, packed: Variable) -> None:
        self.packed = packed
        self.file = packed.file
        self.name = packed.name
        self.kind = packed.kind
        self.shape = packed.shape
        self.matlab_class = None
        self.is_coordinate = packed.is_coordinate
        attrs = dict(packed.attrs)
        self._attrs = attrs
        self._missing = _pop_missing(attrs)
        kind = _KIND_BY_UNSIGNED.get(str(attrs.pop("_Unsigned", "")).lower())
        self._dtype = self._meant_dtype = packed.dtype
        if kind and packed.dtype.kind in "iu":
            self._dtype = self._meant_dtype = np.dtype(f"{kind}{packed.dtype.itemsize}")
        if self._missing and packed.dtype.kind in "iu":
            self._dtype = np.result_type(packed.dtype, np.float32)
        self._is_packed = any(_packs(attrs.get(name), packed.dtype) for name in _PACKING)
        if self._is_packed:
            with wrap_parse_errors(f"{self.file.name}: scale_factor or add_offset of {self.name}"):
                given = {name: np.reshape(attrs.pop(name), ()) for name in _PACKING if name in attrs}
                self._dtype = np.result_type(packed.dtype, np.float32, *(value.dtype for value in given.values()))
                self._scale = self._dtype.type(given.get("scale_factor", 1))
                self._offset = self._dtype.type(given.get("add_offset", 0))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._attrs

    def _unpacked(self, stored: Array, dtype: np.dtype[Any]) -> Array:
        meant = stored.astype(self._meant_dtype, copy=False)
        values = meant.astype(self._dtype, copy=self._is_packed or bool(self._missing))
        if self._is_packed:
            values *= self._scale
            values += self._offset
        for number in self._missing:
            values[(stored == number) | (meant == number)] = np.nan  # writers state it with either sign
        return values.astype(dtype, copy=False)

    def _block(self, picks: Picks) -> Any:
        return self._unpacked(np.asarray(self.packed._block(picks)), self._dtype)

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        return self._unpacked(self.packed.take(rows, axis, self.packed.dtype, pool, reverse=reverse), dtype)

    def tiles(self, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Iterator[Tile] | None:
        tiles = self.packed.tiles(axis, self.packed.dtype, pool, reverse=reverse)
        if tiles is None:
            return None
        return ((corner, self._unpacked(block, dtype)) for corner, block in tiles)

    def samples_per_chunk(self, axis: int) -> int:
        return self.packed.samples_per_chunk(axis)
