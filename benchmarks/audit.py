"""Measures what `anyrec audit` finds among planted copies and Fashion-MNIST's own splits, and how it scales."""

import argparse
import gzip
import io
import json
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
from harness import anyrec_command, isolate, made
from PIL import Image

import anyrec
from run import probe

DATA = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
BILINEAR, BICUBIC, LANCZOS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS
COPIES = {  # side, filter and JPEG quality
    "JPEG 90": (28, BILINEAR, 90),
    "JPEG 75": (28, BILINEAR, 75),
    "JPEG 50": (28, BILINEAR, 50),
    "56 px": (56, BILINEAR, None),
    "40 px, JPEG 75": (40, BICUBIC, 75),
    "24 px": (24, BILINEAR, None),
    "20 px, JPEG 75": (20, LANCZOS, 75),
    "14 px": (14, BILINEAR, None),
}
HARDER = {"JPEG 30": (28, BILINEAR, 30), "32 px, nearest neighbour": (32, Image.Resampling.NEAREST, None)}


def fashion(prefix):
    images = np.frombuffer(gzip.decompress((DATA / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    return images.reshape(-1, 28, 28), gzip.decompress((DATA / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]


def copy_of(pixels, side=28, resample=BILINEAR, quality=None):
    stream = io.BytesIO()
    Image.fromarray(pixels).resize((side, side), resample).save(stream, "JPEG" if quality else "PNG", quality=quality)
    return stream.getvalue()


def write(path, prefix, copies=(), each=0, limit=None):
    """A copy's key is its original's, a slash and how it was made."""
    images, labels = fashion(prefix)
    with anyrec.Writer(path, classes=CLASSES) as writer:
        for at, pixels in enumerate(images[:limit]):
            writer.write({"image": copy_of(pixels), "label": labels[at]}, f"{at}")
        for at, name in enumerate(list(copies) * each):
            writer.write({"image": copy_of(images[at], *copies[name]), "label": labels[at]}, f"{at}/{name}")


def audit(*arguments):
    return json.loads(subprocess.run(anyrec_command("audit", *arguments, "--json"), stdout=subprocess.PIPE).stdout)


def planted(report, each):
    """The share of each kind of copy that was paired with its original, and the pairs of different originals."""
    pairs = [(pair["a"]["key"], *pair["b"]["key"].partition("/")[::2]) for pair in report["duplicates"]]
    found = Counter(kind for first, original, kind in pairs if first == original)
    others = sum(first.partition("/")[0] != original for first, original, _ in pairs)
    return {name: count / each for name, count in found.items()}, others


def tally(pairs):
    samples = {side: len({pair[side]["key"] for pair in pairs}) for side in "ab"}
    return Counter(pair["kind"] for pair in pairs) | Counter(
        labels_differ=sum(p["labels_differ"] for p in pairs), **samples
    )


def blends(path, count):
    """As many different pictures as wanted, which lie as close together as the real ones."""
    images, rng = fashion("train")[0], np.random.default_rng(0)
    with anyrec.Writer(path) as writer:
        for one, two in rng.integers(len(images), size=(count, 2)).tolist():
            writer.write({"image": copy_of(images[one] // 2 + images[two] // 2, quality=90), "label": one % 10})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000], help="for time and memory")
    sizes = parser.parse_args().sizes
    isolate()
    train, test = (made(f"fashion_{n}.lmdb", lambda path, n=n: write(path, n)) for n in ("train", "t10k"))
    mixed = made("fashion_planted.rec", lambda path: write(path, "train", COPIES | HARDER, 500))
    print("found, and other pairs:", *planted(audit(mixed), 500))
    report = audit(train, test, "--html", train.with_suffix(".html"), "--overwrite")
    print("within train:", tally(report["duplicates"]), "\nbetween train and test:", tally(report["leaks"]))
    for size in sizes:
        print(size, probe("command", "audit", made(f"blends_{size}.rec", lambda path, n=size: blends(path, n))))


if __name__ == "__main__":
    main()
