"""Builds the batch for one step of an epoch."""

import copy
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache, partial
from itertools import filterfalse
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from anyrec.codecs.images import owned
from anyrec.codecs.sound import file_of
from anyrec.errors import DataError, RefusedError, UsageError
from anyrec.imaging.stacking import stack
from anyrec.imaging.user_functions import UserFunction, call_seeded, seeded_by
from anyrec.imaging.values import without_pillow
from anyrec.loading.groups import OpGroups
from anyrec.loading.schedule import BatchPlan, Sampler
from anyrec.order import uniform
from anyrec.schema import Absent, Array, Column, Columns, columns_of
from anyrec.sources.base import Source, as_dict, as_python_numbers, decode_batch, each_or_error, rows_of
from anyrec.threads import SERIAL, Pool

PLAIN = frozenset([int, float, str, bytes])

TupleFields = tuple[str, ...] | None

ALWAYS_SKIPPED = 100  # this many different samples may be bad, whatever their share

log = logging.getLogger("anyrec")

TRANSFORMS = 3  # these keep their random numbers apart from others
MAPS = 4
COLLATES = 5


@runtime_checkable
class _Movable(Protocol):
    to: Callable[..., Any]


class TupleBatch(tuple[Any, ...]):
    """Unpacks as the dataset's tuples do, and has `padding` as an attribute. To torch and jax that is its last leaf."""

    padding: Any

    @classmethod
    def of(cls, items: Iterable[Any], padding: Any) -> Self:
        """Make a batch, and introduce the class to the frameworks that are loaded by now."""
        if "torch.utils._pytree" in sys.modules:
            _register_with_torch()
        if "jax.tree_util" in sys.modules:
            _register_with_jax()
        batch = cls(items)
        batch.padding = padding
        return batch

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Call `to` on every tensor. Lightning moves a batch so, and would otherwise rebuild it without `padding`."""
        return each(self, _Movable, lambda value: value.to(*arguments, **options))


def each(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Change the values of a kind inside containers, which keep their types. torch's pytree lacks most of these."""
    if isinstance(value, TupleBatch):
        return value.of(each(tuple(value), kind, change), each(value.padding, kind, change))
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        if PLAIN.issuperset(map(type, value)):  # such as tokens, which are many
            return value
        rebuild = getattr(value, "_make", type(value))  # a named tuple's constructor takes its items apart
        return rebuild([each(item, kind, change) for item in value])
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for name, item in list(value.items()):
            mapping[name] = each(item, kind, change)
        return mapping
    if isinstance(value, Mapping):
        return type(value)(each(dict(value), kind, change))  # type: ignore[call-arg]
    if is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):  # past a frozen class's guard
            object.__setattr__(record, field.name, each(getattr(value, field.name, None), kind, change))
        return record
    return value


def _flatten(batch: TupleBatch) -> tuple[list[Any], None]:
    return [*batch, batch.padding], None


def _unflatten(leaves: Iterable[Any]) -> TupleBatch:
    *items, padding = leaves
    return TupleBatch.of(items, padding)


@cache
def _register_with_torch() -> None:
    pytree = sys.modules["torch.utils._pytree"]
    pytree.register_pytree_node(TupleBatch, _flatten, lambda leaves, _: _unflatten(leaves))


@cache
def _register_with_jax() -> None:
    sys.modules["jax.tree_util"].register_pytree_node(TupleBatch, _flatten, lambda _, leaves: _unflatten(leaves))


def samples_of(batch: Columns, count: int, fields: TupleFields) -> list[Any]:
    """Return the samples as the dataset gives them: as dicts, or as tuples of these fields."""
    columns = {name: as_python_numbers(column) for name, column in batch.items()}
    if fields is not None:
        return [tuple(columns[name][at] for name in fields) for at in range(count)]
    return [{name: column[at] for name, column in columns.items()} for at in range(count)]


def batch_of(samples: Sequence[Any], fields: TupleFields) -> tuple[Columns, TupleFields]:
    """Stack a transform's results. Return them with their fields' order if they are tuples."""
    first = samples[0]
    for sample in samples:
        if not isinstance(sample, Mapping if isinstance(first, Mapping) else tuple):
            raise UsageError(f"transform returns only dicts or only tuples, not a {type(sample).__name__}")
        if isinstance(first, tuple) and len(sample) != len(first):
            raise UsageError(f"transform returned tuples of {len(first)} and of {len(sample)} items")
    if isinstance(first, Mapping):
        fields = None
    else:
        if fields is None or len(fields) != len(first):
            fields = tuple(map(str, range(len(first))))
        samples = [dict(zip(fields, sample, strict=True)) for sample in samples]
    return {name: stack(list(map(_plain, column))) for name, column in columns_of(samples).items()}, fields


def _plain(value: Any) -> Any:
    converted = without_pillow(value)
    return value if converted is value else owned(converted)


def padded(batch: Columns, fills: Mapping[str, Any], axes: Mapping[str, int | None]) -> Columns:
    """Return the batch with these fields filled up, and with their lengths."""
    batch = dict(batch)
    for name, fill in fills.items():
        if name not in batch:
            raise UsageError(f"pad names {name!r}, but the batch has the fields {list(batch)}")
        if f"{name}_length" in batch:
            raise UsageError(f"pad adds a field '{name}_length', which the dataset has already")
        axis = axes.get(name, 0)
        if isinstance(fill, Mapping) and fill.keys() == {"value", "axis"} and fill["axis"] in (0, -1):
            fill, axis = fill["value"], fill["axis"]
        if axis is None and any(np.ndim(value) > 1 for value in batch[name]):
            raise UsageError(
                f"your function may have moved the time axis of {name!r}; name it, 0 or -1, "
                f"as in pad={{{name!r}: {{'value': {fill!r}, 'axis': -1}}}}"
            )
        batch[name], batch[f"{name}_length"] = _padded_column(name, batch[name], fill, axis or 0)
    return batch


def _padded_column(name: str, column: Column, fill: Any, axis: int) -> tuple[Column, Column]:
    if np.ndim(fill) or np.asarray(fill).dtype.kind not in "biufc":
        raise UsageError(f"pad takes a number for {name!r}, or {{'value': 0, 'axis': -1}}, not {fill!r}")
    empty = np.empty(0, np.asarray(fill).dtype)
    arrays = [empty if _is_nothing(value) else np.asarray(value) for value in column]
    shaped = [array for array in arrays if array.shape != (0,)] or arrays  # an empty list tells neither type nor shape
    others = {array.shape[:-1] if axis else array.shape[1:] for array in shaped}
    if len(others) > 1 or not all(a.ndim and a.dtype.kind in "biufc" for a in shaped):
        found = sorted({f"{array.dtype} {list(array.shape)}" for array in shaped})[:3]
        raise UsageError(
            f"pad needs numbers that differ only in their {('first', 'last')[axis]} axis, but {name!r} has {found}. "
            f"{{'value': 0, 'axis': {-1 - axis}}} fills the other, and Resample(rate, mono=True) gives one channel"
        )
    dtype = np.result_type(*{array.dtype for array in shaped})
    with np.errstate(invalid="ignore"):
        if dtype.kind in "biu" and np.asarray(fill).astype(dtype) != fill:
            raise UsageError(f"{name!r} is {dtype}, which cannot hold the padding {fill!r}")
    lengths = np.array([array.shape[axis] for array in arrays], np.int64)
    shape = list(shaped[0].shape)
    shape[axis] = lengths.max()
    out = np.full((len(arrays), *shape), fill, dtype)
    for row, array in zip(out, arrays, strict=True):
        if array.size:
            row[tuple(map(slice, array.shape))] = array
    return out, lengths


def _is_nothing(value: Any) -> bool:
    return value is None or value is Absent.FIELD or (isinstance(value, list | tuple) and not value)


class Replaced(NamedTuple):
    """A bad sample, for which another stands."""

    position: int
    error: str


class Tally:
    """Counts the bad samples among those that a loader has handed out."""

    def __init__(self, max_bad_share: float) -> None:
        if not 0 <= max_bad_share <= 1:
            raise UsageError(f"max_bad_share is a share from 0 to 1, not {max_bad_share!r}")
        self._max_bad_share = max_bad_share
        self._different: set[int] = set()  # so that a few bad samples do not add up over the epochs
        self._read = 0
        self.skipped = 0

    def add(self, read: int, bad: Sequence[Replaced]) -> None:
        """Count a batch of `read` samples, of which some were replaced."""
        self._read += read
        if not bad:
            return
        self.skipped += len(bad)
        if len(self._different) <= ALWAYS_SKIPPED:
            self._different.update(position for position, _ in bad)
        if len(self._different) > ALWAYS_SKIPPED and self.skipped > self._max_bad_share * self._read:
            raise DataError(
                f"{self.skipped} of the {self._read} samples read were bad, too many to skip. `anyrec verify` lists "
                f"them, and max_bad_share=1 goes on regardless. The last: {bad[-1].error}"
            )


class BuiltBatch(NamedTuple):
    """A batch that waits for the consumer."""

    batch: Any  # columns, or what `collate` made
    tuple_fields: TupleFields  # the columns to hand out as a tuple
    bad: list[Replaced]


class Finishing(NamedTuple):
    """What happens to the samples after the ops."""

    transform: Callable[[Any], Any] | None
    pad: Mapping[str, Any]
    collate: Callable[[list[Any]], Any] | None


class _Decoded(dict[str, Column]):
    """Columns that have passed the ops already."""


@dataclass
class BatchBuilder:
    """A pure function from a step's plan to its batch, which is thus the same wherever it is built."""

    source: Source
    groups: OpGroups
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
        self._lazy = frozenset(() if self.source.info.is_mapped else self.groups.lazy)
        changed = self.groups.sounds if transform else self.groups.sounds & self.groups.with_functions()
        self._time_axes = dict.fromkeys(self.groups.sounds, -1) | dict.fromkeys(changed)
        self._viewed = {name for fields, _ in self.groups.views() for name in fields}
        for name in self._viewed & self.finishing.pad.keys():
            raise UsageError(f"pad cannot fill up the views of {name!r}; pass a collate that does")
        for function in (*self.source.info.maps, *self.groups.functions.values()):
            function.begin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrive in a spawned worker, where the functions are to behave as in a forked one."""
        vars(self).update(state)
        functions = *self.source.info.maps, *self.groups.functions.values(), self._transform, self._collate
        for function in filter(None, functions):
            function.home = None

    def begun(self, pool: Pool, step: tuple[BatchPlan, Columns | None]) -> tuple[BatchPlan, Columns | None]:
        """Do what comes before the user's functions. It draws from no global generator, so any thread may."""
        plan, fetched = step
        stored = self.source.before_maps()
        with suppress(Exception):  # `build` meets it again, in its turn
            if not self.source.info.is_mapped and not self.groups.functions:
                return plan, _Decoded(self._decode(plan, plan.positions, pool, fetched))
            if not stored.info.is_mapped:
                return plan, fetched or stored.fetch(plan.positions, None, pool.lazily(self._lazy))
        return plan, None

    def seeds_maps(self) -> bool:
        """Tell whether the dataset's own functions are seeded, for which they take one sample at a time."""
        return self.seeds_globals or any(function.generators for function in self.source.info.maps)

    def build(self, plan: BatchPlan, pool: Pool, fetched: Columns | None = None) -> BuiltBatch:
        """Fetch the plan's samples unless they are given, decode them, and apply the ops."""
        positions = plan.positions
        bad: list[Replaced] = []
        try:
            batch = self._decode(plan, positions, pool, fetched)
        except DataError as error:
            if not self.skips_errors or isinstance(error, RefusedError):
                raise
            positions, bad = self._with_stand_ins(plan)
            batch = self._decode(plan, positions, pool)
        replaced = positions != plan.positions
        added: Columns = {}
        if self.with_index:
            added["index"] = positions
        if self.marks_padding:
            added["padding"] = plan.padding | replaced
        return BuiltBatch(*self._finish(batch, added, plan, positions), bad)

    def _decode(self, plan: BatchPlan, positions: Array, pool: Pool, fetched: Columns | None = None) -> Columns:
        if isinstance(fetched, _Decoded):
            return dict(fetched)
        columns = self._fetch(plan, positions, pool, fetched)
        files = {name for name in self.groups.parted & columns.keys() if any(map(file_of, columns[name]))}
        others = {name: column for name, column in columns.items() if name not in files}
        batch = columns | self._run(self.groups.shared(), others, plan, positions, pool)
        views: dict[str, list[Any]] = {}
        for fields, numbers in self.groups.views():
            given = _with_gaps({name: batch[name] for name in fields & batch.keys()}, columns)
            if self.groups.functions.keys() & numbers:  # a function may write to what it gets
                given |= copy.deepcopy({name: given[name] for name in given.keys() - files})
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
        stored = source.before_maps()
        if not stored.info.is_mapped:
            fetched = fetched or stored.fetch(positions, None, pool.lazily(self._lazy))
        if fetched is not None and stored is source:
            return fetched

        def fetch(rows: Array, pool: Pool = pool) -> Columns:
            if fetched is None:
                return source.fetch(positions[rows], None, pool)
            samples = source.samples_from(rows_of(fetched, rows), positions[rows], pool)
            return columns_of(list(map(as_dict, samples)))

        if not self.seeds_maps():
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
                with seeded_by(draw, is_alone=self.seeds_globals):
                    return _collated(collate, samples, added), None
            batch, fields = batch_of(samples, fields)
            for name in added.keys() & batch.keys():
                raise UsageError(f"the loader adds a field {name!r}, which transform returns too; rename yours")
        if fields is not None:
            fields = (*fields, *(f"{name}_length" for name in pad), *(added.keys() & {"index"}))
        return padded(batch, pad, self._time_axes) | added, fields

    def _with_stand_ins(self, plan: BatchPlan) -> tuple[Array, list[Replaced]]:
        """Return the plan's positions, each bad one replaced by one that depends only on seed, epoch and slot."""
        positions = plan.positions.copy()
        bad = []
        for at, slot in enumerate(plan.slots.tolist()):
            fails = partial(self._error_of, plan._replace(slots=plan.slots[at : at + 1]))
            error = fails(positions[at])
            if error is None:
                continue
            log.warning("skipping a bad sample: %s", error)
            bad.append(Replaced(int(positions[at]), str(error)))
            stand_in = next(filterfalse(fails, self.sampler.stand_ins(slot, self.seed, plan.epoch)), None)
            if stand_in is None:
                raise DataError(
                    f"too many samples are bad to skip: all that were tried in place of this one are too. {error}"
                )
            positions[at] = stand_in
        return positions, bad

    def _error_of(self, plan: BatchPlan, position: int) -> DataError | None:
        """Try a sample with one slot's draws, since damage shows only in the part that the ops keep."""

        def read(positions: Array) -> list[None]:
            self._decode(plan, positions, SERIAL)
            return [None]

        return each_or_error(read, np.array([position]))[0]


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
