"""A `Source` of the user's own, which is in no file, works wherever a dataset does."""

import pickle

import numpy as np
import pytest

import anyrec
from anyrec.sources.base import View
from anyrec.threads import SERIAL
from tests.helpers import assert_same, picture_file


class Numbered(anyrec.Source):
    schema = {"image": anyrec.Field("picture"), "label": anyrec.Field("number", "int64")}

    def __init__(self, count, bad=None):
        self.files = [b"no image" if at == bad else picture_file(at) for at in range(count)]

    def __len__(self):
        return len(self.files)

    def fetch(self, positions, fields, pool):
        columns = {"image": [anyrec.Picture(self.files[at]) for at in positions], "label": positions.copy()}
        return {name: columns[name] for name in fields or columns}


def test_it_is_shown_joined_and_named_in_errors(numbered):
    ds = anyrec.Dataset(Numbered(6))
    assert repr(ds) == "<anyrec.Dataset of 6 samples from a custom source>"
    assert ds._repr_png_().startswith(b"\x89PNG")
    assert ds.num_classes == 6
    assert anyrec.concat([ds, numbered(2)]).column("label").tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert anyrec.zip(ds, ds[::-1])[0]["label_2"] == 5
    for call, message in [
        (lambda: ds.column("text"), "a custom source has no field 'text'"),
        (lambda: ds.by_key("x"), "a custom source has no sample"),
        (lambda: anyrec.zip(ds, ds[:2]), "a custom source has 6 samples"),
        (lambda: anyrec.concat([ds, ds.as_tuple("label")]), "a custom source has the fields"),
        (lambda: anyrec.Dataset(Numbered(6, bad=4))[4], "sample 4"),
        (lambda: anyrec.Dataset("train.lmdb"), "anyrec.open"),
    ]:
        with pytest.raises(anyrec.Error, match=message):
            call()


def test_it_loads_and_resumes_and_another_source_refuses_its_state():
    loader = anyrec.Loader(anyrec.Dataset(Numbered(6)), 2, shuffle=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    resumed = anyrec.Loader(pickle.loads(pickle.dumps(loader.dataset)), 2, shuffle=True)
    resumed.load_state_dict(state)
    assert_same(list(resumed), list(batches))
    with pytest.raises(anyrec.UsageError, match="another dataset"):
        anyrec.Loader(anyrec.Dataset(Numbered(7)), 2, shuffle=True).load_state_dict(state)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_an_unpickled_builder_makes_the_loaders_batches(numbered, in_a_file):
    ds = numbered(6) if in_a_file else anyrec.Dataset(Numbered(6, bad=4))
    ops = {"image": [anyrec.ops.RandomResizedCrop(8), anyrec.ops.RandomFlip()]}
    sampler = anyrec.samplers.Weighted(ds, np.ones(6), num_samples=30)
    loader = anyrec.Loader(ds, 4, ops=ops, sampler=sampler, on_error="skip", with_index=True)
    builder = pickle.loads(pickle.dumps(loader._builder()))
    built = [builder.build(plan, SERIAL).batch for plan in loader._schedule.begin()]
    assert_same(built, list(loader))
    assert bool(loader.skipped) != in_a_file


class Rolled(View):
    rearranges = True

    def __init__(self, inner, by):
        super().__init__(inner)
        self.by = by

    def parts(self):
        return self.inner, self.by

    def fetch(self, positions, fields, pool):
        return self.inner.fetch((positions + self.by) % len(self), fields, pool)


def test_a_view_is_told_from_others_by_its_parts(numbered):
    ds = numbered(6)
    rolled = anyrec.Dataset(Rolled(ds.source, 1))
    sampler = anyrec.samplers.Weighted(rolled, np.ones(6))
    state = anyrec.Loader(rolled, 2).state_dict()
    same = pickle.loads(pickle.dumps(rolled))
    anyrec.Loader(same[:], 2, sampler=sampler)
    anyrec.Loader(same, 2).load_state_dict(state)
    for other in ds, anyrec.Dataset(Rolled(ds.source, 2)):
        with pytest.raises(anyrec.UsageError, match="made for other samples"):
            anyrec.Loader(other, 2, sampler=sampler)
        with pytest.raises(anyrec.UsageError, match="another dataset"):
            anyrec.Loader(other, 2).load_state_dict(state)
