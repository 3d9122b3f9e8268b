"""Applies the ops for sound to a file or an array."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anyrec.codecs.sound import Span, file_of, filled
from anyrec.errors import DataError, UsageError
from anyrec.ops import Resample, SoundOp
from anyrec.schema import Column, Region

MOST_CHANNELS = 8


def with_sound_op(name: str, value: Any, op: SoundOp, draw: float, in_group: Callable[[int], int]) -> Any:
    """Note an op for a file, or cut an array. `in_group` gives the length of the group's first field."""
    if isinstance(value, list):
        value = np.array(value)
    if isinstance(value, np.ndarray | Region):
        if isinstance(op, Resample):
            raise UsageError(f"{name!r} is an array, which has no sample rate; Resample takes a file, before other ops")
        if not value.ndim or value.shape[-1] <= MOST_CHANNELS < value.shape[0]:
            raise UsageError(f"RandomSpan cuts the last axis, but {name!r} is {list(value.shape)}; transpose it first")
        start = _start(name, value.shape[-1], op.samples, draw, in_group)
        return filled(value[(*[slice(None)] * (value.ndim - 1), slice(start, start + op.samples))], op.samples)
    if not isinstance(value, Span):
        value = Span(value)
    if isinstance(op, Resample):
        value.resample(op)
    else:
        value.cut(_start(name, value.length, op.samples, draw, in_group), int(op.samples))
    return value


def _start(name: str, length: int, samples: int, draw: float, in_group: Callable[[int], int]) -> int:
    shared = in_group(length)
    if abs(shared - length) > 1:  # resampling rounds
        raise DataError(f"{name!r} has {length:,} samples, but its group has {shared:,}, so they share no span")
    return int(draw * (max(0, shared - samples) + 1))


def check_one_rate(name: str, values: Column, known: Mapping[int, int], location: Callable[[int], str]) -> None:
    """Refuse a batch of files that differ in their sample rate. Those that an op has opened are `known`."""
    rates = {known.get(at) or Span(value).rate: at for at, value in enumerate(values) if file_of(value)}
    if len(rates) > 1:
        found = " and ".join(f"{rate} Hz ({location(at)})" for rate, at in rates.items())
        raise UsageError(f"{name!r} has sounds of {found} in one batch; load it with ops.Resample({min(rates)})")
