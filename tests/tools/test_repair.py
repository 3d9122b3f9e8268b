"""`verify` finds damage, and `repair` saves all that is sound and nothing else."""

import pickle
import shutil
import struct
import subprocess
import sys

import h5py
import lmdb
import numpy as np
import pytest

import anyrec
from tests.helpers import (
    FIXTURES,
    FORMATS,
    assert_same,
    cli,
    data_file,
    files_in,
    flip_bit,
    framed,
    labelled,
    picture_file,
    read_lmdb,
    write_lmdb,
    write_rec,
)

GARBAGE = np.random.default_rng(0).bytes(5000)
DAMAGE = {
    "cut": lambda data, at, size: data[:at],
    "zeroed": lambda data, at, size: data[:at] + bytes(size) + data[at + size :],
    "overwritten": lambda data, at, size: data[:at] + GARBAGE[:size] + data[at + size :],
    "inserted": lambda data, at, size: data[:at] + GARBAGE[:size] + data[at:],
}


def damage(path, kind, at, size=0):
    path = data_file(path)
    path.write_bytes(DAMAGE[kind](path.read_bytes(), at, size))


def repaired(source, *options, name="saved", reading=()):
    before = files_in(source.parent)
    target = source.parent.with_name(f"{source.parent.name}-{name}") / (name + (source.suffix or ".lmdb"))
    shutil.rmtree(target.parent, ignore_errors=True)
    report = cli("repair", source, target, "--json", *options).json
    assert files_in(source.parent) == before
    cli("verify", target, *reading)
    return target, report


def by_key(path, **options):
    ds = anyrec.open(path, **options)
    return dict(zip(ds.keys, ds))


def records(path):
    return {key: sample["data"] for key, sample in by_key(path, dialect="raw").items()}


def assert_part_of(saved, original):
    assert list(saved) == [key for key in original if key in saved]
    for key, value in saved.items():
        assert_same(value, original[key])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("indexed", [True, False])
def test_recordio_loses_only_the_pictures_that_damage_touches(folder, kind, indexed):
    rng = np.random.default_rng(1)
    keys = rng.permutation(30).tolist()
    original = {key: labelled(key % 3, key, picture_file(key)) for key in keys}
    bounds = np.cumsum([0, *(len(framed(record)) for record in original.values())])
    for at in [*rng.integers(bounds[2], bounds[-4], 6), bounds[7], *[0] * (kind != "cut")]:
        path, size = write_rec(folder / "a.rec", original.values(), keys), int(rng.integers(1, 3000))
        damage(path, kind, at, size)
        if not indexed:
            path.with_suffix(".idx").unlink()
        end = {"cut": bounds[-1], "inserted": at}.get(kind, at + size)
        untouched = [key for key, start, stop in zip(keys, bounds, bounds[1:]) if stop <= at or start >= end]
        if indexed or (len(untouched) < 30 and at not in bounds):
            cli("verify", path, status=1)
        target, report = repaired(path)
        assert list(records(target)) == untouched
        assert_part_of(records(target), original)
        if indexed:
            assert {f"key {key}" for key in set(keys) - set(untouched)} <= set(report["lost"])


@pytest.mark.parametrize("sizes", [[100] * 20, range(90, 170, 4)], ids=["equal", "unequal"])
def test_plain_records_keep_their_text_keys_across_shifts(folder, sizes):
    original = {f"k{at}": bytes([at + 1]) * size for at, size in enumerate(sizes)}
    path = write_rec(folder / "a.rec", original.values(), list(original))
    bounds = np.cumsum([0, *(len(framed(record)) for record in original.values())])
    damage(path, "inserted", bounds[12] + 30, 6)
    damage(path, "inserted", bounds[4] + 30, 3)
    target, report = repaired(path)
    assert records(target) == {key: value for key, value in original.items() if key not in ("k4", "k12")}
    assert "--keep-doubtful" in report["notes"][0]
    assert repaired(path, "--keep-doubtful")[1]["saved"] == 20


def test_recordio_inside_a_payload_is_not_made_a_record(folder):
    payloads = [b"first" * 9, b"x" + framed(b"inner") + framed(b"inner too") + b"tail", b"third" * 9, b"last"]
    path = write_rec(folder / "a.rec", payloads)
    damage(path, "overwritten", len(framed(payloads[0])) + 2, 6)
    assert records(repaired(path)[0]) == {0: payloads[0], 2: payloads[2], 3: payloads[3]}


def test_a_length_that_leads_to_a_later_record_is_seen(folder):
    path = write_rec(folder / "a.rec", [bytes([at + 1]) * 56 for at in range(6)])
    path.write_bytes(path.read_bytes()[:68] + bytes([56 + 64]) + path.read_bytes()[69:])
    assert records(repaired(path)[0]) == {at: bytes([at + 1]) * 56 for at in (0, 2, 3, 4, 5)}


INDEXES = {
    "cut": lambda lines: [*lines[:5], lines[5][:-2]],
    "overflowed": lambda lines: lines[:6] + [line.split()[0] + f"\t{2**64 - 1}\n" for line in lines[6:]],
    "one wrong": lambda lines: [*lines[:3], lines[3].split()[0] + "\t13\n", *lines[4:]],
    "garbage": lambda lines: [*lines[:3], "\0\0\0\n", *lines[4:]],
    "stale": lambda lines: [f"{a.split()[0]}\t{b.split()[1]}\n" for a, b in zip(lines[::-1], lines)],
}


@pytest.mark.parametrize("kind", INDEXES)
def test_a_bad_index_is_rebuilt_from_the_ids(folder, kind):
    original = {key: labelled(0, key, picture_file(key)) for key in range(500, 100, -40)}
    path = write_rec(folder / "a.rec", original.values(), list(original))
    index = path.with_suffix(".idx")
    index.write_text("".join(INDEXES[kind](index.read_text().splitlines(keepends=True))))
    cli("verify", path, status=1)
    assert list(records(repaired(path)[0]).items()) == list(original.items())


@pytest.mark.parametrize("kind", ["overflowed", "one wrong"])
def test_lines_with_spoilt_offsets_still_give_their_keys(folder, kind):
    original = {f"k{at}": bytes(at + 1) for at in range(10)}
    path = write_rec(folder / "a.rec", original.values(), list(original))
    index = path.with_suffix(".idx")
    index.write_text("".join(INDEXES[kind](index.read_text().splitlines(keepends=True))))
    assert records(repaired(path)[0]) == original


@pytest.mark.parametrize("case", ["insightface_classic", "insightface_builder", "magic", "unescaped"])
def test_a_sound_file_comes_out_as_it_went_in(folder, case):
    shutil.copytree(FIXTURES / "recordio" / case, folder, dirs_exist_ok=True)
    path = next(folder.glob("*.rec"))
    target, report = repaired(path)
    assert target.read_bytes() == path.read_bytes()
    assert not report["lost"]
    assert_same(by_key(target), by_key(path))


def write_in_commits(path, original, each=50):
    items = list(original.items())
    with lmdb.open(str(path), map_size=1 << 28, lock=False) as env:
        for start in range(0, len(items), each):
            with env.begin(write=True) as transaction:
                for key, value in items[start : start + each]:
                    transaction.put(key, value)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("size", [(8, 8), (64, 64)], ids=["values in leaves", "values in pages of their own"])
@pytest.mark.parametrize("kind", ["cut", "zeroed", "overwritten"])
def test_lmdb_gives_up_no_wrong_record(folder, kind, size):
    original = {b"%04d" % at: picture_file(at, "JPEG" if size[0] < 9 else "PNG", size) for at in range(400)}
    whole = write_in_commits(folder / "a.lmdb", original).joinpath("data.mdb").read_bytes()
    for share in (0, 0.3, 0.6, 0.95)[kind == "cut" :]:
        (folder / "a.lmdb/data.mdb").write_bytes(whole)
        damage(folder / "a.lmdb", kind, int(share * len(whole)) // 4096 * 4096, 4096)
        target, report = repaired(folder / "a.lmdb")
        assert_part_of(read_lmdb(target), original)
        assert len(anyrec.open(target)) == report["saved"] >= (400 * share - 100 if kind == "cut" else 280)
        assert report["lost"] or report["saved"] == 400


def test_outdated_pages_do_not_bring_records_back(folder):
    path = write_lmdb(folder / "a.lmdb", {b"%04d" % at: b"old" * 100 for at in range(300)})
    size = data_file(path).stat().st_size
    write_lmdb(path, {b"%04d" % at: b"new" * 100 for at in range(300)})
    damage(path, "cut", size + 5 * 4096)
    target, report = repaired(path)
    assert set(read_lmdb(target).values()) == {b"new" * 100}
    assert "--keep-doubtful" in report["notes"][0]


@pytest.mark.parametrize(
    "case", ["scene_text", "scene_text_format3", "basicsr", "stylegan2", "segm_colour", "folder_pickle"]
)
def test_a_repaired_database_opens_in_its_dialect(folder, case):
    shutil.copytree(FIXTURES / "lmdb" / case, folder, dirs_exist_ok=True)
    path = next(folder.glob("data.*"))
    ds, original = anyrec.open(path), by_key(path)
    victim, content = ds.keys[0], data_file(path).read_bytes()
    damage(path, "zeroed", content.rindex(records(path)[victim]) + 60, 20)
    assert [finding["key"] for finding in cli("verify", path, "--json", status=1).json["findings"]] == [victim]
    target, _ = repaired(path)
    del original[victim]
    assert_same(by_key(target), original)
    assert anyrec.open(target).dialect == ds.dialect


def test_swapped_colours_stay_in_doubt_when_their_metadata_is_lost(folder):
    path = write_lmdb(folder / "a.lmdb", {b"%d.png" % at: picture_file(at, size=(64, 64)) for at in range(9)})
    write_lmdb(path, {b"__keys__": bytes(9000), b"__len__": pickle.dumps(9)})
    damage(path, "cut", data_file(path).stat().st_size - 5 * 4096)
    cli("repair", path, folder / "b.lmdb")
    with pytest.raises(anyrec.FormatError, match="segm"):
        anyrec.open(folder / "b.lmdb")


def write_own(path, count=60, **options):
    with anyrec.Writer(path, classes=["a", "b"], **options) as writer:
        for at in range(count):
            sample = {"image": picture_file(at, size=(64, 64)), "label": at % 2, "text": f"word {at}"}
            writer.write(sample | {"depth": np.full((9, 9), at, np.float32)}, f"dir/{at}.png")
    return by_key(path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_flipped_bit_costs_one_sample(folder, suffix):
    original = write_own(path := folder / f"a{suffix}")
    flip_bit(data_file(path), data_file(path).read_bytes().index(picture_file(7, size=(64, 64))) + 99)
    ds = anyrec.open(path)
    with pytest.raises(anyrec.DataError, match="dir/7.png.*checksum"):
        ds[7]
    assert_same(ds[8], original["dir/8.png"])
    assert cli("verify", path, "--json", status=1).json["exclude"] == [{"position": 7, "key": "dir/7.png"}]
    target, report = repaired(path)
    del original["dir/7.png"]
    assert_same(by_key(target), original)
    assert report["lost"] == ["key 'dir/7.png'"]
    assert anyrec.open(target).classes == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_no_flipped_bit_anywhere_gives_a_wrong_sample(folder, suffix):
    original = write_own(path := folder / f"a{suffix}", 3)
    files = {folder / name: data for name, data in files_in(folder).items()}
    rng = np.random.default_rng(0)
    for file, data in files.items():
        for at in rng.choice(np.flatnonzero(np.frombuffer(data, np.uint8)), 25):
            flip_bit(file, at)
            try:
                assert_same(by_key(path), original)
            except anyrec.Error:
                continue
            finally:
                file.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "dialect", "kind"),
    [
        *((".rec", None, kind) for kind in DAMAGE),
        (".rec", "insightface", "inserted"),
        *((".lmdb", dialect, "zeroed") for dialect in (None, "scene_text", "folder", "caffe", "basicsr")),
    ],
)
def test_own_files_keep_keys_classes_and_all_fields(folder, suffix, dialect, kind):
    original = write_own(path := folder / f"a{suffix}", dialect=dialect)
    damage(path, kind, data_file(path).read_bytes().index(picture_file(30, size=(64, 64))) + 99, 1001)
    cli("verify", path, status=1)
    target, report = repaired(path)
    assert_part_of(by_key(target), original)
    assert report["saved"] == (30 if kind == "cut" else 59) == 60 - len(report["lost"])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".lmdb", ".h5", ".mat"])
@pytest.mark.parametrize("block", [50, 4096])
def test_a_cut_file_of_ours_keeps_its_first_samples(folder, suffix, block, monkeypatch):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", block)
    original = write_own(path := folder / f"a{suffix}", 300)
    damage(path, "cut", data_file(path).stat().st_size * 19 // 20)
    cli("verify", path, status=1)
    target, report = repaired(path)
    assert_part_of(by_key(target), original)
    assert 100 <= report["saved"] < 300
    assert report["lost"]


def test_a_lost_side_file_costs_the_keys_but_no_record(folder):
    write_own(path := folder / "a.rec")
    damage(folder / "a.rec.anyrec", "cut", 100)
    target, report = repaired(path, reading=("--dialect", "im2rec"))
    assert target.read_bytes() == path.read_bytes()
    assert "keys" in report["notes"][0]
    assert "--dialect im2rec" in report["notes"][1]


@pytest.mark.parametrize("kind", ["cut", "zeroed"])
def test_hdf5_keeps_the_samples_of_sound_chunks_under_their_positions(folder, kind):
    values = np.random.default_rng(0).random((400, 50)).astype("f4")
    with h5py.File(path := folder / "a.h5", "w") as file:
        file["y"] = np.arange(400)
        offset = file.create_dataset("x", data=values, chunks=(2, 50), compression="gzip").id.get_chunk_info(150)[2]
    damage(path, kind, offset + 20, 30)
    cli("verify", path, status=1)
    saved = by_key(repaired(path)[0])
    assert_part_of(saved, {at: {"x": values[at], "y": at} for at in range(400)})
    assert list(saved) == [at for at in range(400) if at < 300 or (kind == "zeroed" and at > 301)]


def test_a_cut_costs_only_the_last_of_small_hdf5_samples(folder):
    values = np.random.default_rng(0).random((400, 50), "f4")
    with anyrec.Writer(path := folder / "a.h5") as writer:
        writer.write_batch({"x": values, "y": np.arange(400), "z": values[:, :2]})
    damage(path, "cut", path.read_bytes().index(values[300].tobytes()) + 1)
    saved = by_key(repaired(path)[0])
    assert_same(saved, {at: {"x": values[at], "y": at, "z": values[at, :2]} for at in range(300)})


def test_a_zeroed_heap_of_strings_is_an_error_and_no_hang(folder):
    with h5py.File(path := folder / "a.h5", "w") as file:
        file["text"] = [f"word {at:04d}" for at in range(5000)]
    damage(path, "zeroed", path.read_bytes().index(b"word 0005") - 16, 64)
    done = subprocess.run([sys.executable, "-m", "anyrec", "info", path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "heap" in done.stdout + done.stderr


def test_a_copy_of_a_segm_database_stays_in_doubt_too(folder):
    path = shutil.copytree(FIXTURES / "lmdb/segm_colour/data.lmdb", folder / "a.lmdb")
    damage(path, "zeroed", 8192, 4096)
    cli("repair", path, folder / "b.lmdb")
    with pytest.raises(anyrec.FormatError, match="segm"):
        anyrec.open(folder / "b.lmdb")


def test_repair_refuses_to_touch_its_source_or_change_the_format(folder):
    path = write_rec(folder / "a.rec", [b"a", b"b"])
    assert "never changes" in cli("repair", path, path, "--overwrite", status=2).err
    assert ".rec" in cli("repair", path, folder / "b.lmdb", status=2).err
    cli("repair", path, folder / "b.rec")
    assert "--overwrite" in cli("repair", path, folder / "b.rec", status=2).err
    (folder / "b.rec.anyrec").write_bytes(b"perhaps the only copy of some keys")
    assert "another dataset" in cli("repair", path, folder / "b.rec", "--overwrite", status=2).err


@pytest.mark.slow
def test_verify_passes_every_sound_database():
    for path in FIXTURES.glob("lmdb/*/data.*"):
        assert cli("verify", path, "--json").json["checked"] == len(anyrec.open(path))


def test_a_key_that_damage_made_too_long_costs_only_its_record(tmp_path):
    path = write_lmdb(tmp_path / "a.lmdb", {b"a": b"x" * 1000, b"b": b"kept"})
    data = data_file(path)
    node = struct.Struct("<IHH")  # the value's size, flags, and the key's size
    data.write_bytes(data.read_bytes().replace(node.pack(1000, 0, 1), node.pack(400, 0, 601)))
    (lost,) = cli("repair", path, tmp_path / "b.lmdb", "--json").json["lost"]
    assert "601 bytes" in lost
    assert list(anyrec.open(tmp_path / "b.lmdb")) == [{"data": b"kept"}]
