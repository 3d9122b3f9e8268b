"""The dialects with keys like `FIELD-NUMBER` and a stated count: scene text, and StyleGAN2's sizes."""

import json
import re
from typing import ClassVar

from anyrec.codecs.encodings import JSON, Encoding
from anyrec.codecs.image_files import file_type
from anyrec.errors import DataError
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.lmdb.dialects.samples import ascii_count, with_other_records
from anyrec.formats.lmdb.dialects.template import complete, sorted_by
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.lmdb.writer import LmdbDialectSink, Values
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.formats.record_values import TemplateSource, inferred_part, probes_of
from anyrec.layouts.patterns import Template
from anyrec.metadata import Manifest
from anyrec.schema import Array, Field, Options, Picture, evenly_spaced
from anyrec.sources.base import Source
from anyrec.writing.sink import EncodedBatch, images_of

KEY_NAMES = ("image", "image_hr", "image_lr", "label")
_KEY = re.compile(rb"(\w+)-\d{9}")

_SIZE_KEY = re.compile(rb"(\d{1,5})-\d{5,}")


def numbered_template(db: Lmdb, count: int | None, first: int) -> Template:
    """Return `count` samples from number `first` on, be they there or not. Without a count, up to the last."""
    template = sorted_by(db, "{field:name}-{index:d}")
    if count is None:
        count = int(template.keys.at(len(template) - 1)) + 1 - first
    db.check_count(count, len(db), "count")
    return complete(db, template.numbered(range(first, first + count)))


class _ByFirstRecord(TemplateSource):
    """Takes the key of a sample's first record for the sample's."""

    key = PartsSource.key
    find = PartsSource.find


def _text_in_json(label: bytes) -> str:
    return str(json.loads(label)["text"])


def _is_json(label: bytes) -> bool:
    try:
        return label.startswith(b"{") and {"filename", "text"} <= json.loads(label).keys()
    except (ValueError, RecursionError):
        return False


def _present(db: Lmdb) -> list[str]:
    """Return the names that the numbered keys start with."""
    keys = map(db.keys.at, evenly_spaced(len(db), 16))
    probed = {found[1] for found in map(_KEY.fullmatch, keys) if found}
    return [name for name in KEY_NAMES if name.encode() in probed or f"{name}-000000001" in db]


def _label_part(db: Lmdb, rows: Array, allow: tuple[str, ...]) -> Part:
    """Labels are text, however much they look like numbers or JSON, unless they are files such as masks."""
    part, encoding = inferred_part(db, rows, allow)
    if any(map(_is_json, db.read(rows[rows >= 0][:1]))):  # as MMOCR writes them
        return Part(Field("text"), rows, _text_in_json)
    if encoding.is_plain or encoding.content == JSON:
        return Part(Field("text"), rows, bytes.decode)
    return part


class SceneText(Dialect):
    """Images and texts in records of their own, under keys such as `image-000000001` and `label-000000001`."""

    name = "scene_text"

    def detect(self, container: Lmdb) -> Evidence | None:
        names = _present(container)
        if names and ascii_count(container, "num-samples") is not None:
            return Evidence(Strength.MARKED, f"num-samples, and numbered {' and '.join(names)} keys")
        if len(names) > 1:
            return Evidence(Strength.FITS, "numbered image and label keys, without a count")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        names = _present(container)
        if not names:
            raise DataError(f"{container.file.name} has no image-000000001 or label-000000001; try without dialect=")
        first = 0 if f"{names[0]}-000000000" in container else 1  # some copies of the writer count from 0
        template = numbered_template(container, ascii_count(container, "num-samples"), first)
        parts = {}
        for name in dict.fromkeys([*names, *template.fields]):
            rows = template.fields.get(name)
            if rows is not None:
                parts[name] = _part(container, name, rows, options.allow)
        if not parts:
            raise DataError(f"{container.file.name} has none of the samples that num-samples counts")
        renamed = {}
        if "label" in parts and parts["label"].field.kind == "text":
            renamed["label"] = "text"
        return with_other_records(container, _ByFirstRecord(container, template, parts, renamed, "RGB"))


def _part(db: Lmdb, name: str, rows: Array, allow: tuple[str, ...]) -> Part:
    if name == "label":
        return _label_part(db, rows, allow)
    part, encoding = inferred_part(db, rows, allow)
    if name in KEY_NAMES and encoding == Encoding() and any(map(file_type, probes_of(db, rows))):
        return Part(Field("picture"), rows, Picture)  # most of those that were looked at are damaged
    return part


class SceneTextSink(LmdbDialectSink):
    """Writes numbered images and labels, and `num-samples`."""

    dialect = "scene_text"
    needs: ClassVar = {"image": "bytes", "text": "text"}

    @staticmethod
    def key_of(position: int, key: bytes, field: str) -> bytes:
        if field == "image":
            return b"image-%09d" % (position + 1)
        return b"label-%09d" % (position + 1)

    def values(self, batch: EncodedBatch) -> Values:
        if any(re.search("[\ud800-\udfff]", text) for text in batch.columns["text"].values):
            raise DataError("the text has a lone surrogate, which the UTF-8 of scene_text cannot hold")
        return {"image": images_of(batch)[0], "text": batch.columns["text"].data}

    def finish(self, manifest: Manifest) -> None:
        self.pending.append((b"num-samples", b"%d" % manifest.count))
        super().finish(manifest)


class StyleGan2(Dialect):
    """Image files under keys such as `256-00000`, with a field for each size."""

    name = "stylegan2"

    def detect(self, container: Lmdb) -> Evidence | None:
        if _SIZE_KEY.fullmatch(container.first_key) and ascii_count(container, "length") is not None:
            return Evidence(Strength.MARKED, "a length in ASCII digits, and SIZE-INDEX keys")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        count = ascii_count(container, "length")
        if count is None or not _SIZE_KEY.fullmatch(container.first_key):
            raise DataError(f"{container.file.name} lacks a length or SIZE-INDEX keys; try without dialect=")
        template = numbered_template(container, count, first=0)
        sizes = sorted(filter(str.isdigit, template.fields), key=int, reverse=True)
        parts = {size: Part(Field("picture"), template.fields[size], Picture) for size in sizes}
        renamed = {size: f"image_{size}" for size in sizes} | dict.fromkeys(sizes[:1], "image")
        return with_other_records(container, _ByFirstRecord(container, template, parts, renamed, "RGB"))
