"""Stands in for DLoc's `data_loader.py`."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from anyrec.formats.dloc import SPELLINGS
from anyrec.opening import open as open_dataset
from anyrec.storage.paths import Location

Tensors = tuple[torch.Tensor, ...]


def load_data(filename: Location) -> Tensors:
    """Read a whole file: the features without offset and with offset, [N,A,H,W], and the heatmaps, [N,H,W].

    Args:
        filename: One of DLoc's MATLAB files.

    Example:
        >>> without_offset, with_offset, heatmaps = anyrec.dropin.load_data("dloc/a.mat")
        >>> heatmaps.ndim
        3
    """
    columns = open_dataset(filename, fields=list(SPELLINGS)).read(slice(None))
    without, with_offset, heatmaps = map(torch.from_numpy, columns.values())
    return without, with_offset, heatmaps[:, 0]


class LazyMultiHDF5Dataset(torch.utils.data.Dataset[Tensors]):
    """Samples of (features without offset, features with offset, heatmap [1,H,W]), read as they are asked for.

    Args:
        file_paths: DLoc's MATLAB files, which are joined in this order.

    Example:
        >>> samples = anyrec.dropin.LazyMultiHDF5Dataset(["dloc/a.mat", "dloc/b.mat"])
        >>> without_offset, with_offset, heatmap = samples[-1]
        >>> len(heatmap)
        1
    """

    def __init__(self, file_paths: Sequence[Location]) -> None:
        self.file_paths = file_paths
        self._samples = open_dataset(file_paths, fields=list(SPELLINGS)).as_tuple()
        self.cum_sizes = list(accumulate(origin.samples for origin in self._samples.source.info.origins))
        self.total_len = len(self._samples)

    def __len__(self) -> int:
        return self.total_len

    def __getitem__(self, index: int) -> Tensors:
        return tuple(map(torch.from_numpy, self._samples[index]))

    def __getitems__(self, indices: list[int]) -> list[Tensors]:
        return [tuple(map(torch.from_numpy, sample)) for sample in self._samples.__getitems__(indices)]
