import os
import time

import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import labelled, picture_file, write_lmdb, write_rec


def written(path, age):
    with anyrec.Writer(path) as writer:
        writer.write({"image": picture_file(0), "age": age}, key="a.png")
    return path


def foreign(path, keys):
    path.parent.mkdir(exist_ok=True)
    return write_rec(path, [labelled(key, key, picture_file(key)) for key in keys], keys)


def link(path, target):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.mark.parametrize("name", ["train.rec", "train", "a.rec"])
def test_a_link_finds_the_sidecars_of_its_target(tmp_path, name):
    written(tmp_path / "own" / "train.rec", 99)
    assert anyrec.open(link(tmp_path / name, written(tmp_path / "own" / "a.rec", 31)))[0]["age"] == 31
    foreign(tmp_path / "other" / "train.rec", [1, 2])
    assert list(anyrec.open(link(tmp_path / name, foreign(tmp_path / "other" / "a.rec", [7, 5]))).keys) == [7, 5]
    (tmp_path / "other" / "property").write_text("8,24,32")
    assert anyrec.open(tmp_path / name).dialect == "insightface"


def test_a_store_of_blobs_keeps_its_sidecars_beside_the_links(tmp_path):
    path = written(tmp_path / "snapshot" / "a.rec", 31)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        link(file, file.rename(tmp_path / "blobs" / str(number)))
    assert anyrec.open(path)[0]["age"] == 31
    assert anyrec.open(link(tmp_path / "train.rec", path))[0]["age"] == 31
    path.with_name("a.rec.anyrec").resolve().unlink()
    with pytest.raises(anyrec.NotFoundError, match="a.rec.anyrec is a link to .* missing"):
        anyrec.open(path)


def test_metadata_left_beside_a_link_yields_to_that_of_the_target(tmp_path):
    path = link(written(tmp_path / "train.rec", 99), written(tmp_path / "store" / "a.rec", 31))
    assert anyrec.open(path)[0]["age"] == 31


def test_an_index_beside_a_link_chooses_the_records(tmp_path):
    target = foreign(tmp_path / "store" / "a.rec", [1, 2, 3])
    lines = target.with_suffix(".idx").read_text().splitlines(keepends=True)
    (tmp_path / "some.idx").write_text("".join(lines[1:]))
    assert list(anyrec.open(link(tmp_path / "some.rec", target)).keys) == [2, 3]


def test_a_linked_lmdb_finds_the_list_in_its_own_folder(tmp_path):
    folder = write_lmdb(tmp_path / "store", {b"a": picture_file(0), b"b": picture_file(1)})
    (folder / "meta_info.txt").write_text("b.png (24,32,3) 1\na.png (24,32,3) 1\n")
    link(tmp_path / "linked" / "data.mdb", folder / "data.mdb")
    assert list(anyrec.open(tmp_path / "linked").keys) == ["b", "a"]


def test_two_dots_after_a_link_mean_what_they_mean_to_the_system(tmp_path):
    written(tmp_path / "a.rec", 99)
    written(tmp_path / "store" / "a.rec", 31)
    (tmp_path / "store" / "inner").mkdir()
    assert anyrec.open(link(tmp_path / "short", tmp_path / "store" / "inner") / ".." / "a.rec")[0]["age"] == 31


@pytest.fixture
def twins(tmp_path):
    """Two files of one size and one time, with the labels 1 and 2."""
    paths = [tmp_path / "v1" / "a.h5", tmp_path / "v2" / "a.h5"]
    for label, path in enumerate(paths, 1):
        path.parent.mkdir()
        with h5py.File(path, "w") as file:
            file["label"] = np.full(4, label)
    for path in paths * 3:
        os.utime(path, (0, 0))
    return paths


@pytest.mark.parametrize("cached", [False, True])
def test_a_moved_link_gets_its_own_values_and_an_open_dataset_keeps_its_own(tmp_path, twins, cached):
    first = anyrec.open(link(tmp_path / "current.h5", twins[0]), cache=cached)
    assert first.column("label")[0] == 1
    first.close()
    second = anyrec.open(link(tmp_path / "current.h5", twins[1]), cache=cached)
    assert second.column("label")[0] == second[0]["label"] == 2
    assert first.column("label")[0] == first[0]["label"] == 1


def test_a_file_replaced_by_its_twin_is_not_read_as_the_old_one(twins):
    ds = anyrec.open(twins[0])
    ds.close()
    time.sleep(0.02)  # one tick of the clock
    twins[1].replace(twins[0])
    with pytest.raises(anyrec.StorageError, match="changed after it was opened"):
        ds[0]


def test_dots_after_a_link_mean_the_same_to_open_writer_and_convert(tmp_path):
    far = tmp_path / "far"
    (far / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(far / "inner")
    up = tmp_path / "link" / ".."
    for label, folder in enumerate([tmp_path, up]):
        with anyrec.Writer(folder / "a.rec") as writer:
            writer.write({"label": label})
    anyrec.convert(up / "a.rec", up / "b.rec")
    labels = [anyrec.open(path)[0]["label"] for path in (tmp_path / "a.rec", far / "a.rec", far / "b.rec")]
    assert labels == [0, 1, 1]
