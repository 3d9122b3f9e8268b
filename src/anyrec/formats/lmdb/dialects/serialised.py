"""LMDBs with a serialised value for each sample: Python's pairs and records, ASE's structures and Caffe's Datums."""

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from anyrec.codecs import unpickle, values
from anyrec.codecs.encodings import ANNOTATED_DATUM, DATUM, IMAGE, SERIALISED, Encoding, infer_encoding
from anyrec.codecs.image_files import file_type
from anyrec.codecs.protobuf import annotated_datum, datum, encoded_datum
from anyrec.codecs.values import from_ase
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.formats.dialect import Dialect, Evidence, Strength, mostly
from anyrec.formats.lmdb.dialects.samples import data_rows, sample_probes, sample_rows, with_other_records
from anyrec.formats.lmdb.dialects.template import has_template
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.lmdb.writer import LmdbDialectSink, Values
from anyrec.formats.record_sources import RecordSource
from anyrec.formats.record_values import value_source
from anyrec.metadata import Manifest
from anyrec.schema import Array, Options, Picture
from anyrec.sources.base import Source
from anyrec.writing.sink import CHANNELS, EncodedBatch, images_of

PICKLE_PROTOCOL = 4

ZLIB_START = b"\x78"
# fairchem's older writer spelled these as nested lists.
ARRAYS = ("numbers", "positions", "cell", "pbc", "forces", "stress", "tags", "masses", "momenta", "magmoms", "charges")


def _file(value: Any) -> bytes | None:
    """Return the image file that a value holds as bytes or as a vector of uint8, or None."""
    if isinstance(value, np.ndarray) and value.ndim and value.size == len(value) and value.dtype == np.uint8:
        value = value.tobytes()
    if isinstance(value, bytes | bytearray) and file_type(bytes(value[:32])):
        return bytes(value)
    return None


def _label(value: Any) -> Any:
    if type(value) is not int and isinstance(value, np.integer | np.ndarray) and not value.shape:
        return value.item()
    return value


def _pair(record: bytes, allow: Sequence[str] = ()) -> dict[str, Any]:
    value = values.loads(record, allow)
    if isinstance(value, (list, tuple)) and len(value) == 2:
        image, label = value
        if type(image) is bytes:
            return {"image": Picture(image), "label": _label(label)}
        file = _file(image)
        is_pixels = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3)
        if file or is_pixels:
            return {"image": Picture(file or image), "label": _label(label)}
    raise DataError("the value is no (image, label) pair; dialect='records' gives it as it is")


def _is_labelled_file(record: bytes) -> bool:
    sample = _pair(record)
    return bool(_file(sample["image"].data)) and isinstance(sample["label"], int)


def _codec(db: Lmdb) -> str | None:
    """Return the codec of most values, if there is one."""
    encoding = infer_encoding(sample_probes(db))
    if encoding.content in SERIALISED and str(encoding) in (encoding.content, f"{encoding.content} in gzip"):
        return str(encoding)
    return None


class Folder2Lmdb(Dialect):
    """Folder2LMDB's numbered pairs of image and label."""

    name = "folder"

    def detect(self, container: Lmdb) -> Evidence | None:
        codec = _codec(container)
        if not codec or _is_tensorpack(container):
            return None
        if "__keys__" in container and mostly(_pair, sample_probes(container)):
            return Evidence(Strength.MARKED, f"__keys__, and {codec} pairs of image and label")
        if container.first_key.isdigit() and mostly(_pair, sample_probes(container)):
            return Evidence(Strength.FITS, f"numbered {codec} pairs of image and label, without metadata")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        source = RecordSource(container, partial(_pair, allow=options.allow), sample_rows(container), mode="RGB")
        return with_other_records(container, source)


def _is_tensorpack(db: Lmdb) -> bool:
    return db.first_key == b"00000000" and "__len__" not in db


class Tensorpack(Dialect):
    """tensorpack's lists, under keys of eight digits."""

    name = "tensorpack"

    def detect(self, container: Lmdb) -> Evidence | None:
        if not _is_tensorpack(container):
            return None
        codec = _codec(container)
        if not codec:
            return None
        if "__keys__" in container:
            return Evidence(Strength.MARKED, f"eight-digit keys, __keys__ without __len__, and {codec} values")
        if mostly(_is_labelled_file, sample_probes(container)):
            return Evidence(Strength.FITS, f"eight-digit keys and {codec} pairs of image and label, without metadata")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        rows = sample_rows(container)
        if mostly(_is_labelled_file, sample_probes(container)):
            return with_other_records(container, RecordSource(container, partial(_pair, allow=options.allow), rows))
        return with_other_records(container, value_source(container, rows, options, is_serialised=True))


class SerialisedRecords(Dialect):
    """Serialised values of any kind, whose entries are the fields."""

    name = "records"

    def detect(self, container: Lmdb) -> Evidence | None:
        encoding = infer_encoding(sample_probes(container))
        if encoding.is_plain or encoding.content == IMAGE or has_template(container):
            return None
        return Evidence(Strength.LOOKS, f"values are {encoding}")

    def open(self, container: Lmdb, options: Options) -> Source:
        rows = sample_rows(container, names_are_metadata=True)
        return with_other_records(container, value_source(container, rows, options, is_serialised=True))


class FolderSink(LmdbDialectSink):
    """Writes pickled pairs of image file and label, with `__keys__` and `__len__`."""

    dialect = "folder"
    needs: ClassVar = {"image": "bytes", "label": "number"}

    @staticmethod
    def key_of(position: int, key: bytes, field: str) -> bytes:
        return b"%d" % position

    @staticmethod
    def stored_value(record: bytes) -> bytes:
        return bytes(unpickle.loads(record)[0])

    def values(self, batch: EncodedBatch) -> Values:
        files, _ = images_of(batch)
        labels = self.labels(batch, -(2**63), 2**63 - 1)
        return {"image": [pickle.dumps(pair, PICKLE_PROTOCOL) for pair in zip(files, labels, strict=True)]}

    def finish(self, manifest: Manifest) -> None:
        keys = [b"%d" % position for position in range(manifest.count)]
        self.pending.append((b"__keys__", pickle.dumps(keys, PICKLE_PROTOCOL)))
        self.pending.append((b"__len__", pickle.dumps(len(keys), PICKLE_PROTOCOL)))
        super().finish(manifest)


def _row(record: bytes) -> dict[str, Any]:
    row = dict(from_ase(record).items())
    for name in ARRAYS:
        if isinstance(row.get(name), list):
            row[name] = np.array(row[name])
    return row


def _rows(db: Lmdb) -> Array:
    with wrap_parse_errors(f"{db.file.name}: nextid or deleted_ids"):
        deleted = set()
        listed = db.get("deleted_ids")
        if listed:
            deleted = set(from_ase(listed))
        numbers = range(1, from_ase(db.get("nextid") or b""))
    db.check_count(len(numbers) - len(deleted), len(db), "nextid")
    return db.rows_named((b"%d" % number for number in numbers if number not in deleted), "nextid")


class Ase(Dialect):
    """Compressed JSON rows under ids from 1, of which `deleted_ids` names those that are gone."""

    name = "ase"

    def detect(self, container: Lmdb) -> Evidence | None:
        next_id = container.get("nextid")
        if next_id and next_id.startswith(ZLIB_START):
            return Evidence(Strength.MARKED, "a zlib-compressed nextid")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        rows = container.remember("ase", lambda: _rows(container))
        return with_other_records(container, RecordSource(container, _row, rows))


class Caffe(Dialect):
    """Each value is a Datum: an image or an array, and a label. Caffe-SSD's has boxes too."""

    name = "caffe"

    def detect(self, container: Lmdb) -> Evidence | None:
        encoding = infer_encoding(sample_probes(container))
        if encoding in (Encoding(DATUM), Encoding(ANNOTATED_DATUM)):
            return Evidence(Strength.FITS, f"values are {encoding}")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        decode = datum
        if infer_encoding(sample_probes(container)).content == ANNOTATED_DATUM:
            decode = annotated_datum
        return with_other_records(container, RecordSource(container, decode, data_rows(container)))


class CaffeSink(LmdbDialectSink):
    """Writes encoded Datums under numbered keys, as `convert_imageset` does."""

    dialect = "caffe"
    needs: ClassVar = {"image": "bytes", "label": "number"}

    @staticmethod
    def key_of(position: int, key: bytes, field: str) -> bytes:
        return b"%08d_%s" % (position, key)

    @staticmethod
    def stored_value(record: bytes) -> bytes:
        return bytes(datum(record)["image"].data)

    def values(self, batch: EncodedBatch) -> Values:
        if batch.positions.stop > 10**8:
            raise DataError("Caffe's eight-digit keys keep the order of 100 million samples at most; write shards")
        files, heads = images_of(batch)
        labels = self.labels(batch, -(2**31), 2**31 - 1)
        datums = [
            encoded_datum(file, CHANNELS.get(head.mode, 3), head.height, head.width, label)
            for file, head, label in zip(files, heads, labels, strict=True)
        ]
        return {"image": datums}
