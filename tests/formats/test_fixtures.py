"""Files written by the real libraries read as those libraries read them."""

import lmdb
import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, OUTSIDE, cases, expected, read_lmdb, sha

RECORDIO = FIXTURES / "recordio"


def assert_fits(value, wanted):
    if isinstance(wanted, dict) and "sha256" in wanted:
        assert sha(value) == wanted["sha256"]
        if "shape" in wanted:
            assert (list(value.shape), value.dtype.name) == (wanted["shape"], wanted["dtype"])
    elif isinstance(wanted, dict):
        for name, part in wanted.items():
            assert_fits(value[name], part)
    elif isinstance(wanted, list):
        assert len(value) == len(wanted)
        for pair in zip(value, wanted):
            assert_fits(*pair)
    else:
        assert value == wanted


@pytest.mark.parametrize("case", cases("lmdb"))
def test_lmdb(case):
    facts = expected(case)
    ds, files = (anyrec.open(case / facts["path"], mode=mode) for mode in (None, "encoded"))
    assert (ds.dialect, len(ds)) == (facts["dialect"], facts["num_samples"])
    assert ds.keys == [wanted["key"] for wanted in facts["samples"]]
    for at, wanted in enumerate(facts["samples"]):
        if "error" in wanted:
            with pytest.raises(anyrec.RefusedError, match=f"allow=.*{wanted['global']}"):
                ds[at]
            continue
        sample = ds[at]
        assert_fits(sample, {name: wanted[name] for name in ("label", "text") if name in wanted})
        if "encoded_sha256" in wanted.get("image", ()):
            assert sha(files[at]["image"]) == wanted["image"]["encoded_sha256"]
            assert list(sample["image"].shape) == wanted["image"]["shape"]
        elif "image" in wanted:
            assert_fits(sample["image"], wanted["image"])
        elif ds.dialect == "caffe":
            assert_fits(sample["data"], wanted["value"])
        elif ds.dialect != "scene_text":
            assert_fits(list(sample.values()) if isinstance(wanted["value"], list) else sample, wanted["value"])
        if "images" in wanted:
            assert_fits(sample["image_8"], wanted["images"]["8"])


@pytest.mark.parametrize("case", cases("lmdb"))
def test_raw_lmdb_is_what_py_lmdb_reads(case):
    if case.name.endswith("format3") and lmdb.__version__.startswith("1."):
        pytest.skip("this py-lmdb cannot read the file format of LMDB 1.0")
    path = case / expected(case)["path"]
    ds = anyrec.open(path, dialect="raw")
    assert [(key.encode(), sample["data"]) for key, sample in zip(ds.keys, ds)] == list(read_lmdb(path).items())


def records_of(file):
    if file["keys"] is None:
        return file["records"]
    by_key = {record["key"]: record for record in file["records"]}
    return [by_key[key] for key in file["keys"]]


def index_for(case, file):
    """An index that repeats a key is read as MXNet does only if it is named."""
    keys = file["keys"] or []
    if len(set(keys)) < len(keys):
        return case / file["idx"]
    return None


@pytest.mark.parametrize("case", cases("recordio"))
def test_raw_recordio(case):
    for file in expected(case)["files"]:
        if "split_records" not in file["rec"]:  # MXNet misreads those two; see below
            ds = anyrec.open(case / file["rec"], dialect="raw", index=index_for(case, file))
            assert [sha(sample["data"]) for sample in ds] == [record["sha256"] for record in records_of(file)]
            assert ds.keys == (file["keys"] or list(range(file["count"])))


@pytest.mark.parametrize("case", [case for case in cases("recordio") if "irheader" in str(expected(case.values[0]))])
def test_recordio_with_headers(case):
    facts = expected(case)
    for file in facts["files"]:
        records = records_of(file)
        ds, files = (
            anyrec.open(case / file["rec"], mode=mode, index=index_for(case, file)) for mode in (None, "encoded")
        )
        if faces := facts.get("insightface"):
            records = [record for record in records if record["key"] in faces["image_keys"]]
            assert (ds.dialect, ds.keys) == ("insightface", faces["image_keys"])
            assert ds.num_classes == max(identity["label"] for identity in faces["identities"]) + 1
        assert len(ds) == len(records)
        for at, record in enumerate(records):
            body, label = files[at].values() if len(ds.schema) == 2 else (files[at]["image"], files[at]["label"])
            wanted = np.array(record["label"], float)
            assert sha(body) == record["body_sha256"]
            np.testing.assert_array_equal(label, wanted.flat[0] if faces else wanted)
            if image := record.get("image"):
                found = ds[at]["image"]
                assert list(found.shape) == image["shape"]
                if "rgb_sha256" in image:
                    assert sha(found) == image["rgb_sha256"]
                else:
                    np.testing.assert_allclose(found.mean(axis=(0, 1)), image["rgb_mean"], atol=0.5)


def test_detection_labels():
    ds = anyrec.open(RECORDIO / "detection" / "data.rec")
    for key, rows in expected(RECORDIO / "detection")["objects"].items():
        sample, rows = ds.by_key(int(key)), np.array(rows, np.float32).reshape(-1, 5)
        np.testing.assert_array_equal(sample["boxes"], rows[:, 1:], strict=True)
        np.testing.assert_array_equal(sample["classes"], rows[:, 0].astype(np.int64), strict=True)


@pytest.mark.parametrize("name", ["pairs.bin", "pairs_numpy.bin"])
def test_verification_pairs(name):
    wanted = expected(RECORDIO / "insightface_classic")["pairs"]
    ds = anyrec.open(RECORDIO / "insightface_classic" / name, mode="encoded")
    assert [sample["same"] for sample in ds] == wanted["same"]
    assert [sha(sample[side]) for sample in ds for side in ("image_a", "image_b")] == wanted["image_sha256"]


@pytest.mark.skipif(not (OUTSIDE / "recordio/public").exists(), reason="needs other people's files")
def test_protobuf_records():
    folder = OUTSIDE / "recordio/public/mlio_protobuf"
    whole, split = (anyrec.open(folder / f"{name}_records.pr", dialect="raw") for name in ("complete", "split"))
    assert list(whole) == list(split)
    assert anyrec.open(folder / "split_records.pr")[0]["features"].shape == (3,)
    with pytest.raises(anyrec.DataError, match="offset 264"):
        anyrec.open(folder / "corrupted_split_records.pr")


@pytest.mark.parametrize("case", cases("mat"))
def test_dloc(case):
    facts = expected(case)
    ds = anyrec.open([case / name for name in facts["files"]])
    assert (ds.dialect, len(ds), list(ds.schema)) == ("dloc", facts["length"], [*facts["fields"], "labels"])
    for sample, wanted in zip(ds, facts["samples"]):
        assert_fits(sample, {name: {**about, "dtype": "float32"} for name, about in wanted.items()})
        assert sample["labels"].shape == (2,)
