"""Finds the random generators that a callable holds, and seeds and restores them."""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_SPREAD = 4096  # more items than this, in containers within containers, are a table of data
MAX_LIBRARY_STEPS = 3  # a class, its method and that one's helper; further steps lead to all of an installed library

_LEAVES = {str, bytes, int, float, bool, type(None), np.ndarray, ModuleType, random.SystemRandom}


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


def restorers(generators: Iterable[Any]) -> list[Callable[[], object]]:
    """Return for each generator a function that takes it back to its present state."""
    return list(map(_restorer, generators))


def _restorer(generator: Any) -> Callable[[], object]:
    if hasattr(generator, "manual_seed"):  # older releases of torch cannot pickle theirs
        return partial(generator.set_state, generator.get_state())
    return partial(generator.__setstate__, generator.__getstate__())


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
    module = sys.modules.get(str(getattr(value, "__module__", None)))
    return "-packages" in str(getattr(module, "__file__", None))


def _parts(value: Any) -> list[Any]:
    """Return what a value refers to. A dataset's `map` is seeded where it runs, and a logger leads everywhere."""
    kind = type(value)
    if str(kind.__module__) in ("anyrec.dataset", "logging") or issubclass(kind, ModuleType):
        return []
    if issubclass(kind, type):
        members = (item for base in value.__mro__ if not _is_standard(base.__module__) for item in vars(base).items())
        return [member for name, member in members if not name.endswith("__") or type(member) is FunctionType]
    parts = []
    with suppress(AttributeError, TypeError):
        parts += object.__getattribute__(value, "__dict__").values()
    if kind is not FunctionType:
        return parts + gc.get_referents(value)
    if not _is_standard(value.__globals__.get("__name__")):
        parts += _named(value.__globals__, list(_names(value.__code__)), ())
    return [*parts, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]


def _is_standard(module: object) -> bool:
    """Tell whether a module is Python's own, whose generators, such as tempfile's, must not repeat."""
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named(space: dict[str, Any], names: list[str], modules: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the values of these names, also within the modules among them, as for `helpers.rng`."""
    for name in names:
        value = space.get(name)
        if type(value) is not ModuleType:
            yield value
        elif value not in modules:
            yield from _named(vars(value), names, (*modules, value))
