import pickle

import numpy as np
import pytest

import anyrec
from anyrec.dropin import recordio
from anyrec.dropin.segm import fetch_lmdb_reader, package_lmdb, read_lmdb_image
from tests.helpers import (
    DEEP,
    FIXTURES,
    assert_same,
    cases,
    cli,
    decoded,
    encoded,
    expected,
    palette_picture,
    pixels,
    read_lmdb,
    sha,
)

RECORDIO = FIXTURES / "recordio"


@pytest.mark.parametrize("name", ["plain", "magic", "scalar_label", "vector_label", "string_keys", "sparse_keys"])
def test_recordio_reads_and_writes_mxnets_bytes(tmp_path, name):
    (facts,), case = expected(RECORDIO / name)["files"], RECORDIO / name
    key_type = {"int": int, "str": str}[facts["key_type"]]
    records = list(iter(recordio.MXRecordIO(case / "data.rec", "r").read, None))
    assert list(map(sha, records)) == [record["sha256"] for record in facts["records"]]

    reader = pickle.loads(pickle.dumps(recordio.MXIndexedRecordIO(case / "data.idx", case / "data.rec", "r", key_type)))
    assert reader.keys == facts["keys"]
    for wanted in facts["records"]:
        if wanted["key"] is not None:
            assert (sha(reader.read_idx(wanted["key"])), reader.idx[wanted["key"]]) == (
                wanted["sha256"],
                wanted["offset"],
            )

    writer = recordio.MXIndexedRecordIO(tmp_path / "data.idx", tmp_path / "data.rec", "w", key_type)
    for key, record in zip(facts["keys"], records):
        writer.write_idx(key, recordio.pack(*recordio.unpack(record)) if facts["payload"] == "irheader" else record)
    del writer
    assert all((tmp_path / file).read_bytes() == (case / file).read_bytes() for file in ("data.rec", "data.idx"))


def test_recordio_without_mxnets_traps(tmp_path):
    reader = recordio.MXIndexedRecordIO(RECORDIO / "magic/data.idx", RECORDIO / "magic/data.rec", "r")
    last = reader.read_idx(np.int64(13))
    assert (reader.read(), reader.read_idx(13)) == (None, last)
    with pytest.raises(KeyError):
        reader.read_idx(99)
    (tmp_path / "cut.rec").write_bytes((RECORDIO / "magic/data.rec").read_bytes()[:8])  # between the parts of a record
    with pytest.raises(anyrec.DataError, match="cut short"):
        recordio.MXRecordIO(tmp_path / "cut.rec", "r").read()
    with pytest.raises(anyrec.DataError, match="rounded"):
        recordio.pack(recordio.IRHeader(0, 2**24 + 1, 0, 0), b"")


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pictures_are_bgr_outside_and_true_inside(channels):
    bgr = pixels(0, channels=channels)
    record = recordio.pack_img(recordio.IRHeader(0, [1, 2], 7, 0), bgr, img_fmt=".png")
    header, image = recordio.unpack_img(record)
    assert_same(image, bgr)
    assert (header.flag, header.label.tolist(), header.id) == (2, [1, 2], 7)
    assert_same(decoded(recordio.unpack(record)[1])[:, :, ::-1], recordio.unpack_img(record, 1)[1])
    lossy = recordio.unpack_img(recordio.pack_img(header, bgr), 1)[1]
    assert np.abs(lossy - recordio.unpack_img(record, 1)[1].astype(int)).mean() < 8


def test_read_lmdb_image():
    facts = expected(FIXTURES / "lmdb/segm_colour")["samples"][0]
    reader = pickle.loads(pickle.dumps(fetch_lmdb_reader(FIXTURES / "lmdb/segm_colour/data.lmdb")))
    assert sha(read_lmdb_image(reader, facts["key"])) == facts["image"]["sha256"]
    assert read_lmdb_image(reader, "größe.png") is None
    assert reader.get(b"__len__")


def test_package_lmdb_suits_the_original_reader_and_loses_nothing(tmp_path):
    import imagecodecs

    files = {
        "a.jpg": encoded(pixels(0), "JPEG"),
        "größe.png": encoded(palette_picture()),
        "d.png": imagecodecs.png_encode(DEEP),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths, database = [tmp_path / name for name in files], tmp_path / "db"
    package_lmdb(database, 1, paths, ["stale", *list(files)[1:]])
    package_lmdb(database, 1, paths, list(files))
    assert anyrec.open(database).keys == list(files)
    for key, data in files.items():
        assert_same(decoded(read_lmdb(database)[key.encode()])[:, :, ::-1], decoded(data))  # as cv2.imdecode gives it
        assert_same(read_lmdb_image(fetch_lmdb_reader(database), key), decoded(data))
    assert_same(anyrec.open(database)[2]["image"], DEEP)
    assert_same(anyrec.open(database, masks=["image"])[1]["image"], np.array(palette_picture()))
    with pytest.raises(anyrec.DataError, match="taken"):
        package_lmdb(database, 1, paths[:2], ["a", "a"])
    assert len(anyrec.open(database)) == 3


def test_package_lmdb_replaces_no_other_dataset(tmp_path, tree):
    cli("pack", tree, tmp_path / "a.lmdb")
    with pytest.raises(FileExistsError):
        package_lmdb(tmp_path / "a.lmdb", 1, [tree / "cat/0.jpg"], ["a"])
    assert_same(
        read_lmdb_image(fetch_lmdb_reader(tmp_path / "a.lmdb"), "cat/0.jpg"), decoded((tree / "cat/0.jpg").read_bytes())
    )


@pytest.mark.parametrize("case", cases("mat"))
def test_dloc(case):
    torch = pytest.importorskip("torch")
    from anyrec.dropin.dloc import LazyMultiHDF5Dataset, load_data

    facts = expected(case)
    paths = [case / name for name in facts["files"]]
    ds = LazyMultiHDF5Dataset(paths)
    wanted = [[about["sha256"] for about in sample.values()] for sample in facts["samples"]]
    assert [[sha(tensor.numpy()) for tensor in sample] for sample in ds] == wanted
    assert sha(ds[-1][0].numpy()) == wanted[-1][0]
    whole, batch = load_data(paths[0]), next(iter(torch.utils.data.DataLoader(ds, facts["counts"][0])))
    assert all(map(torch.equal, whole, (*batch[:2], batch[2][:, 0])))
