"""Packs Fashion-MNIST into three formats, trains a small model from each, and compares their batches.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research. Debian ships it as
`dataset-fashion-mnist`.
"""

import argparse
import gzip
import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import anyrec

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
SUFFIXES = [".lmdb", ".rec", ".mat"]


def unpack(data, prefix, folder, limit):
    """From the original files to class folders of PNGs."""
    images = np.frombuffer(gzip.decompress((data / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = gzip.decompress((data / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for name in CLASSES:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (image, label) in enumerate(zip(images.reshape(-1, 28, 28)[:limit], labels)):
        Image.fromarray(image).save(folder / CLASSES[label] / f"{number:05d}.png")


def pack(folder):
    for suffix in (".lmdb", ".rec"):
        subprocess.run([sys.executable, "-m", "anyrec", "pack", folder, f"{folder}{suffix}", "--overwrite"], check=True)
    packed = anyrec.open(f"{folder}.lmdb")
    with anyrec.Writer(f"{folder}.mat", classes=packed.classes, overwrite=True) as writer:
        for key, sample in zip(packed.keys, packed):  # decoded, so MATLAB sees a 60000x28x28 array
            writer.write(sample, key)


def train(train_path, test_path, epochs):
    """The test accuracy, and a digest of every training batch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, len(CLASSES))),
    )
    training, testing = (anyrec.open(path).as_tuple("image", "label") for path in (train_path, test_path))
    loader = anyrec.torch.Loader(training, 128, shuffle=True, ops={"image": anyrec.ops.RandomFlip()})
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, epochs * len(loader))
    digest = hashlib.sha256()
    for _ in range(epochs):
        for images, labels in loader:
            digest.update(images.numpy().tobytes() + labels.numpy().tobytes())
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[:, None] / 255), labels).backward()
            optimiser.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        hits = sum((model(x[:, None] / 255).argmax(1) == y).sum().item() for x, y in anyrec.torch.Loader(testing, 1000))
    return hits / len(testing), digest.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the pictures and the packed datasets go")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--limit", type=int, help="use only this many pictures of each split")
    args = parser.parse_args()
    if not args.data.is_dir():
        sys.exit(f"{args.data} is missing; install dataset-fashion-mnist, or pass --data")

    for split, prefix in (("train", "train"), ("test", "t10k")):
        unpack(args.data, prefix, args.folder / split, args.limit)
        pack(args.folder / split)
    digests = set()
    for suffix in SUFFIXES:
        accuracy, digest = train(args.folder / f"train{suffix}", args.folder / f"test{suffix}", args.epochs)
        print(f"{suffix:6} test accuracy {accuracy:.2%}, batches {digest[:16]}", flush=True)
        digests.add(digest)
    if len(digests) > 1:
        sys.exit("the formats gave different batches")
    print("the three formats gave identical batches")


if __name__ == "__main__":
    main()
