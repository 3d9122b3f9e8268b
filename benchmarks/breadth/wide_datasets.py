"""Those inputs, with anyrec's options for each and the plain code that opens it."""

import csv
import io
import json
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from tfrecord import example_pb2

import anyrec
from benchmarks.breadth import wide_inputs as files
from benchmarks.breadth.datasets import DATASETS
from benchmarks.breadth.inputs import tiny_folder
from benchmarks.breadth.plain import decoded
from benchmarks.breadth.races import Inputs, Pair


class Plain(NamedTuple):
    """A dataset that plain code has opened."""

    stored: Callable[[int], dict[str, Any]]  # a sample, with its files not decoded
    labels: Callable[[], Any] | None = None

    def get(self, at: int) -> dict[str, Any]:
        sample = self.stored(at)
        return sample | {name: DECODERS[name](sample[name]) for name in sample if name in DECODERS}


class Case(NamedTuple):
    path_of: Callable[[Inputs], Path]
    plain: Callable[[Path], Plain]
    turn: int
    options: dict[str, Any] = {}
    ragged: bool = False

    def pair(self, inputs: Inputs) -> Pair:
        path = self.path_of(inputs)
        return Pair(anyrec.open(path, **self.options), self.plain(path).get, self.turn, self.ragged)


def sound(data: bytes) -> np.ndarray:
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T


def frames(data: bytes) -> np.ndarray:
    with av.open(io.BytesIO(data)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


DECODERS = {"image": decoded, "wav": sound, "flac": sound, "mp4": frames}


def folder(path, field="image"):
    paths, labels = zip(*files.labelled_files(path), strict=True)
    return Plain(lambda at: {field: paths[at].read_bytes(), "label": labels[at]}, lambda: np.array(labels))


def tar(path):
    archive = tarfile.open(path)  # noqa: SIM115
    members = archive.getmembers()

    def label(at):
        return int(archive.extractfile(members[2 * at + 1]).read())

    return Plain(
        lambda at: {"image": archive.extractfile(members[2 * at]).read(), "label": label(at)},
        lambda: np.array([label(at) for at in range(len(members) // 2)]),
    )


def zipped(path):
    archive = zipfile.ZipFile(path)
    names = sorted(archive.namelist())
    labels = [files.CLASSES.index(name.partition("/")[0]) for name in names]
    return Plain(lambda at: {"image": archive.read(names[at]), "label": labels[at]}, lambda: np.array(labels))


def row(table, at):
    cells = {name: table[name][at] for name in table.column_names}
    return {name: np.array(c.values) if isinstance(c, pa.ListScalar) else c.as_py() for name, c in cells.items()}


def parquet(path):
    return Plain(partial(row, pq.read_table(path)), lambda: pq.read_table(path, columns=["label"])[0].to_numpy())


def arrow(path):
    table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
    return Plain(partial(row, table), lambda: table["label"].to_numpy())


def records(lines, parse):
    return Plain(lambda at: parse(lines[at]), lambda: np.array([parse(line)["label"] for line in lines]))


def jsonl(path):
    return records(path.read_bytes().splitlines(), json.loads)


def example(record):
    found = example_pb2.Example.FromString(record).features.feature
    label = found["label"].int64_list.value[0]
    if "image" in found:
        return {"image": found["image"].bytes_list.value[0], "label": label}
    return {"x": np.array(found["x"].float_list.value, "f4"), "label": label}


def tfrecord(path):
    found = []
    with path.open("rb") as stream:
        while header := stream.read(12):
            found.append(stream.read(int.from_bytes(header[:8], "little") + 4)[:-4])
    return records(found, example)


def npz(path):
    arrays = dict(np.load(path))
    return Plain(lambda at: {name: array[at].copy() for name, array in arrays.items()}, lambda: np.load(path)["label"])


def npy(path):
    array = np.load(path, mmap_mode="r")
    return Plain(lambda at: {"data": np.array(array[at])})


def listed(path):
    with (path / "train.csv").open() as stream:
        rows = list(csv.reader(stream))[1:]

    def stored(at):
        name, label, score, text = rows[at]
        return {"image": (path / name).read_bytes(), "label": int(label), "score": float(score), "text": text}

    return Plain(stored, lambda: np.array([int(cells[1]) for cells in rows]))


def coco(path):
    content, objects = json.loads((path / "coco.json").read_bytes()), defaultdict(list)
    for found in content["annotations"]:
        objects[found["image_id"]].append(found)

    def stored(at):
        image = content["images"][at]
        boxes = np.array([found["bbox"] for found in objects[image["id"]]], "f4")
        boxes[:, 2:] += boxes[:, :2]
        classes = np.array([found["category_id"] for found in objects[image["id"]]])
        return {"image": (path / "images" / image["file_name"]).read_bytes(), "boxes": boxes, "classes": classes}

    return Plain(stored)


class Yolo(Plain):
    def get(self, at):
        sample = super().get(at)
        centres, sides = np.hsplit(sample["boxes"] * np.tile(sample["image"].shape[1::-1], 2), 2)
        return sample | {"boxes": np.hstack([centres - sides / 2, centres + sides / 2]).astype("f4")}


def yolo(path):
    paths = sorted(path.glob("images/*"), key=lambda file: int(file.stem))

    def stored(at):
        lines = np.array((path / "labels" / f"{paths[at].stem}.txt").read_text().split(), float).reshape(-1, 5)
        return {"image": paths[at].read_bytes(), "boxes": lines[:, 1:], "classes": lines[:, 0].astype(int)}

    return Yolo(stored)


def rows_case(plain, kind, turn):
    return Case(partial(files.rows_file, kind=kind, suffix=plain.__name__), plain, turn, ragged=kind == "tokens")


def recordings(path_of, field, role, turn):
    return Case(path_of, partial(folder, field=field), turn, {"roles": {field: role}})


CASES = {
    "folder_tiny": Case(tiny_folder, folder, 512),
    "folder_photos": Case(files.photo_folder, folder, 32),
    "tar_tiny": Case(partial(files.tar_file, size="tiny"), tar, 512),
    "tar_photos": Case(partial(files.tar_file, size="photos"), tar, 32),
    "zip_tiny": Case(partial(files.zip_file, size="tiny"), zipped, 512),
    "zip_photos": Case(partial(files.zip_file, size="photos"), zipped, 32),
    "parquet_features": rows_case(parquet, "numbers", 1024),
    "parquet_sentences": rows_case(parquet, "text", 1024),
    "parquet_photos": rows_case(parquet, "photos", 32),
    "arrow_tokens": rows_case(arrow, "tokens", 512),
    "arrow_photos": rows_case(arrow, "photos", 32),
    "tfrecord_features": rows_case(tfrecord, "numbers", 1024),
    "tfrecord_photos": rows_case(tfrecord, "photos", 32),
    "jsonl_sentences": rows_case(jsonl, "text", 1024),
    "jsonl_tokens": rows_case(jsonl, "tokens", 256),
    "npz_rows": Case(files.rows_npz, npz, 1024),
    "npy_large": Case(files.large_npy, npy, 32),
    "csv": Case(files.listed_folder, listed, 512, {"table": "train.csv"}),
    "coco": Case(files.coco_folder, coco, 256, {"table": "coco.json", "fields": ["image", "boxes", "classes"]}, True),
    "yolo": Case(files.yolo_folder, yolo, 256, ragged=True),
    "wav": recordings(partial(files.sound_folder, suffix="wav"), "wav", "audio", 128),
    "flac": recordings(partial(files.sound_folder, suffix="flac"), "flac", "audio", 8),
    "mp4": recordings(files.video_folder, "mp4", "video", 2),
}
DATASETS |= {name: case.pair for name, case in CASES.items()}
