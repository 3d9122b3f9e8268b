"""Runs a loop's tasks in forked processes, which take turns, and hands their results over in order.

A fork needs no pickling, so lambdas and a notebook's functions work, and each epoch sees the program as it is then.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import wait
from typing import Any

from anyrec.errors import WorkerError
from anyrec.loading.arenas import Arena, ArenaPool
from anyrec.storage.forks import when_at_rest
from anyrec.threads import POLL_SECONDS, Pool, check_wanted, resting

AHEAD = 2  # the results that a worker may have made or begun
ARENAS = AHEAD + 2  # the others hold batches that the consumer has
ORPHAN_CHECK_SECONDS = 0.2

# Takes a task's steps and the pool to use. It returns a list that may end in an error.
Job = Callable[[Any, Pool], list[Any]]


def can_fork() -> bool:
    """Tell whether this process may have children."""
    return not multiprocessing.current_process().daemon


class Workers:
    """The processes of one loop."""

    def __init__(self, count: int, job: Job) -> None:
        self._count = count
        self._job = job
        self._workers: list[_Worker] = []

    def start(self) -> bool:
        """Fork the processes, and tell whether that could be done safely."""
        return can_fork() and when_at_rest(self._fork)

    def _fork(self) -> None:
        with _ctrl_c_put_off():
            self._workers.extend(_Worker(self._job) for _ in range(self._count))

    def stop(self) -> None:
        """End the processes that are left, and let go of their memory."""
        with _ctrl_c_put_off():
            while self._workers:
                self._workers.pop().stop()

    def results(self, tasks: Iterator[Any]) -> Iterator[list[Any]]:
        """Deal the tasks out in turn, and yield their results in order."""
        asked: deque[_Worker] = deque()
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


class _Worker:
    def __init__(self, job: Job) -> None:
        """Start the process. Its end of the pipe is closed before the next fork, or its death would go unseen."""
        self._arenas = [Arena() for _ in range(ARENAS)]
        self._asked: deque[int] = deque()
        self._owner = os.getpid()
        self._connection, theirs = socket.socketpair()
        for end in (self._connection, theirs):
            end.setblocking(True)  # whatever the default timeout is
        arguments = theirs, job, self._arenas, self._owner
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

    def receive(self) -> list[Any]:
        with resting():
            while not (ready := wait([self._connection, self._process.sentinel], POLL_SECONDS)):
                check_wanted()
        # A consumer that keeps many batches gets copies, so that the worker never runs out of arenas.
        copy = not self._free()
        if self._connection in ready:
            with suppress(ConnectionError):
                return list(self._arenas[self._asked.popleft()].receive(self._connection, copy=copy))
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


def _serve(connection: socket.socket, job: Job, arenas: list[Arena], owner: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the consumer decides what Ctrl-C means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent's handler may save a checkpoint
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    _use_one_thread()
    while True:
        arena = arenas[connection.recv(1)[0]]
        try:
            result = job(arena.receive(connection, copy=True), ArenaPool(arena))
            if isinstance(result[-1], Exception):
                result[-1] = _fit_to_send(result[-1])
            arena.send(connection, result)
        except Exception as error:
            arena.close()  # the two ends may have different memory by now
            arena.send(connection, [_fit_to_send(error)])


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(ORPHAN_CHECK_SECONDS)
    os._exit(1)


def _use_one_thread() -> None:
    """The workers fill the cores, and a library's thread pool does not survive a fork."""
    for module, setter, one in (("torch", "set_num_threads", 1), ("cv2", "setNumThreads", 0)):
        if module in sys.modules:
            getattr(sys.modules[module], setter)(one)


def _fit_to_send(error: Exception) -> Exception:
    """Return the error with its traceback as a note, or a stand-in if it does not survive pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = WorkerError("".join(traceback.format_exception_only(error)).strip())
    copy.add_note(f"In the worker process:\n{trace}")
    return copy
