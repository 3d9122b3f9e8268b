"""Keeps training and held-out samples apart, by the folders or the starts of their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from anyrec.errors import UsageError
from anyrec.layouts.decide import listed, several_splits
from anyrec.layouts.names import ALL_SPLITS, SPLITS, TRAINING, is_only_a_split, split_of
from anyrec.schema import evenly_spaced

PROBES = 192
_SPELLINGS = {spelling for spellings in SPLITS.values() for spelling in spellings}
_FIRST_WORD = re.compile(r"[A-Za-z]+")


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


class Place(NamedTuple):
    """Where a path names its split."""

    name: str
    start: int
    is_folder: bool


def places_of(paths: Sequence[str], split: str | None) -> list[Place | None] | None:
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


def _split_folders(children: Mapping[str, set[str]], split: str | None) -> dict[str, Place]:
    """Return the outermost split that each folder is, or lies in."""
    places: dict[str, Place] = {}
    for parent, names in children.items():
        above = places.get(parent[:-1])
        if above:
            places |= {parent + name: above for name in names}
            continue
        own = mixed_splits(names)
        if split is not None and not any(is_meant(split, name) for name in own):
            own += [name for name in names if is_meant(split, name) and (name == split or _may_be_lone(name, names))]
        places |= {parent + name: Place(name, len(parent), is_folder=True) for name in own}
    return places


def _may_be_lone(name: str, siblings: Collection[str]) -> bool:
    return len(siblings) == 1 or is_only_a_split(name)


def _place_in_name(path: str) -> Place | None:
    start = path.rfind("/") + 1
    word = _FIRST_WORD.match(path, start)
    if word and word[0].lower() in _SPELLINGS:
        return Place(word[0], start, is_folder=False)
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
    if split is None:
        raise several_splits(where, split_names(names))
    meant = {name for name in names if is_meant(split, name)}
    if not meant:
        raise no_such_split(where, split, names)
    chosen = {row: place for row, place in enumerate(places) if place and place.name in meant}
    if len(meant) > 1:
        return {row: paths[row] for row in chosen}
    return {row: _without_folder(paths[row], place) for row, place in chosen.items()}


def _without_folder(path: str, place: Place) -> str:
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
