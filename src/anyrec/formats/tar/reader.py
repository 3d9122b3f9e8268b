"""A tar file as a table of its members' paths and places, which is built once."""

import numpy as np

from anyrec.errors import DataError
from anyrec.formats.members import Members
from anyrec.formats.tar.index import index_of
from anyrec.keys import ByteKeys, gather, offsets_of
from anyrec.lazy import cached_property
from anyrec.metadata.table import Metadata
from anyrec.schema import Array, Columns, Field
from anyrec.sources.base import Fields, Source
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.slices import Slice
from anyrec.threads import Pool

OWNER = "anyrec"  # of the members that anyrec writes
OWNER_AT = 265


class Tar(Members):
    """The files that unpacking a tar leaves. With `lost`, damage is noted there and not raised."""

    format = "tar"

    def __init__(self, file: File, lost: list[str] | None = None) -> None:
        super().__init__(file)
        self.lost = lost

    @cached_property
    def index(self) -> dict[str, Array]:
        """All files in the archive's order, also the replaced ones, as `index_of` lists them."""
        if self.lost is not None:
            return index_of(self.file, 0, self.file.size, self.lost)
        return CacheEntry("members", [self.file]).arrays(lambda: index_of(self.file, 0, self.file.size))

    @cached_property
    def keys(self) -> ByteKeys:  # type: ignore[override]
        blob, bounds, rows = self.index["blob"], self.index["bounds"], self._rows
        if np.array_equal(rows, np.arange(len(bounds) - 1)):
            return ByteKeys(blob, bounds)
        lengths = np.diff(bounds)[rows]
        return ByteKeys(gather(blob, bounds[rows], lengths), offsets_of(lengths))

    @cached_property
    def _rows(self) -> Array:
        return self.index["unpacked"]

    def with_replaced(self) -> Members:
        listed = ByteKeys(self.index["blob"], self.index["bounds"])
        if len(listed) == len(self):
            return self
        whole = Tar(self.file, self.lost)
        whole.index = self.index
        whole._rows = np.flatnonzero(self.keys.rows_of(listed.stored()) >= 0)
        return whole

    def file_at(self, row: int) -> File:
        start, size = (int(self.index[name][self._rows[row]]) for name in ("offsets", "sizes"))
        return Slice(self.file, self.path(row), start, size)

    @property
    def turns_pictures(self) -> bool:  # type: ignore[override]
        """A tar that anyrec wrote asks for its sidecar if it turns any."""
        return self.file.peek(OWNER_AT, len(OWNER) + 1) != f"{OWNER}\0".encode()

    @property
    def empty_folders(self) -> list[str]:  # type: ignore[override]
        return list(self.index["empty"].tolist())

    @property
    def links(self) -> list[str]:  # type: ignore[override]
        return list(self.index["links"].tolist())

    def read(self, rows: Array) -> list[bytes]:
        rows = self._rows[rows]
        return self.file.read_many(self.index["offsets"][rows].tolist(), self.index["sizes"][rows].tolist())

    def is_worth_caching(self) -> bool:
        return self.lost is None and super().is_worth_caching()


class WrittenFields(Source):
    """The members that anyrec wrote, at the places that its metadata has."""

    def __init__(self, tar: Tar, metadata: Metadata) -> None:
        if tar.lost is None and tar.file.size != metadata.manifest.data_bytes:
            raise DataError(
                f"{tar.file.name} has {tar.file.size} bytes, but anyrec wrote {metadata.manifest.data_bytes}: "
                "it is cut short or was changed. `anyrec repair` saves what is valid"
            )
        self._file = tar.file
        self._metadata = metadata
        self._numbers = {field.name: number for number, field in metadata.manifest.inline_fields.items()}
        self.schema = dict.fromkeys(self._numbers, Field("bytes"))

    def __len__(self) -> int:
        return len(self._metadata)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        table = self._metadata.table
        columns: Columns = {}
        for name in fields or self.schema:
            offsets, sizes = (table[f"{part}{self._numbers[name]}"][positions].tolist() for part in ("offset", "size"))
            columns[name] = self._file.read_many(offsets, sizes)
        return columns
