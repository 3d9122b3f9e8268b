"""Applies descriptions of fields in the Hugging Face Hub's form, which is also how a copy carries them."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anyrec.errors import wrap_parse_errors
from anyrec.schema import Array, Columns, DecodeOptions, Field, Options, Path, PictureDict, PictureList
from anyrec.sources.base import Fields, Source, View
from anyrec.threads import Pool

_HOLDERS: dict[type, type[PictureList | PictureDict]] = {list: PictureList, dict: PictureDict}


def leaves(feature: Any, kind: str, path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the features of one kind inside a feature, each after the names of the members that lead to it."""
    if isinstance(feature, list):
        yield from leaves(feature[0], kind, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == kind:
        yield path, feature
    elif not isinstance(feature.get("_type"), str):
        for name, member in feature.items():
            yield from leaves(member, kind, (*path, name))
    else:
        yield from leaves(feature.get("feature"), kind, path)


def _with_classes(field: Field, feature: Any) -> Field:
    labels = leaves(feature, "ClassLabel")
    named = {".".join(path): tuple(map(str, label["names"])) for path, label in labels if label.get("names")}
    return replace(field, classes=named.pop("", None), member_classes=named or None)


def carried_features(source: Source) -> dict[str, Any]:
    """Return the descriptions that still hold, since views may have replaced or dropped their fields."""
    carried = {}
    for name, field in source.schema.items():
        feature = source.info.features.get(name)
        is_described = field.kind in ("object", "picture") or field.classes
        if feature and is_described and _with_classes(field, feature) == field:
            carried[name] = feature
        elif field.classes and name != "label":  # whose names are the dataset's
            label = {"_type": "ClassLabel", "names": list(field.classes)}
            carried[name] = [label] if field.kind == "array" else label
    return carried


class Declared(View):
    """A source with the class names, the modes and the nested images that its `info.features` state."""

    def __init__(self, inner: Source, options: Options) -> None:
        super().__init__(inner)
        features = copy.deepcopy(dict(inner.info.features))
        decoding = dict(inner.info.hints.decoding)
        self.schema = dict(inner.schema)
        self._styles: dict[str, dict[Path, DecodeOptions]] = {}
        with wrap_parse_errors("the description of the features"):
            for name in features.keys() & self.schema.keys():
                self.schema[name] = _with_classes(self.schema[name], features[name])
                for path, image in leaves(features[name], "Image"):
                    style = _settle(image, (name, *path), options)
                    if self.schema[name].kind == "picture":
                        decoding[name] = decoding[name]._replace(mode=style.mode)
                    else:
                        self._styles.setdefault(name, {})[path] = style
        self.info = replace(inner.info, features=features, hints=replace(inner.info.hints, decoding=decoding))
        if inner.info.manifest is None:
            classes = _main_classes({name: self.schema.get(name) for name in options.fields or self.schema})
            self.info = replace(self.info, find_classes=lambda: classes)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        columns = self.inner.fetch(positions, fields, pool)
        for name in self._styles.keys() & columns.keys():
            columns[name] = [_marked(value, self._styles[name]) for value in columns[name]]
        return columns


def _main_classes(fields: dict[str, Field | None]) -> list[str] | None:
    """Return the class names of `label`, or without that those of the only label that has any."""
    named = {name: field.classes for name, field in fields.items() if field and field.kind == "number"}
    found = [names for name, names in named.items() if names and (name == "label" or "label" not in fields)]
    return list(found[0]) if len(found) == 1 else None


def _settle(image: dict[str, Any], path: Path, options: Options) -> DecodeOptions:
    """Return how an image is decoded, and note the caller's choices in its feature, so that a copy keeps them."""
    if options.mode in ("RGB", "L", "stored"):
        image["mode"] = options.mode.replace("stored", "") or None
    if options.exif is not None:
        image["exif"] = options.exif
    if path[-1] == "mask" or (path[0], "mask") in options.roles:
        image["mask"] = True
    mode = options.mode or image.get("mode")
    if mode not in ("RGB", "L", "encoded"):
        mode = "stored"
    if image.get("mask") and mode != "encoded":
        mode = "mask"
    return DecodeOptions(mode, image.get("exif", True), to_8_bit=bool(options.mode))


def _marked(value: Any, styles: dict[Path, DecodeOptions]) -> Any:
    if type(value) not in _HOLDERS:
        return value
    holder = _HOLDERS[type(value)](value)
    holder.styles = styles
    return holder
