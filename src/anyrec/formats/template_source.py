"""Reads samples whose fields are records of their own, which a template has sorted."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.encodings import BYTES, NUMBER, Encoding, infer_encoding
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.formats.record_values import decoded_probes, probes_of
from anyrec.formats.records import Records
from anyrec.layouts.templates import Template
from anyrec.schema import Absent, Array, Column, Columns, Field, Key, Picture, field_of
from anyrec.sources.base import Fields, Source, View
from anyrec.threads import Pool

NUMBER_PROBES = 256  # texts such as a word's label may be all digits for a while
SHAPE_FIELDS = ("meta", "shape", "size", "dims")
_SHAPE = re.compile(rb"[(\[]?\s*\d{1,6}(?:[ ,x_]+\d{1,6}){1,2}\s*[)\]]?")


def inferred_part(records: Records, rows: Array, allow: tuple[str, ...]) -> tuple[Part, Encoding]:
    """Return the field that the records in these rows hold, judged by their content."""
    probes = probes_of(records, rows)
    encoding = infer_encoding(probes)
    if encoding.content == NUMBER:
        probes = probes_of(records, rows, NUMBER_PROBES)
        encoding = infer_encoding(probes)
    field = field_of(decoded_probes(probes, encoding, allow))
    return Part(field, rows, encoding.decoder(allow)), encoding


def template_source(records: Records, template: Template, allow: tuple[str, ...]) -> "TemplateSource":
    """Return a template's samples, with each field as its content says."""
    found = {name: inferred_part(records, rows, allow) for name, rows in template.fields.items()}
    parts = {name: part for name, (part, _) in found.items()}
    inferred = [f"pattern={template.pattern.text!r}"]
    inferred += [f"{name or 'the main record'} is {encoding}" for name, (_, encoding) in found.items()]
    shapes = next((name for name in SHAPE_FIELDS if _gives_shapes(records, parts, name)), None)
    source: TemplateSource
    if shapes:
        source = _BarePixels(records, template, parts, shapes)
        inferred.append(f"{shapes} has the shapes of bare pixels, taken for OpenCV's BGR")
    else:
        main = "image" if "" in found and found[""][0].field.kind == "picture" else "data"
        source = TemplateSource(records, template, parts, {"": main})
    source.info = replace(source.info, inferred=inferred)
    return source


class TemplateSource(PartsSource):
    """A template's samples. `parts` has the template's field names, and `renamed` the public ones where they differ."""

    def __init__(
        self, records: Records, template: Template, parts: Mapping[str, Part], renamed: Mapping[str, str] = {}
    ) -> None:
        self._template = template
        self._stored_names = {name: name for name in parts if name not in renamed}
        for name in parts.keys() & renamed.keys():
            public = renamed[name]
            while public in self._stored_names:
                public += "_"
            self._stored_names[public] = name
        order = list(parts)
        names = sorted(self._stored_names, key=lambda public: order.index(self._stored_names[public]))
        super().__init__(records, {public: parts[self._stored_names[public]] for public in names})
        for public, name in self._stored_names.items():
            if (template.fields[name] < 0).any():
                self.schema[public] = replace(self.schema[public], optional=True)

    def key(self, position: int) -> Key:
        return self._template.keys[position]

    def find(self, key: Key) -> list[int]:
        return self._template.keys.find(key)

    def _missing_name(self, field: str, position: int) -> str | bytes:
        return self._template.name(field, position)

    def _with_missing(self, name: str, positions: Array, rows: Array, decode: Callable[[bytes], Any]) -> Column:
        stored = self._stored_names[name]
        if not self._template.is_optional(stored):
            key = self._missing_name(stored, positions[rows.argmin()])
            raise DataError(f"{self.records.file.name}: the record {key!r} is missing; run `anyrec verify`")
        present = iter(self.decoded(rows[rows >= 0], decode))
        return [next(present) if row >= 0 else Absent.FIELD for row in rows.tolist()]


class WithLabels(View):
    """Adds the labels that a pattern takes from the samples' names."""

    def __init__(self, inner: Source, labels: Array, classes: list[str], where: str) -> None:
        super().__init__(inner)
        if "label" in inner.schema:
            raise UsageError(f"{where} has a field 'label' of its own; give the pattern's {{label}} another name")
        self._labels = labels
        self.schema = inner.schema | {"label": Field("number", "int64")}
        hints = replace(inner.info.hints, numbers_classes=True)
        self.info = replace(inner.info, hints=hints, find_classes=lambda: classes)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            return {**self.inner.fetch(positions, None, pool), "label": self._labels[positions]}
        columns = self.inner.fetch(positions, [name for name in fields if name != "label"], pool)
        columns["label"] = self._labels[positions]
        return {name: columns[name] for name in fields}


def _shape(record: bytes) -> list[int]:
    return list(map(int, re.findall(rb"\d+", record)))


def _gives_shapes(records: Records, parts: Mapping[str, Part], name: str) -> bool:
    """Tell whether a field spells out the shapes of the main records, as ESRGAN's `KEY.meta` does."""
    if name not in parts or "" not in parts or parts[""].field.kind not in (BYTES, "text"):
        return False
    both = np.stack([parts[""].rows, parts[name].rows])  # type: ignore[list-item]
    both = both[:, (both >= 0).all(axis=0)]
    pairs = list(zip(*(probes_of(records, rows) for rows in both), strict=False))
    fitting = [_SHAPE.fullmatch(shape) and math.prod(_shape(shape)) == len(data) for data, shape in pairs]
    return 2 * sum(map(bool, fitting)) > len(pairs)


class _BarePixels(TemplateSource):
    """Gives the main records as `image`, in the shapes that another field has."""

    def __init__(self, records: Records, template: Template, parts: Mapping[str, Part], shapes: str) -> None:
        replaced = {
            "": Part(Field("picture"), parts[""].rows, bytes),
            shapes: parts[shapes]._replace(decode=_shape),
        }
        super().__init__(records, template, {**parts, **replaced}, {"": "image"})
        self._shapes = shapes
        del self.schema[shapes]

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        columns = super().fetch(positions, fields, pool)
        if "image" in columns:
            shapes = super().fetch(positions, [self._shapes], pool)[self._shapes]
            columns["image"] = list(map(self._picture, positions, columns["image"], shapes))
        return columns

    def _picture(self, position: int, record: bytes, shape: list[int]) -> Picture:
        with wrap_parse_errors(self.location(position)):
            return bgr_picture(record, shape)


def bgr_picture(record: bytes, shape: Any) -> Picture:
    """Return the image in bare pixels of OpenCV's order."""
    pixels = np.frombuffer(record, np.uint8).reshape(shape)
    if pixels.shape[2:] == (1,):
        pixels = pixels[:, :, 0]
    return Picture(pixels, swapped=pixels.shape[2:] in ((3,), (4,)))
