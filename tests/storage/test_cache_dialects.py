"""What the cache keeps of a user's own dialect."""

import collections
import enum
import json
import pickle
import sys
import types

import numpy as np
import pytest

import anyrec
from tests.helpers import assert_same, picture_file, write_lmdb

LABELS = {"up": list(range(300)), "down": list(range(999, 699, -1))}


class Labels(anyrec.Dialect):
    name, formats = "labels", ("lmdb",)

    def __init__(self, level, version):
        self.level = level
        self.version = version

    def detect(self, records):
        return None

    def open(self, records, options):
        def label(record):
            return json.loads(record)[self.level]

        def in_order():
            return np.argsort(list(map(label, records.read(np.arange(len(records))))))

        rows = records.remember("rows", in_order, version=self.version)
        return anyrec.RecordSource(records, lambda record: {"label": label(record)}, rows)


@pytest.fixture
def labelled(tmp_path):
    records = {b"%03d" % at: json.dumps({"up": at, "down": 999 - at}).encode() for at in range(300)}
    return write_lmdb(tmp_path / "a.lmdb", records)


def check(path, dialect, level):
    assert anyrec.open(path, dialect=dialect).column("label").tolist() == sorted(LABELS[level])
    assert [sample["label"] for sample in anyrec.open(path, dialect=dialect, cache=True)] == sorted(LABELS[level])


def test_a_dialect_without_a_version_is_never_served_from_an_old_cache(labelled, caplog):
    check(labelled, Labels("up", None), "up")
    check(labelled, Labels("down", None), "down")
    assert "Labels has no `version`" in caplog.text


def test_entries_are_kept_until_the_version_changes(labelled, cache):
    check(labelled, Labels("up", 0), "up")
    built = set(cache.iterdir())
    assert {"rows", "column", "samples"} <= {entry.name.partition("-")[0] for entry in built}
    check(labelled, Labels("up", 0), "up")
    assert set(cache.iterdir()) == built
    check(labelled, Labels("down", 1), "down")


def test_allowed_code_that_is_not_installed_is_never_served_from_an_old_cache(tmp_path, monkeypatch):
    helper = types.ModuleType("helper")
    monkeypatch.setitem(sys.modules, "helper", helper)
    record = pickle.PROTO + b"\2}X\5\0\0\0labelchelper\nlabel\n)Rs."
    path = write_lmdb(tmp_path / "a.lmdb", {b"0": record})
    for label in (1, 2):
        helper.label = label.__int__
        assert anyrec.open(path, allow=["helper.label"], cache=True)[0] == {"label": label}


class Kind(enum.IntEnum):
    CAT = 1


Point = collections.namedtuple("Point", "x y")
VALUES = {
    "enum": Kind.CAT,
    "frozen": frozenset([1]),
    "buffer": bytearray(b"a"),
    "ordered": collections.OrderedDict(a=1),
    "nested": [{"point": Point(1, 2)}],
    "masked": np.ma.array([1, 2], mask=[True, False]),
    "text": np.str_("a"),
    "texts": np.array(["a", "bc"]),
    "half": np.float16(1.5),
    "scalar": np.array(3, "u2"),
    "swapped": np.arange(3, dtype=">i2"),
    "empty": np.zeros((0, 4), "f4"),
    "huge": 2**70,
    "flag": True,
    "plain": {"a": (1, None, {2.5}), 3: [b"x", 1j]},
}


class Values(anyrec.Dialect):
    name, formats = "values", ("lmdb",)

    def detect(self, records):
        return None

    def open(self, records, options):
        return anyrec.RecordSource(records, lambda record: VALUES | dict.fromkeys(record.decode(), 1))


def test_cached_values_keep_their_exact_types(tmp_path):
    path = write_lmdb(tmp_path / "a.lmdb", {b"0": b"", b"1": b"x", b"2": b""})
    plain = anyrec.open(path, dialect=Values())
    cached = anyrec.open(path, dialect=Values(), cache=True)
    assert repr(list(cached)) == repr(list(plain))
    assert list(map(type, cached[0].values())) == list(map(type, VALUES.values()))
    assert list(cached.read([0, 2])) == list(plain.read([0, 2]))
    assert_same(cached.read([0, 1])["x"], plain.read([0, 1])["x"])


class Swapped(Labels):
    """Gives the same first and last samples at each level, and swaps two between them."""

    def open(self, records, options):
        rows = np.arange(len(records))
        if self.level == "down":
            rows[[101, 102]] = 102, 101
        return anyrec.RecordSource(records, lambda record: {"label": json.loads(record)["up"]}, rows)


def test_a_table_follows_the_keys_that_a_dialect_gives_today(labelled, tmp_path):
    (tmp_path / "chosen.csv").write_text("key,weight\n101,5\n")
    for level in LABELS:
        ds = anyrec.open(labelled, dialect=Swapped(level, None), table=tmp_path / "chosen.csv")
        assert list(ds) == [{"label": 101, "weight": 5}]


def test_a_dialect_chooses_the_mode_and_names_a_sidecar(tmp_path):
    class Grey(Labels):
        def open(self, records, options):
            side = records.file.sibling("label.txt")
            label = int(side.read())
            source = anyrec.RecordSource(records, lambda record: {"image": anyrec.Picture(record), "label": label})
            source.add_sidecar(side)
            source.set_default_mode("L")
            return source

    path = write_lmdb(tmp_path / "a.lmdb", {b"0": picture_file(0, "PNG", (4, 6))})
    for label in (7, 123):
        (path / "label.txt").write_text(str(label))
        sample = anyrec.open(path, dialect=Grey("up", 1), cache=True)[0]
        assert (sample["image"].shape[:2], sample["image"].size, sample["label"]) == ((4, 6), 24, label)
