"""Defines the lazy views of one source."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from anyrec.codecs.recordings import DECODERS
from anyrec.errors import DataError, StorageError, UsageError
from anyrec.imaging.series import Series
from anyrec.imaging.stacking import stack
from anyrec.keys import Lookup
from anyrec.layouts.names import main_label, role_by_name
from anyrec.lazy import cached_property
from anyrec.roles import Role
from anyrec.schema import Array, Column, Columns, Field, Key, Options, Picture, Tile, evenly_spaced, field_of
from anyrec.sources.base import Fields, Source, View, blocks_of, fingerprint, picked
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.threads import Pool

CHEAP_SHARE = 0.25  # a view with this much of its source reads a column no faster than the source does

PROBES = 32


class Selected(View):
    """The samples at some positions of a source, in that order."""

    rearranges = True

    def __init__(self, inner: Source, indices: Array) -> None:
        super().__init__(inner)
        self.indices = indices
        self._lookup = Lookup(lambda: indices)

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        return self.inner.fetch(self.indices[positions], fields, pool)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return self.inner.samples(self.indices[positions], pool)

    def column(self, field: str, pool: Pool) -> Column:
        """Numbers are picked from the whole column where that is cheap, since it is kept in the cache."""
        is_large = len(self) >= CHEAP_SHARE * len(self.inner)
        if is_large and not self.info.is_mapped and self.schema[field].kind == "number":
            with suppress(DataError):  # the damage may lie outside this view
                return picked(self.inner.column(field, pool), self.indices)
        return super().column(field, pool)

    def key(self, position: int) -> Key:
        return self.inner.key(int(self.indices[position]))

    def find(self, key: Key) -> list[int]:
        return [position for inner in self.inner.find(key) for position in self._lookup.find(inner)[:1]]

    def location(self, position: int) -> str:
        return self.inner.location(int(self.indices[position]))

    def blocks(self) -> Array | None:
        owners = blocks_of(self.inner).searchsorted(self.indices, "right")
        return np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(self))


class Tupled(View):
    """A source whose samples are tuples of some fields."""

    def __init__(self, inner: Source, fields: tuple[str, ...]) -> None:
        super().__init__(inner)
        self._fields = fields
        self.info = replace(inner.info, find_tuple_fields=lambda: fields)
        self.schema = {name: inner.schema.get(name, Field("object")) for name in fields}

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self._fields)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        return self.inner.fetch(positions, fields, pool)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return self.samples_from(self.fetch(positions, None, pool), positions, pool)

    def column(self, field: str, pool: Pool) -> Column:
        return self.inner.column(field, pool)

    @cached_property
    def cost(self) -> ReadCost:
        return self.inner.cost.of_fields(self.schema)


class WithRoles(View):
    """A source whose fields have other roles, as if `open` had been given them in `roles=`."""

    def __init__(self, inner: Source, roles: Iterable[tuple[str, Role]]) -> None:
        super().__init__(inner)
        self._roles = tuple(roles)
        self.schema = inner.schema | {name: inner.schema[name].with_role(role) for name, role in self._roles}
        changed = [name for name, field in inner.schema.items() if field.mask != self.schema[name].mask]
        self._modes = {name: "mask" if self.schema[name].mask else "stored" for name in changed}
        self._recordings = {name for name, role in self._roles if {role, inner.schema[name].role} & DECODERS.keys()}

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self._roles)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if not self._modes:
            return self.inner.fetch(positions, fields, pool)
        # The cache holds a palette's colours, and a mask needs its indices.
        columns = self.inner.fetch(positions, fields, pool.for_files())
        for name in columns.keys() & self._modes.keys():
            for value in columns[name]:
                for picture in value.pictures if isinstance(value, Series) else [value]:
                    if isinstance(picture, Picture):
                        picture.style = picture.style._replace(mode=self._modes[name])
        return columns

    def column(self, field: str, pool: Pool) -> Column:
        if field in self._modes or field in self._recordings:
            return super().column(field, pool)
        return self.inner.column(field, pool)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        if not self._recordings and (self.info.is_mapped or not self._modes):
            return self.inner.samples(positions, pool)
        return self.samples_from(self.fetch(positions, None, pool), positions, pool)


def with_roles(source: Source, roles: Mapping[str, Role | None]) -> Source:
    """Return the source with these roles, for those of the fields that it has."""
    schema = source.schema
    new = [(name, role) for name, role in roles.items() if role and name in schema and schema[name].role != role]
    return WithRoles(source, new) if new else source


def undecoded(source: Source) -> Source:
    """Return the source with its sound and video as files, for a look at samples that may each be hours long."""
    return with_roles(source, {name: "fixed" for name, field in source.schema.items() if field.role in DECODERS})


class Extended(View):
    """A source with further fields, or other values for some, from columns in memory."""

    def __init__(self, inner: Source, columns: Columns, fields: dict[str, Field], info: SourceInfo) -> None:
        super().__init__(inner)
        self._columns = columns
        self.schema = inner.schema | fields
        self.info = info

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            columns = self.inner.fetch(positions, None, pool)
            for name in self._columns:
                columns[name] = self._take(name, positions)
            return columns
        others = [name for name in fields if name not in self._columns]
        columns = self.inner.fetch(positions, others, pool) if others else {}
        return {name: self._take(name, positions) if name in self._columns else columns[name] for name in fields}

    def _take(self, name: str, positions: Array) -> Column:
        column = picked(self._columns[name], positions)
        if isinstance(column, list) or column.dtype == object:
            return [copy.deepcopy(value) for value in column]
        return column

    def column(self, field: str, pool: Pool) -> Column:
        if field in self._columns:
            return self._take(field, np.arange(len(self)))
        return self.inner.column(field, pool)

    def tiles(self, field: str, pool: Pool) -> Iterator[Tile] | None:
        if field in self._columns:
            return None
        return self.inner.tiles(field, pool)


class WithColumns(Extended):
    """A source with some fields from the caller. New labels lose the class names, which may not fit them."""

    def __init__(self, inner: Source, columns: Mapping[str, Any]) -> None:
        if inner.info.tuple_fields is not None:
            raise UsageError("the samples are tuples; call with_columns() before as_tuple()")
        own = {name: _own_column(name, values, len(inner)) for name, values in columns.items()}
        fields = {}
        for name, column in own.items():
            field = field_of([column[at] for at in evenly_spaced(len(column), PROBES)])
            if not isinstance(column, np.ndarray):
                field = replace(field, shape=None)
            fields[name] = field.with_role(inner.schema.get(name, field).role or role_by_name(name, field))
        info = replace(inner.info, manifest=None)
        if "label" in columns or main_label(inner.schema) in columns:
            info = replace(info, find_classes=lambda: None)
        super().__init__(inner, own, fields, info)

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self._columns)


def _own_column(name: str, values: Any, count: int) -> Column:
    """Return a copy that later changes do not reach. A read-only array, such as a mapped file, is used as it is."""
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__") or len(values) != count:
        raise UsageError(f"the column {name!r} needs a value for each of the {count} samples")
    if not hasattr(values, "__array__"):
        values = list(values)
        if not all(isinstance(value, int | float | np.number | np.bool_) for value in values):
            return list(map(copy.deepcopy, values))
        return stack(values)
    array: Array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        return list(array.tolist())
    if array.flags.writeable or not isinstance(values, np.ndarray):  # pandas gives a read-only view of what it changes
        return array.copy()
    return array


class Recipe(Protocol):
    """The paths and options that a source was opened with."""

    options: Options
    dialect: Any  # a name, a `Dialect`, or None for the detected one

    def open(self, *, same_run: bool) -> Source:
        """Open the source again. In the same run it may use a cache that cannot be trusted beyond it."""


class Reopenable(View):
    """A source that pickles as its recipe."""

    def __init__(self, inner: Source, recipe: Recipe) -> None:
        super().__init__(inner)
        self.recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.recipe, _stamp(self, self.recipe.options), self.info.classes)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return self.inner.samples(positions, pool)

    def column(self, field: str, pool: Pool) -> Column:
        return self.inner.column(field, pool)


def reopen(recipe: Recipe, stamp: str, classes: list[str] | None = None) -> Source:
    """Open a pickled source, unless its files have changed since."""
    import multiprocessing  # which would slow `import anyrec`

    is_worker = multiprocessing.parent_process() is not None  # elsewhere, the pickle may be from another day
    source = recipe.open(same_run=is_worker)
    if _stamp(source, recipe.options) != stamp or classes not in (None, source.info.classes):
        raise StorageError(f"{source.info.data_name} changed after the dataset was pickled; open it again")
    return source


def _stamp(source: Source, options: Options) -> str:
    """Return the fingerprint, and the digest of a chosen index, as subsets of one length may share the former."""
    if not options.index:
        return fingerprint(source)
    return fingerprint(source) + source.info.origins[0].files[1].digest()


def AsMasks(inner: Source, fields: Iterable[str]) -> Source:
    """Return the view that datasets pickled by 0.2.0 name."""
    return WithRoles(inner, [(name, "mask") for name in fields])
