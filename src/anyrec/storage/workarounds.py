"""Cures other libraries' hangs, crashes and wrong orders, often by their private names. Each names its upstream cause.

`test_stalls.py`, `test_worker_starts.py`, `test_urls.py`, `test_lightning.py` and `test_frameworks.py` fail without.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  Its hook has to run after ours, since a remote read needs its lock.
import gc
import importlib
import inspect
import logging  # noqa: F401  Its hook has to run after ours, since imports need its lock.
import selectors
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from anyrec.system import at_fork
from anyrec.threads import exiting, jobs, resting, result_of, sleep

MAX_WAIT = 20  # seconds
MAX_WAIT_FOR_JOBS = 10

# The packages besides Python's own that are imported only when a file needs them.
IMPORTED_LATE = frozenset(
    """aiobotocore aiohttp anyrec av botocore cloudpickle cykooz_resizer fsspec google h5py huggingface_hub imagecodecs
    lmdb loky lz4 natsort numpy PIL pyarrow pycocotools rich s3fs scipy soundfile soxr yaml""".split()  # noqa: SIM905
)

_during_fork = threading.local()

# CPython joins the threads of `concurrent.futures` before it runs `atexit`, so one that waits for a server would keep
# the program from ending.
threading._register_atexit(exiting.set)  # type: ignore[attr-defined]


class _Pauses:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # the collector may close a stream while its thread opens another
        self.holders: set[object] = set()
        self.was_enabled = False


_pauses = _Pauses()


@contextmanager
def paused() -> Iterator[None]:
    """Stop automatic collection while a remote stream is open, and wait for one that is running on fsspec's thread.

    h5py holds its lock while it waits for that thread. A collector that found any h5py object there would wait for
    the lock in turn. So the readers collect instead.
    """
    import asyncio

    from fsspec.asyn import get_loop

    with stopped():
        result_of(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), get_loop()))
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


def when_at_rest(fork: Callable[[], None]) -> bool:
    """Call `fork` while no pool's thread is at work, so that they hold no locks. Tell whether that moment came.

    It may never come, since a user's function can wait for anything, even for the caller.
    """
    deadline = time.monotonic() + MAX_WAIT_FOR_JOBS
    with stopped(), resting(), jobs.starting:
        while True:
            with jobs.resuming:
                if not jobs.busy and _h5py_is_free():
                    fork()
                    return True
            if time.monotonic() > deadline:
                return False
            sleep(0.001)


def _h5py_is_free() -> bool:
    """h5py alone keeps its lock while a thread rests, waiting for a server."""
    lock = _h5py_lock()
    if lock is None:
        return True
    try:
        return bool(lock.acquire(blocking=False))
    finally:
        if lock._is_owned():
            lock.release()


def _before() -> None:
    _wait_for_imports()
    _during_fork.loop = getattr(sys.modules.get("fsspec.asyn"), "loop", [None])[0]  # fsspec's own hook forgets it
    _during_fork.h5py_lock = _h5py_lock()  # h5py takes it itself only from 3.15 on
    if _during_fork.h5py_lock is not None:
        _during_fork.h5py_lock.acquire()


def _after() -> None:
    lock = vars(_during_fork).pop("h5py_lock", None)
    if lock is not None:
        lock.release()


def _after_in_child() -> None:
    global _pauses
    if _pauses.holders:
        gc.freeze()
        if _pauses.was_enabled:
            gc.enable()
    _pauses = _Pauses()
    _after()
    if "h5py" in sys.modules:
        atexit.register(close_hdf5_streams)
    reset_lock = getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None)
    if reset_lock:
        reset_lock()  # another thread may have held fsspec's lock
    loop = vars(_during_fork).pop("loop", None)
    if loop is not None and hasattr(loop, "_selector"):
        # Both processes share one epoll set. Closing a connection here would make the parent deaf to it.
        loop._selector = selectors.SelectSelector()


def close_hdf5_streams() -> None:
    """Close the HDF5 files that are read through our streams. HDF5 would do so after Python has ended, and crash."""
    import h5py

    for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if file.name.startswith(b"<anyrec."):  # h5py names a stream by its repr
            h5py.File(file).close()


def _h5py_lock() -> Any:
    return getattr(sys.modules.get("h5py._objects"), "phil", None)


def _wait_for_imports() -> None:
    """Wait for other threads' lazy imports, since CPython leaves a module that is half imported locked in the child."""
    if not _others_are_importing():
        return
    lock = _h5py_lock()
    is_ours = lock is not None and lock._is_owned()  # by h5py's own hook; the rest of its import needs the lock
    if is_ours:
        lock.release()
    try:
        deadline = time.monotonic() + MAX_WAIT
        while _others_are_importing() and time.monotonic() < deadline:
            time.sleep(0.001)
    finally:
        if is_ours:
            lock.acquire()


def _others_are_importing() -> bool:
    """Ask importlib's locks. The user's own modules do not count, as one may be running the code that forks."""
    for name, reference in importlib._bootstrap._module_locks.copy().items():  # type: ignore[attr-defined]
        package = name.partition(".")[0]
        is_held = getattr(reference(), "owner", None) not in (None, threading.get_ident())
        if is_held and (package in IMPORTED_LATE or package in sys.stdlib_module_names):
            return True
    return False


at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)


def read_unbuffered(system: Any, path: str, start: int, end: int) -> bytes:
    """Read a range without the megabytes of readahead that fsspec's default `cat_file` fetches."""
    from fsspec.caching import BaseCache, MMapCache

    with system.open(path, "rb") as stream:
        # Not every `open` takes `cache_type`, so the cache is swapped after it.
        cache = getattr(stream, "cache", None)
        is_blockcache = isinstance(cache, MMapCache)  # which the user has asked for
        if isinstance(cache, BaseCache) and not is_blockcache:
            stream.cache = BaseCache(stream.blocksize, stream._fetch_range, stream.size)
        stream.seek(start)
        return bytes(stream.read(end - start))


def epoch_that_lightning_starts() -> int | None:
    """Return the epoch for which Lightning is starting a DataLoader, if that has led here.

    Its `setup_data` asks for the loader and iterates it with no hook in between, and `set_epoch` comes later. Workers
    draw at once, so a resumed run would repeat the order of epoch 0.
    """
    loop = _caller(".loops.fit_loop", "_FitLoop.setup_data")
    if loop is None:
        return None
    return int(loop.epoch_progress.current.processed)


def is_sharded_by_accelerate() -> bool:
    """Tell whether the caller is accelerate's wrapper, which keeps only its own rank's batches of a sampler.

    `prepare` wraps even a DistributedSampler, and tells it nothing, so a sharded order would be sharded again. That
    accelerate is in use proves nothing, as a DataLoader need not be prepared.
    """
    return _caller("accelerate.data_loader", "BatchSamplerShard.") is not None


def _caller(module: str, method: str) -> Any:
    """Return the object whose method, by the end of its module's name and the start of its own, has led here."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname.startswith(method) and frame.f_globals.get("__name__", "").endswith(module):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
