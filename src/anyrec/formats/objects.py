"""Adds the objects of each picture to a source, whatever describes them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.images import describe, pixels_of
from anyrec.errors import DataError, UsageError, with_location
from anyrec.imaging.shapes import as_corners
from anyrec.layouts.names import HUB_CLASSES
from anyrec.roles import Boxes
from anyrec.schema import Array, Columns, DecodeOptions, Field, Options, Picture
from anyrec.sources.base import Fields, Source, View
from anyrec.threads import Pool

# Takes a position, the inner fields that were read, and the names of the wanted ones.
ObjectReader = Callable[[int, Mapping[str, Any], Collection[str]], Mapping[str, Any]]


class Annotated(View):
    """A source with `boxes`, `classes` and the `more` fields, all of which `read` makes of those that it `needs`.

    `renamed` has the fields that give way, with their new names or "". One that the options name stays as it is.
    `exif` tells whether the boxes are those of the upright picture. No sample has the `absent` fields.
    """

    def __init__(
        self,
        inner: Source,
        options: Options,
        read: ObjectReader,
        needs: Sequence[str],
        renamed: Mapping[str, str],
        classes: Sequence[str],
        more: Mapping[str, Field],
        exif: bool,
        absent: Collection[str] = (),
    ) -> None:
        super().__init__(inner)
        self._read = read
        self._needs = needs
        asked = {*(options.fields or ()), *dict(options.roles)}
        renamed = {old: new for old, new in renamed.items() if old not in asked and new not in inner.schema}
        labels = Field("array", "int64", classes=tuple(classes) or None, role="label")
        added = {"boxes": Field("array", "float32", role=Boxes()), "classes": labels, **more}
        added = {name: field for name, field in added.items() if name not in absent}
        self._kept = {renamed.get(old, old) + "_" * (old in added): old for old in inner.schema}
        self._kept.pop("", None)
        self.schema = {new: inner.schema[old] for new, old in self._kept.items()} | added
        if inner.info.classes and "label" in self.schema:
            self.schema["label"] = replace(self.schema["label"], classes=tuple(inner.info.classes))
        hints = inner.info.hints
        decoding = {renamed.get(old, old): style._replace(exif=exif) for old, style in hints.decoding.items()}
        hints = replace(hints, decoding=decoding, follows_table=True)
        self.info = replace(inner.info, hints=hints, find_classes=lambda: list(classes) or None)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        kept = {name: self._kept[name] for name in fields if name in self._kept}
        columns = self.inner.fetch(positions, list(dict.fromkeys([*kept.values(), *self._needs])), pool)
        found = []
        for at, position in enumerate(positions.tolist()):
            try:
                found.append(self._read(position, {name: own[at] for name, own in columns.items()}, fields))
            except Exception as error:
                raise with_location(error, f"the objects of {self.location(position)}") from error
        return {name: columns[kept[name]] if name in kept else [own[name] for own in found] for name in fields}


def corners(boxes: Any, given: str = "xyxy") -> Array:
    """Return rows of xyxy for boxes in this format."""
    rows = np.array(boxes, np.float64).reshape(len(boxes), 4)
    if not np.isfinite(rows).all():  # numpy makes NaN of a null
        raise DataError("a box lacks a finite number; correct or remove it")
    return as_corners(rows, given).reshape(-1, 4).astype(np.float32)


def size_of(picture: Picture, exif: bool | None) -> list[int]:
    """Return a picture's width and height."""
    head = describe(Picture(picture.data, style=DecodeOptions(exif=bool(exif))))
    return [head.width, head.height]


def fit(picture: Picture | None, size: list[int], exif: bool | None) -> None:
    """Turn a picture upright if only that gives it the width and height that its annotations state."""
    if picture is None or not all(size) or size_of(picture, exif) == size:
        return
    if size_of(picture, not exif) != size:
        raise DataError(f"they are for {size[0]} x {size[1]} pixels, unlike the picture; correct one or the other")
    if exif is not None:
        raise UsageError(f"exif={exif} would part the picture from them; leave it out")
    picture.data = pixels_of(Picture(picture.data, style=DecodeOptions(exif=True)))


def hub_objects(open_source: Callable[[Options], Source], options: Options) -> tuple[Source, Options]:
    """Make boxes and classes of the Hub's `objects` if the caller states their format, which no file does."""
    roles = dict(options.roles)
    given = roles.pop("objects", None)
    if not isinstance(given, Boxes):
        return open_source(options), options
    source = open_source(replace(options, fields=options.fields and (*options.fields, "objects")))
    if "objects" not in source.schema or source.schema["objects"].kind != "object":
        return source, options
    if given.relative is not False:
        raise UsageError("the boxes in 'objects' are read only in pixels; take relative ones out with ds.map")
    # A role on `objects` would now be wrong.
    options = replace(options, roles=tuple(roles.items()))
    return _HubObjects(source, options, given.format), options


class _HubObjects(Annotated):
    def __init__(self, inner: Source, options: Options, given: str) -> None:
        def read(position: int, sample: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Array]:
            objects = sample["objects"] or {"bbox": [], "category": []}
            if isinstance(objects, list):
                objects = {name: [own[name] for own in objects] for name in objects[0]}
            classes = next((objects[name] for name in HUB_CLASSES if name in objects), [""])
            if "classes" not in wanted:
                classes = []
            if any(isinstance(own, str) for own in classes):
                raise DataError(f"they have no numbers in any of {HUB_CLASSES}; leave 'classes' out of fields=")
            return {"boxes": corners(objects["bbox"], given), "classes": np.array(classes, np.int64)}

        named = inner.schema["objects"].member_classes or {}
        names = next((named[name] for name in HUB_CLASSES if name in named), ())
        super().__init__(inner, options, read, ["objects"], {"objects": ""}, names, {}, exif=True)
        # The boxes' format is part of the version, as it decides the values.
        find = inner.info.hints.find_version
        self.info = replace(self.info, hints=replace(inner.info.hints, find_version=lambda: given + find()))
