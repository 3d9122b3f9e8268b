"""`.npy` and `.npz` files, against numpy."""

import os
import pickle

import numpy as np
import pytest

import anyrec
from anyrec.formats import npy
from tests.containers import write_zip
from tests.helpers import cli, files_in, flip_bit

CUBE = np.arange(40 * 5 * 3).reshape(40, 5, 3)
INDEXES = [..., 3, np.s_[2:30:3, ::-1], np.s_[[7, 1, 7], 1:], np.s_[:, [4, 0], 1], np.s_[..., [2, 0]], np.s_[5:5]]
SAVERS = {"a.npy": np.save, "a.npz": np.savez, "deflated.npz": np.savez_compressed}


@pytest.fixture(params=SAVERS)
def saved(request, tmp_path):
    def save(array):
        path = tmp_path / request.param
        if path.suffix == ".npy":
            np.save(path, array)
        else:
            SAVERS[path.name](path, data=array)
        return path

    return save


@pytest.mark.parametrize("small_bytes", [100, npy.SMALL_BYTES])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<u2", ">f8", "M8[s]"])
def test_parts_and_samples_are_numpys(saved, dtype, order, small_bytes, monkeypatch):
    monkeypatch.setattr(npy, "SMALL_BYTES", small_bytes)
    array = CUBE.astype(dtype, order=order)
    path = saved(array)
    variable = anyrec.arrays(path)["data"]
    for index in [*INDEXES, np.zeros(40, bool)]:
        variable[index].fill(0)
        assert np.array_equal(variable[index], array[index])
        assert variable[index].dtype.isnative
    for axis in range(3):
        ds = pickle.loads(pickle.dumps(anyrec.open(path, sample_axis=axis)))
        assert np.array_equal(ds.read([2, 0, 2])["data"], np.moveaxis(array, axis, 0)[[2, 0, 2]])
        assert np.array_equal(ds[1]["data"], array.take(1, axis))


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_a_structured_array_gives_its_columns(saved):
    dtype = [("猫", ">i4"), ("name", "U4"), ("code", "S2"), ("pose", [("xy", "f4", (2,))])]
    array = np.array([(at, f"é{at}", b"ab", ([at, -at],)) for at in range(5)], dtype)
    ds = anyrec.open(saved(array))
    np.testing.assert_equal(ds[3], {"猫": 3, "name": "é3", "code": b"ab", "pose/xy": [3, -3]})
    assert ds.read([4, 1])["name"] == ["é4", "é1"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_the_header(tmp_path, version):
    with (tmp_path / "a.npy").open("wb") as stream:
        np.lib.format.write_array(stream, CUBE, version)
    assert np.array_equal(anyrec.open(tmp_path / "a.npy")[7]["data"], CUBE[7])


def test_scalars_and_empty_arrays(saved):
    assert anyrec.arrays(saved(np.float32(2.5)))["data"][...] == 2.5
    assert anyrec.arrays(saved(np.array("text")))["data"][...] == "text"
    assert anyrec.arrays(saved(np.array({"a": 1})))["data"][...] == {"a": 1}
    assert len(anyrec.open(saved(np.zeros((0, 3))))) == 0


def test_objects_belong_to_the_caller(saved):
    ds = anyrec.open(saved(np.array([[1], [2, 3], []], object)))
    ds[1]["data"].clear()
    assert [sample["data"] for sample in ds] == [[1], [2, 3], []]


def test_objects_run_no_code(saved, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(anyrec.DataError, match="mkdir"):
        list(anyrec.open(saved(np.array([Maker(), Maker()]))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("x", "y"), [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}/x", "{}/y")])
def test_names_are_splits(tmp_path, x, y):
    arrays = {x.format("train"): CUBE, y.format("train"): np.arange(40)}
    arrays |= {x.format("test"): -CUBE[:9], y.format("test"): -np.arange(9)}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    with pytest.raises(anyrec.UsageError, match="split='train'"):
        anyrec.open(tmp_path / "a.npz")
    ds = anyrec.open(tmp_path / "a.npz", split="test")
    assert len(ds) == 9
    np.testing.assert_equal(list(ds[8].values()), [-CUBE[8], -8])


def test_crops(saved):
    images = np.random.default_rng(0).integers(0, 255, (4, 20, 30, 3), np.uint8)
    ds = anyrec.open(saved(images), sample_axis=0, roles={"data": "image"})
    (batch,) = anyrec.Loader(ds, batch_size=4, shuffle=False, ops={"data": [anyrec.ops.CenterCrop(10)]})
    assert np.array_equal(batch["data"], images[:, 5:15, 10:20])


def test_a_cut_file_is_refused(saved):
    path = saved(CUBE)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(anyrec.DataError, match="cut short"):
        anyrec.open(path)


def test_verify_checks_a_stored_member(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((5000, 4)))
    flip_bit(tmp_path / "a.npz", 90_000)
    assert "x.npy fails its checksum" in str(cli("verify", tmp_path / "a.npz", status=1))


def test_a_glob_is_shards_but_a_folder_or_zip_is_files(tmp_path):
    (tmp_path / "set").mkdir()
    for at in range(3):
        np.save(tmp_path / "set" / f"{at}.npy", CUBE + at)
    assert np.array_equal(anyrec.open(tmp_path / "set/*.npy")[81]["data"], CUBE[1] + 2)
    assert len(anyrec.open(tmp_path / "set")) == 3
    assert len(anyrec.open(write_zip(tmp_path / "a.zip", files_in(tmp_path / "set")))) == 3
