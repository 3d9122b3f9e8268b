"""Finds a sample's boxes and points, with their classes and colours."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from anyrec.display.colours import DISTINCT, Colour, colour_of
from anyrec.display.labels import class_name, holds_labels
from anyrec.imaging.moving import corners_of
from anyrec.roles import Boxes, Points
from anyrec.schema import Array, Field

POINT_RADIUS = 0.005  # as a share of the image's longer side


class Box(NamedTuple):
    """A bounding box, or the small square around a point."""

    corners: list[float]  # left, top, right and bottom, as shares of the image's size
    name: str = ""
    colour: Colour = DISTINCT[0]


def boxes_of(sample: Mapping[str, Any], schema: Mapping[str, Field], size: tuple[int, int]) -> list[Box]:
    """Return the sample's boxes and visible points for an image of this width and height."""
    found: list[Box] = []
    for name, field in schema.items():
        with suppress(KeyError, IndexError, TypeError, ValueError):  # its own card shows what it holds
            if isinstance(field.role, Boxes):
                corners, _ = corners_of(name, sample[name], field.role, size[::-1])
                shares = np.sort(np.nan_to_num(corners / size).clip(0, 1), axis=1)
                found += _named(shares.reshape(-1, 4).tolist(), sample, schema)
            if isinstance(field.role, Points):
                found += map(Box, _squares(np.array(sample[name], float), field.role, size))
    return found


def _squares(points: Array, role: Points, size: tuple[int, int]) -> Any:
    points = points.reshape(-1, points.shape[-1])
    centres = points[np.isfinite(points).all(axis=1) & (points[:, 2:] > 0).all(axis=1), :2]
    if not role.relative:
        centres /= size
    radius = POINT_RADIUS * max(size) / np.array(size)
    return np.hstack([centres - radius, centres + radius]).clip(0, 1).tolist()


def _named(corners: list[list[float]], sample: Mapping[str, Any], schema: Mapping[str, Field]) -> list[Box]:
    """Name the boxes by a label that has an item for each. The label of the whole sample is no box's."""
    for name in sorted(schema, key=lambda name: holds_labels(schema[name])):
        labels = sample.get(name)
        if schema[name].role == "label" and isinstance(labels, list | np.ndarray) and np.size(labels) == len(corners):
            items = np.ravel(labels).tolist()
            names = [class_name(label, schema[name].classes) for label in items]
            return list(map(Box, corners, names, map(_colour, items)))
    return list(map(Box, corners))


def _colour(label: Any) -> Colour:
    text = class_name(label, None)
    if text.isdecimal():
        return colour_of(int(text))
    return colour_of(crc32(ascii(text).encode()))
