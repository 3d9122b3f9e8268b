"""The main job in a temporary folder: pack pictures, index them, and load shuffled batches from three formats."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import anyrec

COUNT = 4000


def draw_pictures(folder):
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        path = folder / f"class{number % 10}" / f"{number:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).resize((112, 112)).save(path, quality=95)


def run(*arguments):
    print("\n$ anyrec", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "anyrec", *arguments], check=True)


def main():
    draw_pictures(Path("pictures"))
    run("pack", "pictures", "demo.lmdb")
    run("pack", "pictures", "demo.rec")
    run("index", "demo.rec")
    run("info", "demo.rec")

    with anyrec.Writer("demo.mat") as writer:  # decoded arrays, as MATLAB users keep them
        for sample in anyrec.open("demo.lmdb"):
            writer.write(sample)

    print("\nA shuffled epoch in batches of 256:")
    for name in ("demo.lmdb", "demo.rec", "demo.mat"):
        loader = anyrec.Loader(anyrec.open(name), 256, shuffle=True)
        start = time.perf_counter()
        count = sum(len(batch["image"]) for batch in loader)
        print(f"  {name:10} {count} samples, {count / (time.perf_counter() - start):>7,.0f} a second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["ANYREC_CACHE"] = f"{scratch}/cache"
        main()
