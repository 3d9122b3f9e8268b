"""Reads samples whose fields are whole datasets and attributes."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from anyrec.formats.array_source import WholeValues
from anyrec.formats.hdf5.reader import Hdf5
from anyrec.formats.shared.attributes import attribute_name
from anyrec.formats.variables import Variable
from anyrec.lazy import cached_property
from anyrec.schema import Absent, Array, Columns, Options, field_of, has_picture_fields
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import ReadCost
from anyrec.threads import Pool

PROBES = 8
MAX_PROBED_VALUES = 4


class PathSource(Source):
    """Samples whose parts lie at paths of their own. A subclass says which."""

    def __init__(self, root: Hdf5) -> None:
        self.root = root
        self._values: dict[str, WholeValues] = {}
        self._attributes: dict[str, tuple[str, str]] = {}  # the part that has it, and its name there

    @abstractmethod
    def path(self, part: str, position: int) -> str:
        """Return the path of a sample's field, or of its group for the part ""."""

    def check_may_lack(self, field: str, position: int) -> None:
        """Raise if it is a fault that a sample lacks this field."""

    def describe(self, probes: Iterable[tuple[int, Mapping[str, Variable]]], options: Options) -> None:
        """Set the schema by some samples' variables, and by their attributes."""
        variables: dict[str, list[Variable]] = {}
        attributes: dict[tuple[str, str], list[Any]] = {}
        present: list[set[str]] = []
        for position, own in probes:
            present.append(set(own))
            owners = {"": self.root.attrs_at(self.path("", position))} if self.path("", position) else {}
            for part, variable in own.items():
                _keep_few(variables.setdefault(part, []), variable)
                owners[part] = variable.attrs
            for part, attrs in owners.items():
                for name, value in attrs.items():
                    _keep_few(attributes.setdefault((part, name), []), value)
        self._values = {name: WholeValues(found, options.allow) for name, found in variables.items()}
        self.schema = {name: values.field for name, values in self._values.items()}
        for name in self.schema:
            self.schema[name] = replace(self.schema[name], optional=not all(name in own for own in present))
        for (part, name), found in attributes.items():
            is_only = len(variables) == 1 and ("", name) not in attributes
            field = attribute_name("" if is_only else part, name, variables)
            self._attributes[field] = part, name
            self.schema[field] = replace(field_of(found), shape=None, optional=True)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        places = positions.tolist()
        attrs: dict[str, list[Mapping[str, Any]]] = {}
        columns: Columns = {}
        for field in fields:
            if field in self._values:
                columns[field] = self._values[field].column(self, positions, self._stored(field, places))
                continue
            part, name = self._attributes[field]
            if part not in attrs:
                attrs[part] = [self.root.attrs_at(self.path(part, position)) for position in places]
            columns[field] = [found.get(name, Absent.FIELD) for found in attrs[part]]
        return columns

    def _stored(self, field: str, places: list[int]) -> list[Any]:
        values = self.root.values_at([self.path(field, position) for position in places])
        for position, value in zip(places, values, strict=True):
            if value is Absent.FIELD:
                self.check_may_lack(field, position)
        return values

    @cached_property
    def cost(self) -> ReadCost:
        size = 4 * sum(file.size for file in self.root.files) // max(1, len(self))
        return ReadCost(size, holds_gil=not has_picture_fields(self.schema))


def _keep_few(kept: list[Any], item: Any) -> None:
    if len(kept) < MAX_PROBED_VALUES:
        kept.append(item)
