"""`on_error="skip"`."""

from collections import Counter

import numpy as np
import pytest

import anyrec
from anyrec.samplers import PK, ClassBalanced, Mixture
from tests.helpers import picture_file

GOOD = picture_file(0, size=(8, 8))


@pytest.fixture
def damaged(tmp_path):
    """Sample 0 of every ten is bad, and so are the ten with the label 3."""
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        for at in range(60):
            is_bad = at % 10 == 0 or at // 10 == 3
            writer.write({"image": b"broken" if is_bad else GOOD, "label": at // 10})
    return anyrec.open(tmp_path / "a.rec")


def skipping(ds, batch_size, **options):
    return anyrec.Loader(ds, batch_size, on_error="skip", **options)


def test_stand_ins_are_marked_on_one_rank(damaged):
    marks = [[True, False, False], [False] * 3]
    assert [batch["padding"].tolist() for batch in skipping(damaged[:6], 3)] == marks
    assert [batch.padding.tolist() for batch in skipping(damaged[:6].as_tuple("image"), 3)] == marks


def test_pk_keeps_its_groups_even_where_an_identity_is_all_bad(damaged):
    sampler = PK(damaged, p=3, k=4, num_batches=12)
    batches = list(skipping(damaged, 12, sampler=sampler, with_index=True))
    for batch in batches:
        assert list(Counter(batch["label"].tolist()).values()) == [4, 4, 4]
        assert (batch["label"].reshape(3, 4) == batch["label"][::4, None]).all()
    last_third = skipping(damaged, 4, sampler=sampler, with_index=True, rank=2, world_size=3)
    assert [batch["index"].tolist() for batch in last_third] == [batch["index"][8:].tolist() for batch in batches]


def test_classes_and_mixtures_keep_their_shares(damaged):
    ds = damaged[:30]
    (batch,) = skipping(ds, 90, sampler=ClassBalanced(ds, num_samples=90))
    assert np.bincount(batch["label"]).tolist() == [30, 30, 30]
    mixture = Mixture([ds[:2], ds[11:20]], [1, 1], num_samples=40)
    (batch,) = skipping(mixture.dataset, 40, sampler=mixture)
    assert np.bincount(batch["label"]).tolist() == [20, 20]


def test_skipping_stops_past_a_hundred_samples_and_a_tenth(damaged):
    assert len(list(skipping(damaged.select([0, 1] * 100), 50))) == 4
    many = damaged.select([0, 1] * 101)
    with pytest.raises(anyrec.DataError, match=r"101 of the 202 .* max_bad_share=1"):
        list(skipping(many, 50))
    assert len(list(skipping(many, 50, max_bad_share=1))) == 5
    assert len(list(skipping(damaged.select(([1] * 9 + [0]) * 102), 510))) == 2


def test_a_few_bad_samples_do_not_add_up_over_the_epochs(damaged):
    loader = skipping(damaged, 60)
    for _ in range(8):
        list(loader)
    assert loader.skipped == 120
