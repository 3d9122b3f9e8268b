"""How a loader finds its rank, and keeps the ranks in one epoch."""

import os
import subprocess

import pytest

import anyrec
from anyrec.samplers import PK

TASK = {"SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_STEP_ID": 0}
TERMINAL = TASK | {"SLURM_PTY_PORT": 40000}


@pytest.fixture
def launch(monkeypatch):
    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


def labels(loader):
    return [int(label) for batch in loader for label in batch["label"]]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (TASK | {"SLURM_PROCID": 3}, (3, 4)),
        (TASK | {"SLURM_STEP_NUM_TASKS": 1, "PMI_SIZE": 3, "PMI_RANK": 2}, (2, 3)),
        (TASK | {"SLURM_STEP_NUM_TASKS": 2, "PMI_SIZE": 8, "PMI_RANK": 5}, (5, 8)),
        (TASK | {"OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_RANK": 5}, (5, 8)),
        (TASK | {"SLURM_PROCID": 2, "WORLD_SIZE": 4}, (2, 4)),
        ({"ENVIRONMENT": "BATCH", "SLURM_NTASKS": 4, "SLURM_PROCID": 0}, (0, 1)),
        ({"SLURM_NTASKS": 4}, (0, 1)),
        (TASK | {"SLURM_STEP_ID": 4294967290}, (0, 1)),
        (TERMINAL, (0, 1)),
        (TERMINAL | {"WORLD_SIZE": 2, "RANK": 1}, (1, 2)),
        (TERMINAL | {"SLURM_STEP_ID": 1, "SLURM_PROCID": 2}, (2, 4)),
    ],
)
def test_launchers(numbered, launch, variables, place):
    launch(variables)
    loader = anyrec.Loader(numbered(1), 1, world_size="auto")
    assert (loader.rank, loader.world_size) == place


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="Slurm runs on Linux")
def test_an_interactive_shell_is_told_from_an_srun_inside_it(numbered, launch):
    ds = numbered(1)
    launch(TERMINAL | {"SLURM_STEP_ID": 1})
    with pytest.raises(anyrec.UsageError, match="interactive"):
        anyrec.Loader(ds, 1)
    for command, world_size in ((["sh"], 1), (["sh", "-c", "echo; read line"], 4)):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
            if world_size == 1:
                os.write(task.stdin.fileno(), b"echo\n")
            task.stdout.readline()
            launch({"SLURM_TASK_PID": task.pid})
            assert anyrec.Loader(ds, 1, world_size="auto").world_size == world_size


def test_a_loader_may_be_made_before_the_ranks(numbered, launch):
    pytest.importorskip("torch")
    ds = numbered(8)
    loader = anyrec.Loader(ds, 2, world_size="auto")
    sampler = anyrec.torch.Sampler(ds, world_size="auto")
    identities = anyrec.Loader(ds, 2, sampler=PK(ds, 2, 2), world_size="auto")
    undecided = anyrec.Loader(ds, 2)
    launch({"WORLD_SIZE": 2, "RANK": 1})
    assert (labels(loader), len(loader)) == ([2, 3, 6, 7], 2)
    assert (list(sampler), len(sampler), sampler.num_replicas) == ([1, 3, 5, 7], 4, 2)
    assert len(list(identities)) == 2
    with pytest.raises(anyrec.UsageError, match="world_size='auto'"):
        list(undecided)


def test_a_rank_that_is_never_told_is_an_error(numbered, launch):
    launch({"WORLD_SIZE": 2})
    with pytest.raises(anyrec.UsageError, match="pass a rank"):
        list(anyrec.Loader(numbered(2), 1, world_size="auto"))


@pytest.mark.parametrize("kind", ["loader", "sampler"])
def test_a_sharded_loop_that_was_left_early_needs_set_epoch(numbered, kind):
    pytest.importorskip("torch")
    ds = numbered(12)
    options = {"shuffle": True, "rank": 0, "world_size": 2}
    read = labels if kind == "loader" else list
    fresh, peeked = (
        anyrec.Loader(ds, 2, **options) if kind == "loader" else anyrec.torch.Sampler(ds, **options) for _ in range(2)
    )
    next(iter(peeked))
    with pytest.raises(anyrec.UsageError, match="set_epoch"):
        read(peeked)
    peeked.set_epoch(0)
    assert [read(peeked), read(peeked)] == [read(fresh), read(fresh)]
    assert len(list(zip(range(len(peeked)), peeked))) == len(list(peeked))  # it had its last batch, so it is whole


def test_a_look_at_a_restored_loader_does_not_lose_its_position(numbered):
    loader = anyrec.Loader(numbered(12), 2, rank=0, world_size=2)
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "position": 4})
    next(iter(loader))
    loader.set_epoch(3)
    assert labels(loader) == [4, 5, 8, 9]
