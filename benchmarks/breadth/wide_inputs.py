"""Writes folders, archives, tables, annotations and recordings, each with its format's own tools."""

import csv
import json
import tarfile
import zipfile

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from tfrecord.writer import TFRecordWriter

from benchmarks.breadth.inputs import features, tiny_folder, tokens
from benchmarks.breadth.plain import encoded
from benchmarks.breadth.races import made

RATE, EPISODE = 16000, 100
CLASSES = [f"class{label}" for label in range(10)]


@made("photo_folder")
def photo_folder(inputs, path, rng):
    for at in range(inputs.count(100)):
        (folder := path / CLASSES[at % 10]).mkdir(parents=True, exist_ok=True)
        (folder / f"{at}.jpg").write_bytes(encoded(inputs.picture(rng, 375, 500), "JPEG", quality=90))


def labelled_files(folder):
    return [(file, CLASSES.index(file.parent.name)) for file in sorted(folder.glob("*/*"), key=str)]


def pictures(inputs, size):
    return labelled_files({"tiny": tiny_folder, "photos": photo_folder}[size](inputs))


def tar_file(inputs, size):
    @made(f"tar_{size}.tar")
    def write(inputs, path, rng):
        label_file = inputs.fresh("label")
        with tarfile.open(path, "w") as tar:
            for at, (file, label) in enumerate(pictures(inputs, size)):
                label_file.write_text(str(label))
                tar.add(file, f"{at:07}{file.suffix}")
                tar.add(label_file, f"{at:07}.cls")

    return write(inputs)


def zip_file(inputs, size):
    @made(f"zip_{size}.zip")
    def write(inputs, path, rng):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file, label in pictures(inputs, size):
                archive.write(file, f"{CLASSES[label]}/{file.name}")

    return write(inputs)


def sentence(rng):
    return {"text": rng.integers(97, 123, rng.integers(20, 200), np.uint8).tobytes().decode(), "label": 3}


def rows(inputs, rng, kind):
    if kind == "photos":
        return [{"image": file.read_bytes(), "label": label} for file, label in pictures(inputs, kind)]
    count, row = {"numbers": (4000, features), "text": (4000, sentence), "tokens": (500, tokens)}[kind]
    return [row(rng) for _ in range(inputs.count(count))]


def write_parquet(path, samples):
    pq.write_table(pa.Table.from_pylist(samples), path, row_group_size=1000)


def write_arrow(path, samples):
    table = pa.Table.from_pylist(samples)
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, 1000)


def write_jsonl(path, samples):
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def write_tfrecord(path, samples):
    kinds = {"image": "byte", "x": "float", "label": "int"}
    writer = TFRecordWriter(str(path))
    for sample in samples:
        writer.write({name: (value, kinds[name]) for name, value in sample.items()})
    writer.close()


def rows_file(inputs, kind, suffix):
    writers = {"parquet": write_parquet, "arrow": write_arrow, "jsonl": write_jsonl, "tfrecord": write_tfrecord}

    @made(f"wide_{suffix}_{kind}.{suffix}")
    def write(inputs, path, rng):
        writers[suffix](path, rows(inputs, rng, kind))

    return write(inputs)


@made("npz_rows.npz")
def rows_npz(inputs, path, rng):
    np.savez(path, x=rng.random((inputs.count(4000), 100), "f4"), label=rng.integers(10, size=inputs.count(4000)))


@made("npy_large.npy")
def large_npy(inputs, path, rng):
    np.save(path, rng.random((inputs.count(40), 512, 256), "f4"))


@made("listed_folder")
def listed_folder(inputs, path, rng):
    (path / "images").mkdir(parents=True)
    with (path / "train.csv").open("w") as stream:
        table = csv.writer(stream)
        table.writerow(["path", "label", "score", "text"])
        for at, (file, label) in enumerate(pictures(inputs, "tiny")):
            (path / "images" / f"{at}.png").hardlink_to(file)
            table.writerow([f"images/{at}.png", label, rng.random(), sentence(rng)["text"]])


def annotated(inputs, rng, folder):
    """Writes small pictures, and yields each one's number, size, and objects as (class, x, y, width, height)."""
    folder.mkdir(parents=True)
    for at in range(inputs.count(1000)):
        pixels = inputs.picture(rng, 64, 64)
        (folder / f"{at}.jpg").write_bytes(encoded(pixels, "JPEG"))
        objects = [(int(rng.integers(10)), *rng.integers(4, 32, 4).tolist()) for _ in range(rng.integers(1, 14))]
        yield at, len(pixels), objects


@made("coco_folder")
def coco_folder(inputs, path, rng):
    images, objects = [], []
    for at, side, found in annotated(inputs, rng, path / "images"):
        images.append({"id": at, "file_name": f"{at}.jpg", "height": side, "width": side})
        for label, *box in found:
            objects.append({"id": len(objects), "image_id": at, "category_id": label, "bbox": box})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    (path / "coco.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))


@made("yolo_folder")
def yolo_folder(inputs, path, rng):
    (path / "labels").mkdir(parents=True)
    (path / "data.yaml").write_text(f"names: {CLASSES}\n")
    for at, side, found in annotated(inputs, rng, path / "images"):
        lines = [(label, *np.divide([x + w / 2, y + h / 2, w, h], side)) for label, x, y, w, h in found]
        np.savetxt(path / "labels" / f"{at}.txt", lines, "%g")


@made("episodes.h5")
def episodes_h5(inputs, path, rng):
    count = inputs.count(40) * EPISODE
    with h5py.File(path, "w") as file:
        file["action"], file["episode"] = rng.random((count, 14), "f4"), np.arange(count) // EPISODE


@made("scene.h5")
def scene_h5(inputs, path, rng):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rng.random((inputs.count(32) * 64, 1024), "f4"), chunks=(64, 64))


def sound_folder(inputs, suffix):
    count, seconds = {"wav": (300, 1), "flac": (20, 15)}[suffix]

    @made(f"{suffix}_folder")
    def write(inputs, path, rng):
        for at in range(inputs.count(count)):
            (folder := path / CLASSES[at % 2]).mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / f"{at}.{suffix}", rng.normal(0, 0.05, seconds * RATE), RATE)

    return write(inputs)


@made("mp4_folder")
def video_folder(inputs, path, rng):
    for at in range(inputs.count(8)):
        (folder := path / CLASSES[at % 2]).mkdir(parents=True, exist_ok=True)
        pixels = inputs.picture(rng, 300, 400)
        with av.open(folder / f"{at}.mp4", "w") as video:
            stream = video.add_stream("libx264", 25, {"preset": "veryfast"}, width=224, height=160)
            for step in range(32):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[step : step + 160, :224].copy())))
            video.mux(stream.encode())
