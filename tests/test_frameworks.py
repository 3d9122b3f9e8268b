"""Calls and objects from torchvision, accelerate, Fabric and transformers work as they do there."""

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops


def noise(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1")


@pytest.fixture
def ds(tmp_path):
    for number in range(11):
        folder = tmp_path / "pictures" / f"{number:02}"
        folder.mkdir(parents=True)
        Image.fromarray(noise(number)).save(folder / "0.png")
    return anyrec.open(tmp_path / "pictures")


def first_image(ds, *steps):
    return next(iter(anyrec.Loader(ds, 1, ops={"image": steps})))["image"][0]


@pytest.mark.parametrize("bicubic", ["bicubic", 3, Image.Resampling.BICUBIC])
def test_ops_take_arguments_in_the_order_of_torchvision(bicubic):
    assert ops.Resize(8, bicubic, 9, True) == ops.Resize(8, max_size=9, interpolation="bicubic")
    assert ops.Resize(8, bicubic).interpolation == "bicubic"
    assert ops.RandomResize(8, 9, bicubic, True).interpolation == "bicubic"
    assert ops.RandomResizedCrop(8, (0.5, 1), (1, 1), bicubic, None).interpolation == "bicubic"
    assert ops.Normalize(0, 1, True) == ops.Normalize(0, 1, inplace=True) == ops.Normalize(0, 1)


def test_max_size_may_still_come_second():
    assert ops.Resize(8, 9) == ops.Resize(8, max_size=9)
    assert ops.Resize(8, None) == ops.Resize(8)
    assert ops.Resize(8, 9, interpolation="nearest") == ops.Resize(8, "nearest", 9)


def test_what_the_ops_cannot_do_is_refused():
    with pytest.raises(anyrec.UsageError, match="always antialias"):
        ops.Resize(8, antialias=False)
    with pytest.raises(anyrec.UsageError, match="interpolation is one of"):
        ops.Resize(8, Image.Resampling.HAMMING)
    with pytest.raises(anyrec.UsageError, match="padding_mode is one of"):
        ops.Pad(1, 0, "wrap")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_modes_continue_what_earlier_ops_left(ds, mode):
    padded = np.pad(noise(0)[2:10, 4:12][:, ::-1], ((2, 20), (1, 3), (0, 0)), mode)
    before = ops.CenterCrop(8), ops.RandomFlip(1)
    assert np.array_equal(first_image(ds, *before, ops.Pad((1, 2, 3, 20), None, mode)), padded)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (9, 11, 3))
    crop = first_image(ds, *before, ops.RandomCrop((9, 11), (1, 2, 3, 20), False, 0, mode))
    assert (windows == crop).all(axis=(3, 4, 5)).any()


@pytest.mark.slow
def test_the_same_calls_give_the_pixels_of_torchvision(ds):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    modes = v2.InterpolationMode
    calls = [("Resize", 6, mode) for mode in (modes.NEAREST, modes.NEAREST_EXACT, modes.BILINEAR, modes.LANCZOS, 3)]
    calls += [("Resize", 9, modes.BICUBIC, 10, True), ("Resize", None, 2, 8), ("RandomResize", 6, 7, modes.BICUBIC)]
    for mode in ("constant", "edge", "reflect", "symmetric"):
        calls += [("Pad", (1, 2, 3, 4), 7, mode), ("RandomCrop", (16, 20), 2, False, 7, mode)]
    for name, *arguments in calls:
        theirs = np.asarray(getattr(v2, name)(*arguments)(Image.fromarray(noise(0))), int)
        ours = first_image(ds, getattr(ops, name)(*arguments))
        assert np.abs(ours - theirs).max() <= 1, (name, arguments)
