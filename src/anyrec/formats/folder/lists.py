"""Reads the files that a list names in place."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from anyrec.errors import DataError, FormatError, wrap_os_errors
from anyrec.formats.container import Container
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.folder.files import WAITING_READS, version_of
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.formats.listing.reading import RowReader, read_each
from anyrec.formats.listing.rows import Listing
from anyrec.formats.members import MODE_PROBES, usual_mode
from anyrec.keys import ByteKeys, as_bytes, byte_keys
from anyrec.lazy import cached_property
from anyrec.schema import (
    Array,
    Columns,
    DecodeOptions,
    Field,
    Key,
    Options,
    Picture,
    columns_of,
    evenly_spaced,
    field_of,
)
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.threads import Pool


class ListFile(Container):
    """A list of files, which lie beside it or below."""

    format = "list"


class Rows(Dialect):
    """Takes each row for a sample, as `pack` does."""

    name = "rows"

    def detect(self, container: ListFile) -> Evidence:
        return Evidence(Strength.FALLBACK, "it is named like a list of files")

    def open(self, container: ListFile, options: Options) -> Source:
        if container.file.remote:
            raise FormatError(
                f"{container.file.name}: a list is read only from a disk; `anyrec pack` it, and upload that"
            )
        with wrap_os_errors(container.file.name):
            return _RowSource(PackSpec(Path(container.file.location), masks=options.masks))


class _RowSource(Source):
    def __init__(self, spec: PackSpec) -> None:
        listing = self._listing = Listing(spec)
        self._reader = RowReader(spec, listing)
        probes = []
        for position in evenly_spaced(len(self), MODE_PROBES).tolist():
            with suppress(DataError):
                probes.append(self._reader.sample(listing.rows[position]))
        columns = columns_of(probes or [self._reader.sample(listing.rows[0])])  # which raises if no file is there
        self.schema = {name: _field(column) for name, column in columns.items()}
        images = {name: column for name, column in columns.items() if self.schema[name].kind == "picture"}
        decoding = {
            name: DecodeOptions(usual_mode(image.data for image in column), column[0].style.exif)
            for name, column in images.items()
        }
        hints = DialectHints(decoding, listing.masks, find_version=self._version)
        keyed = listing.rows[0].key is not None
        self.info = SourceInfo(keyed=keyed, hints=hints, find_classes=lambda: listing.classes)
        sizes = [len(image.data) for column in images.values() for image in column]
        self.cost = ReadCost(sum(sizes) // max(1, len(probes)) + 256)

    def __len__(self) -> int:
        return len(self._listing.rows)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        rows = [self._listing.rows[position] for position in positions.tolist()]
        with Pool(WAITING_READS) as waiting, wrap_os_errors(self._listing.root):
            return columns_of(read_each(lambda row: self._reader.sample(row, fields), rows, waiting), fields)

    def key(self, position: int) -> Key:
        key = self._listing.rows[position].key
        return position if key is None else key

    @cached_property
    def _keys(self) -> ByteKeys:
        return byte_keys([as_bytes(self.key(position)) for position in range(len(self))])

    def find(self, key: Key) -> list[int]:
        return self._keys.find(key)

    def location(self, position: int) -> str:
        return self._listing.where(self._listing.rows[position])

    def _version(self) -> str:
        paths: list[str] = []
        for row in self._listing.rows:
            with suppress(DataError):
                paths += self._listing.paths(row).values()
        return version_of(paths)


def _field(column: Any) -> Field:
    if all(isinstance(value, Picture) for value in column):
        return Field("picture")
    field = field_of(column)
    return Field(field.kind, field.dtype)
