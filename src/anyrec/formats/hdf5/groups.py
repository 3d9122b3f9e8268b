"""Reads HDF5 files that have a group for each sample."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anyrec.errors import DataError, FormatError
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.hdf5.path_source import PROBES, PathSource
from anyrec.formats.hdf5.reader import Hdf5
from anyrec.formats.shared.attributes import attributes_of, with_attributes
from anyrec.formats.variables import Variable, Variables
from anyrec.keys import as_bytes, as_key
from anyrec.layouts.keys import are_sample_groups, may_be_fields_of_one
from anyrec.layouts.names import split_of
from anyrec.layouts.splits import is_meant
from anyrec.schema import Key, Options, Shape, evenly_spaced
from anyrec.sources.base import Source
from anyrec.sources.facts import SourceInfo

MAX_SEARCHED_GROUPS = 16  # of the root's members, for the one that holds the samples


class Groups(Dialect):
    """Takes each numbered group for a sample, and the arrays in it for its fields."""

    name = "groups"

    def detect(self, container: Hdf5) -> Evidence | None:
        parent = _parent_of_samples(container)
        if parent is None:
            return None
        names = _some_names(parent)
        if len(set(map(split_of, names)) - {None}) > 1 or not _is_one_sample(parent[names[0]]):
            return None
        if not are_sample_groups(names, _shapes(parent, names)):
            return None
        return Evidence(Strength.FITS, f"/{parent.path} holds numbered groups of one layout")

    def open(self, container: Hdf5, options: Options) -> Source:
        parent = _parent_of_samples(container)
        if parent is None:
            raise FormatError(f"{container.file.name} has no numbered groups; try without dialect=")
        source = _GroupSource(container, parent, options)
        left_out = [name for name in container if parent is not container and name != parent.path]
        source.info = SourceInfo(keyed=True, left_out=left_out, inferred=[f"each group in /{parent.path} is a sample"])
        if options.split and is_meant(options.split, parent.path):
            source.info = replace(source.info, split=options.split)
        return with_attributes(source, attributes_of(container, {}, [parent.path]), options)


def _some_names(group: Hdf5) -> list[str]:
    names = list(group)
    return [names[at] for at in evenly_spaced(len(names), 64)]


def _shapes(parent: Hdf5, names: list[str]) -> Iterator[Shape]:
    for at in evenly_spaced(len(names), PROBES):
        group = parent.member(names[at])
        if isinstance(group, Variables):
            yield from (leaf.shape for _, leaf in group.leaves())


def _parent_of_samples(root: Hdf5) -> Any:
    """Return the root or its one group that holds the samples, or None."""
    is_wrapper = len(root) == 1 and _holds_samples(next(iter(root.values())))
    if _holds_samples(root) and not is_wrapper:
        return root
    members = [root[name] for name in list(root)[:MAX_SEARCHED_GROUPS]]
    found = [member for member in members if _holds_samples(member)]
    if len(found) != 1:
        return None
    return found[0]


def _holds_samples(group: Variable | Variables) -> bool:
    if not isinstance(group, Variables):
        return False
    names = list(group)
    if not names or not all(re.search(r"\d", name) for name in names):
        return False
    first = group[names[0]]
    last = group[names[-1]]
    return isinstance(first, Variables) and isinstance(last, Variables) and bool(first.keys() & last.keys())


def _is_one_sample(group: Variables) -> bool:
    """Tell a sample from a group of samples, such as a person's frames."""
    if not may_be_fields_of_one(list(group)):
        return False
    members = [group[name] for name in list(group)[:MAX_SEARCHED_GROUPS]]
    return all(_is_one_sample(member) for member in members if isinstance(member, Variables))


class _GroupSource(PathSource):
    def __init__(self, root: Hdf5, parent: Hdf5, options: Options) -> None:
        from natsort import natsorted

        super().__init__(root)
        self._parent = parent
        self._names = natsorted(parent)
        self._positions = {name: at for at, name in enumerate(self._names)}
        # A copy must not miss a field that only some samples have.
        probed = evenly_spaced(len(self), len(self) if options.as_stored else PROBES).tolist()
        self.describe(((position, self._leaves(position)) for position in probed), options)

    def _leaves(self, position: int) -> dict[str, Variable]:
        group = self._parent.member(self._names[position])
        if not isinstance(group, Variables):
            return {}
        return {name: leaf for name, leaf in group.leaves() if leaf.kind != "object" or leaf.shape}

    def __len__(self) -> int:
        return len(self._names)

    def path(self, part: str, position: int) -> str:
        return f"{self._parent.path}/{self._names[position]}/{part}".strip("/")

    def check_may_lack(self, field: str, position: int) -> None:
        if not isinstance(self._parent.member(self._names[position]), Variables):
            raise DataError(f"{self.location(position)}: it is no group, or a link to one that is missing")

    def key(self, position: int) -> Key:
        return self._names[position]

    def find(self, key: Key) -> list[int]:
        position = self._positions.get(str(as_key(as_bytes(key))))
        if position is None:
            return []
        return [position]

    def location(self, position: int) -> str:
        return f"{self._parent.file.name}, group {self._names[position]}"
