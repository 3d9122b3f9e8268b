"""Makes each block of a sample's large arrays a sample of its own."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from anyrec.codecs.images import MAX_CHANNELS
from anyrec.errors import DataError, UsageError, with_location
from anyrec.imaging.decoder import decoded_apart
from anyrec.imaging.moving import PIXELS
from anyrec.imaging.shapes import size_of
from anyrec.imaging.stacking import Slots
from anyrec.keys import offsets_of
from anyrec.lazy import cached_property
from anyrec.roles import STACKS, Boxes, Points
from anyrec.schema import Array, Column, Columns, Field, Picture, Region, Shape
from anyrec.sources.base import MAX_IN_SLICE, WINDOW_BYTES, Fields, Source, View, in_steps, window_size
from anyrec.sources.facts import ReadCost
from anyrec.storage.kept import Kept
from anyrec.threads import SERIAL, Pool

Axes: TypeAlias = Sequence[int | None]  # a field's axis for each side of the patch, or None where it has none

CORNER = "corner"
# Where a role puts a patch of two or three sides.
_AXES_BY_ROLE = {
    ("video", 2): (1, 2), ("volume", 2): (1, 2), ("instances", 2): (1, 2), ("volumes", 2): (-2, -1),
    ("volumes", 3): (-3, -2, -1),
}  # fmt: skip


class Patches(View):
    """The blocks of each sample, in C order. Along each side, the last one is moved back to end at the edge."""

    rearranges = True

    def __init__(self, inner: Source, size: Any, stride: Any, axes: Mapping[str, Any]) -> None:
        super().__init__(inner)
        if inner.info.is_mapped or inner.info.tuple_fields:
            raise UsageError("patches() cuts stored arrays: call it before map() and as_tuple(), or after convert()")
        if CORNER in inner.schema:
            raise UsageError(f"patches() adds a field {CORNER!r}, which the dataset has already; call it only once")
        self._size = _sides("size", size, 2 if np.ndim(size) == 0 else len(size))
        self._stride = _sides("stride", size if stride is None else stride, len(self._size))
        self._stated = {name: tuple(np.ravel(axes[name]).tolist()) for name in sorted(axes)}
        self._kept = Kept(WINDOW_BYTES)  # for reads outside a loader
        self._token = object()
        self.info = replace(inner.info, keyed=False, manifest=None, holds_episodes=False)
        self.schema = inner.schema | {CORNER: Field("array", "int64", (len(self._size),), role="fixed")}
        self._axes: dict[str, Axes] = {}  # of the fields that are cut
        self._shapes: dict[str, list[Shape]] = {}  # of the same, in each sample
        for name, field in inner.schema.items():
            self._settle(name, field)
        self._extents = self._common_extents()
        self._counts = 1 - (self._size - self._extents) // self._stride
        self._bounds = offsets_of(self._counts.prod(axis=1))

    def parts(self) -> tuple[Any, ...]:
        return self.inner, self._size.tolist(), self._stride.tolist(), self._stated

    def _settle(self, name: str, field: Field) -> None:
        """Decide whether a field is cut, and along which axes."""
        if isinstance(field.role, Boxes | Points):
            raise UsageError(f"{name!r} cannot follow a patch; crop with ops, or leave it out with fields=")
        has_sides = field.kind in ("array", "picture") or field.role in (*PIXELS, *STACKS)
        is_whole = field.role == "fixed" or not has_sides
        if (is_whole and name not in self._stated) or not len(self.inner):
            return
        shapes = self._shapes_of(name, field)
        found = {self._axes_of(name, field, shape) for shape in dict.fromkeys(shapes)}
        if len(found) > 1:
            raise _unclear(name, max(shapes, key=len), len(self._size))
        axes = found.pop()
        if not axes:
            return
        self._axes[name] = axes
        self._shapes[name] = shapes
        if field.kind == "array":
            sides = dict(zip(axes, self._size.tolist(), strict=True))
            kept = {tuple(sides.get(axis, side) for axis, side in enumerate(shape)) for shape in shapes}
            self.schema[name] = replace(field, shape=kept.pop() if len(kept) == 1 else None)

    def _shapes_of(self, name: str, field: Field) -> list[Shape]:
        if field.shape:
            return [field.shape] * len(self.inner)
        shapes = []
        step = window_size(self.inner.cost.sample_bytes, most=MAX_IN_SLICE)
        for positions in in_steps(range(len(self.inner)), step):
            column = self.inner.fetch(positions, [name], SERIAL.in_parts([name], self._kept))[name]
            for position, value in zip(positions.tolist(), column, strict=True):
                try:
                    shapes.append(size_of(value) if type(value) is Picture else np.shape(value))
                except DataError as error:
                    raise with_location(error, self.inner.location(position)) from None
        return shapes

    def _axes_of(self, name: str, field: Field, shape: Shape) -> tuple[int | None, ...]:
        """Return a value's axis for each side, or nothing if it comes whole."""
        count = len(self._size)
        axes = self._stated.get(name) or _AXES_BY_ROLE.get((str(field.role), count))
        if axes is None:
            if len(shape) < min(2, count):
                return ()
            has_channels = len(shape) == count + 1 and shape[-1] <= MAX_CHANNELS
            if len(shape) != count and not has_channels:
                raise _unclear(name, shape, count)
            return tuple(range(count))
        own = [axis % len(shape) for axis in axes if axis in range(-len(shape), len(shape)) and axis is not None]
        if len(axes) != count or len(set(own)) + axes.count(None) != count:
            raise UsageError(f"{name!r} is {list(shape)}, so {list(axes)} is not an axis for each of {count} sides")
        return tuple(None if axis is None else axis % len(shape) for axis in axes)

    def _common_extents(self) -> Array:
        """Return the sides that are cut in each sample, on which all its fields must agree."""
        extents = np.full((len(self.inner), len(self._size)), -1)
        for name, axes in self._axes.items():
            for side, axis in enumerate(axes):
                if axis is None:
                    continue
                own = np.array([shape[axis] for shape in self._shapes[name]])
                differs = (extents[:, side] >= 0) & (extents[:, side] != own)
                self._refuse(differs, "differ in the sides to cut; say axes=, or keep one whole by the role 'fixed'")
                extents[:, side] = own
        self._refuse(
            np.less(extents, self._size).sum(axis=1),
            f"hold no patch of {self._size.tolist()}. If the samples are the steps of one array, "
            "open it with sample_axis='file'",
        )
        return extents

    def _refuse(self, is_bad: Array, problem: str) -> None:
        for position in np.flatnonzero(is_bad)[:1].tolist():
            shapes = {name: list(shapes[position]) for name, shapes in self._shapes.items()}
            raise UsageError(f"{self.inner.location(position)}: its arrays {shapes} {problem}")

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def _locate(self, positions: Array) -> tuple[Array, Array]:
        """Return each patch's sample, and its corner in that."""
        owners = self._bounds.searchsorted(positions, "right") - 1
        rest = positions - self._bounds[owners]
        places = np.empty((len(positions), len(self._size)), np.int64)
        for side in reversed(range(len(self._size))):
            rest, places[:, side] = np.divmod(rest, self._counts[owners, side])
        return owners, np.minimum(places * self._stride, self._extents[owners] - self._size)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = list(self.schema if fields is None else fields)
        owners, corners = self._locate(positions)
        columns: Columns = {CORNER: corners}
        whole = [name for name in names if name != CORNER and name not in self._axes]
        if whole:
            columns |= self.inner.fetch(owners, whole, pool)
        for name in self._axes.keys() & names:
            columns[name] = self._column(name, owners.tolist(), corners.tolist(), pool)
        return {name: columns[name] for name in names}

    def _column(self, name: str, owners: list[int], corners: list[list[int]], pool: Pool) -> Column:
        kept = pool.kept or self._kept
        sides = self._size.tolist()
        slots = Slots(len(owners), pool)

        def cut(span: range) -> None:
            for at in span:
                value = kept.get((self._token, name, owners[at]), partial(self._whole, name, owners[at], kept))
                box = [slice(None)] * value.ndim
                for axis, start, side in zip(self._axes[name], corners[at], sides, strict=True):
                    if axis is not None:
                        box[axis] = slice(start, start + side)
                if type(value) is Region and name in pool.lazy:
                    slots.put(at, value.cut(tuple(box)))
                else:
                    slots.put(at, value[tuple(box)])

        pool.map(cut, pool.slices(len(owners)))
        return slots.column()

    def _whole(self, name: str, owner: int, kept: Kept) -> Any:
        """Return a sample's value as a region, or else decoded."""
        pool = SERIAL.in_parts([name], weakref.proxy(kept))  # a cycle through the region would outlast the epoch
        (value,) = self.inner.fetch(np.array([owner]), [name], pool)[name]
        if type(value) is not Region:
            (value,) = decoded_apart([value], lambda _: self.inner.location(owner), SERIAL)
        expected = self._shapes[name][owner]
        if np.shape(value)[: len(expected)] != expected:
            raise DataError(
                f"{self.inner.location(owner)}: {name!r} is {list(np.shape(value))}, but its patches were planned for "
                f"the schema's {list(expected)}. Leave this sample out with select(), or crop with ops"
            )
        if type(value) is not Region:
            value = np.broadcast_to(value, np.shape(value))  # read-only, so that each patch is a copy
        return value

    key = Source.key
    find = Source.find

    def location(self, position: int) -> str:
        owners, corners = self._locate(np.array([position]))
        return f"{self.inner.location(owners.item())}, patch at {corners[0].tolist()}"

    def blocks(self) -> Array:
        """The patches that share their first coordinate lie together."""
        return offsets_of(self._counts[:, 1:].prod(axis=1).repeat(self._counts[:, 0]))

    @cached_property
    def cost(self) -> ReadCost:
        size = 0
        for field in self.schema.values():
            size += math.prod(field.shape or self._size.tolist()) * np.dtype(field.dtype or "float32").itemsize
        return ReadCost(size, remote=self.inner.cost.remote, overlaps=True)


def _sides(option: str, given: Any, count: int) -> Array:
    sides = np.asarray(given)
    if sides.dtype.kind not in "iu" or sides.shape not in ((), (count,)) or (sides < 1).any():
        raise UsageError(f"{option} is a whole number from 1, or one for each side of the patch, not {given!r}")
    return np.broadcast_to(sides, count).astype(np.int64)


def _unclear(name: str, shape: Shape, count: int) -> UsageError:
    last = (*[None] * count, *range(len(shape)))[-count:]
    return UsageError(
        f"{name!r} is {list(shape)}, which does not say where the patch's sides lie. Give its axis for each, as in "
        f"axes={{{name!r}: {last}}}, where None is one that it lacks, or keep it whole by the role 'fixed'. "
        "For patches across the samples of one array, open it with sample_axis='file'"
    )
