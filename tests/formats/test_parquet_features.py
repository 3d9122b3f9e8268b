import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import anyrec
from tests.containers import palette_mask
from tests.helpers import assert_same, picture_file, pixels

IMAGE = {"_type": "Image"}
SPELLINGS = [
    lambda feature: {"_type": "List", "feature": feature},
    lambda feature: {"_type": "Sequence", "feature": feature},
    lambda feature: [feature],
]


def hub_file(path, columns, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path)
    return path


def stored(file):
    return {"bytes": file, "path": None}


def labels(names):
    return {"_type": "ClassLabel", "names": list(names)}


@pytest.mark.parametrize("listed", SPELLINGS)
def test_a_list_of_images(tmp_path, listed):
    column = [[stored(picture_file(0)), None, stored(picture_file(1))], [], None]
    path = hub_file(tmp_path / "a.parquet", {"pages": column}, pages=listed(IMAGE))
    wanted = [[pixels(0), None, pixels(1)], [], None]
    for ds in (anyrec.open(path), anyrec.open(path, cache=True)):
        assert_same([sample["pages"] for sample in ds], wanted)
        assert_same(next(iter(anyrec.Loader(ds, 3, shuffle=False)))["pages"], wanted)
    assert anyrec.open(path, mode="L")[0]["pages"][0].ndim == 2
    assert anyrec.open(path, mode="encoded")[0]["pages"][0] == picture_file(0)


@pytest.mark.parametrize("suffix", ["rec", "lmdb", "tar", "parquet", "h5"])
def test_a_copy_keeps_the_files_the_modes_and_the_names(tmp_path, suffix):
    columns = {
        "image": [stored(picture_file(0))],
        "objects": [{"category": [1], "crop": [stored(picture_file(1))], "mask": [stored(palette_mask(3))]}],
    }
    objects = {"_type": "Sequence", "feature": {"category": labels("xy"), "crop": IMAGE, "mask": IMAGE}}
    path = hub_file(tmp_path / "a.parquet", columns, image=IMAGE | {"mode": "L"}, objects=objects)
    anyrec.convert(path, copy := tmp_path / f"b.{suffix}")
    for ds in map(anyrec.open, (path, copy)):
        assert ds[0]["image"].ndim == 2
        assert_same(ds[0]["objects"]["crop"], [pixels(1)])
        assert ds[0]["objects"]["mask"][0].tolist() == [[3]]
        assert ds.schema["objects"].member_classes == {"category": ("x", "y")}
    assert anyrec.open(copy, mode="encoded")[0]["objects"]["crop"] == [picture_file(1)]
    assert anyrec.open(copy, mode="RGB")[0]["image"].ndim == 3


def test_a_nested_image_that_is_only_a_path_is_an_error(tmp_path):
    path = hub_file(tmp_path / "a.parquet", {"pages": [[{"bytes": None, "path": "a.png"}]]}, pages=[IMAGE])
    with pytest.raises(anyrec.DataError, match="row 0.*only a path"):
        anyrec.open(path)[0]


def test_class_names_follow_their_field_and_no_other_values(tmp_path):
    columns = {"fine": [0, 1], "tags": [[0], [0, 1]]}
    ds = anyrec.open(hub_file(tmp_path / "a.parquet", columns, fine=labels("ab"), tags=[labels("xy")]))
    joined = anyrec.zip(left=anyrec.concat([ds[:1], ds[1:]]), right=ds)
    anyrec.convert(joined.with_columns(right_fine=[5, 6]), tmp_path / "b.rec")
    named = {name: field.classes for name, field in anyrec.open(tmp_path / "b.rec").schema.items()}
    assert named == {"left_fine": ("a", "b"), "left_tags": ("x", "y"), "right_fine": None, "right_tags": ("x", "y")}


def test_what_datasets_writes_and_reads(tmp_path):
    datasets = pytest.importorskip("datasets")
    image = Image.fromarray(pixels(0))
    features = datasets.Features(
        grey=datasets.Image(mode="L"),
        pages=datasets.Sequence(datasets.Image()),
        objects=datasets.Sequence({"category": datasets.ClassLabel(names=["x", "y"]), "crop": datasets.Image()}),
        scene=datasets.ClassLabel(names=["in", "out"]),
    )
    columns = {"grey": [image], "pages": [[image]], "objects": [{"category": [1], "crop": [image]}], "scene": [1]}
    datasets.Dataset.from_dict(columns, features).to_parquet(path := tmp_path / "a.parquet")
    ds = anyrec.open(path)
    wanted = {"pages": [pixels(0)], "objects": {"category": [1], "crop": [pixels(0)]}, "scene": 1}
    assert_same(ds[0], {"grey": np.array(image.convert("L"))} | wanted)
    assert (ds.classes, ds.schema["objects"].member_classes) == (["in", "out"], {"category": ("x", "y")})
    anyrec.convert(path, tmp_path / "b.parquet")
    assert datasets.Features.from_arrow_schema(pq.read_schema(tmp_path / "b.parquet")) == features


@pytest.mark.parametrize("axes", [None, [2, 0, 1]])
def test_a_tensor_column(tmp_path, axes):
    values = np.arange(48, dtype="f4").reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=axes)
    column = pa.ExtensionArray.from_storage(kind, pa.array(values.reshape(2, -1).tolist(), kind.storage_type))
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")
    ds = anyrec.open(tmp_path / "a.parquet")
    wanted = np.stack([value.transpose(axes or [0, 1, 2]) for value in values])
    assert ds.schema["x"].shape == wanted.shape[1:]
    assert_same(ds[1]["x"], wanted[1])
    assert_same(ds.read([0, 1])["x"], wanted)


def test_a_join_keeps_only_class_names_that_fit_all_parts(tmp_path):
    def opened(names):
        return anyrec.open(hub_file(tmp_path / f"a{names}.parquet", {"o": [{"kind": 0}]}, o={"kind": labels(names)}))

    assert anyrec.concat([opened("xy"), opened("")]).schema["o"].member_classes is None
    with pytest.raises(anyrec.DataError, match="classes differently: 'o'"):
        anyrec.concat([opened("xy"), opened("yx")])
