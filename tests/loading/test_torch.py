import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, FORMATS, assert_same

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_torchs_own_loader_with_workers(numbered, start):
    pictures = anyrec.concat([numbered(4, f"a{suffix}") for suffix in FORMATS])[2:22]
    ds = anyrec.zip(pictures, anyrec.open(FIXTURES / "mat/dloc_auto_chunks")).as_tuple("image", "label", "labels")
    wanted = ds.read(range(20))  # so that the workers inherit files that are in use
    loader = torch.utils.data.DataLoader(ds, 6, num_workers=2, multiprocessing_context=start)
    assert_same([torch.cat(parts).numpy() for parts in zip(*loader)], list(wanted.values()))


def test_tensors_share_the_batchs_memory(numbered):
    ds = numbered(4)
    (batch,) = anyrec.torch.Loader(ds, 4, with_index=True)
    assert_same({name: tensor.numpy() for name, tensor in batch.items()}, ds.read(range(4)) | {"index": np.arange(4)})
    ragged = ds.map(lambda sample: {"x": np.zeros(sample["label"] + 1), "text": "a"})
    (batch,) = anyrec.torch.Loader(ragged, 4, threads=1)
    assert not any(x.untyped_storage().resizable() for x in batch["x"])  # torch can resize only memory of its own
    assert batch["text"] == ["a"] * 4


def test_devices(numbered):
    ds = numbered(2).as_tuple("image", "label")
    ((images, labels),) = anyrec.torch.Loader(ds, 2, device="meta")
    assert images.is_meta
    assert labels.is_meta
    assert images.shape == (2, 24, 32, 3)
    with pytest.raises(anyrec.UsageError, match="cannot be used"):
        anyrec.torch.Loader(ds, 2, device="cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda(numbered):
    ds = numbered(40)
    found = [batch["image"] for batch in anyrec.torch.Loader(ds, 4, device="cuda")]
    assert all(images.is_cuda for images in found)
    assert_same(torch.cat(found).cpu().numpy(), ds.column("image"))


def test_tensors_of_one_shape_are_stacked(numbered):
    ds = numbered(4)

    def to_tensor(image, rng=None):
        return torch.from_numpy(image).permute(2, 0, 1)

    mapped = ds.map(lambda sample: {"image": to_tensor(sample["image"]), "ragged": torch.ones(sample["label"])})
    for loader in (anyrec.torch.Loader(ds, 4, ops={"image": to_tensor}), anyrec.torch.Loader(mapped, 4)):
        (batch,) = loader
        assert_same(batch["image"].numpy(), ds.column("image").transpose(0, 3, 1, 2))
    assert list(map(len, batch["ragged"])) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.ulonglong),
        lambda x: np.rec.fromarrays([x.astype("u1"), x]).view(np.ndarray)["f1"],
    ],
)
@pytest.mark.parametrize("lengths", [(3, 3), (2, 3)])
def test_arrays_that_torch_cannot_share_are_copied(numbered, make, lengths):
    ds = numbered(2).map(lambda sample: {"x": make(np.arange(lengths[sample["label"]]))})
    (batch,) = anyrec.torch.Loader(ds, 2)
    assert all(isinstance(x, torch.Tensor) for x in batch["x"])
    assert [x.tolist() for x in batch["x"]] == [sample["x"].tolist() for sample in ds]


def test_types_that_torch_lacks_stay_arrays(numbered):
    values = {"long": np.ones(2, np.longdouble), "day": np.array(["2020-01-01"], "M8[D]")}
    (batch,) = anyrec.torch.Loader(numbered(1).map(lambda sample: values), 1)
    assert_same(batch["day"], values["day"][None])
    assert batch["long"].tolist() == [[1, 1]]


def test_a_batch_of_tuples_is_a_tree(numbered):
    ds = numbered(1).as_tuple("image", "label")
    assert [type(batch) for batch in anyrec.torch.Loader(ds, 1)] == [tuple]
    (sharded,) = anyrec.Loader(ds, 1, rank=1, world_size=2)
    tensors = torch.utils._pytree.tree_map(torch.from_numpy, sharded)
    assert [type(item) for item in (*tensors, tensors.padding)] == [torch.Tensor] * 3


@pytest.mark.parametrize("through", ["op", "map"])
def test_one_thread_and_a_global_seed_repeat_a_run(numbered, through):
    ds = numbered(12)
    if through == "op":
        loader = anyrec.Loader(ds, 3, threads=1, ops={"label": lambda label, rng: torch.rand(()).item()})
    else:
        loader = anyrec.Loader(ds.map(lambda sample: {"label": torch.rand(()).item()}), 3, threads=1)
    torch.manual_seed(0)
    found = [number for batch in loader for number in (*batch["label"], torch.rand(()).item())]
    torch.manual_seed(0)
    assert found == [torch.rand(()).item() for _ in range(16)]


def test_normalising_on_a_device_agrees_with_the_host(numbered):
    ds = numbered(4)

    def images(dtype, **options):
        steps = [anyrec.ops.RandomFlip(), anyrec.ops.Normalize([0.1, 0.2, 0.3], 0.5, dtype)]
        return next(iter(anyrec.torch.Loader(ds, 4, ops={"image": steps}, **options)))["image"]

    torch.testing.assert_close(images(torch.bfloat16), images(torch.float32).bfloat16())  # by the device's code
    on_device = images(torch.float16, device="meta")
    assert (on_device.device.type, on_device.shape, on_device.dtype) == ("meta", (4, 3, 24, 32), torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_from_transforms_repeat_and_cross_from_workers(dtype, numbered):
    noise = anyrec.ops.Apply(lambda image: torch.rand(3, 80, 80).to(dtype))
    ds = numbered(6)
    one, other = (next(iter(anyrec.torch.Loader(ds, 6, ops={"image": noise}, workers=n)))["image"] for n in (0, 2))
    assert torch.equal(one, other)
    assert not torch.equal(one[0], one[1])


def test_numpy_and_torch_draw_different_numbers_in_a_transform():
    def draws(_):
        return {"numpy": np.random.randint(4), "torch": int(torch.randint(4, ()))}

    ds = anyrec.open(FIXTURES / "containers/hub.parquet")
    (batch,) = anyrec.Loader(anyrec.concat([ds] * 8), 64, transform=draws, workers=0)
    assert np.mean(batch["numpy"] == batch["torch"]) < 0.6
