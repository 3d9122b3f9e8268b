"""Runs thread pools, and works out how many threads this process may fairly use."""

import copy
import math
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from anyrec.lazy import cached_property
from anyrec.system import at_fork

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_NAME = "anyrec"
REUSED_SIZES = range(1 << 20, 512 << 20)
MAX_SIZES = 8  # of the blocks that are kept for reuse
MAX_SPARE = 6  # blocks of each size
KEPT_BY_MALLOC = 31 << 20
RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
POLL_SECONDS = 0.05
REGION_BYTES = 256 << 10  # a smaller array is read whole sooner than a part of it is planned

_this_thread = threading.local()
exiting = threading.Event()  # is set when the program ends


class Abandoned(BaseException):
    """Ends a job whose pool is closing. It is no Exception, so that nothing takes it for damage or tries again."""


class _Jobs:
    """Tells which of the pools' threads are at work, and so may hold any library's locks. A fork holds them back."""

    def __init__(self) -> None:
        self.busy: set[int] = set()
        self.starting = threading.Lock()  # is taken to begin a job
        self.resuming = threading.Lock()  # is taken to go on after a wait


jobs = _Jobs()
at_fork(after_in_child=partial(_Jobs.__init__, jobs))


def _run(job: Callable[[Item], Result], item: Item) -> Result:
    with jobs.starting:
        jobs.busy.add(threading.get_ident())
    try:
        return job(item)
    finally:
        jobs.busy.discard(threading.get_ident())


@contextmanager
def resting() -> Iterator[None]:
    """Let other threads fork while this one only waits."""
    was_busy = threading.get_ident() in jobs.busy
    jobs.busy.discard(threading.get_ident())
    try:
        yield
    finally:
        if was_busy:
            with jobs.resuming:
                jobs.busy.add(threading.get_ident())


def is_pool_thread() -> bool:
    """Tell whether this thread belongs to a `Pool`."""
    return hasattr(_this_thread, "closing")


def result_of(future: Future[Result]) -> Result:
    """Wait for the result. Ctrl-C cancels the future, and so does the end of the pool that this thread belongs to."""
    try:
        while not future.done():
            check_wanted()
            with resting(), suppress(TimeoutError):
                future.exception(POLL_SECONDS)
        return future.result()
    except BaseException:
        future.cancel()
        raise
    finally:
        del future  # which would form a cycle with its exception


def sleep(seconds: float) -> None:
    """Sleep, but end early with the pool that this thread belongs to."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        check_wanted()
        with resting():
            time.sleep(min(seconds, POLL_SECONDS))


def check_wanted() -> None:
    """End this thread's job if its pool is closing, or the program is."""
    if is_pool_thread() and (_this_thread.closing.is_set() or exiting.is_set()):
        raise Abandoned


@contextmanager
def in_turn(lock: "threading.Lock") -> Iterator[None]:
    """Hold a lock, except while waiting for a pool.

    Threads that mostly hold the GIL do better to take turns, as each handover costs more than a small read.
    """
    with lock:
        _this_thread.turn = lock
        try:
            yield
        finally:
            del _this_thread.turn


@contextmanager
def _turn_given_up() -> Iterator[None]:
    lock = getattr(_this_thread, "turn", None)
    if lock is None:
        yield
        return
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def _join_pool(closing: threading.Event) -> None:
    _this_thread.closing = closing


def usable_cores() -> int:
    """Return this process's share of the cores. A launcher may have bound it to its share already."""
    own = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = len(os.sched_getaffinity(0))
    ranks = _count(*RANKS_ON_NODE)
    per_task = _count("SLURM_CPUS_PER_TASK")
    if ranks is None and per_task:
        return min(own, per_task, _quota() or own)
    ranks = ranks or _count("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE") or 1
    return max(1, min(own, _cores_of_all_ranks(own) // ranks))


def _cores_of_all_ranks(own: int) -> int:
    limits = [os.cpu_count(), _cpuset_size(), _count("SLURM_CPUS_ON_NODE")]
    if _count("LOCAL_WORLD_SIZE"):
        limits.append(_count("SLURM_CPUS_PER_TASK"))  # torchrun's ranks are all in one task
    cores = min((limit for limit in limits if limit and limit >= own), default=own)
    return min(cores, _quota() or cores)


def _count(*variables: str) -> int | None:
    """Return the first that is set to a count. Slurm writes lists such as 4(x2),3, which lead with the largest."""
    for variable in variables:
        found = re.match(r"[1-9]\d*", os.environ.get(variable, ""))
        if found:
            return int(found[0])
    return None


def _cpuset_size() -> int | None:
    """Return how many cores the container has."""
    for name in ("cpuset.cpus.effective", "cpuset/cpuset.effective_cpus"):
        with suppress(OSError):
            spans = re.findall(r"(\d+)(?:-(\d+))?", Path("/sys/fs/cgroup", name).read_text())
            return sum(int(last or first) - int(first) + 1 for first, last in spans)
    return None


def _quota() -> int | None:
    """Return how many cores' worth of time the cgroup grants."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [Path("/sys/fs/cgroup", name) for name in names]
        if paths[0].exists():
            quota, period = " ".join(path.read_text() for path in paths).split()
            if not quota.isdigit():
                return None  # "max" and -1 mean no limit
            return math.ceil(int(quota) / int(period))
    return None


class BufferPool(dict[int, list[NDArray[np.uint8]]]):
    """Blocks of memory that nobody uses, by size."""


class Pool:
    """Threads and batch memory, which come when first needed and are gone when the `with` block ends."""

    wants_files = False
    may_keep = True  # whether a source may keep what it has decoded for a later read
    lazy: frozenset[str] = frozenset()  # the fields that a source may give as `Lazy` values
    in_any_parts = False  # whether all parts of a value are wanted in turn, so that even a small one is best lazy
    kept: Any = None  # the `Kept` that holds what the reads of an epoch share
    _offered: list[NDArray[Any]] = []

    def __init__(self, threads: int | None = None, spare: BufferPool | None = None) -> None:
        """Memory that is left in `spare` serves the next pool that is given it."""
        if threads:
            self.threads = threads
        self._closing = threading.Event()
        self._spare = spare

    @cached_property
    def threads(self) -> int:
        """The number of threads. Small jobs never ask, since working it out takes longer than they do."""
        return usable_cores()

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.threads, THREAD_NAME, _join_pool, (self._closing,))

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return an unfilled array. Fresh pages cost as much as filling them, so unused memory is reused."""
        for at, block in enumerate(self._offered):
            if block.shape == shape and block.dtype == dtype:
                return self._offered.pop(at)
        spare = self._spare
        if spare is None:
            return np.empty(shape, dtype)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size not in REUSED_SIZES or (size not in spare and len(spare) >= MAX_SIZES):
            return np.empty(shape, dtype)
        blocks = spare.setdefault(size, [])
        try:
            block = blocks.pop()
        except IndexError:
            block = np.empty(size, np.uint8)
        lease = np.frombuffer(block.data, dtype)  # every view keeps this very array alive, as its base is no array
        weakref.finalize(lease, _give_back, weakref.ref(spare), block).atexit = False
        return lease.reshape(shape)

    def _with(self, **changes: Any) -> "Pool":
        other = copy.copy(self)
        vars(other).update({"threads": self.threads, "_executor": self._executor} | changes)
        return other

    def without_reuse(self) -> "Pool":
        """Return a pool of the same threads, which keeps no memory once it is dropped."""
        return self._with(_spare=None, may_keep=False)

    def offering(self, blocks: list[NDArray[Any]]) -> "Pool":
        """Return this pool for one thread's read. Its `empty` gives each of these blocks once, where one fits."""
        return self._with(_offered=blocks, threads=1)

    def for_files(self) -> "Pool":
        """Return this pool for a read that wants images as their files hold them. All views pass it on to the cache."""
        return self._with(wants_files=True)

    def lazily(self, fields: Iterable[str]) -> "Pool":
        """Return this pool for a read that will keep only a part of these fields, and all of the others."""
        lazy = frozenset(fields)
        if lazy == self.lazy:
            return self
        return self._with(lazy=lazy)

    def in_parts(self, fields: Iterable[str], kept: object) -> "Pool":
        """Return this pool for a read whose values will be cut into many parts, which share what is in `kept`."""
        return self._with(lazy=frozenset(fields), in_any_parts=True, kept=kept)

    def keeping(self, kept: object) -> "Pool":
        """Return this pool for reads that leave their inflated chunks in `kept`."""
        return self._with(kept=kept)

    def wants_region(self, field: str, size: int) -> bool:
        """Tell whether a field's arrays of `size` bytes are better given as regions than read as a batch."""
        return field in self.lazy and (size >= REGION_BYTES or self.in_any_parts)

    def map(self, job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run the job on all items, and return the results in order."""
        if len(items) == 1 or self.threads == 1:
            return [job(item) for item in items]
        futures = [self._executor.submit(_run, job, item) for item in items]
        try:
            with _turn_given_up():
                return [result_of(future) for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def slices(self, count: int, most: int = 32) -> list[range]:
        """Cut `count` samples so that every thread gets work."""
        step = max(1, min(most, -(-count // self.threads)))
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def prefetch(self, job: Callable[[Item], Result], items: Iterable[Item], depth: int = 0) -> Iterator[Result]:
        """Yield results in order, with `depth` jobs running or finished before they are asked for."""
        futures = (self._executor.submit(_run, job, item) for item in items)
        pending: deque[Future[Result]] = deque(islice(futures, depth or 2 * self.threads))
        while pending:
            done = [result_of(pending.popleft())]
            pending.extend(islice(futures, 1))
            yield done.pop()  # keeps no reference, so the consumer alone decides how long the result lives

    def __enter__(self) -> Self:
        keep_freed_buffers()
        if self._spare is None:
            self._spare = BufferPool()
        return self

    def __exit__(self, *_: object) -> None:
        # The garbage collector can close an abandoned loop from one of these very threads.
        inside = threading.current_thread().name.startswith(THREAD_NAME)
        self._closing.set()
        if "_executor" in vars(self):
            self._executor.shutdown(wait=not inside, cancel_futures=True)
        self._spare = None


@cache
def keep_freed_buffers() -> None:
    """Keep glibc from returning each read's buffers to the system, from where the next has to fault them in again.

    It stops once it has seen a larger block freed (M_MMAP_THRESHOLD in `man mallopt`). This one is never touched.
    """
    np.empty(KEPT_BY_MALLOC, np.uint8)


def _give_back(owner: weakref.ref[BufferPool], block: NDArray[np.uint8]) -> None:
    spare = owner()
    if not spare:
        return
    blocks = spare[block.size]
    if len(blocks) < MAX_SPARE:
        blocks.append(block)


SERIAL = Pool(1)
