"""Tells from their names whether files are the shards of one thing, and whether one is missing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anyrec.layouts.names import sounds_like_a_counter, sounds_like_a_variant

ID_DIGITS = 7  # as fastMRI's scans have

_PARTITION = r"(?<==)[^/]*(?=/)"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = r"[0-9a-f]{16,}|(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8}"
_UNORDERED = re.compile(rf"{_PARTITION}|(?<![a-z0-9])(?:{_UUID}|{_HASH})(?![a-z0-9])")
_NUMBER = re.compile(r"(?<!\.h)(?<!\.hdf)(\d+)")
_ID = re.compile(rf"(?<!\d)[1-9]\d{{{ID_DIGITS - 1},}}(?=\.\w+$)")
_COUNTED = re.compile(r"-\d{5}-of-\d{5}")


class _Counter(NamedTuple):
    """A place in the names at which their numbers differ."""

    before: str  # of the first name
    after: str
    numbers: list[int]  # sorted
    width: int  # to which they are padded


def shape_of(name: str) -> str:
    """Return a path with `@` for its hashes and the values of its partitions, and `#` for its numbers."""
    return _NUMBER.sub("#", _UNORDERED.sub("@", name))


def against_shards(names: Sequence[str]) -> str:
    """Say why these files are not plainly all the shards of one thing."""
    if len(names) < 2 or _are_recordings(names):
        return ""
    shape = shape_of(names[0])
    for name in names:
        if shape_of(name) != shape:
            return f"{names[0]} and {name} are not named like shards of one dataset"
    for counter in _counters(names):
        if not _may_count(counter):
            return f"{names[0]} and {names[-1]} may be versions or sizes of the same samples, and no shards"
    return gap_in(names)


def _are_recordings(names: Sequence[str]) -> bool:
    """Tell whether the files lie in one folder, and each ends in a long number of its own."""
    ids = {found[0] for found in map(_ID.search, names) if found}
    return len(ids) == len(names) and len({name.rpartition("/")[0] for name in names}) == 1


def _counters(names: Sequence[str]) -> Iterator[_Counter]:
    pieces = [_NUMBER.split(_UNORDERED.sub("@", name)) for name in names]
    for at in range(1, len(pieces[0]), 2):
        numbers = sorted({int(own[at]) for own in pieces})
        if len(numbers) > 1:
            width = min(len(own[at]) for own in pieces)
            yield _Counter("".join(pieces[0][:at]), "".join(pieces[0][at + 1 :]), numbers, width)


def _may_count(counter: _Counter) -> bool:
    if sounds_like_a_variant(counter.before, counter.after):
        return False
    return _is_a_run(counter) or counter.width >= ID_DIGITS or sounds_like_a_counter(counter.before)


def _is_a_run(counter: _Counter) -> bool:
    """Tell whether numbers count from the start, or leave room for counting as `00100` does. `n01440764` is an id."""
    return counter.numbers[0] <= 1 or (counter.width > len(str(counter.numbers[-1])) and counter.numbers[-1] < 10**6)


def gap_in(names: Sequence[str], is_wanted: Callable[[str], bool] = bool) -> str:
    """Say which wanted shard is missing between others. Spark leaves gaps, and `-of-` is checked by the total."""
    by_shape = defaultdict(list)
    for name in names:
        if not _UNORDERED.search(name.rpartition("/")[2]) and not _COUNTED.search(name):
            by_shape[shape_of(name)].append(name)
    for counter in (counter for own in by_shape.values() for counter in _counters(own)):
        if not (_is_a_run(counter) and _may_count(counter)):
            continue
        for number in sorted({number + 1 for number in counter.numbers[:-1]}.difference(counter.numbers)):
            name = f"{counter.before}{number:0{counter.width}}{counter.after}"
            if is_wanted(name):
                return f"{name} is missing between the numbered files; fetch it, or list those that are there"
    return ""
