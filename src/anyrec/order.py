"""Computes order and randomness from seed, epoch and place alone, so that nothing is kept for each sample."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from anyrec.schema import Array

ROUNDS = 8
SMALL = 1 << 12  # up to here a Feistel network has too few states to shuffle evenly, and sorting is cheap

Integers = int | Array


def hashed(*words: Integers) -> Array:
    """Return a uint64 for each combination of the (broadcast) words, by SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for word in words:
        state = (state + np.uint64(0x9E3779B97F4A7C15)) ^ _as_uint64(word)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state = state ^ state >> np.uint64(31)
    return state


def uniform(*words: Integers) -> Array:
    """Return a float in [0, 1) for each combination of the words."""
    return (hashed(*words) >> np.uint64(11)) * 2.0**-53


def below(limit: Integers, *words: Integers) -> Array:
    """Return a whole number under `limit` for each combination of the words."""
    return (hashed(*words) % _as_uint64(limit)).astype(np.int64)


def permuted(places: Array, count: int, *words: int) -> Array:
    """Return what stands at `places` in the shuffle of range(count) that the words choose."""
    key = hashed(count, *words)
    if count <= SMALL:
        shuffled: Array = np.argsort(hashed(key, np.arange(count)), kind="stable")[places]
        return shuffled
    side = math.isqrt(count - 1) + 1
    found = places.astype(np.int64)
    outside = np.ones(len(places), bool)
    while outside.any():  # the square has a few cells too many; those are shuffled again until they land inside
        high, low = np.divmod(found[outside], side)
        for turn in range(ROUNDS):
            mixed = (high + below(side, low ^ hashed(key, turn).astype(np.int64))) % side
            high = low
            low = mixed
        found[outside] = high * side + low
        outside = found >= count
    return found


def _total(weights: Sequence[float]) -> float:
    """Add from left to right. `sum` rounds otherwise since Python 3.12, which would move samples between shares."""
    return reduce(operator.add, weights, 0.0)


def shares(count: int, weights: Sequence[float]) -> list[int]:
    """Divide `count` in proportion to the weights. The largest remainders round up, so none is lost."""
    exact = count * np.array(weights, float) / _total(weights)
    whole = np.floor(exact + 1e-9).astype(np.int64)
    by_remainder = np.argsort(whole - exact, kind="stable")
    whole[by_remainder[: count - whole.sum()]] += 1
    return [int(share) for share in whole]


def _as_uint64(word: Integers) -> Array:
    if isinstance(word, np.ndarray):
        return word.astype(np.uint64)
    return np.array([int(word) % 2**64], np.uint64)
