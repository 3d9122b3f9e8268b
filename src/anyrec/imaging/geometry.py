"""Takes an op's step on an array."""

import numpy as np

from anyrec.errors import UsageError
from anyrec.ops import Step
from anyrec.schema import Array


def check_is_picture(value: object) -> None:
    if not (isinstance(value, np.ndarray) and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4))):
        found = f"shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise UsageError(
            f"the built-in ops need [H, W] or [H, W, C] with up to 4 channels, not {found}; use a callable"
        )


def take_step(image: Array, step: Step, *, mask: bool) -> Array:
    """The result may be a view of `image`."""
    top, left, height, width = step[:4]
    image = image[max(top, 0) : top + height, max(left, 0) : left + width]
    if image.shape[:2] != (height, width):
        padded = np.zeros((height, width, *image.shape[2:]), image.dtype)
        padded[max(-top, 0) :, max(-left, 0) :][: image.shape[0], : image.shape[1]] = image
        image = padded
    if (step.new_height, step.new_width) != (height, width):
        image = (_nearest if mask else _bilinear)(image, step.new_height, step.new_width)
    return image.take(np.arange(step.new_width)[::-1], axis=1) if step.flip else image


def _nearest(image: Array, height: int, width: int) -> Array:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(image.shape, (height, width), strict=False)
    )
    resized: Array = image.take(rows, axis=0).take(columns, axis=1)
    return resized


def _bilinear(image: Array, height: int, width: int) -> Array:
    """Antialiased, as in Pillow and torchvision. Alpha is one more channel."""
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    if image.dtype.kind == "c":
        raise UsageError("complex arrays cannot be resized; use a callable")
    name, dtype = {"uint8": ("U8", "u1"), "uint16": ("U16", "u2")}.get(image.dtype.name, ("F32", "f4"))
    channels = image.shape[2] if image.ndim == 3 else 1
    pixel = PixelType[name if channels == 1 else f"{name}x{channels}"]
    source = ImageData(image.shape[1], image.shape[0], pixel, np.ascontiguousarray(image, dtype).tobytes())
    target = ImageData(width, height, pixel)
    Resizer().resize(source, target, ResizeOptions(ResizeAlg.convolution(FilterType.bilinear), use_alpha=False))
    resized = np.frombuffer(target.get_buffer(), dtype).reshape(height, width, *image.shape[2:])
    return (resized.round() if dtype == "f4" and image.dtype.kind != "f" else resized).astype(image.dtype)
