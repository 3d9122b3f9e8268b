"""Stands in for the functions of `package_segm_lmdb.py`."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs.image_files import header, pixels
from anyrec.codecs.images import decode, encode
from anyrec.errors import DataError, FormatError, UsageError, with_location, wrap_os_errors
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.registry import container_of, one_file, read_metadata
from anyrec.opening import open as open_dataset
from anyrec.progress import progress
from anyrec.schema import Array, DecodeOptions, Picture
from anyrec.storage.paths import Location
from anyrec.storage.urls import local_path
from anyrec.threads import Pool
from anyrec.writer import BatchWriter
from anyrec.writing.draft import DatasetInfo


class Reader:
    """Takes the place of a read transaction, and unlike one works in worker processes."""

    def __init__(self, path: Location) -> None:
        self.path = os.fspath(path)
        records = container_of(one_file(path))
        if not isinstance(records, Lmdb):
            raise FormatError(f"{path} is {records.format}, not LMDB")
        self.records = records
        try:
            self.dataset = open_dataset(path, mode="RGB")
        except FormatError:  # a tie, and this reader's callers have that packer's databases
            self.dataset = open_dataset(path, mode="RGB", dialect="segm")

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.path,)

    def get(self, key: bytes, default: bytes | None = None) -> bytes | None:
        """Return the value that is stored under `key`, or `default`."""
        found = self.records.get(key)
        if found is None:
            return default
        return found


def fetch_lmdb_reader(db_path: Location) -> Reader:
    """Open a database for `read_lmdb_image`. Unlike a transaction, the result works in worker processes.

    Args:
        db_path: The database's folder.

    Example:
        >>> anyrec.dropin.fetch_lmdb_reader("captions.lmdb").get(b"caption/0")
        b'{"text": "a cat"}'
    """
    return Reader(db_path)


def read_lmdb_image(txn: Any, fname: str) -> Array | None:
    """Return an image as uint8 RGB, or None for a missing key.

    Args:
        txn: What `fetch_lmdb_reader` returns, or a transaction of the `lmdb` package.
        fname: The image's key.

    Example:
        >>> anyrec.dropin.package_lmdb("segm.lmdb", 0, ["pictures/cat/1.png"], ["cat/1.png"])
        >>> reader = anyrec.dropin.fetch_lmdb_reader("segm.lmdb")
        >>> anyrec.dropin.read_lmdb_image(reader, "cat/1.png").shape
        (24, 32, 3)
    """
    if isinstance(txn, Reader) and fname in txn.dataset.keys:
        image: Array = next(iter(txn.dataset.by_key(fname).values()))
        if image.ndim == 3:
            return image
        return np.dstack([image] * 3)
    if not fname:  # which LMDB refuses as a key
        return None
    stored = txn.get(fname.encode())
    if stored is None:
        return None
    return decode(Picture(bytes(stored), swapped=True, style=DecodeOptions("RGB", to_8_bit=True)))


def package_lmdb(
    lmdb_name: Location, map_size: float, fnames: Sequence[Location], keys: Sequence[str], write_frequency: int = 5000
) -> None:
    """Pack image files as PNGs with red and blue swapped, as the original reader needs.

    `anyrec.open` gives their true colours. The database appears whole or not at all.

    Args:
        lmdb_name: The database's folder. Only an earlier output of this function, or of the original, is replaced.
        map_size: Unused, as the database grows as needed.
        fnames: The image files.
        keys: A key for each file. They must differ.
        write_frequency: Unused.

    Example:
        >>> anyrec.dropin.package_lmdb("segm.lmdb", 0, ["pictures/cat/1.png"], ["cat/1.png"])
        >>> len(anyrec.open("segm.lmdb"))
        1
    """
    if len(fnames) != len(keys):
        raise UsageError(f"there are {len(fnames)} files, but {len(keys)} keys")
    info = DatasetInfo(field_overrides={"swapped": True, "mode": "RGB", "exif": False})
    writer = BatchWriter(lmdb_name, info, format="lmdb", overwrite=_is_ours(local_path(lmdb_name)))
    with writer, Pool() as pool, progress("packing", len(keys)) as advance:
        for key, file in zip(keys, pool.prefetch(_swapped_png, fnames), strict=True):
            writer.write({"image": file}, key)
            advance(1)


def _is_ours(path: Location) -> bool:
    """Tell whether the path holds this packer's earlier output, which alone a rerun replaces."""
    if not Path(path, "data.mdb").exists():
        return Path(path).is_dir()
    reader = Reader(path)
    metadata = read_metadata(reader.records)
    is_swapped = metadata is not None and metadata.manifest.fields[0].swapped
    return is_swapped or reader.dataset.dialect == "segm" or not len(reader.records)


def _swapped_png(path: Location) -> bytes:
    with wrap_os_errors(path):
        data = Path(path).read_bytes()
    try:
        if header(data).mode != "P":
            return encode(decode(Picture(data, swapped=True, style=DecodeOptions(exif=True))), "png")
        pixels(data, single=True)  # which reports damage
    except DataError as error:
        raise with_location(error, os.fspath(path)) from None
    return _with_swapped_palette(data)


def _with_swapped_palette(data: bytes) -> bytes:
    """Return a PNG that keeps the image's palette indices."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    image.putpalette(palette[:, ::-1].tobytes())
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()
