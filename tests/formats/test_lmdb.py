import os
import pickle
import random
import shutil

import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyrec
from tests.helpers import FIXTURES, assert_same, encoded, expected, picture_file, pixels, read_lmdb, write_lmdb

LMDB = FIXTURES / "lmdb"


def records(path):
    ds = anyrec.open(path, dialect="raw")
    return {key.encode() if isinstance(key, str) else key: sample["data"] for key, sample in zip(ds.keys, ds)}


def without(tmp_path, case, *keys):
    kept = {key: value for key, value in read_lmdb(LMDB / case / "data.lmdb").items() if key not in keys}
    return write_lmdb(tmp_path / "copy.lmdb", kept)


FORMAT_OPTIONS = [{}]
if int(lmdb.__version__.partition(".")[0]) >= 3:
    FORMAT_OPTIONS = [{"lib_version": 0}, {"lib_version": 1}]


@given(st.integers(0, 2**32), st.sampled_from(FORMAT_OPTIONS), st.sampled_from([0, 5, 400]))
def test_page_walk_reads_what_py_lmdb_reads(tmp_path_factory, seed, options, count):
    rng, path = random.Random(seed), tmp_path_factory.mktemp("db")
    with lmdb.open(str(path), map_size=1 << 26, lock=False, sync=False, **options) as env:
        keys = [rng.randbytes(rng.choice([1, 2, 7, 300])) for _ in range(count)]
        for _ in range(3):
            with env.begin(write=True) as txn:
                for key in rng.sample(keys, count // 2):
                    txn.put(key, rng.randbytes(rng.choice([0, 1, 50, 2030, 4080, 9000])))
                for key in rng.sample(keys, count // 4):
                    txn.delete(key)
    assert list(records(path).items()) == list(read_lmdb(path).items())


def test_a_folder_its_data_file_and_a_single_file_are_alike(tmp_path):
    content = {b"a": b"1", b"\xff\x00": b"2"}
    folder, single = write_lmdb(tmp_path / "a.lmdb", content), write_lmdb(tmp_path / "b", content, subdir=False)
    assert records(folder) == records(folder / "data.mdb") == records(single) == content
    assert anyrec.open(folder).keys == ["a", b"\xff\x00"]


def test_py_lmdb_may_have_the_file_open_too(tmp_path):
    path = write_lmdb(tmp_path / "a.lmdb", {b"a": b"1"})
    with lmdb.open(str(path), readonly=True, lock=False):
        assert records(path) == {b"a": b"1"}


def test_every_cut_fails_on_open(tmp_path):
    path = write_lmdb(tmp_path / "a", {b"%d" % at: bytes(3000 * (at % 3)) for at in range(40)}, subdir=False)
    for size in range(path.stat().st_size - 4096, -1, -2048):
        os.truncate(path, size)
        with pytest.raises(anyrec.DataError):
            anyrec.open(path)


def test_no_flipped_bit_in_the_tree_gives_a_signal_or_a_shorter_dataset(tmp_path):
    path = write_lmdb(
        tmp_path / "a", {b"%05d" % at: b"x" * (10 if at % 9 else 5000) for at in range(300)}, subdir=False
    )
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    spots = [at for at, byte in enumerate(content) if byte not in (0, ord("x")) and at >= 8192]
    for _ in range(150):
        damaged = bytearray(content)
        damaged[rng.choice(spots)] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            assert len(anyrec.open(path, dialect="raw").column("data")) == 300
        except anyrec.DataError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("keys", [[b"a.jpg", b"b.jpg"], [b"%d.png" % at for at in range(5001)]], ids=["jpg", "5001"])
def test_an_unfinished_segm_database_is_a_tie(tmp_path, keys):
    stored = pixels(0, (2, 2))
    path = write_lmdb(tmp_path / "a.lmdb", dict.fromkeys(keys, encoded(stored)))
    with pytest.raises(anyrec.FormatError, match=r"'(images|template)'.*'segm'"):
        anyrec.open(path)
    assert_same(anyrec.open(path, dialect="images")[0]["image"], stored)
    assert_same(anyrec.open(path, dialect="segm")[0]["image"], stored[:, :, ::-1])


def test_pngs_without_that_packers_marks_are_images_in_numeric_order(tmp_path):
    ds = anyrec.open(write_lmdb(tmp_path / "a.lmdb", {b"%d" % at: picture_file(at) for at in range(12)}))
    assert (ds.dialect, ds.keys) == ("images", [str(at) for at in range(12)])


def test_segm_masks_come_as_class_ids():
    path = LMDB / "segm_masks" / "data.lmdb"
    assert_same(anyrec.open(path, masks=["image"])[0]["image"], anyrec.open(path)[0]["image"][:, :, 0])


@pytest.mark.parametrize("case", ["folder_arrow_2", "folder_pickle", "folder_msgpack", "folder_pickle_py2"])
def test_a_folder_writer_that_died_before_its_metadata(tmp_path, case):
    ds = anyrec.open(without(tmp_path, case, b"__keys__", b"__len__"))
    assert ds.dialect == "folder"
    assert_same(list(ds), list(anyrec.open(LMDB / case / "data.lmdb")))


@pytest.mark.parametrize("case", ["folder_pickle", "segm_colour", "tape", "scene_text", "stylegan2"])
def test_a_missing_record_is_an_error_and_no_shorter_dataset(tmp_path, case):
    path = without(tmp_path, case, expected(LMDB / case)["samples"][5]["key"].encode())
    with pytest.raises(anyrec.DataError):
        list(anyrec.open(path))


def test_a_tree_of_scene_text_databases(tmp_path):
    for name in ("MJ/part_10", "MJ/part_2", "ST"):
        shutil.copytree(LMDB / "scene_text" / "data.lmdb", tmp_path / "training" / name)
    ds = anyrec.open(tmp_path / "training")
    assert (len(ds), ds.dialect) == (39, "scene_text")
    with pytest.raises(KeyError, match="part_2.*part_10"):
        ds.by_key("image-000000001")


def test_basicsr_pairs_by_key(tmp_path):
    gt = LMDB / "basicsr" / "data.lmdb"
    lq = shutil.copytree(gt, tmp_path / "lq.lmdb")
    lines = (gt / "meta_info.txt").read_text().splitlines()
    (lq / "meta_info.txt").write_bytes(("\ufeff" + "\r\n".join(lines[::-1]) + "\r\n\r\n").encode())
    pairs = anyrec.zip(gt=anyrec.open(gt), lq=anyrec.open(lq))
    assert pairs.keys == anyrec.open(gt).keys != anyrec.open(lq).keys
    for sample in pickle.loads(pickle.dumps(pairs)):
        assert_same(sample["gt"], sample["lq"])
    assert list(anyrec.zip(anyrec.open(gt), anyrec.open(lq)).schema) == ["image", "image_2"]
    with pytest.raises(anyrec.DataError, match="do not pair"):
        anyrec.zip(anyrec.open(gt), anyrec.open(LMDB / "lsun" / "data.lmdb"))


def test_edvr_bare_bgr_pixels(tmp_path):
    path = write_lmdb(
        tmp_path / "a.lmdb", {b"b": pixels(1)[:, :, ::-1].tobytes(), b"a": pixels(2)[:, :, ::-1].tobytes()}
    )
    (path / "meta_info.pkl").write_bytes(pickle.dumps({"keys": ["b", "a"], "resolution": "3_24_32"}))
    assert_same(anyrec.open(path).column("image"), np.stack([pixels(1), pixels(2)]))


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_a_commit_through_the_map_is_noticed_though_the_times_stay(tmp_path, commits):
    def replace_all(*keys):
        with env.begin(write=True) as txn:
            txn.drop(env.open_db(txn=txn), delete=False)
            for key in keys:
                txn.put(key, b"of " + key)

    with lmdb.open(str(tmp_path / "db"), map_size=1 << 22, writemap=True, map_async=True) as env:
        for _ in range(8 + commits):
            replace_all(b"a", b"b")
        old = anyrec.open(tmp_path / "db", dialect="raw")
        assert anyrec.open(tmp_path / "db", dialect="raw", cache=True)[0] == old[0] == {"data": b"of a"}
        for _ in range(commits):
            replace_all(b"x", b"y", b"z")
        with pytest.raises(anyrec.StorageError, match="changed after it was opened"):
            old[0]
    for cached in (False, True):
        new = anyrec.open(tmp_path / "db", dialect="raw", cache=cached)
        assert new.by_key("z") == {"data": b"of z"}
