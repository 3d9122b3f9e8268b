"""Folders of images and list files, opened in place."""

import os
import pickle
import shutil
import time

import pytest

import anyrec
from tests.containers import archived
from tests.helpers import assert_same, cli, encoded, files_in, picture_file, pixels, write, write_tree


def assert_as_packed(source, packed):
    cli("pack", source, packed)
    ds, wanted = anyrec.open(source), anyrec.open(packed)
    assert (list(ds.keys), ds.classes) == (list(wanted.keys), wanted.classes)
    assert_same(list(ds), list(wanted))
    return ds


@pytest.fixture
def settled(monkeypatch):
    """Lets a listing be cached although its folders are new."""
    monkeypatch.setattr("anyrec.storage.paths.SETTLED_NS", 0)


def test_a_folder_gives_what_pack_would(tree, tmp_path):
    (tree / "dog/deeper").mkdir()
    (tree / "dog/deeper/10.JPG").write_bytes(picture_file(40, "JPEG"))
    (tree / "dog/.hidden.jpg").write_bytes(b"no image")
    (tree / "README.txt").write_text("a note")
    assert len(assert_as_packed(tree, tmp_path / "a.rec")) == 13


def test_loose_and_grey_images(tmp_path):
    (folder := tmp_path / "flat").mkdir()
    for at in range(3):
        (folder / f"{at}.png").write_bytes(encoded(pixels(at, channels=1)))
    assert list(assert_as_packed(folder, tmp_path / "a.rec").schema) == ["image"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.lst", "5\t1\tdog/0.jpg\n9\t0\tcat/1.png\n"),
        ("a.csv", "path,label,weight\ndog/0.jpg,dog,0.5\ncat/1.png,cat,2\n"),
        ("a.tsv", "path\ttext\ndog/0.jpg\ta dog\ncat/1.png\ta cat\n"),
    ],
)
def test_a_list_gives_what_pack_would(tree, tmp_path, name, text):
    (tree / name).write_text(text)
    ds = assert_as_packed(tree / name, tmp_path / "a.rec")
    assert_same(ds.by_key(ds.keys[1]), ds[1])


def test_a_listing_is_cached_and_never_stale(tree, settled, monkeypatch):
    def keys():
        time.sleep(0.02)  # a tick of the file system's clock
        return list(anyrec.open(tree).keys)

    before = keys()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", None)
        assert keys() == before
    (tree / "cat/new.png").write_bytes(picture_file(50))
    assert set(keys()) - set(before) == {"cat/new.png"}
    (tree / "dog/0.jpg").rename(tree / "dog/renamed.jpg")
    assert "dog/0.jpg" not in keys()
    shutil.rmtree(tree / "cat")
    assert anyrec.open(tree).classes == ["dog", "sea lion"]


def test_the_decoded_cache_follows_an_image_that_is_edited_in_place(tree, settled):
    assert_same(anyrec.open(tree, cache=True)[1]["image"], pixels(1))
    time.sleep(0.02)
    (tree / "cat/1.png").write_bytes(picture_file(70))
    assert_same(anyrec.open(tree, cache=True)[1]["image"], pixels(70))


@pytest.mark.parametrize("cache", [False, True])
def test_labels_follow_a_new_empty_class_folder(tree, cache):
    before = anyrec.open(tree, cache=cache)
    assert before.column("label")[-1] == 2
    pickled = pickle.dumps(before)
    (tree / "eel").mkdir()
    ds = anyrec.open(tree, cache=cache)
    assert (ds.column("label")[-1], ds[-1]["label"], len(ds.filter(label=3))) == (3, 3, 4)
    with pytest.raises(anyrec.StorageError, match="changed"):
        pickle.loads(pickled)


def test_a_state_does_not_resume_on_a_changed_folder(tree):
    state = anyrec.Loader(anyrec.open(tree), 2, shuffle=True).state_dict()
    anyrec.Loader(anyrec.open(shutil.copytree(tree, tree.with_name("copy"))), 2, shuffle=True).load_state_dict(state)
    (tree / "dog/0.jpg").rename(tree / "dog/9.jpg")
    with pytest.raises(anyrec.UsageError, match="dataset"):
        anyrec.Loader(anyrec.open(tree), 2, shuffle=True).load_state_dict(state)


def test_a_missing_or_broken_image_is_named(tree):
    ds = anyrec.open(tree)
    (tree / "cat/0.jpg").unlink()
    (tree / "dog/1.png").write_bytes(b"broken")
    for position, name in ((0, "cat/0.jpg"), (5, "dog/1.png")):
        with pytest.raises(anyrec.DataError, match=name):
            ds[position]
    assert not anyrec.verify(tree).ok


def test_splits_are_no_classes(tree, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(tree, tmp_path / "set" / split)
    with pytest.raises(anyrec.UsageError, match="train"):
        anyrec.open(tmp_path / "set")


def test_a_folder_of_data_files_keeps_its_meaning_beside_archives_and_images(tree, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write(folder / "a.rec", [{"label": 7}])
    archived(tree, folder / "download.zip")
    archived(tree, folder / "download.tar")
    (folder / "cover.png").write_bytes(picture_file(0))
    assert list(anyrec.open(folder)) == [{"label": 7}]


def test_converting_never_writes_over_the_folder(tree, tmp_path):
    before = files_in(tree)
    cli("convert", tree, tmp_path / "a.lmdb")
    assert_same(list(anyrec.open(tmp_path / "a.lmdb")), list(anyrec.open(tree)))
    cli("extract", tree, tree, status=2)
    assert files_in(tree) == before


@pytest.mark.parametrize("other", ["cat/backup.zip", "metadata.parquet"])
def test_a_few_images_are_the_data_beside_their_backup_or_their_table(tmp_path, other):
    tree = write_tree(tmp_path / "pets", each=1)
    (tree / other).write_bytes(b"")
    assert anyrec.open(tree).classes == ["cat", "dog", "sea lion"]


@pytest.mark.parametrize("folders", [("images/cat", "images/dog", "meta"), ("ill/images", "ill/masks", "well/images")])
def test_folders_that_are_no_classes_are_refused(tmp_path, folders):
    tree = write_tree(tmp_path / "set", folders)
    with pytest.raises(anyrec.UsageError, match="Choose a call"):
        anyrec.open(tree)
    assert anyrec.pack(tree, tmp_path / "a.rec", mix_splits=True).samples == 4 * len(folders)


def test_masks_may_be_a_class(tmp_path):
    assert anyrec.open(write_tree(tmp_path / "set", ("mask", "no_mask"))).classes == ["mask", "no_mask"]


def test_a_first_open_reads_each_folder_once(tree, monkeypatch):
    read = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: read.append(folder) or scandir(folder))
    assert len(anyrec.open(tree)) == 12
    assert read.count(str(tree / "cat")) == 1
