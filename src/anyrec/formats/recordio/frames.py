"""RecordIO's frames: writing them, joining them into records, and finding them all."""

import enum
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from anyrec.codecs.irheader import has_checksum, is_intact
from anyrec.errors import DataError, with_location
from anyrec.schema import Array
from anyrec.storage.file import File

MAGIC = 0xCED7230A
MAGIC_BYTES = MAGIC.to_bytes(4, "little")
_MAGIC_WORD = np.array(MAGIC, "<u4")
HEAD = struct.Struct("<II")  # the magic, and a word of three flag bits and the length
LENGTH_BITS = 29
MAX_RECORD_BYTES = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)  # the flags: which part of its record a frame holds

SWEEP_BYTES = 4 << 20
HOP_ABOVE = 32 << 10  # larger frames are quicker to hop over than to read
HOPS_AT_ONCE = 256
ID_AT = 16  # where a frame that starts with an IRHeader has its id
ID_END = ID_AT + 8

Stretch = TypeVar("Stretch", bytes, memoryview)


class AllRecords(NamedTuple):
    """Every record of a file, in file order."""

    offsets: Array
    ids: Array  # meaningful only where payloads start with an IRHeader


class Checksums(enum.Enum):
    """Which records must fit the checksum that anyrec keeps in their IRHeader."""

    NONE = enum.auto()
    WHERE_PRESENT = enum.auto()
    ALL = enum.auto()


def frame(payload: bytes) -> bytes:
    """Return a record as MXNet writes it: split wherever the magic lies aligned."""
    if len(payload) > MAX_RECORD_BYTES:
        raise DataError(f"a RecordIO record holds less than 512 MiB, not {len(payload)} bytes; write LMDB or HDF5")
    cuts = (np.frombuffer(payload, "<u4", len(payload) // 4) == _MAGIC_WORD).nonzero()[0]
    if not len(cuts):
        return _part(WHOLE, payload)
    edges = [-4, *(4 * cuts).tolist(), len(payload)]
    flags = [FIRST, *[MIDDLE] * (len(cuts) - 1), LAST]
    return b"".join(_part(flag, payload[edges[i] + 4 : edges[i + 1]]) for i, flag in enumerate(flags))


def frames(heads: Sequence[bytes], bodies: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """Return records end to end, and the size of each. A payload comes in two parts, so that it is copied only once."""
    parts: list[bytes] = []
    sizes = []
    for head, body in zip(heads, bodies, strict=True):
        size = len(head) + len(body)
        padding = -size % 4
        parts += HEAD.pack(MAGIC, min(size, MAX_RECORD_BYTES)), head, body, bytes(padding)
        sizes.append(HEAD.size + size + padding)
    if max(sizes) <= MAX_RECORD_BYTES:
        whole = b"".join(parts)
        if np.count_nonzero(np.frombuffer(whole, "<u4") == _MAGIC_WORD) == len(sizes):  # so none needs splitting
            return whole, sizes
    framed = [frame(head + body) for head, body in zip(heads, bodies, strict=True)]
    return b"".join(framed), list(map(len, framed))


def _part(flag: int, data: bytes) -> bytes:
    return b"".join([HEAD.pack(MAGIC, flag << LENGTH_BITS | len(data)), data, bytes(-len(data) % 4)])


def checked_records(
    file: File,
    offsets: Sequence[int],
    extents: Sequence[int],
    stretches: Iterable[Stretch],
    checksums: Checksums,
    locate: Callable[[int], str],
) -> Iterator[Stretch | bytes]:
    """Yield the record at each offset, after checking its frame and its checksum.

    Args:
        file: The data file.
        offsets: Where each record starts.
        extents: The bytes from there to the next record that is known.
        stretches: What has been read at each offset. Records are sliced out of these, so views save a copy.
        checksums: Which records must fit their checksum.
        locate: Says where the record with this place in `offsets` is stored, for messages.
    """
    checks_some = checksums is not Checksums.NONE
    checks_all = checksums is Checksums.ALL
    record: Stretch | bytes
    for at, (stretch, extent) in enumerate(zip(stretches, extents, strict=True)):
        magic, length = HEAD.unpack_from(stretch)
        if magic == MAGIC and len(stretch) == extent and 0 <= extent - HEAD.size - length < 4 and not extent % 4:
            record = stretch[HEAD.size : HEAD.size + length]  # one frame fills the stretch, as it nearly always does
        else:
            try:
                record, _ = read_within(file, offsets[at], extent, bytes(stretch))
            except DataError as error:
                raise with_location(error, locate(at)) from None
        if checks_some and (checks_all or has_checksum(record)) and not is_intact(record):
            raise DataError(f"{locate(at)}: the record fails its checksum. `anyrec repair` saves the others")
        yield record


def read_within(file: File, offset: int, extent: int, ahead: bytes) -> tuple[bytes, int]:
    """Return what `read_record` does, if the record ends where another starts, and within `extent` bytes."""
    try:
        record, end = read_record(file, offset, ahead)
        if end > offset + extent or (end < offset + extent and file.peek(end, 4) != MAGIC_BYTES):
            raise DataError("the record does not end where another starts")
    except DataError as error:
        raise DataError(f"{error}. The file is damaged or its index is stale; run `anyrec verify`") from None
    return record, end


def read_record(file: File, offset: int, ahead: bytes = b"") -> tuple[bytes, int]:
    """Return the record at `offset`, and where it ends. `ahead` holds bytes already read from there."""

    def take(at: int, size: int) -> bytes:
        if at + size > file.size:
            raise DataError(f"the record at offset {offset} is cut short")
        start = at - offset
        if start + size <= len(ahead):
            return ahead[start : start + size]
        return file.read(at, size)

    parts: list[bytes] = []
    at = offset
    while True:
        magic, word = HEAD.unpack(take(at, HEAD.size))
        flag = word >> LENGTH_BITS
        if parts and (magic != MAGIC or flag not in (MIDDLE, LAST)):
            raise DataError(f"no further part of the record starts at offset {at}")
        if not parts and (magic != MAGIC or flag not in (WHOLE, FIRST)):
            raise DataError(f"no record starts at offset {at}")
        length = word & MAX_RECORD_BYTES
        padded = length + -length % 4
        parts.append(take(at + HEAD.size, padded)[:length])
        at += HEAD.size + padded
        if flag in (WHOLE, LAST):
            break
    # MXNet splits only at aligned magic, which it drops. ML-IO splits anywhere and drops nothing.
    if any(len(part) % 4 for part in parts[:-1]):
        return b"".join(parts), at
    return MAGIC_BYTES.join(parts), at


def claimed_end(file: File, offset: int) -> int:
    """Return where the record at `offset` says that it ends, perhaps past the file's end, or -1 if none starts."""
    try:
        magic, word = HEAD.unpack(file.read(offset, HEAD.size))
        if magic == MAGIC and word <= MAX_RECORD_BYTES:
            return int(offset + HEAD.size + word + -word % 4)
        return read_record(file, offset)[1]
    except DataError:
        return -1


def scan(file: File) -> AllRecords:
    """Find every record without an index. Each frame must start where the one before it ends."""
    found = [(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.uint64))]
    at = 0
    find_frames = _sweep
    while at < file.size:
        offsets, words, ids = find_frames(file, at)
        if not len(offsets):
            raise _broken(file, f"no frame starts at offset {at}")
        found.append((offsets, (words >> LENGTH_BITS).astype(np.uint8), ids))
        end = int(offsets[-1] + _frame_sizes(words[-1:])[0])
        if end - at > HOP_ABOVE * len(offsets) and not file.remote:
            find_frames = _hop
        else:
            find_frames = _sweep
        at = end
    offsets, flags, ids = map(np.concatenate, zip(*found, strict=True))
    continued = (flags == FIRST) | (flags == MIDDLE)
    if at > file.size or continued[-1:].any():
        raise _broken(file, f"it is cut short in the record at offset {offsets[-1]}")
    misplaced = (flags > LAST) | ((flags >= MIDDLE) != np.roll(continued, 1))
    if misplaced.any():
        raise _broken(file, f"the parts of a split record are out of order at offset {offsets[misplaced.argmax()]}")
    for split in np.flatnonzero(flags == FIRST):
        record, _ = read_record(file, int(offsets[split]))
        ids[split] = int.from_bytes(record[ID_AT - HEAD.size : ID_END - HEAD.size], "little")
    starts_record = flags <= FIRST
    return AllRecords(offsets[starts_record], ids[starts_record])


def _frame_sizes(words: Array) -> Array:
    return HEAD.size + ((words & MAX_RECORD_BYTES).astype(np.int64) + 3) // 4 * 4


def _sweep(file: File, start: int) -> tuple[Array, Array, Array]:
    """Return the offsets, length words and ids of the frames that start in one large read."""
    block = file.peek(start, SWEEP_BYTES + ID_END)
    words = np.frombuffer(block, "<u4", len(block) // 4)
    searched = min(SWEEP_BYTES // 4, max(0, len(words) - 1))
    hits = np.flatnonzero(words[:searched] == MAGIC)
    ends = hits + _frame_sizes(words[hits + 1]) // 4
    if len(hits) and (hits[0] or (hits[1:] != ends[:-1]).any()):
        hits = _chain(hits, ends)
    low = words.take(hits + ID_AT // 4, mode="clip").astype(np.uint64)
    high = words.take(hits + ID_AT // 4 + 1, mode="clip").astype(np.uint64)
    return start + 4 * hits, words[hits + 1], low | high << np.uint64(32)


def _chain(hits: Array, ends: Array) -> Array:
    """Return the hits that follow each other from 0 on. Some writers leave the magic inside payloads."""
    following = dict(zip(hits.tolist(), ends.tolist(), strict=True))
    chain = []
    at = 0
    while at in following:
        chain.append(at)
        at = following[at]
    return np.array(chain, np.int64)


def _hop(file: File, start: int) -> tuple[Array, Array, Array]:
    """Return what `_sweep` does, from one small read for each frame."""
    found: list[tuple[int, int, int]] = []
    at = start
    while len(found) < HOPS_AT_ONCE:
        head = file.peek(at, ID_END)
        if len(head) < HEAD.size or not head.startswith(MAGIC_BYTES):
            break
        _, word = HEAD.unpack_from(head)
        found.append((at, word, int.from_bytes(head[ID_AT:], "little")))
        at += HEAD.size + ((word & MAX_RECORD_BYTES) + 3) // 4 * 4
    offsets, words, ids = np.array(found, np.uint64).reshape(-1, 3).T
    return offsets.astype(np.int64), words, ids.copy()


def _broken(file: File, cause: str) -> DataError:
    return DataError(f"{file.name} is not valid RecordIO: {cause}. `anyrec repair` saves what is valid")
