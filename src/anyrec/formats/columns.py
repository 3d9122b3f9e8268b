"""Makes fields of an Arrow table's columns and partitions, with the Hub's images and class names."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise, takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from anyrec.codecs.encodings import IMAGE, Encoding, infer_encoding
from anyrec.codecs.image_files import orientation
from anyrec.errors import DataError, RefusedError, wrap_parse_errors
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.members import MODE_PROBES, role_of_pictures, usual_mode
from anyrec.formats.table import DTYPES, Convert, Table, numbers_of, rows_of
from anyrec.imaging.decoder import ONLY_A_PATH
from anyrec.keys import ByteKeys, as_bytes, byte_keys
from anyrec.lazy import cached_property
from anyrec.metadata import SIDECAR_SUFFIX
from anyrec.roles import checked
from anyrec.schema import Array, Column, Columns, DecodeOptions, Field, Key, Options, Picture, evenly_spaced, field_of
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, ReadCost, SourceInfo
from anyrec.sources.options import Declared, leaves
from anyrec.threads import SERIAL, Pool

_FOLDER = re.compile(r"(\w+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"

KEY_COLUMN = "__key__"  # as the Hub names it in what it makes of WebDataset's shards
HUB_METADATA = b"huggingface"
OWN_METADATA = b"anyrec"  # how the images are read, for when the sidecar is missing
OWN_ROLES = b"anyrec.roles"
OVERHEAD_BYTES = 64


def partition_of(path: str, columns: Collection[str]) -> dict[str, str | None]:
    """Return the values that the folders right above a file name, but for the columns that it has itself.

    They stay text, since one file's value does not tell the type of the others'.
    """
    inner_first = map(_FOLDER.fullmatch, reversed(path.split("/")[:-1]))
    folders = reversed(list(filter(None, takewhile(bool, inner_first))))
    return {folder[1]: _value(folder[2]) for folder in folders if folder[1] not in columns}


def _value(text: str) -> str | None:
    if text == _NULL:
        return None
    return unquote(text)


class ColumnsDialect(Dialect):
    """Takes each row for a sample, and each column for a field."""

    name = "columns"

    def detect(self, container: Table) -> Evidence:
        return Evidence(Strength.FALLBACK, "each column is a field")

    def unsettled_images(self, container: Any) -> list[str]:
        """Name the image columns of which nothing says whether EXIF applies."""
        return []

    def open(self, container: Table, options: Options) -> Source:
        with wrap_parse_errors(container.file.name):
            stated = features_of(container)
            features = {name: feature for name, feature in stated.items() if isinstance(feature, dict)}
            described = {name: feature for name, feature in stated.items() if _says_more(feature)}
            kinds = {name: feature.get("_type") for name, feature in features.items()}
            types = {field.name: field.type for field in container.schema if field.name != KEY_COLUMN}
            settings = _stated(container, OWN_METADATA)
            roles = {name: checked(name, role) for name, role in _stated(container, OWN_ROLES).items()}
        if len(types) + (KEY_COLUMN in container.schema.names) < len(container.schema):
            raise DataError(f"{container.file.name} has two columns of one name; write it anew with one renamed")
        schema = {name: _field_of(kind) for name, kind in types.items()}
        converters: dict[str, Convert] = dict.fromkeys(types, values_of)
        decoding = {}
        wanted = [name for name in types if name in (options.fields or types)]
        structs = [name for name in wanted if is_file_struct(types[name])]
        media = {name: features[name] for name in structs if kinds.get(name) not in (None, "Image")}
        unsettled = self.unsettled_images(container)
        for name in wanted:
            if not _may_hold_files(types[name]) or name in media:
                continue
            if name in settings:
                decoding[name] = DecodeOptions(settings[name]["mode"], settings[name]["exif"])
            else:
                files = files_in_group(container, name, 0)
                if kinds.get(name) != "Image" and infer_encoding(files) != Encoding(IMAGE):
                    continue
                decoding[name] = DecodeOptions(_mode_of(container, name, files), exif=True)
                if features.get(name, {}).get("mode") != "RGB":
                    roles[name] = role_of_pictures(name, files)
            schema[name] = Field("picture")
            converters[name] = _pictures
            if name in unsettled and options.exif is None:
                converters[name] = _upright_pictures
        partitions = partition_of(container.file.name, types)
        info = SourceInfo(
            keyed=KEY_COLUMN in container.schema.names,
            features=media | {name: described[name] for name in wanted if name in described},
            hints=DialectHints(decoding, roles, has_columns=not container.reads_groups and not container.file.remote),
        )
        return Declared(ColumnSource(container, schema, converters, partitions, wanted, info), options)


def _says_more(feature: Any) -> bool:
    """Tell whether a feature has class names, a mode or nested images, none of which a column's type shows."""
    if any(label.get("names") for _, label in leaves(feature, "ClassLabel")):
        return True
    return any(image is not feature or image.get("mode") for _, image in leaves(feature, "Image"))


def features_of(container: Table) -> dict[str, Any]:
    """Return what the Hub's metadata says of each column."""
    return dict((_stated(container, HUB_METADATA).get("info") or {}).get("features") or {})


def _stated(container: Table, key: bytes) -> Any:
    return json.loads((container.schema.metadata or {}).get(key, b"{}"))


class ColumnSource(Source):
    """Reads each field from a column, through its converter."""

    def __init__(
        self,
        container: Table,
        schema: dict[str, Field],
        converters: Mapping[str, Convert],
        constants: Mapping[str, Any] = {},
        wanted: Sequence[str] = (),
        info: SourceInfo = Source.info,
    ) -> None:
        self.info = info
        self._container = container
        self._converters = converters
        self._constants = constants
        self._wanted = wanted  # the columns that may be much larger once decoded
        self.schema = schema | {name: field_of([value]) for name, value in constants.items()}

    def __len__(self) -> int:
        return len(self._container)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        columns: Columns = {name: [value] * len(positions) for name, value in self._constants.items()}
        converters = {name: self._converters[name] for name in fields if name not in columns}
        if converters:
            columns |= self._container.take(positions, converters, pool)
        return {name: columns[name] for name in fields}

    @cached_property
    def cost(self) -> ReadCost:
        rows = int(np.diff(self._container.bounds).max(initial=1))
        shared = dict.fromkeys(self.schema, rows) if rows > 1 and self._container.reads_groups else {}
        encoded = self._container.row_bytes() + OVERHEAD_BYTES * len(self.schema)
        decoded = self._container.decoded_row_bytes(self._wanted)
        return ReadCost(max(encoded, decoded), shared, encoded_bytes=encoded)

    def blocks(self) -> Array:
        return np.unique(self._container.bounds)

    @cached_property
    def _keys(self) -> ByteKeys:
        keys = self._container.take(np.arange(len(self)), {KEY_COLUMN: values_of}, SERIAL)[KEY_COLUMN]
        return byte_keys(list(map(as_bytes, keys)))

    def key(self, position: int) -> Key:
        if not self.info.keyed:
            return position
        if pa.types.is_integer(self._container.schema.field(KEY_COLUMN).type):
            return int(self._keys[position])
        return self._keys[position]

    def find(self, key: Key) -> list[int]:
        return self._keys.find(key) if self.info.keyed else super().find(key)

    def location(self, position: int) -> str:
        return f"{self._container.file.name}, row {position}"


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_binary(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")  # older pyarrows have no test for the last


def _may_hold_files(kind: Any) -> bool:
    if is_file_struct(kind):
        kind = kind.field("bytes").type
        return _is_binary(kind) or pa.types.is_null(kind)
    return _is_binary(kind)


def is_file_struct(kind: Any) -> bool:
    """Tell whether a type is the struct in which the Hub keeps images, sounds and other files."""
    return pa.types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"]


def _field_of(kind: Any) -> Field:
    if isinstance(kind, pa.FixedShapeTensorType) and kind.value_type.id in DTYPES:
        return replace(_field_of(kind.storage_type), shape=tuple(kind.shape[axis] for axis in _axes(kind)))
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_dictionary(kind):
        return _field_of(kind.value_type)
    if kind.id in DTYPES:
        return Field("number", DTYPES[kind.id].name)
    if str(kind) in ("string", "large_string", "string_view"):
        return Field("text")
    if _is_binary(kind):
        return Field("bytes")
    if not _is_list(kind):
        return Field("object")
    inner = _field_of(kind.value_type)
    is_fixed = pa.types.is_fixed_size_list(kind)
    if inner.kind == "number":
        return Field("array", inner.dtype, (kind.list_size,) if is_fixed else None)
    if inner.kind == "array" and inner.shape:
        return replace(inner, shape=(kind.list_size, *inner.shape) if is_fixed else None)
    return Field("object")


def _axes(tensor: Any) -> Sequence[int]:
    """Return the stored axis that each of a tensor's axes is."""
    return tensor.permutation or range(len(tensor.shape))


def values_of(column: Any) -> Column:
    """Return numbers as arrays, also in lists and in lists of equal lists, and all else as Python's values."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and kind.value_type.id in DTYPES:
        rows = values_of(column.storage)
        return [None if row is None else np.reshape(row, kind.shape).transpose(_axes(kind)).copy() for row in rows]
    column = getattr(column, "storage", column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_number = column.type.id in DTYPES
    if not is_number and not _is_list(column.type):
        return list(column.to_pylist())
    if column.null_count == len(column) > 0:
        return [None] * len(column)
    if column.null_count:
        valid = column.is_valid().to_pylist()
        present = iter(values_of(rows_of(column, np.flatnonzero(valid))))
        return [next(present) if is_valid else None for is_valid in valid]
    if is_number:
        return numbers_of(column).copy()
    flat = values_of(column.flatten())
    if not pa.types.is_fixed_size_list(column.type):
        if len(column) == 1:
            return [_stacked(flat)]
        ends = numbers_of(column.offsets) - column.offsets[0].as_py()
    elif isinstance(flat, np.ndarray):
        return flat.reshape(len(column), column.type.list_size, *flat.shape[1:])
    else:
        ends = column.type.list_size * np.arange(len(column) + 1)
    return [_stacked(flat[start:end].copy()) for start, end in pairwise(ends.tolist())]


def _stacked(rows: Column) -> Any:
    """Join a list of equal rows of numbers, such as boxes."""
    are_arrays = isinstance(rows, list) and all(isinstance(row, np.ndarray) for row in rows)
    if are_arrays and len({row.shape for row in rows}) == 1:
        return np.stack(list(rows))
    return rows


def files_of(column: Any) -> list[Any]:
    """Return the bytes in a binary column, or in one of the Hub's structs of bytes and path."""
    if pa.types.is_struct(column.type):
        column = column.flatten()[column.type.get_field_index("bytes")]
    return list(column.to_pylist())


def _pictures(column: Any) -> list[Any]:
    files = files_of(column)
    if files.count(None) > column.null_count:
        raise DataError(ONLY_A_PATH)
    return [None if file is None else Picture(file) for file in files]


def _upright_pictures(column: Any) -> list[Any]:
    """Refuse an image that EXIF would turn, where nothing says whether it should."""
    pictures = _pictures(column)
    if any(orientation(picture.data) != 1 for picture in filter(None, pictures)):
        raise RefusedError(
            f"an image has an EXIF orientation, and the file lacks its {SIDECAR_SUFFIX} file, which alone tells "
            "whether that applies. Put that back beside it, or pass exif=True or exif=False (--exif, --no-exif)"
        )
    return pictures


def files_in_group(container: Table, name: str, position: int) -> list[bytes]:
    """Return some files from all over the row group that holds a position."""
    if not len(container):
        return []
    after = container.bounds.searchsorted(position, "right")
    start, end = container.bounds[after - 1 : after + 1].tolist()
    with suppress(DataError):
        rows = start + evenly_spaced(end - start, MODE_PROBES)
        return list(filter(None, container.take(rows, {name: files_of}, SERIAL.without_reuse())[name]))
    return []


def _mode_of(container: Table, name: str, first_files: list[bytes]) -> str:
    """Each row group is a large read, so two others are asked only if the first has no plain colour."""
    if usual_mode(first_files) == "RGB":
        return "RGB"
    later = (files_in_group(container, name, position) for position in (len(container) // 2, len(container) - 1))
    return usual_mode(chain(first_files, *later))
