"""What is unusual in a Parquet file: types, encryption, sizes, and a missing sidecar."""

import base64
import json
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyrec
from tests.containers import palette_mask
from tests.formats.test_parquet import table
from tests.helpers import assert_same, picture_file
from tests.test_pinned import WRITTEN

TEXTS = ["a", None, "c" * 30, ""]


def with_features(path, columns, features, **options):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path, **options)
    return path


def features_in(path):
    return json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"]


def encrypted(path, **configuration):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(),
        encryption.EncryptionConfiguration(footer_key="f", column_keys={"c": ["secret"]}, **configuration),
    )
    return table(path, {"plain": [1, 2], "secret": [3, 4]}, encryption_properties=properties)


def test_an_encrypted_column_is_an_error_and_the_others_are_read(tmp_path):
    path = encrypted(tmp_path / "a.parquet", plaintext_footer=True)
    with pytest.raises(anyrec.DataError, match="encrypted.*fields="):
        anyrec.open(path)[0]
    assert list(anyrec.open(path, fields=["plain"])) == [{"plain": 1}, {"plain": 2}]


def test_an_encrypted_footer_is_named(tmp_path):
    with pytest.raises(anyrec.DataError, match="is encrypted"):
        anyrec.open(encrypted(tmp_path / "a.parquet"))


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="older releases write no views")
def test_view_types_come_like_the_plain_ones(tmp_path):
    def columns(text, binary):
        return {
            "text": pa.array(TEXTS, text),
            "list": pa.array([TEXTS, None, [], ["x"]], pa.list_(text)),
            "struct": pa.array([{"a": value} for value in TEXTS], pa.struct({"a": text})),
            "image": pa.array(list(map(picture_file, range(4))), binary),
        }

    views = anyrec.open(table(tmp_path / "a.parquet", columns(pa.string_view(), pa.binary_view())))
    plain = anyrec.open(table(tmp_path / "b.parquet", columns(pa.string(), pa.binary())))
    assert views.schema == plain.schema
    assert_same(views.read([3, 1, 1, 0]), plain.read([3, 1, 1, 0]))


def test_a_footer_may_leave_its_total_at_zero_but_not_state_another(tmp_path):
    path = table(tmp_path / "a.parquet", {"a": range(6)})
    sound = path.read_bytes()
    path.write_bytes(sound.replace(b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c", 1))
    assert pq.read_metadata(path).num_rows == 0
    assert anyrec.open(path).column("a").tolist() == list(range(6))
    (tmp_path / "b.parquet").write_bytes(sound.replace(b"\x16\x0c\x19\x1c", b"\x16\x0e\x19\x1c", 1))
    with pytest.raises(anyrec.DataError, match="do not add up"):
        anyrec.open(tmp_path / "b.parquet")


def test_empty_row_groups_are_passed_over(tmp_path):
    rows = pa.table({"text": TEXTS})
    with pq.ParquetWriter(tmp_path / "a.parquet", rows.schema) as writer:
        for part in (rows[:0], rows, rows[:0], rows, rows[:0]):
            writer.write_table(part)
    (batch,) = anyrec.Loader(anyrec.open(tmp_path / "a.parquet"), 8, shuffle=False)
    assert batch["text"] == TEXTS * 2


def test_a_value_that_python_lacks_is_no_damage(tmp_path):
    ds = anyrec.open(table(tmp_path / "a.parquet", {"when": pa.array([2**62], pa.timestamp("us"))}))
    with pytest.raises(anyrec.DataError, match="'when' has a value that Python cannot hold"):
        ds[0]


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_limit_counts_each_repeat_of_a_string(tmp_path, is_nested):
    column = repeated("x" * (1 << 19), 20_000)
    if is_nested:
        column = pa.ListArray.from_arrays([0, 20_000], column)
    ds = anyrec.open(table(tmp_path / "a.parquet", {"text": column}, store_schema=False))
    with pytest.raises(anyrec.DataError, match="past the limit of 8 GiB"):
        ds[0]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.zeros(200_000), {}),
        (["x" * 1000] * 2000, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_the_limit_counts_runs_and_shared_prefixes(tmp_path, monkeypatch, values, options):
    monkeypatch.setattr("anyrec.formats.parquet.reader.MAX_GROUP_BYTES", 1 << 20)
    path = table(tmp_path / "a.parquet", {"x": values}, **options)
    assert pq.read_metadata(path).row_group(0).total_byte_size < 100_000
    with pytest.raises(anyrec.DataError, match="past the limit"):
        anyrec.open(path)[0]


def test_one_long_string_among_many_is_within_the_limit(tmp_path):
    ds = anyrec.open(table(tmp_path / "a.parquet", {"text": ["x" * (1 << 19)] + ["y"] * 20_000}))
    assert ds[7] == {"text": "y"}


def test_a_group_that_outgrows_an_array_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.formats.parquet.reader.BATCH_BYTES", 100)
    ds = anyrec.open(table(tmp_path / "a.parquet", {"x": range(100)}, row_group_size=60))
    rows = np.random.default_rng(0).integers(100, size=80)
    assert_same(ds.read(rows)["x"], rows)


@pytest.mark.parametrize("between", [None, "a.rec", "a.tar"])
def test_sounds_and_videos_stay_what_they_are(tmp_path, between):
    columns = {
        "audio": [{"bytes": b"RIFF" + bytes([at]), "path": f"{at}.wav"} for at in range(2)],
        "video": [{"bytes": picture_file(at), "path": None} for at in range(2)],
    }
    features = {"audio": {"sampling_rate": 16000, "_type": "Audio"}, "video": {"_type": "Video"}}
    source = with_features(tmp_path / "in.parquet", columns, features)
    if between:
        anyrec.convert(source, source := tmp_path / between)
    anyrec.convert(anyrec.open(source).select([0, 1]), out := tmp_path / "out.parquet")
    assert features_in(out) == features
    assert pq.read_table(out, columns=list(columns)).to_pydict() == columns
    assert pq.read_schema(out).field("video").type == pa.struct({"bytes": pa.binary(), "path": pa.string()})


def test_a_struct_of_other_files_is_not_marked_as_an_image(tmp_path):
    anyrec.convert(table(tmp_path / "a.parquet", {"x": [{"bytes": b"text", "path": "a"}]}), tmp_path / "b.parquet")
    assert features_in(tmp_path / "b.parquet") == {}


@pytest.mark.parametrize("name", ["upright", "as_stored"])
def test_ours_keeps_masks_and_orientation_without_its_sidecar(tmp_path, name):
    wanted = anyrec.open(WRITTEN / f"{name}.parquet")
    anyrec.convert(wanted, tmp_path / "a.parquet")
    (tmp_path / "a.parquet.anyrec").unlink()
    ds = anyrec.open(tmp_path / "a.parquet")
    assert ds.schema["regions"].mask
    assert_same(list(ds), list(wanted))


@pytest.mark.parametrize(("name", "exif"), [("upright", True), ("as_stored", False)])
def test_a_file_of_0_2_without_its_sidecar_asks_for_what_it_lost(tmp_path, name, exif):
    path = shutil.copy(WRITTEN / f"{name}.parquet", tmp_path)
    with pytest.raises(anyrec.DataError, match=r"masks=\['regions'\]"):
        anyrec.open(path)
    with pytest.raises(anyrec.DataError, match="exif=False"):
        list(anyrec.Loader(anyrec.open(path, masks=["regions"]), 1, on_error="skip"))
    assert_same(list(anyrec.open(path, masks=["regions"], exif=exif)), list(anyrec.open(WRITTEN / f"{name}.parquet")))
    assert not anyrec.open(path, dialect="columns").schema["regions"].mask


def test_the_hubs_own_images_are_not_taken_for_those_of_0_2(tmp_path):
    columns = {"regions": [{"bytes": palette_mask(3), "path": "a.png"}]}
    path = with_features(tmp_path / "a.parquet", columns, {"regions": {"_type": "Image"}}, use_dictionary=False)
    assert anyrec.open(path)[0]["regions"].ndim == 3


@pytest.mark.parametrize("op", [anyrec.ops.Resize((8, 8)), anyrec.ops.Normalize(0, 1), anyrec.ops.Apply(np.flipud)])
def test_a_null_picture_under_ops_is_named(tmp_path, op):
    ds = anyrec.open(table(tmp_path / "a.parquet", {"jpg": [picture_file(0), None]}))
    with pytest.raises(anyrec.DataError, match="row 1: 'jpg' is null"):
        list(anyrec.Loader(ds, 2, ops={"jpg": op}))


@pytest.mark.parametrize("workers", [0, 2])
def test_null_pictures_can_be_skipped(tmp_path, workers):
    files = [None, picture_file(1), picture_file(2), None] * 2
    ds = anyrec.open(table(tmp_path / "a.parquet", {"jpg": files}))
    ops = {"jpg": anyrec.ops.Resize((8, 8))}
    (batch,) = anyrec.Loader(ds, 8, ops=ops, on_error="skip", with_index=True, workers=workers)
    assert batch["jpg"].shape == (8, 8, 8, 3)
    assert set(batch["index"].tolist()) == {1, 2, 5, 6}


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("value", ["x" * 40_000, np.zeros(5000)], ids=["strings", "numbers"])
def test_windows_count_decoded_bytes(tmp_path, shuffle, value):
    ds = anyrec.open(table(tmp_path / "a.parquet", {"x": [value] * 400}, row_group_size=100))
    loader = anyrec.Loader(ds, 4, shuffle=shuffle, window_bytes=1 << 20, workers=0, threads=1)
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in loader) == 400
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # of 16 MB in all
    finally:
        tracemalloc.stop()


def test_the_order_of_blocks_rests_on_encoded_bytes(tmp_path):
    path = table(tmp_path / "a.parquet", {"x": ["x" * 10_000] * 400}, row_group_size=100)
    encoded = pq.read_metadata(path).row_group(0).total_byte_size // 100 + 64
    loader = anyrec.Loader(anyrec.open([path, path]), 4, shuffle="blocks", window_bytes=3 * 200 * encoded)
    assert "in windows of 200," in str(loader.state_dict())
