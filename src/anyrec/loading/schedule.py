"""Which samples a rank gets at each step of an epoch, and where a loader stands."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import UsageError
from anyrec.loading.ranks import Place
from anyrec.order import permuted
from anyrec.schema import Array

PLANNED_AT_ONCE = 8192


class Sampler(ABC):
    """An epoch as a pure function from its slots, 0 to len - 1, to positions in the dataset."""

    dataset_size: int
    unit = 1  # this many slots in a row stay on one rank
    group = 1  # and this many belong in one step

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def positions(self, slots: Array, seed: int, epoch: int) -> Array: ...

    @abstractmethod
    def describe(self) -> str:
        """Differs between samplers that give different orders, so that a state is refused by the wrong one."""


@dataclass
class Everything(Sampler):
    dataset_size: int
    shuffle: bool

    def __len__(self) -> int:
        return self.dataset_size

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        return permuted(slots, self.dataset_size, seed, epoch) if self.shuffle else slots

    def describe(self) -> str:
        return "shuffled" if self.shuffle else "in order"


class Step(NamedTuple):
    """One rank's batch."""

    epoch: int
    slots: Array
    positions: Array
    padding: Array
    reached: int  # the slots that all ranks together have used after this step


class Schedule:
    """A step takes the next `world_size * batch_size` slots, and each rank an equal run of them."""

    def __init__(
        self, sampler: Sampler, batch_size: int, place: Place, *, seed: int, drop_last: bool, dataset: Any
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise UsageError(f"batch_size is a positive int, not {batch_size!r}")
        self.sampler, self.batch_size, self.place = sampler, int(batch_size), place
        self.seed, self.drop_last, self._dataset = int(seed), drop_last, dataset
        self._start = self._reached = (0, 0)  # (epoch, slot) of the next iteration, and after the last batch
        self._restored: tuple[int, int] | None = None

    def _starts(self, first: int) -> range:
        whole = self.batch_size * self.place.world_size
        return range(first, len(self.sampler) - (whole - 1) * self.drop_last, whole)

    def __len__(self) -> int:
        return len(self._starts(0))

    def begin(self) -> Iterator[Step]:
        """The steps that are left of the coming epoch."""
        epoch, first = self._start
        if first and not self._starts(first):
            self._start, self._restored = (epoch + 1, 0), None
        return self._steps(epoch, first)

    def _steps(self, epoch: int, first: int) -> Iterator[Step]:
        (rank, world_size), count, starts = self.place, len(self.sampler), self._starts(first)
        at_once, unit = max(1, PLANNED_AT_ONCE // self.batch_size), self.sampler.unit
        for group in (starts[at : at + at_once] for at in range(0, len(starts), at_once)):
            shares = [min(self.batch_size, -(-(count - start) // (world_size * unit)) * unit) for start in group]
            slots = [start + rank * share + np.arange(share) for start, share in zip(group, shares, strict=True)]
            positions = self.sampler.positions(np.concatenate(slots) % count, self.seed, epoch)
            for at, (start, own) in enumerate(zip(group, slots, strict=True)):
                chosen = positions[at * self.batch_size :][: len(own)].copy()
                yield Step(epoch, own, chosen, own >= count, min(count, start + starts.step))

    def hand_out(self, step: Step, *, first: bool) -> None:
        self._reached = step.epoch, step.reached
        if first:
            self._start, self._restored = (step.epoch + 1, 0), None

    def set_epoch(self, epoch: int) -> None:
        restored = self._restored
        self._start = self._reached = restored if restored and restored[0] == epoch else (int(epoch), 0)

    def _identity(self) -> dict[str, Any]:
        return {"dataset": self._dataset.fingerprint, "seed": self.seed, "order": self.sampler.describe()}

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._reached[0], "position": self._reached[1], **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in self._identity().items():
            if state.get(name) != own:
                raise UsageError(
                    f"the state is from another {name} ({state.get(name)!r}, not {own!r}), so resuming would repeat "
                    "some samples and miss others. Use set_epoch() to go on without it"
                )
        epoch, position = state.get("epoch"), state.get("position")
        if not isinstance(epoch, int) or not isinstance(position, int) or not 0 <= position <= len(self.sampler):
            raise UsageError(f"the state has no valid epoch and position: {dict(state)}")
        self._restored = self._reached = epoch, position
        self._start = (epoch + 1, 0) if position and not self._starts(position) else self._restored
