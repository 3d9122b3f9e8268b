"""Batches by aspect ratio."""

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from anyrec.samplers import AspectBuckets

SIZES = [(8, 8), (6, 12), (12, 6)]
SHAPES = [(20, 22), (15, 33), (15, 28), (40, 18)]
WANTED = [(8, 8), (6, 12), (6, 12), (12, 6)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(21):
        Image.new("RGB", SHAPES[number % 4][::-1]).save(tmp_path / "pictures" / f"{number:02}.jpg")
    return tmp_path / "pictures"


def loader_of(ds, **options):
    buckets = AspectBuckets(ds, 4, SIZES)
    return anyrec.Loader(ds, 4, sampler=buckets, ops={"image": buckets.crop}, with_index=True, **options)


def real(batch):
    assert {WANTED[index % 4] for index in batch["index"]} == {batch["image"].shape[1:3]}
    return batch["index"][~batch["padding"]].tolist()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_each_sample_comes_once_in_its_size_after_a_resume_on_any_ranks(folder, ranks):
    ds = anyrec.open(folder)
    loader = loader_of(ds)
    seen = real(next(iter(loader)))
    for rank in range(ranks):
        resumed = loader_of(ds, rank=rank, world_size=ranks)
        resumed.load_state_dict(loader.state_dict())
        seen += [index for batch in resumed for index in real(batch)]
    assert sorted(seen) == list(range(21))


def test_each_epoch_has_other_batches(folder):
    loader = loader_of(anyrec.open(folder))
    assert {frozenset(real(batch)) for batch in loader} != {frozenset(real(batch)) for batch in loader}


def test_sizes_follow_exif_and_changed_files(folder):
    AspectBuckets(anyrec.open(folder), 4, SIZES)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 18)).save(folder / "03.jpg", exif=exif)
    Image.new("RGB", (40, 18)).save(folder / "04.jpg")
    for turns, size in [(True, (12, 6)), (False, (6, 12))]:
        batches = loader_of(anyrec.open(folder, exif=turns))
        found = {index: batch["image"].shape[1:3] for batch in batches for index in batch["index"]}
        assert (found[3], found[4]) == (size, (6, 12))


def test_headers_are_read_once(folder, monkeypatch):
    first = AspectBuckets(anyrec.open(folder), 4, SIZES)
    monkeypatch.delattr("anyrec.samplers.describe")
    assert AspectBuckets(anyrec.open(folder), 4, SIZES).describe() == first.describe()


def test_a_bad_image_is_replaced_from_its_bucket(folder):
    (folder / "05.jpg").write_bytes(b"\xff\xd8\xff")
    batches = loader_of(anyrec.open(folder), on_error="skip")
    assert sorted(index for batch in batches for index in real(batch)) == [*range(5), *range(6, 21)]


def test_another_batch_size_is_refused(folder):
    ds = anyrec.open(folder)
    with pytest.raises(anyrec.UsageError, match="batches of 2"):
        anyrec.Loader(ds, 4, sampler=AspectBuckets(ds, 2, SIZES))


def test_masks_and_boxes_follow_the_crop():
    mask = np.zeros((12, 28), "u1")
    mask[2:6, 6:14] = 1
    sample = {"image": np.zeros((12, 28, 3), "u1"), "mask": mask, "boxes": np.array([[6.0, 2, 14, 6]])}
    ds = anyrec.Dataset.from_sequence([sample])
    steps = {("image", "mask", "boxes"): ops.AspectCrop(SIZES)}
    (batch,) = anyrec.Loader(ds, 1, sampler=AspectBuckets(ds, 1, SIZES), ops=steps)
    assert batch["boxes"][0].tolist() == [[2, 1, 6, 3]]
    assert batch["mask"][0, 1:3, 2:6].sum() == batch["mask"].sum() == 8
