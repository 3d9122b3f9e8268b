"""Finds this process's rank, plans which samples it gets at each step of an epoch, and saves that place."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from anyrec.errors import UsageError
from anyrec.lazy import cached_property
from anyrec.order import below, permuted
from anyrec.schema import Array
from anyrec.sources.base import Source, fingerprint

PLANNED_AT_ONCE = 8192
MAX_TRIES = 100
STAND_INS = 2  # keeps their random numbers apart from others

WorldSize = int | Literal["auto"] | None

LAUNCHERS = (  # (size, rank), the innermost first: torchrun and mpiexec may run inside a Slurm task
    ("WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("SLURM_NTASKS", "SLURM_PROCID"),
)
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here on


class Sampler(ABC):
    """The base of all orders. An epoch is a pure function from its slots, 0 to len - 1, to positions in the dataset.

    Attributes:
        dataset_size: The length of the dataset that it was made for.
        source: What it was made for, if its order depends on more than the size.
        unit: This many slots in a row stay on one rank.
        group: This many slots in a row belong in one step.
        fills_batches: Whether each `unit` is one whole batch, which `fillers` may complete.
        has_gaps: Whether batches differ in size. The slots that a batch leaves empty have the position -1.

    Example:
        >>> class Backwards(anyrec.samplers.Sampler):
        ...     dataset_size = 12
        ...     def __len__(self):
        ...         return 12
        ...     def positions(self, slots, seed, epoch):
        ...         return 11 - slots
        ...     def describe(self):
        ...         return "backwards"
        >>> next(iter(anyrec.Loader(ds, 3, sampler=Backwards(), with_index=True)))["index"].tolist()
        [11, 10, 9]
    """

    dataset_size: int
    source: Source | None = None
    unit = 1
    group = 1
    fills_batches = False
    has_gaps = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        """Return the position in the dataset that fills each slot.

        Args:
            slots: Places in the epoch. Each one's result must not depend on which others are asked for.
            seed: The loader's seed.
            epoch: The epoch's number.
        """

    @abstractmethod
    def describe(self) -> str:
        """Return a text that differs between different orders, so that the wrong sampler refuses a state."""

    def fillers(self, slots: Array, seed: int, epoch: int) -> Array:
        """Tell which slots only repeat a sample to fill a batch.

        Args:
            slots: Places in the epoch.
            seed: The loader's seed.
            epoch: The epoch's number.
        """
        return np.zeros(len(slots), bool)

    def as_saved(self, description: object) -> "Sampler":
        """Return the sampler that resumes a state. It is another one only where an order has changed.

        Args:
            description: What `describe` returned when the state was saved.
        """
        return self

    def afresh(self) -> "Sampler":
        """Return the sampler for an epoch that starts from its beginning, where `as_saved` was for one only."""
        return self

    def stand_ins(self, slot: int, seed: int, epoch: int) -> Iterator[int]:
        """Yield the positions to try, one after the other, in place of a bad sample.

        Args:
            slot: The bad sample's place in the epoch.
            seed: The loader's seed.
            epoch: The epoch's number.
        """
        for attempt in range(MAX_TRIES):
            other = below(len(self), STAND_INS, seed, epoch, slot, attempt)
            yield int(self.positions(other, seed, epoch)[0])


@dataclass
class EpochSampler(Sampler):
    """Gives every sample once in an epoch."""

    dataset_size: int
    shuffle: bool

    def __len__(self) -> int:
        return self.dataset_size

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        if self.shuffle:
            return permuted(slots, self.dataset_size, seed, epoch)
        return slots

    def describe(self) -> str:
        return "shuffled" if self.shuffle else "in order"


class RankInfo(NamedTuple):
    """A process's place among the ranks."""

    rank: int
    world_size: int


class BatchPlan(NamedTuple):
    """Says which samples make one rank's batch."""

    epoch: int
    slots: Array
    positions: Array
    padding: Array
    reached: int  # the slots that all ranks together have used after this step
    is_last: bool
    used: int  # the slots that they use in this step


class Schedule:
    """A step takes the next `world_size * batch_size` slots, and each rank an equal run of them."""

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        *,
        rank: int | None,
        world_size: WorldSize,
        seed: int,
        drop_last: bool,
        dataset: Source,
    ) -> None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise UsageError(f"batch_size is a positive int, not {batch_size!r}")
        self.sampler = sampler
        self.batch_size = int(batch_size)
        self.seed = int(seed)
        self.drop_last = drop_last
        self._dataset = dataset
        self._rank = rank
        self._world_size = world_size
        self._start = self._reached = (0, 0)  # (epoch, slot) of the next iteration, and after the last batch
        self._restored: tuple[int, int] | None = None
        self._skips_finished = False  # a restored epoch that is over yields to the next, unless set_epoch chose it
        self._left_early = False
        if world_size != "auto":  # the ranks that "auto" stands for may start later
            resolve(rank, world_size)

    @property
    def place(self) -> RankInfo:
        """The rank and their number. They are asked anew each time, as a loader may be made before they start."""
        return resolve(self._rank, self._world_size)

    def stop_sharding(self) -> None:
        """Plan the whole order from now on, which something else shares out."""
        self._rank = 0
        self._world_size = 1

    def _starts(self, first: int) -> range:
        whole = self.batch_size * self.place.world_size
        if self.drop_last:
            return range(first, len(self.sampler) - whole + 1, whole)
        return range(first, len(self.sampler), whole)

    def __len__(self) -> int:
        return len(self._starts(0))

    def begin(self) -> Iterator[BatchPlan]:
        """Return the steps that are left of the coming epoch."""
        place = self.place
        if self._left_early and place.world_size > 1:
            raise UsageError(
                f"the last loop over epoch {self._reached[0]} was left early. If only some ranks ran it, as with "
                "next(iter(loader)), they would now be an epoch apart. Call set_epoch(epoch) before each loop"
            )
        epoch, first = self._start
        if self._skips_finished and first and not self._starts(first):
            self._start = (epoch + 1, 0)
            epoch, first = self._start
        if not first:
            self.sampler = self.sampler.afresh()
        starts = self._starts(first)
        if first and not starts:
            self._start = (epoch + 1, 0)
            self._restored = None
        return self._steps(epoch, starts, place)

    def _steps(self, epoch: int, starts: range, place: RankInfo) -> Iterator[BatchPlan]:
        count = len(self.sampler)
        at_once = max(1, PLANNED_AT_ONCE // self.batch_size)
        for first in range(0, len(starts), at_once):
            group = starts[first : first + at_once]
            slots = [self._own_slots(start, count, place) for start in group]
            positions = self.sampler.positions(np.concatenate(slots) % count, self.seed, epoch)
            for at, (start, own) in enumerate(zip(group, slots, strict=True)):
                chosen = positions[at * self.batch_size :][: len(own)].copy()
                reached = min(count, start + starts.step)
                if self.sampler.has_gaps:
                    own, chosen = own[chosen >= 0], chosen[chosen >= 0]
                padding = own >= count
                if self.sampler.fills_batches:
                    padding |= self.sampler.fillers(own % count, self.seed, epoch)
                yield BatchPlan(epoch, own, chosen, padding, reached, is_last=start == starts[-1], used=reached - start)

    def _own_slots(self, start: int, count: int, place: RankInfo) -> Array:
        """Return a rank's run of a step's slots. In the last step the runs are shorter, and may pass the end."""
        unit = self.sampler.unit
        units_left = -(-(count - start) // (place.world_size * unit))  # for each rank, rounded up
        share = min(self.batch_size, units_left * unit)
        return start + place.rank * share + np.arange(share)

    def hand_out(self, step: BatchPlan, *, first: bool) -> None:
        """Note that the consumer has a step. The first of a loop uses its epoch up."""
        self.last_step = step
        self._reached = step.epoch, step.reached
        if first:
            self._start = (step.epoch + 1, 0)
            self._left_early = True
            if self._restored and self._restored[0] != step.epoch:
                self._restored = None
        if step.is_last:
            self._left_early = False
            self._restored = None  # kept until now, so that set_epoch undoes a look at the first batch

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at this epoch, or where a restored state of this epoch stands."""
        self._left_early = False
        self._skips_finished = False
        self._start = (int(epoch), 0)
        if self._restored and self._restored[0] == epoch:
            self._start = self._restored
        self._reached = self._start

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._dataset)

    def _identity(self, sampler: Sampler) -> dict[str, Any]:
        return {"dataset": self._fingerprint, "seed": self.seed, "order": sampler.describe()}

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last step handed out, and what it is a place in."""
        epoch, position = self._reached
        return {"epoch": epoch, "position": position, **self._identity(self.sampler)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, unless it is from another dataset, seed or order."""
        sampler = self.sampler.as_saved(state.get("order"))
        for name, own in self._identity(sampler).items():
            if state.get(name) != own:
                raise UsageError(
                    f"the state is from another {name} ({state.get(name)!r}, not {own!r}), so resuming would repeat "
                    "some samples and miss others. Use set_epoch() to go on without it"
                )
        epoch = state.get("epoch")
        position = state.get("position")
        if not isinstance(epoch, int) or not isinstance(position, int) or not 0 <= position <= len(self.sampler):
            raise UsageError(f"the state has no valid epoch and position: {dict(state)}")
        self.sampler = sampler
        self._left_early = False
        self._start = self._restored = self._reached = epoch, position
        self._skips_finished = True


class Launch(NamedTuple):
    """What a launcher says of this process."""

    evidence: str
    world_size: int
    rank: int | None


def resolve(rank: int | None, world_size: WorldSize) -> RankInfo:
    """Return the place that these options mean now. It changes when the ranks start after the loader is made."""
    if world_size is None or world_size == "auto":
        launch = next(iter(_launches()), Launch("no launcher", world_size=1, rank=0))
        if world_size is None and launch.world_size > 1:
            raise UsageError(
                f"this process is one of {launch.world_size} ({launch.evidence}). Pass world_size='auto' to give each "
                "rank its share, or world_size=1 to read everything on each"
            )
        world_size = launch.world_size
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size is 'auto' or a positive int, not {world_size!r}")
    if rank is None:
        rank = _rank_among(world_size)
    if rank is None or not 0 <= rank < world_size:
        raise UsageError(f"with world_size={world_size}, pass a rank from 0 to {world_size - 1} (got {rank})")
    return RankInfo(rank, world_size)


def _rank_among(world_size: int) -> int | None:
    """A script may export WORLD_SIZE and leave the rank to srun, so every launcher of that size is asked."""
    if world_size == 1:
        return 0
    ranks = (launch.rank for launch in _launches() if launch.world_size == world_size)
    return next((rank for rank in ranks if rank is not None), None)


def _launches() -> list[Launch]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return [Launch("torch.distributed", distributed.get_world_size(), distributed.get_rank())]
    launches = []
    for size_name, rank_name in LAUNCHERS:
        size = _number(size_name)
        if size and (not size_name.startswith("SLURM") or _is_slurm_task()):
            launches.append(Launch(f"{size_name}={size}", size, _number(rank_name)))
    return launches


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if not text.isdigit():
        return None
    return int(text)


def _is_slurm_task() -> bool:
    """An sbatch script and an interactive shell see the job's task count too, although each is one process."""
    rank = _number("SLURM_PROCID")
    step = _number("SLURM_STEP_ID")
    if rank is None:
        return False  # salloc's shell on the login node
    if "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") == "BATCH":
        return False
    if "SLURM_STEP_ID" in os.environ and (step is None or step >= FIRST_SPECIAL_STEP):
        return False
    return rank > 0 or "SLURM_PTY_PORT" not in os.environ or not _is_interactive(step)


def _is_interactive(step: int | None) -> bool:
    """Tell `srun --pty bash` from `srun --pty python train.py`, and from an srun that inherited that shell's port."""
    try:
        command = Path("/proc", os.environ["SLURM_TASK_PID"], "cmdline").read_bytes()
    except (KeyError, OSError):
        if not step:
            return True  # no shell of this job came before
        if _number("SLURM_STEP_NUM_TASKS") == 1:
            return True
        raise UsageError(
            "this process may be an interactive Slurm shell, or the first task of an srun from one. "
            "Pass world_size=1 in the shell, or rank and world_size under srun"
        ) from None
    program, *arguments = command.rstrip(b"\0").split(b"\0")
    return program.endswith(b"sh") and all(argument.startswith(b"-") for argument in arguments)
