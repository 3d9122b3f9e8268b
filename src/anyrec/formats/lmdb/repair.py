"""Finds the records of a damaged LMDB database, through its tree and on lost leaf pages, and copies them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
from anyrec.formats.lmdb.pages import (
    BIG_VALUE,
    HEADER_SIZES,
    KIND_BITS,
    LEAF,
    MAX_DEPTH,
    OVERFLOW,
    PAGE_SIZES,
    SUB_DATABASE,
    Meta,
    Pages,
    Tree,
    listed_pages,
    read_meta,
)
from anyrec.formats.lmdb.reader import REPAIR_NOTE, Lmdb, folder_sidecar
from anyrec.formats.lmdb.writer import LmdbDialectSink, block_key, open_lmdb, put_all, value_key
from anyrec.formats.record_sources import RecordsBase
from anyrec.keys import ByteKeys, as_key, byte_keys, offsets_of
from anyrec.layouts.decide import ChoiceError
from anyrec.layouts.names import USUAL_KEYS
from anyrec.metadata import RESERVED, Block, Manifest, Metadata, Row, load_block
from anyrec.progress import progress
from anyrec.schema import Array, Options
from anyrec.sources.base import bad_samples, read_batch
from anyrec.storage.file import File
from anyrec.threads import SERIAL
from anyrec.writing.sink import Sink

ValuePlace = tuple[int, int]  # a value's offset and size
Candidates = dict[bytes, ValuePlace | None]  # None stands for a value that is gone, or in doubt
Content = TypeVar("Content")
NO_TREE = Tree(0, 0, 0, 0, 0, 0, 0)
SEARCHED_BYTES = 64 << 20  # to find the page size, where both header pages are gone
ANY_TRANSACTION = 2**32

START_BYTES = 40  # enough to recognise a manifest or a block of the sample table

COMMIT_BYTES = 64 << 20
MAX_LOST = 1 << 24  # where the header is gone, what the metadata may claim beyond the records


class FoundRecords(NamedTuple):
    """What is left of a database."""

    places: dict[bytes, ValuePlace]
    meta: Meta
    may_lack_list: bool  # whether a `__keys__` record may be among those that are lost


def find_records(file: File, report: RepairReport, *, keep_doubtful: bool) -> FoundRecords:
    """Find the records that are whole, and report the others.

    Records of lost pages that could be outdated are taken with `keep_doubtful`, or if anyrec wrote the database.
    """
    metas = _metas(file)
    pages = Pages(file, metas[-1])
    entries = pages.meta.main.entries
    added_last = None  # by the last commit, which only both header pages together show
    if len(metas) == 2:
        added_last = entries - metas[0].main.entries

    reached, is_whole = _leaves_of(pages, pages.meta.main)
    current = dict(_records(pages, reached))
    if added_last is None or not is_whole or not len(current) == entries > 0:
        found, may_be_outdated = _lost_records(pages, reached, current, added_last)
        if may_be_outdated and not keep_doubtful and not any(map(_is_reserved, _whole(current | found))):
            report.notes.append(
                f"{len(found)} records lie on pages that the tree has lost, and may be outdated or deleted; "
                "--keep-doubtful saves them"
            )
        else:
            current |= found

    report.lost += [f"key {as_key(key)!r}" for key, place in sorted(current.items()) if place is None]
    unnamed = entries - len(current)
    if unnamed > 0:
        report.lost.append(f"{unnamed} records whose keys are gone too")
    # Packers add `__keys__` and `__len__` in a last commit of their own. A compacted copy shows no commits.
    ends_in_samples = added_last is not None and added_last > 2 and metas[0].main.entries > 0
    may_lack_list = (unnamed > 0 or not entries) and not ends_in_samples
    return FoundRecords(_whole(current), pages.meta, may_lack_list or b"__keys__" in current)


def _lost_records(pages: Pages, reached: Array, current: Candidates, added_last: int | None) -> tuple[Candidates, bool]:
    """Return the records on leaves that the tree did not reach, and whether they may be outdated.

    Records of `current` that these leaves put in doubt are marked there.
    """
    freed = None
    if added_last is not None:
        freed = _freed(pages)
    known = reached
    if freed is not None:
        known = np.concatenate([reached, freed])
    strays = np.setdiff1d(_all_pages(pages, LEAF), known).astype(np.uint64)
    found, torn = _from_strays(pages, strays, current)

    is_rewritten = any(as_key(key) not in USUAL_KEYS for key in torn)
    if added_last is None:  # the tree that was walked may be the older one
        current.update(dict.fromkeys(torn))
    elif added_last <= 0 or len(current | found) > pages.meta.main.entries:
        is_rewritten = True
    return found, is_rewritten and freed is None


def _whole(records: Candidates) -> dict[bytes, ValuePlace]:
    return {key: place for key, place in records.items() if place}


def _metas(file: File) -> list[Meta]:
    """Return the readable headers, oldest first. Without any, make one that gives only the page size."""
    metas = list(filter(None, [read_meta(file, 0), _second_meta(file)]))
    if metas:
        return sorted(metas, key=lambda meta: meta.transaction)
    page_size = _likeliest_page_size(file)
    return [Meta(HEADER_SIZES[1], page_size, NO_TREE, NO_TREE, file.size // page_size, ANY_TRANSACTION)]


def _second_meta(file: File) -> Meta | None:
    for page_size in PAGE_SIZES:
        meta = read_meta(file, page_size)
        if meta and meta.page_size == page_size:
            return meta
    return None


def _likeliest_page_size(file: File) -> int:
    """Return the size at which most pages start with their own number."""
    start = file.peek(0, SEARCHED_BYTES)
    words = np.frombuffer(start, np.uint8)[: len(start) // 8 * 8].view("<u8")

    def numbered_pages(page_size: int) -> int:
        numbers = words[:: page_size // 8]
        return int((numbers == np.arange(len(numbers)))[1:].sum())

    return max(PAGE_SIZES, key=numbered_pages)


def _each(read: Callable[[Array], Content], numbers: Array) -> Iterator[tuple[Array, Content]]:
    """Yield what the valid ones among these pages give."""
    try:
        yield numbers, read(numbers)
    except DataError:
        if len(numbers) > 1:
            for half in np.array_split(numbers, 2):
                yield from _each(read, half)


def _leaves_of(pages: Pages, tree: Tree) -> tuple[Array, bool]:
    """Return the leaves that can be reached, and whether those are all."""
    level = tree.top
    is_whole = True
    for _ in range(min(tree.depth, MAX_DEPTH) - 1):
        parts = [found for part in pages.in_parts(level) for found in _each(pages.children, part)]
        is_whole &= sum(len(numbers) for numbers, _ in parts) == len(level)
        level = np.unique(np.concatenate([level[:0], *(children for _, children in parts)]))
    return level, is_whole


def _records(pages: Pages, numbers: Array) -> Iterator[tuple[bytes, ValuePlace | None]]:
    """Yield each key on the valid ones among these leaves, with its value's place, or None if that is gone."""
    for part in pages.in_parts(numbers):
        for _, leaves in _each(pages.leaves, part):
            if (leaves.flags == SUB_DATABASE).any():
                raise FormatError(f"{pages.file.name} keeps records in named databases, which anyrec cannot repair")
            keys = ByteKeys(leaves.blob, offsets_of(leaves.key_sizes)).stored()
            rows = zip(keys, leaves.offsets.tolist(), leaves.sizes.tolist(), leaves.flags.tolist(), strict=True)
            for key, offset, size, flags in rows:
                if flags == BIG_VALUE and not _is_there(pages, offset, size):
                    yield key, None
                else:
                    yield key, (offset, size)


def _is_there(pages: Pages, offset: int, size: int) -> bool:
    """Tell whether a large value lies within the file, behind the page header that announces it."""
    return offset + size <= pages.file.size and bool(pages.value_pages(offset, size))


def _freed(pages: Pages) -> Array | None:
    """Return the pages that hold outdated content, if their list is whole."""
    leaves, is_whole = _leaves_of(pages, pages.meta.free)
    lists = [listed_pages(pages.file.read(*place)) for _, place in _records(pages, leaves) if place]
    if not is_whole or len(lists) != pages.meta.free.entries or None in lists:
        return None
    return np.concatenate([leaves, *(np.array(listed, np.uint64) for listed in lists)])


def large_values(file: File, meta: Meta) -> Iterator[ValuePlace]:
    """Yield every value that has pages of its own, without its key. Each size is that of its whole pages."""
    for number in _all_pages(Pages(file, meta), OVERFLOW).tolist():
        offset = number * meta.page_size + meta.header
        count = int.from_bytes(file.read(offset - 4, 4), "little")
        yield offset, max(0, min(count * meta.page_size - meta.header, file.size - offset))


def _all_pages(pages: Pages, kind: int) -> Array:
    """Return each page that starts with its own number and is of this kind."""
    page_size = pages.meta.page_size
    flags_at = pages.meta.header - 6
    found = [np.empty(0, np.uint64)]
    everything = np.arange(pages.file.size // page_size, dtype=np.uint64)
    with progress("searching pages", len(everything)) as advance:
        for part in pages.in_parts(everything):
            block = pages.file.read(int(part[0]) * page_size, len(part) * page_size)
            numbers = np.frombuffer(block, "<u8")[:: page_size // 8]
            flags = np.frombuffer(block, np.uint8)[flags_at::page_size]
            found.append(part[(numbers == part) & (flags & KIND_BITS == kind)])
            advance(len(part))
    return np.concatenate(found)


def _from_strays(pages: Pages, numbers: Array, current: Candidates) -> tuple[Candidates, set[bytes]]:
    """Return the records that only these pages name, and the keys that show two values.

    LMDB leaves old copies of pages behind. In a database that was only added to, they agree with the new ones.
    """
    found: Candidates = {}
    torn: set[bytes] = set()
    for key, place in _records(pages, numbers):
        if _is_free_list(pages, key, place):
            continue
        known = current.get(key, found.get(key, place))
        if not _is_same_value(pages.file, known, place):
            torn.add(key)
        if key not in current:
            found[key] = None if key in torn else place
    return found, torn


def _is_same_value(file: File, one: ValuePlace | None, other: ValuePlace | None) -> bool:
    if one == other:
        return True
    return one is not None and other is not None and file.read(*one) == file.read(*other)


def _is_free_list(pages: Pages, key: bytes, place: ValuePlace | None) -> bool:
    """Tell whether a record is LMDB's own: a transaction's number, and a counted list of the pages that it freed."""
    if len(key) != 8 or not 0 < int.from_bytes(key, "little") <= pages.meta.transaction:
        return False
    return place is None or listed_pages(pages.file.read(*place)) is not None


def metadata_among(file: File, places: Mapping[bytes, ValuePlace], meta: Meta) -> Metadata | None:
    """Return anyrec's metadata from among the records that were found, or what is left of it."""

    def get(key: bytes) -> bytes:
        if key not in places:
            return b""
        return file.read(*places[key])

    with suppress(DataError):
        return Metadata.parse(file, get(RESERVED.encode()), lambda first, *_: get(block_key(first)))
    return _early_metadata(file, places, meta)


def _early_metadata(file: File, places: Mapping[bytes, ValuePlace], meta: Meta) -> Metadata | None:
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


def field_reader(
    file: File, places: Mapping[bytes, ValuePlace], manifest: Manifest, sink: type[Sink] | None
) -> FieldReader:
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

    def __init__(self, file: File, places: dict[bytes, ValuePlace], note: Mapping[str, Any]) -> None:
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
    found = find_records(file, by_record, keep_doubtful=request.keep_doubtful or own is not None)
    own = own or metadata_among(file, found.places, found.meta)
    if own:
        blocks = own.manifest.blocks
        if blocks and blocks[-1].checksum is None:
            report.lost.append("the end of anyrec's metadata, so samples may be gone that are not listed")
        sink = {sink.dialect: sink for sink in lmdb.sinks()}.get(own.manifest.dialect)
        return SalvagedSamples(own, field_reader(file, found.places, own.manifest, sink))

    report.lost += by_record.lost
    report.notes += by_record.notes
    if any(map(_is_reserved, found.places)):
        report.notes.append("anyrec's metadata is gone, so each sample has only its main field")
    return SalvagedRecords([], lambda path: _copy_records(lmdb, file, found, path, request))


def _is_reserved(key: bytes) -> bool:
    return key.startswith(RESERVED.encode())


def _copy_records(lmdb: Format[Lmdb], file: File, found: FoundRecords, target: Path, request: RepairRequest) -> None:
    places = {key: place for key, place in found.places.items() if not _is_reserved(key)}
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


def _drop_overlong_keys(places: dict[bytes, ValuePlace], most: int, report: RepairReport) -> None:
    for key in [key for key in places if len(key) > most]:
        report.lost.append(f"the key that starts with {key[:40]!r}, whose {len(key)} bytes are too many for LMDB")
        del places[key]


def _drop_damaged_metadata(
    file: File, places: dict[bytes, ValuePlace], note: Mapping[str, Any], report: RepairReport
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
    except (DataError, RefusedError, ChoiceError) as error:
        report.notes.append(f"the values were copied unchecked, and dialect='raw' gives their bytes: {error}")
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
