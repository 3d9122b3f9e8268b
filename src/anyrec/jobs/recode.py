"""Re-encodes pictures, where the user asks for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyrec.codecs.picture import ENCODINGS, decode, encode
from anyrec.codecs.picture_files import file_type
from anyrec.errors import UsageError
from anyrec.imaging.geometry import take_step
from anyrec.ops import CenterCrop, Resize
from anyrec.schema import Picture, Style


@dataclass(frozen=True)
class Recoding:
    resize: int | None = None
    center_crop: bool = False
    quality: int | None = None
    encoding: str | None = None
    color: str | None = None

    def __post_init__(self) -> None:
        if self.encoding not in (None, *ENCODINGS):
            raise UsageError(f"--encoding is one of {', '.join(ENCODINGS)}, not {self.encoding!r}")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def apply(self, sample: Mapping[str, Any], masks: tuple[str, ...]) -> dict[str, Any]:
        if self.center_crop and "boxes" in sample:
            raise UsageError("--center-crop would leave the boxes in the wrong place")
        return {name: self._recoded(name, value, name in ("mask", *masks)) for name, value in sample.items()}

    def _recoded(self, name: str, value: Any, is_mask: bool) -> Any:
        if (is_mask or name == "image") and isinstance(value, np.ndarray) and value.dtype.name in ("uint8", "uint16"):
            value = Picture(value) if value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4) else value
        if not isinstance(value, Picture):
            return value
        style = value.style._replace(mode="mask") if is_mask else value.style
        if style.mode == "mask" and not (self.resize or self.center_crop):
            return value  # class ids survive no lossy encoding
        is_mask = style.mode == "mask"
        wanted = style if is_mask else Style(self.color or "stored", style.exif, narrow=bool(self.color))
        image = decode(Picture(value.data, value.swapped, wanted))
        ops = [CenterCrop(min(image.shape[:2]))] * self.center_crop + ([Resize(self.resize)] if self.resize else [])
        for op in ops:
            image = take_step(image, op.step(image.shape[0], image.shape[1], ()), mask=is_mask)
        own = file_type(value.data) if isinstance(value.data, bytes) else None
        encoding = (
            "png" if is_mask else self.encoding or (own if own in ("jpg", "webp") else "jpg" if self.quality else "png")
        )
        return Picture(
            encode(image, encoding, self.quality or 95),
            style=style._replace(mode="stored") if self.color and not is_mask else style,
        )
