"""Gives samples what the paths of their files say: keys, classes and the values of partitions."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyrec.keys import as_bytes, byte_keys
from anyrec.layouts.doubts import against_classes
from anyrec.layouts.names import is_litter, is_only_a_split
from anyrec.layouts.splits import numbered_alike
from anyrec.layouts.stems import top_folder
from anyrec.schema import Array, Column, Key, Options
from anyrec.sources.base import Source, View
from anyrec.sources.with_columns import WithColumns
from anyrec.threads import Pool

_PARTITION = re.compile(r"(?<=/)(\w+)=([^/]*)(?=/)")
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_FRACTION = re.compile(r"-?\d{1,15}(\.\d+)?")


def with_paths(whole: Source, options: Options) -> Source:
    """Key samples that are whole files by their paths, and label them where the folders plainly are classes."""
    names = [origin.name for origin in whole.info.origins]
    top = top_folder(names)
    paths = [name.removeprefix(top) for name in names]
    if options.fields or "label" in whole.schema or not all("/" in path for path in paths):
        return _Keyed(whole, paths, whole.info.classes)
    if against_classes(paths, ()):
        return _Keyed(whole, paths, None)
    folders = [path.partition("/")[0] for path in paths]
    classes = numbered_alike(sorted(set(folders)), _classes_beside(top[:-1]))
    numbers = {name: number for number, name in enumerate(classes)}
    return _Keyed(WithColumns(whole, {"label": [numbers[name] for name in folders]}), paths, classes)


def _classes_beside(folder: str) -> dict[str, list[str]]:
    """Return the folders in each split of the root that this split lies in."""
    root, name = os.path.split(folder)
    by_split: dict[str, list[str]] = {}
    for path in sorted(glob.glob("*/*/", root_dir=root) if is_only_a_split(name) else ()):
        split, own, _ = path.split("/")
        if is_only_a_split(split) and not is_litter(own):
            by_split.setdefault(split, []).append(own)
    return {split: sorted(own) for split, own in by_split.items()}


class _Keyed(View):
    def __init__(self, inner: Source, paths: Sequence[str], classes: list[str] | None) -> None:
        super().__init__(inner)
        self._paths = paths
        self._keys = byte_keys(list(map(as_bytes, paths)))
        self.info = replace(inner.info, keyed=True, find_classes=lambda: classes)

    def key(self, position: int) -> Key:
        return self._paths[position]

    def find(self, key: Key) -> list[int]:
        return self._keys.find(key)

    def column(self, field: str, pool: Pool) -> Column:
        return self.inner.column(field, pool)


def with_numbered_partitions(parts: Sequence[Source]) -> Sequence[Source]:
    """Give a field that folders such as `label=3` name as numbers, if it is one in all files."""
    texts = [_partitions_of(part) for part in parts]
    for name in texts[0]:
        values = [own.get(name, "") for own in texts]
        numbers: Array
        if all(map(_WHOLE_NUMBER.fullmatch, values)):
            numbers = np.array(list(map(int, values)), np.int64)
        elif all(map(_FRACTION.fullmatch, values)):
            numbers = np.array(list(map(float, values)))
        else:
            continue
        pairs = zip(parts, numbers, strict=True)
        parts = [WithColumns(part, {name: np.broadcast_to(number, len(part))}) for part, number in pairs]
    return parts


def _partitions_of(part: Source) -> dict[str, str]:
    named = dict(_PARTITION.findall(part.info.data_name))
    if not named or part.info.origins[0].dialect != "columns":
        return {}
    return {name: text for name, text in named.items() if name in part.schema and part.schema[name].kind == "text"}
