"""The ops against torchvision v2 itself, where that is installed."""

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from tests.helpers import assert_same, encoded, pixels, write

v2 = pytest.importorskip("torchvision.transforms.v2")
torch = pytest.importorskip("torch")

IMAGE = pixels(0, (45, 70))
MODE = v2.InterpolationMode
PAIRS = [
    (ops.Resize(20, interpolation="bicubic"), v2.Resize(20, MODE.BICUBIC)),
    (ops.Resize(60, max_size=80, interpolation="lanczos"), v2.Resize(60, MODE.LANCZOS, max_size=80)),
    (ops.Resize((13, 31), interpolation="nearest"), v2.Resize((13, 31), MODE.NEAREST)),
    (ops.CenterCrop((50, 33)), v2.CenterCrop((50, 33))),
    (ops.Pad((1, 2, 3, 4), fill=(9, 8, 7)), v2.Pad((1, 2, 3, 4), fill=(9, 8, 7))),
    (ops.Pad((1, 2)), v2.Pad((1, 2))),
    (ops.RandomFlip(1, vertical=True), v2.RandomVerticalFlip(1)),
    (ops.RandomResize(30, 31), v2.RandomResize(30, 31)),
    (ops.RandomResizedCrop(24, (1, 1), (1, 1), "bicubic"), v2.RandomResizedCrop(24, (1, 1), (1, 1), MODE.BICUBIC)),
]


@pytest.fixture
def ds(tmp_path):
    return anyrec.open(write(tmp_path / "a.rec", [{"image": encoded(IMAGE)}]))


def images(ds, steps, count=1, **options):
    return next(iter(anyrec.Loader(ds.select([0] * count), count, ops={"image": steps}, **options)))["image"]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=lambda op: type(op).__name__)
def test_the_pixels_agree(ours, theirs, ds):
    assert np.abs(images(ds, ours)[0].astype(int) - theirs(Image.fromarray(IMAGE))).max() <= 2


@pytest.mark.parametrize("options", [{"size": (44, 68), "padding": 1}, {"size": (47, 69), "pad_if_needed": True}])
def test_a_random_crop_has_the_same_outcomes(options, ds):
    theirs = {np.asarray(v2.RandomCrop(**options)(Image.fromarray(IMAGE))).tobytes() for _ in range(400)}
    assert {image.tobytes() for image in images(ds, ops.RandomCrop(**options), 400)} == theirs


def test_normalize_agrees(ds):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    theirs = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])(IMAGE)
    np.testing.assert_allclose(images(ds, ops.Normalize(mean, std))[0], theirs, atol=1e-5)


def test_its_random_transforms_repeat(ds):
    one, other = (images(ds, ops.Apply(v2.RandAugment(), pil=True), 16, workers=workers) for workers in (0, 2))
    assert_same(one, other)
    assert len({image.tobytes() for image in one}) > 8
