"""Local files and folders. Files are read with pread, because a mapped file that is cut short kills the process."""

import errno
import os
import stat
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import xxhash

from anyrec import system
from anyrec.errors import FormatError, NotFoundError, StorageError, wrap_os_errors
from anyrec.storage.file import File
from anyrec.system import at_offset, changed_ns, descriptor_limit, open_to_read

MAX_LINKS = 40  # as many as Linux follows

MAX_OPEN = 256  # a dataset may have more files than a process may hold open
PROBE_EVERY = 16
MAX_READ = 1 << 30  # the kernel gives at most 2 GiB a call

_open_files: deque[weakref.ref["LocalFile"]] = deque()


def absolute(path: str | os.PathLike[str]) -> str:
    """Return an absolute path. `os.path.abspath` is wrong for a `..` that follows a link."""
    before, up, after = f"{system.slashed(path)}/".rpartition("/../")
    if up:
        path = os.path.realpath(before + up) + "/" + after
    return system.slashed(os.path.abspath(path))


def is_broken_link(path: str) -> bool:
    """Tell whether the path is a symbolic link whose target is missing or cannot be reached."""
    return os.path.islink(path) and not os.path.exists(path)


def link_chain(path: str) -> list[str]:
    """Return the path, and each one that its links lead to. The last is the file itself."""
    chain = [path]
    while os.path.islink(chain[-1]) and len(chain) <= MAX_LINKS:
        folder = os.path.dirname(chain[-1])
        chain.append(absolute(os.path.join(folder, os.readlink(chain[-1]))))
    return chain


class _Descriptor:
    """Closes when the last reader lets go, so no thread can read through a number that was reused."""

    def __init__(self, path: str) -> None:
        try:
            self.number = open_to_read(path)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            close_oldest(keep=0)
            self.number = open_to_read(path)
        weakref.finalize(self, os.close, self.number).atexit = False


class LocalFile(File):
    """A file on this machine. Links are followed once, so it stays the same file when they move."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = self.name = absolute(path)
        with wrap_os_errors(self.name):
            self._chain = link_chain(self.location)
            self.real_path = system.slashed(os.path.realpath(self._chain[-1]))
            if not os.path.exists(self.real_path):  # as for /dev/fd/3, whose file may have no name
                self.real_path = self.location
            status = os.stat(self.real_path)
            self.changed_ns = changed_ns(self.real_path, status)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{self.name} is not a regular file; name the data file itself")
        self.size = status.st_size
        self.inode = status.st_ino
        self.opened_ns = time.time_ns()
        self._modified_ns = status.st_mtime_ns
        self.version = f"{status.st_size}:{status.st_mtime_ns}:{self.changed_ns}"
        if self.real_path != self.location:
            self.version += ":" + xxhash.xxh3_64_hexdigest(os.fsencode(self.real_path))
        self._watched: tuple[int, bytes] | None = None
        self._descriptor: _Descriptor | None = None

    def sibling(self, name: str) -> File | None:
        """Stores such as git-annex keep a sidecar beside the link, and a link made by hand leaves it at the target."""
        if name.startswith(self.basename + "."):
            # This describes the bytes themselves, so one beside the link may be left from an earlier target.
            return _first_file(path + name.removeprefix(self.basename) for path in reversed(self._chain))
        return self.sidecar(lambda _: name)

    def sidecar(self, name_for: Callable[[str], str]) -> File | None:
        # The link's own comes first: an index beside it may choose other records than the target's.
        places = map(os.path.split, self._chain)
        return _first_file(os.path.join(folder, name_for(name)) for folder, name in places)

    def in_folder_of(self, owner: str, names: Sequence[str]) -> File | None:
        """Return the first of `names` in a folder where this file, or a link on the way to it, is called `owner`."""
        folders = [os.path.dirname(path) for path in self._chain if os.path.basename(path) == owner]
        return _first_file(os.path.join(folder, name) for folder in folders for name in names)

    def stamp(self) -> str:
        return str(self._modified_ns)

    def watch(self, offset: int, content: bytes) -> None:
        """Make some bytes a part of the version. A write through a map may leave the file's times as they were."""
        if self._watched is None:
            self._watched = offset, content
            self.version += f":{offset}:{content.hex()}"

    def close(self) -> None:
        self._descriptor = None

    def _open(self) -> _Descriptor:
        descriptor = _Descriptor(self.real_path)
        status = os.fstat(descriptor.number)
        # Either alone proves nothing: chmod changes the time, and FUSE mounts renumber their inodes.
        if status.st_ino != self.inode and changed_ns(self.real_path, status) != self.changed_ns:
            raise self._changed()
        close_oldest(keep=_max_open() - 1)
        _open_files.append(weakref.ref(self))
        self._descriptor = descriptor
        return descriptor

    def readahead(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Ask the system to fetch these ranges, for a reader that has mapped the file. It never fails."""
        with suppress(OSError):
            descriptor = self._descriptor or self._open()
            _readahead(descriptor.number, offsets, sizes)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        descriptor = self._descriptor
        if len(offsets) == 1 and descriptor and sizes[0] <= min(MAX_READ, self.size - offsets[0]):
            try:  # one sample's read, without the bookkeeping of many
                part = at_offset.pread(descriptor.number, sizes[0], offsets[0])
                self._check_unchanged(descriptor.number, is_whole=len(part) == sizes[0])
                return [part]
            except OSError:
                pass  # the general way reports it
        return super().read_many(offsets, sizes)

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            descriptor = self._descriptor or self._open()
            number = descriptor.number
            _readahead(number, offsets, sizes)
            pread = _pread_for(sizes)
            parts = list(map(pread, repeat(number), sizes, offsets))
            self._check_unchanged(number, is_whole=sum(map(len, parts)) == sum(sizes))
        except OSError:
            with wrap_os_errors(self.name):  # not around the read, which it would slow
                raise
        return parts

    def read_into(self, offsets: Sequence[int], size: int, target: memoryview) -> None:
        if size > MAX_READ:
            return super().read_into(offsets, size, target)
        sizes = [size] * len(offsets)
        self._check_ranges(offsets, sizes)
        with wrap_os_errors(self.name):
            descriptor = self._descriptor or self._open()
            _readahead(descriptor.number, offsets, sizes)
            total = 0
            for at, offset in enumerate(offsets):
                total += at_offset.preadv(descriptor.number, [target[at * size : (at + 1) * size]], offset)
            self._check_unchanged(descriptor.number, is_whole=total == len(offsets) * size)

    @contextmanager
    def reading(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Iterator[bytes]]:
        """Read each range when it is asked for, so that it is used while the processor's cache has it."""

        def read(offset: int, size: int) -> bytes:
            part = pread(descriptor.number, size, offset)
            if len(part) != size:
                self._check_unchanged(descriptor.number, is_whole=False)
            return part

        self._check_ranges(offsets, sizes)
        pread = _pread_for(sizes)
        with wrap_os_errors(self.name):
            descriptor = self._descriptor or self._open()
            _readahead(descriptor.number, offsets, sizes)
            try:
                yield map(read, offsets, sizes)
            finally:  # a change also explains what looked like damage
                self._check_unchanged(descriptor.number, is_whole=True)

    def _check_unchanged(self, number: int, *, is_whole: bool) -> None:
        status = os.fstat(number)
        if not is_whole or status.st_size != self.size or status.st_mtime_ns != self._modified_ns:
            raise self._changed()
        if self._watched:
            offset, content = self._watched
            if at_offset.pread(number, len(content), offset) != content:
                raise self._changed()

    def _changed(self) -> StorageError:
        return StorageError(f"{self.name} changed after it was opened; open it again once nothing writes to it")


def _first_file(paths: Iterable[str]) -> LocalFile | None:
    for path in paths:
        if os.path.isfile(path):
            return LocalFile(path)
        if is_broken_link(path):
            raise NotFoundError(
                f"{path} is a link to {os.readlink(path)}, which is missing or cannot be reached; "
                "fetch that file, or remove the link"
            )
    return None


def _max_open() -> int:
    """Return how many files may be open, which leaves most descriptors to the rest of the program."""
    return min(MAX_OPEN, descriptor_limit() // 4)


def close_oldest(keep: int) -> None:
    """Close all but the `keep` files that were opened last. Each is opened again when it is read."""
    with suppress(IndexError):  # another thread took the last
        while len(_open_files) > keep:
            oldest = _open_files.popleft()()
            if oldest is not None:
                oldest.close()


def _readahead(number: int, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    """Name all ranges first, so that a cold disk fetches them at once."""
    if len(offsets) > 1 and hasattr(os, "posix_fadvise") and not _seem_cached(number, offsets, sizes):
        for offset, size in zip(offsets, sizes, strict=True):
            os.posix_fadvise(number, offset, size or 1, os.POSIX_FADV_WILLNEED)


def _seem_cached(number: int, offsets: Sequence[int], sizes: Sequence[int]) -> bool:
    """Probe a few ranges, since a readahead costs as much as a warm read."""
    byte = [bytearray(1)]
    try:
        for at in range(0, len(offsets), PROBE_EVERY):
            os.preadv(number, byte, offsets[at] + sizes[at] // 2, os.RWF_NOWAIT)
    except (OSError, AttributeError):  # not cached, or this system cannot tell
        return False
    return True


def _pread_for(sizes: Sequence[int]) -> Callable[[int, int, int], bytes]:
    if max(sizes, default=0) > MAX_READ:
        return _pread_in_parts
    return at_offset.pread


def _pread_in_parts(number: int, size: int, offset: int) -> bytes:
    return b"".join(at_offset.pread(number, min(MAX_READ, size - at), offset + at) for at in range(0, size, MAX_READ))


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Return what a folder holds, in no particular order, without the names that start with a dot."""
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


@dataclass
class Walk:
    """What one pass has found below a folder."""

    names: list[str] = field(default_factory=list)  # the files' relative paths, also those of hidden ones
    infos: dict[str, Any] = field(default_factory=dict)  # what a server says of each
    folders: list[str] = field(default_factory=list)  # those that were read on a disk
    empty: list[str] = field(default_factory=list)  # the relative paths of those that hold only litter
    loops: list[str] = field(default_factory=list)  # links to folders that contain them, which were not followed
    started_ns: int = field(default_factory=time.time_ns)


def walk(root: str, is_litter: Callable[[str], bool], check_link: Callable[[str], object] = str) -> Walk:
    """List all files below a folder, but for those in folders that are litter. Links are followed.

    A broken link counts as a file, so that no caller loses samples without noticing.
    """
    found = Walk()
    waiting = [(root, "", [root])]
    while waiting:
        folder, prefix, ancestors = waiting.pop()
        with os.scandir(folder) as listing:
            entries = list(listing)
        found.folders.append(folder)
        if prefix and all(is_litter(entry.name) for entry in entries):
            found.empty.append(prefix.removesuffix("/"))
        for entry in entries:
            if entry.is_symlink():
                if is_litter(entry.name):  # its target may be out of reach
                    found.names.append(prefix + entry.name)
                    continue
                check_link(entry.path)
            if not entry.is_dir():
                found.names.append(prefix + entry.name)
            elif not is_litter(entry.name):
                target = entry.is_symlink() and Path(entry.path).resolve()
                if target and any(Path(ancestor).resolve().is_relative_to(target) for ancestor in ancestors):
                    found.loops.append(entry.path)
                else:
                    waiting.append((entry.path, f"{prefix}{entry.name}/", [*ancestors, entry.path]))
    return found
