"""Refuses to take an animation or a stack of pictures for its first frame."""

import io
import re
import struct
from typing import Any

from anyrec.errors import DataError

_CHUNK_HEAD = struct.Struct(">I4s")
_CHUNK_OVERHEAD = 12
# TIFF tags
KIND = 254
WIDTH = 256
HEIGHT = 257
DESCRIPTION = 270
DEPTH = 32997
REDUCED_OR_MASK = 0b101  # the bits of KIND by which a page belongs to another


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
