"""Prints results. Keys and names are users' text, so nothing in them acts as markup or a control code."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from anyrec.display.text import escaped
from anyrec.keys import printable

Report = TypeVar("Report")

UNLIMITED_WIDTH = 10_000


def say(*lines: object) -> None:
    """Print lines on standard output."""
    for line in lines:
        print(escaped(str(line)))


def note(line: str) -> None:
    """Print a line on standard error."""
    print(escaped(line), file=sys.stderr)


def show(report: Report, print_in_words: Callable[[Report], None], is_json: bool) -> None:
    """Print a report, which is a dataclass, in words or as JSON."""
    if is_json:
        as_json(vars(report))
    else:
        print_in_words(report)


def as_json(report: Mapping[str, Any]) -> None:
    """Print a report as JSON."""
    print(json.dumps(report, indent=1, default=printable, allow_nan=False))


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print aligned columns. Without a header, the first column names the rows."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    rows = list(rows)
    columns = [Column(name, overflow="fold") for name in header or [""] * len(rows[0])]
    grid = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        texts = [Text(escaped(str(value))) for value in row]
        if not header:
            texts[0].stylize("bold")
        grid.add_row(*texts)
    console = Console()
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH  # so that a log or a pipe gets whole lines
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
