"""Turns fetched columns into a batch or into samples."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyrec.imaging.decoder import ColumnDecoder, decoded_apart
from anyrec.imaging.seeded import SeededOp
from anyrec.imaging.stacking import stack
from anyrec.schema import Absent, Array, Column, Columns, Field
from anyrec.sources.columns import has_images
from anyrec.threads import Pool

if TYPE_CHECKING:
    from anyrec.sources.base import Fields, Source

_ABSENT = Absent.FIELD  # looking up an enum's member is slow


def read_batch(source: "Source", positions: Array, fields: "Fields", pool: Pool) -> Columns:
    """Fetch and decode these samples as a batch."""
    return decode_batch(source, source.fetch(positions, fields, pool), positions, pool)


def decode_batch(
    source: "Source", columns: Columns, positions: Array, pool: Pool, ops: Mapping[str, Sequence[SeededOp]] = {}
) -> Columns:
    """Make a batch of fetched columns. The fields with ops are made first, in the order of `ops`."""
    batch = {}
    for name in dict.fromkeys([*ops, *columns]):
        if name not in columns:
            continue
        column = columns[name]
        field = source.schema.get(name, Field("object"))
        if name in ops or has_images(column):
            decoder = ColumnDecoder(column, lambda at: source.location(positions[at]), ops.get(name, ()), name, field)
            # An image's type is its range, so 8 bits are not widened to stand beside 16.
            batch[name] = stack(decoder.run(pool), promote=False)
        else:
            batch[name] = stack(column, field.dtype, promote=field.kind != "picture")
    return {name: batch[name] for name in columns}


def to_samples(source: "Source", columns: Columns, positions: Array, pool: Pool) -> list[dict[str, Any]]:
    """Make a dict for each sample of the fetched columns."""
    samples: list[dict[str, Any]] = [{} for _ in range(len(positions))]
    for name, column in columns.items():
        if not isinstance(column, list):
            column = as_python_numbers(column)
        elif has_images(column):
            column = decoded_apart(column, lambda at: source.location(positions[at]), pool)
        for at, sample in enumerate(samples):
            value = column[at]
            if value is not _ABSENT:
                sample[name] = value
    return samples


def as_python_numbers(column: Column) -> Column:
    """Return a column of numbers as Python's. Narrower floats stay numpy's, whose type says how exact they are."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and (column.dtype.kind in "biu" or column.dtype == float):
        numbers: list[Any] = column.tolist()
        return numbers
    return column
