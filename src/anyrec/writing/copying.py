"""Reads a source's samples in order to write them elsewhere: images stay encoded, and numbers keep their type."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from anyrec.errors import DataError
from anyrec.schema import Absent, Array, Field, Key, Kind
from anyrec.sources.base import Source, View
from anyrec.sources.scan import each_or_error, in_steps, windows
from anyrec.threads import SERIAL, Pool
from anyrec.writing.draft import KeyedSample, batch_size
from anyrec.writing.images import is_hugging_face


def stored_kinds(source: Source) -> dict[str, Kind]:
    """Return the kinds that a writer could not tell from a field's first value."""
    return {name: field.kind for name, field in source.schema.items() if field.kind == "object"}


def with_gaps_as_objects(source: Source) -> tuple[Source, list[str]]:
    """Return the fields that some samples lack too. Only a field of objects can store that, and images are none."""
    gaps = [name for name, field in source.schema.items() if field.optional and _has_gap(source, name)]
    objects = {name: Field("object") for name in gaps if source.schema[name].kind != "picture"}
    if objects:
        source = View(source)
        source.schema = source.inner.schema | objects
    return source, gaps


def _has_gap(source: Source, name: str) -> bool:
    for part in in_steps(range(len(source)), batch_size(source.cost.sample_bytes)):
        values = each_or_error(lambda some: list(source.fetch(some, [name], SERIAL)[name]), part)
        if any(value is Absent.FIELD for value in values):
            return True
    return False


def stored_window(source: Source, positions: Array, pool: Pool) -> list[KeyedSample]:
    """Return these samples as they are stored, with their keys if the source has any."""
    columns = source.fetch(positions, None, pool)
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.int64:
            columns[name] = column.tolist()
        elif isinstance(column, list) and dict in set(map(type, column)):
            _check_names_no_file(source, name, column)
    keys: Iterable[Key | None] = [None] * len(positions)
    if source.info.keyed:
        keys = map(source.key, positions.tolist())
    rows = zip(keys, *columns.values(), strict=True)
    return [KeyedSample(key, dict(zip(columns, values, strict=True))) for key, *values in rows]


def _check_names_no_file(source: Source, name: str, column: list[Any]) -> None:
    """Refuse a dict that names a file, which the writer would read. A dataset must not make it read local files."""
    if name not in stored_kinds(source) and any(map(is_hugging_face, column)):
        raise DataError(
            f"{source.info.name}: the field {name!r} holds a dict in only some samples; choose with --fields"
        )


def stored_batches(source: Source, start: int, index_keys: Iterator[int | None]) -> Iterator[list[KeyedSample]]:
    """Yield the samples of one file that anyrec wrote, with their numbers where it has an index."""
    size = batch_size(source.cost.sample_bytes)
    numbers = islice(index_keys, start, None)
    with Pool() as pool:
        for window in windows(source, start):
            items = [KeyedSample(key, sample, next(numbers)) for key, sample, _ in stored_window(source, window, pool)]
            yield from (items[at : at + size] for at in range(0, len(items), size))
