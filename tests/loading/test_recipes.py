"""What real recipes need: more ops, boxes, normalising, transforms, padding, collation and new columns."""

import pickle

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from tests.helpers import assert_same, encoded, pixels, write, write_lmdb

BOXES = np.float32([[2, 4, 10, 12], [20, 2, 30, 8], [12, 14, 28, 22]])


def scene(scale=1, count=24):
    """Samples whose mask shows each box under its class."""
    mask = np.zeros((24, 32), np.uint8)
    for number, (left, top, right, bottom) in enumerate(BOXES.astype(int), 1):
        mask[top:bottom, left:right] = number
    sample = {"image": encoded(pixels(0)), "mask": encoded(mask), "boxes": np.float32(BOXES / scale)}
    return [sample | {"classes": np.array([1, 2, 3]), "difficult": [True, False, False], "mean": np.ones(3)}] * count


def samples(ds, **options):
    return [sample for batch in anyrec.Loader(ds, 8, collate=list, **options) for sample in batch]


GEOMETRY = [
    [ops.RandomFlip(), ops.RandomFlip(vertical=True)],
    [ops.RandomCrop(12, padding=4), ops.RandomFlip()],
    [ops.RandomResize(48, 96), ops.RandomCrop(70, pad_if_needed=True)],
    [ops.Pad((1, 2, 3, 4)), ops.RandomResizedCrop(128), ops.CenterCrop(100)],
]


@pytest.mark.parametrize("steps", GEOMETRY, ids=range(4))
@pytest.mark.parametrize("relative", [False, True])
def test_boxes_follow_their_image_and_take_their_rows_along(steps, relative, tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", scene(np.array([32, 24] * 2) if relative else 1)))
    for sample in samples(ds, ops={("boxes", "image", "mask", "classes"): steps}):
        mask = sample["mask"]
        boxes = sample["boxes"] * (np.tile(mask.shape[::-1], 2) if relative else 1)
        shown = np.unique(mask[mask > 0]).tolist()
        assert set(shown) <= set(sample["classes"])
        assert sample["difficult"] == [number == 1 for number in sample["classes"]]
        assert len(sample["mean"]) == 3
        for box, number in zip(boxes, sample["classes"], strict=True):
            rows, columns = np.nonzero(mask == number)
            if len(rows):
                np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
            else:
                assert min(box[2:] - box[:2]) < 1


def test_boxes_of_another_form_are_refused(tmp_path):
    sample = {"image": encoded(pixels(0)), "boxes": np.float32([[20, 12, 5, 5]])}
    with pytest.raises(anyrec.UsageError, match="sample 0.*no \\(xmin"):
        samples(anyrec.open(write(tmp_path / "a.rec", [sample])), ops={("image", "boxes"): ops.RandomFlip()})


def test_convert_moves_boxes(tmp_path):
    path = write(tmp_path / "a.rec", scene(count=1))
    anyrec.convert(path, tmp_path / "b.rec", resize=12)
    np.testing.assert_array_equal(anyrec.open(tmp_path / "b.rec")[0]["boxes"], BOXES / 2)
    wide = {
        "image": encoded(pixels(0, (8, 32))),
        "boxes": np.float32([[0, 0, 4, 4], [10, 2, 16, 6]]),
        "classes": [5, 6],
    }
    anyrec.convert(write(tmp_path / "c.rec", [wide]), tmp_path / "d.rec", center_crop=True)
    sample = anyrec.open(tmp_path / "d.rec")[0]
    assert (sample["boxes"].tolist(), sample["classes"]) == ([[0, 2, 4, 6]], [6])


@pytest.mark.parametrize("op", [ops.Pad, ops.CenterCrop, ops.RandomCrop])
def test_each_field_has_its_own_fill(op, tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", scene(count=1)), fields=["image", "mask"])
    options = {"fill": {"mask": 255, "image": (1, 2, 3)}} | ({"padding": 30} if op is ops.RandomCrop else {})
    (sample,) = samples(ds, ops={("image", "mask"): op(80, **options)})
    assert (sample["mask"][0, 0], sample["image"][0, 0].tolist()) == (255, [1, 2, 3])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("size", [(6, 16), (48, 96)])
def test_interpolations_agree_with_pillow(interpolation, size, tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", [{"image": encoded(pixels(0) // 2 + 64)}]))
    wanted = Image.fromarray(ds[0]["image"]).resize(size[::-1], Image.Resampling[interpolation.upper()])
    (sample,) = samples(ds, ops={"image": ops.Resize(size, interpolation=interpolation)})
    assert np.abs(sample["image"].astype(int) - wanted).max() <= 2


def test_pairs_at_scale_four_show_one_region(tmp_path):
    pair = {"lq": encoded(pixels(0)), "gt": encoded(pixels(0).repeat(4, 0).repeat(4, 1))}
    ds = anyrec.open(write(tmp_path / "a.rec", [pair] * 16))
    for sample in samples(ds, ops={("lq", "gt"): [ops.RandomCrop(8), ops.RandomFlip(vertical=True)]}):
        assert_same(sample["gt"], sample["lq"].repeat(4, 0).repeat(4, 1))


@pytest.mark.parametrize("dtype", ["float16", np.float32, "float64"])
def test_normalize_gives_planes_of_floats_and_spares_masks(dtype, tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", scene(count=2)), fields=["image", "mask"])
    steps = [ops.RandomFlip(1), ops.Normalize([0.1, 0.2, 0.3], [0.5, 0.25, 2], dtype)]
    (batch,) = anyrec.Loader(ds, 2, ops={("image", "mask"): steps})
    wanted = ((pixels(0)[:, ::-1] / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.25, 2]).transpose(2, 0, 1)
    assert batch["image"].dtype == dtype
    np.testing.assert_allclose(batch["image"][1], wanted, atol=4 * np.finfo(dtype).resolution)
    assert_same(batch["mask"][1], ds[0]["mask"][:, ::-1])


def test_apply_takes_and_gives_arrays_and_pillow_images(numbered):
    ds = numbered(3)
    steps = [ops.Apply(lambda image: image.rotate(180), pil=True), ops.CenterCrop((24, 30)), ops.Apply(np.flipud)]
    assert_same(samples(ds, ops={"image": steps})[1]["image"], ds[1]["image"][:, ::-1][:, 1:-1])


def test_apply_is_refused_for_an_image_with_its_mask(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", scene(count=1)), fields=["image", "mask"])
    with pytest.raises(anyrec.UsageError, match="transform="):
        anyrec.Loader(ds, 1, ops={("image", "mask"): ops.Apply(np.fliplr)})


def test_a_transform_may_return_tuples_and_pillow_images(numbered):
    ds = numbered(4)
    ((images, labels, index),) = anyrec.Loader(
        ds, 4, with_index=True, transform=lambda sample: (Image.fromarray(sample["image"]), sample["label"] + 1)
    )
    assert_same(images[2], ds[2]["image"])
    assert (labels.tolist(), index.tolist()) == ([1, 2, 3, 4], [0, 1, 2, 3])


def sequences(folder, lengths):
    rows = [{"tokens": list(range(1, n + 1)), "xyz": np.ones((n, 3), "f4")} for n in lengths]
    return anyrec.open(write(folder / "a.lmdb", rows))


def test_pad_fills_up_and_adds_lengths(tmp_path):
    ragged, even = anyrec.Loader(sequences(tmp_path, [2, 0, 1, 1]), 2, pad={"tokens": -1, "xyz": 0})
    assert_same(ragged["tokens"], np.array([[1, 2], [-1, -1]]))
    assert (ragged["xyz"].shape, ragged["xyz"].dtype, ragged["xyz_length"].tolist()) == ((2, 2, 3), "f4", [2, 0])
    assert even["tokens_length"].tolist() == [1, 1]


def test_a_padding_that_the_type_cannot_hold_is_refused(numbered):
    with pytest.raises(anyrec.UsageError, match="cannot hold"):
        list(anyrec.Loader(numbered(1), 1, pad={"image": -1}))


def test_buckets_cover_an_epoch_with_little_padding_on_any_number_of_ranks(tmp_path):
    ds = sequences(tmp_path, np.random.default_rng(0).integers(1, 99, 203))
    buckets = anyrec.samplers.Buckets(ds, "tokens", 8)
    loader = anyrec.Loader(ds, 8, sampler=buckets, pad={"tokens": 0}, with_index=True)
    batches = list(loader)
    order = np.concatenate([batch["index"] for batch in batches]).tolist()
    assert sorted(order) == list(range(203))
    assert np.mean([(batch["tokens"] == 0).mean() for batch in batches[:-1]]) < 0.1
    assert np.concatenate([batch["index"] for batch in loader]).tolist() != order
    half = next(iter(anyrec.Loader(ds, 4, sampler=buckets, with_index=True, rank=1, world_size=2)))
    assert half["index"].tolist() == order[4:8]


def test_columns_are_added_or_replaced_without_a_rewrite(tree, tmp_path):
    anyrec.pack(tree, tmp_path / "a.rec")
    labels = np.arange(12) % 2
    ds = anyrec.open(tmp_path / "a.rec").with_columns(label=labels, note=[f"n{n}" for n in range(12)])
    labels[:] = 7
    assert (ds[3]["label"], ds[3]["note"], ds.classes, len(ds.filter(label=1))) == (1, "n3", None, 6)
    assert_same(pickle.loads(pickle.dumps(ds))[3], ds[3])
    anyrec.convert(ds, tmp_path / "b.lmdb")
    assert_same(anyrec.open(tmp_path / "b.lmdb")[3], ds[3])
    with pytest.raises(anyrec.UsageError, match="each of the 12"):
        ds.with_columns(label=[1])


def test_imdecode_stands_in_for_mxnets():
    from anyrec import dropin as mx

    assert_same(mx.image.imdecode(encoded(pixels(0))).asnumpy(), pixels(0))
    assert_same(mx.image.imdecode(encoded(pixels(0)), to_rgb=False).asnumpy(), pixels(0)[:, :, ::-1])
    assert mx.image.imdecode(encoded(pixels(0)), flag=0).shape == (24, 32, 1)


def test_boxes_are_in_the_images_pixels_beside_a_smaller_mask(tmp_path):
    sample = {"mask": encoded(np.zeros((6, 8), np.uint8)), "image": encoded(pixels(0)), "boxes": BOXES}
    ds = anyrec.open(write(tmp_path / "a.rec", [sample]))
    (flipped,) = samples(ds, ops={("mask", "image", "boxes"): ops.RandomFlip(1)})
    assert flipped["boxes"].tolist() == [[22, 4, 30, 12], [2, 2, 12, 8], [4, 14, 20, 22]]


def test_no_class_outlives_its_box(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", scene(count=1)), fields=["image", "boxes", "classes"])
    crop = {("image", "boxes"): ops.CenterCrop(8)}
    assert samples(ds, ops=crop | {"classes": lambda classes, rng: classes + 10})[0]["classes"].tolist() == [13]
    nested = ds.map(lambda sample: {"target": {"classes": sample.pop("classes")}} | sample)
    with pytest.raises(anyrec.UsageError, match="inside a dict"):
        samples(nested, ops=crop)


@pytest.mark.parametrize("first", [pickle.dumps({"image": encoded(pixels(0))}), b"\x80\x04"], ids=["bare", "damaged"])
def test_masks_are_not_normalised_whatever_the_first_sample_is(tmp_path, first):
    record = pickle.dumps({"image": encoded(pixels(0)), "seg": np.full((24, 32), 3, np.uint8)})
    path = write_lmdb(tmp_path / "a.lmdb", {b"%03d" % at: record if at else first for at in range(40)})
    last = samples(anyrec.open(path), ops={("image", "seg"): ops.Normalize(0.5, 0.5)}, on_error="skip")[-1]
    assert_same(last["seg"], np.full((24, 32), 3, np.uint8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": {("image", "twin"): ops.Apply(np.copy)}}, "together"),
        ({"ops": {"image": [ops.Apply(lambda image: image.astype(int)), ops.Normalize(0, 1)]}}, "largest int64"),
        ({"ops": {"image": [ops.Normalize(0, 1), ops.Apply(np.copy, pil=True)]}}, "before Normalize"),
        ({"ops": {"image": ops.Pad(1, fill=-100)}}, "does not fit"),
        ({"ops": {"image": ops.Pad(1, fill=(1, 2))}}, "does not fit"),
        ({"transform": lambda sample: None}, "not a NoneType"),
        ({"transform": lambda sample: {"index": 5}, "with_index": True}, "rename"),
        ({"pad": ["image"]}, "value to fill"),
        ({"pad": {"image": (0, 1)}}, "a number"),
    ],
    ids=range(9),
)
def test_mistakes_are_named(tmp_path, options, message):
    ds = anyrec.open(write(tmp_path / "a.rec", [dict.fromkeys(["image", "twin"], encoded(pixels(0)))]))
    with pytest.raises(anyrec.UsageError, match=message):
        list(anyrec.Loader(ds, 1, workers=0, **options))


def test_a_batch_of_empty_lists_is_padded_in_the_fills_type(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", [{"label": 0}] * 2)).with_columns(tokens=[[], [7]])
    assert [batch["tokens"].dtype for batch in anyrec.Loader(ds, 1, pad={"tokens": 0})] == [np.int64] * 2
