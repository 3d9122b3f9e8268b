"""Reads the files that a listing names."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import xxhash

from anyrec.errors import DataError, wrap_os_errors
from anyrec.formats.listing import extracted
from anyrec.formats.listing.lists import Row
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.formats.listing.rows import Listing
from anyrec.formats.members import MODE_PROBES, usual_mode
from anyrec.keys import ByteKeys, as_bytes, byte_keys
from anyrec.lazy import cached_property
from anyrec.roles import checked
from anyrec.schema import Array, Columns, DecodeOptions, Field, Key, Picture, columns_of, evenly_spaced, field_of
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.threads import Pool

WAITING_READS = 16  # at once, where each waits for a disk or a server
READ_BYTES = 1 << 20
SLOW_READ = 200e-6  # seconds
TIMED_READS = 3  # of each chunk

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_each(read: Callable[[Item], Result], items: Sequence[Item], pool: Pool) -> list[Result]:
    """Read a file for each item. Threads pay only where a read waits, as on a cold disk or NFS."""
    results = []
    waits = []
    for item in items[:TIMED_READS]:
        start = time.perf_counter()
        results.append(read(item))
        waits.append(time.perf_counter() - start)
    rest = items[TIMED_READS:]
    if rest and min(waits) > SLOW_READ:
        return results + pool.map(read, rest)
    return results + list(map(read, rest))


class RowSource(Source):
    """The samples of a list of files."""

    def __init__(self, spec: PackSpec) -> None:
        listing = self.listing = Listing(spec)
        entries = {entry.field: entry for entry in listing.entries.values()}
        self._readers = {name: _reader(name, entries.get(name), spec.options.exif) for name in listing.file_fields()}
        probes = []
        for position in evenly_spaced(len(self), MODE_PROBES).tolist():
            with suppress(DataError):
                probes.append(self._sample(None, listing.rows[position]))
        probes = probes or [self._sample(None, listing.rows[0])]  # which raises if no file is there
        names = [*self._readers, *map(listing.field_of, listing.parsers)]
        columns = {name: [sample[name] for sample in probes if name in sample] for name in names}
        self.schema = {name: _field(column, entries.get(name)) for name, column in columns.items()}
        for name in entries.keys() & self.schema.keys():
            entry = entries[name]
            role = checked(name, entry.role) if entry.role else None
            classes = tuple(entry.classes or ()) or None
            self.schema[name] = replace(self.schema[name], mask=entry.mask, role=role, classes=classes)
        for name in listing.optional_fields():
            self.schema[name] = replace(self.schema[name], optional=True)
        images = {name: column for name, column in columns.items() if column and self.schema[name].kind == "picture"}
        decoding = {
            name: DecodeOptions(usual_mode(image.data for image in column), column[0].style.exif)
            for name, column in images.items()
        }
        hints = DialectHints(decoding, listing.roles, find_version=self._version)
        keyed = listing.rows[0].key is not None
        self.info = SourceInfo(keyed=keyed, hints=hints, find_classes=lambda: listing.classes)
        sizes = [len(image.data) for column in images.values() for image in column]
        self.cost = ReadCost(sum(sizes) // len(probes) + 256)

    def __len__(self) -> int:
        return len(self.listing.rows)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        rows = [self.listing.rows[position] for position in positions.tolist()]
        with Pool(WAITING_READS) as waiting, wrap_os_errors(self.listing.root):
            samples = read_each(partial(self._sample, fields), rows, waiting)
        return columns_of(samples, list(self.schema) if fields is None else fields)

    def _sample(self, fields: Fields, row: Row) -> dict[str, Any]:
        listing = self.listing
        try:
            paths = listing.paths(row).items()
            sample = {name: self._readers[name](path) for name, path in paths if fields is None or name in fields}
            for column, parse in listing.parsers.items():
                sample[listing.field_of(column)] = parse(row.cells[column])
        except DataError as error:
            raise DataError(f"{listing.where(row)}: {error}") from None
        return sample

    def key(self, position: int) -> Key:
        key = self.listing.rows[position].key
        return position if key is None else key

    @cached_property
    def _keys(self) -> ByteKeys:
        return byte_keys([as_bytes(self.key(position)) for position in range(len(self))])

    def find(self, key: Key) -> list[int]:
        return self._keys.find(key)

    def location(self, position: int) -> str:
        return self.listing.where(self.listing.rows[position])

    def _version(self) -> str:
        return version_of(path for row in self.listing.rows for path in self.listing.paths(row).values())


def _field(column: list[Any], entry: extracted.Entry | None) -> Field:
    if entry and (entry.kind == "object" or not column):
        return Field(entry.kind)
    if all(isinstance(value, Picture) for value in column):
        return Field("picture")
    field = field_of(column)
    return Field(field.kind, field.dtype)


def _reader(name: str, entry: extracted.Entry | None, exif: bool | None) -> Callable[[str], Any]:
    """Return the function that reads a field's value from a path."""
    if entry is None:
        entry = extracted.Entry(name, "bytes" if name == "data" else "picture")
    if entry.kind == "bytes":
        return read_file
    if entry.kind != "picture":
        return _saved_value
    if exif is None:
        exif = entry.exif
    return partial(_image, DecodeOptions(exif=exif))


def _image(style: DecodeOptions, path: str) -> Picture:
    return Picture(read_file(path), style=style)


def _saved_value(path: str) -> Any:
    return extracted.value_of(read_file(path), path)


def read_file(path: str) -> bytes:
    """Return a file's bytes, or raise a DataError if it is not there."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # a file object would cost more than reading a small image
        try:
            return b"".join(iter(partial(os.read, descriptor, READ_BYTES), b""))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, ValueError) as error:
        raise DataError(f"cannot read the file ({error})") from None


def version_of(paths: Iterable[str]) -> str:
    """Return a digest of the files' sizes and times."""
    digest = xxhash.xxh3_64()
    for path in paths:
        stamp = b"missing,"
        with suppress(OSError, ValueError):
            status = os.stat(path)
            stamp = b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(stamp)
    return digest.hexdigest()
