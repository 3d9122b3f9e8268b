"""Finds the pairs of samples that are the same or nearly so, within one scanned dataset or between two."""

from typing import NamedTuple

import numpy as np

from anyrec.keys import Lookup
from anyrec.schema import Array
from anyrec.tools.scan import DatasetScan, near_pairs

Distances = dict[tuple[int, int], float | None]  # two positions, and their distance or None for the very same content

NOT_FOUND = -1


def find_pairs(scan: DatasetScan, other: DatasetScan | None) -> tuple[Distances, Distances, Array]:
    """Return the duplicates (the lower position first), the leaks (ours first), and the positions that stay.

    It searches until nothing more is dropped, as the few neighbours of one search may all lie in a smaller group.
    """
    duplicates: Distances = {}
    leaks: Distances = {}
    kept = _valid_positions(scan)
    while True:
        new_duplicates = _duplicates(_Samples(scan, kept))
        new_leaks = _leaks(_Samples(scan, kept), _Samples(other, _valid_positions(other))) if other else {}
        duplicates |= new_duplicates
        leaks |= new_leaks
        dropped = _dropped(new_duplicates, new_leaks, scan.rests)
        if not dropped:
            return duplicates, leaks, kept
        kept = np.setdiff1d(kept, list(dropped))


class _Samples(NamedTuple):
    scan: DatasetScan
    positions: Array

    def first_with(self, hashes: Array) -> Array:
        """Return the position of the first sample that has each hash, or NOT_FOUND."""
        backwards = self.positions[::-1]
        found = Lookup(lambda: self.scan.hashes[backwards]).last(hashes)
        return np.append(backwards, NOT_FOUND)[found]  # the lookup's -1 picks the last

    def distinct_images(self) -> Array:
        """Return those with a signature, without their exact copies, which would push out all other neighbours."""
        positions = self.positions[self.scan.has_signature[self.positions]]
        return np.asarray(positions[self.first_with(self.scan.hashes[positions]) == positions])


def _duplicates(samples: _Samples) -> Distances:
    scan, positions = samples
    originals = samples.first_with(scan.hashes[positions])
    _, firsts, kinds = np.unique(scan.hashes[positions] ^ scan.rests[positions], return_index=True, return_inverse=True)
    twins = positions[firsts[kinds]]  # with the same texts too
    originals = np.where(twins != positions, twins, originals)
    is_copy = originals != positions
    pairs = _exact_pairs(originals[is_copy], positions[is_copy])
    distinct = samples.distinct_images()
    for one, other, distance in near_pairs(scan.signatures, distinct, scan.signatures, distinct):
        if one != other:
            pairs[min(one, other), max(one, other)] = distance
    return pairs


def _leaks(own: _Samples, other: _Samples) -> Distances:
    """Each sample that the other side has is in a pair."""
    found_back = {(ours, theirs): distance for (theirs, ours), distance in _matches(other, own).items()}
    return found_back | _matches(own, other)


def _dropped(duplicates: Distances, leaks: Distances, rests: Array) -> set[int]:
    """Drop a near duplicate only for one that stays, or a chain of them, such as a video, would leave one picture."""
    dropped = {own for own, _ in leaks}
    for (first, second), distance in sorted(duplicates.items()):
        if rests[first] == rests[second] and (distance is None or first not in dropped):
            dropped.add(second)
    return dropped


def _matches(asked: _Samples, known: _Samples) -> Distances:
    """Pair each asked sample with its first exact copy among the known, or else with those near it."""
    scan, positions = asked
    copies = known.first_with(scan.hashes[positions])
    has_copy = copies != NOT_FOUND
    pairs = _exact_pairs(positions[has_copy], copies[has_copy])
    rest = positions[~has_copy & scan.has_signature[positions]]
    for one, other, distance in near_pairs(known.scan.signatures, known.distinct_images(), scan.signatures, rest):
        pairs[one, other] = distance
    return pairs


def _exact_pairs(firsts: Array, seconds: Array) -> Distances:
    return dict.fromkeys(zip(firsts.tolist(), seconds.tolist(), strict=True))


def _valid_positions(scan: DatasetScan) -> Array:
    return np.delete(np.arange(len(scan.source)), list(scan.undecodable))
