"""Defines `Loader`, which builds batches on threads or in processes, ahead of the training loop."""

import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, count, islice, takewhile, tee
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from anyrec import system
from anyrec.dataset import Dataset
from anyrec.errors import DataError, UsageError
from anyrec.imaging.user_functions import global_generators, lock_of, restoring
from anyrec.loading.batches import BatchBuilder, BuiltBatch, Finishing, Tally, TupleBatch
from anyrec.loading.groups import OpGroups, Ops
from anyrec.loading.schedule import BatchPlan, EpochSampler, Sampler, Schedule, WorldSize, resolve
from anyrec.loading.windows import (
    DEFAULT_WINDOW_BYTES,
    MAX_WINDOW_BYTES,
    WINDOWS_AHEAD,
    Blocks,
    Fetched,
    Lanes,
    fetch_in_windows,
)
from anyrec.ops import CenterCrop, Normalize, RandomCrop
from anyrec.schema import Region, has_picture_fields
from anyrec.sources.base import LIGHT_SAMPLE, blocks_of, window_size
from anyrec.sources.sameness import have_same_samples
from anyrec.storage.kept import Kept
from anyrec.threads import SERIAL, BufferPool, Pool, in_turn, is_pool_thread, usable_cores

BATCHES_AHEAD = 3
SAMPLES_PER_TASK = 32  # at least, where they are light
SAMPLES_PER_MESSAGE = 256  # the same for a worker process
WORTH_A_FORK = 16_384  # samples
THREADS_PER_GIL = 4  # decoding holds it for a tenth of the time, so many more would queue for it
LARGE_BATCH = 32 << 20  # in bytes; one fewer of these is made ahead

log = logging.getLogger("anyrec")

Results = list[BuiltBatch | Exception]


class Loader:
    """Iterate over a dataset in batches, which are decoded in the background.

    A batch maps each field to an array, or to a list for text and for values that differ in shape. It stays valid
    for as long as you hold it. Each `for` loop is a new epoch, even if you left the last one early. The batches do
    not depend on the number of threads or workers.

    Args:
        dataset: A dataset from `anyrec.open`, or a view of one.
        batch_size: The samples in a batch, on each rank.
        shuffle: True shuffles the whole dataset, differently in each epoch. "blocks" shuffles the blocks that it is
            stored in and then the samples within a window, and reads each block once.
        seed: Decides the order and the random ops, together with the epoch.
        drop_last: Leave out a last batch that is not full.
        ops: An op or a list of ops for each field. The fields in a tuple share each random draw. An op is one of
            `anyrec.ops`, or a callable `fn(value, rng)`.
        transform: A function of the whole sample, which runs after the ops. Its random generators are seeded.
        pad: For each field to fill up along its first axis, or a sound along its last, the value to fill with.
            `{"value": 0, "axis": -1}` chooses the axis, 0 or -1. `FIELD_length` is added.
        collate: A function that makes the batch from a list of samples, in place of stacking.
        threads: The number of decoding threads. By default, this process's share of the cores.
        workers: The number of processes that make the batches, or 0 for threads. By default Linux has one for each
            core where `Apply`, `transform` or the unpickling of many records would hold the GIL. From eight cores on,
            it has one with four threads for every four cores where many samples are decoded. Other systems have none
            by default, and give each a pickled copy of the dataset and of your functions, in every epoch.
        rank: This process's rank. By default it comes from the launcher.
        world_size: The number of ranks, or "auto" to ask the launcher. It must be given under a launcher. With
            several ranks, the field "padding" marks the samples that only fill the last step.
        sampler: An order from `anyrec.samplers`, in place of `shuffle`.
        on_error: "raise", or "skip" to replace a damaged sample with another, marked in the field "padding".
        max_bad_share: The share of damaged samples at which skipping stops, once there are more than 100.
        with_index: Add the field "index", each sample's position in the dataset.
        window_bytes: The memory for fetching many batches at once, from a server or from shared chunks, and for
            the inflated chunks that crops and patches share.

    Example:
        >>> loader = anyrec.Loader(ds, 4, shuffle=True, ops={"image": anyrec.ops.RandomResizedCrop(224)})
        >>> len(loader), next(iter(loader))["image"].shape
        (3, (4, 224, 224, 3))
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool | Literal["blocks"] = False,
        seed: int = 0,
        drop_last: bool = False,
        ops: Ops | None = None,
        transform: Callable[[Any], Any] | None = None,
        pad: Mapping[str, Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        threads: int | None = None,
        workers: int | None = None,
        rank: int | None = None,
        world_size: WorldSize = None,
        sampler: Sampler | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_bad_share: float = 0.1,
        with_index: bool = False,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"Loader takes a dataset from anyrec.open(), not a {type(dataset).__name__}")
        if on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {on_error!r}")
        if threads is not None and threads < 1:
            raise UsageError(f"threads is at least 1, not {threads}")
        if workers is not None and (not isinstance(workers, int | np.integer) or workers < 0):
            raise UsageError(f"workers is a number of processes, or 0 for threads, not {workers!r}")
        if not isinstance(pad, Mapping | None):
            raise UsageError(f"pad gives the value to fill each field with, as in {{'tokens': 0}}, not {pad!r}")
        if pad and collate:
            raise UsageError("collate replaces stacking and padding; leave pad out")
        self.dataset = dataset
        self.batch_size = batch_size
        self.threads = threads
        self._source = dataset.source
        self._stored = dataset.source.before_maps()  # from which windows are fetched
        self._on_error = on_error
        self._with_index = with_index
        self._window_bytes = window_bytes
        self._spare = BufferPool()
        self._groups = OpGroups(ops or {}, dataset.source)
        self._tally = Tally(max_bad_share)
        self._finishing = Finishing(transform, dict(pad or {}), collate)
        self._take_over_normalising()
        if shuffle == "blocks" and sampler is None:
            share = min(window_bytes // (1 + WINDOWS_AHEAD), MAX_WINDOW_BYTES)
            window = window_size(self._source.cost.order_bytes, share, most=None)
            sampler = Blocks(blocks_of(self._source), partial(_layout, window, batch_size, rank, world_size))
        self._schedule = Schedule(
            sampler_for(dataset, sampler, shuffle=shuffle),
            batch_size,
            rank=rank,
            world_size=world_size,
            seed=seed,
            drop_last=drop_last,
            dataset=dataset.source,
        )
        self._choose_way(workers)
        if world_size != "auto":
            self._check_batches()

    def _choose_way(self, workers: int | None) -> None:
        """Settle where the batches are made, and how many at a time. None of it changes them."""
        cost = self._source.cost
        has_transforms = self._groups.has_transforms or self._finishing.transform is not None
        has_callables = self._groups.has_callables or self._source.info.is_mapped or self._finishing.collate is not None
        self._threads_in_worker = 1
        if workers is None:
            workers = 0
            cores = self.threads or usable_cores()
            may_fork = len(self._source) >= WORTH_A_FORK and not has_callables
            decodes = has_picture_fields(self._source.schema) or self._groups.lazy
            if has_transforms or (may_fork and cost.holds_gil and cores > 1):
                workers = cores * _can_fork()
            elif may_fork and decodes and cores >= 2 * THREADS_PER_GIL:
                workers = math.ceil(cores / THREADS_PER_GIL) * _can_fork()
                self._threads_in_worker = THREADS_PER_GIL
        self.workers = int(workers)
        self._seeds_globals = has_transforms or (has_callables and workers > 0)
        # Making a light batch is mostly small steps that hold the GIL.
        self._is_light = cost.sample_bytes < LIGHT_SAMPLE and not (cost.remote or has_callables or has_transforms)
        self._per_task = 1
        if self._is_light:
            self._per_task = max(1, (SAMPLES_PER_MESSAGE if workers else SAMPLES_PER_TASK) // self.batch_size)
        self._ahead = BATCHES_AHEAD
        if self._seeds_globals or (self.threads == 1 and has_callables):
            self._ahead = 0  # the user's functions run in the loop's own thread, so a global seed repeats their draws
        elif self.batch_size * cost.sample_bytes > LARGE_BATCH:
            self._ahead -= 1
        # Workers read for themselves, unless each would then read every chunk.
        is_in_blocks = isinstance(self._schedule.sampler, Blocks)
        stored = self._stored.cost
        is_bulk = stored.remote or any(map(self._is_read_whole, stored.samples_per_chunk))
        keeps_chunks = stored.overlaps or (bool(stored.samples_per_chunk) and not is_bulk)
        self._reads_windows = is_bulk or (is_in_blocks and not workers and not keeps_chunks)
        self._kept_bytes = 0
        if keeps_chunks:
            self._window_bytes //= 1 + is_bulk  # windows and chunks share it
            self._kept_bytes = self._window_bytes

    def _keeping(self, shares: int = 1) -> Kept | None:
        """Return the memory for one epoch's inflated chunks, where neighbours share them."""
        if not self._kept_bytes:
            return None
        return Kept(self._kept_bytes // shares)

    def _is_read_whole(self, name: str) -> bool:
        """A crop inflates its part of all samples in its chunks, which must be less than one whole sample."""
        crop = self._groups.first_op(name)
        if not isinstance(crop, CenterCrop | RandomCrop) or self._source.info.is_mapped or not len(self._source):
            return True
        try:
            (value,) = self._source.fetch(np.array([0]), [name], SERIAL.lazily([name]))[name]
        except DataError:
            return True
        if type(value) is not Region:
            return True
        whole = math.prod(sorted(value.shape)[-len(crop.size) :])
        return math.prod(crop.size) * self._stored.cost.samples_per_chunk[name] > whole

    def _take_over_normalising(self) -> None:
        """Let a subclass do what numpy cannot, or what a device does better."""
        if any(isinstance(op, Normalize) and op.dtype == "bfloat16" for op in self._groups.last_ops().values()):
            raise UsageError("numpy has no bfloat16; use anyrec.torch.Loader")

    def _check_batches(self) -> None:
        """Refuse options that do not fit the number of ranks, which "auto" knows only once they have started."""
        order = self._schedule.sampler
        if self.batch_size % order.unit or (self.batch_size * self.world_size) % order.group:
            raise UsageError(
                f"this sampler needs a batch size divisible by {order.unit}, and over all ranks by {order.group}"
            )
        if order.fills_batches and self.batch_size != order.unit:
            raise UsageError(
                f"this sampler makes batches of {order.unit}; give it the loader's batch_size, {self.batch_size}"
            )
        for name, added in (("index", self._with_index), ("padding", self._marks_padding())):
            if added and name in self._source.schema:
                raise UsageError(
                    f"the loader adds a field {name!r}, which the dataset has already; leave it out with fields="
                )

    def _marks_padding(self) -> bool:
        return self._on_error == "skip" or self.world_size > 1 or self._schedule.sampler.fills_batches

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._schedule.place.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share the dataset."""
        return self._schedule.place.world_size

    @property
    def skipped(self) -> int:
        """The number of bad samples that were replaced, in the batches handed out so far."""
        return self._tally.skipped

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Where Lightning looks for `set_epoch`. It looks in `sampler` too, but may try to replace that."""
        return SimpleNamespace(sampler=self)

    def __len__(self) -> int:
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at this epoch. The epoch of a restored state keeps its position.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return a state that resumes after the last batch handed out, on any number of ranks. It is fit for JSON."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on where a state was saved.

        Args:
            state: What `state_dict` returned. One from another dataset, seed or sampler is refused.

        Example:
            >>> loader = anyrec.Loader(ds, 4, shuffle=True)
            >>> first = next(iter(loader))
            >>> resumed = anyrec.Loader(ds, 4, shuffle=True)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> len(list(resumed))
            2
        """
        self._schedule.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        self._check_batches()
        plans, planned = tee(self._schedule.begin())
        builder = self._builder()
        if self.workers:
            results = self._from_workers(builder, planned)
        else:
            results = self._from_threads(builder, planned)
        with closing(results):
            for number, (built, plan) in enumerate(zip(chain.from_iterable(results), plans, strict=True)):
                if isinstance(built, Exception):
                    raise built
                self._tally.add(len(plan.slots), built.bad)
                self._schedule.hand_out(plan, first=number == 0)
                yield self._deliver(built)

    def _from_threads(self, builder: BatchBuilder, plans: Iterator[BatchPlan]) -> Generator[Results, None, None]:
        turn = threading.Lock()
        kept = self._keeping()
        # Each batch has a thread that fetches it and shares its decoding out among the others.
        with Pool(self.threads, self._spare) as pool, Pool(BATCHES_AHEAD) as builders, Pool(WINDOWS_AHEAD) as reader:

            def build(steps: list[Fetched]) -> Results:
                if builder.seeds_globals:
                    # Loaders inside another's `map` take turns, and the training gets its generators back.
                    with lock_of(np.random) if is_pool_thread() else nullcontext(), restoring(global_generators()):
                        return self._prepared(_build(builder, kept, steps, SERIAL))
                with in_turn(turn) if self._is_light else nullcontext():
                    results = _build(builder, kept, steps, pool)
                return self._prepared(results)

            steps = self._steps(builder, plans, pool, reader)
            if builder.seeds_globals:
                steps = builders.prefetch(partial(builder.begun, pool.keeping(kept)), steps, BATCHES_AHEAD - 1)
            tasks = self._in_tasks(steps)
            if self._ahead:
                yield from builders.prefetch(build, tasks, self._ahead)
            else:
                yield from map(build, tasks)

    def _from_workers(self, builder: BatchBuilder, plans: Iterator[BatchPlan]) -> Generator[Results, None, None]:
        from anyrec.loading.workers import Workers

        kind = Workers
        if not system.FORKS:
            from anyrec.loading.spawned import SpawnedWorkers

            kind = SpawnedWorkers
        job = partial(_build, builder, self._keeping(self.workers))
        workers = kind(self.workers, self._threads_in_worker, job)
        try:
            if not workers.start():
                log.warning("no workers can be started safely now, so this epoch is loaded without them")
                yield from self._from_threads(builder, plans)
                return
            with Pool(self.threads) as pool, Pool(WINDOWS_AHEAD) as reader, Pool(1) as receiver:
                results = workers.results(self._in_tasks(self._steps(builder, plans, pool, reader)))
                while_training = receiver.prefetch(lambda _: self._prepared(next(results, [])), count(), 1)
                try:
                    yield from takewhile(bool, while_training)
                finally:
                    workers.stop()  # first, so that nothing waits for them
        finally:
            workers.stop()  # also if Ctrl-C came just before the call above

    def _in_tasks(self, steps: Iterator[Fetched]) -> Iterator[list[Fetched]]:
        return iter(lambda: list(islice(steps, self._per_task)), [])

    def _steps(self, builder: BatchBuilder, plans: Iterator[BatchPlan], pool: Pool, reader: Pool) -> Iterator[Fetched]:
        if not self._reads_windows or (self._stored.info.is_mapped and builder.seeds_maps()):
            return ((plan, None) for plan in plans)
        pool = pool.keeping(self._keeping())
        return fetch_in_windows(self._stored, self._schedule, plans, self._window_bytes, pool, reader)

    def _prepared(self, results: Results) -> Results:
        return [
            built if isinstance(built, Exception) else built._replace(batch=self._prepare(built.batch))
            for built in results
        ]

    def _builder(self) -> BatchBuilder:
        """Return the builder for an epoch. A restored state may have changed the sampler, and a launcher the ranks."""
        return BatchBuilder(
            self._source,
            self._groups,
            self._finishing,
            self._schedule.sampler,
            self._schedule.seed,
            skips_errors=self._on_error == "skip",
            with_index=self._with_index,
            marks_padding=self._marks_padding(),
            seeds_globals=self._seeds_globals,
        )

    def _prepare(self, batch: Any) -> Any:
        """Let a subclass change a batch on a thread, ahead of the consumer."""
        return batch

    def _deliver(self, built: BuiltBatch) -> Any:
        batch, fields, _ = built
        if fields is None:
            return batch
        items = tuple(batch[name] for name in fields)
        if self._marks_padding():
            return TupleBatch.of(items, batch["padding"])
        return items


def _can_fork() -> bool:
    from anyrec.loading.workers import may_have_children

    return system.FORKS and may_have_children()


def _layout(window: int, batch_size: int, rank: int | None, world_size: WorldSize) -> Lanes:
    return Lanes(window, resolve(rank, world_size).world_size, int(batch_size))


def _build(builder: BatchBuilder, kept: Kept | None, steps: list[Fetched], pool: Pool) -> Results:
    """Build some batches. An error takes its batch's place, so that those before it still arrive."""
    results: Results = []
    if kept:
        pool = pool.keeping(kept)
    try:
        for plan, columns in steps:
            results.append(builder.build(plan, pool, columns))
    except Exception as error:
        results.append(error)
    return results


def sampler_for(dataset: Dataset, sampler: Sampler | None, *, shuffle: object) -> Sampler:
    """Return the order that these options ask for. Refuse a sampler that was made for other samples."""
    if sampler is None and isinstance(shuffle, str):
        raise UsageError(f'shuffle is True or False, or for a Loader "blocks", not {shuffle!r}')
    if sampler is None:
        return EpochSampler(len(dataset), bool(shuffle))
    if not isinstance(sampler, Sampler):
        raise UsageError(
            f"sampler is one of anyrec.samplers, not a {type(sampler).__name__}; ds.select() takes positions"
        )
    if sampler.dataset_size != len(dataset):
        raise UsageError(f"the sampler was made for {sampler.dataset_size} samples, but the dataset has {len(dataset)}")
    if sampler.source is not None and not have_same_samples(sampler.source, dataset.source):
        raise UsageError(
            "the sampler was made for other samples, or for another order of them, "
            f"than this dataset of {dataset.source.info.name} has. "
            "Make it from the dataset that you load; a Mixture goes with mixture.dataset"
        )
    return sampler
