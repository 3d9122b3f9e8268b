"""Stands in for `mxnet.image`, as far as reading records needs it."""

from typing import Any

import numpy as np

from anyrec.codecs import images
from anyrec.codecs.images import owned
from anyrec.schema import Array, DecodeOptions, Picture

__all__ = ["NDArray", "imdecode"]


class NDArray(np.ndarray[Any, Any]):
    """A numpy array that also has MXNet's `asnumpy`.

    Example:
        >>> type(np.zeros(2).view(anyrec.dropin.image.NDArray).asnumpy())
        <class 'numpy.ndarray'>
    """

    def asnumpy(self) -> Array:
        """Return the plain array."""
        return np.asarray(self)


def imdecode(buf: bytes | bytearray | Array, flag: int = 1, to_rgb: bool = True) -> NDArray:
    """Decode an image file as uint8 [H, W, C].

    Args:
        buf: The file's bytes.
        flag: 1 for three channels, and 0 for one.
        to_rgb: Give RGB, and not OpenCV's BGR.

    Example:
        >>> from pathlib import Path
        >>> anyrec.dropin.image.imdecode(Path("pictures/cat/0.jpg").read_bytes()).asnumpy().shape
        (24, 32, 3)
    """
    style = DecodeOptions("RGB" if flag else "L", exif=True, to_8_bit=True)
    pixels = np.atleast_3d(images.pixels_of(Picture(bytes(buf), style=style)))
    if not to_rgb:
        pixels = pixels[:, :, ::-1]
    return owned(pixels).view(NDArray)
