"""Reads lists of files: im2rec's `.lst`, and CSV or TSV with a `path` column."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from anyrec.codecs.irheader import EXACT_UP_TO
from anyrec.errors import DataError

TITLE_LINES = 50
_INT = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_FLOAT = re.compile(r"[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf|nan", re.ASCII | re.IGNORECASE)
_DIGITS = re.compile(r"\d+", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    path: str
    key: str
    cells: dict[str, Any]  # as they stand in the list; a column's type is known only after its last row
    line: int = 0
    number: int | None = None  # the `.lst` index


Parser = Callable[[Any], Any]


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8, in Excel as 'CSV UTF-8'"
        ) from None
    except csv.Error as error:
        raise DataError(f"{path} is not well-formed CSV: {error}") from None


def _relative(path: str) -> str:
    return re.sub(r"^(\./+)+", "", path.strip().replace("\\", "/"))


class Lst:
    """`index TAB label [TAB label ...] TAB path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._vectors = self._fractions = self._large = False

    def rows(self) -> Iterator[Row]:
        with _text(self._path) as stream:
            for line, text in enumerate(stream, 1):
                if not (cells := [cell.strip() for cell in text.strip().split("\t")])[0]:
                    continue
                try:
                    number, labels = int(cells[0]), [float(cell) for cell in cells[1:-1]]
                except ValueError:
                    labels = []
                if not labels or not 0 <= number < 2**63 or any(2**53 <= abs(label) < np.inf for label in labels):
                    raise DataError(
                        f"{self._path}, line {line}: {text.strip()[:80]!r} is not `index TAB label TAB path`"
                    )
                self._vectors |= len(labels) > 1
                self._fractions |= not all(label.is_integer() for label in labels)
                self._large |= any(abs(label) > EXACT_UP_TO for label in labels)
                yield Row(path := _relative(cells[-1].strip('"')), path, {"label": labels}, line, number)

    def parsers(self) -> dict[str, Parser]:
        if self._vectors:
            return {"label": lambda labels: np.array(labels, np.float64 if self._large else np.float32)}
        return {"label": lambda labels: labels[0] if self._fractions else int(labels[0])}


class Table:
    """A column holds numbers if its cells do. `text` and the columns in `texts` always hold text."""

    def __init__(self, path: Path, texts: Collection[str]) -> None:
        self._path, self._texts = path, {"text", *map(str.lower, texts)}
        self._seen: dict[str, Counter[str]] = {}
        self._example: dict[tuple[str, str], str] = {}

    def _find_header(self) -> tuple[int, str, list[str]]:
        with _text(self._path) as stream:
            for above, line in enumerate(islice(stream, TITLE_LINES)):
                for delimiter in "\t,;|" if self._path.suffix.lower() == ".tsv" else ",;\t|":
                    if "path" in _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                        return above, delimiter, next(csv.reader([line], delimiter=delimiter))
        raise DataError(f"{self._path} has no header with a column `path` in its first {TITLE_LINES} lines; add one")

    def rows(self) -> Iterator[Row]:
        above, self._delimiter, header = self._find_header()
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        with _text(self._path) as stream:
            reader = csv.reader(
                islice(stream, above, None), delimiter=self._delimiter, skipinitialspace=spaced, strict=True
            )
            names = _names(next(reader))
            if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
                raise DataError(f"{self._path} has two columns named {repeated[0]!r}; rename one")
            self._seen = {name: Counter() for name in names if name not in ("", "path", "key")}
            width = max(at for at, name in enumerate(names) if name) + 1
            for cells in reader:
                if not "".join(cells).strip() or _names(cells) == names:
                    continue
                line = above + reader.line_num
                if "".join(cells[width:]).strip():
                    raise DataError(
                        f"{self._path}, line {line} has more cells than the header; "
                        f"quote those that hold {self._delimiter!r}"
                    )
                row = dict(zip(names, [*cells, *[""] * width], strict=False))
                for name in self._seen:
                    self._note(name, row[name], line)
                path = _relative(row["path"])
                yield Row(path, row.get("key", path).strip(), {name: row[name] for name in self._seen}, line)

    def _note(self, name: str, cell: str, line: int) -> None:
        kind = self._kind(cell.strip())
        self._seen[name][kind] += 1
        self._example.setdefault((name, kind), f"{cell!r} in line {line}")

    def _kind(self, cell: str) -> str:
        if not cell or _INT.fullmatch(cell):
            return "int" if cell else "empty"
        if _DIGITS.fullmatch(cell):
            return "code"  # such as 007, which a number would spoil
        if _FLOAT.fullmatch(cell):
            return "whole" if float(cell).is_integer() else "float"
        if _FLOAT.fullmatch(cell.replace(",", ".")):
            return "unclear" if _THOUSANDS.fullmatch(cell) else "comma"
        return "text"

    def parsers(self) -> dict[str, Parser]:
        return {name: self._parser(name, seen) for name, seen in self._seen.items()}

    def _parser(self, name: str, seen: Counter[str]) -> Parser:
        numbers = seen.total() - seen["text"] - seen["empty"]
        if name in self._texts or seen["code"] or numbers <= seen["text"]:
            return str
        advice = f"Correct it, or pass --text {name} to keep the column as text"
        if seen["text"]:
            raise DataError(
                f"{self._path}: the column {name!r} holds numbers, but also {self._example[name, 'text']}. {advice}"
            )
        if seen["unclear"] and (not seen["comma"] or seen["float"]):
            raise DataError(
                f"{self._path}: the comma of {self._example[name, 'unclear']} may mark decimals or thousands. {advice}"
            )
        whole = not (seen["float"] or seen["comma"] or (seen["whole"] and name != "label"))

        def parse(cell: str) -> int | float:
            if not (cell := cell.strip().replace(",", ".")):
                raise DataError(f"its {name} is empty")
            if _INT.fullmatch(cell) and (whole or abs(int(cell)) > 2**53):
                return int(cell)
            return int(float(cell)) if whole else float(cell)

        return parse


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
