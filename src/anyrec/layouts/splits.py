"""Keeps training and held-out samples apart by their names, and numbers their classes alike."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from anyrec.errors import UsageError
from anyrec.keys import ByteKeys, as_bytes
from anyrec.layouts.decide import listed, several_splits
from anyrec.layouts.names import ALL_SPLITS, SPLITS, TRAINING, is_only_a_split, split_of, without_split_word
from anyrec.layouts.patterns import Pattern, Template, names_of, probed_rows, text_of, texts_of
from anyrec.schema import Array, evenly_spaced

PROBES = 192
_SPELLINGS = {spelling for spellings in SPLITS.values() for spelling in spellings}
_FIRST_WORD = re.compile(r"[A-Za-z]+")

Splits: TypeAlias = Mapping[str, Mapping[int, str]]  # each split's names by their rows, without the split's word


def is_meant(split: str, name: str) -> bool:
    """Tell whether `split=` means this folder, file, group or cell. "val" means `validation` and `val2017` too."""
    if split.lower() in _SPELLINGS:
        return split_of(name) == split_of(split)
    return name == split


def training_first(names: Iterable[str]) -> list[str]:
    """Sort splits in the order of the advice."""
    ranks = {split: rank for rank, split in enumerate(SPLITS)}
    return sorted(names, key=lambda name: (ranks.get(split_of(name) or "train"), name))


def split_names(names: Iterable[str]) -> list[str]:
    """Return a value of `split=` for each split: its own name if it has just one, and else the usual word."""
    by_split = defaultdict(set)
    for name in names:
        by_split[split_of(name) or name].add(name)
    return training_first(own.pop() if len(own) == 1 else split for split, own in by_split.items())


def no_such_split(where: str, split: str, names: Iterable[str] = ()) -> UsageError:
    """Return the error for a `split=` that chooses nothing."""
    known = listed(split_names(names))
    if known:
        return UsageError(f"{where} has no split {split!r}, only {known}")
    return UsageError(f"{where} has no split {split!r}, nor any other; leave split= out")


def subfolders(paths: Iterable[str]) -> dict[str, set[str]]:
    """Return the names of the folders in each folder, the outer ones first. A folder is "", or ends in a slash."""
    found = defaultdict(set)
    for folder in {path.rpartition("/")[0] for path in paths} - {""}:
        parent = ""
        for name in folder.split("/"):
            found[parent].add(name)
            parent += name + "/"
    return dict(sorted(found.items()))


def mixed_splits(names: Collection[str]) -> list[str]:
    """Return the siblings that are several splits. A `train` among other vehicles is a class."""
    splits = list(filter(split_of, names))
    plain = list(filter(is_only_a_split, splits))
    are_most = 2 * len(splits) > len(names)
    if len(set(map(split_of, plain))) > 1 or (are_most and len(set(map(split_of, splits))) > 1):
        return splits
    return []


class SplitPlace(NamedTuple):
    """Where a path names its split."""

    name: str
    start: int
    is_folder: bool


def places_of(paths: Sequence[str], split: str | None) -> list[SplitPlace | None] | None:
    """Return where each path names its split, or None if they are not known to hold any.

    Without `split`, only several splits count. With it, a lone one does, and so does any folder of just that name.
    """
    folders = _split_folders(subfolders(paths), split)
    if folders:
        return [folders.get(path.rpartition("/")[0]) for path in paths]
    probes = [_place_in_name(paths[at]) for at in evenly_spaced(len(paths), PROBES).tolist()]
    named = [place.name for place in probes if place]
    if 2 * len(named) <= len(probes):
        return None
    places = list(map(_place_in_name, paths))
    if split is None and len({split_of(place.name) for place in places if place}) < 2:
        return None
    return places


def _split_folders(children: Mapping[str, set[str]], split: str | None) -> dict[str, SplitPlace]:
    """Return the outermost split that each folder is, or lies in."""
    places: dict[str, SplitPlace] = {}
    for parent, names in children.items():
        above = places.get(parent[:-1])
        if above:
            places |= {parent + name: above for name in names}
            continue
        own = mixed_splits(names)
        if split is not None and not any(is_meant(split, name) for name in own):
            own += [name for name in names if is_meant(split, name) and (name == split or _may_be_lone(name, names))]
        places |= {parent + name: SplitPlace(name, len(parent), is_folder=True) for name in own}
    return places


def _may_be_lone(name: str, siblings: Collection[str]) -> bool:
    return len(siblings) == 1 or is_only_a_split(name)


def _place_in_name(path: str) -> SplitPlace | None:
    start = path.rfind("/") + 1
    word = _FIRST_WORD.match(path, start)
    if word and word[0].lower() in _SPELLINGS:
        return SplitPlace(word[0], start, is_folder=False)
    return None


def one_split(paths: Sequence[str], split: str | None, where: str) -> dict[int, str] | None:
    """Return the paths of the chosen split by their rows, or None if the paths name no splits.

    The split's folder is taken out of them, where it has only one name.

    Raises:
        SplitsError: There are several, and `split` is None or "all", for which `open` joins them.
    """
    if split == ALL_SPLITS:
        split = None
    places = places_of(paths, split)
    if places is None:
        return None
    names = {place.name for place in places if place}
    meant = set(meant_splits(names, split, where))
    chosen = {row: place for row, place in enumerate(places) if place and place.name in meant}
    if len(meant) > 1:
        return {row: paths[row] for row in chosen}
    return {row: _without_folder(paths[row], place) for row, place in chosen.items()}


def _without_folder(path: str, place: SplitPlace) -> str:
    if not place.is_folder:
        return path
    return path[: place.start] + path[place.start + len(place.name) + 1 :]


def numbered_alike(own: Sequence[str], by_split: Mapping[str, Collection[str]]) -> list[str]:
    """Return the classes of one split, so that all splits of a root give a name the same number.

    Training's come first, and then those that only held-out splits have. A split that shares no class with the others
    keeps its own numbers, as in few-shot sets. `by_split` has the classes of the splits, each in its own order.
    """
    related = [split for split in training_first(by_split) if not set(own).isdisjoint(by_split[split])]
    if not related:
        return list(own)
    training = list(by_split[related[0]])
    if split_of(related[0]) in TRAINING and set(own) <= set(training):
        return training
    if split_of(related[0]) not in TRAINING:
        training = []
    held_out = [names for names in by_split.values() if not {*own, *training}.isdisjoint(names)]
    return training + sorted(set(own).union(*held_out).difference(training))


def label_in(pattern: Pattern, name: str) -> str | None:
    """Return the class that a name has by the pattern, or None if it does not match."""
    found = pattern.match(as_bytes(name))
    return found and found["label"].decode(errors="surrogateescape")


def class_order(pattern: Pattern, labels: Iterable[str]) -> list[str]:
    """Return the distinct labels, sorted as ImageFolder sorts them, or by number for `{label:d}`."""
    if "{label:d}" in pattern.text:
        return sorted(set(labels), key=lambda label: (int(label), label))
    return sorted(set(labels))


def classes_by_split(pattern: Pattern, names: Sequence[str]) -> dict[str, list[str]]:
    """Return the classes that the pattern gives in each split of these names, even if it spells out one split."""
    places = places_of(names, None)
    if places is None:
        return {}
    general = Pattern("/".join(map(_for_any_split, pattern.text.split("/"))))
    by_split: dict[str, list[str]] = defaultdict(list)
    for split in split_names(place.name for place in places if place):
        own = one_split(names, split, "") or {}
        for spelled in (own.values(), map(names.__getitem__, own)):
            labels = filter(None, (label_in(general, name) for name in spelled))
            by_split[split] = by_split[split] or class_order(pattern, labels)
    return by_split


def _for_any_split(part: str) -> str:
    if "{" not in part and is_only_a_split(part):
        return "*"
    return part


def numbered(
    labels: Array, own: Sequence[str], by_split: Mapping[str, Collection[str]], known: Sequence[str]
) -> tuple[Array, list[str]]:
    """Return labels that count in `own` as those of all splits or shards, and the class names."""
    classes = numbered_alike(own, by_split)
    if known:
        taken = set(known)
        classes = [*known, *(name for name in own if name not in taken)]
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in own], np.int64)[labels], classes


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
