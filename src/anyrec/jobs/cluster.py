"""Runs a job's shards here, or on a Dask cluster. Each is retried on its own."""

import asyncio
import concurrent.futures
import logging
import re
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from anyrec.errors import Error, NotFoundError, StorageError, UsageError

Task = TypeVar("Task")
Result = TypeVar("Result")

TRIES = 3
TIMEOUT_SECONDS = 30  # for which a scheduler may be silent
CHECK_EVERY = 2  # seconds
_FAILURES = (OSError, ValueError, RuntimeError, concurrent.futures.CancelledError)

log = logging.getLogger("anyrec")


def run(task: Callable[[Task], Result], shards: Sequence[Task], scheduler: str | None) -> list[Result]:
    """Return each shard's result. Without a scheduler the shards take turns, and each uses all cores."""
    if scheduler is None:
        return [_with_retries(task, shard) for shard in shards]
    if re.search("[@?]", scheduler):  # Dask has no use for them, and would print them
        raise UsageError(
            "scheduler= (--scheduler) takes an address such as tcp://HOST:8786, without a user, password or query"
        )
    try:
        import distributed
    except ImportError:
        raise UsageError("scheduler= (--scheduler) needs Dask; install anyrec[dask]") from None
    return _run_to_end(_run_on_cluster(distributed, partial(_with_retries, task), shards, scheduler))


def _run_to_end(coroutine: Coroutine[Any, Any, Result]) -> Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook, whose thread can run no second loop
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


async def _run_on_cluster(
    distributed: Any, task: Callable[[Task], Result], shards: Sequence[Task], scheduler: str
) -> list[Result]:
    """Dask's blocking calls wait for ever on a silent scheduler, so each wait here has a limit of its own."""
    client = distributed.Client(scheduler, asynchronous=True, set_as_default=False, timeout=TIMEOUT_SECONDS)
    try:
        try:
            await asyncio.wait_for(client, TIMEOUT_SECONDS)
        except (*_FAILURES, AssertionError) as error:
            raise StorageError(
                f"no Dask scheduler answers at {scheduler} ({_described(error)}); check the address, and that it runs"
            ) from None
        # Dask itself runs a shard again whose worker died.
        return await _gather(client, client.map(task, shards, pure=False))
    except Error:
        raise
    except (*_FAILURES, distributed.KilledWorker) as error:
        raise StorageError(
            f"the Dask cluster at {scheduler} failed ({_described(error)}). Run the same command again to resume"
        ) from None
    finally:
        with suppress(*_FAILURES):
            await asyncio.wait_for(client.close(), CHECK_EVERY)


async def _gather(client: Any, futures: Sequence[Any]) -> list[Any]:
    """Wait for the results for as long as the scheduler answers."""
    results = asyncio.gather(*(future.result() for future in futures))
    has_warned = False
    try:
        while True:
            await asyncio.wait([results], timeout=CHECK_EVERY)
            if results.done():
                break
            if not await _workers(client) and not has_warned:
                log.warning("the Dask cluster has no workers; waiting for one to start")
                has_warned = True
        if results.cancelled():
            raise ConnectionError("the connection to its scheduler is lost")
        return list(results.result())
    finally:
        results.cancel()
        await asyncio.gather(results, return_exceptions=True)


async def _workers(client: Any) -> int:
    if client.status != "running":
        raise ConnectionError("the connection to its scheduler is lost")
    try:
        return len(await asyncio.wait_for(client.nthreads(), TIMEOUT_SECONDS))
    except TimeoutError:
        raise ConnectionError(f"its scheduler has been silent for {TIMEOUT_SECONDS} seconds") from None


def _described(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _with_retries(task: Callable[[Task], Result], shard: Task) -> Result:
    for _ in range(TRIES - 1):
        try:
            return task(shard)
        except NotFoundError:
            raise
        except StorageError as error:
            log.warning("trying a shard again after: %s", error)
    return task(shard)
