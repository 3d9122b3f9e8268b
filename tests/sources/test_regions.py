"""Crops and patches of large arrays equal those of the whole, and read no more than they keep."""

import os
import pickle

import deflate
import h5py
import numpy as np
import pytest
import scipy.io

import anyrec
from anyrec import ops
from tests.array_files import write_h5, write_v73
from tests.helpers import assert_same, encoded, flip_bit, pixels, write
from tests.servers import http_server

SHAPE = (3, 300, 250)  # a sample is large enough to be read in parts
GZIP = {"compression": "gzip", "compression_opts": 1}


def values(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def rows(path, x, **options):
    return anyrec.open(write_h5(path, {"x": x}, **options), sample_axis=0)


def one(path, variables, **options):
    return anyrec.open(write_h5(path, variables, **options), sample_axis="file")


def groups(path, x):
    with h5py.File(path, "w") as file:
        for number, sample in enumerate(x):
            file.create_dataset(f"case_{number}/x", data=sample, chunks=(64, 64), **GZIP)
    return anyrec.open(path, dialect="groups")


def packed(path, x):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=(2 * x).astype(">i4"), chunks=(1, 50, 70)).attrs["scale_factor"] = 0.5
    return anyrec.open(path, sample_axis=0)


def old_matlab(path, x):
    scipy.io.savemat(path, {"x": x}, appendmat=False)
    return anyrec.open(path, sample_axis=0)


def npz(path, x):
    np.savez(path.with_suffix(".npz"), x=x)
    return anyrec.open(path.with_suffix(".npz"), sample_axis=0)


def files(path, x, **options):
    paths = [write_h5(f"{path}{number}.h5", {"x": sample}) for number, sample in enumerate(x)]
    return anyrec.open(paths, sample_axis="file", **options)


LAYOUTS = {
    "contiguous": rows,
    "big-endian": lambda path, x: rows(path, x.astype(">f4")),
    "chunks": lambda path, x: rows(path, x, chunks=(1, 300, 250)),
    "gzip": lambda path, x: rows(path, x, chunks=(1, 64, 48), shuffle=True, **GZIP),
    "deep": lambda path, x: rows(path, x, chunks=(2, 32, 32), **GZIP),
    "packed": packed,
    "matlab": lambda path, x: anyrec.open(write_v73(path, {"x": x.transpose(1, 2, 0)}), sample_axis=2),
    "matlab chunks": lambda path, x: anyrec.open(write_v73(path, {"x": x}, chunks=(40, 40, 1)), sample_axis=0),
    "old matlab": old_matlab,
    "npz": npz,
    "fortran": lambda path, x: npz(path, np.asfortranarray(x)),
    "groups": groups,
    "files": files,
    "cached": lambda path, x: anyrec.open(write_h5(path, {"x": x}, **GZIP), sample_axis=0, cache=True),
    "written": lambda path, x: anyrec.open(write(path.with_suffix(".rec"), [{"x": sample} for sample in x])),
}


@pytest.fixture
def read_bytes(monkeypatch):
    sizes = []
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda number, size, at: sizes.append(size) or pread(number, size, at))
    monkeypatch.setattr(os, "preadv", lambda number, to, *rest: sizes.append(len(to[0])) or preadv(number, to, *rest))
    return sizes


@pytest.fixture
def inflated(monkeypatch):
    calls = []
    inflate = deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", lambda *given: calls.append(1) or inflate(*given))
    return calls


def loaded(ds, **options):
    return list(anyrec.Loader(ds, 4, **{"shuffle": True, "with_index": True} | options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_crops_and_patches_equal_those_of_the_whole(layout, tmp_path):
    x = values(*SHAPE)
    ds = LAYOUTS[layout](tmp_path / "a.h5", x)
    random = np.random.default_rng(0)
    for seed in range(4):
        size = random.integers(1, 250, 2).tolist()
        steps = [ops.RandomFlip(), ops.RandomCrop(size, padding=9 * seed), ops.Resize(20)][: 2 + seed % 2]
        whole = ds.map(dict)
        assert_same(loaded(ds, ops={"x": steps}, seed=seed), loaded(whole, ops={"x": steps}, seed=seed))
    patches = ds.with_columns(case=np.arange(3)).patches((120, 90), (100, 170))
    assert len(patches) == 3 * 3 * 2
    for patch in patches:
        top, left = patch["corner"]
        assert np.array_equal(patch["x"], x[patch["case"], top : top + 120, left : left + 90])


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 4, 5)}, {"chunks": (2, 9, 3), **GZIP}], ids=str)
@pytest.mark.parametrize("writer", [write_h5, write_v73])
def test_slices_of_a_variable_equal_numpys(writer, options, tmp_path):
    x = values(9, 11, 10)
    variable = anyrec.arrays(writer(tmp_path / "a.mat", {"x": x}, **options))["x"]
    random = np.random.default_rng(0)
    for _ in range(200):
        bounds = random.integers(-12, 12, (3, 2)).tolist()
        index = [slice(*pair, int(random.choice([1, 1, 2, 7, -1, -3]))) for pair in bounds]
        index[random.integers(3)] = [slice(None), 4][random.integers(2)]
        found = variable[tuple(index)]
        assert_same(found, x[tuple(index)])
        found[...] = -1  # which later reads must not see


def test_a_long_run_with_gaps_is_read_in_pieces(tmp_path, read_bytes):
    x = np.resize(values(251, dtype="uint8"), (1, 4500, 4000))
    assert_same(anyrec.arrays(write_h5(tmp_path / "a.h5", {"x": x}))["x"][:, :, ::999], x[:, :, ::999])
    assert max(read_bytes) < x.nbytes - 4000


@pytest.mark.parametrize("layout", ["contiguous", "chunks", "gzip", "deep", "packed", "matlab", "groups", "files"])
def test_a_crop_reads_little_also_through_views(layout, tmp_path, read_bytes):
    ds = LAYOUTS[layout](tmp_path / "a.h5", values(*SHAPE))
    joined = anyrec.concat([ds, ds]).select([0, 4, 2]).with_columns(weight=np.ones(3))
    loader = anyrec.Loader(anyrec.zip(a=joined, b=joined), 3, ops={("a_x", "b_x"): ops.CenterCrop(8)})
    list(loader)  # which lists the chunks
    read_bytes.clear()
    (batch,) = loader
    assert np.array_equal(batch["b_x"], values(*SHAPE)[:, 146:154, 121:129])
    assert sum(read_bytes) < 2 * (tmp_path / ("a.h50.h5" if layout == "files" else "a.h5")).stat().st_size / 4


def test_cached_arrays_of_different_sizes_are_cropped(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", [{"x": values(300 + n, 250)} for n in range(3)]), cache=True)
    steps = {"x": ops.RandomCrop(30)}
    assert_same(loaded(ds, ops=steps), loaded(ds.map(dict), ops=steps))


def test_large_rows_without_pixels_follow_a_clip(tmp_path):
    variables = {"clip": values(2, 20, 64, 64), "features": values(2, 20, 4000)}
    ds = anyrec.open(write_h5(tmp_path / "a.h5", variables), sample_axis=0)
    steps = {("clip", "features"): ops.Frames(3)}
    assert_same(loaded(ds, ops=steps), loaded(ds.map(dict), ops=steps))


def test_a_crop_of_what_anyrec_wrote_is_checked_whole(tmp_path):
    x = values(*SHAPE)
    path = write(tmp_path / "a.h5", [{"x": sample} for sample in x])
    flip_bit(path, path.read_bytes().index(x[2, -1].tobytes()))
    with pytest.raises(anyrec.DataError, match="checksum"):
        loaded(anyrec.open(path), ops={"x": ops.CenterCrop(8)})
    with pytest.raises(anyrec.DataError, match="checksum"):
        anyrec.open(path).patches(50)[60]


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 64, 64), **GZIP}], ids=str)
def test_a_file_that_is_cut_while_open_is_an_error(options, tmp_path):
    patches = rows(tmp_path / "a.h5", values(*SHAPE), **options).patches(20)
    patches[-1]
    os.truncate(tmp_path / "a.h5", 4096)
    with pytest.raises(anyrec.Error, match="changed"):
        patches[-1]


def test_a_damaged_chunk_fails_only_its_patches(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": values(64, 64)}, chunks=(32, 32), **GZIP)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(3).byte_offset
    flip_bit(path, offset + 30)
    patches = anyrec.open(path, sample_axis="file").patches(16)
    assert sum(batch["padding"].sum() for batch in loaded(patches, on_error="skip")) == 4


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("axis, size", [("file", (3, 20, 20)), (0, 20)])
def test_shared_chunks_are_inflated_once(axis, size, shuffle, tmp_path, inflated):
    path = write_h5(tmp_path / "a.h5", {"x": values(8, 64, 64)}, chunks=(4, 32, 64), **GZIP)
    patches = anyrec.open(path, sample_axis=axis).patches(size, 10)
    inflated.clear()
    loaded(patches, shuffle=shuffle, threads=3)
    assert len(inflated) == 4
    loaded(patches, shuffle=shuffle, window_bytes=20_000)  # less than a chunk
    assert len(inflated) > 2 * 4


def test_crops_inflate_only_their_chunks_where_samples_share_them(tmp_path, inflated):
    ds = rows(tmp_path / "a.h5", values(8, 300, 250), chunks=(4, 50, 50), **GZIP)
    loader = anyrec.Loader(ds, 2, shuffle=True, ops={"x": ops.CenterCrop(10)})
    inflated.clear()
    list(loader)
    assert len(inflated) == 2 * 2


def test_patches_in_time_and_space_take_variables_of_other_axes_along(tmp_path):
    variables = {"t": values(10, 20, 30), "u": values(10, 5, 20, 30), "land": values(20, 30), "time": values(10)}
    ds = one(tmp_path / "a.h5", variables)
    with pytest.raises(anyrec.UsageError, match=r"'land' is \[20, 30\].*axes="):
        ds.patches((4, 8, 8))
    patches = ds.patches((4, 8, 8), (3, 12, 22), axes={"u": (0, -2, -1), "land": (None, 0, 1)})
    assert patches.column("corner").tolist() == [[t, y, x] for t in (0, 3, 6) for y in (0, 12) for x in (0, 22)]
    assert patches.schema["u"].shape == (4, 5, 8, 8)
    last = pickle.loads(pickle.dumps(patches))[-1]
    assert_same(last["t"], variables["t"][6:, 12:, 22:])
    assert_same(last["u"], variables["u"][6:, :, 12:, 22:])
    assert_same(last["land"], variables["land"][12:, 22:])
    assert_same(last["time"], variables["time"])


def test_pictures_of_different_sizes_give_patches_that_belong_to_the_caller(tmp_path):
    images = [pixels(0, (24, 32)), pixels(1, (16, 40))]
    path = write(tmp_path / "a.rec", [{"image": encoded(image), "label": n} for n, image in enumerate(images)])
    patches = anyrec.open(path).patches(16)
    patches[0]["image"][:] = 0
    assert patches.column("label").tolist() == [0] * 4 + [1] * 3
    for patch in patches:
        top, left = patch["corner"]
        assert_same(patch["image"], images[patch["label"]][top : top + 16, left : left + 16])


@pytest.mark.parametrize(
    "variables, arguments, message",
    [
        ({"x": values(20, 20), "y": values(10, 10)}, (8,), "differ in the sides"),
        ({"x": values(20, 6)}, (8,), "no patch of"),
        ({"x": values(20)}, (8,), "no patch of"),
        ({"x": values(9, 20, 20)}, (8,), "does not say where"),
        ({"x": values(20, 20)}, (0,), "size is a whole number"),
        ({"x": values(20, 20)}, ((),), "size is a whole number"),
        ({"x": values(20, 20)}, (8, (1, 2, 3)), "stride is a whole number"),
        ({"x": values(20, 20), "corner": values(2)}, (8,), "adds a field 'corner'"),
    ],
)
def test_unclear_patches_are_refused(variables, arguments, message, tmp_path):
    with pytest.raises(anyrec.UsageError, match=message):
        one(tmp_path / "a.h5", variables).patches(*arguments)


@pytest.fixture
def scans(tmp_path):
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        for number in range(2):
            volume = values(10 + number, 24, 20) + number
            file[f"case_{number}/volume"] = volume
            file.create_dataset(f"case_{number}/mask", data=volume.astype(int) % 5, **GZIP)
    return tmp_path / "scans.h5"


def test_the_recipes_patches_are_what_h5py_slices(scans):
    ds = anyrec.open(scans).with_columns(case=np.arange(2)).patches((8, 16, 16), (4, 8, 8))
    with h5py.File(scans) as file:
        for batch in loaded(ds, ops={("volume", "mask"): ops.CenterCrop((4, 8, 8))}):
            for at, (z, y, x) in enumerate(batch["corner"] + (2, 4, 4)):
                for name in ("volume", "mask"):
                    assert_same(
                        batch[name][at], file[f"case_{batch['case'][at]}/{name}"][z : z + 4, y : y + 8, x : x + 8]
                    )


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_patches_repeat_on_threads_workers_and_ranks_and_after_a_resume(scans, shuffle):
    ds = anyrec.open(scans).patches((8, 16, 16), (4, 8, 8))
    steps = [ops.RandomCrop((4, 8, 8)), ops.RandomFlip(depth=True)]
    options = {"ops": {("volume", "mask"): steps}, "shuffle": shuffle, "with_index": True}
    expected = loaded(ds, threads=1, **options)
    assert_same(loaded(ds, threads=3, **options), expected)
    assert_same(loaded(ds, workers=2, **options), expected)
    loader, resumed = (anyrec.Loader(ds, 4, **options) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), expected[1:])
    if shuffle is True:
        ranks = [anyrec.Loader(ds, 2, rank=rank, world_size=2, **options) for rank in range(2)]
        for batch, *halves in zip(expected, *ranks):
            assert_same(np.concatenate([half["volume"] for half in halves]), batch["volume"])
    with pytest.raises(anyrec.Error):
        anyrec.Loader(anyrec.open(scans).patches((8, 16, 16), (5, 8, 8)), 4, **options).load_state_dict(
            loader.state_dict()
        )


def test_a_volume_named_label_is_cut_with_its_image(tmp_path):
    ds = one(tmp_path / "a.h5", {"image": values(8, 9, 10), "label": values(8, 9, 10, dtype="int32")})
    patch = ds.with_roles(label="label").patches((4, 5, 6))[-1]
    assert np.array_equal(patch["image"], patch["label"])


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 100, 250)}, {"chunks": (2, 64, 64), **GZIP}], ids=str)
def test_patches_come_from_a_server(options, tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": values(*SHAPE)}, **options)
    with http_server(tmp_path) as server:
        url = f"{server.url}/a.h5"
        near, far = (anyrec.open(where, sample_axis="file").patches((2, 150, 130)) for where in (path, url))
        assert_same(loaded(far), loaded(near))
