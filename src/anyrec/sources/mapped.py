"""Passes a source's samples through the user's function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.imaging.user_functions import UserFunction
from anyrec.layouts.names import main_label, role_by_name
from anyrec.lazy import cached_property
from anyrec.schema import Array, Columns, Field, columns_of, evenly_spaced, field_of
from anyrec.sources.base import Fields, Source, View, as_dict
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.threads import SERIAL, Pool

SCHEMA_PROBES = 32  # the first that is not damaged gives the schema
LABEL_PROBES = 256


class Probe(NamedTuple):
    """One call of the function."""

    given: Mapping[str, Any]
    result: Any


class Mapped(View):
    """A view whose samples have passed through a function.

    In a batch, a tuple's items are the fields "0", "1", ..., and any other value that is no dict is "value".
    A value has the role of the field that it comes from. Class names stay where calls leave the labels as they are.
    """

    def __init__(self, inner: Source, function: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self.function = function
        self._call = UserFunction(function)
        maps = [*inner.info.maps, self._call]
        self.info = replace(
            inner.info, maps=maps, find_classes=lambda: self._classes, find_tuple_fields=self._tuple_fields
        )

    def parts(self) -> tuple[Any, ...]:
        return (self.inner, self.function)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return self._applied(self.inner.samples(positions, pool), pool)

    def _applied(self, samples: list[Any], pool: Pool) -> list[Any]:
        parts = pool.map(lambda span: [self._call(samples[at]) for at in span], pool.slices(len(samples)))
        return [sample for part in parts for sample in part]

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        return columns_of([as_dict(sample) for sample in self.samples(positions, pool)], fields)

    def before_maps(self) -> Source:
        stored = self.inner.before_maps()
        return self if stored.info.is_mapped else stored

    def samples_from(self, columns: Columns, positions: Array, pool: Pool) -> list[Any]:
        return self._applied(self.inner.samples_from(columns, positions, pool), pool)

    @cached_property
    def cost(self) -> ReadCost:
        return replace(self.inner.cost, remote=False)  # decoded images would burst a window sized for their files

    def _probes(self, positions: Array) -> Iterator[Probe]:
        """Call the function on those of these samples that are not damaged."""
        for position in positions:
            try:
                (sample,) = self.inner.samples(np.array([position]), SERIAL)
            except DataError:
                continue
            tuple_fields = self.inner.info.tuple_fields
            if tuple_fields is None:
                given = dict(as_dict(sample))  # a copy, as the function may change its argument
            else:
                given = dict(zip(tuple_fields, sample, strict=True))
            yield Probe(given, self.function(sample))

    @cached_property
    def _first(self) -> Probe:
        if not len(self):
            return Probe({}, {})
        for probe in self._probes(evenly_spaced(len(self), SCHEMA_PROBES)):
            return probe
        return Probe({}, self.samples(np.array([0]), SERIAL)[0])  # which raises the first sample's own error

    def _tuple_fields(self) -> tuple[str, ...] | None:
        if isinstance(self._first.result, tuple):
            return tuple(self.schema)
        return None

    @cached_property
    def schema(self) -> dict[str, Field]:  # type: ignore[override]
        schema = {}
        for name, value in as_dict(self._first.result).items():
            field = field_of([value])
            origin = self._origin(name, value)
            old = self.inner.schema.get(origin, field)
            classes = None
            if old.classes and self._carries({name}, origin, evenly_spaced(len(self), SCHEMA_PROBES), len(old.classes)):
                classes = old.classes
            schema[name] = Field(field.kind, field.dtype, classes=classes, role=old.role or role_by_name(name, field))
        return schema

    def _origin(self, name: str, value: Any) -> str:
        """Name the field that a value of the result comes from: by its memory, else its place, name or content."""
        given, result = self._first
        for old, array in given.items():
            are_alike = isinstance(value, np.ndarray) and isinstance(array, np.ndarray) and value.ndim == array.ndim
            if are_alike and np.may_share_memory(value, array):
                return old
        if self.inner.info.tuple_fields and isinstance(result, tuple) and len(result) == len(given):
            return list(given)[int(name)]
        equals = [old for old in given if name not in given and np.array_equal(_as_array(value), _as_array(given[old]))]
        return equals[0] if len(equals) == 1 else name

    def _carries(self, names: set[str], old: str, positions: Array, num_classes: int) -> bool:
        """Tell whether one of these fields has the labels of `old` in all these samples."""
        for given, result in self._probes(positions):
            values = as_dict(result)
            names = {name for name in names if _is_label(_as_array(values.get(name)), given.get(old), num_classes)}
            if not names:
                return False
        return True

    @cached_property
    def _classes(self) -> list[str] | None:
        """The class names, unless the function changes the labels that they go by."""
        classes = self.inner.info.classes
        if not classes:
            return None
        label_field = _label_field(self.inner)
        if label_field is None:
            return classes
        carriers = set(self.schema)
        if "label" in carriers:
            carriers = {"label"}
        if self._carries(carriers, label_field, self._class_examples(label_field), len(classes)):
            return classes
        return None

    def _class_examples(self, label_field: str) -> Array:
        """Choose a sample of each class, from the first class to the last, where finding them is cheap."""
        if self.inner.info.is_mapped:
            return evenly_spaced(len(self), LABEL_PROBES)
        try:
            firsts = np.unique(self.inner.column(label_field, SERIAL), return_index=True)[1]
        except DataError:
            return evenly_spaced(len(self), LABEL_PROBES)
        return firsts[evenly_spaced(len(firsts), LABEL_PROBES)]


class Numbered(Source):
    """The positions of a sequence, as samples for its `__getitem__` to map."""

    def __init__(self, sequence: Any) -> None:
        self._kind = type(sequence).__qualname__
        if isinstance(sequence, str | Mapping) or not (
            hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
        ):
            raise UsageError(f"from_sequence takes samples by position, as in a list, not a {self._kind}")
        self._count = len(sequence)
        self.schema = {"value": Field("number", "int64")}
        classes = getattr(sequence, "classes", None)
        if isinstance(classes, list | tuple):
            self.info = SourceInfo(find_classes=list(map(str, classes)).copy)

    def __len__(self) -> int:
        return self._count

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        return {"value": positions}

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return list(positions.tolist())

    def samples_from(self, columns: Columns, positions: Array, pool: Pool) -> list[Any]:
        return self.samples(positions, pool)

    def identity(self) -> object:
        return self._kind, self._count


def _label_field(source: Source) -> str | None:
    """Name the field that the class names go by. An earlier function may have renamed it, or put it in a tuple."""
    numbers = [name for name, field in source.schema.items() if field.kind == "number"]
    if main_label(source.schema) in numbers:
        return main_label(source.schema)
    if source.info.is_mapped and numbers:
        return numbers[-1]
    return None


def _is_label(value: Array, label: Any, num_classes: int) -> bool:
    """Tell whether a value is this label, as it is or one-hot."""
    if not np.isscalar(label):
        return np.array_equal(value, _as_array(label))
    if value.size == 1:
        return bool(value.item() == label)
    return value.shape == (num_classes,) and bool(value.argmax() == label)


def _as_array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # ragged lists, and tensors that numpy may not read
        return np.empty(0)
