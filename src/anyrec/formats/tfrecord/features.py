"""Turns a feature's lists into its value, by one rule for all records."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.encodings import IMAGE, JSON, NUMBER, TEXT, Encoding, infer_encoding
from anyrec.codecs.images import pixels_of
from anyrec.codecs.wrappers import inflate
from anyrec.errors import DataError, FormatError
from anyrec.formats.tfrecord.survey import Use
from anyrec.formats.tfrecord.tfds import Stated
from anyrec.schema import Array, Field, Options, Picture, Shape, field_of

_TEXTS = (Encoding(TEXT), Encoding(NUMBER), Encoding(JSON))


class Feature:
    """One feature, as its uses in all records prove it and as TFDS states it. `files` are some of its strings."""

    def __init__(self, uses: Sequence[Use], stated: Stated | None, files: list[bytes], options: Options) -> None:
        self.name = uses[0].name
        self.files = files
        self._stated = stated
        self._in_steps = uses[0].in_steps
        self._stored = _stored_type(uses, stated)
        self._dtype = self._stored
        sizes = {use.size for use in uses if use.size is not None}
        self._size: Any = max(sizes) if len(sizes) == 1 else None
        self._shape: Shape = () if sizes == {1} else (-1,)
        self.encoding = Encoding()
        self._decode: Callable[[bytes], Any] = bytes
        if stated:
            self._shape = stated.lengths if stated.is_image else stated.lengths + stated.shape
        if stated and stated.is_image and stated.dtype == "float32":
            self._decode = _float_image
        elif stated and stated.dtype != "string" and not stated.is_image:
            self._dtype = stated.dtype
        elif self._stored == "string":
            self._choose_decoder(options.allow, is_text=all(use.kind != "bytes" for use in uses))
        self.field = replace(self._field(), optional=any(use.optional for use in uses))

    def _choose_decoder(self, allow: Sequence[str], *, is_text: bool) -> None:
        encoding = infer_encoding(self.files)
        if self._stated and self._stated.is_image:
            encoding = Encoding(IMAGE)
        elif encoding in _TEXTS or not any(self.files) or (self._stated and is_text):
            encoding = Encoding(TEXT) if is_text else Encoding()
        self.encoding = encoding
        self._decode = encoding.decoder(allow)
        if self.holds_images and (self._shape or self._in_steps):
            self._decode = lambda file: {"bytes": file, "path": None}  # as the Hub has them

    @property
    def holds_images(self) -> bool:
        """Whether its strings are image files."""
        return self.encoding == Encoding(IMAGE)

    def _field(self) -> Field:
        is_single = not self._shape and not self._in_steps
        if self._dtype == "string" and is_single:
            values = []
            for file in self.files or [b""]:
                with suppress(DataError):
                    values.append(self._decode(file))
            return replace(field_of(values), shape=None)
        if is_single:
            return Field("number", self._dtype)
        if self._dtype == "string" or self._is_list():
            return Field("object")
        return Field("array", self._dtype, None if self._in_steps or -1 in self._shape else self._shape)

    def _is_list(self) -> bool:
        """Tell whether it is a sequence of arrays that may differ in shape."""
        if self._stated:
            return bool(self._stated.lengths) and -1 in self._stated.shape
        return self._in_steps and self._size is None

    def __call__(self, features: dict[str, Any]) -> Any:
        """Return its value in a record."""
        held = features[self.name]
        if self._dtype != self._stored == "string":
            return self._tensors(held, features.get(f"{self.name.removesuffix('/value')}/shape"))
        if not self._in_steps:
            return self._value(held)
        steps = list(map(self._value, held))
        if self._dtype == "string" or self._is_list():
            return steps
        if not steps and self._shape:
            return np.empty((0, self._size), self._dtype)
        return np.array(steps, self._dtype)

    def _value(self, values: Any) -> Any:
        if self._dtype == "int64" and not self._shape:
            return values.item()
        if self._dtype != "string":
            return np.asarray(values, self._dtype).reshape(self._shape)[()]
        if self._shape:
            return list(map(self._decode, values))
        (value,) = values
        return self._decode(value)

    def _tensors(self, values: list[bytes], sides: Array | None) -> Any:
        """Read tensors that TFDS has stored as their bytes. Where several sides vary, it stores those too."""
        assert self._stated
        if self._stated.encoding == "zlib":
            values = list(map(inflate, values))
        shapes: Any = [self._stated.shape] * len(values)
        if self._stated.shape.count(-1) > 1:
            shapes = np.reshape(sides, (-1, len(self._stated.shape)))  # type: ignore[arg-type]
        arrays = [np.frombuffer(data, self._dtype).reshape(shape) for data, shape in zip(values, shapes, strict=True)]
        if self._is_list():
            return [array.copy() for array in arrays]
        if self._stated.lengths:
            return np.array(arrays, self._dtype).reshape(self._shape)
        (array,) = arrays
        return array.copy()[()]


def _stored_type(uses: Sequence[Use], stated: Stated | None) -> str:
    """Return the type of a feature's lists: "string", "int64" or "float32". Empty ones count only if all are."""
    kinds = {use.kind for use in uses if use.size}
    if stated and (stated.is_image or stated.encoding != "none" or stated.dtype == "string"):
        kinds.add("bytes")
    elif stated:
        kinds.add("float32" if np.dtype(stated.dtype).kind == "f" else "int64")
    kinds = kinds or {min(use.kind for use in uses)}
    types = {kind if kind in ("int64", "float32") else "string" for kind in kinds}
    if len(types) > 1 or len({use.in_steps for use in uses}) > 1:
        raise FormatError(
            f"the feature {uses[0].name!r} has no one type in its records and any features.json "
            f"({', '.join(sorted(types))}). Leave it out with fields=, or read the bytes with dialect='raw'"
        )
    return types.pop()


def _float_image(file: bytes) -> Array:
    """TFDS stores each float as the four bytes of an RGBA pixel."""
    return np.array(pixels_of(Picture(file))).view("<f4")
