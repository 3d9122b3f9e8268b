"""Reads samples from the variables of a MATLAB or HDF5 file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs.encodings import IMAGE, Embedded
from anyrec.errors import DataError, with_location
from anyrec.formats.variables import Variable, text_of
from anyrec.layouts.decide import listed
from anyrec.lazy import cached_property
from anyrec.schema import (
    Absent,
    Array,
    Column,
    Columns,
    Field,
    Options,
    Region,
    Shape,
    Tile,
    array_bytes,
    evenly_spaced,
    field_of,
)
from anyrec.sources.base import SMALL_SAMPLE_BYTES, Fields, Source
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.sources.views import Extended
from anyrec.storage.file import File
from anyrec.storage.kept import Kept
from anyrec.threads import SERIAL, Pool

SMALL_CHUNK_ROW = 256 << 10  # up to this, reading a sample's neighbours with it costs little
CHUNKS_IN_CROP = 4  # a small one mostly straddles a corner
PROBED_SAMPLES = 4  # tell what a cell holds
MIN_IMAGE_BYTES = 32
MAX_PROBED_BYTES = 64 << 20
SEPARATOR = "@"  # before an attribute's name; with "/", choosing a variable in `fields` would choose them too


@dataclass(frozen=True)
class Sliced:
    """Makes a field of a variable's slices along `axis`, perhaps cast, transposed or reshaped."""

    variable: Variable
    axis: int  # may be one past the last, as MATLAB drops a last axis of length 1
    dtype: str | None = None
    shape: Shape | None = None
    reverse: bool = False
    optional: bool = False

    @cached_property
    def has_axis(self) -> bool:
        """Tell whether the variable has the sample axis. Without it, all of the variable is one sample."""
        return self.axis < self.variable.ndim

    @property
    def samples(self) -> int:
        """Return the number of samples."""
        if not self.has_axis:
            return 1
        return self.variable.shape[self.axis]

    @cached_property
    def sample_shape(self) -> Shape:
        """Return the shape that each sample is given in."""
        if self.shape is not None:
            return self.shape
        rest = self.variable.shape[: self.axis] + self.variable.shape[self.axis + 1 :]
        if self.reverse:
            return rest[::-1]
        return rest

    @cached_property
    def sample_dtype(self) -> np.dtype[Any]:
        """Return the type that the samples are given in."""
        return np.dtype(self.dtype or self.variable.dtype)

    @cached_property
    def _has_small_chunks(self) -> bool:
        """Tell whether a part of a sample costs less than its share of a batch that has its chunks' other samples."""
        sides = map(self.variable.samples_per_chunk, range(self.variable.ndim))
        is_alone = self.variable.samples_per_chunk(self.axis) == 1
        return is_alone or math.prod(sides) * CHUNKS_IN_CROP <= math.prod(self.sample_shape)

    def is_lazy(self, name: str, pool: Pool) -> bool:
        """Tell whether this read is best given regions."""
        if not pool.wants_region(name, math.prod(self.sample_shape) * self.sample_dtype.itemsize):
            return False
        is_plain = has_regions(self.variable) and self.has_axis and self.shape is None and bool(self.sample_shape)
        return is_plain and (pool.in_any_parts or self._has_small_chunks)

    def region(self, row: int, pool: Pool) -> Region:
        """Return a sample that is not read yet."""
        return Region.of(partial(self._box, row, pool.kept), self.sample_dtype, self.sample_shape)

    def _box(self, row: int, kept: Kept | None, box: tuple[slice, ...]) -> Array:
        if self.reverse:
            box = box[::-1]
        found = self.variable._box((*box[: self.axis], slice(row, row + 1), *box[self.axis :]), kept).squeeze(self.axis)
        if self.reverse:
            found = found.T
        return found.astype(self.sample_dtype, copy=False)

    def take(self, rows: Array, pool: Pool) -> Column:
        """Read the samples at `rows`: numbers as one array, and text and cells as a list."""
        variable = self.variable
        if self.has_axis:
            block = variable.take(rows, self.axis, self.sample_dtype, pool, reverse=self.reverse)
        else:
            whole = variable.take(np.arange(len(variable)), 0, self.sample_dtype, pool)
            block = np.stack([whole] * len(rows))
        if variable.kind == "char":
            return [text_of(row) for row in block]
        if not block.dtype.hasobject:
            return block.reshape(len(rows), *self.sample_shape)
        if block.size == len(block):  # one element for each sample
            return list(block.flat)
        return list(block)


class ArraySource(Source):
    """Reads each field from a variable. A few samples are read to learn what the cells hold."""

    def __init__(self, file: File, fields: Mapping[str, Sliced], allow: Sequence[str] = ()) -> None:
        self.file = file
        self.fields = fields
        counts = {name: sliced.samples for name, sliced in fields.items()}
        if len(set(counts.values())) > 1:
            found = listed(f"{name} {list(fields[name].variable.shape)} has {n}" for name, n in counts.items())
            raise DataError(
                f"{file.name}: the variables hold unequal sample counts: {found}. "
                "With dialect='arrays', you can choose among them"
            )
        self._count = next(iter(counts.values()))
        self.embedded: dict[str, Embedded] = {}  # of the fields whose values are files
        self.schema = {name: _plain_field(sliced) for name, sliced in fields.items()}
        if self._count:
            for name in fields:
                self._probe(name, allow)

    def _probe(self, name: str, allow: Sequence[str]) -> None:
        """Learn what a cell holds, and whether rows of bytes or opaque values are files."""
        sliced = self.fields[name]
        rows = evenly_spaced(self._count, PROBED_SAMPLES)
        if sliced.variable.kind not in ("numeric", "sparse"):
            values = sliced.take(rows, SERIAL)
            self.schema[name] = field_of(values)
        elif _may_be_file(sliced.sample_shape, sliced.sample_dtype):
            try:
                values = sliced.take(rows, SERIAL)
            except DataError:  # a damaged chunk must fail its own samples alone
                return
        else:
            return
        embedded = Embedded.inferred(list(values), allow)
        if embedded:
            self.embedded[name] = embedded
            self.schema[name] = _decoded_field(embedded, values)

    def __len__(self) -> int:
        return self._count

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.fields)
        columns: Columns = {}
        for name in fields:
            sliced = self.fields[name]
            if name in pool.lazy and name not in self.embedded and sliced.is_lazy(name, pool):
                columns[name] = [sliced.region(row, pool) for row in positions.tolist()]
                continue
            column = sliced.take(positions, pool)
            if name in self.embedded:
                column = _decoded(self.embedded[name], self, positions, column)
            columns[name] = column
        return columns

    def location(self, position: int) -> str:
        return f"{self.file.name}, sample {position}"

    @cached_property
    def cost(self) -> ReadCost:
        size = array_bytes(self.schema) or SMALL_SAMPLE_BYTES
        if any(field.shape is None and field.kind != "number" for field in self.schema.values()):
            size += self.file.size // max(1, self._count)
        shared = {}  # the fields of which one sample costs much, since it shares its chunks with others
        for name, sliced in self.fields.items():
            count = sliced.has_axis and sliced.variable.samples_per_chunk(sliced.axis)
            if count > 1 and count * math.prod(sliced.sample_shape) * sliced.sample_dtype.itemsize > SMALL_CHUNK_ROW:
                shared[name] = count
        return ReadCost(size, shared)

    def tiles(self, field: str, pool: Pool) -> Iterator[Tile] | None:
        sliced = self.fields[field]
        if not sliced.has_axis:
            return None
        return sliced.variable.tiles(sliced.axis, sliced.sample_dtype, pool, reverse=sliced.reverse)


class FileSource(Source):
    """Gives a whole file as one sample, with a field for each variable."""

    def __init__(self, file: File, variables: Mapping[str, Variable], allow: Sequence[str]) -> None:
        self._file = file
        self._variables = variables
        self._values = {name: WholeValues([variable], allow) for name, variable in variables.items()}
        self.schema = {name: values.field for name, values in self._values.items()}

    def __len__(self) -> int:
        return 1

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        columns: Columns = {}
        for name in fields:
            if self._values[name].is_lazy(name, pool):
                stored = [region_of(self._variables[name], pool)] * len(positions)
            else:
                stored = [_whole(self._variables[name]) for _ in positions]
            columns[name] = self._values[name].column(self, positions, stored)
        return columns

    def location(self, position: int) -> str:
        return self._file.name

    @cached_property
    def cost(self) -> ReadCost:
        size = sum(math.prod(variable.shape) * variable.dtype.itemsize for variable in self._variables.values())
        return ReadCost(max(size, self._file.size))


def has_regions(variable: Variable) -> bool:
    """Tell whether a variable is an array of plain numbers."""
    return variable.kind == "numeric" and variable.dtype.kind in "biufc" and variable.ndim > 0


def region_of(variable: Variable, pool: Pool) -> Region:
    """Return all of such a variable, unread."""
    return Region.of(partial(variable._box, kept=pool.kept), variable.dtype, variable.shape)


def _whole(variable: Variable) -> Any:
    if variable.kind == "sparse":
        return np.asarray(variable)
    return variable[...]


class WholeValues:
    """A field whose values are whole variables, of which some are given. They are read only if they may be files."""

    def __init__(self, variables: Sequence[Variable], allow: Sequence[str]) -> None:
        self._embedded = None
        first = self._first = variables[0]
        dtypes = {variable.dtype for variable in variables}
        is_numbers = first.kind in ("numeric", "sparse") and first.dtype.kind in "biufc"
        self.field = Field("object")
        if is_numbers and not any(variable.shape for variable in variables):
            self.field = Field("number", np.result_type(*dtypes).name)
        elif is_numbers:
            self.field = Field("array", first.dtype.name if len(dtypes) == 1 else None)
        is_text = first.kind == "char" or (first.kind == "cell" and not first.shape)
        if not is_text and not (first.kind == "numeric" and _may_be_file(first.shape, first.dtype)):
            return
        values = []
        for variable in variables:
            with suppress(DataError):
                values.append(variable[...])
        self._embedded = Embedded.inferred(values, allow)
        if self._embedded:
            self.field = _decoded_field(self._embedded, values)
        elif is_text:
            self.field = field_of(values)

    def is_lazy(self, name: str, pool: Pool) -> bool:
        """Tell whether this read is best given regions."""
        if name not in pool.lazy or self._embedded or not has_regions(self._first):
            return False
        return pool.wants_region(name, math.prod(self._first.shape) * self._first.dtype.itemsize)

    def column(self, source: Source, positions: Array, stored: list[Any]) -> list[Any]:
        """Return the values of a source's samples, given what their variables hold."""
        if self._embedded is None:
            return stored
        return _decoded(self._embedded, source, positions, stored)


def with_attributes(source: Source, info: SourceInfo, attributes: Mapping[str, Any], options: Options) -> Source:
    """Add `info`, and the attributes that are asked for, or all where the file is one sample. The rest is left out."""
    columns: Columns = {}
    fields = {}
    left_out = list(info.left_out)
    for name, value in attributes.items():
        if name in source.schema:
            name = SEPARATOR + name
        if options.sample_axis == "file" or name in (options.fields or ()):
            columns[name] = np.broadcast_to(np.fromiter([value], object), len(source))
            fields[name] = replace(field_of([value]), optional=True)
        else:
            left_out.append(name)
    return Extended(source, columns, fields, replace(info, left_out=left_out))


def _plain_field(sliced: Sliced) -> Field:
    dtype = sliced.sample_dtype
    if sliced.variable.kind not in ("numeric", "sparse") or dtype.kind not in "biufc":
        return Field("object")
    if not sliced.sample_shape:
        return Field("number", dtype.name, optional=sliced.optional)
    return Field("array", dtype.name, sliced.sample_shape, optional=sliced.optional)


def _may_be_file(shape: Shape, dtype: np.dtype[Any]) -> bool:
    """Tell whether a value is opaque or a vector of bytes."""
    if dtype.kind == "V":
        return not dtype.names and math.prod(shape) == 1
    size = math.prod(shape)
    return dtype in (np.uint8, np.int8) and size in shape and MIN_IMAGE_BYTES <= size <= MAX_PROBED_BYTES


def _decoded_field(embedded: Embedded, stored: Column) -> Field:
    if embedded.encoding.content == IMAGE:
        return Field("picture")
    values = []
    for value in stored:
        with suppress(DataError):
            values.append(embedded(value))
    return field_of(values)


def as_file(value: Any) -> bytes:
    """Return a stored file's bytes, which HDF5 and MATLAB hold as a vector of uint8."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, str):
        return value.encode()
    return bytes(value)


def _decoded(embedded: Embedded, source: Source, positions: Array, stored: Column) -> list[Any]:
    """Decode the files that the samples at `positions` hold."""
    column = list(stored)
    for at, value in enumerate(column):
        try:
            if value is not Absent.FIELD:
                column[at] = embedded(value)
        except DataError as error:
            raise with_location(error, source.location(positions[at])) from None
    return column
