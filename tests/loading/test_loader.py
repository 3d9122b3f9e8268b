import json
import os
import threading
import time
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyrec
from anyrec.ops import RandomFlip, RandomResizedCrop
from tests.array_files import write_h5
from tests.helpers import assert_same, cli, labelled, picture_file, write_rec

AUGMENTED = {"shuffle": True, "seed": 5, "ops": {"image": [RandomResizedCrop(8), RandomFlip()]}}


def order(loader):
    return [int(label) for batch in loader for label in batch["label"]]


def counting(path, count):
    return anyrec.open(write_h5(path / "count.h5", {"label": np.arange(count)}))


def test_batches(numbered):
    ds = numbered(10)
    assert [batch["image"].shape for batch in anyrec.Loader(ds, 4)] == [(4, 24, 32, 3), (4, 24, 32, 3), (2, 24, 32, 3)]
    assert order(anyrec.Loader(ds, 4, drop_last=True)) == list(range(8))
    assert (len(anyrec.Loader(ds, 4)), len(anyrec.Loader(ds, 4, drop_last=True))) == (3, 2)
    assert list(anyrec.Loader(ds.select([]), 4, shuffle=True)) == []


def test_threads_change_nothing(numbered):
    ds = numbered(70)
    assert_same(*(list(anyrec.Loader(ds, 40, threads=threads, **AUGMENTED)) for threads in (1, 5)))


@pytest.mark.parametrize("count", [1, 2, 100, 4097, 20_011])
def test_a_shuffle_holds_each_sample_once(tmp_path, count):
    assert sorted(order(anyrec.Loader(counting(tmp_path, count), 1000, shuffle=True))) == list(range(count))


def test_a_shuffle_is_over_the_whole_dataset(tmp_path):
    found = np.array(order(anyrec.Loader(counting(tmp_path, 50_000), 5000, shuffle=True)))
    moves = np.histogram2d(np.arange(len(found)), found, 10)[0]
    neighbours = np.histogram2d(found[:-1], found[1:], 10)[0]
    assert max(abs(moves - 500).max(), abs(neighbours - 500).max()) < 100  # 4.5 deviations


def test_epochs(numbered):
    loader, fresh = (anyrec.Loader(numbered(20, name), 4, shuffle=True) for name in ("a.rec", "b.rec"))
    epochs = [order(fresh) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    iter(loader)
    assert next(iter(loader))["label"].tolist() == epochs[0][:4]
    assert order(loader) == epochs[1]
    loader.set_epoch(0)
    assert order(loader) == epochs[0]
    assert order(anyrec.Loader(loader.dataset, 4, shuffle=True, seed=1)) != epochs[0]


def test_resuming_from_every_step(numbered):
    ds = numbered(10)
    loader = anyrec.Loader(ds, 4, **AUGMENTED)
    batches, states = zip(*((batch, json.dumps(loader.state_dict())) for _ in range(3) for batch in loader))
    for done, state in enumerate(states[:6], 1):
        resumed = anyrec.Loader(ds, 4, **AUGMENTED)
        resumed.load_state_dict(json.loads(state))
        assert_same([*resumed, *resumed][:3], list(batches[done : done + 3]))
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch((done - 1) // 3)
        assert len(list(resumed)) == -done % 3


def test_a_state_is_refused_by_another_dataset_or_seed(numbered):
    ds = numbered(10)
    state = anyrec.Loader(ds, 4, shuffle=True).state_dict()
    others = [(numbered(10, "b.rec", (8, 8)), {}), (ds[::-1], {}), (ds, {"seed": 1}), (ds, {"shuffle": False})]
    for other, options in others:
        with pytest.raises(anyrec.UsageError, match="another"):
            anyrec.Loader(other, 4, **{"shuffle": True} | options).load_state_dict(state)


@given(st.integers(1, 40), st.sampled_from([2, 3, 6]), st.booleans())
def test_a_step_holds_the_same_samples_at_any_world_size(tmp_path_factory, count, world_size, drop_last):
    ds, options = counting(tmp_path_factory.mktemp("h5"), count), {"shuffle": True, "drop_last": drop_last}
    alone = [batch["label"].tolist() for batch in anyrec.Loader(ds, 6, **options)]
    ranks = [
        list(anyrec.Loader(ds, 6 // world_size, rank=r, world_size=world_size, **options)) for r in range(world_size)
    ]
    assert {len(batches) for batches in ranks} == {len(alone)}
    assert [[n for batch in step for n in batch["label"][~batch["padding"]]] for step in zip(*ranks)] == alone


def test_resuming_on_another_world_size_keeps_the_augmentations(numbered):
    ds = numbered(24)
    whole = [batch["image"] for batch in anyrec.Loader(ds, 8, **AUGMENTED)]
    before = anyrec.Loader(ds, 4, rank=1, world_size=2, **AUGMENTED)
    next(iter(before))
    after = [anyrec.Loader(ds, 2, rank=rank, world_size=4, **AUGMENTED) for rank in range(4)]
    for loader in after:
        loader.load_state_dict(before.state_dict())
    assert_same([np.concatenate([batch["image"] for batch in step]) for step in zip(*after)], whole[1:])


@pytest.mark.parametrize("names", [("WORLD_SIZE", "RANK"), ("SLURM_NTASKS", "SLURM_PROCID")])
def test_under_a_launcher_the_world_size_must_be_given(numbered, monkeypatch, names):
    ds = numbered(4)
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "1")
    with pytest.raises(anyrec.UsageError, match="world_size='auto'"):
        anyrec.Loader(ds, 2)
    assert order(anyrec.Loader(ds, 2, world_size="auto")) == [2, 3]
    assert order(anyrec.Loader(ds, 2, world_size=1)) == [0, 1, 2, 3]


def test_a_sharded_batch_of_tuples_still_unpacks(numbered):
    (batch,) = anyrec.Loader(numbered(3).as_tuple("label", "image"), 2, rank=1, world_size=2)
    label, _ = batch
    assert (label.tolist(), batch.padding.tolist()) == ([2, 0], [False, True])


def test_leaving_early_leaves_no_thread(numbered):
    loader, before = anyrec.Loader(numbered(60), 4, threads=4), threading.active_count()
    for _ in loader:
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


def test_a_held_batch_is_never_overwritten(numbered):
    ds = numbered(64, size=(128, 128))
    loader = anyrec.Loader(ds, 32)
    held = next(iter(loader))["image"][3:5]
    for _ in range(6):
        list(anyrec.Loader(ds, 32, shuffle=True))
    assert_same(held, ds.read([3, 4])["image"])


@pytest.fixture
def damaged(tmp_path):
    files = [picture_file(at, "JPEG") for at in range(12)]
    return anyrec.open(
        write_rec(tmp_path / "a.rec", [labelled(n, n, f[:-60] if n == 6 else f) for n, f in enumerate(files)])
    )


def test_an_error_arrives_with_its_batch(damaged):
    before, batches = threading.active_count(), iter(anyrec.Loader(damaged, 4))
    next(batches)
    with pytest.raises(anyrec.DataError, match="key 6"):
        next(batches)
    assert threading.active_count() == before


def test_skipping_fills_the_place_alike_on_any_world_size(damaged, caplog):
    loader = anyrec.Loader(damaged, 4, on_error="skip", with_index=True)
    batches = list(loader)
    found = np.concatenate([batch["index"] for batch in batches]).tolist()
    assert (found[:6], found[7:], loader.skipped) == (list(range(6)), list(range(7, 12)), 1)
    assert found[6] != 6
    assert_same(batches[1]["image"][2], damaged[found[6]]["image"])
    assert "key 6" in caplog.text
    second = list(anyrec.Loader(damaged, 2, on_error="skip", rank=1, world_size=2))[1]
    assert (second["label"].tolist(), second["padding"].tolist()) == (found[6:8], [True, False])
    with pytest.raises(anyrec.DataError, match="too many"):
        list(anyrec.Loader(damaged.select([6]), 1, on_error="skip"))


def test_windows_over_shared_chunks_change_no_batch(tmp_path):
    x = np.random.default_rng(0).random((50, 40, 100), np.float32)
    ds = anyrec.open(write_h5(tmp_path / "a.h5", {"x": x}, chunks=(25, 8, 50), compression="gzip"))
    for window_bytes in (1, 400_000, 10**9):
        for batch in anyrec.Loader(ds, 4, shuffle=True, with_index=True, window_bytes=window_bytes):
            assert_same(batch["x"], x[batch["index"]])


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"ops": {"x": RandomFlip()}}, {"ops": {"image": RandomFlip}}, {"rank": 2, "world_size": 2},
     {"world_size": 2}, {"on_error": "ignore"}, {"threads": 0}],
)  # fmt: skip
def test_bad_options(numbered, options):
    with pytest.raises(anyrec.UsageError):
        anyrec.Loader(numbered(2), **{"batch_size": 1} | options)


def test_a_billion_samples_shuffle_and_resume_without_a_list_of_them(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**9,), "u1", chunks=(1 << 14,))
    loader = anyrec.Loader(anyrec.open(tmp_path / "a.h5"), 64, shuffle=True, with_index=True)

    def batches_from(position, count):
        loader.load_state_dict(loader.state_dict() | {"epoch": 0, "position": position})
        return [batch["index"].tolist() for _, batch in zip(range(count), loader)]

    tracemalloc.start()
    try:
        first, second = batches_from(9 * 10**8, 2)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert batches_from(9 * 10**8 + 64, 1) == [second]
    assert len({*first, *second}) == 128
    assert min(first) < 10**8
    assert max(first) > 9 * 10**8


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([np.int64(-1), np.uint64(2**60 + 1)], "int64"),
        ([1, np.uint64(2**63 + 1)], "uint64"),
        ([3, 0.5], "float64"),
        ([-1, 2**63 + 1], None),
        ([0.5, np.int64(2**53 + 1)], None),
        ([1j, 2**53 + 1], None),
        ([0.5, 2**70 + 1], None),
    ],
)
def test_numbers_of_different_types_are_never_rounded(tmp_path, numbers, dtype):
    ds = counting(tmp_path, 2).map(lambda sample: {"x": numbers[sample["label"]]})
    (batch,) = anyrec.Loader(ds, 2)
    assert str(getattr(batch["x"], "dtype", None)) == str(dtype)
    assert [np.asarray(x).item() for x in batch["x"]] == [np.asarray(x).item() for x in numbers]


def test_bench_counts_the_reading_of_an_hdf5_array(tmp_path, monkeypatch):
    path = write_h5(tmp_path / "a.h5", {"x": np.ones((8, 64, 64), "f4")}, chunks=(1, 64, 64))
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: time.sleep(0.01) or pread(*arguments))
    assert cli("bench", path, "--seconds", 0.1, "--json").json["limit"] == "reading"


def test_bench_crops_images_that_have_boxes(tmp_path):
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        writer.write({"image": picture_file(0), "boxes": np.float32([[1, 2, 9, 9]])})
    assert cli("bench", tmp_path / "a.rec", "--seconds", 0.05, "--crop", 8, "--json").json["samples_per_second"] > 0
