"""Decides whether a list's column holds numbers or text, and refuses a number that can be read in two ways."""

import enum
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anyrec.errors import DataError

_INT = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_FLOAT = re.compile(r"[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf|nan", re.ASCII | re.IGNORECASE)
_DIGITS = re.compile(r"\d+", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_PAIR = re.compile(r"(0|-?[1-9]\d*)?,(0|[1-9]\d*)?", re.ASCII)
_SEPARATORS = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"


def _grouped(decimal: str, thousands: str) -> re.Pattern[str]:
    """Return the pattern of a number whose thousands are set apart.

    Plain spaces count only before a fraction, as `100 200 300` is more often several numbers.
    """
    marked = rf"([{thousands}{_SEPARATORS}]\d{{3}})+([{decimal}]\d+)?"
    spaced = rf"( \d{{3}})+[{decimal}]\d+"
    return re.compile(rf"[+-]?[1-9]\d{{0,2}}({marked}|{spaced})", re.ASCII)


_GROUPED = {".": _grouped(".", ","), ",": _grouped(",", ".")}  # by the decimal mark


class Form(enum.Enum):
    """How a cell is spelled."""

    EMPTY = enum.auto()
    TEXT = enum.auto()
    CODE = enum.auto()  # 007, which a number would spoil
    INT = enum.auto()
    FLOAT = enum.auto()  # 1e-3 or nan, with no decimal mark
    POINT = enum.auto()  # 0.125
    POINT_OR_THOUSANDS = enum.auto()  # 1.200
    COMMA = enum.auto()  # 1,05
    COMMA_OR_THOUSANDS = enum.auto()  # 1,200
    COMMA_OR_PAIR = enum.auto()  # 1,20, which may be the labels 1 and 20
    GROUPED = enum.auto()  # 1.200.000, 1,234.5 or 1 234,5


class CellColumn:
    """Notes each cell of a column, and then parses them. `decimal` is the decimal mark, if the user named one."""

    def __init__(self, name: str, delimiter: str, decimal: str | None) -> None:
        self.name = name
        self._delimiter = delimiter
        self._decimal = decimal
        self._counts: Counter[Form] = Counter()
        self._examples: dict[Form, str] = {}
        self._has_fractions = False

    def note(self, cell: str, line: int, times: int = 1) -> None:
        """Count how a cell is spelled."""
        form = self._form(self._ungrouped(cell))
        if form not in self._counts:
            self._examples[form] = f"{cell!r} in line {line}"
        self._counts[form] += times

    @property
    def holds_numbers(self) -> bool:
        """Whether most cells are numbers, and none has digits that a number would lose."""
        texts = self._counts[Form.TEXT]
        numbers = self._counts.total() - texts - self._counts[Form.EMPTY]
        return numbers > texts and Form.CODE not in self._counts

    @property
    def oddity(self) -> str:
        """A cell of the rarest form other than an integer's, and its line."""
        return self._examples[min(self._counts.keys() - {Form.INT, Form.EMPTY}, key=self._counts.__getitem__)]

    @property
    def decimal_marks(self) -> set[str]:
        """The marks that some cell uses for decimals beyond doubt."""
        marks = set()
        if Form.POINT in self._counts:
            marks.add(".")
        if Form.COMMA in self._counts:
            marks.add(",")
        if Form.COMMA_OR_PAIR in self._counts and self._delimiter == ";":  # which is why lists have semicolons
            marks.add(",")
        return marks

    def doubt(self, marks_in_list: set[str]) -> str | None:
        """Name a stray word, or a number whose meaning neither this column nor the rest of the list shows."""
        as_text = f"pass --text {self.name} to keep the column as text"
        if Form.TEXT in self._counts:
            stray = self._examples[Form.TEXT]
            return f"the column {self.name!r} holds numbers, but also {stray}. Correct it, or {as_text}"
        for form in self._unclear_forms(self.decimal_marks or marks_in_list):
            if form in self._counts:
                return (
                    f"the marks in {self._examples[form]} may set decimals or thousands apart, or several numbers. "
                    f"Name the list's decimal mark by --decimal . or --decimal , or {as_text}"
                )
        return None

    def _unclear_forms(self, marks: set[str]) -> Iterator[Form]:
        yield Form.GROUPED
        if self._decimal:
            return
        if "," not in self.decimal_marks:
            yield Form.COMMA_OR_PAIR
        if marks != {","}:
            yield Form.COMMA_OR_THOUSANDS
        if not self._points_are_decimals(marks):
            yield Form.POINT_OR_THOUSANDS

    def parse(self, cell: str) -> int | float:
        """Return a cell's number: a float if the column has fractions, unless that would round it."""
        text = self._ungrouped(cell).replace(",", ".")
        if not text:
            raise DataError(f"its {self.name} is empty")
        if _INT.fullmatch(text) and (not self._has_fractions or abs(int(text)) > 2**53):
            return int(text)
        if self._has_fractions:
            return float(text)
        return int(float(text))

    def _points_are_decimals(self, marks: set[str]) -> bool:
        if marks:
            return marks == {"."}
        if self._delimiter in ",;":
            return self._delimiter == ","
        return Form.INT not in self._counts  # counts mix 35 with 1.200, while a program writes 35.000

    def _ungrouped(self, cell: str) -> str:
        text = cell.strip().replace("\N{MINUS SIGN}", "-")
        if self._decimal and _GROUPED[self._decimal].fullmatch(text):
            return re.sub(rf"[^-+\d{self._decimal}]", "", text)
        return text

    def _form(self, text: str) -> Form:
        if not text:
            return Form.EMPTY
        if _INT.fullmatch(text):
            return Form.INT
        if _DIGITS.fullmatch(text):
            return Form.CODE
        pointed = text
        if self._decimal != ".":
            pointed = text.replace(",", ".")
        if not _FLOAT.fullmatch(pointed):
            if any(pattern.fullmatch(text) for pattern in _GROUPED.values()):
                return Form.GROUPED
            return Form.TEXT
        number = float(pointed)
        if math.isinf(number) and text[-1].isdigit():  # an id such as 12e4567
            return Form.TEXT
        if self.name != "label" or not number.is_integer():  # a label 3.0 is the class 3
            self._has_fractions = True
        return _form_of_decimal(text)


def parsers_of(columns: Iterable[CellColumn], where: str, *, has_options: bool) -> dict[str, Callable[[str], Any]]:
    """Return the parsers of a list's columns of numbers. One column may show the decimal mark of another.

    A column in doubt is an error if the user has options that settle it. Otherwise it stays text, but for the label.
    """
    numeric = [column for column in columns if column.holds_numbers and column.name != "text"]
    marks = {mark for column in numeric for mark in column.decimal_marks}
    parsers: dict[str, Callable[[str], Any]] = {}
    for column in numeric:
        doubt = column.doubt(marks)
        if not doubt:
            parsers[column.name] = column.parse
        elif has_options:
            raise DataError(f"{where}: {doubt}")
        elif column.name == "label":
            raise DataError(f"{where}: its labels are numbers, but for {column.oddity}; correct that")
    return parsers


def _form_of_decimal(text: str) -> Form:
    if "." in text:
        if _THOUSANDS.fullmatch(text):
            return Form.POINT_OR_THOUSANDS
        return Form.POINT
    if "," not in text:
        return Form.FLOAT
    if _THOUSANDS.fullmatch(text):
        return Form.COMMA_OR_THOUSANDS
    if _PAIR.fullmatch(text):
        return Form.COMMA_OR_PAIR
    return Form.COMMA
