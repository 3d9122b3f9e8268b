"""Writing on a thread of its own, so that the disk works on one block while the next is made."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from anyrec.threads import THREAD_NAME

BUFFER_BYTES = 2 << 20
KEPT_IN_CACHE = 64 << 20


class Background:
    """Runs steps in order. Once one has failed none runs, so nothing is committed on top of a failed write."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, THREAD_NAME)
        # Started now, as `close` would not wait for a thread whose start Ctrl-C has interrupted.
        self._last = self._thread.submit(lambda: None)

    def run(self, step: Callable[..., object], *arguments: object) -> Future[None]:
        earlier = self._last

        def unless_failed() -> None:
            earlier.result()
            step(*arguments)

        self._last = self._thread.submit(unless_failed)
        return self._last

    def wait(self) -> None:
        self._last.result()

    def close(self) -> None:
        self._thread.shutdown()


class Log:
    """A file that only grows. On resuming it is cut back to its committed length."""

    def __init__(self, path: Path, size: int, disk: Background, *, read_again: bool) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path, self.size, self._disk, self._read_again = path, size, disk, read_again
        self._sent = self._synced = size
        self._stream = path.open("ab")
        self._stream.truncate(size)
        self._parts: list[bytes] = []

    def append(self, *parts: bytes) -> int:
        """Returns where they start."""
        start = self.size
        self._parts += parts
        self.size += sum(map(len, parts))
        if self.size - self._sent > BUFFER_BYTES:
            self.send()
        return start

    def send(self) -> None:
        if self.size > self._sent:
            self._disk.run(self._write, self._parts, self._sent)
            self._parts, self._sent = [], self.size

    def _write(self, parts: list[bytes], start: int) -> None:
        self._stream.write(b"".join(parts))
        self._stream.flush()
        if start > KEPT_IN_CACHE and not self._read_again:
            release(self._stream.fileno(), start - KEPT_IN_CACHE)

    def clear(self) -> None:
        self._disk.run(self._stream.truncate, 0)
        self._parts, self.size, self._sent, self._synced = [], 0, 0, 0

    def sync(self) -> None:
        self.send()
        if self.size > self._synced:
            self._disk.run(os.fsync, self._stream.fileno())
            self._synced = self.size

    def close(self) -> None:
        with suppress(OSError):  # a full disk refuses the rest of the buffer, which is not committed anyway
            self._stream.close()


def release(descriptor: int, start: int = 0) -> None:
    """Starts the disk on what the next sync waits for, and frees the pages that it has written."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, 0, os.POSIX_FADV_DONTNEED)
