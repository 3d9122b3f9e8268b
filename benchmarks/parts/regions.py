"""Small crops and patches of large HDF5 arrays, against h5py's slices, by processor time."""

import os
import statistics
import sys
import time
from pathlib import Path

import h5py
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))
import harness

import anyrec
from anyrec import ops

BATCH, TURNS, CROP = 32, 5, 128
GZIP = {"compression": "gzip", "compression_opts": 1}
IMAGES = (8, 2048, 2048, 3)


def made(name, shape, dtype, **options):
    def make(path):
        noise = np.random.default_rng(0).integers(0, 16, shape, np.uint8)
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=noise.astype(dtype), **options)

    return harness.made(f"regions_{name}.h5", make)


def race(title, count, ours, theirs):
    """Both give lists of batches. Print the microseconds for a sample, and how many times as fast anyrec is."""
    assert all(np.array_equal(one, other) for one, other in zip(ours(), theirs(), strict=True))
    times = {ours: [], theirs: []}
    for _ in range(TURNS):
        for run, spent in times.items():
            start = time.process_time()
            for _ in run():
                pass
            spent.append((time.process_time() - start) / count * 1e6)
    ratio = statistics.median(other / one for one, other in zip(times[ours], times[theirs], strict=True))
    mine, peers = map(statistics.median, times.values())
    print(f"| {title} | h5py {peers:,.0f} µs | {mine:,.0f} µs | {ratio:.2f}x |", flush=True)


def batches(ds, **options):
    return (batch["x"] for batch in anyrec.Loader(ds, BATCH, threads=1, **options))


def sliced(path, boxes):
    array = h5py.File(path)["x"]  # which stays open, with its cache of chunks
    return lambda: (np.stack([array[box] for box in boxes[at : at + BATCH]]) for at in range(0, len(boxes), BATCH))


def crops(title, path, count, **options):
    positions = np.arange(count) % IMAGES[0]
    steps = {"x": ops.RandomCrop(CROP)}
    # The same draws on an image of coordinates tell where the crops lie.
    grid = np.stack(np.indices(IMAGES[1:3], np.uint16), axis=2)
    grids = anyrec.Dataset.from_sequence([{"x": grid}] * count)
    corners = [corner for batch in batches(grids, ops=steps) for corner in batch[:, 0, 0].tolist()]
    boxes = [np.s_[at, y : y + CROP, x : x + CROP] for at, (y, x) in zip(positions.tolist(), corners, strict=True)]
    ds = anyrec.open(path, sample_axis=0, **options).select(positions)
    race(title, count, lambda: batches(ds, ops=steps), sliced(path, boxes))


def patches(title, path, size, count):
    ds = anyrec.open(path, sample_axis="file").patches(size, (4, 32, 32))
    ds = ds.select(np.random.default_rng(0).permutation(len(ds))[:count])
    boxes = [tuple(map(slice, corner, np.add(corner, size).tolist())) for corner in ds.column("corner").tolist()]
    race(title, count, lambda: batches(ds), sliced(path, boxes))


os.environ["ANYREC_CACHE"] = str(harness.WORK / "cache")
contiguous = made("image", IMAGES, np.uint8)
crops("a crop of 128 from a 2K image, contiguous", contiguous, 1024)
crops("the same from the cache", contiguous, 1024, cache=True)
crops("the same from gzip chunks", made("image_gzip", IMAGES, np.uint8, chunks=(1, 128, 128, 3), **GZIP), 256)
patches("a patch of 20 x 64 x 64, contiguous", made("field", (64, 256, 512), np.float32), (20, 64, 64), 512)
weather = made("field_gzip", (48, 361, 720), np.float32, chunks=(4, 181, 360), shuffle=True, **GZIP)
patches("a patch of 8 x 64 x 64 from gzip chunks, as of ERA5", weather, (8, 64, 64), 256)
