"""A RecordIO file with its index, which is built in the cache where there is none."""

import numpy as np

from anyrec.errors import DataError, with_location
from anyrec.formats.recordio.frames import (
    HEAD,
    MAGIC_BYTES,
    MAX_RECORD_BYTES,
    AllRecords,
    Checksums,
    checked_records,
    claimed_end,
    read_within,
    scan,
)
from anyrec.formats.recordio.idx import parse_index
from anyrec.formats.records import Records
from anyrec.keys import ByteKeys, Keys, NumberKeys
from anyrec.lazy import cached_property
from anyrec.schema import Array, evenly_spaced
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File

FIRST_READ = 1 << 20  # an index that names few records leaves long gaps, which are not worth reading
LARGEST_ID = 2**48  # beyond it, the bytes are those of a record without an IRHeader
CHECKED_LINES = 32


def index_name(name: str) -> str:
    """Return the name of a data file's own index."""
    return name.removesuffix(".rec") + ".idx"


class RecordIO(Records):
    """A RecordIO file's records. Nothing is read before it is needed, as anyrec's own files do without the index."""

    format = "recordio"

    def __init__(self, file: File, index: File | None = None, *, keys_may_repeat: bool = False) -> None:
        """With the caller's `index` or `keys_may_repeat`, the last line with a key stands for all, as in MXNet."""
        super().__init__(file)
        self._keys_may_repeat = keys_may_repeat or index is not None
        self.subset_is_meant = index is not None
        self.index = index or file.sidecar(index_name)

    @property
    def files(self) -> list[File]:
        if self.index:
            return [self.file, self.index]
        return [self.file]

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def scanned(self) -> AllRecords:
        """Every record of the file, whatever the index says."""
        return AllRecords(**CacheEntry("scan", [self.file]).arrays(lambda: scan(self.file)._asdict()))

    @cached_property
    def _table(self) -> dict[str, Array]:
        options = self.subset_is_meant, self._index_may_be_hidden, self._keys_may_repeat
        return CacheEntry("index", self.files, options).arrays(self._build)

    @property
    def _index_may_be_hidden(self) -> bool:
        return self.index is None and self.file.may_hide(index_name(self.file.basename))

    def _keys_without_index(self) -> Array:
        """Count the records. But an index that a server may hold back has the records' ids, as im2rec's do."""
        ids = self.scanned.ids
        if self._index_may_be_hidden and len(np.unique(ids)) == len(ids) and ids.max(initial=0) < LARGEST_ID:
            return ids.astype(np.int64)
        return np.arange(len(ids))

    @cached_property
    def keys(self) -> Keys:
        table = self._table
        entry = CacheEntry("keys", self.files, self._index_may_be_hidden)
        if "keys" in table:
            return NumberKeys(table["keys"], entry)
        return ByteKeys(table["blob"], table["bounds"], entry)

    def rekey(self, numbers: Array) -> None:
        """Replace the counting keys of a file that has no index."""
        self.keys = NumberKeys(numbers, CacheEntry("ids", self.files))

    @property
    def offsets(self) -> Array:
        """Where each row's record starts."""
        return self._table["offsets"]

    @property
    def extents(self) -> Array:
        """The bytes from each record's start to the next record that the index names."""
        return self._table["extents"]

    @property
    def counted(self) -> bool:
        """Whether the keys merely count the records in file order."""
        return bool(self._table["counted"])

    def location(self, row: int) -> str:
        return f"{super().location(row)} at offset {self.offsets[row]}"

    def read(self, rows: Array, checksums: Checksums = Checksums.NONE) -> list[bytes]:
        offsets = self.offsets[rows].tolist()
        extents = self.extents[rows]
        stretches = self.file.read_many(offsets, np.minimum(extents, FIRST_READ).tolist())

        def locate(at: int) -> str:
            return self.location(int(rows[at]))

        return list(checked_records(self.file, offsets, extents.tolist(), stretches, checksums, locate))

    def read_to_end(self, row: int) -> tuple[bytes, int]:
        """Return one record, and the offset where it ends."""
        offset = int(self.offsets[row])
        extent = int(self.extents[row])
        stretch = self.file.read(offset, min(extent, FIRST_READ))
        try:
            return read_within(self.file, offset, extent, stretch)
        except DataError as error:
            raise with_location(error, self.location(row)) from None

    def _build(self) -> dict[str, Array]:
        keys: Keys
        if self.index is None:
            keys = NumberKeys(self._keys_without_index())
            offsets = self.scanned.offsets
        else:
            keys, offsets = parse_index(self.index)
        in_order = bool((np.diff(offsets) > 0).all())
        counted = in_order and isinstance(keys, NumberKeys) and bool((np.diff(keys.numbers) == 1).all())
        starts = offsets if in_order else np.sort(offsets)
        extents = np.diff(starts, append=self.file.size)
        if self.index:
            self._check_index(self.index, starts, extents)
        if not counted:
            offsets = offsets[self._last_rows(keys)]
            extents = extents[starts.searchsorted(offsets)]
        table = {
            "offsets": offsets,
            "extents": np.minimum(extents, 4 * MAX_RECORD_BYTES).astype(np.uint32),
            "counted": np.array(counted),
        }
        if isinstance(keys, NumberKeys):
            return table | {"keys": keys.numbers}
        return table | {"blob": keys.blob, "bounds": keys.bounds}

    def _last_rows(self, keys: Keys) -> Array:
        rows = keys.last_rows()
        hidden = np.flatnonzero(rows != np.arange(len(rows)))
        if len(hidden) and not self._keys_may_repeat:
            name = self.files[-1].name
            raise DataError(
                f"{name} repeats keys, such as {keys[int(hidden[0])]!r}, which hides {len(hidden)} of "
                f"its {len(rows)} records. Give each a key of its own with `anyrec index`; "
                f"if each such line is to give its key's last record, as in MXNet, pass index={name!r}"
            )
        return rows

    def _check_index(self, index: File, starts: Array, extents: Array) -> None:
        """Raise if the index is not this file's, as far as a few reads show."""
        misfit = f"{index.name} does not fit {self.file.basename}"
        advice = "Rebuild the index with `anyrec index`; `anyrec repair` saves what is valid of a damaged file"
        if not len(starts):
            if self.file.size:  # what a failed export leaves, so it is no subset either
                raise DataError(
                    f"{misfit}: it is empty, but the file goes on. Write it again, or rebuild it with `anyrec index`"
                )
            return
        if extents[-1] < HEAD.size:
            raise DataError(
                f"{misfit}: it names offset {starts[-1]}, but the file has {self.file.size} bytes. "
                f"The file is cut short, or the index is another file's. {advice}"
            )
        clashes = extents < HEAD.size
        if clashes.any():
            raise DataError(f"{misfit}: two lines lead to the record at offset {starts[clashes.argmax()]}. {advice}")
        checked = evenly_spaced(len(starts), CHECKED_LINES)
        ends = np.array([claimed_end(self.file, start) for start in starts[checked].tolist()])
        nexts = starts[checked] + extents[checked]
        if ends[-1] > self.file.size:
            raise DataError(f"{self.file.name} is cut short in the record at offset {starts[-1]}. {advice}")
        # A damaged record ends at -1 here, and is reported when it is read.
        has_no_gaps = starts[0] == 0 and (ends[:-1] == nexts[:-1]).all()
        stops_early = has_no_gaps and 0 < ends[-1] < nexts[-1] and self.file.peek(int(ends[-1]), 4) == MAGIC_BYTES
        if stops_early and not self.subset_is_meant:
            raise DataError(
                f"{misfit}: it stops after {len(starts)} records, but the file goes on. If it was cut short, "
                f"rebuild it with `anyrec index`; if you mean only these records, pass index={index.name!r}"
            )
