"""Keys and paths that name samples and fields, and the bookkeeping beside them."""

import json
import pickle

import h5py
import lmdb
import numpy as np
import pytest

import anyrec
from tests.helpers import cli, encoded, read_lmdb
from tests.layout_files import advised, assert_holds, calls, db, h5, picture, png, ramp

NAMES = {
    "any width": ("image-{n:04}", "mask-{n:04}"),
    "no padding": ("image_{n}", "mask_{n}"),
    "field last": ("{n}_image", "{n}_mask"),
    "folders": ("image/{n}", "mask/{n}"),
    "people": ("p{person:02}/image/{n:04}", "p{person:02}/mask/{n:04}"),
    "suffix": ("scene{n}.image", "scene{n}.mask"),
}


def in_lmdb(folder, files):
    return db(folder / "db", files)


def in_hdf5(folder, files):
    return h5(folder / "a.h5", {name: np.frombuffer(file, "u1") for name, file in files.items()})


def mask(n):
    return ramp(n, 6, 8, dtype="u1") % 3


def pairs(image="image/{n}", other="mask/{n}", numbers=range(5, 25)):
    files = {image.format(n=n, person=n // 10): png(n) for n in numbers}
    return files | {other.format(n=n, person=n // 10): encoded(mask(n)) for n in numbers}


@pytest.mark.parametrize("write", [in_lmdb, in_hdf5])
@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_names_are_sorted_into_samples_and_fields(write, names, tmp_path):
    ds = anyrec.open(write(tmp_path, pairs(*names)))
    assert len(ds) == 20
    for at in (0, 6, 19):
        assert_holds(ds.by_key(ds.keys[at]), {"image": picture(at + 5), "mask": mask(at + 5)})
    assert_holds(pickle.loads(pickle.dumps(ds))[6], {"image": picture(11)})


@pytest.mark.parametrize("write", [in_lmdb, in_hdf5])
def test_a_missing_record_is_named(write, tmp_path):
    files = pairs()
    del files["mask/9"]
    ds = anyrec.open(write(tmp_path, files))
    with pytest.raises(anyrec.DataError, match="mask/9.* is missing"):
        ds[4]
    assert_holds(ds[5], {"mask": mask(10)})


@pytest.mark.parametrize("write", [in_lmdb, in_hdf5])
def test_splits_are_refused_with_a_call_for_each(write, tmp_path):
    files = pairs("train/image/{n}", "train/mask/{n}") | pairs("test/image/{n}", "test/mask/{n}", range(8))
    with pytest.raises(anyrec.UsageError, match="several splits") as refusal:
        anyrec.open(write(tmp_path, files))
    train, test, both = map(eval, calls(refusal.value))
    assert (len(train), len(test), len(both), list(train.schema)) == (20, 8, 28, ["image", "mask"])
    assert "split='train'" in calls(refusal.value)[0]
    assert "with all splits mixed" in str(refusal.value)


@pytest.mark.parametrize("write", [in_lmdb, in_hdf5])
def test_a_pattern_overrules_the_inference(write, tmp_path):
    path = write(tmp_path, pairs())
    assert len(anyrec.open(path, pattern="{key}")) == 40
    assert len(anyrec.open(path, pattern="image/{index}")) == 20
    assert cli("info", path, "--pattern", "{field}/1{digit}", "--json").json["count"] == 10
    with pytest.raises(anyrec.UsageError, match="matches none"):
        anyrec.open(path, pattern="depth/{index}")


def test_a_pattern_that_has_no_effect_is_refused(numbered):
    with pytest.raises(anyrec.UsageError, match="no effect"):
        anyrec.open(numbered(3).source.info.name, pattern="{key}")


def test_class_folders_with_equal_names_are_offered_with_their_labels(tmp_path):
    path = in_lmdb(tmp_path, {f"{name}/{n}.png": png(n) for name in ("cat", "dog") for n in range(9)})
    assert advised(path).classes == ["cat", "dog"]


def test_numbered_keys_come_by_number_and_the_older_dialect_keeps_its_order(tmp_path):
    path = in_lmdb(tmp_path, {f"img_{n}": png(n) for n in range(12)})
    assert anyrec.open(path).keys[2] == "img_2"
    assert anyrec.open(path, dialect="images").keys[2] == "img_10"


@pytest.mark.parametrize("value", [png(1), b"\1\2\3\xff", pickle.dumps({"x": 1}), b'{"x": 1}'], ids=range(4))
def test_bookkeeping_is_listed_and_is_no_sample(value, tmp_path):
    notes = {"length": b"12", "info": b"a note", "made_by": pickle.dumps(["someone"])}
    path = in_lmdb(tmp_path, dict.fromkeys(range(12), value) | notes)
    report = cli("info", path, "--json").json
    assert (report["count"], report["metadata"], report["left_out"]) == (12, sorted(notes), [])
    assert anyrec.convert(path, tmp_path / "b.rec").samples == 12


def test_words_that_are_samples_are_kept_whatever_they_mean(tmp_path):
    words = ["length", "info", "mean", "size", "cat", "dog", "tree", "house"]
    assert len(anyrec.open(in_lmdb(tmp_path, {word: pickle.dumps(ramp(1, 4)) for word in words}))) == 8


def test_a_damaged_sample_is_no_bookkeeping(tmp_path):
    path = in_lmdb(tmp_path, {f"img{n:02}": png(n) for n in range(12)} | {"img03": b"gone", "cover": b"\0\0\xff"})
    assert [finding["key"] for finding in anyrec.verify(path).findings] == ["cover", "img03"]


def test_convert_stops_at_records_that_no_sample_holds(tmp_path):
    records = {n: pickle.dumps({"x": n}) for n in range(9)} | {"__keys__": json.dumps(["0", "1"]).encode()}
    with pytest.raises(anyrec.DataError, match="2, 3, .* cannot be carried"):
        anyrec.convert(in_lmdb(tmp_path, records), tmp_path / "b.rec")


def test_shape_records_give_bare_pixels_their_shape(tmp_path):
    records = {f"{n:04}": picture(n)[..., ::-1].tobytes() for n in range(9)}
    ds = anyrec.open(in_lmdb(tmp_path, records | {f"{key}.meta": b"6, 8, 3" for key in records}))
    assert (len(ds), list(ds[3])) == (9, ["image"])
    assert_holds(ds[3], {"image": picture(3)})


def test_scene_text_has_further_fields_and_labels_by_their_content(tmp_path):
    records = pairs("image-{n:09}", "label-{n:09}", range(9)) | {"lexicon-000000002": b"a b", "num-samples": b"9"}
    ds = anyrec.open(in_lmdb(tmp_path, records), masks=["label"])
    assert (ds.dialect, list(ds[1])) == ("scene_text", ["image", "label"])
    assert_holds(ds[2], {"label": mask(2), "lexicon": "a b"})


def test_repair_drops_only_the_record_that_is_damaged(tmp_path):
    records = pairs() | {"mask/7": encoded(mask(7))[:40]}
    report = anyrec.repair(in_lmdb(tmp_path, records), tmp_path / "b.lmdb")
    assert report.lost == ["key 'mask/7', which does not decode"]
    assert read_lmdb(tmp_path / "b.lmdb")[b"image/7"] == png(7)
    assert len(list(anyrec.open(tmp_path / "b.lmdb"))) == 19


def named_databases(path, databases):
    with lmdb.open(str(path), max_dbs=4, map_size=1 << 24) as env:
        for name, records in databases.items():
            named = env.open_db(name.encode())
            with env.begin(named, write=True) as txn:
                for key, value in records.items():
                    txn.put(str(key).encode(), value)
    return path


def test_named_databases_are_fields(tmp_path):
    databases = {"images": {n: png(n) for n in range(300)}, "labels": {n: b"%d" % (n % 7) for n in range(300)}}
    path = named_databases(tmp_path / "db", databases | {"meta": {"classes": b"7"}})
    assert_holds(anyrec.open(path)[10], {"images": picture(10), "labels": 3})
    assert anyrec.open(path, fields=["labels"])[10] == {"labels": 3}
    assert anyrec.verify(path).ok


@pytest.mark.parametrize(("first", "second"), [("train", "val"), ("photos", "captions")])
def test_named_databases_of_other_samples_are_chosen(first, second, tmp_path):
    databases = {first: {n: png(n) for n in range(9)}, second: {n: png(n) for n in range(20, 25)}}
    with pytest.raises(anyrec.UsageError) as refusal:
        anyrec.open(named_databases(tmp_path / "db", databases))
    assert sorted(len(eval(call)) for call in calls(refusal.value)[:2]) == [5, 9]


def test_a_dataset_for_each_sample_has_its_attributes_and_the_labels_beside_it(tmp_path):
    arrays = {f"patches/{n}": ramp(n, 5, 5) for n in range(12)} | {"labels": np.arange(12) + 70}
    path = h5(tmp_path / "a.h5", arrays, {f"patches/{n}": {"noise": n / 2} for n in range(12)})
    assert_holds(anyrec.open(path)[10], {"data": ramp(10, 5, 5), "noise": 5, "labels": 80})
    anyrec.convert(path, tmp_path / "b.lmdb")
    assert_holds(anyrec.open(tmp_path / "b.lmdb")[10], {"noise": 5})


@pytest.mark.parametrize("name", ["x{n}", "layer_{n}", "feature_{n}"])
@pytest.mark.parametrize("count", [3, 30])
def test_numbered_columns_stay_fields(name, count, tmp_path):
    ds = anyrec.open(h5(tmp_path / "a.h5", {name.format(n=n): ramp(n, 40, 2) for n in range(count)}))
    assert (len(ds), len(ds.schema)) == (40, count)


def test_blocks_of_rows_are_joined_by_the_advised_call(tmp_path):
    ds = advised(h5(tmp_path / "a.h5", {f"batch_{n}": ramp(n, 4 + n, 3) for n in range(11)}))
    assert len(ds) == 99
    assert_holds(ds[4], {"data": ramp(1, 5, 3)[0]})


def test_convert_carries_a_field_that_one_group_has(tmp_path):
    arrays = {f"demo_{n}/x": ramp(n, 3) for n in range(40)} | {"demo_17/note": ramp(1, 2)}
    path = h5(tmp_path / "a.h5", arrays, {f"demo_{n}": {"success": n % 2} for n in range(40)})
    try:
        anyrec.convert(path, tmp_path / "b.lmdb")
    except anyrec.UsageError as error:
        assert "note" in str(error)
    else:
        assert_holds(anyrec.open(tmp_path / "b.lmdb")[17], {"note": ramp(1, 2), "success": 1})


def test_samples_may_be_links_to_other_files(tmp_path):
    for n in range(6):
        h5(tmp_path / "parts" / f"{n}.h5", {"x": ramp(n, 3)})
    path = h5(tmp_path / "all.h5", {f"case_{n}": h5py.ExternalLink(f"parts/{n}.h5", "/") for n in range(6)})
    assert_holds(anyrec.open(path)[4], {"x": ramp(4, 3)})
    (tmp_path / "parts" / "3.h5").unlink()
    with pytest.raises(anyrec.DataError, match="parts/3.h5, which is missing"):
        anyrec.open(path)[3]


def test_a_length_for_each_video_is_bookkeeping(tmp_path):
    frames = {f"video{video}-{n:05}": png(n) for video in range(12) for n in range(5)}
    assert len(anyrec.open(in_lmdb(tmp_path, frames | {f"video{video}-length": b"5" for video in range(12)}))) == 60


def test_convert_stops_at_a_list_of_all_labels(tmp_path):
    path = in_lmdb(tmp_path, {n: png(n) for n in range(9)} | {"labels": pickle.dumps([1] * 9)})
    with pytest.raises(anyrec.DataError, match="labels cannot be carried"):
        anyrec.convert(path, tmp_path / "b.rec")


def test_people_are_no_fields(tmp_path):
    shapes = {"image": (6, 8), "gaze": (2,)}
    arrays = {f"p{p:02}/{name}/{n:04}": ramp(n, *shapes[name]) for p in range(3) for name in shapes for n in range(7)}
    ds = anyrec.open(h5(tmp_path / "a.h5", arrays))
    assert (len(ds), set(ds.schema)) == (21, set(shapes))


def test_many_named_variables_are_no_samples(tmp_path):
    columns = {f"jet{n}_{name}": ramp(n, 90) for n in range(9) for name in ("pt", "eta", "phi")}
    assert len(anyrec.open(h5(tmp_path / "a.h5", columns))) == 90
    weights = {f"metadata/{a}{b}": ramp(0, ord(a) + ord(b), *[2] * (a == b)) for a in "abcde" for b in "abcde"}
    assert (
        len(advised(h5(tmp_path / "b.h5", weights | {"observations": ramp(0, 900, 9), "rewards": ramp(0, 900)}))) == 900
    )
