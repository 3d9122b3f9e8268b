"""What the writer accepts reads back equal. What it refuses leaves it usable."""

import enum
import io
import pickle
import threading
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import MappingProxyType

import h5py
import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import FORMATS, assert_same, cli, decoded, encoded, picture_file, pixels, write_lmdb

TARGETS = [(suffix, None) for suffix in FORMATS]
TARGETS += [(".rec", "insightface"), *((".lmdb", name) for name in ("scene_text", "folder", "basicsr", "caffe"))]
every_format = pytest.mark.parametrize("suffix", FORMATS)
every_target = pytest.mark.parametrize(("suffix", "dialect"), TARGETS)
NEEDED = {"image": picture_file(0), "label": 1, "text": "a"}  # by the dialects of other training code

Animal = enum.Enum("Animal", {"CAT": "cat", "DOG": "dog"}, type=str)
Level = enum.Enum("Level", {"LOW": 0, "HIGH": 1}, type=int)
Right = enum.IntFlag("Right", ["READ", "WRITE"])
Suit = enum.Enum("Suit", ["HEARTS", "SPADES"])
Point = namedtuple("Point", "x y")


class Loud(str):
    def __str__(self):
        return self.upper()


class Blob(bytes):
    def __bytes__(self):
        return b"something else"


class Unreachable:
    def __array__(self, dtype=None, copy=None):
        raise OSError("the disk is gone")


def write(path, samples, **options):
    with anyrec.Writer(path, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def round_trip(tmp_path, value, name="value", **options):
    return anyrec.open(write(tmp_path / "a.rec", [{name: value}], overwrite=True, **options))[0][name]


def objects(*items):
    return np.fromiter(items, object, len(items))


def same(value):
    return value, value


RECORD = np.array([(1, 2.5, b"ab")], [("a", ">i4"), ("b", "f8"), ("c", "S3")])
GRID = np.arange(6).reshape(2, 3)
KEPT = {  # what is written, and what is read
    "text enum": (Animal.CAT, "cat"),
    "int enum": (Level.HIGH, 1),
    "flags": (Right.READ | Right.WRITE, 3),
    "str subclass": (Loud("a"), "a"),
    "bytes subclass": (Blob(b"a"), b"a"),
    "empty numpy text": (np.str_(""), ""),
    "numpy bytes with NULs": (np.bytes_(b"a\0\0"), b"a\0\0"),
    "bytearray": (bytearray(b"ab"), b"ab"),
    "view of bytes": (memoryview(b"abcd")[::2], b"ac"),
    "view of numbers": (memoryview(GRID), GRID),
    "namedtuple": (Point(1, Animal.DOG), (1, "dog")),
    "OrderedDict": (OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
    "mapping": (MappingProxyType({"a": 1}), {"a": 1}),
    "keys": ({Animal.CAT: 1, np.int16(2): 2, (1, np.str_("")): 3}, {"cat": 1, 2: 2, (1, ""): 3}),
    "set": (frozenset([Animal.CAT, Level.LOW, (1, 2)]), {"cat", 0, (1, 2)}),
    "nothing masked": (np.ma.masked_equal(GRID, -1), GRID),
    "matrix": (GRID.view(np.matrix), GRID),
    "transposed": same(GRID.T),
    "bools of other bytes": (np.array([255, 0], "u1").view(bool), np.array([True, False])),
    "unicode array": same(np.array([["a", ""], ["é\0b", "猫"]])),
    "bytes array": same(np.array([b"a\0b", b""])),
    "objects": (objects(Animal.CAT, None, GRID.tolist()), objects("cat", None, GRID.tolist())),
    "structured": same(RECORD),
    "padded": same(np.ones(2, np.dtype([("a", "u1"), ("b", [("c", "f8", (2,))])], align=True))),
    "recarray": (RECORD.view(np.recarray), RECORD),
    "record": same(RECORD[0]),
    "dates": same(np.array(["2020-01-01", "NaT"], "M8[ms]")),
    "date": same(np.datetime64("2020-01-01")),
    "duration": same(np.timedelta64(3, "h")),
    "empty": same(np.empty((0, 4), "f4")),
    "empty complex": same(np.empty((2, 0), "c8")),
    "sound of Hugging Face": same({"bytes": b"RIFF....WAVE", "path": "a.wav"}),
    "unset file of Hugging Face": same({"bytes": None, "path": "absent.wav"}),
    "starts like a picture": same(b"\xff\xd8\xff and goes on otherwise"),
}
if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
    KEPT["StringDType"] = np.array(["a" * 40, "", "b\0"], "T"), objects("a" * 40, "", "b\0")

REFUSED = {
    "plain enum": (Suit.HEARTS, ".name or .value"),
    "masked": (np.ma.masked_equal(GRID, 3), "filled"),
    "masked constant": (np.ma.masked, "filled"),
    "masked record": (np.ma.array(RECORD, mask=[(False, True, False)]), "filled"),
    "record with objects": (np.array([(1, "x")], [("a", "i4"), ("b", "O")]), "dict of its columns"),
    "record with a wide name": (np.zeros(1, [("猫", "i4")]), "dict of its columns"),
    "record with too many names": (np.zeros(1, "i4," * 2000), "dict of its columns"),
    "set in a set": ({(frozenset([1]),)}, "use a tuple"),
    "set as a key": ({frozenset([1]): 1}, "use a tuple"),
    "decimal": (Decimal("0.1"), "Decimal"),
    "huge int": (2**70, "64 bits"),
    "failing conversion": (Unreachable(), "the disk is gone"),
    "empty image": (Image.new("RGB", (0, 3)), "no pixels"),
    "cut image": (Image.open(io.BytesIO(picture_file(0)[:-100])), "truncated"),
}


@pytest.mark.slow
@every_target
def test_values_read_back_equal_alone_and_nested(tmp_path, suffix, dialect):
    def sample(side):
        values = {name: pair[side] for name, pair in KEPT.items()}
        return values | {"in a list": list(values.values()), "in a dict": values}

    path = write(tmp_path / f"a{suffix}", [NEEDED | sample(0)] * 2, dialect=dialect)
    write(path, [NEEDED | sample(0)], append=True)
    ds = anyrec.open(path)
    for found in ds:
        assert_same({name: found[name] for name in sample(1)}, sample(1))
    assert len(next(iter(anyrec.Loader(ds, 3)))["record"]) == 3
    cli("verify", path)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_value_leaves_the_writer_as_it_was(tmp_path, name):
    value, cause = REFUSED[name]
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        for refused in (value, [value], {"a": (value,)}):
            with pytest.raises(anyrec.DataError, match=cause):
                writer.write({"value": refused})
            writer.write({"value": None})
    assert list(anyrec.open(tmp_path / "a.rec")) == [{"value": None}] * 3


@pytest.mark.parametrize(
    ("suffix", "good", "bad"),
    [
        (".mat", "a", "\ud83d" + "\ude00"),
        (".h5", "a", "a\0"),
        (".h5", np.ones(1), np.ones([1] * 32)),
        (".rec", 1, np.timedelta64(1, "s")),
        (".rec", 0.5, 2**53 + 1),
        (".rec", Image.new("L", (2, 2)), b"no picture"),
        (".rec", Image.new("L", (2, 2)), {"bytes": None, "path": "absent.png"}),
        (".rec", Image.new("L", (2, 2)), {"bytes": picture_file(0)[:-20], "path": None}),
    ],
)
def test_what_does_not_fit_the_format_or_the_field_is_refused_at_once(tmp_path, suffix, good, bad):
    with anyrec.Writer(tmp_path / f"a{suffix}") as writer:
        writer.write({"value": good})
        with pytest.raises(anyrec.DataError):
            writer.write({"value": bad})
    assert len(list(anyrec.open(tmp_path / f"a{suffix}"))) == 1


def test_a_label_of_any_type_fits_a_header(tmp_path):
    for value, wanted in KEPT.values():
        assert_same(round_trip(tmp_path, value, "label"), wanted)
    with pytest.raises(anyrec.DataError, match="exactly"):
        write(tmp_path / "a.lmdb", [NEEDED | {"label": np.float32(2**31)}], dialect="caffe")


def random_value(rng, dtype, rank):
    shape = rng.choice([0, 1, 1, 2, 3, 3], rank)
    value = np.frombuffer(rng.bytes(16 * int(shape.prod())), "<i2")[: shape.prod()].reshape(shape)
    if np.dtype(dtype).kind in "fc":
        value = value / 7
    return np.asarray(value).astype(dtype, order=rng.choice(["C", "F"]))


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("seed", range(2))
def test_random_numbers_and_arrays_read_back_equal(tmp_path, monkeypatch, suffix, seed):
    """Fields are regular, or differ in shape, rank or type, within and between blocks."""
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 3)
    rng = np.random.default_rng(seed)
    dtypes = ["?", "i1", "u1", ">i2", "u2", "i4", ">u4", "i8", "u8", "f4", ">f8", "c8", "c16"]
    if suffix != ".mat":
        dtypes += ["f2", "g", "G"]
    columns = {}
    for field in range(48):
        types = rng.choice(dtypes, rng.integers(1, 4))
        ranks = [0] if field % 3 == 0 else rng.integers(1, 5, rng.integers(1, 3))
        values = [random_value(rng, rng.choice(types), rng.choice(ranks)) for _ in range(7)]
        if field % 6 == 0:
            values = [value.item() for value in values if value < 2**53] * 7 or [0] * 7
        elif field % 3 == 0:
            values = [value % 100 if value.dtype == "u8" else value for value in values]
        elif field % 4 == 0:
            values = values[:1] * 7
        columns[f"field{field}"] = values[:7]
    samples = [dict(zip(columns, row)) for row in zip(*columns.values())]
    path = write(tmp_path / f"a{suffix}", samples)
    cli("convert", path, tmp_path / "b.lmdb")
    for ds in anyrec.open(path), anyrec.open(tmp_path / "b.lmdb"):
        batch = next(iter(anyrec.Loader(ds, 7, shuffle=False)))
        for at, (found, sample) in enumerate(zip(ds, samples, strict=True)):
            for name, value in sample.items():
                assert np.array_equal(found[name], value), name
                assert np.array_equal(batch[name][at], value), name
                assert not np.ndim(value) or found[name].dtype.name == value.dtype.name


@every_format
def test_texts_and_field_names_of_any_letters(tmp_path, suffix):
    texts = ["", " a ", "😀", "\r\n", "\ufeff", "P5 1"]
    names = [Animal.CAT, "a\0b", "a_b", "\udcff", "a", "a/b", "xa/b", "/", ".", "__anyrec__", "#refs#", "é" * 300]
    if suffix == ".parquet":
        with pytest.raises(anyrec.UsageError, match="UTF-8"):
            write(tmp_path / "a.parquet", [{"\udcff": "a"}])
        names.remove("\udcff")
    samples = [{name: f"{text}{at or ''}" for at, name in enumerate(names)} for text in texts]
    assert list(anyrec.open(write(tmp_path / f"a{suffix}", samples))) == samples


@every_format
def test_buffers_may_be_used_again(tmp_path, suffix):
    data, array, items = bytearray(2), np.zeros(2), []
    sample = {"data": data, "view": memoryview(data), "array": array, "number": array[:1].reshape(()), "items": items}
    with anyrec.Writer(tmp_path / f"a{suffix}") as writer:
        for at in range(3):
            data[0] = array[0] = at
            writer.write(sample)
            items.append(at)
    for at, found in enumerate(anyrec.open(tmp_path / f"a{suffix}")):
        assert_same(list(found.values()), [bytes([at, 0])] * 2 + [np.array([at, 0.0]), float(at), list(range(at))])


def test_tensors_keep_their_values(tmp_path):
    torch = pytest.importorskip("torch")
    real = torch.tensor([[1.5, 0], [-2, 4]])
    wave = torch.complex(real, real + 1)
    pairs = [
        (real.clone().requires_grad_(), real),
        (real.bfloat16(), real),
        (real.to(torch.float8_e5m2), real),
        (real.half(), real.half()),
        (real.to_sparse(), real),
        (real.T, real.T),
        (wave.conj(), torch.complex(real, -real - 1)),
        (wave.conj().imag, -real - 1),
    ]
    for tensor, wanted in pairs:
        assert_same(round_trip(tmp_path, tensor), wanted.numpy())
        assert_same(round_trip(tmp_path, {"a": [tensor]}), {"a": [wanted.numpy()]})
    with anyrec.Writer(tmp_path / "b.rec", classes=torch.arange(2)) as writer:
        with pytest.raises(anyrec.DataError, match="meta"):
            writer.write({"label": torch.ones(2, device="meta")})
        writer.write({"label": torch.tensor(1)}, key=torch.tensor(7))
    ds = anyrec.open(tmp_path / "b.rec")
    assert (list(ds), ds.keys, ds.classes) == ([{"label": 1}], [7], ["0", "1"])


def test_pandas_loses_no_names_and_no_digits(tmp_path):
    pd = pytest.importorskip("pandas")
    assert_same(round_trip(tmp_path, pd.Series([2**60 + 1, 2], dtype="Int64")), np.array([2**60 + 1, 2]))
    assert round_trip(tmp_path, pd.Series(["a", ""])).tolist() == ["a", ""]
    for value in (pd.DataFrame({"a": [1]}), pd.Series({"a": 1}), pd.Series([1, None], dtype="Int64"), pd.NaT):
        with pytest.raises(anyrec.DataError):
            round_trip(tmp_path, value)
    with pytest.raises(anyrec.DataError):
        round_trip(tmp_path, pd.array([2**60 + 1, None], dtype="Int64"))


def pillow_images():
    """Each with its colours."""
    colour = Image.fromarray(pixels(0))
    alpha = Image.fromarray(pixels(1, channels=4))
    grey = pixels(2, channels=1)
    see_through = colour.quantize(8)
    see_through.info["transparency"] = 3
    short_palette = Image.fromarray(grey % 5)
    short_palette.putpalette([9, 8, 7, 200, 100, 0])
    exif = Image.Exif()
    exif[274] = 6
    turned = Image.open(io.BytesIO(encoded(colour, "JPEG", exif=exif)))
    changed = Image.open(io.BytesIO(encoded(colour, exif=exif)))
    changed.paste((1, 2, 3), (0, 0, 5, 5))
    for image in [*map(colour.convert, ["RGB", "P", "CMYK", "YCbCr", "HSV", "RGBX"]), short_palette, turned, changed]:
        yield image, np.asarray(image.convert("RGB"))
    for image in (alpha, alpha.convert("RGBa"), alpha.quantize(8), see_through, see_through.convert("PA")):
        yield image, np.asarray(image.convert("RGBA"))
    deep = grey.astype("u2") * 255
    for array in (grey, pixels(3, channels=2), deep, grey.astype("i4") * -70000, grey.astype("f4") / 7):
        yield Image.fromarray(array), array
    yield Image.fromarray(deep.astype(">u2")), deep


@pytest.mark.slow
@every_target
def test_pillow_images_keep_their_colours(tmp_path, suffix, dialect):
    images, colours = zip(*pillow_images())
    samples = [NEEDED | {"image": image, "data": image, "nested": [image]} for image in images]
    path = write(tmp_path / f"a{suffix}", samples, dialect=dialect)
    for found, wanted in zip(anyrec.open(path, mode="stored"), colours, strict=True):
        assert_same([found["image"], found["data"], found["nested"]], [wanted, wanted, [wanted]])
    assert_same(decoded(anyrec.open(path, mode="encoded")[2]["image"]), colours[2])


def test_masks_keep_their_indices(tmp_path):
    indices = pixels(0, channels=1) % 5
    image = Image.fromarray(indices)
    image.putpalette([9, 8, 7, 200, 100, 0])
    assert_same(round_trip(tmp_path, image, "mask"), indices)
    assert_same(round_trip(tmp_path, image, "parts", masks=["parts"]), indices)
    path = write(tmp_path / "b.h5", [{"mask": indices}, {"mask": image}])
    assert_same(anyrec.open(path)[1]["mask"], indices)


def test_one_bit_is_black_and_white_in_a_picture_and_true_or_false_elsewhere(tmp_path):
    bits = pixels(0, channels=1) > 128
    image = Image.fromarray(bits)
    assert_same(round_trip(tmp_path, image, "image"), bits * np.uint8(255))
    assert_same(round_trip(tmp_path, image, "mask"), bits.astype(np.uint8))
    assert_same(anyrec.open(write(tmp_path / "a.mat", [{"valid": image}]))[0]["valid"], bits)


def test_hugging_face_pictures_are_stored_as_their_files(tmp_path):
    files = [picture_file(0, "JPEG"), picture_file(1)]
    (tmp_path / "blob").write_bytes(files[1])
    values = [{"bytes": files[0], "path": "0.jpg"}, {"path": str(tmp_path / "blob"), "bytes": None}]
    path = write(tmp_path / "a.h5", [{"photo": value} for value in values])
    assert anyrec.open(path, mode="encoded").column("photo") == files
    assert_same(anyrec.open(path)[1]["photo"], pixels(1))


def test_convert_reads_no_file_that_a_record_names(tmp_path):
    (tmp_path / "private.png").write_bytes(picture_file(1))
    named = {"bytes": None, "path": str(tmp_path / "private.png")}
    write_lmdb(tmp_path / "a.lmdb", {b"0": pickle.dumps({"photo": named})})
    cli("convert", tmp_path / "a.lmdb", tmp_path / "a.rec")
    assert list(anyrec.open(tmp_path / "a.rec")) == list(anyrec.open(tmp_path / "a.lmdb"))
    records = {b"%04d" % at: pickle.dumps({"image": picture_file(0)}) for at in range(200)}
    write_lmdb(tmp_path / "b.lmdb", records | {b"0101": pickle.dumps({"image": named})})
    cli("convert", tmp_path / "b.lmdb", tmp_path / "b.rec", status=1)


@every_format
def test_convert_keeps_strings_and_records_of_hdf5(tmp_path, suffix):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fixed"] = np.array([[b"a", b""], [b"\xff", b"cd"]])
        file["varying"] = np.array(["é", ""], h5py.string_dtype())
        file["compound"] = np.repeat(RECORD, 2)
        file["compounds"] = np.repeat(RECORD, 4).reshape(2, 2)
    cli("convert", tmp_path / "a.h5", tmp_path / f"b{suffix}")
    assert_same(list(anyrec.open(tmp_path / f"b{suffix}")), list(anyrec.open(tmp_path / "a.h5")))


def test_keys_and_class_names_keep_their_values(tmp_path):
    with anyrec.Writer(tmp_path / "a.lmdb", classes=[Animal.CAT, b"dog", np.str_("eel"), Suit.HEARTS]) as writer:
        for key in ("\ud800", 1.5, Suit.HEARTS, Unreachable()):
            with pytest.raises(anyrec.DataError, match="key"):
                writer.write({"label": 0}, key)
        for key in (Animal.DOG, Loud("a"), Level.HIGH):
            writer.write({"label": 0}, key)
    ds = anyrec.open(tmp_path / "a.lmdb")
    assert (ds.keys, ds.classes) == (["dog", "a", "1"], ["cat", "dog", "eel", "HEARTS"])
    for classes in ("cat", {"cat", "dog"}, {"dog": 1, "cat": 0}, Right):
        with pytest.raises(anyrec.UsageError, match="label"):
            anyrec.Writer(tmp_path / "b.lmdb", classes=classes)


@pytest.mark.slow
@every_format
def test_threads_share_a_writer(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 50)
    writer = anyrec.Writer(tmp_path / f"a{suffix}")
    all_written = threading.Barrier(4, timeout=60)

    def work(first):
        for at in range(first, 400, 4):
            writer.write({"label": at, "data": b"%d" % at * 2000, "grid": GRID + at})
            writer.skip(f"after {at}")
        all_written.wait()
        writer.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    ds = anyrec.open(tmp_path / f"a{suffix}")
    assert sorted(ds.column("label")) == list(range(400))
    assert len(writer.skipped) == 400
    assert all(one["data"] == b"%d" % one["label"] * 2000 and one["grid"][0, 0] == one["label"] for one in ds)
