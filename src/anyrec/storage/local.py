"""Local files. They are read with pread, because a mapped file that is cut short kills the process."""

import os
import stat
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from anyrec.errors import FormatError, StorageError, accessing
from anyrec.storage.file import File

MOST_OPEN = 256  # a dataset may have more files than a process may hold open
PROBE_EVERY = 16
LARGEST_READ = 1 << 30  # the kernel gives at most 2 GiB a call

_holders: deque[weakref.ref["LocalFile"]] = deque()


class _Descriptor:
    """Closes when the last reader lets go, so no thread can read through a number that was reused."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class LocalFile(File):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = self.name = os.path.abspath(path)
        with accessing(self.name):
            status = os.stat(self.location)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.name} is not a regular file; name the data file itself")
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.version = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        self._descriptor: _Descriptor | None = None

    def beside(self, name: str) -> File | None:
        path = os.path.join(os.path.dirname(self.location), name)
        return LocalFile(path) if os.path.isfile(path) else None

    def close(self) -> None:
        self._descriptor = None

    def _open(self) -> _Descriptor:
        self._descriptor = descriptor = _Descriptor(self.location)
        _holders.append(weakref.ref(self))
        if len(_holders) > MOST_OPEN and (oldest := _holders.popleft()()):
            oldest.close()
        return descriptor

    def announce(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """For those who read the file through a map, which outlives its name."""
        with suppress(FileNotFoundError):
            descriptor = self._descriptor or self._open()
            _announce(descriptor.number, offsets, sizes)

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        with accessing(self.name):
            descriptor = self._descriptor or self._open()
            number = descriptor.number
            _announce(number, offsets, sizes)
            pread = os.pread if max(sizes, default=0) <= LARGEST_READ else _pread_in_parts
            parts = [pread(number, size, offset) for offset, size in zip(offsets, sizes, strict=True)]
            self._check_unchanged(number, sum(map(len, parts)) == sum(sizes))
        return parts

    @contextmanager
    def reading(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Iterator[bytes]]:
        """Each is read when it is asked for, so that it is used while the processor's cache has it."""

        def read(offset: int, size: int) -> bytes:
            part = (os.pread if size <= LARGEST_READ else _pread_in_parts)(descriptor.number, size, offset)
            if len(part) != size:
                self._check_unchanged(descriptor.number, is_whole=False)
            return part

        self._check_ranges(offsets, sizes)
        with accessing(self.name):
            descriptor = self._descriptor or self._open()
            _announce(descriptor.number, offsets, sizes)
            try:
                yield map(read, offsets, sizes)
            finally:  # a change also explains what looked like damage
                self._check_unchanged(descriptor.number, is_whole=True)

    def _check_unchanged(self, number: int, is_whole: bool) -> None:
        status = os.fstat(number)
        if not is_whole or (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise StorageError(f"{self.name} changed after it was opened; open it again once nothing writes to it")


def _announce(number: int, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    """Naming all ranges first lets a cold disk fetch them at once."""
    if len(offsets) > 1 and hasattr(os, "posix_fadvise") and not _seem_cached(number, offsets, sizes):
        for offset, size in zip(offsets, sizes, strict=True):
            os.posix_fadvise(number, offset, size or 1, os.POSIX_FADV_WILLNEED)


def _seem_cached(number: int, offsets: Sequence[int], sizes: Sequence[int]) -> bool:
    """Announcing costs as much as a warm read, so a few ranges are asked whether it is needed."""
    byte = [bytearray(1)]
    try:
        for at in range(0, len(offsets), PROBE_EVERY):
            os.preadv(number, byte, offsets[at] + sizes[at] // 2, os.RWF_NOWAIT)
    except (OSError, AttributeError):  # not cached, or this system cannot tell
        return False
    return True


def _pread_in_parts(number: int, size: int, offset: int) -> bytes:
    return b"".join(os.pread(number, min(LARGEST_READ, size - at), offset + at) for at in range(0, size, LARGEST_READ))
