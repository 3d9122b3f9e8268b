"""DLoc's own `LazyMultiHDF5Dataset` in torch's DataLoader. Arguments: its folder, a file, and the samples of a turn."""

import os
import sys

import torch
from turns import serve

folder, path, count = sys.argv[1:]
sys.path.insert(0, folder)
sys.dont_write_bytecode = True

from dloc_data_loader import LazyMultiHDF5Dataset  # noqa: E402

CORES = len(os.sched_getaffinity(0))


def prepare(workers):
    dataset = LazyMultiHDF5Dataset([path])
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=int(count))
    batch = min(32, int(count) // CORES)
    loader = torch.utils.data.DataLoader(
        dataset, batch, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: sum(len(features) for features, _, _ in loader)


serve(prepare, [0, CORES])
