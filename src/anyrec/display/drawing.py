"""Pictures of values: photographs, masks, boxes and heatmaps."""

import base64
import colorsys
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from anyrec.imaging.looks import as_picture
from anyrec.schema import Array, Field, kind_of

SCALE = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])  # viridis, at five stops
NOT_FINITE = (255, 0, 128)
OVERLAY_OPACITY = 0.55
LARGEST_HEATMAP = 1024
SMALL = 96  # up to this side a picture is sent as it is, and the browser enlarges its pixels

Colour = tuple[int, int, int]


def photograph(pixels: Array) -> Image.Image:
    """[H, W, C] of any depth. More than 8 bits are stretched, as most such pictures use little of their range."""
    if pixels.dtype != np.uint8:
        pixels = (np.nan_to_num(scaled(pixels, *value_range(pixels)), posinf=1, neginf=0) * 255).round().astype("u1")
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "#888"), image).convert("RGB")


def colour_of(number: int) -> Colour:
    """Steps of the golden ratio keep neighbouring ids far apart in hue."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 0.95))
    return (red, green, blue) if number else (0, 0, 0)


def overlay(mask: Array, under: Image.Image | None) -> Image.Image:
    """Class 0 leaves the picture as it is."""
    ids, places = np.unique(mask, return_inverse=True)
    colours = Image.fromarray(np.array([colour_of(int(n)) for n in ids], np.uint8)[places.reshape(mask.shape)])
    if under is None or under.size != colours.size:
        return colours
    return Image.composite(colours, under, Image.fromarray(((mask != 0) * 255 * OVERLAY_OPACITY).astype(np.uint8)))


def boxes_of(sample: Mapping[str, Any], size: tuple[int, int]) -> list[tuple[list[float], int]]:
    """Each box's corners as shares of the picture, with its class."""
    boxes = sample.get("boxes")
    if not (isinstance(boxes, np.ndarray) and boxes.dtype.kind in "iuf" and boxes.shape[1:] == (4,)):
        return []
    classes = np.ravel(sample.get("classes", []))
    has_classes = len(classes) == len(boxes) and classes.dtype.kind in "iu"
    corners = np.nan_to_num(boxes / (1 if boxes.max(initial=0) <= 2 else np.tile(size, 2))).clip(0, 1)
    corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    return list(zip(corners.tolist(), classes.tolist() if has_classes else [0] * len(boxes), strict=True))[:500]


def value_range(array: Array) -> tuple[float, float]:
    finite = array[np.isfinite(array)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def scaled(array: Array, low: float, high: float) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((array.astype(float) - low) / (high - low or 1))


def channels_of(array: Array) -> Array:
    """[C, H, W] of real numbers. Of three axes, the shorter end counts the channels."""
    array = np.squeeze(np.abs(array) if array.dtype.kind == "c" else array)
    if array.ndim == 3 and array.shape[2] < array.shape[0] and array.shape[2] <= 4:
        array = np.moveaxis(array, 2, 0)
    return array.reshape(-1, *np.atleast_2d(array).shape[-2:])


def heatmap(plane: Array, low: float, high: float) -> Image.Image:
    rows, columns = (-(-side // LARGEST_HEATMAP) for side in plane.shape)
    plane = plane[::rows, ::columns]
    stops, shares = np.linspace(0, 1, len(SCALE)), np.nan_to_num(scaled(plane, low, high))
    pixels = np.stack([np.interp(shares, stops, channel) for channel in SCALE.T], axis=2).round().astype(np.uint8)
    pixels[~np.isfinite(plane)] = NOT_FINITE
    return Image.fromarray(pixels)


def is_mask(value: Any, field: Field | None) -> bool:
    return bool(field and field.mask) and kind_of(value) == "array" and value.ndim == 2 and value.dtype.kind in "biu"


def first_photograph(sample: Mapping[str, Any], schema: Mapping[str, Field]) -> Image.Image | None:
    for name in sorted(sample, key=lambda name: name != "image"):
        if (pixels := as_picture(sample[name], schema.get(name))) is not None:
            return photograph(pixels)
    return None


def thumbnail(sample: Mapping[str, Any], schema: Mapping[str, Field], side: int) -> Image.Image | None:
    """The picture with its mask and boxes, or else the largest array. None where there is nothing to draw."""
    image = first_photograph(sample, schema)
    if masks := [value for name, value in sample.items() if is_mask(value, schema.get(name))]:
        image = overlay(masks[0], image)
    if image is None:
        arrays = [value for value in sample.values() if kind_of(value) == "array" and value.size > 16]
        if not arrays:
            return None
        plane = channels_of(max(arrays, key=np.size))[0]
        image = heatmap(plane, *value_range(plane))
    if boxes := boxes_of(sample, image.size):
        image = fitted(image, side)
    image.thumbnail((side, side))
    for corners, number in boxes:
        ImageDraw.Draw(image).rectangle(np.multiply(corners, image.size * 2).tolist(), None, colour_of(number + 1), 2)
    return image


def fitted(image: Image.Image, side: int) -> Image.Image:
    """Enlarged without smoothing, so that what is seen is what is stored."""
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def data_url(image: Image.Image, *, exact: bool = False) -> str:
    stream, kind = io.BytesIO(), "png" if exact or max(image.size) <= SMALL else "jpeg"
    image.save(stream, kind, quality=88, subsampling=0, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
