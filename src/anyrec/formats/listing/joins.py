"""Joins tables into rows that each name a sample, and settles what their columns mean."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from anyrec.errors import DataError
from anyrec.formats.listing.lists import Content
from anyrec.formats.listing.sheets import Names, Sheet, path_columns, read_sheet
from anyrec.layouts.decide import listed, several_splits
from anyrec.layouts.names import ALL_SPLITS, HUB_COLUMN, SPLIT_TABLES
from anyrec.layouts.splits import is_meant, no_such_split, split_names


class Rows:
    """The rows of the first table that names files, with the columns of all.

    Attributes:
        found: The files that each row may mean.
        values: The columns that are fields.
        paths: The columns whose cells name further files.
        maybe_label: The column that is the label if its texts are class folders.
    """

    def __init__(self, contents: Sequence[Content], names: Names) -> None:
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
        splits = split_names(set(cells))
        if split is None and len(splits) > 1:
            raise several_splits(self._sheet.content.name, splits)
        meant = {name for name in set(cells) if split is None or is_meant(split, name)}
        if not meant:
            raise no_such_split(self._sheet.content.name, str(split), splits)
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
        values = {name: sheet.values(name, field) for name, field in fields.items()}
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
