"""Finds the files of a folder tree."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from anyrec.errors import DataError

log = logging.getLogger("anyrec")


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]


def class_names(root: Path) -> list[str]:
    return sorted(entry.name for entry in _visible(root) if entry.is_dir())


def files_below(root: Path, wanted: Callable[[str], bool]) -> Iterator[str]:
    """Relative paths in sorted order, following links."""
    ignored: list[str] = []
    count = 0

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        nonlocal count
        if (real := os.path.realpath(folder)) in above:
            raise DataError(f"{folder} is a link to a folder that contains it; remove the link")
        for name in sorted(entry.name + "/" * entry.is_dir() for entry in _visible(folder)):
            if name.endswith("/"):
                yield from walk(os.path.join(folder, name), prefix + name, above | {real})
            elif wanted(name):
                yield prefix + name
            else:
                count += 1
                ignored[3:] = [prefix + name]

    yield from walk(str(root), "", frozenset())
    if ignored:
        log.warning("left out %d files that are not named like pictures, such as %s", count, ", ".join(ignored[:3]))


class Companions:
    """The files of another tree, by their path without its suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._stems = lru_cache(maxsize=4096)(self._list)

    def _list(self, folder: str) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for entry in _visible(self.root / folder) if (self.root / folder).is_dir() else ():
            if not entry.is_dir():
                stems.setdefault(os.path.splitext(entry.name)[0], []).append(entry.path)
        return stems

    def of(self, relative: str) -> str:
        folder, stem = os.path.split(os.path.splitext(relative)[0])
        found = self._stems(folder).get(stem, [])
        if len(found) != 1:
            raise DataError(
                f"{self.root / folder / stem}.* must be one file to go with it, but is {sorted(found) or 'missing'}"
            )
        return found[0]
