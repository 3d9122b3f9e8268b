"""A zip file as a table of its members, which are read without `zipfile`'s lock."""

import posixpath
import re
import stat
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter

import deflate
import numpy as np

from anyrec.codecs.limits import MAX_INFLATED
from anyrec.errors import DataError, FormatError, with_location, wrap_parse_errors
from anyrec.formats.members import Members, empty_among
from anyrec.keys import ByteKeys
from anyrec.layouts.names import is_litter, without_litter
from anyrec.layouts.patterns import names_of
from anyrec.schema import Array
from anyrec.storage.file import File
from anyrec.storage.inflated import Slice
from anyrec.storage.stretch import LARGE

UTF8 = 1 << 11  # a flag
UNICODE_PATH = 0x7075  # an extra field
_PAIRS = re.compile(rb"[\x81-\xfe].", re.DOTALL)  # what may be one character in Shift JIS, GBK or Big5

ENCRYPTED = 1  # a flag
FILE_TYPE = 0o170000  # the bits of a mode
SIGNATURE = b"PK\3\4"
MAX_COUNT = 0xFFFF
HEADERS_AT_ONCE = 4096
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_LOCAL_HEADER = _LOCAL_HEADER.size + 2 * 0xFFFF
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}

_FACTS = attrgetter("header_offset", "compress_size", "file_size", "CRC", "compress_type", "flag_bits", "external_attr")


def stored_name(info: zipfile.ZipInfo) -> bytes:
    """Return the bytes that the zip's list has for a member's name."""
    if info.orig_filename.isascii() or info.flag_bits & UTF8:
        return info.orig_filename.encode()
    return info.orig_filename.encode("cp437")


def paths_of(infos: Sequence[zipfile.ZipInfo], stored: Sequence[bytes], where: str) -> list[str]:
    """Return the members' paths, with slashes. Some tools put backslashes between folders."""
    names = list(map(_best_name, stored, map(attrgetter("extra"), infos)))
    has_backslashes = any(b"\\" in _PAIRS.sub(b"", name) for name in names if b"\\" in name and b"/" not in name)
    return [_path(name, where, has_backslashes=has_backslashes).removeprefix("./") for name in names]


def _best_name(name: bytes, extra: bytes) -> bytes:
    """Prefer the Unicode Path field, unless its checksum shows that the member was renamed since."""
    while len(extra) >= 4 and b"up" in extra:  # as its number is stored
        kind, size = struct.unpack_from("<HH", extra)
        if kind == UNICODE_PATH and size > 5 and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(name)):
            return extra[9 : 4 + size]
        extra = extra[4 + size :]
    return name


def _path(name: bytes, where: str, *, has_backslashes: bool) -> str:
    try:
        return name.decode().replace("\\", "/")  # most tools write UTF-8 without saying so
    except UnicodeError:
        pass
    if has_backslashes and b"/" not in name:
        if name.count(b"\\") != _PAIRS.sub(b"", name).count(b"\\"):
            raise FormatError(f"{where}: in {name!r}, a backslash may end a folder or a character; unpack it")
        name = name.replace(b"\\", b"/")
    return "/".join(map(_decoded, name.split(b"/")))  # one by one, so that a folder's name is the same for all


def _decoded(part: bytes) -> str:
    try:
        return part.decode()
    except UnicodeError:
        return part.decode("cp437")


class Zip(Members):
    """The files that unpacking a zip leaves, each checked as it is read. With `lost`, a false list is noted there."""

    format = "zip"

    def __init__(self, file: File, lost: list[str] | None = None) -> None:
        super().__init__(file, lost)
        if file.name.lower().endswith((".pt", ".pth", ".ckpt")):
            raise FormatError(f"{file.name} is torch's own file, and no archive of samples")
        table = self.listed(self._list)
        self.keys = ByteKeys(table["blob"], table["bounds"])
        self.links = table["links"].tolist()
        self.empty_folders = table["empty"].tolist()
        self._entries = table["entries"]

    def _directory(self) -> tuple[list[bytes], list[str], Array, Array]:
        """Return the members' stored names, paths and `_FACTS`, and the sorted offsets at which something starts."""
        with wrap_parse_errors(self.file.name), self.file.stream() as stream, zipfile.ZipFile(stream) as archive:
            infos = archive.infolist()
            starts = sorted([*(info.header_offset for info in infos), archive.start_dir])
            if starts[0] < 0 or starts[-1] > archive.start_dir:
                raise ValueError("its list leads outside its data")
            if SIGNATURE in self.file.peek(0, min(8, starts[0])):  # as when it is cut behind a zip that it holds
                raise ValueError("its list is not that of the whole file")
            # `zipfile` reads the count, but neither checks nor gives it.
            count = zipfile._EndRecData(stream)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
        # Without Zip64, writers let a large count wrap around, or stop at the largest.
        if count not in (len(infos), len(infos) & MAX_COUNT, min(len(infos), MAX_COUNT)):
            self.report(f"damaged: it counts {count} members, but lists {len(infos)}")
        names = list(map(stored_name, infos))
        numbers = np.fromiter(chain.from_iterable(map(_FACTS, infos)), np.uint64).view(np.int64).reshape(-1, 7).T
        return names, paths_of(infos, names, self.file.name), numbers, np.array(starts)

    def _list(self) -> dict[str, Array]:
        names, paths, numbers, starts = self._directory()
        offsets, packed_sizes, sizes, checksums, methods, flags, attributes = numbers
        sound = np.delete(np.arange(len(paths)), list(self._misnamed(names, paths, offsets, sizes)))
        # The later of two members with one name stands at the place of the earlier.
        latest = {paths[at]: at for at in sound[offsets[sound].argsort(kind="stable")].tolist()}
        if len(latest) < len(sound):
            latest |= {paths[at]: at for at in sound.tolist()}
        listed = np.array([latest[path] for path in without_litter(list(latest)) if not path.endswith("/")], np.int64)
        is_link = attributes[listed] >> 16 & FILE_TYPE == stat.S_IFLNK
        rows = listed[~is_link]
        ends = starts.take(starts.searchsorted(offsets, "right"), mode="clip")
        spans = np.minimum(ends - offsets - _MAX_LOCAL_HEADER, packed_sizes) + _MAX_LOCAL_HEADER
        is_damaged = (spans <= 0) | (packed_sizes < 0) | (sizes < 0)  # a size past int64 is negative here
        for at in rows[(is_damaged | (flags & ENCRYPTED > 0))[rows]]:
            if flags[at] & ENCRYPTED:
                raise FormatError(f"{self.file.name}: {paths[at]} is encrypted; unpack it")
            raise DataError(f"{self.file.name} is damaged: {paths[at]} overlaps another member, or lies outside")
        name_crcs = np.fromiter(map(zlib.crc32, names), np.int64)
        files = [paths[at] for at in rows.tolist()]
        keys = names_of(files)
        return {
            "blob": keys.blob,
            "bounds": keys.bounds,
            "entries": np.column_stack([offsets, spans, packed_sizes, sizes, checksums, methods, name_crcs])[rows],
            "links": np.array([paths[at] for at in listed[is_link]], str),
            "empty": empty_among((path for path in latest if path.endswith("/")), files),
        }

    def file_at(self, row: int) -> File:
        start, _, _, size, _, method, _ = self._entries[row].tolist()
        if method != zipfile.ZIP_STORED:
            raise FormatError(f"{self.location(row)} is an archive that is compressed again; unpack the outer one")
        _, name_size, extra_size = _LOCAL_HEADER.unpack(self.file.read(start, _LOCAL_HEADER.size))
        return Slice(self.file, self.path(row), start + _LOCAL_HEADER.size + name_size + extra_size, size)

    def large_file(self, row: int, *, checksums: bool) -> File | None:
        _, span, _, size, _, method, _ = self._entries[row].tolist()
        if checksums or method != zipfile.ZIP_STORED or not LARGE <= size < span:
            return None
        return self.file_at(row)

    def _misnamed(self, names: list[bytes], paths: list[str], offsets: Array, sizes: Array) -> Iterator[int]:
        """Yield the members whose own header has another name. One without a header fails when it is read."""
        checked = _affecting_others(paths, sizes) if self.file.remote else range(len(paths))
        for first in range(0, len(checked), HEADERS_AT_ONCE):
            part = list(checked[first : first + HEADERS_AT_ONCE])
            heads = self.file.read_many(offsets[part].tolist(), [_LOCAL_HEADER.size + len(names[at]) for at in part])
            for at, head in zip(part, heads, strict=True):
                signature, name_size, _ = _LOCAL_HEADER.unpack_from(head)
                if signature == SIGNATURE and (name_size != len(names[at]) or not head.endswith(names[at])):
                    self.report(f"damaged: it lists {paths[at]}, whose own header has another name")
                    yield at

    def read(self, rows: Array) -> list[bytes]:
        entries = self._entries[rows].tolist()
        files = self.file.read_many([entry[0] for entry in entries], [entry[1] for entry in entries])
        try:
            with wrap_parse_errors("it"):
                for at, entry in enumerate(entries):
                    files[at] = _content(files[at], *entry[2:])  # in place, or a window would be held twice
        except DataError as error:
            raise with_location(error, self.location(rows[at])) from None
        return files


def _affecting_others(paths: list[str], sizes: Array) -> Sequence[int]:
    """Return the members whose name, if it is false, hides a file or makes a class. The others can wait for their read.

    Asking a server for every header would fetch the whole file.
    """
    counts = Counter(paths)
    folders = Counter(map(posixpath.dirname, counts))
    return [
        at
        for at, path in enumerate(paths)
        if sizes[at]
        and (path.endswith("/") or is_litter(path) or counts[path] > 1 or folders[posixpath.dirname(path)] == 1)
    ]


def _content(stored: bytes, compressed_size: int, size: int, checksum: int, method: int, name_crc: int) -> bytes:
    signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(stored)
    name_end = _LOCAL_HEADER.size + name_size
    if signature != SIGNATURE or deflate.crc32(stored[_LOCAL_HEADER.size : name_end]) != name_crc:
        raise DataError("its own header does not fit the zip's list. `anyrec verify` lists all bad samples")
    start = name_end + extra_size
    data = stored[start : start + compressed_size]
    if method != zipfile.ZIP_STORED:
        data = _inflated(data, size, method)
    if len(data) != size or deflate.crc32(data) != checksum:
        raise DataError("it fails its checksum. `anyrec verify` lists all bad samples")
    return data


def _inflated(data: bytes, size: int, method: int) -> bytes:
    """Inflate no more than the stated size, which `zipfile` does not promise for bzip2 and LZMA."""
    if size > MAX_INFLATED:
        raise DataError(f"it inflates past the limit of {MAX_INFLATED >> 20} MiB")
    if not size:
        return b""
    if method == zipfile.ZIP_DEFLATED:
        return bytes(deflate.deflate_decompress(data, size))
    if method == zipfile.ZIP_BZIP2:
        import bz2

        return bz2.BZ2Decompressor().decompress(data, size)
    if method == zipfile.ZIP_LZMA:
        import lzma

        # The header of an .lzma file: the coder's settings, a dictionary no larger than needed, and an unknown size.
        head = data[4:5] + struct.pack("<Iq", size, -1)
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(head + data[9:], size)
    name = _OTHER_METHODS.get(method, "an unknown method")
    raise DataError(f"it is compressed with {name} (method {method}), which anyrec does not read; unpack the zip")
