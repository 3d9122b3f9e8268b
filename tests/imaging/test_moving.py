"""Boxes, points and instances follow their image by their roles, in the loader and in `convert`."""

import re

import numpy as np
import pytest

import anyrec
from anyrec import ops
from anyrec.roles import Boxes, Points
from tests.helpers import assert_same, encoded, pixels, write

CORNERS = np.float32([[0, 0, 6, 8], [20, 4, 30, 16]])
THINGS = np.zeros((2, 20, 40), np.uint8)
THINGS[0, 0:8, 0:6] = THINGS[1, 4:16, 20:30] = 1
JOINTS = np.float32([[[1, 1, 2], [2, 2, 2], [3, 3, 2]], [[22, 6, 2], [28, 8, 1], [36, 8, 2]]])
SCENE = {
    "image": encoded(np.dstack([THINGS[1] * 255] * 3)),
    "rects": CORNERS,
    "things": THINGS,
    "joints": JOINTS,
    "labels": np.array([7, 9]),
    "iscrowd": np.array([1, 0]),
}
ROLES = {"rects": Boxes(), "things": "instances", "joints": Points(flip_pairs=[(0, 1)])}
GROUP = ("image", "rects", "things", "joints")
FORMS = {"xyxy": [10, 4, 20, 16], "xywh": [10, 4, 10, 12], "cxcywh": [15, 10, 10, 12]}


def opened(tmp_path, *samples, **roles):
    return anyrec.open(write(tmp_path / "a.rec", samples)).with_roles(**roles)


def loaded(ds, given, **options):
    return next(iter(anyrec.Loader(ds, len(ds), ops=given, collate=list, workers=0, **options)))


@pytest.fixture(params=["loader", "convert"])
def halved_square(request, tmp_path):
    def halved_square(ds, group):
        if request.param == "loader":
            return loaded(ds, {group: [ops.CenterCrop(20), ops.Resize(10)]})
        anyrec.convert(ds, tmp_path / "b.rec", center_crop=True, resize=10)
        return list(anyrec.open(tmp_path / "b.rec"))

    return halved_square


def test_a_dropped_box_takes_its_rows_along(tmp_path, halved_square):
    empty = {name: value[:0] for name, value in SCENE.items()} | {"image": SCENE["image"]}
    full, bare = halved_square(opened(tmp_path, SCENE, empty, **ROLES), GROUP)
    assert full["rects"].tolist() == [[5, 2, 10, 8]]
    assert full["joints"].tolist() == [[[6, 3, 2], [9, 4, 1], [0, 0, 0]]]
    assert (full["labels"].tolist(), full["iscrowd"].tolist()) == ([9], [0])
    assert_same(full["things"], THINGS[1:, 1::2, 11:30:2])
    assert [bare[name].shape for name in GROUP[1:]] == [(0, 4), (0, 10, 10), (0, 3, 3)]


@pytest.mark.parametrize("relative", [False, True, None])
@pytest.mark.parametrize("form", FORMS)
def test_boxes_keep_their_format(tmp_path, halved_square, form, relative):
    box = np.float32([FORMS[form]])
    wanted = (box - [10, 0, 10 * (form == "xyxy"), 0]) / 2
    if relative is not False:
        box, wanted = box / np.float32([40, 20, 40, 20]), wanted / 10
    ds = opened(tmp_path, {"image": SCENE["image"], "rects": box}, rects=Boxes(form, relative))
    np.testing.assert_allclose(halved_square(ds, GROUP[:2])[0]["rects"], wanted, atol=1e-6)


def test_a_mirror_swaps_the_pairs_and_two_do_not(tmp_path):
    ds = opened(tmp_path, SCENE, **ROLES)
    (once,) = loaded(ds, {GROUP: ops.RandomFlip(1)})
    assert once["joints"][1].tolist() == [[12, 8, 1], [18, 6, 2], [4, 8, 2]]
    assert_same(once["things"], THINGS[:, :, ::-1])
    (twice,) = loaded(ds, {GROUP: [ops.RandomFlip(1), ops.RandomFlip(1, vertical=True)]})
    assert twice["joints"][1].tolist() == [[18, 14, 2], [12, 12, 1], [4, 12, 2]]


def test_a_fixed_field_is_left_alone(tmp_path, halved_square):
    ds = opened(tmp_path, {"image": SCENE["image"], "camera": np.eye(3) * 50}, camera="fixed")
    assert_same(halved_square(ds, ("image", "camera"))[0]["camera"], np.eye(3) * 50)


@pytest.mark.parametrize("value", [CORNERS, THINGS, THINGS[0], JOINTS], ids=["boxes", "instances", "mask", "points"])
def test_the_role_that_a_refusal_suggests_works(tmp_path, value):
    ds = opened(tmp_path, {"image": SCENE["image"], "odd": value})
    with pytest.raises(anyrec.UsageError) as caught:
        loaded(ds, {"image": ops.RandomFlip(1)})
    told = eval(re.search(r"ds\.with_roles\(.*?\)+", str(caught.value))[0], {"ds": ds, "anyrec": anyrec})
    (sample,) = loaded(told, {("image", "odd"): ops.RandomFlip(1)})
    assert sample["odd"].shape == value.shape
    assert not np.array_equal(sample["odd"], value)


def test_whole_numbers_without_a_role_are_not_blended(tmp_path):
    ds = opened(tmp_path, {"image": SCENE["image"], "truth": THINGS[1] * 7})
    assert set(loaded(ds, {("image", "truth"): ops.Resize(13, "nearest")})[0]["truth"].flat) == {0, 7}
    for op in (ops.Resize(13), ops.Normalize(0, 1)):
        with pytest.raises(anyrec.UsageError, match="grey image or class ids"):
            loaded(ds, {("image", "truth"): op})


@pytest.mark.parametrize("roles", [{}, {"things": "instances"}])
def test_instances_with_their_axes_in_another_order_are_refused(tmp_path, roles):
    sample = {"image": SCENE["image"], "boxes": CORNERS, "things": THINGS.transpose(1, 2, 0)}
    with pytest.raises(anyrec.UsageError, match="things"):
        loaded(opened(tmp_path, sample, **roles), {("image", "boxes", "things"): ops.CenterCrop(20)})


def test_an_apply_that_changes_the_size_leaves_no_label_behind(tmp_path):
    ds = opened(tmp_path, {"image": encoded(pixels(0)), "boxes": CORNERS})
    crop = {"image": ops.Apply(lambda image: image[:9])}
    with pytest.raises(anyrec.UsageError, match="leaves 'boxes' behind"):
        loaded(ds, crop)
    assert loaded(ds, crop | {"boxes": []})[0]["image"].shape == (9, 32, 3)
    assert loaded(ds, {"image": ops.Apply(lambda image: image.transpose(2, 0, 1))})[0]["image"].shape == (3, 24, 32)


def test_an_apply_on_a_plain_array_leaves_no_mask_behind(tmp_path):
    ds = opened(tmp_path, {"x": pixels(0, (20, 40)), "mask": THINGS[0]})
    with pytest.raises(anyrec.UsageError, match="leaves 'mask' behind"):
        loaded(ds, {"x": ops.Apply(lambda image: image[:9])})
