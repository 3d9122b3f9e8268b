"""Encodes samples' values, and keeps statistics of what each field has held."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from deflate import crc32

from anyrec.codecs import field_values
from anyrec.codecs.image_files import file_type, header, jpeg_header, orientation
from anyrec.errors import DataError
from anyrec.layouts.names import MAIN_IMAGE, role_by_name
from anyrec.metadata import FieldMeta
from anyrec.roles import Role, spelled
from anyrec.schema import Array, Column, Field, Kind, Picture, kind_of
from anyrec.writing.values import BARE_FILE, NUMBER_CODES, is_pillow, is_plain_array, plain, storable

EXACT_IN_FLOAT = 2**53
SMALL_ARRAY_BYTES = 1 << 16  # larger ones gain nothing from being encoded together
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_PLAIN = {bytes, str, int, float, bool, *_NUMPY_NUMBERS}
_PLAIN_OR_PICTURE = {*_PLAIN, Picture}


class UnevenError(DataError):
    """A sample does not go with the earlier ones, though each may be sound."""

    def __init__(self, message: str, *fields: str) -> None:
        super().__init__(message)
        self.fields = fields


class EncodedColumn(NamedTuple):
    """One field of some samples. A number has no data and no checksum, as the metadata holds it itself."""

    values: Column
    data: Sequence[bytes] = ()
    checksums: Sequence[int] = ()


@dataclass
class FieldStats:
    """What one field has held so far.

    The journal stores `vars` of it for a resumed write, so the attributes' names are stored keys.
    """

    name: str
    kind: Kind  # images count as bytes until the end, when it is known whether all were images
    count: int = 0
    size: int = 0
    dtypes: list[str] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)  # up to two; only sameness matters
    ranks: list[int] = field(default_factory=list)
    has_huge_int: bool = False
    pictures: int = 0
    modes: list[str] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # the default modes of images that came from a dataset
    exif: bool | None = None  # settled by the first image that it would turn
    default_exif: bool = True
    vouched: bool = True  # whether each image was verified
    has_declared_pictures: bool = False  # some came as Pictures, and not as bytes that look like one

    @classmethod
    def starting_with(cls, name: str, value: Any, role: Role | None) -> "FieldStats":
        """Return empty stats for a field whose first value decides its kind."""
        if is_pillow(value):
            # One bit may mean black and white, or truth values. Only the field's name can tell.
            if value.mode == "1" and not _is_named_as_image(name, role):
                return cls(name, "array")
            return cls(name, "bytes")
        try:
            return cls(name, _kind_of(storable(value)))
        except Exception as error:
            raise _refusal(name, error) from error

    def updated(self, values: Column, role: Role | None) -> tuple[Self, EncodedColumn]:
        """Return new stats, so that refused samples leave no trace, and the encoded values."""
        stats = object.__new__(type(self))  # `copy` would take longer than encoding a small value
        stats.__dict__ = self.__dict__.copy()
        if type(values) is np.ndarray and self._takes_whole(values):
            column = stats._take_whole(plain(values).astype(values.dtype.newbyteorder("=")))
        else:
            column = stats._take(self._checked(list(values), role))
        stats.count += len(values)
        stats.size += sum(map(len, column.data))
        if stats.has_declared_pictures and stats.pictures < stats.count and not _is_named_as_image(self.name, role):
            raise self._uneven("mixes images with other bytes; give each a field of its own")  # all would read as bytes
        return stats, column

    def _takes_whole(self, column: Array) -> bool:
        is_small = column.dtype.char in NUMBER_CODES + "?" and 0 < column[0].nbytes <= SMALL_ARRAY_BYTES
        return is_small and self.kind == kind_of(column[0])

    def _take_whole(self, column: Array) -> EncodedColumn:
        if self.kind == "array":
            self._note_arrays([column[0]])
            return EncodedColumn(column, *field_values.encode_each(column))
        self._note_numbers([column.min(), column.max()])
        return EncodedColumn(column)

    def _checked(self, values: list[Any], role: Role | None) -> list[Any]:
        """Return the values as they can be stored, or raise if one is of another kind."""
        examples = _one_of_each_type(values)
        usual = _PLAIN
        if self.kind == "bytes":
            usual = _PLAIN_OR_PICTURE
        if not usual.issuperset(map(type, examples)):
            values = examples = self._storable(values, role)
        for value in examples:
            if self.kind not in ("object", _kind_of(value)):
                raise self._uneven(f"held {self.kind} so far, but now a {type(value).__name__}")
        return values

    def _uneven(self, fault: str) -> UnevenError:
        return UnevenError(f"the field {self.name!r} {fault}", self.name)

    def _storable(self, values: list[Any], role: Role | None) -> list[Any]:
        if all(map(is_plain_array, values)):
            return values
        is_mask = _role_of_images(self.name, role) == "mask"
        try:
            return [storable(value, self.kind, is_mask=is_mask) for value in values]
        except Exception as error:
            raise _refusal(self.name, error) from error

    def _take(self, values: list[Any]) -> EncodedColumn:
        if self.kind == "number":
            self._note_numbers(values)
            return EncodedColumn(values)
        if self.kind == "array":
            values = [value.astype(value.dtype.newbyteorder("="), copy=False) for value in values]
            self._note_arrays(values)
        try:
            data = [field_values.encode(self.kind, value) for value in values]
        except Exception as error:
            raise _refusal(self.name, error) from error
        if self.kind == "bytes":
            self._note_images(values, data)
        if self.kind == "array":
            return EncodedColumn(values, data, list(map(field_values.array_checksum, values)))
        return EncodedColumn(values, data, list(map(crc32, data)))

    def _note_numbers(self, numbers: Sequence[Any]) -> None:
        whole = [int(number) for number in numbers if isinstance(number, (int, np.integer))]
        if whole and not -EXACT_IN_FLOAT <= min(whole) <= max(whole) <= EXACT_IN_FLOAT:
            self.has_huge_int = True
            if any(isinstance(number, int) and not -(2**63) <= number < 2**63 for number in numbers):
                raise DataError(
                    f"the field {self.name!r} holds an int that does not fit 64 bits with a sign; "
                    "write each of its values as np.uint64, or as text"
                )
        self.dtypes = _united(self.dtypes, map(_dtype_of, _one_of_each_type(numbers)))
        if self.has_huge_int and np.result_type(*self.dtypes).kind not in "biu":
            raise self._uneven(
                "mixes integers above 2^53 with floats, or signed with unsigned ones, "
                "so they would be rounded; give all its values one integer type"
            )

    def _note_arrays(self, arrays: Sequence[Array]) -> None:
        for dtype, shape in {(array.dtype, array.shape): None for array in arrays}:
            self.dtypes = _united(self.dtypes, [field_values.dtype_name(dtype)])
            self.ranks = _united(self.ranks, [len(shape)])
            self.shapes = _united(self.shapes, [list(shape)])[:2]

    def _note_images(self, values: Sequence[Any], files: Sequence[bytes]) -> None:
        styles = []
        modes = set()
        for value, file in zip(values, files, strict=True):
            is_declared = type(value) is Picture
            if is_declared:
                self.has_declared_pictures = True
                style = value.style
            elif file_type(file):
                style = BARE_FILE
            else:
                continue
            styles.append(style)
            jpeg = jpeg_header(file)
            modes.add("RGB" if jpeg and jpeg.components == 3 else _mode_of(file))
            may_be_turned = jpeg is None or jpeg.may_have_exif
            if may_be_turned and self.exif != style.exif and is_turned(file):
                if self.exif is None:
                    self.exif = style.exif
                elif is_declared:
                    raise UnevenError(
                        "the sources disagree on applying EXIF orientation; pass --exif or --no-exif (exif=False)"
                    )
        if styles:
            self.pictures += len(styles)
            self.default_exif = styles[-1].exif
            self.modes = _united(self.modes, modes - {None})
        for style in set(styles):
            self.vouched &= style.verified
            self.styles = _united(self.styles, [style.mode])

    def _holds_images(self, role: Role | None) -> bool:
        if _is_named_as_image(self.name, role):
            return self.pictures > 0
        if self.has_declared_pictures:
            return True
        # Other bytes may start like an image by chance, but then none has a valid header.
        return self.name != "data" and self.pictures == self.count and bool(self.modes)

    def entry(self, role: Role | None, *, inline: bool) -> FieldMeta:
        """Return the field's entry in the manifest."""
        kind = self.kind
        if self._holds_images(role):
            kind = "picture"
        dtype = None
        if self.dtypes and (self.kind == "number" or len(self.dtypes) == 1):
            dtype = np.result_type(*self.dtypes).name
        shape = None
        if len(self.shapes) == 1:
            shape = tuple(self.shapes[0])
        rank = None
        if len(self.ranks) == 1:
            rank = self.ranks[0]
        mode = "stored"
        if len(self.modes) > 1 or "RGB" in self.styles:
            mode = "RGB"
        exif = self.exif
        if exif is None:
            exif = self.default_exif
        if role is None and "mask" in self.styles:
            role = "mask"
        usual = role_by_name(self.name, Field(kind, dtype, shape))
        if role is None and rank and shape is None:  # the reader sees no axes where the shapes differ
            role = role_by_name(self.name, Field(kind, dtype, (1,) * rank))
        return FieldMeta(
            name=self.name,
            kind=kind,
            dtype=dtype,
            shape=shape,
            rank=rank,
            bytes=self.size,
            mode=mode,
            modes=tuple(sorted(self.modes)),
            exif=exif,
            decodes=kind == "picture" and self.vouched and self.pictures == self.count,
            mask=role == "mask",
            held=inline,
            turned=self.exif or None,
            role=None if role in ("mask", usual) else spelled(role),
        )


@lru_cache(maxsize=1024)
def _role_of_images(name: str, role: Role | None) -> Role | None:
    return role or role_by_name(name, Field("picture"))


def _is_named_as_image(name: str, role: Role | None) -> bool:
    return name == MAIN_IMAGE or role == "image" or _role_of_images(name, role) == "mask"


def stored_kind(kind: Kind) -> Kind:
    """Return the kind as which a field of this kind is written."""
    if kind == "picture":
        return "bytes"
    return kind


def _kind_of(value: Any) -> Kind:
    """Return the kind of the stats that take the value."""
    if type(value) is Picture:
        return "bytes"
    return kind_of(value)


def _refusal(name: str, error: Exception) -> DataError:
    """Return what a value raised while it was converted as a DataError. Even an OSError concerns only its sample."""
    if isinstance(error, DataError):
        return DataError(f"in the field {name!r}, {error}")
    return DataError(f"the value of the field {name!r} cannot be stored ({type(error).__name__}: {error})")


def _one_of_each_type(values: Sequence[Any]) -> Iterable[Any]:
    if len(values) <= 1:
        return values
    return {type(value): value for value in values}.values()


def _mode_of(file: bytes) -> str | None:
    try:
        mode = header(file).mode
    except DataError:
        return None  # stored as given, and reported when it is read
    if mode.startswith("I;16"):
        return "L"
    return mode


def is_turned(data: object) -> bool:
    """Tell whether this is an image file whose EXIF data turns it."""
    try:
        return isinstance(data, bytes) and orientation(data) != 1
    except DataError:
        return False


def _dtype_of(number: Any) -> str:
    if type(number) is int:
        return "int64"
    return field_values.dtype_name(np.asarray(number).dtype)


def _united(seen: list[Any], values: Iterable[Any]) -> list[Any]:
    """Return `seen` with the new ones among `values`. No list is changed, as stats share theirs."""
    for value in values:
        if value not in seen:
            seen = [*seen, value]
    return seen
