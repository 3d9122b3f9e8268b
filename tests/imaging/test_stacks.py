"""Clips and volumes take the image ops as each of their planes would."""

import itertools

import numpy as np
import pytest

import anyrec
from anyrec import ops
from anyrec.schema import Region

RNG = np.random.default_rng(0)
CLIPS = RNG.integers(0, 256, (5, 9, 20, 24, 3), np.uint8)
VOLUMES = np.arange(5 * 12 * 14 * 16, dtype=np.float32).reshape(5, 12, 14, 16)


class Arrays(anyrec.Source):
    """Gives regions where the loader allows it, and notes how many elements are read."""

    def __init__(self, **arrays):
        self.arrays = arrays
        self.schema = {name: anyrec.Field("array", a.dtype.name, a.shape[1:]) for name, a in arrays.items()}
        self.read = []

    def __len__(self):
        return len(next(iter(self.arrays.values())))

    def region(self, value):
        def reader(box):
            self.read.append(value[box].size)
            return value[box]

        return Region(reader, value.dtype, tuple(map(range, value.shape)))

    def fetch(self, positions, fields, pool):
        columns = {name: self.arrays[name][positions] for name in fields or self.arrays}
        return {
            name: list(map(self.region, c)) if name in pool.lazy and c.ndim > 3 else c for name, c in columns.items()
        }


def batch(arrays, steps, roles=None, **options):
    ds = anyrec.Dataset(Arrays(**arrays)).with_roles(**roles or {})
    return next(iter(anyrec.Loader(ds, len(ds), ops=steps, seed=3, **options)))


STEPS = [
    ops.RandomCrop(12),
    ops.CenterCrop(30, fill=(1, 2, 3)),
    ops.RandomResizedCrop(16),
    ops.Resize(14, "nearest"),
    ops.RandomFlip(),
    ops.RandomFlip(vertical=True),
    ops.Pad(3, padding_mode="reflect"),
]


@pytest.mark.parametrize("first", STEPS, ids=repr)
def test_each_frame_comes_out_as_an_image_would(first):
    for second, last in itertools.product(STEPS, [[], [ops.Normalize(0.5, 0.2)]]):
        steps = {"x": [first, second, *last]}
        clips = batch({"x": CLIPS}, steps, {"x": "video"})["x"]
        np.testing.assert_array_equal(clips[:, 4], batch({"x": CLIPS[:, 4]}, steps)["x"])


def test_a_volume_and_its_mask_get_one_crop_of_which_no_more_is_read():
    source = Arrays(scan=VOLUMES, mask=VOLUMES.astype(np.int32))
    flips = [ops.RandomFlip(), ops.RandomFlip(vertical=True), ops.RandomFlip(depth=True)]
    loader = anyrec.Loader(anyrec.Dataset(source), 5, ops={("scan", "mask"): [ops.RandomCrop((4, 5, 6)), *flips]})
    corners = set()
    for (found,) in [list(loader) for _ in range(8)]:
        np.testing.assert_array_equal(found["scan"], found["mask"])
        for crop in found["scan"]:
            sample, deep, top, left = np.unravel_index(int(crop.min()), VOLUMES.shape)
            flipped = [axis for axis in range(3) if np.diff(crop, axis=axis).flat[0] < 0]
            np.testing.assert_array_equal(
                np.flip(crop, flipped), VOLUMES[sample, deep : deep + 4, top : top + 5, left : left + 6]
            )
            corners.add((deep, tuple(flipped)))
    assert len({deep for deep, _ in corners}) == 9
    assert len({flipped for _, flipped in corners}) == 8
    assert set(source.read) == {4 * 5 * 6}


def test_a_small_volume_is_padded_on_all_sides():
    found = batch({"x": VOLUMES}, {"x": [ops.CenterCrop((16, 16, 12), fill=-1), ops.CenterCrop((18, 16, 12), fill=-2)]})
    expected = np.pad(VOLUMES[..., 2:14], [(0, 0), (2, 2), (1, 1), (0, 0)], constant_values=-1)
    np.testing.assert_array_equal(found["x"], np.pad(expected, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=-2))
    with pytest.raises(anyrec.UsageError, match="12 slices is too small"):
        batch({"x": VOLUMES}, {"x": ops.RandomCrop((13, 4, 4))})


def test_channels_first_volumes_need_their_role():
    scans = np.stack([VOLUMES, -VOLUMES], axis=1)
    arrays = {"scan": scans, "mask": VOLUMES.astype(np.int32)}
    steps = {("scan", "mask"): [ops.RandomCrop((4, 5, 6)), ops.Normalize((0, 0), (1, -1))]}
    with pytest.raises(anyrec.UsageError, match="'volumes'"):
        batch(arrays, steps, {"mask": "mask"})
    found = batch(arrays, steps, {"scan": "volumes", "mask": "mask"})
    np.testing.assert_array_equal(found["scan"], np.stack([found["mask"]] * 2, axis=1))


def test_a_mask_is_not_left_behind_by_its_volume():
    arrays = {"scan": VOLUMES, "mask": VOLUMES.astype(np.int32)}
    with pytest.raises(anyrec.UsageError, match="would part 'scan' from 'mask'"):
        batch(arrays, {"scan": ops.RandomCrop((4, 5, 6))}, {"mask": "mask"})
    with pytest.raises(anyrec.UsageError, match="has 11 frames or slices, but its group has 12"):
        batch(arrays | {"mask": arrays["mask"][:, 1:]}, {("scan", "mask"): ops.RandomCrop((4, 5, 6))})


def test_a_mask_s_ids_are_not_blended():
    masks = RNG.choice([0, 7], VOLUMES.shape).astype(np.uint8)
    found = batch(
        {"scan": VOLUMES, "mask": masks}, {("scan", "mask"): ops.Resize(20)}, {"scan": "volume", "mask": "mask"}
    )
    assert found["scan"].shape == found["mask"].shape == (5, 12, 20, 22)
    assert set(found["mask"].flat) == {0, 7}


@pytest.mark.parametrize(
    ("op", "frames"),
    [
        (ops.Frames(3, 2, at="center"), [2, 4, 6]),
        (ops.Frames(4, at="spread"), [1, 3, 5, 7]),
        (ops.Frames(4, 4), [0, 4, 8, 8]),
    ],
)
def test_frames_takes_the_rows_of_its_group(op, frames):
    actions = RNG.random((5, 9, 12))
    found = batch({"x": CLIPS, "action": actions}, {("x", "action"): op, "x": ops.CenterCrop((20, 10))})
    np.testing.assert_array_equal(found["x"], CLIPS[:, frames, :, 7:17])
    np.testing.assert_array_equal(found["action"], actions[:, frames])


@pytest.mark.parametrize("op", [ops.RandomCrop((2, 4, 3)), ops.RandomFlip(depth=True), ops.Frames(2)], ids=repr)
def test_an_image_is_no_stack(op):
    with pytest.raises(anyrec.UsageError, match="is an image"):
        batch({"x": CLIPS[:, 0]}, {"x": op}, {"x": "image"})


def test_planes_without_a_role_are_refused():
    with pytest.raises(anyrec.UsageError, match="x='volume'"):
        batch({"x": VOLUMES}, {"x": ops.RandomFlip()})


def test_channels_first_are_cropped_by_the_role_that_the_error_names():
    planes = np.random.default_rng(0).random((3, 16, 16))
    ds = anyrec.Dataset.from_sequence([{"x": planes}])
    with pytest.raises(anyrec.UsageError, match="x='volume'"):
        anyrec.Loader(ds, 1, ops={"x": ops.CenterCrop(8)})
    (batch,) = anyrec.Loader(ds.with_roles(x="volume"), 1, ops={"x": ops.CenterCrop(8)})
    np.testing.assert_array_equal(batch["x"][0], planes[:, 4:12, 4:12])
