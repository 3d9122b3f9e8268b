"""Makes test data, mostly by routes other than anyrec's, and runs the program."""

import contextlib
import hashlib
import io
import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lmdb
import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec.cli.main import main

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
# Other people's files are not part of the project. Tests that need them skip where they are absent.
OUTSIDE = Path(os.environ.get("ANYREC_OUTSIDE_FIXTURES", ROOT.parent / "shared" / "fixtures"))
FORMATS = [".lmdb", ".rec", ".h5", ".mat", ".tar", ".parquet"]
MAGIC = struct.pack("<I", 0xCED7230A)

_ODD_RECORDIO = ("empty", "scalar_label", "im2rec_shards", "sparse_keys")
_FIXTURE_FILES = [
    *FIXTURES.glob("lmdb/*/data.*"),
    *(path for path in FIXTURES.glob("recordio/*/*.rec") if path.parent.name not in _ODD_RECORDIO),
    *FIXTURES.glob("recordio/*/*.bin"),
    *FIXTURES.glob("mat/*/"),
    *FIXTURES.glob("written/*/data*.[lrhmtp][me5a]*"),
    *FIXTURES.glob("containers/*.[tp][af]*"),
    *FIXTURES.glob("containers/small.*"),
]
PATHS = sorted(path for path in _FIXTURE_FILES if path.suffix != ".anyrec")  # a dataset of every format and dialect


def cases(kind):
    found = sorted((FIXTURES / kind).glob("*/expected.json")) + sorted((OUTSIDE / kind).glob("public/*/expected.json"))
    return [pytest.param(path.parent, id=path.parent.name) for path in found]


def expected(case):
    return json.loads((case / "expected.json").read_text("utf-8"))


def sha(value):
    return hashlib.sha256(value if isinstance(value, bytes) else np.ascontiguousarray(value).tobytes()).hexdigest()


def pixels(seed, size=(24, 32), channels=3):
    """Smooth, so that JPEG keeps it, and different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, channels), np.uint8)
    planes = [Image.fromarray(coarse[:, :, c]).resize(size[::-1], Image.Resampling.BICUBIC) for c in range(channels)]
    return np.stack(planes, axis=2).squeeze(2) if channels == 1 else np.stack(planes, axis=2)


DEEP = pixels(1).astype(np.uint16) * 251


def palette_picture():
    image = Image.fromarray(pixels(2, channels=1) // 64).convert("P")
    image.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200])
    return image


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream, kind, **options)
    return stream.getvalue()


def picture_file(seed, kind="PNG", size=(24, 32), **options):
    return encoded(pixels(seed, size), kind, **options)


def decoded(data, mode="RGB"):
    return np.array(Image.open(io.BytesIO(data)).convert(mode))


def write_tree(root, classes=("cat", "dog", "sea lion"), each=4):
    for number, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for at in range(each):
            kind, suffix = (("JPEG", "jpg"), ("PNG", "png"))[at % 2]
            (root / name / f"{at}.{suffix}").write_bytes(picture_file(number * each + at, kind))
    return root


def write(path, samples, keys=None, **options):
    with anyrec.Writer(path, **options) as writer:
        for at, sample in enumerate(samples):
            writer.write(sample, keys and keys[at])
    return path


def files_in(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def write_lmdb(path, records, **options):
    with lmdb.open(str(path), map_size=1 << 28, lock=False, **options) as env, env.begin(write=True) as txn:
        for key, value in records.items():
            txn.put(key, value)
    return path


def read_lmdb(path):
    with lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False) as env, env.begin() as txn:
        return dict(txn.cursor())


def framed(payload):
    """A record split at each aligned magic, word by word."""
    parts = [b""]
    for at in range(0, len(payload), 4):
        if payload[at : at + 4] == MAGIC:
            parts.append(b"")
        else:
            parts[-1] += payload[at : at + 4]
    flags = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    return b"".join(MAGIC + struct.pack("<I", f << 29 | len(p)) + p + bytes(-len(p) % 4) for f, p in zip(flags, parts))


def labelled(label, number, body):
    return struct.pack("<IfQQ", 0, label, number, 0) + body


def write_rec(path, payloads, keys=None):
    frames = list(map(framed, payloads))
    offsets = np.cumsum([0, *map(len, frames)])[:-1]
    path.write_bytes(b"".join(frames))
    path.with_suffix(".idx").write_text("".join(f"{k}\t{o}\n" for k, o in zip(keys or range(len(frames)), offsets)))
    return path


def data_file(path):
    return path / "data.mdb" if path.is_dir() else path


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 4
    path.write_bytes(content)


def assert_same(one, other):
    if isinstance(one, dict):
        assert list(one) == list(other)
        assert_same(list(one.values()), list(other.values()))
    elif isinstance(one, list | tuple):
        assert type(one) is type(other)
        assert len(one) == len(other)
        for pair in zip(one, other):
            assert_same(*pair)
    elif isinstance(one, np.ndarray | np.generic):
        np.testing.assert_array_equal(one, other, strict=True)
    else:
        assert type(one) is type(other)
        assert one == other or (one != one and other != other)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, status=0):
    """Runs the program in this process. Anything that would be a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.object(sys, "argv", ["anyrec", *map(str, arguments)]), mock.patch("logging.basicConfig"):  # noqa: SIM117
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
            with mock.patch("gc.freeze"):  # or other tests' garbage would keep its files open
                main()
    result = Result(exit.value.code or 0, out.getvalue(), err.getvalue())
    assert result.status == status, result
    return result


def python(code, *arguments, **options):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
