"""`write_batch` gives what `write` gives sample by sample, and takes a batch whole or not at all."""

import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import FORMATS, assert_same, picture_file

every_format = pytest.mark.parametrize("suffix", FORMATS)


def table(count):
    rng = np.random.default_rng(0)
    return {
        "image": [picture_file(at, "JPEG") for at in range(count)],
        "label": rng.integers(5, size=count),
        "huge": np.full(count, 2**64 - 1, np.uint64),
        "swapped": rng.random(count).astype(">f4"),
        "flag": rng.integers(3, size=count).astype("u1").view(bool),
        "vector": rng.random((count, 6), "f4")[:, ::2],
        "zeros": np.zeros((count, 2), "i2"),
        "matrix": np.asfortranarray(rng.integers(9, size=(count, 2, 3)).astype(">i4")),
        "flags": rng.random((count, 3)) > 0.5,
        "complex": rng.random((count, 2)) * 1j,
        "empty": np.zeros((count, 0)),
        "ragged": [np.arange(at + 1) for at in range(count)],
        "text": np.array([f"text {at}" for at in range(count)]),
        "things": [{"at": at} for at in range(count)],
    }


@every_format
@pytest.mark.parametrize("keys", [None, [f"key{at}" for at in range(9)], np.arange(9)[::-1]])
def test_batches_equal_single_samples(tmp_path, monkeypatch, suffix, keys):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 3)
    columns = table(9)
    with anyrec.Writer(tmp_path / f"single{suffix}") as writer:
        for at in range(9):
            writer.write({name: column[at] for name, column in columns.items()}, None if keys is None else keys[at])
    with anyrec.Writer(tmp_path / f"batches{suffix}") as writer:
        for part in (slice(0, 0), slice(0, 1), slice(1, 2), slice(2, 9)):
            batch = {name: column[part] for name, column in columns.items()}
            writer.write_batch(batch, None if keys is None else keys[part])
    single, batches = (anyrec.open(tmp_path / f"{name}{suffix}") for name in ("single", "batches"))
    assert batches.source.info.manifest.fields == single.source.info.manifest.fields
    assert list(batches.keys) == list(single.keys)
    for at in range(9):
        assert_same(batches[at], single[at])
        assert np.array_equal(batches[at]["matrix"], columns["matrix"][at])


@every_format
def test_a_batch_is_copied(tmp_path, suffix):
    columns = {"number": np.arange(2.0), "listed": [1, 2], "vector": np.ones((2, 2))}
    with anyrec.Writer(tmp_path / f"out{suffix}") as writer:
        writer.write_batch(columns)
        writer.write_batch(columns)
        columns["number"][:] = columns["vector"][:] = 7
    assert columns["listed"] == [1, 2]
    assert_same(anyrec.open(writer.path)[3], {"number": 1.0, "listed": 2, "vector": np.ones(2)})


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"x": [1, 2, 3, "four", 5]}, None, "sample 5: the field 'x' held number"),
        ({"x": np.array([1, 2**60, 3])}, None, "sample 3: .*rounded"),
        ({"x": np.array([1, 2, -(2**60)])}, [7, 8, 9], "key 9: .*rounded"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, None, "sample 3: .*masked"),
        ({"x": np.zeros((2, 2))}, None, "sample 2: the field 'x' held number"),
        ({"x": [1, 2, 3, 4]}, [7, 8, 7, 9], "the key 7 is taken"),
        ({"x": [1, 2, 3]}, [7, 1, 8], "the key 1 is taken"),
        ({"y": [1]}, None, "sample 2: the sample has the fields"),
        ({"x": [1, 2]}, [7], "lengths"),
        ({"x": [1, 2], "y": [1]}, None, "lengths"),
        ({"x": "12"}, None, "an array or a list"),
        ({"x": [1, 2]}, "ab", "an array or a list"),
        ([{"x": 1}], None, "a batch is a dict"),
    ],
)
def test_a_refused_batch_leaves_no_trace(tmp_path, monkeypatch, columns, keys, message):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 3)
    with anyrec.Writer(tmp_path / "out.rec") as writer:
        writer.write_batch({"x": np.array([0.5, 1.5])})
        with pytest.raises(anyrec.DataError, match=message):
            writer.write_batch(columns, keys)
        writer.write_batch({"x": [2.5, 3.5]}, [7, 8])
    ds = anyrec.open(writer.path)
    assert list(ds.keys) == [0, 1, 7, 8]
    assert ds.column("x").tolist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize(("suffix", "taken", "free"), [(".rec", 4, 40), (".lmdb", "0000000004", "4")])
def test_a_resumed_job_knows_its_positions_as_keys(tmp_path, monkeypatch, suffix, taken, free):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 3)
    path = tmp_path / f"out{suffix}"
    writer = anyrec.Writer(path, job="numbers")
    writer.write_batch({"x": np.arange(7)})
    writer.abort()
    with anyrec.Writer(path, job="numbers") as writer:
        assert writer.done == 7
        with pytest.raises(anyrec.DataError, match="is taken"):
            writer.write({"x": 7}, taken)
        writer.write({"x": 7}, free)
    assert anyrec.open(path).column("x").tolist() == list(range(8))


def test_a_batch_may_hold_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    with anyrec.Writer(tmp_path / "out.h5") as writer:
        writer.write_batch({"x": torch.ones(3, 2, dtype=torch.bfloat16)}, torch.arange(5, 8))
    assert_same(anyrec.open(writer.path).by_key(7), {"x": np.ones(2, "f4")})


@every_format
def test_a_table_of_a_thousand_columns_converts(tmp_path, suffix):
    with anyrec.Writer(tmp_path / "wide.rec") as writer:
        writer.write_batch({f"x{at}": np.arange(3) + at for at in range(1000)})
    anyrec.convert(writer.path, tmp_path / f"out{suffix}")
    assert anyrec.open(tmp_path / f"out{suffix}")[2]["x999"] == 1001


@pytest.mark.parametrize("others", [{}, {"large": np.arange(70 * 513.0).reshape(70, 513)}])
def test_hdf5_gives_chunks_only_to_large_samples(tmp_path, monkeypatch, others):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 50)
    columns = {name: table(70)[name] for name in ("label", "flag", "vector", "matrix", "flags", "complex")} | others
    with anyrec.Writer(tmp_path / "a.h5") as writer:
        writer.write_batch(columns)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_equal({name: file[name][:] for name in columns}, columns)
        assert [name for name in columns if file[name].chunks] == list(others)
