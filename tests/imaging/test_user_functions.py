import random
import sys
import time
import types
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import anyrec
from tests.helpers import pixels, write
from tests.layout_files import h5

COUNT = 12
PLACES = ["transform", "map", "map under a view", "op", "Apply", "collate"]
MODULE_RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    samples = [{"x": np.full(2, float(number)), "image": pixels(0)} for number in range(COUNT)]
    path = tmp_path_factory.mktemp("data") / "data.lmdb"
    write(path, samples)
    return anyrec.open(path)


def loader_for(ds, place, function, **options):
    """A loader in which the field "x" passes through the function."""

    def whole(sample):
        return {"x": function(sample["x"])}

    if place == "map":
        return anyrec.Loader(ds.map(whole), 3, **options)
    if place == "map under a view":
        return anyrec.Loader(ds.map(whole)[:], 3, **options)
    given = {
        "transform": {"transform": whole},
        "op": {"ops": {"x": lambda value, rng: function(value)}},
        "Apply": {"ops": {"x": anyrec.ops.Apply(function)}},
        "collate": {"collate": lambda samples: {"x": [np.copy(function(sample["x"])) for sample in samples]}},
    }
    return anyrec.Loader(ds, 3, **given[place], **options)


def rows(batches):
    return np.concatenate([batch["x"] for batch in batches]).tolist()


def assert_fresh_and_repeatable(make, settings=({"workers": 0, "threads": 3}, {"workers": 2})):
    runs = []
    for options in settings:
        loader = make(**options)
        runs.append(rows(loader) + rows(loader))
    assert all(run == runs[0] for run in runs)
    assert len(np.unique(runs[0])) == np.size(runs[0])


@pytest.mark.parametrize("place", PLACES)
def test_own_generators_are_seeded_for_each_sample(ds, place):
    def make(**options):
        held = [
            random.Random(0),
            random.Random(0),
            np.random.default_rng(0),
            np.random.default_rng(0),
            np.random.Generator(np.random.Philox(0)),
            np.random.RandomState(0),
            np.random.RandomState(np.random.PCG64(0)),
        ]
        bits = np.random.SFC64(0)

        def draw(_):
            numbers = [generator.random() for generator in held]
            time.sleep(0.001)  # lets another thread in
            return np.array([*numbers, bits.random_raw(), held[0].gauss(0, 1), held[5].normal()])

        return loader_for(ds, place, draw, **options)

    assert_fresh_and_repeatable(make)


class InSlot:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, _):
        return self.rng.random(1)


class InClass:
    rng = np.random.default_rng(0)

    def draw(self, _):
        return self.rng.random(1)


class Lazy:
    rng = None

    def __call__(self, _):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        return np.array([self.rng.random(), random.random()])


def from_module(_):
    return MODULE_RNG.random(1)


def in_other_module():
    helpers = types.ModuleType("helpers")
    exec("import random\nrng = random.Random(0)\ndef draw(): return [rng.random() for _ in range(1)]", vars(helpers))
    return eval("lambda _: array(helpers.draw())", {"helpers": helpers, "array": np.array})


def in_torch():
    torch = pytest.importorskip("torch")
    held = {"generators": (torch.Generator(), torch.Generator())}
    return lambda _: np.array([torch.rand(1, generator=one).item() for one in held["generators"]])


HOLDERS = {
    "slot": InSlot,
    "class": lambda: InClass().draw,
    "lazy": Lazy,
    "global": lambda: lambda value: from_module(value),
    "module": in_other_module,
    "default": lambda: lambda _, rng=np.random.default_rng(0): rng.random(1),  # noqa: B008
    "partial": lambda: partial(lambda draw, _: np.array([draw()]), random.Random(0).random),
    "torch": in_torch,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_generators_are_found_wherever_they_are_held(ds, holder):
    assert_fresh_and_repeatable(lambda **options: loader_for(ds, "transform", HOLDERS[holder](), **options))


def test_a_generator_may_be_replaced_between_epochs(ds):
    function = InSlot()
    loader = loader_for(ds, "Apply", function, workers=0)
    found = []
    for _ in range(2):
        function.rng = np.random.default_rng(0)
        found += rows(loader)
    assert len(np.unique(found)) == 2 * COUNT


def test_the_maps_of_one_dataset_draw_apart(ds):
    one, two = InSlot(), InSlot()
    mapped = ds.map(lambda _: {"x": one(0)}).map(lambda sample: {"x": np.append(sample["x"], two(0))})
    assert_fresh_and_repeatable(partial(anyrec.Loader, mapped, 3))


@pytest.mark.parametrize("place", ["transform", "op"])
def test_the_training_keeps_its_place_in_a_generator_that_it_shares(ds, place):
    function = InSlot()
    rows(loader_for(ds, place, function, workers=0))
    assert function.rng.random() == np.random.default_rng(0).random()


def test_global_draws_do_not_depend_on_what_a_function_holds(ds):
    def plain(_):
        return np.array([random.random(), np.random.rand()])

    def holding(_, draws=(random.random, np.random.rand, MODULE_RNG.random)):
        return np.array([draw() for draw in draws][:2])

    one, two = (rows(loader_for(ds, "transform", function, workers=0)) for function in (plain, holding))
    assert one == two


def test_a_large_table_is_not_searched(ds):
    table = [[{"row": row} for row in range(300)] for _ in range(300)]
    loader = loader_for(ds, "transform", lambda value: value + len(table), workers=0)
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        rows(loader)
    finally:
        sys.setprofile(None)
    assert len(events) < 300 * 300


@pytest.mark.slow
@pytest.mark.parametrize("seeds_itself", [False, True])
def test_albumentations_draws_anew_and_repeats_after_a_resume(ds, monkeypatch, seeds_itself):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")

    def make(**options):
        noise = library.OneOf([library.Sequential([library.GaussNoise(p=1)], p=1)], p=1)
        augment = library.Compose([library.RandomCrop(8, 8), library.HorizontalFlip(), noise])

        def transform(sample):
            if seeds_itself:
                augment.set_random_seed(random.getrandbits(32))
            return {"x": np.array([hash(tuple(augment(image=sample["image"])["image"].ravel().tolist()))])}

        return anyrec.Loader(ds, 3, transform=transform, **options)

    assert_fresh_and_repeatable(make, [{"workers": workers} for workers in (0, 1, 3)])
    loader = make(workers=1)
    batches = iter(loader)
    next(batches)
    resumed = make(workers=3)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(batches)


def reusing(buffer):
    def fill(value):
        buffer[:2] = value
        time.sleep(0.001)  # lets another thread in
        return buffer[:2]

    return fill


EXPECTED = [[number, number] for number in range(COUNT)]


@pytest.mark.parametrize("options", [{"workers": 0, "threads": 3}, {"workers": 2}])
@pytest.mark.parametrize("place", PLACES[:-1])
def test_a_reused_buffer_gives_right_rows(ds, place, options):
    assert rows(loader_for(ds, place, reusing(np.zeros(3)), **options)) == EXPECTED


def test_two_views_may_share_a_function_that_reuses_its_buffer(ds):
    fill = reusing(np.zeros(3))

    def whole(sample):
        return {"x": fill(sample["x"])}

    joined = anyrec.concat([ds[:3].map(whole), ds[3:].map(whole)])
    assert rows(anyrec.Loader(joined, 3, threads=3)) == EXPECTED


def test_collate_may_reuse_its_batch(ds):
    out = np.zeros((3, 2))

    def collate(samples):
        np.stack([sample["x"] for sample in samples], out=out)
        time.sleep(0.001)
        return {"x": out}

    assert rows(list(anyrec.Loader(ds, 3, collate=collate, threads=3))) == EXPECTED


def test_a_reused_buffer_is_read_and_converted(ds, tmp_path):
    fill = reusing(np.zeros(3))
    mapped = ds.map(lambda sample: {"x": fill(sample["x"])})
    assert mapped.read(range(COUNT))["x"].tolist() == EXPECTED
    anyrec.convert(mapped, tmp_path / "out.lmdb")
    assert anyrec.open(tmp_path / "out.lmdb").read(range(COUNT))["x"].tolist() == EXPECTED


def test_reused_containers_keep_their_values(ds):
    @dataclass(frozen=True)
    class Record:
        values: bytearray

    pair = namedtuple("pair", "numbers record")([0], Record(bytearray(1)))
    out = {"nested": {"pair": pair}}

    def fill(sample):
        out["number"] = pair.numbers[0] = pair.record.values[0] = int(sample["x"][0])
        return out

    for number, sample in enumerate(list(ds.map(fill))):
        assert sample == {"number": number, "nested": {"pair": ([number], Record(bytearray([number])))}}


@pytest.mark.parametrize("place", ["transform", "map", "op"])
def test_a_reused_tensor_gives_right_rows(ds, place):
    torch = pytest.importorskip("torch")
    fill = reusing(torch.zeros(3))
    loader = loader_for(ds, place, lambda value: fill(torch.tensor(value)), workers=0, threads=3)
    assert rows(loader) == EXPECTED


def test_a_generator_is_seeded_below_a_view_of_chunked_data(tmp_path):
    path = h5(tmp_path / "a.h5", {"x": np.zeros((40, 2))}, chunks=(20, 2), compression="gzip")

    def noise():
        rng = np.random.default_rng()
        ds = anyrec.open(path).map(lambda sample: sample | {"noise": rng.random()}).as_tuple("noise")
        return [batch[0].tolist() for batch in anyrec.Loader(ds, 8, shuffle=True)]

    assert noise() == noise()
