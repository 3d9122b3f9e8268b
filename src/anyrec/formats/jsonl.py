"""JSON Lines, which are read by an index of their lines."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.codecs.limits import MAX_INFLATED
from anyrec.codecs.values import from_json
from anyrec.errors import DataError, FormatError
from anyrec.formats.base import Format
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.record_sources import Raw, RecordSource, with_info
from anyrec.formats.records import Records
from anyrec.layouts.names import is_json_lines
from anyrec.schema import Absent, Array, Options, columns_of, field_of
from anyrec.sources.base import Source, in_steps, window_size
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.inflated import inflated
from anyrec.storage.naming import Naming

STEP = 4 << 20
MAX_LINE = MAX_INFLATED
MAX_KINDS = 1000
PROBED_BYTES = 1 << 20
_IS_FILLED = bytes(byte not in b" \t\r\n" for byte in range(256))
_TWO_OBJECTS = re.compile(rb"\}\r?\n\{")  # which no single JSON document has


class JsonLines(Records):
    """The lines that are not blank. Only a line feed ends one."""

    format = "jsonl"

    def __init__(self, file: File) -> None:
        super().__init__(inflated(file))
        self._lines = CacheEntry("lines", [file]).arrays(self._index)["lines"]

    def _index(self) -> dict[str, Array]:
        """Return the offset, size and number of each line."""
        start = self.file.peek(0, len(codecs.BOM_UTF8))
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FormatError(f"{self.file.name} is in UTF-16, but JSON Lines are in UTF-8; save it as that")
        offset = len(start) * (start == codecs.BOM_UTF8)
        number = 1
        parts = [np.empty((0, 3), np.int64)]
        with self.file.stream() as stream:
            stream.seek(offset)
            while data := stream.read(STEP) + stream.readline(MAX_LINE):
                starts = np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1)
                sizes = np.diff(starts, append=len(data))
                if sizes[-1] >= MAX_LINE:
                    where = f"{self.file.name}, line {number + len(starts) - 1}"
                    raise DataError(f"{where} is past the limit of {MAX_LINE >> 20} MiB; give each sample its own line")
                is_filled = np.logical_or.reduceat(np.frombuffer(data.translate(_IS_FILLED), bool), starts)
                parts.append(np.stack([offset + starts, sizes, number + np.arange(len(starts))], axis=1)[is_filled])
                offset += len(data)
                number += len(starts)
        return {"lines": np.concatenate(parts)}

    def __len__(self) -> int:
        return len(self._lines)

    def read(self, rows: Array) -> list[bytes]:
        offsets, sizes, _ = self._lines[rows].T.tolist()
        return self.file.read_many(offsets, sizes)

    def location(self, row: int) -> str:
        return f"{self.file.name}, line {self._lines[row, 2]}"


def _sample(line: bytes) -> dict[str, Any]:
    value = from_json(line)
    if isinstance(value, dict):
        return value
    return {"value": value}


def _survey(lines: JsonLines) -> Array:
    """Return rows that together show each key with each of its types, and its absence. Probes would miss some."""
    rows: list[int] = []
    seen: set[tuple[str, type]] = set()
    common: set[str] = set()
    step = window_size(lines.file.size // max(1, len(lines)), STEP)
    for part in in_steps(range(len(lines)), step):
        for row, line in zip(part.tolist(), lines.read(part), strict=True):
            try:
                sample = _sample(line)
            except DataError:  # it fails when it is read
                continue
            kinds = set(zip(sample, map(type, sample.values()), strict=True))
            if rows and kinds <= seen and common <= sample.keys():
                continue
            common = set(sample).intersection(common if rows else sample)
            seen |= kinds
            rows.append(row)
            if len(rows) > MAX_KINDS:
                raise FormatError(f"{lines.location(row)}: the keys differ from line to line; pass dialect='raw'")
    return np.array(rows, np.int64)


class Lines(Dialect):
    """Takes each line for a sample, and its object's entries for the fields."""

    name = "lines"

    def detect(self, container: JsonLines) -> Evidence:
        return Evidence(Strength.FITS, "each line is a sample")

    def open(self, container: JsonLines, options: Options) -> Source:
        source = RecordSource(container, _sample)
        rows = container.remember("keys", lambda: _survey(container))
        if len(source) and not len(rows):
            source.decoded(np.array([0]), _sample)  # which says why no line can be read
        for name, column in columns_of(source.decoded(rows, _sample)).items():
            values = [value for value in column if value is not Absent.FIELD]
            source.schema[name] = replace(field_of(values), optional=len(values) < len(column))
        source.cost = replace(source.cost, holds_gil=True)
        return with_info(source, keyed=False)


class JsonLinesFormat(Format[JsonLines]):
    """Text with a JSON value in each line. In a folder, such a file mostly describes the others."""

    name = JsonLines.format
    naming = Naming()

    def has_signature(self, start: bytes) -> bool:
        return False

    def may_be(self, file: File, start: bytes) -> bool:
        if file.name.lower().endswith(".json"):
            return bool(_TWO_OBJECTS.search(file.peek(0, PROBED_BYTES)))
        return bool(start) and is_json_lines(file.name) and not start.startswith(b"version https://git-lfs")

    def open(self, file: File) -> JsonLines:
        return JsonLines(file)

    def dialects(self) -> Sequence[Dialect]:
        return [Lines(), Raw()]
