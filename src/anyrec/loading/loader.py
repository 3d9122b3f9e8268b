"""The loader."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import DataError, RefusedError, UsageError
from anyrec.imaging.render import Drawn
from anyrec.keys import bounds_of
from anyrec.loading import ranks
from anyrec.loading.schedule import Everything, Sampler, Schedule, Step
from anyrec.ops import Op
from anyrec.order import below, uniform
from anyrec.schema import Array, Columns
from anyrec.sources.base import Source, picked
from anyrec.threads import SERIAL, Pool, Spare

AnyOp = Op | Callable[[Any, np.random.Generator], Any]
Ops = Mapping[Any, AnyOp | Sequence[AnyOp]]

BATCHES_AHEAD = 3
WINDOW_BYTES = 10**9
LARGE_BATCH = 32 << 20  # in bytes; one fewer of these is made ahead
MOST_TRIES = 100
OPS, FILL_INS = 1, 2  # keep the random streams apart

log = logging.getLogger("anyrec")


class TupleBatch(tuple[Any, ...]):
    """A batch of a dataset of tuples. A sharded one has `padding` as an attribute, so that it unpacks as before."""

    padding: Any = None


class Loader:
    """Batches of a dataset, decoded on threads ahead of the consumer. docs/loading.md has the options."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        ops: Ops | None = None,
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | Literal["auto"] | None = None,
        sampler: Sampler | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        with_index: bool = False,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"Loader takes a dataset from anyrec.open(), not a {type(dataset).__name__}")
        if on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {on_error!r}")
        if threads is not None and threads < 1:
            raise UsageError(f"threads is at least 1, not {threads}")
        self.dataset, self.batch_size, self.threads = dataset, batch_size, threads
        self.skipped = 0  # bad samples whose place was filled, in the batches handed out so far
        self._source, self._on_error, self._spare = dataset.source, on_error, Spare()
        self._with_index, self._window_bytes = with_index, window_bytes
        self._ops = _listed(ops or {}, dataset)
        self.rank, self.world_size = place = ranks.resolve(rank, world_size)
        order = sampler_for(dataset, sampler, shuffle=shuffle)
        self._schedule = Schedule(order, batch_size, place, seed=seed, drop_last=drop_last, dataset=dataset.source)
        if batch_size % order.unit or (batch_size * self.world_size) % order.group:
            raise UsageError(
                f"this sampler needs a batch size divisible by {order.unit}, and over all ranks by {order.group}"
            )
        for name, added in (("index", with_index), ("padding", self.world_size > 1)):
            if added and name in self._source.schema:
                raise UsageError(
                    f"the loader adds a field {name!r}, which the dataset has already; leave it out with fields="
                )

    def __len__(self) -> int:
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at this epoch. The epoch of a restored state keeps its position."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Resumes after the last batch handed out, on any number of ranks."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._schedule.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        # Each batch has a thread that fetches it and shares its decoding out among the workers.
        with Pool(self.threads, self._spare) as workers, Pool(BATCHES_AHEAD) as makers, Pool(1) as reader:
            steps = self._schedule.begin()
            depth = BATCHES_AHEAD - (self.batch_size * self._source.sample_bytes() > LARGE_BATCH)
            fetched = (
                self._windows(steps, workers, reader)
                if self._source.shares_reads()
                else ((step, None) for step in steps)
            )
            made = makers.ahead(lambda item: self._make(*item, workers), fetched, depth)
            for number, (step, batch, skipped) in enumerate(made):
                self._schedule.hand_out(step, first=number == 0)
                self.skipped += skipped
                yield self._deliver(batch)

    def _prepare(self, batch: Columns) -> dict[str, Any]:
        """For subclasses: runs on a thread, ahead of the consumer."""
        return batch

    def _deliver(self, batch: dict[str, Any]) -> Any:
        if (fields := self._source.tuple_fields) is None:
            return batch
        delivered = TupleBatch(batch[name] for name in (*fields, *["index"] * self._with_index))
        delivered.padding = batch.get("padding") if self.world_size > 1 else None
        return delivered

    def _windows(self, steps: Iterator[Step], workers: Pool, reader: Pool) -> Iterator[tuple[Step, Columns | None]]:
        """Fetches many batches at once."""
        size, overlaps = window_plan(self._source, self.batch_size, self._window_bytes)

        def fetch(window: list[Step]) -> tuple[list[Step], Columns | None]:
            try:
                return window, self._source.fetch(np.concatenate([step.positions for step in window]), None, workers)
            except DataError:
                return window, None  # fetched one by one, the batches before the damage still arrive

        windows = iter(lambda: list(islice(steps, size)), [])
        for window, columns in reader.ahead(fetch, windows, 1) if overlaps else map(fetch, windows):
            for step, start in zip(window, bounds_of([len(step.slots) for step in window]), strict=False):
                part = start + np.arange(len(step.slots))
                yield step, columns and {name: picked(column, part) for name, column in columns.items()}
            del columns

    def _make(self, step: Step, columns: Columns | None, pool: Pool) -> tuple[Step, dict[str, Any], int]:
        positions = step.positions
        try:
            batch = self._finish(columns or self._source.fetch(positions, None, pool), step, positions, pool)
        except DataError as error:
            if self._on_error == "raise" or isinstance(error, RefusedError):
                raise
            positions = np.array([self._sound(step, at) for at in range(len(positions))])
            batch = self._finish(self._source.fetch(positions, None, pool), step, positions, pool)
        filled = positions != step.positions
        if self._with_index:
            batch["index"] = positions
        if self.world_size > 1:
            batch["padding"] = step.padding | filled
        return step, self._prepare(batch), int(filled.sum())

    def _finish(self, columns: Columns, step: Step, positions: Array, pool: Pool) -> Columns:
        drawn: dict[str, list[Drawn]] = {}
        for number, (fields, op) in enumerate(self._ops):
            draws = np.arange(op.draws if isinstance(op, Op) else 1)
            random = uniform(OPS, self._schedule.seed, step.epoch, number, step.slots[:, None], draws).tolist()
            for name in fields:
                drawn.setdefault(name, []).append(Drawn(op, random))
        return self._source.finish(columns, positions, pool, drawn)

    def _sound(self, step: Step, at: int) -> int:
        """The position itself, or a stand-in that depends only on seed, epoch and slot."""
        position, sampler, seed = step.positions[at : at + 1], self._schedule.sampler, self._schedule.seed
        for attempt in range(MOST_TRIES):
            try:
                self._source.read(position, None, SERIAL)
                return int(position[0])
            except DataError as error:
                failure = error
                if not attempt:
                    log.warning("skipping a bad sample: %s", error)
            slot = below(len(sampler), FILL_INS, seed, step.epoch, step.slots[at], attempt)
            position = sampler.positions(slot, seed, step.epoch)
        raise DataError(f"{MOST_TRIES} samples in a row are bad, too many to skip. The last: {failure}")


def window_plan(source: Source, batch_size: int, budget: int) -> tuple[int, bool]:
    """The batches in a window, and whether the next is read while one is used, which halves their number.

    A window that touches most chunks costs the same whatever its size, so it takes the whole budget.
    """
    batches = budget // (batch_size * source.sample_bytes())
    touches_most = batches * batch_size * max(source.crowded().values(), default=0) >= len(source)
    return max(1, batches if touches_most else batches // 2), not touches_most


def sampler_for(dataset: Dataset, sampler: Sampler | None, *, shuffle: bool) -> Sampler:
    if sampler is None:
        return Everything(len(dataset), shuffle)
    if not isinstance(sampler, Sampler):
        raise UsageError(
            f"sampler is one of anyrec.samplers, not a {type(sampler).__name__}; ds.select() takes positions"
        )
    if sampler.dataset_size != len(dataset):
        raise UsageError(f"the sampler was made for {sampler.dataset_size} samples, but the dataset has {len(dataset)}")
    return sampler


def _listed(ops: Ops, dataset: Dataset) -> list[tuple[tuple[str, ...], AnyOp]]:
    listed = []
    for names, given in ops.items():
        fields = (names,) if isinstance(names, str) else tuple(names)
        if unknown := [name for name in fields if name not in dataset.source.schema]:
            raise UsageError(f"ops names {unknown[0]!r}, but the fields are {list(dataset.source.schema)}")
        for op in given if isinstance(given, Sequence) else [given]:
            if isinstance(op, type) or not (isinstance(op, Op) or callable(op)):
                raise UsageError(
                    f"an op is one of anyrec.ops, called with its size, or a callable fn(value, rng), not {op!r}"
                )
            listed.append((fields, op))
    return listed
