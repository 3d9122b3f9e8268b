"""Checks sound files against their own headers, since libsndfile takes a cut file for a short one."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

from anyrec.errors import DataError

CUT = "the sound file is cut short or damaged"
SHIFTED = "the sound's times do not begin at 0, as after a cut without encoding, so no seek is exact; encode it anew"
STREAMED_SIZES = range(0x7FFFEF00, 0x80000001)  # what sox and arecord write into a pipe; FFmpeg writes UNKNOWN_SIZE
UNKNOWN_SIZE = 0xFFFFFFFF
MP3_IN_WAV = b"\x55\0"
FLAC_LENGTHS = 1 << 36
FLAC_FRAME = 1 << 18  # bytes, of 8 channels of 24 bits in the blocks that encoders choose
FLAC_BLOCKS = (0, 192, 576, 1152, 2304, 4608, 0, 0, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
OGG_PAGE = 65_307  # bytes, at most
VORBIS_BLOCK = 8192  # samples, at most
# The samples in a frame at 48 kHz, by the first five bits of its packet.
OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
MP3_FRAME = 1441  # bytes, at most
# By the samples in a frame: how far before it its data may begin, and its side information for stereo and mono.
MP3_LAYOUTS = {1152: (511, 32, 17), 576: (255, 17, 9)}
XING_PARTS = (4, 4, 100, 4)  # bytes, each if its flag is set
MPEG1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


def whole_wav(stream: BinaryIO) -> BinaryIO:
    """Return a stream in which libsndfile finds all the samples."""
    end = stream.seek(0, io.SEEK_END)
    name, start, size = b"", 12, 0
    long_size = None
    while name != b"data":
        stream.seek(start + size + size % 2)
        name, size = struct.unpack("<4sI", stream.read(8))
        start = stream.tell()
        if name == b"ds64":
            long_size = struct.unpack("<8xQ", stream.read(16))[0]
        if name == bytes(4) or long_size == 0 or (name == b"fmt " and stream.read(2) == MP3_IN_WAV):
            raise DataError("the WAV file states no length that could be checked; encode it anew, into a file")
    if size == 0 and stream.read(4) not in (b"LIST", b"id3 "):  # it was streamed, and libsndfile would find it empty
        stream.seek(0)
        data = stream.read()
        return io.BytesIO(data[: start - 4] + struct.pack("<I", UNKNOWN_SIZE) + data[start:])
    is_streamed = not long_size and (size == UNKNOWN_SIZE or size in STREAMED_SIZES)
    if not is_streamed and start + (long_size or size) > end:
        raise DataError(f"{CUT}: it states {long_size or size:,} bytes of samples, and has {end - start:,}")
    return stream


def whole_flac(stream: BinaryIO) -> BinaryIO:
    """Return a stream that states its length. A file that was written into a pipe tells it only by its last frame."""
    head = stream.read(26)
    at, kind = 4, 0
    while kind < 0x80:  # which marks the last block of the header
        stream.seek(at)
        kind, size = divmod(struct.unpack(">I", stream.read(4))[0], 1 << 24)
        at += 4 + size
    stream.seek(at)
    if re.match(rb"(?s)\xff[\xf8\xf9]..[^\0]", stream.read(5)):
        raise DataError(SHIFTED)
    if int.from_bytes(head[21:]) % FLAC_LENGTHS:
        return stream
    stream.seek(0)
    data = stream.read()
    frame = _last_flac_frame(data)
    # The frame's number is coded as in UTF-8. After it may stand a size that has no code of its own.
    ones = 8 - (frame[4] ^ 0xFF).bit_length()
    after = 4 + max(1, ones)
    number = frame[4] & 0x7F >> ones
    for byte in frame[5:after]:
        number = number << 6 | byte & 0x3F
    code = frame[2] >> 4
    size = FLAC_BLOCKS[code] or int.from_bytes(frame[after : after + code - 5]) + 1
    stated = int.from_bytes(head[21:]) + number * int.from_bytes(head[10:12]) + size
    return io.BytesIO(head[:21] + stated.to_bytes(5) + data[26:])


def _last_flac_frame(data: bytes) -> bytes:
    """Run the frames' checksum backwards from the end, until it comes to its first state at a frame's mark."""
    state = 0
    for at in reversed(range(len(data))[-FLAC_FRAME:]):
        for _ in range(8):
            state = state >> 1 ^ 0xC002 * (state & 1)
        state ^= data[at] << 8
        if not state and data.startswith(b"\xff\xf8", at):
            return data[at:]
    raise DataError(f"{CUT}: it states no length, and ends with no whole frame")


def ogg_from_zero(stream: BinaryIO) -> BinaryIO:
    """Return a stream whose times count its samples. libsndfile misplaces those of a file that was cut or repacked."""
    stream.seek(0)
    head = stream.read(64)[28:]
    stream.seek(0)
    page = next(page for page in _ogg_pages(stream) if page.time not in (0, -1) or page.is_last)
    if page.is_last:  # which may be trimmed
        return stream
    if head.startswith(b"\1vorbis") and 4 * page.time % 2 ** (head[28] & 15):  # each block adds a quarter of its size
        raise DataError(SHIFTED)
    if not head.startswith(b"OpusHead") or page.time == page.opus_samples:
        return stream
    stream.seek(0)
    out = io.BytesIO()
    shift = 0
    for page in _ogg_pages(stream):
        time = page.opus_samples
        if page.time == -1:  # no packet ends in it
            time = -1
        elif page.is_last:
            time = min(time, page.time - shift)
        else:
            shift = page.time - time
        if _ogg_checksum(page.data) != page.data[22:26]:
            raise DataError(f"{CUT}: a page fails its checksum")
        data = page.data[:6] + struct.pack("<q", time) + page.data[14:]
        out.write(data[:22] + _ogg_checksum(data) + data[26:])
    return out


class OggPage(NamedTuple):
    """A page, with the time that it states for its end and the time that Opus packets would take up to there."""

    data: bytes
    is_last: bool
    time: int
    opus_samples: int


def _ogg_pages(stream: BinaryIO) -> Iterator[OggPage]:
    is_last = False
    start = b""  # of the current packet
    packets = samples = 0
    while not is_last:
        parts = [stream.read(27)]
        flags, time, segments = struct.unpack("<5xBq12xB", parts[0])
        parts.append(stream.read(segments))
        for size in parts[1]:
            parts.append(stream.read(size))
            start = start or parts[-1]
            if size < 255:
                packets += 1
                if start and packets > 2:  # behind the headers
                    samples += _opus_samples(start.ljust(2, b"\0"))
                start = b""
        is_last = bool(flags & 4)
        yield OggPage(b"".join(parts), is_last, time, samples)


def _ogg_checksum(page: bytes) -> bytes:
    """It is zlib's with all bits mirrored, and none inverted."""
    blank = page[:22] + bytes(4) + page[26:]
    return (zlib.crc32(blank.translate(MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(MIRRORED)


def _opus_samples(packet: bytes) -> int:
    frames = (1, 2, 2, 0)[packet[0] & 3] or packet[1] & 63
    return frames * OPUS_FRAMES[packet[0] >> 3]


def ogg_tail(stream: BinaryIO) -> int:
    """Return how many samples at the end must not be sought, as libsndfile misplaces those of the last page."""
    serial = stream.read(18)[14:]
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 2 * OGG_PAGE))
    before, last = stream.read().rsplit(b"OggS\0", 2)[-2:]
    flags, granule, last_serial, segments = struct.unpack_from("<Bq4s8xB", last)
    if not flags & 4 or len(last) < 22 + segments + sum(last[22 : 22 + segments]):
        raise DataError(f"{CUT}: it lacks its last page")
    if last_serial != serial:
        raise DataError("the Ogg file holds several streams, of which only the first would be read; split it")
    return int(granule - struct.unpack_from("<xq", before)[0] + VORBIS_BLOCK)


class Mp3:
    """The frames of an MP3 file. mpg123 only estimates how many they are, and complains on stderr when it seeks."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._frame_length, sizes = _mp3_frames(data[1] >> 3 & 3, data[2] >> 2 & 3)
        self._sizes = sizes
        self._starts = [0]
        at = 0
        while size := sizes.get(data[at : at + 3]):
            at += size
            self._starts.append(at)
        # An encoder's first frame holds no sound, but the number of the others.
        tag = re.match(rb"(?s).{6}\0{7,32}(?:Xing|Info)...(.)(....)", data)
        stated = 0
        if tag:
            del self._starts[0]
            stated = int.from_bytes(tag[2]) * (tag[1][0] & 1)
        count = len(self._starts) - 1
        is_over = stated or re.match(rb"\0*(TAG|APETAGEX|LYRICS|\Z)", data[at:])
        if at > len(data) or not is_over or (stated and count - stated not in (0, 1)):
            raise DataError(f"{CUT}: it has {count:,} MP3 frames in a row, and states {stated or 'no number'}")
        self.length = None if stated else count * self._frame_length  # mpg123 knows what a tag says
        self.delay = 0
        if tag and stated:
            self._take_delay(tag.start(2) + sum(size for bit, size in enumerate(XING_PARTS) if tag[1][0] >> bit & 1))

    def _take_delay(self, lame: int) -> None:
        """Clear the encoder's delay in its tag. mpg123 would pass over those frames, whose data the next ones need."""
        data = self._data
        at = lame + 21
        if at + 3 <= self._starts[0] and data[lame]:
            self.delay = int.from_bytes(data[at : at + 2]) >> 4
            self._data = data[:at] + bytes([0, data[at + 1] & 15]) + data[at + 2 :]

    def stream_from(self, sample: int) -> tuple[BinaryIO, int]:
        """Return the file without the frames that this sample and later ones do not need, and where it then begins."""
        starts = self._starts
        dropped = max(0, sample // self._frame_length - 3)  # frames overlap, and so do the filters after them
        if starts[dropped] - starts[0] < MP3_FRAME:
            dropped = 0
        frames = self._data[starts[dropped] : starts[-1]]
        if dropped:
            frames = self._silenced(dropped) + self._data[starts[dropped + 1] : starts[-1]]
        # mpg123 compares the file's size with the tag. Without one, it reads no further than the size suggests.
        if self.length is None:
            data = (self._data[: starts[0]] + frames).ljust(starts[-1], b"\0")
        else:
            data = frames.ljust(len(starts) * MP3_FRAME, b"\0")
        return io.BytesIO(data), dropped * self._frame_length - self.delay

    def _silenced(self, frame: int) -> bytes:
        """Return a silent frame of the greatest size, which ends with the earlier data that the next ones refer to."""
        data = self._data
        is_mono = data[3] >> 6 == 3
        reservoir, *side_info = MP3_LAYOUTS[self._frame_length]
        held = b""
        while frame >= 0 and len(held) < reservoir:
            start, stop = self._starts[frame : frame + 2]
            checksum = 2 - 2 * (data[start + 1] & 1)
            held = data[start + 4 + checksum + side_info[is_mono] : stop] + held
            frame -= 1
        header = bytes([0xFF, data[1] | 1, 0xE0 | data[2] & 12, data[3]])
        return header + held[-reservoir:].rjust(self._sizes[header[:3]] - 4, b"\0")


@cache
def _mp3_frames(version: int, rate_code: int) -> tuple[int, dict[bytes, int]]:
    """Return the samples in a frame, and the size of each kind of frame by its first three bytes."""
    rate = (44100, 48000, 32000)[rate_code] // {3: 1, 2: 2, 0: 4}[version]
    length, kilobits = (1152, MPEG1_KILOBITS) if version == 3 else (576, MPEG2_KILOBITS)
    sizes = {}
    for code, speed in enumerate(kilobits, 1):
        for flags in range(8):  # no checksum, a byte of padding, and a private bit
            header = bytes([0xFF, 0xE2 | version << 3 | flags >> 2, code << 4 | rate_code << 2 | flags & 3])
            sizes[header] = length * speed * 125 // rate + (flags >> 1 & 1)
    return length, sizes
