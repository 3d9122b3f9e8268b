#!/usr/bin/env python3
"""Write a benchmark workload as a class-folder tree, cut from real photographs.

    faces    20,000 JPEG, 112x112, quality 95      (the size of aligned face sets)
    photos    3,000 JPEG, about 500x375, quality 90 (the size of ImageNet)
    masks    10,000 PNG, 224x224, five class ids

The photographs are those that scikit-image and scikit-learn ship. Needs numpy, Pillow and
those two packages (`pip install --no-deps` is enough: only their data files are read).
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

COUNTS = {"faces": 20_000, "photos": 3_000, "masks": 10_000}
CLASSES = 100
PHOTOGRAPHS = {
    "skimage": [
        "data/astronaut.png",
        "data/chelsea.png",
        "data/coffee.png",
        "data/rocket.jpg",
        "data/motorcycle_left.png",
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


def photographs() -> list[Image.Image]:
    found = []
    for package, names in PHOTOGRAPHS.items():
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            raise SystemExit(f"{package} is not installed; see --help")
        found += [Image.open(Path(spec.origin).parent / name).convert("RGB") for name in names]
    return found


def crop(photo: Image.Image, size: tuple[int, int], least: float, rng: np.random.Generator) -> Image.Image:
    """A random window of `photo`, at least `least` of the largest that fits, scaled to `size`."""
    scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(least, 1)
    width, height = int(size[0] * scale), int(size[1] * scale)
    x, y = int(rng.integers(photo.width - width + 1)), int(rng.integers(photo.height - height + 1))
    return photo.resize(size, Image.Resampling.BICUBIC, box=(x, y, x + width, y + height))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=COUNTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-n", type=int, help="number of pictures (default: the workload's own)")
    args = parser.parse_args()
    rng, photos = np.random.default_rng(0), photographs()
    for i in range(args.n or COUNTS[args.workload]):
        photo = photos[rng.integers(len(photos))]
        stem = args.folder / f"class{i % CLASSES:03d}" / f"{i:07d}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        if args.workload == "faces":
            crop(photo, (112, 112), 0.3, rng).save(f"{stem}.jpg", quality=95)
        elif args.workload == "photos":
            size = int(rng.integers(480, 521)), int(rng.integers(355, 396))
            crop(photo, size, 0.8, rng).save(f"{stem}.jpg", quality=90)
        else:
            grey = crop(photo, (224, 224), 0.3, rng).convert("L").filter(ImageFilter.GaussianBlur(5))
            grey.point(lambda value: value // 52).save(f"{stem}.png")


if __name__ == "__main__":
    main()
