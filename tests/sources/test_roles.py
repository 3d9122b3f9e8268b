"""A field's role and class names are set once, and go wherever the field goes."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec.roles import Boxes, Points
from tests.helpers import FORMATS, cli, picture_file

ROLES = {
    "image": "image",
    "gt": "mask",
    "rects": Boxes("xywh"),
    "boxes": Boxes("cxcywh", relative=True),
    "joints": Points(flip_pairs=[(0, 1)], relative=True),
    "things": "instances",
    "camera": "fixed",
    "label": "label",
}
SAMPLE = {
    "image": picture_file(0, size=(8, 8)),
    "gt": np.full((8, 8), 7, np.uint8),
    "rects": np.float32([[1, 1, 2, 2]]),
    "boxes": np.float32([[0.5, 0.5, 0.2, 0.2]]),
    "joints": np.float32([[0.1, 0.1], [0.2, 0.2]]),
    "things": np.ones((1, 8, 8), np.uint8),
    "camera": np.eye(3),
    "label": 2,
}
BIRDS = ("crane", "owl", "crane")


def written(path, sample=SAMPLE, **options):
    with anyrec.Writer(path, **options) as writer:
        for _ in range(4):
            writer.write(sample)
    return anyrec.open(path)


def roles(ds):
    return {name: field.role for name, field in ds.schema.items()}


def classes(ds):
    return {name: field.classes for name, field in ds.schema.items() if field.classes}


@pytest.fixture
def ds(tmp_path):
    return written(tmp_path / "a.rec", roles=ROLES, classes=BIRDS)


@pytest.fixture
def two_labels(tmp_path, ds):
    scenes = written(tmp_path / "scenes.h5", {"labels": 1}, classes=["sea", "wood"])
    return anyrec.zip(ds, scene=scenes)


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds[::2],
        lambda ds: anyrec.concat([ds, ds.map(dict)]),
        lambda ds: ds.map(lambda sample: sample | {"rects": sample["rects"] * 2}),
        lambda ds: ds.with_columns(rects=np.ones((4, 1, 4))),
        lambda ds: ds.as_tuple(),
        lambda ds: pickle.loads(pickle.dumps(ds.with_roles(camera="image").with_roles(camera="fixed"))),
    ],
)
def test_views_keep_roles_and_class_names(two_labels, view):
    assert roles(view(two_labels)) == ROLES | {"scene": "label"}
    assert classes(view(two_labels)) == {"label": BIRDS, "scene": ("sea", "wood")}


@pytest.mark.parametrize("suffix", FORMATS)
def test_copies_keep_roles_and_class_names(tmp_path, two_labels, suffix):
    copy, repaired, packed = (tmp_path / f"{name}.{suffix.lstrip('.')}" for name in ("copy", "repaired", "packed"))
    anyrec.convert(two_labels, copy)
    anyrec.convert(two_labels.select([0]).map(dict), tmp_path / "mapped.h5")
    anyrec.repair(copy, repaired)
    anyrec.extract(copy, tmp_path / "files")
    anyrec.pack(tmp_path / "files/samples.csv", packed)
    for path in (copy, repaired, packed, tmp_path / "mapped.h5"):
        found = anyrec.open(path, cache=True)
        assert roles(found) == ROLES | {"scene": "label"}
        assert classes(found) == {"label": BIRDS, "scene": ("sea", "wood")}
        assert (found.classes, found[0]["label"]) == (list(BIRDS), 2)


def test_class_names_do_not_pass_to_another_field(tmp_path, ds):
    anyrec.convert(tmp_path / "a.rec", tmp_path / "b.rec", fields=["image", "gt"])
    assert classes(anyrec.open(tmp_path / "b.rec")) == {}


def test_a_column_of_boxes_is_no_boxes(ds):
    assert roles(ds.map(lambda sample: {"left": sample["rects"][:, 0]})) == {"left": None}


def test_parquet_knows_its_roles_without_the_sidecar(tmp_path):
    written(tmp_path / "a.parquet", {"boxes": SAMPLE["boxes"]}, roles={"boxes": "xywh"})
    (tmp_path / "a.parquet.anyrec").unlink()
    assert roles(anyrec.open(tmp_path / "a.parquet")) == {"boxes": Boxes("xywh")}


def test_appending_keeps_roles_and_refuses_others(tmp_path, ds):
    assert roles(written(tmp_path / "a.rec", append=True)) == ROLES
    with pytest.raises(anyrec.DataError, match="'rects' different roles"):
        written(tmp_path / "a.rec", append=True, roles={"rects": Boxes("xyxy")})


def test_joins_refuse_conflicting_roles(tmp_path, ds):
    plain = written(tmp_path / "b.rec", classes=BIRDS)
    with pytest.raises(anyrec.DataError, match="'boxes' different roles"):
        anyrec.concat([ds, plain])
    assert roles(anyrec.open([tmp_path / "b.rec", tmp_path / "a.rec"], roles={"boxes": ROLES["boxes"]})) == ROLES


def test_changed_labels_lose_their_names(two_labels):
    assert classes(two_labels.map(lambda sample: sample | {"scene": 0})) == {"label": BIRDS}
    assert classes(two_labels.with_columns(label=[0] * 4)) == {"scene": ("sea", "wood")}


@pytest.mark.parametrize(
    ("name", "value"), [("labels", 1), ("fine_label", 1), ("classes", np.int64([1, 0])), ("mask", SAMPLE["gt"])]
)
def test_the_class_names_are_those_of_the_main_label(tmp_path, name, value):
    assert classes(written(tmp_path / "a.h5", {"x": 0.5, name: value}, classes=BIRDS)) == {name: BIRDS}


def test_commands_take_and_show_roles(tmp_path):
    written(tmp_path / "a.rec")
    cli("convert", tmp_path / "a.rec", tmp_path / "b.h5", "--roles", "gt=mask,rects=xywh,joints=points:0-1")
    shown = json.loads(cli("info", tmp_path / "b.h5", "--json").out)["roles"]
    assert (shown["gt"], shown["rects"], shown["joints"]) == ("mask", "xywh", "points:0-1")


@pytest.mark.parametrize("given", [{"gt": "matte"}, {"absent": "mask"}, ["gt"]])
def test_bad_roles_are_refused(tmp_path, ds, given):
    with pytest.raises(anyrec.UsageError, match="role"):
        anyrec.open(tmp_path / "a.rec", roles=given)


@pytest.mark.parametrize(
    ("folder", "mode", "role"),
    [
        ("masks", "P", "mask"),
        ("train_labels", "L", "mask"),
        ("Annotations", "P", "mask"),
        ("SegmentationClass", "P", "mask"),
        ("trimaps", "L", "mask"),
        ("labels", "RGB", "image"),
        ("masked_face", "L", "image"),
    ],
)
def test_whole_names_give_pictures_their_roles(tmp_path, folder, mode, role):
    for name in ("images", folder):
        (tmp_path / name).mkdir()
        Image.new(mode, (8, 8)).save(tmp_path / name / "0.png")
    assert roles(anyrec.open(tmp_path, pattern="{field}/{key}.png")) == {"images": "image", folder: role}


@pytest.mark.parametrize("name", ["bbox", "keypoints", "landmarks", "attention_mask", "masks"])
def test_arrays_of_an_unknown_form_have_no_role(tmp_path, name):
    assert roles(written(tmp_path / "a.h5", {name: np.ones((2, 3, 4))})) == {name: None}


def test_a_label_of_two_axes_is_a_mask_whatever_its_size(tmp_path):
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        for side in (8, 9):
            writer.write({"label": np.ones((side, side), int)})
    assert roles(anyrec.open(tmp_path / "a.rec")) == {"label": "mask"}
