"""Makes captioned thumbnails of samples, and a contact sheet of those."""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from anyrec.display.drawing import data_url, fitted, thumbnail
from anyrec.display.labels import class_name, main_label, named_schema, single_label
from anyrec.display.text import escaped, shown, summary
from anyrec.errors import DataError, RefusedError
from anyrec.keys import printable
from anyrec.schema import Array, Field, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.sources.decoding import to_samples
from anyrec.sources.scan import each_or_error, in_steps, window_size
from anyrec.threads import Pool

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
    """Return the sample at each position, or the error that it gives."""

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
    name, field = main_label(schema)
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
