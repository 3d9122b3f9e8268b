"""Makes samples of records whose encoding is told from their content."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.encodings import BYTES, IMAGE, JSON, NUMBER, TEXT, Embedded, Encoding, infer_encoding
from anyrec.codecs.image_files import file_type
from anyrec.codecs.stand_ins import as_text
from anyrec.errors import DataError, UsageError
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.record_sources import Part, PartsSource, RecordsBase, RecordSource, with_info
from anyrec.formats.records import PROBES, Records
from anyrec.layouts.names import SHAPE_FIELDS
from anyrec.layouts.patterns import Template
from anyrec.schema import (
    Absent,
    Array,
    Column,
    Columns,
    Field,
    Key,
    Options,
    Picture,
    evenly_spaced,
    field_of,
    has_picture_fields,
)
from anyrec.sources.base import Fields, Source
from anyrec.sources.views import Extended
from anyrec.threads import Pool

_TEXT = frozenset([str])
MAX_NUMBERED_FIELDS = 32  # a longer list is one value

NUMBER_PROBES = 256  # texts such as a word's label may be all digits for a while
_SHAPE = re.compile(rb"[(\[]?\s*\d{1,6}(?:[ ,x_]+\d{1,6}){1,2}\s*[)\]]?")


def probes_of(records: Records, rows: Array | None, count: int = PROBES) -> list[bytes]:
    """Return a few of the records in these rows, from all over."""
    if rows is None:
        return list(records.probes.values())
    rows = rows[rows >= 0]
    return list(records.probe(rows[evenly_spaced(len(rows), count)]).values())


def decoded_probes(probes: Sequence[bytes], encoding: Encoding, allow: Sequence[str] = ()) -> list[Any]:
    """Return the values of those records that decode."""
    decode = encoding.decoder(allow)
    found = []
    for probe in probes:
        with suppress(DataError):
            found.append(decode(probe))
    return found


def value_source(records: Records, rows: Array | None, options: Options, *, is_serialised: bool = False) -> RecordsBase:
    """Return a sample for each of these rows, whose fields are what its value holds.

    With `is_serialised`, values that bear no mark are taken for pickles or msgpack, and not for bare bytes.
    """
    probes = probes_of(records, rows)
    encoding = infer_encoding(probes)
    if is_serialised and encoding.is_plain:
        encoding = Encoding("pickle")
    source: RecordsBase
    if encoding.content == IMAGE:
        source = PartsSource(records, {"image": Part(Field("picture"), rows, encoding.decoder())})
    elif encoding.content in (BYTES, TEXT, NUMBER):
        encoding = encoding._replace(content=BYTES)
        source = PartsSource(records, {"data": Part(Field("bytes"), rows, encoding.decoder())})
    else:
        source = _Entries(records, rows, encoding, probes, options.allow)
    return with_info(source, inferred=[f"the values are {encoding}"])


class _Entries(RecordSource):
    """Takes each record for a sample: a dict's entries by name, and a short list's by place."""

    def __init__(
        self, records: Records, rows: Array | None, encoding: Encoding, probes: Sequence[bytes], allow: Sequence[str]
    ) -> None:
        self._value_of = encoding.decoder(allow)
        values = decoded_probes(probes, encoding, allow)
        lengths = {len(value) for value in values if isinstance(value, list)}
        is_ragged_json = encoding.content == JSON and len(lengths) > 1
        self._keeps_lists = is_ragged_json or max(lengths, default=0) > MAX_NUMBERED_FIELDS
        self._images: dict[str, Embedded] = {}
        samples = [self._named(value) for value in values]
        for name in {name for sample in samples for name in sample}:
            embedded = Embedded.inferred([sample[name] for sample in samples if name in sample])
            if embedded and embedded.encoding.content == IMAGE:
                self._images[name] = embedded
        super().__init__(records, self._sample, rows)
        self.cost = replace(self.cost, holds_gil=not has_picture_fields(self.schema))

    def _sample(self, record: bytes) -> dict[str, Any]:
        value = self._value_of(record)
        sample = self._named(value)
        if isinstance(value, dict) and len(sample) < len(value):
            raise DataError("two of the record's names are spelled alike")
        for name, item in sample.items():
            if type(item) is bytes and file_type(item):
                sample[name] = Picture(item)
            elif name in self._images and item is not None:
                sample[name] = self._images[name](item)
        return sample

    def _named(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):
            if _TEXT.issuperset(map(type, value)):
                return value
            return {str(as_text(name)): item for name, item in value.items()}
        if isinstance(value, tuple) or (isinstance(value, list) and not self._keeps_lists):
            return {str(at): item for at, item in enumerate(value)}
        return {"value": value}


class EncodedRecords(Dialect):
    """Takes each record for a sample, and its value's entries for the fields."""

    name = "records"

    def detect(self, container: Records) -> Evidence | None:
        encoding = infer_encoding(container.probes.values())
        if encoding.is_plain:
            return None
        return Evidence(Strength.LOOKS, f"values are {encoding}")

    def open(self, container: Records, options: Options) -> Source:
        return value_source(container, None, options, is_serialised=True)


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
    return with_info(source, inferred=inferred)


class TemplateSource(PartsSource):
    """A template's samples. `parts` has the template's field names, and `renamed` the public ones where they differ."""

    def __init__(
        self,
        records: Records,
        template: Template,
        parts: Mapping[str, Part],
        renamed: Mapping[str, str],
        mode: str = "stored",
    ) -> None:
        self._template = template
        self._stored_names: dict[str, str] = {}
        for name in parts:
            public = renamed.get(name, name)
            while name in renamed and public in parts:
                public += "_"
            self._stored_names[public] = name
        super().__init__(records, {public: parts[name] for public, name in self._stored_names.items()}, mode=mode)
        for public, name in self._stored_names.items():
            if (template.fields[name] < 0).any():
                self.schema[public] = replace(self.schema[public], optional=True)

    def key(self, position: int) -> Key:
        return self._template.keys[position]

    def find(self, key: Key) -> list[int]:
        return self._template.keys.find(key)

    def _with_missing(self, name: str, positions: Array, rows: Array, decode: Callable[[bytes], Any]) -> Column:
        stored = self._stored_names[name]
        if not self._template.is_optional(stored):
            key = self._template.name(stored, positions[rows.argmin()])
            raise DataError(f"{self.records.file.name}: the record {key!r} is missing; run `anyrec verify`")
        present = iter(self.decoded(rows[rows >= 0], decode))
        return [next(present) if row >= 0 else Absent.FIELD for row in rows.tolist()]


def with_labels(source: Source, labels: Array, classes: list[str], where: str) -> Source:
    """Add the labels that a pattern takes from the samples' names."""
    if "label" in source.schema:
        raise UsageError(f"{where} has a field 'label' of its own; give the pattern's {{label}} another name")
    hints = replace(source.info.hints, numbers_classes=True)
    info = replace(source.info, hints=hints, find_classes=lambda: classes)
    return Extended(source, {"label": labels}, {"label": Field("number", "int64")}, info)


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
        pixels = Part(Field("picture"), parts[""].rows, bytes)
        sizes = parts[shapes]._replace(decode=_shape)
        super().__init__(records, template, {**parts, "": pixels, shapes: sizes}, {"": "image"})
        self._shapes = shapes
        del self.schema[shapes]

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        columns = super().fetch(positions, fields, pool)
        if "image" in columns:
            shapes = super().fetch(positions, [self._shapes], pool)[self._shapes]
            pairs = zip(columns["image"], shapes, strict=True)
            columns["image"] = self.map_located(bgr_picture, pairs, self._template.fields[""][positions])
        return columns


def bgr_picture(stored: tuple[bytes, Any]) -> Picture:
    """Return the image in a record of bare pixels of OpenCV's order, which comes with its shape."""
    record, shape = stored
    pixels = np.frombuffer(record, np.uint8).reshape(shape)
    if pixels.shape[2:] == (1,):
        pixels = pixels[:, :, 0]
    return Picture(pixels, swapped=pixels.shape[2:] in ((3,), (4,)))
