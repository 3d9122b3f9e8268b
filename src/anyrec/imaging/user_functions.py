"""Wraps a user's function, so that its own generators are seeded for each sample and its results stay as they are."""

import copy
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from anyrec.imaging.detaching import detached, memory_of
from anyrec.imaging.generators import global_generators, reseed, restorers
from anyrec.imaging.reachable import generators_of
from anyrec.order import hashed

WATCHED_CALLS = 4  # these run one at a time, to show whether the function reuses memory


class Chance(NamedTuple):
    """The randomness of the sample that a thread is working on."""

    seed: int
    calls: Iterator[int]  # numbers the functions that the sample passes through
    is_alone: bool  # whether no other thread runs the loader's functions meanwhile


_chance: ContextVar[Chance | None] = ContextVar("chance", default=None)
_locks: dict[tuple[int, int], threading.RLock] = {}


@contextmanager
def seeded_by(draw: float, *, is_alone: bool) -> Iterator[None]:
    """Have each `UserFunction` that this thread calls seed its generators from a number in [0, 1)."""
    token = _chance.set(Chance(int(draw * 2**53), count(), is_alone))
    try:
        yield
    finally:
        _chance.reset(token)


def _lock_of(value: object) -> threading.RLock:
    """Return an object's lock. A forked child has its own, so it inherits none that is held."""
    return _locks.setdefault((os.getpid(), id(value)), threading.RLock())


class UserFunction:
    """A transform, op, `collate` or `map`. Threads take turns at one that holds generators or reuses a buffer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._results: list[dict[int, Any]] = []  # of the watched calls, by their memory
        self._watched = 0
        self._reuses_memory = False
        self.begin()

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.function,)

    def begin(self) -> None:
        """Start an epoch, before which the program may have given the function other generators."""
        self._home = os.getpid()
        self._calls = count(1)
        self._generators: list[Any] | None = None

    @property
    def generators(self) -> list[Any]:
        """The generators that the function held when it was last searched."""
        found = self._generators
        if found is None:
            found = self._generators = generators_of(self.function)
        return found

    def __call__(self, *arguments: Any) -> Any:
        if self._watched < WATCHED_CALLS or self._reuses_memory:
            with _lock_of(self.function):  # which several views may share
                return self._call(arguments)
        return self._call(arguments)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        chance = _chance.get()
        if chance is None:
            return self._result(arguments)
        key = chance.seed, next(chance.calls)
        if next(self._calls).bit_count() > 1:  # a search at every call would take longer than most functions
            return self._seeded(arguments, key)
        known = self.generators
        again = (detached(arguments[0], {}), *copy.deepcopy(arguments[1:]))
        rewind = restorers(global_generators())
        result = self._seeded(arguments, key)
        found = self._generators = generators_of(self.function)
        is_replaced = os.getpid() != self._home and found != known
        if chance.is_alone and (len(found) > len(known) or is_replaced):
            # The call drew from a generator that it had only just made, as it would in every worker and epoch.
            for restore in rewind:
                restore()
            return self._seeded(again, key)
        return result

    def _seeded(self, arguments: tuple[Any, ...], key: tuple[int, int]) -> Any:
        generators = self.generators
        if not generators:
            return self._result(arguments)
        with ExitStack() as stack:
            if os.getpid() == self._home:  # where other threads, and the training itself, may use them too
                for generator in sorted(generators, key=id):
                    stack.enter_context(_lock_of(generator))
                for restore in restorers(generators):
                    stack.callback(restore)
            for generator, seed in zip(generators, hashed(*key, np.arange(len(generators))).tolist(), strict=True):
                reseed(generator, seed)
            return self._result(arguments)

    def _result(self, arguments: tuple[Any, ...]) -> Any:
        given = {id(value): (value, value) for value in _values(arguments[0]) if isinstance(value, np.ndarray)}
        copies = dict(given)  # the sample's own arrays need no copy
        result = detached(self.function(*arguments), copies)
        if self._watched < WATCHED_CALLS:
            self._watch({memory_of(old): old for old, new in copies.values() if old is not new}, given)
        return result

    def _watch(self, memory: dict[int, Any], given: dict[int, tuple[Any, Any]]) -> None:
        for value, _ in given.values():
            memory.pop(memory_of(value), None)  # samples may be rows of one block
        self._reuses_memory |= any(memory.keys() & earlier.keys() for earlier in self._results)
        self._results.append(memory)
        self._watched += 1
        if self._watched >= WATCHED_CALLS:
            self._results.clear()


def _values(sample: Any) -> Any:
    if isinstance(sample, dict):
        return sample.values()
    if isinstance(sample, tuple):
        return sample
    if isinstance(sample, list):  # as `collate` gets them
        return [value for item in sample for value in _values(item)]
    return [sample]
