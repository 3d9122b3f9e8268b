import shutil

import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import FIXTURES, FORMATS, assert_same, cli, decoded, encoded, files_in, picture_file, read_lmdb


def packed(source, *options, name="out.rec"):
    cli("pack", source, source.parent / name, "--overwrite", *options)
    return anyrec.open(source.parent / name)


def refused(source, *options, status=1):
    message = cli("pack", source, source.parent / "refused.rec", *options, status=status).err
    assert not list(source.parent.glob("*refused*"))
    return message


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_tree_becomes_classes_in_sorted_order(tree, suffix):
    files = files_in(tree)
    (tree / ".hidden").mkdir()
    (tree / "cat" / "._0.jpg").write_bytes(b"resource fork")
    ds = packed(tree, name=f"out{suffix}")
    assert (ds.keys, ds.classes) == (list(files), ["cat", "dog", "sea lion"])
    assert ds.column("label").tolist() == np.repeat(range(3), 4).tolist()
    assert anyrec.open(tree.parent / f"out{suffix}", mode="encoded").column("image") == list(files.values())
    if suffix == ".lmdb":
        assert read_lmdb(tree.parent / "out.lmdb")[b"dog/1.png"] == files["dog/1.png"]


def test_without_folders_there_are_no_labels(tree):
    assert list(packed(tree / "cat").schema) == ["image"]


def test_bad_sources_stop_the_run_by_name_or_are_skipped(tree):
    (tree.parent / "empty").mkdir()
    assert "no pictures" in refused(tree.parent / "empty")
    assert "absent" in refused(tree.parent / "absent")
    (tree / "dog/2.jpg").write_bytes(picture_file(0, "JPEG")[:-90])
    assert "dog/2.jpg" in refused(tree)
    report = cli("pack", tree, tree.parent / "a.rec", "--on-error", "skip", "--json").json
    assert report["samples"] == 11 and "dog/2.jpg" in report["skipped"][0]


def test_labels_do_not_shift_between_splits(tree):
    packed(tree, name="train.lmdb")
    shutil.rmtree(tree / "cat")
    assert "--classes-from" in refused(tree)
    assert packed(tree, "--classes-from", tree.parent / "train.lmdb")[0]["label"] == 1
    assert packed(tree, "--own-classes")[0]["label"] == 0
    with pytest.raises(anyrec.DataError, match="differently"):
        anyrec.open([tree.parent / "train.lmdb", tree.parent / "out.rec"])


def test_masks_keep_their_indices_and_must_fit_their_pictures(tree):
    ids = np.arange(24 * 32, dtype=np.uint8).reshape(24, 32) % 5
    palette = Image.fromarray(ids).convert("P")
    palette.putpalette(range(255, 0, -17))
    for name in files_in(tree):
        (path := (tree.parent / "masks" / name).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(palette))
    masks = tree.parent / "masks"
    assert "--field mask" in refused(masks, status=2)
    assert_same(packed(masks, "--field", "mask")[0]["mask"], ids)
    assert packed(masks, "--field", "image")[0]["image"].shape == (24, 32, 3)
    assert_same(packed(tree, "--with", f"mask={masks}")[5]["mask"], ids)
    (masks / "dog/1.png").write_bytes(encoded(ids[:9]))
    assert "32x9" in refused(tree, "--with", f"mask={masks}")


CLEAN = 'path,key,label,weight,text\ncat/0.jpg,a,3,0.5,"x, y"\nsea lion/1.png,b,4,2,007\n'
LISTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": "path;key;label;weight;text\ncat/0.jpg;a;3;0,5;x, y\nsea lion/1.png;b;4;2;007",
    "tabs": "path\tkey\tlabel\tweight\ttext\ncat/0.jpg\ta\t3\t0.5\tx, y\nsea lion/1.png\tb\t4\t2\t007\n",
    "untidy header": CLEAN.replace("path,key,label", " Path ,KEY, Label"),
    "title and empty rows": "Pets, as of May\n,,,,\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "backslashes": CLEAN.replace("/", "\\"),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_gives_one_dataset_however_it_was_saved(tree, name):
    (listed := tree.parent / "list.csv").write_text(LISTS[name], newline="")
    ds = packed(listed, "--root", tree)
    assert ds.keys == ["a", "b"]
    images = [decoded((tree / path).read_bytes()) for path in ("cat/0.jpg", "sea lion/1.png")]
    assert_same(ds[0], {"image": images[0], "label": 3, "weight": 0.5, "text": "x, y"})
    assert_same(ds[1], {"image": images[1], "label": 4, "weight": 2.0, "text": "007"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\ncat/0.jpg,1\n", "`path`"),
        ("path,label\ncat/0.jpg,1\ncat/0.jpg,2\n", "'cat/0.jpg' is taken"),
        ("path,label\ncat/9.jpg,1\n", "line 2"),
        ("path,label\ncat/0.jpg,1\ncat/1.png,2\ncat/2.jpg,n/a\n", "'n/a' in line 4"),
        ("path;size\ncat/0.jpg;1,234\n", "thousands"),
        ("path,text\ncat/0.jpg,a,b\n", "more cells"),
    ],
)
def test_a_bad_list_names_its_fault(tree, text, cause):
    (tree / "list.csv").write_text(text)
    assert cause in refused(tree / "list.csv")


def test_an_lst_gives_what_im2rec_made_of_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "recordio" / "im2rec_shards", tmp_path / "shards")
    listed = sorted(folder.glob("*train.lst"))[0]
    ours, theirs = packed(listed, "--root", folder / "src"), anyrec.open(listed.with_suffix(".rec"))
    assert_same(ours.column("label"), theirs.column("label"))
    assert anyrec.open(folder / "out.rec", dialect="raw").keys == theirs.keys


@pytest.mark.parametrize("suffix", FORMATS)
def test_splits_and_shards_hold_each_sample_once(tree, suffix):
    options = "--split", "train=0.75,val=0.25", "--shuffle", "--shards", 2
    cli("pack", tree, tree.parent / f"a{suffix}", *options)
    train, val = (list(anyrec.open(tree.parent / f"a_{name}{suffix}").keys) for name in ("train", "val"))
    assert len(val) == 3 and train != sorted(train) and sorted(train + val) == list(files_in(tree))
    cli("pack", tree, tree.parent / f"a{suffix}", *options, "--overwrite")
    assert anyrec.open(tree.parent / f"a_train{suffix}").keys == train
    assert not list(tree.parent.glob(".*"))
