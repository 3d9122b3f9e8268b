"""Crosses those datasets, and views, with the interfaces."""

import contextlib
import pickle
from functools import partial

import cv2
import h5py
import numpy as np
import soundfile

import anyrec
from anyrec import ops
from benchmarks.breadth import wide_inputs as files
from benchmarks.breadth.datasets import DATASETS
from benchmarks.breadth.interfaces import index, loader, through, torch_loader
from benchmarks.breadth.plain import last, numbered, write_lmdb
from benchmarks.breadth.races import WORKLOADS, Pair, Race, empty_cache, workload
from benchmarks.breadth.wide_datasets import CASES


def selected(ds, get):
    kept = np.arange(len(ds))[::-2]
    return ds.select(kept), lambda at: get(kept[at])


def filtered(ds, get):
    kept = np.flatnonzero(ds.column("label") < 5)
    return ds.filter(label=lambda labels: labels < 5), lambda at: get(kept[at])


def joined(ds, get):
    count = len(ds)
    return anyrec.concat([ds] * 8), lambda at: get(at % count)


def paired(ds, get):
    def both(at):
        return {f"{side}_{name}": value for side in "ab" for name, value in get(at).items()}

    return anyrec.zip(a=ds, b=ds), both


def weighted(ds, get):
    weights = np.linspace(0, 1, len(ds))
    return ds.with_columns(weight=weights), lambda at: get(at) | {"weight": weights[at]}


def mapped(ds, get):
    def doubled(sample):
        return sample | {"x": sample["x"] * 2}

    return ds.map(doubled), lambda at: doubled(get(at))


def view(inputs, change):
    """Of small rows, where a view's own cost shows most."""
    ds, get, turn, _ = DATASETS["rows"](inputs)
    return Pair(*change(ds, get), turn)


def windows(inputs):
    path = files.episodes_h5(inputs)
    actions = h5py.File(path)["action"]

    def get(at):
        episode = at // files.EPISODE
        steps = actions[at : min(at + 16, (episode + 1) * files.EPISODE)]
        offsets = np.arange(16)
        window = steps[np.minimum(offsets, len(steps) - 1)]
        return {"action": window, "episode": episode, "action_padding": offsets >= len(steps)}

    return Pair(anyrec.open(path).windows({"action": range(16)}, within="episode"), get, 512)


def patches(inputs):
    path = files.scene_h5(inputs)
    scene = h5py.File(path, rdcc_nbytes=0)["x"]

    def get(at):
        top, left = corner = np.array(divmod(at, scene.shape[1] // 64)) * 64
        return {"x": scene[top : top + 64, left : left + 64], "corner": corner}

    return Pair(anyrec.open(path, sample_axis="file").patches((64, 64)), get, 256)


VIEWS = {
    change.__name__: partial(view, change=change) for change in (selected, filtered, joined, paired, weighted, mapped)
}
VIEWS |= {"windows": windows, "patches": patches}
DATASETS |= VIEWS


def opening(inputs, case, first):
    path = case.path_of(inputs)

    def ours():
        with empty_cache(inputs) if first else contextlib.nullcontext(), anyrec.open(path, **case.options) as ds:
            return ds[0]

    return Race(lambda: case.plain(path).get(0), ours, 1)


def column(inputs, case):
    ds, plain = case.pair(inputs).ds, case.plain(case.path_of(inputs))
    return Race(plain.labels, empty_cache(inputs)(lambda: ds.column("label")), len(ds))


def verify(inputs, case):
    path, count = case.path_of(inputs), len(case.pair(inputs).ds)

    def plain():
        return last(map(case.plain(path).get, range(count))) is not None

    return Race(plain, lambda: anyrec.verify(path, **case.options).ok, count)


def convert(inputs, case):
    path, count = case.path_of(inputs), len(case.pair(inputs).ds)

    def plain():
        write_lmdb(inputs.fresh("out"), numbered(map(pickle.dumps, map(case.plain(path).stored, range(count)))))

    return Race(plain, lambda: anyrec.convert(path, inputs.fresh("out.lmdb"), **case.options), count, same=False)


READING = {"index": index, "torch0": partial(torch_loader, workers=0), "loader32": loader}
WHOLE = {
    "open.{}_first": partial(opening, first=True),
    "open.{}_again": partial(opening, first=False),
    "command.verify_{}": verify,
    "command.convert_{}": convert,
}
LABELLED = "folder_tiny tar_tiny zip_tiny parquet_features arrow_tokens tfrecord_features jsonl_sentences npz_rows csv"

for name in [*CASES, *VIEWS]:
    WORKLOADS |= {f"{prefix}.{name}": partial(through, interface=way, name=name) for prefix, way in READING.items()}
for name, case in CASES.items():
    WORKLOADS |= {title.format(name): partial(way, case=case) for title, way in WHOLE.items()}
WORKLOADS |= {f"column.{name}": partial(column, case=CASES[name]) for name in LABELLED.split()}


@workload("resize.coco", name="coco")
@workload("resize.yolo", name="yolo")
def moved_boxes(inputs, name):
    pair, rng = DATASETS[name](inputs), np.random.default_rng(0)

    def get(at):
        sample = pair.get(at)
        image, boxes = cv2.resize(sample["image"], (48, 48)), sample["boxes"] * (48 / len(sample["image"]))
        if rng.random() < 0.5:
            image, boxes[:, ::2] = cv2.flip(image, 1), 48 - boxes[:, 2::-2]
        return sample | {"image": image, "boxes": boxes}

    steps = {("image", "boxes"): [ops.Resize((48, 48)), ops.RandomFlip()]}
    return loader(pair._replace(get=get), inputs.picks(pair.turn, len(pair.ds)), ops=steps)


@workload("crop.wav", name="wav")
@workload("crop.flac", name="flac")
def spans(inputs, name):
    """Half a second, which the plain way seeks too."""
    pair, rng, length = DATASETS[name](inputs), np.random.default_rng(0), files.RATE // 2
    listed = files.labelled_files(files.sound_folder(inputs, name))

    def get(at):
        with soundfile.SoundFile(listed[at][0]) as sound:
            sound.seek(rng.integers(sound.frames - length))
            return {name: sound.read(length, "float32", always_2d=True).T, "label": listed[at][1]}

    return loader(
        pair._replace(get=get), inputs.picks(64, len(pair.ds)), same=False, ops={name: ops.RandomSpan(length)}
    )


@workload("crop.mp4")
def clips(inputs):
    pair = DATASETS["mp4"](inputs)
    plain = pair._replace(get=lambda at: (sample := pair.get(at)) | {"mp4": sample["mp4"][:16:2, :112, :112]})
    return loader(plain, [0, 1], same=False, ops={"mp4": [ops.Frames(8, stride=2), ops.RandomCrop(112)]})
