"""Results on standard output. Keys and names are users' text, so nothing in them acts as markup or a control code."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anyrec.keys import printable


def plain(text: object) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(*lines: object) -> None:
    for line in lines:
        print(plain(line))


def note(line: str) -> None:
    print(plain(line), file=sys.stderr)


def as_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=1, default=printable, allow_nan=False))


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    rows = list(rows)
    names = header or [""] * len(rows[0])
    grid = Table(*(Column(name, overflow="fold") for name in names), box=None, show_header=bool(header), pad_edge=False)
    for first, *rest in rows:
        grid.add_row(Text(plain(first), style="" if header else "bold"), *(Text(plain(cell)) for cell in rest))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # so that a log or a pipe gets whole lines
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
