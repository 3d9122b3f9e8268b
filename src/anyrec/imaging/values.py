"""Converts between the forms in which transforms take and give images: arrays, Pillow images and tensors."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.images import MAX_CHANNELS, owned
from anyrec.errors import UsageError
from anyrec.imaging.shapes import has_pixels
from anyrec.lazy import is_instance
from anyrec.ops import Normalize
from anyrec.roles import Role
from anyrec.schema import Array


def without_pillow(value: Any) -> Any:
    """Return a Pillow image as a read-only array, and any other value as it is."""
    if is_instance(value, "PIL.Image", "Image"):
        return np.asarray(value)
    return value


def as_pixels(value: Any) -> Any:
    """Return a Pillow image or a tensor [C, H, W] as an array [H, W, C], and any other value as it is."""
    if not is_instance(value, "torch", "Tensor"):
        return without_pillow(value)
    pixels = value.detach().numpy()
    if pixels.ndim == 3 and len(pixels) <= MAX_CHANNELS:
        return pixels.transpose(1, 2, 0)
    return pixels


def as_pillow(value: Any) -> Any:
    """Return an image as Pillow's."""
    from PIL import Image

    if isinstance(value, Image.Image):
        return value
    pixels = as_pixels(value)
    if pixels.shape[2:] == (1,):
        pixels = pixels[:, :, 0]
    if pixels.ndim == 3 and pixels.dtype != np.uint8:
        raise UsageError(f"Pillow has no image of {pixels.dtype} {list(pixels.shape)}; Apply it before Normalize")
    if not pixels.flags.c_contiguous:
        pixels = owned(pixels)
    return Image.fromarray(pixels)


@lru_cache(maxsize=32)
def affine(op: Normalize, name: str, channels: int, stored: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the factor and the term for each channel, as [C, 1, 1]."""
    if not {len(op.mean), len(op.std)} <= {1, channels}:
        raise UsageError(f"{op} does not fit the {channels} channels of {name!r}; open(..., mode='RGB') gives three")
    if stored.kind in "iu" and stored.itemsize > 2:
        raise UsageError(
            f"Normalize would divide {name!r} by the largest {stored}, which leaves nothing of an image. "
            "Make it uint8 or uint16 first, or floats from 0 to 1"
        )
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (op.mean, op.std))
    full = np.iinfo(stored).max if stored.kind in "iu" else 1
    working = np.float64 if op.dtype == "float64" else np.float32
    return (1 / (full * std)).astype(working), (-mean / std).astype(working)


def _working_type(op: Normalize) -> np.dtype[Any]:
    return np.dtype(op.dtype.replace("bfloat16", "float32"))  # which torch narrows later


class AsPixels(Normalize):
    """Stands for a `Normalize` that runs later, on a device, and needs the image as [H, W, C]."""

    def __init__(self) -> None:
        super().__init__(0, 1)


class Normalized(NamedTuple):
    """An image that is normalised when its place in the batch is known, so that it is copied only once."""

    planes: Array  # with the channels before the height, as a view
    factor: Array
    term: Array
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, image: Any, op: Normalize, name: str) -> "Normalized":
        """Return the pending result of an op."""
        if not has_pixels(image):
            found = getattr(image, "shape", type(image).__name__)
            raise UsageError(f"Normalize takes an image, [H, W] or [H, W, C], but {name!r} is {found}")
        planes = np.atleast_3d(image).transpose(2, 0, 1)
        return cls(planes, *affine(op, name, len(planes), image.dtype), _working_type(op))

    @classmethod
    def of_stack(cls, values: Array, op: Normalize, name: str, layout: Role | None) -> "Normalized":
        """Do as `of` for a clip or a volume."""
        if values.ndim == 3:
            values = values[..., None]
        elif layout == "volumes":
            values = np.moveaxis(values, 0, 3)
        factor, term = affine(op, name, values.shape[3], values.dtype)
        if layout == "video":
            return cls(np.moveaxis(values, 3, 1), factor, term, _working_type(op))
        return cls(np.moveaxis(values, 3, 0), factor[..., None], term[..., None], _working_type(op))

    def into(self, out: Array) -> Array:
        """Write the result, and return it."""
        floats = out if out.dtype == self.factor.dtype else np.empty(out.shape, self.factor.dtype)
        floats[...] = self.planes
        floats *= self.factor
        floats += self.term
        if floats is not out:
            out[...] = floats
        return out

    def pixels(self) -> Array:
        """Return the result in memory of its own."""
        return self.into(np.empty(self.planes.shape, self.dtype))
