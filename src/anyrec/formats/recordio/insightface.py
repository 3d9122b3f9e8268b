"""InsightFace's training sets: images, and in two of three layouts a header record and one per identity."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from anyrec.codecs import irheader
from anyrec.codecs.irheader import Unpacked, whole
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.recordio.frames import AllRecords, read_record
from anyrec.formats.recordio.idx import format_index
from anyrec.formats.recordio.im2rec import HeaderSource, has_images
from anyrec.formats.recordio.reader import RecordIO
from anyrec.formats.recordio.writer import INSIGHTFACE, METADATA_BYTES, RecSink, is_metadata
from anyrec.keys import NumberKeys
from anyrec.metadata import Manifest
from anyrec.schema import Array, Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.writing.journal import Journal
from anyrec.writing.sink import DialectSink, EncodedBatch, Places, Store, images_of

ROUNDING = 2**-22  # float32 puts the header's counts off by up to this share
_PROPERTY = re.compile(rb"\D{0,3}\d+\s*,\s*\d+\s*,\s*\d+")  # classes, height and width


def keys_from_ids(file: File, found: AllRecords) -> Array:
    """Return the headers' ids if the file has InsightFace's header record and they are unique, and else none."""
    zeros = found.offsets[found.ids == 0]
    has_header = len(zeros) == 1 and is_metadata(read_record(file, int(zeros[0]))[0])
    if has_header and found.ids.max() < 2**63 and are_unique(found.ids):
        return found.ids.astype(np.int64)
    return np.empty(0, np.int64)


def are_unique(ids: Array) -> bool:
    """Tell whether no id comes twice."""
    return bool(np.diff(np.sort(ids)).all())


def identity(header: Unpacked) -> int | float:
    """Return an image's identity, which is its first label."""
    if isinstance(header.label, np.ndarray):
        return whole(float(header.label[0]))
    return whole(header.label)


class InsightFace(Dialect):
    """Images with their identity as label. The header and the identity records are no samples."""

    name = INSIGHTFACE

    def detect(self, container: RecordIO) -> Evidence | None:
        if not len(container):
            return None
        # The header is key 0, unless the index was rebuilt by counting; then metadata still ends the file.
        candidates = container.probe(np.array([*container.keys.find(0), len(container) - 1, 0]))
        has_header = any(map(is_metadata, candidates.values()))
        # The sizes count too, since all the probes may be identities.
        if has_header and (has_images(container) or (container.extents[:1024] > METADATA_BYTES + 24).any()):
            return Evidence(Strength.MARKED, "images, and a header record of two labels without a body")
        listed = container.file.sibling("property")
        if listed and _PROPERTY.match(listed.peek(0, 64)) and has_images(container):
            return Evidence(Strength.MARKED, "images, and a `property` file beside them")
        return None

    def open(self, container: RecordIO, options: Options) -> Source:
        if container.index is None:
            ids = container.remember("ids", lambda: keys_from_ids(container.file, container.scanned))
            if len(ids):
                container.rekey(ids)
        rows = container.remember("insightface", lambda: _image_rows(container))
        sidecars = list(filter(None, [container.file.sibling("property")]))
        return HeaderSource(container, rows, {"label": identity}, options, sidecars)


def _image_rows(records: RecordIO) -> Array:
    """Tell images by their size, as the header's ranges are rounded above 2^24.

    A record without a body among the images is damage, and stays a sample so that it is reported.
    """
    keys = np.arange(len(records))
    if isinstance(records.keys, NumberKeys):
        keys = records.keys.numbers
    small = records.extents == METADATA_BYTES
    # Where the index skips records, sizes are unknown, so look at the header and at all that it calls identities.
    header = records.get(0)
    if header and is_metadata(header):
        first_identity = np.ravel(irheader.unpack(header).label)[0] * (1 - ROUNDING)
        doubtful = np.flatnonzero(~small & (keys >= first_identity))
        small[keys == 0] = True
        for row in doubtful[::-1]:
            small[row] = is_metadata(records.read(np.array([row]))[0])
    last_image = keys[~small].max(initial=-1)
    at_the_start = np.arange(len(keys)) == 0
    return np.flatnonzero(~(small & ((keys == 0) | (keys > last_image) | at_the_start)))


class InsightFaceSink(DialectSink, RecSink):
    """Writes the builder's layout: images from key 1, a record per identity, and the header last."""

    dialect = INSIGHTFACE
    needs: ClassVar = {"image": "bytes", "label": "number"}

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._rows = journal.open_file(work / "labels")

    @classmethod
    def names(cls, name: str) -> list[str]:
        return ["property", *super().names(name)]

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        labels = self.labels(batch, 0, irheader.EXACT_UP_TO)
        files, heads = images_of(batch)
        put = self.records([position + 1 for position in batch.positions], labels, files)

        def store() -> Mapping[str, Places]:
            self.journal.state.setdefault("picture_size", heads[0][:2])
            places = put()
            self._rows.append(np.array([labels, places[0]], "<i8").T.tobytes())
            return {"image": places}

        return store

    def finish(self, manifest: Manifest) -> None:
        self.journal.flush()
        labels, offsets = np.memmap(self._rows.path, "<i8", "r").reshape(-1, 2).T
        count = len(labels)
        edges = _identity_edges(labels)
        end = count + len(edges)  # of the identities' keys
        if end <= irheader.EXACT_UP_TO:
            ranges = {count + 1 + at: edges[at : at + 2] for at in range(len(edges) - 1)}
            ranges[0] = [count + 1, end]
            put = self.records(list(ranges), map(np.array, ranges.values()), [b""] * len(ranges))
            put()
        else:  # a header would be rounded, so the file gets the flat layout, whose keys start at 0
            self.index.clear()
            for lines in format_index(np.arange(count), offsets):
                self.index.append(lines)
        height, width = self.journal.state["picture_size"]
        classes = len(manifest.classes or ()) or labels.max() + 1
        self.path.with_name("property").write_text(f"{classes},{height},{width}\n", newline="\n")
        super().finish(manifest)


def _identity_edges(labels: Array) -> list[int]:
    """Return the key of each identity's first image, and then the key after the last image.

    Identity records name runs of keys, so there are none unless the images are in the order of their labels.
    """
    end = len(labels) + 1
    if (labels[1:] < labels[:-1]).any():
        return [end]
    changes = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    return [1, *(changes + 1).tolist(), end]
