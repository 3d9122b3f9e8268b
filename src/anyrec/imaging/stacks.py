"""Takes the frames of a clip, or the slices of a volume, through the ops' steps together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyrec.errors import UsageError
from anyrec.imaging.canvas import Canvas, Part, continued, fitting
from anyrec.imaging.shapes import has_pixels, pixel_role
from anyrec.ops import Colour, PaddingMode
from anyrec.roles import Role
from anyrec.schema import Array, Region

FILLED = -1  # stands for a plane beyond the first or the last


def leading_axes(value: Any, layout: Role | None, role: Role | None) -> int:
    """Return how many axes stand before the height, in a field whose group has this layout. An image has none."""
    if layout is None or not isinstance(value, np.ndarray | Region) or value.ndim < 3:
        return 0
    if role != layout and has_pixels(value):
        return 0
    if layout == "volumes" and value.ndim == 4:
        return 2
    return 1


def is_stack_of_images(value: Any) -> bool:
    """Tell whether each row of a value without a role looks like an image."""
    return isinstance(value, np.ndarray) and value.ndim > 2 and len(value) > 0 and pixel_role(value[0]) is not None


def plane_of(name: str, value: Array | Region, leading: int) -> Array:
    """Return zeros in the shape and type of one plane, or refuse planes that are no images."""
    plane = np.broadcast_to(np.zeros((), value.dtype), value.shape[leading:])
    if not has_pixels(plane):
        raise UsageError(
            f"the ops take a clip or a volume as [D, H, W] or [D, H, W, C] with up to 4 channels, but {name!r} is "
            f"{list(value.shape)}. If that is [C, D, H, W], say so, as in ds.with_roles(**{{{name!r}: 'volumes'}})"
        )
    return plane


class Planes:
    """Some planes of an array, which a canvas sees as one image with further axes behind its width."""

    def __init__(self, values: Array | Region, leading: int) -> None:
        self._values = values
        self._leading = leading
        self.shape = values.shape[leading:][:2]
        self.kept: Array = np.arange(values.shape[leading - 1])
        self.fill: Colour = 0

    def __getitem__(self, box: tuple[slice, slice]) -> Array:
        before: tuple[Any, ...] = (slice(None),) * (self._leading - 1)
        is_filled = self.kept == FILLED
        kept = np.where(is_filled, self.kept.max(initial=0), self.kept)
        first = int(kept.min())
        steps = set(np.diff(kept).tolist()) or {1}
        step = steps.pop()
        if step and not steps and not is_filled.any():
            block = self._values[*before, first : int(kept.max()) + 1 : abs(step), *box]
            block = block[*before, :: np.sign(step)]
        else:
            block = self._values[*before, first : int(kept.max()) + 1, *box][*before, kept - first]
            block[*before, is_filled] = fitting(self.fill, block[(0,) * self._leading])
        return _side_by_side(block, self._leading)


class Stack(Canvas):
    """Planes of one size. They are cut and flipped as one block, and only resized one by one."""

    def __init__(self, values: Array | Region, leading: int = 1) -> None:
        self._leading = leading
        self._planes = Planes(values, leading)
        super()._start(self._planes)

    def _start(self, source: Any) -> None:
        self._planes = Planes(self._stacked(source), self._leading)
        super()._start(self._planes)

    def _stacked(self, image: Array) -> Array:
        return np.moveaxis(image, (0, 1), (self._leading, self._leading + 1))

    def __len__(self) -> int:
        return len(self._planes.kept)

    def pick(self, wanted: Sequence[int], fill: Colour = 0, mode: PaddingMode = "constant") -> None:
        """Keep these planes. Only a run of neighbours may pass the ends, where it is padded."""
        places = np.asarray(wanted)
        is_outside = (places < 0) | (places >= len(self))
        if mode != "constant" and is_outside.any():
            self._planes.kept = self._planes.kept[continued(len(self), wanted[0], len(wanted), mode)]
            return
        if is_outside.any():
            if FILLED in self._planes.kept:
                self._start(self.pixels())
            self._planes.fill = fill
        self._planes.kept = np.where(is_outside, FILLED, self._planes.kept.take(places, mode="clip"))

    def read(self) -> Array:
        return self._stacked(self.pixels())

    def _empty(self, height: int, width: int, like: Array) -> Array:
        """Return planes of this size, as many and of the same type as the canvas's image `like` has."""
        others = like.shape[2:]
        return np.empty((*others[: self._leading], height, width, *others[self._leading :]), like.dtype)

    def _blank(self, height: int, width: int, like: Array) -> Array:
        blank = self._empty(height, width, like)
        blank[...] = fitting(self._fill, blank[(0,) * self._leading])
        return _side_by_side(blank, self._leading)

    def _resized(self, image: Array, height: int, width: int, interpolation: str, part: Part | None = None) -> Array:
        planes = self._stacked(image)
        out = self._empty(height, width, image)
        for at in np.ndindex(planes.shape[: self._leading]):
            out[at] = super()._resized(planes[at], height, width, interpolation, part)
        return _side_by_side(out, self._leading)


def _side_by_side(planes: Array, leading: int) -> Array:
    return np.moveaxis(planes, (leading, leading + 1), (0, 1))
