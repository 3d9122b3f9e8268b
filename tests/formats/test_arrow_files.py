"""Arrow's files, against pyarrow and `datasets`."""

import os

import numpy as np
import pytest

import anyrec
from anyrec.storage.local import LocalFile
from tests.helpers import FIXTURES, assert_same, picture_file, python

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

END = b"\xff" * 4 + bytes(4)


def write(path, table, new=pa.ipc.new_stream, rows=7, **options):
    with new(str(path), table.schema, **options) as writer:
        writer.write_table(table, rows)
    return path


def table_of_all_types(count=50):
    def column(make, kind=None):
        return pa.array([None if at % 5 == 1 and at > 10 else make(at) for at in range(count)], kind)

    columns = {
        "null": pa.nulls(count),
        "bool": column(lambda at: at % 3 == 0),
        "number": column(int, pa.int16()),
        "text": column(lambda at: "猫" * (at % 4)),
        "large": column(lambda at: b"x" * at, pa.large_binary()),
        "fixed": column(lambda at: b"%03d" % at, pa.binary(3)),
        "time": column(int, pa.timestamp("s")),
        "lists": column(lambda at: [[at, None], [], None][: at % 4], pa.large_list(pa.list_(pa.int8()))),
        "flags": column(lambda at: [own % 3 == 0 for own in range(at)]),
        "pair": pa.array([[at, -at] for at in range(count)], pa.list_(pa.float32(), 2)),
        "struct": column(lambda at: {"a": [str(at)] * (at % 2), "b": {"c": at % 2 or None}}),
        "map": column(lambda at: [("k", at)], pa.map_(pa.string(), pa.int64())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(count * 6).reshape(count, 2, 3)),
    }
    return pa.table(columns)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("rows", [1, 11, 50])
def test_values_are_those_of_parquet(tmp_path, new, rows):
    table = table_of_all_types()
    pq.write_table(table, tmp_path / "a.parquet")
    wanted = anyrec.open(tmp_path / "a.parquet")
    ds = anyrec.open(write(tmp_path / "a.arrow", table, new, rows))
    picks = np.random.default_rng(0).integers(0, 50, 80).tolist()
    assert ds.schema == wanted.schema
    np.testing.assert_equal(ds.__getitems__(picks), wanted.__getitems__(picks))
    np.testing.assert_equal([ds[at] for at in range(50)], [wanted[at] for at in range(50)])


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"])
def test_numbers_keep_their_type_and_order(tmp_path, dtype):
    values = np.random.default_rng(0).integers(0, 3, 50).astype(dtype)
    ds = anyrec.open(write(tmp_path / "a.arrow", pa.table({"x": values})))
    picks = [5, 6, 7, 8, 8, 0, 1, 49, 48]
    assert_same(ds.column("x"), values)
    assert_same(ds.read(picks)["x"], values[picks])


@pytest.mark.slow
def test_numbers_do_not_load_pandas(tmp_path):
    pytest.importorskip("pandas")
    table = pa.table({"label": [1, 2, 3], "flag": [True, False, True], "ids": [[1], [], [2, 3]], "gap": [1, None, 2]})
    pq.write_table(table, tmp_path / "a.parquet")
    code = """
import anyrec, sys
for ds in map(anyrec.open, sys.argv[1:]):
    ds[0], ds.read([2, 0]), ds.column("label"), list(ds)
print("pandas" in sys.modules)
"""
    assert python(code, tmp_path / "a.parquet", write(tmp_path / "a.arrow", table)) == "False\n"


def test_features_are_those_of_parquet():
    ds = anyrec.open(FIXTURES / "containers/small.arrow")
    assert ds.classes == ["cat", "dog"]
    assert_same(list(ds), list(anyrec.open(FIXTURES / "containers/hub.parquet")))


def test_a_row_costs_only_its_own_bytes(tmp_path, monkeypatch):
    ds = anyrec.open(write(tmp_path / "a.arrow", pa.table({"text": ["x" * 100] * 1000}), rows=1000))
    read = LocalFile.read_many
    sizes = []
    monkeypatch.setattr(LocalFile, "read_many", lambda file, at, own: sizes.extend(own) or read(file, at, own))
    assert ds[500] == {"text": "x" * 100}
    assert sum(sizes) == 108


def test_a_cut_file_is_an_error(tmp_path):
    path = write(tmp_path / "a.arrow", table_of_all_types())
    ds = anyrec.open(path)
    os.truncate(path, path.stat().st_size - len(END))  # between two messages
    with pytest.raises(anyrec.DataError, match="cut short"):
        anyrec.open(path)
    os.truncate(path, 100)
    with pytest.raises(anyrec.Error):
        ds[49]


def test_a_second_stream_is_not_passed_over(tmp_path):
    path = write(tmp_path / "a.arrow", table_of_all_types())
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(anyrec.DataError, match="more bytes follow"):
        anyrec.open(path)


@pytest.mark.parametrize("offset", [-1, 1, 1000])
def test_a_false_offset_is_an_error(tmp_path, offset):
    path = write(tmp_path / "a.arrow", pa.table({"text": ["abc", "de"]}))
    path.write_bytes(path.read_bytes().replace(np.int32([0, 3, 5]).tobytes(), np.int32([0, 3, offset]).tobytes()))
    with pytest.raises(anyrec.DataError, match="'text'"):
        anyrec.open(path)[1]


def test_what_datasets_does_not_write_is_refused(tmp_path):
    text = pa.array(["a", "b"])
    write(tmp_path / "a.arrow", pa.table({"x": text}), options=pa.ipc.IpcWriteOptions(compression="lz4"))
    write(tmp_path / "b.arrow", pa.table({"x": text.dictionary_encode()}))
    for path in tmp_path.iterdir():
        with pytest.raises(anyrec.FormatError, match="as Parquet"):
            anyrec.open(path)


@pytest.mark.slow
def test_a_folder_that_datasets_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    rows = [{"image": {"bytes": picture_file(at), "path": None}, "label": at % 3} for at in range(12)]
    whole = datasets.Dataset.from_list(rows, features)
    splits = {"train": whole.shuffle(0), "test": whole.select([3, 1]), "unsupervised": whole.select([5, 6, 7])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards=dict.fromkeys(splits, 2))
    saved = datasets.load_from_disk(tmp_path)
    saved.map(lambda row: {"label": 0})  # which leaves cache files beside the data
    for split, wanted in saved.items():
        for ds in (anyrec.open(tmp_path, split=split), anyrec.open(tmp_path / split)):
            assert ds.classes == ["a", "b", "c"]
            np.testing.assert_equal(list(ds), [row | {"image": np.asarray(row["image"])} for row in wanted])
    with pytest.raises(anyrec.UsageError, match="split='train'"):
        anyrec.open(tmp_path)
    for shard in tmp_path.glob("test/*.arrow"):
        shard.unlink()
    with pytest.raises(anyrec.DataError, match="missing"):
        anyrec.open(tmp_path / "test")
    whole.select([]).save_to_disk(tmp_path / "empty", num_shards=0)
    with pytest.raises(anyrec.FormatError, match="without any rows"):
        anyrec.open(tmp_path / "empty")
