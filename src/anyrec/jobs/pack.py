"""Ordinary files, from a folder tree or a list, as a feed."""

import dataclasses
import marshal
import mmap
import os
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import xxhash

from anyrec.codecs.picture import describe
from anyrec.codecs.picture_files import SUFFIXES, header
from anyrec.errors import DataError, NotFoundError, UsageError
from anyrec.imaging.faults import faults
from anyrec.jobs.feed import Feed
from anyrec.jobs.lists import Lst, Parser, Row, Table
from anyrec.jobs.trees import Companions, class_names, files_below
from anyrec.schema import Array, Picture, Style, spread
from anyrec.threads import Pool
from anyrec.writing.draft import Item

PACKED = Style(exif=True, vouched=True)  # by `check`, before it is written
SLOW_READ = 200e-6  # seconds


@dataclass(frozen=True)
class Files:
    source: Path
    root: Path | None = None
    field: str | None = None
    companions: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    masks: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    known_classes: tuple[str, ...] | None = None  # their numbers are kept
    new_classes: bool = True  # whether others may follow them
    number_labels: bool = False  # whether a list's text labels are class names

    def open(self) -> "FileFeed":
        return FileFeed(self)


class _Spool:
    """Rows in a temporary file, so that a long list takes eight bytes of memory per row."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._bounds = array("q", [0])
        with tempfile.TemporaryFile() as file:
            for row in rows:
                self._bounds.append(self._bounds[-1] + file.write(marshal.dumps(tuple(row), 2)))
            file.flush()
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        self.digest = xxhash.xxh3_128_hexdigest(self._data)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Row:
        return Row._make(marshal.loads(self._data[self._bounds[index] : self._bounds[index + 1]]))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


class FileFeed(Feed):
    def __init__(self, files: Files) -> None:
        self._files, self._field, source = files, files.field or "image", files.source
        self.masks = files.masks
        self._companions = {name: Companions(folder) for name, folder in files.companions.items()}
        for path in (source, *files.companions.values()):
            if not path.exists():
                raise NotFoundError(f"{path}: no such file or folder; check the path")
        self._parsers: dict[str, Parser] = {}
        names: list[str] = []
        if source.is_dir():
            self._root, names = str(source), class_names(source)
            self._rows = _Spool(self._tree_rows(labelled=bool(names)))
        else:
            self._root = str(files.root or source.parent)
            listed = self._list()
            self._rows, self._parsers = _Spool(listed.rows()), listed.parsers()
            if self._parsers.get("label") is str and files.number_labels:
                names = sorted({row.cells["label"].strip() for row in self._rows})
        if not len(self._rows):
            raise DataError(f"{source} holds no {'files' if self._field == 'data' else 'pictures'} to pack")
        self._number_classes(names)
        self.item_bytes = max(self.item_bytes, *map(self._size, spread(len(self), 16).tolist()))
        fields = [self._field, *self._companions, *self._parsers]
        if len(set(fields)) < len(fields):
            raise UsageError(
                f"two fields have the same name among {fields}; rename a column, or change --field or --with"
            )
        if files.field is None and all(map(self._is_palette, self._rows)):
            raise UsageError(
                f"{source} holds only palette pictures. Pass --field mask if their indices are class ids, "
                "or --field image if their colours are meant"
            )

    def _list(self) -> Lst | Table:
        suffix = self._files.source.suffix.lower()
        if suffix not in (".lst", ".csv", ".tsv", ".txt"):
            raise UsageError(f"{self._files.source} is no folder, .lst, .csv or .tsv; `anyrec convert` takes a dataset")
        return Lst(self._files.source) if suffix == ".lst" else Table(self._files.source, self._files.texts)

    def _tree_rows(self, *, labelled: bool) -> Iterator[Row]:
        suffixes = tuple(self._files.suffixes or ([""] if self._field == "data" else SUFFIXES))
        for path in files_below(self._files.source, lambda name: name.lower().endswith(suffixes)):
            if labelled and "/" not in path:
                raise DataError(
                    f"{self._files.source / path} lies beside the class folders, so it has no label; move it into one"
                )
            yield Row(path, path, {"label": path.partition("/")[0]} if labelled else {})

    def _number_classes(self, names: list[str]) -> None:
        known = list(self._files.known_classes or ())
        new = sorted(set(names) - set(known))
        if new and not self._files.new_classes:
            raise DataError(
                f"the classes {new[:10]} are not among the {len(known)} of --classes-from; remove or rename them"
            )
        self.classes = known + new or None
        if names:
            numbers = {name: number for number, name in enumerate(known + new)}
            self._parsers["label"] = lambda name: numbers[name] if name in numbers else numbers[name.strip()]

    def _size(self, index: int) -> int:
        return sum(status.st_size for status in self._statuses(index))

    def _statuses(self, index: int) -> Iterator[os.stat_result]:
        with suppress(OSError, ValueError):  # loading reports it
            yield from map(os.stat, self._paths(self._rows[index]).values())

    def _is_palette(self, row: Row) -> bool:
        with suppress(DataError):
            return header(_read(os.path.join(self._root, row.path))).mode == "P"
        return False

    def __len__(self) -> int:
        return len(self._rows)

    def plan(self) -> object:
        return dataclasses.replace(self._files, known_classes=None), self.classes, self._rows.digest

    def version(self, indices: Array) -> object:
        digest = xxhash.xxh3_128()
        for index in indices.tolist():
            for status in self._statuses(index):
                digest.update(b"%d %d %d %d," % (index, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return digest.hexdigest()

    def key(self, index: int) -> str:
        return self._rows[index].key

    def _paths(self, row: Row) -> dict[str, str]:
        path = row.path if row.path.startswith("/") else f"{self._root}/{row.path}"
        if not self._companions:
            return {self._field: path}
        relative = os.path.relpath(path, self._root) if os.path.isabs(row.path) else row.path
        return {self._field: path} | {name: tree.of(relative) for name, tree in self._companions.items()}

    def load(self, indices: Array, pool: Pool) -> list[Item | DataError]:
        rows = [self._rows[index] for index in indices.tolist()]
        items, waits = [], []
        for row in rows[:3]:
            start = time.perf_counter()
            items.append(self._item(row))
            waits.append(time.perf_counter() - start)
        # Threads pay only where a read waits, as on a cold disk or NFS.
        return items + (pool.map(self._item, rows[3:]) if min(waits) > SLOW_READ else [*map(self._item, rows[3:])])

    def _item(self, row: Row) -> Item | DataError:
        try:
            sample = {name: self._value(name, path) for name, path in self._paths(row).items()}
            cells = {name: parse(row.cells[name]) for name, parse in self._parsers.items()}
            return Item(row.key, sample | cells, row.number)
        except DataError as error:
            return self._located(error, row)

    def _value(self, name: str, path: str) -> Picture | bytes:
        is_picture = name != "data" and (name == self._field or path.lower().endswith(SUFFIXES))
        return Picture(_read(path), style=PACKED) if is_picture else _read(path)

    def check(self, indices: Array, items: list[Item | DataError]) -> list[Item | DataError]:
        pictures = [
            (at, name, value)
            for at, item in enumerate(items)
            if isinstance(item, Item)
            for name, value in item.sample.items()
            if isinstance(value, Picture)
        ]
        found = faults([cast(bytes, picture.data) for _, _, picture in pictures])
        for (at, name, picture), fault in zip(pictures, found, strict=True):
            if isinstance(item := items[at], Item) and name != self._field:
                is_mask = not {name, self._field}.isdisjoint(("mask", *self.masks))
                fault = fault or (_size_fault(item.sample[self._field], picture) if is_mask else None)
                fault = fault and DataError(f"its {name}: {fault}")
            if fault and isinstance(item, Item):
                items[at] = self._located(fault, self._rows[indices[at]])
        return items

    def _located(self, error: DataError, row: Row) -> DataError:
        where = f"{self._files.source}, line {row.line} ({row.path})" if row.line else f"{self._root}/{row.path}"
        return DataError(f"{where}: {error}")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, ValueError) as error:
        raise DataError(f"cannot read the file ({error})") from None


def _size_fault(first: Any, second: Picture) -> DataError | None:
    if isinstance(first, Picture) and (one := describe(first))[:2] != (two := describe(second))[:2]:
        return DataError(f"the size is {two.width}x{two.height}, but the picture's is {one.width}x{one.height}")
    return None
