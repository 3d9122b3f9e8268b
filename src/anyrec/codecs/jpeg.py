"""Tells a JPEG's harmless quirks from damage, by its segments and its Huffman codes.

This is slow, and only for files that libjpeg cannot judge. It gives one warning both for an encoder's stray bytes
and for the rest of a scan in which damage made it finish early.

libjpeg reports only its first warning, which hides any later one. So the quirks are taken out, and it is asked again.
"""

import functools
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

# The markers of a frame header.
BASELINE = 0xC0
EXTENDED = 0xC1
HUFFMAN_PROGRESSIVE = 0xC2
ARITHMETIC = 0xC9
ARITHMETIC_PROGRESSIVE = 0xCA
SEQUENTIAL = (BASELINE, EXTENDED, ARITHMETIC)
PROGRESSIVE = (HUFFMAN_PROGRESSIVE, ARITHMETIC_PROGRESSIVE)

# Other markers.
HUFFMAN_TABLES = 0xC4
FIRST_RESTART = 0xD0
END = 0xD9
SCAN = 0xDA
RESTART_INTERVAL = 0xDD

AC_CLASS = 0x10  # in a Huffman table's number
SEQUENTIAL_PARAMETERS = bytes([0, 63, 0])  # end a scan's header: all coefficients, with all their bits
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # one that is no part of a scan's data
_RESTART = re.compile(rb"\xff([\xd0-\xd7])")

FEW_BYTES = 16
LONGEST_CODE = 16
SIXTEEN_ZEROS = 15  # the run of a symbol without a value that does not end its block

HuffmanLookup = list[tuple[int, int] | None]  # by the next 16 bits: a code's length and its symbol

# Markers.
JFIF = 0xE0
ADOBE = 0xEE
COMMENT = 0xFE

ADOBE_TRANSFORM = 11  # its place in the segment, where it has one of these values or 0
YCBCR = 1
YCCK = 2
_PLAIN_JFIF = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")


class Segment(NamedTuple):
    """Holds a marker and the bytes that belong to it."""

    marker: int
    body: bytes
    entropy_data: bytes = b""  # follows the header of a scan

    def as_bytes(self) -> bytes:
        """Return the segment as it stands in a file."""
        return struct.pack(">BBH", 0xFF, self.marker, len(self.body) + 2) + self.body + self.entropy_data


class McuBlock(NamedTuple):
    """Describes one of the 8x8 blocks in each MCU (minimum coded unit) of a scan."""

    component: int
    dc_table: int
    ac_table: int


class JpegScan(NamedTuple):
    """Holds a scan's data, and all that is needed to follow its codes."""

    frame_marker: int
    blocks: list[McuBlock]
    mcus: int
    mcus_per_interval: int
    coefficients: range
    refines: bool  # whether it adds a bit to coefficients that earlier scans began
    huffman_tables: dict[int, bytes]
    intervals: list[bytes]  # the data between its restart markers


class Structure(NamedTuple):
    """Holds a JPEG file's segments and scans, up to the one that completes its image."""

    segments: list[Segment]
    scans: list[JpegScan]
    components: int
    is_sequential: bool


def segments_of(data: bytes) -> Iterator[Segment]:
    """Yield the segments up to the end marker or the file's end, without any stray bytes between them."""
    found = _MARKER.search(data, 2)
    while found and found[0][1] != END:
        marker = found[0][1]
        start = found.end() + 2
        end = found.end() + max(2, int.from_bytes(data[found.end() : start]))
        if end > len(data):
            raise ValueError("it ends inside a segment")
        found = _MARKER.search(data, end)
        if marker == SCAN:
            next_marker = len(data)
            if found:
                next_marker = found.start()
            yield Segment(marker, data[start:end], data[end:next_marker])
        else:
            yield Segment(marker, data[start:end])


def huffman_tables_of(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each table's class and number, and its 16 counts of codes followed by its symbols."""
    while body:
        end = 17 + sum(body[1:17])
        yield body[0], body[1:end]
        body = body[end:]


def parse(data: bytes) -> Structure:
    """Read up to the scan that completes the image. Raise ValueError where a scan, or a part of one, is missing."""
    segments = []
    scans = []
    tables: dict[int, bytes] = {}
    restart_interval = 0
    frame = None
    for segment in segments_of(data):
        segments.append(segment)
        if segment.marker in (*SEQUENTIAL, *PROGRESSIVE):
            frame = _Frame(segment)
        elif segment.marker == HUFFMAN_TABLES:
            tables = tables | dict(huffman_tables_of(segment.body))
        elif segment.marker == RESTART_INTERVAL:
            restart_interval = int.from_bytes(segment.body)
        elif segment.marker == SCAN and frame:
            scans.append(frame.scan(segment, tables, restart_interval))
            if frame.is_complete():
                return Structure(segments, scans, len(frame.names), frame.marker in SEQUENTIAL)
    raise ValueError("its frame header or one of its scans is missing")


class _Frame:
    """An image's components, and how much of them the scans so far have given."""

    def __init__(self, segment: Segment) -> None:
        self.marker = segment.marker
        self._height, self._width = struct.unpack_from(">HH", segment.body, 1)
        self.names = list(segment.body[6::3])
        self._sampling = [divmod(factors, 16) for factors in segment.body[7::3]]  # across and down
        self._lowest_bits: dict[tuple[int, int], int] = {}  # by component and coefficient

    def is_complete(self) -> bool:
        return list(self._lowest_bits.values()) == [0] * 64 * len(self.names)

    def scan(self, segment: Segment, tables: dict[int, bytes], restart_interval: int) -> JpegScan:
        *selectors, first, last, bits = segment.body[1:]
        if self.marker in SEQUENTIAL:
            first, last, bits = SEQUENTIAL_PARAMETERS
        coefficients = range(first, last + 1)
        previous_bit, lowest_bit = divmod(bits, 16)
        components: list[int] = []
        blocks = []
        for name, table_numbers in zip(selectors[::2], selectors[1::2], strict=True):
            component = self._component(name, components)
            components.append(component)
            self._note_bits(component, coefficients, previous_bit, lowest_bit)
            across, down = self._sampling[component]
            dc_table, ac_table = divmod(table_numbers, 16)
            blocks += [McuBlock(component, dc_table, AC_CLASS | ac_table)] * across * down
        if len(components) == 1:
            blocks = blocks[:1]
            mcus = self._count_mcus(*self._sampling[components[0]])
        else:
            mcus = self._count_mcus(1, 1)
        per_interval = restart_interval or mcus
        intervals = _intervals(segment.entropy_data, -(-mcus // per_interval))
        return JpegScan(self.marker, blocks, mcus, per_interval, coefficients, previous_bit > 0, tables, intervals)

    def _component(self, name: int, taken: list[int]) -> int:
        """Some encoders give all components one name."""
        for component, known in enumerate(self.names):
            if known == name and component not in taken:
                return component
        raise ValueError("a scan names a component that the image lacks")

    def _note_bits(self, component: int, coefficients: range, previous_bit: int, lowest_bit: int) -> None:
        for coefficient in coefficients:
            if self._lowest_bits.get((component, coefficient), 0) != previous_bit:
                raise ValueError("one of its scans is missing")
            self._lowest_bits[component, coefficient] = lowest_bit

    def _count_mcus(self, across: int, down: int) -> int:
        most_across, most_down = map(max, zip(*self._sampling, strict=True))
        columns = -(-self._width * across // (8 * most_across))
        rows = -(-self._height * down // (8 * most_down))
        return int(columns * rows)


def _intervals(entropy_data: bytes, count: int) -> list[bytes]:
    """Split a scan's data at its restart markers, which count from 0 to 7 over and over."""
    parts = _RESTART.split(entropy_data)
    intervals = [part.rstrip(b"\xff") for part in parts[::2]]  # any marker may be led by more 0xFF
    in_order = [marker[0] == FIRST_RESTART + at % 8 for at, marker in enumerate(parts[1::2])]
    if len(intervals) < count or not all(in_order[: count - 1]):
        raise ValueError("a part of a scan is missing")
    # An encoder may end the last interval with a restart marker too, but no more of them follow.
    if len(intervals) > count + 1 and all(in_order):
        raise ValueError("a scan holds more than its frame header says")
    return intervals[:count]


def is_padding(interval: bytes, unused: int) -> bool:
    """Tell whether the `unused` bytes at the end are few, or all alike. Raise ValueError if such filler was decoded."""
    end = max(0, len(interval) - unused)
    if end > FEW_BYTES and len(set(interval[end - FEW_BYTES : end + 1])) == 1:
        raise ValueError("a part of a scan is overwritten")
    return unused <= FEW_BYTES or len(set(interval[end:])) == 1


def check_entropy_data(scans: list[JpegScan]) -> None:
    """Raise ValueError unless each scan holds all its blocks, and whatever follows them is no image data."""
    nonzero: dict[int, dict[int, int]] = defaultdict(dict)
    for scan in scans:
        if scan.frame_marker in (ARITHMETIC, ARITHMETIC_PROGRESSIVE):
            raise ValueError("its arithmetic-coded data cannot be checked")
        stored = _standard_tables() | scan.huffman_tables
        tables = {number: _lookup_table(table) for number, table in stored.items()}
        for first, interval in zip(range(0, scan.mcus, scan.mcus_per_interval), scan.intervals, strict=True):
            reader = _IntervalReader(scan, tables, interval, nonzero[scan.blocks[0].component])
            for mcu in range(first, min(first + scan.mcus_per_interval, scan.mcus)):
                reader.skip_mcu(mcu)
            reader.check_rest()


class _IntervalReader:
    """Reads one restart interval. `nonzero` has, by block, a bit for each coefficient that earlier scans gave."""

    def __init__(
        self, scan: JpegScan, tables: dict[int, HuffmanLookup], interval: bytes, nonzero: dict[int, int]
    ) -> None:
        self._scan = scan
        self._tables = tables
        self._nonzero = nonzero
        self._data = interval.replace(b"\xff\0", b"\xff")
        self._position = 0  # in bits
        self._ended_blocks = 0  # how many of the next blocks have no more codes
        self._overran = False  # whether a block had too many coefficients, which libjpeg passes over

    def skip_mcu(self, mcu: int) -> None:
        scan = self._scan
        for block in scan.blocks:
            if scan.frame_marker in SEQUENTIAL:
                self._skip_dc(self._tables[block.dc_table])
                self._skip_ac(self._tables[block.ac_table], range(1, 64))
            elif scan.coefficients.start == 0 and scan.refines:
                self._position += 1
            elif scan.coefficients.start == 0:
                self._skip_dc(self._tables[block.dc_table])
            else:
                self._skip_band(self._tables[block.ac_table], mcu)
        if self._bits_left() < 0:
            raise ValueError("a scan ends before its last block")

    def check_rest(self) -> None:
        """An encoder fills its last byte with ones. After damage, the rest of its data follows the last block."""
        unused = self._bits_left() // 8
        if not unused:
            return
        is_valid = not self._overran and not self._ended_blocks
        if is_valid and is_padding(self._data, unused):
            return
        if not is_valid or not self._are_ones(self._bits_left() % 8) or self._rest_is_blocks():
            raise ValueError(f"a scan is corrupt: {unused} bytes are left after its last block")

    def _rest_is_blocks(self) -> bool:
        if self._scan.frame_marker not in SEQUENTIAL:
            return False
        try:
            while not (self._bits_left() < 8 and self._are_ones(self._bits_left())):
                self.skip_mcu(0)
        except ValueError:
            return False
        return not self._overran

    def _skip_dc(self, table: HuffmanLookup) -> None:
        size = self._symbol(table)
        self._position += size

    def _skip_band(self, table: HuffmanLookup, block: int) -> None:
        """Skip one block's AC coefficients in a progressive scan."""
        known = self._nonzero.get(block, 0)
        if self._scan.refines:
            self._nonzero[block] = self._skip_refinement(table, known)
        elif self._ended_blocks:
            self._ended_blocks -= 1
        else:
            self._nonzero[block] = known | self._skip_ac(table, self._scan.coefficients)

    def _skip_ac(self, table: HuffmanLookup, band: range) -> int:
        """Skip a band of coefficients, and return a bit for each that is not zero."""
        nonzero = 0
        at = band.start
        while at < band.stop:
            zeros, size = divmod(self._symbol(table), 16)
            if size:
                self._position += size
                nonzero |= 1 << at + zeros
            elif zeros != SIXTEEN_ZEROS:
                if self._scan.frame_marker not in SEQUENTIAL:
                    self._ended_blocks = (1 << zeros) + self._take(zeros) - 1
                break
            at += zeros + 1
        self._overran |= at > band.stop
        return nonzero

    def _skip_refinement(self, table: HuffmanLookup, nonzero: int) -> int:
        """Each coefficient that was not zero has one more bit. Codes name those that now stop being zero."""
        band = self._scan.coefficients
        at = band.start
        while at < band.stop and not self._ended_blocks:
            zeros, size = divmod(self._symbol(table), 16)
            if not size and zeros != SIXTEEN_ZEROS:
                self._ended_blocks = (1 << zeros) + self._take(zeros)
                break
            while at < band.stop and (zeros or nonzero >> at & 1):
                if nonzero >> at & 1:
                    self._position += 1
                else:
                    zeros -= 1
                at += 1
            if size:
                self._position += 1
                nonzero |= 1 << at
            at += 1
        self._overran |= at > band.stop
        if self._ended_blocks:
            self._position += (nonzero % (1 << band.stop) >> at).bit_count()
            self._ended_blocks -= 1
        return nonzero

    def _symbol(self, table: HuffmanLookup) -> int:
        code = table[self._peek(LONGEST_CODE)]
        if code is None:
            raise ValueError("a scan holds a code that its table lacks")
        self._position += code[0]
        return code[1]

    def _take(self, count: int) -> int:
        bits = self._peek(count)
        self._position += count
        return bits

    def _peek(self, count: int) -> int:
        start, used = divmod(self._position, 8)
        window = int.from_bytes(self._data[start : start + 3].ljust(3, b"\0"))
        return (window >> 24 - used - count) % (1 << count)

    def _are_ones(self, count: int) -> bool:
        return self._peek(count).bit_count() == count

    def _bits_left(self) -> int:
        return 8 * len(self._data) - self._position


@functools.lru_cache(maxsize=16)
def _lookup_table(stored: bytes) -> HuffmanLookup:
    lengths = [length for length, count in enumerate(stored[:LONGEST_CODE], 1) for _ in range(count)]
    table: HuffmanLookup = []
    for length, symbol in zip(lengths, stored[LONGEST_CODE:], strict=True):
        if len(table) >= 1 << LONGEST_CODE:
            raise ValueError("a Huffman table has too many codes")
        table += [(length, symbol)] * (1 << LONGEST_CODE - length)
    return table + [None] * ((1 << LONGEST_CODE) - len(table))


@functools.cache
def _standard_tables() -> dict[int, bytes]:
    """Return the tables that libjpeg writes by default, and assumes for frames of Motion JPEG, which have none."""
    example = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    bodies = [segment.body for segment in segments_of(example) if segment.marker == HUFFMAN_TABLES]
    return dict(huffman_tables_of(b"".join(bodies)))


def checked_jpeg(data: bytes) -> bytes:
    """Return the same image without the quirks of its header. Raise ValueError unless all of its pixels are there."""
    structure = parse(data)
    scans = structure.scans
    segments = [segment.as_bytes() for segment in _without_quirks(structure)]
    plain = b"".join([b"\xff\xd8", *segments, b"\xff\xd9"])
    colour_space = "GRAY"
    if structure.components == 4:
        colour_space = "CMYK"
    try:
        # At the smallest scale, libjpeg still reads all of the data.
        simplejpeg.decode_jpeg(plain, colour_space, min_height=1, min_width=1)
    except KeyError:  # simplejpeg knows only the usual kinds of subsampling
        check_entropy_data(scans)
    except ValueError as warning:
        stray = _STRAY_BYTES.search(str(warning))
        if not stray and "subsampling" not in str(warning):
            raise
        # A warning at the end marker hides no other.
        if not (stray and stray[2] == "d9" and is_padding(scans[-1].intervals[-1], int(stray[1]))):
            check_entropy_data(scans)
    return plain


def _without_quirks(structure: Structure) -> Iterator[Segment]:
    """Yield the segments that bear on the pixels, with the values that libjpeg assumes in place of odd ones."""
    for segment in structure.segments:
        marker, body, _ = segment
        if marker == JFIF and body.startswith(b"JFIF\0") and len(body) >= len(_PLAIN_JFIF):
            yield Segment(marker, _PLAIN_JFIF)
        elif marker == ADOBE and body.startswith(b"Adobe") and len(body) > ADOBE_TRANSFORM:
            transform = body[ADOBE_TRANSFORM]
            if transform and structure.components == 4:
                transform = YCCK
            elif transform:
                transform = YCBCR
            yield Segment(marker, body[:ADOBE_TRANSFORM] + bytes([transform]))
        elif marker == SCAN and structure.is_sequential:
            yield segment._replace(body=body[:-3] + SEQUENTIAL_PARAMETERS)
        elif not JFIF <= marker <= COMMENT:
            yield segment
