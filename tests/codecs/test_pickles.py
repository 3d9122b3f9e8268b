"""Pickles of every protocol, and what torch pickles and saves."""

import collections
import gzip
import io
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import anyrec
from anyrec.codecs import quick_unpickle, unpickle
from tests.helpers import assert_same, write_lmdb

torch = pytest.importorskip("torch")

Point = collections.namedtuple("Point", "x y")


class Thing:
    def __init__(self):
        self.size = 3


@pytest.fixture
def read(tmp_path_factory):
    def read(record, **options):
        path = write_lmdb(tmp_path_factory.mktemp("db"), {b"0": record, b"1": record})
        return anyrec.open(path, **options)[0]

    return read


def saved(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    return stream.getvalue()


WRITERS = {
    "pickle": pickle.dumps,
    "protocol 0": lambda value: pickle.dumps(value, 0),
    "torch.save": saved,
    "legacy torch.save": lambda value: saved(value, _use_new_zipfile_serialization=False),
    "legacy, protocol 4": lambda value: saved(value, _use_new_zipfile_serialization=False, pickle_protocol=4),
}


@pytest.mark.parametrize("protocol", [0, 1])
def test_old_protocols(read, protocol):
    record = {"y": 3, "array": np.arange(3.0), "bytes": b"\xff", "set": {1}}
    assert_same(read(pickle.dumps(record, protocol)), record)
    assert_same(read(gzip.compress(pickle.dumps(record, protocol))), record)
    assert_same(read(pickle.dumps(np.arange(3), protocol)), {"value": np.arange(3)})
    assert read(pickle.dumps(7, protocol), dialect="records") == {"value": 7}
    objects = pickle.dumps({"thing": Thing(), "point": Point(1, 2)}, protocol)
    found = read(objects, allow=[f"{__name__}.Thing", f"{__name__}.Point"])
    assert (found["thing"].size, found["point"].y) == (3, 2)
    with pytest.raises(anyrec.RefusedError, match="Thing"):
        read(objects)


def test_a_pickle_from_python_2(read):
    assert read(b"(dp0\nS'name'\np1\nS'caf\\xe9'\np2\nsS'n'\np3\nL5L\ns.") == {"name": b"caf\xe9", "n": 5}


@pytest.mark.parametrize("text", [b"(An aside).", b"cats\nand dogs\nsleep.", b"I am text."])
def test_text_is_not_taken_for_a_pickle(read, text):
    assert read(text) == {"data": text}


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nothing_but_padding_may_follow_a_pickle(read, protocol):
    record = pickle.dumps({"x": 1}, protocol)
    assert read(record + b"\n\0\0", dialect="records") == {"x": 1}
    for rest in (record, b"junk"):
        with pytest.raises(anyrec.DataError, match=r"more bytes follow.*dialect='raw'"):
            read(record + rest, dialect="records")


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_tensors_keep_their_values(read, write):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    tensors = [numbers, numbers.conj(), numbers.conj().imag, numbers[1].conj(), torch._neg_view(numbers.conj())]
    if write is not pickle.dumps:  # torch saves no two types of view of one storage
        tensors[2] = numbers.clone().conj().imag
    tensors += [torch.tensor([[1, 60000]], dtype=dtype).T for dtype in (torch.uint16, torch.uint32, torch.uint64)]
    tensors += [torch.ones(0), torch.arange(6)[2::2]]
    assert_same(read(write({"x": tensors}))["x"], [tensor.numpy(force=True) for tensor in tensors])


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_comes_as_float32(read, name):
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    assert_same(read(pickle.dumps({"x": tensor}))["x"], tensor.float().numpy())


def test_complex32_comes_as_complex64(read):
    with warnings.catch_warnings(action="ignore"):
        tensor = torch.tensor([1 + 2j]).to(torch.complex32).conj()
    assert_same(read(pickle.dumps({"x": tensor}))["x"], np.array([1 - 2j], np.complex64))


def test_packed_bits_are_refused(read):
    with pytest.raises(anyrec.DataError, match=r"view\(torch.uint8\)"):
        read(pickle.dumps({"x": torch.zeros(2, dtype=torch.uint8).view(torch.bits4x2)}))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_saved_values_run_no_code_and_show_a_cut(read, write):
    with pytest.raises(anyrec.RefusedError, match="Thing"):
        read(write({"x": Thing()}))
    with pytest.raises(anyrec.DataError, match="cut short"):
        read(write({"x": torch.ones(9)})[:-5], dialect="records")


atoms = st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=40) | st.binary(max_size=300)
arrays = hnp.arrays(st.sampled_from(["f4", ">i2", "?", "u1", "c8", "U2"]), hnp.array_shapes(min_dims=0, min_side=0))
trees = st.recursive(
    atoms | arrays | st.integers(0, 99).map(np.int32),
    lambda part: st.lists(part) | st.lists(part).map(tuple) | st.dictionaries(st.text(max_size=3), part),
    max_leaves=12,
)


@settings(max_examples=200)
@given(trees, st.integers(2, 5))
def test_the_quick_and_the_careful_unpickler_agree(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert_same(unpickle.loads(data), unpickle.careful_loads(data))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_ordinary_records_take_the_quick_way(protocol):
    record = {
        "atoms": list("CHHO"),
        "x": [np.ones((9, 3), "f4")] * 2,
        "y": np.float32(1),
        "scores": list(np.arange(70.0)),
        "files": [b"", b"\xff" * 3, b"\xff" * 300],
        "texts": ["C", "a reference, and then a long text " * 2],
        "size": (3, 4),
        "big": np.ones(9000),
    }
    found = quick_unpickle.loads(pickle.dumps(record | {"ids": list(range(70_000))}, protocol))
    assert_same({name: found[name] for name in record}, record)
    assert found["big"].flags.writeable


def test_a_false_frame_hides_no_opcode_from_the_scan():
    start = pickle.dumps([np.ones(1), None], 4)[11:-3]
    hidden = b"cbuiltins\nprint\n)Re."
    body = start + b"C" + bytes([len(hidden) + 1, 0]) + hidden + b"e."
    data = b"\x80\x04\x95" + (len(start) + 3).to_bytes(8, "little") + body
    assert unpickle.loads(data)[1] == b"\0" + hidden
