"""Checks that the files packed as one sample lie on top of each other."""

import io
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from anyrec.codecs.image_files import ORIENTATION_TAG, file_type, orientation
from anyrec.codecs.images import describe
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.imaging.shapes import could_be_geometry
from anyrec.layouts.names import TARGET_FIELDS
from anyrec.schema import Picture

_ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".pfm", ".exr", ".flo")
YOLO_LINE = re.compile(r"\d+( [01]\.\d+){4}")
_UPRIGHT = 1
_LAST_UNTRANSPOSED = 4  # the orientations above swap height and width


def check_same_size(image: Picture, mask: Picture, name: str) -> None:
    """Refuse a mask whose size is not its image's."""
    one = describe(image)
    two = describe(mask)
    if one[:2] != two[:2]:
        raise DataError(
            f"its {name}: the size is {two.width}x{two.height}, but the image's is {one.width}x{one.height}"
        )


def check_same_turn(
    sample: Mapping[str, Any], main: str, paths: Mapping[str, str], masks: Collection[str], exif: bool | None
) -> None:
    """Refuse a companion file that EXIF does not turn as it turns the image, unless the shapes settle it."""
    if exif:
        return
    image = sample[main]
    turn = _turn(image)
    for name, path in paths.items():
        value = sample[name]
        if isinstance(value, Picture):
            other = _turn(value)
            if other == turn or _shapes_prove_fit(image, value, {turn, other}):
                continue
            raise _turn_error(name, turn, other, exif)
        if turn != _UPRIGHT and (name in masks or _holds_geometry(name, path, value)):
            raise _turn_error(name, turn, _UPRIGHT, exif)


def holds_places(name: str, text: str) -> bool:
    """Tell whether a text or a file could hold boxes or points: as Pascal VOC, as YOLO or in JSON."""
    if name in TARGET_FIELDS or "<bndbox>" in text or YOLO_LINE.match(text):
        return True
    with suppress(ValueError, RecursionError):
        return could_be_geometry(name, json.loads(text), [])
    return False


def _holds_geometry(name: str, path: str, data: bytes) -> bool:
    return path.lower().endswith(_ARRAY_SUFFIXES) or holds_places(name, data.decode(errors="replace"))


def _turn(image: Picture) -> int:
    """Return the orientation that reading applies."""
    data = image.data
    if not isinstance(data, bytes):
        return _UPRIGHT
    if file_type(data) == "tif":  # Pillow turns it, whatever the options
        from PIL import Image

        with wrap_parse_errors("the image's EXIF block"):
            return int(Image.open(io.BytesIO(data)).getexif().get(ORIENTATION_TAG, _UPRIGHT))
    if image.style.exif:
        return orientation(data)
    return _UPRIGHT


def _shapes_prove_fit(one: Picture, two: Picture, turns: set[int]) -> bool:
    """Tell whether one file is upright, and only the other's quarter turn makes both tall, or both wide."""
    if min(turns) != _UPRIGHT or max(turns) <= _LAST_UNTRANSPOSED:
        return False
    first = describe(one)
    second = describe(two)
    return (first.height - first.width) * (second.height - second.width) > 0


def _turn_error(name: str, turn: int, other: int, exif: bool | None) -> UsageError:
    as_stored = "--no-exif (exif=False) if it fits the pixels as they are stored"
    if exif is False:
        as_stored = "remove the TIFF's orientation tag, which is always applied"
    return UsageError(
        f"EXIF turns the image and its {name} differently (orientations {turn} and {other}). "
        f"Pass --exif if the {name} fits the image as viewers show it, or {as_stored}"
    )
