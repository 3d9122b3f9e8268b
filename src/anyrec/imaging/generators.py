"""Seeds and restores Python's, numpy's and torch's random generators."""

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np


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
