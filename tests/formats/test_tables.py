"""Tables that name the samples of a tree or of any other dataset."""

import io
import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import anyrec


def picture(value=0, kind="PNG", mode="RGB"):
    out = io.BytesIO()
    Image.new(mode, (4, 4), value).save(out, kind)
    return out.getvalue()


def pictures(names):
    """Each picture's red is its place among the names."""
    return {name: picture(at) for at, name in enumerate(names)}


def write(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(value.encode() if isinstance(value, str) else value)
    return root


@pytest.fixture(params=["folder", "zip", "tar"])
def stored(request, tmp_path):
    def store(files):
        root = write(tmp_path / "set", files)
        if request.param == "folder":
            return root
        return shutil.make_archive(tmp_path / "packed", request.param, tmp_path, "set")

    return store


def reds(ds):
    return [int(ds[at]["image"][0, 0, 0]) for at in range(len(ds))]


def values(ds, name):
    return [ds[at].get(name) for at in range(len(ds))]


def advised(path, **options):
    """Return the datasets of a refusal's calls, and its text."""
    with pytest.raises(anyrec.UsageError) as caught:
        anyrec.open(path, **options)
    return [eval(call) for call in re.findall(r"anyrec\.open\(.*\)", str(caught.value))], str(caught.value)


FLAT = pictures(["img/a1.png", "img/b 2.png", "img/c3.png"])
LISTS = {
    "caffe.txt": "img/c3.png 5\nimg/b 2.png 7\n",
    "comments.txt": "# made by hand\n#name class\n/c3.png\t5\n\n/b 2.png\t7\n",
    "windows.csv": "\ufeffMy pictures;;\r\n;;\r\nImage;Label;\r\nimg\\c3.png;5;\r\nimg\\b 2.png;7;\r\n;;\r\n",
    "stems.csv": 'id,label\n"c3",5\n"b 2",7\n',
    "pandas.csv": ",label,file\n0,5,c3.png\n1,7,b 2.png\n",
    "quoted.tsv": '"id"\t"label"\n"c3"\t"5"\n"b 2"\t"7"\n',
    "floats.csv": "sep=,\nc3,5.0\nb 2,7.0\n",
    "bars.csv": "c3|5\nb 2|7\n",
    "im2rec.lst": "0\t5.000000\timg/c3.png\n1\t7.000000\timg/b 2.png\n",
    "lines.jsonl": '{"f": "c3.png", "label": 5}\n{"f": "b 2.png", "label": 7}\n',
}


@pytest.mark.parametrize("name", LISTS)
def test_rows_are_the_samples_in_their_order(stored, name):
    ds = anyrec.open(stored(FLAT | {name: LISTS[name]}), table=name)
    assert list(ds.schema) == ["image", "label"]
    assert (reds(ds), values(ds, "label")) == ([2, 1], [5, 7])


def test_parquet_table_beside_the_data(stored, tmp_path):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": ["c3", "a1"], "box": [[1, 2], None]}), tmp_path / "t.parquet")
    ds = pickle.loads(pickle.dumps(anyrec.open(stored(FLAT), table="t.parquet")))
    assert (reds(ds), values(ds, "box"), ds.schema["box"].optional) == ([2, 0], [[1, 2], None], True)


@pytest.mark.parametrize(
    ("text", "line"),
    [("z9.png 1\na1.png 2", 1), ("z9\na1\nc3", 1), ("z9,cat\na1,dog", 1), ("zz 1\na1 2", 1), ("id,x\na1,1\nz9,2", 3)],
)
def test_row_without_its_file_names_its_line(tmp_path, text, line):
    with pytest.raises(anyrec.DataError, match=rf"t\.txt, line {line} \(z"):
        anyrec.open(write(tmp_path, FLAT | {"t.txt": text}), table="t.txt")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a1,1\nb 2,2\nc3,n/a", "'n/a' in line 3"),
        ('a1\t"Hello\nc3\tbye"\n', "line 1: a quotation mark"),
        ("id,size\nname,cm\na1,4", r"line 2 \(name\)"),
    ],
)
def test_doubtful_cells_are_refused_without_options_of_pack(tmp_path, text, cause):
    with pytest.raises(anyrec.DataError, match=cause) as caught:
        anyrec.open(write(tmp_path, FLAT | {"t.txt": text}), table="t.txt")
    assert " --" not in str(caught.value)


def test_quotation_marks_between_bars_are_text(tmp_path):
    ds = anyrec.open(write(tmp_path, FLAT | {"t.csv": 'a1|"Yes"\nc3|No, "never"'}), table="t.csv")
    assert values(ds, "column2") == ['"Yes"', 'No, "never"']


def test_labels_that_agree_with_the_folders_keep_their_names(tmp_path):
    root = write(tmp_path, pictures(["a/1.png", "b/1.png"]) | {"same.txt": "b/1.png 1\na/1.png 0"})
    write(root, {"other.txt": "b/1.png 0\na/1.png 1"})
    assert [anyrec.open(root, table=name).classes for name in ("same.txt", "other.txt")] == [["a", "b"], None]


def test_list_among_masks_names_the_pictures_too(stored):
    masks = {f"annotations/trimaps/{name}.png": picture(1, mode="L") for name in ("Pug_1", "Pug_2")}
    lists = {"annotations/trainval.txt": "Pug_2 1 2 1\nPug_1 1 2 1"}
    ds = advised(stored(pictures(["images/Pug_1.png", "images/Pug_2.png"]) | masks | lists))[0][0]
    assert [sample["images"][0, 0, 0] for sample in (ds[0], ds[1])] == [1, 0]


def test_columns_that_name_other_files_are_refused(tmp_path):
    with pytest.raises(anyrec.DataError, match="both 'left' and 'right'"):
        anyrec.open(write(tmp_path, FLAT | {"t.csv": "left,right\na1,c3\nc3,a1"}), table="t.csv")


def test_further_paths_are_fields_of_files(stored):
    masks = {"seg/a1.png": picture(4, mode="L"), "seg/c3.png": picture(6, mode="L")}
    root = stored(FLAT | masks | {"t.txt": "img/c3.png seg/c3.png\nimg/a1.png seg/a1.png"})
    ds = anyrec.open(root, table="t.txt", masks=["column2"])
    assert (reds(ds), [mask[0, 0] for mask in values(ds, "column2")]) == ([2, 0], [6, 4])


def test_captions_repeat_a_file_and_join_a_split_list(stored):
    captions = 'a1.png#0\tA dog, "running"\na1.png#1\tIt runs\nc3.png#0\tA cat\n'
    root = stored(FLAT | {"token.txt": captions, "trainImages.txt": "a1.png"})
    assert reds(anyrec.open(root, table="token.txt")) == [0, 0, 2]
    ds = anyrec.open(root, table=["trainImages.txt", "token.txt"])
    assert values(ds, "token_column2") == ['A dog, "running"', "It runs"]


BIRDS = ["001.Auk/a_1.png", "001.Auk/a_2.png", "002.Jay/j_1.png", "002.Jay/j_2.png"]
CUB = pictures(f"images/{name}" for name in BIRDS) | {
    "images.txt": "".join(f"{at} {name}\n" for at, name in enumerate(BIRDS, 1)),
    "train_test_split.txt": "4 1\n3 0\n2 0\n1 1\n",
    "image_class_labels.txt": "1 1\n2 1\n3 2\n4 2\n",
    "classes.txt": "1 001.Auk\n2 002.Jay\n",
}


def test_tables_join_on_ids(stored):
    root = stored(CUB)
    (training, held_out, plain), text = advised(root)
    assert (reds(training), values(training, "label"), training.classes) == ([0, 3], [0, 1], ["001.Auk", "002.Jay"])
    assert (reds(held_out), len(plain), text.count("splits mixed")) == ([1, 2], 4, 1)
    tables = ["images.txt", "image_class_labels.txt", "train_test_split.txt"]
    assert values(anyrec.open(root, table=tables, split="train"), "label") == [1, 2]
    assert list(map(len, advised(root, table=tables)[0])) == [2, 2, 4]


def test_header_below_a_count_lacks_a_cell(stored):
    attributes = "3\nBald Young\n01.png -1  1\n02.png  1 -1\n03.png  1  1\n"
    lists = {"list_attr.txt": attributes, "list_eval_partition.txt": "01.png 0\n02.png 2\n03.png 0\n"}
    training = advised(stored(pictures(["img/01.png", "img/02.png", "img/03.png"]) | lists))[0][0]
    assert (reds(training), values(training, "bald"), values(training, "young")) == ([0, 2], [-1, 1], [1, 1])


def test_split_means_the_list_of_its_name(stored):
    lists = {"meta/train.txt": "soup/1\npie/1\n", "meta/test.txt": "soup/2\npie/3", "meta/classes.txt": "pie\nsoup"}
    root = stored(pictures(f"images/{name}.png" for name in ("pie/1", "soup/1", "soup/2", "pie/3")) | lists)
    assert reds(advised(root)[0][0]) == reds(anyrec.open(root, split="train")) == [1, 0]
    assert values(anyrec.open(root, split="test"), "label") == [1, 0]


def test_stems_name_samples_with_all_their_fields(stored):
    files = pictures(f"JPEGImages/x{at}.png" for at in range(4))
    files |= {f"Annotations/x{at}.xml": "<a/>" for at in range(4)}
    files |= {f"SegmentationClass/x{at}.png": picture(at, mode="L") for at in (1, 3)}
    lists = {"Main/train": "x0\nx1\nx3", "Segmentation/train": "x3\nx1", "Main/cat_train": "x0 1\nx1 -1\nx3 1"}
    root = stored(files | {f"ImageSets/{name}.txt": text for name, text in lists.items()})
    everything, segmented = advised(root, split="train")[0]
    assert (len(everything), list(segmented.schema)) == (3, ["JPEGImages", "SegmentationClass", "Annotations"])
    assert [mask[0, 0] for mask in values(segmented, "SegmentationClass")] == [3, 1]


def test_texts_that_are_class_folders_are_the_label(tmp_path):
    files = pictures(["val/images/val_0.png", "val/images/val_1.png", *(f"train/n{at}/t{at}.png" for at in range(3))])
    root = write(tmp_path, files | {"val/val_annotations.txt": "val_0.png\tn2\t0\t5\nval_1.png\tn1\t0\t5\n"})
    for ds in (advised(root)[0][1], advised(root / "val")[0][0]):
        assert (values(ds, "label"), ds.classes) == ([2, 1], ["n0", "n1", "n2"])


def test_name_in_two_splits_needs_one(stored):
    root = stored(pictures(["train/0.png", "train/1.png", "test/0.png", "test/2.png"]) | {"t.csv": "id,y\n1,5\n0,6"})
    assert reds(advised(root, table="t.csv")[0][0]) == [1, 0]


def test_training_labels_are_not_offered_for_test_pictures(stored):
    files = pictures(["train/0.png", "train/1.png", "test/0.png", "test/1.png"])
    offered, _ = advised(stored(files | {"trainLabels.csv": "id,y\n1,5\n0,6"}))
    assert [reds(ds) for ds in offered if "y" in ds.schema] == [[1, 0]]


def test_lost_file_is_not_taken_from_another_split(tmp_path):
    root = write(tmp_path, pictures(["train/0.png", "test/0.png", "test/1.png"]) | {"t.txt": "0.png\n1.png"})
    with pytest.raises(anyrec.DataError, match="line 2"):
        anyrec.open(root, table="t.txt", split="train")


def test_hub_metadata_needs_no_option(stored):
    files = pictures(["train/0.png", "train/m.png", "test/0.png", "test/m.png"])
    for split in ("train", "test"):
        files[f"{split}/metadata.jsonl"] = json.dumps({"file_name": "0.png", "edge_file_name": "m.png", "text": split})
    root = stored(files)
    ds = anyrec.open(root, split="test")
    assert (reds(ds), values(ds, "text"), ds[0]["edge"][0, 0, 0]) == ([2], ["test"], 3)
    assert values(anyrec.open(root, split="all"), "text") == ["train", "test"]


def test_hub_columns_of_files_name_their_fields(stored):
    ds = anyrec.open(stored(FLAT | {"metadata.csv": "old_file_name,new_file_name\nimg/c3.png,img/a1.png"}))
    assert {name: pixels[0, 0, 0] for name, pixels in ds[0].items()} == {"old": 2, "new": 0}


def test_second_column_of_the_same_files_stays_text(tmp_path):
    ds = anyrec.open(write(tmp_path, FLAT | {"t.csv": "key,path\nc3.png,img/c3.png"}), table="t.csv")
    assert ds[0]["key"] == "c3.png"


def test_file_that_lists_nothing_is_left_out(stored):
    assert len(anyrec.open(stored(FLAT | {"labels.csv": "id,label\n", "classes.txt": "cat\ndog\n"}))) == 3


@pytest.mark.parametrize("suffix", ["tar", "lmdb"])
def test_rows_name_the_keys_of_shards(tmp_path, suffix):
    for shard in range(2):
        with anyrec.Writer(tmp_path / f"s-{shard}.{suffix}") as writer:
            writer.write({"x": np.full(2, shard), "label": 0}, key=f"k{shard}")
    write(tmp_path, {"t.csv": "id,label,split\nk1,4,train\nk0,3,val\nk0,5,train\n"})
    ds = anyrec.open(tmp_path / f"s-*.{suffix}", table="t.csv", split="train")
    assert ([x[0] for x in values(ds, "x")], values(ds, "label")) == ([1, 0], [4, 5])


def test_edited_table_is_read_anew_and_refuses_old_states(tmp_path):
    root = write(tmp_path, dict.fromkeys((f"{at}.png" for at in range(300)), picture()))
    states = []
    for label in (1, 2):
        write(root, {"t.txt": "".join(f"{at}.png {label}\n" for at in range(300))})
        ds = anyrec.open(root, table="t.txt", cache=True)
        assert set(ds.column("label")) == {ds[0]["label"]} == {label}
        loader = anyrec.Loader(ds, batch_size=2)
        states.append(loader.state_dict())
    with pytest.raises(anyrec.Error):
        loader.load_state_dict(states[0])


@pytest.mark.parametrize(
    ("name", "cells", "wanted"),
    [
        ("size", ["1,250", "2,500", "3", "4"], [1.25, 2.5, 3, 4]),
        ("text", ["1", "2", "3", "4"], ["1", "2", "3", "4"]),
    ],
)
def test_a_table_and_a_list_give_the_same_values(tmp_path, name, cells, wanted):
    rows = [f"{at}.png\t0,05\t{cell}\n" for at, cell in enumerate(cells)]
    files = pictures(f"{at}.png" for at in range(4)) | {"rows.tsv": f"path\tweight\t{name}\n" + "".join(rows)}
    root = write(tmp_path / "set", files)
    assert values(anyrec.open(root, table="rows.tsv"), name) == wanted
    assert values(anyrec.open(root / "rows.tsv"), name) == wanted


def test_a_point_beside_decimal_commas_is_not_taken_for_a_decimal_mark(tmp_path):
    table = "path\tweight\tcount\n0.png\t0,05\t1.200\n1.png\t1,5\t2.400\n"
    root = write(tmp_path / "set", pictures(["0.png", "1.png"]) | {"rows.tsv": table})
    assert values(anyrec.open(root, table="rows.tsv"), "count") == ["1.200", "2.400"]


def test_a_column_of_the_table_looks_at_no_picture(tmp_path, monkeypatch):
    root = write(tmp_path / "set", FLAT | {"rows.csv": "path,score\nc3.png,7\na1.png,5\n"})
    ds = anyrec.open(root, table="rows.csv")
    seen, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: seen.append(str(path)) or stat(path, **options))
    assert ds.column("score").tolist() == [7, 5]
    assert not [path for path in seen if path.endswith(".png")]
