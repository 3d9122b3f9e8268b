"""Tells which decoded values are pictures, also where a file keeps them as plain arrays."""

from typing import Any

import numpy as np

from anyrec.schema import Array, Field

SMALLEST_SIDE = 8


def as_picture(value: Any, field: Field | None) -> Array | None:
    """[H, W, C], or None for a mask and for anything else."""
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or not value.size or (field and field.mask):
        return None
    if field and field.kind == "picture":
        return np.atleast_3d(value)
    pixels = np.atleast_3d(value)
    if pixels.shape[2] > 4 and len(pixels) in (1, 3):
        pixels = np.moveaxis(pixels, 0, 2)
    return (
        pixels if value.dtype == np.uint8 and pixels.shape[2] <= 4 and min(pixels.shape[:2]) >= SMALLEST_SIDE else None
    )
