"""Thread pools, and how many threads this process may fairly use."""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_NAME = "anyrec"
REUSED_SIZES = range(1 << 20, 192 << 20)
MOST_SIZES, MOST_SPARE = 8, 6
KEPT_BY_MALLOC = 31 << 20


def usable_cores() -> int:
    """This process's share of the cores that its affinity and its cgroup grant."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _quota() or cores)
    if ranks := os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return max(1, cores // int(ranks))
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        return min(cores, int(granted))
    return max(1, cores // int(os.environ.get("SLURM_NTASKS_PER_NODE", "1")))


def _quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [Path("/sys/fs/cgroup", name) for name in names]
        if paths[0].exists():
            quota, period = " ".join(path.read_text() for path in paths).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


class Spare(dict[int, list[NDArray[np.uint8]]]):
    """Blocks of memory that nobody uses, by size."""


class Pool:
    """Threads and batch memory, which come when first needed and are gone when the `with` block ends."""

    def __init__(self, threads: int | None = None, spare: Spare | None = None) -> None:
        """Memory that is left in `spare` serves the next pool that is given it."""
        self.threads = threads or usable_cores()
        self._executor = ThreadPoolExecutor(self.threads, THREAD_NAME)
        self._spare = spare

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Like `np.empty`. Fresh pages cost as much as filling them, so memory is reused once no view of it is left."""
        size, spare = math.prod(shape) * np.dtype(dtype).itemsize, self._spare
        if spare is None or size not in REUSED_SIZES or (size not in spare and len(spare) >= MOST_SIZES):
            return np.empty(shape, dtype)
        blocks = spare.setdefault(size, [])
        try:
            block = blocks.pop()
        except IndexError:
            block = np.empty(size, np.uint8)
        lease = np.frombuffer(block.data, dtype)  # every view keeps this very array alive, as its base is no array
        weakref.finalize(lease, _give_back, weakref.ref(spare), block).atexit = False
        return lease.reshape(shape)

    def map(self, job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if self.threads == 1 or len(items) == 1:
            return [job(item) for item in items]
        return list(self._executor.map(job, items))

    def slices(self, count: int, most: int = 32) -> list[range]:
        """Cut `count` samples so that every thread gets work."""
        step = max(1, min(most, -(-count // self.threads)))
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def ahead(self, job: Callable[[Item], Result], items: Iterable[Item], depth: int = 0) -> Iterator[Result]:
        """Results in order, with `depth` jobs running or finished before they are asked for."""
        futures = (self._executor.submit(job, item) for item in items)
        pending: deque[Future[Result]] = deque(islice(futures, depth or 2 * self.threads))
        while pending:
            done = [pending.popleft().result()]
            pending.extend(islice(futures, 1))
            yield done.pop()  # keeps no reference, so the consumer alone decides how long the result lives

    def __enter__(self) -> Self:
        _keep_freed_buffers()
        self._spare = Spare() if self._spare is None else self._spare
        return self

    def __exit__(self, *_: object) -> None:
        # The garbage collector can close an abandoned loop from one of these very threads.
        inside = threading.current_thread().name.startswith(THREAD_NAME)
        self._executor.shutdown(wait=not inside, cancel_futures=True)
        self._spare = None


@cache
def _keep_freed_buffers() -> None:
    """glibc returns each task's buffers to the system, and the next task has to fault them in again.

    It stops once it has seen a larger block freed (M_MMAP_THRESHOLD in `man mallopt`). This one is never touched.
    """
    np.empty(KEPT_BY_MALLOC, np.uint8)


def _give_back(owner: weakref.ref[Spare], block: NDArray[np.uint8]) -> None:
    if (spare := owner()) and len(blocks := spare[block.size]) < MOST_SPARE:
        blocks.append(block)


SERIAL = Pool(1)
