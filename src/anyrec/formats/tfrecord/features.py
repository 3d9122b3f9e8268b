"""Gives each feature of a TFRecord's Examples one type, as all records prove or TensorFlow Datasets declares."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.encodings import IMAGE, JSON, NUMBER, TEXT, Encoding, infer_encoding
from anyrec.codecs.images import pixels_of
from anyrec.codecs.protobuf import example
from anyrec.codecs.values import inflate
from anyrec.errors import DataError, FormatError, wrap_parse_errors
from anyrec.schema import Array, Field, MemberPath, Options, Picture, Shape, field_of
from anyrec.storage.file import File

_TENSORS = ("Tensor", "Scalar", "BBoxFeature", "Audio")
_IMAGES = ("Image", "LabeledImage", "Video")

_TEXTS = (Encoding(TEXT), Encoding(NUMBER), Encoding(JSON))


class Use(NamedTuple):
    """One way in which a feature occurs."""

    name: str
    kind: str  # "int64", "float32", "text" or "bytes"
    size: int | None  # of its list; None for a sequence without steps
    in_steps: bool
    row: int  # the first that has it so
    optional: bool  # whether any Example of the file lacks the feature


class Survey:
    """Notes the uses of features, record by record."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Any, bool], dict[int | None, int]] = {}
        self._counts: Counter[str] = Counter()
        self._examples = 0

    def add(self, row: int, record: bytes) -> None:
        """Note a record, unless it is no Example. Reading that reports it."""
        try:
            features = example(record)
        except DataError:
            return
        self._examples += 1
        self._counts.update(features.keys())
        for name, held in features.items():
            in_steps = type(held) is tuple
            if in_steps and not held:
                self._rows.setdefault((name, None, True), {None: row})
            for values in held if in_steps else [held]:
                rows = self._rows.setdefault((name, _kind(values), in_steps), {})
                if len(rows) < 2:  # two sizes prove that there is no one size
                    rows.setdefault(len(values), row)

    def stored(self) -> Array:
        """Return the uses as the cache holds them."""
        uses = [
            Use(name, str(kind), size, in_steps, row, self._counts[name] < self._examples)
            for (name, kind, in_steps), rows in self._rows.items()
            for size, row in rows.items()
        ]
        return np.frombuffer(json.dumps(uses).encode(), np.uint8)


def _kind(values: Any) -> object:
    if type(values) is not list:
        return values.dtype
    try:
        for value in values:
            value.decode()
    except UnicodeDecodeError:
        return "bytes"
    return "text"


class Declaration(NamedTuple):
    """What is declared of one feature. A side that varies is -1."""

    kind: str  # TFDS's class
    dtype: str
    lengths: Shape  # of the sequences that it lies in
    shape: Shape
    encoding: str  # "none", "bytes" or "zlib"
    classes: list[str]

    @property
    def is_image(self) -> bool:
        """Whether the values are image files."""
        return self.kind in _IMAGES


class Description:
    """The features that a folder declares, by their names in the Examples. Others' `features.json` declare none."""

    def __init__(self, shard: File) -> None:
        self._shard = shard
        self.files: list[File] = []
        self.features: dict[str, Declaration] = {}
        file = shard.sibling("features.json")
        content = file.read() if file else b""
        if file and b"tensorflow_datasets" in content:
            self.files.append(file)
            with wrap_parse_errors(file.name):
                self.features = dict(self._stated(json.loads(content), (), ()))

    def field_of(self, stored: str) -> str | None:
        """Return the field that a feature gives. A tensor with several varying sides is stored as two features."""
        name, _, part = stored.rpartition("/")
        if name not in self.features or stored in self.features:
            return stored
        return {"value": name, "shape": None}.get(part, stored)

    def _stated(self, node: dict[str, Any], path: MemberPath, lengths: Shape) -> Iterator[tuple[str, Declaration]]:
        kind, content = _parts(node)
        if kind == "FeaturesDict":
            is_old = "type" in node and not node.get("proto_cls")
            for name, member in (content if is_old else content.get("features", {})).items():
                yield from self._stated(member, (*path, name), lengths)
        elif kind in ("Sequence", "Dataset"):
            yield from self._stated(content["feature"], path, (*lengths, int(content.get("length") or -1)))
        elif kind in (*_TENSORS, *_IMAGES, "ClassLabel", "Text"):
            yield from self._leaf(kind, content, path, lengths)

    def _leaf(
        self, kind: str, content: dict[str, Any], path: MemberPath, lengths: Shape
    ) -> Iterator[tuple[str, Declaration]]:
        name = "/".join(path)
        dtype = content.get("dtype", "string" if kind == "Text" else "int64")
        sides = content.get("shape") or []
        if isinstance(sides, dict):
            sides = sides.get("dimensions", [])
        shape = tuple(-1 if side is None else int(side) for side in sides)
        if kind == "Video":
            lengths, shape = (*lengths, -1), shape[1:]
        if len(lengths) > 1:  # stored flat, beside the lengths of the rows
            for level in range(len(lengths) - 1):
                yield f"{name}/ragged_row_lengths_{level}", Declaration("Tensor", "int64", (-1,), (), "none", [])
            name, lengths = f"{name}/ragged_flat_values", (-1,)
        encoding = (content.get("encoding") or "none").lower()
        is_readable = dtype == "string" or dtype in np.sctypeDict
        if is_readable and not content.get("lazyDecode") and not content.get("use_encoder"):
            yield name, Declaration(kind, dtype, lengths, shape, encoding, self._classes(kind, path))

    def _classes(self, kind: str, path: MemberPath) -> list[str]:
        if kind not in ("ClassLabel", "LabeledImage"):
            return []
        file = self._shard.sibling("-".join(path).replace("/", ".") + ".labels.txt")
        if file is None:
            return []
        self.files.append(file)
        return [line.strip() for line in file.read().decode().split("\n") if line.strip()]


def _parts(node: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a feature's class and its arguments, from either spelling."""
    if "type" in node:
        name, content = node["type"], node["content"]
    else:
        name = node["pythonClassName"]
        (content,) = (value for value in node.values() if isinstance(value, dict))
    if isinstance(content, str):
        content = json.loads(content)
    return name.rpartition(".")[2], content


class Feature:
    """One feature, as its uses in all records prove it and as TFDS states it. `files` are some of its strings."""

    def __init__(self, uses: Sequence[Use], stated: Declaration | None, files: list[bytes], options: Options) -> None:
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


def _stored_type(uses: Sequence[Use], stated: Declaration | None) -> str:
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
