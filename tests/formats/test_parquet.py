import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyrec
from tests.containers import palette_mask
from tests.helpers import FIXTURES, assert_same, cli, encoded, flip_bit, picture_file, pixels
from tests.servers import http_server


def table(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_a_file_by_the_hubs_writer():
    ds = anyrec.open(FIXTURES / "containers/hub.parquet")
    assert ds.classes == ["cat", "dog"]
    for at, sample in enumerate(ds):
        wanted = {
            "image": pixels(at),
            "label": at % 2,
            "text": f"猫 {at}",
            "tokens": np.arange(at, dtype=np.int32),
            "grid": np.arange(6, dtype=np.float32).reshape(2, 3) + at,
            "objects": {"bbox": [[0.0, 1.0, 2.0, 3.0]] * at},
        }
        assert_same(sample, wanted)


@pytest.mark.parametrize("options", [{}, {"row_group_size": 7, "compression": "zstd"}, {"data_page_size": 64}])
def test_any_rows_of_any_groups(tmp_path, options):
    count = 100
    columns = {
        "id": np.arange(count, dtype=np.uint64) + 2**63,
        "name": pa.array([f"n{at % 3}" for at in range(count)]).dictionary_encode(),
        "pair": pa.array([[at, -at] for at in range(count)], pa.list_(pa.int16(), 2)),
        "maybe": [at if at % 4 else None for at in range(count)],
    }
    rows = np.random.default_rng(0).integers(count, size=60)
    batch = anyrec.open(table(tmp_path / "a.parquet", columns, **options)).read(rows)
    assert_same(batch["id"], columns["id"][rows])
    assert_same(batch["pair"], np.stack([rows, -rows], 1).astype(np.int16))
    assert batch["name"] == [f"n{at % 3}" for at in rows]
    assert list(batch["maybe"]) == [at if at % 4 else None for at in rows]


def test_only_the_wanted_columns_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    rng = np.random.default_rng(0)
    path = table(tmp_path / "a.parquet", {"blob": [rng.bytes(100_000) for _ in range(40)], "label": range(40)})
    with http_server(tmp_path) as server:
        assert anyrec.open(f"{server.url}/a.parquet", fields=["label"]).column("label").tolist() == list(range(40))
    assert sum(end - start for _, start, end in server.ranges) < path.stat().st_size / 5


def test_an_image_that_is_only_a_path_is_not_fetched(tmp_path):
    (tmp_path / "other.png").write_bytes(picture_file(1))
    images = [{"bytes": picture_file(0), "path": None}, {"bytes": None, "path": str(tmp_path / "other.png")}]
    ds = anyrec.open(table(tmp_path / "a.parquet", {"image": images}))
    assert_same(ds[0]["image"], pixels(0))
    with pytest.raises(anyrec.DataError, match="only a path"):
        ds[1]


def test_a_cut_or_changed_file_is_an_error(tmp_path):
    path = table(tmp_path / "a.parquet", {"text": ["first", "second"]}, compression=None, write_page_checksum=True)
    (tmp_path / "cut.parquet").write_bytes(path.read_bytes()[:-20])
    with pytest.raises(anyrec.DataError, match="cut.parquet"):
        anyrec.open(tmp_path / "cut.parquet")
    flip_bit(path, path.read_bytes().index(b"second"))
    with pytest.raises(anyrec.DataError, match="row group 0"):
        anyrec.open(path)[1]


def test_the_hubs_splits_are_not_joined(tmp_path):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        table(tmp_path / f"{name}.parquet", {"label": [1, 2]})
    with pytest.raises(anyrec.UsageError, match="train"):
        anyrec.open(tmp_path)
    assert len(anyrec.open(tmp_path / "train-*.parquet")) == 4
    (tmp_path / "train-00000-of-00002.parquet").unlink()
    with pytest.raises(anyrec.Error, match=r"\[0\] are missing"):
        anyrec.open(tmp_path / "train-*.parquet")


def test_ours_keeps_keys_and_classes_without_its_sidecar(tree, tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.formats.parquet.writer.GROUP_BYTES", 4000)
    cli("pack", tree, path := tmp_path / "a.parquet")
    assert pq.read_metadata(path).num_row_groups > 2
    (tmp_path / "a.parquet.anyrec").unlink()
    ds, wanted = anyrec.open(path), anyrec.open(tree)
    assert (list(ds.keys), ds.classes) == (list(wanted.keys), wanted.classes)
    assert_same(list(ds), list(wanted))


def with_classes(path, columns, **names):
    features = {name: {"_type": "ClassLabel", "names": list(classes)} for name, classes in names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path)
    return path


def test_class_names_stay_with_their_column(tmp_path):
    path = with_classes(tmp_path / "a.parquet", {"label": [0, 1], "source": [1, 0]}, source="xy")
    assert anyrec.open(path).classes is None
    assert anyrec.open(path, fields=["source"]).classes == ["x", "y"]
    anyrec.convert(path, tmp_path / "b.rec")
    copy = anyrec.open(tmp_path / "b.rec")
    assert (copy.classes, copy.schema["label"].classes, copy.schema["source"].classes) == (None, None, ("x", "y"))
    anyrec.convert(with_classes(path, {"id": [5, 6], "labels": [1, 0]}, labels="xy"), tmp_path / "b.parquet")
    features = json.loads(pq.read_schema(tmp_path / "b.parquet").metadata[b"huggingface"])["info"]["features"]
    assert features == {"labels": {"_type": "ClassLabel", "names": ["x", "y"]}}


def test_a_label_that_is_an_image_is_a_mask(tmp_path):
    ds = anyrec.open(table(tmp_path / "a.parquet", {"image": [picture_file(0)], "label": [palette_mask(3)]}))
    assert ds[0]["label"].tolist() == [[3]]
    with pytest.raises(anyrec.UsageError, match="group"):
        anyrec.Loader(ds, 1, ops={"image": anyrec.ops.RandomFlip()})


@pytest.mark.parametrize("rows", [20, 100])
def test_grey_images_at_the_start_come_like_the_others(tmp_path, rows):
    files = [encoded(pixels(0)[:, :, 0])] * 20 + [picture_file(1)] * 40
    assert anyrec.open(table(tmp_path / "a.parquet", {"image": files}, row_group_size=rows))[0]["image"].ndim == 3


def test_partition_folders_are_fields(tmp_path):
    columns = {"x": [1, 2, 3], "label": ["cat", "sea lion", "cat"], "month": [9, 9, 10]}
    pq.write_to_dataset(pa.table(columns), tmp_path / "set", partition_cols=["label", "month"])
    anyrec.convert(tmp_path / "set", tmp_path / "a.rec")
    for ds in map(anyrec.open, (tmp_path / "set", tmp_path / "a.rec")):
        assert sorted(ds, key=lambda sample: sample["x"]) == pa.table(columns).to_pylist()
