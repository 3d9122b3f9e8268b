"""Limits how large and how deep one value may be. All limits lie far above what real datasets need."""

from gc import get_referents
from operator import length_hint

import numpy as np

from anyrec.errors import DataError

MAX_PIXELS = 1 << 27
MAX_SOUND_LENGTH = 1 << 32  # samples that a file may state
MAX_SOUND_VALUES = 1 << 29  # that are decoded at once
MAX_FRAMES = 1 << 22
MAX_CLIP_BYTES = 2 << 30
MAX_INFLATED = 256 << 20
MAX_DEPTH = 100
SHALLOW = 8
UNCOUNTED_ITEMS = 1 << 22  # so many may be listed without counting them first
UNCOUNTED_BYTES = MAX_INFLATED // SHALLOW  # likewise, at each level


class Budget:
    """Stops a small record from growing into a huge value by repeating its parts."""

    def __init__(self, record_size: int) -> None:
        self._bytes = MAX_INFLATED + 16 * record_size
        self._items = 200_000 + 4 * record_size

    def spend(self, *, size: int = 0, items: int = 0) -> None:
        """Count bytes and items that are about to be made, and raise a DataError once either is past the limit."""
        self._bytes -= size
        self._items -= items
        if self._bytes < 0 or self._items < 0:
            raise DataError("the value grows past the limit for a record of its size")


def check_depth(depth: int) -> None:
    """Raise a DataError for a value that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise DataError(f"the value is nested past the limit of {MAX_DEPTH} levels, or contains itself")


def check_pixels(height: int, width: int) -> None:
    """Raise a DataError for an image that is too large to decode."""
    if height * width > MAX_PIXELS:
        raise DataError(f"the image claims {width}x{height} pixels, past the limit of {MAX_PIXELS:,}")


def is_small_tree(value: object, most: int, long_bytes: int = 0) -> bool:
    """Tell whether a value is shallow, and has not grown past its record's size by repeating its parts.

    `long_bytes` is the size of the record's long texts and arrays, if it can refer to one many times.
    """
    level = [value]
    for _ in range(SHALLOW):
        if len(level) * most > UNCOUNTED_ITEMS and sum(map(length_hint, level)) > most:
            return False
        if len(level) * long_bytes > UNCOUNTED_BYTES and _unlisted_bytes(level) > UNCOUNTED_BYTES + most:
            return False
        level = get_referents(*level)
        if not level:
            return True
        if len(level) > most:
            return False
    return False


def _unlisted_bytes(level: list[object]) -> int:
    """Count what lengths miss: an array's is that of its first axis, and `get_referents` leaves out keys of text."""
    in_arrays = sum([item.nbytes for item in level if type(item) is np.ndarray])
    return in_arrays + sum([length_hint(key) for item in level if type(item) is dict for key in item])
