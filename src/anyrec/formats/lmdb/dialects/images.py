"""LMDBs of image files in a stated order: BasicSR's, and those of `package_segm_lmdb.py`."""

import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from anyrec.codecs import unpickle, values
from anyrec.codecs.stand_ins import as_text
from anyrec.errors import DataError, NotFoundError, wrap_parse_errors
from anyrec.formats.dialect import Dialect, Evidence, Strength, mostly
from anyrec.formats.lmdb.dialects.samples import metadata, sample_probes, with_other_records
from anyrec.formats.lmdb.reader import Lmdb, folder_sidecar
from anyrec.formats.lmdb.writer import LmdbDialectSink, Values
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.formats.record_values import bgr_picture
from anyrec.keys import as_bytes
from anyrec.schema import Array, Columns, Field, Options, Picture, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.storage.file import File
from anyrec.threads import Pool
from anyrec.writing.journal import Journal
from anyrec.writing.sink import CHANNELS, EncodedBatch, Places, Store, images_of

_LINE = re.compile(r"(.+?)\.\w{3,4}(\s+\(.*)?")

COMMIT_EVERY = 5000

log = logging.getLogger("anyrec")


def _sidecar(db: Lmdb) -> File | None:
    return folder_sidecar(db.file, "meta_info.txt", "meta_info.pkl")


class BasicSr(Dialect):
    """Images under the keys that `meta_info.txt` or `meta_info.pkl` lists."""

    name = "basicsr"

    def detect(self, container: Lmdb) -> Evidence | None:
        sidecar = _sidecar(container)
        if sidecar:
            return Evidence(Strength.MARKED, f"{sidecar.basename} lies in its folder")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        sidecar = _sidecar(container)
        if not sidecar:
            raise NotFoundError(f"{container.file.name} has no meta_info.txt beside it; try dialect='images'")
        if sidecar.name.endswith(".pkl"):
            table = container.remember("edvr", lambda: _edvr_table(container, sidecar), sidecar)
            return with_other_records(container, _SizedPixels(container, table, sidecar))
        rows = container.remember("basicsr", lambda: _listed_rows(container, sidecar), sidecar)
        images = Part(Field("picture"), rows, Picture)
        return with_other_records(container, PartsSource(container, {"image": images}, sidecars=[sidecar]))


def _listed_rows(db: Lmdb, sidecar: File) -> Array:
    with wrap_parse_errors(sidecar.name):
        lines = [line.strip() for line in sidecar.read().decode("utf-8-sig").splitlines() if line.strip()]
    if not lines and len(db):
        raise DataError(f"{sidecar.name} is empty; dialect='images' reads the images without it")
    keys = []
    for line in lines:
        found = _LINE.fullmatch(line)
        if not found:
            raise DataError(f"{sidecar.name}: the line {line[:80]!r} is not `KEY.png (h,w,c) LEVEL`")
        keys.append(found[1].encode())
    return db.rows_named(keys, sidecar.basename)


def _edvr_table(db: Lmdb, sidecar: File) -> Array:
    """Return for each sample its row, channels, height and width."""
    with wrap_parse_errors(sidecar.name):
        about = {as_text(name): value for name, value in unpickle.loads(sidecar.read()).items()}
        sizes = about["resolution"]
        if not isinstance(sizes, list):
            sizes = [sizes]
        shapes = np.array([as_text(size).split("_") for size in sizes], np.int64)
        names = about["keys"]
        if isinstance(names, set):
            names = sorted(names)
        keys = list(map(as_bytes, names))
        # Vimeo-90K's list names clips, and the records are their frames.
        if keys[0] + b"_1" in db and keys[0] not in db:
            rows = np.arange(len(db))
        else:
            rows = db.rows_named(keys, sidecar.basename)
        if len(shapes) > len(rows):
            shapes = shapes[db.keys.rows_of(keys) >= 0]
        return np.column_stack([rows, np.broadcast_to(shapes, (len(rows), 3))])


class _SizedPixels(PartsSource):
    def __init__(self, db: Lmdb, table: Array, sidecar: File) -> None:
        super().__init__(db, {"image": Part(Field("picture"), table[:, 0], bytes)}, sidecars=[sidecar])
        self._shapes = table[:, [2, 3, 1]]

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        rows = self.rows_at(positions)
        pairs = zip(self.records.read(rows), self._shapes[positions], strict=True)
        return {"image": self.map_located(bgr_picture, pairs, rows)}


class BasicSrSink(LmdbDialectSink):
    """Writes image files under their keys' stems, and lists them in `meta_info.txt`."""

    dialect = "basicsr"
    needs: ClassVar = {"image": "bytes"}

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._list = journal.open_file(path / "meta_info.txt")

    @staticmethod
    def key_of(position: int, key: bytes, field: str) -> bytes:
        return posixpath.splitext(key)[0]

    def unique_parts(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return [self.key_of(0, key, "image") for key in keys]

    def values(self, batch: EncodedBatch) -> Values:
        return {"image": batch.columns["image"].data}

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        _, heads = images_of(batch)
        lines = []
        for key, head in zip(self.unique_parts(batch.keys), heads, strict=True):
            if b"." in key or not key.isascii() or not key.decode().isprintable() or key != key.strip():
                raise DataError("BasicSR reads only ASCII keys without dots; rename the file, or pass --renumber")
            lines.append(b"%s.png (%d,%d,%d) 1\n" % (key, head.height, head.width, CHANNELS.get(head.mode, 3)))
        put = super().prepare(batch, inline)

        def store() -> Mapping[str, Places]:
            self._list.append(*lines)
            return put()

        return store


def _is_rgb_png(value: bytes) -> bool:
    return value.startswith(b"\x89PNG") and value[24:26] == b"\x08\x02"  # the bit depth and the colour type


class Segm(Dialect):
    """PNGs with red and blue swapped, under the ends of their source paths."""

    name = "segm"

    def detect(self, container: Lmdb) -> Evidence | None:
        if not mostly(_is_rgb_png, sample_probes(container)):
            return None
        if "__keys__" not in container:
            return self._unfinished(container)
        is_text, is_key = container.remember("segm marks", lambda: _marks(container))
        if is_text and is_key:
            return Evidence(Strength.LOOKS, "RGB PNGs and Arrow metadata, as from a packer that swaps red and blue")
        if is_text:
            return Evidence(Strength.MARKED, "bare RGB PNGs, and source paths in an Arrow __keys__")
        return None

    def _unfinished(self, db: Lmdb) -> Evidence | None:
        """Go by the packer's habits, as there is no metadata. That makes a tie with `images`."""
        rows = evenly_spaced(len(db), 64)
        misnamed = any(db.keys.at(row).lower().endswith((b".jpg", b".jpeg")) for row in rows)
        marks = {
            "under .jpg keys": misnamed,
            f"{len(db)} of them": len(db) > 1 and len(db) % COMMIT_EVERY == 1,
            "whose metadata may be lost": db.repaired and db.repaired["may_lack_list"],
        }
        mark = next((mark for mark, found in marks.items() if found), None)
        if mark and all(map(_is_rgb_png, db.probe(rows).values())):
            return Evidence(Strength.LOOKS, f"only RGB PNGs, {mark}, as from a packer that swaps red and blue")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        rows = container.remember("segm", lambda: _rows(container))
        images = Part(Field("picture"), rows, partial(Picture, swapped=True))
        return with_other_records(container, PartsSource(container, {"image": images}, mode="RGB"))


def _marks(db: Lmdb) -> Array:
    """Tell whether `__keys__` is an Arrow list of text, and whether its entries are the keys themselves."""
    paths = None
    if values.codec_of(db.get("__keys__") or b"") == "arrow":
        paths = metadata(db, "__keys__")
    if not (isinstance(paths, list) and paths and isinstance(paths[0], str)):
        return np.array([False, False])
    return np.array([True, paths[0] in db])


def _rows(db: Lmdb) -> Array:
    """Return the rows in the order of `__keys__`. A key is a source path less some prefix."""
    records = np.delete(np.arange(len(db)), [*db.keys.find("__keys__"), *db.keys.find("__len__")])
    paths = [as_bytes(path) for path in metadata(db, "__keys__") or ()]
    if not paths:
        return records

    def cut_of(path: bytes) -> int:
        return next((cut for cut in range(len(path)) if path[cut:] in db), len(path))

    if db.repaired:
        paths = [path for path in paths if cut_of(path) < len(path)] or paths
    prefix = paths[0][: cut_of(paths[0])]
    rows = db.keys.rows_of(path.removeprefix(prefix) for path in paths)
    for at in np.flatnonzero(rows < 0):
        rows[at] = max(db.keys.find(paths[at][cut_of(paths[at]) :]), default=-1)
        if rows[at] < 0 and len(records) < len(paths):
            raise DataError(
                f"{db.file.name} has no record for {paths[at]!r} of its __keys__; `anyrec repair` saves the rest"
            )
        if rows[at] < 0:
            return records  # the caller chose keys that the paths do not show
    _, first_places = np.unique(rows, return_index=True)
    overwritten = len(rows) - len(first_places)
    if overwritten:
        log.warning("%s: %d images were overwritten by others with the same key", db.file.name, overwritten)
    return rows[np.sort(first_places)]
