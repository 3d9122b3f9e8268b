"""Runs a job's shards here, or on a Dask cluster. Each is retried on its own."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from anyrec.errors import Error, NotFoundError, StorageError, UsageError

Shard = TypeVar("Shard")
Result = TypeVar("Result")

TRIES = 3

log = logging.getLogger("anyrec")


def run(task: Callable[[Shard], Result], shards: Sequence[Shard], scheduler: str | None) -> list[Result]:
    """Without a scheduler the shards take turns, and each uses all cores."""
    if scheduler is None:
        return [_with_retries(task, shard) for shard in shards]
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask; install anyrec[dask]") from None
    try:
        # Dask itself runs a shard again whose worker died.
        with distributed.Client(scheduler, set_as_default=False) as client:
            results: list[Result] = client.gather(client.map(partial(_with_retries, task), shards, pure=False))
            return results
    except Error:
        raise
    except (OSError, ValueError, distributed.KilledWorker) as error:
        raise StorageError(
            f"the Dask cluster at {scheduler} failed: {error}. Run the same command again to resume"
        ) from error


def _with_retries(task: Callable[[Shard], Result], shard: Shard) -> Result:
    for _ in range(TRIES - 1):
        try:
            return task(shard)
        except NotFoundError:
            raise
        except StorageError as error:
            log.warning("trying a shard again after: %s", error)
    return task(shard)
