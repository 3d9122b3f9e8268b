"""Reads a list of files, and settles their fields and classes. No listed file is read here."""

import marshal
import mmap
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from anyrec.errors import DataError, UsageError
from anyrec.formats.listing import extracted
from anyrec.formats.listing.lists import Lst, Parser, Row, Table, relative
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.schema import IMAGE_SUFFIXES

_MARSHAL_VERSION = 2  # later ones spell equal rows in several ways, which would change the digest


class RowFile:
    """Rows in a temporary file, so that a long list takes eight bytes of memory per row."""

    def __init__(self, rows: Iterable[Row]) -> None:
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

    def __getitem__(self, index: int) -> Row:
        return Row._make(marshal.loads(self._data[self._bounds[index] : self._bounds[index + 1]]))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


class Listing:
    """A row for each sample of a list, and what its columns mean."""

    def __init__(self, spec: PackSpec) -> None:
        self._spec = spec
        self.main_field = spec.field or "image"
        self.classes: list[str] | None = None
        self.roles = dict(spec.roles)
        self.parsers: dict[str, Parser] = {}  # by column
        self.entries: dict[str, extracted.Entry] = {}  # by column, for a table that `extract` wrote
        self._file_columns: dict[str, Parser] = {}  # which give the path of another file
        self.root = str(spec.root or spec.source.parent)
        self._read_list()
        if not len(self.rows):
            raise DataError(f"{spec.source} lists no files")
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

    def paths(self, row: Row) -> dict[str, str]:
        """Return the paths of a sample's files, by field. An empty cell names none."""
        paths = {self.main_field: os.path.join(self.root, row.path)}
        for column, parse in self._file_columns.items():
            if row.cells[column].strip():
                paths[self.field_of(column)] = os.path.join(self.root, parse(row.cells[column]))
        return paths

    def where(self, row: Row) -> str:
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
