"""Files that lie inside others: an archive's members, and the content of a compressed file."""

import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import IO

from anyrec.errors import DataError, wrap_os_errors, wrap_parse_errors
from anyrec.storage.cache import file_version
from anyrec.storage.cache_folder import cache_folder
from anyrec.storage.file import File
from anyrec.system import at_offset

MAX_RATIO = 200
ALWAYS_ALLOWED = 256 << 20
STEP = 4 << 20
_STARTS = re.compile(rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<lzma>\xfd7zXZ\0)|(?P<zlib>x[\x01^\x9c\xda])")

_known: weakref.WeakValueDictionary[tuple[str, str], "Inflated"] = weakref.WeakValueDictionary()


def compression_of(start: bytes) -> str | None:
    """Return the name of the module that reads a file with this start, if it is compressed."""
    found = _STARTS.match(start)
    return found and found.lastgroup


def inflated(file: File) -> File:
    """Return a compressed file's content, and any other file as it is."""
    module = compression_of(file.peek(0, 16))
    if module is None:
        return file
    content = _known.get((file.name, file.version))
    if content is None:
        content = _known[file.name, file.version] = Inflated(file, module)
    return content


def _parts(file: File, module: str) -> Iterator[bytes]:
    with file.stream() as stream, wrap_parse_errors(file.name):
        if module == "zlib":
            yield from _zlib_parts(stream)
            return
        with import_module(module).open(stream) as content:
            yield from iter(lambda: content.read(STEP), b"")


def _zlib_parts(stream: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or stream.read(STEP)
        if not data:
            raise EOFError("the compressed data has no end")
        yield inflater.decompress(data, STEP)
    if inflater.unused_data or stream.read(1):
        raise ValueError("more bytes follow the compressed data")


class Inflated(File):
    """A compressed file's content, in a nameless file on the cache's disk."""

    def __init__(self, file: File, module: str) -> None:
        self.location = file.location
        self.name = file.name
        self.version = file.version
        self.size = 0
        with wrap_os_errors(f"inflating {file.name}"):
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            most = min(ALWAYS_ALLOWED + MAX_RATIO * file.size, shutil.disk_usage(folder).free)
            for part in _parts(file, module):
                self.size += self._copy.write(part)
                if self.size > most:
                    raise DataError(f"{file.name} inflates past the limit of {most:,} bytes; unpack it yourself")
            self._copy.flush()

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        with wrap_os_errors(self.name):
            number = self._copy.fileno()
            return [at_offset.pread(number, size, offset) for offset, size in zip(offsets, sizes, strict=True)]


class Slice(File):
    """The bytes of an archive's member, where they are stored as they are."""

    def __init__(self, whole: File, path: str, start: int, size: int) -> None:
        self.location = whole.location
        self.name = f"{whole.name}/{path}"
        self.size = size
        self.version = f"{file_version(whole)}:{start}"
        self.remote = whole.remote
        self._whole = whole
        self._start = start

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return self._whole.read_many([self._start + offset for offset in offsets], sizes)

    def close(self) -> None:
        self._whole.close()
