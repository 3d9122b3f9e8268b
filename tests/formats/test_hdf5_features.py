"""HDF5 as people use it: attributes, packing, tables, filters, links, and doubt about the samples' axis."""

import itertools

import h5py
import numpy as np
import pytest
import scipy.io

import anyrec
from tests.helpers import FIXTURES, cli, flip_bit
from tests.layout_files import advised, assert_holds, calls, h5, ramp

FILTERED = FIXTURES / "hdf5" / "filters.h5"
FILTERS = ["blosc", "blosc_bits", "lz4", "zstd", "bitshuffle", "bitshuffle_lz4", "bitshuffle_zstd", "lzf_checked"]


@pytest.mark.parametrize("name", FILTERS)
def test_the_filters_of_plugins_are_read(name):
    assert_holds(anyrec.open(FILTERED, fields=[name]).read([6, 0, 3]), {name: ramp(0, 7, 1001)[[6, 0, 3]]})
    np.testing.assert_array_equal(anyrec.arrays(FILTERED)[name][2:6, 990:], ramp(0, 7, 1001)[2:6, 990:])


def test_a_table_of_pytables_with_blosc():
    assert anyrec.open(FIXTURES / "hdf5" / "pytables.h5")[2] == {"name": "n2", "ok": 1, "x": 1.0}


def test_an_unknown_filter_is_named_and_is_no_damage():
    with pytest.raises(anyrec.FormatError, match=r"bzip2 \(filter 307\).*hdf5plugin") as refusal:
        anyrec.open(FILTERED, fields=["bzip2"])[0]
    assert "damaged" not in str(refusal.value)


def test_a_wrong_fletcher_checksum_is_damage(tmp_path):
    path = h5(tmp_path / "a.h5", {"x": ramp(0, 4, 9)}, chunks=(1, 9), fletcher32=True, shuffle=True)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    flip_bit(path, offset)
    assert [finding["position"] for finding in anyrec.verify(path).findings] == [2]


def test_packed_numbers_are_unpacked_and_converted_so(tmp_path):
    notes = {"t": {"scale_factor": 0.5, "add_offset": 280.0, "_FillValue": np.int16(-1)}}
    path = h5(tmp_path / "a.h5", {"t": np.array([[11, -1]] * 3, "i2")}, notes)
    anyrec.convert(path, tmp_path / "b.h5")
    for opened in (path, tmp_path / "b.h5"):
        assert_holds(anyrec.open(opened)[1], {"t": [285.5, np.nan]})


def cf_attributes(dtype):
    """Yield the sets of attributes that the CF convention admits for this type, and some loose ones."""
    own = dtype.type
    fills = [{}, {"_FillValue": own(3)}, {"missing_value": [1, 100]}, {"_FillValue": own(1), "missing_value": 3.0}]
    fills += [{"_FillValue": np.nan}, {"_FillValue": np.array(-2).astype(dtype)[()]}]
    signs = [{}]
    packings = [{}, {"scale_factor": own(2)}]
    if dtype.kind in "iu":
        signs += [{"_Unsigned": "true"}, {"_Unsigned": "false"}]
        packings = [{}, {"scale_factor": 0.5}, {"add_offset": 0.5}, {"scale_factor": 0.25, "add_offset": 7}]
    for fill, sign, packing in itertools.product(fills, signs, packings):
        yield fill | sign | packing


@pytest.mark.filterwarnings("ignore:variable 'x'")
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">i2", "u2", "i4", "u4", "i8", "f4", ">f8"])
def test_fill_values_signs_and_packing_are_read_as_xarray_does(dtype, tmp_path):
    xarray = pytest.importorskip("xarray")
    stored = np.array([0, 1, 3, 100, -2, -100_100]).astype(dtype)
    native = stored.astype(stored.dtype.name)  # as xarray's readers hand it over
    notes = {str(number): attrs for number, attrs in enumerate(cf_attributes(native.dtype))}
    found = anyrec.arrays(h5(tmp_path / "a.h5", dict.fromkeys(notes, stored), notes))
    for name, attrs in notes.items():
        try:
            expected = xarray.decode_cf(xarray.Dataset({"x": ("n", native, attrs)}))["x"].values
        except (OverflowError, KeyError, ValueError):  # it fails on some fill values beside _Unsigned
            assert "_Unsigned" in attrs
            continue
        np.testing.assert_array_equal(found[name][...], expected, str(attrs))
        assert found[name].dtype == expected.dtype, attrs
        assert not found[name].attrs


MEANINGS = {
    "fill": (np.array([1, -9999], "f4"), {"_FillValue": np.float32(-9999)}, np.array([1, np.nan], "f4")),
    "wider fill": (np.array([1, 1e20], "f4"), {"missing_value": 1e20}, np.array([1, np.nan], "f4")),
    "integers": (np.array([1, -1], "i2"), {"missing_value": -1}, np.array([1, np.nan], "f4")),
    "unsigned": (np.array([1, -56], "i1"), {"_Unsigned": "true"}, np.array([1, 200], "u1")),
    "own type": (np.array([1, 2], "i2"), {"scale_factor": np.int16(10)}, np.array([10, 20], "f4")),
}


@pytest.mark.parametrize(("stored", "attrs", "meant"), MEANINGS.values(), ids=MEANINGS)
@pytest.mark.parametrize("layout", ["array", "chunks", "groups", "pattern"])
def test_attributes_give_the_values_in_every_layout_and_in_a_copy(stored, attrs, meant, layout, tmp_path):
    arrays = {
        "groups": {f"sample{n}/x": stored for n in range(3)},
        "pattern": {f"x/{n}": stored for n in range(3)},
    }.get(layout, {"x": np.stack([stored] * 3)})
    path = h5(tmp_path / "a.h5", arrays, dict.fromkeys(arrays, attrs), chunks=layout == "chunks" or None)
    options = {"pattern": "{field}/{index}"} if layout == "pattern" else {}
    anyrec.convert(path, tmp_path / "b.h5", **options)
    for ds in (anyrec.open(path, **options), anyrec.open(path, cache=True, **options), anyrec.open(tmp_path / "b.h5")):
        np.testing.assert_array_equal(ds[2]["x"], meant, strict=True)


@pytest.mark.parametrize(
    ("dtype", "factor"), [("u1", 4), ("u1", np.int32(2)), ("u1", "x4"), ("u1", [2.0, 2.0]), ("f4", 4), ("f4", 4.0)]
)
def test_a_scale_factor_that_is_no_packing_is_an_attribute_like_any_other(dtype, factor, tmp_path):
    pixels = np.full((4, 8, 8, 3), 100, dtype)
    path = h5(tmp_path / "a.h5", {"x": pixels}, {"x": {"scale_factor": factor}})
    sample = anyrec.open(path, fields=["x", "x@scale_factor"])[0]
    np.testing.assert_array_equal(sample["x"], pixels[0], strict=True)
    np.testing.assert_array_equal(sample["x@scale_factor"], factor)


def test_attributes_are_fields_when_asked_for_and_stop_a_convert_otherwise(tmp_path):
    for n in range(2):
        h5(tmp_path / "scans" / f"{n}.h5", {"k": ramp(n, 40, 3)}, {"/": {"max": 1.5 + n}, "k": {"unit": "V"}})
    assert_holds(anyrec.open(tmp_path / "scans", fields=["k", "max", "k@unit"])[45], {"max": 2.5, "k@unit": "V"})
    assert cli("info", tmp_path / "scans", "--json").json["left_out"] == ["max", "k@unit"]
    with pytest.raises(anyrec.DataError, match="max, k@unit cannot be carried"):
        anyrec.convert(tmp_path / "scans", tmp_path / "b.rec")


@pytest.mark.parametrize("text", ["S4", h5py.string_dtype()], ids=["fixed", "variable"])
def test_a_tables_columns_are_fields(text, tmp_path):
    table = np.zeros(9, [("x", "f4", (3,)), ("name", text), ("pose", [("yaw", ">f8")])])
    table["x"], table["name"], table["pose"]["yaw"] = ramp(0, 9, 3), [b"n%d" % n for n in range(9)], np.arange(9)
    ds = anyrec.open(h5(tmp_path / "a.h5", {"events": table}))
    assert_holds(ds.read([4, 1]), {"x": ramp(0, 9, 3)[[4, 1]], "name": ["n4", "n1"], "pose/yaw": [4, 1]})


def virtual(folder, names):
    layout = h5py.VirtualLayout((len(names), 6, 4), "f4")
    for at, name in enumerate(names):
        layout[at, :, 1:] = h5py.VirtualSource(name, "x", (6, 6))[:, ::2]
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return folder / "all.h5"


def test_a_virtual_dataset_reads_as_in_h5py_and_its_sources_count_once(tmp_path):
    parts = [h5(tmp_path / "parts" / f"{n}.h5", {"x": ramp(n, 6, 6)}) for n in range(3)]
    path = virtual(tmp_path, ["parts/0.h5", str(parts[1]), "./parts/2.h5"])
    with h5py.File(path) as file:
        assert_holds(anyrec.open(tmp_path, sample_axis=0).read([2, 0, 1]), {"x": file["x"][...][[2, 0, 1]]})
        np.testing.assert_array_equal(anyrec.arrays(path)["x"][1:, [5, 2], ::3], file["x"][...][1:, [5, 2], ::3])
    assert len(anyrec.open(tmp_path, sample_axis=0)) == 3


def test_the_cache_follows_a_virtual_datasets_source(tmp_path):
    path = virtual(tmp_path, ["0.h5"])
    for n in (0, 7):
        h5(tmp_path / "0.h5", {"x": ramp(n, 6, 6)})
        assert anyrec.open(path, cache=True)[0]["x"][0, 1] == n


@pytest.mark.parametrize(("arrays", "message"), [({"y": 1}, "lacks"), ({"x": ramp(0, 3, 6)}, "other elements")])
def test_a_source_that_lacks_data_is_an_error(arrays, message, tmp_path):
    h5(tmp_path / "0.h5", arrays)
    with pytest.raises(anyrec.DataError, match=message):
        anyrec.open(virtual(tmp_path, ["0.h5"]))


@pytest.mark.parametrize("absolute", [False, True])
def test_links_do_not_lead_out_of_the_folder(absolute, tmp_path):
    outside = h5(tmp_path / "private.h5", {"g/x": ramp(0, 6), "s_1/x": ramp(0, 6)})
    link = h5py.ExternalLink(str(outside) if absolute else "../private.h5", "g")
    path = h5(tmp_path / "data" / "a.h5", {"g": link, "via": h5py.SoftLink("/g/x"), "y": ramp(0, 6)})
    for fields in (None, ["via"]):
        with pytest.raises(anyrec.FormatError, match="own folder or below"):
            anyrec.open(path, fields=fields)
    assert len(anyrec.open(path, fields=["y"])) == 6
    groups = {f"case_{n}/x": ramp(n, 6) for n in range(40) if n != 3}
    with pytest.raises(anyrec.FormatError, match="own folder or below"):
        anyrec.open(h5(tmp_path / "data" / "b.h5", groups | {"case_3": link}))[3]


def test_what_is_unsupported_hides_no_other_variable(tmp_path):
    path = h5(tmp_path / "a.h5", {"x": ramp(0, 6), "old": h5py.SoftLink("/gone"), "none": h5py.Empty("f4")})
    assert list(anyrec.open(path)[0]) == ["x"]
    with pytest.raises(anyrec.FormatError, match="without any shape, which anyrec does not support; fields"):
        anyrec.arrays(path)["none"][...]


def test_slices_in_files_of_their_own_are_not_cut_into_rows(tmp_path):
    for n in range(6):
        h5(
            tmp_path / f"slice_{n}.h5",
            {"image": ramp(n, 32, 24), "label": ramp(0, 32, 24, dtype="u1")},
            {"/": {"n": n}},
        )
    with pytest.raises(anyrec.UsageError, match="may be one sample") as refusal:
        anyrec.open(tmp_path)
    by_file, by_row = map(eval, calls(refusal.value))
    assert (len(by_file), len(by_row)) == (6, 192)
    assert_holds(by_file[2], {"image": ramp(2, 32, 24), "n": 2})
    assert cli("info", tmp_path, "--sample-axis", "file", "--json").json["count"] == 6


def test_a_time_axis_does_not_outvote_the_data(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"a": ramp(0, 50, 8, 8), "u": ramp(1, 50, 8, 8, 20), "t": ramp(0, 1, 20)})
    assert_holds(advised(tmp_path / "a.mat")[7], {"a": ramp(0, 50, 8, 8)[7], "u": ramp(1, 50, 8, 8, 20)[7]})


def test_a_group_of_metadata_is_left_out(tmp_path):
    ds = anyrec.open(h5(tmp_path / "a.h5", {"actions": ramp(0, 90, 3), "metadata/policy/w": ramp(0, 16, 3)}))
    assert (len(ds), list(ds.schema)) == (90, ["actions"])


def test_fuels_table_of_splits_is_followed(tmp_path):
    kinds = [("split", "S5"), ("source", "S8"), ("start", "i8"), ("stop", "i8")]
    table = np.array([("train", "x", 0, 8), ("test", "x", 8, 12)], kinds)
    with pytest.raises(anyrec.UsageError, match="several splits") as refusal:
        anyrec.open(h5(tmp_path / "a.h5", {"x": ramp(0, 12, 4)}, {"/": {"split": table}}))
    train, test, _ = map(eval, calls(refusal.value))
    assert len(train) == 8
    assert_holds(test[1], {"x": ramp(0, 12, 4)[9]})
    assert_holds(anyrec.open(tmp_path / "a.h5", fields=["test"])[1], {"test/x": ramp(0, 12, 4)[9]})
