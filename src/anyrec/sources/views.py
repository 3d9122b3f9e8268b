"""Defines the lazy views of one source."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from anyrec.errors import DataError
from anyrec.keys import Lookup
from anyrec.lazy import cached_property
from anyrec.roles import Role
from anyrec.schema import Array, Column, Columns, Field, Key, Picture
from anyrec.sources.base import Fields, Source, View, blocks_of
from anyrec.sources.cached import undecoded
from anyrec.sources.columns import picked
from anyrec.sources.facts import ReadCost
from anyrec.threads import Pool

CHEAP_SHARE = 0.25  # a view with this much of its source reads a column no faster than the source does


class Selected(View):
    """The samples at some positions of a source, in that order."""

    def __init__(self, inner: Source, indices: Array) -> None:
        super().__init__(inner)
        self.indices = indices
        self._lookup = Lookup(lambda: indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selected, (self.inner, self.indices)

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

    def identity(self) -> object:
        return self.inner.identity(), self.digest()

    def blocks(self) -> Array | None:
        owners = blocks_of(self.inner).searchsorted(self.indices, "right")
        return np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(self))

    def digest(self) -> str:
        """Return a digest of which samples are selected."""
        return xxhash.xxh3_64_hexdigest(self.indices.tobytes())


class Tupled(View):
    """A source whose samples are tuples of some fields."""

    def __init__(self, inner: Source, fields: tuple[str, ...]) -> None:
        super().__init__(inner)
        self._fields = fields
        self.info = replace(inner.info, find_tuple_fields=lambda: fields)
        self.schema = {name: inner.schema.get(name, Field("object")) for name in fields}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tupled, (self.inner, self._fields)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        return self.inner.fetch(positions, fields, pool)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return [tuple(sample.get(name) for name in self._fields) for sample in super().samples(positions, pool)]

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

    def __reduce__(self) -> tuple[Any, ...]:
        return WithRoles, (self.inner, self._roles)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if not self._modes:
            return self.inner.fetch(positions, fields, pool)
        with undecoded():  # the cache holds a palette's colours, and a mask needs its indices
            columns = self.inner.fetch(positions, fields, pool)
        for name in columns.keys() & self._modes.keys():
            for value in columns[name]:
                if isinstance(value, Picture):
                    value.style = value.style._replace(mode=self._modes[name])
        return columns

    def column(self, field: str, pool: Pool) -> Column:
        if field in self._modes:
            return super().column(field, pool)
        return self.inner.column(field, pool)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        if self.info.is_mapped or not self._modes:
            return self.inner.samples(positions, pool)
        samples = super().samples(positions, pool)
        tuple_fields = self.info.tuple_fields
        if tuple_fields is None:
            return samples
        return [tuple(map(sample.get, tuple_fields)) for sample in samples]


def with_roles(source: Source, roles: Mapping[str, Role | None]) -> Source:
    """Return the source with these roles, for those of the fields that it has."""
    schema = source.schema
    new = [(name, role) for name, role in roles.items() if role and name in schema and schema[name].role != role]
    return WithRoles(source, new) if new else source
