"""What every dataset promises, whatever its format and dialect."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyrec
from tests.containers import archived
from tests.helpers import FIXTURES, FORMATS, PATHS, assert_same, cli, files_in
from tests.servers import http_server


@pytest.fixture(
    params=[*PATHS, *FORMATS, "folder", "list", ".zip"], ids=lambda path: str(path).removeprefix(f"{FIXTURES}{os.sep}")
)
def path(request, tmp_path):
    """A copy in a folder of its own."""
    if request.param in ("folder", "list", ".zip"):
        return unpacked(request.getfixturevalue("tree"), request.param)
    if request.param in FORMATS:
        (tmp_path / "data").mkdir()
        cli("pack", request.getfixturevalue("tree"), tmp_path / "data" / f"packed{request.param}")
        return tmp_path / "data" / f"packed{request.param}"
    if request.param.parent.name == "mat":
        return shutil.copytree(request.param, tmp_path / "data" / "set")
    return shutil.copytree(request.param.parent, tmp_path / "data") / request.param.name


def unpacked(tree, kind):
    if kind == ".zip":
        return archived(tree, tree.with_suffix(".zip"))
    if kind == "list":
        rows = [f"{name},{at / 2}\n" for at, name in enumerate(files_in(tree))]
        (tree / "a.csv").write_text("".join(["path,weight\n", *rows]))
        return tree / "a.csv"
    return tree


def rows(batch):
    return [dict(zip(batch, values)) for values in zip(*batch.values())]


def assert_equal_values(batch, samples):
    assert len(rows(batch)) == len(samples)
    for row, sample in zip(rows(batch), samples):
        for name, value in sample.items():
            np.testing.assert_equal(row[name], value)


def assert_conforms(ds, samples):
    """Every way of reading gives these samples."""
    count = len(samples)
    assert len(ds) == len(ds.keys) == count > 0
    assert set(ds.schema) == {name for sample in samples for name in sample}
    assert_same(list(ds), samples)
    assert_same(ds[-1], samples[-1])
    for position in (count, -count - 1):
        with pytest.raises(IndexError):
            ds[position]
    with pytest.raises(KeyError, match="no such key"):
        ds.by_key("no such key")

    picks = [count - 1, 0, count - 1, count // 2]
    assert_equal_values(ds.read(picks), [samples[at] for at in picks])
    assert_same(ds.__getitems__(picks), [samples[at] for at in picks])
    assert_same(list(ds.select(picks)), [samples[at] for at in picks])
    for name in ds.schema:
        assert_equal_values({name: ds.column(name)}, [{name: sample[name]} for sample in samples])
    assert_same(ds.as_tuple()[0], tuple(samples[0][name] for name in ds.schema))

    seen = []
    for batch in anyrec.Loader(ds, 3, shuffle=True, with_index=True):
        seen += list(batch["index"])
        assert_equal_values(batch, [samples[at] for at in batch["index"]])
        assert all(column.flags.c_contiguous for column in batch.values() if isinstance(column, np.ndarray))
    assert sorted(seen) == list(range(count))

    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(ds.__getitem__, list(range(count)) * 2)), samples * 2)
    assert_same(list(pickle.loads(pickle.dumps(ds))), samples)


@pytest.mark.portable
def test_every_way_of_reading_gives_the_same_samples(path):
    before = files_in(path.parent)
    ds = anyrec.open(path)
    samples = list(ds)
    assert_conforms(ds, samples)
    for key, sample in zip(ds.keys, samples):
        assert_same(ds.by_key(key), sample)
    for name in ds.schema:
        assert_same(anyrec.open(path, fields=[name])[0], {name: samples[0][name]})
    assert len(pickle.dumps(ds)) < 1000
    assert files_in(path.parent) == before


def beside_itself(sample):
    return sample | {f"{name}_2": value for name, value in sample.items()}


def views_of(path):
    """Each view and join, with the samples that plain Python says it has."""
    ds = anyrec.open(path)
    samples = list(ds)
    backwards = ds[::-1]
    middle = len(ds) // 2
    views = {
        "cache": (anyrec.open(path, cache=True), samples),
        "select": (backwards, samples[::-1]),
        "map": (ds.map(dict), samples),
        "concat": (anyrec.concat([ds[middle:], ds[:0], ds[:middle]]), samples[middle:] + samples[:middle]),
        "concat of a map": (anyrec.concat([backwards.map(dict), ds]), samples[::-1] + samples),
    }
    if len(set(ds.keys)) == len(ds):  # repeated keys do not pair
        doubled = list(map(beside_itself, samples))
        views["zip"] = anyrec.zip(ds, ds), doubled
        views["zip of a map"] = anyrec.zip(ds.map(dict), ds)[::-1], doubled[::-1]
    return views


@pytest.mark.slow
def test_views_and_joins_conform(path):
    ds = anyrec.open(path)
    for name, (view, samples) in views_of(path).items():
        assert_conforms(view, samples)
        assert (view.classes, view.num_classes) == (ds.classes, ds.num_classes), name
        for field, about in ds.schema.items():
            assert view.schema[field].mask == about.mask, name
            assert "map" in name or view.schema[field] == about, name


@pytest.mark.slow
def test_samples_belong_to_the_caller(path):
    with anyrec.open(path) as ds:
        first, kept = ds[0], pickle.dumps(ds[0])
        for value in (*ds[0].values(), *ds.read([0]).values(), *map(ds.column, ds.schema)):
            if isinstance(value, np.ndarray):
                value[...] = 0
        assert_same(ds[0], first)
    del ds
    assert_same(first, pickle.loads(kept))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".jsonl", ".arrow"])
def test_shards_on_a_server_are_read_checked_and_converted(tmp_path, suffix):
    source = FIXTURES / f"containers/small{suffix}"
    samples = list(anyrec.open(source)) * 2
    for number in range(2):
        shutil.copy(source, tmp_path / f"part-{number}{suffix}")
    with http_server(tmp_path) as server:
        shards = f"{server.url}/part-{{0..1}}{suffix}"
        assert_conforms(anyrec.open(shards), samples)
        cli("verify", shards)
        cli("convert", shards, tmp_path / "copy.rec")
    assert_same(list(anyrec.open(tmp_path / "copy.rec")), samples)
