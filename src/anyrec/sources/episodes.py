"""Takes samples that are whole episodes apart into steps, and finds the episodes that steps belong to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.images import MAX_CHANNELS
from anyrec.errors import DataError, UsageError
from anyrec.keys import offsets_of
from anyrec.schema import Array, Columns, Field, Region, Shape, array_bytes
from anyrec.sources.base import Fields, Source, View, in_steps, joined, picked, window_size
from anyrec.sources.facts import ReadCost
from anyrec.sources.joins import ConcatSource
from anyrec.sources.views import Reopenable, Selected
from anyrec.threads import SERIAL, Pool

NO_ROWS = -1
KEPT_BYTES = 8 << 20  # a smaller field stays in memory, as reading a few of its rows costs far more than a copy


class Steps(View):
    """The rows of a source's samples. A field that has no row for each step comes whole with each."""

    rearranges = True
    key = Source.key
    find = Source.find
    blocks = Source.blocks

    def __init__(self, inner: Source, counted: Sequence[str], whole: Sequence[str] | None) -> None:
        """The fields in `counted` have a row for each step, and those in `whole` have not."""
        super().__init__(inner)
        if inner.info.tuple_fields is not None:
            raise UsageError("the samples are tuples; call steps() and windows() before as_tuple()")
        self._counted = tuple(counted)
        self._whole = whole
        self._kept: dict[str, dict[int, Any]] = {name: {} for name in inner.schema}
        self._small: set[str] = set()
        shapes = {name: self._shapes(name) for name in inner.schema if name in counted or name not in (whole or ())}
        rows = {name: np.array([(*shape, NO_ROWS)[0] for shape in own], np.int64) for name, own in shapes.items()}
        lengths = rows[counted[0]]
        for name in counted:
            for at in np.flatnonzero((rows[name] != lengths) | (rows[name] == NO_ROWS))[:1].tolist():
                found = ", ".join(f"{other!r} has {max(0, rows[other][at])}" for other in counted)
                raise DataError(
                    f"{inner.location(at)}: the steps are the rows of its fields, but {found}. "
                    "If the samples are steps already, name their episodes with within="
                )
        self.bounds = offsets_of(lengths)
        self._cut = [name for name in rows if np.array_equal(rows[name], lengths)]
        unclear = [name for name in _unclear(rows, shapes, lengths) if name not in counted]
        if unclear and whole is None:
            raise UsageError(
                f"{inner.info.name}: the shapes do not tell whether {unclear} have a row for each step. "
                f"Call ds.steps({counted[0]!r}, whole=[...]) first, with those that belong to the whole episode. "
                "Leave out, with fields=, any that is missing or too short in some episodes"
            )
        self.schema = inner.schema | {name: _row_field(inner.schema[name], shapes[name]) for name in self._cut}
        if not inner.info.is_mapped:  # a function may give other values each time
            fixed = {name: self.schema[name] for name in self._cut if _is_fixed(self.schema[name])}
            self._small = {name for name in fixed if len(self) * array_bytes({name: fixed[name]}) <= KEPT_BYTES}
        self.info = replace(inner.info, keyed=False, manifest=None, holds_episodes=False)
        self.cost = ReadCost(max(1, array_bytes(self.schema)))  # a read far ahead might hold every episode

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self._counted, self._whole)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(fields or self.schema)
        owners = self.bounds.searchsorted(positions, "right") - 1
        whole = [name for name in names if name not in self._cut]
        columns = self.inner.fetch(owners, whole, pool) if whole else {}
        rows, firsts, places = np.unique(positions, return_index=True, return_inverse=True)
        begins = np.append(True, (np.diff(rows) != 1) | (np.diff(owners[firsts]) != 0))
        starts = np.flatnonzero(begins)  # of the runs of neighbours, each of which is read once
        episodes = owners[firsts[starts]].tolist()
        steps = rows[starts] - self.bounds[episodes]
        runs = list(map(slice, steps.tolist(), (steps + np.diff(starts, append=len(rows))).tolist()))
        numbers = (begins.cumsum() - 1)[places]  # each position's run
        within = places - starts[numbers]
        slots: list[list[slice]] = [[] for _ in runs]  # the stretches of the batch that each run fills
        for start, end in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(positions)]):
            slots[numbers[start]].append(slice(start, end))
        for name in set(names) - set(whole):
            values = self._values(name, episodes, pool)
            pieces = map(partial(self._piece, name), episodes, values, runs)  # one at a time, for the processor's cache
            if not _is_fixed(self.schema[name]) or len({value.dtype for value in values}) > 1:
                columns[name] = picked(joined(list(pieces)), places)
                continue
            out = columns[name] = pool.empty((len(positions), *values[0].shape[1:]), values[0].dtype)
            for piece, stretches in zip(pieces, slots, strict=True):
                for stretch in stretches:
                    piece.take(within[stretch], 0, out[stretch], "clip")
        return {name: columns[name] for name in names}

    def _piece(self, name: str, episode: int, value: Any, run: slice) -> Any:
        length = self.bounds[episode + 1] - self.bounds[episode]
        if _shape(value)[:1] != (length,):
            raise DataError(f"{self.inner.location(episode)} had {length} steps, but now {name!r} has not")
        return _rows(value, run)

    def _values(self, name: str, episodes: list[int], pool: Pool) -> list[Any]:
        """Return a field of these episodes, unread if it is large. What takes little memory is kept."""
        found = {at: self._kept[name].get(at) for at in episodes}
        missing = [at for at, value in found.items() if value is None]
        if missing:
            column = self.inner.fetch(np.array(missing), [name], pool.in_parts([name], None))[name]
            found.update(zip(missing, column, strict=True))
            self._kept[name].update((at, found[at]) for at in missing if type(found[at]) is Region)
        if name in self._small:
            for at, value in found.items():
                found[at] = self._kept[name][at] = _rows(value, slice(None))
        return [found[at] for at in episodes]

    def _shapes(self, name: str) -> list[Shape]:
        """Return the shape of each episode's value."""
        field = self.inner.schema[name]
        if field.shape or field.kind not in ("array", "object"):
            return [field.shape or ()] * len(self.inner)
        parts = in_steps(range(len(self.inner)), window_size(self.inner.cost.sample_bytes))
        return [_shape(value) for part in parts for value in self._values(name, part.tolist(), SERIAL)]

    def location(self, position: int) -> str:
        owner = int(self.bounds.searchsorted(position, "right")) - 1
        return f"{self.inner.location(owner)}, step {position - self.bounds[owner]}"


def _unclear(rows: dict[str, Array], shapes: dict[str, list[Shape]], lengths: Array) -> list[str]:
    """Return the fields that may be as long as their episodes by chance, or that are so only in some."""
    sides = {side for own in shapes.values() for shape in set(own) for side in shape[1:]}
    may_be_chance = len(set(lengths.tolist())) == 1 and lengths[0] in sides  # as with 64 steps of 64 x 64
    unclear = []
    for name, own in rows.items():
        fits = own == lengths
        if fits.all():
            is_unclear = may_be_chance
        else:
            is_unclear = fits.any() and own.min() < own.max()
        if is_unclear:
            unclear.append(name)
    return unclear


def _shape(value: Any) -> Shape:
    if isinstance(value, list):
        return (len(value),)
    return getattr(value, "shape", ())


def _rows(value: Any, run: slice) -> Any:
    if type(value) is Region:
        return value[(run,)]
    return value[run]


def _is_fixed(field: Field) -> bool:
    """Tell whether all values are numbers of one shape and type."""
    return bool(field.dtype and (field.shape or field.kind == "number"))


def _row_field(field: Field, shapes: Sequence[Shape]) -> Field:
    """Describe one row of values of these shapes."""
    found = {shape[1:] for shape in shapes}
    are_planes = all((*shape, 1, 1, 1)[2] <= MAX_CHANNELS and len(shape) <= 3 for shape in found)
    if field.role in ("video", "volume") and are_planes:
        field = field.with_role("image")
    if field.kind == "array" and found == {()}:
        return replace(field, kind="number", shape=None)
    if field.kind == "array" and len(found) == 1:
        return replace(field, shape=found.pop())
    return replace(field, shape=None)


class _Places(NamedTuple):
    """Where each sample is stored."""

    parts: Array  # the number of its file or group
    rows: Array  # which follow each other within a part, and from one shard to the next


def _traced(source: Source, *, is_opened: bool = False) -> _Places:
    """Follow the samples down to their files. The order that `open` has given them is their true one."""
    if isinstance(source, Steps):
        parts = np.repeat(np.arange(len(source.inner)), np.diff(source.bounds))
        return _Places(parts, np.arange(len(source)) + parts)
    if isinstance(source, Selected) and (not is_opened or (np.diff(source.indices) > 0).all()):
        return _Places(*(numbers[source.indices] for numbers in _traced(source.inner, is_opened=is_opened)))
    if isinstance(source, ConcatSource):
        found = [_traced(part, is_opened=is_opened) for part in source.sources]
        gap = int(not is_opened)  # datasets that the user has joined may number their episodes alike
        return _Places(_in_turn([own.parts for own in found], 0), _in_turn([own.rows for own in found], gap))
    if isinstance(source, View) and not source.rearranges:
        return _traced(source.inner, is_opened=is_opened or isinstance(source, Reopenable))
    if isinstance(source, View) and not is_opened:
        raise UsageError(f"the {type(source).__name__.lower()} of {source.info.name} are no steps; call windows first")
    return _Places(np.zeros(len(source), np.int64), np.arange(len(source)))


def _in_turn(arrays: Sequence[Array], gap: int) -> Array:
    """Join arrays of numbers, each shifted past those before it."""
    shifts = offsets_of([int(array.max(initial=-1)) + 1 + gap for array in arrays])
    return np.concatenate([array + shift for array, shift in zip(arrays, shifts, strict=False)])


class Episodes:
    """A source's positions in the order of their steps, and where each episode begins among those."""

    def __init__(self, source: Source, codes: Array | None) -> None:
        """`codes` number the samples' episodes. Without them, each file or group is one."""
        parts, rows = _traced(source)
        self.order = np.argsort(rows, kind="stable")
        self.ranks = np.argsort(self.order)
        parts = parts[self.order]
        codes = parts if codes is None else codes[self.order]
        begins = (np.diff(codes, prepend=-1) != 0) | (np.diff(rows[self.order], prepend=-2) != 1)
        self.bounds = np.append(np.flatnonzero(begins), len(source))
        seen = set()
        for at in np.flatnonzero(begins | (np.diff(parts, prepend=-1) != 0)).tolist():
            if (parts[at], codes[at]) in seen:
                raise UsageError(
                    f"{source.location(int(self.order[at]))} does not follow the step before it in its episode. "
                    "Leave steps out, or repeat them, only after windows(). If the file mixes its episodes, "
                    "convert a selection that is sorted by episode"
                )
            seen.add((parts[at], codes[at]))

    def numbers(self, positions: Array) -> Array:
        """Return the episode of each of these samples, counted from 0."""
        return self.bounds.searchsorted(self.ranks[positions], "right") - 1

    def around(self, positions: Array, offsets: Sequence[int]) -> tuple[Array, Array]:
        """Return the positions of each sample's steps at these offsets, and which of those repeat an edge."""
        numbers = self.numbers(positions)[:, None]
        wanted = self.ranks[positions, None] + np.array(offsets)
        found = np.minimum(np.maximum(wanted, self.bounds[numbers]), self.bounds[numbers + 1] - 1)  # clip is slower
        return self.order[found], found != wanted
