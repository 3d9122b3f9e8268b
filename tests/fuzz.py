"""Mutates sound inputs of one parser. Run as `python -m tests.fuzz TARGET ROUNDS`; only anyrec.Error may come out."""

import logging
import pickle
import random
import resource
import signal
import sys
import tempfile
from functools import partial
from operator import eq
from pathlib import Path

import h5py
import numpy as np

import anyrec
from anyrec.codecs import arrow, protobuf, unpickle, values
from anyrec.codecs.encodings import encoding_of
from anyrec.errors import wrap_parse_errors
from anyrec.formats.hdf5.chunks import unfiltered
from anyrec.formats.hdf5.layout import filters_of
from tests.codecs.test_encodings import CONTENTS, WRAPPERS, annotated
from tests.containers import write_zip
from tests.helpers import FIXTURES, read_lmdb

SECONDS, BYTES = 10, 2 << 30  # for one input
SPECIAL = [b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\x0a\x23\xd7\xce", b"\t", b"\n", b"9" * 30]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, other, size = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice([1, 4, 40])
        match rng.randrange(7):
            case 0:
                del data[at : at + rng.choice([size, len(data)])]
            case 1:
                data[at:at] = data[other : other + size]
            case 2:
                data[at & ~3 : (at & ~3) + 4] = rng.choice(SPECIAL)
            case 3:
                data[at : at + 1] = bytes([rng.randrange(32)])
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def records(*patterns):
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(f"lmdb/{pattern}/data.*"))
    return [value for path in paths for value in list(read_lmdb(path).values())[-3:]]


def files(pattern):
    return [path.read_bytes() for path in sorted(FIXTURES.glob(pattern))]


def opener(folder, name, beside=None):
    def read(data):
        (folder / name).write_bytes(data)
        list(anyrec.open(folder / (beside or name)))

    return read


def read_like_a_seed(seeds, decoders, data):
    """Decode as for the seed that the data is most like, since a dataset's decoder does not depend on the value."""
    encoding_of(data)
    likeness = [sum(map(eq, seed, data)) + sum(map(eq, seed[::-1], data[::-1])) for seed in seeds]
    decoders[np.argmax(likeness)](data)


def unfilter(filters, data):
    with wrap_parse_errors("the chunk"):
        unfiltered(data, filters, 0, 3 * 1001 * 4)


def target(name, folder):
    """The seeds, and what reads one."""
    match name:
        case "frames":
            return files("recordio/[dmuvi]*/*[an].rec"), opener(folder, "a.rec")
        case "index":
            (folder / "a.rec").write_bytes((FIXTURES / "recordio/insightface_builder/train.rec").read_bytes())
            return files("recordio/insightface_builder/*.idx"), opener(folder, "a.idx", "a.rec")
        case "tar" | "parquet" | "tfrecord":
            return [
                file.rstrip(b"\0") + bytes(1024 * (name == "tar")) for file in files(f"containers/*.{name}")
            ], opener(folder, "a")
        case "small.npy" | "small.npz" | "small.jsonl" | "small.arrow":
            return files(f"containers/{name}"), opener(folder, name)
        case "zip":
            members = {f"{at}.{suffix}": b"%d" % at for at in range(3) for suffix in ("cls", "json")}
            seeds = [write_zip(folder / "a", members, zip64=zip64).read_bytes() for zip64 in (False, True)]
            return seeds, opener(folder, "a")
        case "example":
            return [anyrec.open(FIXTURES / "containers/examples.tfrecord", dialect="raw")[3]["data"]], protobuf.example
        case "arrow":
            return files("arrow/*.bin") + records("*arrow*"), arrow.loads
        case "datum":
            return records("caffe*"), protobuf.datum
        case "sagemaker":
            return [
                b"\n\x1d\n\x06values\x12\x13\x12\x11\n\x08\0\0\xc0?\0\0\0@\x12\x02\0\3\x1a\x01\4"
            ], protobuf.sagemaker_record
        case "pickle":
            mixed = [np.array([1, "a"], object), np.zeros(2, "i4,f4"), np.float32(1), {(1, 2): {3}}, bytearray(b"a")]
            plain = {"x": [np.ones((2, 3), "f4"), np.arange(2)], "y": np.float32(1), "size": (3, 4), "n": ["a", "a"]}
            seeds = [pickle.dumps(mixed, n) for n in (2, 5)] + [pickle.dumps(plain, n) for n in (3, 4, 5)] * 4
            return records("*pickle*", "ocp*", "unimol") + seeds, unpickle.loads
        case "msgpack":
            return records("*msgpack"), values.loads
        case "layers":
            seeds = [wrap(encode(3)) for encode, _ in CONTENTS.values() for wrap in WRAPPERS.values()]
            seeds += [annotated(2)]
            decoders = [encoding_of(seed).decoder() for seed in seeds]
            return seeds, partial(read_like_a_seed, seeds, decoders)
        case "filters":
            with h5py.File(FIXTURES / "hdf5" / "filters.h5") as file:
                arrays = [array for array in file.values() if all(step.is_known for step in filters_of(array))]
                seeds = [array.id.read_direct_chunk((0, 0))[1] for array in arrays]
                decoders = [partial(unfilter, filters_of(array)) for array in arrays]
            return seeds, partial(read_like_a_seed, seeds, decoders)


def main(name, rounds):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        seeds, read = target(name, Path(folder))
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        refused = 0
        for seed in range(int(rounds)):
            rng = random.Random(seed)
            signal.alarm(SECONDS)
            try:
                read(mutated(rng.choice(seeds), rng))
            except anyrec.Error as error:
                refused += 1
                if "MemoryError" in str(error):
                    raise
        print(refused)


if __name__ == "__main__":
    main(*sys.argv[1:])
