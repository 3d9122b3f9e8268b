"""An LMDB database as a table of keys and of the places of their values."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from anyrec.errors import DataError, wrap_parse_errors
from anyrec.formats.lmdb.pages import SUB_DATABASE, Leaves, Pages, damage, joined, newest_meta, next_commit_place
from anyrec.formats.records import MIN_CACHED_RECORDS, Records
from anyrec.keys import ByteKeys, SortedKeys, offsets_of, printable
from anyrec.lazy import cached_property
from anyrec.schema import Array
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.local import LocalFile

SMALL_BYTES = 64 << 20  # named databases may hold many records, though the main one has few
DATA_NAME = "data.mdb"
REPAIR_NOTE = "repaired.json"


def folder_sidecar(file: File, *names: str) -> File | None:
    """Return the first of `names` in a database's own folder. A single-file database has no such folder."""
    if isinstance(file, LocalFile):
        return file.in_folder_of(DATA_NAME, names)
    if file.basename != DATA_NAME:
        return None
    return next(filter(None, map(file.sibling, names)), None)


class Lmdb(Records):
    """An LMDB database's records, in key order. Those of a named database have keys like `NAME/KEY`."""

    format = "lmdb"
    keys: ByteKeys

    def __init__(self, file: File) -> None:
        super().__init__(file)
        if isinstance(file, LocalFile):
            file.watch(*next_commit_place(file))
        is_small = not file.remote and file.size < SMALL_BYTES and newest_meta(file).main.entries < MIN_CACHED_RECORDS
        table = self._walk() if is_small else CacheEntry("table", [file]).arrays(self._walk)
        self.offsets = table["offsets"]
        self.sizes = table["sizes"]
        keys_type = SortedKeys if table["is_sorted"] else ByteKeys
        self.keys = keys_type(table["blob"], table["bounds"], None if is_small else CacheEntry("keys", [file]))
        self.sub_databases: list[str] = table["sub_databases"].tolist()

    @cached_property
    def _note(self) -> File | None:
        return folder_sidecar(self.file, REPAIR_NOTE)

    @property
    def files(self) -> list[File]:
        if self._note:
            return [self.file, self._note]
        return [self.file]

    @cached_property
    def repaired(self) -> Mapping[str, Any] | None:
        """What `anyrec repair` noted. The metadata of such a database still names the records that were lost."""
        if not self._note:
            return None
        with wrap_parse_errors(f"{self.file.name}: {REPAIR_NOTE}"):
            return dict(json.loads(self._note.read()))

    def __len__(self) -> int:
        return len(self.offsets)

    def read(self, rows: Array) -> list[bytes]:
        if len(rows) == 1:  # numpy is slow to index with an array
            row = rows.item()
            return self.file.read_many([self.offsets.item(row)], [self.sizes.item(row)])
        return self.file.read_many(self.offsets[rows].tolist(), self.sizes[rows].tolist())

    @property
    def first_key(self) -> bytes:
        """The lowest key, or no bytes for an empty database."""
        if not len(self):
            return b""
        return self.keys.at(0)

    def rows_named(self, keys: Iterable[bytes], listed_in: str) -> Array:
        """Return the rows of these keys. Only a repaired database may lack some."""
        wanted = list(keys)
        rows = self.keys.rows_of(wanted)
        if (rows < 0).any() and not self.repaired:
            raise DataError(
                f"{self.file.name} lacks {(rows < 0).sum()} of the records that {listed_in} names, first "
                f"{wanted[rows.argmin()]!r}. It is incomplete; `anyrec repair` saves what is there"
            )
        return rows.compress(rows >= 0)

    def check_count(self, claimed: int, present: int, claim: str) -> None:
        """Raise if the metadata claims more samples than are there, or than a repair may have lost."""
        most = present
        if self.repaired:
            most += self.repaired["most_lost"]
        if claimed > most:
            raise DataError(
                f"{self.file.name} claims {claimed} samples in its {claim}, but has {present}. "
                "It is incomplete; `anyrec repair` saves what is there"
            )

    def _walk(self) -> dict[str, Array]:
        meta = newest_meta(self.file)
        pages = Pages(self.file, meta)
        found = pages.records(meta.main)
        names: list[str] = []
        if (found.flags == SUB_DATABASE).any():
            found, names = _with_named_databases(pages, found)
        is_sorted = not names and meta.main.sorts_by_bytes
        order = np.argsort(found.offsets, kind="stable")
        starts = np.append(found.offsets[order], self.file.size)
        overlong = starts[:-1] + found.sizes[order] > starts[1:]
        if overlong.any():
            offset = starts[overlong.argmax()]
            raise damage(self.file, f"the value at offset {offset} runs past the end or into another")
        return {
            "blob": found.blob,
            "bounds": offsets_of(found.key_sizes),
            "offsets": found.offsets,
            "sizes": found.sizes.astype(np.uint32),
            "sub_databases": np.array(names, str),
            "is_sorted": np.array([is_sorted]),
        }


def _with_named_databases(pages: Pages, main: Leaves) -> tuple[Leaves, list[str]]:
    """Put each named database's records in place of its own. Return them with the databases' names."""
    keys = ByteKeys(main.blob, offsets_of(main.key_sizes))
    is_plain = main.flags != SUB_DATABASE
    parts = [Leaves(main.blob[np.repeat(is_plain, main.key_sizes)], *(column[is_plain] for column in main[1:]))]
    names = []
    for row, tree in zip(np.flatnonzero(~is_plain).tolist(), pages.named_trees(main), strict=True):
        name = keys.at(row).rstrip(b"\0")
        found = pages.records(tree)
        prefix = np.frombuffer(name + b"/", np.uint8)
        starts = offsets_of(found.key_sizes)[:-1]
        blob = np.insert(found.blob, np.repeat(starts, len(prefix)), np.tile(prefix, len(starts)))
        parts.append(found._replace(blob=blob, key_sizes=found.key_sizes + len(prefix)))
        names.append(str(printable(name)))
    return joined(parts), names
