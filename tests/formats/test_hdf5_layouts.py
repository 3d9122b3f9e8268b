"""The direct reads of HDF5 arrays give what h5py gives, however the array is laid out."""

import ctypes
import random

import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import assert_same

DTYPES = ["u1", "<i2", ">i4", "<f2", "<f4", ">f8", "<c8", "?"]
FILTERS = [{}, {}, {"compression": "gzip"}, {"compression": "gzip"}, {"compression": "gzip"}, {"compression": "lzf"},
           {"compression": "gzip", "shuffle": True}, {"fletcher32": True}]  # fmt: skip
FILL_TIMES = [h5py.h5d.FILL_TIME_IFSET, h5py.h5d.FILL_TIME_ALLOC, h5py.h5d.FILL_TIME_NEVER]
DONT_FILTER_PARTIAL_CHUNKS = 2


def leave_edge_chunks_unfiltered(properties):
    """h5py does not wrap this option of HDF5's."""
    library = ctypes.CDLL(h5py.h5p.__file__)
    assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), DONT_FILTER_PARTIAL_CHUNKS) == 0


def random_array(file, rng):
    """Creates `x` in a random layout, and writes all, some or none of it."""
    shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
    dtype = np.dtype(rng.choice(DTYPES))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options = {}
    layout = rng.choice(["compact", "contiguous", "fixed", "limited", "one unlimited", "one unlimited", "unlimited"])
    if layout == "compact":
        shape = shape[:3]
        properties.set_layout(h5py.h5d.COMPACT)
    elif layout != "contiguous":
        limits = list(shape)
        if layout != "fixed":
            limits = [side + rng.choice([0, 0, 3, 10]) for side in shape]
        if layout == "unlimited":
            limits = [rng.choice([None, None, limit]) for limit in limits]
        if layout == "one unlimited":
            limits[rng.randrange(len(shape))] = None
        chunks = tuple(rng.choice([1, side, rng.randint(1, side)]) for side in shape)
        options = {"chunks": chunks, "maxshape": tuple(limits), **rng.choice(FILTERS)}
        if rng.random() < 0.2:
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    if dtype.kind in "iuf" and rng.random() < 0.6:
        options["fillvalue"] = 7
    array = file.create_dataset("x", shape, dtype, dcpl=properties, **options)
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, rng.choice([2, 200]), shape).astype(dtype)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        starts = [rng.choice([0, rng.randrange(side)]) for side in shape]
        box = tuple(
            slice(start, rng.choice([side, rng.randint(start + 1, side)])) for start, side in zip(starts, shape)
        )
        array[box] = values[box]
    if array.chunks and rng.random() < 0.3:
        array.resize([rng.randint(1, limit or 12) for limit in array.maxshape])


def assert_reads_as_h5py(path, rng):
    with h5py.File(path) as file:
        whole = file["x"][...]
    whole = whole.astype(whole.dtype.newbyteorder("="))
    assert_same(anyrec.arrays(path)["x"][...], whole)
    for axis in range(whole.ndim):
        wanted = np.moveaxis(whole, axis, 0)
        rows = rng.choices(range(len(wanted)), k=5) + list(range(len(wanted)))
        with anyrec.open(path, sample_axis=axis, cache=rng.random() < 0.25) as ds:
            assert_same(ds.read(rows)["x"], wanted[rows])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("libver", ["earliest", "v108", "latest"])
def test_random_layouts_read_as_in_h5py(tmp_path, libver, seed):
    for number in range(10):
        rng = random.Random(f"{libver} {seed} {number}")
        path = tmp_path / f"{number}.h5"
        with h5py.File(path, "w", libver=(libver, "latest"), userblock_size=rng.choice([0, 0, 512, 2048])) as file:
            random_array(file, rng)
        assert_reads_as_h5py(path, rng)


@pytest.mark.slow
@pytest.mark.parametrize("written", [np.s_[...], np.s_[:, :, :2], np.s_[:4, :3], np.s_[4:, 3:6, 1]], ids=str)
@pytest.mark.parametrize("maxshape", [(None, 9, 10), (8, None, 10), (8, 9, None), (20, None, 15), (20, 13, None)])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_arrays_that_grow_along_any_axis(tmp_path, libver, maxshape, written):
    values = np.arange(1, 721, dtype="f4").reshape(8, 9, 10)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("x", values.shape, "f4", chunks=(4, 3, 1), maxshape=maxshape)[written] = values[written]
    assert_reads_as_h5py(tmp_path / "a.h5", random.Random(0))


@pytest.mark.parametrize("fill_time", FILL_TIMES)
@pytest.mark.parametrize("chunks", [None, (3, 4)])
def test_what_was_never_written_behind_a_user_block(tmp_path, chunks, fill_time):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_fill_value(np.array(7, "f4"))
    properties.set_fill_time(fill_time)
    if chunks:
        properties.set_chunk(chunks)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple((12, 4)), properties)
        if chunks:
            file["x"][3:6] = 1
    assert_reads_as_h5py(tmp_path / "a.h5", random.Random(0))


def test_chunks_that_skipped_the_filter(tmp_path):
    values = np.arange(70, dtype="<i4").reshape(10, 7)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((4, 4))
    properties.set_deflate(4)
    leave_edge_chunks_unfiltered(properties)
    with h5py.File(tmp_path / "edges.h5", "w", libver="latest") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, h5py.h5s.create_simple(values.shape), properties)
        file["x"][...] = values
    with h5py.File(tmp_path / "masked.h5", "w") as file:
        array = file.create_dataset("x", values.shape, values.dtype, chunks=(5, 7), compression="gzip")
        array[:5] = values[:5]
        array.id.write_direct_chunk((5, 0), values[5:].tobytes(), filter_mask=1)
    for name in ("edges.h5", "masked.h5"):
        assert_same(anyrec.open(tmp_path / name, sample_axis=0).read(range(10))["x"], values)
