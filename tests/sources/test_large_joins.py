"""Joined files whose large arrays are read straight into the batch."""

import tracemalloc

import h5py
import numpy as np
import pytest

import anyrec

SHAPE = (600, 600)
ORDER = [5, 0, 3, 3, 1, 4, 2, 0] * 2


@pytest.fixture(autouse=True)
def few_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")  # a batch with fewer samples than cores is read by file


def joined(folder, **options):
    """Return two files of three samples as one dataset, and their columns."""
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(99, size=(6, *SHAPE), dtype="u2") for name in ("left", "right")}
    columns["label"] = np.arange(6)
    for start in (0, 3):
        with h5py.File(folder / f"{start}.h5", "w") as file:
            for name, column in columns.items():
                file.create_dataset(name, data=column[start : start + 3], **options.get(name, {}))
    return anyrec.open([folder / "0.h5", folder / "3.h5"]), columns


@pytest.mark.parametrize("compressed", [[], ["left"], ["right"]])
@pytest.mark.parametrize("fields", [None, ["right", "left"]])
def test_fields_of_one_shape_keep_their_own_values(tmp_path, compressed, fields):
    ds, columns = joined(tmp_path, **{name: {"chunks": (1, *SHAPE), "compression": "lzf"} for name in compressed})
    batch = ds.read(ORDER, fields)
    assert list(batch) == (fields or list(ds.schema))
    for name, column in batch.items():
        np.testing.assert_array_equal(column, columns[name][ORDER], strict=True)


def test_a_batch_is_in_memory_once(tmp_path):
    ds, _ = joined(tmp_path)
    tracemalloc.start()
    batch = ds.read(ORDER, ["left"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * batch["left"].nbytes
