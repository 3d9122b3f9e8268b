"""Finds the splits among keys, paths and variables, and names what each holds as all the others do."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from anyrec.keys import ByteKeys
from anyrec.layouts.decide import several_splits
from anyrec.layouts.labels import class_order, classes_by_split, label_in, numbered
from anyrec.layouts.names import ALL_SPLITS, TRAINING, split_of, without_split_word
from anyrec.layouts.pairing import probed_rows
from anyrec.layouts.patterns import Pattern
from anyrec.layouts.splits import is_meant, no_such_split, places_of, split_names
from anyrec.layouts.templates import Template, names_of, text_of, texts_of
from anyrec.schema import Array

Splits: TypeAlias = Mapping[str, Mapping[int, str]]  # each split's names by their rows, without the split's word


def splits_among(names: ByteKeys, split: str | None) -> Splits:
    """Return the splits that the names speak of. A lone one counts only if `split` asks for one."""
    if split == ALL_SPLITS:
        split = None
    spoken = [split_of(text_of(names.at(row))) for row in probed_rows(len(names)).tolist()]
    if split is None and not any(spoken):
        return {}
    paths = texts_of(names)
    places = places_of(paths, split)
    splits: dict[str, dict[int, str]] = defaultdict(dict)
    if places:
        for row, place in enumerate(places):
            if place:
                splits[place.name][row] = _unsplit(paths[row], place.start, place.name)
    elif 2 * spoken.count(None) < len(spoken) and len(set(spoken) - {None}) > (split is None):
        for row, path in enumerate(paths):
            splits[split_of(path) or ""][row] = _unsplit(path)
        splits.pop("", None)
    return splits


def _unsplit(path: str, start: int = 0, folder: str = "") -> str:
    """Take the first split's word from `start` on out of a path, and its folder if that says nothing else."""
    parts = path[start:].split("/")
    at = 0
    if not folder:
        at = next((at for at, part in enumerate(parts) if split_of(part)), 0)
    rest = without_split_word(parts[at])
    if at + 1 < len(parts) and (rest == folder or not any(map(str.isalpha, rest))):
        del parts[at]
    else:
        parts[at] = rest or "data"
    return path[:start] + "/".join(parts)


def meant_splits(names: Collection[str], split: str | None, where: str) -> list[str]:
    """Return the names that `split` means. Several splits are refused without it, and for "all", which `open` joins."""
    if split is None or split == ALL_SPLITS:
        if len(split_names(names)) > 1:
            raise several_splits(where, split_names(names))
        return list(names)
    meant = [name for name in names if name == split or is_meant(split, name)]
    if not meant:
        raise no_such_split(where, split, names)
    return meant


def names_in(splits: Splits, meant: Sequence[str], stored: ByteKeys, pattern: str | None) -> ByteKeys:
    """Return a name for each row, which is empty outside the meant splits.

    They stay as stored where they would else be alike, or where the pattern is meant for the stored ones.
    """
    own = {row: name for split in meant for row, name in splits[split].items()}
    if len(set(own.values())) < len(own) or (pattern and not _matches_any(Pattern(pattern), own.values())):
        own = {row: text_of(stored.at(row)) for row in own}
    return names_of([own.get(row, "") for row in range(len(stored))])


def _matches_any(pattern: Pattern, names: Collection[str]) -> bool:
    return any(map(pattern.match, names_of(list(names)).stored()))


def largest_split(splits: Splits) -> tuple[ByteKeys, list[int]]:
    """Return the names by which all splits are judged, so that they are read alike, and their rows."""
    largest = max(splits, key=lambda split: len(splits[split]))
    rows = {
        name: row for split in splits if split_of(split) == split_of(largest) for row, name in splits[split].items()
    }
    return names_of(list(rows)), list(rows.values())


def labels_of(template: Template, splits: Splits, stored: ByteKeys, known: Sequence[str]) -> tuple[Array, list[str]]:
    """Return the samples' labels by the pattern's `{label}`, and the class names, which all splits number alike."""
    pattern = template.pattern
    by_split = classes_by_split(pattern, texts_of(stored))
    for split in splits:
        names = texts_of(names_in(splits, [split], stored, pattern.text))
        found = class_order(pattern, filter(None, (label_in(pattern, name) for name in names)))
        if found:
            by_split[split] = found
    rows = np.max(list(template.fields.values()), axis=0).tolist()
    labels = [label_in(pattern, text_of(template.names.at(row))) or "" for row in rows]
    own = class_order(pattern, labels)
    numbers = {name: number for number, name in enumerate(own)}
    return numbered(np.array([numbers[label] for label in labels], np.int64), own, by_split, known)


def variables_by_split(names: Collection[str]) -> dict[str, list[str]]:
    """Return the variables in each split. Beside `x_test` alone, `x` is for training."""
    splits = defaultdict(list)
    for name in names:
        splits[split_of(name) or ""].append(name)
    rest = splits.pop("", [])
    held_out = [name for split in splits.keys() - {"query"} for name in splits[split]]
    if not splits.keys() & TRAINING and not set(rest).isdisjoint(map(_unsplit, held_out)):
        splits["train"] = rest
    return splits


def field_names(variables: Sequence[str], shared: Sequence[str]) -> list[str]:
    """Return the names of one split's variables without its word, and then the shared ones, if all stay distinct."""
    names = [*(_unsplit(name) if split_of(name) else name for name in variables), *shared]
    if len(set(names)) < len(names):
        return [*variables, *shared]
    return names
