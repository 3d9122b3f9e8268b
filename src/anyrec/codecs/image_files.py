"""Tells an image file's type and header, and decodes its pixels as they are stored."""

import functools
import io
import logging
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import simplejpeg

from anyrec.codecs.jpeg import BASELINE, EXTENDED, HUFFMAN_PROGRESSIVE, SCAN, checked_jpeg
from anyrec.codecs.limits import check_pixels
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.schema import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_CHUNK_HEAD = struct.Struct(">I4s")
_CHUNK_OVERHEAD = 12
# TIFF tags
KIND = 254
WIDTH = 256
HEIGHT = 257
DESCRIPTION = 270
DEPTH = 32997
REDUCED_OR_MASK = 0b101  # the bits of KIND by which a page belongs to another

_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8(?:\xff|[^\xff]{1,16}\xff[\xdb\xe0\xe1\xee]))"
    rb"|(?P<png>\x89PNG\r\n\x1a\n)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8[79]a)"
    rb"|(?P<tif>II\*\0|MM\0\*)|(?P<bmp>BM.{12}[\x0c\x28\x34\x38\x6c\x7c]\0\0\0)|(?P<ppm>P[56]\s+[\d#])",
    re.DOTALL,
)
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM")

_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_AT = 25
_PNG_MODES = {0: "L", 2: "RGB", 3: "P", 4: "LA", 6: "RGBA"}
_JPEG_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_PNG_HEADER = struct.Struct(">16xIIBB")
_JPEG_SEGMENT = struct.Struct(">BBH")
_JPEG_FRAME = struct.Struct(">BHHB")
_USUAL_FRAMES = (BASELINE, EXTENDED, HUFFMAN_PROGRESSIVE)
_APP1 = 0xE1  # the marker of the segment that may hold EXIF data
_EXIF_MARKERS = {"jpg": b"Exif\0", "png": b"eXIf", "webp": b"EXIF"}
ORIENTATION_TAG = 274
BITS_TAG = 258
PLANAR_TAG = 284
SEPARATE_PLANES = 2
GREY_MODES = frozenset({"1", "L", "P", "I", "I;16"})  # in which class ids are stored


def has_animation_chunk(png: bytes) -> bool:
    """Tell whether a PNG announces an animation, which it must do before its pixels."""
    at = 8
    while at + _CHUNK_HEAD.size <= len(png):
        size, name = _CHUNK_HEAD.unpack_from(png, at)
        if name in (b"acTL", b"IDAT"):
            return bool(name == b"acTL")
        at += size + _CHUNK_OVERHEAD
    return False


def check_is_single(image: Any, data: bytes) -> None:
    """Raise a DataError if the file that Pillow has opened holds several pictures."""
    if image.format == "TIFF":
        has_several = _is_stack(image.tag_v2, data)
    else:
        has_several = getattr(image, "is_animated", False)
    if has_several:
        raise DataError(
            f"the {image.format} image has several frames or pages, of which decoding would keep only the first. "
            'Open the dataset with mode="encoded" to get whole files, and copy them without encoding anew'
        )


def _is_stack(first: Any, data: bytes) -> bool:
    """Read the pages' tags alone, as Pillow cannot open every kind of page."""
    # ImageJ may write a stack's planes one after another, under a single page.
    planes = re.match(r"(?s)ImageJ=.*\nimages=(\d+)", str(first.get(DESCRIPTION)))
    if first.get(DEPTH, 1) > 1 or (planes and int(planes[1]) > 1):
        return True
    stream = io.BytesIO(data)
    seen = {0, first.offset}
    page = first
    while page.next not in seen:
        seen.add(stream.seek(page.next))
        page = type(first)(data[:8])
        page.load(stream)
        if not _belongs_to(first, page):
            return True
    return False


def _belongs_to(first: Any, page: Any) -> bool:
    """Tell whether a page is a thumbnail, a pyramid's level or a mask. Not every writer marks the smaller copies."""
    if WIDTH not in page or HEIGHT not in page:
        return False  # the rest of the file is missing
    if page.get(KIND, 0) & REDUCED_OR_MASK and not first.get(KIND, 0) & REDUCED_OR_MASK:
        return True
    width, height = first[WIDTH], first[HEIGHT]
    is_halved = 2 * page[WIDTH] <= width + 1 and 2 * page[HEIGHT] <= height + 1
    is_in_proportion = abs(page[WIDTH] * height - page[HEIGHT] * width) < max(width, height)
    return bool(is_halved and is_in_proportion and page[WIDTH] * page[HEIGHT] < width * height)


class Header(NamedTuple):
    """Holds what an image file says of itself before its pixels."""

    height: int
    width: int
    mode: str  # Pillow's name for the channels
    bits: int = 8


class JpegHeader(NamedTuple):
    """Holds what an ordinary JPEG says before its first scan."""

    height: int
    width: int
    components: int
    may_have_exif: bool
    height_offset: int  # where the file states its height
    size: int  # in bytes


def file_type(data: bytes) -> str | None:
    """Return the usual suffix, without its dot, of the image file that the bytes start like, or None."""
    match = _SIGNATURES.match(data)
    if match is None:
        return None
    return match.lastgroup


def jpeg_header(data: bytes) -> JpegHeader | None:
    """Return the header of an 8-bit JPEG with Huffman codes, or None for any other file."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at = 2
    frame = None
    height_offset = 0
    has_exif = False
    while at + 10 <= len(data):  # room for the start of a frame header
        lead, marker, size = _JPEG_SEGMENT.unpack_from(data, at)
        if lead != 0xFF:
            return None
        if marker == SCAN:
            if frame is None:
                return None
            return JpegHeader(*frame, has_exif, height_offset, at)
        if marker in _USUAL_FRAMES:
            bits, height, width, components = _JPEG_FRAME.unpack_from(data, at + 4)
            height_offset = at + 5
            frame = None
            if bits == 8 and height and width:
                frame = (height, width, components)
        elif marker == _APP1:
            has_exif = True
        at += 2 + size
    return None


def header(data: bytes) -> Header:
    """Return an image file's size, channels and depth, without decoding it."""
    if data.startswith(_PNG_START) and len(data) >= _PNG_HEADER.size and data[_PNG_COLOUR_AT] in _PNG_MODES:
        width, height, bits, colour = _PNG_HEADER.unpack_from(data)
        return Header(height, width, _PNG_MODES[colour], bits)
    jpeg = jpeg_header(data)
    if jpeg and jpeg.components in _JPEG_MODES:
        return Header(jpeg.height, jpeg.width, _JPEG_MODES[jpeg.components])
    with wrap_parse_errors("the image"):
        if data.startswith(_PNG_START):
            raise ValueError("its header is incomplete, or names no known colour type")
        image = _pillow(data)
        return Header(image.height, image.width, image.mode, _bits(image))


def orientation(data: bytes) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    # Pillow turns a TIFF as it loads it. Looking for the marker first spares most images the parser.
    marker = _EXIF_MARKERS.get(file_type(data) or "")
    if marker is None:
        return 1
    jpeg = jpeg_header(data)
    if jpeg:
        may_have_exif = jpeg.may_have_exif
    else:
        may_have_exif = marker in data
    if not may_have_exif:
        return 1
    with wrap_parse_errors("the image's EXIF block"):
        stated = _pillow(data).getexif().get(ORIENTATION_TAG, 1)
    if stated not in range(1, 9):
        return 1
    return int(stated)


def pixels(data: bytes, *, indices: bool = False, single: bool = False) -> Array:
    """Return [H, W] or [H, W, C] in the file's own depth. A palette gives colours, or with `indices` their numbers.

    `single` refuses a file of several frames, of which the first serves only as a check for damage.
    """
    head = header(data)
    check_pixels(head.height, head.width)
    with wrap_parse_errors("the image"):
        if data.startswith(_PNG_START) and head.mode != "P":
            if single and has_animation_chunk(data):
                check_is_single(_pillow(data), data)
            return _png(data, head, indices)
        if file_type(data) == "jpg":
            return _jpeg(data, head)
        return _other(data, head, indices, single)


def check_is_whole(data: bytes) -> None:
    """Raise a DataError unless the header is valid and the end is there, which needs no decoding."""
    header(data)
    kind = file_type(data)
    if kind == "png" and data.rfind(b"IEND") < 0:
        raise DataError("the image is cut short")
    if kind == "jpg" and data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\xda"):
        pixels(data)  # it may lack nothing but its end marker


def _jpeg(data: bytes, head: Header) -> Array:
    # simplejpeg stops at libjpeg's first warning, harmless or not. Pillow heeds none, so it gets only checked files.
    with suppress(ValueError, KeyError):
        if head.mode == "RGB":
            return np.asarray(simplejpeg.decode_jpeg(data, "RGB"))
        if head.mode == "L":
            return np.asarray(simplejpeg.decode_jpeg(data, "GRAY"))[:, :, 0]
    return _other(checked_jpeg(data), head, indices=False)


def _png(data: bytes, head: Header, indices: bool) -> Array:
    found = _png_decoder()(data)
    # libpng makes a channel of a transparent colour.
    if head.mode == "L" and found.ndim == 3:
        found = found[:, :, 0]
    elif head.mode == "RGB" and found.ndim == 3:
        found = found[:, :, :3]
    if indices and head.bits < 8:  # libpng has stretched the numbers to 0..255
        found = found // (255 // (2**head.bits - 1))
    return found


@functools.cache
def _png_decoder() -> Callable[[bytes], Array]:
    """Return libpng's decoder, without its warning for each flawed colour profile.

    Real datasets are full of those, and anyrec uses no profile. imagecodecs has no switch for it but its logger.
    """
    import imagecodecs

    logging.getLogger("imagecodecs").addFilter(lambda record: "PNG warning: iCCP" not in record.getMessage())
    return imagecodecs.png_decode


def _other(data: bytes, head: Header, indices: bool, single: bool = False) -> Array:
    image = _pillow(data)
    if single:
        check_is_single(image, data)
    if head.bits > 8 and len(image.getbands()) > 1:  # Pillow would narrow it
        return _deep_colour(data, image)
    if image.format == "PNG":
        _pillow(data).verify()  # decoding alone skips the checksums
    if indices and image.mode == "1":
        return np.asarray(np.array(image) != 0, np.uint8)
    if indices and image.mode == "P":
        return np.array(image)
    if image.mode in ("L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16"):
        found = np.array(image)
        if head.bits == 16 and found.dtype.kind in "iu" and found.min() >= 0:
            return found.astype(np.uint16)
        return found
    if image.mode == "1":
        return np.array(image.convert("L"))
    if image.has_transparency_data:
        return np.array(image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _deep_colour(data: bytes, image: "ImageFile") -> Array:
    import imagecodecs

    if image.format != "TIFF" or image.mode not in ("RGB", "RGBA"):
        raise DataError(f"16-bit {image.mode} is read from PNG and RGB TIFF only, not from {image.format}")
    found: Array = imagecodecs.tiff_decode(data)
    if image.getexif().get(PLANAR_TAG) == SEPARATE_PLANES:
        return np.moveaxis(found, 0, -1)
    return found


def _bits(image: "ImageFile") -> int:
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(BITS_TAG, 8)))
    if image.format == "PPM":
        arguments = image.tile[0][3]  # its decoder's, which end with the largest value
        if image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255):
            return 16
    return 8


def _pillow(data: bytes) -> "ImageFile":
    from PIL import Image, UnidentifiedImageError

    if file_type(data) is None:
        raise DataError(f"not a JPEG, PNG, WebP, GIF, TIFF, BMP or PPM image: it starts with {data[:12]!r}")
    if data.startswith(b"\xff\xd8") and data[2] != 0xFF:  # the only stray bytes that Pillow does not skip
        data = data[:2] + data[data.index(b"\xff", 2) :]
    try:
        return Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        raise DataError("the image's header is damaged or cut short") from None
