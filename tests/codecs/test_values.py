"""Serialised values: what they give, and what they may not do."""

import collections
import gzip
import io
import os
import pickle
import runpy
import struct
import zlib

import msgpack
import numpy as np
import pytest

import anyrec
from anyrec.dropin.pyarrow import deserialize
from tests.helpers import FIXTURES, assert_same, encoded, pixels, python, write_lmdb, write_rec

torch = pytest.importorskip("torch")

ARRAYS = {
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "empty": np.zeros((0, 3), "f2"),
    "text": np.array(["ab", "é"]),
    "objects": np.array([1, "a", None], object),
    "records": np.zeros(2, [("a", "i4"), ("b", "f4", (2,))]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "scalar": np.float32(1.5),
    "plain": [b"", b"\xff", bytearray(b"a"), {1}, frozenset([2]), 1j, range(3), slice(1, 2), (1, (2,))],
}


class Marker:
    def __init__(self, array=None):
        self.array = array


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def opened(tmp_path_factory):
    """A dataset of the record between two harmless ones."""

    def opened(record, **options):
        fine = pickle.dumps({"x": 1})
        path = write_lmdb(tmp_path_factory.mktemp("db"), {b"0": fine, b"1": record, b"2": fine})
        return anyrec.open(path, **options)

    return opened


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("arrow/*.bin")), ids=lambda path: path.stem)
def test_every_layout_of_pyarrow_serialize(path):
    wanted = runpy.run_path(str(FIXTURES / "arrow" / "write.py"))["VALUE"]
    wanted["containers"] = (*wanted["containers"][:-1], {"a": 1})
    found = deserialize(memoryview(path.read_bytes()))
    assert_same(found, wanted)
    assert found["arrays"][0].flags.writeable


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_and_builtins(opened, protocol):
    assert_same(opened(pickle.dumps(ARRAYS, protocol))[1], ARRAYS)
    counts = collections.defaultdict(list, a=collections.OrderedDict(b=np.arange(2, dtype=">i4")))
    assert_same(opened(gzip.compress(pickle.dumps(counts, protocol)))[1], {"a": {"b": np.arange(2, dtype="i4")}})


def test_tensors_come_as_arrays_without_torch(tmp_path):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = [
        grid[1:, ::2].T,
        grid[0, 1],
        grid[:0],
        grid > 3,
        torch.nn.Parameter(grid),
        grid.bfloat16(),
        grid[0].expand(2, 4),
    ]
    path = write_lmdb(tmp_path / "a.lmdb", {b"0": pickle.dumps({"x": tensors})})
    wanted = [(t.float() if t.dtype == torch.bfloat16 else t).detach().numpy() for t in tensors]
    assert_same(anyrec.open(path)[0]["x"], wanted)
    assert python("import anyrec, sys; anyrec.open(sys.argv[1])[0]; print('torch' in sys.modules)", path) == "False\n"


def hiding_places(inner):
    arrow = (FIXTURES / "arrow" / "pickled.arrow").read_bytes()
    yield inner
    yield gzip.compress(inner)
    yield pickle.dumps({"x": Calls(torch.storage._load_from_bytes, inner)})
    yield msgpack.packb({"x": {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": inner}})
    yield arrow.replace(b"." * 300, inner.ljust(300, b"."))


def test_code_is_refused_by_name_wherever_it_hides(opened, tmp_path):
    for record in hiding_places(pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran")))):
        ds = opened(record)
        with pytest.raises(anyrec.RefusedError, match=r"key '1'.*allow=\['posix.mkdir'\]"):
            ds[1]
        assert ds[0] == ds[2] == {"x": 1}
    assert not (tmp_path / "ran").exists()


def test_allowed_classes_get_real_arrays(opened):
    ds = opened(pickle.dumps({"x": Marker(np.arange(3))}), allow=[f"{__name__}.Marker"])
    assert_same(pickle.loads(pickle.dumps(ds))[1]["x"].array, np.arange(3))


def nested(depth):
    return b"\x80\x04" + b"]" * depth + b"a" * (depth - 1) + b"."


def doubling(wrap):
    value = (1,)
    for _ in range(60):
        value = (value, value)
    stream = io.BytesIO()
    pickle.dump(value, stream, 2)
    return stream.getvalue()[:-1] + wrap + b"."


@pytest.mark.slow
@pytest.mark.parametrize(
    "record",
    [
        nested(100_000),
        b"\x80\x04}" + b"N" + b"\x85" * 200_000 + b"Ns.",
        doubling(b""),
        doubling(b"q\xff0(h\xff\x91"),
        b"\x80\x04]\x94h\x00a.",
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".",
        pickle.dumps(Calls(bytearray, 1 << 40)),
        pickle.dumps(Calls(set, range(1 << 40))),
        pickle.dumps(Calls(np.ndarray, (4,), "O", b"A" * 32)),
        b"\x80\x02cnumpy\ndtype\nN}X\x01\x00\x00\x00aK\x01s\x86b.",
        pickle.dumps(torch.zeros(1).expand(1 << 40)),
        gzip.compress(bytes(1 << 20)) [:10] + zlib.compress(bytes(300 << 20), 1)[2:],
        b"\x91" * 100_000 + b"\x00",
    ],
    ids=["deep", "deep key", "doubling", "doubling key", "cycle", "claimed size", "bytearray", "range", "pointers",
         "altered global", "expanded tensor", "gzip", "deep msgpack"],
)  # fmt: skip
@pytest.mark.timeout(60)
def test_values_past_the_limits_are_refused(opened, record):
    with pytest.raises(anyrec.DataError, match="key '1'"):
        opened(record)[1]


def test_values_within_the_limits_are_read(opened):
    assert opened(nested(90))[1]
    assert len(opened(pickle.dumps({"x": list(range(500_000))}))[1]["x"]) == 500_000


def test_records_may_differ_in_their_fields(opened):
    ds = opened(pickle.dumps({"y": "only here"}))
    assert list(ds) == [{"x": 1}, {"y": "only here"}, {"x": 1}]
    assert ds.read([0, 1]) == {"x": [1, None], "y": [None, "only here"]}


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def sagemaker(group, name, *tensor):
    return field(group, field(1, name) + field(2, field(2, b"".join(tensor))))


def test_sagemaker_dense_and_sparse(tmp_path):
    values = field(1, np.array([1.5, 2], "f4").tobytes())
    record = sagemaker(1, b"values", values, field(2, b"\0\3"), field(3, b"\4")) + sagemaker(2, b"score", values)
    ds = anyrec.open(write_rec(tmp_path / "a.pbr", [record + field(3, b"id7")]))
    wanted = {"features": np.array([1.5, 0, 0, 2], "f4"), "label/score": np.array([1.5, 2], "f4"), "uid": "id7"}
    assert ds.dialect == "sagemaker"
    assert_same(ds[0], wanted)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_datum_keeps_the_floats_beside_its_pixels(tmp_path, is_encoded, packed):
    image, pose = pixels(0, (2, 2)), np.array([1.5, -2.0, 0.25], "<f4")
    content = encoded(image) if is_encoded else image[:, :, ::-1].transpose(2, 0, 1).tobytes()
    floats = b"\x32\x0c" + pose.tobytes() if packed else b"".join(b"\x35" + number.tobytes() for number in pose)
    datum = b"\x08\x03\x10\x02\x18\x02\x22" + bytes([len(content)]) + content + floats + bytes([0x38, is_encoded])
    ds = anyrec.open(write_lmdb(tmp_path / "db", {b"0": datum}))
    assert_same(ds[0], {"image": image, "label": 0, "float_data": pose})
