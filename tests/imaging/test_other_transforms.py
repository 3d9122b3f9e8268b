"""Transforms of torchvision v2 and Albumentations get their types by role, and `Views` gives several batches."""

import numpy as np
import pytest

import anyrec
from anyrec import ops
from anyrec.roles import Boxes
from tests.helpers import assert_same
from tests.imaging.test_moving import CORNERS, GROUP, ROLES, SCENE, THINGS, loaded, opened


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture
def album(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return pytest.importorskip("albumentations")


@pytest.fixture(params=["v2", "album", "album with its own format"])
def crop_and_flip(request):
    if request.param == "v2":
        v2 = request.getfixturevalue("v2")
        return v2.Compose([v2.CenterCrop(20), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])
    album = request.getfixturevalue("album")
    steps = [album.CenterCrop(20, 20), album.HorizontalFlip(p=1)]
    if request.param == "album":
        return album.Compose(steps)
    return album.Compose(steps, album.BboxParams("yolo", ["kinds"]), album.KeypointParams("yx"))


@pytest.mark.parametrize("way", ["apply", "transform"])
@pytest.mark.slow
def test_all_labels_follow(tmp_path, crop_and_flip, way):
    scene = SCENE | {"rects": np.float32([[0, 0, 6, 8], [20, 4, 10, 12]]), "mask": THINGS[1].astype(np.int64) * 300}
    empty = scene | {name: scene[name][:0] for name in ("rects", "things", "joints", "labels", "iscrowd")}
    ds = opened(tmp_path, scene, empty, **ROLES | {"rects": Boxes("xywh")})
    if way == "apply":
        full, bare = loaded(ds, {(*GROUP, "mask"): [ops.Pad(0), ops.Apply(crop_and_flip), ops.Pad(0)]})
    else:
        full, bare = loaded(ds, {}, transform=crop_and_flip)
    wanted = THINGS[1, :, 29:9:-1]
    assert_same(full["image"][..., 0], wanted * 255)
    assert_same(full["mask"], wanted.astype(np.int64) * 300)
    assert_same(full["things"], wanted[None])
    np.testing.assert_allclose(full["rects"], [[0, 4, 10, 12]], atol=1e-4)
    assert full["joints"].tolist() == [[[1, 8, 1], [7, 6, 2], [0, 0, 0]]]
    assert (full["labels"].tolist(), full["iscrowd"].tolist()) == ([9], [0])
    assert [bare[name].shape for name in GROUP[1:]] == [(0, 4), (0, 20, 20), (0, 3, 3)]


@pytest.mark.slow
def test_geometry_for_the_image_alone_is_refused(tmp_path, crop_and_flip):
    ds = opened(tmp_path, {"image": SCENE["image"], "boxes": CORNERS, "odd": CORNERS})
    with pytest.raises(anyrec.UsageError, match="one group"):
        loaded(ds, {"image": ops.Apply(crop_and_flip), "odd": []})
    with pytest.raises(anyrec.UsageError, match="with_roles\\(odd="):
        loaded(ds, {}, transform=crop_and_flip)


@pytest.mark.slow
def test_colours_change_and_the_layout_stays(tmp_path, v2):
    ds = opened(tmp_path, SCENE, **ROLES)
    (sample,) = loaded(ds, {"image": ops.Apply(v2.ColorJitter(brightness=(0.2, 0.2)))})
    assert_same(sample["image"], ds[0]["image"] // 5)
    (sample,) = loaded(ds, {"image": [ops.Normalize(0, 1), ops.Apply(v2.RandomInvert(1))]})
    np.testing.assert_allclose(sample["image"], 1 - ds[0]["image"].transpose(2, 0, 1) / 255, atol=1e-6)


@pytest.mark.slow
def test_a_pipeline_that_makes_tensors_gives_them(numbered, v2):
    torch = pytest.importorskip("torch")
    ds = numbered(2).as_tuple("image", "label")
    pipeline = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    ((images, labels),) = anyrec.Loader(ds, 2, transform=pipeline)
    np.testing.assert_allclose(images[1], ds[1][0].transpose(2, 0, 1) / 255, atol=1e-6)
    assert labels.tolist() == [0, 1]


@pytest.mark.slow
def test_a_pipelines_draws_differ_by_sample_and_repeat_on_workers(tmp_path, album):
    ds = opened(tmp_path, *[SCENE] * 8, **ROLES)
    given = {GROUP: ops.Apply(album.RandomCrop(16, 30))}
    runs = [next(iter(anyrec.Loader(ds, 8, ops=given, workers=workers)))["image"] for workers in (0, 2)]
    assert_same(*runs)
    assert len({image.tobytes() for image in runs[0]}) > 3


def blacken(image):
    image[:] = 0
    return image


@pytest.mark.parametrize("workers", [0, 2])
def test_each_view_has_its_own_draws_and_pixels(numbered, workers):
    ds = numbered(4)
    crop = [ops.RandomResizedCrop(8), ops.Normalize(0, 1)]
    views = ops.Views(ops.Apply(blacken), crop, crop, [])
    (batch,) = anyrec.Loader(ds, 4, ops={"image": [ops.RandomFlip(1), views]}, workers=workers)
    black, one, two, whole = batch["image"]
    assert not black.any()
    assert one.shape == two.shape == (4, 3, 8, 8)
    assert not np.array_equal(one, two)
    assert_same(whole[2], ds[2]["image"][:, ::-1])
    assert batch["label"].tolist() == [0, 1, 2, 3]


def test_each_view_has_its_own_labels(tmp_path):
    (sample,) = loaded(opened(tmp_path, SCENE, **ROLES), {GROUP: ops.Views([ops.CenterCrop(20)], [])})
    assert [labels.tolist() for labels in sample["labels"]] == [[9], [7, 9]]
    assert [things.shape for things in sample["things"]] == [(1, 20, 20), (2, 20, 40)]


@pytest.mark.parametrize(
    ("steps", "options"),
    [([ops.Views([]), ops.RandomFlip()], {}), (ops.Views(ops.Views([])), {}), (ops.Views([]), {"transform": dict})],
)
def test_nothing_follows_views(numbered, steps, options):
    with pytest.raises(anyrec.UsageError, match="into each view"):
        loaded(numbered(1), {"image": steps}, **options)
