"""Races of `convert` and `write_batch` on tables of numbers."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import anyrec
from benchmarks.breadth.races import Race, made, workload

SHAPES = {  # rows, and the shape of a row in each column
    "scalars": (200_000, [()] * 10),
    "vectors": (50_000, [(128,)]),
    "wide": (20_000, [()] * 200),
}


def table(inputs, content):
    rng = np.random.default_rng(inputs.seed)
    rows, shapes = SHAPES[content]
    columns = {f"x{at}": rng.random((inputs.count(rows), *shape), "f4") for at, shape in enumerate(shapes)}
    return columns | {"label": rng.integers(10, size=inputs.count(rows))}


def save(path, columns):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(columns)
    else:
        pq.write_table(pa.table({name: to_arrow(column) for name, column in columns.items()}), path)


def load(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {name: variable[:] for name, variable in file.items()}
    columns = pq.read_table(path)
    return {name: from_arrow(columns[name].combine_chunks()) for name in columns.column_names}


def to_arrow(column):
    if column.ndim == 1:
        return column
    return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])


def from_arrow(column):
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy()


def converting(inputs, content, source, suffix):
    @made(f"numbers_{content}_{source}.{source}")
    def file(inputs, path, rng):
        save(path, table(inputs, content))

    path = file(inputs)

    def ours():
        anyrec.convert(path, inputs.fresh(f"out.{suffix}"))

    return Race(lambda: save(inputs.fresh(f"out.{suffix}"), load(path)), ours, inputs.count(SHAPES[content][0]))


def in_batches(inputs, content, suffix):
    columns = table(inputs, content)
    rows = len(columns["label"])

    def ours():
        with anyrec.Writer(inputs.fresh(f"out.{suffix}")) as writer:
            for start in range(0, rows, 1024):
                writer.write_batch({name: column[start : start + 1024] for name, column in columns.items()})

    return Race(lambda: save(inputs.fresh(f"out.{suffix}"), columns), ours, rows)


for content, suffix in itertools.product(SHAPES, ("parquet", "h5")):
    workload(f"write.batch_{content}_{suffix}", content=content, suffix=suffix)(in_batches)
    for source in ("parquet", "h5"):
        name = f"command.convert_{content}_{source}_{suffix}"
        workload(name, content=content, source=source, suffix=suffix)(converting)
