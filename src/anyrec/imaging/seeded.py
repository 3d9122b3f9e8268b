"""Ops with their random numbers for one batch, and the steps that the fields of a group share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyrec.ops import Apply, CropResize, Normalize, Op

AnyOp: TypeAlias = Op | Apply | Normalize | Callable[[Any, np.random.Generator], Any]


class Plan(NamedTuple):
    """A step, and the size of the image that it was chosen for."""

    step: CropResize
    height: int
    width: int

    def at_scale(self, height: int, width: int, *, resizes: bool) -> CropResize:
        """Return the step that shows the same region of an image of this size, to the nearest pixel."""
        step = self.step
        if (height, width) == (self.height, self.width):
            return step
        top, rows = _scaled(step.top, step.height, self.height, height)
        left, columns = _scaled(step.left, step.width, self.width, width)
        step = step._replace(top=top, left=left, height=rows, width=columns)
        if resizes:
            return step
        return step._replace(new_height=rows, new_width=columns)


def _scaled(start: int, length: int, old: int, new: int) -> tuple[int, int]:
    """Carry a stretch of a side of `old` pixels over to a side of `new` pixels."""
    new_length = max(1, round(length * new / old))
    middle = (start + length / 2) * new / old
    new_start = round(middle - new_length / 2)
    if start >= 0 and start + length <= old:  # rounding must not push it over the edge
        new_start = max(0, min(new_start, new - new_length))
    return new_start, new_length


class SeededOp(NamedTuple):
    """An op with its random numbers for each sample of a batch. The fields of a group share one."""

    op: AnyOp
    random: list[list[float]]
    plans: dict[int, Plan] | None = None  # by sample, where several fields take the op
    follow: Callable[[int, Any], Any] | None = None  # takes a sample's boxes or the like along with its image
    seeds_globals: bool = False  # for a callable, where no other thread shares them
    taken: dict[int, Plan] | None = None  # where an image leaves its own steps for its boxes
    labels: tuple[str, ...] = ()  # the fields that an Apply would leave behind if it changed the size

    def step(self, op: Op, at: int, height: int, width: int) -> CropResize:
        """Return a geometric op's step. The first field to ask plans it, and the others follow at their own scale."""
        if self.plans is None:
            return op.step(height, width, self.random[at])
        if at not in self.plans:
            self.plans[at] = Plan(op.step(height, width, self.random[at]), height, width)
        step = self.plans[at].at_scale(height, width, resizes=op.resizes)
        if self.taken is not None:
            self.taken[at] = Plan(step, height, width)
        return step
