"""A zip file as a table of its members, which are read without `zipfile`'s lock."""

import posixpath
import re
import stat
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import deflate
import numpy as np

from anyrec.codecs.limits import MAX_INFLATED
from anyrec.errors import DataError, FormatError, with_location, wrap_parse_errors
from anyrec.formats.members import Members, empty_among
from anyrec.keys import ByteKeys
from anyrec.layouts.names import is_litter
from anyrec.layouts.patterns import names_of
from anyrec.schema import Array
from anyrec.storage.file import File
from anyrec.storage.inflated import Slice
from anyrec.storage.stretch import LARGE

UTF8 = 1 << 11  # a flag
UNICODE_PATH = 0x7075  # an extra field
_PAIRS = re.compile(rb"[\x81-\xfe].", re.DOTALL)  # what may be one character in Shift JIS, GBK or Big5

ENCRYPTED = 1  # a flag
SIGNATURE = b"PK\3\4"
MAX_COUNT = 0xFFFF
HEADERS_AT_ONCE = 4096
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_LOCAL_HEADER = _LOCAL_HEADER.size + 2 * 0xFFFF
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}

Listed = tuple[str, zipfile.ZipInfo]


def stored_name(info: zipfile.ZipInfo) -> bytes:
    """Return the bytes that the zip's list has for a member's name."""
    if info.flag_bits & UTF8:
        return info.orig_filename.encode()
    return info.orig_filename.encode("cp437")


def paths_of(infos: Sequence[zipfile.ZipInfo], where: str) -> list[str]:
    """Return the members' paths, with slashes. Some tools put backslashes between folders."""
    names = list(map(_best_name, infos))
    has_backslashes = any(b"/" not in name and b"\\" in _PAIRS.sub(b"", name) for name in names)
    return [_path(name, where, has_backslashes=has_backslashes).removeprefix("./") for name in names]


def _best_name(info: zipfile.ZipInfo) -> bytes:
    """Prefer the Unicode Path field, unless its checksum shows that the member was renamed since."""
    name = stored_name(info)
    extra = info.extra
    while len(extra) >= 4:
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

    def _list(self) -> dict[str, Array]:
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
        ends = dict(pairwise(starts))
        listed = list(zip(paths_of(infos, self.file.name), infos, strict=True))
        misnamed = set(self._misnamed(listed))
        listed = [(path, info) for path, info in listed if info not in misnamed]
        # The later of two members with one name stands at the place of the earlier.
        latest = dict(sorted(listed, key=lambda member: member[1].header_offset)) | dict(listed)
        paths, links, entries = [], [], []
        for path, info in latest.items():
            if _is_no_file(path):
                continue
            if stat.S_ISLNK(info.external_attr >> 16):
                links.append(path)
                continue
            if info.flag_bits & ENCRYPTED:
                raise FormatError(f"{self.file.name}: {path} is encrypted; unpack it")
            start = info.header_offset
            span = min(ends.get(start, start) - start, info.compress_size + _MAX_LOCAL_HEADER)
            if span <= 0 or max(info.compress_size, info.file_size) >= 2**63:
                raise DataError(f"{self.file.name} is damaged: {path} overlaps another member, or lies outside")
            paths.append(path)
            name_crc = deflate.crc32(stored_name(info))
            entries.append((start, span, info.compress_size, info.file_size, info.CRC, info.compress_type, name_crc))
        keys = names_of(paths)
        table = np.array(entries, np.int64).reshape(-1, 7)
        empty = empty_among((path for path in latest if path.endswith("/")), paths)
        return {
            "blob": keys.blob,
            "bounds": keys.bounds,
            "entries": table,
            "links": np.array(links, str),
            "empty": empty,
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

    def _misnamed(self, listed: list[Listed]) -> Iterator[zipfile.ZipInfo]:
        """Yield the members whose own header has another name. One without a header fails when it is read."""
        if self.file.remote:
            listed = _affecting_others(listed)
        for first in range(0, len(listed), HEADERS_AT_ONCE):
            part = listed[first : first + HEADERS_AT_ONCE]
            names = [stored_name(info) for _, info in part]
            offsets = [info.header_offset for _, info in part]
            heads = self.file.read_many(offsets, [_LOCAL_HEADER.size + len(name) for name in names])
            for (path, info), name, head in zip(part, names, heads, strict=True):
                signature, name_size, _ = _LOCAL_HEADER.unpack_from(head)
                if signature == SIGNATURE and (name_size != len(name) or not head.endswith(name)):
                    self.report(f"damaged: it lists {path}, whose own header has another name")
                    yield info

    def read(self, rows: Array) -> list[bytes]:
        offsets, spans, *entries = self._entries[rows].T.tolist()
        stored = self.file.read_many(offsets, spans)
        files: list[bytes] = []
        try:
            with wrap_parse_errors("it"):
                files.extend(map(_content, stored, *entries))
        except DataError as error:
            raise with_location(error, self.location(rows[len(files)])) from None
        return files


def _is_no_file(path: str) -> bool:
    return path.endswith("/") or is_litter(path)


def _affecting_others(listed: list[Listed]) -> list[Listed]:
    """Return the members whose name, if it is false, hides a file or makes a class. The others can wait for their read.

    Asking a server for every header would fetch the whole file.
    """
    paths = Counter(path for path, _ in listed)
    folders = Counter(map(posixpath.dirname, paths))
    return [
        (path, info)
        for path, info in listed
        if info.file_size and (_is_no_file(path) or paths[path] > 1 or folders[posixpath.dirname(path)] == 1)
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
