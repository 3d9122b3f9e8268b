"""Defines the format TFRecord, and reads records that are `tf.train.Example` or `SequenceExample` messages."""

import io
import json
import posixpath
import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import google_crc32c
import numpy as np

from anyrec.codecs.protobuf import example
from anyrec.errors import DataError, FormatError
from anyrec.formats.base import Format, RepairRequest, Salvage, SalvagedContainer
from anyrec.formats.dialect import Dialect, Evidence, Strength, mostly
from anyrec.formats.members import role_of_pictures, usual_mode
from anyrec.formats.record_sources import Raw, RecordsBase
from anyrec.formats.records import Records
from anyrec.formats.tfrecord.features import Description, Feature, Survey, Use
from anyrec.schema import Array, Columns, DecodeOptions, Options, columns_of, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, SourceInfo, is_named_by
from anyrec.sources.options import Declared
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File, Stream, walking_buffer
from anyrec.storage.naming import Naming
from anyrec.threads import Pool

PROBES = 32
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
        records = self.file.read_many(starts.tolist(), (self._bounds[rows + 1] - starts).tolist())
        for at, stored in enumerate(records):
            records[at] = stored[:-CHECKSUM_BYTES]  # in place, or a window would be held twice
            if _checksum(records[at]) != int.from_bytes(stored[-CHECKSUM_BYTES:], "little"):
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


class Agreement:
    """What the files that are opened together hold, so that all of them read a feature alike."""

    def __init__(self, shards: Sequence[TfRecord]) -> None:
        self.descriptions: dict[str, Description] = {}  # by folder
        self.files: defaultdict[str, list[bytes]] = defaultdict(list)  # some strings of each feature
        filled = [shard for shard in shards if shard.uses]
        probed = [filled[at] for at in evenly_spaced(len(filled), PROBES)]
        for shard in probed:
            self._probe(shard, evenly_spaced(len(shard), PROBES // len(probed)))
        self.uses: defaultdict[str, set[Use]] = defaultdict(set)
        for shard in filled:
            for use in shard.uses:
                self.uses[use.name].add(use._replace(row=0))
                if use.size and use.kind in ("text", "bytes") and not self.files[use.name]:
                    self._probe(shard, np.array([use.row]))

    def _probe(self, shard: TfRecord, rows: Array) -> None:
        for row in rows:
            with suppress(DataError):
                for name, held in example(shard.read(np.array([row]))[0]).items():
                    for values in held[:4] if isinstance(held, tuple) else [held]:
                        if isinstance(values, list):
                            self.files[name] += values[:4]

    def description_of(self, shard: TfRecord) -> Description:
        """Return what TFDS says of a shard's folder."""
        folder = posixpath.dirname(shard.file.name)
        if folder not in self.descriptions:
            self.descriptions[folder] = Description(shard.file)
        return self.descriptions[folder]


class Examples(Dialect):
    """Takes the features for the fields. One that always has a single value gives that value."""

    name = "example"

    def detect(self, container: TfRecord) -> Evidence | None:
        if mostly(partial(example, thorough=True), container.probes.values()):
            return Evidence(Strength.FITS, "records are Example messages")
        return None

    def open(self, container: TfRecord, options: Options) -> Source:
        agreement = container.agreement or Agreement([container])
        description = agreement.description_of(container)
        own = {use.name for use in container.uses}
        features = {}
        for stored, uses in sorted(agreement.uses.items()):
            name = description.field_of(stored)
            is_here = stored in own or any(use.optional for use in uses)
            if name is None or not is_here:
                continue
            try:
                features[name] = Feature(list(uses), description.features.get(name), agreement.files[stored], options)
            except FormatError as error:
                if any(is_named_by(name, wanted, None) for wanted in options.fields or [name]):
                    raise FormatError(f"{container.file.name}: {error}") from None
        return Declared(_ExampleSource(container, features, description), options)


class _ExampleSource(RecordsBase):
    def __init__(self, container: TfRecord, features: dict[str, Feature], description: Description) -> None:
        super().__init__(container, None)
        self._features = features
        self.schema = {name: feature.field for name, feature in features.items()}
        images = {name: features[name].files for name, field in self.schema.items() if field.kind == "picture"}
        decoding = {name: DecodeOptions(usual_mode(files)) for name, files in images.items()}
        roles = {
            name: role_of_pictures(name, feature.files) for name, feature in features.items() if feature.holds_images
        }
        described: dict[str, Any] = {}
        for name, feature in features.items():
            stated = description.features.get(name)
            if stated and stated.kind == "LabeledImage":
                roles[name] = "mask"
            if stated and name in images and stated.shape[-1:] == (3,):
                decoding[name] = DecodeOptions("RGB")
            if feature.holds_images and name not in images:
                image = {"_type": "Image", "mode": usual_mode(feature.files), "exif": False}
                described[name] = [image | {"mask": roles.pop(name) == "mask"}]
            elif stated and stated.classes:
                described[name] = {"_type": "ClassLabel", "names": stated.classes}
        # Other shards have a part in the types, and so in what the cache holds.
        version = repr([self.schema, [str(feature.encoding) for feature in features.values()]])
        hints = DialectHints(decoding, roles, sidecars=description.files, find_version=lambda: version)
        self.info = SourceInfo(features=described, hints=hints)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        wanted = [(name, feature) for name, feature in self._features.items() if fields is None or name in fields]

        def decode(record: bytes) -> dict[str, Any]:
            held = example(record)
            return {name: feature(held) for name, feature in wanted if feature.name in held}

        return columns_of(self.decoded(positions, decode), fields)


class TfRecordFormat(Format[TfRecord]):
    """Records end to end, each with checksums of its size and of its bytes."""

    name = TfRecord.format
    naming = Naming(archives=(r".*(\.(tfrecords?|tfrec|record)(\.gz|\.zlib|\.zz)?|-\d{5}-of-\d{5})",))

    def has_signature(self, start: bytes) -> bool:
        return stated_size(start) is not None

    def open(self, file: File) -> TfRecord:
        return TfRecord(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.record_values import EncodedRecords

        return [Examples(), EncodedRecords(), Raw()]

    def agree(self, containers: Sequence[TfRecord]) -> None:
        agreement = Agreement(containers)
        for container in containers:
            container.agreement = agreement

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        return SalvagedContainer(TfRecord(file, request.report.lost))
