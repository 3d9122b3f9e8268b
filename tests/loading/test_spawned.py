"""Where there is no fork, workers are new processes. They give the same batches, and are gone after the loop."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import h5py
import numpy as np
import psutil
import pytest

import anyrec
from anyrec import ops
from tests.helpers import ROOT, assert_same, write_tree

pytest.importorskip("loky")

pytestmark = [pytest.mark.timeout(120), pytest.mark.slow]

WITHOUT_FORK = """
import os, sys
for name in ("fork", "register_at_fork"):
    vars(os).pop(name, None)
"""

SCRIPT = """
import dataclasses
from random import randint
from types import SimpleNamespace
import numpy as np
from numpy.random import rand
import anyrec

rng = np.random.default_rng()
holder = SimpleNamespace(rng=np.random.default_rng())

class Noise:
    second = np.random.default_rng()
    first = np.random.default_rng()

    def __call__(self, sample):
        return {"draws": np.array([randint(0, 99), rand(), self.first.random(), self.second.random(), far()])}

def far(): return farther()
def farther(): return farthest()
def farthest(): return holder.rng.random()

@dataclasses.dataclass
class Batch:
    draws: list

    def scaled(self):
        return [draw * scale for draw in self.draws]

def collate(samples):
    return Batch([draw + scale + holder.rng.random() for sample in samples for draw in sample["draws"].tolist()])

ds = anyrec.open(sys.argv[1])
threads, workers = (anyrec.Loader(ds, 4, transform=Noise(), collate=collate, workers=count) for count in (0, 1))
for scale in (1, 2):
    batches = list(workers)
    assert batches == list(threads)
scale = 0
assert not any(batches[0].scaled())
"""


@pytest.fixture
def ds(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.system.FORKS", False)
    write_tree(tmp_path / "pets")
    with anyrec.open(tmp_path / "pets") as dataset:
        yield dataset


def with_pid(sample):
    return {"pid": os.getpid()}


def assert_same_in_workers(ds, **options):
    def epoch(workers):
        return list(anyrec.Loader(ds, 4, shuffle=True, workers=workers, **options))

    wanted = epoch(0)
    assert_same(epoch(2), wanted)
    if sys.platform == "linux":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("anyrec.system.FORKS", True)
            assert_same(epoch(2), wanted)


@pytest.mark.portable
def test_functions_give_the_same_batches_as_without_workers(ds, tmp_path):
    next((tmp_path / "pets" / "dog").iterdir()).write_bytes(b"\x89PNG\r\n\x1a\n")
    ds = anyrec.open(tmp_path / "pets")
    own = np.random.default_rng()
    assert_same_in_workers(
        ds.map(lambda sample: sample | {"label": np.random.randint(99)}).as_tuple("image", "label"),
        ops={"image": [ops.RandomCrop(16), ops.Apply(lambda image: image + np.random.rand(), pil=False)]},
        transform=lambda sample: (sample[0], sample[1] + own.random()),
        on_error="skip",
    )


@pytest.mark.portable
def test_a_script_needs_no_guard_and_each_epoch_sees_its_present_state(ds, tmp_path):
    (tmp_path / "train.py").write_text(WITHOUT_FORK + SCRIPT)
    subprocess.run([sys.executable, tmp_path / "train.py", tmp_path / "pets"], check=True)


def test_large_tasks_and_results_pass_each_other(ds, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(24 * 50_000).reshape(24, -1), chunks=(8, 50_000), compression="lzf")
    assert_same_in_workers(anyrec.open(tmp_path / "a.h5"))


def test_patches_keep_their_chunks_in_workers(ds, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = np.random.default_rng(0).integers(0, 255, (8, 400, 400, 3), np.uint8)
        file.create_dataset("image", data=images, chunks=(2, 50, 50, 3), compression="gzip")
    assert_same_in_workers(anyrec.open(tmp_path / "a.h5"), ops={"image": ops.RandomCrop(16)})


def test_torch_is_seeded_even_if_only_the_function_imports_it(ds):
    pytest.importorskip("torch")

    def draw(_):
        import torch

        return {"draw": torch.rand(1).item()}

    assert_same_in_workers(ds, transform=draw)


@pytest.mark.portable
def test_the_default_is_threads_which_decode_ahead_of_a_transform(ds):
    decoded = threading.Event()

    class Watched(anyrec.Source):
        schema = {"label": anyrec.Field("number", "int64")}

        def __len__(self):
            return 8

        def fetch(self, positions, fields, pool):
            if 4 in positions:
                decoded.set()
            return {"label": positions}

    loader = anyrec.Loader(anyrec.Dataset(Watched()), 4, transform=lambda _: {"draw": np.random.rand()})
    np.random.seed(0)
    batches = iter(loader)
    next(batches)
    assert decoded.wait(20)
    assert loader.workers == 0
    assert np.random.rand() == np.random.RandomState(0).rand()


@pytest.mark.portable
def test_a_dead_worker_is_an_error(ds):
    with pytest.raises(anyrec.WorkerError, match="exited with 7"):
        list(anyrec.Loader(ds, 4, workers=1, transform=lambda _: os._exit(7)))


def test_an_exception_keeps_its_type_and_names_its_sample(ds):
    with pytest.raises(ZeroDivisionError, match="pets"):
        list(anyrec.Loader(ds, 4, workers=1, transform=lambda _: 1 / 0))


def test_a_function_that_cannot_be_pickled_is_refused(ds):
    lock = threading.Lock()
    with pytest.raises(anyrec.UsageError, match=r"lock.*workers=0"):
        list(anyrec.Loader(ds, 4, workers=1, transform=lambda _: {"held": lock.locked()}))


@pytest.mark.portable
def test_leaving_early_ends_the_workers(ds):
    for batch in anyrec.Loader(ds, 1, workers=2, transform=with_pid):
        worker = psutil.Process(int(batch["pid"][0]))
        break
    assert not worker.is_running()


@pytest.mark.portable
def test_ctrl_c_ends_a_busy_worker(ds):
    def hang(sample):
        time.sleep(600 * sample["label"])
        return {"pid": os.getpid()}

    batches = iter(anyrec.Loader(ds, 4, workers=1, transform=hang))
    worker = psutil.Process(int(next(batches)["pid"][0]))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    signal.signal(signal.SIGINT, before)
    assert not worker.is_running()


@pytest.mark.portable
def test_a_busy_worker_ends_with_a_killed_parent(ds, tmp_path):
    code = """
import time, anyrec
hang = lambda sample: time.sleep(600 * sample["label"]) or {"pid": os.getpid()}
for batch in anyrec.Loader(anyrec.open(sys.argv[1]), 4, workers=1, transform=hang):
    print(batch["pid"][0], flush=True)
"""
    command = [sys.executable, "-c", WITHOUT_FORK + code, tmp_path / "pets"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
