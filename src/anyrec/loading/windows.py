"""Fetches many batches at once, where requests are slow or samples share chunks."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from anyrec.errors import DataError
from anyrec.loading.schedule import BatchPlan
from anyrec.schema import Columns
from anyrec.sources.base import Source
from anyrec.sources.columns import picked
from anyrec.sources.scan import window_size
from anyrec.threads import Pool

DEFAULT_WINDOW_BYTES = 10**9

Fetched = tuple[BatchPlan, Columns | None]  # a step, with its columns if a window has fetched them
Ahead = Callable[[Callable[[Any], Any], Any], Iterator[Any]]  # like `map`, but one item ahead


def fetch_in_windows(
    source: Source, plans: Iterator[BatchPlan], batch_size: int, budget: int, pool: Pool, ahead: Ahead
) -> Iterator[Fetched]:
    """Yield each step with its own columns."""
    size, overlaps = window_plan(source, batch_size, budget)

    def fetch(window: list[BatchPlan]) -> tuple[list[BatchPlan], Columns | None]:
        try:
            return window, source.fetch(np.concatenate([plan.positions for plan in window]), None, pool)
        except DataError:
            return window, None  # fetched one by one, the batches before the damage still arrive

    windows = iter(lambda: list(islice(plans, size)), [])
    if overlaps:
        fetched = ahead(fetch, windows)
    else:
        fetched = map(fetch, windows)
    for window, columns in fetched:
        start = 0
        for plan in window:
            part = start + np.arange(len(plan.slots))
            start += len(part)
            yield plan, columns and {name: picked(column, part) for name, column in columns.items()}
        del columns  # before the next window is fetched


def window_plan(source: Source, batch_size: int, budget: int = DEFAULT_WINDOW_BYTES) -> tuple[int, bool]:
    """Return the batches in a window, and whether the next is read while one is used, which halves their number.

    A window that touches most chunks costs the same whatever its size, so it takes the whole budget.
    """
    cost = source.cost
    if len(source.info.origins) > 1:  # joining the shards' parts copies them
        budget //= 2
    batches = window_size(batch_size * cost.sample_bytes, budget, most=None)
    touched = batches * batch_size * max(cost.samples_per_chunk.values(), default=0)
    if touched >= len(source):
        return batches, False
    return max(1, batches // 2), True


def read_overhead(source: Source) -> float:
    """Return about how many times its own bytes an epoch with a global shuffle reads, by default."""
    shared = max(source.cost.samples_per_chunk.values(), default=1)
    return max(1, min(shared, len(source) * source.cost.sample_bytes / DEFAULT_WINDOW_BYTES))
