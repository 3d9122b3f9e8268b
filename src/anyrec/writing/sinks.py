"""A sink puts samples into one format, in one dialect. The fields that it does not hold go into the side file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anyrec.codecs import irheader
from anyrec.containers.frames import frame
from anyrec.containers.ledger import (
    EARLY_MANIFEST,
    FOOTER,
    RESERVED,
    SIDE_SUFFIX,
    SIGNATURE,
    block_key,
    cell_key,
    dump_manifest,
)
from anyrec.containers.recordio import index_name
from anyrec.errors import DataError
from anyrec.schema import Array, Key, Kind
from anyrec.writing.fields import Cell
from anyrec.writing.journal import Journal
from anyrec.writing.lmdb import open_lmdb, put_all

Place = tuple[int, int]  # offset and size
LONGEST_LMDB_KEY = 511
LARGEST_LEAF_VALUE = 8 << 10  # a larger one gets pages of its own, which never move


class Entry(NamedTuple):
    position: int
    key: Key
    stored_key: bytes
    cells: Mapping[str, Cell]
    index_key: int  # in a RecordIO index


Store = Callable[[], Mapping[str, Place]]


class Sink(ABC):
    dialect: ClassVar[str] = "anyrec"

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        self.path, self.work, self.journal = path, work, journal
        self.side = journal.log(self.side_path())

    @classmethod
    def names(cls, name: str) -> list[str]:
        """The files beside the destination, and last the destination."""
        return [name]

    @abstractmethod
    def side_path(self) -> Path: ...

    @abstractmethod
    def held(self, kinds: Mapping[str, Kind]) -> list[str]:
        """The fields that the format itself will hold. Raises if it needs one that is not there."""

    @abstractmethod
    def prepare(self, entry: Entry, held: Sequence[str]) -> Store:
        """Raises if the format cannot hold the sample. Nothing is written until the result is called."""

    def unique_part(self, entry: Entry) -> bytes:
        return entry.stored_key

    def add_block(self, first: int, block: bytes, manifest: Callable[[], dict[str, Any]]) -> int:
        """Store a block of the ledger, and return its offset."""
        return self.side.append(block)

    def commit(self) -> None:  # noqa: B027
        """Make durable what is not in one of the journal's logs."""

    def finish(self, manifest: dict[str, Any]) -> None:
        text = dump_manifest(manifest)
        self.side.append(text + FOOTER.pack(len(text), SIGNATURE))
        self.journal.sync_logs()

    def close(self) -> None:  # noqa: B027
        """Let go of the files, finished or not."""


class RecSink(Sink):
    """A record is an IRHeader and the sample's main cell."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self.data, self.index = journal.log(path), journal.log(path.with_name(index_name(path.name)))

    @classmethod
    def names(cls, name: str) -> list[str]:
        return [name + SIDE_SUFFIX, index_name(name), name]

    def side_path(self) -> Path:
        return self.path.with_name(self.path.name + SIDE_SUFFIX)

    def held(self, kinds: Mapping[str, Kind]) -> list[str]:
        return main_first(kinds)[:1]

    def prepare(self, entry: Entry, held: Sequence[str]) -> Store:
        label = entry.cells["label"].value if "label" in entry.cells else 0
        return self.record(entry.index_key, _header_label(label), entry, held)

    def record(self, key: int, label: float | Array, entry: Entry, held: Sequence[str]) -> Store:
        framed = frame(irheader.pack(label, key % 2**64, entry.cells[held[0]].data if held else b""))
        return lambda: dict.fromkeys(held, (self.append(key, framed), len(framed)))

    def append(self, key: int, framed: bytes) -> int:
        offset = self.data.append(framed)
        self.index.append(b"%d\t%d\n" % (key, offset))
        return offset

    def finish(self, manifest: dict[str, Any]) -> None:
        super().finish(manifest | {"data_bytes": self.data.size})


def _header_label(label: Any) -> float | Array:
    """The ledger has the exact label. Where float32 would make it another class, MXNet gets NaN instead."""
    if type(label) is int and abs(label) <= irheader.EXACT_UP_TO:
        return label
    if isinstance(label, np.ndarray) and label.ndim == 1 and label.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            narrow = label.astype("<f4")
        return narrow if label.dtype.kind == "f" else np.where(narrow == label, narrow, np.nan)
    if isinstance(label, int | np.integer | np.bool_):
        return float(label) if float(np.float32(label)) == int(label) else math.nan
    is_real = isinstance(label, float | np.floating)
    return float(label) if is_real and not 3.4e38 < abs(float(label)) < math.inf else math.nan


class LmdbSink(Sink):
    """Records wait in memory for the next commit."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        self._env = open_lmdb(path)
        super().__init__(path, work, journal)
        self.pending: list[tuple[bytes, bytes]] = []

    def side_path(self) -> Path:
        return self.path / f"data.mdb{SIDE_SUFFIX}"

    @abstractmethod
    def records(self, entry: Entry, held: Sequence[str]) -> list[tuple[bytes, bytes]]: ...

    def prepare(self, entry: Entry, held: Sequence[str]) -> Store:
        records = self.records(entry, held)
        for key, value in records:
            if len(key) > LONGEST_LMDB_KEY or len(value) >= 2**31:
                raise DataError(
                    f"LMDB takes keys of up to {LONGEST_LMDB_KEY} bytes and values under 2 GiB, not {len(key)} and "
                    f"{len(value)}"
                )

        def store() -> Mapping[str, Place]:
            self.pending += records
            return {}

        return store

    def commit(self) -> None:
        put_all(self._env, self.pending)
        self.pending = []

    def finish(self, manifest: dict[str, Any]) -> None:
        self.commit()
        super().finish(manifest)

    def close(self) -> None:
        self._env.close()


class OwnLmdbSink(LmdbSink):
    """The main cell lies under the sample's key. All else, the ledger too, lies under reserved keys."""

    def side_path(self) -> Path:
        return self.work / "unused"  # nothing is kept beside the database

    def held(self, kinds: Mapping[str, Kind]) -> list[str]:
        return main_first(kinds)

    def records(self, entry: Entry, held: Sequence[str]) -> list[tuple[bytes, bytes]]:
        if entry.stored_key.startswith(RESERVED.encode()):
            raise DataError(f"keys that start with {RESERVED} are kept for metadata")
        numbers = list(entry.cells)
        others = [(cell_key(numbers.index(name), entry.position), entry.cells[name].data) for name in held[1:]]
        return [(entry.stored_key, entry.cells[held[0]].data if held else b""), *others]

    def add_block(self, first: int, block: bytes, manifest: Callable[[], dict[str, Any]]) -> int:
        """Metadata goes before its samples, so that `repair` still finds it in a file that is cut short."""
        early = [] if first else [(EARLY_MANIFEST, dump_manifest(manifest()) + b"\n" * LARGEST_LEAF_VALUE)]
        self.pending = [*early, (block_key(first), block), *self.pending]
        return 0

    def finish(self, manifest: dict[str, Any]) -> None:
        self.pending.append((RESERVED.encode(), dump_manifest(manifest)))
        self.commit()


def main_first(kinds: Mapping[str, Kind]) -> list[str]:
    """The fields that are no numbers, led by the one that other tools most likely want."""
    names = [name for name, kind in kinds.items() if kind != "number"]
    return sorted(names, key=lambda name: (name != "image", kinds[name] != "bytes", name == "label"))
