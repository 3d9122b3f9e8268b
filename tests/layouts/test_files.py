"""Which files of a folder or glob are the data, and how they join."""

import io
import json
import pickle
import re
import shutil
import tarfile

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image

import anyrec
from tests.helpers import picture_file

UUID = "3f2a9c1e-77aa-4b1c-9d2e-0123456789ab"


def put(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def arrays(root, names):
    """File i holds the id i twice."""
    for number, name in enumerate(names):
        with h5py.File(put(root / name), "w") as file:
            file["id"] = [number, number]
    return root


def tar(path, members):
    with tarfile.open(put(path), "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def table(path, **columns):
    pa = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pa.table(columns), put(path))


def ids(ds):
    return sorted(set(ds.column("id").tolist()))


def advised(source, **options):
    with pytest.raises(anyrec.UsageError) as raised:
        anyrec.open(source, **options)
    return [eval(call) for call in re.findall(r"anyrec\.open\(.*\)", str(raised.value))]


@pytest.mark.parametrize(
    "names",
    [
        ["episode_0.hdf5", "episode_1.hdf5"],
        ["file1000001.h5", "file1000107.h5"],
        ["file_brain_AXT1_201_6002688.h5", "file_brain_AXT2_200_2000003.h5"],
        ["chunk-000/e_000000.h5", "chunk-001/e_000001.h5"],
        [f"part-00000-{UUID}-c000.h5", f"part-00003-{UUID}-c000.h5"],
        ["kind=a/x.h5", "kind=b/x.h5"],
        ["00100.h5", "00101.h5"],
    ],
)
def test_shards_are_joined(tmp_path, names):
    assert ids(anyrec.open(arrays(tmp_path, names))) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["1.0.0/a.h5", "2.0.0/a.h5"],
        ["a_v1.h5", "a_v2.h5"],
        ["X2/a.h5", "X3/a.h5"],
        ["a_1x.h5", "a_2x.h5"],
        ["64/a.h5", "128/a.h5"],
        ["a-r02.h5", "a-r03.h5"],
        ["train.h5", "train_aug.h5"],
        ["00000.h5", "00002.h5"],
    ],
)
def test_other_files_are_joined_only_at_the_callers_word(tmp_path, names):
    found = [ids(ds) for ds in advised(arrays(tmp_path, names)) if ds.schema["id"].kind == "number"]
    assert found[-1] == [0, 1]


def test_a_glob_notices_a_gap_that_it_would_match(tmp_path):
    arrays(tmp_path, ["s-00.h5", "s-01.h5", "s-03.h5"])
    with pytest.raises(anyrec.UsageError, match=r"s-02\.h5 is missing"):
        anyrec.open(tmp_path / "*.h5")
    assert ids(anyrec.open(tmp_path / "s-0[013].h5")) == [0, 1, 2]


@pytest.mark.parametrize(
    "names", [["train_0.h5", "train_1.h5", "valid.h5"], ["training/0.h5", "training/1.h5", "val/0.h5"]]
)
def test_split_chooses_files(tmp_path, names):
    root = arrays(tmp_path / "data", names)
    assert [ids(ds) for ds in advised(root)] == [[0, 1], [2], [0, 1, 2]]
    for source in (root, root / "**" / "*.h5", [root / name for name in names]):
        for split, wanted in (("train", [0, 1]), ("validation", [2]), ("all", [0, 1, 2])):
            assert ids(pickle.loads(pickle.dumps(anyrec.open(source, split=split)))) == wanted
        with pytest.raises(anyrec.UsageError, match="no split 'test'"):
            anyrec.open(source, split="test")
    assert ids(anyrec.open(root / names[0], split="train")) == [0]
    assert anyrec.verify(root, split="val").checked == 2
    assert anyrec.convert(root, tmp_path / "a.rec", split="val").samples == 2
    with pytest.raises(anyrec.UsageError, match=r"anyrec\.convert\(.*split='train'"):
        anyrec.convert(root, tmp_path / "b.rec")


def test_a_file_named_for_a_split_may_hold_others(tmp_path):
    path = tar(
        tmp_path / "train.tar", {f"{split}/{n}.png": picture_file(n) for split in ("train", "val") for n in (0, 1)}
    )
    assert len(anyrec.open(path, split="train")) == 2


def test_a_card_says_which_files_are_a_split(tmp_path):
    arrays(tmp_path, ["a/one.h5", "a/two.h5", "a/three.h5", "b/one.h5"])
    first = "- config_name: a\n  data_files:\n  - {split: train, path: [a/one.h5, a/two.h5]}\n"
    first += "  - {split: test, path: a/th*}\n"
    put(tmp_path / "README.md", f"---\nconfigs:\n{first}---\n".encode())
    assert ids(anyrec.open(tmp_path, split="train")) == [0, 1]
    assert ids(pickle.loads(pickle.dumps(anyrec.open(tmp_path, split="test")))) == [2]
    put(tmp_path / "README.md", f"---\nconfigs:\n{first}- config_name: b\n  data_files: b/*\n---\n".encode())
    assert [ids(ds) for ds in advised(tmp_path) if ds.schema["id"].kind == "number"] == [[0, 1], [3]]


def test_litter_is_no_data_and_other_files_are_named(tmp_path):
    arrays(tmp_path, ["part-0.h5", "_temporary/0/part-1.h5"])
    put(tmp_path / "videos" / "0.mp4")
    assert ids(anyrec.open(tmp_path)) == ids(anyrec.open(tmp_path / "**" / "*.h5")) == [0]
    assert anyrec.open(tmp_path).source.info.beside == ["videos/0.mp4"]


def test_shards_may_link_to_one_blob(tmp_path):
    arrays(tmp_path, ["blob"])
    (tmp_path / "snapshot").mkdir()
    for number in range(2):
        (tmp_path / "snapshot" / f"a-{number:05}-of-00002.h5").symlink_to(tmp_path / "blob")
    assert len(anyrec.open(tmp_path / "snapshot")) == 4


def test_an_empty_shard_does_not_stop_the_rest(tmp_path):
    tar(tmp_path / "a-00000-of-00002.tar", {"0.png": picture_file(0), "0.cls": b"1"})
    tar(tmp_path / "a-00001-of-00002.tar", {})
    assert len(pickle.loads(pickle.dumps(anyrec.open(tmp_path)))) == 1
    assert anyrec.verify(tmp_path).ok


def test_an_empty_file_that_should_hold_records_is_an_error(tmp_path):
    tar(tmp_path / "a.tar", {"0.png": picture_file(0)})
    empty = put(tmp_path / "a-train.tfrecord-00000-of-00001", b"")
    put(tmp_path / "dataset_info.json", json.dumps({"splits": [{"name": "train", "shardLengths": ["4"]}]}).encode())
    with pytest.raises(anyrec.DataError, match="empty"):
        anyrec.open([tmp_path / "a.tar", empty])


def test_shards_agree_on_modes_and_fields(tmp_path):
    Image.new("L", (8, 8)).save(grey := io.BytesIO(), "JPEG")
    Image.new("RGB", (8, 8)).save(colour := io.BytesIO(), "JPEG")
    tar(tmp_path / "0.tar", {"0.jpg": colour.getvalue(), "0.cls": b"1", "0.txt": b"a"})
    tar(tmp_path / "1.tar", {"1.jpg": grey.getvalue(), "1.cls": b"2"})
    ds = anyrec.open(tmp_path)
    assert ds[1]["image"].shape == (8, 8, 3)
    assert ds.schema["text"].optional
    assert [sample.get("text") for sample in ds] == list(ds.column("text")) == ["a", None]
    assert list(ds.read([0, 1])["text"]) == ["a", None]


@pytest.mark.parametrize(("values", "wanted"), [(["2", "10"], [2, 10]), (["2", "x"], ["2", "x"])])
def test_partitions_are_numbers_if_all_are(tmp_path, values, wanted):
    for value in values:
        table(tmp_path / f"label={value}" / "p.parquet", a=[1])
    assert [sample["label"] for sample in anyrec.open(tmp_path)] == wanted


def test_archives_number_their_classes_alike(tmp_path):
    for name, classes in (("train-0", "ab"), ("train-1", "bc"), ("val-0", "ac")):
        tar(tmp_path / f"{name}.tar", {f"{own}x/{name}.png": picture_file(0) for own in classes})
    assert anyrec.open(tmp_path, split="train").column("label").tolist() == [0, 1, 1, 2]
    val = pickle.loads(pickle.dumps(anyrec.open(tmp_path, split="val")))
    assert (val.classes, val.column("label").tolist()) == (["ax", "bx", "cx"], [0, 2])


def test_archives_that_are_no_shards_are_folders(tmp_path):
    for name in ("n01440764", "n01443537"):
        tar(tmp_path / f"{name}.tar", {f"{name}_{n}.JPEG": picture_file(n) for n in range(2)})
    assert anyrec.open(tmp_path).classes == ["n01440764", "n01443537"]


def test_a_folder_without_pictures_is_a_tree_like_its_zip(tmp_path):
    for name in ("cat/one", "cat/two", "dog/one"):
        np.save(put(tmp_path / "data" / f"{name}.npy"), np.zeros(3))
    for source in (tmp_path / "data", shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")):
        ds = anyrec.open(source)
        assert {key: ds.by_key(key)["label"] for key in ds.keys} == {"cat/one": 0, "cat/two": 0, "dog/one": 1}


def test_options_decide_anew_whether_a_folder_is_a_tree(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.storage.paths.SETTLED_NS", 0)
    root = arrays(tmp_path / "data", ["labels.h5"])
    for number in range(3):
        put(root / "jpg" / f"{number}.png", picture_file(number))
    for _ in range(2):
        assert len(anyrec.open(root, pattern="jpg/{key}.png")) == 3
        assert ids(anyrec.open(root)) == [0]


def test_pictures_beside_a_few_mat_files_are_offered(tmp_path):
    for number in range(9):
        put(tmp_path / "jpg" / f"{number}.png", picture_file(number))
    for name in ("imagelabels.mat", "setid.mat"):
        scipy.io.savemat(tmp_path / name, {"labels": np.ones((2, 9))})
    assert advised(tmp_path)[0].schema["image"].kind == "picture"


def test_files_that_are_samples_have_keys_and_classes(tmp_path):
    for name in ("train/run/a.mat", "train/sit/b.mat", "train/walk/c.mat", "val/run/d.mat", "val/walk/e.mat"):
        scipy.io.savemat(put(tmp_path / name), {"signal": np.ones((4, 9))})
    val = pickle.loads(pickle.dumps(anyrec.open(tmp_path, split="val", sample_axis="file")))
    assert list(val.keys) == ["run/d.mat", "walk/e.mat"]
    assert (val.classes, val.by_key("walk/e.mat")["label"]) == (["run", "sit", "walk"], 2)
    assert any(ds.classes for ds in advised(tmp_path / "train"))


@pytest.mark.parametrize("scheme", ["", "memory:/"])
@pytest.mark.parametrize(("opened", "split"), [("", "val"), ("/val", None), ("/val/scans", None)])
def test_files_below_a_folder_of_their_split_are_numbered_as_in_training(tmp_path, scheme, opened, split):
    fsspec = pytest.importorskip("fsspec")
    root = f"{scheme}{tmp_path}"
    for folder in ("train/scans/run", "train/scans/sit", "train/scans/walk", "val/scans/walk", "val/scans/jump"):
        with fsspec.open(f"{root}/{folder}/0.mat", "wb") as stream:
            scipy.io.savemat(stream, {"signal": np.ones((4, 9))})
    val = anyrec.open(root + opened, split=split, sample_axis="file")
    assert val.classes == ["run", "sit", "walk", "jump"]
    assert [val.by_key(f"{name}/0.mat")["label"] for name in ("walk", "jump")] == [2, 3]


def test_a_glob_of_pictures_is_shown_their_folder(tmp_path):
    for number in range(2):
        put(tmp_path / "pictures" / f"{number}.png", picture_file(number))
    assert len(advised(tmp_path / "pictures" / "*.png")[0]) == 2


@pytest.mark.parametrize(
    ("marker", "kind"), [("_delta_log/0.json", "Delta"), ("x/.zarray", "Zarr"), ("zarr.json", "Zarr")]
)
def test_stores_are_refused_by_name(tmp_path, marker, kind):
    put(arrays(tmp_path, ["0.h5"]) / marker)
    with pytest.raises(anyrec.FormatError, match=kind):
        anyrec.open(tmp_path)


@pytest.mark.parametrize(("name", "is_advised"), [("a.npy", False), ("a.dcm", False), ("a.rec", True)])
def test_only_files_of_known_formats_are_sent_to_repair(tmp_path, name, is_advised):
    with pytest.raises(anyrec.FormatError) as raised:
        anyrec.open(put(tmp_path / name, b"something else"))
    assert ("anyrec repair" in str(raised.value)) == is_advised


def test_zip_pairs_files_by_stem(tmp_path):
    for number in range(2):
        put(tmp_path / "a" / f"{number}.jpg", picture_file(number))
        put(tmp_path / "b" / f"{number}.png", picture_file(number))
    ds = anyrec.zip(one=anyrec.open(tmp_path / "a"), two=anyrec.open(tmp_path / "b")[::-1])
    assert all(np.array_equal(sample["one"], sample["two"]) for sample in ds)
