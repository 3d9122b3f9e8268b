"""Calls and objects from torchvision, accelerate, Fabric and transformers work as they do there."""

import os
import pickle
import random
import socket
import subprocess
import sys
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops


def noise(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1")


@pytest.fixture
def ds(tmp_path):
    for number in range(11):
        folder = tmp_path / "pictures" / f"{number:02}"
        folder.mkdir(parents=True)
        Image.fromarray(noise(number)).save(folder / "0.png")
    return anyrec.open(tmp_path / "pictures")


def first_image(ds, *steps):
    return next(iter(anyrec.Loader(ds, 1, ops={"image": steps})))["image"][0]


@pytest.mark.parametrize("bicubic", ["bicubic", 3, Image.Resampling.BICUBIC])
def test_ops_take_arguments_in_the_order_of_torchvision(bicubic):
    assert ops.Resize(8, bicubic, 9, True) == ops.Resize(8, max_size=9, interpolation="bicubic")
    assert ops.Resize(8, bicubic).interpolation == "bicubic"
    assert ops.RandomResize(8, 9, bicubic, True).interpolation == "bicubic"
    assert ops.RandomResizedCrop(8, (0.5, 1), (1, 1), bicubic, None).interpolation == "bicubic"
    assert ops.Normalize(0, 1, True) == ops.Normalize(0, 1, inplace=True) == ops.Normalize(0, 1)


def test_max_size_may_still_come_second():
    assert ops.Resize(8, 9) == ops.Resize(8, max_size=9)
    assert ops.Resize(8, None) == ops.Resize(8)
    assert ops.Resize(8, 9, interpolation="nearest") == ops.Resize(8, "nearest", 9)


def test_what_the_ops_cannot_do_is_refused():
    with pytest.raises(anyrec.UsageError, match="always antialias"):
        ops.Resize(8, antialias=False)
    with pytest.raises(anyrec.UsageError, match="interpolation is one of"):
        ops.Resize(8, Image.Resampling.HAMMING)
    with pytest.raises(anyrec.UsageError, match="padding_mode is one of"):
        ops.Pad(1, 0, "wrap")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_modes_continue_what_earlier_ops_left(ds, mode):
    padded = np.pad(noise(0)[2:10, 4:12][:, ::-1], ((2, 20), (1, 3), (0, 0)), mode)
    before = ops.CenterCrop(8), ops.RandomFlip(1)
    assert np.array_equal(first_image(ds, *before, ops.Pad((1, 2, 3, 20), None, mode)), padded)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (9, 11, 3))
    crop = first_image(ds, *before, ops.RandomCrop((9, 11), (1, 2, 3, 20), False, 0, mode))
    assert (windows == crop).all(axis=(3, 4, 5)).any()


@pytest.mark.slow
def test_the_same_calls_give_the_pixels_of_torchvision(ds):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    modes = v2.InterpolationMode
    calls = [("Resize", 6, mode) for mode in (modes.NEAREST, modes.NEAREST_EXACT, modes.BILINEAR, modes.LANCZOS, 3)]
    calls += [("Resize", 9, modes.BICUBIC, 10, True), ("Resize", None, 2, 8), ("RandomResize", 6, 7, modes.BICUBIC)]
    for mode in ("constant", "edge", "reflect", "symmetric"):
        calls += [("Pad", (1, 2, 3, 4), 7, mode), ("RandomCrop", (16, 20), 2, False, 7, mode)]
    for name, *arguments in calls:
        theirs = np.asarray(getattr(v2, name)(*arguments)(Image.fromarray(noise(0))), int)
        ours = first_image(ds, getattr(ops, name)(*arguments))
        assert np.abs(ours - theirs).max() <= 1, (name, arguments)


class Pairs:
    """A dataset as torchvision's are."""

    classes = ("even", "odd")

    def __init__(self, convert=Image.fromarray):
        self.convert = convert

    def __len__(self):
        return 6

    def __getitem__(self, at):
        return self.convert(noise(at)), at % 2


class Jittered(Pairs):
    def __getitem__(self, at):
        return {"at": at, "jitter": random.random()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["pillow", "tensor"])
def test_a_sequence_goes_through_the_loader_and_its_ops(kind, workers):
    pairs = Pairs()
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        pairs = Pairs(lambda image: torch.from_numpy(image).permute(2, 0, 1))
    ds = anyrec.Dataset.from_sequence(pairs)
    images, labels = next(iter(anyrec.Loader(ds, 3, ops={"0": ops.RandomFlip(1)}, workers=workers)))
    assert np.array_equal(images, [noise(at)[:, ::-1] for at in range(3)])
    assert labels.tolist() == [0, 1, 0]
    assert ds.classes == ["even", "odd"]


def test_a_sequence_is_seeded_in_workers():
    ds = anyrec.Dataset.from_sequence(Jittered())
    one, two = ([batch["jitter"].tolist() for batch in anyrec.Loader(ds, 2, workers=count)] for count in (1, 2))
    assert one == two
    assert len(np.unique(one)) == 6


def test_a_sequence_of_bare_samples_is_a_dataset_and_pickles():
    ds = pickle.loads(pickle.dumps(anyrec.Dataset.from_sequence([5, 6, 7])))
    assert list(ds[1:]) == [6, 7]
    assert next(iter(anyrec.Loader(ds, 3)))["value"].tolist() == [5, 6, 7]
    assert anyrec.Dataset.from_sequence(Pairs()).map(lambda pair: pair[1])[3] == 1


@pytest.mark.parametrize("given", [iter([1]), {"a": 1}, "train.lmdb"])
def test_what_has_no_positions_is_no_sequence(given):
    with pytest.raises(anyrec.UsageError, match="by position"):
        anyrec.Dataset.from_sequence(given)


def test_a_sequence_converts(tmp_path):
    samples = [{"image": Image.fromarray(noise(at)), "label": at} for at in range(3)]
    anyrec.convert(anyrec.Dataset.from_sequence(samples), tmp_path / "out.tar")
    sample = anyrec.open(tmp_path / "out.tar")[2]
    assert np.array_equal(sample["image"], noise(2))
    assert sample["label"] == 2


def test_changing_a_sample_leaves_the_sequence_as_it_was():
    ds = anyrec.Dataset.from_sequence([{"numbers": np.zeros(2)}])
    ds[0]["numbers"] += 1
    ds[0]["other"] = 1
    assert list(ds[0]) == ["numbers"]
    assert not ds[0]["numbers"].any()


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_gets_the_same_tuples_on_many_ranks(ds, workers):
    def collate(samples):
        _, labels = zip(*samples, strict=True)
        return labels, [sample.padding for sample in samples]

    seen = []
    for rank in range(2):
        pairs = ds.as_tuple("image", "label")
        for batch in anyrec.Loader(pairs, 2, collate=collate, rank=rank, world_size=2, workers=workers):
            labels, marks = batch
            assert batch.padding.tolist() == marks
            seen += np.array(labels)[~batch.padding].tolist()
    assert sorted(seen) == list(range(11))


class Batch(dict):
    pass


Pair = namedtuple("Pair", "views size")


@dataclass(frozen=True)
class Record:
    inner: object


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [Batch, UserDict, MappingProxyType])
def test_device_reaches_into_containers_and_keeps_their_types(ds, device, kind):
    torch = pytest.importorskip("torch")
    from anyrec.torch import Loader

    def collate(samples):
        return kind({"record": Record(Pair([np.ones(2), torch.ones(3)], torch.Size([2])))})

    batch = next(iter(Loader(ds, 2, collate=collate, device=device)))
    assert type(batch) is kind
    assert [view.device.type for view in batch["record"].inner.views] == [device, device]
    assert type(batch["record"].inner.size) is torch.Size


def test_a_packed_sequence_moves_by_its_own_rule(ds):
    torch = pytest.importorskip("torch")
    from anyrec.torch import Loader

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    pairs = ds.as_tuple("image", "label")
    on_cpu, on_meta = (
        next(iter(Loader(pairs, 2, collate=lambda _: (packed,), on_error="skip", device=device)))
        for device in ("cpu", "meta")
    )
    for batch in (on_cpu.to("meta"), on_meta):
        assert batch[0].data.is_meta
        assert batch[0].batch_sizes.is_cpu
        assert batch.padding.is_meta


def test_the_constants_of_normalize_go_to_the_device_once(ds, monkeypatch):
    torch = pytest.importorskip("torch")
    from anyrec.torch import Loader

    loader = Loader(ds, 2, ops={"image": ops.Normalize(0.3, 0.7)}, device="meta")
    assert next(iter(loader))["image"].shape == (2, 3, 12, 16)
    monkeypatch.delattr(torch, "as_tensor")
    assert len(list(loader)) == 6


def test_the_device_is_chosen_when_the_loop_starts(ds, monkeypatch):
    torch = pytest.importorskip("torch")
    from anyrec.torch import Loader

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    loader = Loader(ds, 2, device="cuda")
    current = {"cuda": torch.empty(0, device="meta")}
    monkeypatch.setattr(torch, "empty", lambda *_, device: current[device])
    assert next(iter(loader))["image"].is_meta


@pytest.mark.parametrize("place", [{"world_size": 1}, {"world_size": 2, "rank": 1}])
def test_accelerate_shards_the_sampler_once(ds, place):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    from torch.utils.data import DataLoader

    from anyrec.torch import Sampler

    ds = ds[:8]
    seen = []
    for rank in range(2):
        loader = DataLoader(ds, 2, sampler=Sampler(ds, shuffle=True, **place))
        loader = prepare(loader, num_processes=2, process_index=rank)
        assert len(loader) == 2
        seen += [label for batch in loader for label in batch["label"].tolist()]
    assert sorted(seen) == list(range(8))


PRELUDE = """
import os, torch, anyrec, anyrec.torch
from torch.utils.data import DataLoader
ALL = list(range(11))
ds = anyrec.Dataset.from_sequence([{"x": torch.ones(1) * n, "labels": n} for n in ALL])
loader = anyrec.torch.Loader(ds, 2, shuffle=True, world_size="auto")
sampled = DataLoader(ds, 2, sampler=anyrec.torch.Sampler(ds, shuffle=True, world_size="auto"))
"""
ENDING = """
torch.distributed.barrier()
os._exit(0)  # gloo's threads may abort an interpreter that is shutting down
"""
RUNS = {
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
for batches in accelerator.prepare(loader, sampled):
    epochs = [[n for b in batches for n in accelerator.gather_for_metrics(b["labels"]).tolist()] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == ALL and epochs[0] != epochs[1], epochs
""",
    "lightning": """
from lightning import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
seen = [n for b in fabric.setup_dataloaders(sampled) for n in fabric.all_gather(b["labels"]).flatten().tolist()]
assert len(seen) == 12 and set(seen) == set(ALL), seen
seen = [n for b in loader for n in fabric.all_gather(b["labels"])[~fabric.all_gather(b["padding"]).bool()].tolist()]
assert sorted(seen) == ALL, seen
""",
    "transformers": """
from transformers import Trainer, TrainingArguments
trained = []
class Model(torch.nn.Linear):
    def forward(self, x, labels, padding=None):
        if self.training:
            trained.extend(labels.tolist())
        return {"loss": super().forward(x).mean(), "logits": x}
class WithLoader(Trainer):
    get_train_dataloader = get_eval_dataloader = lambda self, *_: loader
class WithSampler(Trainer):
    get_train_dataloader = get_eval_dataloader = lambda self, *_: self.accelerator.prepare(sampled)
def metrics(found):
    return {"once": int(sorted(found.label_ids.tolist()) == ALL)}
for kind in (Trainer, WithLoader, WithSampler):
    trained.clear()
    options = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", num_train_epochs=1, save_strategy="no", report_to=[],
        per_device_train_batch_size=2, per_device_eval_batch_size=2,
    )
    trainer = kind(Model(1, 1), options, train_dataset=ds, eval_dataset=ds, compute_metrics=metrics)
    trainer.train()
    seen = trainer.accelerator.gather(torch.tensor(trained)).tolist()
    assert len(seen) == 12 and set(seen) == set(ALL), (kind, seen)
    assert trainer.evaluate()["eval_once"], kind
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", RUNS)
def test_two_ranks_see_and_count_each_sample_once(tmp_path, framework):
    pytest.importorskip(framework)
    if framework == "transformers":
        pytest.importorskip("accelerate")
    (tmp_path / "run.py").write_text(PRELUDE + RUNS[framework] + ENDING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    job |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "HF_HUB_OFFLINE": "1"}
    places = [os.environ | job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, "run.py"], cwd=tmp_path, env=place) for place in places]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
