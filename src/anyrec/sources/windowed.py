"""Gives each step of an episode together with the steps around it."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from anyrec.errors import UsageError
from anyrec.imaging.series import Series
from anyrec.imaging.stacking import stack
from anyrec.roles import STACKS
from anyrec.schema import Absent, Array, Column, Columns, Field, Picture, array_bytes
from anyrec.sources.base import Fields, Source, View, decode_batch, picked
from anyrec.sources.episodes import Episodes, Steps
from anyrec.threads import Pool

Offsets = tuple[int, ...]

FAR = 1 << 62  # no position can be added to this


class Windowed(View):
    """A source in which some fields hold the values of several steps, and have a `FIELD_padding` beside them."""

    def __init__(self, inner: Source, offsets: Iterable[tuple[str, Offsets]], codes: Array | None) -> None:
        super().__init__(inner)
        self._offsets = dict(offsets)
        self._codes = codes
        self._paddings = {f"{name}_padding": own for name, own in self._offsets.items()}
        for name in self._paddings.keys() & inner.schema.keys():
            raise UsageError(f"windows adds a field {name!r}, which the dataset has already")
        # Records may have fields that their schema lacks. Columns have none, and are dear to read twice.
        self._may_lack_fields = not (type(inner) is Steps or inner.cost.samples_per_chunk or inner.info.is_mapped)
        self.episodes = Episodes(inner, codes)
        self.schema = inner.schema | {name: _field(inner.schema[name], len(own)) for name, own in self._offsets.items()}
        self.schema |= {name: Field("array", "bool", (len(own),)) for name, own in self._paddings.items()}
        features = {name: feature for name, feature in inner.info.features.items() if name not in self._offsets}
        self.info = replace(inner.info, manifest=None, features=features, holds_episodes=False)
        more = sum((len(own) - 1) * _bytes_of(inner, name) for name, own in self._offsets.items())
        cost = inner.cost
        self.cost = replace(cost, sample_bytes=cost.sample_bytes + more, encoded_bytes=cost.order_bytes + more)

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, tuple(self._offsets.items()), self._codes)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(fields or self.schema)
        steps = {own: self.episodes.around(positions, own) for own in set(self._offsets.values())}
        here = positions[:, None]
        columns: Columns = {name: steps[self._paddings[name]][1] for name in names if name in self._paddings}
        rows_of = {name: steps[own][0] for name, own in self._offsets.items()}
        wanted = {name: rows_of.get(name, here) for name in names if name not in columns}
        reads = defaultdict(list)
        for name in wanted:  # a function makes all fields of a step at once
            reads[self.info.is_mapped or self._offsets.get(name)].append(name)
        if fields is None and self._may_lack_fields:
            found = self._all_fields(positions, pool.lazily(pool.lazy | self._offsets.keys()))
            columns = found | columns
            names += [name for name in found if name not in self.schema]
            reads.pop(None, None)
        pool = pool.lazily(pool.lazy - self._offsets.keys())
        for kind, group in reads.items():
            if kind is None:
                columns |= self.inner.fetch(positions, group, pool)
            elif type(self.inner) is Steps and kind is not True and all(self.schema[name].shape for name in group):
                # It reads each row once by itself, which saves a copy.
                for name, column in self.inner.fetch(wanted[group[0]].ravel(), group, pool).items():
                    columns[name] = np.reshape(column, (len(positions), *(self.schema[name].shape or ())))
            else:
                rows = np.unique(np.concatenate([wanted[name] for name in group], axis=None))
                if kind is True and fields is None:
                    found = self._all_fields(rows, pool)
                else:
                    found = self.inner.fetch(rows, group, pool)
                for name, column in found.items():
                    if name not in wanted:
                        wanted[name] = here
                        names.append(name)
                    columns[name] = self._gathered(name, column, rows, rows.searchsorted(wanted[name]), pool)
        return {name: columns[name] for name in names}

    def _all_fields(self, rows: Array, pool: Pool) -> Columns:
        """Fetch the schema's fields, also those that none of these steps has, and any others."""
        absent: Columns = {name: [Absent.FIELD] * len(rows) for name in self.inner.schema}
        return absent | self.inner.fetch(rows, None, pool)

    def _gathered(self, name: str, column: Column, rows: Array, places: Array, pool: Pool) -> Column:
        """Return each sample's value, given the column of all `rows` and the places of its steps in that."""
        if name not in self._offsets:
            return picked(column, places[:, 0])
        if isinstance(column, list) and set(map(type, column)) == {Picture}:
            return [Series([column[at] for at in own], self._offsets[name]) for own in places.tolist()]
        column = decode_batch(self.inner, {name: column}, rows, pool)[name]
        if isinstance(column, np.ndarray) and not column.dtype.hasobject:
            out = pool.empty((*places.shape, *column.shape[1:]), column.dtype)
            return column.take(places, 0, out, "clip")  # in any other mode it goes through a buffer
        return [stack([copy.deepcopy(column[at]) for at in own]) for own in places.tolist()]

    def column(self, field: str, pool: Pool) -> Column:
        if field in self._offsets or field in self._paddings:
            return super().column(field, pool)
        return self.inner.column(field, pool)


def checked_offsets(offsets: Any) -> dict[str, Offsets]:
    """Return the caller's offsets as tuples."""
    if isinstance(offsets, Mapping) and offsets and all(isinstance(own, Iterable) for own in offsets.values()):
        found = {name: tuple(own) for name, own in offsets.items()}
        if all(own and all(map(_is_offset, own)) for own in found.values()):
            return {name: tuple(map(int, own)) for name, own in found.items()}
    raise UsageError(f'windows takes whole numbers of steps by field, such as {{"image": [-1, 0]}}, not {offsets!r}')


def _is_offset(value: Any) -> bool:
    return isinstance(value, Integral) and abs(int(value)) < FAR


def _bytes_of(source: Source, name: str) -> int:
    """Return the size of a step's value, or that of the whole step where the schema does not tell."""
    field = source.schema[name]
    return array_bytes({name: _field(field, 1)}) or source.cost.order_bytes


def _field(step: Field, count: int) -> Field:
    """Describe several steps' values. Images become a video, and rows of numbers must not pass for points."""
    shape = None
    role = step.role
    if step.kind == "number" or step.shape:
        shape = (count, *(step.shape or ()))
    if role == "image" or (not role and shape and step.dtype == "uint8" and shape[3:] == (3,)):
        role = "video"
    elif role in (*STACKS, "audio", "instances"):
        role = None
    elif not role and shape and len(shape) == 2:
        role = "fixed"
    if step.kind in ("number", "array", "picture"):
        return Field("array", step.dtype, shape, classes=step.classes, role=role)
    return Field("object", role=role)
