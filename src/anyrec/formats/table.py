"""What Parquet and Arrow files have in common: columns of Arrow's types, in groups of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from anyrec.errors import DataError, with_location
from anyrec.formats.dialect import Container
from anyrec.schema import Array, Column
from anyrec.threads import Pool

Convert = Callable[[Any], Column]

_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _CODES)}  # by the id of Arrow's type


class Table(Container, ABC):
    """An opened file of columns."""

    schema: Any  # Arrow's
    bounds: Array  # the first row of each group, and the end
    reads_groups = False  # whether one row costs its whole group

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @abstractmethod
    def take(self, rows: Array, converters: dict[str, Convert], pool: Pool) -> dict[str, Column]:
        """Read these rows of some columns, and convert them from Arrow."""

    def row_bytes(self) -> int:
        """Return the mean size of a row."""
        return self.file.size // max(1, len(self))

    def decoded_row_bytes(self, names: Sequence[str]) -> int:
        """Estimate these columns' size in a row, where decoding makes them larger."""
        return 0

    def converted(self, array: Any, name: str, convert: Convert) -> Column:
        """Convert some rows of a column, or raise an error that names it."""
        try:
            return convert(array)
        except DataError as error:
            raise with_location(error, f"{self.file.name}, column {name!r}") from None
        except (ValueError, OverflowError, KeyError) as error:  # such as a date past the year 9999
            raise DataError(
                f"{self.file.name}: the column {name!r} has a value that Python cannot hold ({error}); "
                "leave it out with fields="
            ) from error


def numbers_of(array: Any) -> Array:
    """Return a view of numbers or truth values without nulls. `to_numpy` would import pandas."""
    dtype = DTYPES[array.type.id]
    if dtype.kind == "b":
        array = array.cast(pa.uint8())
    if not len(array):  # which may have no buffer
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def rows_of(array: Any, rows: Array) -> Any:
    """Return these rows of an array of any type."""
    if len(rows) == 1:
        return array.slice(rows.item(), 1)
    if len(rows) == len(array) and (np.diff(rows) == 1).all():
        return array
    try:
        return array.take(_arrow_indices(rows))
    except pa.ArrowNotImplementedError:  # for the view types
        return pa.concat_arrays([array[:0], *(array.slice(row, 1) for row in rows.tolist())])


def _arrow_indices(rows: Array) -> Any:
    """`pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))])
