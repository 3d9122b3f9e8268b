"""Finds and copies the valid records of a damaged RecordIO file, and works out their keys."""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from deflate import crc32

from anyrec.codecs import irheader
from anyrec.codecs.image_files import file_type
from anyrec.codecs.protobuf import sagemaker_record
from anyrec.errors import DataError, ExistsError
from anyrec.formats.base import (
    FieldReader,
    RepairReport,
    RepairRequest,
    Salvage,
    SalvagedRecords,
    SalvagedSamples,
    surviving_metadata,
)
from anyrec.formats.dialect import mostly
from anyrec.formats.recordio.frames import MAGIC, MAGIC_BYTES, SWEEP_BYTES, claimed_end, read_record
from anyrec.formats.recordio.idx import numbered, parse_index
from anyrec.formats.recordio.insightface import are_unique
from anyrec.formats.recordio.reader import LARGEST_ID, RecordIO, index_name
from anyrec.formats.recordio.writer import METADATA_BYTES, is_metadata, refuse_lost_sidecar, signed
from anyrec.imaging.jpeg import decode_error
from anyrec.keys import Keys, NumberKeys, as_bytes, as_number, byte_keys, offsets_of
from anyrec.metadata import SIDECAR_SUFFIX, Row
from anyrec.progress import progress
from anyrec.schema import Array
from anyrec.storage.file import File
from anyrec.storage.local import LocalFile
from anyrec.threads import Pool

PROBES = 32
CHECKED_AT_ONCE = 256
ZERO_EDGE = bytes(32)

UNKNOWN = -1  # in place of a record's line in the old index
MATCHED_SIZES = 64  # of a run's records, to find its place in the index
CHECKED_IDS = 1000


class SeenRecords(NamedTuple):
    """Every record whose start was seen, in file order."""

    starts: Array
    ends: Array
    valid: Array
    verified: bool  # whether a checksum or an image was there to judge each by


def find_records(file: File, listed: Array, *, keep_doubtful: bool) -> SeenRecords:
    """Find the records, and tell which are valid. `listed` holds the offsets that an index names, sorted."""
    first_few = islice(_walk(file, listed), PROBES)
    passes, verifies = _test_for([read_record(file, start)[0] for start, _, closed in first_few if closed])
    table = array("q", chain.from_iterable(_walk(file, listed)))
    starts, ends, closed = np.frombuffer(table, np.int64).reshape(-1, 3).T
    valid = closed.astype(bool)
    if verifies or keep_doubtful:
        valid[:] = True

    def check(span: range) -> None:
        for at in span:
            if valid[at]:
                valid[at] = passes(read_record(file, int(starts[at]))[0])
        advance(len(span))

    with Pool() as pool, progress("checking", len(starts)) as advance:
        for _ in pool.prefetch(check, pool.slices(len(starts), CHECKED_AT_ONCE)):
            pass
    if not keep_doubtful:
        valid[:-1] &= ends[:-1] <= starts[1:]  # it claims bytes that the next one has
    return SeenRecords(starts, ends, valid, verifies)


def _walk(file: File, listed: Array) -> Iterator[tuple[int, int, bool]]:
    """Yield each record's start and end, and whether what follows shows that it ends there."""
    at = _next_magic(file, 0)
    while at < file.size:
        end = claimed_end(file, at)
        resume_at = at + 1
        if 0 < end <= file.size:
            closed = _is_closed(file, end) and not _swallows(file, listed, at, end)
            yield at, end, closed
            if closed:
                resume_at = end
        at = _next_magic(file, resume_at)


def _next_magic(file: File, at: int) -> int:
    if file.peek(at, 4) == MAGIC_BYTES:
        return at
    for start in range(at, file.size, SWEEP_BYTES):
        found = file.peek(start, SWEEP_BYTES + 3).find(MAGIC_BYTES)
        if found >= 0:
            return start + found
    return file.size


def _is_closed(file: File, end: int) -> bool:
    """Tell whether a record ends here. Damage after it leaves a trace of the next magic, or a clean edge of zeros."""
    before = file.read(end - 4, 4)
    after = file.peek(end, len(ZERO_EDGE))
    is_one_flip = (int.from_bytes(after[:4], "little") ^ MAGIC).bit_count() == 1
    if MAGIC_BYTES.startswith(after[:2]) or is_one_flip:
        return True
    return after == ZERO_EDGE and before[-1] != 0


def _swallows(file: File, listed: Array, start: int, end: int) -> bool:
    """Tell whether the index names a record in between, as where a damaged length leads exactly to a later one."""
    at = int(listed.searchsorted(start))
    if listed[at : at + 1].tolist() != [start] or at + 1 == len(listed) or listed[at + 1] >= end:
        return False
    return file.peek(int(listed[at + 1]), 4) == MAGIC_BYTES


def _test_for(probes: list[bytes]) -> tuple[Callable[[bytes], bool], bool]:
    """Return the strongest test that this file's records allow, and whether a record that passes is surely whole."""
    if mostly(irheader.has_checksum, probes):
        return irheader.is_intact, True
    if mostly(file_type, probes):
        return _is_image, True
    if mostly(lambda record: is_metadata(record) or file_type(irheader.unpack(record).body), probes):
        return lambda record: is_metadata(record) or _is_image(irheader.body_of(record)), True
    if mostly(sagemaker_record, probes):
        return lambda record: mostly(sagemaker_record, [record]), False
    return lambda _: True, False


def _is_image(data: bytes) -> bool:
    return decode_error(data) is None


def salvage(file: File, request: RepairRequest) -> Salvage:
    """Find the samples that anyrec's metadata can verify, or else the records that are valid."""
    target = request.target
    report = request.report
    metadata = surviving_metadata(file, report)
    if metadata:
        return SalvagedSamples(metadata, _field_reader(file))

    foreign = target.with_name(target.name + SIDECAR_SUFFIX)
    if foreign.exists():
        raise ExistsError(f"{foreign} belongs to another dataset; move it beside its .rec, or name another destination")
    sidecars = [index_name(target.name)]
    listed = file.sibling("property")
    if listed and not target.with_name("property").exists():
        sidecars.insert(0, "property")

    def write(path: Path) -> None:
        _copy_records(file, path, report, keep_doubtful=request.keep_doubtful)
        if report.saved:
            _note_lost_sidecar(path, report)
        if listed and "property" in sidecars:
            path.with_name("property").write_bytes(listed.read())

    return SalvagedRecords(sidecars, write)


def _note_lost_sidecar(copy: Path, report: RepairReport) -> None:
    try:
        refuse_lost_sidecar(RecordIO(LocalFile(copy)))
    except DataError:
        report.notes.append("anyrec's metadata is gone, so open the copy with --dialect im2rec (dialect='im2rec')")


def _field_reader(file: File) -> FieldReader:
    """Return a reader of records in order. One that inserted bytes have moved is known by its size and checksum."""
    found = find_records(file, np.empty(0, np.int64), keep_doubtful=False)
    starts = found.starts[found.valid]
    ends = found.ends[found.valid]
    shift = 0
    first_free = 0

    def read(row: Row, number: int) -> tuple[bytes, int]:
        nonlocal shift, first_free
        offset = int(row.entries[f"offset{number}"])
        size = int(row.entries[f"size{number}"])
        expected = int(starts.searchsorted(offset + shift))
        for at in (expected, first_free, first_free + 1):
            if first_free <= at < len(starts) and ends[at] - starts[at] == size:
                record = irheader.unpack(read_record(file, int(starts[at]))[0])
                if crc32(record.body) == row.entries[f"crc{number}"]:
                    shift = int(starts[at]) - offset
                    first_free = at + 1
                    return record.body, signed(record.id)
        raise DataError("no valid record fits")

    return read


def _copy_records(file: File, target: Path, report: RepairReport, *, keep_doubtful: bool) -> None:
    keys, offsets = _old_index(file)
    found = find_records(file, np.sort(offsets), keep_doubtful=keep_doubtful)
    lines = _lines_of(found, offsets, file.size)
    drops_doubtful = not keep_doubtful and not found.verified
    kept = found.valid
    if drops_doubtful:
        kept = kept & ~(_strays(found) & (lines == UNKNOWN))
    starts = found.starts[kept]
    ends = found.ends[kept]
    ids = _ids(file, starts)
    with target.open("wb") as stream:
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            stream.write(file.read(start, end - start))
    names, order = _names(keys, lines[kept], ids, _has_metadata(file, starts, ends), report)
    new_offsets = offsets_of(ends - starts)
    with target.with_name(index_name(target.name)).open("wb") as stream:
        stream.writelines(b"%s\t%d\n" % (names[at], new_offsets[at]) for at in order)

    report.saved = len(starts)
    for gap_start, gap_end in zip([0, *ends.tolist()], [*starts.tolist(), file.size], strict=True):
        if gap_start < gap_end:
            report.lost.append(f"the {gap_end - gap_start} bytes at offset {gap_start}")
    saved = set(names)
    report.lost += [f"key {keys[line]!r}" for line in range(len(keys)) if as_bytes(keys[line]) not in saved]
    dropped = np.count_nonzero(~kept)
    if drops_doubtful and dropped:
        report.notes.append(f"{dropped} records beside the damage may be whole; --keep-doubtful saves them")


def _old_index(file: File) -> tuple[Keys, Array]:
    """Return as many lines as can be read. One without its line end may be cut in its offset."""
    index = file.sidecar(index_name)
    if not index:
        return NumberKeys(np.empty(0, np.int64)), np.empty(0, np.int64)
    try:
        return parse_index(index)
    except DataError:
        lines = re.findall(rb"^([^\0\t\n]+)\t(\d+)\r?\n", index.read(), re.MULTILINE)
    offsets = np.array([min(int(offset[:30]), 2**62) for _, offset in lines], np.int64)  # however many digits
    return numbered(byte_keys([key for key, _ in lines])), offsets


def _runs(found: SeenRecords) -> list[Array]:
    """Return the groups of records that follow each other without a gap."""
    if not len(found.starts):
        return []
    breaks = np.flatnonzero(found.starts[1:] != found.ends[:-1]) + 1
    return np.split(np.arange(len(found.starts)), breaks)


def _strays(found: SeenRecords) -> Array:
    """Mark runs out of line with both neighbours: RecordIO inside the payload of a record that lost its frame."""
    runs = _runs(found)
    strays = np.zeros(len(found.starts), bool)
    alignments = [0, *(int(found.starts[run[0]]) % 4 for run in runs)]
    for run, before, own, after in zip(runs, alignments, alignments[1:], alignments[2:], strict=False):
        strays[run] = before == after != own
    return strays


def _lines_of(found: SeenRecords, offsets: Array, file_size: int) -> Array:
    """Return each record's line in the index. Inserted bytes shift a whole run, whose sizes show where it belongs."""
    lines = np.full(len(found.starts), UNKNOWN)
    if not len(offsets):
        return lines
    order = np.argsort(offsets, kind="stable")
    listed = offsets[order]
    shift = 0
    first_free = 0
    for run in _runs(found):
        starts = found.starts[run]
        end = found.ends[run[-1]]
        if run[0] and not np.isin(starts - shift, listed[first_free:]).all():
            places = _places_that_fit(starts, listed, first_free)
            # Records of one size fit anywhere. Then only a gap that is too small for another can tell.
            gap = starts[0] - found.ends[run[0] - 1]
            is_next = end < file_size and 0 <= gap < np.diff(listed).min(initial=file_size)
            if len(places) == 1 or (is_next and places[:1].tolist() == [first_free]):
                shift = int(starts[0] - listed[places[0]])
        places = np.minimum(listed.searchsorted(starts - shift), len(listed) - 1)
        hits = (listed[places] == starts - shift) & (places >= first_free)
        lines_spanned = listed.searchsorted(end - shift) - places[0]
        if 2 * hits.sum() > lines_spanned and hits.sum() >= min(2, len(run)):
            lines[run[hits]] = order[places[hits]]
            first_free = int(places[hits][-1]) + 1
            line_after = len(listed) if end == file_size else UNKNOWN
            _fill_between(lines[run[0] : run[-1] + 1], line_after)
    return lines


def _places_that_fit(starts: Array, listed: Array, first: int) -> Array:
    """Return the places in the sorted index, from `first` on, where records have the sizes of this run's."""
    places = np.arange(first, len(listed) - len(starts) + 1)
    for step, distance in enumerate((starts[:MATCHED_SIZES] - starts[0]).tolist()):
        places = places[listed[places + step] - listed[places] == distance]
    return places


def _fill_between(lines: Array, line_after: int) -> None:
    """Give records the lines with spoilt offsets, where as many records as lines lie between two that are known."""
    known = np.append(np.flatnonzero(lines != UNKNOWN), len(lines))
    values = np.append(lines[known[:-1]], line_after)
    steps = np.diff(known)
    for at in np.flatnonzero((steps > 1) & (steps == np.diff(values))):
        between = np.arange(values[at] + 1, values[at + 1])
        if not np.isin(between, values).any():
            lines[known[at] + 1 : known[at + 1]] = between


def _ids(file: File, starts: Array) -> Array | None:
    """Return the headers' ids, if each record has one of its own."""
    ids = np.empty(len(starts), np.uint64)
    for at, start in enumerate(starts.tolist()):
        header = irheader.try_unpack(read_record(file, start)[0])
        if header is None:
            return None
        ids[at] = header.id
    if are_unique(ids) and ids.max(initial=0) < LARGEST_ID:
        return ids
    return None


def _has_metadata(file: File, starts: Array, ends: Array) -> bool:
    small = starts[ends - starts == METADATA_BYTES]
    return any(is_metadata(read_record(file, int(start))[0]) for start in small[:4])


def _names(
    keys: Keys, lines: Array, ids: Array | None, is_insightface: bool, report: RepairReport
) -> tuple[list[bytes], list[int]]:
    """Return each record's key, and the order of the new index."""
    last_lines = keys.last_rows()  # a key that comes again belongs to the later record
    listed = [None if line == UNKNOWN or last_lines[line] != line else as_bytes(keys[line]) for line in lines.tolist()]
    order = np.argsort(np.where(lines == UNKNOWN, len(keys), lines), kind="stable").tolist()
    if ids is not None:
        from_ids = [b"%d" % number for number in ids.tolist()]
        agree = all(name in (None, from_id) for name, from_id in zip(listed, from_ids, strict=True))
        if agree and None not in listed:
            return from_ids, order
        counts = isinstance(keys, NumberKeys) and bool((keys.numbers == np.arange(len(keys))).all())
        is_stale = not counts and all(map(keys.find, from_ids[:CHECKED_IDS]))
        if agree or is_stale or is_insightface:
            return from_ids, list(range(len(from_ids)))
    return _with_new_keys(listed, keys, report), order


def _with_new_keys(listed: list[bytes | None], keys: Keys, report: RepairReport) -> list[bytes]:
    """Fill the gaps with numbers that the old index never used, so that no key comes to mean another record."""
    first = max((as_number(keys[line]) or 0 for line in range(len(keys))), default=-1) + 1
    first = max(first, len(keys))  # or the keys of an index with repeats could pass for shuffled ids
    unknown = listed.count(None)
    if unknown:
        report.notes.append(f"the keys of {unknown} records are not known; they are numbered from {first}")
    fresh = iter(range(first, first + unknown))
    return [b"%d" % next(fresh) if name is None else name for name in listed]
