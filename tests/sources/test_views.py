"""Views, joins and zips keep every fact about a field."""

import pickle
from unittest import mock

import deflate
import h5py
import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from tests.helpers import FORMATS, assert_same, cli, encoded, flip_bit, picture_file, write_lmdb

IDS = np.repeat(np.uint8([[0] * 8 + [20] * 8]), 16, axis=0)
PHOTO = picture_file(0, size=(16, 16))


def written(path, samples, keys=None, **options):
    with anyrec.Writer(path, **options) as writer:
        for at, sample in enumerate(samples):
            writer.write(sample, keys and keys[at])
    return anyrec.open(path)


def arrays(path, **variables):
    with h5py.File(path, "w") as file:
        file.update(variables)
    return anyrec.open(path)


def palette_mask():
    image = Image.fromarray(IDS)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return encoded(image)


def resized(ds, *fields):
    return next(iter(anyrec.Loader(ds, len(ds), ops={fields: ops.Resize(11)})))


def ids_in(masks):
    return np.unique(masks).tolist()


# Masks


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("mask", [encoded(IDS), palette_mask(), IDS], ids=["grey", "palette", "array"])
def test_a_dataset_that_is_zipped_as_mask_gives_masks(tmp_path, mask, cache):
    images = written(tmp_path / "images.lmdb", [{"image": PHOTO}])
    written(tmp_path / "masks.lmdb", [{"image": mask}])
    masks = anyrec.open(tmp_path / "masks.lmdb", cache=cache)
    pairs = anyrec.zip(image=images, mask=masks[:1])
    for ds in (pairs, pickle.loads(pickle.dumps(pairs))):
        assert_same(ds[0]["mask"], IDS)
        assert_same(ds.column("mask"), IDS[None])
        assert ids_in(resized(ds, "image", "mask")["mask"]) == [0, 20]
    assert not masks.schema["image"].mask


def test_a_mask_stays_one_under_a_new_name(tmp_path):
    ds = written(tmp_path / "a.rec", [{"image": PHOTO, "mask": palette_mask(), "label": 1}])
    assert ids_in(resized(anyrec.zip(ds, ds), "image", "mask", "image_2", "mask_2")["mask_2"]) == [0, 20]
    named = anyrec.zip(a=ds, mask=ds)
    assert [name for name, field in named.schema.items() if field.mask] == ["a_mask", "mask_image", "mask_mask"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_mask_in_one_file_is_a_mask_in_all(tmp_path, order):
    written(tmp_path / "a.rec", [{"ids": palette_mask()}], masks=["ids"])
    written(tmp_path / "b.rec", [{"ids": palette_mask()}])
    ds = anyrec.open([tmp_path / "a.rec", tmp_path / "b.rec"][::order])
    assert_same(list(ds), [{"ids": IDS}] * 2)
    assert ids_in(resized(ds, "ids")["ids"]) == [0, 20]


@pytest.mark.parametrize(
    ("view", "masks"),
    [
        (lambda ds: ds.map(lambda s: {"x": s["image"], "y": s["ids"][::2]}), ["y"]),
        (lambda ds: ds.map(lambda s: {"x": s["image"][..., 0] + 1, "y": s["ids"].astype(int)}), ["y"]),
        (lambda ds: ds.map(lambda s: {"image": s["ids"], "ids": s["image"]}), ["image"]),
        (lambda ds: ds.map(lambda s: s | {"ids": s.pop("ids") + 1}), ["ids"]),
        (lambda ds: ds.map(lambda s: (s["image"] / 255, s["ids"].copy())), ["1"]),
        (lambda ds: ds.as_tuple("image", "ids").map(lambda pair: (pair[0] / 255, pair[1] + 1)), ["1"]),
        (lambda ds: ds.as_tuple("image", "ids").map(lambda pair: pair[::-1]), ["0"]),
        (lambda ds: anyrec.concat([ds, ds.map(dict)]), ["ids"]),
    ],
)
def test_masks_are_traced_through_map(tmp_path, view, masks):
    ds = written(tmp_path / "a.rec", [{"image": PHOTO, "ids": palette_mask()}], masks=["ids"])
    assert [name for name, field in view(ds).schema.items() if field.mask] == masks


# Class names


@pytest.fixture
def pets(tmp_path):
    labels = [0] * 500 + [2] + [1] * 500
    return written(tmp_path / "pets.h5", [{"x": 0.5, "label": n} for n in labels], classes=["cat", "dog", "eel"])


def test_zip_takes_class_names_from_the_side_with_the_labels(tmp_path):
    written(tmp_path / "old.lmdb", [{"image": PHOTO, "label": n % 2} for n in range(3)], classes=["cat", "dog"])
    images = anyrec.open(tmp_path / "old.lmdb", fields=["image"])
    named = written(tmp_path / "new.h5", [{"label": n} for n in range(3)], classes=["ant", "bee", "cow"])
    bare = arrays(tmp_path / "bare.h5", label=[0, 4, 1])
    for ds in (anyrec.zip(images, named), anyrec.zip(image=images, label=named), anyrec.zip(a=images, b=named)):
        assert ds.classes == ["ant", "bee", "cow"]
    assert (anyrec.zip(images, bare).classes, anyrec.zip(images, bare).num_classes) == (None, 5)
    assert anyrec.zip(a=anyrec.open(tmp_path / "old.lmdb"), b=named).classes is None


@pytest.mark.parametrize(
    "function",
    [dict, lambda s: (s["x"], s["label"]), lambda s: {"y": np.eye(3)[s["label"]]}, lambda s: s | {"x": 7}],
)
def test_map_keeps_the_class_names_of_unchanged_labels(pets, function):
    assert pets.map(function)[::2].classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize(
    ("function", "count"), [(lambda label: label + 10, 13), (lambda label: min(label, 1), 2), (lambda n: n * n, 5)]
)
def test_map_drops_the_class_names_of_changed_labels(pets, function, count):
    changed = pets.map(lambda sample: {"label": function(sample["label"])})
    assert (changed.classes, changed.num_classes) == (None, count)
    assert pets.as_tuple("x", "label").map(lambda pair: (pair[0], function(pair[1]))).classes is None


def test_concat_gives_no_names_to_labels_that_have_none(tmp_path, pets):
    both = anyrec.concat([pets, arrays(tmp_path / "bare.h5", x=[0.5], label=[7])])
    assert (both.classes, both.num_classes) == (None, 8)


# Exact types


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (np.int64([2**53 + 1]), np.uint64([5])),
        (np.int64([-1]), np.uint64([2**63 + 1])),
        (np.int64([2**53 + 1]), np.float32([0.5])),
        (np.int64([[2**53 + 1, 0]]), np.uint64([[5, 6]])),
        (np.uint8([[1, 2]]), np.float32([[0.5, 6]])),
    ],
)
def test_joins_round_no_value(tmp_path, one, other):
    parts = [arrays(tmp_path / "a.h5", x=one), arrays(tmp_path / "b.h5", x=other)]
    wanted = one.tolist() + other.tolist()
    ds = anyrec.open([tmp_path / "a.h5", tmp_path / "b.h5"])
    assert_same(ds.__getitems__([0, 1]), [parts[0][0], parts[1][0]])
    for column in (ds.column("x"), ds.read([0, 1])["x"], next(iter(anyrec.Loader(ds, 2)))["x"]):
        assert [np.asarray(value).tolist() for value in column] == wanted


def test_joined_arrays_stack_where_one_type_holds_them_exactly(tmp_path):
    ds = anyrec.concat([arrays(tmp_path / f"{kind}.h5", x=np.full((1, 2), 0.1, kind)) for kind in ("f4", "f8")])
    assert_same(ds.read([1, 0])["x"], np.array([[0.1] * 2, [np.float32(0.1)] * 2]))


@pytest.mark.parametrize("suffix", FORMATS)
def test_convert_keeps_the_type_of_each_joined_array(tmp_path, suffix):
    parts = [arrays(tmp_path / f"{kind}.h5", x=np.full((1, 2), 2**53 + 1, kind)) for kind in ("i8", "u8")]
    cli("convert", tmp_path / "i8.h5", tmp_path / "u8.h5", tmp_path / f"both{suffix}")
    assert_same(list(anyrec.open(tmp_path / f"both{suffix}")), [parts[0][0], parts[1][0]])


@pytest.mark.parametrize(
    ("column", "condition", "found"),
    [
        (np.float32([0.1, 0.2, 0.1]), 0.1, [0, 2]),
        (np.float16([0.1, np.inf, np.nan]), [0.1, 1e300, np.nan], [0, 2]),
        (np.uint64([2**63, 2**63 + 1, 1]), [2**63 + 1, -1], [1]),
        (np.int64([2**53, 2**53 + 1, 1]), [2**53 + 1, 0.5], [1]),
        (np.uint8([0, 255, 1]), np.array([-1, 1, 256]), [2]),
        (np.array([True, False, True]), False, [1]),
        (np.array([b"a", b"b", b"a"]), "a", [0, 2]),
        (np.int32([[1], [2], [1]]), np.array(1), [0, 2]),
    ],
)
def test_filter_compares_in_the_type_of_the_column(tmp_path, column, condition, found):
    assert arrays(tmp_path / "a.h5", x=column).filter(x=condition).keys == found


def test_filter_refuses_a_value_of_another_kind(tmp_path):
    ds = written(tmp_path / "a.rec", [{"text": "7", "label": 7}])
    with pytest.raises(anyrec.UsageError, match="holds text"):
        ds.filter(text=7)
    with pytest.raises(anyrec.UsageError, match="holds numbers"):
        ds.filter(label="7")


# What map returned, and what records hold


@pytest.mark.parametrize("function", [lambda s: [s["label"], "x"], lambda s: s["label"], lambda s: (s["label"], None)])
def test_concat_gives_the_samples_that_its_parts_give(tmp_path, function):
    mapped = arrays(tmp_path / "a.h5", label=np.arange(3)).map(function)
    assert_same(anyrec.concat([mapped, mapped[:0], mapped]).__getitems__([4, 0, 5]), [mapped[n] for n in (1, 0, 2)])


def test_concat_refuses_tuples_of_different_fields(pets):
    with pytest.raises(anyrec.UsageError, match="Join the datasets first"):
        anyrec.concat([pets.as_tuple("x", "label"), pets.as_tuple("label", "x")])


def test_zip_keeps_a_field_that_few_records_have(tmp_path):
    records = {b"%d" % at: pickle.dumps({"x": at} | ({"rare": 1} if at == 1 else {})) for at in range(50)}
    ds = anyrec.open(write_lmdb(tmp_path / "db", records))
    assert anyrec.zip(a=ds, b=ds)[1] == {"a": 1, "a_rare": 1, "b": 1, "b_rare": 1}


def test_zip_pairs_by_key_after_a_side_without_keys(tmp_path):
    first = written(tmp_path / "a.rec", [{"a": 0}, {"a": 1}], ["p", "q"])
    second = written(tmp_path / "b.rec", [{"b": 1}, {"b": 0}], ["q", "p"])
    assert anyrec.zip(arrays(tmp_path / "c.h5", c=[0, 1]), first, second)[1] == {"c": 1, "a": 1, "b": 1}


def test_views_run_no_function_on_samples_that_they_leave_out(pets):
    assert pets.map(lambda sample: {"y": 2 // (2 - sample["label"])})[:500].column("y").tolist() == [1] * 500


def test_a_damaged_first_sample_does_not_hide_what_map_returns(tmp_path):
    written(tmp_path / "a.rec", [{"image": PHOTO}] * 4)
    flip_bit(tmp_path / "a.rec", 100)
    ds = anyrec.open(tmp_path / "a.rec").map(lambda sample: {"corner": sample["image"][0, 0]})
    assert next(iter(anyrec.Loader(ds, 4, on_error="skip")))["corner"].shape == (4, 3)


# Chunks


@pytest.mark.parametrize(
    "view",
    [
        lambda plain, chunked: anyrec.zip(plain, chunked),
        lambda plain, chunked: anyrec.zip(a=chunked, b=plain)[::-1],
        lambda plain, chunked: anyrec.concat([chunked, chunked]).map(dict),
    ],
)
def test_views_read_shared_chunks_once(tmp_path, monkeypatch, view):
    with h5py.File(tmp_path / "chunked.h5", "w") as file:
        file.create_dataset("x", data=np.ones((50, 4000), "f4"), chunks=(50, 4000), compression="gzip")
    ds = view(arrays(tmp_path / "plain.h5", label=np.arange(50)), anyrec.open(tmp_path / "chunked.h5"))
    loader = anyrec.Loader(ds, 2, shuffle=True)
    inflate = mock.Mock(wraps=deflate.zlib_decompress)
    monkeypatch.setattr(deflate, "zlib_decompress", inflate)
    assert len(list(loader)) == len(ds) // 2
    assert 1 <= inflate.call_count <= 4
