"""Batches as torch tensors, and anyrec's orders for torch's own DataLoader."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import UsageError
from anyrec.loading import loader, ranks, schedule
from anyrec.schema import Columns

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anyrec.torch needs PyTorch; install anyrec[torch]", name="torch") from error

__all__ = ["Loader", "Sampler"]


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


class Sampler(torch.utils.data.DistributedSampler[int]):
    """`anyrec.Loader`'s order, for a `DataLoader`. It is a DistributedSampler, so Lightning does not shard it again."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | Literal["auto"] | None = None,
        sampler: schedule.Sampler | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"Sampler takes a dataset from anyrec.open(), not a {type(dataset).__name__}")
        order, place = loader.sampler_for(dataset, sampler, shuffle=shuffle), ranks.resolve(rank, world_size)
        super().__init__(dataset, place.world_size, place.rank, shuffle, seed, drop_last)  # type: ignore[arg-type]
        options = {"seed": seed, "drop_last": drop_last, "dataset": dataset.source}
        self._schedule = schedule.Schedule(order, order.unit, place, **options)  # type: ignore[arg-type]
        self._whole_step, self._chosen_epoch = order.unit * place.world_size, -1
        # StatefulDataLoader may start an iteration after restoring, and drop it. That must not use an epoch up.
        self._just_restored = False

    def __len__(self) -> int:
        return len(self._schedule) * self._schedule.batch_size

    def __iter__(self) -> Iterator[int]:
        for number, step in enumerate(self._schedule.begin()):
            *others, last = step.positions.tolist()
            yield from others
            is_last = step.reached + self.drop_last * (self._whole_step - 1) >= len(self._schedule.sampler)
            self._schedule.hand_out(step, first=is_last if self._just_restored else number == 0)
            yield last
        self._just_restored = False

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self._chosen_epoch = epoch
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """StatefulDataLoader calls this when it is iterated, which is after the loop has called `set_epoch`."""
        self._schedule.load_state_dict(state)
        self._just_restored = state["position"] > len(self._schedule.sampler) - self._whole_step
        if self._chosen_epoch == state["epoch"]:
            self._schedule.set_epoch(self._chosen_epoch)


def _each(value: Any, kind: type, change: Any) -> Any:
    if isinstance(value, dict):
        return {name: _each(item, kind, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each(item, kind, change) for item in value)
    return change(value) if isinstance(value, kind) else value
