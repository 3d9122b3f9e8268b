"""Tells which decoded values are images, also where a file keeps them as plain arrays."""

from typing import Any

import numpy as np

from anyrec.codecs.pixel_copies import MAX_CHANNELS
from anyrec.schema import Array, Field

SMALLEST_SIDE = 8


def as_image(value: Any, field: Field | None) -> Array | None:
    """Return the value as [H, W, C], or None for a mask and for anything else."""
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or not value.size:
        return None
    if field and field.role in ("mask", "instances"):
        return None
    pixels = np.atleast_3d(value)
    if field and field.kind == "picture":
        return pixels
    if pixels.shape[2] > MAX_CHANNELS and len(pixels) in (1, 3):
        pixels = np.moveaxis(pixels, 0, 2)
    if value.dtype != np.uint8 or pixels.shape[2] > MAX_CHANNELS or min(pixels.shape[:2]) < SMALLEST_SIDE:
        return None
    return pixels
