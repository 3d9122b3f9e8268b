"""Reads lists of files: im2rec's `.lst`, and lines of cells such as CSV."""

import csv
import dataclasses
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import numpy as np

from anyrec.codecs.irheader import EXACT_UP_TO
from anyrec.errors import DataError
from anyrec.formats.listing.columns import CellColumn, parsers_of
from anyrec.roles import Role
from anyrec.schema import Key, Options

TITLE_LINES = 50
# The ways in which blanks part cells. A caption or a path may hold some itself.
BLANKS: dict[str, Callable[[str], list[str]]] = {
    "blanks": str.split,
    "the first blank": lambda text: text.split(None, 1),
    "the last blank": lambda text: text.rsplit(None, 1),
}
_DOUBLED_QUOTE = re.compile(r'"[^"]*(""[^"]*)+"')
FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,4}")


class ListRow(NamedTuple):
    """One file of a list or a folder tree, and what is said about it."""

    path: str
    key: Key | None
    cells: dict[str, Any]  # as they stand in the list; a column's type is known only after its last row
    line: int = 0
    number: int | None = None  # the `.lst` index


Parser = Callable[[Any], Any]


@dataclass(frozen=True)
class Spelling:
    """What the user says about a list, where the list itself leaves doubt."""

    texts: tuple[str, ...] = ()  # columns that hold text, whatever it looks like
    decimal: Literal[".", ","] | None = None
    quotes: Literal["keep", "strip"] | None = None
    can_be_given: bool = True  # `table=` has no such options


@dataclass(frozen=True)
class ListData:
    """A list that was read from an archive, a server or a disk."""

    name: str
    data: bytes
    folder: str = ""  # where it lies, if inside the dataset

    def __str__(self) -> str:
        return self.name


@contextmanager
def text_of(path: Path | ListData) -> Iterator[TextIO]:
    """Open a list as text."""
    binary = path.open("rb") if isinstance(path, Path) else io.BytesIO(path.data)
    try:
        with io.TextIOWrapper(binary, encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8, in Excel as 'CSV UTF-8'"
        ) from None


def relative(path: str) -> str:
    """Return a listed path with forward slashes, and without a leading `./`."""
    return re.sub(r"^(\./+)+", "", path.strip().replace("\\", "/"))


class Lst:
    """im2rec's list, whose lines are `index TAB label [TAB label ...] TAB path`."""

    def __init__(self, path: Path | ListData) -> None:
        self._path = path
        self._has_vectors = False
        self._has_fractions = False
        self._has_large_labels = False

    def rows(self) -> Iterator[ListRow]:
        """Yield the rows, and note what their cells look like."""
        with text_of(self._path) as stream:
            for line, text in enumerate(stream, 1):
                cells = [cell.strip().strip('"') for cell in text.strip().split("\t")]
                if any(cells):
                    yield self._row(line, cells)

    def _row(self, line: int, cells: list[str]) -> ListRow:
        try:
            number = int(cells[0].removesuffix(".0"))
            labels = [float(cell) for cell in cells[1:-1]]
        except ValueError:
            labels = []
        if not labels or not 0 <= number < 2**63 or any(2**53 <= abs(label) < np.inf for label in labels):
            text = "\t".join(cells)
            raise DataError(
                f"{self._path}, line {line}: {text[:80]!r} is not `index TAB label TAB path`, with numbers "
                "such as 3 or 0.5. Correct it; a table with a column `path` is named .csv or .tsv"
            )
        self._has_vectors |= len(labels) > 1
        self._has_fractions |= not all(label.is_integer() for label in labels)
        self._has_large_labels |= any(abs(label) > EXACT_UP_TO for label in labels)
        path = relative(cells[-1])
        return ListRow(path, path, {"label": labels}, line, number)

    def parsers(self) -> dict[str, Parser]:
        """Return the function that makes a label of a row's numbers. Call it after the last row."""
        if self._has_vectors and self._has_large_labels:
            return {"label": lambda labels: np.array(labels, np.float64)}
        if self._has_vectors:
            return {"label": lambda labels: np.array(labels, np.float32)}
        if self._has_fractions:
            return {"label": lambda labels: labels[0]}
        return {"label": lambda labels: int(labels[0])}


class MalformedError(DataError):
    """The list's quotes do not follow the rules of CSV."""


class Head(NamedTuple):
    """How a list's lines are to be read."""

    line: int  # the last before the rows
    delimiter: str
    names: list[str]
    path_at: int
    is_spaced: bool  # whether a blank follows each delimiter
    is_file: Callable[[str], object] = FILE_NAME.fullmatch


class Grid:
    """The cells of a list, however a program or a spreadsheet has quoted and padded them."""

    def __init__(self, path: Path | ListData, spelling: Spelling, head: Head) -> None:
        self._path = path
        self._spelling = spelling
        self._head = head
        self._delimiter = head.delimiter
        self.names = head.names
        repeated = [name for name, times in Counter(self.names).items() if name and times > 1]
        if repeated:
            raise DataError(f"{path} has two columns named {repeated[0]!r}; rename one")
        self._width = max(at for at, name in enumerate(self.names) if name) + 1

    def cells(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's first line, and its cells by column."""
        for line, cells in self._records(quoted=self._is_quoted()):
            if not "".join(cells).strip() or _names(cells) == self.names:
                continue
            if "".join(cells[self._width :]).strip():
                raise DataError(
                    f"{self._path}, line {line} has more cells than the header; "
                    f"quote those that hold {self._delimiter!r}"
                )
            if self._spelling.quotes is None and any(map(self._holds_rows, cells)):
                raise self._unclear_quote(line, "opens a cell that runs on over what look like further rows")
            yield line, dict(zip(self.names, cells + [""] * self._width, strict=False))

    def _records(self, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line and the cells of each record below the header."""
        with text_of(self._path) as stream:
            lines = islice(stream, self._head.line, None)
            line = self._head.line + 1
            if not quoted:
                yield from enumerate((split(text, self._delimiter) for text in lines), line)
                return
            reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._head.is_spaced, strict=True)
            try:
                for cells in reader:
                    yield line, cells
                    line = self._head.line + 1 + reader.line_num
            except csv.Error as error:
                advice = "Correct it"
                if self._spelling.can_be_given:
                    advice += ", or pass --quotes keep if quotation marks are part of the text"
                raise MalformedError(f"{self._path}, line {line} is not well-formed CSV ({error}). {advice}") from None

    def _is_quoted(self) -> bool:
        """Tell whether quotation marks enclose cells. They do in CSV, but only some programs write a TSV so."""
        if self._delimiter in BLANKS:
            return False
        if self._spelling.quotes:
            return self._spelling.quotes == "strip"
        if self._delimiter not in "\t|":
            return True
        first_quote = None
        for line, cells in self._records(quoted=False):
            for at, cell in enumerate(cells):
                if not cell.startswith('"'):
                    continue
                if at == self._head.path_at and self._head.is_file(cell.strip('"')):
                    return True
                if _DOUBLED_QUOTE.fullmatch(cell):
                    return True
                first_quote = first_quote or line
        if first_quote is None:
            return False
        try:
            needed = sum(self._needs_quotes(cells) for _, cells in self._records(quoted=True))
        except MalformedError:
            return False
        if not needed and self._spelling.can_be_given:  # no program quotes a cell needlessly, but not its path
            raise self._unclear_quote(first_quote, "may enclose its cell or be part of the text")
        return bool(needed)

    def _needs_quotes(self, cells: list[str]) -> bool:
        text = "".join(cells)
        return len(cells) >= self._width and ("\n" in text or self._delimiter in text)

    def _holds_rows(self, cell: str) -> bool:
        """Tell whether a cell of several lines has a file's name beside a delimiter, as a row has."""
        if "\n" not in cell and "\r" not in cell:
            return False
        for text in cell.splitlines():
            parts = text.split(self._delimiter)
            if len(parts) > 1 and any(self._head.is_file(part.strip()) for part in parts):
                return True
        return False

    def _unclear_quote(self, line: int, doubt: str) -> DataError:
        advice = "Correct it, or save the table as JSON Lines"
        if self._spelling.can_be_given:
            advice = "Pass --quotes keep if such marks are part of the text, or --quotes strip if they enclose cells"
        return DataError(f"{self._path}, line {line}: a quotation mark {doubt}. {advice}")


class Table(Grid):
    """A CSV or TSV list with a column `path`.

    A column holds numbers if its cells do. `text` and the columns in `spelling.texts` always hold text.
    """

    def __init__(self, path: Path, spelling: Spelling) -> None:
        super().__init__(path, spelling, _find_header(path))
        self._fields = [name for name in self.names if name not in ("", "path", "key")]
        texts = {"text", *map(str.lower, spelling.texts)}
        self._columns = [
            CellColumn(name, self._delimiter, spelling.decimal) for name in self._fields if name not in texts
        ]

    def rows(self) -> Iterator[ListRow]:
        """Yield the rows, and note what their cells look like."""
        for line, cells in self.cells():
            for column in self._columns:
                column.note(cells[column.name], line)
            yield self._row(line, cells)

    def parsers(self) -> dict[str, Parser]:
        """Return for each column the function that makes a value of a cell. Call it after the last row."""
        texts: dict[str, Parser] = dict.fromkeys(self._fields, str)
        return texts | parsers_of(self._columns, str(self._path), has_options=True)

    def _row(self, line: int, cells: dict[str, str]) -> ListRow:
        path = relative(cells["path"])
        return ListRow(path, cells.get("key", path).strip(), {name: cells[name] for name in self._fields}, line)


def _find_header(path: Path) -> Head:
    with text_of(path) as stream:
        for line, text in enumerate(islice(stream, TITLE_LINES), 1):
            for delimiter in delimiters_for(path.name):
                names = _names(unquoted(text, delimiter))
                if "path" in names:
                    return Head(line, delimiter, names, names.index("path"), is_spaced(text, delimiter))
    raise DataError(f"{path} has no header with a column `path` in its first {TITLE_LINES} lines; add one")


def delimiters_for(name: str) -> str:
    """Return the marks that may part a list's cells, the likeliest first."""
    if name.lower().endswith(".tsv"):
        return "\t,;|"
    return ",;\t|"


def is_spaced(text: str, delimiter: str) -> bool:
    """Tell whether a blank follows each delimiter of a line."""
    return text.count(delimiter) == text.count(f"{delimiter} ") > 0


def split(text: str, delimiter: str) -> list[str]:
    """Return a line's cells, with any quotation marks left in them."""
    if delimiter in BLANKS:
        return BLANKS[delimiter](text.strip())
    return text.rstrip("\r\n").split(delimiter)


def unquoted(text: str, delimiter: str) -> list[str]:
    """Return a single line's cells, however sloppy its quotation marks are."""
    if delimiter in BLANKS:
        return [cell.strip('"') for cell in split(text, delimiter)]
    return next(csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


@dataclasses.dataclass(frozen=True)
class PackSpec:
    """A folder, an archive or a list of files, and how to read it. It can be sent to another machine."""

    source: Path
    root: Path | None = None  # what a list's paths are relative to
    field: str | None = None  # of the listed files
    companions: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # a folder for each further field
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    suffixes: tuple[str, ...] = ()
    spelling: Spelling = dataclasses.field(default_factory=Spelling)
    fields: tuple[str, ...] = ()  # by default, all
    options: Options = Options()  # noqa: RUF009
    mix_splits: bool = False
    outputs: tuple[str, ...] = ()  # real paths, which are no part of the source
    known_classes: tuple[str, ...] | None = None  # their numbers are kept
    new_classes: bool = True  # whether others may follow them
    number_labels: bool = False  # whether a list's text labels are class names
