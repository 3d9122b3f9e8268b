import numpy as np
import pytest
import torch

import anyrec
import anyrec.torch
from tests.helpers import FIXTURES, FORMATS, assert_same


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_torchs_own_loader_with_workers(numbered, start):
    pictures = anyrec.concat([numbered(5, f"a{suffix}") for suffix in FORMATS])
    ds = anyrec.zip(pictures, anyrec.open(FIXTURES / "mat/dloc_auto_chunks")).as_tuple("image", "label", "labels")
    wanted = ds.read(range(20))  # so that the workers inherit files that are in use
    loader = torch.utils.data.DataLoader(ds, 6, num_workers=2, multiprocessing_context=start)
    assert_same([torch.cat(parts).numpy() for parts in zip(*loader)], list(wanted.values()))


def test_tensors_share_the_batchs_memory(numbered):
    ds, made = numbered(4), []
    (batch,) = anyrec.torch.Loader(ds, 4, with_index=True)
    assert_same({name: tensor.numpy() for name, tensor in batch.items()}, ds.read(range(4)) | {"index": np.arange(4)})
    ragged = ds.map(lambda sample: made.append(np.zeros(sample["label"] + 1)) or {"x": made[-1], "text": "a"})
    (batch,) = anyrec.torch.Loader(ragged, 4, threads=1)
    assert {x.data_ptr() for x in batch["x"]} <= {x.ctypes.data for x in made} and batch["text"] == ["a"] * 4


def test_devices(numbered):
    ds = numbered(2).as_tuple("image", "label")
    ((images, labels),) = anyrec.torch.Loader(ds, 2, device="meta")
    assert images.is_meta and labels.is_meta and images.shape == (2, 24, 32, 3)
    with pytest.raises(anyrec.UsageError, match="cannot be used"):
        anyrec.torch.Loader(ds, 2, device="cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda(numbered):
    ds = numbered(40)
    found = [batch["image"] for batch in anyrec.torch.Loader(ds, 4, device="cuda")]
    assert all(images.is_cuda for images in found)
    assert_same(torch.cat(found).cpu().numpy(), ds.column("image"))
