"""Defines the format TFRecord, whose table of records is built once."""

import io
import json
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from anyrec.errors import DataError
from anyrec.formats.base import Format, RepairRequest, Salvage, SalvagedContainer
from anyrec.formats.dialect import Dialect
from anyrec.formats.records import Records
from anyrec.formats.tfrecord.features import Survey, Use
from anyrec.schema import Array
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File, Stream, walking_buffer
from anyrec.storage.naming import Naming

CHECKSUM_BYTES = 4
_HEAD = struct.Struct("<QI")


def _checksum(data: bytes) -> int:
    """Return the CRC-32C, masked as TensorFlow masks it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def stated_size(head: bytes) -> int | None:
    """Return the size of the record that starts with these bytes, or None if none does."""
    if len(head) < _HEAD.size:
        return None
    size, checksum = _HEAD.unpack_from(head)
    if _checksum(head[:8]) != checksum:
        return None
    return int(size)


class TfRecord(Records):
    """A TFRecord file's records. With `lost`, damage ends the list and is noted there."""

    format = "tfrecord"
    agreement: Any = None  # with the files that it is opened with

    def __init__(self, file: File, lost: list[str] | None = None) -> None:
        super().__init__(file)
        self._lost = lost
        table = self._walk() if lost is not None else CacheEntry("frames", [file]).arrays(self._walk)
        self._bounds = table["bounds"]
        self.uses = list(map(Use._make, json.loads(table["uses"].tobytes())))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def location(self, row: int) -> str:
        return f"{self.file.name}, record {row} at offset {self._bounds[row]}"

    def read(self, rows: Array) -> list[bytes]:
        starts = self._bounds[rows] + _HEAD.size
        stored = self.file.read_many(starts.tolist(), (self._bounds[rows + 1] - starts).tolist())
        records = [data[:-CHECKSUM_BYTES] for data in stored]
        for at, record in enumerate(records):
            if _checksum(record) != int.from_bytes(stored[at][-CHECKSUM_BYTES:], "little"):
                raise DataError(
                    f"{self.location(rows[at])}: it fails its checksum. `anyrec verify` lists all bad samples"
                )
        return records

    def _walk(self) -> dict[str, Array]:
        stream = io.BufferedReader(Stream(self.file), walking_buffer(self.file))
        bounds = array("q", [0])
        survey = Survey()
        while bounds[-1] < self.file.size:
            start = bounds[-1]
            size = stated_size(stream.read(_HEAD.size))
            if size is None or start + _HEAD.size + size + CHECKSUM_BYTES > self.file.size:
                problem = f"{self.file.name} is damaged or cut short: no whole record starts at offset {start}"
                if self._lost is None:
                    raise DataError(f"{problem}. Fetch it again, or save the rest with `anyrec repair`")
                self._lost.append(f"all records after {len(bounds) - 1}: {problem}")
                break
            record = stream.read(size)
            if _checksum(record) == int.from_bytes(stream.read(CHECKSUM_BYTES), "little"):
                survey.add(len(bounds) - 1, record)
            bounds.append(start + _HEAD.size + size + CHECKSUM_BYTES)
        return {"bounds": np.array(bounds, np.int64), "uses": survey.stored()}


class TfRecordFormat(Format[TfRecord]):
    """Records end to end, each with checksums of its size and of its bytes."""

    name = TfRecord.format
    naming = Naming(archives=(r".*(\.(tfrecords?|tfrec|record)(\.gz|\.zlib|\.zz)?|-\d{5}-of-\d{5})",))

    def has_signature(self, start: bytes) -> bool:
        return stated_size(start) is not None

    def open(self, file: File) -> TfRecord:
        return TfRecord(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.record_sources import Raw
        from anyrec.formats.record_values import EncodedRecords
        from anyrec.formats.tfrecord.examples import Examples

        return [Examples(), EncodedRecords(), Raw()]

    def agree(self, containers: Sequence[TfRecord]) -> None:
        from anyrec.formats.tfrecord.examples import Agreement

        agreement = Agreement(containers)
        for container in containers:
            container.agreement = agreement

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        return SalvagedContainer(TfRecord(file, request.report.lost))
