"""Races on Parquet and Arrow tables, and on TFRecords of lists, in shapes from narrow to wide and nested."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import anyrec
from benchmarks.breadth.plain import last
from benchmarks.breadth.races import Race, Skipped, empty_cache, made, workload

TURN = 512


def lists(rng, count, mean):
    ends = np.append(0, np.cumsum(rng.integers(mean // 2, mean * 3 // 2 + 1, count)))
    return pa.ListArray.from_arrays(ends, rng.integers(50_000, size=ends[-1]))


def texts(rng, count):
    return [" ".join(map(str, words)) for words in rng.integers(50_000, size=(count, 20)).tolist()]


def nested(rng, count):
    objects = [{"boxes": rng.random((at % 5, 4)).tolist(), "names": ["cat"] * (at % 5)} for at in range(count)]
    return {"objects": objects, "turns": [[{"role": "user", "text": text}] * 3 for text in texts(rng, count)]}


def gaps(rng, count):
    return {
        "score": pa.array(rng.random(count), mask=rng.random(count) < 0.3),
        "text": pa.array(texts(rng, count), mask=rng.random(count) < 0.3),
        "kind": pa.array(rng.choice(["cat", "dog"], count).tolist()).dictionary_encode(),
    }


SHAPES = {
    "numbers": lambda rng, count: {"x": rng.random(count), "y": rng.random(count), "label": np.arange(count)},
    "wide": lambda rng, count: {f"x{at}": rng.random(count) for at in range(100)},
    "text": lambda rng, count: {"text": texts(rng, count), "label": np.arange(count)},
    "lists": lambda rng, count: {"tokens": lists(rng, count, 128), "label": np.arange(count)},
    "files": lambda rng, count: {"file": [{"bytes": rng.bytes(2000), "path": None} for _ in range(count)]},
    "nested": nested,
    "gaps": gaps,
}
LAYOUTS = {"": (1, 4), "_groups": (1, 200), "_shards": (50, 2)}  # files, and row groups in each


def parquet_folder(inputs, shape, layout):
    @made(f"parquet_{shape}{layout}")
    def write(inputs, path, rng):
        files, groups = LAYOUTS[layout]
        count = max(groups, inputs.count(20_000) // files)
        path.mkdir()
        for number in range(files):
            table = pa.table(SHAPES[shape](rng, count))
            pq.write_table(table, path / f"part{number:02d}.parquet", row_group_size=count // groups)

    return write(inputs)


class Slices(torch.utils.data.Dataset):
    """The rows of a table that pyarrow holds in memory."""

    def __init__(self, table):
        self.table = table

    def __getitem__(self, at):
        return self.table.slice(at, 1).to_pylist()[0]


def index_race(inputs, table, ds):
    plain, picks = Slices(table), inputs.picks(TURN, len(ds))
    return Race(lambda: last(plain[at] for at in picks), lambda: last(ds[at] for at in picks), TURN, same=False)


def parquet_index(inputs, shape, layout=""):
    folder = parquet_folder(inputs, shape, layout)
    return index_race(inputs, pq.read_table(folder), anyrec.open(folder))


def parquet_torch(inputs, shape, layout=""):
    """An epoch with two new workers. pyarrow reads the table for it, as anyrec must."""
    folder = parquet_folder(inputs, shape, layout)
    ds = anyrec.open(folder)
    picks = inputs.picks(len(ds), len(ds))

    def epoch(dataset):
        return sum(torch.utils.data.DataLoader(dataset, 64, sampler=picks, num_workers=2, collate_fn=len))

    return Race(lambda: epoch(Slices(pq.read_table(folder))), lambda: epoch(ds), len(ds))


def arrow_index(inputs, shape):
    @made(f"arrow_{shape}.arrow")
    def write(inputs, path, rng):
        table = pa.table(SHAPES[shape](rng, inputs.count(20_000)))
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 1000)

    path = write(inputs)
    return index_race(inputs, pa.ipc.open_stream(pa.memory_map(str(path))).read_all(), anyrec.open(path))


for shape in SHAPES:
    workload(f"index.parquet_{shape}", shape=shape)(parquet_index)
    workload(f"torch2.parquet_{shape}", shape=shape)(parquet_torch)
for layout in ("_groups", "_shards"):
    workload(f"index.parquet_text{layout}", shape="text", layout=layout)(parquet_index)
    workload(f"torch2.parquet_text{layout}", shape="text", layout=layout)(parquet_torch)
for shape in ("numbers", "wide", "text", "lists", "nested"):
    workload(f"index.arrow_{shape}", shape=shape)(arrow_index)


def tfrecord_race(inputs, shape, first):
    """A pass in order, which is all that the `tfrecord` package offers. It checks no checksums."""
    try:
        import tfrecord
    except ImportError:
        raise Skipped from None

    @made(f"tfrecord_{shape}.tfrecord")
    def write(inputs, path, rng):
        writer = tfrecord.TFRecordWriter(str(path))
        for at in range(inputs.count(2000)):
            tokens = rng.integers(50_000, size=rng.integers(256, 768)).tolist()
            label = {"label": (at % 10, "int")}
            if shape == "tokens":
                writer.write({"tokens": (tokens, "int"), "mask": ([1] * len(tokens), "int"), **label})
            elif shape == "floats":
                writer.write({"embedding": (rng.random(512).tolist(), "float"), **label})
            else:
                frames = rng.random((len(tokens) // 16, 32)).tolist()
                writer.write(label, {"frames": (frames, "float"), "words": (tokens[: len(frames)], "int")})
        writer.close()

    path = write(inputs)
    ds = anyrec.open(path)

    def plain():
        steps = [] if shape == "steps" else None
        return last(tfrecord.tfrecord_loader(str(path), None, sequence_description=steps))

    if first:
        return Race(plain, empty_cache(inputs)(lambda: last(anyrec.open(path))), len(ds), same=False)
    return Race(plain, lambda: last(ds), len(ds), same=False)


for shape in ("tokens", "floats", "steps"):
    workload(f"iterate.tfrecord_{shape}", shape=shape, first=False)(tfrecord_race)
    workload(f"first.tfrecord_{shape}", shape=shape, first=True)(tfrecord_race)
