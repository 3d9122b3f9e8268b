"""Calls a user's function so that its results repeat, and are not overwritten by its next call."""

import copy
import dataclasses
import dis
import gc
import os
import random
import sys
import threading
from array import array
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import count
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from anyrec.lazy import is_instance
from anyrec.order import hashed
from anyrec.threads import resting

_FIXED = {str, bytes, int, float, bool, type(None)}

WATCHED_CALLS = 4  # these run one at a time, to show whether the function reuses memory

_TORCH_STREAM = 0x9E3779B9

MAX_SPREAD = 4096  # more items than this, in containers within containers, are a table of data
MAX_LIBRARY_STEPS = 3  # a class, its method and that one's helper; further steps lead to all of an installed library

_LEAVES = _FIXED | {np.ndarray, ModuleType, random.SystemRandom}


def global_generators() -> list[Any]:
    """Return the generators behind the functions of `random`, `numpy.random` and `torch`."""
    generators = [random._inst, np.random.mtrand._rand]
    if "torch" in sys.modules:
        generators.append(sys.modules["torch"].default_generator)
    return generators


def reseed(generator: Any, seed: int) -> None:
    """Start a generator anew from 64 bits. It stays the same object, as others refer to it."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        type(generator).__init__(generator, seed)  # unlike a new `state`, this renews what `spawn` gives too
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed)
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed(divmod(seed, 2**32))
    else:
        generator.set_state(dict(type(generator._bit_generator)(seed).state))


def restoring(generators: Iterable[Any]) -> ExitStack:
    """Return a context whose end takes the generators back to their present states."""
    stack = ExitStack()
    for generator in generators:
        if hasattr(generator, "manual_seed"):  # older releases of torch cannot pickle theirs
            stack.callback(generator.set_state, generator.get_state())
        else:
            stack.callback(generator.__setstate__, generator.__getstate__())
    return stack


def generators_of(function: object) -> list[Any]:
    """Return the generators other than the global ones, in an order that is the same in every run."""
    seen = {id(generator): generator for generator in global_generators()}
    kinds = (np.random.BitGenerator, *map(type, seen.values()))
    found = []
    waiting: deque[tuple[Any, int, int]] = deque([(function, 1, 0)])
    while waiting:
        value, spread, steps = waiting.popleft()
        if type(value) is np.random.Generator:
            value = value.bit_generator
        if id(value) in seen:
            continue
        spread *= _length(value)
        steps += _is_installed_code(value)
        if spread > MAX_SPREAD or steps > MAX_LIBRARY_STEPS:
            continue  # a shorter path may still lead here
        seen[id(value)] = value
        if issubclass(type(value), kinds):
            found.append(value)
        else:
            waiting.append((type(value), 1, steps))  # many items share one class
            waiting.extend((part, spread, steps) for part in _parts(value) if type(part) not in _LEAVES)
    return found


def _length(value: Any) -> int:
    if issubclass(type(value), list | tuple | dict | set | frozenset | deque):
        return len(value) or 1
    return 1


def _is_installed_code(value: Any) -> bool:
    if not issubclass(type(value), FunctionType | type):
        return False
    name = str(getattr(value, "__module__", None))
    return name != "__main__" and "-packages" in str(getattr(sys.modules.get(name), "__file__", None))


def _parts(value: Any) -> list[Any]:
    """Return what a value refers to. A dataset's `map` is seeded where it runs, and a logger leads everywhere."""
    kind = type(value)
    if str(kind.__module__) in ("anyrec.dataset", "logging") or issubclass(kind, ModuleType):
        return []
    if issubclass(kind, type):
        members = (item for base in value.__mro__ if not _is_standard(base.__module__) for item in vars(base).items())
        by_name = sorted(members, key=lambda item: item[0])  # as a pickled class has them
        return [member for name, member in by_name if not name.endswith("__") or type(member) is FunctionType]
    parts = []
    with suppress(AttributeError, TypeError):
        parts += object.__getattribute__(value, "__dict__").values()
    if kind is not FunctionType:
        return parts + gc.get_referents(value)
    if not _is_standard(value.__globals__.get("__name__")):
        space = value.__globals__
        if not _is_installed_code(value):  # its pickled copy has only these, and must show the same generators
            space = {name: space.get(name) for name in _globals_read(value.__code__)}
        parts += _named(space, list(_names(value.__code__)), ())
    return [*parts, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]


def _is_standard(module: object) -> bool:
    """Tell whether a module is Python's own, whose generators, such as tempfile's, must not repeat."""
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@lru_cache(1024)
def _globals_read(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _named(space: dict[str, Any], names: list[str], modules: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the values of these names, also within the modules among them, as for `helpers.rng`."""
    for name in names:
        value = space.get(name)
        if type(value) is not ModuleType:
            yield value
        elif value not in modules:
            yield from _named(vars(value), names, (*modules, value))


def detached(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """Return a copy of the value's containers and buffers. `copies` collects each original with its copy, by id."""
    if type(value) in _FIXED:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if isinstance(value, tuple):
        items = [detached(item, copies) for item in value]
        if type(value) is tuple:
            return tuple(items)
        return getattr(value, "_make", lambda _: value)(items)
    new = _shallow_copy(value)
    if new is value:
        return value
    copies[id(value)] = value, new
    if isinstance(new, list):
        if not _FIXED.issuperset(map(type, new)):
            new[:] = [detached(item, copies) for item in new]
    elif isinstance(new, dict | UserDict):
        for name, item in value.items():
            new[name] = detached(item, copies)
    elif _is_record(new):
        for name in (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())):
            object.__setattr__(new, name, detached(getattr(value, name, None), copies))
    return new


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(value, dict | list | set | bytearray | array | UserDict) or _is_record(value):
        return copy.copy(value)
    if is_instance(value, "torch", "Tensor"):
        return value.clone()
    if is_instance(value, "PIL.Image", "Image") and not is_instance(value, "PIL.ImageFile", "ImageFile"):
        return value.copy()  # that of an open file would lack its other frames
    return value


def _is_record(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))


def memory_of(value: Any) -> int:
    """Return a number that all views of one buffer share, for as long as it lives."""
    while isinstance(value, np.ndarray | memoryview):
        owner = getattr(value, "base", getattr(value, "obj", None))
        if owner is None:
            break
        value = owner
    if is_instance(value, "torch", "Tensor") and not value.is_sparse:
        return int(value.untyped_storage().data_ptr())
    return id(value)


class Chance(NamedTuple):
    """The randomness of the sample that a thread is working on."""

    seed: int
    calls: Iterator[int]  # numbers the functions that the sample passes through
    is_alone: bool  # whether no other thread runs the loader's functions meanwhile


_chance: ContextVar[Chance | None] = ContextVar("chance", default=None)
_locks: dict[tuple[int, int], threading.RLock] = {}


@contextmanager
def seeded_by(draw: float, *, is_alone: bool) -> Iterator[None]:
    """Have each `UserFunction` that this thread calls seed its generators from a number in [0, 1).

    The global generators are seeded too, unless other threads use them meanwhile.
    """
    if is_alone:
        seed = int(draw * 2**32)
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            # The CPU's alone, so that CUDA is not touched. With numpy's seed it would draw numpy's numbers.
            sys.modules["torch"].default_generator.manual_seed(seed ^ _TORCH_STREAM)
    token = _chance.set(Chance(int(draw * 2**53), count(), is_alone))
    try:
        yield
    finally:
        _chance.reset(token)


@contextmanager
def lock_of(value: object) -> Iterator[None]:
    """Hold an object's lock. A forked child has its own, so it inherits none that is held."""
    lock = _locks.setdefault((os.getpid(), id(value)), threading.RLock())
    with ExitStack() as stack:
        with resting():  # so that a wait keeps no other thread from forking
            stack.enter_context(lock)
        yield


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
        self.home: int | None = os.getpid()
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
            with lock_of(self.function):  # which several views may share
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
        rewind = restoring(global_generators())
        result = self._seeded(arguments, key)
        found = self._generators = generators_of(self.function)
        is_replaced = os.getpid() != self.home and found != known
        if chance.is_alone and (len(found) > len(known) or is_replaced):
            # The call drew from a generator that it had only just made, as it would in every worker and epoch.
            rewind.close()
            return self._seeded(again, key)
        return result

    def _seeded(self, arguments: tuple[Any, ...], key: tuple[int, int]) -> Any:
        generators = self.generators
        if not generators:
            return self._result(arguments)
        with ExitStack() as stack:
            if os.getpid() == self.home:  # where other threads, and the training itself, may use them too
                for generator in sorted(generators, key=id):
                    stack.enter_context(lock_of(generator))
                stack.enter_context(restoring(generators))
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


def call_seeded(
    function: Callable[[Any], Any], value: Any, draw: float, location: Callable[[], str], *, is_alone: bool = True
) -> Any:
    """Call a function with the generators seeded. An exception keeps its type, and says which sample it arose at."""
    try:
        with seeded_by(draw, is_alone=is_alone):
            return function(value)
    except Exception as error:
        if len(error.args) == 1 and str(error) == error.args[0]:
            error.args = (f"{location()}: {error}",)
        else:
            error.add_note(f"at {location()}")
        raise
