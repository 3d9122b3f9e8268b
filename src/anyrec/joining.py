"""Joins datasets end to end, or side by side."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import DataError, UsageError
from anyrec.schema import Array, Key
from anyrec.sources.base import Source
from anyrec.sources.joins import ConcatSource
from anyrec.sources.views import Selected
from anyrec.sources.zipped import Side, Zipped

_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}(\.gz)?$")


def concat(datasets: Sequence[Dataset]) -> Dataset:
    """Join datasets end to end, as a view.

    Args:
        datasets: Datasets with the same fields, whose class names agree.

    Example:
        >>> len(anyrec.concat([ds, anyrec.open("test.rec")]))
        24
    """
    if not datasets:
        raise UsageError("the list of datasets is empty")
    return Dataset(ConcatSource([dataset.source for dataset in datasets]))


def zip(*datasets: Dataset, **named_datasets: Dataset) -> Dataset:
    """Join datasets side by side, as a view in the first one's order.

    Samples pair by key, be it without a file's suffix, or by position where a dataset has no keys. The class
    names are those of the dataset that gives the labels.

    Args:
        *datasets: Datasets whose fields keep their names. One that is taken becomes `FIELD_2`, `FIELD_3` and so on.
        **named_datasets: Datasets whose only field becomes `NAME`, or whose several become `NAME_FIELD`. The images
            of one named `mask` are masks.

    Example:
        >>> targets = anyrec.open("test.rec", fields=["image"])
        >>> list(anyrec.zip(ds, target=targets).schema)
        ['image', 'label', 'target']
    """
    given = [Side(None, dataset.source) for dataset in datasets]
    given += [Side(name, dataset.source) for name, dataset in named_datasets.items()]
    if len(given) < 2:
        raise UsageError("zip pairs two or more datasets")
    sides = given[:1]
    leader = given[0].source
    for name, source in given[1:]:
        sides.append(Side(name, _in_order_of(leader, source)))
        if not leader.info.keyed:  # the sides that have keys must still pair by them
            leader = source
    return Dataset(Zipped(sides))


def _in_order_of(first: Source, other: Source) -> Source:
    """Return `other`, reordered so that each sample stands where its key stands in `first`."""
    one = first.info.data_name
    two = other.info.data_name
    if len(first) != len(other):
        raise DataError(f"{one} has {len(first)} samples, but {two} has {len(other)}, so they do not pair")
    if not (first.info.keyed and other.info.keyed):
        return other
    partners: Array = np.empty(len(first), np.int64)
    by_stem: dict[str, list[int]] = {}
    for position in range(len(first)):
        key = first.key(position)
        found = other.find(key)
        if not found:
            by_stem = by_stem or _by_stem(other)
            found = by_stem.get(_stem(key), [])
        if len(found) != 1:
            raise DataError(f"the key {key!r} of {one} names {len(found)} samples in {two}, so they do not pair")
        partners[position] = found[0]
    if len(np.unique(partners)) < len(partners):
        raise DataError(f"{one} repeats keys, so it does not pair with {two}")
    if (partners == np.arange(len(first))).all():
        return other
    return Selected(other, partners)


def _by_stem(source: Source) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position in range(len(source)):
        positions[_stem(source.key(position))].append(position)
    return positions


def _stem(key: Key) -> str:
    """The `.7` of `cat.7` is no suffix."""
    return _SUFFIX.sub("", str(key))
