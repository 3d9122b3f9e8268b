"""The table that `extract` writes, and the schema beside it that lets `pack` give the dataset back."""

import dataclasses
import io
import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from anyrec.codecs import field_values
from anyrec.codecs.image_files import file_type
from anyrec.errors import DataError, wrap_parse_errors
from anyrec.formats.listing.lists import ListData, ListRow, Parser, Spelling, Table
from anyrec.schema import Key, Kind, Picture

TABLE = "samples.csv"
SCHEMA = "samples.schema.json"
SUFFIX_OF: dict[Kind, str] = {"array": ".npy", "object": ".msgpack", "text": ".txt", "number": ".msgpack"}
_TABLE_START = "\ufeffkey,path".encode()


@dataclass
class Meaning:
    """What one column holds."""

    field: str
    kind: Kind
    dtype: str | None = None
    mask: bool = False  # as release 0.2 states that role
    exif: bool = True
    role: str | None = None
    classes: Sequence[str] | None = None

    @property
    def names_files(self) -> bool:
        """Whether the cells are paths, and not the values themselves."""
        return self.kind not in ("number", "text")


@dataclass
class Schema:
    """What a table of texts cannot say."""

    columns: dict[str, Meaning]
    classes: list[str] | None = None
    keys: str | None = "str"  # the name of their type, or None where samples have only numbers

    def save(self, folder: Path) -> None:
        """Write the schema beside the table in `folder`."""
        (folder / SCHEMA).write_text(json.dumps(dataclasses.asdict(self), indent=1), newline="\n")

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the schema in `folder`, if there is one."""
        path = folder / SCHEMA
        if not path.is_file():
            return None
        with wrap_parse_errors(str(path)):
            found = json.loads(path.read_bytes())
            columns = {name.lower(): Meaning(**entry) for name, entry in found["columns"].items()}
            return cls(columns, found["classes"], found["keys"])


# The schema that goes without saying, and is not written.
PICTURES_ONLY = Schema({"path": Meaning("image", "picture")})


def is_formula(text: str) -> bool:
    """Tell whether a spreadsheet would run a cell with this text."""
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))


def escaped(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run, and one more where the text has such apostrophes."""
    if is_formula(text.lstrip("'")):
        return f"'{text}"
    return text


def unescaped(cell: str) -> str:
    """Undo `escaped`."""
    if is_formula(cell.lstrip("'")):
        return cell.removeprefix("'")
    return cell


def schema_for(path: Path, root: Path, spelling: Spelling) -> Schema | None:
    """Return the schema of a list that `extract` wrote, even if it was renamed or lost rows since, or else None."""
    schema = Schema.load(root)
    if schema is not None:
        if {"key", *schema.columns} <= set(Table(path, spelling).names):
            return schema
        if path.name == TABLE:
            return schema
    with path.open("rb") as stream:
        if path.name == TABLE and stream.read(len(_TABLE_START)) == _TABLE_START:
            return PICTURES_ONLY
    return None


def wrote(content: ListData) -> bool:
    """Tell whether a table is that of `extract`."""
    return content.name.endswith(TABLE) and content.data.startswith(_TABLE_START)


class ExtractedTable(Table):
    """The table that `extract` wrote. Columns that the user added since are read as in any list."""

    def __init__(self, path: Path, spelling: Spelling, schema: Schema) -> None:
        super().__init__(path, Spelling((*spelling.texts, *schema.columns), spelling.decimal, "strip"))
        self._schema = schema
        self._typed = {name: entry for name, entry in schema.columns.items() if name not in spelling.texts}

    def parsers(self) -> dict[str, Parser]:
        parsers = super().parsers()
        for name, parser in parsers.items():
            entry = self._typed.get(name)
            if entry and entry.kind == "number":
                parsers[name] = partial(_number, entry)
            elif entry and entry.names_files:
                parsers[name] = _path
            elif parser is str:
                parsers[name] = unescaped
        return parsers

    def _row(self, line: int, cells: dict[str, str]) -> ListRow:
        row = super()._row(line, cells)
        row = row._replace(path=_path(cells["path"]))
        if "key" not in cells:
            return row
        return row._replace(key=self._key(unescaped(cells["key"])))

    def _key(self, text: str) -> Key | None:
        if self._schema.keys is None:
            return None
        if self._schema.keys == "int" and re.fullmatch(r"-?\d+", text):
            return int(text)
        if self._schema.keys == "bytes":
            return re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes.fromhex(match[1].decode()), text.encode())
        return text


def value_of(data: bytes, path: str) -> Any:
    """Return the array or object that `extract` saved in a file."""
    suffix = posixpath.splitext(path)[1]
    if suffix == ".npy":
        with wrap_parse_errors("the array"):
            return np.load(io.BytesIO(data), allow_pickle=False)
    if suffix == ".msgpack":
        return field_values.decode("object", data)
    if suffix == ".txt":
        return field_values.decode("text", data)
    if file_type(data):
        return Picture(data)
    return data


def _path(cell: str) -> str:
    """Return a cell's path. The table spells the bytes of a name that is not UTF-8 as escapes."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), cell)


def _number(entry: Meaning, cell: str) -> Any:
    dtype: np.dtype[Any] = np.dtype(entry.dtype)
    text = cell.strip().lower()
    try:
        if dtype.kind == "b":
            return {"true": True, "false": False}[text]
        if dtype.kind == "c":
            return dtype.type(complex(text))
        if dtype.kind == "f":
            return dtype.type(text.replace(",", "."))  # as a spreadsheet may have saved it again
        number = int(text)
        if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            raise OverflowError
        if dtype == np.int64:
            return number
        return dtype.type(number)
    except (KeyError, ValueError, OverflowError):
        raise DataError(f"its {entry.field} {cell!r} is no {dtype}, as {SCHEMA} says it is") from None
