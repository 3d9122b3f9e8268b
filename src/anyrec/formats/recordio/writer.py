"""Writes RecordIO files, with the main field in each record and all else in a sidecar, and reads them back."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs import irheader
from anyrec.errors import DataError
from anyrec.formats.dialect import mostly
from anyrec.formats.recordio.frames import HEAD, MAGIC_BYTES, Checksums, checked_records, frames, read_record
from anyrec.formats.recordio.reader import RecordIO, index_name
from anyrec.metadata import NATIVE_DIALECT, SIDECAR_SUFFIX, Manifest, Metadata
from anyrec.schema import Array, Columns, Field, Kind, kind_of
from anyrec.sources.base import Fields, Source
from anyrec.sources.views import Selected
from anyrec.storage.file import File
from anyrec.threads import Pool
from anyrec.writing.journal import Journal
from anyrec.writing.sink import EncodedBatch, Places, SidecarSink, Store, main_first, places_from

INSIGHTFACE = "insightface"  # the one other dialect that is written
METADATA_BYTES = 40  # a frame, an IRHeader and two labels: too few for any image

LARGEST_FLOAT32 = 3.4e38


def is_metadata(record: bytes) -> bool:
    """Tell whether a record is InsightFace's header or an identity: two labels without a body."""
    header = irheader.try_unpack(record)
    return header is not None and not header.body and np.shape(header.label) == (2,)


def check_size(file: File, manifest: Manifest) -> None:
    """Raise if the file is not the one that the manifest in its sidecar describes."""
    if manifest.data_bytes != file.size:
        raise DataError(
            f"{file.name} has {file.size} bytes, but anyrec wrote {manifest.data_bytes}. "
            "If it is cut short or damaged, `anyrec repair` saves what is valid; "
            f"if another tool wrote it anew, delete {file.basename}{SIDECAR_SUFFIX}"
        )


def whole_of(subset: RecordIO) -> RecordIO:
    """Return all records of a file that was opened through the caller's index."""
    whole = RecordIO(subset.file)
    if whole.files[-1].name == subset.files[-1].name:
        whole.index = None  # the file's own index is the subset
    return whole


def subset_of(source: Source, subset: RecordIO, metadata: Metadata) -> Source:
    """Return the samples whose records the caller's index names, in its order."""
    starts = _sample_offsets(subset, metadata)
    order = np.argsort(starts, kind="stable")  # a damaged row may be out of order
    positions: Array = order.take(starts.searchsorted(subset.offsets, sorter=order), mode="clip")
    is_sample = starts[positions] == subset.offsets
    is_record = is_sample.copy()
    if metadata.manifest.dialect == INSIGHTFACE:  # its header and identities follow the samples
        distances = subset.file.size - subset.offsets
        is_record |= (subset.offsets > starts[-1]) & (distances % METADATA_BYTES == 0)
    if not is_record.all():
        raise DataError(
            f"{subset.files[-1].name} does not fit {subset.location(int(is_record.argmin()))}: no sample starts there. "
            "Copy the lines that you want from the file's own index"
        )
    positions = positions.compress(is_sample)
    if np.array_equal(positions, np.arange(len(source))):
        return source
    return Selected(source, positions)


def _sample_offsets(records: RecordIO, metadata: Metadata) -> Array:
    for number, field in metadata.manifest.inline_fields.items():
        if field.kind != "number":
            return metadata.table[f"offset{number}"].astype(np.int64)
    return records.scanned.offsets  # samples of numbers alone have no offsets in the metadata


def refuse_lost_sidecar(container: RecordIO) -> None:
    """Raise if a file without metadata holds records that anyrec wrote, which alone would pass for other samples."""
    if not mostly(irheader.has_checksum, container.probes.values()):
        return
    if _has_insightface_layout(container):
        return
    sidecar = container.file.basename + SIDECAR_SUFFIX
    cause = "is missing. Copy it beside the file"
    if container.file.may_hide(sidecar):
        cause = "is missing or withheld by the server (a signed URL covers one object). Get access to both"
    raise DataError(
        f"{container.file.name} holds records that anyrec wrote, but {sidecar}, which has their keys, classes and "
        f'further fields, {cause}, or pass dialect="im2rec" (--dialect im2rec) for the bare records'
    )


def _has_insightface_layout(records: RecordIO) -> bool:
    """Tell it by the records. A `property` file alone proves nothing, since it may be a neighbour's."""
    file = records.file
    last = file.peek(max(0, file.size - METADATA_BYTES), METADATA_BYTES)
    if last.startswith(MAGIC_BYTES) and is_metadata(last[HEAD.size :]):
        return True
    too_many_for_a_header = len(records) >= irheader.EXACT_UP_TO // 2
    return too_many_for_a_header and file.sibling("property") is not None


def header_ids(file: File) -> Iterator[int]:
    """Yield each record's number in the index. The headers have it too, and unlike the `.idx` they have checksums."""
    offset = 0
    while offset < file.size:
        record, offset = read_record(file, offset)
        yield signed(irheader.unpack(record).id)


def signed(header_id: int) -> int:
    """Return the index key that a header's unsigned id stands for."""
    if header_id >= 2**63:
        return header_id - 2**64
    return header_id


class Bodies(Source):
    """The bodies of a RecordIO file's records. The metadata has their offsets, so a bad `.idx` misleads nobody."""

    def __init__(self, file: File, metadata: Metadata, *, checksums: bool) -> None:
        self._file = file
        self._metadata = metadata
        self._checksums = Checksums.ALL if checksums else Checksums.NONE
        self._field_number = next(iter(metadata.manifest.inline_fields), None)
        self.schema = {field.name: Field("bytes") for field in metadata.manifest.inline_fields.values()}

    def __len__(self) -> int:
        return len(self._metadata)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        table = self._metadata.table
        offsets = table[f"offset{self._field_number}"][positions].tolist()
        sizes = table[f"size{self._field_number}"][positions].tolist()

        def locate(at: int) -> str:
            return f"{self._file.name}, key {self._metadata.keys[positions[at]]!r} at offset {offsets[at]}"

        stretches = [memoryview(stretch) for stretch in self._file.read_many(offsets, sizes)]
        records = checked_records(self._file, offsets, sizes, stretches, self._checksums, locate)
        bodies = list(map(irheader.body_of, records))
        return dict.fromkeys(fields or (), bodies)


class RecSink(SidecarSink):
    """Writes records of an IRHeader and the sample's main field, and their index."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self.data = journal.open_file(path)
        self.index = journal.open_file(path.with_name(index_name(path.name)))

    @classmethod
    def names(cls, name: str) -> list[str]:
        return [name + SIDECAR_SUFFIX, index_name(name), name]

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        return main_first(kinds)[:1]

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        labels: Iterable[Any] = [0] * len(batch.keys)
        if "label" in batch.columns:
            labels = batch.columns["label"].values
        put = self.records(batch.index_keys, map(_header_label, labels), batch.main_data(inline))
        return lambda: dict.fromkeys(inline, put())

    def taken_numbers(self) -> Iterable[int] | None:
        if self.dialect != NATIVE_DIALECT:
            return None
        return self._listed_numbers()

    def _listed_numbers(self) -> Iterator[int]:
        self.index.send().result()
        with self.index.path.open("rb") as lines:
            yield from (int(line.split()[0]) for line in lines)

    def records(
        self, keys: Sequence[int], labels: Iterable[float | Array], bodies: Sequence[bytes]
    ) -> Callable[[], Places]:
        """Frame the records, and return a function that appends them and their index lines."""
        heads = [irheader.head(label, key % 2**64, body) for key, label, body in zip(keys, labels, bodies, strict=True)]
        framed, sizes = frames(heads, bodies)

        def put() -> Places:
            places = places_from(self.data.append(framed), sizes)
            self.index.append(b"".join(map(b"%d\t%d\n".__mod__, zip(keys, places[0], strict=True))))
            return places

        return put

    def finish(self, manifest: Manifest) -> None:
        super().finish(replace(manifest, data_bytes=self.data.size))


def _header_label(label: Any) -> float | Array:
    """Return the label for MXNet, which is NaN where float32 would make it another class. The metadata is exact."""
    if type(label) is int and abs(label) <= irheader.EXACT_UP_TO:
        return label
    if isinstance(label, np.ndarray) and label.ndim == 1 and label.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            narrow = label.astype("<f4")
        if label.dtype.kind == "f":
            return narrow
        return np.where(narrow == label, narrow, np.nan)
    if kind_of(label) != "number":
        return math.nan
    if isinstance(label, int | np.integer | np.bool_) and float(np.float32(label)) == int(label):
        return float(label)
    if isinstance(label, float | np.floating) and not LARGEST_FLOAT32 < abs(float(label)) < math.inf:
        return float(label)
    return math.nan
