"""Sinks for the dialects that other training code reads."""

import pickle
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anyrec.codecs import irheader
from anyrec.codecs.picture_files import Header, header
from anyrec.codecs.protobuf import encoded_datum
from anyrec.containers.frames import frame
from anyrec.containers.idx import format_index
from anyrec.errors import DataError, UsageError
from anyrec.schema import Kind
from anyrec.writing.journal import Journal
from anyrec.writing.sinks import Entry, LmdbSink, Place, RecSink, Sink, Store

Records = list[tuple[bytes, bytes]]
_CHANNELS = {"L": 1, "I": 1, "F": 1, "1": 1, "I;16": 1, "LA": 4, "RGBA": 4}  # as OpenCV reads them; otherwise 3


class Foreign(Sink):
    needs: ClassVar[Mapping[str, Kind]]

    def held(self, kinds: Mapping[str, Kind]) -> list[str]:
        for name, kind in self.needs.items():
            if kinds.get(name) != kind:
                wanted = "picture files" if kind == "bytes" else f"{kind}s" if kind == "number" else kind
                hint = "; --encoding png makes files of arrays" if kinds.get(name) == "array" else ""
                raise UsageError(
                    f"the {self.dialect} dialect needs a field {name!r} of {wanted}, but the fields are "
                    f"{dict(kinds)}{hint}"
                )
        return list(self.needs)

    def label(self, entry: Entry, least: int, most: int) -> int:
        label = entry.cells["label"].value
        if isinstance(label, complex | np.complexfloating) or not least <= label <= most or label != int(label):
            raise DataError(
                f"the {self.dialect} dialect holds whole labels from {least} to {most} exactly, and not {label}"
            )
        return int(label)


def _image(entry: Entry) -> tuple[bytes, Header]:
    return (data := entry.cells["image"].data), header(data)


class SceneTextSink(Foreign, LmdbSink):
    dialect = "scene_text"
    needs: ClassVar = {"image": "bytes", "text": "text"}

    def records(self, entry: Entry, held: Sequence[str]) -> Records:
        number = entry.position + 1
        return [(b"image-%09d" % number, _image(entry)[0]), (b"label-%09d" % number, entry.cells["text"].data)]

    def finish(self, manifest: dict[str, Any]) -> None:
        self.pending.append((b"num-samples", b"%d" % manifest["count"]))
        super().finish(manifest)


class FolderSink(Foreign, LmdbSink):
    dialect = "folder"
    needs: ClassVar = {"image": "bytes", "label": "number"}

    def records(self, entry: Entry, held: Sequence[str]) -> Records:
        return [(b"%d" % entry.position, pickle.dumps((_image(entry)[0], self.label(entry, -(2**63), 2**63 - 1)), 4))]

    def finish(self, manifest: dict[str, Any]) -> None:
        keys = [b"%d" % position for position in range(manifest["count"])]
        self.pending += [(b"__keys__", pickle.dumps(keys, 4)), (b"__len__", pickle.dumps(len(keys), 4))]
        super().finish(manifest)


class CaffeSink(Foreign, LmdbSink):
    dialect = "caffe"
    needs: ClassVar = {"image": "bytes", "label": "number"}

    def records(self, entry: Entry, held: Sequence[str]) -> Records:
        if entry.position >= 10**8:
            raise DataError("Caffe's eight-digit keys keep the order of 100 million samples at most; write shards")
        data, head = _image(entry)
        datum = encoded_datum(
            data, _CHANNELS.get(head.mode, 3), head.height, head.width, self.label(entry, -(2**31), 2**31 - 1)
        )
        return [(b"%08d_%s" % (entry.position, entry.stored_key), datum)]


class BasicSrSink(Foreign, LmdbSink):
    dialect = "basicsr"
    needs: ClassVar = {"image": "bytes"}

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._list = journal.log(path / "meta_info.txt")

    def unique_part(self, entry: Entry) -> bytes:
        return posixpath.splitext(entry.stored_key)[0]

    def records(self, entry: Entry, held: Sequence[str]) -> Records:
        key = self.unique_part(entry)
        if b"." in key or not key.isascii() or not key.decode().isprintable() or key != key.strip():
            raise DataError("BasicSR reads only ASCII keys without dots; rename the file, or pass --renumber")
        return [(key, entry.cells["image"].data)]

    def prepare(self, entry: Entry, held: Sequence[str]) -> Store:
        put, head = super().prepare(entry, held), _image(entry)[1]
        line = b"%s.png (%d,%d,%d) 1\n" % (
            self.unique_part(entry),
            head.height,
            head.width,
            _CHANNELS.get(head.mode, 3),
        )

        def store() -> Mapping[str, Place]:
            self._list.append(line)
            return put()

        return store


class InsightFaceSink(Foreign, RecSink):
    """The builder's layout: pictures from key 1, a record per identity, and the header last."""

    dialect = "insightface"
    needs: ClassVar = {"image": "bytes", "label": "number"}

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._rows = journal.log(work / "labels")

    @classmethod
    def names(cls, name: str) -> list[str]:
        return ["property", *super().names(name)]

    def prepare(self, entry: Entry, held: Sequence[str]) -> Store:
        label, head = self.label(entry, 0, irheader.EXACT_UP_TO), _image(entry)[1]
        put = self.record(entry.position + 1, label, entry, held)

        def store() -> Mapping[str, Place]:
            self.journal.state.setdefault("picture_size", head[:2])
            self._rows.append(np.array([label, self.data.size], "<i8").tobytes())
            return put()

        return store

    def finish(self, manifest: dict[str, Any]) -> None:
        labels, offsets = np.memmap(self._rows.path, "<i8", "r").reshape(-1, 2).T
        count, grouped = len(labels), bool((labels[1:] >= labels[:-1]).all())
        # Identity records name runs of keys, so they exist only for pictures in the order of their labels.
        edges = [1, *(np.flatnonzero(labels[1:] != labels[:-1]) + 2).tolist(), count + 1] if grouped else [count + 1]
        if count + len(edges) <= irheader.EXACT_UP_TO:
            ranges = {count + 1 + at: edges[at : at + 2] for at in range(len(edges) - 1)} | {
                0: [count + 1, count + len(edges)]
            }
            for key, label in ranges.items():
                self.append(key, frame(irheader.pack(np.array(label), key, b"")))
        else:  # a header would be rounded, so the file gets the flat layout, whose keys start at 0
            self.index.clear()
            for lines in format_index(np.arange(count), offsets):
                self.index.append(lines)
        height, width = self.journal.state["picture_size"]
        classes = len(manifest["classes"] or ()) or labels.max() + 1
        self.path.with_name("property").write_text(f"{classes},{height},{width}\n")
        super().finish(manifest)
