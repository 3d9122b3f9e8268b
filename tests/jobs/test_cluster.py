"""Shards give the same dataset here, in a Slurm array and on Dask."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

import anyrec
from tests.helpers import FORMATS, assert_same, cli, encoded, files_in, flip_bit, picture_file, pixels, write_tree


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_array_of_jobs_commits_when_its_last_shard_is_done(tmp_path, tree, suffix):
    cli("pack", tree, whole := tmp_path / f"whole{suffix}")
    path = tmp_path / f"a{suffix}"
    cli("pack", tree, path, "--shard", "2/4")
    assert not path.exists()
    commands = [[sys.executable, "-m", "anyrec", "pack", tree, path, "--shard", f"{at}/4"] for at in (0, 1, 3)]
    assert [job.wait() for job in list(map(subprocess.Popen, commands))] == [0, 0, 0]
    assert_same(list(anyrec.open(path)), list(anyrec.open(whole)))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_the_commit_waits_for_a_shards_writer_to_leave(tmp_path, tree):
    cli("pack", tree, path := tmp_path / "a.h5", "--shard", "0/2")
    (piece,) = tmp_path.rglob("part-*")
    (work := piece.with_name(f".{piece.name}.anyrec-tmp")).mkdir()
    with (work / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        last = subprocess.Popen([sys.executable, "-m", "anyrec", "pack", tree, path, "--shard", "1/2"])
        with pytest.raises(subprocess.TimeoutExpired):
            last.wait(3)
    assert last.wait() == 0
    assert len(anyrec.open(path)) == 12
    assert not list(path.glob(".*"))


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path, tree):
    cli("pack", tree, path := tmp_path / "a.lmdb", "--shards", 3)
    shutil.rmtree(path / "part-00001-of-00003.lmdb")
    with pytest.raises(anyrec.DataError, match=r"incomplete.*\[1\]"):
        anyrec.open(path)
    assert len(anyrec.open(sorted(path.iterdir()))) == 8


def test_shards_agree_on_the_mode_of_mixed_pictures(tmp_path, tree):
    for path in (tree / "cat").iterdir():
        path.write_bytes(encoded(pixels(0, channels=1)))
    cli("pack", tree, tmp_path / "a.rec", "--shards", 3)
    assert anyrec.open(tmp_path / "a.rec").read(range(12))["image"].shape == (12, 24, 32, 3)


def test_dask_survives_a_killed_worker(tmp_path):
    tree = write_tree(tmp_path / "tree", each=400)
    cli("pack", tree, local := tmp_path / "local.rec", "--shards", 6)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        address, path, workers = cluster.scheduler_address, tmp_path / "dask.rec", client.run(os.getpid)

        def kill_a_busy_worker():
            while len(list(tmp_path.glob(".dask.rec*/pieces-*/*/.part-*"))) < 1:
                time.sleep(0.002)
            os.kill(workers[next(worker for worker, tasks in client.processing().items() if tasks)], signal.SIGKILL)

        with ThreadPoolExecutor() as threads:
            killing = threads.submit(kill_a_busy_worker)
            cli("pack", tree, path, "--shards", 6, "--scheduler", address)
            killing.result()
        assert set(client.run(os.getpid).values()) != set(workers.values())
        assert files_in(path) == files_in(local)

        cli("convert", path, tmp_path / "b.h5", "--shards", 2, "--scheduler", address)
        assert anyrec.open(tmp_path / "b.h5").keys == list(files_in(tree))
        shard = path / "part-00000-of-00006.rec"
        flip_bit(shard, shard.read_bytes().index(picture_file(1)) + 50)
        report = cli("verify", path, "--shards", 3, "--scheduler", address, "--json", status=1).json
        assert (report["checked"], [finding["key"] for finding in report["findings"]]) == (1200, ["cat/1.png"])


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("anyrec.jobs.cluster.TIMEOUT_SECONDS", 2)
    monkeypatch.setattr("anyrec.jobs.cluster.CHECK_EVERY", 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("listens", [False, True])
def test_a_scheduler_that_does_not_answer_is_an_error(tmp_path, tree, impatient, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert (
            "no Dask scheduler"
            in cli("pack", tree, tmp_path / "a.rec", "--scheduler", address, "--shards", 2, status=1).err
        )
        secret = address.replace("//", "//me:hunter2@")
        assert (
            "hunter2" not in cli("pack", tree, tmp_path / "a.rec", "--scheduler", secret, "--shards", 2, status=2).err
        )


SCHEDULER = """
import time
from distributed import LocalCluster

options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
cluster = LocalCluster(n_workers=0, host="127.0.0.1", **options)
print(cluster.scheduler_address, flush=True)
while not cluster.scheduler.tasks:
    time.sleep(0.01)
print("busy", flush=True)
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_scheduler_that_dies_or_freezes_is_an_error(tmp_path, tree, impatient, ending):
    with subprocess.Popen([sys.executable, "-c", SCHEDULER], stdout=subprocess.PIPE, text=True) as scheduler:
        address = scheduler.stdout.readline().strip()
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: scheduler.stdout.readline() and scheduler.send_signal(ending))
            try:
                message = cli("pack", tree, tmp_path / "a.rec", "--shards", 2, "--scheduler", address, status=1).err
            finally:
                scheduler.kill()
    assert "Run the same command again" in message
    cli("pack", tree, tmp_path / "a.rec", "--shards", 2)
