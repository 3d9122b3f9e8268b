"""The contract of a sink, which puts samples into one format in one dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from anyrec.codecs.image_files import Header, header
from anyrec.errors import DataError, UsageError
from anyrec.layouts.names import MAIN_IMAGE, MAIN_LABEL
from anyrec.lazy import cached_property
from anyrec.metadata import FOOTER, NATIVE_DIALECT, SIDECAR_SUFFIX, SIGNATURE, FieldMeta, KeyType, Manifest
from anyrec.schema import Array, Kind
from anyrec.storage.file import File
from anyrec.writing.fields import EncodedColumn
from anyrec.writing.journal import AppendFile, Journal

Piece = TypeVar("Piece")
Places = tuple[Sequence[int], Sequence[int]]  # offsets and sizes
Store = Callable[[], Mapping[str, Places]]  # writes a batch, and returns where its inline fields lie, if that is known

CHANNELS = {"L": 1, "I": 1, "F": 1, "1": 1, "I;16": 1, "LA": 4, "RGBA": 4}  # as OpenCV reads them; otherwise 3
_KIND_IN_WORDS = {"bytes": "image files", "number": "numbers"}


class EncodedBatch(NamedTuple):
    """Samples that are written together."""

    positions: range
    keys: Sequence[bytes]
    index_keys: Sequence[int]  # in a RecordIO index
    columns: Mapping[str, EncodedColumn]

    def main_data(self, inline: Sequence[str]) -> Sequence[bytes]:
        """Return the bytes of the first inline field, or empty ones if there is none."""
        if not inline:
            return [b""] * len(self.keys)
        return self.columns[inline[0]].data


class Sink(ABC):
    """Puts samples into one format. *Inline* fields go into the format's own records, and the rest into a sidecar.

    `path` is the destination inside the staging folder, and `work` a folder for files that are not published.
    """

    dialect: ClassVar[str] = NATIVE_DIALECT
    default_key_type: ClassVar[KeyType] = "int"  # for samples that come without keys

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        self.path = path
        self.work = work
        self.journal = journal

    @classmethod
    def names(cls, name: str) -> list[str]:
        """Return the names of the files beside the destination `name`, and last that name."""
        return [name]

    @cached_property
    def sidecar(self) -> AppendFile:
        """The sidecar, which is created at its first use. A sink that stores everything inline has none."""
        return self.journal.open_file(self.sidecar_path())

    @abstractmethod
    def sidecar_path(self) -> Path:
        """Return where the sidecar lies, if one is needed."""

    @abstractmethod
    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        """Return the fields that the format itself will store. Raise if it needs one that is not there."""

    @abstractmethod
    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        """Return a function that writes the batch. Raise, with nothing written, if the format cannot hold a sample."""

    def unique_parts(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        """Return the part of each key that must differ between samples."""
        return keys

    def taken_numbers(self) -> Iterable[int] | None:
        """Return the numbers that the index has given out, or None if samples cannot choose theirs."""
        return None

    def write_sidecar(self, columns: Mapping[str, EncodedColumn]) -> dict[str, Places]:
        """Append these fields' values to the sidecar, and return where they lie."""
        parts = list(by_sample(*(column.data for column in columns.values())))
        start = self.sidecar.append(*parts)
        offsets, sizes = places_from(start, list(map(len, parts)))
        step = len(columns)
        return {name: (offsets[at::step], sizes[at::step]) for at, name in enumerate(columns)}

    def add_block(self, first: int, block: bytes, manifest: Callable[[], Manifest]) -> int:
        """Store a block of metadata whose first sample has the position `first`, and return its offset."""
        return self.sidecar.append(block)

    def commit(self) -> None:  # noqa: B027
        """Have the journal's thread make durable what is not in one of the journal's own files."""

    def finish(self, manifest: Manifest) -> None:
        """Store the manifest, and wait until all is written."""
        text = manifest.dump()
        self.sidecar.append(text + FOOTER.pack(len(text), SIGNATURE))
        self.journal.flush()

    def close(self) -> None:  # noqa: B027
        """Let go of the files, finished or not."""


class SidecarSink(Sink):
    """A sink whose sidecar lies beside the destination."""

    @classmethod
    def names(cls, name: str) -> list[str]:
        return [name + SIDECAR_SUFFIX, name]

    def sidecar_path(self) -> Path:
        return self.path.with_name(self.path.name + SIDECAR_SUFFIX)


def places_from(start: int, sizes: Sequence[int]) -> Places:
    """Return the places of parts that lie end to end from `start` on."""
    return list(accumulate(sizes[:-1], initial=start)), sizes


def read_arrays(spool: File, field: FieldMeta, offsets: Array, sizes: Array) -> Array:
    """Return spooled arrays of one type and shape as one array. Those that lie end to end are read at once."""
    firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
    data = b"".join(spool.read_many(offsets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()))
    dtype = np.dtype((field.dtype, field.shape))
    return np.ndarray(len(sizes), dtype, data, offset=sizes[0] - dtype.itemsize, strides=sizes[:1].tolist())


def by_sample(*fields: Iterable[Piece]) -> Iterable[Piece]:
    """Put each sample's parts side by side, so that a cut file loses few samples in part."""
    return chain.from_iterable(zip(*fields, strict=True))


def main_first(kinds: Mapping[str, Kind]) -> list[str]:
    """Return the fields that are no numbers, led by the one that other tools most likely want."""
    names = [name for name, kind in kinds.items() if kind != "number"]
    return sorted(names, key=lambda name: (name != MAIN_IMAGE, kinds[name] != "bytes", name == MAIN_LABEL))


class DialectSink(Sink):
    """A sink whose dialect has fixed fields, which `needs` names."""

    needs: ClassVar[Mapping[str, Kind]]

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        for name, kind in self.needs.items():
            if kinds.get(name) == kind:
                continue
            wanted = _KIND_IN_WORDS.get(kind, kind)
            message = f"the {self.dialect} dialect needs a field {name!r} of {wanted}, but the fields are {dict(kinds)}"
            if kinds.get(name) == "array":
                message += "; --encoding png makes files of arrays"
            raise UsageError(message)
        return list(self.needs)

    def labels(self, batch: EncodedBatch, least: int, most: int) -> list[int]:
        """Return the labels as ints, or raise if one is not a whole number within these bounds."""
        labels = []
        for label in batch.columns["label"].values:
            if isinstance(label, np.generic):
                label = label.item()  # numpy would round the bounds to a float32 label's precision
            if isinstance(label, complex | np.complexfloating) or not least <= label <= most or label != int(label):
                raise DataError(
                    f"the {self.dialect} dialect holds whole labels from {least} to {most} exactly, and not {label}"
                )
            labels.append(int(label))
        return labels


def images_of(batch: EncodedBatch) -> tuple[Sequence[bytes], list[Header]]:
    """Return the files of the field `image` and their headers, or raise if they are no images."""
    files = batch.columns["image"].data
    return files, list(map(header, files))
