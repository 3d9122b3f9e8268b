"""A source's samples for writing them elsewhere: pictures stay encoded, and numbers keep their type."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from anyrec.schema import Array, Key, Kind
from anyrec.sources.base import Source
from anyrec.threads import Pool


def stored_kinds(source: Source) -> dict[str, Kind]:
    return {name: field.kind for name, field in source.schema.items() if field.kind == "object"}


def stored_window(source: Source, positions: Array, pool: Pool) -> list[tuple[Key | None, dict[str, Any]]]:
    columns = source.fetch(positions, None, pool)
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.int64:
            columns[name] = column.tolist()
    keys = (source.key(position) if source.keyed else None for position in positions.tolist())
    return [
        (key, dict(zip(columns, values, strict=True))) for key, *values in zip(keys, *columns.values(), strict=True)
    ]


def stored_samples(source: Source, start: int) -> Iterator[tuple[Key | None, dict[str, Any]]]:
    with Pool() as pool:
        for window in source.windows(start):
            yield from stored_window(source, window, pool)
