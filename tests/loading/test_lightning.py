"""The loader and the sampler inside Lightning's real Trainer."""

import pytest

import anyrec
from anyrec.storage import workarounds

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # Lightning has advice on every small run


def own_loader(ds):
    return anyrec.torch.Loader(ds, 4, shuffle=True)


def sharded_loader(ds):
    return anyrec.torch.Loader(ds, 2, shuffle=True, rank=1, world_size=2)


def with_workers(ds):
    return torch.utils.data.DataLoader(ds, 4, sampler=anyrec.torch.Sampler(ds, shuffle=True), num_workers=1)


def stateful(ds):
    return StatefulDataLoader(ds, 2, sampler=anyrec.torch.Sampler(ds, shuffle=True, rank=1, world_size=2))


class Model(lightning.LightningModule):
    def __init__(self, ds, make):
        super().__init__()
        self.ds = ds
        self.make = make
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []
        self.validated = []

    def train_dataloader(self):
        return self.make(self.ds)

    def val_dataloader(self):
        return anyrec.torch.Loader(self.ds[:11].as_tuple("label"), 2, rank=1, world_size=2)

    def training_step(self, batch):
        self.seen.append(batch["label"].tolist())
        return self.layer(batch["label"][:, None].float()).sum()

    def validation_step(self, batch):
        (labels,) = batch
        self.validated += labels[~batch.padding].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@pytest.fixture
def ds(numbered):
    return numbered(12, size=(8, 8))


@pytest.fixture
def fit(ds, tmp_path):
    def fit(make, checkpoint=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"max_epochs": 3, "limit_val_batches": 0} | options
        model = Model(ds, make)
        lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet, **options).fit(
            model, ckpt_path=checkpoint
        )
        return model

    return fit


def three_epochs(loader, most=3):
    return [batch["label"].tolist() for _ in range(3) for batch in list(loader)[:most]]


@pytest.mark.parametrize("make", [own_loader, sharded_loader, with_workers, stateful])
def test_resuming_between_epochs_gives_the_next_order(ds, fit, tmp_path, make):
    first = fit(make, max_epochs=1)
    rest = fit(make, next(tmp_path.rglob("*.ckpt")))
    assert first.seen + rest.seen == three_epochs(make(ds))


@pytest.mark.parametrize("make", [own_loader, sharded_loader, stateful])
def test_resuming_from_every_step(ds, fit, tmp_path, make):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(make, callbacks=[saving]).seen
    assert whole == three_epochs(make(ds))
    for step in range(1, 7):
        assert fit(make, tmp_path / f"step={step}.ckpt").seen == whole[step:], step


@pytest.mark.parametrize("make", [own_loader, sharded_loader, with_workers, stateful])
@pytest.mark.parametrize("reload", [0, 1])
def test_limited_and_reloaded_loaders_get_each_epochs_order(ds, fit, make, reload):
    model = fit(make, limit_train_batches=2, reload_dataloaders_every_n_epochs=reload)
    assert model.seen == three_epochs(make(ds), most=2)


def test_sharded_validation_follows_a_sanity_check_and_keeps_its_padding(fit):
    model = fit(sharded_loader, max_epochs=2, limit_val_batches=1.0, num_sanity_val_steps=1)
    assert model.validated == [2, 3] + [2, 3, 6, 7, 10] * 2


def test_overfitting_takes_the_loader(fit):
    assert len(fit(own_loader, overfit_batches=1).seen) == 3


def test_lightning_still_starts_loaders_where_the_workaround_looks(fit):
    epochs = []

    def make(ds):
        epochs.append(workarounds.epoch_that_lightning_starts())
        return own_loader(ds)

    fit(make, reload_dataloaders_every_n_epochs=1)
    assert epochs == [0, 1, 2]
