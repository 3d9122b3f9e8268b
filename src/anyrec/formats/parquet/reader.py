"""Reads rows of a Parquet file, and of those only the wanted columns' bytes."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyrec.errors import DataError, with_location
from anyrec.formats.container import Container
from anyrec.formats.parquet.footer import BATCH_BYTES, MAX_GROUP_BYTES, Footer, reading, rows_in
from anyrec.keys import offsets_of
from anyrec.schema import Array, Column, evenly_spaced
from anyrec.sources.columns import joined, picked
from anyrec.storage.file import File, Stream
from anyrec.threads import Pool

ROUND_BYTES = 64 << 20  # asked for at once
KEPT_BYTES = 64 << 20  # of the row groups that are kept for the next read, in all files together
MAX_KEPT = 256
SIZE_PROBES = 8

Convert = Callable[[Any], Column]
Group = dict[str, list[Any]]  # each column as Arrow's arrays


class _Kept(NamedTuple):
    wanted: tuple[list[int], list[str]]  # the group's number, and the columns' names
    group: Group
    size: int


_kept: dict[int, _Kept] = {}  # by the id of the file's container, the oldest first


class Parquet(Container):
    """A Parquet file's row groups."""

    format = "parquet"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with reading(file.name):
            self.footer = Footer(file, _Ranges(file, [], []))
            self.schema = self.footer.schema
            self._groups = self.footer.groups
            self.bounds = offsets_of([group.num_rows for group in self._groups])
            total = self.footer.metadata.num_rows or len(self)  # which some writers leave at 0
            if total != len(self) or (np.diff(self.bounds) < 0).any():
                raise ValueError("its row groups do not add up to its rows")
        self.checks_pages = True
        self._steps: dict[tuple[int, ...], int] = {}  # a batch's rows, by group and leaves
        weakref.finalize(self, _kept.pop, id(self), None)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def leaves(self, names: Sequence[str]) -> list[int]:
        """Return the stored columns of some of the table's."""
        return [leaf for name in names for leaf in self.footer.leaves[name]]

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
            number = max(probes, key=lambda number: self.footer.decoded_bytes(number, leaves, None))
            size = self.footer.decoded_bytes(number, leaves, _Ranges(self.file, [], []), quick=True)
            return size // int(self._groups[number].num_rows)
        return 0

    def take(self, rows: Array, converters: dict[str, Convert], pool: Pool) -> dict[str, Column]:
        """Read these rows of some columns, and convert each part from Arrow."""
        names = list(converters)
        order = np.argsort(rows, kind="stable")
        shares = _shares(rows[order], self.bounds)

        def read(numbers: list[int]) -> list[list[Column]]:
            parts = []
            for number, group in zip(numbers, self._read(numbers, names), strict=False):
                with reading(f"{self.file.name}: row group {number}"):
                    parts.append([self._rows(group[name], shares[number], name, converters[name]) for name in names])
            return parts

        parts = [part for found in pool.map(read, self._rounds(list(shares), pool)) for part in found]
        back = np.argsort(order)
        return {name: picked(joined([part[at] for part in parts]), back) for at, name in enumerate(names)}

    def _rows(self, arrays: list[Any], rows: Array, name: str, convert: Convert) -> Column:
        """Convert some rows of a group's column."""
        if len(arrays) > 1:
            shares = _shares(rows, offsets_of(list(map(len, arrays))))
            return joined([self._rows([arrays[at]], share, name, convert) for at, share in shares.items()])
        array = rows_of(arrays[0], rows)
        try:
            return convert(array)
        except DataError as error:
            raise with_location(error, f"{self.file.name}, column {name!r}") from None
        except (ValueError, OverflowError, KeyError) as error:  # such as a date past the year 9999
            raise DataError(
                f"{self.file.name}: the column {name!r} has a value that Python cannot hold ({error}); "
                "leave it out with fields="
            ) from error

    def damaged_groups(self) -> Iterator[str]:
        """Describe each row group that cannot be read."""
        for number in range(len(self._groups)):
            try:
                next(self._read([number], self.schema.names))
            except DataError as error:
                yield str(error)

    def _rounds(self, numbers: list[int], pool: Pool) -> list[list[int]]:
        largest = max(self._groups[number].total_byte_size for number in numbers)
        spans = pool.slices(len(numbers), max(1, ROUND_BYTES // max(1, largest)))
        return [numbers[span.start : span.stop] for span in spans]

    def _read(self, numbers: list[int], names: list[str]) -> Iterator[Group]:
        """Yield these row groups. Their bytes are asked for together, which matters on a server."""
        kept = _kept.get(id(self))
        if kept and kept.wanted == (numbers, names):
            self.file.read_many([0], [0])  # which fails if the file has changed
            yield kept.group
            return
        leaves = self.leaves(names)
        with reading(self.file.name):
            chunks = [chunk for number in numbers for chunk in self.footer.chunks(number, leaves)]
            places = sorted((_start_of(chunk), chunk.total_compressed_size) for chunk in chunks)
            stream = _Ranges(self.file, *zip(*places, strict=True))
            opened = pq.ParquetFile(
                stream, metadata=self.footer.metadata, pre_buffer=False, page_checksum_verification=self.checks_pages
            )
        for number in numbers:
            with reading(f"{self.file.name}: row group {number}"):
                step = self._steps.get((number, *leaves)) or self._batch_rows(number, leaves, stream)
                group = {name: self._arrays(opened, number, name, step) for name in names}
            if len(numbers) == 1:
                size = sum(array.get_total_buffer_size() for arrays in group.values() for array in arrays)
                _keep(id(self), _Kept((numbers, names), group, size))
            yield group

    def _arrays(self, opened: Any, number: int, name: str, step: int) -> list[Any]:
        """Read one column of a group. Given several of unequal length at once, pyarrow may crash."""
        batches = opened.reader.iter_batches(step, [number], self.footer.leaves[name], use_threads=False)
        arrays = [batch.column(0) for batch in batches]
        for array in arrays:
            array.validate(full=True)
        if sum(map(len, arrays)) != self._groups[number].num_rows:
            raise ValueError("it has another number of rows than it states")
        return arrays

    def _batch_rows(self, number: int, leaves: list[int], stream: Stream) -> int:
        """Return how many of a group's rows fit an array, or refuse a group that is too large."""
        size = self.footer.decoded_bytes(number, leaves, None)
        if size > MAX_GROUP_BYTES:
            size = self.footer.decoded_bytes(number, leaves, stream)
        if size > MAX_GROUP_BYTES:
            raise DataError(
                f"{self.file.name}: row group {number} decodes past the limit of {MAX_GROUP_BYTES >> 30} GiB; "
                "read fewer columns with fields=, or write the file with smaller row groups"
            )
        step = self._steps[number, *leaves] = rows_in(BATCH_BYTES, self._groups[number].num_rows, size)
        return step


def _keep(owner: int, group: _Kept) -> None:
    """Keep a file's row group, and drop the oldest of others. It takes no lock, which a fork could leave held."""
    if group.size > KEPT_BYTES:
        return
    _kept.pop(owner, None)
    _kept[owner] = group
    total = 0
    for other, kept in reversed(_kept.copy().items()):
        total += max(kept.size, KEPT_BYTES // MAX_KEPT)
        if total > KEPT_BYTES:
            _kept.pop(other, None)


def _shares(rows: Array, bounds: Array) -> dict[int, Array]:
    """Share sorted rows out among the parts with these bounds, and count them from each part's start."""
    owners = bounds.searchsorted(rows, "right") - 1
    parts, starts = np.unique(owners, return_index=True)
    return dict(zip(parts.tolist(), np.split(rows - bounds[owners], starts[1:]), strict=True))


def rows_of(array: Any, rows: Array) -> Any:
    """Return these rows of an array of any type."""
    if len(rows) == len(array) and (np.diff(rows) == 1).all():
        return array
    try:
        return array.take(_arrow_indices(rows))
    except pa.ArrowNotImplementedError:  # for the view types
        return pa.concat_arrays([array[:0], *(array.slice(row, 1) for row in rows.tolist())])


def _arrow_indices(rows: Array) -> Any:
    """`pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))])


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
