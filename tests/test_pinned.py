"""Orders, random draws and saved states that users' checkpoints depend on.

`fixtures/pinned.json` holds what the first release of each gave. A value may be added to it, and none may ever change.
"""

import json
import pickle
import random

import h5py
import numpy as np
import pytest

import anyrec
from anyrec import ops, samplers
from tests.helpers import FIXTURES, FORMATS, cli, encoded, pixels, sha

PINNED = FIXTURES / "pinned.json"
WRITTEN = FIXTURES / "written" / "version_1"
STORED = FIXTURES / "stored"
HEIGHT, WIDTH = 30, 40


def pinned(topic, name):
    return json.loads(PINNED.read_text())[topic][name]


def counted(folder, count):
    """Sample i holds the id i, and a label."""
    with h5py.File(folder / f"{count}.h5", "w") as file:
        file["id"] = np.arange(count)
        file["label"] = np.arange(count) ** 2 % 13
    return anyrec.open(folder / f"{count}.h5")


def summary(positions):
    positions = np.asarray(positions, "<i8")
    return {"count": len(positions), "first": positions[:12].tolist(), "sha256": sha(positions)}


def order_of(loader):
    return [int(position) for batch in loader for position in batch["index"]]


def two_epochs(ds, batch_size, **options):
    loader = anyrec.Loader(ds, batch_size, seed=3, with_index=True, **options)
    return [summary(order_of(loader)) for _ in range(2)]


def sampled(ds, sampler):
    description = anyrec.Loader(ds, 12, sampler=sampler).state_dict()["order"]
    return {"description": description, "epochs": two_epochs(ds, 12, sampler=sampler)}


def mixed(ds, ratios, num_samples):
    mixture = samplers.Mixture([ds[:40], ds[40:]], ratios, num_samples)
    return sampled(mixture.dataset, mixture)


def split(ds, **options):
    return [summary(part.column("id")) for part in ds.split([0.6, 0.3, 0.1], seed=5, **options)]


ORDERS = {
    "shuffle": lambda ds: two_epochs(ds, 64, shuffle=True),
    "drop_last": lambda ds: two_epochs(ds, 64, shuffle=True, drop_last=True),
    "rank 2 of 3": lambda ds: two_epochs(ds, 16, shuffle=True, rank=2, world_size=3),
    "torch": lambda ds: summary(list(anyrec.torch.Sampler(ds, shuffle=True, seed=3, rank=1, world_size=2))),
    "blocks": lambda ds: two_epochs(ds, 16, shuffle="blocks", rank=1, world_size=2, window_bytes=20_000),
    "Buckets": lambda ds: sampled(ds, samplers.Buckets(ds, "label", 12)),
    "Weighted": lambda ds: sampled(ds, samplers.Weighted(ds, "label")),
    "ClassBalanced": lambda ds: sampled(ds, samplers.ClassBalanced(ds)),
    "PK": lambda ds: sampled(ds, samplers.PK(ds, p=3, k=4)),
    "Mixture": lambda ds: mixed(ds, [0.25, 0.75], None),
    "Mixture, rounded": lambda ds: mixed(ds, [1, 2], 50),
    "split": split,
    "split, stratified": lambda ds: split(ds, stratify="label"),
    "split, in groups": lambda ds: split(ds, groups=np.arange(len(ds)) // 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("count", [100, pytest.param(4096, marks=pytest.mark.portable), 4097, 10_000])
@pytest.mark.parametrize("name", ORDERS)
def test_orders(tmp_path, name, count):
    if name == "torch":
        pytest.importorskip("torch")
    assert ORDERS[name](counted(tmp_path, count)) == pinned("orders", f"{name}, {count}")


@pytest.mark.portable
def test_the_order_of_many_samples(tmp_path):
    """Above 4,096 samples, a shuffle is computed in another way."""
    assert ORDERS["shuffle"](counted(tmp_path, 4097)) == pinned("orders", "shuffle, 4097")


def converted(folder):
    counted(folder, 5000)
    cli("convert", folder / "5000.h5", folder / "a.rec", "--shuffle", "--seed", 2)
    cli("convert", folder / "5000.h5", folder / "b.rec", "--split", "train=0.8,val=0.2")
    return [summary(anyrec.open(folder / name).column("id")) for name in ("a.rec", "b_train.rec", "b_val.rec")]


@pytest.mark.portable
def test_order_and_splits_of_convert(tmp_path):
    assert converted(tmp_path) == pinned("orders", "convert")


def stand_ins(folder):
    with anyrec.Writer(folder / "a.rec") as writer:
        for at in range(60):
            writer.write({"image": encoded(pixels(at)) if at % 15 else b"broken"})
    return two_epochs(anyrec.open(folder / "a.rec"), 8, shuffle=True, on_error="skip")


@pytest.mark.portable
def test_stand_ins_for_bad_samples(tmp_path):
    assert stand_ins(tmp_path) == pinned("orders", "stand-ins")


def draw(value, rng):
    return np.full_like(value, rng.integers(HEIGHT * WIDTH))


AUGMENTATIONS = {
    "crop": {("image", "mask"): ops.RandomResizedCrop(64)},
    "crop that never fits": {("image", "mask"): ops.RandomResizedCrop(64, (0.5, 0.9), (0.2, 0.6))},
    "flip": {("image", "mask"): ops.RandomFlip()},
    "crop and flip": {("image", "mask"): [ops.RandomResizedCrop(64), ops.RandomFlip()]},
    "after another field's op": {"label": lambda label, rng: label, ("image", "mask"): ops.RandomFlip()},
    "callable": {"mask": draw},
    "RandomCrop": {("image", "mask"): ops.RandomCrop(12)},
    "RandomCrop, padded": {("image", "mask"): ops.RandomCrop(36, pad_if_needed=True)},
    "RandomResize": {("image", "mask"): [ops.RandomResize(20, 60), ops.CenterCrop(10)]},
    "Pad": {("image", "mask"): [ops.Pad(3), ops.RandomCrop(20)]},
    "vertical flip": {("image", "mask"): ops.RandomFlip(vertical=True)},
    "Apply": {"mask": ops.Apply(lambda mask: mask * 0 + random.randrange(999) + np.random.randint(999))},
}


def corners(folder, given):
    """Each pixel of the mask holds its own place, so two corners show the box and the flip."""
    places = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH)
    sample = {"image": encoded(pixels(0, (HEIGHT, WIDTH)), "JPEG"), "mask": encoded(places), "label": 0}
    with anyrec.Writer(folder / "a.rec", overwrite=True) as writer:
        for _ in range(8):
            writer.write(sample)
    loader = anyrec.Loader(anyrec.open(folder / "a.rec"), 3, shuffle=True, seed=7, ops=given)
    masks = [mask for _ in range(2) for batch in loader for mask in batch["mask"]]
    return [[int(mask[0, 0]), int(mask[-1, -1])] for mask in masks]


@pytest.mark.portable
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_crop_boxes_and_flips(tmp_path, name):
    assert corners(tmp_path, AUGMENTATIONS[name]) == pinned("augmentations", name)


def written(suffix, **options):
    return anyrec.open(WRITTEN / f"data{suffix}", **options)


def fixture(pattern):
    return anyrec.open(sorted(FIXTURES.glob(pattern)))


FOREIGN = sorted(
    path.relative_to(FIXTURES).as_posix()
    for path in (*FIXTURES.glob("lmdb/*/data.*"), *FIXTURES.glob("recordio/*/*.rec"), *FIXTURES.glob("mat/*/"))
    if path.parent.name not in ("empty", "scalar_label")
)
REPEATS_A_KEY = "recordio/sparse_keys/data.rec"
DATASETS = {
    **{f"anyrec's {suffix}": lambda suffix=suffix: written(suffix) for suffix in FORMATS},
    **{name: lambda name=name: fixture(name) for name in FOREIGN},
    REPEATS_A_KEY: lambda: anyrec.open(FIXTURES / REPEATS_A_KEY, index=(FIXTURES / REPEATS_A_KEY).with_suffix(".idx")),
    "pairs": lambda: fixture("recordio/*/*.bin"),
    "several files": lambda: anyrec.open([WRITTEN / "data.rec", WRITTEN / "data.lmdb"]),
    "fields": lambda: written(".rec", fields=["label"]),
    "cache": lambda: written(".rec", cache=True),
    "select": lambda: written(".lmdb").select([2, 0, 1, 2]),
    "as_tuple": lambda: written(".h5").as_tuple("label"),
    "map": lambda: written(".mat").map(dict),
    "concat": lambda: anyrec.concat([written(".rec"), written(".h5")]),
    "zip": lambda: anyrec.zip(a=written(".rec"), b=written(".mat")),
}


def rest_of(loader):
    return [int((batch[-1] if isinstance(batch, tuple) else batch["index"])[0]) for batch in loader]


@pytest.mark.portable
@pytest.mark.parametrize("name", DATASETS)
def test_saved_states_resume_their_order(name):
    saved = pinned("states", name)
    loader = anyrec.Loader(DATASETS[name](), 1, shuffle=True, seed=11, with_index=True)
    loader.load_state_dict(saved["state"])
    assert [rest_of(loader), rest_of(loader)] == saved["orders"]


def stored(name, **options):
    return anyrec.open(STORED / name, **options)


def shuffled(ds):
    return anyrec.Loader(ds, 2, shuffle=True, seed=11, with_index=True)


def in_blocks(ds, window_bytes):
    return anyrec.Loader(ds, 2, shuffle="blocks", seed=11, with_index=True, window_bytes=window_bytes)


def in_buckets(ds):
    return anyrec.Loader(ds, 4, sampler=samplers.Buckets(ds, "label", 4), seed=11, with_index=True)


LOADERS = {
    **{
        name: lambda name=name: shuffled(stored(name))
        for name in ("folder", "list.csv", "classes.zip", "flat.zip", "pairs.zip", "shards", "shards/0.tar")
    },
    "a split of a zip": lambda: shuffled(stored("splits.zip", pattern="val/{key}")),
    "a dataset for each sample": lambda: shuffled(stored("patches.h5")),
    "WebDataset": lambda: shuffled(fixture("containers/webdataset.tar")),
    "the Hub": lambda: shuffled(fixture("containers/hub.parquet")),
    "TFRecord": lambda: shuffled(fixture("containers/examples.tfrecord")),
    "blocks of Parquet": lambda: in_blocks(stored("groups.parquet"), 9000),
    "blocks of tars": lambda: in_blocks(stored("shards"), 3000),
    "blocks of a zip": lambda: in_blocks(stored("classes.zip"), 3000),
    "blocks of a folder": lambda: in_blocks(stored("folder"), 3000),
    "Buckets": lambda: in_buckets(stored("groups.parquet")),
}


def described(loader):
    """Keys show that a position still means the same sample."""
    positions = order_of(loader)
    keys = [str(loader.dataset.keys[position]) for position in positions]
    return {"positions": summary(positions), "keys": keys[:20]}


@pytest.mark.portable
@pytest.mark.parametrize("name", LOADERS)
def test_saved_states_resume_the_same_samples(name):
    saved = pinned("loaders", name)
    loader = LOADERS[name]()
    loader.load_state_dict(saved["state"])
    assert [described(loader), described(loader)] == saved["epochs"]


@pytest.mark.portable
@pytest.mark.parametrize("exif", [True, False])
@pytest.mark.parametrize("suffix", [".tar", ".parquet"])
def test_masks_and_orientation_of_written_files(suffix, exif):
    ds = anyrec.open(WRITTEN / f"{'upright' if exif else 'as_stored'}{suffix}")
    assert (list(ds.keys), ds.classes) == (["cat/0.png", "dog/1.png"], ["cat", "dog"])
    assert ds[1]["image"].shape == ((6, 4, 3) if exif else (4, 6, 3))
    assert ds.schema["regions"].mask
    assert np.unique(ds[1]["regions"]).tolist() == [4]


@pytest.mark.portable
@pytest.mark.parametrize(
    ("name", "count", "masks"),
    [("masks", 2, ["image"]), ("views", 3, []), ("zip", 2, ["mask"]), ("masks of a view", 2, ["image", "regions"])],
)
def test_datasets_that_a_release_pickled_open(name, count, masks):
    pytest.importorskip("numpy", minversion="2")  # which pickled the positions
    text = json.loads((STORED / "pickles.json").read_text())[name]
    ds = pickle.loads(text.replace("FOLDER", str(WRITTEN)).encode("latin1"))
    assert (len(list(ds)), [name for name, field in ds.schema.items() if field.mask]) == (count, masks)
