"""`Writer`, `convert` and `extract` keep every value, and the formats' own libraries read the result."""

import csv
import io
import os
import pickle
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import (
    FIXTURES,
    FORMATS,
    MAGIC,
    assert_same,
    cli,
    decoded,
    encoded,
    files_in,
    picture_file,
    pixels,
    python,
    read_lmdb,
    write,
    write_lmdb,
)

every_format = pytest.mark.parametrize("suffix", FORMATS)


def everything(at):
    return {
        "image": picture_file(at, "JPEG"),
        "mask": encoded(np.full((24, 32), at, np.uint8)),
        "label": 2**24 + 1 + at,
        "score": at / 3,
        "flag": bool(at % 2),
        "text": ["naïve 猫", "", "=1+1"][at % 3],
        "data": bytes(at),
        "grid": np.arange(6, dtype=np.int16).reshape(2, 3) + at,
        "wave": np.array([1j, at], np.complex64),
        "boxes": np.ones((at, 4), np.float32),
        "nested": {"a": (1, None), "b": [np.arange(at)]},
    }


def as_read(sample):
    return sample | {"image": decoded(sample["image"]), "mask": decoded(sample["mask"], "L")}


@every_format
def test_any_field_survives_writing_and_converting(tmp_path, suffix):
    keys = ["b", "a/é.jpg", b"\xff", "7"]
    path = write(tmp_path / f"a{suffix}", map(everything, range(4)), keys, classes=["x", "y"])
    for other in FORMATS:
        cli("convert", path, copy := tmp_path / f"b{other}")
        for ds in anyrec.open(path), anyrec.open(copy):
            assert_same(list(ds), [as_read(everything(at)) for at in range(4)])
            assert (ds.keys, ds.classes) == (keys, ["x", "y"])


@pytest.mark.portable
@every_format
def test_files_of_format_version_1_open_whole(suffix):
    ds = anyrec.open(FIXTURES / "written" / "version_1" / f"data{suffix}")
    assert (ds.keys, ds.classes, ds.dialect) == (["0.jpg", "1.jpg", "2.jpg"], ["x", "y"], "anyrec")
    for at, sample in enumerate(ds):
        wanted = as_read(everything(at))
        assert np.abs(sample.pop("image").astype(int) - wanted.pop("image")).max() < 9
        assert_same(sample, wanted)


def test_pack_convert_and_extract_give_back_the_tree(tmp_path, tree):
    cli("pack", tree, path := tmp_path / "0.rec")
    for step, suffix in enumerate([".mat", ".lmdb", ".h5", ".rec"], 1):
        cli("convert", path, path := tmp_path / f"{step}{suffix}")
    cli("extract", path, tmp_path / "back")
    assert files_in(tmp_path / "back") == files_in(tree)


def test_convert_keeps_stored_types_and_corrects_swapped_colours(tmp_path):
    source = FIXTURES / "mat" / "dloc_short_names"
    cli("convert", source, tmp_path / "dloc.h5")
    assert_same(list(anyrec.open(tmp_path / "dloc.h5")), list(anyrec.open(source)))
    with h5py.File(tmp_path / "dloc.h5") as file:
        assert (file["features_w_offset"].dtype, file["features_w_offset"].chunks) == (np.float64, (1, 4, 11, 21))
    segm = anyrec.open(FIXTURES / "lmdb/segm_colour/data.lmdb")
    cli("convert", FIXTURES / "lmdb/segm_colour/data.lmdb", tmp_path / "true.lmdb")
    assert_same(decoded(read_lmdb(tmp_path / "true.lmdb")[segm.keys[0].encode()]), segm[0]["image"])


def test_convert_stops_at_what_it_cannot_carry(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["rate"] = np.arange(12).reshape(4, 3), 16000
    assert "rate" in cli("convert", tmp_path / "a.h5", tmp_path / "b.rec", status=1).err
    cli("convert", tmp_path / "a.h5", tmp_path / "b.rec", "--fields", "x")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("lmdb/*/data.*")), ids=lambda path: path.parent.name)
def test_every_lmdb_dialect_converts(tmp_path, path):
    cli("convert", path, tmp_path / "a.h5")
    old, new = anyrec.open(path), anyrec.open(tmp_path / "a.h5")
    assert new.keys == old.keys
    np.testing.assert_equal(list(new), list(old))


def test_reencoding_happens_on_request(tmp_path, tree):
    cli("pack", tree, tmp_path / "a.rec", "--resize", 12, "--center-crop", "--encoding", "webp", "--quality", 80)
    files = anyrec.open(tmp_path / "a.rec", mode="encoded").column("image")
    assert {(image.format, image.size) for image in map(Image.open, map(io.BytesIO, files))} == {("WEBP", (12, 12))}


def test_other_libraries_read_what_we_write(tmp_path):
    samples = list(map(everything, range(3)))
    for suffix in FORMATS:
        write(tmp_path / f"a{suffix}", samples, ["0.jpg", "1.jpg", "2.jpg"])
    assert read_lmdb(tmp_path / "a.lmdb")[b"1.jpg"] == samples[1]["image"]
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same(file["grid"][1], samples[1]["grid"])
        assert (file["image"][2].tobytes(), file["text"].asstr()[0]) == (samples[2]["image"], "naïve 猫")
    found = pytest.importorskip("matio").load_from_mat(tmp_path / "a.mat")
    assert {name for name in found if name[0] != "_"} == set(samples[0])
    assert_same(np.array(found["grid"]), np.stack([sample["grid"] for sample in samples]))
    assert found["wave"].tolist() == [sample["wave"].tolist() for sample in samples]
    assert found["label"].tolist() == [[sample["label"]] for sample in samples]
    assert found["flag"].dtype == bool
    assert found["text"][0, 0] == "naïve 猫"
    assert found["image"][1, 0].tobytes() == samples[1]["image"]
    assert found["boxes"][2, 0].shape == (2, 4)


MXNET = """
import sys, mxnet as mx
records = mx.recordio.MXIndexedRecordIO(sys.argv[1][:-3] + "idx", sys.argv[1], "r")
for key in records.keys:
    header, body = mx.recordio.unpack(records.read_idx(key))
    print(key, header.label, body and mx.image.imdecode(body).shape)
"""


@pytest.mark.skipif("ANYREC_MXNET_PYTHON" not in os.environ, reason="needs a Python with MXNet")
@pytest.mark.parametrize(("dialect", "first"), [("anyrec", 0), ("insightface", 1)])
def test_mxnet_reads_what_we_write(tmp_path, tree, dialect, first):
    cli("pack", tree, tmp_path / "a.rec", "--dialect", dialect)
    lines = subprocess.check_output([os.environ["ANYREC_MXNET_PYTHON"], "-c", MXNET, tmp_path / "a.rec"], text=True)
    assert lines.splitlines()[:12] == [f"{at + first} {at // 4}.0 (24, 32, 3)" for at in range(12)]
    assert not first or lines.splitlines()[-1] == "0 [13. 16.] b''"


@pytest.mark.parametrize("dialect", ["insightface", "scene_text", "folder", "basicsr", "caffe"])
def test_other_dialects_stand_without_our_side_file(tmp_path, dialect):
    samples = [{"image": picture_file(at), "label": at // 5, "text": f"é{at}"} for at in range(12)]
    keys = [f"dir/{at}.png" for at in range(12)]
    path = write(tmp_path / ("a.rec" if dialect == "insightface" else "a.lmdb"), samples, keys, dialect=dialect)
    wanted = [sample | {"image": decoded(sample["image"])} for sample in samples]
    assert_same(list(anyrec.open(path)), wanted)
    assert anyrec.open(path).keys == keys
    next(tmp_path.rglob("*.anyrec")).unlink()
    bare = anyrec.open(path)
    assert bare.dialect == dialect
    assert_same(list(bare), [{name: sample[name] for name in bare.schema} for sample in wanted])
    if dialect == "folder":
        assert pickle.loads(read_lmdb(path)[b"11"]) == (samples[11]["image"], 2)


@pytest.mark.parametrize(
    ("name", "options", "sample", "key", "cause"),
    [
        ("a.rec", {"dialect": "insightface"}, {"label": 2**24 + 1}, "b", "exactly"),
        ("a.lmdb", {"dialect": "caffe"}, {"label": 2**31}, "b", "exactly"),
        ("a.lmdb", {}, {}, "k" * 512, "511"),
        ("a.h5", {}, {}, "a", "taken"),
        ("a.mat", {}, {"label": "cat"}, "b", "held number"),
        ("a.rec", {}, {"label": 2**64}, "b", "64 bits"),
        ("a.rec", {}, {"more": 1}, "b", "fields"),
    ],
)
def test_a_refused_sample_leaves_the_writer_as_it_was(tmp_path, name, options, sample, key, cause):
    good = {"image": picture_file(0), "label": 1}
    with anyrec.Writer(tmp_path / name, **options) as writer:
        writer.write(good, "a")
        with pytest.raises(anyrec.DataError, match=cause):
            writer.write(good | sample, key)
        writer.write(good, "c")
    assert anyrec.open(tmp_path / name).keys == ["a", "c"]
    cli("verify", tmp_path / name)


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("order", [[], ["--shuffle"]])
def test_bad_samples_are_found_in_any_batch_and_block(tmp_path, monkeypatch, suffix, order):
    def numbered(keys):
        return [{"data": MAGIC * (key % 9 == 0) + b"%d" % key * key, "label": key} for key in keys]

    first, second = range(100), [100, 99, 101, 0, *range(102, 150), 57]
    sources = [
        write(tmp_path / f"{len(keys)}.rec", numbered(keys), [f"k{key}" for key in keys]) for keys in (first, second)
    ]
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 32)
    report = cli("convert", *sources, path := tmp_path / f"a{suffix}", "--on-error", "skip", "--json", *order).json
    assert sorted(message.split("'")[1] for message in report["skipped"]) == ["k0", "k57", "k99"]
    ds = anyrec.open(path)
    assert len(ds) == 150
    assert [ds.by_key(f"k{key}") for key in range(150)] == numbered(range(150))
    cli("verify", path)


def test_scene_text_refuses_what_is_no_utf8(tmp_path):
    with pytest.raises(anyrec.DataError, match="surrogate"):
        write(tmp_path / "a.lmdb", [{"image": picture_file(0), "text": "\ud800"}], dialect="scene_text")


def test_blocks_stay_small_where_samples_are_larger_than_expected(tmp_path, monkeypatch):
    samples = [{"data": bytes(20_000 if 100 <= at < 110 else 1)} for at in range(300)]
    source, path = write(tmp_path / "source.rec", samples), tmp_path / "a.rec"
    monkeypatch.setattr("anyrec.writing.draft.BATCH_BYTES", 10_000)
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_BYTES", 40_000)
    cli("convert", source, path)
    cli("convert", source, path, "--append")
    ds = anyrec.open(path)
    assert list(ds) == samples * 2
    assert [first for first, *_ in ds.source.info.manifest.blocks][1:6] == [102, 104, 106, 108, 110]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "atexit.register(work)",
        "threading.Timer(0.2, work).start()",
        "os.wait() if os.fork() else work(); os._exit(0)",
    ],
)
@every_format
def test_a_writer_works_where_it_has_no_threads(tmp_path, suffix, ending):
    code = f"""
import anyrec, atexit, os, sys, threading
writer = anyrec.Writer(sys.argv[1])
def work():
    with writer:
        for label in range(5000):
            writer.write({{"data": b"x", "label": label}})
{ending}"""
    python(code, path := tmp_path / f"a{suffix}", timeout=60)
    assert anyrec.open(path).column("label").tolist() == list(range(5000))


@every_format
def test_a_destination_is_replaced_only_on_request_and_only_by_a_whole_dataset(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [{"label": 1}])
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError):
        anyrec.Writer(path)
    with pytest.raises(KeyboardInterrupt), anyrec.Writer(path, overwrite=True) as writer:
        writer.write({"label": 2})
        raise KeyboardInterrupt
    with pytest.raises(anyrec.DataError, match="no samples"):
        write(path, [], overwrite=True)
    assert files_in(tmp_path) == before
    assert list(anyrec.open(write(path, [{"label": 3}], overwrite=True))) == [{"label": 3}]


@every_format
def test_two_writers_do_not_mix(tmp_path, tree, suffix):
    with anyrec.Writer(path := tmp_path / f"a{suffix}") as writer:
        writer.write({"label": 1})
        assert "another process" in cli("pack", tree, path, status=1).err
    assert list(anyrec.open(path)) == [{"label": 1}]


@pytest.mark.slow
@every_format
def test_append_keeps_the_numbering_and_refuses_a_repeated_key(tmp_path, tree, suffix):
    cli("pack", tree, path := tmp_path / f"a{suffix}")
    shutil.copytree(tree / "dog", tmp_path / "more" / "ant")
    cli("pack", tmp_path / "more", path, "--append")
    assert "ant/0.jpg" in cli("pack", tmp_path / "more", path, "--append", status=1).err
    ds = anyrec.open(path)
    assert ds.classes == ["cat", "dog", "sea lion", "ant"]
    assert ds.column("label").tolist() == np.repeat(range(4), 4).tolist()
    cli("verify", path)


def test_append_does_not_mix_named_and_unnamed_labels(tmp_path, tree):
    cli("pack", tree, named := tmp_path / "named.rec")
    unnamed = write(tmp_path / "unnamed.rec", [{"image": picture_file(0), "label": 3}])
    assert "without class names" in cli("convert", named, unnamed, "--append", status=1).err
    assert "none of the 3 classes" in cli("convert", unnamed, named, "--append", status=1).err


def test_extract_stays_inside_its_folder_and_overwrites_nothing(tmp_path):
    keys = [b"../../up.png", b"/abs.png", b"abs.png", b"a", b"a/b.png", b"a.png", b"x" * 400, b"=cmd()"]
    source = write_lmdb(tmp_path / "a.lmdb", {key: picture_file(at) for at, key in enumerate(keys)})
    (tmp_path / "deep").mkdir()
    cli("extract", source, out := tmp_path / "deep" / "out")
    assert os.listdir(tmp_path / "deep") == ["out"]
    assert len(files_in(out)) == len(keys) + 1
    rows = list(csv.DictReader((out / "samples.csv").read_text("utf-8-sig").splitlines()))
    for row in rows:
        assert not any(cell.startswith("=") for cell in row.values())
        assert_same(decoded((out / row["path"]).read_bytes()), pixels(keys.index(row["key"].lstrip("'").encode())))
    assert "--overwrite" in cli("extract", source, out, status=2).err


def test_extract_writes_every_field(tmp_path):
    cli("extract", write(tmp_path / "a.h5", map(everything, range(3))), out := tmp_path / "out")
    row = list(csv.DictReader((out / "samples.csv").read_text("utf-8-sig").splitlines()))[2]
    assert (row["label"], row["text"]) == (str(2**24 + 3), "'=1+1")
    assert_same(np.load(out / row["grid"]), everything(2)["grid"])
    assert (out / row["path"]).read_bytes() == everything(2)["image"]
