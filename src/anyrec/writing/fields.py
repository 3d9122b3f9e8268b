"""Turns a sample's values into cells, and keeps account of what each field has held."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from deflate import crc32

from anyrec.codecs import cells
from anyrec.codecs.picture_files import file_type, header, orientation
from anyrec.errors import DataError
from anyrec.imaging import jpeg
from anyrec.schema import Kind, Picture, Style, kind_of

EXACT_IN_FLOAT = 2**53
_PLAIN = {Picture, bytes, str, int, float, bool}


class Cell(NamedTuple):
    value: Any
    data: bytes  # empty for a number, which the ledger holds itself
    checksum: int


@dataclass
class Account:
    """JSON-serialisable through `vars`, so that a resumed write carries on with it."""

    name: str
    kind: Kind  # pictures count as bytes until the end, when it is known whether all were pictures
    count: int = 0
    size: int = 0
    dtypes: list[str] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)  # up to two; only sameness matters
    ranks: list[int] = field(default_factory=list)
    has_huge_int: bool = False
    pictures: int = 0
    modes: list[str] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # the default modes of pictures that came from a dataset
    exif: bool | None = None  # settled by the first picture that it would turn
    default_exif: bool = True
    vouched: bool = True

    @classmethod
    def of(cls, name: str, kind: Kind) -> "Account":
        return cls(name, "bytes" if kind == "picture" else kind)

    def cell(self, value: Any) -> Cell:
        """Changes nothing, so a refused sample leaves no trace."""
        kind = kind_of(value)
        if self.kind != "object" and self.kind != ("bytes" if kind == "picture" else kind):
            raise DataError(f"the field {self.name!r} held {self.kind} so far, but now a {type(value).__name__}")
        if self.kind == "number":
            self._check_exact(value)
            return Cell(value, b"", 0)
        if self.kind == "array":
            value = value.astype(value.dtype.newbyteorder("="), copy=False)
            return Cell(value, cells.encode("array", value), cells.array_checksum(value))
        data = cells.encode(self.kind, value)
        if isinstance(value, Picture) and self.exif not in (None, value.style.exif) and _is_turned(data):
            raise DataError("the sources disagree on applying EXIF orientation; pass --exif or --no-exif")
        return Cell(value, data, crc32(data))

    def _check_exact(self, number: Any) -> None:
        if isinstance(number, int) and not -(2**63) <= number < 2**63:
            raise DataError(f"the field {self.name!r} holds {number}, which does not fit 64 bits")
        is_huge = self.has_huge_int or _is_huge(number)
        if is_huge and np.result_type(*self.dtypes, _dtype_of(number)).kind not in "biu":
            raise DataError(f"the field {self.name!r} mixes floats with integers above 2^53, which would be rounded")

    def note(self, cell: Cell) -> None:
        value = cell.value
        self.count += 1
        self.size += len(cell.data)
        if self.kind == "number":
            _add(self.dtypes, _dtype_of(value))
            self.has_huge_int |= _is_huge(value)
        elif self.kind == "array":
            _add(self.dtypes, value.dtype.name)
            _add(self.ranks, value.ndim)
            if len(self.shapes) < 2:
                _add(self.shapes, list(value.shape))
        elif self.kind == "bytes" and (isinstance(value, Picture) or file_type(cell.data)):
            self._note_picture(cell.data, value.style if isinstance(value, Picture) else Style(exif=True))

    def _note_picture(self, data: bytes, style: Style) -> None:
        self.pictures += 1
        self.default_exif = style.exif
        self.vouched &= style.vouched
        _add(self.styles, style.mode)
        _, _, components, may_be_turned = jpeg.measure(data) or (0, 0, 0, True)
        if self.exif is None and may_be_turned and _is_turned(data):
            self.exif = style.exif
        if components == 3:  # the usual case, which needs no second look
            return _add(self.modes, "RGB")
        try:
            mode = header(data).mode
            _add(self.modes, "L" if mode.startswith("I;16") else mode)
        except DataError:
            return  # stored as given, and reported when it is read

    def entry(self, masks: tuple[str, ...]) -> dict[str, Any]:
        """The field's entry in the manifest."""
        is_named_so = self.name in ("image", "mask", *masks)
        is_picture = self.pictures > 0 and (is_named_so or (self.pictures == self.count and self.name != "data"))
        dtype = (
            np.result_type(*self.dtypes).name
            if self.dtypes and (self.kind == "number" or len(self.dtypes) == 1)
            else None
        )
        return {
            "name": self.name,
            "kind": "picture" if is_picture else self.kind,
            "dtype": dtype,
            "shape": self.shapes[0] if len(self.shapes) == 1 else None,
            "rank": self.ranks[0] if len(self.ranks) == 1 else None,
            "bytes": self.size,
            "mode": "RGB" if len(self.modes) > 1 or "RGB" in self.styles else "stored",
            "modes": sorted(self.modes),
            "exif": self.default_exif if self.exif is None else self.exif,
            "decodes": is_picture and self.vouched and self.pictures == self.count,
            "mask": self.name in masks or "mask" in self.styles,
        }


def as_storable(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors and Pillow images become arrays."""
    if type(sample) is dict and sample and "" not in sample and _are_plain(sample):
        return sample
    if not isinstance(sample, Mapping) or not sample or not all(isinstance(name, str) and name for name in sample):
        raise DataError(f"a sample is a dict with one or more named fields, not {str(sample)[:80]}")
    stored = {}
    for name, value in sample.items():
        if not isinstance(value, np.generic) and (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
            value = np.asarray(value)
        stored[name] = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    return stored


def _are_plain(sample: dict[str, Any]) -> bool:
    return {str}.issuperset(map(type, sample)) and _PLAIN.issuperset(map(type, sample.values()))


def _is_turned(data: bytes) -> bool:
    try:
        return orientation(data) != 1
    except DataError:
        return False


def _dtype_of(number: Any) -> str:
    return "int64" if type(number) is int else np.asarray(number).dtype.name


def _is_huge(number: Any) -> bool:
    return isinstance(number, (int, np.integer)) and abs(int(number)) > EXACT_IN_FLOAT


def _add(seen: list[Any], value: Any) -> None:
    if value not in seen:
        seen.append(value)
