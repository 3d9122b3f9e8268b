"""Worker processes: the same batches as on threads, repeatable transforms, and nothing left behind."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

import anyrec
from anyrec import ops
from tests.helpers import assert_same, write, write_lmdb

CROP = {"image": [ops.RandomResizedCrop(96), ops.RandomFlip(), ops.Normalize(0.5, 0.5)]}


def noisy(image):
    return image + np.uint8(random.randrange(9) + np.random.randint(9))


def children():
    return [child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()]


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_give_the_batches_of_threads_even_if_all_are_kept(workers, numbered):
    ds = numbered(70)
    on_threads, in_workers = (anyrec.Loader(ds, 3, shuffle=True, ops=CROP, workers=n) for n in (0, workers))
    in_workers._in_tasks = lambda steps: ([step] for step in steps)
    first = list(in_workers)
    second = list(in_workers)
    assert_same([first, second], [list(on_threads), list(on_threads)])
    assert first[0]["image"].flags.writeable
    assert not children()


def test_transforms_repeat_on_any_number_of_workers_and_ranks_and_after_a_resume(numbered):
    ds = numbered(24)

    def loader(size=4, **options):
        transform = lambda sample: sample | {"draw": random.random()}  # noqa: E731
        return anyrec.Loader(ds, size, shuffle=True, ops={"image": ops.Apply(noisy)}, transform=transform, **options)

    state = random.getstate()
    wanted = list(loader(workers=0))
    assert random.getstate() == state
    assert len({draw for batch in wanted for draw in batch["draw"]}) == 24
    assert loader().workers > 0
    assert_same(list(loader(workers=3)), wanted)
    assert_same([batch["image"] for batch in loader(2, rank=1, world_size=2)], [batch["image"][2:] for batch in wanted])
    first, resumed = loader(), loader(workers=1)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert_same(list(resumed), wanted[1:])


def test_a_map_is_seeded_for_each_sample_in_workers_and_stays_on_threads_otherwise(numbered):
    ds = numbered(12).map(lambda sample: {"draw": np.random.rand()})
    assert anyrec.Loader(ds, 4).workers == 0
    one, other = ([draw for batch in anyrec.Loader(ds, 4, workers=n) for draw in batch["draw"]] for n in (1, 2))
    assert one == other
    assert len(set(one)) == 12


def test_many_pickled_records_go_to_workers(tmp_path):
    path = write_lmdb(tmp_path / "db", {b"%d" % n: pickle.dumps({"n": n}) for n in range(17_000)})
    loader = anyrec.Loader(anyrec.open(path), 500, threads=2)
    assert loader.workers == 2
    assert np.concatenate([batch["n"] for batch in loader]).tolist() == list(range(17_000))


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [ZeroDivisionError("too dark"), UnpicklableError("too", "dark")], ids=type)
def test_an_exception_names_its_sample_and_comes_after_the_earlier_batches(workers, error, numbered):
    def transform(sample):
        if sample["label"] == 9:
            raise type(error)(*error.args[0].split(" ", isinstance(error, UnpicklableError)))
        return sample

    batches = iter(anyrec.Loader(numbered(16), 4, transform=transform, workers=workers))
    assert [next(batches)["label"][0] for _ in range(2)] == [0, 4]
    with pytest.raises((type(error), anyrec.WorkerError), match=r"key '9\.jpg'.*too dark"):
        next(batches)
    assert not children()


def test_a_killed_worker_is_an_error(numbered):
    with pytest.raises(anyrec.WorkerError, match="killed by SIGKILL"):
        list(anyrec.Loader(numbered(8), 4, transform=lambda _: os.kill(os.getpid(), signal.SIGKILL)))


def test_leaving_early_ends_busy_workers(numbered):
    for _ in anyrec.Loader(
        numbered(40), 1, transform=lambda sample: time.sleep(min(sample["label"], 1) * 600) or sample
    ):
        break
    assert not children()


@pytest.mark.slow
def test_workers_end_with_a_killed_parent(numbered):
    code = """
import anyrec, sys, time
for _ in anyrec.Loader(anyrec.open(sys.argv[1]), 1, workers=2, transform=lambda s: time.sleep(600 * s["label"]) or s):
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code, numbered(9).source.info.name], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.kill()
        assert parent.stdout.read() == b""  # which ends when all that share the pipe have
    assert len(workers) == 2


def test_batches_that_grow_and_shrink_arrive_whole(numbered):
    def transform(sample):
        size = (1 + sample["label"] % 23) ** 4
        return {"x": np.arange(size) + sample["label"], "text": "x" * size}

    ds = numbered(46)
    wanted = anyrec.Loader(ds, 2, transform=transform, workers=0)
    for batch, other in zip(anyrec.Loader(ds, 2, transform=transform, workers=1), wanted, strict=True):
        assert_same(batch, other)


def test_bad_samples_are_skipped_in_workers(tmp_path):
    records = {b"%d" % n: pickle.dumps({"n": n}) for n in range(20)} | {b"7": b"\x80\x04 gone."}
    loader = anyrec.Loader(anyrec.open(write_lmdb(tmp_path / "db", records)), 5, on_error="skip", workers=2)
    assert [batch["padding"].sum() for batch in loader] == [0, 1, 0, 0]
    assert loader.skipped == 1


class Numbered(anyrec.Source):
    """Samples that are large enough for shared memory, and show their label."""

    schema = {"grid": anyrec.Field("array", "int64", (4096,)), "label": anyrec.Field("number", "int64")}

    def __len__(self):
        return 96

    def fetch(self, positions, fields, pool):
        return {"grid": np.repeat(positions[:, None], 4096, axis=1), "label": positions}


def is_sound(batch):
    return (batch["grid"] == batch["label"][:, None]).all()


def forked(check):
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not check()))
    process.start()
    return process


def test_a_forked_process_keeps_the_batch_that_it_was_given():
    done = multiprocessing.Event()
    for step, batch in enumerate(anyrec.Loader(anyrec.Dataset(Numbered()), 4, workers=1)):
        assert is_sound(batch)
        if step == 3:
            child = forked(lambda: done.wait(60) and is_sound(batch))  # noqa: B023
    done.set()
    child.join()
    assert child.exitcode == 0


def test_forked_ranks_share_no_memory_with_an_earlier_loop():
    loader = anyrec.Loader(anyrec.Dataset(Numbered()), 4, shuffle=True, workers=1)
    next(iter(loader))

    def train(epoch):
        loader.set_epoch(epoch)
        return all(time.sleep(0.005) or is_sound(batch) for batch in loader)

    ranks = [forked(partial(train, epoch)) for epoch in (1, 2)]
    assert [rank.join() or rank.exitcode for rank in ranks] == [0, 0]


def test_a_worker_that_is_killed_while_it_sends_is_an_error():
    batches = iter(anyrec.Loader(anyrec.Dataset(Numbered()), 4, workers=2, collate=lambda _: bytes(4 << 20)))
    next(batches)
    time.sleep(0.3)
    os.kill(max(multiprocessing.active_children(), key=lambda child: child._identity).pid, signal.SIGKILL)
    with pytest.raises(anyrec.WorkerError, match="SIGKILL"):
        list(batches)


def test_a_stuck_transform_does_not_keep_the_program_from_ending(tmp_path):
    path = write(tmp_path / "a.rec", [{"label": at} for at in range(1024)])
    script = f"""
import time, anyrec
ds = anyrec.open({str(path)!r})
batches = iter(anyrec.Loader(ds, 1, workers=1, transform=lambda sample: time.sleep(99 * sample["label"]) or sample))
next(batches)
time.sleep(0.2)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=50)


def test_collate_draws_anew_for_each_batch_on_any_workers():
    def epochs(workers):
        loader = anyrec.Loader(anyrec.Dataset(Numbered()), 16, workers=workers, collate=lambda _: np.random.rand())
        return [*loader, *loader]

    assert epochs(2) == epochs(3)
    assert len(set(epochs(2))) == 12
