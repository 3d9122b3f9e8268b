"""Re-encodes images where the user asks for it, and checks that the files of one sample lie on top of each other."""

import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyrec.codecs.image_files import ORIENTATION_TAG, file_type, orientation
from anyrec.codecs.images import decode, describe, encode, owned
from anyrec.codecs.irheader import Unpacked, objects_of
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.formats.listing.extracted import value_of
from anyrec.imaging.canvas import Canvas
from anyrec.imaging.moving import PIXELS, Instances, Mover, Plan, Sample, are_relative, has_row_for_each, settled_roles
from anyrec.imaging.shapes import Size, are_alike, could_be_geometry, has_pixels, pixel_role, role_call, size_of
from anyrec.layouts.names import MAIN_IMAGE, TARGET_FIELDS
from anyrec.ops import CenterCrop, CropResize, Resize
from anyrec.roles import Boxes, Points
from anyrec.schema import Array, DecodeOptions, Field, Picture

_ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".pfm", ".exr", ".flo")
YOLO_LINE = re.compile(r"\d+( [01]\.\d+){4}")
_UPRIGHT = 1
_LAST_UNTRANSPOSED = 4  # the orientations above swap height and width

DEFAULT_QUALITY = 95


def check_same_size(image: Picture, mask: Picture, name: str) -> None:
    """Refuse a mask whose size is not its image's."""
    one = describe(image)
    two = describe(mask)
    if one[:2] != two[:2]:
        raise DataError(
            f"its {name}: the size is {two.width}x{two.height}, but the image's is {one.width}x{one.height}"
        )


def check_same_turn(
    sample: Mapping[str, Any], main: str, paths: Mapping[str, str], masks: Collection[str], exif: bool | None
) -> None:
    """Refuse a companion file that EXIF does not turn as it turns the image, unless the shapes settle it."""
    if exif:
        return
    image = sample[main]
    turn = _turn(image)
    for name, path in paths.items():
        value = sample[name]
        if isinstance(value, Picture):
            other = _turn(value)
            if other == turn or _shapes_prove_fit(image, value, {turn, other}):
                continue
            raise _turn_error(name, turn, other, exif)
        if turn != _UPRIGHT and (name in masks or _holds_geometry(name, path, value)):
            raise _turn_error(name, turn, _UPRIGHT, exif)


def holds_places(name: str, text: str) -> bool:
    """Tell whether a text or a file could hold boxes or points: as Pascal VOC, as YOLO or in JSON."""
    if name in TARGET_FIELDS or "<bndbox>" in text or YOLO_LINE.match(text):
        return True
    with suppress(ValueError, RecursionError):
        return could_be_geometry(name, json.loads(text), [])
    return False


def _holds_geometry(name: str, path: str, data: bytes) -> bool:
    return path.lower().endswith(_ARRAY_SUFFIXES) or holds_places(name, data.decode(errors="replace"))


def _turn(image: Picture) -> int:
    """Return the orientation that reading applies."""
    data = image.data
    if not isinstance(data, bytes):
        return _UPRIGHT
    if file_type(data) == "tif":  # Pillow turns it, whatever the options
        from PIL import Image

        with wrap_parse_errors("the image's EXIF block"):
            return int(Image.open(io.BytesIO(data)).getexif().get(ORIENTATION_TAG, _UPRIGHT))
    if image.style.exif:
        return orientation(data)
    return _UPRIGHT


def _shapes_prove_fit(one: Picture, two: Picture, turns: set[int]) -> bool:
    """Tell whether one file is upright, and only the other's quarter turn makes both tall, or both wide."""
    if min(turns) != _UPRIGHT or max(turns) <= _LAST_UNTRANSPOSED:
        return False
    first = describe(one)
    second = describe(two)
    return (first.height - first.width) * (second.height - second.width) > 0


def _turn_error(name: str, turn: int, other: int, exif: bool | None) -> UsageError:
    as_stored = "--no-exif (exif=False) if it fits the pixels as they are stored"
    if exif is False:
        as_stored = "remove the TIFF's orientation tag, which is always applied"
    return UsageError(
        f"EXIF turns the image and its {name} differently (orientations {turn} and {other}). "
        f"Pass --exif if the {name} fits the image as viewers show it, or {as_stored}"
    )


@dataclass(frozen=True)
class Recoding:
    """How images are resized, cropped and encoded anew. It is false if they are copied as they are."""

    resize: int | None
    center_crop: bool
    quality: int | None
    encoding: str | None
    color: str | None
    independent: tuple[str, ...]  # fields that do not line up with the image

    def __bool__(self) -> bool:
        return any((self.resize, self.center_crop, self.quality, self.encoding, self.color))

    def mover(self, schema: Mapping[str, Field], samples: Sequence[Sample]) -> Mover:
        """Return what moves the labels of a dataset that has these among its samples."""
        for name in self.independent:
            if name not in schema:
                raise UsageError(f"--independent names {name!r}, but the fields are {list(schema)}")
        roles = settled_roles(schema, samples)
        for name, role in roles.items():
            values = [sample.get(name) for sample in samples]
            is_target = role == "image" and name in TARGET_FIELDS and schema[name].kind == "array"
            if role is None or is_target:
                roles[name] = "image" if values and all(map(_is_colour, values)) else None
            if name in self.independent and schema[name].kind != "picture":
                roles[name] = "fixed"
        group = [name for name, role in roles.items() if role in PIXELS or isinstance(role, Boxes | Points)]
        if not (self.resize or self.center_crop):
            return Mover((), {name: role for name, role in roles.items() if role in PIXELS}, ())
        return Mover([name for name in group if name not in self.independent] or group, roles, samples)

    def apply(self, sample: Sample, mover: Mover) -> dict[str, Any]:
        """Return the sample with its images encoded anew. Raise a UsageError if that would leave labels behind."""
        roles = mover.roles
        sample = dict(sample)
        for name in sample:
            if name == MAIN_IMAGE or roles.get(name) == "mask":
                sample[name] = _as_picture(sample[name])
        if self.resize or self.center_crop:
            sample |= self._with_geometry(sample, mover)
        return {
            name: value if roles.get(name) == "fixed" else self._recoded(value, is_mask=roles.get(name) == "mask")
            for name, value in sample.items()
        }

    def _steps(self, size: Size) -> list[CropResize]:
        """Return the crop and the resize, where they change an image of this size."""
        steps = []
        height, width = size
        if self.center_crop and height != width:
            side = min(size)
            steps.append(CenterCrop(side).step(height, width, ()))
            height = width = side
        if self.resize and self.resize != min(size):
            steps.append(Resize(self.resize).step(height, width, ()))
        return steps

    def _moved(self, image: Array, *, mask: bool) -> Array:
        canvas = Canvas(image)
        for step in self._steps(canvas.size):
            canvas.take(step, "nearest" if mask else "bilinear")
        return owned(canvas.pixels())

    def _with_geometry(self, sample: Sample, mover: Mover) -> dict[str, Any]:
        """Check every field against the image, and return those that follow it and are no pictures."""
        size = size_of(sample.get(mover.image))
        if len(size) != 2:
            raise UsageError(
                f"none of the fields {list(sample)} holds an image, as a file or as [H, W] or [H, W, C]; "
                "leave out --resize and --center-crop"
            )
        names = [name for name in sample if name not in self.independent and mover.roles.get(name) != "fixed"]
        harms = {name: self._harm(name, sample[name], mover, size) for name in names if name not in mover.followers}
        moved = {name: sample[name] for name in mover.followers if name in sample}
        # Even without a step the boxes are moved, so that their type does not depend on the image's size.
        whole = CropResize(0, 0, size[0], size[1], size[0], size[1])
        for step in self._steps(size) or [whole]:
            kept = None
            for name, value in moved.items():
                moved[name], kept = mover.follow(name, value, Plan(step, size[0], size[1]), kept)
            size = step.new_height, step.new_width
            for name in harms:
                if kept is not None and not kept.all() and has_row_for_each(sample[name], sample[mover.boxes or ""]):
                    harms[name] = f"cut a box away, and {name!r} may have a row for each"
        harmed = [name for name, harm in harms.items() if harm]
        if harmed:
            rest = ",".join(name for name in sample if name not in harmed)
            raise UsageError(
                f"{self._call()} would {harms[harmed[0]]}. Leave it out; or drop what cannot follow, as in "
                f"`anyrec convert SRC DEST {self._call()} --fields {rest}`; "
                f"or pass --independent {','.join(harmed)} if that does not line up with the {mover.image}"
            )
        for name in names:
            role = mover.roles.get(name)
            value = moved.get(name, sample[name])
            if role in PIXELS and not isinstance(value, Picture | None):
                moved[name] = self._moved_array(name, value, role)
        return moved

    def _moved_array(self, name: str, value: Any, role: object) -> Array:
        if role != "instances" and has_pixels(value):
            return self._moved(value, mask=role == "mask")
        planes = Instances(name, value)  # or an image with its channels first
        for step in self._steps(planes.size):
            planes.take(step, "bilinear" if role == "image" else "nearest")
        return planes.pixels()

    def _harm(self, name: str, value: Any, mover: Mover, size: Size) -> str | None:
        """Say what would happen to a field, or return None if it stays true."""
        role = mover.roles.get(name)
        crops = self.center_crop and size[0] != size[1]
        if role in PIXELS and value is not None:
            own = size_of(value)
            if len(own) != 2 or (role != "image" and (crops or not has_pixels(value)) and not are_alike(own, size)):
                return f"cut other regions from {name!r} and {mover.image!r}, whose proportions differ"
            small, large = sorted([own, size])
            scale = large[0] // small[0]
            if self.resize and role == "image" and scale > 1 and large == (small[0] * scale, small[1] * scale):
                return f"bring {name!r} and {mover.image!r} to one size, though one is {scale} times the other"
            return None
        if not self._steps(size):
            return None
        if isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX):
            value = value_of(value, "file.npy")
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        boxes = _detection_boxes(value)
        is_text = isinstance(value, str)
        if not (boxes.size or (is_text and holds_places(name, value)) or could_be_geometry(name, value, [size])):
            return None
        if (is_text and YOLO_LINE.match(value)) or are_relative([boxes]) or are_relative([value]):
            return f"leave {name!r} relative to the uncropped image" if crops else None
        return (
            f"leave {name!r} as it is, which could be boxes, points or a map. A role lets it follow: "
            f"--masks {name}, or convert {role_call(name, value)} in Python"
        )

    def _call(self) -> str:
        """Return the options that move pixels, as a command has them."""
        options = []
        if self.resize:
            options.append(f"--resize {self.resize}")
        if self.center_crop:
            options.append("--center-crop")
        return " ".join(options)

    def _recoded(self, value: Any, *, is_mask: bool) -> Any:
        if not isinstance(value, Picture):
            return value
        style = value.style
        if is_mask:
            style = style._replace(mode="mask")
        if style.mode == "mask":
            if not (self.resize or self.center_crop):
                return value  # class ids survive no lossy encoding
            image = decode(Picture(value.data, value.swapped, style))
            return Picture(encode(self._moved(image, mask=True), "png"), style=style)
        wanted = DecodeOptions(self.color or "stored", style.exif, to_8_bit=bool(self.color))
        image = self._moved(decode(Picture(value.data, value.swapped, wanted)), mask=False)
        if self.color:
            style = style._replace(mode="stored")
        return Picture(encode(image, self._encoding_of(value), self.quality or DEFAULT_QUALITY), style=style)

    def _encoding_of(self, picture: Picture) -> str:
        if self.encoding:
            return self.encoding
        if isinstance(picture.data, bytes):
            own = file_type(picture.data)
            if own in ("jpg", "webp"):
                return own
        if self.quality:
            return "jpg"
        return "png"


def _is_colour(value: Any) -> bool:
    """Tell whether an array without a role can be resized. Others may hold depths, whose values would change."""
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and pixel_role(value) == "image"


def _as_picture(value: Any) -> Any:
    """Return bare pixels as a Picture, if a file can hold them."""
    if isinstance(value, np.ndarray) and has_pixels(value) and value.dtype.name in ("uint8", "uint16"):
        return Picture(value)
    return value


def _detection_boxes(value: Any) -> Array:
    """Return the boxes that a vector has if it is one of MXNet's detection labels."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f":
        with suppress(DataError):
            return objects_of(Unpacked(value, 0, 0, b""))[:, 1:5]
    return np.empty(0)
