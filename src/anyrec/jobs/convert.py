"""A dataset as a feed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anyrec.codecs.picture_files import check_is_whole
from anyrec.errors import DataError, RefusedError, UsageError, accessing, located, parsing
from anyrec.jobs.feed import Feed, Item
from anyrec.keys import printable
from anyrec.opening import open_source
from anyrec.schema import Array, Key, Options, Picture
from anyrec.sources.base import Source
from anyrec.sources.views import Selected
from anyrec.threads import Pool
from anyrec.writing.stored import stored_kinds, stored_window

Result = TypeVar("Result")


@dataclass(frozen=True)
class Datasets:
    locations: tuple[str, ...]
    options: Options = Options()  # noqa: RUF009
    dialect: str | None = None
    exclude: Path | None = None

    def source(self) -> Source:
        return open_source(self.locations, self.options, self.dialect)

    def open(self) -> "SourceFeed":
        source = replace(self, options=replace(self.options, as_stored=True)).source()
        if source.left_out:
            raise DataError(
                f"{source.origins[0].files[0].name}: {', '.join(source.left_out[:10])} cannot be carried, as not "
                "every sample "
                f"has a part of it. Pass --fields {','.join(source.schema)} to leave it out"
            )
        if not len(source):
            raise DataError(f"{source.origins[0].files[0].name} holds no samples")
        kept = source if self.exclude is None else Selected(source, _not_excluded(source, self.exclude))
        return SourceFeed(kept, self)


class SourceFeed(Feed):
    def __init__(self, source: Source, origin: object) -> None:
        self._source, self._origin = source, origin
        self.classes, self.kinds, self.item_bytes = source.classes, stored_kinds(source), source.sample_bytes()
        self.masks = tuple(name for name, field in source.schema.items() if field.mask)
        self.shares_reads = source.shares_reads()

    def __len__(self) -> int:
        return len(self._source)

    def plan(self) -> object:
        versions = [file.version for origin in self._source.origins for file in origin.files]
        return self._origin, self._source.fingerprint, versions

    def version(self, indices: Array) -> object:
        return None  # the plan has it

    def key(self, index: int) -> Key | None:
        return self._source.key(index) if self._source.keyed else None

    def load(self, indices: Array, pool: Pool) -> list[Item | DataError]:
        def load(part: Array) -> list[Item | DataError]:
            window = stored_window(self._source, part, pool)
            return [self._item(index, key, sample) for index, (key, sample) in zip(part.tolist(), window, strict=True)]

        return each_or_error(load, indices)

    def _item(self, index: int, key: Key | None, sample: dict[str, Any]) -> Item | DataError:
        try:
            for value in sample.values():
                if isinstance(value, Picture) and isinstance(value.data, bytes):
                    check_is_whole(value.data)
        except DataError as error:
            return DataError(str(located(error, self._source.where(index))))
        return Item(key, sample)


def each_or_error(read: Callable[[Array], list[Result]], positions: Array) -> list[Result | DataError]:
    """A result for each position, or the error that it alone gives. Halving finds the bad ones in few reads."""
    try:
        return list(read(positions))
    except RefusedError:
        raise
    except DataError as error:
        if len(positions) == 1:
            return [DataError(str(error))]
    return [result for half in np.array_split(positions, 2) for result in each_or_error(read, half)]


def _not_excluded(source: Source, listing: Path) -> Array:
    """`listing` is the JSON of `anyrec audit` or `anyrec verify`, or has one key per line."""
    with parsing(str(listing)), accessing(listing):
        text = listing.read_text("utf-8-sig")
        is_json = text.lstrip().startswith("{")
        entries: list[Any] = (
            json.loads(text)["exclude"]
            if is_json
            else [{"key": line.strip()} for line in text.splitlines() if line.strip()]
        )
    kept = np.ones(len(source), bool)
    for entry in entries:
        key, position = entry["key"], entry.get("position", len(source))
        is_there = position < len(source) and printable(source.key(position)) == key
        if len(found := [position] if is_there else source.find(key)) != 1:
            raise UsageError(
                f"{listing} excludes the key {key!r}, which names {len(found)} samples here; "
                "is it another dataset's list?"
            )
        kept[found] = False
    return np.flatnonzero(kept)
