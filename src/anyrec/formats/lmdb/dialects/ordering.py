"""The ways in which LMDB dialects say which records are samples, and in what order."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from anyrec.codecs import values
from anyrec.codecs.encodings import encoding_of
from anyrec.errors import DataError, with_location
from anyrec.formats.lmdb.dialects.bookkeeping import bookkeeping_rows
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.keys import MAX_DIGITS, as_bytes
from anyrec.schema import Array

COUNT_KEYS = ("__len__", "length", "num_examples", "num-samples", "num_samples", "num_images")
FEW_OTHER_KEYS = 16


def sample_probes(db: Lmdb) -> list[bytes]:
    """Return the probed records that are no bookkeeping."""
    bookkeeping = bookkeeping_rows(db).tolist()
    return [record for row, record in db.probes.items() if row not in bookkeeping]


def data_rows(db: Lmdb) -> Array:
    """Return the rows of all records but the bookkeeping, in key order."""
    return np.delete(np.arange(len(db)), bookkeeping_rows(db))


def first_key(db: Lmdb) -> bytes:
    """Return the lowest key, or no bytes for an empty database."""
    if not len(db):
        return b""
    return db.keys.at(0)


def metadata(db: Lmdb, key: str) -> Any:
    """Return the decoded value of a metadata record, or None."""
    record = db.get(key)
    if not record:
        return record
    if _is_count(record):
        return int(record)
    try:
        if values.codec_of(record):
            return values.loads(record)
        return encoding_of(record).decoder()(record)
    except DataError as error:
        raise with_location(error, f"{db.file.name}, key {key!r}") from None


def ascii_count(db: Lmdb, key: str) -> int | None:
    """Return the number that a record spells in decimal digits, or None."""
    record = (db.get(key) or b"").strip()
    if _is_count(record):
        return int(record)
    return None


def _is_count(record: bytes) -> bool:
    return record.isdigit() and len(record) <= MAX_DIGITS


def rows_named(db: Lmdb, keys: Iterable[bytes], listed_in: str) -> Array:
    """Return the rows of these keys. Only a repaired database may lack some."""
    wanted = list(keys)
    rows = db.keys.rows_of(wanted)
    if (rows < 0).any() and not db.repaired:
        raise DataError(
            f"{db.file.name} lacks {(rows < 0).sum()} of the records that {listed_in} names, first "
            f"{wanted[rows.argmin()]!r}. It is incomplete; `anyrec repair` saves what is there"
        )
    present: Array = rows[rows >= 0]
    return present


def check_count(db: Lmdb, claimed: int, present: int, claim: str) -> None:
    """Raise if the metadata claims more samples than are there, or than a repair may have lost."""
    most = present
    if db.repaired:
        most += db.repaired["most_lost"]
    if claimed > most:
        raise DataError(
            f"{db.file.name} claims {claimed} samples in its {claim}, but has {present}. "
            "It is incomplete; `anyrec repair` saves what is there"
        )


def check_stated_counts(db: Lmdb, present: int) -> None:
    """Raise if a bookkeeping record counts more samples than are there."""
    for key in map(db.keys.__getitem__, bookkeeping_rows(db).tolist()):
        if key in COUNT_KEYS:
            count = metadata(db, str(key))
            if isinstance(count, int | np.integer):
                check_count(db, int(count), present, str(key))


def sample_rows(db: Lmdb, *, names_are_metadata: bool = False) -> Array:
    """Return the samples' rows in the order of `__keys__`; else by number if the keys are numbers; else by key.

    With `names_are_metadata`, a few keys that are no numbers among many that are name no samples.
    """

    def build() -> Array:
        if "__keys__" in db:
            listed = metadata(db, "__keys__")
            if not isinstance(listed, list | tuple):
                raise DataError(f"{db.file.name}: __keys__ is no list of keys; try dialect='template' or 'raw'")
            return rows_named(db, map(as_bytes, listed), "__keys__")
        rows = data_rows(db)
        numbers, numeric = (column[rows] for column in db.keys.as_numbers())
        others = len(rows) - numeric.sum()
        are_few = others <= FEW_OTHER_KEYS and 4 * others < len(rows)
        if not others or (names_are_metadata and are_few):
            rows = rows[numeric][np.argsort(numbers[numeric], kind="stable")]
        check_stated_counts(db, len(rows))
        return rows

    return db.remember(f"samples {names_are_metadata}", build)
