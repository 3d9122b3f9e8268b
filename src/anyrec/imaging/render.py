"""Decodes a column of pictures and applies ops to it, on threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple, cast

import numpy as np

from anyrec.codecs.picture import decode
from anyrec.errors import DataError, located
from anyrec.imaging import jpeg
from anyrec.imaging.batch import Batch
from anyrec.imaging.geometry import check_is_picture, take_step
from anyrec.ops import Op, RandomFlip, Step
from anyrec.schema import Absent, Column, Picture
from anyrec.threads import Pool

UINT8 = np.dtype(np.uint8)


class Drawn(NamedTuple):
    """An op with its random numbers for each sample of a batch."""

    op: Op | Callable[[Any, np.random.Generator], Any]
    random: list[list[float]]


@dataclass
class Rendering:
    values: Column
    where: Callable[[int], str]
    ops: Sequence[Drawn] = ()
    mask: bool = False
    stacked: bool = True

    def run(self, pool: Pool) -> Column:
        self._batch = Batch(len(self.values), pool if self.stacked else None)
        pool.map(self._render_slice, pool.slices(len(self.values)))
        return self._batch.column()

    def _render_slice(self, span: range) -> None:
        count = self._fusable()
        fused, rest = self.ops[:count], self.ops[count:]
        jobs: dict[int, jpeg.Job] = {}
        if not self.ops and (size := jpeg.common_size(pictures := list(self.values[span.start : span.stop]))):
            whole, outs = _whole(*size), self._batch.slots(span, (*size, 3), UINT8)
            jobs = {
                at: (picture.data, out, whole, False) for at, picture, out in zip(span, pictures, outs, strict=True)
            }
        for at in () if jobs else span:
            value: Any = self.values[at]
            if (size := jpeg.size_of(value) if type(value) is Picture else None) and (
                step := _one_step(fused, at, *size)
            ):
                shape = step.new_height, step.new_width, 3
                out = np.empty(shape, UINT8) if rest else self._batch.slot(at, shape, UINT8)
                jobs[at] = cast(bytes, value.data), out, step, value.style.vouched
            else:
                self._render(at)
        for (at, job), done in zip(jobs.items(), jpeg.decode(list(jobs.values())), strict=True):
            if not done:
                self._render(at)
            elif rest:
                self._finish(at, job[1], rest)

    def _fusable(self) -> int:
        """How many ops make one step: a first that crops or resizes, and the flips after it."""
        if not (jpeg.HAS_KERNEL and self.ops and isinstance(self.ops[0].op, Op)):
            return 0
        return 1 + sum(1 for _ in takewhile(lambda drawn: type(drawn.op) is RandomFlip, self.ops[1:]))

    def _render(self, at: int) -> None:
        value = self.values[at]
        if isinstance(value, Picture):
            try:
                value = decode(value)
            except DataError as error:
                raise DataError(f"{located(error, self.where(at))}. `anyrec verify` lists all bad samples") from None
        self._finish(at, value, self.ops)

    def _finish(self, at: int, value: Any, ops: Sequence[Drawn]) -> None:
        for op, random in () if value is Absent.FIELD else ops:
            if isinstance(op, Op):
                check_is_picture(value)
                value = take_step(value, op.step(value.shape[0], value.shape[1], random[at]), mask=self.mask)
            else:
                value = op(value, np.random.default_rng(int(random[at][0] * 2**53)))
        self._batch.put(at, value)


def _one_step(ops: Sequence[Any], at: int, height: int, width: int) -> Step | None:
    """None for a box that leaves the picture, which the general path pads."""
    if not ops:
        return _whole(height, width)
    step: Step = ops[0].op.step(height, width, ops[0].random[at])
    for op, random in ops[1:]:
        if op.step(step.new_height, step.new_width, random[at]).flip:
            step = Step(*step[:6], not step.flip)
    return step if min(step.top, step.left) >= 0 else None


@lru_cache(maxsize=64)
def _whole(height: int, width: int) -> Step:
    return Step(0, 0, height, width, height, width)
