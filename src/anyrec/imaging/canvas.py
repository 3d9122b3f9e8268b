"""Takes an image through the ops' steps, which it gathers into one crop and one antialiased resize."""

import math
import threading
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.images import owned, pixels_of
from anyrec.errors import UsageError
from anyrec.imaging.jpeg import PlainJpeg, plain_jpeg
from anyrec.ops import Colour, CropResize, PaddingMode
from anyrec.schema import Array, Lazy, Picture, Region

_CYKOOZ_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_CYKOOZ_TYPES = {np.dtype(np.uint8): "U8", np.dtype(np.uint16): "U16", np.dtype(np.float32): "F32"}
_this_thread = threading.local()

SHRINKS = (8, 4, 2)  # by which libjpeg can decode smaller
OVERSAMPLING = 2  # a smaller decode must leave this many times the wanted resolution

# Left, top, width and height in fractions of pixels. The pixels around such a part still bear on its edge.
Part = tuple[float, float, float, float]


def resize(image: Array, height: int, width: int, interpolation: str, part: Part | None = None) -> Array:
    """Return the image, or a part of it, in a new size. Alpha is one more channel. The result may be read-only."""
    if image.dtype not in _CYKOOZ_TYPES:
        if image.dtype.kind == "c":
            raise UsageError("complex arrays cannot be resized; use a callable")
        return _converted(resize(image.astype(np.float32), height, width, interpolation, part), image.dtype)
    if _has_cykooz():
        return _resize_with_cykooz(image, height, width, interpolation, part)
    return _resize_with_pillow(image, height, width, interpolation, part)


def _nearest_pixels(old: int, new: int) -> Array:
    """Return for each pixel along a side of `new` pixels the one of `old` in which its centre lies."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _converted(floats: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return floats.astype(dtype)
    if dtype.kind == "b":
        return np.asarray(floats > 0.5)
    limits = np.iinfo(dtype)  # bicubic and Lanczos overshoot at edges
    return np.asarray(floats.astype(np.float64).round().clip(limits.min, limits.max), dtype)


@cache
def _has_cykooz() -> bool:
    """It is three times as fast as Pillow, but has no wheel for some platforms, and does not load on all others."""
    try:
        import_module("cykooz_resizer")
    except ImportError:
        return False
    return True


def _resize_with_cykooz(image: Array, height: int, width: int, interpolation: str, part: Part | None) -> Array:
    import cykooz_resizer as cykooz

    pixel_type = _pixel_type(image.dtype, image.shape[2:])
    source = cykooz.ImageData(image.shape[1], image.shape[0], pixel_type, image.tobytes())
    target = cykooz.ImageData(width, height, pixel_type)
    if not hasattr(_this_thread, "resizer"):
        _this_thread.resizer = cykooz.Resizer()  # which keeps its buffers
    _this_thread.resizer.resize(source, target, _options(interpolation, part))
    return np.frombuffer(target.get_buffer(), image.dtype).reshape(height, width, *image.shape[2:])


@cache
def _pixel_type(dtype: np.dtype[Any], channels: tuple[int, ...]) -> Any:
    from cykooz_resizer import PixelType

    if channels in ((), (1,)):
        return PixelType[_CYKOOZ_TYPES[dtype]]
    return PixelType[f"{_CYKOOZ_TYPES[dtype]}x{channels[0]}"]


@lru_cache(maxsize=64)
def _options(interpolation: str, part: Part | None) -> Any:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions

    algorithm = ResizeAlg.convolution(FilterType[_CYKOOZ_FILTERS[interpolation]])
    return ResizeOptions(algorithm, use_alpha=False, crop_box=part and CropBox(*part))


def _resize_with_pillow(image: Array, height: int, width: int, interpolation: str, part: Part | None) -> Array:
    from PIL import Image

    box = part and (*part[:2], part[0] + part[2], part[1] + part[3])

    def resized(pixels: Array) -> Array:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling[interpolation.upper()], box))

    if image.dtype == np.uint8 and image.shape[2:] in ((), (3,)):
        return resized(image)
    planes = np.moveaxis(np.atleast_3d(image), 2, 0).astype(np.float32)
    floats = np.stack([resized(plane) for plane in planes], axis=2)
    return _converted(floats, image.dtype).reshape(height, width, *image.shape[2:])


class Box(NamedTuple):
    """Whole pixels of an image."""

    top: int
    left: int
    height: int
    width: int

    def lies_in(self, height: int, width: int) -> bool:
        """Tell whether an image of this size has all of the box."""
        return 0 <= self.top <= height - self.height and 0 <= self.left <= width - self.width

    def of(self, image: Array) -> Array:
        """Return a view of the box, which lies in the image."""
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


class Canvas(Lazy):
    """An image with the steps that are still to be taken, so that no pixel is made only to be dropped.

    Those are always: cut `_box` from the source, resize it to `_size`, cut `_window` from that, and flip. A step that
    does not fit this order has the earlier ones taken first.
    """

    is_mask = False  # whether its values must never be blended

    def __init__(self, image: Picture | Array | Region) -> None:
        self._image = image
        if isinstance(image, Picture):
            self._start(plain_jpeg(image) or pixels_of(image))
        else:
            self._start(image)

    def _start(self, source: Any) -> None:
        """Begin with a `PlainJpeg`, or with anything that has a shape and gives its pixels for two slices."""
        self._source = source
        height, width = source.shape[:2]
        self._box = self._window = Box(0, 0, height, width)
        self._size = (height, width)
        self._interpolation: str | None = None
        self._fill: Colour = 0
        self._flip = False
        self._flip_vertically = False

    @property
    def size(self) -> tuple[int, int]:
        """The height and width after the steps so far."""
        return self._window[2:]

    def take(
        self, step: CropResize, interpolation: str = "bilinear", fill: Colour = 0, mode: PaddingMode = "constant"
    ) -> None:
        """Add a step."""
        if mode != "constant" and not Box(*step[:4]).lies_in(*self.size):
            rows = continued(self.size[0], step.top, step.height, mode)
            columns = continued(self.size[1], step.left, step.width, mode)
            self._start(self.pixels()[rows].take(columns, axis=1))
        elif step[:4] != (0, 0, *self.size):
            self._crop(Box(*step[:4]), fill)
        if step[4:6] != self.size:
            self._resize(step.new_height, step.new_width, interpolation)
        self._flip ^= step.flip
        self._flip_vertically ^= step.flip_vertically

    def _crop(self, box: Box, fill: Colour) -> None:
        if not box.lies_in(*self.size):
            if self._window != (0, 0, *self._size):  # what was cut away must not come back in place of the fill
                self._start(self.pixels())
            self._fill = fill
        window = self._window
        top = window.height - box.top - box.height if self._flip_vertically else box.top
        left = window.width - box.left - box.width if self._flip else box.left
        self._window = Box(window.top + top, window.left + left, box.height, box.width)

    def _resize(self, height: int, width: int, interpolation: str) -> None:
        if self._interpolation or self._flip or self._flip_vertically or not self._window.lies_in(*self._size):
            self._start(self.pixels())
        self._box = self._window
        self._size = (height, width)
        self._window = Box(0, 0, height, width)
        self._interpolation = interpolation

    def read(self) -> Array:
        return self.pixels()

    def pixels(self) -> Array:
        """Take the steps. The result may be a view of the source, or read-only."""
        window = self._window
        if window.lies_in(*self._size):
            image = self._visible(window)
        else:
            image = self._padded(window)
        if self._flip:
            image = image[:, ::-1]
        if self._flip_vertically:
            image = image[::-1]
        return image

    def _padded(self, window: Box) -> Array:
        top = max(window.top, 0)
        left = max(window.left, 0)
        bottom = min(window.top + window.height, self._size[0])
        right = min(window.left + window.width, self._size[1])
        is_empty = bottom <= top or right <= left
        # Even a window beside the image needs its type, and must report its damage.
        visible = self._visible(Box(0, 0, 1, 1) if is_empty else Box(top, left, bottom - top, right - left))
        image = self._blank(window.height, window.width, visible)
        if not is_empty:
            Box(top - window.top, left - window.left, *visible.shape[:2]).of(image)[...] = visible
        return image

    def _blank(self, height: int, width: int, like: Array) -> Array:
        image = np.empty((height, width, *like.shape[2:]), like.dtype)
        image[0] = fitting(self._fill, image)
        image[1:] = image[0]
        return image

    def _visible(self, window: Box) -> Array:
        """Return a window that lies in the resized image."""
        box = self._box
        if self._interpolation is None:
            image, _, is_bgr = self._decode(window.top + window.height)
            image = window.of(image)
        elif self._interpolation == "nearest":
            image, _, is_bgr = self._decode(box.top + box.height)
            rows = _nearest_pixels(box.height, self._size[0])[window.top :][: window.height]
            columns = _nearest_pixels(box.width, self._size[1])[window.left :][: window.width]
            image = box.of(image)[rows].take(columns, axis=1)
        else:
            image, shrink, is_bgr = self._decode(box.top + box.height, self._shrink())
            image = self._resampled(image, shrink, window, self._interpolation)
        if is_bgr:
            return image[:, :, ::-1]
        return image

    def _shrink(self) -> int:
        """Return by how much smaller a JPEG may be decoded."""
        spare = min(self._box.height / self._size[0], self._box.width / self._size[1]) / OVERSAMPLING
        return next((shrink for shrink in SHRINKS if shrink <= spare), 1)

    def _decode(self, rows: int, shrink: int = 1) -> tuple[Array, int, bool]:
        """Return at least the first rows of the source, by how much they are shrunk, and whether they are BGR."""
        source = self._source
        if not isinstance(source, PlainJpeg):
            return source, 1, False
        # Mirrored, BGR is just the row's bytes backwards, which is quick to copy.
        is_bgr = self._flip and source.colour_space == "RGB"
        image = source.decode(rows, shrink, bgr=is_bgr)
        if image is None:
            assert isinstance(self._image, Picture)
            return pixels_of(self._image), 1, False
        return image, shrink, is_bgr

    def _resampled(self, image: Array, shrink: int, window: Box, interpolation: str) -> Array:
        box = self._box
        height, width = self._size
        if shrink == 1 and window == (0, 0, height, width):
            return self._resized(box.of(image), height, width, interpolation)
        top, bottom, part_top, rows = _stretch(box.top, box.height, shrink, window.top, window.height, height)
        left, right, part_left, columns = _stretch(box.left, box.width, shrink, window.left, window.width, width)
        part = (part_left, part_top, columns, rows)
        return self._resized(image[top:bottom, left:right], *window[2:], interpolation, part)

    def _resized(self, image: Array, height: int, width: int, interpolation: str, part: Part | None = None) -> Array:
        if not image[0].flags.c_contiguous:
            image = owned(image)
        return resize(image, height, width, interpolation, part)


def continued(size: int, start: int, length: int, mode: PaddingMode) -> Array:
    """Return which pixels of a side stand in a run that may pass its ends."""
    before = max(0, -start)
    return np.pad(np.arange(size), (before, max(0, start + length - size)), mode)[start + before :][:length]


def fitting(fill: Colour, image: Array) -> Array:
    """Return a fill in the image's type."""
    given = np.asarray(fill)
    if given.dtype.kind in "biuf" and given.shape in ((), (1,), image.shape[2:]):
        with np.errstate(invalid="ignore"):
            typed = given.astype(image.dtype)
        if image.dtype.kind == "f" or np.array_equal(typed, np.trunc(given.astype(float))):
            return typed
    raise UsageError(f"fill={fill!r} does not fit an image of {image.dtype} {list(image.shape)}")


def _stretch(
    start: int, length: int, shrink: int, offset: int, wanted: int, size: int
) -> tuple[int, int, float, float]:
    """Follow one side of a box into a shrunk image, where `wanted` of its `size` resized pixels are, from `offset` on.

    Returns the first and the end of the pixels that the box touches, and the wanted part's start and length in them.
    """
    first = start // shrink
    end = math.ceil((start + length) / shrink)
    scale = length / shrink / size
    part_start = start / shrink - first + offset * scale
    part_length = min(wanted * scale, (end - first - part_start) * (1 - 1e-12))  # rounding must not pass the edge
    return first, end, part_start, part_length
