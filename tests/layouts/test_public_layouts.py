"""Public datasets' layouts, rebuilt small after their own writers or readers. docs/names.md lists them.

Each function writes one, and returns its path, its number of samples, and some fields of sample 3. It opens without
options, unless `FIRST_CALLS` has those that its refusal shows first.
"""

import collections
import gzip
import json
import pickle

import h5py
import numpy as np
import pytest

import anyrec
from tests.layout_files import assert_holds, calls, db, h5, picture, png, ramp

N = 12
CodeRow = collections.namedtuple("CodeRow", ["top", "bottom", "filename"])
LAYOUTS = []
FIRST_CALLS = {
    "font_glyphs": "pattern='{key}'",
    "synapse": "sample_axis='file'",
    "nyu_sparse_to_dense": "sample_axis='file'",
    "csrnet": "sample_axis='file'",
    "pdebench_1d": "fields=['tensor'], sample_axis=0",
    "ann_benchmarks": "split='train'",
    "usps": "split='train'",
}


def layout(write):
    LAYOUTS.append(write)
    return write


@layout
def atom3d(folder):
    records = {n: gzip.compress(json.dumps({"id": f"p{n}", "scores": {"rms": n / 2}}).encode()) for n in range(N)}
    records |= {"num_examples": b"12", "serialization_format": b"json", "id_to_idx": b'{"p0": 0}'}
    return db(folder / "db", records), N, {"id": "p3"}


@layout
def vq_vae_codes(folder):
    records = {n: pickle.dumps(CodeRow(ramp(n, 4, 4), ramp(n, 8, 8), "a.png")) for n in range(N)}
    path = db(folder / "db", records | {"length": b"12"})
    with pytest.raises(anyrec.RefusedError, match="allow=.*CodeRow"):
        anyrec.open(path)[0]
    return anyrec.open(path, allow=[f"{__name__}.CodeRow"]), N, {"0": ramp(3, 4, 4)}


@layout
def vilbert(folder):
    records = {7 * n: pickle.dumps({"image_id": 7 * n, "features": ramp(n, 5, 8)}) for n in range(N)}
    records["keys"] = pickle.dumps([b"%d" % key for key in records])
    return db(folder / "db", records), N, {"features": ramp(3, 5, 8)}


@layout
def rulstm(folder):
    records = {f"P01_0{n // 6}_frame_{n % 6:010}.jpg": ramp(n, 64).tobytes() for n in range(N)}
    return db(folder / "db", records), N, {"data": ramp(3, 64).tobytes()}


@layout
def causvid(folder):
    records = {f"latents_{n}_data": ramp(n, 2, 8, dtype="f2").tobytes() for n in range(N)}
    records |= {f"prompts_{n}_data": b"a cat %d" % n for n in range(N)}
    records |= {"latents_shape": b"12 2 8", "prompts_shape": b"12"}
    return db(folder / "db", records), N, {"prompts": "a cat 3", "latents": ramp(3, 2, 8, dtype="f2").tobytes()}


@layout
def font_glyphs(folder):
    keys = [f"{font}_{code:X}" for font in ("Gothic", "Myeongjo", "Pen") for code in range(0xAC00, 0xAC08)]
    return db(folder / "db", {key: png(n) for n, key in enumerate(keys)}), 24, {"image": picture(3)}


@layout
def synapse(folder):
    for n in range(5):
        h5(folder / f"case{n:04}.npy.h5", {"image": ramp(n, 9 + n, 16, 16), "label": ramp(0, 9 + n, 16, 16) % 9})
    return folder, 5, {"image": ramp(3, 12, 16, 16)}


@layout
def nyu_sparse_to_dense(folder):
    for n in range(5):
        h5(folder / "kitchen_0001" / f"{n:05}.h5", {"rgb": ramp(n, 3, 12, 16, dtype="u1"), "depth": ramp(n, 12, 16)})
    return folder, 5, {"depth": ramp(3, 12, 16)}


@layout
def csrnet(folder):
    for n in range(5):
        h5(folder / f"IMG_{n}.h5", {"density": ramp(n, 24 + n, 32)})
    return folder, 5, {"density": ramp(3, 27, 32)}


@layout
def ani1(folder):
    arrays = {}
    for n in range(N):
        own = {"coordinates": ramp(n, 5 + n, 4, 3), "energies": ramp(n, 5 + n), "species": np.array([b"C"] * 4)}
        arrays |= {f"gdb11_s03/gdb11_s03-{n}/{name}": value for name, value in own.items()}
    return h5(folder / "a.h5", arrays, compression="gzip"), N, {"energies": ramp(3, 8)}


@layout
def qm7x(folder):
    arrays = {}
    for n in range(N):
        group = f"{n // 4 + 1}/Geom-m{n // 4 + 1}-i1-c1-{n % 4 + 1}"
        arrays |= {f"{group}/atXYZ": ramp(n, 5, 3), f"{group}/atNUM": np.arange(5), f"{group}/ePBE0+MBD": ramp(n, 1)}
    return h5(folder / "a.hdf5", arrays), N, {"atXYZ": ramp(3, 5, 3)}


@layout
def spice(folder):
    names = sorted(
        f"{a}-{b}" for a in ("ala", "arg", "asn", "asp", "cys", "gln") for b in ("gly", "his", "ile", "leu", "lys")
    )
    arrays = {f"{name}/conformations": ramp(n, 50, 9 + n, 3) for n, name in enumerate(names)}
    arrays |= {f"{name}/atomic_numbers": np.ones(9 + n, "i2") for n, name in enumerate(names)}
    arrays |= {f"{name}/smiles": np.array(["CC"], h5py.string_dtype()) for name in names}
    attrs = {f"{name}/conformations": {"units": "bohr"} for name in names}
    return h5(folder / "a.hdf5", arrays, attrs), 30, {"conformations": ramp(3, 50, 12, 3)}


@layout
def show_attend_and_tell(folder):
    path = h5(folder / "a.hdf5", {"images": ramp(0, N, 3, 16, 16, dtype="u1")}, {"/": {"captions_per_image": 5}})
    return path, N, {"images": ramp(0, N, 3, 16, 16)[3]}


@layout
def room_to_room(folder):
    keys = sorted(
        f"{scan}_{n * 2654435761 % 2**32:08x}" for scan in ("17DRP5sb8fy", "1LXtFkjw3qL") for n in range(1, 13)
    )
    attrs = {key: {"scanId": key[:11], "vfov": 60} for key in keys}
    path = h5(folder / "a.hdf5", {key: ramp(n, 36, 8) for n, key in enumerate(keys)}, attrs, compression="gzip")
    return path, 24, {"data": ramp(3, 36, 8), "scanId": "17DRP5sb8fy"}


@layout
def stead(folder):
    keys = [f"data/B0{n:02}.PB_2011{n:010}_{('EV', 'NO')[n % 2]}" for n in range(20)]
    attrs = {key: {"p_arrival_sample": 100.0 + n} for n, key in enumerate(keys)}
    path = h5(folder / "a.hdf5", {key: ramp(n, 60, 3) for n, key in enumerate(keys)}, attrs)
    return path, 20, {"data": ramp(3, 60, 3), "p_arrival_sample": 103}


@layout
def pdebench_1d(folder):
    arrays = {"tensor": ramp(0, N, 21, 64), "x-coordinate": np.linspace(0, 1, 64), "t-coordinate": np.arange(22.0)}
    return h5(folder / "a.hdf5", arrays, {"/": {"Nu": 0.01}}), N, {"tensor": ramp(0, N, 21, 64)[3]}


@layout
def pdebench_2d(folder):
    arrays = {f"{n:04}/data": ramp(n, 5, 8, 8, 2) for n in range(N)}
    arrays |= {f"{n:04}/grid/{axis}": ramp(0, 8) for n in range(N) for axis in "xyt"}
    return h5(folder / "a.h5", arrays, compression="lzf"), N, {"data": ramp(3, 5, 8, 8, 2), "grid/x": ramp(0, 8)}


@layout
def aloha(folder):
    for n in range(2):
        arrays = {"observations/images/top": ramp(n, 20, 12, 16, 3, dtype="u1"), "observations/qpos": ramp(n, 20, 14)}
        h5(folder / f"episode_{n}.hdf5", arrays | {"action": ramp(n, 20, 14)}, {"/": {"sim": True}})
    return folder, 40, {"action": ramp(0, 20, 14)[3]}


@layout
def ann_benchmarks(folder):
    arrays = {
        "train": ramp(0, 200, 25),
        "test": ramp(1, 20, 25),
        "neighbors": ramp(0, 20, 10),
        "distances": ramp(0, 20, 10),
    }
    return h5(folder / "a.hdf5", arrays, {"/": {"distance": "angular"}}), 200, {"data": ramp(0, 200, 25)[3]}


@layout
def usps(folder):
    sizes = {"train": 70, "test": 20}
    arrays = {f"{split}/data": ramp(0, n, 256) for split, n in sizes.items()}
    arrays |= {f"{split}/target": np.arange(n) % 10 for split, n in sizes.items()}
    return h5(folder / "usps.h5", arrays), 70, {"target": 3}


@layout
def galaxy10(folder):
    arrays = {"images": ramp(0, N, 16, 16, 3, dtype="u1"), "ans": np.arange(N, dtype="u1"), "redshift": ramp(0, N)}
    return h5(folder / "a.h5", arrays), N, {"ans": 3}


@pytest.mark.parametrize("write", LAYOUTS, ids=lambda write: write.__name__)
def test_a_public_layout_opens_without_options_or_by_the_advised_call(write, tmp_path):
    ds, count, wanted = write(tmp_path)
    if write.__name__ in FIRST_CALLS:
        with pytest.raises(anyrec.Error) as refusal:
            anyrec.open(ds)
        call = calls(refusal.value)[0]
        assert call == f"anyrec.open({str(ds)!r}, {FIRST_CALLS[write.__name__]})"
        ds = eval(call)
    elif not isinstance(ds, anyrec.Dataset):
        ds = anyrec.open(ds)
    assert len(ds) == count
    assert_holds(ds[3], wanted)


@pytest.mark.parametrize(("write", "field"), [(usps, "train/target"), (ann_benchmarks, "train")])
def test_fields_may_name_a_split(write, field, tmp_path):
    path, count, _ = write(tmp_path)
    ds = anyrec.open(path, fields=["train"])
    assert len(ds) == count
    assert field in ds.schema
