"""Measures what limits loading, on the user's own data and disk."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import DataError
from anyrec.imaging.decoder import SeededOp
from anyrec.loading.loader import Loader
from anyrec.loading.windows import window_plan
from anyrec.ops import Op, RandomResizedCrop
from anyrec.order import permuted, uniform
from anyrec.sources.base import Source, decode_batch
from anyrec.sources.cache import estimated_bytes
from anyrec.storage.file import File
from anyrec.threads import SERIAL, usable_cores
from anyrec.tools.info import shared_chunks, shuffle_advice


@dataclass(frozen=True)
class BenchReport:
    """What `anyrec bench` measured.

    Attributes:
        samples_per_second: The loader's rate.
        threads: The number of its threads.
        microseconds: What each stage costs for one sample on one thread.
        limit: The stage that costs most.
        advice: What would help.
    """

    samples_per_second: float
    threads: int
    microseconds: dict[str, float]
    limit: str
    advice: list[str]


def bench(dataset: Dataset, *, batch_size: int, crop: int | None, seconds: float, threads: int | None) -> BenchReport:
    """Time each stage of loading, and then the loader. `crop` adds a random resized crop to that size."""
    source = dataset.source
    if not len(source):
        raise DataError(f"{source.info.name} holds no samples")
    images = tuple(name for name, field in source.schema.items() if field.kind == "picture")
    op = None
    loader_ops: dict[Any, Any] = {}
    if crop and images:
        op = RandomResizedCrop(crop)
        loader_ops = {name: [] for name in source.schema if name not in images}  # boxes may stay behind here
        loader_ops[images] = op

    # The stages come first, while the page cache is still as the user's training would find it.
    costs = _stages(source, batch_size, op, images, seconds / 2)
    limit = max(costs, key=costs.__getitem__)
    loader = Loader(
        dataset, batch_size, shuffle=True, seed=1, ops=loader_ops, threads=threads, world_size=1, with_index=True
    )
    return BenchReport(
        samples_per_second=round(_rate(loader, _at_once(source, batch_size), seconds / 2), 1),
        threads=threads or usable_cores(),
        microseconds={stage: round(1e6 * cost, 1) for stage, cost in costs.items()},
        limit=limit,
        advice=list(_advice(source, limit, has_ops=op is not None)),
    )


def _at_once(source: Source, batch_size: int) -> int:
    """Return how many samples the loader fetches together, which is several batches where they share chunks."""
    batches = 1
    if source.cost.samples_per_chunk:
        batches = window_plan(source, batch_size)[0]
    return min(len(source), batch_size * batches)


def _rate(loader: Loader, least: int, seconds: float) -> float:
    start = time.perf_counter()
    samples = 0
    for batch in chain.from_iterable(repeat(loader)):
        samples += len(batch["index"])
        if samples >= least and time.perf_counter() - start > seconds:
            break
    return samples / (time.perf_counter() - start)


def _stages(source: Source, batch_size: int, op: Op | None, images: Sequence[str], seconds: float) -> dict[str, float]:
    """Return each stage's seconds for one sample on one thread, taking as many at a time as the loader does."""
    spent: Counter[str] = Counter()
    step = _at_once(source, batch_size)
    samples = 0
    start = time.perf_counter()
    while not samples or time.perf_counter() - start < seconds:
        positions = permuted((samples + np.arange(step)) % len(source), len(source), 0)
        with _timing_reads(source, spent), _timing(spent, "fetching"):
            columns = source.fetch(positions, None, SERIAL)
        with _timing(spent, "plain"):
            decode_batch(source, columns, positions, SERIAL)
        if op:
            seeded = dict.fromkeys(images, (SeededOp(op, uniform(positions[:, None], np.arange(op.draws)).tolist()),))
            with _timing(spent, "with ops"):
                decode_batch(source, columns, positions, SERIAL, seeded)
        samples += len(positions)
    decoding = spent["plain"]
    if op:  # only what an op keeps is decoded, so ops can cost less than nothing
        decoding = min(decoding, spent["with ops"])
    nanoseconds = {
        "reading": spent["reading"],
        "inflating": spent["fetching"] - spent["reading"],
        "decoding": decoding,
        "ops": max(0, spent["with ops"] - decoding),
    }
    return {stage: total / 1e9 / samples for stage, total in nanoseconds.items()}


@contextmanager
def _timing(spent: Counter[str], stage: str) -> Iterator[None]:
    start = time.perf_counter_ns()
    yield
    spent[stage] += time.perf_counter_ns() - start


@contextmanager
def _timing_reads(source: Source, spent: Counter[str]) -> Iterator[None]:
    def timed(read: Callable[..., list[bytes]]) -> Callable[..., list[bytes]]:
        def run(offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
            with _timing(spent, "reading"):
                return read(offsets, sizes)

        return run

    files = set(source.info.files)
    for file in files:
        vars(file)["read_many"] = timed(file.read_many)
        vars(file)["reading"] = partial(File.reading, file)  # all at once, through the timed read_many
        vars(file)["read_into"] = partial(File.read_into, file)
    try:
        yield
    finally:
        for file in files:
            for name in ("read_many", "reading", "read_into"):
                del vars(file)[name]


def _advice(source: Source, limit: str, *, has_ops: bool) -> Iterator[str]:
    yield from shuffle_advice(source)
    for problem in shared_chunks(source.cost.samples_per_chunk):
        yield f"{problem}; `anyrec convert` to .h5 or .rec stores each sample alone"
    if limit == "reading":
        yield "copy the file to a local SSD, or leave more memory to the page cache"
    if limit in ("inflating", "decoding"):
        yield f"cache=True does the {limit} once, and takes about {estimated_bytes(source) / 1e6:,.0f} MB of disk"
        yield f"the {limit} runs on all cores, so more of them help"
    if limit in ("decoding", "ops") and has_ops:
        yield "images that are stored smaller cost less: `anyrec convert --resize`"
    if limit == "ops":
        yield "more cores help"
