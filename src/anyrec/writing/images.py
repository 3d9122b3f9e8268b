"""Turns Pillow's and Hugging Face's images into files, or into pixels."""

import io
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from anyrec.codecs.image_files import check_is_whole, file_type
from anyrec.codecs.images import decode, encode
from anyrec.codecs.limits import check_pixels
from anyrec.errors import DataError
from anyrec.layouts.names import is_image
from anyrec.lazy import is_instance
from anyrec.schema import Array, DecodeOptions, Picture

if TYPE_CHECKING:
    from PIL.Image import Image

BARE_FILE = DecodeOptions(exif=True)
_SIGNATURE_BYTES = 32
_KEPT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_MODES_WITH_ALPHA = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}


def is_pillow(value: object) -> bool:
    """Tell whether the value is a Pillow image, without importing Pillow."""
    return is_instance(value, "PIL.Image", "Image")


def pillow_picture(image: "Image") -> Picture:
    """Return a lossless file of the image as it is now. It has no EXIF data, so reading does not turn it."""
    check_pixels(image.height, image.width)
    if not image.height or not image.width:
        raise DataError("the image has no pixels")
    if image.mode not in _KEPT_MODES:
        image = image.convert(_MODES_WITH_ALPHA.get(image.mode, "RGB"))
    return Picture(_lossless_file(image), style=BARE_FILE)


def _lossless_file(image: "Image") -> bytes:
    from PIL.Image import fromarray

    if image.mode == "P":
        return _saved(_with_full_palette(image), "PNG")
    pixels = np.asarray(image)
    if image.mode == "1":
        return _saved(fromarray(pixels), "PNG")
    if image.mode in ("I", "F"):
        return _saved(fromarray(pixels), "TIFF", compression="tiff_adobe_deflate")
    return encode(pixels.astype(pixels.dtype.name, copy=False), "png")


def _with_full_palette(image: "Image") -> "Image":
    """Pad the palette. Pillow cuts the indices to the bits that it needs, though a mask's may lie beyond it."""
    image = image.copy()
    mode = "RGB"
    if image.palette is not None and image.palette.mode == "RGBA":
        mode = "RGBA"
    palette = image.getpalette(mode) or []
    black = [0, 0, 0, 255][: len(mode)]
    image.putpalette(palette + black * (256 - len(palette) // len(mode)), mode)
    return image


def _saved(image: "Image", file_format: str, **options: Any) -> bytes:
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def pillow_pixels(image: "Image", *, is_mask: bool) -> Array:
    """Return the image's colours, or a mask's palette indices. An image of one bit gives bools."""
    if image.mode == "1" or (is_mask and image.mode == "P"):
        return np.asarray(image)
    return decode(pillow_picture(image))


def is_hugging_face(value: object) -> bool:
    """Tell whether the value is a file in the form of `datasets`, which also holds sound and video that way."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def hugging_face_picture(value: dict[str, Any]) -> Picture | None:
    """Return the image that the dict holds or names, or None if it is about something else."""
    data = value["bytes"]
    if data is None and isinstance(value["path"], str | os.PathLike):
        data = _named_file(os.fspath(value["path"]))
    if not isinstance(data, bytes | bytearray | memoryview):
        return None
    file = bytes(data)
    if not file_type(file):
        return None
    check_is_whole(file)
    return Picture(file, style=BARE_FILE)


def _named_file(path: str) -> bytes | None:
    if os.path.isfile(path):
        with open(path, "rb") as stream:
            start = stream.read(_SIGNATURE_BYTES)
            if file_type(start):
                return start + stream.read()
    if is_image(path):
        raise DataError(f"{path} is no image on this machine; put the image's file under 'bytes'")
    return None
