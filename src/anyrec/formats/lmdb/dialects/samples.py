"""Tells which records of an LMDB are samples and which describe them, and in what order they come."""

import re
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from anyrec.codecs import values
from anyrec.codecs.encodings import BYTES, Encoding, encoding_of
from anyrec.errors import DataError, with_location
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.record_sources import RecordsBase, with_info
from anyrec.keys import MAX_DIGITS, as_bytes, printable
from anyrec.layouts.keys import shape_of
from anyrec.layouts.names import COUNT_ENDINGS, COUNT_KEYS, USUAL_KEYS, is_bookkeeping_name, sounds_like_labels
from anyrec.layouts.patterns import are_unused, text_of
from anyrec.metadata import RESERVED
from anyrec.schema import Array, evenly_spaced

MAX_CANDIDATES = 4096
MAX_KEY_LENGTH = 48
MAX_JUDGED = 64  # records without a telling name, which are judged by their values
MAX_NAMED = 100

_RESERVED_NAME = re.compile(r"__\w+__")
_ENDINGS = np.frombuffer(b"".join(word[-4:].encode() for word in COUNT_ENDINGS), "<u4")

Samples = TypeVar("Samples", bound=RecordsBase)

FEW_OTHER_KEYS = 16


def bookkeeping_rows(db: Lmdb) -> Array:
    """Return the rows of the records that are neither named nor encoded like the others."""
    return db.remember("bookkeeping", lambda: np.array(sorted({*_find(db), *_repeated(db).tolist()}), np.int64))


def _find(db: Lmdb) -> list[int]:
    rows = _wordlike_rows(db)
    has_many_words = len(rows) > MAX_CANDIDATES
    if has_many_words:
        rows = db.keys.rows_of(map(str.encode, USUAL_KEYS))
    keys = {row: text_of(db.keys.at(row)) for row in rows[rows >= 0].tolist() if not db.keys.at(row).isdigit()}
    if not keys:
        return []
    shapes = Counter(map(shape_of, keys.values()))
    shapes.update(shape_of(text_of(db.keys.at(row))) for row in evenly_spaced(len(db), 64).tolist() if row not in keys)
    strays = {row: key for row, key in keys.items() if shapes[shape_of(key)] == 1}
    # Where words are the samples' keys, one such as "length" proves nothing.
    numbered = len(db) - len(strays)
    are_few = numbered > 0 and len(strays) <= min(MAX_JUDGED, max(numbered, len(USUAL_KEYS)))
    are_few = are_few and not has_many_words
    named = {row for row, key in strays.items() if is_bookkeeping_name(key)}
    found = {row for row, key in strays.items() if _RESERVED_NAME.fullmatch(key)}
    doubtful = named - found
    if are_few:
        found |= named
        doubtful = strays.keys() - found
    if doubtful:
        others = np.delete(np.arange(len(db)), list(found | doubtful))
        usual = _forms(db, others[evenly_spaced(len(others), 16)]).values()
        # What cannot be told may be a damaged sample, which must not vanish.
        found |= {
            row
            for row, form in _forms(db, np.array(sorted(doubtful))).items()
            if form not in usual and (form != Encoding() or row in named)
        }
    return sorted(found)


def _repeated(db: Lmdb) -> Array:
    """Return the rows of notes on parts of the data, such as each video's `length`."""
    ends = db.keys.bounds[1:]
    rows = np.flatnonzero(np.diff(db.keys.bounds) > _ENDINGS.itemsize)
    if not len(rows):
        return rows
    blob = np.ascontiguousarray(db.keys.blob)
    at_each_byte = np.ndarray((len(blob) - _ENDINGS.itemsize + 1,), _ENDINGS.dtype, blob, strides=(1,))
    rows = rows[np.isin(at_each_byte[ends[rows] - _ENDINGS.itemsize], _ENDINGS)]
    if not 0 < 2 * len(rows) < len(db):
        return rows[:0]
    others = np.delete(np.arange(len(db)), rows)
    usual = _forms(db, others[evenly_spaced(len(others), 16)]).values()
    forms = _forms(db, rows[evenly_spaced(len(rows), 16)]).values()
    if any(form in usual or form == Encoding() for form in forms):
        return rows[:0]
    return rows


def _wordlike_rows(db: Lmdb) -> Array:
    """Return the rows of the short keys that have at most one digit and are no binary numbers."""
    blob, bounds = db.keys.blob, db.keys.bounds
    # Two digits at a key's end rule out nearly all at little cost.
    is_digit = blob - np.uint8(ord("0")) < 10
    sizes = np.diff(bounds)
    is_numbered = is_digit[bounds[1:] - 1] & is_digit[bounds[1:] - np.minimum(2, sizes)]
    rows = np.flatnonzero(~is_numbered & (sizes <= MAX_KEY_LENGTH))
    if not len(rows):
        return rows
    kinds = is_digit | (blob < ord(" ")).view(np.uint8) << 1  # a binary byte counts as two digits
    edges = np.column_stack([bounds[rows], bounds[rows + 1]]).ravel()
    return rows[np.add.reduceat(np.append(kinds, np.uint8(0)), edges, dtype=np.uint8)[::2] <= 1]


def _forms(db: Lmdb, rows: Array) -> dict[int, Hashable]:
    """Return each record's encoding, and for a serialised value its type or its first name too."""
    forms: dict[int, Hashable] = {}
    for row, record in db.probe(rows).items():
        encoding = encoding_of(record)
        forms[row] = Encoding()
        with suppress(DataError):
            value = encoding.decoder()(record)
            if isinstance(value, dict):
                forms[row] = encoding, next(iter(value), None)
            elif encoding.content != BYTES:
                forms[row] = encoding, type(value).__name__
    return forms


def with_other_records(db: Lmdb, source: Samples) -> Samples:
    """Return a source that lists the records that are in none of its samples, as metadata or as left out."""
    used = list(source.rows_by_field().values())
    if any(rows is None for rows in used):
        return source
    is_other = are_unused(len(db), used)
    if not is_other.any():
        return source
    bookkeeping = bookkeeping_rows(db)
    if len(bookkeeping) <= MAX_JUDGED:  # a list of all labels is no sample, but a copy must not lose it
        bookkeeping = np.array([row for row in bookkeeping if not sounds_like_labels(str(db.keys[row]))], np.int64)
    metadata = _names(db, bookkeeping[is_other[bookkeeping]])
    is_other[bookkeeping] = False
    left_out = [name for name in _names(db, np.flatnonzero(is_other)) if not name.startswith(RESERVED)]
    return with_info(source, metadata=metadata, left_out=left_out)


def _names(db: Lmdb, rows: Array) -> list[str]:
    names = [str(printable(db.keys[row])) for row in rows[:MAX_NAMED].tolist()]
    if len(rows) > MAX_NAMED:
        names.append(f"{len(rows) - MAX_NAMED:,} more records")
    return names


def sample_probes(db: Lmdb) -> list[bytes]:
    """Return the probed records that are no bookkeeping."""
    bookkeeping = bookkeeping_rows(db).tolist()
    return [record for row, record in db.probes.items() if row not in bookkeeping]


def data_rows(db: Lmdb) -> Array:
    """Return the rows of all records but the bookkeeping, in key order."""
    return np.delete(np.arange(len(db)), bookkeeping_rows(db))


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


def check_stated_counts(db: Lmdb, present: int) -> None:
    """Raise if a bookkeeping record counts more samples than are there."""
    for key in map(db.keys.__getitem__, bookkeeping_rows(db).tolist()):
        if key in COUNT_KEYS:
            count = metadata(db, str(key))
            if isinstance(count, int | np.integer):
                db.check_count(int(count), present, str(key))


def sample_rows(db: Lmdb, *, names_are_metadata: bool = False) -> Array:
    """Return the samples' rows in the order of `__keys__`; else by number if the keys are numbers; else by key.

    With `names_are_metadata`, a few keys that are no numbers among many that are name no samples.
    """

    def build() -> Array:
        if "__keys__" in db:
            listed = metadata(db, "__keys__")
            if not isinstance(listed, list | tuple):
                raise DataError(f"{db.file.name}: __keys__ is no list of keys; try dialect='template' or 'raw'")
            return db.rows_named(map(as_bytes, listed), "__keys__")
        rows = data_rows(db)
        numbers, numeric = (column[rows] for column in db.keys.as_numbers())
        others = len(rows) - numeric.sum()
        are_few = others <= FEW_OTHER_KEYS and 4 * others < len(rows)
        if not others or (names_are_metadata and are_few):
            rows = rows[numeric][np.argsort(numbers[numeric], kind="stable")]
        check_stated_counts(db, len(rows))
        return rows

    return db.remember(f"samples {names_are_metadata}", build)
