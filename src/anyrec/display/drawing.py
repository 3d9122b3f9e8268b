"""Draws values as images: photographs, heatmaps, captioned thumbnails and contact sheets."""

import base64
import io
import math
from collections.abc import Container, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from anyrec.display.labels import (
    Mask,
    boxes_of,
    class_name,
    counted_label,
    mask_of,
    named_schema,
    overlay,
    single_label,
)
from anyrec.display.text import escaped, shown, summary
from anyrec.errors import DataError, RefusedError
from anyrec.imaging.shapes import as_image
from anyrec.keys import printable
from anyrec.schema import Array, Field, evenly_spaced, kind_of
from anyrec.sources.base import Fields, Source, each_or_error, in_steps, to_samples, window_size
from anyrec.sources.views import undecoded
from anyrec.threads import Pool

VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])  # at five stops
NOT_FINITE_COLOUR = (255, 0, 128)
MAX_HEATMAP_SIDE = 1024
MAX_LOSSLESS_SIDE = 96  # the browser enlarges such an image, which would show JPEG's artefacts
MAX_BOXES = 500
MAX_COLOUR_CHANNELS = 4
FEW_VALUES = 16  # too few for a heatmap

READ_BYTES = 64 << 20  # of samples at once
MAX_KEY_LENGTH = 4096
MAX_FIELDS = 8  # listed in place of an image
DAMAGED_TEXT = "Cannot be read.\n`anyrec verify`\nsays why."  # the error itself is too long for a tile

# The contact sheet, in pixels.
FONT_SIZE = 11
LINE_HEIGHT = 15
CHARACTER_WIDTH = 6
CAPTION_HEIGHT = 32
MARGIN = 3
GAP = 6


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


class Thumbnail(NamedTuple):
    """One sample in a grid."""

    position: int
    key: str
    caption: str = ""
    image: Image.Image | None = None
    text: str = ""  # in place of an image
    is_damaged: bool = False

    @property
    def url(self) -> str | None:
        """The image as a `data:` URL."""
        if self.image is None:
            return None
        return data_url(self.image)


def read_samples(
    source: Source, positions: Array, pool: Pool, fields: Fields = None
) -> Sequence[Mapping[str, Any] | DataError]:
    """Return the sample at each position, or the error that it gives. Sound and video stay files."""
    source = undecoded(source)

    def read(part: Array) -> list[dict[str, Any]]:
        try:
            return to_samples(source, source.fetch(part, fields, pool), part, pool)
        except RefusedError as error:  # which here concerns one sample only
            raise DataError(str(error)) from None

    if not len(positions):
        return []
    return each_or_error(read, positions)


def key_text(source: Source, position: int) -> str:
    """Return a sample's key in one line, so that it can be copied."""
    return shown(escaped(printable(source.key(position))), MAX_KEY_LENGTH)


def tiles(source: Source, positions: Array, side: int) -> list[Thumbnail]:
    """Return a thumbnail of each of these samples, at most `side` pixels wide and high."""
    found = []
    schema = named_schema(source.schema)
    with Pool() as pool:
        for part in in_steps(positions, window_size(source.cost.sample_bytes, READ_BYTES)):
            samples = list(zip(part.tolist(), read_samples(source, part, pool), strict=True))
            found += pool.map(lambda item: _tile(source, schema, item[0], item[1], side), samples)
    return found


def _tile(
    source: Source, schema: Mapping[str, Field], position: int, sample: Mapping[str, Any] | DataError, side: int
) -> Thumbnail:
    key = key_text(source, position)
    if isinstance(sample, DataError):
        return Thumbnail(position, key, "damaged", text=DAMAGED_TEXT, is_damaged=True)
    lines = [f"{shown(name)}: {summary(value)}" for name, value in islice(sample.items(), MAX_FIELDS)]
    image = thumbnail(sample, schema, side)
    return Thumbnail(position, key, _caption(schema, sample), image, "\n".join(lines))


def _caption(schema: Mapping[str, Field], sample: Mapping[str, Any]) -> str:
    name, field = counted_label(schema)
    label = single_label(sample.get(name))
    if label is not None:
        return shown(class_name(label, field.classes))
    return shown(max((value for value in sample.values() if isinstance(value, str)), key=len, default=""))


def sheet(source: Source, count: int, columns: int, side: int) -> bytes:
    """Return a PNG of `count` samples from all over the dataset."""
    chosen = tiles(source, evenly_spaced(len(source), count), side)
    columns = max(1, min(columns, len(chosen)))
    rows = math.ceil(len(chosen) / columns)
    width = side + GAP
    height = side + CAPTION_HEIGHT + GAP
    page = Image.new("RGB", (GAP + columns * width, GAP + rows * height), "white")
    font = ImageFont.load_default(FONT_SIZE)
    for number, tile in enumerate(chosen):
        row, column = divmod(number, columns)
        page.paste(_captioned(tile, side, font), (GAP + column * width, GAP + row * height))
    stream = io.BytesIO()
    page.save(stream, "png")
    return stream.getvalue()


def _captioned(tile: Thumbnail, side: int, font: ImageFont.ImageFont | ImageFont.FreeTypeFont) -> Image.Image:
    background = "#f2f3f5"
    if tile.is_damaged:
        background = "#fbe9e7"
    canvas = Image.new("RGB", (side, side + CAPTION_HEIGHT), background)
    draw = ImageDraw.Draw(canvas)
    if tile.image:
        image = fitted(tile.image, side)
        canvas.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    else:
        lines = tile.text.splitlines()[: side // LINE_HEIGHT]
        draw.text((MARGIN, MARGIN), "\n".join(lines), "#444", font)
    end_of_key = tile.key[-math.ceil(side / CHARACTER_WIDTH) :]
    draw.text((MARGIN, side + 2), tile.caption.replace("\n", " "), "black", font)
    draw.text((MARGIN, side + CAPTION_HEIGHT // 2), end_of_key.replace("\n", " "), "#666", font)
    return canvas
