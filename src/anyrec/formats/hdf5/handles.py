"""Keeps HDF5 files open, checks their heaps before HDF5 parses them, and follows their links to other files."""

import atexit
import io
import os
import posixpath
import re
import struct
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from anyrec.errors import DataError, FormatError, with_location, wrap_parse_errors
from anyrec.storage.file import File
from anyrec.storage.workarounds import close_hdf5_streams

SIGNATURE = b"GCOL\1"
_HEAD = struct.Struct("<H6xI4x")  # of a heap and of each object in it: a number, and the low half of a size
_FREE_SPACE = 0  # the number of the object that stands for it
_ALIGNMENT = 8

MAX_KEPT = 32  # each has caches of some megabytes
MAX_KEPT_NODES = 64
MAX_LINKS = 16

_kept: deque[weakref.ref["Handle"]] = deque()
atexit.register(close_hdf5_streams)


class CheckedStream:
    """Is the file object that h5py reads from. `valid_heaps` remembers the offsets of the heaps that have passed."""

    def __init__(self, file: File, stream: io.BufferedReader, valid_heaps: set[int]) -> None:
        self._file = file
        self._stream = stream
        self._valid_heaps = valid_heaps
        self.read = stream.read
        self.seek = stream.seek
        self.tell = stream.tell

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, and raise a DataError if it holds the start of a damaged heap."""
        offset = self.tell()
        size = self._stream.readinto(buffer)
        if size < _HEAD.size or offset in self._valid_heaps:
            return size
        if bytes(memoryview(buffer)[: len(SIGNATURE)]) == SIGNATURE:
            _, heap_size = _HEAD.unpack_from(buffer)
            _check_heap(self._file, offset, heap_size)
            self._valid_heaps.add(offset)
        return size


def _check_heap(file: File, offset: int, heap_size: int) -> None:
    if offset + heap_size > file.size:
        raise DataError(f"the heap at offset {offset} is cut short. `anyrec repair` saves the other samples")
    heap = file.read(offset, heap_size)
    at = _HEAD.size
    while at + _HEAD.size <= len(heap):
        number, size = _HEAD.unpack_from(heap, at)
        if number == _FREE_SPACE:
            step = size  # which counts its own head
        else:
            step = _HEAD.size + size + -size % _ALIGNMENT
        at += step
        if not step or at > len(heap):
            raise DataError(f"the heap at offset {offset} is damaged. `anyrec repair` saves the other samples")


class OpenFile:
    """An open file, with the objects that were last asked for."""

    def __init__(self, root: h5py.File) -> None:
        self.root = root
        # Gives the object at a path that `Handle.find` has given.
        self.node = lru_cache(MAX_KEPT_NODES)(lambda path: wrapped(open_id(root.id, path)))


class Located(NamedTuple):
    """Where an object lies, once all links are followed."""

    handle: "Handle"
    path: str


class Handle:
    """One HDF5 file. h5py reads it by our own preads, so it survives a fork and holds no lock on the file."""

    def __init__(self, file: File, linked: dict[str, "Handle"] | None = None) -> None:
        self.file = file
        self.linked = {} if linked is None else linked  # all files that links have led to, by name
        self._valid_heaps: set[int] = set()
        self._opened: OpenFile | None = None

    @contextmanager
    def opened(self) -> Iterator[OpenFile]:
        """Give the open file. Any DataError in the block is raised again, led by the file's name."""
        try:
            with wrap_parse_errors("the HDF5 structure"):
                if self.file.remote:  # its stream holds up the garbage collector, and so cannot be kept
                    with self.file.stream() as stream, self._open(stream) as root:
                        yield OpenFile(root)
                    return
                yield self._opened or self._keep()
        except DataError as error:
            self._opened = None
            raise with_location(error, self.file.name) from None
        self.file.read_many([0], [0])  # HDF5's caches would hide that the file has changed

    def _open(self, stream: io.BufferedReader) -> h5py.File:
        return h5py.File(CheckedStream(self.file, stream, self._valid_heaps), "r")

    def _keep(self) -> OpenFile:
        opened = self._opened = OpenFile(self._open(self.file.stream()))
        _kept.append(weakref.ref(self))
        with suppress(IndexError):  # another thread took the last
            while len(_kept) > MAX_KEPT:
                oldest = _kept.popleft()()
                if oldest is not None and oldest is not self:
                    oldest._opened = None  # it closes when its last reader lets go
        return opened

    def find(self, path: str, links: int = 0) -> Located | None:
        """Follow the links on a path. Return None if nothing is at its end."""
        parts = [part for part in path.split("/") if part not in ("", ".")]
        with self.opened() as opened:
            depth, link = _first_link(opened.root, parts)
        if isinstance(link, h5py.HardLink):
            return Located(self, "/".join(parts))
        if link is None:
            return None
        if links >= MAX_LINKS:
            raise DataError(f"{self.file.name}: the links at {path} form a loop")
        rest = "/".join(parts[depth + 1 :])
        if isinstance(link, h5py.SoftLink):
            return self.find(f"{posixpath.join('/', *parts[:depth], link.path)}/{rest}", links + 1)
        other = self.beside(link.filename)
        if other.find(link.path, links + 1) is None:
            raise DataError(f"{self.file.name}: {path} is a link to {link.path} in {other.file.name}, which lacks it")
        return other.find(f"{link.path}/{rest}", links + 1)

    def beside(self, name: str) -> "Handle":
        """Return the file that a link or a virtual dataset names, which must lie in this file's folder or below."""
        if name == ".":
            return self
        relative = self._relative(name.replace("\\", "/"))
        if relative.partition("/")[0] == ".." or Path(relative).anchor:
            raise FormatError(
                f"{self.file.name} refers to {name}, but only files in its own folder or below are read; open that one"
            )
        file = self.file.sibling(relative)
        if file is None:
            raise DataError(f"{self.file.name} needs the file {relative}, which is missing from its folder")
        return self.linked.setdefault(file.name, Handle(file, self.linked))

    def _relative(self, name: str) -> str:
        """Return a path from this file's folder, or else the name as it is. Any system may have written it."""
        if not re.match("([A-Za-z]:)?/", name):
            return posixpath.normpath(name)
        if name.startswith("//") and Path(name).drive not in ("", Path(self.file.name).drive):
            return name  # merely to look for it, Windows would log in to that host
        if self.file.remote or not os.path.exists(name):  # the files were moved, and HDF5 looks beside this one too
            return posixpath.basename(name)
        with suppress(ValueError):  # it lies elsewhere
            return Path(name).resolve().relative_to(Path(self.file.name).parent.resolve()).as_posix()
        return name


def _first_link(root: h5py.File, parts: list[str]) -> tuple[int, Any]:
    """Return the first step of a path that is missing or no hard link, with its depth."""
    group = root
    for depth, part in enumerate(parts):
        if not isinstance(group, h5py.Group):
            return depth, None
        link = group.get(part, getlink=True)
        if not isinstance(link, h5py.HardLink):
            return depth, link
        if depth + 1 < len(parts):
            group = group[part]
    return len(parts), h5py.HardLink()


def open_id(location: Any, path: str) -> Any:
    """Open an object in this file, or raise a KeyError. HDF5 itself would follow links to any file."""
    return h5py.h5o.open(location, (path or "/").encode(errors="surrogateescape"), _without_other_files())


def wrapped(node_id: Any) -> Any:
    """Return h5py's object for an id."""
    if isinstance(node_id, h5py.h5d.DatasetID):
        return h5py.Dataset(node_id, readonly=True)
    if isinstance(node_id, h5py.h5g.GroupID):
        return h5py.Group(node_id)
    return h5py.Datatype(node_id)


@cache
def _without_other_files() -> Any:
    """Return the options under which HDF5 finds these bytes in place of any other file."""
    file_access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    file_access.set_fapl_core(backing_store=False)
    file_access.set_file_image(b"no HDF5 file")
    link_access = h5py.h5p.create(h5py.h5p.LINK_ACCESS)
    link_access.set_elink_fapl(file_access)
    return link_access
