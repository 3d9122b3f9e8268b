"""Runs a loop's tasks in new processes, where there is no safe fork. Job, tasks and results pass a pipe as pickles.

loky does not run the main script again, and cloudpickle sends its functions by value, as they are in each epoch.
"""

import importlib
import io
import multiprocessing
import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from loky.backend.context import get_context

from anyrec.errors import UsageError
from anyrec.imaging.user_functions import global_generators
from anyrec.loading import workers
from anyrec.threads import Pool


class SpawnedWorkers(workers.Workers):
    """The processes of one loop, each with a copy of the job."""

    def start(self) -> bool:
        if not workers.may_have_children():
            return False
        stream = io.BytesIO()
        try:
            _JobPickler(stream).dump(self._job)
        except Exception as error:
            raise UsageError(
                f"on this system workers get a pickled copy of the dataset and of your functions, which failed: "
                f"{error}. Make that object inside the function, or pass workers=0"
            ) from error
        job = stream.getvalue()
        self._add(lambda: _Spawned(job, self._threads))
        return True


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names the global generators. A copy, as `from random import randint` would bring, is seeded differently."""

    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(global_generators()):
            if value is generator:
                return _global_generator, (number,)
        return super().reducer_override(value)


def _global_generator(number: int) -> Any:
    return global_generators()[number]


class _Spawned(workers.Worker):
    def __init__(self, job: bytes, threads: int) -> None:
        self._job = job
        self._connection, theirs = multiprocessing.Pipe()
        arguments = theirs, threads, "torch" in sys.modules
        self._process = get_context("loky").Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            self._process.start()

    def stop(self) -> None:
        self._process.terminate()
        self._connection.close()
        self._process.join()

    def ask(self, task: Any) -> None:
        if self._job:
            self.receive()  # its greeting; on Windows, a write to one that died before it would never end
        with suppress(ConnectionError):  # `receive` reports its end
            if self._job:
                self._connection.send_bytes(self._job)
            self._connection.send_bytes(workers.dumps(task))
        self._job = b""

    def _read(self) -> Any:
        try:
            message = self._connection.recv_bytes()
        except OSError:  # it ended within a message
            raise EOFError from None
        return pickle.loads(message)


def _serve(connection: Connection, threads: int, has_torch: bool) -> None:
    workers.leave_signals_to_parent()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    if has_torch:
        importlib.import_module("torch")  # so that its generator is seeded
    connection.send([])
    pickled = inbox.get()
    job: workers.Job | None = None
    pool = Pool(threads)
    while True:
        try:
            task = inbox.get()
            if job is None:
                job = pickle.loads(pickled)
                workers.use_one_thread()
            message = workers.dumps(workers.fit_to_send(job(pickle.loads(task), pool)))
        except Exception as error:
            message = workers.dumps(workers.fit_to_send([error]))
        connection.send_bytes(message)


def _listen(connection: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    """Take messages at once, so that the two ends never both wait to write. End with the other end's process."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv_bytes())
    os._exit(1)
