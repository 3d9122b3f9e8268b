"""Races of the first opening of many small files. `--scale 10` makes 200,000 of them."""

import io
import os
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

import anyrec
from benchmarks.breadth.plain import cv_encoded
from benchmarks.breadth.races import Inputs, Race, empty_cache, made, workload

FILES, RECORDS = 20_000, 50_000
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
SHAPES = {  # the files of one sample
    "classes": ["n{label:04}/img_{at}.jpg"],
    "flat": ["img_{at:06}.jpg"],
    "pairs": ["images/{at:06}.jpg", "masks/{at:06}.png"],
    "stems": ["{at:06}.jpg", "{at:06}.cls"],
}


def files_of(inputs: Inputs, shape: str) -> Iterator[tuple[str, bytes]]:
    pixels = np.zeros((8, 8, 3), np.uint8)
    contents = {"jpg": cv_encoded(pixels, ".jpg"), "png": cv_encoded(pixels[:, :, 0], ".png"), "cls": b"1"}
    for at in range(inputs.count(FILES) // len(SHAPES[shape])):
        for name in SHAPES[shape]:
            yield name.format(at=at, label=at % 100), contents[name[-3:]]


def write_folder(path: Path, files: Iterator[tuple[str, bytes]]) -> None:
    for name, data in files:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)


def write_zip(path: Path, files: Iterator[tuple[str, bytes]]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files:
            archive.writestr(name, data)


def write_tar(path: Path, files: Iterator[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w") as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def has_extension(name: str, extensions: str | tuple[str, ...]) -> bool:
    return name.lower().endswith(extensions if isinstance(extensions, str) else tuple(extensions))


def scan_folder(root: Path) -> Any:
    """Takes the steps of torchvision's ImageFolder. Without folders, all files are one class."""

    def is_picture(path: str) -> bool:
        return has_extension(path, EXTENSIONS)

    samples = []
    classes = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    for label, name in enumerate(classes or [""]):
        for folder, _, names in sorted(os.walk(os.path.join(root, name), followlinks=True)):
            paths = (os.path.join(folder, file) for file in sorted(names))
            samples += [(path, label) for path in paths if is_picture(path)]
    return samples, [label for _, label in samples]


def scan_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return archive.infolist()


def scan_tar(path: Path) -> Any:
    with tarfile.open(path) as archive:
        return archive.getmembers()


def race(inputs: Inputs, path: Path, scan: Any) -> Race:
    def ours():
        with empty_cache(inputs), anyrec.open(path) as ds:
            return len(ds)

    return Race(lambda: len(scan(path)), ours, 1, same=False)


def first_open(inputs, shape, kind, write, scan):
    path_of = made(f"first_{kind}_{shape}.{kind}".removesuffix(".folder"))
    return race(inputs, path_of(lambda inputs, path, _: write(path, files_of(inputs, shape)))(inputs), scan)


WAYS = {"folder": (write_folder, scan_folder), "zip": (write_zip, scan_zip), "tar": (write_tar, scan_tar)}
for kind, (write, scan) in WAYS.items():
    for shape in SHAPES:
        workload(f"open.{kind}_{shape}_first", shape=shape, kind=kind, write=write, scan=scan)(first_open)


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def nested(number: int, data: bytes) -> bytes:
    """A field of a protobuf message, of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data


@made("first_examples.tfrecord")
def examples(inputs, path, rng):
    with path.open("wb") as file:
        for at in range(inputs.count(RECORDS)):
            label = nested(3, nested(1, bytes([at % 100])))
            text = nested(1, nested(1, b"word " * int(rng.integers(1, 12))))
            features = [nested(1, name) + nested(2, value) for name, value in [(b"label", label), (b"text", text)]]
            record = nested(1, b"".join(nested(1, feature) for feature in features))
            size = len(record).to_bytes(8, "little")
            file.write(size + masked_crc(size) + record + masked_crc(record))


def scan_records(path: Path) -> list[int]:
    offsets = []
    with path.open("rb") as file:
        while head := file.read(12):
            offsets.append(file.seek(int.from_bytes(head[:8], "little") + 4, os.SEEK_CUR))
    return offsets


@workload("open.tfrecord_examples_first")
def first_open_of_records(inputs):
    return race(inputs, examples(inputs), scan_records)
