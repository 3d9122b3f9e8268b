"""Reads a Parquet file's footer and rows, and of those only the wanted columns."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from anyrec.errors import DataError, FormatError, wrap_parse_errors
from anyrec.formats.table import Convert, Table, numbers_of, rows_of
from anyrec.keys import offsets_of
from anyrec.schema import Array, Column, evenly_spaced
from anyrec.sources.base import joined, picked
from anyrec.storage.file import File, Stream
from anyrec.storage.kept import ENTRY_BYTES, Held
from anyrec.threads import Pool

MAX_GROUP_BYTES = 8 << 30
BUFFER_BYTES = 1 << 20
BATCH_BYTES = 1 << 30  # an array of Arrow's holds under 2 GiB of strings
MEASURED_ROWS = 64  # at a time, where they must be decoded for it
OFFSET_BYTES = 8

ROUND_BYTES = 64 << 20  # asked for at once
SIZE_PROBES = 8
_NUMBERS = (pa.IntegerArray, pa.FloatingPointArray)

Group = dict[str, list[Any]]  # each column as Arrow's arrays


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


def _rows_in(budget: int, rows: int, size: int) -> int:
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


class Parquet(Table):
    """A Parquet file's row groups. A chunk is one group's part of a leaf, of which a nested column has several."""

    format = "parquet"
    reads_groups = True

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with reading(file.name):
            opened = pq.ParquetFile(_Ranges(file, [], []))
            self._metadata = opened.metadata
            self.schema = opened.schema_arrow
            self._groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
            self._leaves: dict[str, range] = {}
            self._widths: list[int] = []
            for field in self.schema:
                first = len(self._widths)
                self._widths += _leaf_widths(field.type)
                self._leaves[field.name] = range(first, len(self._widths))
            self.bounds = offsets_of([group.num_rows for group in self._groups])
            total = self._metadata.num_rows or len(self)  # which some writers leave at 0
            if total != len(self) or (np.diff(self.bounds) < 0).any():
                raise ValueError("its row groups do not add up to its rows")
        self.checks_pages = True
        self._checked: set[tuple[int, ...]] = set()
        self._steps: dict[tuple[int, ...], int] = {}  # a batch's rows, by group and leaves
        self._starts: list[int] = self.bounds.tolist()
        self._kept = Held()  # groups, by their number and their columns' names

    def leaves(self, names: Sequence[str]) -> list[int]:
        """Return the stored columns of some of the table's."""
        return [leaf for name in names for leaf in self._leaves[name]]

    def chunks(self, number: int, leaves: Sequence[int]) -> list[Any]:
        """Return a group's entries. `column` aborts the process at one that is encrypted or bad, so they are tried."""
        if (number, *leaves) not in self._checked:
            opened = pq.ParquetFile(_Unread(self.file), metadata=self._metadata, pre_buffer=False, buffer_size=1)
            with suppress(BlockingIOError):
                opened.reader.read_row_group(number, column_indices=leaves, use_threads=False)
            self._checked.add((number, *leaves))
        return list(map(self._groups[number].column, leaves))

    def _decoded_bytes(self, number: int, leaves: Sequence[int], stream: Stream | None, *, quick: bool = False) -> int:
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
        rows: int = self._groups[number].num_rows
        step = _rows_in(BUFFER_BYTES if quick else BATCH_BYTES, rows, chunk.total_uncompressed_size)
        options = {"read_dictionary": [leaf], "pre_buffer": False, "buffer_size": BUFFER_BYTES}
        if any(name.startswith("DELTA") for name in chunk.encodings):  # of which pyarrow makes no dictionary
            del options["read_dictionary"]
            step = min(step, MEASURED_ROWS)
        opened = pq.ParquetFile(stream, metadata=self._metadata, **options)
        size = 0
        for batch in opened.reader.iter_batches(step, [number], [leaf], use_threads=False):
            size += _string_bytes(batch.column(0))
            if quick:
                return size * rows // len(batch)
            if size > MAX_GROUP_BYTES:
                break
        return size

    def row_bytes(self) -> int:
        """Return the mean size of a row once it is inflated."""
        return int(sum(group.total_byte_size for group in self._groups)) // max(1, len(self))

    def decoded_row_bytes(self, names: Sequence[str]) -> int:
        """Estimate these columns' decoded size in a row, by the one of a few groups that may be largest."""
        filled = np.flatnonzero(np.diff(self.bounds))
        leaves = self.leaves(names)
        if not len(filled) or not leaves:
            return 0
        with suppress(DataError), reading(self.file.name):  # damage is reported where the rows are read
            probes = filled[evenly_spaced(len(filled), SIZE_PROBES)].tolist()
            number = max(probes, key=lambda number: self._decoded_bytes(number, leaves, None))
            size = self._decoded_bytes(number, leaves, _Ranges(self.file, [], []), quick=True)
            return size // int(self._groups[number].num_rows)
        return 0

    def take(self, rows: Array, converters: dict[str, Convert], pool: Pool) -> dict[str, Column]:
        """Read these rows of some columns, and convert each part from Arrow."""
        names = tuple(converters)
        if self._kept:
            self.file.read_many([0], [0])  # which fails if the file has changed
        if len(rows) == 1:  # one sample's read, without the bookkeeping of many
            number = bisect_right(self._starts, rows.item()) - 1
            if group := self._kept.get((number, names)):
                return self._columns(group, number, rows - self._starts[number], converters)
        order = rows.argsort(kind="stable")
        shares = _shares(rows[order], self.bounds)

        def share_of(number: int, group: Group) -> dict[str, Column]:
            count = self._starts[number + 1] - self._starts[number]
            if shares[number][-2:].tolist() == [count - 2, count - 1]:  # a pass in order, which is done with the group
                self._kept.pop((number, names), None)
            elif pool.may_keep and (number, names) not in self._kept:
                size = sum(ENTRY_BYTES + array.get_total_buffer_size() for array in chain(*group.values()))
                self._kept.keep((number, names), group, size)
            return self._columns(group, number, shares[number], converters)

        def read(numbers: list[int]) -> list[dict[str, Column]]:
            return list(map(share_of, numbers, self._read(numbers, names)))

        kept = {number: self._kept.get((number, names)) for number in shares}
        parts = {number: share_of(number, group) for number, group in kept.items() if group}
        missing = [number for number in shares if number not in parts]
        parts.update(zip(missing, chain(*pool.map(read, self._rounds(missing, pool))), strict=True))
        back = order.argsort()
        return {name: picked(joined([parts[number][name] for number in shares]), back) for name in names}

    def _columns(self, group: Group, number: int, rows: Array, converters: dict[str, Convert]) -> dict[str, Column]:
        """Convert some rows of a group."""
        try:
            return {name: self._rows(group[name], rows, name, convert) for name, convert in converters.items()}
        except Exception:
            with reading(f"{self.file.name}: row group {number}"):  # not around the work, which it would slow
                raise

    def _rows(self, arrays: list[Any], rows: Array, name: str, convert: Convert) -> Column:
        """Convert some sorted rows of a group's column."""
        first, *others = arrays
        if others and rows[0] >= len(first):
            return self._rows(others, rows - len(first), name, convert)
        if others and rows[-1] >= len(first):
            halves = np.split(rows, [rows.searchsorted(len(first))])
            return joined([self._rows(arrays, half, name, convert) for half in halves])
        if isinstance(first, _NUMBERS) and not first.null_count:  # numpy picks them sooner than Arrow
            return picked(numbers_of(first), rows)
        return self.converted(rows_of(first, rows), name, convert)

    def damaged_groups(self) -> Iterator[str]:
        """Describe each row group that cannot be read."""
        for number in range(len(self._groups)):
            try:
                next(self._read([number], self.schema.names))
            except DataError as error:
                yield str(error)

    def _rounds(self, numbers: list[int], pool: Pool) -> list[list[int]]:
        largest = max((self._groups[number].total_byte_size for number in numbers), default=0)
        spans = pool.slices(len(numbers), max(1, ROUND_BYTES // max(1, largest)))
        return [numbers[span.start : span.stop] for span in spans]

    def _read(self, numbers: list[int], names: Sequence[str]) -> Iterator[Group]:
        """Yield these row groups. Their bytes are asked for together, which matters on a server."""
        leaves = self.leaves(names)
        with reading(self.file.name):
            chunks = [chunk for number in numbers for chunk in self.chunks(number, leaves)]
            places = sorted((_start_of(chunk), chunk.total_compressed_size) for chunk in chunks)
            stream = _Ranges(self.file, *zip(*places, strict=True))
            opened = pq.ParquetFile(
                stream, metadata=self._metadata, pre_buffer=False, page_checksum_verification=self.checks_pages
            )
        for number in numbers:
            with reading(f"{self.file.name}: row group {number}"):
                step = self._steps.get((number, *leaves)) or self._batch_rows(number, leaves, stream)
                group = {name: self._arrays(opened, number, name, step) for name in names}
            yield group

    def _arrays(self, opened: Any, number: int, name: str, step: int) -> list[Any]:
        """Read one column of a group. Given several of unequal length at once, pyarrow may crash."""
        batches = opened.reader.iter_batches(step, [number], self._leaves[name], use_threads=False)
        arrays = [batch.column(0) for batch in batches]
        for array in arrays:
            array.validate(full=True)
        if sum(map(len, arrays)) != self._groups[number].num_rows:
            raise ValueError("it has another number of rows than it states")
        return arrays

    def _batch_rows(self, number: int, leaves: list[int], stream: Stream) -> int:
        """Return how many of a group's rows fit an array, or refuse a group that is too large."""
        size = self._decoded_bytes(number, leaves, None)
        if size > MAX_GROUP_BYTES:
            size = self._decoded_bytes(number, leaves, stream)
        if size > MAX_GROUP_BYTES:
            raise DataError(
                f"{self.file.name}: row group {number} decodes past the limit of {MAX_GROUP_BYTES >> 30} GiB; "
                "read fewer columns with fields=, or write the file with smaller row groups"
            )
        step = self._steps[number, *leaves] = _rows_in(BATCH_BYTES, self._groups[number].num_rows, size)
        return step


def _shares(rows: Array, bounds: Array) -> dict[int, Array]:
    """Share sorted rows out among the parts with these bounds, and count them from each part's start."""
    owners = bounds.searchsorted(rows, "right") - 1
    within = rows - bounds[owners]
    ends = ((owners[1:] != owners[:-1]).nonzero()[0] + 1).tolist()
    return {owners.item(start): within[start:end] for start, end in pairwise([0, *ends, len(rows)])}


def _start_of(chunk: Any) -> int:
    if chunk.has_dictionary_page and chunk.dictionary_page_offset:
        return int(min(chunk.dictionary_page_offset, chunk.data_page_offset))
    return int(chunk.data_page_offset)


class _Ranges(Stream):
    """A file of which some ranges are read at once, ahead of pyarrow's requests for them."""

    def __init__(self, file: File, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if min((*offsets, *sizes), default=0) < 0:
            raise ValueError("a column lies outside the file")
        super().__init__(file)
        self._offsets = offsets
        self._parts = file.read_many(offsets, sizes) if offsets else []

    def read(self, size: int = -1) -> bytes:
        at = bisect_right(self._offsets, self._position) - 1
        if at >= 0 and 0 <= size <= self._offsets[at] + len(self._parts[at]) - self._position:
            start = self._position - self._offsets[at]
            data = self._parts[at][start : start + size]
        else:
            data = self._file.peek(self._position, size)
        self._position += len(data)
        return data
