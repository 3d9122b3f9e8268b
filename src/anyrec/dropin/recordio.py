"""Stands in for MXNet's `recordio` module. Images are BGR here, as they are there."""

import numbers
import os
import threading
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from anyrec.codecs import images, irheader
from anyrec.errors import DataError, MissingKeyError, UsageError, with_location, wrap_os_errors
from anyrec.formats.recordio.frames import frame, read_record
from anyrec.formats.recordio.reader import RecordIO, index_name
from anyrec.formats.registry import one_file
from anyrec.keys import NumberKeys
from anyrec.lazy import cached_property
from anyrec.schema import Array, DecodeOptions, Picture
from anyrec.storage.file import File
from anyrec.storage.paths import Location
from anyrec.storage.urls import local_path

READ_AHEAD_BYTES = 16 << 10


class IRHeader(NamedTuple):
    """What precedes the body of a record.

    Args:
        flag: The number of labels if they are an array, and 0 for a single one. `pack` works it out itself.
        label: A number, or an array of them. They are stored as float32.
        id: The record's id, which usually is its key in the index.
        id2: A second id, which usually is 0.

    Example:
        >>> anyrec.dropin.IRHeader(0, 3.0, 7, 0).label
        3.0
    """

    flag: int
    label: Any
    id: int
    id2: int


class MXRecordIO:
    """Reads or writes records one after the other.

    Args:
        uri: The `.rec` file.
        flag: "r" to read, or "w" to write it anew.

    Example:
        >>> with anyrec.dropin.MXRecordIO("new.rec", "w") as records:
        ...     records.write(b"first")
        >>> anyrec.dropin.MXRecordIO("new.rec", "r").read()
        b'first'
    """

    def __init__(self, uri: Location, flag: str) -> None:
        self._streams: list[BinaryIO] = []
        self._writing = threading.RLock()
        if flag not in ("r", "w"):
            raise UsageError(f"flag is 'r' or 'w', not {flag!r}")
        self.uri = os.fspath(uri)
        self.flag = flag
        self.writable = flag == "w"
        self.open()

    def open(self) -> None:
        """Open the file at its start. The constructor does this."""
        self._at = 0
        self.is_open = True
        if self.writable:
            self._create(self.uri)
        else:
            self._file: File = one_file(self.uri)

    def _create(self, path: str) -> None:
        with wrap_os_errors(path):
            self._streams.append(open(local_path(path), "wb"))  # noqa: SIM115

    def close(self) -> None:
        """Finish writing, and close the file."""
        self.is_open = False
        while self._streams:
            self._streams.pop(0).close()

    def reset(self) -> None:
        """Go back to the first record. A file that is being written starts anew."""
        self.close()
        self.open()

    def tell(self) -> int:
        """Return the offset of the next record."""
        return self._at

    def write(self, buf: bytes) -> None:
        """Append a record.

        Args:
            buf: Its bytes.
        """
        self._require("w")
        with self._writing, wrap_os_errors(self.uri):
            self._at += self._streams[0].write(frame(bytes(buf)))

    def read(self) -> bytes | None:
        """Return the next record, or None at the end."""
        self._require("r")
        if self._at == self._file.size:
            return None
        try:
            record, self._at = read_record(self._file, self._at, self._file.peek(self._at, READ_AHEAD_BYTES))
        except DataError as error:
            raise with_location(error, self._file.name) from None
        return record

    def _require(self, flag: str) -> None:
        if not self.is_open or self.flag != flag:
            raise UsageError(f"{self.uri} is not open with the flag {flag!r}")

    def _arguments(self) -> tuple[Any, ...]:
        return self.uri, self.flag

    def __reduce__(self) -> tuple[Any, ...]:
        if self.writable:  # unpickling would empty the file
            raise UsageError(f"{self.uri} is open for writing, and cannot be sent to another process")
        return type(self), self._arguments()

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class MXIndexedRecordIO(MXRecordIO):
    """Reads or writes records by key. `read_idx` is safe in threads and after a fork, and `write_idx` in threads.

    Args:
        idx_path: The `.idx` file.
        uri: The `.rec` file.
        flag: "r" to read, or "w" to write both anew.
        key_type: Makes a key of its text in the index.

    Example:
        >>> with anyrec.dropin.MXIndexedRecordIO("new.idx", "new.rec", "w") as records:
        ...     records.write_idx(7, b"seven")
        >>> anyrec.dropin.MXIndexedRecordIO("new.idx", "new.rec", "r").read_idx(7)
        b'seven'
    """

    def __init__(self, idx_path: Location, uri: Location, flag: str, key_type: Callable[[Any], Any] = int) -> None:
        self.idx_path = os.fspath(idx_path)
        self.key_type = key_type
        super().__init__(uri, flag)

    def open(self) -> None:
        """Open the file and its index. The constructor does this."""
        super().open()
        for cached in ("keys", "idx"):
            vars(self).pop(cached, None)
        if self.writable:
            self._create(self.idx_path)
            self.keys = []
            self.idx = {}
            return
        index = one_file(self.idx_path)
        # An index under another name is taken for a subset; the file's own must not stop early.
        if index.name == index_name(self._file.name):
            self._records = RecordIO(self._file, keys_may_repeat=True)
        else:
            self._records = RecordIO(self._file, index)
        self._has_numbers = isinstance(self._records.keys, NumberKeys)

    @cached_property
    def keys(self) -> list[Any]:
        """The keys, in the index's order."""
        keys = self._records.keys
        if isinstance(keys, NumberKeys):
            listed = keys.numbers.tolist()
        else:
            listed = [keys[row] for row in range(len(keys))]
        try:
            return list(map(self.key_type, listed))
        except ValueError as error:
            raise UsageError(f"{self.idx_path} has keys that are no numbers ({error}); pass key_type=str") from None

    @cached_property
    def idx(self) -> dict[Any, int]:
        """Each record's offset, by its key."""
        return dict(zip(self.keys, self._records.offsets.tolist(), strict=True))

    def _row(self, idx: Any) -> int:
        self._require("r")
        key = idx
        if isinstance(idx, float | np.floating) and idx == int(idx):  # as taken from a header's label
            key = int(idx)
        rows = self._records.keys.find(key)
        if not rows and not self._has_numbers and idx in self.idx:  # such as 7 for the line "007"
            rows = [self.keys.index(idx)]
        if not rows:
            raise MissingKeyError(f"{self.idx_path} has no key {idx!r}")
        return rows[-1]

    def seek(self, idx: Any) -> None:
        """Go to a record, so that `read` returns it next.

        Args:
            idx: Its key.
        """
        self._at = int(self._records.offsets[self._row(idx)])

    def read_idx(self, idx: Any) -> bytes:
        """Return a record.

        Args:
            idx: Its key.
        """
        row = self._row(idx)
        record, self._at = self._records.read_to_end(row)
        return record

    def write_idx(self, idx: Any, buf: bytes) -> None:
        """Append a record, and its line in the index.

        Args:
            idx: Its key.
            buf: Its bytes.
        """
        key = self.key_type(idx)
        if not str(key).isprintable() or str(key) != str(key).strip() or key == "":
            raise DataError(f"an index line cannot hold the key {key!r}")
        with self._writing:
            offset = self._at
            self.write(buf)
            self._streams[1].write(f"{key}\t{offset}\n".encode())
            self.keys.append(key)
            self.idx[key] = offset

    def _arguments(self) -> tuple[Any, ...]:
        return self.idx_path, self.uri, self.flag, self.key_type


def pack(header: Any, s: bytes) -> bytes:
    """Return the record of a header and a body. A whole-number label that float32 would round is refused.

    Args:
        header: An `IRHeader`, or a tuple of its four values.
        s: The body.

    Example:
        >>> len(anyrec.dropin.pack((0, 3, 7, 0), b"body"))
        28
    """
    _, label, id1, id2 = header
    labels = np.ravel(label)
    is_whole = (labels == np.round(labels)) & (abs(labels) < 2.0**63)
    is_rounded = labels.astype(np.float32).astype(float) != labels
    if (is_whole & is_rounded).any():
        raise DataError(f"the label {label} would be rounded, as a header holds float32; keep it in id2 or in the body")
    body = bytes(s)
    if isinstance(label, numbers.Number):
        return irheader.head(float(labels[0]), id1, body, id2) + body
    return irheader.head(labels, id1, body, id2) + body


def unpack(s: bytes) -> tuple[IRHeader, bytes]:
    """Return a record's header and its body.

    Args:
        s: The record.

    Example:
        >>> anyrec.dropin.unpack(anyrec.dropin.pack((0, 3, 7, 0), b"body"))
        (IRHeader(flag=0, label=3.0, id=7, id2=0), b'body')
    """
    label, id1, id2, body = irheader.unpack(bytes(s))
    flag = len(label) if isinstance(label, np.ndarray) else 0
    return IRHeader(flag, label, id1, id2), body


def pack_img(header: Any, img: Array, quality: int = 95, img_fmt: str = ".jpg") -> bytes:
    """Encode an image, and return the record of a header and that file.

    Args:
        header: An `IRHeader`, or a tuple of its four values.
        img: Grey, BGR or BGRA pixels. Types other than uint8 and uint16 are rounded and clipped to uint8.
        quality: The quality of a JPEG or WebP file, up to 100.
        img_fmt: ".jpg", ".png" or ".webp".

    Example:
        >>> record = anyrec.dropin.pack_img((0, 3, 7, 0), np.zeros((4, 6, 3), np.uint8), img_fmt=".png")
        >>> anyrec.dropin.unpack(record)[1][1:4]
        b'PNG'
    """
    encoding = img_fmt.lower().lstrip(".").replace("jpeg", "jpg")
    if encoding not in images.ENCODINGS:
        raise UsageError(f"img_fmt is .jpg, .png or .webp, not {img_fmt!r}")
    if img.dtype.name not in ("uint8", "uint16"):
        img = np.clip(np.round(img), 0, 255).astype(np.uint8)
    image = _swapped(img)
    if encoding == "jpg" and image.ndim == 3:
        image = image[:, :, :3]
    return pack(header, images.encode(image, encoding, quality))


def unpack_img(s: bytes, iscolor: int = -1) -> tuple[IRHeader, Array]:
    """Return a record's header and its decoded image.

    Args:
        s: The record.
        iscolor: As in OpenCV, 1 for BGR, 0 for grey, and -1 for the channels that are stored.

    Example:
        >>> records = anyrec.dropin.MXIndexedRecordIO("faces/train.idx", "faces/train.rec", "r")
        >>> header, bgr = anyrec.dropin.unpack_img(records.read_idx(1), iscolor=1)
        >>> bgr.shape[2]
        3
    """
    header, body = unpack(s)
    if iscolor < 0:
        style = DecodeOptions()
    elif iscolor:
        style = DecodeOptions("RGB", exif=True, to_8_bit=True)
    else:
        style = DecodeOptions("L", exif=True, to_8_bit=True)
    image = images.decode(Picture(body, style=style))
    if image.shape[2:] == (2,):  # OpenCV gives grey with alpha as BGRA
        image = image[:, :, [0, 0, 0, 1]]
    return header, _swapped(image)


def _swapped(image: Array) -> Array:
    """Exchange red and blue, if the image has them."""
    if image.ndim != 3 or image.shape[2] < 3:
        return image
    return image.take([2, 1, 0, 3][: image.shape[2]], axis=2)
