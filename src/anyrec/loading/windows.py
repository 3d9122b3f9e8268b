"""Fetches many batches at once, where requests are slow or samples share chunks, in any order or in blocks.

An epoch shuffles the blocks, and gives each rank a run of them, its lane. A lane is cut between blocks into windows,
and the samples are shuffled within each.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from anyrec.errors import DataError
from anyrec.keys import offsets_of
from anyrec.lazy import cached_property
from anyrec.loading.schedule import BatchPlan, Sampler
from anyrec.order import permuted
from anyrec.schema import Absent, Array, Columns
from anyrec.sources.base import Source, joined, picked, window_size
from anyrec.threads import Pool

DEFAULT_WINDOW_BYTES = 10**9

Fetched = tuple[BatchPlan, Columns | None]  # a step, with its columns if a window has fetched them
Ahead = Callable[[Callable[[Any], Any], Any], Iterator[Any]]  # like `map`, but one item ahead

MAX_WINDOW_BYTES = 256 << 20
WINDOWS_AHEAD = 2  # from a server, one window's requests can take longer than decoding it
_DESCRIPTION = re.compile(r"blocks \w+ in windows of (\d+), for ([1-9]\d*) ranks and batches of ([1-9]\d*)")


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


class Layout(NamedTuple):
    """What the order depends on, besides the blocks."""

    window: int  # in samples
    world_size: int
    batch_size: int


class _Epoch(NamedTuple):
    starts: Array  # of the shuffled blocks, in the dataset
    bounds: Array  # of the same, end to end
    lanes: Array  # bounds, along the shuffled blocks
    windows: Array  # likewise


@dataclass
class Blocks(Sampler):
    """Gives every sample once in an epoch, so that each block is needed for one window only."""

    bounds: Array
    current: Callable[[], Layout]
    saved: Layout | None = None  # of a state, until its epoch is over

    def __post_init__(self) -> None:
        self.dataset_size = int(self.bounds[-1])
        self._last: tuple[object, _Epoch] | None = None

    def __len__(self) -> int:
        return self.dataset_size

    @property
    def layout(self) -> Layout:
        """The layout of the coming epoch."""
        return self.saved or self.current()

    @cached_property
    def _digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.bounds.astype("<i8").tobytes())

    def describe(self) -> str:
        return "blocks {} in windows of {}, for {} ranks and batches of {}".format(self._digest, *self.layout)

    def as_saved(self, description: object) -> Sampler:
        found = _DESCRIPTION.fullmatch(str(description))
        if not found:
            return self
        return replace(self, saved=Layout(*map(int, found.groups())))

    def afresh(self) -> Sampler:
        return replace(self, saved=None) if self.saved else self

    def _epoch(self, seed: int, epoch: int) -> _Epoch:
        window, world_size, batch_size = layout = self.layout
        last = self._last
        if last and last[0] == (seed, epoch, layout):
            return last[1]
        count = len(self.bounds) - 1
        order = permuted(np.arange(count), count, seed, epoch)
        bounds = offsets_of(np.diff(self.bounds)[order])
        steps, rest = divmod(len(self), world_size * batch_size)
        lanes = offsets_of(steps * batch_size + (rest - batch_size * np.arange(world_size)).clip(0, batch_size))
        cuts = bounds[bounds.searchsorted(np.arange(0, len(self), max(1, window)))]
        found = _Epoch(self.bounds[order], bounds, lanes, np.union1d(lanes, cuts))
        self._last = (seed, epoch, layout), found
        return found

    def places(self, slots: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Return each slot's window, and its place in that."""
        _, world_size, batch_size = self.layout
        found = self._epoch(seed, epoch)
        batches, within = np.divmod(slots, batch_size)
        steps, ranks = np.divmod(batches, world_size)
        along = found.lanes[ranks] + steps * batch_size + within
        windows = found.windows.searchsorted(along, "right") - 1
        return windows, along - found.windows[windows]

    def members(self, window: int, seed: int, epoch: int, places: Array | None = None) -> Array:
        """Return the positions at these places of a window, or at all."""
        found = self._epoch(seed, epoch)
        start, end = found.windows[window : window + 2].tolist()
        if places is None:
            places = np.arange(end - start)
        along = start + permuted(places, end - start, seed, epoch, window)
        blocks = found.bounds.searchsorted(along, "right") - 1
        positions: Array = found.starts[blocks] + along - found.bounds[blocks]
        return positions

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        windows, places = self.places(slots, seed, epoch)
        positions = np.empty(len(slots), np.int64)
        for window in np.unique(windows).tolist():
            positions[windows == window] = self.members(window, seed, epoch, places[windows == window])
        return positions

    def lane(self, rank: int, seed: int, epoch: int) -> range:
        """Return the numbers of a rank's windows."""
        found = self._epoch(seed, epoch)
        return range(*found.windows.searchsorted(found.lanes[rank : rank + 2]).tolist())


def from_windows(
    order: Blocks, rank: int, seed: int, plans: Iterator[BatchPlan], fetch: Callable[[Array], Columns], ahead: Ahead
) -> Iterator[Fetched]:
    """Fetch each of a rank's windows once, and yield each step with its columns, or with None to fetch its own."""
    held: dict[int, Columns | None] = {}
    coming: Iterator[tuple[int, Columns | None]] | None = None
    for plan in plans:
        windows, places = order.places(plan.slots % len(order), seed, plan.epoch)
        lane = order.lane(rank, seed, plan.epoch)
        needed = np.unique(windows).tolist()
        if plan.padding.any() or needed[0] not in lane or needed[-1] not in lane:  # the last step is shared out anew
            yield plan, None
            continue
        if coming is None:

            def read(window: int, epoch: int = plan.epoch) -> Columns | None:
                try:
                    return fetch(order.members(window, seed, epoch))
                except DataError:
                    return None  # fetched one by one, the other batches still arrive

            left = range(needed[0], lane.stop)
            coming = zip(left, ahead(read, left), strict=True)
        held = {window: columns for window, columns in held.items() if window >= needed[0]}
        while needed[-1] not in held:
            held.update([next(coming)])
        yield plan, _batch([(held[window], places[windows == window]) for window in needed])


def _batch(parts: list[tuple[Columns | None, Array]]) -> Columns | None:
    found = [(columns, places) for columns, places in parts if columns is not None]
    if len(found) < len(parts):
        return None
    names = dict.fromkeys(name for columns, _ in found for name in columns)
    return {
        name: joined(
            [picked(columns[name], at) if name in columns else [Absent.FIELD] * len(at) for columns, at in found]
        )
        for name in names
    }
