"""Joins several sources side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyrec.errors import DataError, UsageError
from anyrec.layouts.names import main_label, with_usual_roles
from anyrec.lazy import cached_property
from anyrec.schema import Array, Column, Columns
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.sources.views import with_roles
from anyrec.threads import Pool


class Side(NamedTuple):
    """One of the sources, with the name that the caller gave it."""

    name: str | None
    source: Source


class Zipped(View):
    """Sources side by side, whose samples are in one order already. Keys are the first side's."""

    def __init__(self, sides: Sequence[Side]) -> None:
        super().__init__(sides[0].source)
        self._sides = sides
        self._sources: list[Source] = []
        self._names: list[dict[str, str]] = []  # for each side, from its own field names to ours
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
            self._sources.append(source)
            self._names.append(names)
        self.info = replace(
            SourceInfo.of_all([source.info for source in self._sources]),
            keyed=self.inner.info.keyed,
            features={
                names[old]: feature
                for source, names in self._pairs()
                for old, feature in source.info.features.items()
                if old in names
            },
            find_classes=self._classes,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Zipped, (self._sides,)

    def _new_name(self, number: int, field: str) -> str:
        name, source = self._sides[number]
        if name is None and any(field in earlier.values() for earlier in self._names[:number]):
            return f"{field}_{number + 1}"
        if name is None:
            return field
        if list(source.schema) == [field]:
            return name
        return f"{name}_{field}"

    def _pairs(self) -> list[tuple[Source, dict[str, str]]]:
        return list(zip(self._sources, self._names, strict=True))

    def _classes(self) -> list[str] | None:
        """Return the class names of the side that gives the labels, or else those that all sides agree on."""
        for source, names in self._pairs():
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
        for source, names in self._pairs():
            wanted = [old for old, new in names.items() if new in fields]
            if wanted:
                columns |= {names[old]: column for old, column in source.fetch(positions, wanted, pool).items()}
        return {name: columns[name] for name in fields}

    def _fetch_all(self, positions: Array, pool: Pool) -> Columns:
        """Also fetch the fields that only some records have, and that the schema therefore lacks."""
        columns: Columns = {}
        for number, (source, names) in enumerate(self._pairs()):
            for old, column in source.fetch(positions, None, pool).items():
                new = names.get(old) or self._new_name(number, old)
                if new in columns or (old not in names and new in self.schema):
                    raise DataError(
                        f"two datasets give the field {new!r} for {self.location(positions[0])} or a sample read with "
                        "it; name them apart, as in zip(a=..., b=...)"
                    )
                columns[new] = column
        return columns

    def column(self, field: str, pool: Pool) -> Column:
        owners = {new: (source, old) for source, names in self._pairs() for old, new in names.items()}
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
            for source, names in self._pairs()
            for old, count in source.cost.samples_per_chunk.items()
        }
        costs = [source.cost for source in self._sources]
        return ReadCost(
            sum(cost.sample_bytes for cost in costs),
            samples_per_chunk,
            any(cost.remote for cost in costs),
            all(cost.holds_gil for cost in costs),
            sum(cost.order_bytes for cost in costs),
        )
