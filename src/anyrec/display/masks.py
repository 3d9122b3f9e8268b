"""Draws masks of class ids or of colours, and finds where their regions' names go."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anyrec.display.colours import BLACK, Colour, as_css, colour_of
from anyrec.display.labels import class_name
from anyrec.schema import Array, Field, kind_of

OPACITY = 0.55
SAME_SHAPE = 0.02  # the share by which two aspect ratios may differ
SEARCHED_SIDE = 256  # regions are found at about this size
MIN_REGION = 0.004  # of the mask; only a class's largest region is named if it is smaller
MAX_NAMED_REGIONS = 8  # of one class


class Mask(NamedTuple):
    """A mask's classes, and each pixel's index into them."""

    indices: Array
    ids: list[int]  # 0 is the background. A colour is its 24 bits
    colours: list[Colour]
    has_own_colours: bool

    def name(self, index: int, classes: Sequence[str] | None) -> str:
        """Return the name of the class at an index."""
        if self.has_own_colours:
            return as_css(self.colours[index])
        return class_name(self.ids[index], classes)


def mask_of(field: Field | None, value: Any) -> Mask | None:
    """Return a field's value as a mask, if it is one."""
    if kind_of(value) != "array" or not value.size or not field or field.role not in ("mask", "instances"):
        return None
    if field.role == "instances" and value.ndim == 3:
        value = (value.argmax(axis=0) + 1) * value.any(axis=0)
    if value.ndim == 3 and len(value) == 1:
        value = value[0]
    pixels = np.atleast_3d(value)
    if pixels.ndim > 3 or pixels.dtype.kind == "c":
        return None
    if pixels.dtype.kind == "f" and not (np.isfinite(pixels).all() and (pixels % 1 == 0).all()):
        return None
    pixels = pixels[:, :, :3] if pixels.shape[2] == 4 else pixels
    is_coloured = pixels.dtype == np.uint8 and pixels.shape[2] == 3 and bool((pixels != pixels[:, :, :1]).any())
    if not is_coloured and (pixels.shape[2] not in (1, 3) or (pixels != pixels[:, :, :1]).any()):
        return None
    plane = pixels @ np.array([1 << 16, 1 << 8, 1]) if is_coloured else pixels[:, :, 0]
    found, indices = np.unique(plane, return_inverse=True)
    ids = list(map(int, found.tolist()))
    if is_coloured:
        colours = {number: (number >> 16, number >> 8 & 255, number & 255) for number in ids}
    else:
        colours = {number: colour_of(number) for number in ids if number}
    return Mask(indices.reshape(plane.shape), ids, [colours.get(number, BLACK) for number in ids], is_coloured)


def overlay(mask: Mask, under: Image.Image | None) -> Image.Image:
    """Colour a mask, over the image if that has the same shape. The background leaves the image as it is."""
    colours = Image.fromarray(np.array(mask.colours, np.uint8)[mask.indices])
    if under is None or not math.isclose(
        under.width * colours.height, under.height * colours.width, rel_tol=SAME_SHAPE
    ):
        return colours
    opacities = np.array([255 * OPACITY if number else 0 for number in mask.ids]).astype(np.uint8)
    colours.putalpha(Image.fromarray(opacities[mask.indices]))
    over = colours.resize(under.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(under.convert("RGBA"), over).convert("RGB")


def centres(mask: Mask, index: int) -> Iterator[tuple[float, float]]:
    """Yield the innermost point of each large region of a class, as shares of the width and the height."""
    from scipy import ndimage

    step = math.ceil(max(mask.indices.shape) / SEARCHED_SIDE)
    inside = mask.indices[::step, ::step] == index
    if not inside.any():  # it lies between the steps
        step = 1
        inside = mask.indices == index
    regions, _ = ndimage.label(inside)
    areas = np.bincount(regions.ravel())[1:]
    depths = ndimage.distance_transform_cdt(np.pad(inside, 1))[1:-1, 1:-1]
    height, width = mask.indices.shape
    for rank, region in enumerate(np.argsort(-areas)[:MAX_NAMED_REGIONS]):
        if rank and areas[region] < MIN_REGION * inside.size:
            return
        own = np.where(regions == region + 1, depths, 0)
        deepest = np.argwhere(own == own.max())
        row, column = deepest[np.abs(deepest - deepest.mean(axis=0)).sum(axis=1).argmin()].tolist()
        yield (column * step + 0.5) / width, (row * step + 0.5) / height
