"""Takes samples that are whole episodes apart into steps, and finds the episodes that steps belong to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.keys import offsets_of
from anyrec.schema import Array, Columns, Field, Region, Shape, array_bytes
from anyrec.sources.base import Fields, Source, View, in_steps, joined, window_size
from anyrec.sources.facts import ReadCost
from anyrec.sources.joins import ConcatSource
from anyrec.sources.views import Reopenable, Selected
from anyrec.threads import SERIAL, Pool

NO_ROWS = -1


class Steps(View):
    """The rows of a source's samples. A field that has no row for each step comes whole with each."""

    rearranges = True
    key = Source.key
    find = Source.find
    blocks = Source.blocks

    def __init__(self, inner: Source, counted: Sequence[str]) -> None:
        """The fields in `counted` have a row for each step."""
        super().__init__(inner)
        self._counted = tuple(counted)
        shapes = {name: _shapes(inner, name) for name in inner.schema}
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
        self.schema = inner.schema | {name: _row_field(inner.schema[name], shapes[name]) for name in self._cut}
        self.info = replace(inner.info, keyed=False, manifest=None, holds_episodes=False)
        self.cost = ReadCost(max(1, array_bytes(self.schema)))  # a read far ahead might hold every episode

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self._counted)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(fields or self.schema)
        owners = self.bounds.searchsorted(positions, "right") - 1
        whole = [name for name in names if name not in self._cut]
        cut = [name for name in names if name in self._cut]
        columns = self.inner.fetch(owners, whole, pool) if whole else {}
        if cut:
            starts = np.flatnonzero(np.append(True, (np.diff(positions) != 1) | (np.diff(owners) != 0)))
            firsts = (positions - self.bounds[owners])[starts]
            runs = list(map(slice, firsts.tolist(), (firsts + np.diff(starts, append=len(positions))).tolist()))
            episodes, places = np.unique(owners[starts], return_inverse=True)
            for name, column in self.inner.fetch(episodes, cut, pool.lazily(cut)).items():
                columns[name] = joined([_rows(column[at], run) for at, run in zip(places.tolist(), runs, strict=True)])
        return {name: columns[name] for name in names}

    def location(self, position: int) -> str:
        owner = int(self.bounds.searchsorted(position, "right")) - 1
        return f"{self.inner.location(owner)}, step {position - self.bounds[owner]}"


def _rows(value: Any, run: slice) -> Any:
    if type(value) is Region:
        return value[(run,)]
    return value[run]


def _shapes(source: Source, name: str) -> list[Shape]:
    """Return the shape of each sample's value. Arrays are not read for that, where the source can leave them."""
    field = source.schema[name]
    if field.shape or field.kind not in ("array", "object"):
        return [field.shape or ()] * len(source)
    parts = in_steps(range(len(source)), window_size(source.cost.sample_bytes))
    values = (value for part in parts for value in source.fetch(part, [name], SERIAL.lazily([name]))[name])
    return [(len(value),) if isinstance(value, list) else getattr(value, "shape", ()) for value in values]


def _row_field(field: Field, shapes: Sequence[Shape]) -> Field:
    """Describe one row of values of these shapes."""
    found = {shape[1:] for shape in shapes}
    if field.role == "video":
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
        found = wanted.clip(self.bounds[numbers], self.bounds[numbers + 1] - 1)
        return self.order[found], found != wanted
