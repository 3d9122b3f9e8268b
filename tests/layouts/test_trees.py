"""A folder, its zip and its tar are read by one decider, which takes a reading only on a ground."""

import contextlib
import io
import random
import shlex
import shutil
import string
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.containers import write_tar, write_zip
from tests.helpers import cli, encoded, pixels
from tests.layout_files import calls

FORMS = ["folder", "tar", "zip"]
every_form = pytest.mark.parametrize("form", FORMS)


def content(path, number):
    """Each file shows its own number."""
    if path.lower().endswith((".png", ".jpg")):
        return encoded(np.uint8([[[number % 256, number // 256, 0]]]))
    return b"%d" % number


def stored(folder, form, paths):
    """A path that ends in a slash is an empty folder."""
    files = paths if isinstance(paths, dict) else {path: content(path, at) for at, path in enumerate(paths)}
    root = folder / "set"
    shutil.rmtree(root, ignore_errors=True)
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).mkdir() if path.endswith("/") else (root / path).write_bytes(data)
    if form == "folder":
        return root
    return shutil.make_archive(root, form, root)


def each(*forms, numbers=range(4)):
    return [form.format(number) for form in forms for number in numbers]


def class_names(ds):
    return sorted(ds.classes[label] for label in ds.column("label"))


def first_call(path, **options):
    with pytest.raises(anyrec.UsageError) as refusal:
        anyrec.open(path, **options)
    return eval(calls(refusal.value)[0])


@every_form
@pytest.mark.parametrize("classes", [("clear", "rain"), ("day", "night"), ("a", "b"), ("mask", "no_mask")])
def test_class_folders_may_have_files_of_equal_names(tmp_path, form, classes):
    ds = anyrec.open(stored(tmp_path, form, each(*(name + "/{}.png" for name in classes))))
    assert class_names(ds) == sorted(classes * 4)


@every_form
@pytest.mark.parametrize("litter", ["$RECYCLE.BIN/S-1/0.png", "@eaDir/0.png", "cat/@eaDir/0.png/a.jpg", "_temporary/a"])
def test_litter_is_neither_class_nor_sample(tmp_path, form, litter):
    ds = anyrec.open(stored(tmp_path, form, [*each("cat/{}.png", "dog/{}.png"), litter, "cat/Thumbs.db"]))
    assert (ds.classes, len(ds)) == (["cat", "dog"], 8)


@every_form
def test_an_empty_folder_is_a_class_and_a_lone_one_is_none(tmp_path, form):
    assert anyrec.open(stored(tmp_path, form, [*each("ant/{}.png", "cat/{}.png"), "bee/"]))[-1]["label"] == 2
    assert list(anyrec.open(stored(tmp_path, form, each("images/{}.png"))).schema) == ["image"]


@every_form
@pytest.mark.parametrize(
    ("paths", "count", "fields"),
    [
        (each("images/{}.jpg", "masks/{}.png"), 4, ["images", "masks"]),
        (each("x/HR/{}.png", "x/LR/{}.png"), 4, ["LR", "HR"]),
        (each("photos/{}.jpg", "notes/{}.xml"), 4, ["photos", "notes"]),
        (
            each("images/{}.jpg", "annotations/trimaps/{}.png", "annotations/xmls/{}.xml"),
            4,
            ["images", "trimaps", "xmls"],
        ),
        (each("cat/{}.png", "cat/{}.txt", "dog/{}.png", "dog/{}.txt"), 8, ["image", "text", "label"]),
        (each("{}.tif", "{}.png"), 4, ["png", "tif"]),
        (each("jazz/jazz.{}.wav", "rock/rock.{}.wav"), 8, ["wav", "label"]),
        (each("neg/{}.txt", "pos/{}.txt"), 8, ["text", "label"]),
        ([*each("a/{}.png", "b/{}.png"), "a/0.jpg"], 9, ["image", "label"]),
    ],
    ids=range(9),
)
def test_trees_that_need_no_option(tmp_path, form, paths, count, fields):
    ds = anyrec.open(stored(tmp_path, form, paths))
    assert (len(ds), list(ds.schema)) == (count, fields)


@every_form
@pytest.mark.parametrize(
    ("paths", "count", "fields", "classes"),
    [
        (each("a/abbey/{}.jpg", "a/alley/{}.jpg", "b/bar/{}.jpg"), 12, 2, ["a/abbey", "a/alley", "b/bar"]),
        (each("aachen/aachen_{}_leftImg8bit.png", "ulm/ulm_{}_leftImg8bit.png"), 8, 1, None),
        (each("00000/0000{}.png", "01000/0100{}.png"), 8, 1, None),
        (each("skin_part_1/a{}.jpg", "skin_part_2/b{}.jpg"), 8, 1, None),
        (each("our/low/{}.png", "our/high/{}.png", "eval15/low/9{}.png", "eval15/high/9{}.png"), 4, 2, None),
        (each("HR/000{}.png", "LR_bicubic/X2/000{}x2.png"), 4, 2, None),
        (each("a_{}.png", "a_{}_L.png"), 4, 2, None),
        (each("cat/{}.jpg", "cat/{}.png", "dog/{}.jpg", "dog/{}.png"), 8, 2, None),
        (each("s{}/rgb.png", "s{}/depth.png"), 4, 2, None),
        ([*each("cat/{}.png", "dog/{}.png"), "banner.png"], 8, 2, ["cat", "dog"]),
        ([*each("cat/{}.png", "dog/{}.png"), "about/a.pdf"], 8, 2, ["cat", "dog"]),
        (each("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz", "imagesTs/9{}.nii.gz"), 4, 2, None),
    ],
    ids=range(12),
)
def test_a_doubt_is_refused_with_the_right_call_first(tmp_path, form, paths, count, fields, classes):
    ds = first_call(stored(tmp_path, form, paths))
    assert (len(ds), len(ds.schema), ds.classes) == (count, fields, classes)


@every_form
def test_a_field_that_some_samples_lack_is_optional(tmp_path, form):
    ds = anyrec.open(stored(tmp_path, form, each("images/{}.jpg") + each("labels/{}.txt", numbers=[0, 1, 3])))
    assert [field.optional for field in ds.schema.values()] == [False, True]
    assert ["labels" in sample for sample in ds] == [True, True, False, True]


@every_form
@pytest.mark.parametrize("layout", ["{split}/{name}", "set/{split}/images/{name}", "{name}/{split}"])
@pytest.mark.parametrize("split", ["val", "validation"])
def test_all_splits_number_their_classes_alike(tmp_path, form, layout, split):
    classes = {"train": ["bee", "cat", "dog"], "validation": ["dog", "eel"], "test": ["ant", "cat"]}
    folders = [layout.format(split=split, name=name) for split, names in classes.items() for name in names]
    path = stored(tmp_path, form, each(*(folder + "/{}.png" for folder in folders)))
    numbers = {}
    for name, own in zip(["train", split, "test"], classes.values()):
        ds = anyrec.open(path, split=name)
        assert class_names(ds) == sorted(own * 4)
        assert all(numbers.setdefault(ds.classes[label], label) == label for label in ds.column("label"))
    assert len(set(numbers.values())) == 5
    assert len(anyrec.open(path, split="all")) == 28
    with pytest.raises(anyrec.UsageError, match="no split 'dev', only train, validation, test"):
        anyrec.open(path, split="dev")


@pytest.mark.parametrize("own", [["ant", "cat"], ["cat"]])
@pytest.mark.parametrize("options", [{}, {"pattern": "{label}/{key}"}])
def test_a_splits_own_folder_is_numbered_like_its_siblings(tmp_path, own, options):
    folders = ["train/ant", "train/bee", "train/cat", *(f"val/{name}" for name in own)]
    root = stored(tmp_path, "folder", each(*(folder + "/{}.png" for folder in folders)))
    assert anyrec.open(root / "val", **options).column("label")[-1] == 2
    (root / "train" / "bat").mkdir()
    assert anyrec.open(root / "val", **options).column("label")[-1] == 3


@every_form
def test_splits_in_file_names(tmp_path, form):
    path = stored(tmp_path, form, each("train_{}.png", numbers=range(6)) + each("test_{}.png"))
    assert (len(first_call(path)), len(anyrec.open(path, split="test"))) == (6, 4)


def test_a_state_knows_its_split(tmp_path):
    path = stored(tmp_path, "zip", each("val/{}.png", "test/{}.png"))
    state = anyrec.Loader(anyrec.open(path, split="val"), 2).state_dict()
    with pytest.raises(anyrec.UsageError, match="another dataset"):
        anyrec.Loader(anyrec.open(path, split="test"), 2).load_state_dict(state)


@every_form
def test_a_pattern_makes_labels(tmp_path, form):
    path = stored(tmp_path, form, each("train/cat.{}.jpg", "train/dog.{}.jpg", "val/dog.{}.jpg"))
    assert class_names(anyrec.open(path, pattern="train/{label}.{key}.jpg")) == ["cat"] * 4 + ["dog"] * 4
    for options in ({"pattern": "val/{label}.{key}.jpg"}, {"pattern": "{label}.{key}.jpg", "split": "val"}):
        assert anyrec.open(path, **options).column("label").tolist() == [1] * 4
    path = stored(tmp_path, form, each("10_{}.jpg", "9_{}.jpg"))
    assert anyrec.open(path, pattern="{label:d}_{key}").classes == ["9", "10"]


@every_form
def test_unreadable_lists_of_splits_are_not_passed_over(tmp_path, form):
    path = stored(tmp_path, form, [*each("cat/{}.png", "dog/{}.png"), "train_list.pdf", "test_list.pdf"])
    with pytest.raises(anyrec.UsageError, match="split='all'.*\n.*with all splits mixed"):
        anyrec.open(path)


@every_form
def test_pictures_are_turned_alike(tmp_path, form):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = stored(tmp_path, form, {"a.jpg": encoded(pixels(0), "JPEG", exif=exif)})
    assert anyrec.open(path)[0]["image"].shape == (32, 24, 3)


def archive_bytes(write, paths):
    stream = io.BytesIO()
    if write is write_zip:
        return write_zip(stream, {path: content(path, at) for at, path in enumerate(paths)}).getvalue()
    return (
        write_tar(None, {path: content(path, at) for at, path in enumerate(paths)}, fileobj=stream) or stream.getvalue()
    )


@pytest.mark.parametrize("inner", [write_tar, write_zip])
@pytest.mark.parametrize("outer", ["tar", "zip"])
def test_an_archive_for_each_class_gives_labels(tmp_path, inner, outer):
    suffix = inner.__name__[-3:]
    files = {f"{name}.{suffix}": archive_bytes(inner, each(name + "_{}.png")) for name in ("n0144", "n0131")}
    path = (
        write_tar(tmp_path / "a.tar", files)
        if outer == "tar"
        else write_zip(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    )
    ds = anyrec.open(path)
    assert class_names(ds) == ["n0131"] * 4 + ["n0144"] * 4
    assert ds.read([7, 1, 6])["image"][:, 0, 0, 0].tolist() == [3, 1, 2]


def test_shards_in_an_archive_are_no_classes(tmp_path):
    files = {f"0000{at}.tar": archive_bytes(write_tar, each(f"{at}{{}}.png", f"{at}{{}}.txt")) for at in range(2)}
    ds = anyrec.open(write_tar(tmp_path / "a.tar", files))
    assert (len(ds), list(ds.schema)) == (8, ["image", "text"])


@pytest.mark.parametrize("names", [["data_batch_1", "data_batch_2"], ["a.h5", "b.h5"], ["data.csv"], ["a.tar.gz"]])
def test_batches_in_an_archive_are_no_samples(tmp_path, names):
    with pytest.raises(anyrec.Error, match="unpack|convert"):
        anyrec.open(write_zip(tmp_path / "a.zip", dict.fromkeys(names, b"1")))


@pytest.mark.parametrize(
    ("suffix", "data", "value"), [("text", b"7.50", "7.50"), ("transcript", b"1990", "1990"), ("y.mp", b"\3", 3)]
)
def test_webdatasets_suffixes_state_the_type(tmp_path, suffix, data, value):
    members = dict.fromkeys(each("{}." + suffix), data) | {name: content(name, 0) for name in each("{}.png")}
    assert anyrec.open(write_tar(tmp_path / "a.tar", members))[0][suffix] == value


def test_a_key_that_comes_again_whole_is_another_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"first", "a.cls": b"1", "b.txt": b"old", "b.cls": b"2"})
    with tarfile.open(path, "a") as archive:
        for name, data in {"a.txt": b"second", "a.cls": b"3", "b.txt": b"new"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert [(sample["text"], sample["label"]) for sample in anyrec.open(path)] == [
        ("first", 1),
        ("new", 2),
        ("second", 3),
    ]


def test_advice_is_for_the_function_or_command_that_was_called(tmp_path):
    paths = each("train/a/{}.png", "train/b/{}.png", "val/a/{}.png")
    source = write_tar(tmp_path / "it's.tgz", {path: content(path, 0) for path in paths}, "w:gz")
    with pytest.raises(anyrec.UsageError) as refusal:
        anyrec.convert(source, tmp_path / "a.rec", shuffle=True)
    call = str(refusal.value).splitlines()[1].strip()
    assert call.endswith("shuffle=True, split='train')")
    assert eval(call).samples == 8
    with pytest.raises(anyrec.FormatError, match="compressed") as refusal:
        anyrec.open(source)
    assert eval(str(refusal.value).splitlines()[1].replace("'data.tar'", "tmp_path / 'c.tar'")).samples == 8
    command = shlex.split(cli("convert", source, tmp_path / "b.rec", status=2).err.splitlines()[1])
    assert cli(*command[1:], "--json").json["samples"] == 8


@every_form
def test_info_names_what_is_left_out_each_time(tmp_path, form, monkeypatch):
    monkeypatch.setattr("anyrec.storage.paths.SETTLED_NS", 0)
    path = stored(tmp_path, form, [*each("{}.png", numbers=range(300)), "terms.pdf", "README.md"])
    for _ in range(2):
        report = cli("info", path, "--json").json
        assert (report["left_out"], report["metadata"]) == (["terms.pdf"], ["README.md"])


WORDS = ["images", "masks", "labels", "train", "val", "low", "high", "a", "b", "cat", "dog", "part_1", "rgb", "0", "1"]


def random_word(rng):
    return rng.choice([rng.choice(WORDS), "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))])


def random_tree(rng):
    """Return forms of paths, in which {} is a sample's number."""
    first, second, third = (random_word(rng) + "x" * rng.choice([0, 0, 0, 1]) for _ in range(3))
    forms = rng.choice(
        [
            ["{}.png"],
            ["{}.jpg", "{}.txt"],
            [f"{first}/{{}}.png", f"{second}/{{}}.png"],
            [f"{first}/{first}{{}}.png", f"{second}/{second}{{}}.png"],
            [f"{first}/{{}}.jpg", f"{second}/{{}}.txt"],
            [f"{first}/{third}/{{}}.png", f"{second}/{third}/{{}}.png"],
            [f"{first}.{{}}.jpg", f"{second}.{{}}.jpg"],
            [f"{{}}.{first}.png", f"{{}}.{second}.png"],
            [f"{first}/{{}}.png", f"{first}/{{}}.txt", f"{second}/{{}}.png"],
        ]
    )
    top = rng.choice(["", "", "top/"])
    return [top + form for form in dict.fromkeys(forms)]


def reading(path):
    """Return the classes, and the numbers of each sample's files. None is a refusal."""
    with contextlib.suppress(anyrec.UsageError):
        ds = anyrec.open(path)
        return ds.classes, sorted(sorted((name, str(value)) for name, value in sample.items()) for sample in ds)
    return None


@pytest.mark.parametrize("seed", range(60))
def test_a_tree_its_zip_and_its_tar_agree(tmp_path, seed):
    rng = random.Random(seed)
    paths = each(*random_tree(rng), numbers=rng.sample(range(30), rng.randint(1, 6)))
    paths += rng.sample(["notes.pdf", "top/empty/", "top/README", ".hidden/0.png", "top/9.png"], rng.randint(0, 2))
    files = {path: content(path, at) for at, path in enumerate(paths)}
    folder, *archives = (reading(stored(tmp_path, form, files)) for form in FORMS)
    shuffled = {path: files[path] for path in rng.sample(list(files), len(files)) if not path.endswith("/")}
    assert archives == [folder, folder]
    assert "top/empty/" in files or reading(write_tar(tmp_path / "shuffled.tar", shuffled)) == folder


def outline(path, count):
    """Return the samples for each number and the number of fields, or None."""
    with contextlib.suppress(anyrec.UsageError):
        ds = anyrec.open(path)
        return len(ds) / count, len(ds.schema)
    return None


@pytest.mark.parametrize("seed", range(60))
def test_adding_samples_gives_the_same_reading_or_a_refusal(tmp_path, seed):
    forms = random_tree(random.Random(seed))
    found = set()
    for count in (2, 3, 9, 41, 300):
        path = write_tar(tmp_path / f"{count}.tar", dict.fromkeys(each(*forms, numbers=range(count)), b"1"))
        found.add(outline(path, count))
    assert len(found - {None}) <= 1, forms


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "forms", [["A/{}.jpg", "B/{}.txt"], ["{}.A.png", "{}.B.png"], ["A/a{}.png", "B/b{}.png"], ["A/{}.png", "B/{}.png"]]
)
def test_renaming_gives_the_same_reading_or_a_refusal(tmp_path, forms, seed):
    """Only the table of whole names may change a reading."""
    rng = random.Random(seed)
    found = set()
    for at in range(4):
        one, other = "x" + random_word(rng), rng.choice(WORDS[:-2]) + "s" * rng.randrange(2)
        names = each(*(form.replace("A", one).replace("B", other) for form in forms))
        found.add(outline(write_tar(tmp_path / f"{at}.tar", dict.fromkeys(names, b"1")), 4))
    assert len(found - {None}) <= 1


@every_form
def test_a_table_of_one_class_keeps_its_label(tmp_path, form):
    files = {path: content(path, 0) for path in each("cat/c{}.png", "dog/d{}.png")} | {"some.txt": b"d1\nd2\n"}
    assert anyrec.open(stored(tmp_path, form, files), table="some.txt").column("label").tolist() == [1, 1]


@every_form
def test_litter_and_notes_are_found_far_into_a_long_listing(tmp_path, form):
    pictures = [f"{at:03}.png" for at in range(600)]
    others = ["300/.hidden.png", "400/__MACOSX/1.png", "README"]
    picture = content("a.png", 0)
    ds = anyrec.open(stored(tmp_path, form, dict.fromkeys([*pictures, *others], picture)))
    assert len(ds) == len(pictures)
    assert list(ds.source.info.metadata) == ["README"]
