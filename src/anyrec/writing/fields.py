"""Turns samples' values into cells, and keeps account of what each field has held."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from deflate import crc32

from anyrec.codecs import cells
from anyrec.codecs.picture_files import file_type, header, orientation
from anyrec.errors import DataError
from anyrec.imaging import jpeg
from anyrec.schema import Array, Kind, Picture, Style, kind_of

EXACT_IN_FLOAT = 2**53
_PLAIN = {Picture, bytes, str, int, float, bool}
_OF_BARE_FILE = Style(exif=True)


class Cells(NamedTuple):
    """One field of some samples. A number has no data and no checksum, as the ledger holds it itself."""

    values: Sequence[Any]
    data: Sequence[bytes] = ()
    checksums: Sequence[int] = ()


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

    def extended(self, values: Sequence[Any]) -> tuple[Self, Cells]:
        """A new account, so that refused samples leave no trace, and the values' cells."""
        examples = _one_of_each_type(values)
        if not _PLAIN.issuperset(map(type, examples)):
            values = examples = list(map(storable, values))
        for value in examples:
            if self.kind not in ("object", "bytes" if (kind := kind_of(value)) == "picture" else kind):
                raise DataError(f"the field {self.name!r} held {self.kind} so far, but now a {type(value).__name__}")
        account = type(self)(**vars(self))
        found = account._take(values)
        account.count += len(values)
        account.size += sum(map(len, found.data))
        return account, found

    def _take(self, values: Sequence[Any]) -> Cells:
        if self.kind == "number":
            self._note_numbers(values)
            return Cells(values)
        if self.kind == "array":
            values = [value.astype(value.dtype.newbyteorder("="), copy=False) for value in values]
            self._note_arrays(values)
        data = [cells.encode(self.kind, value) for value in values]
        if self.kind == "bytes":
            self._note_pictures(values, data)
        checksums = map(cells.array_checksum, values) if self.kind == "array" else map(crc32, data)
        return Cells(values, data, list(checksums))

    def _note_numbers(self, numbers: Sequence[Any]) -> None:
        whole = [int(number) for number in numbers if isinstance(number, (int, np.integer))]
        if whole and not -EXACT_IN_FLOAT <= min(whole) <= max(whole) <= EXACT_IN_FLOAT:
            self.has_huge_int = True
            if wide := [number for number in numbers if isinstance(number, int) and not -(2**63) <= number < 2**63]:
                raise DataError(f"the field {self.name!r} holds {wide[0]}, which does not fit 64 bits")
        self.dtypes = _united(self.dtypes, map(_dtype_of, _one_of_each_type(numbers)))
        if self.has_huge_int and np.result_type(*self.dtypes).kind not in "biu":
            raise DataError(f"the field {self.name!r} mixes floats with integers above 2^53, which would be rounded")

    def _note_arrays(self, arrays: Sequence[Array]) -> None:
        for dtype, shape in dict.fromkeys((array.dtype, array.shape) for array in arrays):
            self.dtypes, self.ranks = _united(self.dtypes, [cells.dtype_name(dtype)]), _united(self.ranks, [len(shape)])
            self.shapes = _united(self.shapes, [list(shape)])[:2]

    def _note_pictures(self, values: Sequence[Any], files: Sequence[bytes]) -> None:
        styles, modes = [], set()
        for value, file in zip(values, files, strict=True):
            if (is_picture := type(value) is Picture) or file_type(file):
                styles.append(style := value.style if is_picture else _OF_BARE_FILE)
                _, _, components, may_be_turned = jpeg.measure(file) or (0, 0, 0, True)
                modes.add("RGB" if components == 3 else _mode_of(file))
                if may_be_turned and self.exif != style.exif and _is_turned(file):
                    if self.exif is None:
                        self.exif = style.exif
                    elif is_picture:
                        raise DataError("the sources disagree on applying EXIF orientation; pass --exif or --no-exif")
        if styles:
            self.pictures += len(styles)
            self.default_exif = styles[-1].exif
            self.modes = _united(self.modes, modes - {None})
        for style in set(styles):
            self.vouched &= style.vouched
            self.styles = _united(self.styles, [style.mode])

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


def storable(value: Any) -> Any:
    """Tensors and Pillow images become arrays."""
    if not isinstance(value, np.generic) and (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        value = np.asarray(value)
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _one_of_each_type(values: Sequence[Any]) -> Iterable[Any]:
    return {type(value): value for value in values}.values() if len(values) > 1 else values


def _mode_of(file: bytes) -> str | None:
    try:
        mode = header(file).mode
    except DataError:
        return None  # stored as given, and reported when it is read
    return "L" if mode.startswith("I;16") else mode


def _is_turned(data: bytes) -> bool:
    try:
        return orientation(data) != 1
    except DataError:
        return False


def _dtype_of(number: Any) -> str:
    return "int64" if type(number) is int else cells.dtype_name(np.asarray(number).dtype)


def _united(seen: list[Any], values: Iterable[Any]) -> list[Any]:
    """Changes no list, as accounts share theirs."""
    for value in values:
        if value not in seen:
            seen = [*seen, value]
    return seen
