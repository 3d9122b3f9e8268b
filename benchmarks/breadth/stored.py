"""Races on rarer ways to store samples: older pickle protocols, and what only HDF5 itself can decode."""

import pickle
from functools import partial

import h5py
import numpy as np

import anyrec
from benchmarks.breadth.inputs import features, molecule
from benchmarks.breadth.interfaces import index, loader
from benchmarks.breadth.plain import numbered, transaction, write_lmdb
from benchmarks.breadth.races import WORKLOADS, Inputs, Pair, Race, made


def scalars(rng: np.random.Generator) -> dict:
    scores = list(rng.random(20, "f4"))
    return {"id": rng.integers(1 << 40), "energy": np.float64(rng.random()), "scores": scores, "name": "sample"}


def pickles(inputs: Inputs, sample, protocol: int) -> Pair:
    @made(f"{sample.__name__}_protocol{protocol}.lmdb")
    def write(inputs, path, rng):
        write_lmdb(path, numbered(pickle.dumps(sample(rng), protocol) for _ in range(inputs.count(512))))

    txn = transaction(write(inputs))
    return Pair(anyrec.open(write(inputs)), lambda at: pickle.loads(txn.get(b"%d" % at)), 512, ragged=True)


def twelve_bits(file: h5py.File, x: np.ndarray, chunks: tuple[int, ...]) -> None:
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(12)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    properties.set_filter(h5py.h5z.FILTER_NBIT)
    h5py.h5d.create(file.id, b"x", stored, h5py.h5s.create_simple(x.shape), properties)
    file["x"][...] = x


def two_columns(file: h5py.File, x: np.ndarray, chunks: tuple[int, ...]) -> None:
    table = np.zeros(len(x), [("x", x.dtype, x.shape[1:]), ("label", "i8")])
    table["x"] = x
    file.create_dataset("x", data=table, chunks=chunks[:1], compression=1)


STORES = {
    "scaleoffset": lambda file, x, chunks: file.create_dataset("x", data=x, chunks=chunks, scaleoffset=0),
    "szip": lambda file, x, chunks: file.create_dataset("x", data=x, chunks=chunks, compression="szip"),
    "nbit": twelve_bits,
    "compound": two_columns,
}


def filtered(inputs: Inputs, kind: str, depth: int) -> Pair:
    @made(f"{kind}_chunk{depth}.h5")
    def write(inputs, path, rng):
        with h5py.File(path, "w") as file:
            STORES[kind](file, rng.integers(1000, size=(inputs.count(20_000), 100), dtype="i2"), (depth, 100))

    x, ds = h5py.File(write(inputs), rdcc_nbytes=0)["x"], anyrec.open(write(inputs))
    if x.dtype.names:
        return Pair(ds, lambda at: dict(zip(ds.schema, x[at].item(), strict=True)), 512)
    return Pair(ds, lambda at: {"x": x[at]}, 512)


PAIRS = {
    **{
        f"{sample.__name__}_protocol{protocol}": partial(pickles, sample=sample, protocol=protocol)
        for sample in (scalars, features, molecule)
        for protocol in (2, 3)
    },
    **{f"{kind}_chunk{depth}": partial(filtered, kind=kind, depth=depth) for kind in STORES for depth in (1, 64)},
}


def through(inputs: Inputs, interface, name: str) -> Race:
    pair = PAIRS[name](inputs)
    return interface(pair, inputs.picks(pair.turn, len(pair.ds)))


WORKLOADS |= {
    f"{prefix}.{name}": partial(through, interface=interface, name=name)
    for prefix, interface in {"index": index, "loader32": loader}.items()
    for name in PAIRS
}
