"""The manifest, which describes a dataset that anyrec wrote. Its attributes are the keys of its JSON."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from deflate import crc32

from anyrec.errors import FormatError, wrap_parse_errors
from anyrec.roles import checked
from anyrec.schema import Field, Kind, Shape

VERSION = 1
NATIVE_DIALECT = "anyrec"

KeyType = Literal["int", "text"]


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


_OPTIONAL = {
    "job",
    "shard",
    "split",
    "command",
    "skipped",
    "data_bytes",
    "features",
    "swapped",
    "variable",
    "natural",
    "turned",
    "role",
}


def _without_unset(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value is not None or name not in _OPTIONAL}


def _known_entries(kind: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a later release of the same format version may have added."""
    return {field.name: entries[field.name] for field in dataclasses.fields(kind) if field.name in entries}


def _checksum(entries: Mapping[str, Any]) -> int:
    return crc32(json.dumps(entries, sort_keys=True).encode())
