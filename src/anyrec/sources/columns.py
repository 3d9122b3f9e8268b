"""Picks from columns and joins them, be they arrays or lists."""

from collections.abc import Sequence

import numpy as np

from anyrec.imaging.stacking import common_dtype
from anyrec.schema import UNDECODED, Array, Column


def joined(parts: Sequence[Column]) -> Column:
    """Put columns end to end. Values that no single type holds exactly become a list."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
        dtype = common_dtype(arrays)
        if dtype is not None:
            return np.concatenate(arrays, dtype=dtype, casting="unsafe")
    return [value for part in parts for value in part]


def picked(column: Column, index: Array) -> Column:
    """Return the values at these places."""
    if isinstance(column, np.ndarray):
        return column[index]
    return [column[at] for at in index.tolist()]


def has_images(column: Column) -> bool:
    """Tell whether the column holds images that are not decoded yet."""
    return isinstance(column, list) and not UNDECODED.isdisjoint(map(type, column))
