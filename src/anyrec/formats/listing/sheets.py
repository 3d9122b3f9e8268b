"""Reads tables of any kind into columns, and joins them into rows that each name a sample."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import ne
from pathlib import PurePosixPath
from typing import Any

from anyrec.errors import DataError, wrap_parse_errors
from anyrec.formats.listing import extracted, lists
from anyrec.formats.listing.columns import CellColumn, parsers_of
from anyrec.formats.listing.lists import BLANKS, FILE_NAME, Grid, Head, ListData, Lst, Parser, Spelling
from anyrec.layouts.decide import listed
from anyrec.layouts.names import ALL_SPLITS, HUB_COLUMN, SPLIT_TABLES, is_image
from anyrec.layouts.splits import meant_splits
from anyrec.layouts.stems import stem_of

PATH_COLUMNS = ("path", HUB_COLUMN)
PROBED_LINES = 2 * lists.TITLE_LINES
PROBED_BYTES = 1 << 20
_AROUND_A_NAME = re.compile(r'^"?(?:\.{0,2}/)*|#\d+$|"$')  # Flickr8k numbers its captions as `a.jpg#0`
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_PART_OF_A_NAME = re.compile(r"[\d/\\]")


class Names:
    """Finds files by any trailing part of their paths. The `mains` are found by their stems too."""

    def __init__(self, paths: Mapping[int, str], mains: Collection[int]) -> None:
        self.paths = paths
        self._mains = mains
        self._depth = max((path.count("/") for path in paths.values()), default=0)
        self._indexes: dict[tuple[int, bool], Mapping[str, list[int]]] = {}

    def find(self, cell: object) -> Sequence[int]:
        """Return the rows of the files that a cell may mean."""
        if not isinstance(cell, str | int):
            return ()
        name = _AROUND_A_NAME.sub("", str(cell).strip().replace("\\", "/"))
        found = self._ending_in(name, is_stem=False) or self._ending_in(name, is_stem=True)
        if not found and is_image(name):  # the key of a packed picture often lacks the suffix
            return self._ending_in(stem_of(name), is_stem=False)
        return found

    def _ending_in(self, name: str, *, is_stem: bool) -> Sequence[int]:
        parts = name.count("/") + 1
        if parts > self._depth + 1:
            return ()
        spelled: Callable[[str], str] = stem_of if is_stem else str
        if parts > 1:  # a last part that no two files share needs no further index
            found = self._ending_in(name.rpartition("/")[2], is_stem=is_stem)
            if len(found) <= 1:
                return [row for row in found if f"/{spelled(self.paths[row])}".endswith(f"/{name}")]
        if (parts, is_stem) not in self._indexes:
            index = self._indexes[parts, is_stem] = defaultdict(list)
            for row in self._mains if is_stem else self.paths:
                index["/".join(spelled(self.paths[row]).rsplit("/", parts)[-parts:])].append(row)
        return self._indexes[parts, is_stem].get(name, ())


@dataclass
class Sheet:
    """A table's cells, by column."""

    content: ListData
    lines: Sequence[int]
    columns: dict[str, list[Any]]
    delimiter: str | None = None  # None where the cells have types of their own
    has_header: bool = True

    def where(self, row: int) -> str:
        """Say where a row is, for messages."""
        return f"{self.content}, line {self.lines[row]}"

    def values(self, fields: Mapping[str, str]) -> dict[str, list[Any]]:
        """Return the values of the columns that fill these fields, with None for those that are missing."""
        if self.delimiter is None:
            return {name: self.columns[name] for name in fields}
        noted = [CellColumn(field, self.delimiter, None) for field in fields.values()]
        for name, column in zip(fields, noted, strict=True):
            lines = dict(zip(self.columns[name], self.lines, strict=True))
            for cell, times in Counter(self.columns[name]).items():
                column.note(cell, lines[cell], times)
        parsers = parsers_of(noted, self.content.name, has_options=False)
        as_text: Parser = str
        if extracted.wrote(self.content):
            as_text = extracted.unescaped
        return {name: _parsed(self.columns[name], parsers.get(field, as_text)) for name, field in fields.items()}


def _parsed(cells: list[str], parse: Parser) -> list[Any]:
    values = {cell: parse(cell) for cell in set(cells) if cell.strip()}
    return list(map(values.get, cells))


def read_sheet(content: ListData, names: Names) -> Sheet:
    """Read a table as its suffix says. Each kind has a branch here."""
    suffix = PurePosixPath(content.name).suffix.lower()
    if suffix == ".parquet":
        return _parquet(content)
    if suffix == ".jsonl":
        return _json_lines(content)
    if suffix == ".lst" and re.match(rb'\W*[\d.]+"?\t.*\t', content.data):
        listed = Lst(content)
        rows = list(listed.rows())
        parse = listed.parsers()["label"]
        columns = {"path": [row.path for row in rows], "label": [parse(row.cells["label"]) for row in rows]}
        return Sheet(content, [row.line for row in rows], columns)
    head, has_header = _head(content, names)
    lines: list[int] = []
    # Blanks are no spreadsheet's delimiter, so their numbers have points as those between commas do.
    delimiter = "," if head.delimiter in BLANKS else head.delimiter
    sheet = Sheet(content, lines, {name: [] for name in head.names if name}, delimiter, has_header)
    for line, cells in Grid(content, Spelling(can_be_given=False), head._replace(is_file=names.find)).cells():
        lines.append(line)
        for name, column in sheet.columns.items():
            column.append(cells[name])
    return sheet


def _parquet(content: ListData) -> Sheet:
    try:
        import pyarrow.parquet as pq
    except ImportError:
        raise DataError(f"{content} needs pyarrow; run: pip install 'anyrec[parquet]'") from None
    with wrap_parse_errors(content.name):
        table = pq.ParquetFile(io.BytesIO(content.data)).read(use_threads=False)
        return Sheet(content, range(1, len(table) + 1), table.to_pydict())


def _json_lines(content: ListData) -> Sheet:
    rows = {}
    with lists.text_of(content) as stream:
        for line, text in enumerate(stream, 1):
            if text.strip():
                with wrap_parse_errors(f"{content}, line {line}"):
                    rows[line] = {**json.loads(text)}
    names = dict.fromkeys(name for row in rows.values() for name in row)
    return Sheet(content, list(rows), {name: [row.get(name) for row in rows.values()] for name in names})


def _head(content: ListData, names: Names) -> tuple[Head, bool]:
    """Work out from the first lines how all are to be read, and tell whether they have a header."""
    with lists.text_of(content) as stream:
        texts = {line: text for line, text in enumerate(islice(stream, PROBED_LINES), 1) if text.strip(",;| \t\r\n")}
    delimiters = [*lists.delimiters_for(content.name), *BLANKS]
    delimiter = max(delimiters, key=lambda delimiter: _fitness(texts.values(), delimiter, names))
    cells = {line: lists.unquoted(text, delimiter) for line, text in texts.items()}
    naming = [line for line in cells if any(map(names.find, cells[line]))]
    lines = [line for line in cells if line in naming or not texts[line].lstrip().startswith(("#", "sep="))]
    if not lines:
        raise DataError(f"{content} has no rows; name another table")
    body = naming or lines[1:] or lines
    rows = [cells[line] for line in body]
    width = 1 + max(at for row in rows for at, cell in enumerate(row) if cell.strip() or not at)
    rows = [row + [""] * width for row in rows]
    path_at = max(range(width), key=lambda at: len({row[at] for row in rows if names.find(row[at])}))
    spaced = lists.is_spaced(texts[body[0]], delimiter)
    for line in lines[: lines.index(body[0])]:
        header = [cell.strip().lower() for cell in cells[line]]
        if 1 < len(header) == width - 1:  # CelebA's has no cell for the files
            header.insert(0, "")
        if len(header) >= width and all(header[1:width]) and _is_header(header, rows, path_at):
            header[path_at] = header[path_at] or "path"
            return Head(line, delimiter, header, path_at, spaced), True
    return Head(lines[0] - 1, delimiter, [f"column{at + 1}" for at in range(width)], path_at, spaced), False


def _fitness(texts: Iterable[str], delimiter: str, names: Names) -> tuple[int, int]:
    """Return how many lines name a file if they are split so, and how many of those have the same several cells."""
    rows = [lists.unquoted(text, delimiter) for text in texts]
    naming = [row for row in rows if any(map(names.find, row))]
    widths = Counter(len(row) for row in naming or rows if len(row) > 1)
    return len(naming), max(widths.values(), default=0)


def _is_header(cells: list[str], rows: list[list[str]], path_at: int) -> bool:
    """Tell whether a line is unlike the rows below it. A row whose file is missing must not pass for a header."""
    if cells[path_at] in PATH_COLUMNS:
        return True
    if FILE_NAME.fullmatch(cells[path_at]):
        return False
    above_numbers = [cell for cell, *column in zip(cells, *rows, strict=False) if all(map(_NUMBER.fullmatch, column))]
    if above_numbers:
        return not any(map(_NUMBER.fullmatch, above_numbers))
    names = [row[path_at] for row in rows]
    if all(map(FILE_NAME.fullmatch, names)):
        return True
    return any(map(_PART_OF_A_NAME.search, names)) and not _PART_OF_A_NAME.search(cells[path_at])


def lists_samples(content: ListData, names: Names) -> bool:
    """Tell from its start whether most rows of a file name samples, and several."""
    if not content.name.lower().endswith(".parquet"):
        start = content.data[:PROBED_BYTES].decode("utf-8-sig", "replace").splitlines()[:PROBED_LINES]
        content = replace(content, data="\n".join(start).encode())
    try:
        columns = read_sheet(content, names).columns.values()
    except DataError:  # which must not hide a list
        words = re.split(r'[\s,;|"]+', content.data[:PROBED_BYTES].decode(errors="replace"))
        return len(set(filter(names.find, words))) > 1
    for cells in columns:
        naming = list(filter(names.find, cells[:PROBED_LINES]))
        if len(set(naming)) > 1 and 2 * len(naming) > len(cells[:PROBED_LINES]):
            return True
    return False


def _is_file_name(cell: str | int) -> bool:
    return bool(FILE_NAME.fullmatch(str(cell).strip()))


def path_columns(sheet: Sheet, names: Names) -> list[str]:
    """Return the column that names the samples, if there is one, and then the further ones that hold paths."""
    stated = [name for name in PATH_COLUMNS if name in sheet.columns][:1]
    counts = {}
    paths = []
    for name, cells in sheet.columns.items():
        if name in stated:
            continue
        distinct = {cell for cell in cells if isinstance(cell, str | int) and cell != ""}
        naming = distinct
        if stated:  # then only further paths are sought, and most cells need no look-up
            naming = set(filter(_is_file_name, distinct))
        naming = set(filter(names.find, naming))
        counts[name] = len(naming)
        if 2 * sum(map(_is_file_name, naming)) > len(distinct):
            paths.append(name)
    most = max(counts.values(), default=0)
    if not most and not stated:
        return []
    best = stated or [name for name in counts if counts[name] == most]
    best = [name for name in best if name in paths][:1] or best

    def differs(name: str) -> bool:
        return any(map(ne, map(names.find, sheet.columns[name]), map(names.find, sheet.columns[best[0]])))

    for other in filter(differs, best[1:]):
        raise DataError(f"{sheet.content}: both {best[0]!r} and {other!r} name files; call the right column `path`")
    return [best[0], *(name for name in paths if name != best[0] and differs(name))]


class Rows:
    """The rows of the first table that names files, with the columns of all.

    Attributes:
        found: The files that each row may mean.
        values: The columns that are fields.
        paths: The columns whose cells name further files.
        maybe_label: The column that is the label if its texts are class folders.
    """

    def __init__(self, contents: Sequence[ListData], names: Names) -> None:
        self.names = names
        sheets = [read_sheet(content, names) for content in contents]
        naming = [path_columns(sheet, names) for sheet in sheets]
        if not any(naming):
            example = next(iter(names.paths.values()), "").rpartition("/")[2]
            raise DataError(f"{contents[0]}: no column names samples, such as {example!r}; name another table")
        first = next(at for at, columns in enumerate(naming) if columns)
        self._sheet = sheets.pop(first)
        self.key, *_ = columns = naming.pop(first)
        if not self._sheet.lines:
            raise DataError(f"{self._sheet.content} has no rows; name another table")
        self._places = list(range(len(self._sheet.lines)))
        self.found = list(map(names.find, self._sheet.columns[self.key]))
        self.values: dict[str, list[Any]] = {}
        self.paths: dict[str, list[Any]] = {}
        self.maybe_label = "label"
        self._add(self._sheet, columns, self._places, "")
        for sheet, columns in zip(sheets, naming, strict=True):
            self._join(sheet, columns)

    def where(self, row: int, cell: object = None) -> str:
        """Say where a row is and what it names, for messages."""
        place = self._places[row]
        return f"{self._sheet.where(place)} ({cell or self._sheet.columns[self.key][place]})"

    def keep(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        self._places = [self._places[row] for row in rows]
        self.found = [self.found[row] for row in rows]
        for columns in (self.values, self.paths):
            columns.update({name: [cells[row] for row in rows] for name, cells in columns.items()})

    def keep_split(self, split: str | None) -> None:
        """Keep the rows whose column `split` has the split. Several splits need one to be named."""
        if "split" not in self.values or split == ALL_SPLITS:
            return
        cells = [str(value).strip() for value in self.values["split"]]
        meant = set(meant_splits(set(cells), split, self._sheet.content.name))
        self.keep([row for row, cell in enumerate(cells) if cell in meant])

    def all_files(self) -> list[int]:
        """Return the files that the rows may mean. Each row must have one."""
        for row, found in enumerate(self.found):
            self.only(row, found[:1], str)
        return sorted({file for found in self.found for file in found})

    def only(self, row: int, found: Iterable[int], name_of: Callable[[int], str], cell: object = None) -> int:
        """Return the one sample or file that a row names."""
        distinct = sorted(set(found))
        if len(distinct) == 1:
            return distinct[0]
        where = self.where(row, cell)
        if not distinct:
            raise DataError(f"{where} names a file that is not among the samples; add the file, or remove the row")
        raise DataError(f"{where} may mean {listed(map(name_of, distinct))}; choose by split= or pattern=")

    def _join(self, sheet: Sheet, columns: list[str]) -> None:
        """Add a table's columns by the ids in the first column, or by the files."""
        own_ids, ids = (next(iter(table.columns.values()), []) for table in (self._sheet, sheet))
        by_id = _partners(([str(own_ids[place]).strip()] for place in self._places), ([str(id).strip()] for id in ids))
        partners = by_id
        if columns:
            partners = _partners(self.found, map(self.names.find, sheet.columns[columns[0]]))
            if all(by_id) and by_id != partners and sheet.columns[columns[0]] is ids:
                raise DataError(f"{sheet.content}: its first column may name files or ids; join the tables yourself")
        if not all(partners):
            where = self.where(partners.index([]))
            raise DataError(f"{where} has no row in {sheet.content}; add one, or name the shorter table first")
        self.keep([row for row, own in enumerate(partners) for _ in own])
        places = [place for own in partners for place in own]
        self._add(sheet, columns or list(sheet.columns)[:1], places, f"{PurePosixPath(sheet.content.name).stem}_")

    def _add(self, sheet: Sheet, naming: list[str], places: Sequence[int], prefix: str) -> None:
        """Make fields of a table's columns. Where their names say nothing or are taken, they get the `prefix`."""
        key, *paths = naming
        if key.endswith(f"_{HUB_COLUMN}"):
            paths = naming
        after = [name for name in list(sheet.columns)[list(sheet.columns).index(key) :] if name not in naming]
        lone = after[0] if len(after) == 1 and not sheet.has_header else None
        fields = {name: "label" if name == lone else name for name in sheet.columns if name not in naming}
        values = sheet.values(fields)
        splits = SPLIT_TABLES.get(PurePosixPath(sheet.content.name).stem)
        if splits and len(after) == 1 and set(values[after[0]]) <= set(range(len(splits))):
            values["split"] = [splits[number] for number in values.pop(after[0])]
        elif lone and set(map(type, values[lone])) - {type(None)} == {int}:
            values["label"] = values.pop(lone)
        elif not sheet.has_header and after and "label" not in self.values:
            self.maybe_label = prefix + after[0]
        for name, cells in [*values.items(), *((name, sheet.columns[name]) for name in paths)]:
            field = name.removesuffix(f"_{HUB_COLUMN}")
            if field in self.values or field in self.paths or (not sheet.has_header and name in after + paths):
                field = prefix + field
            (self.paths if name in paths else self.values)[field] = [cells[place] for place in places]


def _partners(wanted: Iterable[Iterable[Any]], offered: Iterable[Iterable[Any]]) -> list[list[int]]:
    """Return for each wanted row the offered ones that have any of its marks."""
    places = defaultdict(list)
    for place, marks in enumerate(offered):
        for mark in marks:
            places[mark].append(place)
    return [sorted({place for mark in marks for place in places.get(mark, ())}) for marks in wanted]
