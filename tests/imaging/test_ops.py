import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import anyrec
from anyrec.ops import CenterCrop, RandomFlip, RandomResizedCrop, Resize
from tests.helpers import assert_same, decoded, encoded, pixels

SIDES = st.integers(1, 70)


@pytest.fixture
def apply(tmp_path_factory):
    def apply(sample, ops, times=1):
        path = tmp_path_factory.mktemp("ops") / "a.rec"
        with anyrec.Writer(path) as writer:
            writer.write(sample)
        return next(iter(anyrec.Loader(anyrec.open(path).select([0] * times), times, ops=ops)))

    return apply


@pytest.mark.slow
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from([("JPEG", 3), ("PNG", 3), ("JPEG", 1)]))
def test_resizing_antialiases_as_pillow_does(apply, old, new, kind):
    noise = np.random.default_rng(0).integers(0, 256, (*old, kind[1]), np.uint8)
    file = encoded(noise if kind[1] == 3 else noise[:, :, 0], kind[0])
    plain = Image.fromarray(decoded(file, "RGB" if kind[1] == 3 else "L")).resize(new[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(apply({"image": file}, {"image": Resize(new)})["image"][0], np.array(plain, int), atol=1)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (Resize(10), (10, 13)),
        (Resize([10]), (10, 13)),
        (Resize(10, max_size=11), (8, 11)),
        (CenterCrop((5, 7)), (5, 7)),
    ],
)
def test_sizes_mean_what_they_mean_in_torchvision(apply, op, shape):
    assert apply({"image": encoded(pixels(0))}, {"image": op})["image"].shape == (1, *shape, 3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_center_crop_rounds_and_pads_as_torchvision_does(apply, kind):
    image = decoded(file := encoded(pixels(0), kind))
    assert_same(apply({"image": file}, {"image": CenterCrop((21, 27))})["image"][0], image[2:23, 2:29])
    assert_same(
        apply({"image": file}, {"image": CenterCrop((27, 30))})["image"][0],
        np.pad(image[:, 1:31], [(1, 2), (0, 0), (0, 0)]),
    )


@pytest.mark.slow
def test_random_crops_keep_to_their_scale_and_ratio(apply):
    rows, columns = np.mgrid[:200, :200].astype(np.float32)
    found = apply({"mask": np.dstack([rows, columns])}, {"mask": RandomResizedCrop(200)}, 300)["mask"]
    heights, widths = (np.ptp(found, axis=(1, 2)) + 1).T
    shares, ratios = heights * widths / 200**2, widths / heights
    assert 0.075 < shares.min() < 0.12
    assert shares.max() > 0.85
    assert 0.73 < ratios.min() < 0.8
    assert 1.25 < ratios.max() < 1.36


def test_a_tuple_of_fields_shares_one_draw_and_masks_keep_their_ids(apply):
    ids = np.kron(np.random.default_rng(0).choice([0, 100, 200], (4, 4)), np.ones((16, 16))).astype(np.uint8)
    ops = {("image", "mask"): [RandomResizedCrop(48), RandomFlip()]}
    batch = apply({"image": encoded(ids), "mask": encoded(ids)}, ops, 20)
    assert set(np.unique(batch["mask"])) == {0, 100, 200} < set(np.unique(batch["image"]))
    assert (batch["image"] == batch["mask"]).mean() > 0.8
    assert len({mask.tobytes() for mask in batch["mask"]}) > 15


def test_flips_happen_half_the_time(apply):
    image = decoded(file := encoded(pixels(0), "JPEG"))
    found = apply({"image": file}, {"image": RandomFlip()}, 200)["image"]
    flipped = (found == image[:, ::-1]).all(axis=(1, 2, 3))
    assert 70 < flipped.sum() < 130
    assert (found[~flipped] == image).all()


def test_callables_get_a_generator_and_may_return_anything(apply):
    sample = {"a": 1, "b": 1, "image": encoded(pixels(0), "JPEG")}
    ops = {("a", "b"): lambda value, rng: value + rng.random(), "image": [Resize(6), lambda image, _: image.T / 255]}
    batch = apply(sample, ops, 5)
    assert_same(batch["a"], batch["b"])
    assert len(set(batch["a"])) == 5
    assert batch["image"].shape == (5, 3, 8, 6)
    assert batch["image"].flags.c_contiguous


def test_deep_pictures_keep_their_type(apply):
    for dtype in ("uint16", "float32", "int32"):
        batch = apply({"image": np.full((9, 9), 999, dtype)}, {"image": Resize(4)})
        assert_same(batch["image"], np.full((1, 4, 4), 999, dtype))


def test_channels_first_is_refused_instead_of_flipped_on_the_wrong_axis(apply):
    with pytest.raises(anyrec.UsageError, match=r"\[H, W, C\]"):
        apply({"x": np.zeros((3, 9, 9))}, {"x": RandomFlip()})


@pytest.mark.parametrize("name", ["Resize", "CenterCrop", "RandomResizedCrop"])
def test_an_op_is_a_frozen_value(name):
    kind = getattr(anyrec.ops, name)
    op = kind([4, 6])
    assert op == kind((4, 6)) == eval(repr(op), vars(anyrec.ops)) != kind(4)
    assert len({op, kind((4, 6))}) == 1
    with pytest.raises(AttributeError):
        op.size = 5
