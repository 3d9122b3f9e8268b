"""Defines the words that all layers share: fields, images, columns and the options of `open`."""

import enum
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anyrec.roles import Role

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
MemberPath: TypeAlias = tuple[str, ...]  # the names that lead to a member of nested dicts
Key: TypeAlias = int | str | bytes
Kind: TypeAlias = Literal["picture", "array", "number", "text", "bytes", "object"]
Column: TypeAlias = Array | list[Any]
Columns: TypeAlias = dict[str, Column]
Tile: TypeAlias = tuple[Shape, Array]  # a block of an array, after the place of its first element

SampleAxis: TypeAlias = int | Mapping[str, int] | Literal["file"]

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
MODES = ("RGB", "L", "stored", "encoded")


class Absent(enum.Enum):
    """Fills a column where a record lacks the field."""

    FIELD = enum.auto()


class DecodeOptions(NamedTuple):
    """How an image becomes an array."""

    mode: str = "stored"  # one of MODES, or "mask"
    exif: bool = False
    to_8_bit: bool = False  # 16 bits become 8
    verified: bool = False  # it decoded when it was packed, and has passed its checksum since


@dataclass(slots=True)
class Picture:
    """An image that is not decoded yet. A source returns these, so that the loader decodes only what its ops keep.

    Args:
        data: The bytes of an image file, or bare pixels in RGB order.
        swapped: Whether the file holds blue where red belongs.
        style: How it becomes an array. `open` sets this from its options.

    Example:
        >>> from pathlib import Path
        >>> image = anyrec.Picture(Path("pictures/cat/0.jpg").read_bytes())
        >>> with anyrec.Writer("one.rec") as writer:
        ...     writer.write({"image": image})
        >>> anyrec.open("one.rec")[0]["image"].shape
        (24, 32, 3)
    """

    data: bytes | Array
    swapped: bool = False
    style: DecodeOptions = DecodeOptions()  # noqa: RUF009


class PictureList(list[Any]):
    """A list as it is stored, with images inside that are not decoded yet. Each is a dict with its `bytes`."""

    styles: Mapping[MemberPath, DecodeOptions]  # where the images are, and how they are decoded


class PictureDict(dict[str, Any]):
    """The same for a dict."""

    styles: Mapping[MemberPath, DecodeOptions]


UNDECODED: set[type] = {Picture, PictureList, PictureDict}  # and each kind of `Lazy`


class Lazy:  # no ABC, whose isinstance is slow
    """A value that is neither read nor decoded until the ops have said which part of it they keep."""

    def __init_subclass__(cls) -> None:
        UNDECODED.add(cls)

    @abstractmethod
    def read(self) -> Any:
        """Return what is kept, which is all until an op says otherwise. An array may be a view, or read-only."""


@dataclass
class Region(Lazy):
    """A box of a stored array. Indexing it with rising slices reads that part."""

    reader: Callable[[tuple[slice, ...]], Array]  # takes a slice for each axis, within its bounds
    dtype: np.dtype[Any]
    box: tuple[range, ...]

    @classmethod
    def of(cls, reader: Callable[[tuple[slice, ...]], Array], dtype: np.dtype[Any], shape: Shape) -> "Region":
        """Return all of an array."""
        return cls(reader, dtype, tuple(map(range, shape)))

    @property
    def shape(self) -> Shape:
        """The box's sides."""
        return tuple(map(len, self.box))

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.box)

    def cut(self, slices: tuple[slice, ...]) -> "Region":
        """Return a part along the first axes, without reading."""
        sides = tuple(side[part] for side, part in zip(self.box, slices, strict=False))
        return Region(self.reader, self.dtype, sides + self.box[len(sides) :])

    def __getitem__(self, slices: tuple[slice, ...]) -> Array:
        return self.cut(slices).read()

    def read(self) -> Array:
        return self.reader(tuple(slice(side.start, side.stop, side.step) for side in self.box))

    def blank(self) -> Array:
        """Return zeros of its shape and type, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


@dataclass(frozen=True)
class Field:
    """Describes what a field holds.

    Args:
        kind: "picture" for an image, or "array", "number", "text", "bytes" or "object".
        dtype: The name of numpy's type for its values, or None where samples may differ.
        shape: The shape of one sample's value, or None where samples may differ.
        mask: Whether its images hold class ids, which is the role "mask".
        optional: Whether a join leaves it out unless every file has it.
        classes: The names of its labels, where the file declares them for this field.
        member_classes: The same for labels inside its dicts, by the member's dotted name, such as "category".
        role: What it is to the ops, the viewer and the audit; see `anyrec.roles`. None where nothing says so.

    Example:
        >>> ds.schema["label"].kind, ds.schema["label"].dtype
        ('number', 'int64')
    """

    kind: Kind
    dtype: str | None = None
    shape: Shape | None = None
    mask: bool = False
    optional: bool = False
    classes: tuple[str, ...] | None = field(default=None, repr=False)
    member_classes: Mapping[str, tuple[str, ...]] | None = field(default=None, repr=False, hash=False)
    role: Role | None = None

    def __post_init__(self) -> None:
        if self.role is None and self.mask:
            object.__setattr__(self, "role", "mask")
        object.__setattr__(self, "mask", self.role == "mask")

    def with_role(self, role: Role | None) -> "Field":
        """Return the field with this `role` in place of its own."""
        return replace(self, role=role, mask=False)

    def __str__(self) -> str:
        words: list[str] = ["mask" if self.mask else self.kind]
        if self.dtype:
            words.append(str(self.dtype))
        if self.shape:
            words.append(str(list(self.shape)))
        return " ".join(words)


@dataclass(frozen=True)
class Options:
    """Holds the options of `open`, as formats and dialects get them.

    `open` itself applies `fields`, `mode`, `roles` and `exif` to the source that a dialect returns.

    Args:
        fields: The fields to read, or None for all.
        mode: How images come: "RGB", "L", "stored" or "encoded". None leaves it to the dialect.
        exif: Whether to apply EXIF orientation. None leaves it to the dialect.
        sample_axis: The axis that counts the samples, for all arrays or by field. "file" makes a file one sample.
        allow: Further globals that pickled records may use, by dotted name.
        index: The path or URL of the RecordIO index to use.
        checksums: Whether to check each value that anyrec wrote.
        as_stored: Give every variable under its own name and type, and not as training wants it.
        storage_options: fsspec's options for URLs.
        pattern: Which parts of the keys or paths name the sample and the field. None leaves it to the dialect.
        split: The split to read. A dialect that heeds it says so in its source's `info.split`.
        table: The lists whose rows are the samples, inside the dataset or beside it.
        roles: The roles that the caller gives to fields, `masks=` among them.
        classes: Class names that keep their numbers, where labels come from names.

    Example:
        >>> anyrec.Options(mode="L").checksums
        True
    """

    fields: tuple[str, ...] | None = None
    mode: str | None = None
    exif: bool | None = None
    sample_axis: SampleAxis | None = None
    allow: tuple[str, ...] = ()
    index: str | None = None
    checksums: bool = True
    as_stored: bool = False
    # Cache keys and journals are made of the repr, which must hold no credentials.
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    pattern: str | None = None
    split: str | None = None
    table: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    roles: tuple[tuple[str, Role], ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        masks = state.pop("masks", ())  # as pickled datasets of 0.2.0 have them
        vars(self).update({"roles": tuple((name, "mask") for name in masks)} | state)

    @property
    def chooses_samples(self) -> bool:
        """Whether the caller has said which records are samples, so that the others are left out on purpose."""
        return bool(self.pattern or self.split or self.table)


_KINDS: dict[type, Kind] = {Picture: "picture", int: "number", float: "number", str: "text", bytes: "bytes"}


def kind_of(value: object) -> Kind:
    """Return the kind of field that holds such a value."""
    kind = _KINDS.get(type(value))
    if kind:
        return kind
    if isinstance(value, np.ndarray):
        return "array" if value.dtype.kind in "biufc" else "object"
    if isinstance(value, str):
        return "text"
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes"
    if isinstance(value, np.timedelta64):  # which numpy derives from its integers
        return "object"
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return "number"
    return "object"


def field_of(values: Sequence[Any] | Array) -> Field:
    """Return the field that some samples' values suggest."""
    kind: Kind = _only({kind_of(value) for value in values}) or "object"
    if kind == "number":
        return Field(kind, np.array(values).dtype.name)
    if kind == "array":
        dtype = _only({value.dtype.name for value in values})
        shape = _only({value.shape for value in values})
        return Field(kind, dtype, shape)
    return Field(kind)


def _only(values: set[Any]) -> Any:
    """Return a set's one value, or None if it has more or none."""
    if len(values) != 1:
        return None
    return values.pop()


def columns_of(samples: Sequence[Mapping[str, Any]], fields: Sequence[str] | None = None) -> Columns:
    """Turn samples into columns. Without `fields`, there is one for every name that any sample has."""
    if fields is None and len(samples) == 1:
        return {name: [value] for name, value in samples[0].items()}
    if fields is None:
        fields = list(dict.fromkeys(chain.from_iterable(samples)))
    absent = Absent.FIELD
    return {name: [sample.get(name, absent) for sample in samples] for name in fields}


def evenly_spaced(count: int, most: int) -> Array:
    """Return up to `most` positions, evenly from the first to the last."""
    if count <= most:
        return np.arange(count)
    return np.linspace(0, count - 1, most).astype(np.int64)


def roles_of(schema: Mapping[str, Field]) -> dict[str, Role]:
    """Return the roles of the fields that have one."""
    return {name: field.role for name, field in schema.items() if field.role}


def has_picture_fields(schema: Mapping[str, Field]) -> bool:
    """Tell whether any field holds images to decode."""
    return any(field.kind == "picture" for field in schema.values())


def array_bytes(schema: Mapping[str, Field]) -> int:
    """Return the size of a sample's arrays, as far as the schema fixes it."""
    arrays = [field for field in schema.values() if field.dtype and field.shape]
    return sum(np.dtype(field.dtype).itemsize * math.prod(field.shape or ()) for field in arrays)
