"""Calls other people's transforms so that their results repeat, and their exceptions name the sample."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anyrec.imaging.generators import global_generators, restorers
from anyrec.imaging.user_functions import seeded_by

_TORCH_STREAM = 0x9E3779B9


def seed_globals(draw: float) -> None:
    """Seed Python's, numpy's and torch's global generators from a number in [0, 1)."""
    seed = int(draw * 2**32)
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch is not None:
        # The CPU's alone, so that CUDA is not touched. With numpy's seed it would draw numpy's numbers.
        torch.default_generator.manual_seed(seed ^ _TORCH_STREAM)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the global generators as they were, for the training that shares this process."""
    saved = restorers(global_generators())
    try:
        yield
    finally:
        for restore in saved:
            restore()


def call_seeded(function: Callable[[Any], Any], value: Any, draw: float, location: Callable[[], str]) -> Any:
    """Call a transform with the generators seeded."""
    seed_globals(draw)
    try:
        with seeded_by(draw, is_alone=True):
            return function(value)
    except Exception as error:
        name_sample(error, location())
        raise


def name_sample(error: Exception, location: str) -> None:
    """Have an exception say which sample it arose at. It keeps its type."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{location}: {error}",)
    else:
        error.add_note(f"at {location}")
