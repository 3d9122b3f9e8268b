"""Keeps the garbage collector off fsspec's thread while a library reads a remote stream, and out of a fork.

h5py holds its lock while it waits for that thread. If the collector ran there and found any h5py object, it would
wait for the lock in turn. So automatic collection stops while a stream is open, and the readers collect instead.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from anyrec.threads import result_of


class _Pauses:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may close a stream while its thread opens another
        self.holders: set[object] = set()
        self.was_enabled = False


_pauses = _Pauses()


@contextmanager
def paused() -> Iterator[None]:
    """Stop automatic collection, and wait for one that is running on fsspec's thread."""
    with stopped():
        _wait_for_running_collection()
        yield


@contextmanager
def stopped() -> Iterator[None]:
    """Stop automatic collection until the last such block, on any thread, has ended.

    A process that is forked meanwhile never collects what it inherits. Finalising that is the parent's business.
    """
    holder = object()
    try:
        with _pauses.lock:
            is_first = not _pauses.holders
            _pauses.holders.add(holder)
            if is_first:
                _pauses.was_enabled = gc.isenabled()
            gc.disable()
        yield
    finally:
        with _pauses.lock:
            if _pauses.holders == {holder} and _pauses.was_enabled:
                gc.enable()
            _pauses.holders.discard(holder)


def collect_if_due() -> None:
    """Do on this thread what automatic collection would have done."""
    counts = gc.get_count()
    thresholds = gc.get_threshold()
    if _pauses.holders and _pauses.was_enabled and 0 < thresholds[0] < counts[0]:
        gc.collect(max(generation for generation in range(3) if counts[generation] > thresholds[generation]))


def _wait_for_running_collection() -> None:
    import asyncio

    from fsspec.asyn import get_loop

    result_of(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), get_loop()))


def _resume_in_child() -> None:
    global _pauses
    if _pauses.holders:
        gc.freeze()
    if _pauses.holders and _pauses.was_enabled:
        gc.enable()
    _pauses = _Pauses()


os.register_at_fork(after_in_child=_resume_in_child)
