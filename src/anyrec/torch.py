"""Gives batches as torch tensors, and anyrec's orders for torch's own DataLoader."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from anyrec.dataset import Dataset
from anyrec.errors import UsageError
from anyrec.imaging.values import AsPixels, affine
from anyrec.loading import loader, schedule
from anyrec.loading.batches import BuiltBatch, each
from anyrec.loading.groups import Ops
from anyrec.loading.windows import DEFAULT_WINDOW_BYTES
from anyrec.ops import Normalize
from anyrec.schema import Array
from anyrec.storage import workarounds

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anyrec.torch needs PyTorch; install anyrec[torch]", name="torch") from error

__all__ = ["Loader", "Sampler"]

_MOVABLE = torch.Tensor, torch.nn.utils.rnn.PackedSequence  # which keeps a part on the CPU
_stream_on: Callable[[torch.device], Any] = cache(torch.cuda.Stream)


class _Progress:
    """What accelerate asks of the loader that is being iterated."""

    end_of_dataloader = False
    remainder = -1


class Loader(loader.Loader):
    """An `anyrec.Loader` whose batches hold tensors, which share the arrays' memory.

    Arrays of a type that torch lacks stay arrays.

    Args:
        dataset: A dataset from `anyrec.open`, or a view of one.
        batch_size: The samples in a batch, on each rank.
        device: Where the tensors go, also inside mappings, named tuples and dataclasses. For CUDA they are pinned and
            copied beside the training step. "cuda" is the current device when a loop starts.
        shuffle: True shuffles the whole dataset, differently in each epoch. "blocks" shuffles the blocks that it is
            stored in and then the samples within a window, and reads each block once.
        seed: Decides the order and the random ops, together with the epoch.
        drop_last: Leave out a last batch that is not full.
        ops: An op or a list of ops for each field. The fields in a tuple share each random draw. An op is one of
            `anyrec.ops`, or a callable `fn(value, rng)`.
        transform: A function of the whole sample, which runs after the ops with the global generators seeded.
        pad: For each field to fill up along its first axis, the value to fill with. `FIELD_length` is added.
        collate: A function that makes the batch from a list of samples, in place of stacking.
        threads: The number of decoding threads. By default, this process's share of the cores.
        workers: The number of processes that make the batches, or 0 for threads. By default Linux has one for each
            core where `Apply`, `transform` or the unpickling of many records would hold the GIL.
        rank: This process's rank. By default it comes from the launcher.
        world_size: The number of ranks, or "auto" to ask the launcher. It must be given under a launcher. With
            several ranks, the field "padding" marks the samples that only fill the last step.
        sampler: An order from `anyrec.samplers`, in place of `shuffle`.
        on_error: "raise", or "skip" to replace a damaged sample with another, marked in the field "padding".
        max_bad_share: The share of damaged samples at which skipping stops, once there are more than 100.
        with_index: Add the field "index", each sample's position in the dataset.
        window_bytes: The memory for fetching many batches at once, from a server or from shared chunks.

    Example:
        >>> images, labels = next(iter(anyrec.torch.Loader(ds.as_tuple("image", "label"), 4)))
        >>> images.shape, labels.dtype
        (torch.Size([4, 24, 32, 3]), torch.int64)
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        device: str | int | torch.device | None = None,
        shuffle: bool | Literal["blocks"] = False,
        seed: int = 0,
        drop_last: bool = False,
        ops: Ops | None = None,
        transform: Callable[[Any], Any] | None = None,
        pad: Mapping[str, Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        threads: int | None = None,
        workers: int | None = None,
        rank: int | None = None,
        world_size: schedule.WorldSize = None,
        sampler: schedule.Sampler | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_bad_share: float = 0.1,
        with_index: bool = False,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
    ) -> None:
        self._asked_for = "cpu" if device is None else device
        self.device = torch.device("cuda")
        if str(device) != "cuda" or not torch.cuda.is_available():  # trying it would take GPU 0's memory on every rank
            self.device = _usable(self._asked_for)
        super().__init__(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            ops=ops,
            transform=transform,
            pad=pad,
            collate=collate,
            threads=threads,
            workers=workers,
            rank=rank,
            world_size=world_size,
            sampler=sampler,
            on_error=on_error,
            max_bad_share=max_bad_share,
            with_index=with_index,
            window_bytes=window_bytes,
        )

    def __iter__(self) -> Iterator[Any]:
        self.device = _usable(self._asked_for)
        accelerate = sys.modules.get("accelerate.state")
        if accelerate is None or not accelerate.GradientState._shared_state or self.world_size == 1:
            yield from super().__iter__()
            return
        # With this, gather_for_metrics cuts the padding off the last step, and accumulated gradients end with it.
        progress = _Progress()
        accelerate.GradientState()._add_dataloader(progress)
        try:
            for batch in super().__iter__():
                progress.end_of_dataloader = self._schedule.last_step.is_last
                progress.remainder = self._schedule.last_step.used
                yield batch
        finally:
            accelerate.GradientState()._remove_dataloader(progress)

    def _take_over_normalising(self) -> None:
        """On a device, images travel as they are stored and are normalised there. numpy also lacks bfloat16."""
        self._normalising: dict[str, Normalize] = {}
        is_last = self._finishing.transform is None and self._finishing.collate is None
        for name, op in self._groups.last_ops().items():
            if not isinstance(op, Normalize) or (self.device.type == "cpu" and op.dtype != "bfloat16"):
                continue
            if is_last and name not in self._finishing.pad and name not in self._groups.layouts:
                self._normalising[name] = op
                self._groups.replace_last(name, AsPixels())
            elif op.dtype == "bfloat16":
                raise UsageError("bfloat16 is not for clips, volumes, transform, pad or collate; cast afterwards")

    def _prepare(self, batch: Any) -> Any:
        """For CUDA the copy and the normalising run on a stream of their own, beside the training step."""
        tensors = each(batch, np.ndarray, _as_tensor)
        if self.device.type != "cuda":
            return self._normalised(each(tensors, _MOVABLE, lambda tensor: tensor.to(self.device))), None
        stream = _stream_on(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            moved = each(tensors, _MOVABLE, lambda tensor: _pinned(tensor).to(self.device, non_blocking=True))
            return self._normalised(moved), stream.record_event()

    def _normalised(self, batch: Any) -> Any:
        for name, op in self._normalising.items():
            batch[name] = each(batch[name], torch.Tensor, partial(_normalised, op=op, name=name))
        return batch

    def _deliver(self, built: BuiltBatch) -> Any:
        batch, ready = built.batch
        if ready is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(ready)
            each(batch, torch.Tensor, partial(_recorded, stream))
        return super()._deliver(built._replace(batch=batch))


def _usable(device: str | int | torch.device) -> torch.device:
    """Return a device with the index that it means on this thread, which the loader's threads do not share."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"the device {device!r} cannot be used: {error}") from error


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to pinned memory on this thread. `pin_memory` would start a team of threads for each of ours."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
        return tensor
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    pinned = torch.empty_like(plain, pin_memory=True)
    ctypes.memmove(pinned.data_ptr(), plain.data_ptr(), plain.numel() * plain.element_size())
    return pinned


def _recorded(stream: Any, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        tensor.record_stream(stream)  # or its memory is reused too soon
    return tensor


@cache
def _constants(op: Normalize, name: str, channels: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """They stay on the device, as copying them there waits for its stream."""
    stored = np.dtype(str(dtype).removeprefix("torch."))
    return [torch.as_tensor(part, device=device) for part in affine(op, name, channels, stored)]


def _normalised(images: torch.Tensor, op: Normalize, name: str) -> torch.Tensor:
    """Normalise an image [H, W, C], or a batch of them, on its device."""
    factor, term = _constants(op, name, images.shape[-1], images.dtype, images.device)
    planes = images.movedim(-1, -3).to(factor.dtype, memory_format=torch.contiguous_format, copy=True)
    return planes.mul_(factor).add_(term).to(getattr(torch, op.dtype))


class Sampler(torch.utils.data.DistributedSampler[int]):
    """Gives a `DataLoader` the order of `anyrec.Loader`, which shards over ranks and resumes.

    It is a DistributedSampler, so Lightning does not shard it again. Where accelerate shards it, it gives the
    whole order instead. It cannot mark padding, so evaluate with `Loader`, or with accelerate's `gather_for_metrics`.

    Args:
        dataset: The dataset that the `DataLoader` reads.
        shuffle: Shuffle the whole dataset, differently in each epoch.
        seed: Decides the order, together with the epoch.
        drop_last: Leave out the last samples where the ranks cannot share them equally, instead of repeating some.
        rank: This process's rank. By default it comes from the launcher.
        world_size: The number of ranks, or "auto" to ask the launcher. It must be given under a launcher.
        sampler: An order from `anyrec.samplers`, in place of `shuffle`.

    Example:
        >>> import torch
        >>> sampler = anyrec.torch.Sampler(ds, shuffle=True, rank=0, world_size=2)
        >>> len(torch.utils.data.DataLoader(ds, 2, sampler=sampler))
        3
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: schedule.WorldSize = None,
        sampler: schedule.Sampler | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UsageError(f"Sampler takes a dataset from anyrec.open(), not a {type(dataset).__name__}")
        # The base class's constructor is not called, as it would fix the number of ranks before they may exist.
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.epoch = 0
        order = loader.sampler_for(dataset, sampler, shuffle=shuffle)
        if order.has_gaps:
            raise UsageError("a DataLoader cannot make batches that differ in size; give this sampler to Loader")
        self._schedule = schedule.Schedule(
            order, order.unit, rank=rank, world_size=world_size, seed=seed, drop_last=drop_last, dataset=dataset.source
        )
        self._chosen_epoch: int | None = None
        self._has_state = False
        # StatefulDataLoader may start an iteration after restoring, and drop it. That must not use an epoch up.
        self._just_restored = False

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's rank, from 0."""
        return self._schedule.place.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks."""
        return self._schedule.place.world_size

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """The number of samples that this rank gets in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """The number of samples that all ranks together get in an epoch."""
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        self._leave_sharding_to_accelerate()
        return len(self._schedule) * self._schedule.batch_size

    def __iter__(self) -> Iterator[int]:
        self._leave_sharding_to_accelerate()
        epoch = workarounds.epoch_that_lightning_starts()
        if epoch is not None and not self._has_state:
            self.set_epoch(epoch)
        for number, step in enumerate(self._schedule.begin()):
            *others, last = step.positions.tolist()
            yield from others
            uses_epoch_up = number == 0
            if self._just_restored:
                uses_epoch_up = step.is_last
            self._schedule.hand_out(step, first=uses_epoch_up)
            yield last
        self._just_restored = False

    def _leave_sharding_to_accelerate(self) -> None:
        if workarounds.is_sharded_by_accelerate():
            self._schedule.stop_sharding()

    def set_epoch(self, epoch: int) -> None:
        """Start the next iteration at this epoch. The epoch of a restored state keeps its position.

        Args:
            epoch: The epoch's number, from 0.
        """
        self.epoch = self._chosen_epoch = epoch
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return a state that resumes after the last position handed out."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on where a state was saved.

        Args:
            state: What `state_dict` returned. One from another dataset, seed or sampler is refused.
        """
        self._schedule.load_state_dict(state)
        self._has_state = True
        whole_step = self._schedule.batch_size * self.num_replicas
        self._just_restored = state["position"] > len(self._schedule.sampler) - whole_step
        # StatefulDataLoader restores when it is iterated, which is after the loop has called `set_epoch`.
        if self._chosen_epoch == state["epoch"]:
            self._schedule.set_epoch(state["epoch"])


def _as_tensor(array: Array) -> Any:
    """Share the array's memory where torch can, and else copy it. Types that torch lacks stay arrays."""
    if array.dtype.kind not in "biufc":
        return array
    native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
    usable = np.require(array, native, ["ALIGNED", "WRITEABLE"])
    if any(stride < 0 or stride % native.itemsize for stride in usable.strides):
        usable = usable.copy()
    try:
        return torch.from_numpy(usable.view(native))
    except TypeError:
        return array
