import os
import shutil

import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import (
    FIXTURES,
    FORMATS,
    assert_same,
    cli,
    decoded,
    encoded,
    files_in,
    picture_file,
    read_lmdb,
    write_tree,
)


def packed(source, *options, name="out.rec"):
    cli("pack", source, source.parent / name, "--overwrite", *options)
    return anyrec.open(source.parent / name)


def refused(source, *options, status=1):
    message = cli("pack", source, source.parent / "refused.rec", *options, status=status).err
    assert not list(source.parent.glob("*refused*"))
    return message


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_tree_becomes_classes_in_sorted_order(tree, suffix):
    files = files_in(tree)
    (tree / ".hidden").mkdir()
    (tree / "cat" / "._0.jpg").write_bytes(b"resource fork")
    ds = packed(tree, name=f"out{suffix}")
    assert (ds.keys, ds.classes) == (list(files), ["cat", "dog", "sea lion"])
    assert ds.column("label").tolist() == np.repeat(range(3), 4).tolist()
    assert anyrec.open(tree.parent / f"out{suffix}", mode="encoded").column("image") == list(files.values())
    if suffix == ".lmdb":
        assert read_lmdb(tree.parent / "out.lmdb")[b"dog/1.png"] == files["dog/1.png"]


def test_without_folders_there_are_no_labels(tree):
    assert list(packed(tree / "cat").schema) == ["image"]


def test_bad_sources_stop_the_run_by_name_or_are_skipped(tree):
    (tree.parent / "empty").mkdir()
    assert "no images" in refused(tree.parent / "empty")
    assert "absent" in refused(tree.parent / "absent")
    (tree / "dog/2.jpg").write_bytes(picture_file(0, "JPEG")[:-90])
    assert "dog/2.jpg" in refused(tree)
    report = cli("pack", tree, tree.parent / "a.rec", "--on-error", "skip", "--json").json
    assert report["samples"] == 11
    assert "dog/2.jpg" in report["skipped"][0]


def test_labels_do_not_shift_between_splits(tree):
    packed(tree, name="train.lmdb")
    shutil.rmtree(tree / "cat")
    assert "--classes-from" in refused(tree)
    assert packed(tree, "--classes-from", tree.parent / "train.lmdb")[0]["label"] == 1
    assert packed(tree, "--own-classes")[0]["label"] == 0
    with pytest.raises(anyrec.DataError, match="differently"):
        anyrec.open([tree.parent / "train.lmdb", tree.parent / "out.rec"])


def test_masks_keep_their_indices_and_must_fit_their_pictures(tree):
    ids = np.arange(24 * 32, dtype=np.uint8).reshape(24, 32) % 5
    palette = Image.fromarray(ids).convert("P")
    palette.putpalette(range(255, 0, -17))
    for name in files_in(tree):
        (path := (tree.parent / "masks" / name).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(palette))
    masks = tree.parent / "masks"
    assert "--field mask" in refused(masks, status=2)
    assert_same(packed(masks, "--field", "mask")[0]["mask"], ids)
    assert packed(masks, "--field", "image")[0]["image"].shape == (24, 32, 3)
    assert_same(packed(tree, "--with", f"mask={masks}")[5]["mask"], ids)
    (masks / "dog/1.png").write_bytes(encoded(ids[:9]))
    assert "32x9" in refused(tree, "--with", f"mask={masks}")


CLEAN = 'path,key,label,weight,text\ncat/0.jpg,a,3,0.5,"x, y"\nsea lion/1.png,b,4,2,007\n'
LISTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": "path;key;label;weight;text\ncat/0.jpg;a;3;0,5;x, y\nsea lion/1.png;b;4;2;007",
    "tabs": "path\tkey\tlabel\tweight\ttext\ncat/0.jpg\ta\t3\t0.5\tx, y\nsea lion/1.png\tb\t4\t2\t007\n",
    "untidy header": CLEAN.replace("path,key,label", " Path ,KEY, Label"),
    "title and empty rows": "Pets, as of May\n,,,,\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "backslashes": CLEAN.replace("/", "\\"),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_gives_one_dataset_however_it_was_saved(tree, name):
    (listed := tree.parent / "list.csv").write_text(LISTS[name], newline="")
    ds = packed(listed, "--root", tree)
    assert ds.keys == ["a", "b"]
    images = [decoded((tree / path).read_bytes()) for path in ("cat/0.jpg", "sea lion/1.png")]
    assert_same(ds[0], {"image": images[0], "label": 3, "weight": 0.5, "text": "x, y"})
    assert_same(ds[1], {"image": images[1], "label": 4, "weight": 2.0, "text": "007"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\ncat/0.jpg,1\n", "`path`"),
        ("path,label\ncat/0.jpg,1\ncat/0.jpg,2\n", "'cat/0.jpg' is taken"),
        ("path,label\ncat/9.jpg,1\n", "line 2"),
        ("path,label\ncat/0.jpg,1\ncat/1.png,2\ncat/2.jpg,n/a\n", "'n/a' in line 4"),
        ("path;size\ncat/0.jpg;1,234\n", "thousands"),
        ("path,text\ncat/0.jpg,a,b\n", "more cells"),
    ],
)
def test_a_bad_list_names_its_fault(tree, text, cause):
    (tree / "list.csv").write_text(text)
    assert cause in refused(tree / "list.csv")


def test_an_lst_gives_what_im2rec_made_of_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "recordio" / "im2rec_shards", tmp_path / "shards")
    listed = sorted(folder.glob("*train.lst"))[0]
    ours, theirs = packed(listed, "--root", folder / "src"), anyrec.open(listed.with_suffix(".rec"))
    assert_same(ours.column("label"), theirs.column("label"))
    assert anyrec.open(folder / "out.rec", dialect="raw").keys == theirs.keys


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_splits_and_shards_hold_each_sample_once(tree, suffix):
    options = "--split", "train=0.75,val=0.25", "--shuffle", "--shards", 2
    cli("pack", tree, tree.parent / f"a{suffix}", *options)
    train, val = (list(anyrec.open(tree.parent / f"a_{name}{suffix}").keys) for name in ("train", "val"))
    assert len(val) == 3
    assert train != sorted(train)
    assert sorted(train + val) == list(files_in(tree))
    cli("pack", tree, tree.parent / f"a{suffix}", *options, "--overwrite")
    assert anyrec.open(tree.parent / f"a_train{suffix}").keys == train
    assert not list(tree.parent.glob(".*"))


FILES = ["cat/0.jpg", "cat/1.png", "cat/2.jpg"]


def list_of(tree, delimiter, **columns):
    """The cells are written as they are given, quotes and all."""
    rows = [["path", *columns], *zip(FILES, *columns.values())]
    path = tree / ("list.tsv" if delimiter == "\t" else "list.csv")
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows))
    return path


def column(listed, name, *options):
    return np.array(packed(listed, *options).column(name)).tolist()


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        (['5" disk', 'say "hi"'], ['5" disk', 'say "hi"']),
        (['"Hi" he said', '"Come'], ['"Hi" he said', '"Come']),
        (['"say ""hi"""', '"x, y"'], ['say "hi"', "x, y"]),
        (['"two\nlines"', '"a\tb"'], ["two\nlines", "a\tb"]),
    ],
)
def test_a_tsv_that_shows_what_its_quotes_mean_is_read_so(tree, cells, texts):
    assert column(list_of(tree, "\t", text=cells), "text") == texts


@pytest.mark.parametrize(
    ("delimiter", "cells", "stripped"),
    [
        ("\t", ["he", '"Hello"'], ["he", "Hello"]),
        ("\t", ["he", '"Come', 'now"'], ["he", "Come\ncat/2.jpg\tnow"]),
        (",", ["he", '"Come', 'now"'], ["he", "Come\ncat/2.jpg,now"]),
    ],
)
def test_a_doubtful_quote_stops_the_run_at_its_line(tree, delimiter, cells, stripped):
    listed = list_of(tree, delimiter, text=cells)
    assert "line 3" in refused(listed)
    assert column(listed, "text", "--quotes", "keep") == cells
    assert column(listed, "text", "--quotes", "strip") == stripped


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (",", ["1.250", "2"], [1.25, 2]),
        (",", ["0.125", "1.250"], [0.125, 1.25]),
        ("\t", ["1.250", "2.000"], [1.25, 2]),
        (",", ["\N{MINUS SIGN}2.5", "1"], [-2.5, 1]),
        (";", ["1.250", "0.5"], [1.25, 0.5]),
        (";", ["1,250", "1,20"], [1.25, 1.2]),
        ("\t", ["1,20", "1,05"], [1.2, 1.05]),
    ],
)
def test_decimals_that_the_list_leaves_in_no_doubt(tree, delimiter, cells, numbers):
    assert column(list_of(tree, delimiter, size=cells), "size") == numbers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delimiter", "cell", "other", "with_point", "with_comma"),
    [
        (";", "1.200", "0,5", 1.2, 1200),
        (";", "1.200", "7", 1.2, 1200),
        ("\t", "1.200", "7", 1.2, 1200),
        (",", "1.200", '"0,05"', 1.2, 1200),
        (",", '"1,200"', "7", 1200, 1.2),
        (",", '"1,20"', "7", "1,20", 1.2),
        ("\t", "1,20", "7", "1,20", 1.2),
    ],
)
def test_a_doubtful_number_stops_the_run_at_its_line(tree, delimiter, cell, other, with_point, with_comma):
    listed = list_of(tree, delimiter, size=["35", cell], weight=[other, other])
    message = refused(listed)
    assert "line 3" in message
    assert "--decimal" in message
    assert column(listed, "size", "--decimal", ".")[1] == with_point
    assert column(listed, "size", "--decimal", ",")[1] == with_comma
    assert column(listed, "size", "--text", "size")[1] == cell.strip('"')


def test_thousands_are_read_only_with_a_named_decimal_mark(tree):
    listed = list_of(tree, ";", size=["1.200.000", "1.234,5"])
    assert "line 2" in refused(listed)
    assert column(listed, "size", "--decimal", ",") == [1_200_000, 1234.5]


@pytest.mark.parametrize("separator", [" ", "\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}", "'"])
@pytest.mark.parametrize(("delimiter", "decimal"), [(";", ","), ("\t", ","), (",", ".")])
def test_thousands_that_spaces_set_apart_do_not_become_text(tree, separator, delimiter, decimal):
    cells = [f"0{decimal}25", f"1{separator}200{decimal}75", f"2{separator}401{decimal}25"]
    listed = list_of(tree, delimiter, size=cells)
    assert "line 3" in refused(listed)
    assert column(listed, "size", "--decimal", decimal) == [0.25, 1200.75, 2401.25]


def test_whole_numbers_with_spaces_between_them_stay_text(tree):
    boxes = ["100 200 300 400", "10 150 220 330"]
    assert column(list_of(tree, ";", box=boxes), "box", "--decimal", ",") == boxes


def test_an_lst_may_have_been_through_a_spreadsheet(tree):
    (tree / "a.lst").write_text('"7.0"\t"3"\t"cat/0.jpg"\r\n""\t""\t""\r\n')
    assert column(tree / "a.lst", "label") == [3]


def test_a_users_apostrophes_stay(tree):
    assert column(list_of(tree, ",", text=["'-5", "'tis"]), "text") == ["'-5", "'tis"]


def test_a_column_of_masks_is_packed_as_pictures(tree):
    ids = np.full((24, 32), 7, np.uint8)
    (tree / "ids.png").write_bytes(encoded(ids))
    assert_same(packed(list_of(tree, ",", mask=["ids.png"]))[0]["mask"], ids)
    ds = packed(list_of(tree, ",", Parts=["ids.png"]), "--masks", "Parts")
    assert ds.schema["parts"].mask
    assert_same(ds[0]["parts"], ids)
    assert "'prts'" in refused(tree / "list.csv", "--masks", "prts", status=2)
    assert "line 2" in refused(list_of(tree, ",", mask=["absent.png"]))
    assert column(list_of(tree, ",", mask=["yes", "no"]), "mask") == ["yes", "no"]


@pytest.mark.parametrize("keys", [["=a.png", "'-b", " c\\d "], [7, -2, 30], [b"\xff.png", "b", "c"], None])
def test_packing_an_extracted_table_gives_the_dataset_back(tmp_path, keys):
    with anyrec.Writer(tmp_path / "a.rec", classes=["dog", "ant", "cat"], masks=["Parts"]) as writer:
        for at in range(3):
            sample = {
                "image": picture_file(at),
                "Parts": encoded(Image.fromarray(np.full((24, 32), at, np.uint8)).convert("P")),
                "boxes": np.ones((at, 4), np.float32),
                "nested": {"a": (at, None)},
                "label": at % 2 * 2,
                "text": ["-5 C", "'@home", "'tis\r\nx,a.png"][at],
                "word": ["12", "1.200", ""][at],
                "path": "elsewhere",
                "score": np.float32(at / 3),
                "weight": 1e20 * at,
                "flag": bool(at),
            }
            writer.write(sample, keys and keys[at])
    cli("extract", tmp_path / "a.rec", tmp_path / "out")
    old, new = anyrec.open(tmp_path / "a.rec"), packed(tmp_path / "out" / "samples.csv")
    assert (new.keys, new.classes, new.schema) == (old.keys, old.classes, old.schema)
    assert_same(list(new), list(old))
    assert "samples.csv" in refused(tmp_path / "out", status=2)


@pytest.mark.parametrize("key", ["a.rec", "a.rec.anyrec"])
def test_extract_replaces_no_file_of_its_source(tmp_path, key):
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        writer.write({"data": b"other bytes"}, key)
    before = files_in(tmp_path)
    assert "another folder" in cli("extract", tmp_path / "a.rec", tmp_path, "--overwrite", status=2).err
    assert files_in(tmp_path) == before


def test_an_extracted_table_takes_another_datasets_class_numbers(tree):
    packed(tree, name="all.rec")
    with anyrec.Writer(tree.parent / "dogs.h5", classes=["dog"]) as writer:
        writer.write({"image": picture_file(0), "label": 0})
    cli("extract", tree.parent / "dogs.h5", tree.parent / "out")
    assert column(tree.parent / "out/samples.csv", "label", "--classes-from", tree.parent / "all.rec") == [1]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "val/cat"],
        ["Training", "Test"],
        ["train2017", "val2017", "annotations", "tools", "notes"],
        ["cat/train", "cat/test"],
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    root = write_tree(tmp_path / "root", folders, 1)
    assert "refused.rec --split " in refused(root, status=2)
    assert len(packed(root, "--mix-splits")) == len(folders)


def test_classes_may_sound_like_splits(tmp_path):
    names = ["art_gallery", "bullet_train", "bus", "car", "cat", "dog", "test_tube", "tram", "train"]
    assert packed(write_tree(tmp_path / "root", names, 1)).classes == sorted(names)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["image", "data"])
@pytest.mark.parametrize("options", [[], ["--shards", 2], ["--split", "train=0.5,val=0.5"]])
@pytest.mark.parametrize("name", ["a.lmdb", "a.rec", "packed/a.h5"])
def test_a_destination_in_the_source_is_no_class_or_sample(tree, name, options, field):
    for _ in range(2):
        report = cli("pack", tree, tree / name, "--field", field, "--overwrite", "--json", *options).json
        assert (report["samples"], report["classes"]) == (12, 3)


@pytest.mark.parametrize("field", ["image", "data"])
def test_earlier_outputs_in_the_source_are_no_classes_or_samples(tree, field):
    for name in ["a.lmdb", "packed/a.lmdb", "b.rec", "c.h5", "d.mat"]:
        report = cli("pack", tree, tree / name, "--field", field, "--json").json
        assert (report["samples"], report["classes"]) == (12, 3)


def test_a_file_to_pack_is_no_destination(tree):
    (tree / "cat/a.mat").write_bytes(b"measurements")
    cli("pack", tree / "cat", tree / "cat/a.mat", "--field", "data", "--overwrite", status=2)
    assert (tree / "cat/a.mat").read_bytes() == b"measurements"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("train.rec", []), ("train.lmdb", ["--shards", 2])])
@pytest.mark.parametrize("scheme", ["file", "s3"])
def test_labels_do_not_shift_between_splits_at_a_url(request, tree, scheme, name, options):
    url = f"file://{tree.parent}/store"
    if scheme == "s3":
        url = f"s3://neighbours-{len(options)}"
        request.getfixturevalue("s3").mkdir(url)
    cli("pack", tree, f"{url}/{name}", *options)
    shutil.rmtree(tree / "cat")
    assert "--classes-from" in cli("pack", tree, f"{url}/val.h5", status=1).err
    cli("pack", tree, f"{url}/val.h5", "--classes-from", f"{url}/{name}")
    assert anyrec.open(f"{url}/val.h5")[0]["label"] == 1


@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_a_link_to_a_folder_that_contains_it_is_refused(tree, tmp_path, target):
    (tree / "cat" / "loop").symlink_to(target)
    assert "loop is a link to a folder that contains it" in cli("pack", tree, tmp_path / "a.rec", status=1).err


def files_at(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def advised(function, *arguments, **keywords):
    """Run the first call that a refusal shows."""
    with pytest.raises(anyrec.UsageError) as refusal:
        function(*arguments, **keywords)
    assert "to leave such samples out" not in str(refusal.value)
    call = str(refusal.value).splitlines()[1].strip()
    assert call.startswith(f"anyrec.{function.__name__}(")
    return eval(call)


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
@pytest.mark.parametrize("options", [{"split": "val"}, {"split": "all"}, {"pattern": "val/{label}/{key}.jpg"}])
def test_pack_gives_what_open_gives(tmp_path, archive, options):
    root = source = write_tree(tmp_path / "root", ["train/ant", "train/cat", "train/dog", "val/cat", "val/dog"], 2)
    if archive:
        source = shutil.make_archive(tmp_path / "root", archive, root)
    anyrec.pack(source, tmp_path / "a.rec", renumber=True, **options)
    ds, wanted = anyrec.open(tmp_path / "a.rec"), anyrec.open(root, **options)
    assert ds.classes == wanted.classes
    assert sorted(ds.column("label")) == sorted(wanted.column("label"))
    assert sorted(sample["image"].tobytes() for sample in ds) == sorted(sample["image"].tobytes() for sample in wanted)


def test_a_refusal_shows_calls_of_pack(tmp_path):
    root = write_tree(tmp_path / "root", ["train/cat", "train/dog", "val/cat"], 2)
    assert advised(anyrec.pack, root, tmp_path / "a.rec").samples == 4


@pytest.mark.parametrize("folder", ["masks", "masks/val"])
def test_companions_go_by_the_path_with_or_without_the_split(tmp_path, folder):
    root = files_at(
        tmp_path / "root", {f"{split}/{at}.jpg": picture_file(at) for split in ("train", "val") for at in (0, 1)}
    )
    files_at(
        tmp_path / "masks",
        {f"{split}/{at}.txt": f"{split}{at}".encode() for split in ("train", "val") for at in (0, 1)},
    )
    ds = packed(root, "--split", "val", "--with", f"note={tmp_path / folder}")
    assert ds.column("note") == [b"val0", b"val1"]


def test_a_lone_folder_is_a_class_where_classes_are_given(tree):
    packed(tree, name="all.rec")
    for name in ("cat", "sea lion"):
        shutil.rmtree(tree / name)
    assert list(packed(tree).schema) == ["image"]
    assert packed(tree, "--classes-from", tree.parent / "all.rec")[0]["label"] == 1
    (tree / "dog").rename(tree / "ant")
    assert "'ant'" in refused(tree, "--classes-from", tree.parent / "all.rec")


def test_data_takes_each_file_as_it_is(tmp_path):
    files = {"a/1.jpg": picture_file(0), "a/1.txt": b"text", "b/2.json": b"{}"}
    ds = packed(files_at(tmp_path / "root", files), "--field", "data")
    assert (ds.keys, ds.column("data"), ds.column("label").tolist()) == (list(files), list(files.values()), [0, 0, 1])


def test_a_class_without_the_suffixes_keeps_its_number(tree):
    for path in (tree / "cat").glob("*.png"):
        path.unlink()
    ds = packed(tree, "--exts", "png")
    assert (ds.classes, ds[0]["label"]) == (["cat", "dog", "sea lion"], 1)


def test_a_shard_looks_only_at_its_own_files(tmp_path, monkeypatch):
    root = write_tree(tmp_path / "root", ["cat", "dog"], 60)
    seen = set()
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: seen.add(str(path)) or stat(path, **options))
    anyrec.pack(root, tmp_path / "a.rec", shard=(0, 2))
    assert sum("/cat/" in path for path in seen) == 60
    assert sum("/dog/" in path for path in seen) < 20


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("labelled", [[0, 1], [3, 4]])
def test_samples_without_an_optional_field_are_kept(tmp_path, suffix, labelled):
    files = {f"images/{at}.jpg": picture_file(at) for at in range(6)}
    root = files_at(tmp_path / "root", files | {f"labels/{at}.txt": b"0 0.5 0.5 0.1 0.1" for at in labelled})
    anyrec.pack(root, tmp_path / f"packed{suffix}")
    anyrec.pack(root / "images", tmp_path / f"with{suffix}", with_={"labels": root / "labels"})
    anyrec.convert(root, tmp_path / f"converted{suffix}", fields=["images", "labels"])
    anyrec.extract(root, tmp_path / "out")
    anyrec.pack(tmp_path / "out/samples.csv", tmp_path / f"again{suffix}")
    for name in ("packed", "with", "converted", "again"):
        ds = anyrec.open(tmp_path / f"{name}{suffix}")
        assert ["labels" in sample for sample in ds] == [at in labelled for at in range(6)]


def test_stray_companions_do_not_stop_class_folders(tree):
    (tree / "cat/0.txt").write_text("blurred")
    ds = packed(tree)
    assert (len(ds), ds[0]["text"], list(ds[1])) == (12, "blurred", ["image", "label"])


@pytest.mark.parametrize("function", [anyrec.pack, anyrec.convert])
def test_an_optional_image_is_refused_with_a_call_that_keeps_all_samples(tmp_path, function):
    files = {f"JPEGImages/{at}.jpg": picture_file(at) for at in range(6)}
    masks = {f"SegmentationClass/{at}.png": encoded(np.zeros((24, 32), np.uint8)) for at in (0, 1)}
    root = files_at(tmp_path / "root", files | masks)
    assert advised(function, root, tmp_path / "a.rec", on_error="skip").samples == 6


def test_a_field_that_changes_its_type_costs_no_samples(tmp_path):
    class Changing(anyrec.Source):
        def __init__(self):
            self.schema = {"id": anyrec.Field("number"), "note": anyrec.Field("text")}

        def __len__(self):
            return 3

        def fetch(self, positions, fields, pool):
            return {"id": positions, "note": [["a", 1, 2][at] for at in positions]}

    with pytest.raises(anyrec.UsageError, match=r"fields=\['id'\]"):
        anyrec.convert(anyrec.Dataset(Changing()), tmp_path / "a.rec", on_error="skip")


def test_a_table_chooses_the_samples_and_adds_fields(tree):
    (tree.parent / "rows.csv").write_text("name,weight\ndog/1.png,2.5\ncat/0.jpg,4\n")
    files_at(tree.parent / "notes", {"dog/1.txt": b"a dog", "cat/0.txt": b"a cat"})
    ds = packed(tree, "--table", tree.parent / "rows.csv", "--with", f"note={tree.parent / 'notes'}")
    assert [(sample["label"], sample["weight"], sample["note"]) for sample in ds] == [
        (1, 2.5, b"a dog"),
        (0, 4, b"a cat"),
    ]


def test_a_lists_split_keeps_its_rows_companions(tree):
    listed = list_of(tree, ",", split=["train", "val", "val"])
    files_at(tree.parent / "notes", {f"cat/{at}.txt": b"%d" % at for at in range(3)})
    assert column(listed, "note", "--split", "val", "--with", f"note={tree.parent / 'notes'}") == [b"1", b"2"]
