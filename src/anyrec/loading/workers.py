"""Runs a loop's tasks in forked processes, which take turns and hand their results over in shared memory.

It is a file without a name, which grows with the batches. So it needs no room in /dev/shm, and ends with its last user.

A fork needs no pickling, so lambdas and a notebook's functions work, and each epoch sees the program as it is then.
"""

import ctypes
import io
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import wait
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from anyrec.errors import WorkerError
from anyrec.lazy import is_instance
from anyrec.schema import Array
from anyrec.storage.workarounds import when_at_rest
from anyrec.system import at_fork
from anyrec.threads import POLL_SECONDS, Pool, check_wanted, is_pool_thread, resting

MIN_SHARED_BYTES = 32 << 10  # smaller arrays travel in the pickle
ALIGNMENT = 64
_MAP_FIXED = 0x10
_SPAN = struct.Struct("qq")

_forks = 0

AHEAD = 2  # the results that a worker may have made or begun
ARENAS = AHEAD + 2  # the others hold batches that the consumer has
ORPHAN_CHECK_SECONDS = 0.2

# Takes a task's steps and the pool to use. It returns a list that may end in an error.
Job = Callable[[Any, Pool], list[Any]]


def _count_fork() -> None:
    global _forks
    _forks += 1


at_fork(before=_count_fork)


class Arena:
    """Room for one message. Each end of a connection has its own object, and they take turns with the memory."""

    def __init__(self) -> None:
        self._bytes: Array = np.empty(0, np.uint8)
        self._used = 0
        self._taking = threading.Lock()
        self.is_lent = False

    def take(self, size: int) -> Array | None:
        """Return unused bytes, or None if they are too few to be worth it or too many to fit."""
        with self._taking:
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

    return [np.frombuffer(dumps(value, is_in_band), np.uint8), *large]


def dumps(value: Any, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle a task or a result."""
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band).dump(value)
    return stream.getvalue()


class ArenaPool(Pool):
    """A worker's threads, whose batches are made in an arena."""

    arena: Arena

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        room = None
        if not np.dtype(dtype).hasobject:
            room = self.arena.take(math.prod(shape) * np.dtype(dtype).itemsize)
        if room is None:
            return np.empty(shape, dtype)
        return room.view(dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    """Sends a tensor as its bytes, since torch's own pickling would copy them into the stream."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            # A spawned worker has the script's classes by value. By name, the consumer gets its own.
            vars(sys.modules["__main__"]).setdefault(value.__qualname__, value)
        if not is_instance(value, "torch", "Tensor"):
            return NotImplemented
        torch = sys.modules["torch"]
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.requires_grad or not value.numel():
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        return _tensor, (flat.numpy(), value.dtype, tuple(value.shape))


def _tensor(data: Array, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].from_numpy(data).view(dtype).reshape(shape)


def may_have_children() -> bool:
    """Tell whether this process may have children."""
    return not multiprocessing.current_process().daemon


class Workers:
    """The processes of one loop."""

    def __init__(self, count: int, threads: int, job: Job) -> None:
        self._count = count
        self._threads = threads  # in each
        self._job = job
        self._workers: list[Worker] = []

    def start(self) -> bool:
        """Fork the processes, and tell whether that could be done safely."""
        fork = partial(_Forked, self._job, self._threads)
        # A pool's thread cannot hold its loader's consumer back, and a child that it forks may hang.
        return may_have_children() and not is_pool_thread() and when_at_rest(lambda: self._add(fork))

    def _add(self, make: Callable[[], "Worker"]) -> None:
        with _ctrl_c_put_off():
            self._workers.extend(make() for _ in range(self._count))

    def stop(self) -> None:
        """End the processes that are left, and let go of their memory."""
        with _ctrl_c_put_off():
            while self._workers:
                self._workers.pop().stop()

    def results(self, tasks: Iterator[Any]) -> Iterator[list[Any]]:
        """Deal the tasks out in turn, and yield their results in order."""
        asked: deque[Worker] = deque()
        for worker, task in zip(self._workers * AHEAD, tasks, strict=False):
            worker.ask(task)
            asked.append(worker)
        while asked:
            worker = asked.popleft()
            result = [worker.receive()]
            for task in islice(tasks, 1):
                worker.ask(task)
                asked.append(worker)
            yield result.pop()


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Let Ctrl-C take effect after the block. Masking the signal would not do, as any other thread may receive it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, None)


class Worker:
    """A process, and this end of the connection to it."""

    _connection: Any
    _process: Any
    ask: Callable[[Any], None]
    stop: Callable[[], None]
    _read: Callable[[], Any]

    def receive(self) -> list[Any]:
        """Wait for the result of the oldest task."""
        with resting():
            while not (ready := wait([self._connection, self._process.sentinel], POLL_SECONDS)):
                check_wanted()
        if self._connection in ready:
            with suppress(ConnectionError, EOFError):
                return list(self._read())
        raise self._ended()

    def _ended(self) -> WorkerError:
        self._process.join(1)
        status = self._process.exitcode or 0
        cause = f"exited with {status}"
        if status < 0:
            cause = f"was killed by {signal.Signals(-status).name}"
        return WorkerError(
            f"a worker process {cause}. If memory ran out, use fewer workers= or smaller batches; "
            "workers=0 runs the same code in this process"
        )


class _Forked(Worker):
    def __init__(self, job: Job, threads: int) -> None:
        """Start the process. Its end of the pipe is closed before the next fork, or its death would go unseen."""
        self._arenas = [Arena() for _ in range(ARENAS)]
        self._asked: deque[int] = deque()
        self._owner = os.getpid()
        self._connection, theirs = socket.socketpair()
        for end in (self._connection, theirs):
            end.setblocking(True)  # whatever the default timeout is
        arguments = theirs, job, ArenaPool(threads), self._arenas, self._owner
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            self._process.start()

    def stop(self) -> None:
        if os.getpid() == self._owner:  # a later fork may collect this object
            self._process.kill()
            self._process.join()
            with suppress(ValueError):  # where SIGCHLD is ignored, it never learns of the end
                self._process.close()  # an error's frames may keep this object, and its pipes
        self._connection.close()
        for arena in self._arenas:
            arena.close()

    def _free(self) -> list[int]:
        return [at for at, arena in enumerate(self._arenas) if at not in self._asked and not arena.is_lent]

    def ask(self, task: Any) -> None:
        at = self._free()[0]
        self._asked.append(at)
        with suppress(ConnectionError):  # `receive` reports its end
            self._connection.sendall(bytes([at]))
            self._arenas[at].send(self._connection, task)

    def _read(self) -> Any:
        # A consumer that keeps many batches gets copies, so that the worker never runs out of arenas.
        copy = not self._free()
        return self._arenas[self._asked.popleft()].receive(self._connection, copy=copy)


def _serve(connection: socket.socket, job: Job, pool: ArenaPool, arenas: list[Arena], owner: int) -> None:
    leave_signals_to_parent()
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    use_one_thread()
    while True:
        arena = pool.arena = arenas[connection.recv(1)[0]]
        try:
            arena.send(connection, fit_to_send(job(arena.receive(connection, copy=True), pool)))
        except Exception as error:
            arena.close()  # the two ends may have different memory by now
            arena.send(connection, fit_to_send([error]))


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(ORPHAN_CHECK_SECONDS)
    os._exit(1)


def leave_signals_to_parent() -> None:
    """The consumer decides what Ctrl-C means, and its handler of SIGTERM may save a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def use_one_thread() -> None:
    """The workers fill the cores, and a library's thread pool does not survive a fork."""
    for module, setter, one in (("torch", "set_num_threads", 1), ("cv2", "setNumThreads", 0)):
        if module in sys.modules:
            getattr(sys.modules[module], setter)(one)


def fit_to_send(result: list[Any]) -> list[Any]:
    """Give a result's error its traceback as a note, and a stand-in if it does not survive pickling."""
    *made, error = result
    if not isinstance(error, Exception):
        return result
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(dumps(error))
    except Exception:
        copy = WorkerError("".join(traceback.format_exception_only(error)).strip())
    copy.add_note(f"In the worker process:\n{trace}")
    return [*made, copy]
