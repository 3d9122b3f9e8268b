import os
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyrec
from tests.helpers import FIXTURES, MAGIC, assert_same, cli, expected, framed, labelled, picture_file, write_rec

RECORDIO = FIXTURES / "recordio"
PAYLOADS = st.lists(st.lists(st.just(MAGIC) | st.binary(max_size=9), max_size=6).map(b"".join), min_size=1, max_size=12)


def data(path, **options):
    return [sample["data"] for sample in anyrec.open(path, dialect="raw", **options)]


@pytest.fixture
def pictures(tmp_path):
    """Ten pictures whose records are all of one size, under shuffled keys that are their ids."""
    keys = [3, 7, 1, 9, 0, 5, 2, 8, 4, 6]
    return write_rec(tmp_path / "a.rec", [labelled(key, key, picture_file(key, "BMP")) for key in keys], keys)


@pytest.mark.slow
@given(PAYLOADS)
def test_scan_and_index_find_what_a_plain_writer_wrote(tmp_path_factory, payloads):
    path = write_rec(tmp_path_factory.mktemp("rec") / "a.rec", payloads)
    index = path.with_suffix(".idx").read_bytes()
    assert data(path) == payloads
    path.with_suffix(".idx").unlink()
    assert data(path) == payloads
    cli("index", path, "--keys", "count")
    assert path.with_suffix(".idx").read_bytes() == index


def test_large_and_small_records_mixed(tmp_path):
    sizes = [10] * 300 + [3 << 20] * 3 + [100_000] * 300 + [7] * 1000
    payloads = [bytes([at % 251]) * size for at, size in enumerate(sizes)]
    path = tmp_path / "a.rec"
    path.write_bytes(b"".join(MAGIC + struct.pack("<I", len(p)) + p + bytes(-len(p) % 4) for p in payloads))
    assert data(path) == payloads


def test_past_4_gib(tmp_path):
    size, path = 500 << 20, tmp_path / "sparse.rec"
    with path.open("wb") as stream:
        for _ in range(9):
            stream.write(MAGIC + struct.pack("<I", size))
            stream.seek(size, os.SEEK_CUR)
        stream.write(framed(b"last"))
    cli("index", path)
    assert path.with_suffix(".idx").read_text().endswith(f"9\t{9 * (size + 8)}\n")
    assert anyrec.open(path, dialect="raw")[9] == {"data": b"last"}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace("\t", "  ").replace("\n", " \n"),
    ],
)
def test_an_index_as_editors_save_it(pictures, change):
    clean = anyrec.open(pictures)
    keys, samples, index = list(clean.keys), list(clean), pictures.with_suffix(".idx")
    index.write_bytes(change(index.read_text()).encode())
    assert anyrec.open(pictures).keys == keys
    assert_same(list(anyrec.open(pictures)), samples)


def test_text_keys_stay_text():
    ds = anyrec.open(RECORDIO / "string_keys" / "data.rec")
    assert ds.by_key("007") != ds.by_key("7")


def test_an_index_may_name_only_some_records(pictures):
    index = pictures.with_suffix(".idx")
    lines = index.read_text().splitlines(keepends=True)
    index.write_text("".join(lines[::3]))
    assert [sample["label"] for sample in anyrec.open(pictures)] == [3, 9, 2, 6]
    index.write_text("".join(lines[:4]))
    with pytest.raises(anyrec.DataError, match="stops after 4 records"):
        anyrec.open(pictures)
    assert anyrec.open(pictures, index=index).keys == [3, 7, 1, 9]


def test_no_cut_of_an_index_gives_a_wrong_or_shorter_dataset(pictures):
    index = pictures.with_suffix(".idx")
    text = index.read_bytes()
    for size in range(len(text) - 1):
        index.write_bytes(text[:size])
        with pytest.raises(anyrec.DataError):
            list(anyrec.open(pictures))


@pytest.mark.parametrize("swapped", [2, 10])
def test_ids_show_a_stale_index(pictures, swapped):
    index = pictures.with_suffix(".idx")
    keys, offsets = zip(*(line.split() for line in index.read_text().splitlines()))
    offsets = [*offsets[1:swapped], offsets[0], *offsets[swapped:]]
    index.write_text("".join(f"{key}\t{offset}\n" for key, offset in zip(keys, offsets)))
    with pytest.raises(anyrec.DataError, match="stale"):
        anyrec.open(pictures).by_key(3)


@pytest.mark.parametrize(
    ("line", "message"),
    [("1\t18446744073709551615", "overflowed"), ("0 12 34", "key TAB offset"), ("1\t99999999", "does not fit")],
)
def test_bad_index_lines(pictures, line, message):
    pictures.with_suffix(".idx").write_text(f"3\t0\n{line}\n")
    with pytest.raises(anyrec.DataError, match=message):
        anyrec.open(pictures)


def test_every_cut_of_an_indexed_file_fails_on_open(tmp_path):
    path = write_rec(tmp_path / "a.rec", [b"one", MAGIC * 2 + b"two", b"three" * 3])
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(anyrec.DataError):
            anyrec.open(path)


def test_a_missing_index_is_built_in_the_cache_and_follows_the_file(pictures, cache):
    pictures.with_suffix(".idx").unlink()
    assert len(anyrec.open(pictures)) == 10
    assert list(cache.glob("scan-*"))
    assert os.listdir(pictures.parent) == ["a.rec"]
    pictures.write_bytes(pictures.read_bytes() * 2)
    assert len(anyrec.open(pictures)) == 20
    assert len(list(cache.glob("scan-*"))) == 1


def test_reading_works_without_a_usable_cache(pictures, monkeypatch):
    monkeypatch.setenv("ANYREC_CACHE", str(pictures / "below a file"))
    assert anyrec.open(pictures).by_key(9)["label"] == 9


def test_a_file_that_changes_under_an_open_dataset(pictures):
    ds = anyrec.open(pictures)
    os.truncate(pictures, 100)
    with pytest.raises(anyrec.StorageError, match="changed"):
        ds[5]


@pytest.mark.parametrize("layout", ["classic", "builder", "flat", "rounded"])
def test_insightface_with_a_rebuilt_a_counted_or_no_index(tmp_path, layout):
    case = RECORDIO / f"insightface_{layout}"
    path, original = shutil.copy(case / "train.rec", tmp_path / "train.rec"), anyrec.open(case / "train.rec")
    assert anyrec.open(path).keys == expected(case)["insightface"]["image_keys"]
    cli("index", path)
    assert path.with_suffix(".idx").read_bytes() == (case / "train.idx").read_bytes()
    cli("index", path, "--keys", "count")
    assert_same(list(anyrec.open(path)), list(original))


def test_index_counts_as_rec2idx_does_and_keeps_a_differing_old_one(pictures):
    index = pictures.with_suffix(".idx")
    old = index.read_text()
    report = cli("index", pictures, index, "--json").json
    assert index.read_text() == "".join(f"{at}\t{line.split()[1]}\n" for at, line in enumerate(old.splitlines()))
    assert (pictures.parent / "a.idx.old").read_text() == old
    assert report["old_index"].endswith(".old")
    assert cli("index", pictures, "--json").json["old_index"] is None
    cli("index", pictures, "--keys", "id")
    assert index.read_text() == old


def test_index_refuses_what_would_do_harm(tmp_path):
    path = write_rec(tmp_path / "a.rec", [labelled(0, 5, b"x")] * 2)
    content = path.read_bytes()
    assert "id of its own" in cli("index", path, "--keys", "id", status=1).err
    cli("index", path, path, status=2)
    assert path.read_bytes() == content
    path.write_bytes(content[:-5])
    assert "cut short" in cli("index", path, tmp_path / "new.idx", status=1).err
    assert not (tmp_path / "new.idx").exists()


def test_float_labels_batch_as_floats_even_where_they_are_whole(tmp_path):
    path = write_rec(tmp_path / "a.rec", [labelled(label, 0, picture_file(0)) for label in (1.0, 2.0, 0.5)])
    ds = anyrec.open(path)
    assert ds.read([0, 1])["label"].dtype == ds.read([2])["label"].dtype == np.float32
    assert ds.num_classes is None
