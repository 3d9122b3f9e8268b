"""Tells by shape and type what a value without a role could be: an image, or geometry."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from anyrec.codecs.images import MAX_CHANNELS, describe
from anyrec.codecs.recordings import recording_type
from anyrec.errors import DataError, UsageError
from anyrec.layouts.names import TARGET_FIELDS
from anyrec.roles import STACKS, Role
from anyrec.schema import Array, Field, Picture, Region

SMALLEST_SIDE = 8

Size = tuple[int, ...]  # height and width

WIDEST_ROW = 8  # of points or boxes: the four corners of a turned one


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


def array_of(value: Any) -> Array:
    """Convert a value to an array. One that holds no numbers gives an empty array of objects."""
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return array
    return np.empty(0, object)


def has_pixels(value: Any) -> bool:
    """Tell whether a value is a picture, or an array of [H, W] or [H, W, C]."""
    if not isinstance(value, np.ndarray | Region):
        return isinstance(value, Picture)
    return value.dtype.kind in "biufc" and value.ndim in (2, 3) and (*value.shape, 1)[2] <= MAX_CHANNELS


def pixel_role(value: Any) -> Role | None:
    """Return how ops take a value without a role. Planes of whole numbers may be class ids, and are never blended."""
    if not has_pixels(value):
        return None
    if isinstance(value, Picture):
        return "image"
    height, width, channels = np.atleast_3d(value).shape
    if value.dtype == np.uint8 and channels == 3:
        return "image"
    if min(height, width) < SMALLEST_SIDE or (value.dtype.kind == "f" and channels == 2):
        return None  # points or optical flow, whose values a flip would have to change
    if value.dtype.kind in "biu" and channels < 3:
        return "mask"
    return "image"


def taken_as(name: str, role: Role | None, value: Any) -> Role:
    """Return whether the built-in ops take a value as an image or as a mask, or refuse it."""
    if role in STACKS:
        role = "image"
    if role not in ("image", "mask"):
        role = pixel_role(value)
    if role and has_pixels(value):
        return role
    if recording_type(value)[1]:
        raise UsageError(
            f"{name!r} holds files of {recording_type(value)[1]}. A sound takes Resample and RandomSpan; "
            f"a video takes the image ops together with Frames, or after ds.with_roles(**{{{name!r}: 'video'}})"
        )
    found = f"of type {type(value).__name__}"
    if isinstance(value, np.ndarray):
        found = f"{value.dtype} {list(value.shape)}"
    raise UsageError(
        f"the built-in ops take an image or a mask, [H, W] or [H, W, C] with up to {MAX_CHANNELS} channels, but "
        f"{name!r} is {found}. Use a callable fn(value, rng), or say what it is, as in {role_call(name, value)}. "
        "A 'volume' is [D, H, W] or [C, H, W]; patches(size, axes=...) cuts along any axes"
    )


def role_call(name: str, value: Any) -> str:
    """Return the call that gives a field the role that its shape suggests."""
    array = array_of(value)
    role = "'fixed'"
    if array.shape[-1:] == (4,) and array.ndim <= 2:
        role = "anyrec.roles.Boxes('xyxy')"
    elif pixel_role(array) and (array.ndim == 2 or array.dtype.kind != "f"):
        role = repr(pixel_role(array))
    elif array.ndim in (2, 3) and array.shape[-1] in (2, 3):
        role = "anyrec.roles.Points()"
    elif array.ndim == 3 and array.dtype.kind in "biu":
        role = "'instances'"
    elif array.ndim == 4 and array.shape[-1] == 3:
        role = "'video'"
    elif array.ndim in (3, 4) and min(array.shape[1:3]) >= SMALLEST_SIDE:
        role = "'volume'"
    if name.isidentifier():
        return f"ds.with_roles({name}={role})"
    return f"ds.with_roles(**{{{name!r}: {role}}})"


def size_of(value: Any) -> Size:
    """Return the height and width of a picture, or of an array with its channels last, or else first."""
    if isinstance(value, Picture):
        return tuple(describe(value)[:2])
    if has_pixels(value):
        return tuple(value.shape[:2])
    return array_of(value).shape[-2:]


def sizes_of(sample: Mapping[str, Any]) -> list[Size]:
    """Return the sizes of all that looks like an image in a sample."""
    sizes = []
    for value in sample.values():
        with suppress(DataError):  # which is reported when the sample is loaded
            if pixel_role(value):
                sizes.append(size_of(value))
    return sizes


def are_alike(one: Size, two: Size) -> bool:
    """Tell whether two sizes have the same proportions, but for a pixel of rounding."""
    return abs(one[0] * two[1] - one[1] * two[0]) <= max(*one, *two)


def could_be_geometry(name: str, value: Any, sizes: Sequence[Size]) -> bool:
    """Tell whether a value could be boxes, points or a map of an image of these sizes, also inside dicts and lists."""
    if isinstance(value, Mapping):
        is_run_length_mask = "counts" in value and "size" in value  # as COCO has them
        return is_run_length_mask or any(could_be_geometry(key, item, sizes) for key, item in value.items())
    array = array_of(value)
    if isinstance(value, list | tuple) and array.dtype == object:
        # Dicts, or polygons of different lengths, each of which is one row.
        rows = [item for item in value if isinstance(item, Mapping | list | tuple | np.ndarray)]
        return any(could_be_geometry(name, _as_row(item), sizes) for item in rows)
    if name in TARGET_FIELDS and array.size and array.ndim:
        return True
    if array.ndim < 2:
        return False
    if array.dtype.kind in "iuf" and 2 <= array.shape[-1] <= WIDEST_ROW:
        return True
    planes = [plane for plane in pairwise(array.shape) if min(plane) >= SMALLEST_SIDE]
    if planes and array.dtype.kind in "biu":
        return True
    return any(are_alike(plane, size) for plane in planes for size in sizes)


def _as_row(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_row(item) for key, item in value.items()}
    array = array_of(value)
    if array.ndim == 1 and array.size and array.size % 2 == 0:
        return array.reshape(-1, 2)
    return value


def as_corners(boxes: Array, given: str) -> Array:
    """Return boxes of the given format as [N, 2, 2], their two corners."""
    corners = boxes.reshape(-1, 2, 2).astype(np.float64)
    if given == "cxcywh":
        corners[:, 0] -= corners[:, 1] / 2
    if given != "xyxy":
        corners[:, 1] += corners[:, 0]
    return corners
