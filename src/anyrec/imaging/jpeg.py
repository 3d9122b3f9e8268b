"""The quick ways to decode only a part of an ordinary JPEG, and to tell whether a file decodes.

Whatever this declines or fails on takes the general way, which alone decides what is an error.
"""

import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import deflate
import simplejpeg
import xxhash

from anyrec.codecs.image_files import JpegHeader, file_type, jpeg_header, orientation, pixels
from anyrec.codecs.limits import MAX_PIXELS
from anyrec.errors import DataError
from anyrec.schema import Array, Picture, Shape

CHROMA_MARGIN = 4  # the rows below a pixel that bear on its colour
REMEMBERED = 1 << 23  # places for digests; only the pages that are written take memory
_COLOUR_SPACES = {(3, "stored"): "RGB", (3, "RGB"): "RGB", (1, "RGB"): "RGB", (1, "stored"): "GRAY", (1, "L"): "GRAY"}

_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_PNG_HEADER = struct.Struct(">12x4sIIBB3s")
_CHUNK_HEAD = struct.Struct(">I4s")
LAST_FILTER = 4
MAX_SIDE = 1 << 16

# The digests of files that have decoded in full without complaint. Forked workers share them.
_intact = memoryview(mmap.mmap(-1, 8 * REMEMBERED)).cast("Q")


class PlainJpeg(NamedTuple):
    """An upright JPEG that libjpeg can give in the mode that is wanted."""

    data: bytes
    header: JpegHeader
    colour_space: str
    verified: bool

    @property
    def shape(self) -> Shape:
        """The shape of its pixels."""
        if self.colour_space == "GRAY":
            return self.header.height, self.header.width
        return self.header.height, self.header.width, 3

    def decode(self, rows: int, shrink: int = 1, *, bgr: bool = False) -> Array | None:
        """Return at least the first `rows` rows, at 1/`shrink` of their size, or None if libjpeg complains.

        The rows below are left out only where an earlier decode of the same bytes shows that they hide no damage.
        """
        data: bytes | bytearray = self.data
        height = self.header.height
        can_cut = rows + CHROMA_MARGIN * shrink < height
        digest = xxhash.xxh3_64_intdigest(data) if can_cut and not self.verified else None
        is_cut = can_cut and (digest is None or _intact[digest % REMEMBERED] == digest)
        if is_cut:
            height = rows + CHROMA_MARGIN * shrink
            data = bytearray(data)
            data[self.header.height_offset : self.header.height_offset + 2] = height.to_bytes(2)
        least = {}
        if shrink > 1:
            least = {"min_height": -(-height // shrink), "min_width": -(-self.header.width // shrink)}
        try:
            pixels: Array = simplejpeg.decode_jpeg(
                data, "BGR" if bgr else self.colour_space, strict=not is_cut, **least
            )
        except (ValueError, KeyError):
            return None
        if least and pixels.shape[:2] != tuple(least.values()):
            return None
        if digest is not None:
            _intact[digest % REMEMBERED] = digest
        if self.colour_space == "GRAY":
            return pixels[:, :, 0]
        return pixels


def plain_jpeg(image: Picture) -> PlainJpeg | None:
    """Return the image as a plain JPEG, or None if it is anything else."""
    data = image.data
    if type(data) is not bytes or image.swapped:
        return None
    header = jpeg_header(data)
    if header is None or header.height * header.width > MAX_PIXELS:
        return None
    options = image.style
    colour_space = _COLOUR_SPACES.get((header.components, options.mode))
    if colour_space is None or (options.exif and header.may_have_exif and not _is_upright(data)):
        return None
    return PlainJpeg(data, header, colour_space, options.verified)


def decode_alike(first: PlainJpeg, images: Sequence[Picture], outs: Sequence[Array]) -> int:
    """Decode the leading images that have the first one's header and options straight into `outs`. Return how many.

    Files from one encoder start alike, and comparing a header takes a fraction of the time of parsing it.
    """
    start = first.data[: first.header.size]
    options = images[0].style
    colour_space = first.colour_space
    for done, (image, out) in enumerate(zip(images, outs, strict=True)):
        if type(image) is not Picture or type(image.data) is not bytes or image.swapped or image.style != options:
            return done
        if not image.data.startswith(start):
            other = plain_jpeg(image)
            if other is None or other.shape != out.shape:
                return done
        try:
            simplejpeg.decode_jpeg(image.data, colour_space, buffer=out)
        except (ValueError, KeyError):
            return done
    return len(images)


def is_valid(data: bytes) -> bool:
    """Tell whether libjpeg reads all of an ordinary JPEG without complaint, which it can do at its smallest scale."""
    header = jpeg_header(data)
    if header is None or header.components not in (1, 3) or header.height * header.width > MAX_PIXELS:
        return False
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except (ValueError, KeyError):
        return False
    return True


def _is_upright(data: bytes) -> bool:
    try:
        return orientation(data) == 1
    except DataError:
        return False


def decode_error(file: bytes) -> DataError | None:
    """Return the error that decoding the file gives, if any."""
    if is_valid(file) or _is_valid_png(file):
        return None
    try:
        pixels(file)
    except DataError as error:
        return error
    return None


def _is_valid_png(file: bytes) -> bool:
    """Tell whether all checksums fit, and the rows inflate to their size. Undoing their filters cannot fail."""
    if file_type(file) != "png":
        return False
    try:
        first, width, height, bits, colour, methods = _PNG_HEADER.unpack_from(file)
        is_plain = first == b"IHDR" and bits in (8, 16) and methods == bytes(3)
        if not is_plain or not 0 < width * height <= MAX_PIXELS or max(width, height) >= MAX_SIDE:
            return False
        row = 1 + width * _PNG_CHANNELS[colour] * bits // 8
        rows = deflate.zlib_decompress(b"".join(_image_data(file)), row * height)
    except (struct.error, KeyError, ValueError, deflate.DeflateError):
        return False
    return len(rows) == row * height and max(rows[::row]) <= LAST_FILTER


def _image_data(file: bytes) -> Iterator[bytes]:
    """Yield the IDAT chunks. Raise ValueError at a bad checksum, and unless they are one run with only notes before."""
    at = 8
    previous = b""
    has_data = False
    while previous != b"IEND":
        size, name = _CHUNK_HEAD.unpack_from(file, at)
        end = at + _CHUNK_HEAD.size + size
        if deflate.crc32(file[at + 4 : end]) != struct.unpack_from(">I", file, end)[0]:
            raise ValueError("a checksum differs")
        if name == b"IDAT":
            if has_data and previous != name:
                raise ValueError("the data is not in one run")
            has_data = True
            yield file[at + _CHUNK_HEAD.size : end]
        elif previous and not has_data and name[:1].isupper():
            raise ValueError("a critical chunk precedes the data")
        previous = name
        at = end + 4
