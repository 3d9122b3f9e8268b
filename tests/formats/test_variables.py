"""`anyrec.arrays`."""

import json
import re

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import anyrec
from tests.array_files import numbers, put_matlab, write_h5, write_v73
from tests.helpers import OUTSIDE, assert_same, sha

PUBLIC = OUTSIDE / "mat" / "public"
FACTS = json.loads((PUBLIC / "expected.json").read_text("utf-8")) if PUBLIC.exists() else {}


def nested(variables, path):
    """The value that MATLAB calls `s(2).a{3}`."""
    name, *steps = re.findall(r"^\w+|\.\w+|[({]\d+", path)
    value = variables[name][...]
    for step in steps:
        if step[0] == ".":
            value = (value if isinstance(value, dict) else value.item())[step[1:]]
        else:
            value = value.ravel(order="F")[int(step[1:]) - 1]
    return value


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FACTS if "masks" not in name])
def test_files_that_matlab_wrote(name):
    variables = anyrec.arrays(PUBLIC / name)
    assert set(variables) == {path for path in FACTS[name]["variables"] if path.isidentifier()}
    for path, wanted in FACTS[name]["variables"].items():
        if path in variables:
            assert (variables[path].kind, list(variables[path].shape)) == (wanted["kind"], wanted.get("shape", []))
        if wanted["kind"] == "object":
            with pytest.raises(anyrec.FormatError, match="class string"):
                variables[path][...]
            continue
        value = nested(variables, path)
        if wanted["kind"] == "char":
            assert list(np.atleast_1d(value)) == wanted.get("rows", [""])
        elif "sha256" in wanted:
            value = value.toarray() if wanted["kind"] == "sparse" else value
            assert (list(value.shape), value.dtype.name, sha(value)) == (
                wanted["shape"],
                wanted["dtype"],
                wanted["sha256"],
            )
        else:
            assert ([1, 1] if isinstance(value, dict) else list(value.shape)) == wanted["shape"]


@pytest.mark.skipif(not FACTS, reason="needs other people's files")
def test_a_large_array_that_matlab_chunked():
    wanted = FACTS["stneuronet/masks_v73.mat"]["variables"]["FinalMasks"]["last_axis_slices"]
    masks = anyrec.open(PUBLIC / "stneuronet/masks_v73.mat", sample_axis=-1).read(list(map(int, wanted)))["FinalMasks"]
    assert list(map(sha, masks)) == list(wanted.values())


@given(
    basic_indices((4, 5, 3), allow_newaxis=True)
    | st.tuples(st.integers(-4, 3), st.lists(st.integers(-5, 4), min_size=1))
)
def test_indexing_is_numpys(tmp_path_factory, index):
    folder, value = tmp_path_factory.mktemp("mat"), numbers(4, 5, 3)
    scipy.io.savemat(folder / "v5.mat", {"x": value})
    for path in (
        folder / "v5.mat",
        write_v73(folder / "v73.mat", {"x": value}),
        write_h5(folder / "a.h5", {"x": value}),
    ):
        assert_same(anyrec.arrays(path)["x"][index], value[index])


def test_classes_of_a_v5_file(tmp_path):
    cell = np.array([[np.array([[True]]), "text", np.array([[1 + 2j]], np.complex64)]], object)
    scipy.io.savemat(tmp_path / "a.mat", {"c": cell, "s": {"a": np.int8(3)}, "m": scipy.sparse.eye(2).tocsc()})
    variables = anyrec.arrays(tmp_path / "a.mat")
    assert_same(list(variables["c"][0]), list(cell[0]))
    assert_same(variables["s"]["a"][:], np.array([[3]], np.int8))
    assert_same(variables["m"][:].toarray(), np.eye(2))
    with pytest.raises(KeyError, match="'c', 's', 'm'"):
        variables["other"]
    with pytest.raises(IndexError, match="shape"):
        variables["c"][0, 3]


def test_references_are_resolved_on_demand_and_bad_ones_named(tmp_path):
    def cells(file):
        cell = file.create_dataset("c", (3, 1), h5py.ref_dtype)
        cell.attrs["MATLAB_class"] = np.bytes_("cell")
        table = put_matlab(file, "t", np.arange(6, dtype="u4"))
        table.attrs.update({"MATLAB_class": np.bytes_("table"), "MATLAB_object_decode": 3})
        cell[:, 0] = [put_matlab(file, "#refs#/a", "fine").ref, table.ref, cell.ref]

    variables = anyrec.arrays(write_v73(tmp_path / "a.mat", {}, cells))
    assert list(variables) == ["c", "t"]
    assert (variables["c"][0, 0], variables["c"][0, 1].matlab_class) == ("fine", "table")
    with pytest.raises(anyrec.FormatError, match="class table"):
        variables["t"][:]
    with pytest.raises(anyrec.DataError, match="contain themselves"):
        variables["c"][0, 2]


def test_a_cells_elements_follow_their_class_and_stay_in_the_file(tmp_path):
    values = [numbers(2, 3, 4, dtype=dtype) for dtype in ("f8", "f4", "u1", "i8")]
    (secret := tmp_path / "secret").write_bytes(bytes(8))

    def cells(file):
        nodes = [put_matlab(file, f"#refs#/{at}", value) for at, value in enumerate([*values, values[2], values[2]])]
        nodes[4].attrs["MATLAB_class"], nodes[5].attrs["MATLAB_class"] = np.bytes_("double"), np.bytes_("logical")
        nodes.append(put_matlab(file, "#refs#/outside", np.ones(8, "u1"), external=secret))
        put_matlab(file, "c", np.array([node.ref for node in nodes], h5py.ref_dtype)).attrs["MATLAB_class"] = b"cell"

    cell = anyrec.arrays(write_v73(tmp_path / "a.mat", {}, cells))["c"]
    assert_same(list(cell[0, :6]), [*values, values[2].astype("f8"), values[2].astype(bool)])
    with pytest.raises(anyrec.FormatError, match="other files"):
        cell[0, 6]
