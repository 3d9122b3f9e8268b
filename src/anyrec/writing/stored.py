"""A source's samples for writing them elsewhere: pictures stay encoded, and numbers keep their type."""

from collections.abc import Iterator

import numpy as np

from anyrec.schema import Array, Kind
from anyrec.sources.base import Source
from anyrec.threads import Pool
from anyrec.writing.draft import Item, batch_size


def stored_kinds(source: Source) -> dict[str, Kind]:
    return {name: field.kind for name, field in source.schema.items() if field.kind == "object"}


def stored_window(source: Source, positions: Array, pool: Pool) -> list[Item]:
    columns = source.fetch(positions, None, pool)
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.int64:
            columns[name] = column.tolist()
    keys = map(source.key, positions.tolist()) if source.keyed else [None] * len(positions)
    rows = zip(keys, *columns.values(), strict=True)
    return [Item(key, dict(zip(columns, values, strict=True))) for key, *values in rows]


def stored_batches(source: Source, start: int) -> Iterator[list[Item]]:
    size = batch_size(source.sample_bytes())
    with Pool() as pool:
        for window in source.windows(start):
            items = stored_window(source, window, pool)
            yield from (items[at : at + size] for at in range(0, len(items), size))
