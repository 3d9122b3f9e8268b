"""Reads a Parquet file's footer, and tells from it how large a row group becomes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from anyrec.errors import FormatError, wrap_parse_errors
from anyrec.storage.file import File, Stream

MAX_GROUP_BYTES = 8 << 30
BUFFER_BYTES = 1 << 20
BATCH_BYTES = 1 << 30  # an array of Arrow's holds under 2 GiB of strings
MEASURED_ROWS = 64  # at a time, where they must be decoded for it
OFFSET_BYTES = 8


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report pyarrow's errors as damage, but for those at a sound file that it cannot read."""
    with wrap_parse_errors(what):
        try:
            yield
        except (OSError, NotImplementedError) as error:
            if type(error) is OSError and "decrypt" in str(error):
                raise FormatError(f"{what} is encrypted; decrypt it, or choose plain columns with fields=") from error
            if isinstance(error, NotImplementedError):
                raise FormatError(f"{what} needs what this pyarrow lacks ({error}); write the file anew") from error
            raise


class _Unread(Stream):
    """Stops pyarrow once it has checked the footer's entries, and asks for the first page."""

    def read(self, size: int = -1) -> NoReturn:
        raise BlockingIOError


class Footer:
    """The row groups, and their chunks. A chunk is one group's part of a leaf, of which a nested column has several."""

    def __init__(self, file: File, stream: Stream) -> None:
        opened = pq.ParquetFile(stream)
        self._file = file
        self.metadata = opened.metadata
        self.schema = opened.schema_arrow
        self.groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        self.leaves: dict[str, range] = {}
        self._widths: list[int] = []
        for field in self.schema:
            first = len(self._widths)
            self._widths += _leaf_widths(field.type)
            self.leaves[field.name] = range(first, len(self._widths))
        self._checked: set[tuple[int, ...]] = set()

    def chunks(self, number: int, leaves: Sequence[int]) -> list[Any]:
        """Return a group's entries. `column` aborts the process at one that is encrypted or bad, so they are tried."""
        if (number, *leaves) not in self._checked:
            opened = pq.ParquetFile(_Unread(self._file), metadata=self.metadata, pre_buffer=False, buffer_size=1)
            with suppress(BlockingIOError):
                opened.reader.read_row_group(number, column_indices=leaves, use_threads=False)
            self._checked.add((number, *leaves))
        return list(map(self.groups[number].column, leaves))

    def decoded_bytes(self, number: int, leaves: Sequence[int], stream: Stream | None, *, quick: bool = False) -> int:
        """Return a group's size once it is decoded, or without the file's stream the most that it can be.

        `quick` judges strings by the group's first rows.
        """
        size = 0
        for leaf, chunk in zip(leaves, self.chunks(number, leaves), strict=True):
            stored = chunk.total_uncompressed_size
            size += chunk.num_values * self._widths[leaf]
            if chunk.physical_type != "BYTE_ARRAY":
                continue
            if not any(name.endswith(("DICTIONARY", "DELTA_BYTE_ARRAY")) for name in chunk.encodings):
                size += stored
            elif stream is None:
                size += chunk.num_values * stored  # each value may repeat all that is stored
            else:
                size += self._measure(number, leaf, chunk, stream, quick=quick)
        return int(size)

    def _measure(self, number: int, leaf: int, chunk: Any, stream: Stream, *, quick: bool) -> int:
        """Add up the lengths of a chunk's strings, without making those that repeat."""
        rows: int = self.groups[number].num_rows
        step = rows_in(BUFFER_BYTES if quick else BATCH_BYTES, rows, chunk.total_uncompressed_size)
        options = {"read_dictionary": [leaf], "pre_buffer": False, "buffer_size": BUFFER_BYTES}
        if any(name.startswith("DELTA") for name in chunk.encodings):  # of which pyarrow makes no dictionary
            del options["read_dictionary"]
            step = min(step, MEASURED_ROWS)
        opened = pq.ParquetFile(stream, metadata=self.metadata, **options)
        size = 0
        for batch in opened.reader.iter_batches(step, [number], [leaf], use_threads=False):
            size += _string_bytes(batch.column(0))
            if quick:
                return size * rows // len(batch)
            if size > MAX_GROUP_BYTES:
                break
        return size


def rows_in(budget: int, rows: int, size: int) -> int:
    """Return how many rows fit a budget, if all of them have this size together."""
    return max(1, rows * budget // max(budget, size))


def _leaf_widths(kind: Any) -> list[int]:
    """Return the bytes that a value takes in each leaf, apart from its characters."""
    kind = getattr(kind, "storage_type", kind)
    if kind.num_fields:
        return [width for at in range(kind.num_fields) for width in _leaf_widths(kind.field(at).type)]
    with suppress(ValueError):
        return [max(1, kind.bit_width // 8)]
    return [OFFSET_BYTES]


def _string_bytes(array: Any) -> int:
    """Return the size of the one leaf of an array, with its repeats."""
    array = getattr(array, "storage", array)
    if pa.types.is_struct(array.type):
        return _string_bytes(array.field(0))
    if array.type.num_fields:
        return _string_bytes(array.values)
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return int(array.nbytes)
