"""Several sources as one: end to end, or side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.errors import DataError
from anyrec.keys import bounds_of
from anyrec.schema import Absent, Array, Column, Columns, Field, Key
from anyrec.sources.base import Fields, Source, View, joined, picked
from anyrec.threads import Pool


class Joined(Source):
    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self._bounds = bounds_of([len(part) for part in parts])
        self.schema = _common_schema([part for part in parts if len(part)] or parts[:1])
        self.classes = _common_classes(parts)
        self.origins = [origin for part in parts for origin in part.origins]
        self.keyed = any(part.keyed for part in parts)
        self.styles, self.tuple_fields = parts[0].styles, parts[0].tuple_fields
        dropped = [name for part in parts for name in (*part.left_out, *part.schema) if name not in self.schema]
        self.left_out = list(dict.fromkeys(dropped))

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.parts,)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def _split(self, positions: Array) -> tuple[list[tuple[Source, Array]], Array]:
        """Each part's share of the positions, and the index that puts the shares back in order."""
        owners = self._bounds.searchsorted(positions, "right") - 1
        order = np.argsort(owners, kind="stable")
        used, starts = np.unique(owners[order], return_index=True)
        shares = np.split(positions[order] - self._bounds[owners[order]], starts[1:])
        return [(self.parts[owner], share) for owner, share in zip(used, shares, strict=True)], np.argsort(order)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        shares, order = self._split(positions)
        names = list(self.schema) if fields is None and self.left_out else fields
        found = [part.fetch(share, names, pool) for part, share in shares]
        if len(found) == 1:
            return found[0]
        return {
            name: _interleaved(
                [part.get(name, [Absent.FIELD] * len(share)) for part, (_, share) in zip(found, shares, strict=True)],
                order,
                pool,
            )
            for name in dict.fromkeys(name for part in found for name in part)
        }

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        samples = super().samples(positions, pool)
        return [tuple(map(sample.get, self.tuple_fields)) for sample in samples] if self.tuple_fields else samples

    def column(self, field: str, pool: Pool) -> Column:
        return joined([part.column(field, pool) for part in [p for p in self.parts if len(p)] or self.parts[:1]])

    def _locate(self, position: int) -> tuple[Source, int]:
        owner = int(self._bounds.searchsorted(position, "right")) - 1
        return self.parts[owner], int(position - self._bounds[owner])

    def key(self, position: int) -> Key:
        part, at = self._locate(position)
        return part.key(at) if self.keyed else position

    def find(self, key: Key) -> list[int]:
        if not self.keyed:
            return super().find(key)
        return [int(start) + at for part, start in zip(self.parts, self._bounds, strict=False) for at in part.find(key)]

    def where(self, position: int) -> str:
        part, at = self._locate(position)
        return part.where(at)

    def identity(self) -> object:
        return [part.identity() for part in self.parts]

    def sample_bytes(self) -> int:
        return max(part.sample_bytes() for part in self.parts)

    def crowded(self) -> dict[str, int]:
        return {name: count for part in self.parts for name, count in part.crowded().items()}

    def shares_reads(self) -> bool:
        return any(part.shares_reads() for part in self.parts)


class Zipped(View):
    """`sides` pairs each source with its fields' new names. Their samples are in one order already."""

    def __init__(self, sides: Sequence[tuple[Source, Mapping[str, str]]]) -> None:
        super().__init__(sides[0][0])
        self.sides, self.tuple_fields = sides, None
        self.schema = {new: source.schema[old] for source, names in sides for old, new in names.items()}
        self.origins = [origin for source, _ in sides for origin in source.origins]
        self.classes = next((source.classes for source, _ in sides if source.classes), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Zipped, (self.sides,)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        columns: Columns = {}
        for source, names in self.sides:
            if wanted := [old for old, new in names.items() if fields is None or new in fields]:
                columns |= {names[old]: column for old, column in source.fetch(positions, wanted, pool).items()}
        return {name: columns[name] for name in (self.schema if fields is None else fields)}

    def column(self, field: str, pool: Pool) -> Column:
        return next(
            source.column(old, pool) for source, names in self.sides for old, new in names.items() if new == field
        )

    def where(self, position: int) -> str:
        return " or ".join(source.where(position) for source, _ in self.sides)

    def identity(self) -> object:
        return [source.identity() for source, _ in self.sides]

    def sample_bytes(self) -> int:
        return sum(source.sample_bytes() for source, _ in self.sides)

    def shares_reads(self) -> bool:
        return any(source.shares_reads() for source, _ in self.sides)


def _interleaved(parts: Sequence[Column], order: Array, pool: Pool) -> Column:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({array.shape[1:] for array in arrays}) > 1:
        return picked(joined(parts), order)
    out = pool.empty((len(order), *arrays[0].shape[1:]), np.result_type(*arrays))
    for slots, array in zip(np.split(np.argsort(order), bounds_of(list(map(len, arrays)))[1:-1]), arrays, strict=True):
        out[slots] = array  # one copy, where joining and then reordering would make two
    return out


def _name(source: Source) -> str:
    return source.origins[0].files[0].name


def _common_schema(parts: Sequence[Source]) -> dict[str, Field]:
    first = parts[0]
    schema = {
        name: field
        for name, field in first.schema.items()
        if not field.optional or all(name in p.schema for p in parts)
    }
    for part in parts[1:]:
        if {name for name, field in part.schema.items() if not field.optional or name in schema} != schema.keys():
            raise DataError(
                f"{_name(first)} has the fields {list(first.schema)}, but {_name(part)} has {list(part.schema)}. "
                "Open them apart, or choose common fields with fields=[...]"
            )
        for name, field in schema.items():
            other = part.schema[name]
            if field.shape and other.shape and len(field.shape) != len(other.shape):
                raise DataError(
                    f"a sample of {name} has shape {field.shape} in {_name(first)}, but {other.shape} in "
                    f"{_name(part)}. "
                    "Count sample_axis from the front, as MATLAB drops a last axis of length 1"
                )
            dtype, shape = (field.dtype if field.dtype == other.dtype else None), field.shape
            common = replace(field, dtype=dtype, shape=shape if shape == other.shape else None)
            schema[name] = common if field.kind == other.kind else Field("object")
    return schema


def classes_agree(first: Sequence[str], second: Sequence[str]) -> bool:
    return all(one == other for one, other in zip(first, second, strict=False))


def _common_classes(parts: Sequence[Source]) -> list[str] | None:
    longest = max(parts, key=lambda part: len(part.classes or ()))
    for part in parts:
        if part.classes and longest.classes and not classes_agree(part.classes, longest.classes):
            label = next(at for at, name in enumerate(part.classes) if name != longest.classes[at])
            raise DataError(
                f"the datasets number their classes differently: {label} is {longest.classes[label]!r} in "
                f"{_name(longest)}, but {part.classes[label]!r} in {_name(part)}. Pack them with --classes-from"
            )
    return longest.classes
