"""COCO's JSON, YOLO's labels, VOC's XML and the Hub's objects, as fields with roles."""

import io
import json
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec.roles import Boxes, Points

INSTANCES = "annotations/instances_train2017.json"
PERSON = {"id": 7, "image_id": 9, "category_id": 1, "bbox": [2, 4, 6, 8], "area": 48, "iscrowd": 0}
PERSON["segmentation"] = [[2, 4, 8, 4, 8, 12, 2, 12], [20, 1, 30, 1, 25, 9]]
CROWD = {"id": 8, "image_id": 9, "category_id": 90, "bbox": [0, 3, 1, 5], "area": 5, "iscrowd": 1}
CROWD["segmentation"] = {"size": [20, 40], "counts": [3, 5, 792]}
CATEGORIES = [{"id": 90, "name": "brush"}, {"id": 1, "name": "person"}]
ROW = "1 0.5 0.5 0.5 0.2\n"


def jpeg(orientation=1, shade=0):
    """Return a picture that is stored 40 wide and 20 high."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    out = io.BytesIO()
    Image.new("RGB", (40, 20), (shade, shade, shade)).save(out, "JPEG", exif=exif)
    return out.getvalue()


def put(path, files):
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


@pytest.fixture(params=["data", "data.zip"])
def root(request, tmp_path):
    return tmp_path / request.param


def coco(annotations=(PERSON, CROWD), categories=CATEGORIES, size=(40, 20)):
    images = [{"id": id, "file_name": f"{id}.jpg", "width": size[0], "height": size[1]} for id in (9, 5)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def coco_tree(text=None, **picture):
    files = {f"train2017/{id}.jpg": jpeg(**picture) for id in (5, 9)}
    return files | {f"val2017/{id}.jpg": jpeg(shade=200) for id in (5, 9)} | {INSTANCES: text or coco()}


def test_coco_gives_boxes_and_classes_without_pycocotools(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    put(root, coco_tree())
    ds = anyrec.open(root, table=INSTANCES, fields=["image", "boxes", "classes", "category_id", "iscrowd", "image_id"])
    assert (ds.classes, ds.schema["boxes"].role) == (["person", "brush"], Boxes())
    full, empty = pickle.loads(pickle.dumps(ds))
    assert full.pop("image").max() == 0
    found = {name: np.array(value).tolist() for name, value in full.items()}
    boxes = [[2, 4, 8, 12], [0, 3, 1, 8]]
    assert found == {"boxes": boxes, "classes": [0, 1], "category_id": [1, 90], "iscrowd": [0, 1], "image_id": 9}
    assert (empty["boxes"].shape, empty["boxes"].dtype, empty["classes"].dtype) == ((0, 4), "float32", "int64")
    with pytest.raises(anyrec.UsageError, match=r"anyrec\[coco\]"):
        anyrec.open(root, table=INSTANCES)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_masks_are_those_of_pycocotools(tmp_path):
    reference = pytest.importorskip("pycocotools.coco")
    packed = reference.maskUtils.encode(np.asfortranarray(np.eye(20, 40, dtype=np.uint8)))
    third = CROWD | {"id": 3, "segmentation": packed | {"counts": packed["counts"].decode()}}
    put(tmp_path, coco_tree(coco([PERSON, CROWD, third])))
    ds = anyrec.open(tmp_path, table=INSTANCES)
    wanted = list(map(reference.COCO(tmp_path / INSTANCES).annToMask, [PERSON, CROWD, third]))
    assert np.array_equal(ds[0]["masks"], wanted)
    assert (ds[1]["masks"].shape, ds.schema["masks"].role) == ((0, 20, 40), "instances")


def test_coco_files_beside_an_archive_join(tmp_path):
    person = {"id": 1, "name": "person", "keypoints": ["nose", "left_eye", "right_eye"]}
    points = [[3, 5, 2], [4, 6, 1], [0, 0, 0]]
    tables = {
        INSTANCES: coco(),
        "points.json": coco([PERSON | {"keypoints": np.ravel(points).tolist()}], [person]),
        "captions.json": coco([{"id": 7, "image_id": 9, "caption": text} for text in "ab"], []),
    }
    put(tmp_path, tables)
    pictures = put(tmp_path / "train2017.zip", {f"train2017/{id}.jpg": jpeg() for id in (5, 9)})
    ds = anyrec.open(pictures, table=list(tables), fields=["keypoints", "captions"])
    assert ds.schema["keypoints"].role == Points([(1, 2)])
    assert (ds[0]["keypoints"].tolist(), ds[0]["captions"]) == ([points, [[0, 0, 0]] * 3], ["a", "b"])
    assert (ds[1]["keypoints"].shape, ds[1]["captions"]) == ((0, 3, 3), [])
    assert list(anyrec.open(pictures, table="captions.json").schema) == ["image", "captions", "image_id"]


def test_coco_is_parsed_again_only_after_a_change(tmp_path, monkeypatch):
    root = put(tmp_path / "data", coco_tree())
    anyrec.open(root, table=INSTANCES)
    parsed = []
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(str(text)) or loads(text, **options))
    anyrec.open(root, table=INSTANCES)
    assert not any("bbox" in text for text in parsed)
    put(root, {INSTANCES: coco([PERSON])})
    assert len(anyrec.open(root, table=INSTANCES, fields=["boxes"])[0]["boxes"]) == 1


@pytest.mark.parametrize("table", [INSTANCES, "train2017/_annotations.coco.json"])
def test_the_refusal_offers_coco_first(root, table):
    files = coco_tree()
    files[table] = files.pop(INSTANCES)
    with pytest.raises(anyrec.UsageError, match=f"first\\):\n.*table='{table}'"):
        anyrec.open(put(root, files))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (coco()[:-9], "damaged or cut short"),
        ("[]", "COCO's JSON"),
        (coco([PERSON | {"image_id": 1}]), "not all that it annotates"),
        (coco().replace("5.jpg", "6.jpg"), r"6\.jpg, which matches no file"),
        (coco(size=(80, 40)), "80 x 40 pixels, unlike the picture"),
        (coco([PERSON | {"bbox": [None, 2, 3, 4]}]), r"9\.jpg.*lacks a finite number"),
    ],
    ids=range(6),
)
def test_bad_coco_is_refused(tmp_path, text, problem):
    with pytest.raises(anyrec.DataError, match=problem):
        anyrec.open(put(tmp_path, coco_tree(text)), table=INSTANCES, fields=["image", "boxes"])[0]


def test_a_lost_picture_is_not_taken_from_another_split(root):
    files = coco_tree()
    del files["train2017/5.jpg"]
    with pytest.raises(anyrec.DataError, match="matches no file"):
        anyrec.open(put(root, files), table=INSTANCES)
    assert anyrec.open(root, table=INSTANCES, pattern="val2017/{key}", fields=["image"])[0]["image"].min() > 0


@pytest.mark.parametrize(("size", "parting"), [((40, 20), True), ((20, 40), False)])
def test_a_picture_stands_as_its_stated_size_says(tmp_path, size, parting):
    put(tmp_path, coco_tree(coco(size=size), orientation=6))
    options = {"table": INSTANCES, "fields": ["image", "boxes"]}
    assert anyrec.open(tmp_path, **options)[0]["image"].shape == (*size[::-1], 3)
    with pytest.raises(anyrec.UsageError, match="would part"):
        anyrec.open(tmp_path, exif=parting, **options)[0]


def yolo_tree(rows, card="names: [cat, dog]", **picture):
    files = {f"images/{split}/{name}.jpg": jpeg(**picture) for split in ("train", "val") for name in "abc"}
    files |= {f"labels/{split}/{name}.txt": rows * (name == "a") for split in ("train", "val") for name in "ab"}
    return files | {"data.yaml": card} if card else files


@pytest.mark.parametrize(
    ("rows", "card"),
    [
        (ROW, "names: [cat, dog]"),
        ("1 0.25 0.4 0.75 0.4 0.5 0.6", "names:\n  1: dog\n  0: cat"),
        ("1 0.5 0.5 0.5 0.2 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]\nnames: [cat, dog]"),
    ],
)
def test_yolo_rows_are_boxes(root, rows, card):
    ds = anyrec.open(put(root, yolo_tree(rows, card)), split="train")
    assert (list(ds.schema), ds.classes) == (["image", "boxes", "classes"], ["cat", "dog"])
    assert [sample["boxes"].tolist() for sample in ds] == [[[10, 8, 30, 12]], [], []]
    assert ds[0]["classes"].tolist() == [1]
    assert anyrec.open(root, split="train", fields=["images", "labels"])[0]["labels"] == rows


def test_yolo_without_its_yaml_stays_text_unless_asked(tmp_path):
    root = put(tmp_path / "data", yolo_tree(ROW, card=None))
    assert anyrec.open(root, split="val")[0]["labels"] == ROW
    assert anyrec.open(root, split="val", fields=["image", "boxes"])[0]["boxes"].tolist() == [[10, 8, 30, 12]]
    put(tmp_path, {"pets.yaml": "names: [cat, dog]"})
    assert anyrec.open(root, split="val", table="pets.yaml").classes == ["cat", "dog"]


def test_yolo_labels_are_shares_of_the_upright_picture(tmp_path):
    sample = anyrec.open(put(tmp_path, yolo_tree(ROW, orientation=6)), split="val")[0]
    assert (sample["image"].shape, sample["boxes"].tolist()) == ((40, 20, 3), [[5, 16, 15, 24]])


@pytest.mark.parametrize("rows", ["2 0.5 0.5 0.1 0.1", "1 20 10 4 4", "1 0.5 0.5 0.1 0.1 0.9", "dog 0.5 0.5 0.1 0.1"])
def test_bad_yolo_rows_are_refused(tmp_path, rows):
    with pytest.raises(anyrec.DataError, match=r"a\.jpg"):
        anyrec.open(put(tmp_path, yolo_tree(rows)), split="val")[0]


def voc(name):
    box = "<bndbox><xmin>1</xmin><ymin>3</ymin><xmax>40</xmax><ymax>9.5</ymax></bndbox>"
    part = f"<part><name>head</name>{box.replace('40', '7')}</part>"
    body = f"<object>{part}<name>{name}</name><difficult>1</difficult>{box}</object>"
    return f"<annotation><size><width>40</width><height>20</height></size>{body}</annotation>"


def test_voc_numbers_classes_alike_in_all_splits(root):
    mask = io.BytesIO()
    Image.new("P", (40, 20), 1).save(mask, "PNG")
    files = {f"JPEGImages/{name}.jpg": jpeg(orientation=6) for name in "abcd"}
    files |= {f"SegmentationClass/{name}.png": mask.getvalue() for name in "abcd"}
    files |= {"Annotations/a.xml": voc("cat"), "Annotations/b.xml": voc("ant"), "Annotations/c.xml": voc("dog")}
    put(root, files | {"ImageSets/Main/train.txt": "a\nb\n", "ImageSets/Main/val.txt": "c\nd\n"})
    ds = anyrec.open(root, split="val")
    assert (list(ds.schema), ds.classes) == (["image", "mask", "boxes", "classes", "difficult"], ["ant", "cat", "dog"])
    assert [ds[0][name].tolist() for name in ("boxes", "classes", "difficult")] == [[[0, 2, 40, 9.5]], [2], [True]]
    assert (ds[0]["image"].shape, ds[0]["mask"].shape, ds[1]["boxes"].shape) == ((20, 40, 3), (20, 40), (0, 4))
    assert anyrec.open(root, split="val", fields=["JPEGImages", "Annotations"])[0]["Annotations"] == voc("dog")


def test_voc_expands_no_entities(tmp_path):
    files = {"a.jpg": jpeg(), "a.xml": voc("cat"), "b.jpg": jpeg()}
    ds = anyrec.open(put(tmp_path, files | {"b.xml": '<!DOCTYPE annotation [<!ENTITY e "dog">]>' + voc("&e;")}))
    assert ds.classes == ["cat"]
    with pytest.raises(anyrec.DataError, match="entities"):
        ds[1]


@pytest.mark.parametrize("cache", [False, True])
def test_the_hubs_objects_are_boxes_once_their_format_is_stated(tmp_path, cache):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    objects = [{"bbox": [[4.0, 6.0, 8.0, 10.0]], "category": [1]}, {"bbox": [], "category": []}]
    features = {"objects": {"_type": "Sequence", "feature": {"category": {"_type": "ClassLabel", "names": ["a", "b"]}}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path = tmp_path / "hub.parquet"
    pq.write_table(pa.table({"image": [jpeg()] * 2, "objects": objects}, metadata=metadata), path)
    assert anyrec.open(path)[0]["objects"] == objects[0]
    for given, wanted in {"xywh": [4, 6, 12, 16], "cxcywh": [0, 1, 8, 11], "xyxy": [4, 6, 8, 10]}.items():
        ds = anyrec.open(path, roles={"objects": Boxes(given)}, cache=cache)
        assert [sample["boxes"].tolist() for sample in ds] == [[wanted], []]
        assert (list(ds.schema), ds.classes[ds[0]["classes"][0]]) == (["image", "boxes", "classes"], "b")
    assert anyrec.open(path, roles={"objects": Boxes("xywh")}, fields=["classes"]).classes == ["a", "b"]


def test_coco_opens_without_holding_its_polygons_as_lists(tmp_path):
    anyrec.open(put(tmp_path / "small", coco_tree()), table=INSTANCES)  # which does the imports
    text = coco([PERSON | {"id": id, "segmentation": [[123.25] * 400]} for id in range(300)])
    root = put(tmp_path / "large", coco_tree(text))
    tracemalloc.start()
    try:
        assert len(anyrec.open(root, table=INSTANCES)) == 2
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(text)
