"""Probes whether a pattern pairs up many names, as it does where its `{field}` stands for fields."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anyrec.keys import printable
from anyrec.layouts.patterns import Match, Pattern
from anyrec.schema import Array

PROBES = 192
MOST_FIELDS = 40  # more than these are classes, clips or people


class Pairing(NamedTuple):
    """What a pattern makes of some names."""

    pattern: Pattern
    examples: dict[bytes, list[Match]]  # the probed names, by field
    share: float  # of the probed names, those whose sample has the next field too

    @property
    def fields(self) -> list[str]:
        """The parts that the pattern takes for fields."""
        return [str(printable(field)) for field in self.examples]


def probed_rows(count: int) -> Array:
    """Return some rows. Even steps could meet the same field each time, so the steps follow the golden ratio."""
    if count <= PROBES:
        return np.arange(count)
    return np.unique((np.arange(PROBES) * 0.6180339887 % 1 * count).astype(np.int64))


def pairing(pattern: Pattern, probes: Sequence[bytes], count_present: Callable[[list[bytes]], int]) -> Pairing | None:
    """Return a pattern's pairing, if it gives few fields, and most names have a sibling in another."""
    by_field = defaultdict(list)
    for found in filter(None, map(pattern.match, probes)):
        by_field[found["field"]].append(found)
    most = max(map(len, by_field.values()), default=0)
    examples = {field: found for field, found in by_field.items() if len(found) >= max(2, most / 4)}
    if not 2 <= len(examples) <= MOST_FIELDS:
        return None
    groups = list(examples.values())
    siblings = [
        pattern.with_parts(following[0], pattern.parts(found))
        for group, following in zip(groups, [*groups[1:], groups[0]], strict=True)
        for found in group
    ]
    paired = count_present(siblings)
    if 2 * paired <= len(probes):
        return None
    return Pairing(pattern, examples, paired / len(probes))
