"""Times anyrec against the plain code that a user would otherwise write, on inputs that it was not tuned to.

    python -m benchmarks.breadth FOLDER [NAME ...] [--seed N] [--scale X] [--originals FOLDER] [--list]

A name may be a pattern, such as 'index.*' or '*.masks'. The inputs are made in FOLDER and kept there. A seed changes
their content, the sides of their pictures and the order of reading; a scale changes how many samples they have.

A workload is named INTERFACE.DATASET: `index` is ds[i], `iterate` a for loop, `torchN` a DataLoader with N workers,
`loaderN` anyrec.Loader with batches of N, and `crop` to `map` are that loader with ops.

A cost is processor time for one sample, with all threads and child processes. The two ways take turns, and the ratio
anyrec / plain is the median over the turns. Where both should give the same values, their last ones are compared.
Pictures are cut from the photographs that scikit-image ships.

The target: each row costs at most `allowance`, and the geometric mean of the rows that read in batches is at most
BATCH_TARGET. One row moves by a third between runs, so raise --seconds before you judge it.
"""

import argparse
import contextlib
import fnmatch
import gc
import io
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from anyrec.codecs import quick_unpickle
from benchmarks.breadth.races import BATCH_TARGET, IN_BATCHES, LEAST_TURNS, MOST_TURNS, WORKLOADS, Inputs, Race, Skipped


def processor_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(way: Callable[[], Any]) -> tuple[float, Any]:
    quick_unpickle._passed.cache_clear()  # turns reread a few records, whose opcodes would all count as proved
    start = processor_time()
    result = way()
    return processor_time() - start, result


def equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(equal(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple) or (isinstance(a, np.ndarray) and a.dtype.hasobject):
        return len(a) == len(b) and all(map(equal, a, b))
    return np.array_equal(a, b)


def measure(race: Race, seconds: float) -> dict[str, Any]:
    if race.warm_up:
        race.plain(), race.ours()
    turns: list[tuple[float, float]] = []
    while len(turns) < MOST_TURNS and sum(map(sum, turns)) < seconds * (3 if len(turns) < LEAST_TURNS else 1):
        step = -1 if len(turns) % 2 else 1
        (plain, expected), (ours, found) = [timed(way) for way in (race.plain, race.ours)[::step]][::step]
        turns.append((plain, ours))
    plain, ours = (statistics.median(costs) / race.samples * 1e6 for costs in zip(*turns, strict=True))
    ratio = statistics.median(ours / plain for plain, ours in turns)
    differs = race.same and not equal(expected, found)
    return {"plain_us": plain, "anyrec_us": ours, "ratio": ratio, "turns": len(turns), "differs": differs}


def allowance(name: str, plain: float) -> float:
    """The most microseconds that anyrec may take, given that the plain code neither checks nor survives a crash."""
    if name.startswith("dropin.deserialize"):
        return 40 + 10 * plain  # about twice what the real pyarrow 11 takes
    if name.startswith("open."):
        return 2 * plain + (100_000 if name.endswith("again") else 700_000)
    if name.startswith(("write.", "command.")):
        return 3 * plain + 25
    return 2 * plain + (2 if name.startswith(("slices", "column", "filter", "split")) else 12)


def summary(rows: dict[str, dict[str, Any]]) -> bool:
    over = [name for name, row in rows.items() if row["anyrec_us"] > allowance(name, row["plain_us"])]
    batched = [row["ratio"] for name, row in rows.items() if name.startswith(IN_BATCHES)]
    mean = statistics.geometric_mean(batched) if batched else 0
    print(f"in batches {mean:.2f} (target {BATCH_TARGET}); {len(over)} of {len(rows)} rows over:", *over)
    return not over and mean <= BATCH_TARGET


def by_interface(rows: dict[str, dict[str, Any]]) -> None:
    groups: dict[str, list[str]] = {}
    for name in rows:
        groups.setdefault(name.partition(".")[0].rstrip("0123456789"), []).append(name)
    for interface, names in groups.items():
        mean = statistics.geometric_mean(rows[name]["ratio"] for name in names)
        worst = max(names, key=lambda name: rows[name]["ratio"])
        print(f"{interface:10}{len(names):3} rows, mean {mean:6.2f}, worst {worst} {rows[worst]['ratio']:.1f}")


def run(name: str, inputs: Inputs, seconds: float) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return measure(WORKLOADS[name](inputs), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--originals", type=Path, help="a folder with DLoc's dloc_data_loader.py")
    parser.add_argument("--seconds", type=float, default=0.15, help="processor time for each workload's turns")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--list", action="store_true")
    args = parser.parse_intermixed_args()
    if unknown := [pattern for pattern in args.names if not fnmatch.filter(WORKLOADS, pattern)]:
        parser.error(f"no workload is named {unknown[0]!r}; see --list")
    names = [name for name in WORKLOADS if any(fnmatch.fnmatch(name, pattern) for pattern in args.names)]
    if args.list:
        return print(*names, sep="\n")

    inputs, rows = Inputs(args.folder.absolute(), args.seed, args.scale, args.originals), {}
    os.environ["ANYREC_CACHE"] = str(inputs.scratch / "cache")
    cv2.setNumThreads(1)  # idle pools spin, which would count against the plain way
    torch.set_num_threads(1)
    gc.freeze()  # so that neither way pays for walking torch's objects
    print(f"{'workload':32}{'plain µs':>14}{'anyrec µs':>14}{'ratio':>10}")
    try:
        for name in names:
            try:
                # A process of its own, since files that one workload leaves open make h5py slower for the next.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    row = rows[name] = process.submit(run, name, inputs, args.seconds).result()
            except Skipped:
                print(f"{name:32}  skipped without --originals")
                continue
            figures = f"{row['plain_us']:14,.2f}{row['anyrec_us']:14,.2f}{row['ratio']:10,.2f}"
            print(f"{name:32}{figures}{'  THE VALUES DIFFER' * row['differs']}", flush=True)
    finally:
        shutil.rmtree(inputs.scratch)
    by_interface(rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    sys.exit(not summary(rows) or any(row["differs"] for row in rows.values()))


if __name__ == "__main__":
    main()
