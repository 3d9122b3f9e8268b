"""RecordIO as MXNet's im2rec and SageMaker write it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs import irheader
from anyrec.codecs.image_files import file_type
from anyrec.codecs.irheader import Unpacked, objects_of, whole
from anyrec.codecs.protobuf import sagemaker_record
from anyrec.errors import DataError
from anyrec.formats.dialect import Dialect, Evidence, Strength, mostly
from anyrec.formats.record_sources import RecordsBase, RecordSource
from anyrec.formats.record_values import probes_of
from anyrec.formats.recordio.frames import Checksums
from anyrec.formats.recordio.reader import RecordIO
from anyrec.keys import NumberKeys
from anyrec.schema import Array, Columns, Field, Options, Picture, field_of
from anyrec.sources.base import Fields, Source
from anyrec.storage.file import File
from anyrec.threads import Pool

Readers = dict[str, Callable[[Unpacked], Any]]

CLASS_COLUMN = 0  # of an object's row in a detection label
BOX_COLUMNS = slice(1, 5)


def headers(records: RecordIO) -> dict[int, Unpacked]:
    """Return the probed records that can have an IRHeader, by row."""
    unpacked = {row: irheader.try_unpack(record) for row, record in records.probes.items()}
    return {row: header for row, header in unpacked.items() if header}


def has_images(records: RecordIO) -> bool:
    """Tell whether any probed record is an IRHeader and an image file."""
    return any(file_type(header.body) for header in headers(records).values())


def ids_are_keys(records: RecordIO) -> bool:
    """Tell whether most probed records have their key as their id."""
    pairs = [(header.id, records.keys[row]) for row, header in headers(records).items()]
    return any(header_id for header_id, _ in pairs) and mostly(lambda pair: pair[0] == pair[1], pairs)


def _label(header: Unpacked) -> Any:
    if isinstance(header.label, np.ndarray):
        return header.label
    return whole(header.label)


class HeaderSource(RecordsBase):
    """Samples that are an IRHeader and a body. `readers` makes each field but the body from the header."""

    records: RecordIO

    def __init__(
        self, records: RecordIO, rows: Array | None, readers: Readers, options: Options, sidecars: Sequence[File] = ()
    ) -> None:
        super().__init__(records, rows)
        probes = probes_of(records, rows)
        found = list(filter(None, map(irheader.try_unpack, probes)))
        self._checksums = _checksums_to_check(probes, options)
        self._keys = _keys_to_check(records)
        self._readers: Readers
        if any(file_type(header.body) for header in found) or not found:
            self._readers = {"image": lambda header: Picture(header.body)}
            self.schema = {"image": Field("picture")}
        else:
            self._readers = {"data": lambda header: header.body}
            self.schema = {"data": Field("bytes")}
        self._readers |= readers
        self.info = self._hinted("RGB", sidecars)
        for name, reader in readers.items():
            field = field_of([reader(header) for header in found] or [0])
            if field == Field("number", "float64"):
                field = Field("number", "float32")  # as the header stores it
            self.schema[name] = field

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        rows = self.rows_at(positions)
        found = self.map_located(irheader.unpack, self.records.read(rows, self._checksums), rows)
        if self._keys is not None:
            self._check_ids(found, self._keys[rows], rows)
        return {name: self.map_located(self._readers[name], found, rows) for name in fields}

    def _check_ids(self, found: list[Unpacked], keys: Array, rows: Array) -> None:
        ids = np.array([header.id for header in found], np.uint64)
        stale = (ids != keys.astype(np.uint64)) & (keys >= 0)
        if stale.any():
            at = stale.argmax()
            raise DataError(
                f"{self.records.location(rows[at])}: the record there has the id {ids[at]}. "
                "The index is stale or the record is damaged; run `anyrec verify`"
            )


def _checksums_to_check(probes: Iterable[bytes], options: Options) -> Checksums:
    if not options.checksums:
        return Checksums.NONE
    if mostly(irheader.has_checksum, probes):  # then a record without one is damaged
        return Checksums.ALL
    return Checksums.WHERE_PRESENT


def _keys_to_check(records: RecordIO) -> Array | None:
    """Return the keys, where each must equal its record's id. An index made by counting says nothing about ids."""
    if records.counted or not isinstance(records.keys, NumberKeys):
        return None
    if ids_are_keys(records):
        return records.keys.numbers
    ids = [header.id for header in headers(records).values()]
    if len(set(ids)) == len(ids) > 1 and all(header_id in records for header_id in ids) and records.index:
        raise DataError(
            f"{records.index.name} is stale: the records' ids are its keys, but it gives them other offsets. "
            "Rebuild it with `anyrec index --keys id`"
        )
    return None


class Im2rec(Dialect):
    """Each record is an IRHeader with the label, and an image file or other data."""

    name = "im2rec"

    def detect(self, container: RecordIO) -> Evidence | None:
        if has_images(container):
            return Evidence(Strength.LOOKS, "records hold an IRHeader and an image")
        if len(headers(container)) == len(container.probes) and ids_are_keys(container):
            return Evidence(Strength.LOOKS, "records start with an IRHeader whose id is their key")
        return None

    def open(self, container: RecordIO, options: Options) -> Source:
        return HeaderSource(container, None, {"label": _label}, options)


def _columns(which: slice | int, dtype: str, header: Unpacked) -> Array:
    return objects_of(header)[:, which].astype(dtype, order="C")


class _Detections(HeaderSource):
    def __init__(self, records: RecordIO, options: Options) -> None:
        boxes = partial(_columns, BOX_COLUMNS, "float32")
        classes = partial(_columns, CLASS_COLUMN, "int64")
        super().__init__(records, None, {"boxes": boxes, "classes": classes, "label": _label}, options)
        self.schema |= {name: Field("array", self.schema[name].dtype) for name in ("boxes", "classes", "label")}
        self.schema["label"] = self.schema["label"].with_role("fixed")  # the header and the rows, as they are stored


class Detection(Dialect):
    """Each record is an image file, and a label with a row for each box."""

    name = "detection"

    def detect(self, container: RecordIO) -> Evidence | None:
        try:
            objects = [objects_of(header) for header in headers(container).values()]
        except DataError:
            return None
        boxes = np.concatenate([np.empty((0, 4)), *(found[:, BOX_COLUMNS] for found in objects)])
        if len(boxes) and (boxes[:, :2] <= boxes[:, 2:]).all() and has_images(container):
            return Evidence(Strength.FITS, "labels hold a header and a row per box")
        return None

    def open(self, container: RecordIO, options: Options) -> Source:
        return _Detections(container, options)


class SageMaker(Dialect):
    """Each record is a protobuf message with features and labels."""

    name = "sagemaker"

    def detect(self, container: RecordIO) -> Evidence | None:
        if mostly(sagemaker_record, container.probes.values()):
            return Evidence(Strength.FITS, "records are protobuf messages with features and labels")
        return None

    def open(self, container: RecordIO, options: Options) -> Source:
        return RecordSource(container, sagemaker_record)
