"""Reads Fuel's table, which gives each split a range of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from anyrec.formats.variables import Picks, Variable, Variables
from anyrec.schema import Array
from anyrec.threads import Pool

_TABLE_COLUMNS = frozenset({"split", "source", "start", "stop"})


def split_table(container: Variables, leaves: Mapping[str, Variable]) -> dict[str, dict[str, Variable]]:
    """Return each split's rows of the variables, where the file has Fuel's table of splits.

    A split that is a list of scattered rows has no variables here.
    """
    table = container.attrs.get("split")
    if not isinstance(table, np.ndarray) or not _TABLE_COLUMNS.issubset(table.dtype.names or ()):
        return {}
    splits: dict[str, dict[str, Variable]] = {}
    for row in table.ravel():
        variables = splits.setdefault(_text(row["split"]), {})
        name = _text(row["source"])
        if name in leaves and 0 <= row["start"] < row["stop"] <= len(leaves[name]):
            variables[name] = _Rows(leaves[name], int(row["start"]), int(row["stop"]))
    return splits


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


class _Rows(Variable):
    """A range of a variable's first axis."""

    def __init__(self, whole: Variable, start: int, stop: int) -> None:
        self.file = whole.file
        self.name = f"{whole.name}[{start}:{stop}]"
        self.kind = whole.kind
        self.shape = (stop - start, *whole.shape[1:])
        self.matlab_class = whole.matlab_class
        self._whole = whole
        self._start = start

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._whole.dtype

    def _block(self, picks: Picks) -> Any:
        rows = np.arange(len(self))[picks[0]] + self._start
        return self._whole[rows][:, *picks[1:]]

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        if axis:
            return super().take(rows, axis, dtype, pool, reverse=reverse)
        return self._whole.take(rows + self._start, axis, dtype, pool, reverse=reverse)

    def samples_per_chunk(self, axis: int) -> int:
        return min(self._whole.samples_per_chunk(axis), self.shape[axis])
