"""Writes LMDB databases, with the main field under the sample's key, and reads their metadata back."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat, starmap
from pathlib import Path
from typing import Any

from anyrec.errors import DataError, StorageError
from anyrec.formats.lmdb.reader import DATA_NAME, Lmdb
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.metadata import RESERVED, SIDECAR_SUFFIX, Manifest, Metadata
from anyrec.schema import Array, Field, Kind
from anyrec.sources.base import Source
from anyrec.system import MAPS_TAKE_DISK
from anyrec.writing.journal import Journal
from anyrec.writing.sink import DialectSink, EncodedBatch, Places, Sink, Store, by_sample, main_first

PAGES_PER_PUT = 16  # in the worst case, each put copies a whole path of the tree, and splits it
SPARE_BYTES = 16 << 20
LEAST_ROOM = 256 << 10

EARLY_MANIFEST = f"{RESERVED}/early".encode()  # the manifest as of the first block

MAX_KEY_BYTES = 511
MAX_VALUE_BYTES = 2**31 - 1
LARGEST_LEAF_VALUE = 8 << 10  # a larger one gets pages of its own, which never move

Values = Mapping[str, Sequence[bytes]]  # of records, by the field that they hold


@contextmanager
def _wrap_lmdb_errors(folder: object) -> Iterator[None]:
    import lmdb

    try:
        yield
    except lmdb.Error as error:
        raise StorageError(f"{folder}: {error}; is the disk full?") from error


def open_lmdb(folder: Path, *, version: int = 0) -> Any:
    """Open a database for writing. Version 0 is the on-disk format that every LMDB reads."""
    import lmdb

    folder.mkdir(exist_ok=True)
    options: dict[str, Any] = {}
    if int(lmdb.__version__.partition(".")[0]) >= 3:  # earlier releases write version 0, and have no such option
        options["lib_version"] = version
    with _wrap_lmdb_errors(folder):
        return lmdb.open(str(folder), lock=False, map_size=1 << 20, readahead=False, **options)


def put_all(env: Any, records: Sequence[tuple[bytes, bytes]], before_commit: Callable[[], None] = lambda: None) -> None:
    """Put the records in one transaction. The map is grown first, as a full one would spoil it."""
    size = sum(len(value) for _, value in records)
    room = size + PAGES_PER_PUT * len(records) * env.stat()["psize"] + SPARE_BYTES
    if MAPS_TAKE_DISK:
        room = size + size // 4 + LEAST_ROOM
    with _wrap_lmdb_errors(env.path()):
        while not _put_within(room, env, records, before_commit):
            room *= 2
        if MAPS_TAKE_DISK:
            _set_room(env, 0)  # which cuts the file


def _put_within(room: int, env: Any, records: Sequence[tuple[bytes, bytes]], before_commit: Callable[[], None]) -> bool:
    import lmdb

    _set_room(env, room)
    with suppress(lmdb.MapFullError):
        with env.begin(write=True) as transaction:
            for key, value in records:
                # Appending fills pages better, and only declines a key that is out of order.
                if not transaction.put(key, value, append=True):
                    transaction.put(key, value)
            before_commit()
        return True
    return False


def _set_room(env: Any, room: int) -> None:
    env.set_mapsize((env.info()["last_pgno"] + 1) * env.stat()["psize"] + room)


def block_key(first: int) -> bytes:
    """Return the key of the sample table's block that starts at this position."""
    return f"{RESERVED}/rows/{first:012d}".encode()


def value_key(field_number: int, position: int) -> bytes:
    """Return the key of a sample's value, for any field but the main one."""
    return f"{RESERVED}/{field_number}/{position:012d}".encode()


def read_metadata(db: Lmdb) -> Metadata | None:
    """Return the metadata in the database, or in the sidecar of one that was written in another tool's dialect."""
    text = db.get(RESERVED)
    if text:
        return Metadata.parse(db.file, text, lambda first, *_: db.get(block_key(first)) or b"")
    if block_key(0) in db:
        raise DataError(f"{db.file.name}: anyrec's record {RESERVED} is missing. `anyrec repair` saves what is valid")
    return Metadata.beside(db.file)


def inline_fields(db: Lmdb, metadata: Metadata) -> Source | None:
    """Open the stored values of the fields that are no numbers."""
    parts = {
        field.name: Part(Field("bytes"), _rows(db, metadata, number), bytes)
        for number, field in metadata.manifest.inline_fields.items()
    }
    if not parts:
        return None
    return PartsSource(db, parts)


def _rows(db: Lmdb, metadata: Metadata, number: int) -> Array:
    def build() -> Array:
        if metadata.manifest.fields[number].name == metadata.manifest.main:
            return db.keys.rows_of(metadata.stored_keys())
        return db.keys.rows_of(value_key(number, position) for position in range(len(metadata)))

    return db.remember(f"values {number}", build)


class LmdbSink(Sink):
    """Writes records, which wait in memory for the next commit."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        self._env = open_lmdb(path)
        super().__init__(path, work, journal)
        self.pending: list[tuple[bytes, bytes]] = []

    def sidecar_path(self) -> Path:
        return self.path / (DATA_NAME + SIDECAR_SUFFIX)

    @abstractmethod
    def records(self, batch: EncodedBatch, inline: Sequence[str]) -> Iterable[tuple[bytes, bytes]]:
        """Return the keys and values that store a batch's inline fields."""

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        records = list(self.records(batch, inline))
        for key, value in records:
            if len(key) > MAX_KEY_BYTES or len(value) > MAX_VALUE_BYTES:
                raise DataError(
                    f"LMDB takes keys of up to {MAX_KEY_BYTES} bytes and values under 2 GiB, "
                    f"not {len(key)} and {len(value)}"
                )

        def store() -> Mapping[str, Places]:
            self.pending += records
            return {}

        return store

    def commit(self) -> None:
        # Each put lets go of the GIL, and would wait long to get it back if this thread went on meanwhile.
        are_put = threading.Event()
        committed = self.journal.disk.run(put_all, self._env, self.pending, are_put.set)
        committed.add_done_callback(lambda _: are_put.set())
        are_put.wait()
        self.pending = []

    def finish(self, manifest: Manifest) -> None:
        self.commit()
        super().finish(manifest)

    def close(self) -> None:
        self._env.close()


class NativeLmdbSink(LmdbSink):
    """The main field lies under the sample's key. All else, the metadata too, lies under reserved keys."""

    default_key_type = "text"  # padded numbers, so that the keys' order is the samples' order

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        return main_first(kinds)

    def records(self, batch: EncodedBatch, inline: Sequence[str]) -> Iterable[tuple[bytes, bytes]]:
        if any(map(bytes.startswith, batch.keys, repeat(RESERVED.encode()))):
            raise DataError(f"keys that start with {RESERVED} are kept for metadata")
        fields = [zip(batch.keys, batch.main_data(inline), strict=True)]
        for name in inline[1:]:
            keys = map(value_key, repeat(list(batch.columns).index(name)), batch.positions)
            fields.append(zip(keys, batch.columns[name].data, strict=True))
        return by_sample(*fields)

    def add_block(self, first: int, block: bytes, manifest: Callable[[], Manifest]) -> int:
        """Put the block before its samples, so that `repair` still finds it in a file that is cut short."""
        metadata = [(block_key(first), block)]
        if first == 0:
            metadata.insert(0, (EARLY_MANIFEST, manifest().dump() + b"\n" * LARGEST_LEAF_VALUE))
        self.pending = metadata + self.pending
        return 0

    def finish(self, manifest: Manifest) -> None:
        self.pending.append((RESERVED.encode(), manifest.dump()))
        self.commit()
        self.journal.flush()


class LmdbDialectSink(DialectSink, LmdbSink):
    """Writes an LMDB in another tool's dialect, with anyrec's metadata in a sidecar."""

    @staticmethod
    @abstractmethod
    def key_of(position: int, key: bytes, field: str) -> bytes:
        """Return the key of the record that holds this field of a sample."""

    @staticmethod
    def stored_value(record: bytes) -> bytes:
        """Return the field's value in one of the dialect's records."""
        return record

    @abstractmethod
    def values(self, batch: EncodedBatch) -> Values:
        """Return the records' values, as the dialect's own tools would store them."""

    def records(self, batch: EncodedBatch, inline: Sequence[str]) -> Iterable[tuple[bytes, bytes]]:
        def of_field(name: str, values: Sequence[bytes]) -> Iterable[tuple[bytes, bytes]]:
            return zip(map(self.key_of, batch.positions, batch.keys, repeat(name)), values, strict=True)

        return by_sample(*starmap(of_field, self.values(batch).items()))
