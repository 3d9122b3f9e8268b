"""Opening leaves nothing out and mixes nothing in: sidecars, shards, splits, links and indexes."""

import os
import pickle
import re
import shutil
import uuid
from contextlib import contextmanager

import pytest

import anyrec
from anyrec.advice import MAX_CALLS
from anyrec.layouts.names import split_of
from anyrec.metadata import Manifest
from tests.helpers import FORMATS, assert_same, cli, files_in, labelled, picture_file, write_lmdb, write_rec
from tests.servers import http_server


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def write(path, ids, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with anyrec.Writer(path, **options) as writer:
        for number in ids:
            writer.write({"image": picture_file(number), "label": number // 4, "id": number}, key=f"k{number}")
    return path


def ids(location, **options):
    return anyrec.open(location, **options).column("id").tolist()


def folder_of(root, names):
    """File i holds the id i."""
    for number, name in enumerate(names):
        write(root / name, [number])
    return root


def advice(location, **options):
    """The ids that each quoted location or list in the error opens."""
    with pytest.raises(anyrec.UsageError) as raised:
        anyrec.open(location, **options)
    calls = re.findall(r"anyrec\.open\(.*\)", str(raised.value))
    return [sorted(eval(call).column("id").tolist()) for call in calls]


def test_a_rec_without_its_sidecar_is_refused(tmp_path):
    path = write(tmp_path / "a.rec", range(3))
    (tmp_path / "a.rec.anyrec").unlink()
    (tmp_path / "property").write_text("3,24,32\n")
    for options in ({}, {"dialect": "anyrec"}, {"index": tmp_path / "a.idx"}):
        with pytest.raises(anyrec.DataError, match=r'a\.rec\.anyrec.*dialect="im2rec"'):
            anyrec.open(path, **options)
    assert "a.rec.anyrec" in cli("verify", path, status=1).out
    cli("repair", path, tmp_path / "b.rec")
    for name in ("a.rec", "b.rec"):
        assert anyrec.open(tmp_path / name, dialect="im2rec", mode="encoded")[2]["image"] == picture_file(2)


def test_a_link_under_another_name_finds_the_sidecar(tmp_path):
    (tmp_path / "train.rec").symlink_to(write(tmp_path / "store" / "a.rec", range(3)))
    write(tmp_path / "store" / "train.rec", [7])
    assert anyrec.open(tmp_path / "train.rec").keys == ["k0", "k1", "k2"]


def sharded(tmp_path, suffix=".rec", name="x_train", count=8):
    source = write(tmp_path / f"source-{name}.rec", range(count))
    cli("convert", source, folder := tmp_path / "data" / f"{name}{suffix}", "--shards", 4)
    return folder, sorted(folder.glob(f"part-*{suffix}"))


@pytest.mark.parametrize("suffix", FORMATS)
def test_folders_and_globs_notice_a_missing_shard(tmp_path, suffix):
    folder, shards = sharded(tmp_path, suffix)
    assert ids(f"{folder}/part-0000[01]-*") == [0, 1, 2, 3]
    shards.pop(2).rename(tmp_path / "away")
    for location in (folder, [folder], f"{folder.parent}/*train*", f"{folder}/part-*", f"file://{folder}/*{suffix}"):
        with pytest.raises(anyrec.DataError, match=r"incomplete.*\[2\].*list"):
            anyrec.open(location)
    assert ids(f"{folder}/part-0000[01]-*") == [0, 1, 2, 3]
    assert ids(shards) == [0, 1, 2, 3, 6, 7]


def test_shards_are_counted_in_any_dialect(tmp_path):
    folder, shards = sharded(tmp_path)
    shards[3].unlink()
    with pytest.raises(anyrec.DataError, match="incomplete"):
        anyrec.open(folder, dialect="raw")


def test_a_glob_notices_shards_of_two_runs_and_copies(tmp_path):
    folder, shards = sharded(tmp_path, ".h5")
    shutil.copy(shards[1], copy := folder / "part-copy.h5")
    with pytest.raises(anyrec.DataError, match="twice"):
        anyrec.open(f"{folder}/part-*")
    copy.unlink()
    shutil.copy(sharded(tmp_path, ".h5", "other", 12)[1][1], shards[1])
    with pytest.raises(anyrec.DataError, match="two runs"):
        anyrec.open(f"{folder}/part-*")


def test_shards_may_be_spread_over_folders(tmp_path):
    folder, shards = sharded(tmp_path, ".h5")
    (other := folder.with_name("y_train")).mkdir()
    shards[3].rename(other / shards[3].name)
    assert ids([folder, other]) == ids(f"{folder.parent}/*/part-*") == list(range(8))


@pytest.mark.parametrize("suffix", [".lmdb", ".h5"])
def test_a_shard_without_samples_is_not_missing(tmp_path, suffix):
    folder, shards = sharded(tmp_path, suffix)
    place = anyrec.open(shards[1]).source.info.manifest.shard
    shards[1].rename(tmp_path / "away")
    (folder / "part-00001-of-00004.empty.anyrec").write_bytes(Manifest(shard=place).dump())
    assert ids(folder) == ids(f"{folder}/*") == [0, 1, 4, 5, 6, 7]


def test_splits_are_known_by_whole_words():
    splits = {
        "train": ["training", "trainA", "train2017", "MJTrain", "x_train.h5", "trainset"],
        "trainval": ["train_val", "VOCtrainval"],
        "val": ["valid", "validation", "minival", "imagenetVal"],
        "test": ["testA", "TEST", "xtest"],
        "holdout": ["held-out"],
        None: ["contest", "interval", "device", "pretrained", "latest", "values", "retrieval"],
    }
    for split, names in splits.items():
        assert list(map(split_of, names)) == [split] * len(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "opened"),
    [
        (["train.rec", "eval.rec"], [[0], [1]]),
        (["trainval.rec", "dev.h5"], [[0], [1]]),
        (["trainA.lmdb", "trainB.lmdb", "testA.lmdb"], [[0, 1], [2]]),
        (["data.rec", "val.rec"], [[0], [1]]),
        (["train.rec", "extra/a.rec", "pretrained_val.rec"], [[0, 1], [2]]),
        ([*(f"data_{at}.h5" for at in range(20)), "val.h5"], [list(range(20)), [20]]),
        (["train.rec", "trainval.rec"], [[0], [1]]),
        (["query.h5", "gallery.h5"], [[0], [1]]),
        (["train/dev0.h5", "test/dev0.h5"], [[0], [1]]),
        (["MJ/train/a.lmdb", "MJ/test/a.lmdb", "MJ/val/a.lmdb", "ST.lmdb"], [[0, 3], [1], [2]]),
    ],
)
def test_a_folder_of_splits_is_refused_with_advice_that_loses_no_file(tmp_path, names, opened):
    folder = folder_of(tmp_path / "data [1]", names)
    (folder / "train.txt").write_text("notes")
    advised = advice(folder)
    assert advised[-1] == list(range(len(names))) or len(advised) == MAX_CALLS
    assert all(any(set(own) <= set(split) for split in opened) for own in advised if len(own) < len(names))
    assert set(advised[0]) <= set(opened[0])


@pytest.mark.parametrize(
    "names",
    [["a/train.rec", "a/extra.rec"], ["a/val_0.rec", "a/valid_1.rec"], ["test/svt.rec", "test/ic13_test.rec"]],
)
def test_files_of_one_split_are_joined_at_the_callers_word(tmp_path, names):
    assert advice((folder_of(tmp_path, names) / names[0]).parent)[-1] == [0, 1]


def test_links_double_nothing(tmp_path):
    folder = folder_of(tmp_path / "data", ["day1/a.rec", "day2/a.rec"])
    write(tmp_path / "outside.rec", [9])
    (folder / "latest").symlink_to("day2")
    (folder / "best.rec").symlink_to("day1/a.rec")
    (folder / "current").symlink_to("day1/a.rec")
    assert ids(f"{folder}/*") == ids(f"{folder}/**/*.rec") == [0, 1]
    (folder / "day1" / "up").symlink_to(tmp_path)
    assert ids(folder) == ids(f"file://{folder}") == [0, 1]
    assert ids([folder / "day2", folder / "latest"]) == [1, 1]


def test_links_may_name_the_splits(tmp_path):
    folder = folder_of(tmp_path / "data", ["a/1.rec", "b/1.rec"])
    (folder / "val").symlink_to("b")
    with pytest.raises(anyrec.UsageError, match="several splits"):
        anyrec.open(folder)


@pytest.mark.parametrize("pattern", ["", "/*", "/*/a.rec"])
def test_a_broken_link_is_not_passed_over(tmp_path, pattern):
    folder = folder_of(tmp_path / "data", ["1/a.rec"])
    (folder / "2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(anyrec.NotFoundError, match="data/2"):
        anyrec.open(f"{folder}{pattern}")


def test_data_with_an_unknown_suffix_is_not_passed_over(tmp_path):
    folder = folder_of(tmp_path / "data", ["0.h5", "1.h5"])
    shutil.copy(folder / "0.h5", folder / "0.h5.bak")
    (folder / "LICENSE").write_text("free")
    os.mkfifo(folder / "pipe")
    assert ids(folder) == [0, 1]
    (folder / "1.h5").rename(folder / "1.nxs")
    assert advice(folder) == [[0, 1]]


def test_an_lmdb_does_not_hide_the_datasets_in_its_folder(tmp_path):
    folder = folder_of(tmp_path, ["a.lmdb", "a.lmdb/more.lmdb"]) / "a.lmdb"
    assert advice(folder) == [[0], [0, 1]]


@contextmanager
def served(folder, refusal):
    """`refusal` gives a request's error status, or nothing to serve it. The status 200 sends a page."""
    with http_server(folder) as server:

        class Refusing(server.RequestHandlerClass):
            def do_GET(self):
                status = refusal(self)
                if status:
                    return self.send_error(status)
                return super().do_GET()

        server.RequestHandlerClass = Refusing
        yield server.url


def test_an_lmdb_opens_where_its_folder_is_forbidden(tmp_path):
    write(tmp_path / "a.lmdb", range(2))
    with served(tmp_path, lambda request: request.path.endswith(".lmdb") and 403) as url:
        assert ids(f"{url}/a.lmdb") == [0, 1]
        with pytest.raises(PermissionError):
            anyrec.open(f"{url}/b.lmdb")


@pytest.mark.parametrize("status", [200, 403, 503])
@pytest.mark.parametrize(("data", "sidecar"), [("a.rec", "a.rec.anyrec"), ("b.rec", "b.idx"), ("b.rec", "property")])
def test_an_error_for_a_sidecar_is_not_its_absence(tmp_path, monkeypatch, data, sidecar, status):
    monkeypatch.setattr("anyrec.storage.filesystems.FIRST_WAIT", 0.001)
    write(tmp_path / "a.rec", range(2))
    write_rec(tmp_path / "b.rec", [labelled(0, 0, picture_file(0))])
    server = served(tmp_path, lambda request: request.path.endswith(sidecar) and status)
    with server as url, pytest.raises(anyrec.StorageError, match=sidecar):
        anyrec.open(f"{url}/{data}")


def test_a_server_that_gives_one_object_alone_causes_no_wrong_sample(tmp_path):
    write(tmp_path / "a.rec", range(2))
    write_rec(tmp_path / "b.rec", [labelled(key, key, picture_file(key)) for key in (2, 0, 1)], [2, 0, 1])
    with served(tmp_path, lambda request: not request.path.endswith(".rec") and 403) as url:
        with pytest.raises(anyrec.DataError, match="withheld"):
            anyrec.open(f"{url}/a.rec")
        assert anyrec.open(f"{url}/b.rec").by_key(0)["label"] == 0


@pytest.mark.slow
def test_folders_and_globs_in_a_bucket_follow_the_same_rules(s3, tmp_path):
    s3.mkdir(bucket := f"s3://test-{uuid.uuid4().hex}")
    folder, shards = sharded(tmp_path, ".lmdb")
    folder_of(folder.parent, ["splits/data.rec", "splits/val.h5", "splits/.draft/a.rec"])
    for name, content in files_in(folder.parent).items():
        s3.pipe(f"{bucket}/{name}", content)
    assert advice(f"{bucket}/splits") == [[0], [1], [0, 1]]
    assert ids(f"{bucket}/*train*") == list(range(8))
    s3.rm(f"{bucket}/{folder.name}/{shards[2].name}/data.mdb")
    for pattern in ("*train*", "*/part-*/data.mdb"):
        with pytest.raises(anyrec.DataError, match="incomplete"):
            anyrec.open(f"{bucket}/{pattern}")


def index_of(path, lines, name="some.idx"):
    listed = path.with_suffix(".idx").read_text().splitlines(keepends=True)
    (index := path.with_name(name)).write_text("".join(listed[at] for at in lines))
    return index


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("dialect", [None, "insightface"])
def test_an_index_selects_whole_samples_of_what_anyrec_wrote(tmp_path, dialect, cache):
    path = write(tmp_path / "a.rec", range(8), dialect=dialect, classes=["x", "y"])
    whole = anyrec.open(path)
    metadata = [-1] if dialect else []
    for lines, name in (([5, 2, 7], "some.idx"), ([0, 1], "some.idx"), ([3, 4], "a.idx")):
        wanted = [anyrec.open(path)[at] for at in lines]
        ds = anyrec.open(path, index=index_of(path, lines + metadata, name), cache=cache)
        assert_same(list(pickle.loads(pickle.dumps(ds))), wanted)
        assert (ds.keys, ds.classes, ds.dialect) == ([f"k{at}" for at in lines], ["x", "y"], whole.dialect)
        assert ds.column("id").tolist() == lines
        assert ds.by_key(f"k{lines[1]}")["id"] == lines[1]


def test_an_index_selects_among_numbers_masks_and_in_a_shard(tmp_path):
    with anyrec.Writer(numbers := tmp_path / "numbers.rec") as writer:
        for number in range(4):
            writer.write({"id": number})
    assert ids(numbers, index=index_of(numbers, [3, 1])) == [3, 1]
    masked = write(tmp_path / "masked.rec", range(2), masks=["image"])
    assert anyrec.open(masked, index=index_of(masked, [1])).schema["image"].mask
    shard = sharded(tmp_path)[1][2]
    assert ids(shard, index=index_of(shard, [1])) == [5]


def test_a_saved_state_knows_its_subset(tmp_path):
    path = write(tmp_path / "a.rec", range(4))

    def loader(lines):
        return anyrec.Loader(anyrec.open(path, index=index_of(path, lines)), 1)

    loader(range(4)).load_state_dict(anyrec.Loader(anyrec.open(path), 1).state_dict())
    state = loader([0, 1]).state_dict()
    with pytest.raises(anyrec.UsageError):
        loader([2, 3]).load_state_dict(state)


def test_a_pickle_notices_that_its_index_changed(tmp_path):
    path = write_rec(tmp_path / "a.rec", [labelled(at, at, picture_file(at)) for at in range(4)])
    pickled = pickle.dumps(anyrec.open(path, index=index_of(path, [0, 1])))
    index_of(path, [2, 3])
    with pytest.raises(anyrec.StorageError, match="changed"):
        pickle.loads(pickled)


def test_another_files_index_is_refused(tmp_path):
    (index := tmp_path / "other.idx").write_text("0\t0\n1\t64\n")
    with pytest.raises(anyrec.DataError, match="does not fit"):
        anyrec.open(write(tmp_path / "a.rec", range(4)), index=index)


def test_an_empty_index_is_refused(tmp_path):
    index = tmp_path / "empty.idx"
    index.write_text("")
    for path in (write(tmp_path / "own.rec", range(4)), write_rec(tmp_path / "other.rec", [b"one", b"two"])):
        with pytest.raises(anyrec.DataError, match="empty.idx does not fit .* it is empty"):
            anyrec.open(path, index=index)


def test_options_that_would_have_no_effect_are_refused(tmp_path):
    (index := tmp_path / "some.idx").write_text("0\t0\n")
    for path in (write(tmp_path / "a.h5", range(2)), write_lmdb(tmp_path / "a.lmdb", {b"a": b"b"})):
        with pytest.raises(anyrec.UsageError, match="has no index"):
            anyrec.open(path, index=index)
        with pytest.raises(anyrec.UsageError, match="sample_axis"):
            anyrec.open(path, sample_axis=1)
        assert len(anyrec.open(path, sample_axis=0))


@pytest.mark.parametrize("suffix", FORMATS)
def test_storage_options_reach_every_file_and_stay_secret(tmp_path, suffix):
    path = write(tmp_path / "data" / f"a{suffix}", range(4))
    options = {"storage_options": {"headers": {"Authorization": "Bearer sesame"}}}
    with served(path.parent, lambda request: request.headers["Authorization"] != "Bearer sesame" and 401) as root:
        url = f"{root}/{path.name}"
        with pytest.raises(PermissionError):
            anyrec.open(url)
        ds = anyrec.open(url, cache=tmp_path / "cache", **options)
        assert [sample["id"] for sample in pickle.loads(pickle.dumps(ds))] == [0, 1, 2, 3]
        state = anyrec.Loader(ds, 1).state_dict()
        assert state == anyrec.Loader(anyrec.open(path), 1).state_dict()
        if suffix == ".rec":
            assert ids(url, index=f"{root}/{index_of(path, [2]).name}", **options) == [2]
        if suffix == ".h5":
            assert anyrec.arrays(url, **options)["id"][:].tolist() == [0, 1, 2, 3]
    assert "sesame" not in repr(ds)
    assert not any(b"sesame" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
