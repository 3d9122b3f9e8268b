"""Finds this process's place among the ranks of a distributed job."""

import os
import sys
from typing import Literal, NamedTuple

from anyrec.errors import UsageError

LAUNCHERS = (  # (size, rank), the innermost first: torchrun may run inside a Slurm task
    ("WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("SLURM_NTASKS", "SLURM_PROCID"),
    ("PMI_SIZE", "PMI_RANK"),
)


class Place(NamedTuple):
    rank: int
    world_size: int


def resolve(rank: int | None, world_size: int | Literal["auto"] | None) -> Place:
    if world_size is None or world_size == "auto":
        name, launched = _launched()
        if world_size is None and launched.world_size > 1:
            raise UsageError(
                f"this process is one of {launched.world_size} ({name}). Pass world_size='auto' to give each rank "
                "its share, or world_size=1 to read everything on each"
            )
        world_size, rank = launched.world_size, launched.rank if rank is None else rank
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size is 'auto' or a positive int, not {world_size!r}")
    if rank is None:
        launched = _launched()[1] if world_size > 1 else Place(0, 1)
        rank = launched.rank if launched.world_size == world_size else None
    if rank is None or not 0 <= rank < world_size:
        raise UsageError(f"with world_size={world_size}, pass a rank from 0 to {world_size - 1} (got {rank})")
    return Place(rank, world_size)


def _launched() -> tuple[str, Place]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return "torch.distributed", Place(distributed.get_rank(), distributed.get_world_size())
    # An sbatch script sees the job's task count too, although it is one process.
    in_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    for size, rank in LAUNCHERS:
        if os.environ.get(size, "").isdigit() and not (in_batch_script and size.startswith("SLURM")):
            count = int(os.environ[size])
            # Without its rank a process cannot take a share; -1 makes that an error where one is needed.
            return f"{size}={count}", Place(int(os.environ.get(rank, 0 if count == 1 else -1)), count)
    return "no launcher", Place(0, 1)
