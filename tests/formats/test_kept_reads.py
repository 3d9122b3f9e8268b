"""What Parquet and numpy files keep in memory between reads, and Arrow's reads of neighbours."""

import gc
import os

import numpy as np
import pytest

import anyrec
from anyrec.storage.kept import Kept
from anyrec.storage.local import LocalFile

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

COUNT = 60
ORDER = np.random.default_rng(0).permutation(COUNT).tolist()
ROWS = [
    {
        "number": at,
        "gap": [None, at / 2][at % 2],
        "text": [None, "x" * at][at % 3 > 0],
        "tokens": [None, list(range(at % 5))][at % 7 > 0],
        "nested": {"names": ["cat"] * (at % 3)},
    }
    for at in range(COUNT)
]
GRID = np.arange(COUNT * 12).reshape(COUNT, 3, 4)


def plain(sample):
    return {name: getattr(value, "tolist", lambda value=value: value)() for name, value in sample.items()}


@pytest.fixture(params=["parquet", "fortran", "structured"])
def warm(request, tmp_path):
    """A file, its dataset after one shuffled pass, and its samples."""
    path = tmp_path / "a.npy"
    rows = [{"data": grid} for grid in GRID.tolist()]
    if request.param == "parquet":
        path, rows = tmp_path / "a.parquet", ROWS
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7)
    elif request.param == "fortran":
        np.save(path, np.asfortranarray(GRID))
    else:
        np.save(path, np.array(list(enumerate(GRID)), [("number", ">i4"), ("grid", "i8", (3, 4))]))
        rows = [{"number": at, "grid": grid} for at, grid in enumerate(GRID.tolist())]
    ds = anyrec.open(path)
    assert [plain(ds[at]) for at in ORDER] == [rows[at] for at in ORDER]
    return path, ds, rows


@pytest.fixture
def sizes_read(monkeypatch):
    found = []
    read_many = LocalFile.read_many
    monkeypatch.setattr(LocalFile, "read_many", lambda *given: found.extend(given[2]) or read_many(*given))
    monkeypatch.setattr(LocalFile, "read_into", None)
    return found


def test_later_samples_read_no_bytes(warm, sizes_read):
    _, ds, rows = warm
    assert [plain(ds[at]) for at in ORDER] == [rows[at] for at in ORDER]
    assert list(map(plain, ds.__getitems__([40, 3, 40, 1, 59]))) == [rows[at] for at in (40, 3, 40, 1, 59)]
    assert not any(sizes_read)


@pytest.mark.parametrize("positions", [[4], [4, 2], [4, 19]])
def test_values_belong_to_the_caller(warm, positions):
    _, ds, rows = warm
    for value in [*ds.__getitems__(positions)[0].values(), *ds.read(positions).values()]:
        if isinstance(value, np.ndarray):
            value[...] = -1
        elif isinstance(value, dict):
            value["names"].clear()
    assert plain(ds[4]) == rows[4]


@pytest.mark.parametrize("positions", [[4], [4, 19]])
def test_a_changed_file_is_noticed(warm, positions):
    path, ds, _ = warm
    os.utime(path, (1, 1))
    with pytest.raises(anyrec.StorageError, match="changed after it was opened"):
        ds.read(positions)


@pytest.fixture
def shards(tmp_path):
    for number in range(20):
        pq.write_table(pa.table({"x": np.zeros(100_000)}), tmp_path / f"part-{number}.parquet")
    gc.collect()
    return tmp_path


def test_all_shards_together_keep_a_bounded_amount_which_goes_with_them(shards, monkeypatch):
    monkeypatch.setattr("anyrec.storage.kept._claims", Kept(2 << 20))
    before = pa.total_allocated_bytes()
    ds = anyrec.open(shards)
    for position in range(0, len(ds), 100_000):
        assert ds[position] == {"x": 0}
    assert 1 << 20 < pa.total_allocated_bytes() - before < 3 << 20
    del ds
    gc.collect()
    assert pa.total_allocated_bytes() - before < 100_000


def test_a_pass_in_order_and_a_loader_keep_nothing(shards):
    before = pa.total_allocated_bytes()
    ds = anyrec.open(shards / "part-0.parquet")
    ds.column("x")
    assert sum(1 for _ in anyrec.Loader(ds.select(range(0, 1000, 2)), batch_size=100)) == 5
    assert pa.total_allocated_bytes() - before < 100_000


def test_arrow_reads_runs_among_other_rows(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table, 10)
    positions = [3, 4, 5, 5, 16, *range(7, 33), 2, 1]
    samples = anyrec.open(tmp_path / "a.arrow").__getitems__(positions)
    assert list(map(plain, samples)) == [ROWS[at] for at in positions]
