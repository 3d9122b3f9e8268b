"""No write harms its source or leaves something outdated, on a local disk or at a URL."""

import json
import os
import stat
import uuid
from itertools import count

import fsspec
import h5py
import numpy as np
import pytest

import anyrec
from anyrec.storage.filesystems import file_system
from tests.helpers import FORMATS, cli, encoded, files_in, flip_bit, picture_file, pixels, write_tree

pytestmark = pytest.mark.slow

SPLIT = "--split", "train=0.75,val=0.25"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("anyrec.storage.filesystems.FIRST_WAIT", 0)


@pytest.fixture
def bucket(s3):
    s3.mkdir(url := f"s3://test-{uuid.uuid4().hex}")
    return url


@pytest.fixture
def memory():
    """A file system that is reached by URL, as over SFTP."""
    url = f"memory:///{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=["folder", "memory"])
def store(request):
    return request.getfixturevalue(request.param)


# The S3 server is slow, so it takes part only where the way of committing matters.
with_s3 = pytest.mark.parametrize("store", ["folder", "memory", "bucket"], indirect=True)


def listing(store):
    system, path = file_system(store)
    return sorted(name.removeprefix(f"{path}/") for name in system.find(path))


def keys(location):
    return list(anyrec.open(location).keys)


@with_s3
def test_splitting_a_dataset_onto_itself_loses_nothing_even_if_repeated(store, tree):
    cli("pack", tree, f"{store}/x_train.rec")
    for _ in range(2):
        cli("convert", f"{store}/x_train.rec", f"{store}/x.rec", *SPLIT, "--overwrite")
        assert sorted(keys(f"{store}/x_train.rec") + keys(f"{store}/x_val.rec")) == list(files_in(tree))
    assert len(listing(store)) == 6


def test_shards_are_cut_anew_in_place_by_an_array_of_jobs(store, tree):
    cli("pack", tree, url := f"{store}/a.lmdb", "--shards", 2)
    for shards in (2, 3):
        for shard in range(shards):
            assert sorted(keys(url)) == list(files_in(tree))
            before = keys(url)
            cli("convert", url, url, "--shard", f"{shard}/{shards}", "--shuffle", "--overwrite")
        assert keys(url) != before
        assert sorted(keys(url)) == sorted(before)
        assert len(listing(store)) == shards


@pytest.mark.parametrize("spelling", ["file://{}/store/a.rec", "{}/link/a.rec", "{}/store/../store/a.rec"])
def test_a_source_is_known_under_another_spelling(tmp_path, tree, spelling):
    cli("pack", tree, path := tmp_path / "store/a.rec")
    (tmp_path / "link").symlink_to("store")
    other = spelling.format(tmp_path)
    for source, destination, seed in [(path, other, 1), (other, path, 2)]:
        cli("convert", source, destination, "--overwrite", "--shuffle", "--seed", seed)
        once = keys(path)
        cli("convert", source, destination, "--overwrite", "--shuffle", "--seed", seed)
        assert keys(path) == once
    assert "never changes" in cli("repair", other, path, "--overwrite", status=2).err


def test_merging_in_place_takes_each_new_version_of_the_other_source(tmp_path):
    def write(name, label):
        with anyrec.Writer(tmp_path / name, overwrite=True) as writer:
            writer.write({"label": label})
        return tmp_path / name

    whole = write("whole.h5", 0)
    for label in (1, 2):
        cli("convert", whole, write("new.h5", label), whole, "--overwrite")
    assert anyrec.open(whole).column("label").tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [SPLIT, ("--shards", 3)])
@with_s3
def test_a_bad_sample_in_a_later_piece_leaves_the_old_dataset(store, tree, options):
    cli("pack", tree, f"{store}/a.rec", *options)
    last = f"{store}/a_val.rec" if options == SPLIT else f"{store}/a.rec"
    system, path = file_system(store)
    before = system.cat(system.find(path))
    (tree / keys(last)[-1]).write_bytes(b"broken")
    cli("pack", tree, f"{store}/a.rec", *options, "--overwrite", "--resize", 8, status=1)
    assert system.cat(system.find(path)) == before


@pytest.mark.parametrize("method", ["put_file", "cp_file"])
def test_an_upload_that_fails_leaves_the_old_dataset_and_resumes(s3, bucket, tree, monkeypatch, method):
    cli("pack", tree / "cat", url := f"{bucket}/a.rec")
    send = getattr(s3, method)
    with monkeypatch.context() as patch:
        patch.setattr(s3, method, lambda source, path: 1 / 0 if path.endswith(".rec") else send(source, path))
        assert "tries failed" in cli("pack", tree, url, "--overwrite", status=1).err
    assert len(list(anyrec.open(url))) == 4
    cli("pack", tree, url, "--overwrite")
    assert len(anyrec.open(url)) == 12
    assert len(listing(bucket)) == 3


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("place", "suffix", "options", "stride"),
    [
        ("memory", ".rec", (), 1),
        ("memory", ".rec", SPLIT, 2),
        ("memory", ".rec", ("--shards", 2), 2),
        ("memory", ".lmdb", ("--dialect", "folder"), 1),
        ("memory", ".h5", SPLIT, 1),
        ("bucket", ".rec", (), 5),
    ],
)
def test_a_conversion_in_place_at_a_url_is_applied_once(request, tree, monkeypatch, place, suffix, options, stride):
    root = request.getfixturevalue(place)
    system = file_system(root)[0]
    steps_left = -1

    def counting(function):
        def step(*arguments, **named):
            nonlocal steps_left
            steps_left -= 1
            if steps_left == 0:
                raise Killed
            return function(*arguments, **named)

        return step

    for name in ("put_file", "pipe_file", "cp_file", "rm_file"):
        monkeypatch.setattr(system, name, counting(getattr(system, name)))

    def prepare(store):
        cli("pack", tree, source := f"{store}/a_train{suffix}")
        return (
            "convert",
            source,
            f"{store}/a{suffix}" if options == SPLIT else source,
            "--overwrite",
            "--shuffle",
            *options,
        )

    def content(store):
        return [
            (sample["image"], sample["label"]) for sample in anyrec.open(f"{store}/a_train{suffix}", mode="encoded")
        ]

    command = prepare(f"{root}/whole")
    old = content(f"{root}/whole")
    cli(*command)
    new = content(f"{root}/whole")
    for step in count(1, stride):
        command = prepare(store := f"{root}/{step}")
        steps_left = step
        try:
            cli(*command)
            break
        except Killed:
            pass
        try:
            assert content(store) in (old, new)
        except anyrec.Error:
            assert any(name.endswith("/ready") for name in listing(store))
        cli(*command)
        assert (content(store), listing(store)) == (new, listing(f"{root}/whole"))
    assert step > 5


@pytest.mark.parametrize("existed", [False, True])
@with_s3
def test_an_outdated_shard_is_never_committed(store, tree, existed, caplog):
    url = f"{store}/a.rec"
    if existed:
        cli("pack", tree, url, "--shards", 2)
    cli("pack", tree, url, "--shard", "0/2", "--overwrite")
    (tree / "cat/1.png").write_bytes(picture_file(77))
    assert not cli("pack", tree, url, "--shard", "1/2", "--overwrite", "--json").json["committed"]
    assert "changed" in caplog.text
    if not existed:
        with pytest.raises(anyrec.Error):
            anyrec.open(url)
    assert cli("pack", tree, url, "--shard", "0/2", "--overwrite", "--json").json["committed"]
    assert anyrec.open(url, mode="encoded").by_key("cat/1.png")["image"] == picture_file(77)
    assert len(listing(store)) == 6


def test_an_older_split_is_not_left_to_pass_for_new(store, tree):
    cli("pack", tree, f"{store}/x.h5", "--split", "train=0.5,val=0.25,test=0.25")
    cli("pack", tree, f"{store}/x_extra.h5")
    assert "x_test.h5 is from an earlier" in cli("pack", tree, f"{store}/x.h5", *SPLIT, "--overwrite", status=2).err
    cli("convert", f"{store}/x_train.h5", f"{store}/x.h5", "--split", "train=0.5,dev=0.5", "--overwrite")
    assert sum(len(keys(f"{store}/x_{name}.h5")) for name in ("train", "dev", "val", "test")) == 12
    file_system(store)[0].rm([f"{store}/x_test.h5", f"{store}/x_dev.h5", f"{store}/x_train.h5"])
    assert "x_val.h5 exists" in cli("pack", tree, f"{store}/x.h5", *SPLIT, status=2).err
    cli("pack", tree, f"{store}/x.h5", *SPLIT, "--overwrite")
    assert listing(store) == ["x_extra.h5", "x_train.h5", "x_val.h5"]


def test_overwriting_leaves_nothing_of_another_layout_or_dialect(store, tree):
    faces, shards = ["--dialect", "insightface"], ["--shards", 2]
    for options, files in [(faces, 4), (faces + shards, 7), (faces + shards, 7), (faces, 4), ([], 3), (shards, 6)]:
        cli("pack", tree, f"{store}/a.rec", "--overwrite", *options)
        assert len(keys(f"{store}/a.rec")) == 12
        assert len(listing(store)) == files


@with_s3
def test_a_file_that_a_source_needs_is_not_replaced(store, tree):
    cli("pack", tree, source := f"{store}/train.rec", "--dialect", "insightface")
    options = "--dialect", "insightface", "--resize", 8, "--overwrite"
    assert "property belongs to the sources" in cli("convert", source, f"{store}/small.rec", *options, status=2).err
    index = "--index", f"{store}/train.idx"
    system, path = file_system(store)
    system.cp_file(f"{path}/train.rec", f"{path}/copy.rec")
    message = cli("convert", f"{store}/copy.rec", source, *index, "--overwrite", status=2).err
    assert "train.idx belongs to the sources" in message


def test_a_destination_among_a_folder_of_sources_is_refused(tmp_path, tree):
    cli("pack", tree, tmp_path / "data/a.h5", "--renumber")
    cli("convert", tmp_path / "data", tmp_path / "data/all.h5")
    cli("convert", tmp_path / "data", tmp_path / "data/all.h5", "--overwrite", status=2)
    assert len(anyrec.open(tmp_path / "data/all.h5")) == 12


def test_pictures_are_not_taken_for_shards(tmp_path):
    (folder := tmp_path / "a.rec").mkdir()
    (folder / "part-1.png").write_bytes(picture_file(0))
    assert "part-1.png" in cli("pack", folder, folder, "--overwrite", status=2).err


def test_an_index_replaces_no_data(tmp_path, tree):
    cli("pack", tree, path := tmp_path / "a.rec")
    cli("pack", tree, tmp_path / "b.h5")
    for name in ("a.rec.anyrec", "b.h5"):
        assert "cannot be the index" in cli("index", path, tmp_path / name, status=2).err


@pytest.mark.parametrize("suffix", FORMATS)
def test_overwriting_a_link_leaves_its_target(tmp_path, tree, suffix):
    cli("pack", tree, real := tmp_path / "store" / f"a{suffix}")
    (link := tmp_path / f"a{suffix}").symlink_to(real)
    before = files_in(real.parent)
    cli("convert", link, link, "--overwrite", "--resize", 8)
    assert files_in(real.parent) == before
    assert anyrec.open(link)[0]["image"].shape[0] == 8


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("options", [["--append"], ["--overwrite"], ["--overwrite", "--shards", 2]])
def test_a_private_dataset_stays_private(tmp_path, tree, suffix, options):
    cli("pack", write_tree(tmp_path / "other", ["ant"], 2), path := tmp_path / "store" / f"a{suffix}")
    for entry in path.parent.rglob("*"):
        entry.chmod(0o750 if entry.is_dir() else 0o640)
    with anyrec.Writer(path, overwrite=True, classes=["ant"]) as writer:
        assert not os.stat(path.with_name(f".{path.name}.anyrec-tmp")).st_mode & stat.S_IRWXO
        writer.write({"image": picture_file(0), "label": 0}, key="ant/0.png")
    cli("pack", tree, path, *options)
    assert {entry.stat().st_mode & 0o666 for entry in path.parent.rglob("*")} == {0o640}


@pytest.mark.parametrize("suffix", [".rec", ".lmdb"])
def test_a_shard_whose_samples_are_all_skipped_stops_nothing(store, tree, suffix):
    url = f"{store}/a{suffix}"
    for path in (tree / "dog").iterdir():
        path.write_bytes(b"broken")
    for shard in range(3):
        cli("pack", tree, url, "--shard", f"{shard}/3", "--on-error", "skip")
    assert len(keys(url)) == 8
    assert (
        len(cli("pack", tree, url, "--shards", 3, "--on-error", "skip", "--overwrite", "--json").json["skipped"]) == 4
    )
    message = cli("pack", tree / "dog", url, "--shards", 2, "--on-error", "skip", "--overwrite", status=1).err
    assert "all were skipped" in message
    assert len(keys(url)) == 8


@pytest.mark.parametrize("options", [[], ["--shards", 2]])
def test_splits_agree_on_the_mode_of_mixed_images(store, tmp_path, options):
    (tree := tmp_path / "mixed").mkdir()
    for at in range(12):
        (tree / f"{at}.png").write_bytes(encoded(pixels(at, channels=1 if at else 3)))
    cli("pack", tree, f"{store}/a.rec", *SPLIT, *options)
    assert {sample["image"].shape for name in ("train", "val") for sample in anyrec.open(f"{store}/a_{name}.rec")} == {
        (24, 32, 3)
    }


def test_a_list_is_excluded_in_place_once_wherever_it_lies(tmp_path):
    path = tmp_path / "a.rec"
    with anyrec.Writer(path) as writer:
        for number in range(5):
            writer.write({"number": number})

    def exclude(name, key):
        (tmp_path / name).write_text(f"{key}\n")
        anyrec.convert(path, path, overwrite=True, renumber=True, exclude=tmp_path / name)
        return [sample["number"] for sample in anyrec.open(path)]

    assert exclude("bad.txt", 1) == [0, 2, 3, 4]
    assert exclude("moved.txt", 1) == [0, 2, 3, 4]
    assert exclude("moved.txt", 0) == [2, 3, 4]


def test_a_report_excludes_only_from_its_own_dataset(tmp_path):
    with anyrec.Writer(path := tmp_path / "a.rec") as writer:
        for at in range(6):
            writer.write({"image": picture_file(at), "label": at})
    cli("convert", path, other := tmp_path / "other.rec", "--shuffle")
    flip_bit(path, path.read_bytes().index(picture_file(2)) + 50)
    for command in ("verify", "audit"):
        (report := tmp_path / "report.json").write_text(cli(command, path, "--json", status=1).out)
        assert "another dataset" in cli("convert", other, tmp_path / "b.rec", "--exclude", report, status=2).err
    for _ in range(2):
        cli("convert", path, path, "--overwrite", "--exclude", report)
    assert anyrec.open(path).column("label").tolist() == [0, 1, 3, 4, 5]


def test_a_report_without_a_fingerprint_is_not_applied_twice(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(6)
    (report := tmp_path / "report.json").write_text(json.dumps({"checked": 6, "exclude": [{"position": 2, "key": 2}]}))
    cli("convert", path, tmp_path / "b.h5", "--exclude", report)
    assert "6 samples" in cli("convert", tmp_path / "b.h5", tmp_path / "c.h5", "--exclude", report, status=2).err
