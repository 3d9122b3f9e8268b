import json
import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import deflate
import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, PATHS, assert_same, cli, flip_bit, picture_file, write_lmdb


def batches(ds, **options):
    return list(anyrec.Loader(ds, 5, shuffle=True, **options))


def kinds():
    return [entry["kind"] for entry in cli("cache", "list", "--json").json["entries"]]


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path).removeprefix(f"{FIXTURES}/"))
def test_the_cache_changes_no_sample(path):
    plain, cached = anyrec.open(path), anyrec.open(path, cache=True)
    assert_same(list(cached), list(plain))
    assert_same(batches(cached), batches(plain))
    assert cached.keys == plain.keys
    assert cached.schema == plain.schema
    assert_same(pickle.loads(pickle.dumps(cached))[-1], plain[-1])


@pytest.fixture
def crowded(tmp_path):
    """Every chunk holds a part of 100 samples."""
    values = np.random.default_rng(0).random((200, 3, 30, 41)).astype("f4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(100, 1, 8, 16), compression="gzip")
    return tmp_path / "a.h5", values


@pytest.fixture
def inflated(monkeypatch):
    counts, inflate = Counter(), deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", lambda data, size: counts.update([data]) or inflate(data, size))
    return counts


def test_a_build_inflates_each_chunk_once_and_reading_none(crowded, inflated, monkeypatch):
    monkeypatch.setattr("anyrec.formats.hdf5.chunks.TILE_BYTES", 200_000)
    assert_same(anyrec.open(crowded[0], cache=True).read(range(200))["x"], crowded[1])
    assert_same(anyrec.open(crowded[0], cache=True)[7]["x"], crowded[1][7])
    assert set(inflated.values()) == {1}


def test_the_loader_inflates_each_chunk_once_for_each_window(crowded, inflated):
    wide = batches(anyrec.open(crowded[0]))
    assert set(inflated.values()) == {1}
    assert_same(batches(anyrec.open(crowded[0]), window_bytes=10**6), wide)
    assert "costs 100" in cli("info", crowded[0]).out


def test_the_cache_is_never_stale(tmp_path):
    path = write_lmdb(tmp_path / "a.lmdb", {b"a": picture_file(0)})
    first, times = anyrec.open(path, cache=True)[0], (path / "data.mdb").stat()
    assert anyrec.open(path, cache=True, mode="L")[0]["image"].shape == (24, 32)
    write_lmdb(path, {b"a": picture_file(1)})
    os.utime(path / "data.mdb", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_same(anyrec.open(path, cache=True)[0], anyrec.open(path)[0])
    assert (anyrec.open(path)[0]["image"] != first["image"]).any()
    assert kinds().count("samples") == 2


def test_a_cut_entry_is_built_again(numbered, tmp_path):
    ds = numbered(9)
    anyrec.open(tmp_path / "numbered.rec", cache=tmp_path / "fast")
    os.truncate(next(tmp_path.glob("fast/samples-*/0.values")), 5000)
    assert_same(list(anyrec.open(tmp_path / "numbered.rec", cache=tmp_path / "fast")), list(ds))


def test_a_bad_sample_stays_an_error_of_its_own(numbered, tmp_path):
    good = list(numbered(9))
    flip_bit(path := tmp_path / "numbered.rec", 99)
    ds = anyrec.open(path, cache=True)
    with pytest.raises(anyrec.DataError, match="0.jpg"):
        ds[0]
    assert_same(list(ds[1:]), good[1:])
    assert_same(batches(ds, on_error="skip"), batches(anyrec.open(path), on_error="skip"))


def test_a_disk_that_is_too_small_is_refused_before_any_work(crowded, inflated, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 10**6))
    with pytest.raises(anyrec.StorageError, match="needs about 3 MB"):
        anyrec.open(crowded[0], cache=True)
    assert not inflated


RANK = """
import sys, anyrec, anyrec.sources.cache as cached
fill = cached.fill
cached.fill = lambda *arguments: print("built") or fill(*arguments)
print(anyrec.open(sys.argv[1], cache=True)[199]["x"].sum())
"""


@pytest.mark.slow
def test_ranks_that_start_together_share_one_build(crowded):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, crowded[0]], stdout=subprocess.PIPE) for _ in range(4)]
    lines = Counter(line for rank in ranks for line in rank.communicate()[0].decode().split())
    assert lines == {"built": 1, str(crowded[1][199].sum()): 4}


def test_the_command_builds_lists_and_clears_only_what_is_ours(crowded, numbered, tmp_path, cache):
    numbered(3)
    (cache / "mine").mkdir()
    for path in (crowded[0], tmp_path / "numbered.rec"):
        cli("cache", "build", path)
    assert kinds().count("samples") == 2
    assert "a.h5" in cli("cache").out
    cli("cache", "clear", crowded[0])
    assert kinds().count("samples") == 1
    assert "a.h5" not in json.dumps(cli("cache", "list", "--json").json)
    cli("cache", "clear")
    assert os.listdir(cache) == ["mine"]


def test_bench_names_the_stages_and_what_would_help(crowded, numbered, tmp_path):
    report = cli("bench", crowded[0], "--seconds", 0.1, "--json").json
    assert list(report["microseconds"]) == ["reading", "inflating", "decoding", "ops"]
    assert report["samples_per_second"] > 0
    assert "costs 100" in report["advice"][0]
    numbered(9)
    assert "samples a second" in cli("bench", tmp_path / "numbered.rec", "--seconds", 0.1, "--crop", 8).out


def test_numbers_keep_their_type_beside_a_bad_sample(tmp_path):
    with anyrec.Writer(path := tmp_path / "a.rec") as writer:
        for at in range(3):
            writer.write({"image": picture_file(at), "weight": np.float32(at / 3), "label": np.int16(at)})
    flip_bit(path, 99)
    plain, cached = anyrec.open(path)[1:], anyrec.open(path, cache=True)[1:]
    assert_same(list(cached), list(plain))
    assert_same(batches(cached), batches(plain))


def test_a_column_follows_an_edit_of_one_file_in_a_folder(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for at in range(3):
        (folder / f"{at}.png").write_bytes(picture_file(at))
        (folder / f"{at}.cls").write_text(str(at))
    assert anyrec.open(folder).column("label").tolist() == [0, 1, 2]
    (folder / "1.cls").write_text("17")
    assert anyrec.open(folder).column("label").tolist() == [0, 17, 2]
