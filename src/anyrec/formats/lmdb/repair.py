"""Copies the valid records of an LMDB database, and those of anyrec's metadata."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.errors import DataError, FormatError, RefusedError, wrap_parse_errors
from anyrec.formats.base import (
    FieldReader,
    Format,
    RepairReport,
    RepairRequest,
    Salvage,
    SalvagedRecords,
    SalvagedSamples,
    WritableFormat,
    surviving_metadata,
)
from anyrec.formats.dialect import detect
from anyrec.formats.lmdb.dialects.samples import metadata
from anyrec.formats.lmdb.dialects.template import Images
from anyrec.formats.lmdb.pages import Meta
from anyrec.formats.lmdb.reader import REPAIR_NOTE, Lmdb, folder_sidecar
from anyrec.formats.lmdb.salvage import FoundRecords, Place, find_records, large_values
from anyrec.formats.lmdb.writer import LmdbDialectSink, block_key, open_lmdb, put_all, value_key
from anyrec.formats.record_sources import RecordsBase
from anyrec.keys import byte_keys
from anyrec.layouts.decide import ChoiceError
from anyrec.metadata import RESERVED, Block, Manifest, Metadata, Row, load_block
from anyrec.schema import Options
from anyrec.sources.base import bad_samples, read_batch
from anyrec.storage.file import File
from anyrec.threads import SERIAL
from anyrec.writing.sink import Sink

START_BYTES = 40  # enough to recognise a manifest or a block of the sample table

COMMIT_BYTES = 64 << 20
MAX_LOST = 1 << 24  # where the header is gone, what the metadata may claim beyond the records


def metadata_among(file: File, places: Mapping[bytes, Place], meta: Meta) -> Metadata | None:
    """Return anyrec's metadata from among the records that were found, or what is left of it."""

    def get(key: bytes) -> bytes:
        if key not in places:
            return b""
        return file.read(*places[key])

    with suppress(DataError):
        return Metadata.parse(file, get(RESERVED.encode()), lambda first, *_: get(block_key(first)))
    return _early_metadata(file, places, meta)


def _early_metadata(file: File, places: Mapping[bytes, Place], meta: Meta) -> Metadata | None:
    """Search the large values for the early manifest and the blocks. A cut file may have lost their keys too."""
    prefix = block_key(0).rstrip(b"0")
    firsts = {offset: int(key[len(prefix) :]) for key, (offset, _) in places.items() if key.startswith(prefix)}
    sizes = {offset: places[block_key(first)][1] for offset, first in firsts.items()}
    metadata = None
    for offset, size in large_values(file, meta):
        start = file.peek(offset, START_BYTES)
        if metadata is None and start.startswith(b'{"format": "anyrec"'):
            with suppress(DataError):
                text = file.read(offset, size).partition(b"\n")[0]
                metadata = Metadata.parse(file, text, lambda _, *place: file.read(*place))
        elif start.startswith(b"\x93NUMPY") and b"[('check'" in start:
            sizes.setdefault(offset, size)
    if metadata is None:
        return None

    blocks = []
    first = 0
    for offset, size in sorted(sizes.items()):  # where a guessed position is wrong, the checksums fail
        first = firsts.get(offset, first)
        blocks.append(Block(first, offset, size, None))
        with suppress(DataError), wrap_parse_errors("a block"):
            first += len(load_block(file.read(offset, size), None)["sound"])
    return replace(metadata, manifest=replace(metadata.manifest, blocks=tuple(blocks)))


def field_reader(file: File, places: Mapping[bytes, Place], manifest: Manifest, sink: type[Sink] | None) -> FieldReader:
    """Return the function that reads a sample's stored values from the records that were found."""

    def read(row: Row, number: int) -> tuple[bytes, None]:
        name = manifest.fields[number].name
        if sink and issubclass(sink, LmdbDialectSink):
            record = file.read(*places[sink.key_of(row.position, row.key, name)])
            return sink.stored_value(record), None
        if name == manifest.main:
            return file.read(*places[row.key]), None
        return file.read(*places[value_key(number, row.position)]), None

    return read


class _Salvaged(Lmdb):
    """The records that were found, as dialects want them. Nothing of it goes into the cache."""

    def __init__(self, file: File, places: dict[bytes, Place], note: Mapping[str, Any]) -> None:
        keys = sorted(places)
        self.places = places
        self.file = file
        self.repaired = note
        self.sub_databases = []
        self.offsets, self.sizes = np.array([places[key] for key in keys], np.int64).reshape(-1, 2).T
        self.keys = byte_keys(keys)

    def is_worth_caching(self) -> bool:
        return False


def salvage(lmdb: WritableFormat[Lmdb], file: File, request: RepairRequest) -> Salvage:
    """Find the records that are left, and anyrec's metadata among them if it wrote the database."""
    report = request.report
    own = surviving_metadata(file, report)
    by_record = RepairReport(report.dataset)  # matters only without metadata, which names the lost samples itself

    def trusts(places: Mapping[bytes, Place]) -> bool:
        return request.keep_doubtful or own is not None or any(map(_is_reserved, places))

    found = find_records(file, by_record, trusts=trusts)
    own = own or metadata_among(file, found.places, found.meta)
    if own:
        blocks = own.manifest.blocks
        if blocks and blocks[-1].checksum is None:
            report.lost.append("the end of anyrec's metadata, so samples may be gone that are not listed")
        sink = {sink.dialect: sink for sink in lmdb.sinks()}.get(own.manifest.dialect)
        return SalvagedSamples(own, field_reader(file, found.places, own.manifest, sink))

    report.lost += by_record.lost
    report.notes += by_record.notes
    reserved = list(filter(_is_reserved, found.places))
    if reserved:
        report.notes.append("anyrec's metadata is gone, so each sample has only its main field")
    for key in reserved:
        del found.places[key]
    return SalvagedRecords([], lambda path: _copy_records(lmdb, file, found, path, request))


def _is_reserved(key: bytes) -> bool:
    return key.startswith(RESERVED.encode())


def _copy_records(lmdb: Format[Lmdb], file: File, found: FoundRecords, target: Path, request: RepairRequest) -> None:
    places = found.places
    report = request.report
    note = {"most_lost": found.meta.main.entries or MAX_LOST, "may_lack_list": found.may_lack_list}
    lib_version = 1 if found.meta.is_format_3 else 0
    with closing(open_lmdb(target, version=lib_version)) as env:
        _drop_overlong_keys(places, env.max_key_size(), report)
        _drop_damaged_metadata(file, places, note, report)
        _drop_undecodable(lmdb, _Salvaged(file, places, note), request.options, report)
        db = _Salvaged(file, places, note)
        commit_starts = np.flatnonzero(np.diff(db.sizes.cumsum() // COMMIT_BYTES)) + 1
        for rows in np.split(np.arange(len(db)), commit_starts):
            keys = map(db.keys.at, rows.tolist())
            put_all(env, list(zip(keys, db.read(rows), strict=True)))
    for name in ("meta_info.txt", "meta_info.pkl"):
        sidecar = folder_sidecar(file, name)
        if sidecar:
            (target / name).write_bytes(sidecar.read())
    (target / REPAIR_NOTE).write_text(json.dumps(note))
    report.saved = len(places)


def _drop_overlong_keys(places: dict[bytes, Place], most: int, report: RepairReport) -> None:
    for key in [key for key in places if len(key) > most]:
        report.lost.append(f"the key that starts with {key[:40]!r}, whose {len(key)} bytes are too many for LMDB")
        del places[key]


def _drop_damaged_metadata(
    file: File, places: dict[bytes, Place], note: Mapping[str, Any], report: RepairReport
) -> None:
    for key in (b"__keys__", b"__len__"):
        if key not in places:
            continue
        try:
            value = metadata(_Salvaged(file, {key: places[key]}, note), key.decode())
            if isinstance(value, bytes | str):
                raise DataError(f"{file.name}, key {key.decode()!r}: it is neither a list nor a number")
        except DataError as error:
            report.lost.append(str(error))
            del places[key]


def _drop_undecodable(lmdb: Format[Lmdb], db: _Salvaged, options: Options, report: RepairReport) -> None:
    """Remove each record that does not decode. LMDB has no checksums, so that is the only test of a value."""
    try:
        dialect = detect(db, lmdb.dialects_for(db, options))[0]
    except FormatError:  # a tie, whose candidates both hold images
        dialect = Images()
    try:
        source = dialect.open(db, options)
        assert isinstance(source, RecordsBase)
        bad = list(_bad_rows(source))
    except (RefusedError, ChoiceError) as error:
        report.notes.append(f"the values were copied unchecked: {error}")
        return
    except DataError as error:
        report.notes.append(f"the values were copied unchecked, and open only as dialect='raw': {error}")
        return
    for row in bad:
        db.places.pop(db.keys.at(row), None)
        report.lost.append(f"key {db.keys[row]!r}, which does not decode")


def _bad_rows(source: RecordsBase) -> Iterator[int]:
    """Yield the rows of those records of the bad samples that fail by themselves."""
    for position, _ in bad_samples(source, np.arange(len(source))):
        for name, rows in source.rows_by_field().items():
            row = position if rows is None else int(rows[position])
            try:
                if row >= 0:
                    read_batch(source, np.array([position]), None if name is None else [name], SERIAL)
            except DataError:
                yield row
