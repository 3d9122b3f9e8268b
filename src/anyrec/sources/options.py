"""Applies the options of `open`, and what a file declares, to that file's source."""

import copy
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs.images import file_of
from anyrec.codecs.recordings import FEATURES
from anyrec.errors import UsageError, wrap_parse_errors
from anyrec.layouts.names import main_label, role_by_name
from anyrec.lazy import cached_property
from anyrec.roles import Role
from anyrec.schema import (
    Array,
    Column,
    Columns,
    DecodeOptions,
    Field,
    MemberPath,
    Options,
    Picture,
    PictureDict,
    PictureList,
    Tile,
)
from anyrec.sources.base import Fields, Source, View, read_column
from anyrec.sources.facts import Origin, ReadCost, is_named_by
from anyrec.storage.cache import CacheEntry, decoder_versions, is_built_in, package_version
from anyrec.threads import Pool

_HOLDERS: dict[type, type[PictureList | PictureDict]] = {list: PictureList, dict: PictureDict}

log = logging.getLogger("anyrec")


def leaves(feature: Any, kind: str, path: MemberPath = ()) -> Iterator[tuple[MemberPath, dict[str, Any]]]:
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


def declared_recordings(source: Source) -> dict[str, Role]:
    """Return the fields that hold files of sound or video by their suffix or the Hub's feature, and their roles."""
    files = [name for name, field in source.schema.items() if field.kind in ("bytes", "object")]
    features = {name: source.info.features.get(name) for name in files}
    kinds = {name: str(feature.get("_type")) for name, feature in features.items() if isinstance(feature, dict)}
    return {name: FEATURES[kind] for name, kind in kinds.items() if kind in FEATURES}


def carried_features(source: Source) -> dict[str, Any]:
    """Return the descriptions that still hold, since views may have replaced or dropped their fields."""
    carried = {name: source.info.features[name] for name in declared_recordings(source)}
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
        self._styles: dict[str, dict[MemberPath, DecodeOptions]] = {}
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


def _settle(image: dict[str, Any], path: MemberPath, options: Options) -> DecodeOptions:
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


def _marked(value: Any, styles: dict[MemberPath, DecodeOptions]) -> Any:
    if type(value) not in _HOLDERS:
        return value
    holder = _HOLDERS[type(value)](value)
    holder.styles = styles
    return holder


class WithOptions(View):
    """One file's source, with its origin, the chosen fields and roles, and the way to decode its images."""

    def __init__(
        self, inner: Source, origin: Origin, options: Options, dialect: object, rgb: Collection[str] = ()
    ) -> None:
        """`dialect` made `inner`, and is None for what anyrec wrote. The fields in `rgb` default to that mode."""
        super().__init__(inner)
        self._dialect = dialect
        self.origin = origin
        self._options = options
        self._hints = inner.info.hints
        self._rgb = rgb
        names = _chosen(inner, origin, options.fields or (), "fields") or list(inner.schema)
        self._roles = dict(self._hints.roles)
        for given, role in options.roles:
            self._roles |= dict.fromkeys(_chosen(inner, origin, (given,), "roles= or masks"), role)
        self.has_chosen_fields = bool(options.fields)
        schema = {name: self._field(name, field) for name, field in inner.schema.items()}
        classes = tuple(inner.info.classes or ())
        label = main_label(schema)
        is_taken = label != "label" and any(field.classes == classes for field in schema.values())
        if classes and label and not is_taken:
            schema[label] = replace(schema[label], classes=schema[label].classes or classes)
        self.schema = {name: schema.get(name, Field("object")) for name in names}
        self._decoding = {name: self._decode_options(name) for name in names}
        self.info = replace(inner.info, origins=[origin])
        if options.fields:
            self.info = replace(self.info, left_out=())

    def _field(self, name: str, field: Field) -> Field:
        if field.kind == "picture" and self._options.mode == "encoded":
            return Field("bytes")
        is_required = self._options.fields and not self._options.as_stored  # a copy must know of the gaps
        return replace(field, optional=field.optional and not is_required).with_role(self._role(name, field))

    def _role(self, name: str, field: Field) -> Role | None:
        role = self._roles.get(name) or field.role or role_by_name(name, field)
        if role == "mask" and field.kind not in ("picture", "array"):
            return None
        return role

    def _decode_options(self, name: str) -> DecodeOptions:
        decoding = self._hints.decoding.get(name, DecodeOptions())._replace(to_8_bit=bool(self._options.mode))
        if self._options.exif is not None:
            decoding = decoding._replace(exif=self._options.exif)
        if self._role(name, Field("picture", role=self.inner.schema.get(name, Field("picture")).role)) == "mask":
            return decoding._replace(mode="mask")
        if name in self._rgb and decoding.mode == "stored":
            decoding = decoding._replace(mode="RGB")
        return decoding._replace(mode=self._options.mode or decoding.mode)

    def in_rgb(self, names: Collection[str]) -> "WithOptions":
        """Return the source with these fields in RGB by default, because other shards hold them in other modes."""
        return type(self)(self.inner, self.origin, self._options, self._dialect, names)

    def samples_entry(self, root: Path, build_id: str) -> CacheEntry:
        """Return the cache entry of all decoded samples. `build_id` stands for code whose version is unknown."""
        code = self._user_code()
        unknown = [name for name, version in code.items() if version is None]
        if unknown:
            log.warning("the samples are cached anew at each open, as %s has no `version`", unknown[0])
            code["build"] = build_id
        versions = code, decoder_versions(), self._hints.find_version()
        return CacheEntry("samples", self.origin.files, self._settings(), root, versions)

    def _settings(self) -> object:
        """Return all that decides the values, but for the files and the code."""
        options = dict(vars(self._options))
        # These may hold credentials. They only lead to files, which have their own names and versions.
        options.pop("storage_options", None)
        options["index"] = bool(self._options.index)
        options["table"] = self._hints.digest  # which has its content
        if isinstance(self._options.sample_axis, Mapping):
            options["sample_axis"] = dict(self._options.sample_axis)
        return self.origin.dialect, self._decoding, options, self.info.classes  # an empty folder is a class too

    def _user_code(self) -> dict[str, object]:
        """Return the versions of the code that has a part in the values and is not anyrec's. None is unknown."""
        code = {name: package_version(name) for name in self._options.allow}
        kind = type(self._dialect)
        if self._dialect is not None and not is_built_in(kind):
            code[f"{kind.__module__}.{kind.__qualname__}"] = getattr(self._dialect, "version", None)
        return code

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None and self.has_chosen_fields:
            fields = list(self.schema)
        columns = self.inner.fetch(positions, fields, pool)
        for name, column in columns.items():
            if type(column) is list and Picture in map(type, column):
                style = self._decoding.get(name) or self._decode_options(name)
                for value in column:
                    if type(value) is Picture:
                        value.style = style
                if self._options.mode == "encoded":
                    column[:] = map(_as_file, column)
        return columns

    def identity(self) -> object:
        identity = [self.origin.dialect, self.origin.samples, self._hints.digest or self.origin.data.digest()]
        if self.info.split:
            identity.append(self.info.split)
        return [tuple(identity)]

    @cached_property
    def cost(self) -> ReadCost:
        return replace(self.inner.cost.of_fields(self.schema), remote=self.origin.data.remote)

    def tiles(self, field: str, pool: Pool) -> Iterator[Tile] | None:
        return self.inner.tiles(field, pool)

    def column(self, field: str, pool: Pool) -> Column:
        """Numbers are kept in the cache, as they may take a pass over the whole file."""
        code = self._user_code()
        is_at_hand = self._hints.has_columns or field in self._hints.table_fields
        if self.schema[field].kind != "number" or None in code.values() or is_at_hand:
            return read_column(self, field, pool)
        is_from_names = field == "label" and self._hints.numbers_classes and self.info.classes
        if not is_from_names:  # which spares a look at every file of class folders
            code["content"] = self._hints.find_version()
        entry = CacheEntry("column", self.origin.files, (field, self._settings()), code=code)
        read = cache(partial(read_column, self, field, pool))

        def build() -> dict[str, Array]:
            column = read()
            if isinstance(column, np.ndarray) and not column.dtype.hasobject:
                return {"column": column}
            return {}

        kept = entry.arrays(build)
        if kept:
            return kept["column"]
        return read()


def _as_file(value: object) -> object:
    """Return an image's file in its place. Bare pixels are encoded for that."""
    if not isinstance(value, Picture):
        return value
    if isinstance(value.data, bytes):
        return value.data
    return file_of(value)


def _chosen(source: Source, origin: Origin, names: tuple[str, ...], option: str) -> list[str]:
    """Return the fields that names stand for: each for a field, or for all fields in a group of that name."""
    chosen = []
    for name in names:
        found = [field for field in source.schema if is_named_by(field, name, source.info.hints.group)]
        if not found and source.schema:
            raise UsageError(f"{origin.data.name} has no field {name!r} (in {option}=), only {list(source.schema)}")
        chosen += found or [name]
    return chosen
