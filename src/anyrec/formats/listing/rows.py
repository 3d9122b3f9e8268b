"""Settles the fields and classes of a list of files, and reads those files."""

import errno
import marshal
import mmap
import os
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from anyrec.errors import DataError, UsageError, wrap_os_errors
from anyrec.formats.listing import extracted
from anyrec.formats.listing.lists import ListRow, Lst, PackSpec, Parser, Table, relative
from anyrec.formats.members import MODE_PROBES, usual_mode
from anyrec.keys import ByteKeys, as_bytes, byte_keys
from anyrec.layouts.names import recording_role
from anyrec.lazy import cached_property
from anyrec.roles import checked
from anyrec.schema import (
    IMAGE_SUFFIXES,
    Array,
    Columns,
    DecodeOptions,
    Field,
    Key,
    Picture,
    columns_of,
    evenly_spaced,
    field_of,
)
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.system import changed_ns, open_to_read
from anyrec.threads import Pool

_MARSHAL_VERSION = 2  # later ones spell equal rows in several ways, which would change the digest

WAITING_READS = 16  # at once, where each waits for a disk or a server
READ_BYTES = 1 << 20
SLOW_READ = 200e-6  # seconds
TIMED_READS = 3  # of each chunk

Item = TypeVar("Item")
Result = TypeVar("Result")


class RowFile:
    """Rows in a temporary file, so that a long list takes eight bytes of memory per row."""

    def __init__(self, rows: Iterable[ListRow]) -> None:
        self._bounds = array("q", [0])
        self._data: mmap.mmap | bytes = b""
        with tempfile.TemporaryFile() as file:
            for row in rows:
                size = file.write(marshal.dumps(tuple(row), _MARSHAL_VERSION))
                self._bounds.append(self._bounds[-1] + size)
            file.flush()
            if len(self):
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.digest = xxhash.xxh3_128_hexdigest(self._data)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> ListRow:
        return ListRow._make(marshal.loads(self._data[self._bounds[index] : self._bounds[index + 1]]))

    def __iter__(self) -> Iterator[ListRow]:
        return map(self.__getitem__, range(len(self)))


class Listing:
    """A row for each sample of a list, and what its columns mean."""

    def __init__(self, spec: PackSpec) -> None:
        self._spec = spec
        self.main_field = spec.field or "image"
        self.classes: list[str] | None = None
        self.roles = dict(spec.roles)
        self.parsers: dict[str, Parser] = {}  # by column
        self.entries: dict[str, extracted.Meaning] = {}  # by column, for a table that `extract` wrote
        self._file_columns: dict[str, Parser] = {}  # which give the path of another file
        self.root = (spec.root or spec.source.parent).as_posix()
        self._read_list()
        if not len(self.rows):
            raise DataError(f"{spec.source} lists no files")
        self.recordings = recording_role(self.rows[0].path)  # what the listed files are, if not pictures
        if self.recordings and not self.entries:
            self.main_field = spec.field or str(self.recordings)
        fields = [*self.file_fields(), *map(self.field_of, self.parsers)]
        if len(set(fields)) < len(fields):
            raise UsageError(f"two fields have the same name among {fields}; rename a column, or change --field")

    def field_of(self, column: str) -> str:
        """Return the name of the field that a column fills."""
        if column in self.entries:
            return self.entries[column].field
        return column

    def file_fields(self) -> list[str]:
        """Return the fields whose values are read from files."""
        return [self.main_field, *map(self.field_of, self._file_columns)]

    def paths(self, row: ListRow) -> dict[str, str]:
        """Return the paths of a sample's files, by field. An empty cell names none."""
        paths = {self.main_field: os.path.join(self.root, row.path)}
        for column, parse in self._file_columns.items():
            if row.cells[column].strip():
                paths[self.field_of(column)] = os.path.join(self.root, parse(row.cells[column]))
        return paths

    def where(self, row: ListRow) -> str:
        """Return how a message names a row."""
        return f"{self._spec.source}, line {row.line} ({row.path})"

    def optional_fields(self) -> set[str]:
        """Return the fields for which some rows name no file."""
        columns = [column for column in self._file_columns if not all(row.cells[column].strip() for row in self.rows)]
        return set(map(self.field_of, columns))

    def _read_list(self) -> None:
        spec = self._spec
        if spec.source.suffix.lower() == ".lst":
            self._read_rows(Lst(spec.source))
            return
        schema = extracted.schema_for(spec.source, Path(self.root), spec.spelling)
        if schema:
            self._read_rows(extracted.ExtractedTable(spec.source, spec.spelling, schema), schema.classes)
            self._follow(schema)
        else:
            self._read_rows(Table(spec.source, spec.spelling))
        self._find_mask_columns()

    def _read_rows(self, listed: Lst | Table, classes: list[str] | None = None) -> None:
        """Read a list's rows. `classes` are the names of its label numbers."""
        self.rows = RowFile(listed.rows())
        self.parsers = listed.parsers()
        parse = self.parsers.get("label")
        if classes:
            numbers = self._number_classes(classes)
            kept = dict(enumerate(self.classes or ()))
            renumbered = {old: numbers[name] for old, name in enumerate(classes) if kept.get(old) != name}
            if renumbered and len(set(classes)) < len(classes):
                raise DataError(f"{self._spec.source} has two classes of one name, so it cannot be numbered anew")
            if parse and renumbered:
                self.parsers["label"] = lambda cell: _renumbered(parse(cell), renumbered)
        elif parse in (str, extracted.unescaped) and self._spec.number_labels:
            numbers = self._number_classes(sorted({parse(row.cells["label"]).strip() for row in self.rows}))
            self.parsers["label"] = lambda cell: numbers[parse(cell).strip()]

    def _follow(self, schema: extracted.Schema) -> None:
        """Give the columns of a table that `extract` wrote their fields' names and kinds."""
        if schema is extracted.PICTURES_ONLY:
            return
        self.entries = {name: entry for name, entry in schema.columns.items() if name in ("path", *self.parsers)}
        self.main_field = self._spec.field or self.field_of("path")
        for column, entry in self.entries.items():
            if entry.names_files and column != "path":
                self._file_columns[column] = self.parsers.pop(column)

    def _find_mask_columns(self) -> None:
        """Take the columns named by --masks as paths, and also a column `mask` of images' names."""
        named = {name.lower() for name, role in self.roles.items() if role == "mask"}
        if self._has_column_of_masks():
            named.add("mask")
        for column in [column for column in self.parsers if column in named]:
            del self.parsers[column]
            self._file_columns[column] = relative
        spelled = {column: self.field_of(column) for column in self._file_columns}
        self.roles = {spelled.get(name.lower(), name): role for name, role in self.roles.items()}

    def _has_column_of_masks(self) -> bool:
        if "mask" not in self.parsers or "mask" in (*self.entries, *map(str.lower, self._spec.spelling.texts)):
            return False
        cells = (row.cells["mask"].strip().lower() for row in self.rows)
        return next(filter(None, cells), "").endswith(IMAGE_SUFFIXES)

    def _number_classes(self, names: list[str]) -> dict[str, int]:
        """Set the classes, and return their numbers."""
        known = list(self._spec.known_classes or ())
        taken = set(known)
        new = [name for name in names if name not in taken]
        self.classes = known + new or None
        return {name: number for number, name in enumerate(known + new)}


def _renumbered(label: Any, numbers: Mapping[int, int]) -> Any:
    if isinstance(label, str):
        raise DataError("its label is no single number, so its classes cannot be numbered anew")
    return type(label)(numbers.get(label, label))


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
        features = {}
        if listing.recordings and (not entries or entries[listing.main_field].kind == "bytes"):
            self._readers[listing.main_field] = read_file
            features[listing.main_field] = {"_type": str(listing.recordings).title()}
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
        self.info = SourceInfo(keyed=keyed, features=features, hints=hints, find_classes=lambda: listing.classes)
        sizes = [len(image.data) for column in images.values() for image in column]
        sizes += [len(file) for name in features for file in columns[name]]
        self.cost = ReadCost(sum(sizes) // len(probes) + 256)

    def __len__(self) -> int:
        return len(self.listing.rows)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        rows = [self.listing.rows[position] for position in positions.tolist()]
        with Pool(WAITING_READS) as waiting, wrap_os_errors(self.listing.root):
            samples = read_each(partial(self._sample, fields), rows, waiting)
        return columns_of(samples, list(self.schema) if fields is None else fields)

    def _sample(self, fields: Fields, row: ListRow) -> dict[str, Any]:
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


def _field(column: list[Any], entry: extracted.Meaning | None) -> Field:
    if entry and (entry.kind == "object" or not column):
        return Field(entry.kind)
    if all(isinstance(value, Picture) for value in column):
        return Field("picture")
    field = field_of(column)
    return Field(field.kind, field.dtype)


def _reader(name: str, entry: extracted.Meaning | None, exif: bool | None) -> Callable[[str], Any]:
    """Return the function that reads a field's value from a path."""
    if entry is None:
        entry = extracted.Meaning(name, "bytes" if name == "data" else "picture")
    if entry.kind == "bytes":
        return read_file
    if entry.kind != "picture":
        return lambda path: extracted.value_of(read_file(path), path)
    if exif is None:
        exif = entry.exif
    style = DecodeOptions(exif=exif)
    return lambda path: Picture(read_file(path), style=style)


def read_file(path: str) -> bytes:
    """Return a file's bytes, or raise a DataError if it is not there."""
    try:
        descriptor = open_to_read(path)  # a file object would cost more than reading a small image
        try:
            return b"".join(iter(partial(os.read, descriptor, READ_BYTES), b""))
        finally:
            os.close(descriptor)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, ValueError) as error:
        raise DataError(f"cannot read the file ({error})") from None
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise DataError(f"cannot read the file, whose name this system forbids ({error})") from None


def version_of(paths: Iterable[str]) -> str:
    """Return a digest of the files' sizes and times."""
    digest = xxhash.xxh3_64()
    for path in paths:
        stamp = b"missing,"
        with suppress(OSError, ValueError):
            status = os.stat(path)
            stamp = b"%d %d %d," % (status.st_size, status.st_mtime_ns, changed_ns(path, status))
        digest.update(stamp)
    return digest.hexdigest()
