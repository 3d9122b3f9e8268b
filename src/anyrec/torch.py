"""Batches as torch tensors."""

from typing import Any

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import UsageError
from anyrec.loading import loader
from anyrec.schema import Columns

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anyrec.torch needs PyTorch; install anyrec[torch]", name="torch") from error

__all__ = ["Loader"]


class Loader(loader.Loader):
    """`anyrec.Loader` with tensors that share the arrays' memory, or that are on their way to `device`."""

    def __init__(
        self, dataset: Dataset, batch_size: int, *, device: str | int | torch.device | None = None, **options: Any
    ) -> None:
        super().__init__(dataset, batch_size, **options)
        try:
            # A tensor's device has the index that "cuda" means on this thread, which the loader's threads do not share.
            self.device = torch.empty(0, device="cpu" if device is None else device).device
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"the device {device!r} cannot be used: {error}") from error

    def _prepare(self, batch: Columns) -> dict[str, Any]:
        tensors = _each(
            batch, np.ndarray, lambda array: torch.from_numpy(array) if array.dtype.kind in "biufc" else array
        )
        if self.device.type != "cuda":
            return dict(tensors)
        with torch.cuda.device(self.device):
            return dict(_each(tensors, torch.Tensor, torch.Tensor.pin_memory))

    def _deliver(self, batch: dict[str, Any]) -> Any:
        """The copy joins the consumer's stream, so whatever that runs next sees all of it."""
        moved = _each(
            batch, torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=self.device.type == "cuda")
        )
        return super()._deliver(moved)


def _each(value: Any, kind: type, change: Any) -> Any:
    if isinstance(value, dict):
        return {name: _each(item, kind, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each(item, kind, change) for item in value)
    return change(value) if isinstance(value, kind) else value
