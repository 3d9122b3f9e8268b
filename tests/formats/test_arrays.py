"""HDF5 and MATLAB files as datasets."""

import os

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

import anyrec
from tests.array_files import numbers, put_matlab, write_h5, write_v73
from tests.helpers import FIXTURES, assert_same, cli, picture_file, pixels


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    chunks = draw(st.none() | st.tuples(*(st.integers(1, side) for side in shape)))
    filters = (
        draw(st.sampled_from([{}, {"compression": "gzip"}, {"compression": "lzf", "shuffle": True}])) if chunks else {}
    )
    axis = draw(st.integers(0, len(shape) - 1))
    rows = draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=12))
    return (
        shape,
        draw(st.sampled_from(["<f4", ">f8", ">i2", "u1", "?", "<c8"])),
        {"chunks": chunks, **filters},
        axis,
        rows,
    )


@pytest.mark.slow
@given(layouts())
def test_direct_reads_equal_h5py(tmp_path_factory, layout):
    shape, dtype, options, axis, rows = layout
    stored = numbers(*shape, dtype=dtype)
    path = write_h5(tmp_path_factory.mktemp("h5") / "a.h5", {"x": stored}, **options)
    wanted = np.moveaxis(stored, axis, 0)[rows].astype(stored.dtype.newbyteorder("="))
    assert_same(anyrec.open(path, sample_axis=axis).read(rows)["x"], wanted)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_contiguous_arrays_larger_than_a_slab(tmp_path, axis):
    stored = numbers(3, 700, 501)
    ds = anyrec.open(write_h5(tmp_path / "a.h5", {"x": stored}), sample_axis=axis)
    assert_same(ds.read([-1, 0, 1])["x"], np.moveaxis(stored, axis, 0)[[-1, 0, 1]])


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("strip_bytes", [1, 700, 1 << 20])
def test_matlabs_chunks_of_one_sample(tmp_path, monkeypatch, strip_bytes, cache):
    monkeypatch.setattr("anyrec.formats.hdf5.chunks.STRIP_BYTES", strip_bytes)
    monkeypatch.setattr("anyrec.formats.hdf5.chunks.TILE_BYTES", 2000)
    stored = numbers(23, 7, 2, 5, dtype=">f8")
    stored[9:12] = 7
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        x = file.create_dataset("x", stored.shape, ">f8", chunks=(3, 4, 2, 1), compression="gzip", fillvalue=7)
        x[:9], x[12:], x.attrs["MATLAB_class"] = stored[:9], stored[12:], np.bytes_("double")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert_same(anyrec.open(path, sample_axis=0, cache=cache).read([4, 0, 4])["x"], stored.T[[4, 0, 4]].astype("f8"))


def test_absent_chunks_and_skipped_filters(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (3, 4), "i4", chunks=(1, 4), compression="gzip", fillvalue=7)
        x[0] = 1
        x.id.write_direct_chunk((2, 0), np.arange(4, dtype="i4").tobytes(), filter_mask=1)
    assert anyrec.open(tmp_path / "a.h5").column("x").tolist() == [[1] * 4, [7] * 4, [0, 1, 2, 3]]


def test_a_damaged_chunk_fails_alone(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": numbers(4, 500)}, chunks=(1, 500), compression="gzip")
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset + 300)
        stream.write(b"damage")
    ds = anyrec.open(path)
    with pytest.raises(anyrec.DataError, match=f"offset {offset}"):
        ds[2]
    assert_same(ds[3]["x"], numbers(4, 500)[3])


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 500), "compression": "gzip"}])
@pytest.mark.parametrize("change", ["overwritten", "cut"])
def test_a_file_that_changes_while_it_is_open_is_an_error(tmp_path, options, change):
    ds = anyrec.open(path := write_h5(tmp_path / "a.h5", {"x": numbers(4, 500)}, **options))
    ds[3]
    path.write_bytes(bytes(path.stat().st_size if change == "overwritten" else 10))
    os.utime(path, (1, 1))
    with pytest.raises(anyrec.StorageError, match="changed"):
        ds[3]


def test_unequal_counts(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": numbers(5, 2), "y": numbers(4)})
    with pytest.raises(anyrec.DataError, match=r"x \[5, 2\] has 5, y \[4\] has 4"):
        anyrec.open(path)
    assert len(anyrec.open(path, fields=["y"])) == 4


@pytest.mark.parametrize("write", [write_v73, lambda path, v: scipy.io.savemat(path, v) or path], ids=["v7.3", "v5"])
def test_svhn_cropped_and_the_likely_call(tmp_path, write):
    x, y = numbers(32, 32, 3, 7, dtype="uint8"), numbers(7, 1, dtype="uint8")
    path = write(tmp_path / "train_32x32.mat", {"X": x, "y": y})
    with pytest.raises(anyrec.UsageError, match=r"sample_axis=\{'X': -1, 'y': 0\}"):
        anyrec.open(path)
    assert_same(anyrec.open(path, sample_axis={"X": -1, "y": 0})[4], {"X": x[..., 4], "y": y[4]})
    assert cli("info", path, "--sample-axis", "X=-1,y=0", "--json").json["count"] == 7


def test_nyu_depth_with_a_last_file_of_one_sample(tmp_path):
    images, depths = numbers(6, 8, 3, 5, dtype="uint8"), numbers(6, 8, 5)
    first = write_v73(tmp_path / "a.mat", {"images": images, "depths": depths, "accelData": numbers(5, 4)}, chunks=True)
    last = write_v73(tmp_path / "b.mat", {"images": images[..., 0], "depths": depths[..., 0]})
    ds = anyrec.open(first, fields=["images", "depths"], sample_axis=-1)
    assert_same(ds[3], {"images": images[..., 3], "depths": depths[..., 3]})
    assert_same(anyrec.open([first, last], sample_axis={"images": 3, "depths": 2})[5], ds[0])
    with pytest.raises(anyrec.DataError):
        anyrec.open([first, last], fields=["images"], sample_axis=-1)


def test_svhn_digit_struct(tmp_path):
    def struct(file):
        refs, top = file.create_group("#refs#"), file.create_group("digitStruct")
        boxes = [refs.create_group(name) for name in "ab"]
        for group in (top, *boxes):
            group.attrs["MATLAB_class"] = np.bytes_("struct")
        put_matlab(boxes[0], "label", 5.0)
        boxes[1]["label"] = np.array([[put_matlab(refs, f"d{n}", float(n)).ref] for n in (1, 9)], h5py.ref_dtype)
        top["bbox"] = np.array([[box.ref] for box in boxes], h5py.ref_dtype)
        top["name"] = np.array([[put_matlab(refs, f"n{n}", f"{n}.png").ref] for n in (1, 2)], h5py.ref_dtype)

    ds = anyrec.open(write_v73(tmp_path / "digitStruct.mat", {}, struct), sample_axis=-1)
    assert ds.column("name") == ["1.png", "2.png"]
    assert ds[0]["bbox"]["label"].item() == 5
    assert [digit["label"].item() for digit in ds[1]["bbox"].flat] == [1, 9]


def test_pcam_is_two_files_zipped(tmp_path):
    x, y = numbers(6, 9, 9, 3, dtype="uint8"), numbers(6, 1, 1, 1, dtype="uint8")
    ds = anyrec.zip(*(anyrec.open(write_h5(tmp_path / f"{n}.h5", {n: v})) for n, v in (("x", x), ("y", y))))
    assert_same(ds.read([4, 1]), {"x": x[[4, 1]], "y": y[[4, 1]]})


def test_fastmri_shapes_differ_by_file(tmp_path):
    volumes = {f"file{n}.h5": numbers(3, 2, 5, n, dtype="complex64") for n in (2, 10)}
    for name, kspace in volumes.items():
        write_h5(tmp_path / name, {"kspace": kspace, "ismrmrd_header": "<xml/>"})
    ds = anyrec.open(tmp_path)
    assert_same(ds.read([3, 0])["kspace"], [volumes["file10.h5"][0], volumes["file2.h5"][0]])
    assert ds.read([0, 1])["kspace"].shape == (2, 2, 5, 2)


def test_robomimic_has_a_group_per_sample(tmp_path):
    demos = {f"data/demo_{n}/{name}": numbers(n + 1, 3) for n in range(12) for name in ("actions", "obs/eef")}
    path = write_h5(tmp_path / "demo.hdf5", demos | {"mask/train": np.array([b"demo_0"])})
    ds = anyrec.open(path)
    assert ds.keys == [f"demo_{n}" for n in range(12)]
    assert_same(ds.by_key("demo_10"), {"actions": numbers(11, 3), "obs/eef": numbers(11, 3)})
    assert list(anyrec.open(path, fields=["obs"])[0]) == ["obs/eef"]


def test_text_and_picture_files_in_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["caption"], file["code"] = ["größe", ""], np.array([b"ab", b"c"])
        jpegs = file.create_dataset("photo", (2,), h5py.vlen_dtype("u1"))
        for at in range(2):
            jpegs[at] = np.frombuffer(picture_file(at), "u1")
    assert_same(anyrec.open(tmp_path / "a.h5")[0], {"caption": "größe", "code": "ab", "photo": pixels(0)})


def test_a_missing_source_is_refused_instead_of_read_as_zeros(tmp_path):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = numbers(4)
    with pytest.raises(anyrec.DataError, match="gone.h5, which is missing"):
        anyrec.open(tmp_path / "a.h5")
    assert len(anyrec.open(tmp_path / "a.h5", fields=["y"])) == 4


def dloc(count=6, heatmaps=None):
    features = {
        name: numbers(count, 3, 5, 7) + at for at, name in enumerate(("features_with_offset", "features_wo_offset"))
    }
    return features | {"labels_gaussian_2d": numbers(heatmaps or count, 5, 7)}


@pytest.mark.parametrize(
    "write",
    [
        write_v73,
        write_h5,
        lambda path, variables: write_h5(path, {name: value.T for name, value in variables.items()}, chunks=True),
        lambda path, variables: write_v73(path, {name: np.moveaxis(value, 0, -1) for name, value in variables.items()}),
        lambda path, variables: scipy.io.savemat(path, variables) or path,
    ],
    ids=["v7.3", "sample first", "no header", "sample last in MATLAB", "v5"],
)
@pytest.mark.parametrize("count", [1, 6])
def test_dloc_in_any_layout(tmp_path, write, count):
    stored = dloc(count)
    ds = anyrec.open(write(tmp_path / "a.mat", stored))
    wanted = [stored["features_wo_offset"], stored["features_with_offset"], stored["labels_gaussian_2d"][:, None]]
    assert (ds.dialect, len(ds)) == ("dloc", count)
    assert_same(list(ds.read(range(count)).values()), wanted)


def test_dloc_has_labels_only_where_every_file_has_them(tmp_path):
    paths = [write_v73(tmp_path / "a.mat", dloc() | {"labels": numbers(6, 2)}), write_v73(tmp_path / "b.mat", dloc())]
    assert "labels" in anyrec.open(paths[0])[0]
    assert "labels" not in anyrec.open(paths)[0]
    assert "labels" not in anyrec.open(paths).schema


def test_bad_dloc_files(tmp_path):
    with pytest.raises(anyrec.DataError, match="unequal"):
        anyrec.open(write_v73(tmp_path / "a.mat", dloc(heatmaps=4)))
    with pytest.raises(anyrec.DataError, match="labels_gaussian_2d"):
        anyrec.open(write_v73(tmp_path / "b.mat", dict(list(dloc().items())[:2])))


def test_cut_files(tmp_path):
    scipy.io.savemat(tmp_path / "v5.mat", dloc())
    for content in ((FIXTURES / "mat/dloc_long_names/part0.mat").read_bytes(), (tmp_path / "v5.mat").read_bytes()):
        for size in (200, len(content) // 2, len(content) - 9):
            (tmp_path / "cut.mat").write_bytes(content[:size])
            with pytest.raises(anyrec.DataError, match="cut.mat"):
                anyrec.open(tmp_path / "cut.mat")


def test_a_repeated_ragged_sample_has_memory_of_its_own(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        tokens = file.create_dataset("tokens", (3,), h5py.vlen_dtype("i8"))
        for at in range(3):
            tokens[at] = np.ones(at + 1)
    first, second = anyrec.open(path).select([1, 1])
    first["tokens"] *= 2
    assert second["tokens"].tolist() == [1, 1]
