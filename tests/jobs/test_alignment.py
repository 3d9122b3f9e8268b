"""`pack` and `convert` never part a picture from its masks, boxes or other companions."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import anyrec
from tests.helpers import assert_same, cli, encoded

IDS = np.zeros((20, 40), np.uint8)
IDS[4:10, 12:18] = 1
PICTURE = np.dstack([IDS * 255] * 3)


def converted(tmp_path, fields, *options, status=0):
    """The sample after `convert`, or the message."""
    with anyrec.Writer(tmp_path / "a.rec", overwrite=True) as writer:
        writer.write({"image": encoded(PICTURE)} | fields)
    result = cli("convert", tmp_path / "a.rec", tmp_path / "b.rec", "--overwrite", *options, status=status)
    if status:
        return result.err
    return anyrec.open(tmp_path / "b.rec")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"bboxes": np.float32([[12, 4, 18, 10]])},
        {"landmarks": [[12, 4], [18, 10]]},
        {"objects": [{"bbox": [12, 4, 6, 6]}]},
        {"rects": np.float32([[12, 4, 18, 10]])},
        {"bbox": "12 4 18 10"},
        {"notes": b'{"bbox": [12, 4, 6, 6]}'},
        {"label": np.float32([2, 5, 0, 12, 4, 18, 10])},
        {"depth": IDS.astype(np.float32)},
        {"flow": np.zeros((2, 10, 20), np.float32)},
        {"small": encoded(PICTURE[::2, ::2])},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_resize_leaves_nothing_behind(tmp_path, fields):
    (name,) = fields
    message = converted(tmp_path, fields, "--resize", 10, status=2)
    assert f"--resize 10 --fields image`; or pass --independent {name}" in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.idx", "a.rec", "a.rec.anyrec"]
    assert converted(tmp_path, fields, "--resize", 10, "--fields", "image")["image"].shape == (10, 20, 3)
    assert name in converted(tmp_path, fields, "--resize", 10, "--independent", name)
    assert name in converted(tmp_path, fields, "--quality", 80)


@pytest.mark.parametrize(
    "fields",
    [
        {"bboxes": np.float32([[0.3, 0.2, 0.45, 0.5]])},
        {"label": np.float32([2, 5, 17, 0.3, 0.2, 0.45, 0.5])},
        {"labels": b"17 0.375 0.35 0.15 0.3\n"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_relative_boxes_survive_a_resize_but_no_crop(tmp_path, fields):
    (name,) = fields
    assert_same(converted(tmp_path, fields, "--resize", 10)[name], fields[name])
    assert "uncropped" in converted(tmp_path, fields, "--center-crop", status=2)


def test_other_fields_are_no_obstacle(tmp_path):
    fields = {"label": np.float32([3, 9, 27]), "embedding": np.ones((16, 64)), "text": "4 boxes at 12 18"}
    found = converted(tmp_path, fields, "--resize", 10, "--center-crop")
    assert found.pop("image").shape == (10, 10, 3)
    assert_same(found, fields)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float32"])
def test_masks_held_as_arrays_follow_their_picture(tmp_path, dtype):
    ids = IDS.astype(dtype)
    fields = {"mask": ids, "masks": np.stack([ids] * 5), "depth": ids[::2, ::2]}
    found = converted(tmp_path, fields, "--resize", 10, "--center-crop", "--masks", "depth,masks")
    wanted = ids[::2, 10:30:2]
    assert_same(found["mask"], wanted)
    assert_same(found["depth"], wanted)
    assert_same(found["masks"], np.stack([wanted] * 5))


def test_a_stretched_mask_is_not_cropped(tmp_path):
    assert "proportions" in converted(tmp_path, {"mask": encoded(IDS[:, ::2])}, "--center-crop", status=2)


def test_a_resize_needs_a_picture(tmp_path):
    assert converted(tmp_path, {"image": np.ones((3, 20, 40), "f4")}, "--resize", 10)["image"].shape == (3, 10, 20)
    assert "holds an image" in converted(tmp_path, {"image": np.ones(9)}, "--resize", 10, status=2)


def turned(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    return image


def pack_pair(tmp_path, picture, companion, *options, name="mask", suffix="png", status=0):
    for folder, file, data in [("pictures", "a.png", picture), (name, f"a.{suffix}", companion)]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / file).write_bytes(data)
    words = "pack", tmp_path / "pictures", tmp_path / "a.rec", "--with", f"{name}={tmp_path / name}", "--overwrite"
    result = cli(*words, *options, status=status)
    if status:
        return result.err
    return anyrec.open(tmp_path / "a.rec")[0]


def tagged(pixels, orientation, kind="PNG"):
    image = turned(pixels, orientation)
    return encoded(image, kind, exif=image.getexif())


def assert_aligned(sample):
    assert_same(sample["image"][..., 0] // 255, sample["mask"])


@pytest.mark.slow
@pytest.mark.parametrize("width", [20, 40])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_turns_no_picture_away_from_its_mask(tmp_path, orientation, width):
    ids = IDS[:, :width]
    picture = tagged(PICTURE[:, :width], orientation)
    upright = encoded(np.array(ImageOps.exif_transpose(turned(ids, orientation))))
    assert "--no-exif" in pack_pair(tmp_path, picture, encoded(ids), "--on-error", "skip", status=2)
    assert_aligned(pack_pair(tmp_path, picture, encoded(ids), "--no-exif"))
    assert_aligned(pack_pair(tmp_path, picture, upright, "--exif"))
    assert_aligned(pack_pair(tmp_path, picture, tagged(ids, orientation)))


def test_a_masks_shape_may_show_that_it_fits_the_turned_picture(tmp_path):
    assert_aligned(pack_pair(tmp_path, tagged(PICTURE, 6), encoded(np.rot90(IDS, -1))))


def test_exif_turns_no_picture_away_from_other_companions(tmp_path):
    assert "EXIF" in pack_pair(tmp_path, tagged(PICTURE, 3, "TIFF"), encoded(IDS), status=2)
    assert "EXIF" in pack_pair(tmp_path, encoded(PICTURE), tagged(IDS, 3), name="depth", status=2)
    picture = tagged(PICTURE, 3)
    assert "EXIF" in pack_pair(tmp_path, picture, b"0 0.4 0.3 0.1 0.3", name="labels", suffix="txt", status=2)
    assert pack_pair(tmp_path, picture, b"a square", name="caption", suffix="txt")["caption"] == b"a square"


def test_extract_and_pack_keep_exif_off(tmp_path):
    pack_pair(tmp_path, tagged(PICTURE, 3), encoded(IDS), "--no-exif")
    cli("extract", tmp_path / "a.rec", tmp_path / "out")
    cli("pack", tmp_path / "out/samples.csv", tmp_path / "b.rec")
    assert_aligned(anyrec.open(tmp_path / "b.rec")[0])
