"""The layers around a value, in every container."""

import base64
import gzip
import io
import json
import pickle
import zipfile
import zlib

import h5py
import imagecodecs
import lz4.frame
import msgpack
import numpy as np
import pytest

import anyrec
from tests.helpers import encoded, write_rec
from tests.layout_files import assert_holds, db, h5, picture, png, ramp


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


WRAPPERS = {
    "bare": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "lz4": lz4.frame.compress,
    "zstd": imagecodecs.zstd_encode,
    "base64": base64.b64encode,
    "url-safe zlib": lambda data: base64.urlsafe_b64encode(zlib.compress(data)).rstrip(b"="),
}
CONTENTS = {
    "image": (png, lambda n: {"image": picture(n)}),
    "json": (lambda n: json.dumps({"text": "MK" * n}).encode(), lambda n: {"text": "MK" * n}),
    "npy": (
        lambda n: saved(np.save, np.asfortranarray(ramp(n, 3, 4, dtype=">f4"))),
        lambda n: {"value": ramp(n, 3, 4)},
    ),
    "npz": (lambda n: saved(np.savez_compressed, x=ramp(n, 3)), lambda n: {"x": ramp(n, 3)}),
    "npy of a dict": (lambda n: saved(np.save, {"x": n}), lambda n: {"x": n}),
    "msgpack": (lambda n: msgpack.packb({"number": n + 1000}), lambda n: {"number": n + 1000}),
    "pickle": (lambda n: pickle.dumps({"number": n}, 0), lambda n: {"number": n}),
}


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_content_is_read_through_every_wrapper(content, wrapper, tmp_path):
    encode, wanted = CONTENTS[content]
    records = [WRAPPERS[wrapper](encode(n)) for n in range(12)]
    for path in (db(tmp_path / "db", dict(enumerate(records))), write_rec(tmp_path / "a.rec", records)):
        assert_holds(anyrec.open(path)[10], wanted(10))


@pytest.mark.parametrize("wrapper", ["gzip", "zlib", "lz4", "zstd"])
@pytest.mark.parametrize("fault", ["cut", "bomb"])
def test_a_bad_value_fails_alone(wrapper, fault, tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.codecs.values.MAX_INFLATED", 1 << 20)
    wrap = WRAPPERS[wrapper]
    bad = {"cut": wrap(b'{"x": 1}')[:-3], "bomb": wrap(b" " * (2 << 20))}[fault]
    ds = anyrec.open(db(tmp_path / "db", {n: wrap(b'{"x": %d}' % n) for n in range(9)} | {4: bad}))
    assert ds[5] == {"x": 5}
    with pytest.raises(anyrec.DataError, match={"cut": "key '4'.*cut short", "bomb": "past the limit"}[fault]):
        ds[4]


def test_the_limits_hold_inside_other_layers(tmp_path):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", bytes(1 << 20))
    values = {
        "nested": gzip.compress(b"[" * 150 + b"]" * 150),
        "neither numpy nor torch": gzip.compress(stream.getvalue()),
    }
    good = gzip.compress(b"[1]"), gzip.compress(saved(np.savez, x=1))
    for at, (message, value) in enumerate(values.items()):
        with pytest.raises(anyrec.DataError, match=message):
            anyrec.open(db(tmp_path / f"db{at}", {0: good[at], 1: good[at], 2: value}))[2]


def test_an_array_of_objects_runs_no_code(tmp_path):
    with pytest.raises(anyrec.RefusedError, match="print"):
        anyrec.open(db(tmp_path / "db", {0: saved(np.save, np.array([print], object))}))[0]


def test_one_value_that_looks_encoded_stays_as_the_others_are(tmp_path):
    lookalike = gzip.compress(b"{}")
    assert anyrec.open(db(tmp_path / "db", {n: b"\xff\0%d" % n for n in range(9)} | {4: lookalike}))[4] == {
        "data": lookalike
    }


def test_labels_that_look_like_numbers_now_and_then_are_text(tmp_path):
    records = {f"{n}/word": word for n, word in enumerate([b"12", b"7", b"007", b"9", b"31"])}
    ds = anyrec.open(db(tmp_path / "db", records | {f"{n}/image": png(n) for n in range(5)}))
    assert ds.column("word") == ["12", "7", "007", "9", "31"]


@pytest.mark.parametrize(
    "hold", [lambda file: base64.b64encode(file).decode(), lambda file: np.frombuffer(file, "u1")[:, None]]
)
def test_images_inside_records_are_decoded(hold, tmp_path):
    ds = anyrec.open(db(tmp_path / "db", {n: pickle.dumps({"photo": hold(png(n))}) for n in range(4)}))
    assert_holds(ds[2], {"photo": picture(2)})


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("dtype", ["u1", "V", "S"])
def test_images_in_padded_rows(kind, dtype, tmp_path):
    files = [encoded(np.full((16, 8 + 8 * n, 3), 20 * n, "u1"), kind) for n in range(5)]
    size = max(map(len, files)) + 9
    rows = np.frombuffer(
        b"".join(file.ljust(size, b"\0") for file in files), dtype if dtype == "u1" else f"{dtype}{size}"
    )
    path = h5(tmp_path / "a.h5", {"camera": rows.reshape(5, -1) if dtype == "u1" else rows})
    assert_holds(anyrec.open(path)[2], {"camera": np.full((16, 24, 3), 40)})
    assert anyrec.open(path, mode="encoded")[2]["camera"] == files[2]


def test_serialised_values_in_hdf5_are_read_and_text_stays_text(tmp_path):
    blobs = np.fromiter((np.frombuffer(pickle.dumps({"n": n}), "u1") for n in range(3)), h5py.vlen_dtype("u1"))
    path = h5(tmp_path / "a.h5", {"blob": blobs, "note": np.array(['{"n": 1}'] * 3, h5py.string_dtype())})
    assert anyrec.open(path)[2] == {"blob": {"n": 2}, "note": '{"n": 1}'}


def field(number, value):
    if isinstance(value, bytes):
        return bytes([number << 3 | 2, len(value) & 127 | 128, len(value) >> 7]) + value
    if isinstance(value, float):
        return bytes([number << 3 | 5]) + np.float32(value).tobytes()
    return bytes([number << 3, value])


def annotated(n):
    box = field(2, field(2, field(1, 0.25) + field(3, 0.5) + field(4, 0.75) + field(6, 1)))
    return field(1, field(4, png(n)) + field(7, 1)) + field(3, field(1, 7) + box) * (n % 3)


def test_annotated_datums(tmp_path):
    ds = anyrec.open(db(tmp_path / "db", {f"{n:08}": annotated(n) for n in range(6)}))
    assert_holds(ds[1], {"image": picture(1), "boxes": [[0.25, 0, 0.5, 0.75]], "classes": [7], "difficult": [True]})
    assert ds[3]["boxes"].shape == (0, 4)
