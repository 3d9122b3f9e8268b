"""A tour in a temporary folder: pack an LMDB, index a RecordIO file, load MATLAB arrays, and train on a recipe."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image

import anyrec
from anyrec import ops

COUNT, CLASSES = 2000, 10


def draw_pictures(folder):
    """Noise, with a tint for each class."""
    rng = np.random.default_rng(0)
    tints = rng.integers(0, 96, (CLASSES, 3))
    for number in range(COUNT):
        path = folder / f"class{number % CLASSES}" / f"{number:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = rng.integers(0, 160, (14, 14, 3)) + tints[number % CLASSES]
        Image.fromarray(coarse.astype(np.uint8)).resize((112, 112)).save(path, quality=95)


def run(*arguments):
    print("$ anyrec", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "anyrec", *arguments], check=True)


def time_an_epoch(name, batch_size):
    with anyrec.open(name) as ds:
        loader = anyrec.Loader(ds, batch_size, shuffle=True, with_index=True)
        start = time.perf_counter()
        count = sum(len(batch["index"]) for batch in loader)
    print(f"a shuffled epoch of {name}: {count} samples, {count / (time.perf_counter() - start):,.0f} a second")


def pack_an_lmdb():
    """1. Pack a folder of images into an LMDB, and read one by its path."""
    draw_pictures(Path("pictures"))
    run("pack", "pictures", "demo.lmdb")
    with anyrec.open("demo.lmdb") as ds:
        print("class3/00003.jpg has the shape", ds.by_key("class3/00003.jpg")["image"].shape)
    time_an_epoch("demo.lmdb", 256)


def index_a_recordio_file():
    """2. Give a RecordIO file its index back, without MXNet."""
    run("convert", "demo.lmdb", "demo.rec")
    Path("demo.idx").unlink()
    run("index", "demo.rec")
    time_an_epoch("demo.rec", 256)


def load_matlab_arrays():
    """3. Load the heatmaps of a MATLAB v7.3 file, as for DLoc."""
    rng = np.random.default_rng(0)
    shapes = {"features_wo_offset": (4, 40, 90), "features_w_offset": (4, 40, 90), "labels_gaussian_2d": (40, 90)}
    with anyrec.Writer("demo.mat") as writer:
        for _ in range(500):
            writer.write({name: rng.random(shape, np.float32) for name, shape in shapes.items()})
    run("info", "demo.mat")
    time_an_epoch("demo.mat", 32)


def train():
    """4. Train on ImageNet's recipe. The model is a linear one on mean colours, so that numpy is enough."""
    recipe = [
        ops.RandomResizedCrop(96, interpolation="bicubic"),
        ops.RandomFlip(),
        ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    with anyrec.open("demo.lmdb") as ds:
        fit(anyrec.Loader(ds.as_tuple("image", "label"), 50, shuffle=True, ops={"image": recipe}))


def fit(loader):
    weights = np.zeros((4, CLASSES))
    for epoch in range(3):
        right = 0
        for images, labels in loader:
            features = np.column_stack([images.mean(axis=(2, 3)), np.ones(len(images))])
            scores = np.exp(features @ weights)
            errors = scores / scores.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]
            weights -= 3 * features.T @ errors / len(images)
            right += (scores.argmax(axis=1) == labels).sum()
        print(f"epoch {epoch}: accuracy {right / COUNT:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # Windows cannot remove the current folder
        os.environ["ANYREC_CACHE"] = f"{scratch}/cache"
        for job in (pack_an_lmdb, index_a_recordio_file, load_matlab_arrays, train):
            print(f"\n{job.__doc__}\n", flush=True)
            job()
