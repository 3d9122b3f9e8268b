"""The interface of a file that is read by ranges, on a disk or a server."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import xxhash

from anyrec.errors import DataError

SAMPLED_BYTES = 16 << 10
SAMPLED_RANGES = 5
STREAM_BUFFER = 4 << 10
MAX_STREAM_READ = 64 << 20


class File(ABC):
    """One version of a local or remote file, as anyrec hands it to formats and dialects.

    It is safe in threads and after a fork. A read is a StorageError once the file has changed. Use `read` or `peek`
    for one range, `read_many` for a batch, `stream` for a library, and `sibling` for the files beside it.

    Attributes:
        name: The path or URL without credentials, fit for messages.
        location: What opens the file again. It may hold credentials.
        size: The number of bytes.
        version: A text that differs whenever the content may.
        remote: Whether the file is on a server, where each read costs a request.

    Example:
        >>> def is_toy(file: anyrec.File) -> bool:
        ...     return file.peek(0, 4) == b"TOY1"
    """

    location: str
    name: str
    size: int
    version: str
    remote = False

    @abstractmethod
    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]: ...

    def sibling(self, name: str) -> "File | None":
        """Return the file called `name` in the same folder, or None."""
        return None

    def sidecar(self, name_for: Callable[[str], str]) -> "File | None":
        """Return the file beside this one whose name `name_for` makes of this one's, or None.

        Where a local file is reached through links, each name on the way is tried, the link's own first.
        """
        return self.sibling(name_for(self.basename))

    def may_hide(self, name: str) -> bool:
        """Tell whether `name` may exist though `sibling` does not find it, as some servers do not say."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the descriptor, if there is one. A later read opens it again."""

    @property
    def basename(self) -> str:
        """The file's name without its folder."""
        return self.name.rpartition("/")[2]

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return the ranges with these `offsets` and `sizes`. A server is asked for all of them at once.

        Raises:
            DataError: A range reaches past the end of the file.
        """
        self._check_ranges(offsets, sizes)
        return self._read(offsets, sizes)

    @contextmanager
    def reading(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Iterator[bytes]]:
        """Yield an iterator over the ranges with these `offsets` and `sizes`.

        Trust them only after the block, whose end fails if the file has changed.
        """
        yield iter(self.read_many(offsets, sizes))

    def read_into(self, offsets: Sequence[int], size: int, target: memoryview) -> None:
        """Fill `target` with the `size` bytes at each of these `offsets`, end to end."""
        for at, part in enumerate(self.read_many(offsets, [size] * len(offsets))):
            target[at * size : (at + 1) * size] = part

    def _check_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if offsets and max(offsets) + max(sizes) > self.size:
            for offset, size in zip(offsets, sizes, strict=True):
                if offset + size > self.size:
                    raise DataError(
                        f"{self.name} is cut short: it has {self.size} bytes, but data at offset {offset} "
                        f"needs {offset + size}. Fetch it again, or save the rest with `anyrec repair`"
                    )

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `offset`, or all the rest. A range past the end is a DataError."""
        if size is None:
            size = self.size - offset
        return self.read_many([offset], [size])[0]

    def peek(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or as many of them as the file has."""
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        return self.read(offset, size)

    def stream(self) -> io.BufferedReader:
        """Open a seekable file object, for libraries that want one."""
        return io.BufferedReader(Stream(self), STREAM_BUFFER)

    def stamp(self) -> str:
        """Return a text that an edit changes, but that stays when the file is moved or copied with its times."""
        return self.version

    def digest(self) -> str:
        """Return a hash of the size and a few ranges, which tells datasets apart and is the same for a copy."""
        size = min(SAMPLED_BYTES, self.size)
        offsets = [(self.size - size) * part // (SAMPLED_RANGES - 1) for part in range(SAMPLED_RANGES)]
        parts = self.read_many(offsets, [size] * SAMPLED_RANGES)
        return xxhash.xxh3_64_hexdigest(b"".join(parts), seed=self.size)


def walking_buffer(file: File) -> int:
    """Return the buffer's size for going from header to header. On a server, reading it all beats a request each."""
    return 8 << 20 if file.remote else 64 << 10


class Stream(io.RawIOBase):
    """A `File` as a raw stream with a position of its own."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.size
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), MAX_STREAM_READ, self._file.size - self._position))
        if size:
            self._file.read_into([self._position], size, memoryview(buffer).cast("B"))
        self._position += size
        return size
