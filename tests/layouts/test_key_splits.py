"""Splits and labels in keys, paths and variables, and readings that do not turn on a name."""

import contextlib
import pickle
import random
import string

import numpy as np
import pytest
import scipy.io

import anyrec
from tests.layout_files import advised, assert_holds, db, h5, picture, png, ramp
from tests.layouts.test_templates import in_hdf5, in_lmdb, named_databases, pairs

CONTAINERS = pytest.mark.parametrize("write", [in_lmdb, in_hdf5])


@CONTAINERS
@pytest.mark.parametrize("splits", [("train2017", "val2017"), ("trn", "validation")])
@pytest.mark.parametrize("form", ["~/@/{n}", "@/~/{n}", "~_@_{n}", "@-~-{n}", "~_@/{n}"])
def test_all_splits_have_the_same_fields(write, splits, form, tmp_path):
    files = {}
    for split, numbers in zip(splits, (range(12), range(20, 26)), strict=True):
        files |= pairs(*(form.replace("~", split).replace("@", name) for name in ("image", "mask")), numbers)
    path = write(tmp_path, files)
    with pytest.raises(anyrec.UsageError, match="several splits"):
        anyrec.open(path)
    assert [len(anyrec.open(path, split=split)) for split in ("train", "val", "all")] == [12, 6, 18]
    assert_holds(pickle.loads(pickle.dumps(anyrec.open(path, split="val")))[1], {"image": picture(21)})
    with pytest.raises(anyrec.UsageError, match="no split 'test'"):
        anyrec.open(path, split="test")


def test_named_databases_are_splits(tmp_path):
    sizes = {"train_images": 9, "train_masks": 9, "test_images": 4, "test_masks": 4}
    path = named_databases(tmp_path / "db", {name: {n: png(n) for n in range(size)} for name, size in sizes.items()})
    ds = anyrec.open(path, split="test")
    assert (len(ds), list(ds.schema)) == (4, ["images", "masks"])


def test_a_dict_of_keys_gives_each_split_in_its_order(tmp_path):
    splits = {"train": ["c", "a", "e"], "test": ["d", "b"]}
    records = {key: pickle.dumps({"name": key}) for key in "abcde"}
    path = db(tmp_path / "db", records | {"__keys__": pickle.dumps(splits)})
    assert advised(path).keys == splits["train"]
    assert anyrec.open(path, split="all").column("name") == list("caedb")


@pytest.mark.parametrize("matlab", [False, True])
@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "xtr ytr xte yte", "train_x train_y test_x test_y", "x y x_test y_test"]
)
def test_variables_lose_the_word_of_their_split(names, matlab, tmp_path):
    arrays = dict(zip(names.split(), [ramp(0, 9, 3), ramp(1, 9, 1), ramp(2, 4, 3), ramp(3, 4, 1)], strict=True))
    path = h5(tmp_path / "a.h5", arrays)
    if matlab:
        scipy.io.savemat(path := tmp_path / "a.mat", arrays)
    assert len(advised(path)) == 9
    assert_holds(anyrec.open(path, split="test", sample_axis=0)[0], {"x": ramp(2, 3), "y": ramp(3, 1)})
    assert len(anyrec.open(path, split="all", sample_axis=0)) == 13


@CONTAINERS
@pytest.mark.parametrize("options", [{"pattern": "{label}/{key}", "split": "val"}, {"pattern": "val/{label}/{key}"}])
def test_labels_are_numbered_alike_in_all_splits(write, options, tmp_path):
    classes = {"train": ["ant", "bee", "cat"], "val": ["cat", "ant"]}
    files = {f"{split}/{name}/{n}.png": png(n) for split in classes for name in classes[split] for n in range(2)}
    ds = anyrec.open(write(tmp_path, files), **options)
    assert (ds.classes, ds.column("label").tolist()) == (classes["train"], [0, 0, 2, 2])
    assert_holds(ds[3], {"image": picture(1), "label": 2})


@CONTAINERS
def test_a_field_that_few_samples_have_is_optional(write, tmp_path):
    path = write(tmp_path, pairs() | {"depth/11": png(1)})
    ds = anyrec.open(path, pattern="{field}/{index}")
    assert [name for name, field in ds.schema.items() if field.optional] == ["depth"]
    assert "depth" not in ds[0]


def reading(path):
    """Return the numbers of samples and fields, or None for a refusal."""
    with contextlib.suppress(anyrec.UsageError, anyrec.DataError):
        ds = anyrec.open(path)
        return len(ds), len(ds.schema)
    return None


def word(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 8)))


@CONTAINERS
@pytest.mark.parametrize("seed", range(6))
def test_renaming_a_field_or_adding_samples_keeps_the_reading_or_refuses(write, seed, tmp_path):
    rng = random.Random(seed)
    form = rng.choice(["{}/{}", "{}-{:04}", "{1}_{0}", "{}/{}.png", "clip{1}.{0}"])
    for fields in (["image", "mask"], ["image", word(rng)], [word(rng), word(rng)]):
        for count in (rng.randint(3, 7), rng.randint(8, 30)):
            (folder := tmp_path / f"{fields[1]}{count}").mkdir()
            path = write(folder, {form.format(name, n): png(n) for name in fields for n in range(count)})
            assert reading(path) in ((count, 2), None), (form, fields, count)


@pytest.mark.parametrize("name", ["sensor", "electrode", "subject", word(random.Random(0))])
@pytest.mark.parametrize("count", [4, 5, 16, 40])
def test_numbered_arrays_of_one_length_are_no_samples_unless_named_so(name, count, tmp_path):
    path = h5(tmp_path / "a.h5", {f"{name}{n}": np.zeros((50, 8)) for n in range(count)})
    assert reading(path) in ((50, count), None)


def test_only_a_list_of_names_is_left_out_unasked(tmp_path):
    arrays = {"x": ramp(0, 9, 3), "class_names": [b"cat", b"dog"]}
    assert reading(h5(tmp_path / "a.h5", arrays)) == (9, 1)
    assert reading(h5(tmp_path / "b.h5", arrays | {"captions": [b"a cat"] * 8})) is None


def test_numbered_groups_of_one_length_are_refused_unless_named_as_samples(tmp_path):
    def groups(name):
        arrays = {f"{name}{n}/{field}": ramp(n, 20, 3) for n in range(3) for field in ("act", "obs")}
        return h5(tmp_path / f"{name}.h5", arrays)

    assert reading(groups("demo_")) == (3, 2)
    assert reading(groups("arm")) is None
    assert list(advised(groups("run")).schema) == ["act", "obs"]


def test_groups_of_samples_lie_in_splits(tmp_path):
    sizes = {"train": 6, "val": 1}
    arrays = {
        f"{split}/demo_{n}/{name}": ramp(n, 5, 3) for split in sizes for n in range(sizes[split]) for name in "ab"
    }
    ds = anyrec.open(h5(tmp_path / "a.h5", arrays), split="val")
    assert (ds.keys, list(ds.schema)) == (["demo_0"], ["a", "b"])
