"""Finds a sample's labels, boxes, points and masks, and gives their classes names and colours."""

import colorsys
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from PIL import Image

from anyrec.imaging.moving import corners_of
from anyrec.layouts.names import MAIN_LABEL
from anyrec.roles import Boxes, Points
from anyrec.schema import Array, Field, kind_of

Rgb = tuple[int, int, int]

BLACK = (0, 0, 0)
GOLDEN_RATIO = 0.618034
DISTINCT = [
    (0, 200, 230),
    (225, 30, 45),
    (40, 170, 60),
    (255, 225, 20),
    (40, 80, 235),
    (255, 135, 20),
    (240, 60, 230),
    (130, 80, 30),
    (255, 195, 205),
    (100, 20, 150),
]

POINT_RADIUS = 0.005  # as a share of the image's longer side

OPACITY = 0.55
SAME_SHAPE = 0.02  # the share by which two aspect ratios may differ
SEARCHED_SIDE = 256  # regions are found at about this size
MIN_REGION = 0.004  # of the mask; only a class's largest region is named if it is smaller
MAX_NAMED_REGIONS = 8  # of one class


def colour_of(number: int) -> Rgb:
    """Return an id's colour, which is the same in every sample."""
    if 0 <= number < len(DISTINCT):
        return DISTINCT[number]
    saturation, value = ((0.45, 1), (1, 0.55), (0.4, 0.65))[number % 3]
    red, green, blue = colorsys.hsv_to_rgb(number * GOLDEN_RATIO % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def as_css(colour: Rgb) -> str:
    """Spell a colour as `#rrggbb`."""
    return "#" + bytes(colour).hex()


def named_schema(schema: Mapping[str, Field]) -> dict[str, Field]:
    """Return the schema with each field's class names as they are shown. Equal names get their numbers."""
    return {name: replace(field, classes=_told_apart(field.classes or ())) for name, field in schema.items()}


def _told_apart(classes: Sequence[str]) -> tuple[str, ...]:
    uses = Counter(classes)
    return tuple(name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(classes))


def counted_label(schema: Mapping[str, Field]) -> tuple[str, Field]:
    """Return the label that is counted and filtered by: `label`, or else the one with the most classes."""
    labels = [(name, field) for name, field in schema.items() if field.role == "label"]
    labels.sort(key=lambda item: (item[0] != MAIN_LABEL, not holds_labels(item[1]), -len(item[1].classes or ())))
    return next(iter(labels), ("", Field("object")))


def holds_labels(field: Field) -> bool:
    """Tell whether a field has one number or text for each sample, as an [N, 1] array has too."""
    return field.kind in ("number", "text") or (field.shape is not None and math.prod(field.shape) == 1)


def single_label(value: Any) -> Any:
    """Return a value's only number or text, or None if it is something else."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    if kind_of(value) in ("number", "text"):
        return value
    return None


def class_name(label: Any, classes: Sequence[str] | None) -> str:
    """Return the name of a label's class, or the label itself where it has none. MATLAB's labels are floats."""
    if isinstance(label, float | np.floating) and float(label).is_integer() and abs(float(label)) < 2**53:
        label = int(label)
    if classes and isinstance(label, int | np.integer) and 0 <= label < len(classes):
        return classes[int(label)]
    return str(label)


class Outline(NamedTuple):
    """A bounding box, or the small square around a point."""

    corners: list[float]  # left, top, right and bottom, as shares of the image's size
    name: str = ""
    colour: Rgb = DISTINCT[0]


def boxes_of(sample: Mapping[str, Any], schema: Mapping[str, Field], size: tuple[int, int]) -> list[Outline]:
    """Return the sample's boxes and visible points for an image of this width and height."""
    found: list[Outline] = []
    for name, field in schema.items():
        with suppress(KeyError, IndexError, TypeError, ValueError):  # its own card shows what it holds
            if isinstance(field.role, Boxes):
                corners, _ = corners_of(name, sample[name], field.role, size[::-1])
                shares = np.sort(np.nan_to_num(corners / size).clip(0, 1), axis=1)
                found += _named(shares.reshape(-1, 4).tolist(), sample, schema)
            if isinstance(field.role, Points):
                found += map(Outline, _squares(np.array(sample[name], float), field.role, size))
    return found


def _squares(points: Array, role: Points, size: tuple[int, int]) -> Any:
    points = points.reshape(-1, points.shape[-1])
    centres = points[np.isfinite(points).all(axis=1) & (points[:, 2:] > 0).all(axis=1), :2]
    if not role.relative:
        centres /= size
    radius = POINT_RADIUS * max(size) / np.array(size)
    return np.hstack([centres - radius, centres + radius]).clip(0, 1).tolist()


def _named(corners: list[list[float]], sample: Mapping[str, Any], schema: Mapping[str, Field]) -> list[Outline]:
    """Name the boxes by a label that has an item for each. The label of the whole sample is no box's."""
    for name in sorted(schema, key=lambda name: holds_labels(schema[name])):
        labels = sample.get(name)
        if schema[name].role == "label" and isinstance(labels, list | np.ndarray) and np.size(labels) == len(corners):
            items = np.ravel(labels).tolist()
            names = [class_name(label, schema[name].classes) for label in items]
            return list(map(Outline, corners, names, map(_colour, items)))
    return list(map(Outline, corners))


def _colour(label: Any) -> Rgb:
    text = class_name(label, None)
    if text.isdecimal():
        return colour_of(int(text))
    return colour_of(crc32(ascii(text).encode()))


class Mask(NamedTuple):
    """A mask's classes, and each pixel's index into them."""

    indices: Array
    ids: list[int]  # 0 is the background. A colour is its 24 bits
    colours: list[Rgb]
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
