"""Makes labels and class names of the `{label}` in a pattern."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from anyrec.keys import as_bytes
from anyrec.layouts.names import is_only_a_split
from anyrec.layouts.patterns import Pattern
from anyrec.layouts.splits import numbered_alike, one_split, places_of, split_names
from anyrec.schema import Array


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
