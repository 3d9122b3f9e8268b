"""Writes RecordIO files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs import irheader
from anyrec.formats.recordio.frames import frames
from anyrec.formats.recordio.reader import index_name
from anyrec.metadata import NATIVE_DIALECT, SIDECAR_SUFFIX, Manifest
from anyrec.schema import Array, Kind, kind_of
from anyrec.writing.journal import Journal
from anyrec.writing.sink import EncodedBatch, Places, SidecarSink, Store, main_first, places_from

LARGEST_FLOAT32 = 3.4e38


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
