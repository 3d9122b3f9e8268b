"""Reads what anyrec wrote: keys and class names come from the metadata, and each value is checked against it."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from deflate import crc32

from anyrec.codecs import field_values
from anyrec.errors import DataError, with_location
from anyrec.lazy import cached_property
from anyrec.metadata import FieldMeta, Metadata
from anyrec.schema import Array, Column, Columns, DecodeOptions, Key, Picture
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.threads import Pool

OVERHEAD_BYTES = 256  # of a fetched sample, beyond its values

Locate = Callable[[int], str]  # says where the value at a place in a column is stored


class VerifiedSource(Source):
    """The samples of a file that anyrec wrote.

    `inline` gives the fields that the format itself holds, as bytes or as values. The metadata has the rest.
    """

    def __init__(self, inline: Source | None, metadata: Metadata, data_name: str, *, checksums: bool) -> None:
        manifest = metadata.manifest
        if inline is not None and len(inline) != len(metadata):
            raise DataError(
                f"{data_name} holds {len(inline)} samples, but anyrec wrote {len(metadata)}: "
                "it is cut short or was changed. `anyrec repair` saves what is valid"
            )
        self.metadata = metadata
        self._inline = inline
        self._name = data_name
        self._checksums = checksums
        self._fields = {field.name: field for field in manifest.fields}
        self._numbers = {field.name: number for number, field in enumerate(manifest.fields)}
        self.schema = manifest.schema
        sidecars = [metadata.file]
        if inline is not None:
            sidecars = [*inline.info.hints.sidecars, metadata.file]
        hints = DialectHints(
            decoding={
                field.name: DecodeOptions(field.mode, field.exif, verified=field.decodes and checksums)
                for field in manifest.fields
            },
            sidecars=sidecars,
        )
        self.info = SourceInfo(
            keyed=manifest.keyed,
            features=manifest.features or {},
            manifest=manifest,
            hints=hints,
            find_classes=lambda: manifest.classes,
        )

    def __len__(self) -> int:
        return len(self.metadata)

    @cached_property
    def cost(self) -> ReadCost:
        size = sum(field.bytes for field in self._fields.values()) // len(self) + OVERHEAD_BYTES
        return ReadCost(size, self._inline.cost.samples_per_chunk if self._inline else {})

    def blocks(self) -> Array | None:
        return self._inline.blocks() if self._inline else None

    def key(self, position: int) -> Key:
        return self.metadata.keys[position]

    def find(self, key: Key) -> list[int]:
        found = self.metadata.keys.find(key)
        if found or not self._inline or self.metadata.manifest.is_native:
            return found
        return self._inline.find(key)  # by the other dialect's own keys

    def location(self, position: int) -> str:
        return f"{self._name}, key {self.key(position)!r} (sample {position})"

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        def locate(at: int) -> str:
            return self.location(positions[at])

        _require(self.metadata.table["sound"][positions], "its metadata", locate)
        if fields is None:
            fields = list(self.schema)
        inline_names = [name for name in fields if self._fields[name].held]
        stored: Columns = {}
        if self._inline and inline_names:
            stored = self._inline.fetch(positions, inline_names, pool.lazily(()))  # a checksum is of the whole
        columns = {}
        for name in fields:
            if name not in inline_names:
                stored[name] = self._from_metadata(name, positions)
            columns[name] = self._checked(name, stored[name], positions, locate)
        return columns

    def _from_metadata(self, name: str, positions: Array) -> Column:
        if self.schema[name].kind == "number":
            return self._entries("value", name, positions)
        offsets = self._entries("offset", name, positions).tolist()
        sizes = self._entries("size", name, positions).tolist()
        return self.metadata.file.read_many(offsets, sizes)

    def _entries(self, column: str, name: str, positions: Array) -> Array:
        return self.metadata.table[f"{column}{self._numbers[name]}"][positions]

    def _checked(self, name: str, stored: Column, positions: Array, locate: Locate) -> Column:
        field = self._fields[name]
        if field.kind == "number":
            return self._checked_numbers(name, np.asarray(stored), positions, locate)
        values = verified_values(field, stored, self._entries("crc", name, positions), locate, verify=self._checksums)
        if field.kind == "picture" and isinstance(values[0], bytes):
            return list(map(Picture, values, repeat(bool(field.swapped))))
        return values

    def _checked_numbers(self, name: str, found: Array, positions: Array, locate: Locate) -> Array:
        if not self._checksums:
            return found
        written = self._entries("value", name, positions)
        if found.tobytes() == written.tobytes() and found.dtype == written.dtype:
            return written
        both_nan = (found != found) & (written != written)
        _require((found == written) | both_nan, name, locate)
        return written


def verified_values(
    field: FieldMeta, stored: Column, checksums: Array | Sequence[int], locate: Locate = str, *, verify: bool = True
) -> Column:
    """Return the values of a field that holds no numbers. One that fails its checksum raises a DataError.

    An image that is stored as a file stays that file's bytes.
    """
    if field.kind == "array" and isinstance(stored[0], bytes):
        stored = _decoded(field, stored, locate)  # an array's checksum is of its elements
    if field.natural:
        stored = list(map(_with_its_type, stored, checksums))
    is_encoded = isinstance(stored[0], bytes)
    if verify:
        checksum_of = crc32 if is_encoded else _checksum
        _require(np.fromiter(map(checksum_of, stored), np.uint32) == checksums, field.name, locate)
    if is_encoded and field.kind != "picture":
        return _decoded(field, stored, locate)
    return stored


def _decoded(field: FieldMeta, stored: Column, locate: Locate) -> list[Any]:
    values = []
    try:
        for data in stored:
            values.append(field_values.decode(field.kind, data))
    except DataError as error:
        raise with_location(error, locate(len(values))) from None
    return values


def _require(valid: Array, what: str, locate: Locate) -> None:
    if False in valid.tolist():
        raise DataError(
            f"{locate(int(valid.argmin()))}: {what} fails its checksum, so it changed after it was written. "
            "`anyrec verify` lists all bad samples, and `anyrec repair` saves the rest"
        )


def _with_its_type(array: Array, checksum: int) -> Array:
    """MATLAB's files do not say that an empty array is complex, but the checksum does."""
    if not array.size and array.dtype.kind == "f":
        as_complex = array.astype(np.result_type(array.dtype, np.complex64))
        if field_values.array_checksum(as_complex) == checksum:
            return as_complex
    return array


def _checksum(value: Any) -> int:
    if isinstance(value, Picture):
        value = value.data
    if isinstance(value, np.ndarray):
        return field_values.array_checksum(value)
    if isinstance(value, bytes):
        return crc32(value)
    return crc32(field_values.encode("text", value))
