"""Joins several sources end to end, or side by side."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from anyrec import roles
from anyrec.errors import DataError, UsageError
from anyrec.keys import Lookup, as_bytes, offsets_of
from anyrec.layouts.names import main_label, with_usual_roles
from anyrec.lazy import cached_property
from anyrec.schema import Absent, Array, Column, Columns, Field, Key, array_bytes, roles_of
from anyrec.sources.base import Fields, Source, View, blocks_of, end_to_end, joined, picked, read_column, to_samples
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.sources.views import with_roles
from anyrec.threads import Pool

FEW_PARTS = 4
SMALL_BYTES = 1 << 20
LARGE_BYTES = 256 << 10  # copying so much costs more than a fetch of one field
_FIRST = np.zeros(1, np.int64)


class ConcatSource(Source):
    """Sources end to end, with the fields and the class names that they have in common."""

    def __init__(self, parts: Sequence[Source], are_shards: bool = False) -> None:
        """In the shards of one thing, a field that some lack is optional."""
        self._are_shards = are_shards
        names = dict.fromkeys(name for part in parts for name in part.schema)
        stated = [roles_of(part.schema) for part in parts if len(part)]
        common = {name: roles.joined(name, (own.get(name) for own in stated)) for name in names}
        self.sources = [with_roles(part, common) for part in parts]
        classes = _common_classes(parts)
        self._filled = [part for part in self.sources if len(part)] or self.sources[:1]
        self._bounds = offsets_of([len(part) for part in parts])
        self._starts: list[int] = self._bounds[:-1].tolist()
        self._searches = 0
        self.schema = _common_schema(self._filled, are_shards)
        self._drops_fields = any(part.schema.keys() - self.schema.keys() for part in self._filled)
        self._lacking = {part: self.schema.keys() - part.schema.keys() for part in self._filled}
        tuple_fields = _common_tuple_fields(self._filled)
        dropped = [name for part in parts for name in (*part.info.left_out, *part.schema) if name not in self.schema]
        self.info = replace(
            SourceInfo.of_all([part.info for part in parts]),
            left_out=list(dict.fromkeys(dropped)),
            find_classes=lambda: classes,
            find_tuple_fields=lambda: tuple_fields,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcatSource, self.parts()

    def parts(self) -> tuple[Any, ...]:
        return self.sources, self._are_shards

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def split(self, positions: Array) -> tuple[list[tuple[Source, Array]], Array]:
        """Return each part's share of the positions, and the index that puts the shares back in order."""
        if len(positions) == 1:
            part, at = self._locate(positions.item())
            return [(part, np.array([at]))], _FIRST
        owners = self._bounds.searchsorted(positions, "right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        within = positions[order] - self._bounds[owners]
        cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
        return [(self.sources[owners[start]], within[start:end]) for start, end in pairwise(cuts)], np.argsort(order)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None and self._drops_fields:
            fields = list(self.schema)
        names = fields or self.schema
        large = {name: self._large[name] for name in names if name in self._large and name not in pool.lazy}
        if large and array_bytes(large) >= LARGE_BYTES * len(names) and len(positions) > pool.threads:
            return self._fetch_in_place(positions, fields, large, pool)
        shares, order = self.split(positions)
        found = [(self._fetch_from(part, share, fields, pool), len(share)) for part, share in shares]
        return end_to_end(found, lambda parts: _interleaved(parts, order, pool))

    @cached_property
    def _large(self) -> dict[str, Field]:
        """The fields of large arrays, if samples cost no more alone than together."""
        if self.info.is_mapped or self.cost.samples_per_chunk or self.cost.remote:
            return {}
        return {name: field for name, field in self.schema.items() if array_bytes({name: field}) >= LARGE_BYTES}

    def _fetch_in_place(self, positions: Array, fields: Fields, large: dict[str, Field], pool: Pool) -> Columns:
        """Fetch each sample alone, and offer it its place in the batch. What has taken that needs no copy."""
        count = len(positions)
        outs = [pool.empty((count, *(field.shape or ())), str(field.dtype)) for field in large.values()]

        def fetch_one(slot: int) -> tuple[Columns, int]:
            part, at = self._locate(positions.item(slot))
            offering = pool.offering([out[slot : slot + 1] for out in outs])
            return self._fetch_from(part, np.array([at]), fields, offering), 1

        def join(parts: list[Column]) -> Column:
            places = [getattr(part, "__array_interface__", None) for part in parts]
            for out in outs:
                if all(place == out[slot : slot + 1].__array_interface__ for slot, place in enumerate(places)):
                    return out
            return _interleaved(parts, np.arange(count), pool)

        return end_to_end(pool.map(fetch_one, range(count)), join)

    def _fetch_from(self, part: Source, positions: Array, fields: Fields, pool: Pool) -> Columns:
        lacking = self._lacking.get(part)
        if not lacking:
            return part.fetch(positions, fields, pool)
        columns: Columns = {name: [Absent.FIELD] * len(positions) for name in lacking}
        names = list(self.schema if fields is None else fields)
        own = [name for name in names if name not in lacking]
        if own:
            columns |= part.fetch(positions, own, pool)
        return {name: columns[name] for name in names}

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        shares, order = self.split(positions)
        samples = [sample for part, share in shares for sample in self._samples_of(part, share, pool)]
        return [samples[at] for at in order.tolist()]

    def _samples_of(self, part: Source, positions: Array, pool: Pool) -> list[Any]:
        if part.schema.keys() <= self.schema.keys():
            return part.samples(positions, pool)
        return to_samples(part, part.fetch(positions, list(self.schema), pool), positions, pool)

    def column(self, field: str, pool: Pool) -> Column:
        if any(field in names for names in self._lacking.values()):
            return read_column(self, field, pool)
        return joined([part.column(field, pool) for part in self._filled])

    def _locate(self, position: int) -> tuple[Source, int]:
        owner = bisect_right(self._starts, position) - 1
        return self.sources[owner], int(position) - self._starts[owner]

    def key(self, position: int) -> Key:
        if not self.info.keyed:
            return position
        part, at = self._locate(position)
        return part.key(at)

    def find(self, key: Key) -> list[int]:
        if not self.info.keyed:
            return super().find(key)
        self._searches += 1
        listing_has_paid_off = self._searches * len(self.sources) > len(self)
        if len(self.sources) > FEW_PARTS and listing_has_paid_off:
            likely = self._key_hashes.find(xxh3_64_intdigest(as_bytes(key)))
            found = self._find_in(sorted({bisect_right(self._starts, at) - 1 for at in likely}), key)
            if found:
                return found
        return self._find_in(range(len(self.sources)), key)  # a part may know a key by another spelling

    def _find_in(self, owners: Iterable[int], key: Key) -> list[int]:
        return [self._starts[owner] + at for owner in owners for at in self.sources[owner].find(key)]

    @cached_property
    def _key_hashes(self) -> Lookup:
        keys = (as_bytes(part.key(at)) for part in self.sources for at in range(len(part)))
        hashes = np.fromiter(map(xxh3_64_intdigest, keys), np.uint64, len(self))
        return Lookup(lambda: hashes)

    def location(self, position: int) -> str:
        part, at = self._locate(position)
        return part.location(at)

    def blocks(self) -> Array:
        starts = [start + blocks_of(part)[:-1] for part, start in zip(self.sources, self._starts, strict=True)]
        return np.append(np.concatenate(starts), len(self))

    def identity(self) -> object:
        return [part.identity() for part in self.sources]

    @cached_property
    def cost(self) -> ReadCost:
        costs = [part.cost for part in self.sources]
        most: dict[str, int] = {}
        for cost in costs:
            for name, count in cost.of_fields(self.schema).samples_per_chunk.items():
                most[name] = max(count, most.get(name, 0))
        return ReadCost.of_all(costs, max, most)


def _interleaved(parts: Sequence[Column], order: Array, pool: Pool) -> Column:
    """Put the parts' values in order. Where the parts differ in shape or type, each value keeps its own."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
        return picked([value for part in parts for value in _values_of(part)], order)
    out = pool.empty((len(order), *arrays[0].shape[1:]), arrays[0].dtype)
    if out.nbytes < SMALL_BYTES:
        return np.concatenate(arrays)[order]
    cuts = offsets_of(list(map(len, arrays)))[1:-1]
    for slots, array in zip(np.split(np.argsort(order), cuts), arrays, strict=True):
        out[slots] = array  # one copy, where joining and then reordering would make two
    return out


def _values_of(column: Column) -> Column:
    """Whole numbers come as Python's, as they do in a sample."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biu":
        return list(column.tolist())
    return column


def _name(source: Source) -> str:
    return source.info.data_name


def _common_schema(parts: Sequence[Source], are_shards: bool) -> dict[str, Field]:
    first = parts[0]
    shared = set(first.schema).intersection(*(part.schema for part in parts))
    schema: dict[str, Field] = {}
    for part in parts:
        for name, other in part.schema.items():
            if name not in shared and other.optional and not are_shards:
                continue
            if name not in shared and not (are_shards and shared):
                lacking = next(some for some in parts if name not in some.schema)
                raise DataError(
                    f"{_name(part)} has the fields {list(part.schema)}, but {_name(lacking)} has "
                    f"{list(lacking.schema)}. Open them apart, or choose common fields with fields=[...]"
                )
            field = schema.get(name, other)
            if field.shape and other.shape and len(field.shape) != len(other.shape):
                raise DataError(
                    f"a sample of {name} has shape {field.shape} in {_name(first)}, "
                    f"but {other.shape} in {_name(part)}. "
                    "Count sample_axis from the front, as MATLAB drops a last axis of length 1"
                )
            if _named_labels(field) != _named_labels(other):
                _check_numbered_alike(name, field, other, part)
                fullest = field.classes and other.classes and max(field.classes, other.classes, key=len)
                field = replace(field, classes=fullest, member_classes=None)
            is_optional = field.optional or other.optional or name not in shared
            schema[name] = replace(_common_field(field, other), optional=is_optional)
    return schema


def _named_labels(field: Field) -> dict[str, Sequence[str]]:
    return {"": field.classes or (), **(field.member_classes or {})}


def _check_numbered_alike(name: str, field: Field, other: Field, part: Source) -> None:
    theirs = _named_labels(other)
    if not all(classes_agree(names, theirs.get(member, ())) for member, names in _named_labels(field).items()):
        raise DataError(
            f"the datasets number their classes differently: {name!r} has other names in {_name(part)} than in "
            "those before it. Open them apart, or leave it out with fields=[...]"
        )


def _common_field(one: Field, other: Field) -> Field:
    if {one.kind, other.kind} == {"picture", "array"}:
        return Field("picture", role=one.role)
    if one.kind != other.kind:
        return Field("object", role=one.role)
    if one.dtype != other.dtype:
        one = replace(one, dtype=None)
    if one.shape != other.shape:
        one = replace(one, shape=None)
    return one


def _common_tuple_fields(parts: Sequence[Source]) -> tuple[str, ...] | None:
    first = parts[0]
    for part in parts:
        if part.info.tuple_fields != first.info.tuple_fields:
            raise UsageError(
                f"the samples of {_name(first)} are {_form(first)}, but those of {_name(part)} are {_form(part)}. "
                "Join the datasets first, and call as_tuple() on the result"
            )
    return first.info.tuple_fields


def _form(source: Source) -> str:
    tuple_fields = source.info.tuple_fields
    if tuple_fields is None:
        return "no tuples"
    return f"tuples of {list(tuple_fields)}"


def classes_agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two lists of class names give each label that both have the same name."""
    return all(one == other for one, other in zip(first, second, strict=False))


def _common_classes(parts: Sequence[Source]) -> list[str] | None:
    """Return the class names, unless a part has labels that they may not fit."""
    named = {part: part.info.classes or [] for part in parts}
    fullest = max(named, key=lambda part: len(named[part]))
    classes = named[fullest]
    for part, own in named.items():
        if not classes_agree(own, classes):
            label = next(at for at, name in enumerate(own) if name != classes[at])
            raise DataError(
                f"the datasets number their classes differently: {label} is {classes[label]!r} in "
                f"{_name(fullest)}, but {own[label]!r} in {_name(part)}. Pack them with --classes-from"
            )
    if any(len(part) and not own and _may_have_labels(part) for part, own in named.items()):
        return None
    return classes or None


def _may_have_labels(source: Source) -> bool:
    return source.info.is_mapped or "label" in source.schema or bool(main_label(source.schema))


class Side(NamedTuple):
    """One of the sources, with the name that the caller gave it."""

    name: str | None
    source: Source


class Zipped(View):
    """Sources side by side, whose samples are in one order already. Keys are the first side's."""

    def __init__(self, sides: Sequence[Side]) -> None:
        super().__init__(sides[0].source)
        self._sides = sides
        self._pairs: list[tuple[Source, dict[str, str]]] = []  # each side, with our names for its own fields
        self.schema = {}
        for number, (name, source) in enumerate(sides):
            names = {old: self._new_name(number, old) for old in source.schema}
            clash = self.schema.keys() & names.values()
            if clash:
                raise UsageError(
                    f"two datasets would give the field {min(clash)!r}; name them apart, as in zip(a=..., b=...)"
                )
            if name == "mask":
                images = [old for old, field in source.schema.items() if field.role == "image" or len(names) == 1]
                source = with_roles(source, dict.fromkeys(images, "mask"))
            self.schema |= with_usual_roles({new: source.schema[old] for old, new in names.items()})
            self._pairs.append((source, names))
        self._sources = [source for source, _ in self._pairs]
        self.info = replace(
            SourceInfo.of_all([source.info for source in self._sources]),
            keyed=self.inner.info.keyed,
            features={
                names[old]: feature
                for source, names in self._pairs
                for old, feature in source.info.features.items()
                if old in names
            },
            find_classes=self._classes,
        )

    def parts(self) -> tuple[Any, ...]:
        return (self._sides,)

    def _new_name(self, number: int, field: str) -> str:
        name, source = self._sides[number]
        if name is None and any(field in earlier.values() for _, earlier in self._pairs[:number]):
            return f"{field}_{number + 1}"
        if name is None:
            return field
        if list(source.schema) == [field]:
            return name
        return f"{name}_{field}"

    def _classes(self) -> list[str] | None:
        """Return the class names of the side that gives the labels, or else those that all sides agree on."""
        for source, names in self._pairs:
            if main_label(self.schema) in names.values():
                return source.info.classes
        labelled = [source for source in self._sources if main_label(source.schema)]
        named = [source.info.classes for source in labelled or self._sources if source.info.classes]
        if named and all(classes == named[0] for classes in named):
            return named[0]
        return None

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            return self._fetch_all(positions, pool)
        columns: Columns = {}
        for source, names in self._pairs:
            wanted = [old for old, new in names.items() if new in fields]
            if wanted:
                found = source.fetch(positions, wanted, _in_own_names(pool, names))
                columns |= {names[old]: column for old, column in found.items()}
        return {name: columns[name] for name in fields}

    def _fetch_all(self, positions: Array, pool: Pool) -> Columns:
        """Also fetch the fields that only some records have, and that the schema therefore lacks."""
        columns: Columns = {}
        for number, (source, names) in enumerate(self._pairs):
            for old, column in source.fetch(positions, None, _in_own_names(pool, names)).items():
                new = names.get(old) or self._new_name(number, old)
                if new in columns or (old not in names and new in self.schema):
                    raise DataError(
                        f"two datasets give the field {new!r} for {self.location(positions[0])} or a sample read with "
                        "it; name them apart, as in zip(a=..., b=...)"
                    )
                columns[new] = column
        return columns

    def column(self, field: str, pool: Pool) -> Column:
        owners = {new: (source, old) for source, names in self._pairs for old, new in names.items()}
        source, old = owners[field]
        return source.column(old, pool)

    def location(self, position: int) -> str:
        return " or ".join(source.location(position) for source in self._sources)

    def identity(self) -> object:
        return [source.identity() for source in self._sources]

    @cached_property
    def cost(self) -> ReadCost:
        samples_per_chunk = {
            names.get(old, old): count
            for source, names in self._pairs
            for old, count in source.cost.samples_per_chunk.items()
        }
        return ReadCost.of_all([source.cost for source in self._sources], sum, samples_per_chunk)


def _in_own_names(pool: Pool, names: dict[str, str]) -> Pool:
    return pool.lazily(old for old, new in names.items() if new in pool.lazy)
