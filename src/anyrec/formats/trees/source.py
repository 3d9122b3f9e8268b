"""Reads the files of a tree, and of the archives in it, with each field as its suffix or its content says."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs import values
from anyrec.codecs.encodings import JSON, TEXT, Encoding
from anyrec.formats.members import Members, role_of_pictures, usual_mode
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.formats.record_values import decoded_probes, inferred_part, probes_of
from anyrec.keys import ByteKeys, offsets_of
from anyrec.layouts.names import is_image, recording_role
from anyrec.layouts.patterns import names_of
from anyrec.layouts.stems import archive_folder, stem_of
from anyrec.lazy import cached_property
from anyrec.schema import Absent, Array, Column, Columns, DecodeOptions, Field, Key, Options, Picture, field_of
from anyrec.sources.base import Fields
from anyrec.sources.facts import DialectHints, SourceInfo
from anyrec.storage.file import File
from anyrec.threads import Pool

# WebDataset's suffixes, where the content does not say as much.
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_ENCODINGS = {
    **dict.fromkeys(("txt", "text", "transcript"), Encoding(TEXT)),
    **dict.fromkeys(("json", "jsn"), Encoding(JSON)),
    **dict.fromkeys(("pyd", "pickle", "pkl"), Encoding("pickle")),
}
_MSGPACK = ("mp", "msg", "msgpack", "messagepack")
_RENAMED = {"cls": "label", "txt": "text", "": "data"}


class Nested(Members):
    """A tree's own files, and then those of each archive in it."""

    def __init__(self, outer: Members, rows: Array, open_archive: Callable[[File], Members]) -> None:
        super().__init__(outer.file)
        self.format = outer.format
        self._outer = outer
        self._own_rows = np.delete(np.arange(len(outer)), rows)
        self._inner = [open_archive(outer.file_at(row)) for row in rows.tolist()]
        self.archives = [archive_folder(outer.path(row)) for row in rows.tolist()]
        self._bounds = offsets_of([len(self._own_rows), *map(len, self._inner)])
        self.links = [*outer.links, *self._inside(lambda inner: inner.links)]
        self.empty_folders = [*outer.empty_folders, *self._inside(lambda inner: inner.empty_folders)]
        table = self.remember_all("nested names", self._names)
        self.keys = ByteKeys(table["blob"], table["bounds"])

    def _inside(self, paths_of: Callable[[Members], Sequence[str]]) -> list[str]:
        pairs = zip(self.archives, self._inner, strict=True)
        return [f"{folder}/{path}" for folder, inner in pairs for path in paths_of(inner)]

    def _names(self) -> dict[str, Array]:
        keys = names_of([*map(self._outer.path, self._own_rows.tolist()), *self._inside(Members.paths)])
        return {"blob": keys.blob, "bounds": keys.bounds}

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def files(self) -> list[File]:
        if self._outer.is_folder:  # whose own version knows only names
            return [self.file, *(inner.file for inner in self._inner)]
        return [self.file]

    def read(self, rows: Array) -> list[bytes]:
        owners = self._bounds.searchsorted(rows, "right") - 1
        found = [b""] * len(rows)
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner)
            within = rows[places] - self._bounds[owner]
            contents = self._inner[owner - 1].read(within) if owner else self._outer.read(self._own_rows[within])
            for place, content in zip(places.tolist(), contents, strict=True):
                found[place] = content
        return found

    def file_at(self, row: int) -> File:
        """Return one of the tree's own files."""
        return self._outer.file_at(self._own_rows[row])

    def folders_beside(self, top: str) -> dict[str, list[str]]:
        return self._outer.folders_beside(top)


def parts_of(
    members: Members, rows: Mapping[str, Array], options: Options, by: str = "folder", *, has_label: bool = False
) -> dict[str, Part]:
    """Return the fields whose files are in these rows. `by` says what names them, as in a layout."""
    parts: dict[str, Part] = {}
    for name, own in rows.items():
        part = _part(members, own, name if by == "stem" else "", options)
        public = _RENAMED.get(name, name) if by == "stem" else name or "data"
        if part.field.kind == "picture" and (not name or (has_label and by == "folder" and not parts)):
            public = "image"
        while public in parts or (public != name and public in rows) or (has_label and public == "label"):
            public += "_"
        parts[public] = part._replace(field=replace(part.field, optional=bool((own < 0).any())))
    return parts


def _part(members: Members, rows: Array, suffix: str, options: Options) -> Part:
    last = suffix.rpartition(".")[2]
    if is_image(members.path(rows.max())):
        return Part(Field("picture"), rows, Picture)
    if recording_role(members.path(rows.max())):
        return Part(Field("bytes"), rows, bytes, partial(members.large_file, checksums=options.checksums))
    if last in _INTEGERS:
        return Part(Field("number", "int64"), rows, int)
    if last in _MSGPACK:
        return Part(Field("object"), rows, lambda data: values.from_msgpack(data, options.allow))
    if last in _ENCODINGS:
        encoding = _ENCODINGS[last]
        field = Field("text" if encoding.content == TEXT else "object")
        if encoding.content == "pickle":
            field = field_of(decoded_probes(probes_of(members, rows), encoding, options.allow))
        return Part(field, rows, encoding.decoder(options.allow))
    return inferred_part(members, rows, options.allow)[0]


class TreeSource(PartsSource):
    """Samples whose fields are files, and whose label may come from their names."""

    def __init__(
        self, members: Members, parts: Mapping[str, Part], keys: ByteKeys, labels: Array, classes: list[str]
    ) -> None:
        super().__init__(members, parts)
        self._keys = keys
        self._labels = labels if classes else None
        pictures = {name: np.asarray(part.rows) for name, part in parts.items() if part.field.kind == "picture"}
        for name, own in pictures.items():
            self.schema[name] = self.schema[name].with_role(role_of_pictures(name, members.some_files(own)))
        # Turning a picture would part it from the masks or boxes in its other files.
        exif = (len(parts) == 1 or bool(classes and len(pictures) == 1)) and members.turns_pictures
        decoding = {name: DecodeOptions(usual_mode(members.some_files(own)), exif) for name, own in pictures.items()}
        if classes:
            self.schema["label"] = Field("number", "int64")
        roles = {name: recording_role(members.path(np.asarray(part.rows).max())) for name, part in parts.items()}
        features = {name: {"_type": str(role).title()} for name, role in roles.items() if role}
        hints = DialectHints(decoding)
        self.info = SourceInfo(keyed=True, features=features, hints=hints, find_classes=lambda: classes or None)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if self._labels is None:
            return super().fetch(positions, fields, pool)
        if fields is None:
            fields = list(self.schema)
        files = super().fetch(positions, [name for name in fields if name != "label"], pool)
        return {name: self._labels[positions] if name == "label" else files[name] for name in fields}

    def _with_missing(self, name: str, positions: Array, rows: Array, decode: Callable[[bytes], Any]) -> Column:
        present = iter(self.decoded(rows[rows >= 0], decode))
        return [next(present) if row >= 0 else Absent.FIELD for row in rows.tolist()]

    def key(self, position: int) -> Key:
        return self._keys[position]

    def find(self, key: Key) -> list[int]:
        """A picture is known by its path in a folder, and by its stem in a WebDataset. Either finds it in both."""
        found = self._keys.find(key)
        if found or not isinstance(key, str):
            return found
        return self._by_stem.get(key) or self._keys.find(stem_of(key)) * is_image(key)

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position in range(len(self)):
            key = self._keys[position]
            if isinstance(key, str) and is_image(key):
                positions.setdefault(stem_of(key), []).append(position)
        return positions

    def location(self, position: int) -> str:
        rows = [own[position] for own in self.rows_by_field().values() if own is not None]
        return self.records.location(next(row for row in rows if row >= 0))
