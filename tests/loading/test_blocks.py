"""`shuffle="blocks"`."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyrec
from tests.helpers import cli
from tests.servers import http_server

GROUP = 50
SAMPLE_BYTES = 2000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    columns = {"id": range(2003), "blob": [b"\xff" + rng.bytes(SAMPLE_BYTES) for _ in range(2003)]}
    pq.write_table(pa.table(columns), path := tmp_path_factory.mktemp("blocks") / "a.parquet", row_group_size=GROUP)
    return path


def loader(ds, batch_size=16, **options):
    options = {"window_bytes": 8 * GROUP * SAMPLE_BYTES, "with_index": True} | options
    return anyrec.Loader(ds, batch_size, shuffle="blocks", **options)


def ids(batches):
    found = []
    for batch in batches:
        assert batch["id"].tolist() == batch["index"].tolist()
        found += batch["id"][~batch.get("padding", np.zeros(len(batch["id"]), bool))].tolist()
    return found


def test_blocks_are_shuffled_and_then_their_samples(path):
    batches = loader(anyrec.open(path))
    first, second = ids(batches), ids(batches)
    assert sorted(first) == sorted(second) == list(range(2003))
    assert {at // GROUP for at in first[:100]} != {at // GROUP for at in second[:100]}
    assert 2 < len({at // GROUP for at in first[:100]}) < 7
    assert np.mean(np.diff(first) == 1) < 0.05
    assert ids(loader(anyrec.open(path), workers=2)) == first


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_each_block_is_read_once(path, monkeypatch, workers, is_mapped):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http_server(path.parent) as server:
        ds = anyrec.open(f"{server.url}/a.parquet")
        if is_mapped:
            ds = ds.as_tuple("blob", "id").map(lambda pair: {"id": pair[1]}).map(dict)
        batches = loader(ds, workers=workers, transform=dict if is_mapped else None)
        server.ranges.clear()
        assert len(ids(batches)) == 2003
    assert sum(end - start for _, start, end in server.ranges) < 1.15 * path.stat().st_size


def test_ranks_read_different_blocks(path):
    shares = [ids(loader(anyrec.open(path), rank=rank, world_size=4)) for rank in range(4)]
    assert sorted(sum(shares, [])) == list(range(2003))  # noqa: RUF017
    readers = Counter(block for share in shares for block in {at // GROUP for at in share[:-16]})
    assert sum(count > 1 for count in readers.values()) <= 3


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([7, 64]), st.sampled_from([7, 64]), st.integers(1, 9))
def test_a_state_resumes_exactly_on_any_ranks(path, ranks, new_ranks, batch_size, new_batch_size, steps):
    ds = anyrec.open(path, fields=["id"])[:1990]
    options = {"window_bytes": 30_000}
    loaders = [loader(ds, batch_size, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    seen = [at for each in loaders for at in ids(islice(each, steps))]
    resumed = [loader(ds, new_batch_size, rank=rank, world_size=new_ranks) for rank in range(new_ranks)]
    for each in resumed:
        each.load_state_dict(loaders[0].state_dict())
    rest = list(map(ids, resumed))
    assert sorted(seen + [at for share in rest for at in share]) == list(range(1990))
    if (ranks, batch_size) == (new_ranks, new_batch_size):
        whole = ids(loader(ds, batch_size, rank=0, world_size=ranks, **options))
        assert rest[0] == whole[steps * batch_size :]


def test_a_state_of_another_order_is_refused(path):
    ds = anyrec.open(path)
    with pytest.raises(anyrec.UsageError, match="order|shuffle"):
        loader(ds).load_state_dict(anyrec.Loader(ds, 16, shuffle=True).state_dict())


def test_views_and_joins(path):
    ds = anyrec.open(path)
    for view in (ds[::-3], anyrec.concat([ds[:70], ds[900:]]), ds.map(dict), ds[:0]):
        found = [at for batch in loader(view) for at in batch["id"].tolist()]
        assert sorted(found) == sorted(view.column("id"))


def test_info_and_bench_name_it_where_a_global_shuffle_reads_too_much(path, monkeypatch):
    assert "shuffle" not in cli("info", path).out
    monkeypatch.setattr("anyrec.loading.windows.DEFAULT_WINDOW_BYTES", 100_000)
    assert 'shuffle="blocks"' in cli("info", path).out
    assert 'shuffle="blocks"' in cli("bench", path, "--seconds", 0.1).out
