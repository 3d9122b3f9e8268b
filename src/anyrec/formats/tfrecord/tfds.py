"""Reads the `features.json` and the label files that TensorFlow Datasets writes beside its shards."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import wrap_parse_errors
from anyrec.schema import Path, Shape
from anyrec.storage.file import File

_TENSORS = ("Tensor", "Scalar", "BBoxFeature", "Audio")
_IMAGES = ("Image", "LabeledImage", "Video")


class Stated(NamedTuple):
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
        self.features: dict[str, Stated] = {}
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

    def _stated(self, node: dict[str, Any], path: Path, lengths: Shape) -> Iterator[tuple[str, Stated]]:
        kind, content = _parts(node)
        if kind == "FeaturesDict":
            is_old = "type" in node and not node.get("proto_cls")
            for name, member in (content if is_old else content.get("features", {})).items():
                yield from self._stated(member, (*path, name), lengths)
        elif kind in ("Sequence", "Dataset"):
            yield from self._stated(content["feature"], path, (*lengths, int(content.get("length") or -1)))
        elif kind in (*_TENSORS, *_IMAGES, "ClassLabel", "Text"):
            yield from self._leaf(kind, content, path, lengths)

    def _leaf(self, kind: str, content: dict[str, Any], path: Path, lengths: Shape) -> Iterator[tuple[str, Stated]]:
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
                yield f"{name}/ragged_row_lengths_{level}", Stated("Tensor", "int64", (-1,), (), "none", [])
            name, lengths = f"{name}/ragged_flat_values", (-1,)
        encoding = (content.get("encoding") or "none").lower()
        is_readable = dtype == "string" or dtype in np.sctypeDict
        if is_readable and not content.get("lazyDecode") and not content.get("use_encoder"):
            yield name, Stated(kind, dtype, lengths, shape, encoding, self._classes(kind, path))

    def _classes(self, kind: str, path: Path) -> list[str]:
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
