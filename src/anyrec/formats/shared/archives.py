"""Reads the members of a tar or zip file: as WebDataset groups them, as class folders, or by a template."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.encodings import JSON, TEXT, Encoding
from anyrec.errors import DataError
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.members import Members, are_masks
from anyrec.formats.record_sources import Part, RecordsBase
from anyrec.formats.record_values import value_source
from anyrec.formats.shared.archive_layout import Layout, is_note, layout_of
from anyrec.formats.shared.class_folders import ClassFolders
from anyrec.formats.template_source import TemplateSource, inferred_part, template_source
from anyrec.keys import ByteKeys
from anyrec.layouts.templates import Template, apply_pattern, are_unused
from anyrec.schema import DecodeOptions, Field, Options, Picture
from anyrec.sources.base import Source
from anyrec.storage.folders import is_image

MAX_NAMED = 100
_FOLDER_PATTERN = re.compile(r"([^{}*]*/)?\{key\}")
_MASK = re.compile(r"(?:mask|seg)\w*\.png|masks|labels")
_BY_SUFFIX: dict[str, tuple[Field, Callable[[bytes], Any]]] = {
    "cls": (Field("number", "int64"), int),
    "txt": (Field("text"), Encoding(TEXT).decoder()),
    "json": (Field("object"), Encoding(JSON).decoder()),
}
_RENAMED = {"cls": "label", "txt": "text"}


class Archive(Dialect):
    """Takes the files that share a stem for a sample, or else each image for one of the class that its folder names."""

    name = "archive"
    takes_pattern = True

    def __init__(self, *, keeps_top_folder: bool) -> None:
        """WebDataset's keys include a folder that holds everything."""
        self._keeps_top_folder = keeps_top_folder

    def detect(self, container: Members) -> Evidence:
        return Evidence(Strength.FALLBACK, "files that share a stem are a sample, or folders are classes")

    def open(self, container: Members, options: Options) -> Source:
        if not len(container):
            raise DataError(f"{container.file.name} holds no files")
        chosen = _FOLDER_PATTERN.fullmatch(options.pattern or "{key}")
        source: RecordsBase
        if chosen:
            layout = container.remember_all(f"layout {options.pattern}", lambda: self._layout(container, options))
            source = _source(container, layout, options)
        else:
            source = _by_pattern(container, str(options.pattern), options)
        source.info = replace(source.info, hints=replace(source.info.hints, masks=_masks(container, source)))
        return _with_others(container, source)

    def _layout(self, members: Members, options: Options) -> Layout:
        names = [name.decode(errors="surrogateescape") for name in members.keys.stored()]
        return layout_of(names, options.pattern, members.file.name, keeps_top_folder=self._keeps_top_folder)


def _source(members: Members, layout: Layout, options: Options) -> RecordsBase:
    if "pattern" in layout:
        return _by_pattern(members, str(layout["pattern"][0]), options)
    if "classes" in layout:
        keys = ByteKeys(layout["blob"], layout["bounds"])
        return ClassFolders(members, layout["rows"], keys, layout["classes"], layout["labels"])
    template = Template.from_arrays(members.keys, layout)
    parts = {suffix: _part(members, template, suffix, options) for suffix in template.fields}
    source = _Grouped(members, template, parts, _RENAMED | {"": "data"})
    decoding = {name: DecodeOptions(members.mode_of(template.fields[name])) for name in parts.keys() & {"image"}}
    source.info = replace(source.info, hints=replace(source.info.hints, decoding=decoding))
    return source


class _Grouped(TemplateSource):
    def _missing_name(self, field: str, position: int) -> str | bytes:
        return f"{self.key(position)!s}.{field}"


def _part(members: Members, template: Template, suffix: str, options: Options) -> Part:
    rows = template.fields[suffix]
    last = suffix.rpartition(".")[2]
    if suffix == "image" or is_image(f".{last}"):
        part = Part(Field("picture"), rows, Picture)
    elif last in _BY_SUFFIX:
        field, decode = _BY_SUFFIX[last]
        part = Part(field, rows, decode)
    else:
        part, _ = inferred_part(members, rows, options.allow)
    return part._replace(field=replace(part.field, optional=template.is_optional(suffix)))


def _by_pattern(members: Members, pattern: str, options: Options) -> RecordsBase:
    arrays = members.remember_all(pattern, lambda: apply_pattern(members.keys, pattern, members.file.name).to_arrays())
    template = Template.from_arrays(members.keys, arrays)
    if not template.pattern.has_field:
        return value_source(members, template.fields[""], options)
    return template_source(members, template, options.allow)


def _masks(members: Members, source: RecordsBase) -> list[str]:
    masks = []
    for name, rows in source.rows_by_field().items():
        is_image_field = name in source.schema and source.schema[name].kind == "picture"
        if name and is_image_field and (_MASK.fullmatch(name) or are_masks(name, members.some_files(rows))):
            masks.append(name)
    return masks


def _with_others(members: Members, source: RecordsBase) -> Source:
    """Have the source list the members that no sample holds."""
    is_other = are_unused(len(members), source.rows_by_field().values())
    others = [str(members.keys[row]) for row in np.flatnonzero(is_other)[:MAX_NAMED].tolist()]
    left_out = [name for name in others if not is_note(name)] + list(members.links[:MAX_NAMED])
    source.info = replace(source.info, metadata=list(filter(is_note, others)), left_out=left_out)
    return source
