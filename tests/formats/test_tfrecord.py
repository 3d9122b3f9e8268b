import gzip
import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

import anyrec
from tests.containers import palette_mask, write_tfrecord
from tests.helpers import FIXTURES, assert_same, flip_bit, picture_file, pixels, write_rec

EXAMPLES = FIXTURES / "containers/examples.tfrecord"


def message(number, content):
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, low | 128, high]) + content


def feature(values):
    """The values are strings, floats or small numbers."""
    if not values:
        return b""
    if isinstance(values[0], bytes):
        return message(1, b"".join(message(1, value) for value in values))
    if isinstance(values[0], float):
        return message(2, message(1, np.array(values, "<f4").tobytes()))
    return message(3, message(1, bytes(values)))


def entries(named):
    return b"".join(message(1, message(1, name.encode()) + message(2, value)) for name, value in named.items())


def example(**features):
    return message(1, entries({name: feature(values) for name, values in features.items()}))


def feature_lists(**lists):
    stored = {name: b"".join(message(1, feature(step)) for step in steps) for name, steps in lists.items()}
    return message(2, entries(stored))


def test_a_file_by_the_tfrecord_writer_is_told_by_its_content(tmp_path):
    for at, sample in enumerate(anyrec.open(shutil.copy(EXAMPLES, tmp_path / "no_suffix"))):
        wanted = {
            "image/class/label": at - 1,
            "image/class/text": f"猫 {at}",
            "image/encoded": pixels(at),
            "image/object/bbox/xmin": np.full(at, 0.5, np.float32),
            "weight": np.float32(at / 4),
        }
        assert_same(sample, wanted)


@pytest.mark.parametrize("rare", [[1, 2], []])
def test_one_record_makes_a_feature_an_array_throughout(tmp_path, rare):
    records = [example(ids=rare if at == 501 else [at % 100]) for at in range(1000)]
    ds = anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", records))
    assert (ds[7]["ids"].tolist(), ds[501]["ids"].tolist()) == ([7], rare)
    assert ds.schema["ids"] == anyrec.Field("array", "int64")


def test_records_that_are_no_examples(tmp_path):
    ds = anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", map(picture_file, range(3))))
    assert_same(ds[2], {"image": pixels(2)})


def test_checksums_are_checked(tmp_path):
    path = shutil.copy(EXAMPLES, tmp_path / "a.tfrecord")
    flip_bit(path, path.stat().st_size - 30)
    ds = anyrec.open(path)
    assert ds[2]["image/class/label"] == 1
    with pytest.raises(anyrec.DataError, match="record 3.*checksum"):
        ds[3]


def test_a_cut_file_is_an_error_and_can_be_repaired(tmp_path):
    (path := tmp_path / "a.tfrecord").write_bytes(EXAMPLES.read_bytes()[:-3])
    with pytest.raises(anyrec.DataError, match="cut short"):
        anyrec.open(path)
    assert anyrec.repair(path, tmp_path / "b.rec").lost
    assert_same(list(anyrec.open(tmp_path / "b.rec")), list(anyrec.open(EXAMPLES))[:3])


def test_a_missing_shard_is_noticed(tmp_path):
    for at in range(3):
        shutil.copy(EXAMPLES, tmp_path / f"train-0000{at}-of-00003")
    assert len(anyrec.open(tmp_path)) == 12
    (tmp_path / "train-00001-of-00003").unlink()
    with pytest.raises(anyrec.Error, match=r"\[1\] are missing"):
        anyrec.open(tmp_path)


def test_deeplabs_segmentation_is_a_mask(tmp_path):
    files = {b"image/encoded": picture_file(0), b"image/segmentation/class/encoded": palette_mask(3)}
    entries = (message(1, message(1, name) + message(2, message(1, message(1, file)))) for name, file in files.items())
    write_tfrecord(path := tmp_path / "a.tfrecord", [message(1, b"".join(entries))])
    assert anyrec.open(path)[0]["image/segmentation/class/encoded"].tolist() == [[3]]
    with pytest.raises(anyrec.UsageError, match="group"):
        anyrec.Loader(anyrec.open(path), 1, ops={"image/encoded": anyrec.ops.RandomFlip()})


def test_a_feature_that_one_record_has_is_optional(tmp_path):
    records = [example(id=[1])] * 500
    records[251] = example(id=[1], scan=[picture_file(1)])
    ds = anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", records))
    assert (ds.schema["scan"], ds.schema["id"].optional) == (
        anyrec.Field("picture", optional=True, role="image"),
        False,
    )
    assert_same([ds[0], ds[251]], [{"id": 1}, {"id": 1, "scan": pixels(1)}])


def test_strings_are_text_only_if_all_are(tmp_path):
    records = [example(name=[b"\xff" if at == 251 else b"ab"], note=[b"ab"]) for at in range(500)]
    assert anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", records))[0] == {"name": b"ab", "note": "ab"}


def test_a_feature_of_two_types_is_refused_unless_it_is_left_out(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [example(id=[1], x=[2]), example(id=[1], x=[0.5])])
    with pytest.raises(anyrec.FormatError, match=r"a\.tfrecord.*'x' has no one type"):
        anyrec.open(path)
    assert anyrec.open(path, fields=["id"])[1] == {"id": 1}


def test_a_compressed_file_with_empty_features_converts_whole(tmp_path):
    plain = write_tfrecord(tmp_path / "plain", [example(area=[] if at == 7 else [8.0]) for at in range(400)])
    (path := tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(plain.read_bytes()))
    anyrec.convert(path, tmp_path / "a.tar")
    assert_same(list(anyrec.open(tmp_path / "a.tar")), list(anyrec.open(plain)))


def test_a_sequence_example(tmp_path):
    frames = [[picture_file(0)], [picture_file(1)]]
    full = feature_lists(ids=[[1], [2]], pairs=[[0.5, 1.5]], ragged=[[1], [2, 3]], frames=frames)
    empty = feature_lists(ids=[], pairs=[], ragged=[], frames=[])
    ds = anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", [example(label=[3]) + lists for lists in (full, empty)]))
    wanted = {
        "frames": [pixels(0), pixels(1)],
        "ids": np.array([1, 2]),
        "label": 3,
        "pairs": np.array([[0.5, 1.5]], "f4"),
        "ragged": [np.array([1]), np.array([2, 3])],
    }
    assert_same(ds[0], wanted)
    assert (ds[1]["pairs"].shape, ds[1]["ids"].shape, ds[1]["frames"]) == ((0, 2), (0,), [])


def test_other_messages_are_no_examples(tmp_path):
    record = message(1, entries({"a": message(4, b"x")}))
    assert anyrec.open(write_tfrecord(tmp_path / "a.tfrecord", [record])).dialect != "example"


def test_files_without_messages_do_not_load_protobuf(tmp_path):
    files = [write_tfrecord(tmp_path / "a.tfrecord", [b'"Quoted" text', b"\nA line"])]
    files.append(write_rec(tmp_path / "a.rec", [bytes(24) + picture_file(0)]))
    code = "import sys, anyrec; [anyrec.open(f)[0] for f in sys.argv[1:]]; assert 'google.protobuf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *files], check=True)


def newly_spelled(kind, content):
    content = dict(content)
    if "shape" in content:
        content["shape"] = {"dimensions": [str(side or -1) for side in content["shape"]]}
    if kind == "FeaturesDict":
        content = {"features": content}
    if kind == "Sequence":
        content["length"] = "-1"
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", kind[0].lower() + kind[1:]: content}


def spelled_of_old(kind, content):
    return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}


@pytest.mark.parametrize("spelled", [newly_spelled, spelled_of_old])
def test_what_tfds_declares(tmp_path, spelled):
    def tensor(dtype, *shape, encoding="none"):
        return spelled("Tensor", {"shape": shape, "dtype": dtype, "encoding": encoding})

    grid = np.arange(6, dtype="i2").reshape(2, 3)
    objects = spelled("FeaturesDict", {"bbox": tensor("float32", 4), "kind": spelled("ClassLabel", {})})
    image = spelled("Image", {"shape": [None, None, 3], "dtype": "uint8"})
    features = {
        "label": spelled("ClassLabel", {}),
        "objects": spelled("Sequence", {"feature": objects, "length": None}),
        "views": spelled("Sequence", {"feature": image, "length": None}),
        "flags": tensor("bool", 1, 2),
        "packed": tensor("int16", 2, 3, encoding="bytes"),
        "varying": tensor("int16", None, None, encoding="zlib"),
    }
    (tmp_path / "features.json").write_text(json.dumps(spelled("FeaturesDict", features)))
    (tmp_path / "label.labels.txt").write_text("cat\ndog\n")
    (tmp_path / "objects-kind.labels.txt").write_text("ear\ntail\n")
    stored = {
        "label": [1],
        "objects/bbox": [0.5] * 4,
        "objects/kind": [1],
        "views": [picture_file(0)],
        "flags": [1, 0],
        "packed": [grid.tobytes()],
        "varying/value": [zlib.compress(grid.tobytes())],
        "varying/shape": [3, 2],
    }
    write_tfrecord(tmp_path / "toy-train.tfrecord-00000-of-00001", [example(**stored)] * 2)
    wanted = {
        "flags": np.array([[True, False]]),
        "label": 1,
        "objects/bbox": np.full((1, 4), 0.5, "f4"),
        "objects/kind": np.array([1]),
        "packed": grid,
        "varying": grid.reshape(3, 2),
        "views": [pixels(0)],
    }
    anyrec.convert(tmp_path, copy := tmp_path / "copy/a.rec")
    path = tmp_path / "toy-train*"
    for ds in (anyrec.open(path), anyrec.open(path, cache=True), anyrec.open(copy)):
        assert_same(ds[1], wanted)
        assert (ds.classes, ds.schema["objects/kind"].classes) == (["cat", "dog"], ("ear", "tail"))
    features["packed"] = tensor("int16", 3, 2, encoding="bytes")
    (tmp_path / "features.json").write_text(json.dumps(spelled("FeaturesDict", features), indent=1))
    assert anyrec.open(path, cache=True)[0]["packed"].shape == (3, 2)
    features["label"] = tensor("float32")
    (tmp_path / "features.json").write_text(json.dumps(spelled("FeaturesDict", features)))
    with pytest.raises(anyrec.FormatError, match="'label' has no one type"):
        anyrec.open(path)


@pytest.mark.parametrize("cache", [False, True])
def test_all_shards_read_a_feature_alike(tmp_path, cache):
    first = write_tfrecord(tmp_path / "a-00000-of-00002", [example(ids=[1], area=[], name=[b"ab"])])
    last = write_tfrecord(tmp_path / "a-00001-of-00002", [example(ids=[1, 2], area=[0.5], name=[b"\xff"])])
    assert anyrec.open(first, cache=cache)[0]["ids"] == 1
    for source in (tmp_path / "a-*", [first, last]):
        assert_same(
            anyrec.open(source, cache=cache)[0], {"area": np.zeros(0, "f4"), "ids": np.array([1]), "name": b"ab"}
        )
