"""Tells the container of a video, and checks that it is whole. FFmpeg passes over cuts and holes in silence."""

import io
from bisect import bisect_right
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from anyrec.errors import DataError

EBML = b"\x1aE\xdf\xa3"
SEGMENT = b"\x18S\x80g"
CLUSTER = b"\x1fC\xb6u"


class Element(NamedTuple):
    """The header of a box, chunk or element."""

    size: int
    body: int  # or 0, where the writer left it open
    is_list: bool = False  # whether its body is made of elements that are checked too


def _box(head: bytes) -> Element | None:
    if not head[4:8].replace(b" ", b"").isalnum():
        return None
    size = int.from_bytes(head[:4])
    if size == 1:
        size = int.from_bytes(head[8:])
    if size < 8:  # 0 stands for the rest of the file
        return None
    return Element(8, size - 8)


def _chunk(head: bytes) -> Element | None:
    if not head[:4].replace(b" ", b"").isalnum():
        return None
    size = int.from_bytes(head[4:8], "little")
    if head[:4] in (b"RIFF", b"LIST"):
        return Element(12, size - 4, is_list=True)
    return Element(8, size + size % 2)


def _element(head: bytes) -> Element | None:
    name = 9 - head[0].bit_length()
    width = 9 - head[name].bit_length()
    if name > 4 or width > 8:
        return None
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[name : name + width]) & unknown
    return Element(name + width, size % unknown, is_list=head[:name] in (SEGMENT, CLUSTER))


_CONTAINERS: dict[bytes, tuple[str, Callable[[bytes], Element | None]]] = {
    EBML: ("matroska", _element),
    b"RIFF": ("avi", _chunk),
}


class Hollow:
    """A file with zeros in some ranges, which are not read."""

    def __init__(self, stream: BinaryIO, edges: list[int]) -> None:
        self._stream = stream
        self._edges = edges  # each range's start and end, in order
        self.seek = stream.seek
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        """Return up to this many bytes."""
        at = self.tell()
        passed = bisect_right(self._edges, at)
        if passed % 2 == 0:
            return self._stream.read(size)
        return bytes(self.seek(min(at + size, self._edges[passed])) - at)


def layout_of(stream: BinaryIO) -> tuple[str, list[int]]:
    """Return FFmpeg's name for the container, and the edges of an MP4's boxes of packets.

    FFmpeg is never left to guess the container, since its playlists open other files.
    """
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    name, parse = _CONTAINERS.get(stream.read(4), ("mov", _box))
    at = 0
    edges: list[int] = []
    promised = 1  # where the lists so far end; other programs append their own data behind that
    while at < size:
        stream.seek(at)
        head = stream.read(16).ljust(16, b"\0")
        element = parse(head)
        if element is None and at >= promised:
            break
        if element is None or at + element.size + element.body > size:
            raise DataError(f"the video is cut short or damaged at byte {at}, or is no MP4, MOV, MKV, WebM or AVI")
        at += element.size
        if name == "mov" and head[4:8] == b"mdat" and element.body > 8:
            edges += [at + 8, at + element.body]  # a size of 64 bits may stand first
        if not element.is_list:
            at += element.body
        elif element.body:
            promised = max(promised, at + element.body)
        else:
            promised = size
    return name, edges
