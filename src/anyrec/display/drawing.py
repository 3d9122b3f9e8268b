"""Draws values as images: photographs, heatmaps and thumbnails."""

import base64
import io
import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from anyrec.display.boxes import boxes_of
from anyrec.display.masks import Mask, mask_of, overlay
from anyrec.imaging.as_image import as_image
from anyrec.schema import Array, Field, kind_of

VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])  # at five stops
NOT_FINITE_COLOUR = (255, 0, 128)
MAX_HEATMAP_SIDE = 1024
MAX_LOSSLESS_SIDE = 96  # the browser enlarges such an image, which would show JPEG's artefacts
MAX_BOXES = 500
MAX_COLOUR_CHANNELS = 4
FEW_VALUES = 16  # too few for a heatmap


def photograph(pixels: Array) -> Image.Image:
    """Draw [H, W, C] of any depth."""
    if pixels.dtype != np.uint8:
        shares = np.nan_to_num(scaled(pixels, *_black_and_white(pixels)), posinf=1, neginf=0)
        pixels = (shares * 255).round().astype(np.uint8)
    if pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    image = Image.fromarray(pixels).convert("RGBA")
    background = Image.new("RGBA", image.size, "#888")
    return Image.alpha_composite(background, image).convert("RGB")


def _black_and_white(pixels: Array) -> tuple[float, float]:
    """Floats have two usual scales. All else is stretched, as most deep images use little of their range."""
    low, high = value_range(pixels)
    if pixels.dtype.kind == "f" and pixels.shape[2] == 3 and low >= 0:
        for white in (1, 255):
            if white / 8 < high <= white:
                return 0, white
    return low, high


def value_range(array: Array) -> tuple[float, float]:
    """Return the least and the greatest finite value, or zeros if there is none."""
    finite = array[np.isfinite(array)]
    if not finite.size:
        return 0.0, 0.0
    return float(finite.min()), float(finite.max())


def scaled(array: Array, low: float, high: float) -> Array:
    """Map `low` to 0 and `high` to 1."""
    with np.errstate(all="ignore"):
        return np.asarray((array.astype(float) - low) / (high - low or 1))


def channels_of(array: Array) -> Array:
    """Return any array as [C, H, W] of real numbers. Of three axes, the shorter end counts the channels."""
    if array.dtype.kind == "c":
        array = np.abs(array)
    array = np.squeeze(array)
    if array.ndim == 3 and array.shape[2] < min(array.shape[0], max(array.shape[1], MAX_COLOUR_CHANNELS + 1)):
        array = np.moveaxis(array, 2, 0)
    height, width = np.atleast_2d(array).shape[-2:]
    return array.reshape(-1, height, width)


def heatmap(plane: Array, low: float, high: float) -> Image.Image:
    """Draw [H, W] in false colours from `low` to `high`. Of a large plane, only every nth value is drawn."""
    row_step, column_step = (math.ceil(side / MAX_HEATMAP_SIDE) for side in plane.shape)
    plane = plane[::row_step, ::column_step]
    shares = np.nan_to_num(scaled(plane, low, high))
    stops = np.linspace(0, 1, len(VIRIDIS))
    channels = [np.interp(shares, stops, channel) for channel in VIRIDIS.T]
    pixels = np.stack(channels, axis=2).round().astype(np.uint8)
    pixels[~np.isfinite(plane)] = NOT_FINITE_COLOUR
    return Image.fromarray(pixels)


def pixels_of(value: Any, field: Field | None) -> Array | None:
    """Return an image or a mask as [H, W, C], and None for any other value."""
    if field and field.mask:
        field = Field("picture")
    if field and field.role == "image" and kind_of(value) == "array" and value.ndim == 3 and value.size:
        for pixels in (value, np.moveaxis(value, 0, 2)):
            if pixels.shape[2] == 3 and pixels.dtype.kind != "c":
                return np.asarray(pixels)
    return as_image(value, field)


def masks_of(sample: Mapping[str, Any], schema: Mapping[str, Field]) -> dict[str, Mask]:
    """Return the sample's masks, by field."""
    found = {name: mask_of(schema.get(name), value) for name, value in sample.items()}
    return {name: mask for name, mask in found.items() if mask}


def main_image(sample: Mapping[str, Any], schema: Mapping[str, Field], masks: Container[str]) -> dict[str, Image.Image]:
    """Draw the image with the most channels, as a photograph has beside its depth, under its name."""
    found = {name: pixels_of(value, schema.get(name)) for name, value in sample.items() if name not in masks}
    images = {name: pixels for name, pixels in found.items() if pixels is not None}
    ranked = sorted(images, key=lambda name: -images[name].shape[2])
    return {name: photograph(images[name]) for name in ranked[:1]}


def thumbnail(sample: Mapping[str, Any], schema: Mapping[str, Field], side: int) -> Image.Image | None:
    """Draw the image with its mask and boxes, or else the largest array. Return None if there is nothing to draw."""
    masks = masks_of(sample, schema)
    image = next(iter(main_image(sample, schema, masks).values()), None)
    if masks:
        image = overlay(next(iter(masks.values())), image)
    if image is None:
        image = _largest_heatmap(sample)
    if image is None:
        return None
    boxes = boxes_of(sample, schema, image.size)
    if boxes:
        image = fitted(image, side)  # or the outlines would hide a small image
    image.thumbnail((side, side))
    for box in boxes[:MAX_BOXES]:
        corners = np.multiply(box.corners, np.tile(image.size, 2)).tolist()
        ImageDraw.Draw(image).rectangle(corners, outline=box.colour, width=2)
    return image


def _largest_heatmap(sample: Mapping[str, Any]) -> Image.Image | None:
    """A vector, such as an embedding, would be a hairline, so the sample's texts are shown instead."""
    arrays = [value for value in sample.values() if kind_of(value) == "array" and value.size > FEW_VALUES]
    planes = [array for array in arrays if array.squeeze().ndim > 1]
    if not planes:
        return None
    plane = channels_of(max(planes, key=np.size))[0]
    return heatmap(plane, *value_range(plane))


def fitted(image: Image.Image, side: int) -> Image.Image:
    """Resize the longer side to `side`. Enlarging does not smooth, so that what is seen is what is stored."""
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    if scale > 1:
        return image.resize(size, Image.Resampling.NEAREST)
    return image.resize(size, Image.Resampling.BILINEAR)


def data_url(image: Image.Image, *, exact: bool = False) -> str:
    """Return a `data:` URL of the image, which is lossless if it is small or `exact` is set."""
    kind = "jpeg"
    if exact or max(image.size) <= MAX_LOSSLESS_SIDE:
        kind = "png"
    stream = io.BytesIO()
    image.save(stream, kind, quality=88, subsampling=0, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
