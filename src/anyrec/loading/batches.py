"""Builds the batch for one step of an epoch."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, RefusedError, UsageError
from anyrec.imaging.user_calls import call_seeded, seed_globals
from anyrec.imaging.user_functions import UserFunction, seeded_by
from anyrec.loading.collating import TupleFields, batch_of, padded, samples_of
from anyrec.loading.groups import Groups
from anyrec.loading.schedule import BatchPlan, Sampler
from anyrec.loading.skipping import first_readable
from anyrec.loading.tuples import TupleBatch
from anyrec.order import uniform
from anyrec.schema import Absent, Array, Columns, columns_of
from anyrec.sources.base import Source
from anyrec.sources.columns import picked
from anyrec.sources.decoding import decode_batch
from anyrec.sources.mapped import Mapped, before_maps
from anyrec.threads import SERIAL, Pool

TRANSFORMS = 3  # these keep their random numbers apart from others
MAPS = 4
COLLATES = 5


class BuiltBatch(NamedTuple):
    """A batch that waits for the consumer."""

    batch: Any  # columns, or what `collate` made
    tuple_fields: TupleFields  # the columns to hand out as a tuple
    bad: Array  # the positions that stand-ins replaced


class Finishing(NamedTuple):
    """What happens to the samples after the ops."""

    transform: Callable[[Any], Any] | None
    pad: Mapping[str, Any]
    collate: Callable[[list[Any]], Any] | None


@dataclass
class BatchBuilder:
    """A pure function from a step's plan to its batch, which is thus the same wherever it is built."""

    source: Source
    groups: Groups
    finishing: Finishing
    sampler: Sampler  # which chooses the stand-ins
    seed: int
    skips_errors: bool
    with_index: bool
    marks_padding: bool
    seeds_globals: bool  # whether no other thread uses the global generators meanwhile

    def __post_init__(self) -> None:
        transform, _, collate = self.finishing
        self._transform = transform and UserFunction(self.groups.adapted(transform))
        self._collate = collate and UserFunction(collate)
        self._viewed = {name for fields, _ in self.groups.views() for name in fields}
        for name in self._viewed & self.finishing.pad.keys():
            raise UsageError(f"pad cannot fill up the views of {name!r}; pass a collate that does")
        for function in (*self.source.info.maps, *self.groups.functions.values()):
            function.begin()

    def build(self, plan: BatchPlan, pool: Pool, fetched: Columns | None = None) -> BuiltBatch:
        """Fetch the plan's samples unless they are given, decode them, and apply the ops."""
        positions = plan.positions
        try:
            batch = self._decode(plan, positions, pool, fetched)
        except DataError as error:
            if not self.skips_errors or isinstance(error, RefusedError):
                raise
            positions = self._with_stand_ins(plan)
            batch = self._decode(plan, positions, pool)
        replaced = positions != plan.positions
        added: Columns = {}
        if self.with_index:
            added["index"] = positions
        if self.marks_padding:
            added["padding"] = plan.padding | replaced
        return BuiltBatch(*self._finish(batch, added, plan, positions), plan.positions[replaced])

    def _decode(self, plan: BatchPlan, positions: Array, pool: Pool, fetched: Columns | None = None) -> Columns:
        columns = self._fetch(plan, positions, pool, fetched)
        batch = self._run(self.groups.shared(), columns, plan, positions, pool)
        views: dict[str, list[Any]] = {}
        for fields, numbers in self.groups.views():
            given = _with_gaps({name: batch[name] for name in fields & batch.keys()}, columns)
            if self.groups.functions.keys() & numbers:
                given = copy.deepcopy(given)  # a function may write to what it gets
            for name, column in self._run(numbers, given, plan, positions, pool).items():
                views.setdefault(name, []).append(column)
        return batch | views

    def _run(self, numbers: Sequence[int], columns: Columns, plan: BatchPlan, positions: Array, pool: Pool) -> Columns:
        """Apply these ops. They work through one field at a time, up to one that needs several at once."""
        draw = partial(self.groups.draw, self.seed, plan.epoch, plan.slots, seeds_globals=self.seeds_globals)
        waiting: list[int] = []
        for number in numbers:
            if number not in self.groups.together:
                waiting.append(number)
                continue
            columns = _with_gaps(decode_batch(self.source, columns, positions, pool, draw(waiting)), columns)
            waiting = []
            ops = draw([number])
            given = {name: columns[name] for name in ops if name in columns}
            samples = samples_of(given, len(positions), None)
            for at, (random,) in enumerate(next(iter(ops.values()))[0].random):
                location = partial(self.source.location, positions[at])
                samples[at] = call_seeded(self.groups.functions[number], samples[at], random, location)
            columns |= columns_of(samples)
        return decode_batch(self.source, columns, positions, pool, draw(waiting))

    def _fetch(self, plan: BatchPlan, positions: Array, pool: Pool, fetched: Columns | None) -> Columns:
        source = self.source
        stored = before_maps(source)
        if not stored.info.is_mapped:
            fetched = fetched or stored.fetch(positions, None, pool)
        if fetched is not None and stored is source:
            return fetched

        def fetch(rows: Array, pool: Pool = pool) -> Columns:
            if fetched is None or not isinstance(source, Mapped):
                return source.fetch(positions[rows], None, pool)
            own = {name: picked(column, rows) for name, column in fetched.items()}
            return source.fetch_from(own, positions[rows], pool)

        if not self.seeds_globals and not any(function.generators for function in source.info.maps):
            return fetch(np.arange(len(positions)))
        draws = uniform(MAPS, self.seed, plan.epoch, plan.slots).tolist()

        def fetch_one(at: int) -> Any:
            if self.seeds_globals:
                return call_seeded(fetch, np.array([at]), draws[at], partial(source.location, positions[at]))
            with seeded_by(draws[at], is_alone=False):
                return fetch(np.array([at]), SERIAL)

        found = (SERIAL if self.seeds_globals else pool).map(fetch_one, range(len(positions)))
        return columns_of([{name: value for name, (value,) in columns.items()} for columns in found])

    def _finish(self, batch: Columns, added: Columns, plan: BatchPlan, positions: Array) -> tuple[Any, TupleFields]:
        transform = self._transform
        collate = self._collate
        pad = self.finishing.pad
        fields = self.source.info.tuple_fields
        if transform or collate:
            for name in self._viewed & batch.keys():
                batch[name] = [list(views) for views in zip(*batch[name], strict=True)]
            samples = samples_of(batch, len(positions), fields)
            if transform:
                draws = uniform(TRANSFORMS, self.seed, plan.epoch, plan.slots).tolist()
                for at, draw in enumerate(draws):
                    samples[at] = call_seeded(
                        transform, samples[at], draw, partial(self.source.location, positions[at])
                    )
            if collate:
                draw = uniform(COLLATES, self.seed, plan.epoch, plan.slots[:1]).item()
                if self.seeds_globals:
                    seed_globals(draw)
                with seeded_by(draw, is_alone=self.seeds_globals):
                    return _collated(collate, samples, added), None
            batch, fields = batch_of(samples, fields)
            for name in added.keys() & batch.keys():
                raise UsageError(f"the loader adds a field {name!r}, which transform returns too; rename yours")
        if fields is not None:
            fields = (*fields, *(f"{name}_length" for name in pad), *(added.keys() & {"index"}))
        return padded(batch, pad) | added, fields

    def _with_stand_ins(self, plan: BatchPlan) -> Array:
        """Return the plan's positions, each bad one replaced by one that depends only on seed, epoch and slot."""
        positions = []
        for slot, position in zip(plan.slots.tolist(), plan.positions.tolist(), strict=True):
            stand_ins = self.sampler.stand_ins(slot, self.seed, plan.epoch)
            positions.append(first_readable(self.source, position, stand_ins, self.groups.pictures))
        return np.array(positions)


def _collated(collate: Callable[[list[Any]], Any], samples: list[Any], added: Columns) -> Any:
    """Call `collate`. Only dicts have room for the padding marks, so for other samples its tuple carries them."""
    batch = collate(list(map(_with_added, samples, samples_of(added, len(samples), None))))
    if "padding" in added and type(batch) is tuple and not isinstance(samples[0], Mapping):
        return TupleBatch.of(batch, added["padding"])
    return batch


def _with_added(sample: Any, added: dict[str, Any]) -> Any:
    """Give a sample its index and padding mark. A tuple has the same items on any number of ranks."""
    if added and isinstance(sample, Mapping):
        return {**sample, **added}
    if "index" in added:
        sample = (*sample, added["index"])
    if "padding" in added and type(sample) is tuple:
        return TupleBatch.of(sample, added["padding"])
    return sample


def _with_gaps(batch: Columns, fetched: Columns) -> Columns:
    """Mark again which samples lack a field, as a batch has None there, which ops would take for a null."""
    for name, column in batch.items():
        if isinstance(column, list):
            batch[name] = [old if old is Absent.FIELD else new for old, new in zip(fetched[name], column, strict=True)]
    return batch
