"""Tells the records that describe an LMDB from those that are its data."""

import re
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from anyrec.codecs.encodings import BYTES, Encoding, encoding_of
from anyrec.errors import DataError
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.record_sources import RecordsBase
from anyrec.keys import printable
from anyrec.layouts.keys import shape_of
from anyrec.layouts.names import USUAL_KEYS, is_bookkeeping_name, sounds_like_labels
from anyrec.layouts.templates import are_unused, text_of
from anyrec.metadata.table import RESERVED
from anyrec.schema import Array, evenly_spaced

MAX_CANDIDATES = 4096
MAX_KEY_LENGTH = 48
MAX_JUDGED = 64  # records without a telling name, which are judged by their values
MAX_NAMED = 100

_RESERVED_NAME = re.compile(r"__\w+__")
_ENDINGS = np.frombuffer(b"".join(word[-4:] for word in (b"length", b"_len", b"-len", b"count", b"frames")), "<u4")

Opened = TypeVar("Opened", bound=RecordsBase)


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
    if not len(db):
        return np.empty(0, np.int64)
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


def with_other_records(db: Lmdb, source: Opened) -> Opened:
    """Have a source list the records that are in none of its samples, as metadata or as left out."""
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
    source.info = replace(source.info, metadata=metadata, left_out=left_out)
    return source


def _names(db: Lmdb, rows: Array) -> list[str]:
    names = [str(printable(db.keys[row])) for row in rows[:MAX_NAMED].tolist()]
    if len(rows) > MAX_NAMED:
        names.append(f"{len(rows) - MAX_NAMED:,} more records")
    return names
