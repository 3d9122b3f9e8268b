"""Tar and zip files, opened in place."""

import gzip
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import anyrec
from tests.containers import ARCHIVES, archived, palette_mask, write_tar, write_zip
from tests.helpers import FIXTURES, assert_same, cli, encoded, files_in, flip_bit, picture_file, pixels, write
from tests.layout_files import calls

every_archive = pytest.mark.parametrize("suffix", ARCHIVES)


def grouped(stems):
    return {
        f"{stem}.{suffix}": content
        for at, stem in enumerate(stems)
        for suffix, content in (("png", picture_file(at)), ("cls", b"%d" % at))
    }


def test_a_file_by_webdatasets_writer():
    ds = anyrec.open(FIXTURES / "containers/webdataset.tar")
    assert list(ds.keys) == [f"set/000{at}" for at in range(4)]
    for at, sample in enumerate(ds):
        wanted = {"image": pixels(at), "label": at % 2, "json": {"n": at}, "npy": np.arange(at), "text": f"猫 {at}"}
        assert_same(sample, wanted)


@every_archive
def test_files_that_share_a_stem_are_a_sample(tmp_path, suffix):
    members = {}
    for at, stem in enumerate(["b", "v1.2/a", "c"]):
        members[f"{stem}.{'jpg' if at else 'PNG'}"] = picture_file(at)
        members[f"{stem}.seg.png"] = encoded(np.full((24, 32), at, np.uint8))
        members[f"{stem}.txt"] = b"%d" % at
    del members["c.txt"]
    ds = anyrec.open(ARCHIVES[suffix](tmp_path / f"a{suffix}", members))
    assert list(ds.keys) == ["b", "v1.2/a", "c"]
    assert_same(ds[1], {"image": pixels(1), "seg.png": np.ones((24, 32), np.uint8), "text": "1"})
    assert ds.schema["seg.png"].mask
    assert (ds.schema["text"].optional, list(ds[2])) == (True, ["image", "seg.png"])


@every_archive
@pytest.mark.parametrize("top", ["", "./", "pets/", "data/pets/"])
def test_class_folders_give_what_the_folder_does(tree, tmp_path, suffix, top):
    ds, wanted = anyrec.open(archived(tree, tmp_path / f"a{suffix}", top)), anyrec.open(tree)
    assert (list(ds.keys), ds.classes) == (list(wanted.keys), wanted.classes)
    assert_same(list(ds), list(wanted))


@every_archive
def test_clutter_and_notes_are_no_samples(tree, tmp_path, suffix):
    members = {f"pets/{name}": content for name, content in files_in(tree).items()}
    members |= {"__MACOSX/pets/cat/._0.jpg": b"x", "pets/.DS_Store": b"x", "pets/README.md": b"x", "LICENSE": b"x"}
    ds = anyrec.open(ARCHIVES[suffix](tmp_path / f"a{suffix}", members))
    assert (list(ds.keys), ds.classes) == (list(anyrec.open(tree).keys), ["cat", "dog", "sea lion"])


@every_archive
def test_splits_are_refused_with_the_call_for_each(tree, tmp_path, suffix):
    members = {f"set/{split}/{name}": file for split in ("train", "test") for name, file in files_in(tree).items()}
    path = ARCHIVES[suffix](tmp_path / f"a{suffix}", members)
    with pytest.raises(anyrec.Error, match="split='train'"):
        anyrec.open(path)
    assert_same(list(anyrec.open(path, pattern="set/train/{key}")), list(anyrec.open(tree)))


@every_archive
def test_folders_of_images_and_masks_are_fields(tmp_path, suffix):
    members = {f"images/{at}.jpg": picture_file(at) for at in range(6)}
    members |= {f"masks/{at}.png": encoded(np.full((24, 32), at, np.uint8)) for at in range(6)}
    ds = anyrec.open(ARCHIVES[suffix](tmp_path / f"a{suffix}", members))
    assert_same(ds[4], {"images": pixels(4), "masks": np.full((24, 32), 4, np.uint8)})


@pytest.mark.parametrize(
    ("names", "count", "fields"),
    [
        (["{}.left.png", "{}.right.png"], 6, ["left.png", "right.png"]),
        (["x{}.0.png", "x{}.1.png", "x{}.txt"], 6, ["0.png", "1.png", "text"]),
        (["a/{}.cam0.jpg", "a/{}.cam1.jpg", "b/{}.cam0.jpg", "b/{}.cam1.jpg"], 12, ["cam0.jpg", "cam1.jpg"]),
        (["{}.jpg.chip.jpg"], 6, ["image"]),
        (["JPEGImages/{}.jpg", "Annotations/{}.xml", "ImageSets/train.txt"], 6, ["Annotations", "JPEGImages"]),
        (["cat.{}.jpg", "dog.{}.jpg"], 12, ["image"]),
        (["cats/{}.jpg", "dogs/{}.jpg"], 12, ["image", "label"]),
        (["JPEGImages/{}.jpg", "Annotations/{}.xml"], 6, ["Annotations", "JPEGImages"]),
    ],
)
def test_names_decide_what_a_sample_is(tmp_path, names, count, fields):
    members = {name.format(at): picture_file(at) if name[-1] == "g" else b"<a/>" for at in range(6) for name in names}
    ds = anyrec.open(write_tar(tmp_path / "a.tar", members))
    assert (len(ds), sorted(ds.schema)) == (count, fields)


def test_a_folder_of_two_kinds_of_archive_is_refused_with_the_call_for_each(tmp_path):
    write_tar(tmp_path / "0.tar", grouped("ab"))
    shutil.copy(FIXTURES / "containers/hub.parquet", other := tmp_path / "1.parquet")
    with pytest.raises(anyrec.UsageError, match=r"(?s)open\(.*0\.tar.*open\(.*1\.parquet"):
        anyrec.open(tmp_path)
    other.rename(tmp_path / "0.parquet")  # as img2dataset logs each shard
    assert len(anyrec.open(tmp_path)) == 2


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_foreign_names(tmp_path, kind):
    stems = ["猫/" + "é" * 200, "x" * 300]
    assert list(anyrec.open(write_tar(tmp_path / "a.tar", grouped(stems), format=kind)).keys) == stems


@pytest.mark.parametrize("options", [{"compression": zipfile.ZIP_STORED}, {"zip64": True}])
def test_stored_and_zip64(tmp_path, options):
    ds = anyrec.open(write_zip(tmp_path / "a.zip", grouped("ab"), **options))
    assert_same(ds[1], {"image": pixels(1), "label": 1})


def test_braces_name_shards_and_none_may_be_missing(tmp_path):
    for at in range(8, 11):
        write_tar(tmp_path / f"train-{at:03d}.tar", grouped([f"{at}a", f"{at}b"]))
    assert list(anyrec.open(tmp_path / "train-{009..010}.tar").keys) == ["9a", "9b", "10a", "10b"]
    assert len(anyrec.open(tmp_path)) == 6
    with pytest.raises(anyrec.NotFoundError, match="train-011.tar"):
        anyrec.open(tmp_path / "train-{008..011}.tar")
    with pytest.raises(anyrec.UsageError, match="at most"):
        anyrec.open(tmp_path / "{0..999999}-{0..999999}.tar")


def test_the_index_is_built_once(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", {f"{at}.cls": b"%d" % at for at in range(3000)})
    anyrec.open(path)
    monkeypatch.setattr(tarfile, "TarFile", None)
    assert anyrec.open(path)[-1] == {"label": 2999}


@every_archive
def test_a_cut_archive_is_never_a_shorter_dataset(tmp_path, suffix):
    whole = ARCHIVES[suffix](tmp_path / f"a{suffix}", grouped("abc")).read_bytes()
    for size in range(512, len(whole.rstrip(b"\0")) + 511 * (suffix == ".tar"), 256):
        (cut := tmp_path / f"{size}{suffix}").write_bytes(whole[:size])
        with pytest.raises(anyrec.DataError, match=cut.name):
            anyrec.open(cut)


def test_a_damaged_header_is_not_the_end_and_repair_saves_what_precedes_it(tmp_path):
    path = write_tar(tmp_path / "a.tar", grouped("abc"))
    flip_bit(path, path.read_bytes().index(b"c.png") + 1)
    with pytest.raises(anyrec.DataError, match="anyrec repair"):
        anyrec.open(path)
    assert anyrec.repair(path, tmp_path / "b.tar").lost
    assert list(anyrec.open(tmp_path / "b.tar").keys) == ["a", "b"]


def test_a_zip_member_is_checked(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.txt": b"first", "b.txt": b"second"}, zipfile.ZIP_STORED)
    flip_bit(path, path.read_bytes().index(b"second"))
    ds = anyrec.open(path)
    assert ds[0] == {"text": "first"}
    with pytest.raises(anyrec.DataError, match="b.txt.*checksum"):
        ds[1]


def test_inflation_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.formats.zip.reader.MAX_INFLATED", 1 << 20)
    with pytest.raises(anyrec.DataError, match="inflates past the limit"):
        anyrec.open(write_zip(tmp_path / "a.zip", {"a.txt": bytes(2 << 20)}))[0]
    monkeypatch.setattr("anyrec.storage.inflated.ALWAYS_ALLOWED", 0)
    write_tar(tmp_path / "a.tar.gz", {"a.txt": bytes(8 << 20)}, "w:gz")
    assert "inflates past the limit" in cli("convert", tmp_path / "a.tar.gz", tmp_path / "a.rec", status=1).err


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_compressed_archive_is_converted_and_not_opened(tmp_path, compression):
    path = write_tar(tmp_path / f"a.tar.{compression}", grouped("abc"), f"w:{compression}")
    with pytest.raises(anyrec.FormatError, match="anyrec convert"):
        anyrec.open(path)
    cli("convert", path, tmp_path / "b.rec")
    assert_same(anyrec.open(tmp_path / "b.rec").by_key("c"), {"image": pixels(2), "label": 2})
    path.write_bytes(path.read_bytes()[:-9])
    cli("convert", path, tmp_path / "c.rec", status=1)


def test_a_compressed_tfrecord_is_converted(tmp_path):
    source = FIXTURES / "containers/examples.tfrecord"
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(source.read_bytes()))
    cli("convert", tmp_path / "a.tfrecord.gz", tmp_path / "a.rec")
    assert_same(list(anyrec.open(tmp_path / "a.rec")), list(anyrec.open(source)))


@every_archive
def test_a_name_never_leads_out_of_the_target(tmp_path, suffix):
    path = ARCHIVES[suffix](tmp_path / f"a{suffix}", grouped(["../../up", f"{tmp_path}/absolute", "plain"]))
    assert len(anyrec.open(path)) == 3
    cli("extract", path, tmp_path / "one/two/out")
    assert all(name.startswith("one/two/out/") for name in set(files_in(tmp_path)) - {path.name})


def test_links_are_not_followed_nor_dropped_unasked(tmp_path):
    (tmp_path / "secret.png").write_bytes(picture_file(9))
    with tarfile.open(write_tar(tmp_path / "a.tar", grouped("ab")), "a") as archive:
        link = tarfile.TarInfo("c.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.png")
        archive.addfile(link)
    assert list(anyrec.open(tmp_path / "a.tar").keys) == ["a", "b"]
    assert "c.png" in cli("convert", tmp_path / "a.tar", tmp_path / "b.rec", status=1).err


def test_our_shards_are_plain_webdataset_without_their_sidecar(tmp_path):
    samples = [{"image": picture_file(at), "label": at, "text": "猫", "grid": np.arange(at)} for at in range(3)]
    path = write(tmp_path / "a.tar", samples, ["cat/0.png", "../1", "x"])
    with tarfile.open(path) as archive:
        assert archive.getnames()[:5] == [
            *(f"cat/0%2Epng.{s}" for s in ("png", "cls", "txt", "grid.npy")),
            "%2E%2E/1.png",
        ]
    bare = anyrec.open(shutil.copy(path, tmp_path / "bare.tar"))
    assert_same(bare[2], {"image": pixels(2), "label": 2, "grid.npy": np.arange(2), "text": "猫"})


def named(path, names):
    return write_zip(path, {name: picture_file(0) if name.endswith(("jpg", "png")) else b"a" for name in names})


def each(*forms, count=8):
    return [form.format(at) for form in forms for at in range(count)]


@pytest.mark.parametrize(
    "names",
    [
        [*each("pets/ant/{}.jpg", "pets/bee/{}.jpg"), "readme[1].txt", "terms.pdf"],
        [*each("cub/images/ant/{}.jpg", "cub/images/bee/{}.jpg"), "cub/images.txt", "cub/meta/train.txt"],
        [*each("ant/{}.jpg", "bee/{}.jpg", count=7), "ant/desktop.jpg", "bee/license.jpg"],
        each("ant/a{}.0.jpg", "ant/a{}.1.jpg", "bee/b{}.0.jpg", "bee/b{}.1.jpg", count=4),
        each("ant/a_jpg.rf.{}f.jpg", "bee/b at 10.3{}.jpg"),
        each("images/Images/ant/a{}.jpg", "images/Images/bee/b{}.jpg", "notes/Annotation/ant/a{}"),
    ],
    ids=range(6),
)
def test_strays_and_odd_names_change_no_label(tmp_path, names):
    ds = anyrec.open(named(tmp_path / "a.zip", names))
    assert (ds.classes, ds.column("label").tolist()) == (["ant", "bee"], [0] * 8 + [1] * 8)


@pytest.mark.parametrize("odd", ["photo {} at 10.30.jpg", "photo{}.v2.jpg", "x{0}_jpg.rf.{0}f.jpg"])
def test_a_dot_in_a_name_loses_no_image(tmp_path, odd):
    ds = anyrec.open(named(tmp_path / "a.zip", each("{}.jpg", count=20) + each(odd, count=3)))
    assert (len(ds), list(ds.schema)) == (23, ["image"])


def test_a_sample_may_be_named_like_a_note(tmp_path):
    ds = anyrec.open(named(tmp_path / "a.zip", ["a.jpg", "a.txt", "license.jpg", "license.txt", "README.txt"]))
    assert [sample["text"] for sample in ds] == ["a", "a"]


def test_a_recording_in_another_format_is_not_dropped(tmp_path):
    assert len(anyrec.open(named(tmp_path / "a.zip", [*each("{}.flac"), "8.wav"]))) == 9


def test_dotted_names_pair_up_across_folders(tmp_path):
    ds = anyrec.open(named(tmp_path / "a.zip", each("images/x_jpg.rf.{}f.jpg", "labels/x_jpg.rf.{}f.txt")))
    assert (len(ds), ds[7]["labels"]) == (8, "a")


@pytest.mark.parametrize(
    ("names", "pattern", "fields"),
    [
        ([*each("ds/train/{}.jpg", "ds/test/{}.jpg"), "sample.csv"], "ds/train/{key}", ["image"]),
        (each("seg_train/{}.jpg", "seg_test/{}.jpg"), "seg_train/{key}", ["image"]),
        (
            each("images/train/{}.jpg", "images/val/{}.jpg", "labels/train/{}.txt", "labels/val/{}.txt"),
            "{field}/train/{key:long}.*",
            ["images", "labels"],
        ),
        (each("images/{}.jpg", "masks/{}_mask.png"), "{field:images|masks}/{key:d}*", ["images", "masks"]),
        (each("train/images/{}.jpg", "train/masks/{}.png", "val/images/{}.jpg"), "train/{key}", ["images", "masks"]),
        (each("train/images/{}.jpg", "train/labels/{}.txt", "val/images/{}.jpg"), "train/{key}", ["images", "labels"]),
        (each("{}.png", "{}_mask.png"), "{key}{field:_mask|}.*", ["image", "mask"]),
        ([*each("images/a/{}.jpg", "images/b/{}.jpg", count=4), "demo/a.jpg"], "images/{key}", ["image", "label"]),
        (
            each("ill/images/{}.png", "ill/masks/{}.png", "well/images/{}.png", "well/masks/{}.png", count=4),
            "{group}/{field:images|masks}/{key}.*",
            ["images", "masks"],
        ),
        (
            each("cat/train/{}.jpg", "cat/val/{}.jpg", "dog/train/{}.jpg", "dog/val/{}.jpg", count=4),
            "{group}/train/{key}",
            ["image"],
        ),
    ],
    ids=range(10),
)
def test_splits_and_masks_are_never_classes(tmp_path, names, pattern, fields):
    path = named(tmp_path / "a.zip", names)
    with pytest.raises(anyrec.UsageError) as refusal:
        anyrec.open(path)
    assert len(eval(calls(refusal.value)[0])) == 8
    ds = anyrec.open(path, pattern=pattern)
    assert (len(ds), list(ds.schema)) == (8, fields)


@pytest.mark.parametrize(("classes", "labels"), [("bc", {1, 2}), ("c", {2}), ("0b", {1, 3}), ("yz", {0, 1})])
def test_a_split_numbers_its_classes_as_training_does(tmp_path, classes, labels):
    folders = [f"train/{name}" for name in "abc"] + [f"val/{name}" for name in classes]
    path = named(tmp_path / "a.zip", each(*(f"x/{folder}/{{}}.jpg" for folder in folders)))
    assert set(anyrec.open(path, pattern="x/val/{key}").column("label")) == labels


@pytest.mark.parametrize("count", [1, 3, 30])
def test_numbered_fields_do_not_depend_on_the_shards_length(tmp_path, count):
    ds = anyrec.open(
        named(tmp_path / "a.zip", each("{}.txt", *(f"{{}}.{view}.png" for view in range(12)), count=count))
    )
    assert (len(ds), len(ds.schema)) == (count, 13)


def test_palette_masks_in_a_folder_of_their_own_give_ids(tmp_path):
    members = dict.fromkeys(each("JPEGImages/{}.jpg"), picture_file(0))
    members |= dict.fromkeys(each("Annotations/{}.xml"), b"<a/>") | {"SegmentationClass/0.png": palette_mask(3)}
    ds = anyrec.open(write_zip(tmp_path / "a.zip", members))
    assert (len(ds), ds[0]["SegmentationClass"].tolist()) == (8, [[3]])
