"""Text in MATLAB files, as each writer stores it."""

import struct
import zlib

import h5py
import numpy as np
import pytest
import scipy.io

import anyrec

TEXTS = ["plain", "café α 猫", "a😀b\0"]
UINT8, UINT16, UTF8, UTF16, UTF32 = 2, 4, 16, 17, 18
CELL, STRUCT, CHAR = 1, 2, 4


class V5:
    """Writes the parts of a v5 file by hand."""

    def __init__(self, order="<"):
        self.order = order

    def element(self, kind, data):
        return struct.pack(self.order + "II", kind, len(data)) + data + bytes(-len(data) % 8)

    def matrix(self, class_number, shape, content, name=b""):
        flags = self.element(6, struct.pack(self.order + "II", class_number, 0))
        sides = self.element(5, struct.pack(self.order + "ii", *shape))
        return self.element(14, flags + sides + self.element(1, name) + content)

    def char(self, rows, kind, name=b""):
        """As MATLAB does: the shape counts UTF-16 units, and the columns are stored one after another."""
        units = np.array([np.frombuffer(row.encode("utf-16-le"), "<u2") for row in rows])
        if kind == UTF8:
            data = units.T.tobytes().decode("utf-16-le", "surrogatepass").encode("utf-8", "surrogatepass")
        else:
            data = units.T.astype(self.order + {UINT8: "u1", UTF32: "u4"}.get(kind, "u2")).tobytes()
        return self.matrix(CHAR, units.shape, self.element(kind, data), name)

    def save(self, path, matrices, compress=None):
        if compress:
            streams = map(compress, matrices)
            matrices = [struct.pack(self.order + "II", 15, len(stream)) + stream for stream in streams]
        marks = struct.pack(self.order + "HH", 0x100, 0x4D49)
        path.write_bytes(b"MATLAB 5.0 MAT-file".ljust(124) + marks + b"".join(matrices))
        return anyrec.arrays(path)


def flushed_but_not_ended(data):
    deflater = zlib.compressobj()
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize("compress", [None, zlib.compress, flushed_but_not_ended])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", [UINT16, UTF8, UTF16, UTF32])
def test_v5_text_alone_and_in_cells_and_structs(tmp_path, kind, order, compress):
    v5 = V5(order)
    texts = [v5.char([text], kind) for text in TEXTS]
    field_names = v5.element(5, struct.pack(order + "i", 2)) + v5.element(1, b"a\0b\0c\0")
    rows = ["α😀b", "猫cd "]
    matrices = [
        v5.char([TEXTS[2]], kind, b"alone"),
        v5.char(rows, kind, b"rows"),
        v5.matrix(CELL, (3, 1), b"".join(texts), b"cell"),
        v5.matrix(STRUCT, (1, 1), field_names + b"".join(texts), b"record"),
    ]
    found = v5.save(tmp_path / "a.mat", matrices, compress)
    assert found["alone"][:] == TEXTS[2]
    assert found["rows"][:].tolist() == rows
    assert found["cell"][:, 0].tolist() == TEXTS
    assert found["record"][0, 0] == dict(zip("abc", TEXTS))
    assert found["record"]["b"][:] == TEXTS[1]
    assert anyrec.open(tmp_path / "a.mat", fields=["cell"], sample_axis=0).read([0, 1, 2])["cell"] == TEXTS
    assert anyrec.open(tmp_path / "a.mat", fields=["rows"], sample_axis=0).read([0, 1])["rows"] == rows


def test_v5_text_in_bytes_is_latin_1(tmp_path):
    assert V5().save(tmp_path / "a.mat", [V5().char(["café"], UINT8, b"t")])["t"][:] == "café"


def test_v5_text_whose_shape_counts_bytes_as_octave_does(tmp_path):
    rows = ["猫a", "bcde"]
    stored = np.array([list(row.encode()) for row in rows], np.uint8)
    matrix = V5().matrix(CHAR, stored.shape, V5().element(UTF8, stored.T.tobytes()), b"t")
    assert V5().save(tmp_path / "a.mat", [matrix])["t"][:].tolist() == rows


def test_v5_text_whose_shape_counts_characters_as_scipy_does(tmp_path):
    rows = ["a😀😀", "bcd"]
    scipy.io.savemat(tmp_path / "a.mat", {"alone": "a😀b", "rows": rows, "record": {"t": "😀猫"}})
    found = anyrec.arrays(tmp_path / "a.mat")
    assert found["alone"][:] == "a😀b"
    assert found["rows"][:].tolist() == rows
    assert found["record"]["t"][:] == "😀猫"


def test_v5_text_that_is_no_utf_8_is_an_error(tmp_path):
    found = V5().save(tmp_path / "a.mat", [V5().matrix(CHAR, (1, 3), V5().element(UTF8, b"a\x80b"), b"t")])
    with pytest.raises(anyrec.DataError, match="variable t is damaged"):
        found["t"][:]


def test_v5_cell_with_more_elements_than_its_shape_is_an_error(tmp_path):
    found = V5().save(tmp_path / "a.mat", [V5().matrix(CELL, (2, 1), V5().char(["a"], UTF8) * 3, b"c")])
    with pytest.raises(anyrec.DataError, match="more than its shape"):
        found["c"][:]


@pytest.mark.parametrize(("order", "digits"), [("<", 1), (">", 1001)])
def test_v4_text(tmp_path, order, digits):
    codes = np.array([ord(letter) for letter in TEXTS[1]], order + "f8")
    header = struct.pack(order + "5i", digits, 1, len(codes), 0, 2)
    (tmp_path / "a.mat").write_bytes(header + b"t\0" + codes.tobytes())
    assert anyrec.arrays(tmp_path / "a.mat")["t"][:] == TEXTS[1]


@pytest.mark.parametrize(("encoding", "dtype"), [("utf-16-le", "<u2"), ("utf-16-be", ">u2"), ("utf-32-le", "<u4")])
def test_v73_text(tmp_path, encoding, dtype):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["t"] = np.frombuffer(TEXTS[2].encode(encoding), dtype)[:, None]
        file["t"].attrs["MATLAB_class"] = np.bytes_("char")
    with (tmp_path / "a.mat").open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert anyrec.arrays(tmp_path / "a.mat")["t"][:] == TEXTS[2]
