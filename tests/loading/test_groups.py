"""Ops never part an image from its labels."""

import h5py
import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec.ops import CenterCrop, RandomFlip, RandomResizedCrop, Resize
from tests.helpers import assert_same, encoded, pixels, write

torch = pytest.importorskip("torch")

IMAGE = encoded(pixels(0, (32, 32)))
IDS = np.kron(np.uint8([[0, 100], [200, 0]]), np.ones((16, 16), np.uint8))
BOXES = np.float32([[4, 6, 20, 30]])
FLIP = RandomFlip()


@pytest.fixture
def dataset(tmp_path_factory):
    def dataset(*samples):
        path = tmp_path_factory.mktemp("groups") / "a.rec"
        with anyrec.Writer(path) as writer:
            for sample in samples:
                writer.write(sample)
        return anyrec.open(path)

    return dataset


def load(ds, ops, times=1):
    repeated = ds.select(list(range(len(ds))) * times)
    return next(iter(anyrec.Loader(repeated, len(repeated), ops=ops)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bbox", BOXES),
        ("gt_bboxes", np.ones((20, 4), np.int64)),
        ("keypoints", np.ones((9, 17, 3), np.float32)),
        ("targets", np.ones((50, 5), np.float32)),
        ("flow", np.ones((32, 32, 2), np.float32)),
        ("text", "a cat"),
        ("label", 3),
    ],
)
def test_built_in_ops_refuse_what_is_no_image_or_mask(dataset, name, value):
    with pytest.raises(anyrec.UsageError, match=name):
        anyrec.Loader(dataset({"image": IMAGE, name: value}), 1, ops={("image", name): FLIP})


@pytest.mark.parametrize(
    "ops",
    [
        {"image": FLIP},
        {"mask": FLIP},
        {"image": FLIP, "mask": FLIP},
        {("image", "mask"): RandomResizedCrop(8), "image": FLIP},
        {"image": CenterCrop(8)},
        {"image": CenterCrop(8), "mask": lambda mask, rng: mask},
        {"image": [Resize(16), CenterCrop(8)], "mask": CenterCrop(8)},
    ],
)
def test_a_mask_outside_its_images_group_is_refused(dataset, ops):
    ds = dataset({"image": IMAGE, "mask": encoded(IDS), "other": IMAGE})
    with pytest.raises(anyrec.UsageError, match=r"ops=\{\('image', 'mask'\): \[\w+\("):
        anyrec.Loader(ds, 1, ops=ops)


@pytest.mark.parametrize(
    "ops",
    [
        {"image": Resize(8)},
        {"image": [Resize(16), CenterCrop(8)], "mask": [Resize(16), CenterCrop(8)]},
        {("image", "mask"): FLIP, "image": lambda image, rng: image / 255, "mask": Resize(4)},
        {"other": FLIP, "mask": []},
        {"image": FLIP, "mask": []},
    ],
)
def test_ops_that_keep_a_mask_true_are_taken(dataset, ops):
    assert len(load(dataset({"image": IMAGE, "mask": encoded(IDS), "other": IMAGE}), ops)["mask"]) == 1


@pytest.mark.parametrize(
    "labels",
    [
        {"boxes": BOXES / 32},
        {"landmarks": [4.0, 5.0, 20.0, 9.0]},
        {"objects": {"bbox": [[4, 6, 16, 24]], "category": [1]}},
        {"annotations": [{"segmentation": [[1, 2, 9, 9, 4, 20], [5, 5, 6, 6, 7, 7, 8, 9]]}]},
        {"rects": BOXES},
        {"faces": [[4, 5], [20, 9]]},
        {"truth": IDS},
        {"gt": np.dstack([IDS] * 3)},
        {"label": IDS},
        {"depth": np.ones((32, 32), np.float32)},
        {"masks": torch.ones(3, 32, 32)},
    ],
    ids=lambda labels: next(iter(labels)),
)
def test_other_labels_are_not_left_behind_either(dataset, labels):
    ds = dataset({"image": IMAGE}).map(lambda sample: sample | labels)
    with pytest.raises(anyrec.UsageError, match=r"fields=\['image'\]"):
        anyrec.Loader(ds, 1, ops={"image": FLIP})
    assert load(ds.as_tuple("image"), {"image": FLIP})[0].shape == (1, 32, 32, 3)


def test_fields_that_only_sound_like_labels_are_no_obstacle(dataset):
    others = {"num_boxes": 9, "attention_mask": np.ones((1, 77), int), "vector": np.full(4, 9.0), "mask_id": 4}
    assert load(dataset({"image": IMAGE} | others), {"image": FLIP})["num_boxes"].tolist() == [9]


def test_a_resize_is_refused_only_for_boxes_in_pixels(dataset):
    assert_same(load(dataset({"image": IMAGE, "boxes": BOXES / 32}), {"image": Resize(8)})["boxes"][0], BOXES / 32)
    ds = dataset({"image": IMAGE, "boxes": BOXES[:0]}, {"image": IMAGE, "boxes": BOXES})
    with pytest.raises(anyrec.UsageError, match="boxes"):
        load(ds, {"image": Resize(8)})
    assert_same(load(ds, {"image": Resize(8), "boxes": lambda boxes, rng: boxes / 4})["boxes"][1], BOXES / 4)


def test_plain_arrays_are_images_and_masks_also_after_map_and_zip(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.float32([IDS])
        file["label"] = [IDS]
    ds = anyrec.open(tmp_path / "a.h5")
    sides = [anyrec.open(tmp_path / "a.h5", fields=[name]) for name in ("x", "label")]
    for view in (ds, ds.map(dict), anyrec.zip(*sides)):
        batch = load(view, {("x", "label"): [Resize(11), FLIP]}, 20)
        assert set(np.unique(batch["label"])) == {0, 100, 200} < set(np.unique(batch["x"]))
        assert_same(batch["x"][:, 0, 0].round().astype(np.uint8), batch["label"][:, 0, 0])


def test_an_image_that_a_callable_makes_keeps_its_mask_too(dataset):
    ds = dataset({"image": np.zeros((3, 32, 32), np.float32), "mask": IDS})
    with pytest.raises(anyrec.UsageError, match="one group"):
        load(ds, {"image": [lambda image, rng: image.transpose(1, 2, 0), FLIP]})


def test_each_image_of_a_zip_may_have_a_group_of_its_own(dataset):
    ds = dataset({"image": IMAGE, "mask": encoded(IDS)})
    both = anyrec.zip(a=ds, b=ds)
    load(both, {("a_image", "a_mask"): FLIP, ("b_image", "b_mask"): FLIP})
    with pytest.raises(anyrec.UsageError, match="'a_image' from 'a_mask'"):
        load(both, {"a_image": FLIP, ("b_image", "b_mask"): FLIP})


@pytest.fixture(params=["PNG", "JPEG"])
def pairs(dataset, request):
    """Each pixel's red and green tell its place."""
    ramp = np.tile(np.arange(0, 256, 2, dtype=np.uint8), (128, 1))
    gt = np.dstack([ramp, ramp.T, ramp])
    options = {"quality": 100, "subsampling": 0}
    images = {"lq": Image.fromarray(gt).reduce(4), "gt": gt}
    return dataset({name: encoded(image, request.param, **options) for name, image in images.items()})


@pytest.mark.parametrize(("group", "tolerance"), [(("lq", "gt"), 6), (("gt", "lq"), 12)])
def test_a_random_crop_shows_one_region_at_two_scales(pairs, group, tolerance):
    batch = load(pairs, {group: [RandomResizedCrop(16), FLIP]}, 300)
    assert np.abs(batch["lq"].astype(int) - batch["gt"]).max() <= tolerance


def test_a_crops_size_is_that_of_the_groups_first_field(pairs):
    for ops in ({("lq", "gt"): CenterCrop(8)}, {("gt", "lq"): CenterCrop(32)}):
        batch = load(pairs, ops)
        assert list(batch) == ["lq", "gt"]
        assert_same(batch["lq"][0], pairs[0]["lq"][12:20, 12:20])
        assert_same(batch["gt"][0], pairs[0]["gt"][48:80, 48:80])


@pytest.mark.parametrize("transform", [lambda *inputs: inputs, lambda image: image, torch.nn.Identity()])
def test_a_transform_that_takes_no_generator_is_refused(dataset, transform):
    with pytest.raises(anyrec.UsageError, match=r"lambda value, rng: transform\(value\)"):
        load(dataset({"image": IMAGE}), {"image": transform})


@pytest.mark.parametrize("stored", [np.asarray, encoded])
def test_what_may_be_class_ids_is_resized_only_with_a_role(tmp_path, stored):
    ids = (np.indices((32, 32)).sum(0) // 5 % 2 * 7).astype(np.uint8)
    ds = anyrec.open(write(tmp_path / "a.rec", [{"image": pixels(0, (32, 32)), "gt": stored(ids)}]))
    resized = {("image", "gt"): anyrec.ops.Resize(21)}
    with pytest.raises(anyrec.UsageError, match="grey image or class ids"):
        anyrec.Loader(ds, 1, ops=resized)
    (batch,) = anyrec.Loader(ds.with_roles(gt="mask"), 1, ops=resized)
    assert set(np.unique(batch["gt"])) == {0, 7}
