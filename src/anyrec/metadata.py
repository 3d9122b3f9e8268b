"""The metadata that anyrec stores with what it writes: a manifest, and a row for each sample."""

import dataclasses
import io
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from deflate import crc32

from anyrec.errors import DataError, FormatError, wrap_parse_errors
from anyrec.keys import ByteKeys, Keys, NumberKeys, gather, offsets_of
from anyrec.lazy import cached_property
from anyrec.roles import checked
from anyrec.schema import Array, Field, Kind, Shape
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File

VERSION = 1
NATIVE_DIALECT = "anyrec"

KeyType = Literal["int", "text"]

RESERVED = "__anyrec__"  # leads the keys and names that hold metadata
SIDECAR_SUFFIX = ".anyrec"
FOOTER = struct.Struct("<Q8s")  # of a sidecar: the manifest's length, and a signature
SIGNATURE = b"anyrec\r\n"
NO_KEY = -(2**63)  # of a damaged row
FEW_ROWS = 1024  # these are read in less time than their entry in the cache would be
MAX_HEADER_BYTES = 4 << 20  # of a block; numpy's own limit admits under 500 fields
_CHECK_BYTES = 4
_LEADING_COLUMNS = 3  # check, key_start and key_size


@dataclass(frozen=True)
class FieldMeta:
    """One field's entry in the manifest."""

    name: str
    kind: Kind
    dtype: str | None
    shape: Shape | None
    rank: int | None
    bytes: int  # of all its values together
    mode: str  # the default for its images
    modes: tuple[str, ...]  # those that its images have
    exif: bool
    decodes: bool  # whether each image was decoded before it was written
    mask: bool
    held: bool  # whether the format itself stores it, and not the sidecar
    swapped: bool | None = None  # whether its images hold blue where red belongs
    variable: str | None = None  # its name in an HDF5 or MATLAB file
    natural: bool | None = None  # whether a MATLAB cell holds its arrays as they are, and not as bytes
    turned: bool | None = None  # whether `exif` turns any of its images
    role: str | None = None  # where neither `mask` nor the table of names gives it

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Return the field that an entry of `fields` describes."""
        values = _known_entries(cls, entry)
        values["modes"] = tuple(values["modes"])
        if values["shape"] is not None:
            values["shape"] = tuple(values["shape"])
        return cls(**values)

    def as_field(self) -> Field:
        """Return the field as a schema has it."""
        role = checked(self.name, self.role) if self.role else None
        return Field(self.kind, self.dtype, self.shape or None, self.mask, role=role)


class Block(NamedTuple):
    """Where a block of the sample table lies."""

    first: int  # the position of its first sample
    offset: int
    size: int
    checksum: int | None  # None for a block that `repair` found by its looks


class ShardId(NamedTuple):
    """A shard's place in its dataset."""

    number: int
    total: int
    run: str  # the same for all shards that belong together


@dataclass(frozen=True)
class Manifest:
    """What a dataset holds, and which job wrote it. The defaults are those of a shard without samples."""

    dialect: str = NATIVE_DIALECT
    count: int = 0
    keys: KeyType = "int"
    keyed: bool = False  # whether keys were given
    fields: tuple[FieldMeta, ...] = ()
    main: str | None = None  # the field that lies under the sample's own key
    blocks: tuple[Block, ...] = ()
    classes: list[str] | None = None
    job: str | None = None  # a digest of the run's input
    shard: ShardId | None = None
    split: str | None = None  # the destination's name, in a dataset that is one of its splits
    command: str | None = None  # a digest by which a conversion in place knows its own result
    skipped: int | None = None
    data_bytes: int | None = None  # the size of the data file, where a sidecar holds the manifest
    features: Mapping[str, Any] | None = None  # the Hub's descriptions of labels, nested images and other files

    @classmethod
    def parse(cls, text: bytes, file_name: str) -> Self:
        """Return the manifest in stored JSON, after checking its version and checksum."""
        with wrap_parse_errors(f"{file_name}: anyrec's metadata"):
            entries = json.loads(text)
            if entries["version"] != VERSION:
                raise FormatError(
                    f"{file_name} has metadata of format version {entries['version']}, "
                    f"and this anyrec reads version {VERSION}; upgrade anyrec"
                )
            if entries.pop("crc32") != _checksum(entries):
                raise ValueError("its checksum differs")
            values = _known_entries(cls, entries)
            values["fields"] = tuple(map(FieldMeta.from_json, values["fields"]))
            values["blocks"] = tuple(map(Block._make, values["blocks"]))
            if "shard" in values:
                values["shard"] = ShardId(*values["shard"])
            return cls(**values)

    def dump(self) -> bytes:
        """Return the JSON to store. `repair` finds it by its first entry."""
        entries = {"format": "anyrec", "version": VERSION}
        entries |= dataclasses.asdict(self, dict_factory=_without_unset)
        return json.dumps(entries | {"crc32": _checksum(entries)}).encode()

    @property
    def is_native(self) -> bool:
        """Whether the samples are laid out anyrec's way, and not in another tool's dialect."""
        return self.dialect == NATIVE_DIALECT

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name."""
        return {field.name: field.as_field() for field in self.fields}

    @property
    def inline_fields(self) -> dict[int, FieldMeta]:
        """The fields that the format itself stores, by their number."""
        return {number: field for number, field in enumerate(self.fields) if field.held}


_STORED_AS_NULL = ("dtype", "shape", "rank", "main", "classes")  # any other entry is left out while it is unset


def _without_unset(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value is not None or name in _STORED_AS_NULL}


def _known_entries(kind: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a later release of the same format version may have added."""
    return {field.name: entries[field.name] for field in dataclasses.fields(kind) if field.name in entries}


def _checksum(entries: Mapping[str, Any]) -> int:
    return crc32(json.dumps(entries, sort_keys=True).encode())


def dump_block(keys: Sequence[bytes], columns: Mapping[str, Array]) -> bytes:
    """Return a block: an `.npy` array of rows, each led by a checksum of its rest and its key, and then the keys."""
    bounds = offsets_of(np.fromiter(map(len, keys), np.int64))
    columns = {"key_start": bounds[:-1].astype("<u4"), "key_size": np.diff(bounds).astype("<u4"), **columns}
    rows = np.zeros(len(keys), [("check", "<u4"), *((name, column.dtype) for name, column in columns.items())])
    for name, column in columns.items():
        rows[name] = column
    rows["check"] = _row_checks(rows, keys)
    stream = io.BytesIO()
    np.save(stream, rows)
    return stream.getvalue() + b"".join(keys)


def _row_checks(rows: Array, keys: Sequence[bytes]) -> list[int]:
    layout: Any = {"names": ["rest"], "formats": [f"V{rows.itemsize - _CHECK_BYTES}"], "offsets": [_CHECK_BYTES]}
    return list(map(crc32, map(bytes.__add__, rows.view(layout)["rest"].tolist(), keys)))


def load_block(block: bytes, checksum: int | None) -> dict[str, Array]:
    """Return a block's rows by column. Unless the block has this checksum, each row is judged by its own."""
    stream = io.BytesIO(block)
    rows = np.load(stream, allow_pickle=False, max_header_size=MAX_HEADER_BYTES)
    text = stream.read()
    valid = np.ones(len(rows), bool)
    if crc32(block) != checksum:
        places = zip(rows["key_start"].tolist(), rows["key_size"].tolist(), strict=True)
        keys = [text[start : start + size] for start, size in places]
        valid = rows["check"] == _row_checks(rows, keys)
        if valid.all() and checksum is not None:
            raise ValueError("the description of its rows is altered")
    sizes = np.where(valid, rows["key_size"].astype(np.int64), 0)
    blob = gather(np.frombuffer(text, np.uint8), rows["key_start"].astype(np.int64), sizes)
    columns = {name: rows[name] for name in rows.dtype.names[_LEADING_COLUMNS:]}
    return columns | {"sound": valid, "blob": blob, "key_sizes": sizes}


class Row(NamedTuple):
    """One sample's row of the table."""

    position: int
    key: bytes
    entries: Mapping[str, Any]  # as `Metadata.table` names them


@dataclass
class Metadata:
    """A dataset's manifest and its table of samples, which is read at its first use."""

    file: File  # that holds it
    manifest: Manifest
    read_block: Callable[[int, int, int], bytes]  # by first position, offset and size

    @classmethod
    def parse(cls, file: File, text: bytes, read_block: Callable[[int, int, int], bytes]) -> "Metadata":
        """Return the metadata whose manifest is this JSON."""
        return cls(file, Manifest.parse(text, file.name), read_block)

    @classmethod
    def beside(cls, data: File) -> "Metadata | None":
        """Return the metadata in a data file's sidecar, if it has one."""
        file = data.sibling(data.basename + SIDECAR_SUFFIX)
        if file is None:
            return None
        footer = file.peek(max(0, file.size - FOOTER.size), FOOTER.size)
        size, signature = FOOTER.unpack(footer.ljust(FOOTER.size))
        if signature != SIGNATURE or size + FOOTER.size > file.size:
            raise DataError(
                f"{file.name} is damaged or cut short. Fetch it again, or save the rest with `anyrec repair`"
            )
        text = file.read(file.size - FOOTER.size - size, size)
        return cls.parse(file, text, lambda _, *place: file.read(*place))

    def __len__(self) -> int:
        return self.manifest.count

    @cached_property
    def table(self) -> dict[str, Array]:
        """All rows by column: `sound`, and for field i `value{i}`, or `crc{i}`, `offset{i}` and `size{i}`."""
        entry = self._entry("ledger")
        return entry.arrays(self._join_blocks) if entry else self._join_blocks()

    def _entry(self, kind: str) -> CacheEntry | None:
        if len(self) <= FEW_ROWS and not self.file.remote:
            return None
        return CacheEntry(kind, [self.file])

    @cached_property
    def keys(self) -> Keys:
        """The samples' keys, in their order."""
        table = self.table
        entry = self._entry("ledger_keys")
        if "keys" in table:
            return NumberKeys(table["keys"], entry)
        return ByteKeys(table["blob"], table["bounds"], entry)

    def stored_keys(self) -> Iterator[bytes]:
        """Yield the keys as bytes, with ints spelled out."""
        keys = self.keys
        if isinstance(keys, ByteKeys):
            return keys.stored()
        return (b"%d" % number for number in keys.numbers)

    def valid_rows(self) -> Iterator[Row]:
        """Yield the rows that pass their checksums, and pass over blocks that cannot be read."""
        for block in self.manifest.blocks:
            try:
                with wrap_parse_errors("a block"):
                    table = self._load(block)
            except DataError:
                continue
            keys = ByteKeys(table.pop("blob"), offsets_of(table.pop("key_sizes")))
            for at in np.flatnonzero(table["sound"]).tolist():
                yield Row(block.first + at, keys.at(at), {name: column[at] for name, column in table.items()})

    def _load(self, block: Block) -> dict[str, Array]:
        return load_block(self.read_block(block.first, block.offset, block.size), block.checksum)

    def _join_blocks(self) -> dict[str, Array]:
        with wrap_parse_errors(f"{self.file.name}: anyrec's metadata"):
            blocks = [self._load(block) for block in self.manifest.blocks]
            table = {}
            for name in list(blocks[0]):
                table[name] = np.concatenate([block.pop(name) for block in blocks])
        table["bounds"] = offsets_of(table.pop("key_sizes"))
        if self.manifest.keys == "int":
            stored = ByteKeys(table.pop("blob"), table.pop("bounds")).stored()
            table["keys"] = np.fromiter((int(key or NO_KEY) for key in stored), np.int64)
        return table
