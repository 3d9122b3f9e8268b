"""Fetches many batches at once, where requests are slow or samples share chunks, in any order or in blocks.

An epoch shuffles the blocks, and gives each rank a run of them, its lane. A lane is cut between blocks into windows,
and the samples are shuffled within each.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, tee
from typing import NamedTuple

import numpy as np
import xxhash

from anyrec.errors import DataError
from anyrec.keys import offsets_of
from anyrec.lazy import cached_property
from anyrec.loading.schedule import BatchPlan, Sampler, Schedule
from anyrec.order import permuted
from anyrec.schema import Array, Columns
from anyrec.sources.base import Source, end_to_end, joined, rows_of, window_size
from anyrec.threads import Pool

DEFAULT_WINDOW_BYTES = 10**9

Fetched = tuple[BatchPlan, Columns | None]  # a step, with its columns if a window has fetched them
Window = Callable[[], Array]  # gives its positions, on the thread that reads them

MAX_WINDOW_BYTES = 256 << 20
WINDOWS_AHEAD = 2  # from a server, one window's requests can take longer than decoding it
_DESCRIPTION = re.compile(r"blocks \w+ in windows of (\d+), for ([1-9]\d*) ranks and batches of ([1-9]\d*)")


def fetch_in_windows(
    source: Source, schedule: Schedule, plans: Iterator[BatchPlan], budget: int, pool: Pool, reader: Pool
) -> Iterator[Fetched]:
    """Yield each step with its columns, or with None to fetch its own."""
    pool = pool.without_reuse()  # spare windows would lie outside the budget

    def fetch(window: Window) -> tuple[Array, Columns | None]:
        positions = window()
        try:
            return positions, source.fetch(positions, None, pool)
        except DataError:
            return positions, None  # fetched one by one, the other batches still arrive

    order = schedule.sampler
    windows: Iterator[Window] = iter([])
    ahead = 0
    if isinstance(order, Blocks) and order.is_read_whole(source, budget):
        firsts = list(islice(plans, 1))
        plans = chain(firsts, plans)
        windows = (window for first in firsts for window in order.windows(first, schedule.place.rank, schedule.seed))
        ahead = WINDOWS_AHEAD if source.cost.remote else 1
    elif source.cost.prefers_bulk_reads:
        size, ahead = window_plan(source, schedule.batch_size, budget)
        plans, planned = tee(plans)
        groups = iter(lambda: [plan.positions for plan in islice(planned, size)], [])
        windows = (partial(np.concatenate, group) for group in groups)
    if not ahead or (source.info.is_mapped and pool.threads == 1):  # the user's functions stay in the loop's thread
        return _cut_into_steps(map(fetch, windows), plans)
    return _cut_into_steps(reader.prefetch(fetch, windows, ahead), plans)


def _cut_into_steps(windows: Iterator[tuple[Array, Columns | None]], plans: Iterator[BatchPlan]) -> Iterator[Fetched]:
    """The windows hold the steps' samples end to end. A last step that the ranks share out anew may want others."""
    positions: Array = np.empty(0, np.int64)
    columns = None
    used = 0
    for plan in plans:
        parts = []
        wanted = plan.positions
        while len(wanted):
            if used == len(positions):
                columns = None  # before the next window is fetched
                positions, columns = next(windows, (wanted, None))
                used = 0
            rows = np.arange(used, min(used + len(wanted), len(positions)))
            if columns is not None and np.array_equal(positions[rows], wanted[: len(rows)]):
                parts.append((rows_of(columns, rows), len(rows)))
            used += len(rows)
            wanted = wanted[len(rows) :]
        if sum(count for _, count in parts) < len(plan.positions):
            yield plan, None
        else:
            yield plan, end_to_end(parts, joined)


def window_plan(source: Source, batch_size: int, budget: int = DEFAULT_WINDOW_BYTES) -> tuple[int, int]:
    """Return the batches in a window, and the windows that are read while one is used, which share the budget.

    A window that touches most chunks costs the same whatever its size, so it takes the whole budget.
    """
    cost = source.cost
    if len(source.info.origins) > 1:  # joining the shards' parts copies them
        budget //= 2
    batches = window_size(batch_size * cost.sample_bytes, budget, most=None)
    touched = batches * batch_size * max(cost.samples_per_chunk.values(), default=0)
    if touched >= len(source):
        return batches, 0
    return max(1, batches // 2), 1


def read_overhead(source: Source) -> float:
    """Return about how many times its own bytes an epoch with a global shuffle reads, by default."""
    shared = max(source.cost.samples_per_chunk.values(), default=1)
    return max(1, min(shared, len(source) * source.cost.sample_bytes / DEFAULT_WINDOW_BYTES))


class Lanes(NamedTuple):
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
    current: Callable[[], Lanes]
    saved: Lanes | None = None  # of a state, until its epoch is over

    def __post_init__(self) -> None:
        self.dataset_size = int(self.bounds[-1])
        self._last: tuple[object, _Epoch] | None = None

    def __len__(self) -> int:
        return self.dataset_size

    @property
    def layout(self) -> Lanes:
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
        return replace(self, saved=Lanes(*map(int, found.groups())))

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

    def _places(self, slots: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Return each slot's window, and its place in that."""
        _, world_size, batch_size = self.layout
        found = self._epoch(seed, epoch)
        batches, within = np.divmod(slots, batch_size)
        steps, ranks = np.divmod(batches, world_size)
        along = found.lanes[ranks] + steps * batch_size + within
        windows = found.windows.searchsorted(along, "right") - 1
        return windows, along - found.windows[windows]

    def _members(self, window: int, seed: int, epoch: int, places: Array) -> Array:
        """Return the positions at these places of a window."""
        found = self._epoch(seed, epoch)
        start, end = found.windows[window : window + 2].tolist()
        along = start + permuted(places, end - start, seed, epoch, window)
        blocks = found.bounds.searchsorted(along, "right") - 1
        positions: Array = found.starts[blocks] + along - found.bounds[blocks]
        return positions

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        windows, places = self._places(slots, seed, epoch)
        positions = np.empty(len(slots), np.int64)
        for window in np.unique(windows).tolist():
            positions[windows == window] = self._members(window, seed, epoch, places[windows == window])
        return positions

    def is_read_whole(self, source: Source, budget: int) -> bool:
        """Tell whether each window can be fetched at once, which it cannot be after a resume on other ranks."""
        if self.layout[1:] != self.current()[1:] or source.info.is_mapped:
            return False
        cost = source.cost  # decoded, two windows may burst the budget
        return cost.sample_bytes <= cost.order_bytes or 2 * self.layout.window * cost.sample_bytes <= budget

    def windows(self, first: BatchPlan, rank: int, seed: int) -> Iterator[Window]:
        """Yield what is left of a rank's lane, from this step on."""
        found = self._epoch(seed, first.epoch)
        (start,), (place,) = self._places(first.slots[:1] % len(self), seed, first.epoch)
        for window in range(start, found.windows.searchsorted(found.lanes[rank + 1])):
            places = np.arange(place, found.windows[window + 1] - found.windows[window])
            yield partial(self._members, window, seed, first.epoch, places)
            place = 0
