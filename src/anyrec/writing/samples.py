"""Samples on their way to a writer: as columns, and one by one where each needs work of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError
from anyrec.schema import Column, Key


class KeyedSample(NamedTuple):
    """One sample."""

    key: Key | None
    sample: Mapping[str, Any]
    number: int | None = None  # its key in a RecordIO index


@dataclass(slots=True)
class Samples:
    """Samples that have the same fields."""

    columns: Mapping[str, Column]
    keys: Sequence[Key | None]
    numbers: Sequence[int | None]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> "Samples":
        columns = {name: column[part] for name, column in self.columns.items()}
        return Samples(columns, self.keys[part], self.numbers[part])


def one_by_one(parts: Iterable[Samples | DataError]) -> list[KeyedSample | DataError]:
    """Return each sample alone. An error stands for one sample."""
    items: list[KeyedSample | DataError] = []
    for part in parts:
        if isinstance(part, DataError):
            items.append(part)
            continue
        for key, number, *values in zip(part.keys, part.numbers, *map(with_ints, part.columns.values()), strict=True):
            items.append(KeyedSample(key, dict(zip(part.columns, values, strict=True)), number))
    return items


def gathered(items: Iterable[Any]) -> list[Samples | DataError]:
    """Undo `one_by_one`."""
    parts: list[Samples | DataError] = []
    for names, run in groupby(items, lambda item: isinstance(item, KeyedSample) and tuple(item.sample)):
        if names is False:
            parts += run
            continue
        keys, samples, numbers = zip(*run, strict=True)
        parts.append(Samples({name: [sample[name] for sample in samples] for name in names}, keys, numbers))
    return parts


def with_ints(column: Column) -> Column:
    """Return a column of int64 as Python's ints, and any other as it is."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.int64:
        return list(column.tolist())
    return column
