"""Writes Parquet files as the Hugging Face Hub has them.

A Parquet file does not survive a crash, so values are spooled, which resumes, and copied at the end.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyrec.codecs import field_values
from anyrec.codecs.recordings import DECODERS
from anyrec.errors import DataError, UsageError
from anyrec.formats.columns import HUB_METADATA, KEY_COLUMN, OWN_METADATA, OWN_ROLES, is_file_struct
from anyrec.keys import ByteKeys, offsets_of, printable
from anyrec.layouts.names import main_label, with_usual_roles
from anyrec.metadata import FieldMeta, Manifest, load_block
from anyrec.roles import spelled
from anyrec.schema import Array, Kind
from anyrec.sources.options import leaves
from anyrec.storage.local import LocalFile
from anyrec.writing.journal import Journal
from anyrec.writing.sink import EncodedBatch, Places, SidecarSink, Store, places_from, read_arrays

GROUP_BYTES = 1 << 20  # small enough for reading one sample
MAX_GROUPS = 8192  # each takes room in the footer, which every reader parses
LARGEST_VALUE = 1 << 30
_NUMBER_TYPES = re.compile(r"bool|u?int\d+|float(16|32|64)")
_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


class ParquetSink(SidecarSink):
    """Writes a column for each field. Numbers and objects are copies for other tools of what the sidecar has."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._spool = journal.open_file(work / "spool")

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        if KEY_COLUMN in kinds or not all(map(_is_utf8, kinds)):
            raise UsageError(f"Parquet's columns are named in UTF-8, and {KEY_COLUMN} holds the keys; rename the field")
        return [name for name, kind in kinds.items() if kind not in ("number", "object")]

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        for name, column in batch.columns.items():
            if max(map(len, column.data), default=0) > LARGEST_VALUE:
                raise DataError(f"the field {name!r} has a value of over 1 GiB, which is too much for Parquet")
            if name in inline and isinstance(column.values[0], str) and not all(map(_is_utf8, column.values)):
                raise DataError(f"the text in {name!r} has a lone surrogate, which Parquet's strings cannot hold")

        def store() -> dict[str, Places]:
            columns = {name: batch.columns[name].data for name in inline}
            return {
                name: places_from(self._spool.append(*data), list(map(len, data))) for name, data in columns.items()
            }

        return store

    def finish(self, manifest: Manifest) -> None:
        sidecar_path = self.sidecar.path
        self.journal.flush()
        spooled = _Spooled(manifest, LocalFile(self._spool.path), LocalFile(sidecar_path))
        schema = spooled.schema()
        compression = {name: "snappy" for name, field in manifest.schema.items() if field.kind != "picture"}
        options = {"compression": compression or None, "use_dictionary": False, "write_statistics": False}
        # Through a Python file, a full disk is an ordinary OSError.
        with (
            self.path.open("wb") as stream,
            pq.ParquetWriter(stream, schema, write_page_checksum=True, **options) as out,
        ):
            for table in spooled.row_groups(schema):
                out.write_table(table)
        super().finish(replace(manifest, data_bytes=self.path.stat().st_size))


class _Spooled:
    """The samples that a draft holds, as Arrow's tables."""

    def __init__(self, manifest: Manifest, spool: LocalFile, sidecar: LocalFile) -> None:
        self._manifest = manifest
        self._spool = spool
        self._sidecar = sidecar
        total = sum(field.bytes for field in manifest.fields) + 8 * manifest.count
        self._step = max(1, manifest.count * max(GROUP_BYTES, total // MAX_GROUPS) // total)

    def _parts(self) -> Iterator[tuple[dict[str, Array], slice]]:
        for _, offset, size, checksum in self._manifest.blocks:
            table = load_block(self._sidecar.read(offset, size), checksum)
            for start in range(0, len(table["sound"]), self._step):
                yield table, slice(start, start + self._step)

    def _stored(self, number: int, table: Mapping[str, Array], rows: slice) -> list[bytes]:
        file = self._spool if self._manifest.fields[number].held else self._sidecar
        return file.read_many(table[f"offset{number}"][rows].tolist(), table[f"size{number}"][rows].tolist())

    def schema(self) -> Any:
        manifest = self._manifest
        types = {field.name: self._type(number, field) for number, field in enumerate(manifest.fields)}
        if manifest.keyed:
            types[KEY_COLUMN] = pa.int64() if manifest.keys == "int" else pa.string()
        pictures = [field for field in manifest.fields if field.kind == "picture"]
        settings = {field.name: {"mode": field.mode, "exif": field.exif} for field in pictures}
        features: dict[str, Any] = {name: {"_type": "Image"} for name in settings}
        for field in manifest.fields:
            if field.kind == "bytes" and field.role in DECODERS:
                types[field.name] = _FILE
                features[field.name] = {"_type": str(field.role).title()}
        for name, feature in (manifest.features or {}).items():
            if types.get(name, pa.binary()) == pa.binary() or (name in settings and not any(leaves(feature, "Image"))):
                continue
            features[name] = feature
            types[name] = _with_paths(types[name])
        schema = with_usual_roles(manifest.schema)
        label = main_label(schema) or ""
        if manifest.classes and types.get(label) == pa.int64():
            features[label] = {"names": manifest.classes, "_type": "ClassLabel"}
        stated = {HUB_METADATA: json.dumps({"info": {"features": features}}), OWN_METADATA: json.dumps(settings)}
        stated[OWN_ROLES] = json.dumps({name: spelled(field.role) for name, field in schema.items() if field.role})
        return pa.schema(types, stated)

    def _type(self, number: int, field: FieldMeta) -> Any:
        """Return a column's type. What Arrow cannot hold is binary, in anyrec's own encoding."""
        if field.kind in ("picture", "text"):
            return _FILE if field.kind == "picture" else pa.string()
        if field.kind == "object":
            return self._type_of_objects(number)
        if field.kind == "bytes" or not _NUMBER_TYPES.fullmatch(field.dtype or ""):
            return pa.binary()
        kind = pa.from_numpy_dtype(np.dtype(field.dtype))
        if field.kind == "number":
            return kind
        if field.shape and all(field.shape):
            for side in reversed(field.shape):
                kind = pa.list_(kind, side)
            return kind
        return pa.list_(kind) if field.rank == 1 else pa.binary()

    def _type_of_objects(self, number: int) -> Any:
        schema = pa.schema({"value": pa.null()})
        try:
            for table, rows in self._parts():
                found = pa.array(_objects(self._stored(number, table, rows))).type
                schema = pa.unify_schemas([schema, pa.schema({"value": found})])
            pq.write_table(schema.empty_table(), pa.BufferOutputStream())  # Parquet lacks some of Arrow's types
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            return pa.binary()
        return schema.types[0]

    def row_groups(self, schema: Any) -> Iterator[Any]:
        for table, rows in self._parts():
            kinds = schema.types[: len(self._manifest.fields)]
            columns = [self._column(number, kind, table, rows) for number, kind in enumerate(kinds)]
            if self._manifest.keyed:
                stored = ByteKeys(table["blob"], offsets_of(table["key_sizes"]))
                spelled = int if self._manifest.keys == "int" else printable
                columns.append(pa.array([spelled(stored.at(at)) for at in range(len(stored))[rows]], schema.types[-1]))
            yield pa.Table.from_arrays(columns, schema=schema)

    def _column(self, number: int, kind: Any, table: Mapping[str, Array], rows: slice) -> Any:
        field = self._manifest.fields[number]
        if field.kind == "number":
            numbers = table[f"value{number}"][rows].astype(field.dtype)
            return pa.array([number.tobytes() for number in numbers] if kind == pa.binary() else numbers, kind)
        if field.kind == "array" and pa.types.is_fixed_size_list(kind):
            arrays = read_arrays(self._spool, field, table[f"offset{number}"][rows], table[f"size{number}"][rows])
            column = pa.array(arrays.ravel())
            for side in reversed(field.shape or ()):
                column = pa.FixedSizeListArray.from_arrays(column, side)
            return column
        stored = self._stored(number, table, rows)
        if field.kind in ("picture", "bytes") and kind == _FILE:
            return pa.StructArray.from_arrays([pa.array(stored), pa.nulls(len(stored), pa.string())], fields=_FILE)
        if kind == pa.binary() or field.kind == "text":
            return pa.array(stored, kind)
        if field.kind == "object":
            return pa.array(_objects(stored), kind)
        lists = [field_values.decode("array", data) for data in stored]
        return pa.ListArray.from_arrays(offsets_of(list(map(len, lists))).astype(np.int32), np.concatenate(lists))


def _with_paths(kind: Any) -> Any:
    """Return the type with the Hub's own struct for each file, also where all paths are null."""
    if is_file_struct(kind):
        return _FILE
    if pa.types.is_list(kind):
        return pa.list_(_with_paths(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _with_paths(member.type)) for member in kind])
    return kind


def _objects(stored: list[bytes]) -> list[Any]:
    return [field_values.decode("object", data) for data in stored]


def _is_utf8(text: str) -> bool:
    return text.isascii() or text == text.encode(errors="replace").decode()
