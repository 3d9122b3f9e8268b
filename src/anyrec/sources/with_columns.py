"""Adds columns from memory to a source, or puts them in place of its own."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.errors import UsageError
from anyrec.imaging.stacking import stack
from anyrec.layouts.names import main_label, role_by_name
from anyrec.schema import Array, Column, Columns, evenly_spaced, field_of
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.columns import picked
from anyrec.threads import Pool

PROBES = 32


class WithColumns(View):
    """A source with some fields from the caller. New labels lose the class names, which may not fit them."""

    def __init__(self, inner: Source, columns: Mapping[str, Any]) -> None:
        super().__init__(inner)
        if inner.info.tuple_fields is not None:
            raise UsageError("the samples are tuples; call with_columns() before as_tuple()")
        self._columns = {name: _own_column(name, values, len(inner)) for name, values in columns.items()}
        self.schema = dict(inner.schema)
        for name, column in self._columns.items():
            field = field_of([column[at] for at in evenly_spaced(len(column), PROBES)])
            if not isinstance(column, np.ndarray):
                field = replace(field, shape=None)
            self.schema[name] = field.with_role(inner.schema.get(name, field).role or role_by_name(name, field))
        self.info = replace(inner.info, manifest=None)
        if "label" in columns or main_label(inner.schema) in columns:
            self.info = replace(self.info, find_classes=lambda: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return WithColumns, (self.inner, self._columns)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            columns = self.inner.fetch(positions, None, pool)
            return columns | {name: self._take(name, positions) for name in self._columns}
        others = [name for name in fields if name not in self._columns]
        columns = self.inner.fetch(positions, others, pool) if others else {}
        return {name: self._take(name, positions) if name in self._columns else columns[name] for name in fields}

    def _take(self, name: str, positions: Array) -> Column:
        column = picked(self._columns[name], positions)
        if isinstance(column, list):
            return [copy.deepcopy(value) for value in column]
        return column

    def column(self, field: str, pool: Pool) -> Column:
        if field in self._columns:
            return self._take(field, np.arange(len(self)))
        return self.inner.column(field, pool)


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
