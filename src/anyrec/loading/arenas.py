"""Memory that a worker process fills and the training process reads in place.

It is a file without a name, which grows with the batches. So it needs no room in /dev/shm, and ends with its last user.
"""

import ctypes
import io
import math
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import weakref
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from anyrec.errors import WorkerError
from anyrec.lazy import is_instance
from anyrec.schema import Array
from anyrec.threads import Pool

MIN_SHARED_BYTES = 32 << 10  # smaller arrays travel in the pickle
ALIGNMENT = 64
_MAP_FIXED = 0x10
_SPAN = struct.Struct("qq")

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Arena:
    """Room for one message. Each end of a connection has its own object, and they take turns with the memory."""

    def __init__(self) -> None:
        self._bytes: Array = np.empty(0, np.uint8)
        self._used = 0
        self.is_lent = False

    def take(self, size: int) -> Array | None:
        """Return unused bytes, or None if they are too few to be worth it or too many to fit."""
        if not MIN_SHARED_BYTES <= size <= len(self._bytes) - self._used:
            return None
        start = self._reserve(size)
        return self._bytes[start : start + size]

    def _reserve(self, size: int) -> int:
        start = self._used
        self._used += size + -size % ALIGNMENT
        return start

    def send(self, connection: socket.socket, value: Any) -> None:
        """Leave a value here. Only a few bytes pass the connection, so this never waits for the other end."""
        parts = _pickled(value)
        needed = self._used + _room_for([part for part in parts if not self._holds(part)], len(parts))
        if needed <= len(self._bytes):
            connection.sendall(self._lay_out(parts))
            return
        with _nameless_file() as file:
            file.truncate(max(needed, _room_for(parts, len(parts))) * 3 // 2)  # batches differ in size
            self._bytes = _mapped(file.fileno())
            self._used = 0
            socket.send_fds(connection, [self._lay_out(parts)], [file.fileno()])

    def _holds(self, part: Array) -> bool:
        return bool(np.may_share_memory(part, self._bytes))

    def _lay_out(self, parts: list[Array]) -> bytes:
        """Place the parts and a table of their spans, and return the table's span."""
        table = b"".join(map(self._place, parts))
        return self._place(np.frombuffer(table, np.uint8))

    def _place(self, part: Array) -> bytes:
        if self._holds(part):
            start = part.ctypes.data - self._bytes.ctypes.data
        else:
            start = self._reserve(len(part))
            self._bytes[start : start + len(part)] = part
        return _SPAN.pack(start, start + len(part))

    def receive(self, connection: socket.socket, *, copy: bool) -> Any:
        """Return what the other end has sent. Without `copy`, the arena is lent until its arrays are dropped."""
        table, files, flags, _ = socket.recv_fds(connection, _SPAN.size, 1)
        if not table:
            raise ConnectionResetError
        if flags & socket.MSG_CTRUNC:
            raise WorkerError("too many files are open to share a batch; raise `ulimit -n`, or use fewer workers=")
        for descriptor in files:
            with open(descriptor, "rb") as file:
                self._bytes = _mapped(file.fileno())
        self._used = 0
        lease = np.frombuffer(self._bytes.data, np.uint8)  # every view keeps this very array alive
        spans = _SPAN.iter_unpack(self._bytes[slice(*_SPAN.unpack(table))].data)
        pickled, *buffers = (lease[start:end] for start, end in spans)
        if copy:
            return pickle.loads(pickled.data, buffers=[buffer.copy() for buffer in buffers])
        if buffers:
            self.is_lent = True
            weakref.finalize(lease, self._end_lease, _forks).atexit = False
        return pickle.loads(pickled.data, buffers=buffers)

    def _end_lease(self, forks_at_start: int) -> None:
        self.is_lent = _forks != forks_at_start  # a process that was forked meanwhile may still hold the batch

    def close(self) -> None:
        """Give the memory back, or leave it to the batch that has it."""
        self._bytes = np.empty(0, np.uint8)


def _room_for(parts: list[Array], spans: int) -> int:
    """Return enough for these parts, and for the padding and the table's row of each span."""
    return sum(map(len, parts)) + 2 * ALIGNMENT * spans


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("anyrec"), "r+b")
    return tempfile.TemporaryFile()


def _mapped(descriptor: int) -> Array:
    """Map a file over anonymous memory. Given the file, `mmap` would keep it open for each batch that is kept."""
    memory = np.frombuffer(mmap.mmap(-1, os.fstat(descriptor).st_size), np.uint8)
    place = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
    mode = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if ctypes.CDLL(None).mmap(*place, *mode, descriptor, ctypes.c_int64(0)) == -1:
        raise MemoryError(f"{len(memory)} bytes cannot be shared; use fewer workers= or smaller batches")
    return memory


def _pickled(value: Any) -> list[Array]:
    """Return a value's pickle, and then the large arrays that were left out of it."""
    large = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if len(data) >= MIN_SHARED_BYTES:
            large.append(data)
        return len(data) < MIN_SHARED_BYTES

    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band).dump(value)
    return [np.frombuffer(stream.getvalue(), np.uint8), *large]


class ArenaPool(Pool):
    """A single thread, whose batches are made in an arena."""

    def __init__(self, arena: Arena) -> None:
        super().__init__(1)
        self._arena = arena

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        room = None
        if not np.dtype(dtype).hasobject:
            room = self._arena.take(math.prod(shape) * np.dtype(dtype).itemsize)
        if room is None:
            return np.empty(shape, dtype)
        return room.view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    """Sends a tensor as its bytes, since torch's own pickling would copy them into the stream."""

    def reducer_override(self, value: Any) -> Any:
        if not is_instance(value, "torch", "Tensor"):
            return NotImplemented
        torch = sys.modules["torch"]
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.requires_grad or not value.numel():
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        return _tensor, (flat.numpy(), value.dtype, tuple(value.shape))


def _tensor(data: Array, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].from_numpy(data).view(dtype).reshape(shape)
