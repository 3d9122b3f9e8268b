"""Both unpicklers keep to the limits, and the quick one declines a pickle or gives the careful one's value."""

import collections
import io
import os
import pickle
import pickletools
import random

import msgpack
import numpy as np
import pytest

import anyrec
from anyrec.codecs import quick_unpickle, unpickle, values
from tests.helpers import assert_same, write_lmdb

ROUNDS = int(os.environ.get("ANYREC_PICKLE_ROUNDS", "150"))
MEGABYTE = bytes(1 << 20)
LONG_TEXT = MEGABYTE.decode()
OPCODES = [bytes([code]) for code in b"()]}aestuRbN\x85\x86\x87\x88\x94"] + [b"K\0", b"K\x09", b"C\2u1"]


def read(folder, record):
    return anyrec.open(write_lmdb(folder / "db", {b"0": record}), dialect="records")[0]


def test_the_array_class_cannot_be_called_through_the_memo(tmp_path):
    start = pickle.dumps([np.zeros(1, "u1")], 3)
    steps = [argument for _, argument, _ in pickletools.genops(start)]
    ndarray = b"h" + bytes([steps[steps.index("numpy ndarray") + 1]])
    with pytest.raises(anyrec.DataError):
        read(tmp_path, start[:-1] + b"J\0\0\0\1q\x40a" + ndarray + b"h\x40C\2u1\x86Ra.")


@pytest.mark.parametrize(
    "parts",
    [
        [MEGABYTE] * 300,
        [LONG_TEXT] * 300,
        [bytearray(MEGABYTE)] * 300,
        [np.zeros((1, 1 << 20), "u1")] * 300,
        [np.bytes_(b"x" * (1 << 20))] * 300,
        [{LONG_TEXT: number} for number in range(300)],
        [{(MEGABYTE, 1): 1}] * 300,
        [{MEGABYTE}] * 300,
        [[[MEGABYTE] * 7] * 7] * 7,
        np.array([MEGABYTE] * 300, object),
    ],
    ids=["bytes", "text", "bytearray", "array", "scalar", "key", "tuple key", "set", "nested", "objects"],
)
@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_what_is_repeated_counts_against_the_limit(tmp_path, parts, protocol):
    with pytest.raises(anyrec.DataError, match="past the limit"):
        read(tmp_path, pickle.dumps({"parts": parts}, protocol))


def test_a_text_that_is_encoded_many_times_counts_against_the_limit(tmp_path):
    start = pickle.dumps([MEGABYTE], 2)[:-1]  # the function, the text and the encoding are numbers 1 to 3
    with pytest.raises(anyrec.DataError, match="past the limit"):
        read(tmp_path, start + b"h\1h\2h\3\x86Ra" * 300 + b".")


def test_only_latin1_spells_bytes(tmp_path):
    with pytest.raises(anyrec.DataError, match="only latin1"):
        read(tmp_path, pickle.dumps(["idna", b"ab"], 2).replace(b"X\6\0\0\0latin1q\4", b"h\1"))


def test_a_record_that_starts_like_one_that_has_passed_is_still_checked(tmp_path):
    data = pickle.dumps({"x": np.zeros(3), "a long name": 1}, 3)
    assert read(tmp_path, data)["a long name"] == 1
    with pytest.raises(anyrec.RefusedError, match=r"os\.getpid"):
        unpickle.loads(data[:-2] + b"ucos\ngetpid\n)R.")


def test_repeats_within_the_limit_are_read(tmp_path):
    record = pickle.dumps({"bytes": [MEGABYTE] * 100, "arrays": [np.zeros((1, 1 << 20), "u1")] * 100})
    assert list(map(len, read(tmp_path, record).values())) == [100, 100]


def test_the_pickles_in_one_record_share_its_limit(tmp_path):
    objects = {"nd": True, "type": "|O", "kind": "O", "data": pickle.dumps(np.array([MEGABYTE] * 200, object))}
    with pytest.raises(anyrec.DataError, match="past the limit"):
        read(tmp_path, msgpack.packb({"a": objects, "b": objects}))


def test_the_pickles_in_one_npz_value_share_its_limit():
    def saved(*arrays):
        stream = io.BytesIO()
        np.savez_compressed(stream, *arrays)
        return stream.getvalue()

    objects = np.array([MEGABYTE] * 200, object)
    assert len(values.from_npz(saved(objects, np.full(300_000, None)))["arr_1"]) == 300_000
    with pytest.raises(anyrec.DataError, match="past the limit"):
        values.from_npz(saved(objects, objects))


@pytest.mark.parametrize("change", [b"K\0K\7s", b"(K\0K\7u", b"NK\7s", b"]K\0aK\7s", b"K\7a", b"(K\7e"])
@pytest.mark.parametrize("kind", [np.array, bytearray])
@pytest.mark.parametrize("size", [3, 70_000])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_cannot_alter_an_array(tmp_path, change, kind, size, protocol):
    data = pickle.dumps(kind(np.zeros(size, "u1")), protocol)[:-1] + change + b"."
    with pytest.raises(anyrec.DataError, match="tries to alter"):
        read(tmp_path, data)


@pytest.mark.parametrize("change", [b"K\0K\7s", b"(K\0K\7u", b"(u(K\0K\7u"])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_cannot_alter_an_array_in_a_record(tmp_path, change, protocol):
    data = pickle.dumps({"label": 1, "x": np.zeros(3)}, protocol)[:-2] + change + b"u."
    with pytest.raises(anyrec.DataError, match="tries to alter"):
        read(tmp_path, data)


def test_a_pickle_cannot_fill_a_slice_of_a_list(tmp_path):
    with pytest.raises(anyrec.DataError, match="tries to alter a list"):
        read(tmp_path, b"\x80\x03]cbuiltins\nslice\nN\x85Rcbuiltins\nrange\nK\x09\x85Rs.")


def test_an_allowed_container_is_filled():
    queue = collections.deque([1, 2])
    assert unpickle.loads(pickle.dumps(queue), ["collections.deque"]) == queue


def some_value(draw, made, depth=0):
    """Return a small tree. It may repeat those in `made`."""
    dtype = draw.choice(["u1", "i2", "f4", "f8", "?", "c8"])
    shape = [draw.randrange(4) for _ in range(draw.randrange(5))]
    leaves = [
        lambda: draw.choice([None, True, 0, 1, 300, -70_000, 2**40, 0.5, "", "f4", ">", "C", "é" * 40, b"", b"u1"]),
        lambda: draw.randbytes(draw.choice([1, 4, 40, 300])),
        lambda: np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape),
        lambda: np.dtype(dtype).type(draw.randrange(9)),
        lambda: draw.choice(made),
    ]
    parts = (some_value(draw, made, depth + 1) for _ in range(draw.randrange(1, 5)))
    branches = [lambda: list(parts), lambda: tuple(parts), lambda: dict(zip(["x", "y", 3, b"z"], parts))]
    made.append(draw.choice([branches, leaves + branches, leaves][depth])())
    return made[-1]


def mutant(draw, data):
    """Change a few opcodes, with a liking for references, which put a value where the scan expects another."""
    starts = [start for _, _, start in pickletools.genops(data)]
    steps = [data[start:end] for start, end in zip(starts, [*starts[1:], None])]
    if draw.random() < 0.9:  # as a frame's size would give most changes away
        steps = [step for step in steps if step[:1] != pickle.FRAME]
    for _ in range(draw.randint(1, 3)):
        at = draw.randint(1, len(steps))
        first = draw.randint(1, len(steps))
        gets = [b"h" + bytes([draw.randrange(min(256, len(steps) // 3 + 1))]) for _ in range(3)]
        flipped = bytearray(steps[at % len(steps)])
        flipped[draw.randrange(len(flipped))] ^= 1 << draw.randrange(8)
        call = [*gets[:2], b"C\2u1\x86R"]
        choices = [[], gets[:1], [bytes(flipped)], [draw.choice(OPCODES)], steps[first : first + 9], call]
        choices += [[gets[0], draw.choice([b"K\0", b")", gets[1]]), gets[2], b"s"], [*gets[:2], b"a"]]
        steps[at : at + draw.choice([0, 0, 1, 1, 2])] = draw.choice(choices)
    return b"".join(steps)


def is_taken_and_right(data):
    found = quick_unpickle.DECLINED
    if unpickle.is_pickle(data):
        found = quick_unpickle.loads(data)
    if found is quick_unpickle.DECLINED:
        return False
    try:
        assert_same(found, unpickle.careful_loads(data))
    except Exception as error:
        error.add_note(repr(data))
        raise
    return True


def test_no_reference_passes_beside_dicts_and_nested_tuples():
    start = pickle.dumps([np.ones(1), {"a": ((1,),)}], 3)[:-2]
    again = b"h\1h\2" + pickle.dumps([np.ones(1), np.ones(1)], 3).split(b"h\1h\2")[1]
    assert quick_unpickle.loads(start + again) is not quick_unpickle.DECLINED
    assert quick_unpickle.loads(start + b"h\3" * 4 + again) is quick_unpickle.DECLINED


def test_an_empty_append_to_a_number_is_declined():
    assert not is_taken_and_right(b"\x80\x04]K\x01(ea.")


def test_both_take_a_byte_order_from_the_memo_as_numpy_does():
    assert is_taken_and_right(pickle.dumps(["S", np.int16(1)], 3).replace(b"X\1\0\0\0<q\7", b"h\1"))


def test_a_frame_may_end_anywhere():
    assert unpickle.loads(b"\x80\x04\x95" + (3).to_bytes(8, "little") + b"C\2ab.") == b"ab"


@pytest.mark.filterwarnings("ignore")
def test_the_quick_unpickler_declines_or_agrees_with_the_careful_one():
    valid = mutants = 0
    for seed in range(ROUNDS):
        draw = random.Random(seed)
        data = pickle.dumps(some_value(draw, [0]), draw.randint(2, 5))
        valid += is_taken_and_right(data)
        mutants += sum(is_taken_and_right(mutant(draw, data)) for _ in range(20))
    assert valid > ROUNDS / 2
    assert mutants > ROUNDS / 2
