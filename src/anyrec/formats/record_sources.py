"""Sources over records, where a dialect says which records are samples and how to decode them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anyrec.errors import DataError, with_location
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.records import PROBES, Records
from anyrec.keys import Lookup
from anyrec.lazy import cached_property
from anyrec.schema import (
    Absent,
    Array,
    Column,
    Columns,
    DecodeOptions,
    Field,
    Key,
    Options,
    columns_of,
    evenly_spaced,
    field_of,
)
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.storage.file import File
from anyrec.storage.stretch import Stretch
from anyrec.threads import Pool

SAMPLE_OVERHEAD_BYTES = 256


OfRecords = TypeVar("OfRecords", bound="RecordsBase")


class RecordsBase(Source):
    """Samples that each have a record. `rows` holds it, or -1 if it is missing; None is all records in order."""

    info = SourceInfo(keyed=True)

    def __init__(self, records: Records, rows: Array | None) -> None:
        self.records = records
        self.rows = rows
        self._positions = None
        if rows is not None:
            self._positions = Lookup(lambda: rows)

    def __len__(self) -> int:
        if self.rows is None:
            return len(self.records)
        return len(self.rows)

    def rows_at(self, positions: Array) -> Array:
        """Return the rows of the records of the samples at these `positions`."""
        if self.rows is None:
            return positions
        return self.rows[positions]

    def rows_by_field(self) -> Mapping[str | None, Array | None]:
        """Return the rows of each field's records. None stands for all fields, or for all rows."""
        return {None: self.rows}

    def key(self, position: int) -> Key:
        row = position if self.rows is None else self.rows[position]
        if row < 0:
            return f"(missing sample {position})"
        return self.records.keys[row]

    def find(self, key: Key) -> list[int]:
        rows = self.records.keys.find(key)[-1:]
        if not rows or self._positions is None:
            return rows
        return self._positions.find(rows[0])[:1]

    def location(self, position: int) -> str:
        row = position if self.rows is None else self.rows[position]
        if row < 0:
            return f"{self.records.file.name}, sample {position}"
        return self.records.location(row)

    @cached_property
    def cost(self) -> ReadCost:
        return ReadCost(self.records.file.size // max(1, len(self)) + SAMPLE_OVERHEAD_BYTES)

    def _hinted(self, mode: str, sidecars: Sequence[File] = ()) -> SourceInfo:
        """Return the info of a source whose images come in `mode` by default, and that depends on further files."""
        hints = DialectHints(decoding=dict.fromkeys(self.schema, DecodeOptions(mode)), sidecars=sidecars)
        return replace(self.info, hints=hints)

    def decoded(self, rows: Array, decode: Callable[[bytes], Any]) -> list[Any]:
        """Read the records in these `rows`, and apply `decode` to each."""
        records = self.records.read(rows)
        if decode is bytes:
            return records
        return self.map_located(decode, records, rows)

    def map_located(self, function: Callable[[Any], Any], items: Iterable[Any], rows: Array) -> list[Any]:
        """Apply `function` to `items`, one for each of `rows`. A failure becomes an error that names the record."""
        values: list[Any] = []
        try:
            values.extend(map(function, items))
        except Exception as error:
            raise with_location(error, self.records.location(rows[len(values)])) from error
        return values


def with_info(source: OfRecords, **facts: Any) -> OfRecords:
    """Return the same samples, of which more is known. Unlike a view, it adds no step to a read."""
    described = copy.copy(source)
    described.info = replace(source.info, **facts)
    return described


class RecordSource(RecordsBase):
    """Samples that are one record each. A dialect's `open` may return one.

    The schema is taken from a few records from all over the file.

    Args:
        records: The opened file.
        decode: Turns a record's bytes into a dict of fields. Wrap an image file's bytes in `Picture` to have the
            loader decode them. Whatever it raises is reported as a `DataError` that names the record.
        rows: The rows of the records that are samples, in their order. By default, all.
        mode: The mode of its images, unless the caller of `open` names another.

    Example:
        >>> class Sizes(anyrec.Dialect):
        ...     name = "sizes"
        ...     def detect(self, records):
        ...         return None
        ...     def open(self, records, options):
        ...         return anyrec.RecordSource(records, lambda record: {"size": len(record)})
        >>> anyrec.open("captions.lmdb", dialect=Sizes())[0]
        {'size': 17}
    """

    def __init__(
        self,
        records: Records,
        decode: Callable[[bytes], Mapping[str, Any]],
        rows: Array | Sequence[int] | None = None,
        *,
        mode: str = "stored",
    ) -> None:
        if rows is not None:
            rows = np.asarray(rows, np.int64)
        super().__init__(records, rows)
        self._decode = decode
        self.schema = {}
        for name, column in columns_of(self._probes()).items():
            self.schema[name] = field_of([value for value in column if value is not Absent.FIELD])
        self.set_default_mode(mode)

    def set_default_mode(self, mode: str) -> None:
        """Have the images of all fields come in this `mode`, unless the caller of `open` names another."""
        self.info = self._hinted(mode, self.info.hints.sidecars)

    def add_sidecar(self, file: File) -> None:
        """Note a further `file` that the samples depend on."""
        hints = replace(self.info.hints, sidecars=[*self.info.hints.sidecars, file])
        self.info = replace(self.info, hints=hints)

    def _probes(self) -> list[Mapping[str, Any]]:
        """A few samples. One that is damaged or refused does not keep the others from opening."""
        samples = []
        for row in self.rows_at(evenly_spaced(len(self), PROBES)):
            with suppress(DataError):
                samples += self.decoded(np.array([row]), self._decode)
        return samples

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        return columns_of(self.decoded(self.rows_at(positions), self._decode), fields)


class Part(NamedTuple):
    """A field that has a record of its own in each sample."""

    field: Field
    rows: Array | None  # -1 where the record is missing
    decode: Callable[[bytes], Any]
    large_file: Callable[[int], File | None] | None = None  # gives a row's record if it pays to read only parts


class PartsSource(RecordsBase):
    """Samples with a record for each field, which is read only if it is asked for. The first part gives the keys."""

    def __init__(
        self, records: Records, parts: Mapping[str, Part], *, mode: str = "stored", sidecars: Sequence[File] = ()
    ) -> None:
        super().__init__(records, next(iter(parts.values())).rows)
        self._parts = parts
        self.schema = {name: part.field for name, part in parts.items()}
        self.info = self._hinted(mode, sidecars)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self._parts)
        columns: Columns = {}
        for name in fields:
            _, all_rows, decode, large_file = self._parts[name]
            rows = positions if all_rows is None else all_rows[positions]
            if -1 in rows.tolist():
                columns[name] = self._with_missing(name, positions, rows, decode)
            elif large_file and name in pool.lazy and not self.records.file.remote:
                columns[name] = self._stretches(rows, large_file)
            else:
                columns[name] = self.decoded(rows, decode)
        return columns

    def _stretches(self, rows: Array, large_file: Callable[[int], File | None]) -> Column:
        """Leave the large records unread, and read the others together."""
        files = list(map(large_file, rows.tolist()))
        small = iter(self.records.read(rows[[file is None for file in files]]))
        return [Stretch(file) if file else next(small) for file in files]

    def rows_by_field(self) -> Mapping[str | None, Array | None]:
        return {name: part.rows for name, part in self._parts.items()}

    def _with_missing(self, name: str, positions: Array, rows: Array, decode: Callable[[bytes], Any]) -> Column:
        """Return the column of a field that some of these samples have no record for."""
        where = self.location(positions[rows.argmin()])
        raise DataError(f"{where}: the record of its {name} is missing; run `anyrec verify`")


class Raw(Dialect):
    """Gives each record's bytes as the field `data`."""

    name = "raw"

    def detect(self, container: Records) -> Evidence:
        return Evidence(Strength.FALLBACK, "no convention was recognised")

    def open(self, container: Records, options: Options) -> Source:
        return PartsSource(container, {"data": Part(Field("bytes"), None, bytes)})
