"""Decodes the names in a zip file, of which many do not say their encoding."""

import re
import struct
import zipfile
import zlib
from collections.abc import Sequence

from anyrec.errors import FormatError

UTF8 = 1 << 11  # a flag
UNICODE_PATH = 0x7075  # an extra field
_PAIRS = re.compile(rb"[\x81-\xfe].", re.DOTALL)  # what may be one character in Shift JIS, GBK or Big5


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
