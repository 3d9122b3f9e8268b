"""Race the recipes for annotated pictures against torchvision's own way, in interleaved turns of one epoch.

Run it from the repository's root, in an environment with anyrec[coco] and torchvision, on a tree of JPEG photos:

    python -m benchmarks.annotated PHOTOS [RACE ...]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import anyrec
from anyrec import ops
from anyrec.torch import Loader
from tests.example_files import write_annotated

TURNS = 5
CORES = len(os.sched_getaffinity(0))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZES = [(512, 512), (448, 576), (576, 448)]
SCALED = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def usual(dataset, batch_size, **options):
    return torch.utils.data.DataLoader(
        dataset, batch_size, shuffle=True, num_workers=CORES, persistent_workers=True, **options
    )


def as_lists(samples):
    images = [sample.pop("image") for sample in samples]
    return images, [{"labels": sample.pop("classes") + 1, **sample} for sample in samples]


def coco(task, *more):
    table = f"annotations/{task}_train2017.json"
    fields = ("image", "boxes", "classes", *more)
    ds = anyrec.open("coco", table=table, fields=fields)
    ours = Loader(ds, 8, shuffle=True, ops={fields: [ops.RandomFlip(), ops.Normalize(0, 1)]}, collate=as_lists)
    dataset = datasets.CocoDetection("coco/train2017", f"coco/{table}")
    dataset = datasets.wrap_dataset_for_transforms_v2(dataset, ["boxes", "labels", *{*more} - {"keypoints"}])
    steps = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), SCALED[1], v2.ToPureTensor()])
    return ours, usual(Transformed(dataset, steps, has_points="keypoints" in more), 8, collate_fn=unzipped)


def unzipped(samples):
    return tuple(zip(*samples))


class Transformed(torch.utils.data.Dataset):
    def __init__(self, dataset, steps, has_points):
        self.dataset, self.steps, self.has_points = dataset, steps, has_points

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, at):
        image, target = self.dataset[at]
        if self.has_points:
            objects = self.dataset._dataset._load_target(self.dataset.ids[at])  # the wrapper has no keypoints
            points = torch.tensor([own["keypoints"] for own in objects]).view(-1, 17, 3)[..., :2]
            target["keypoints"] = tv_tensors.KeyPoints(points, canvas_size=image.size[::-1])
        return self.steps(image, target)


class Yolo(torch.utils.data.Dataset):
    """torchvision has no reader for this layout."""

    def __init__(self, steps):
        self.paths, self.steps = sorted(Path("yolo/images/train").iterdir()), steps

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        image = Image.open(self.paths[at]).convert("RGB")
        rows = np.array(Path(f"yolo/labels/train/{self.paths[at].stem}.txt").read_text().split(), "f4").reshape(-1, 5)
        boxes = tv_tensors.BoundingBoxes(rows[:, 1:] * (image.size * 2), format="CXCYWH", canvas_size=image.size[::-1])
        return self.steps(image, {"boxes": boxes, "labels": torch.from_numpy(rows[:, 0])})


def stacked(samples):
    return torch.utils.data.default_collate([image for image, _ in samples]), [target for _, target in samples]


def yolo():
    steps = [ops.RandomResizedCrop(640, scale=(0.3, 1)), ops.RandomFlip(), ops.Normalize(0, 1)]
    ds = anyrec.open("yolo", split="train")
    ours = Loader(ds, 16, shuffle=True, ops={("image", "boxes"): steps}, pad={"boxes": 0, "classes": -1})
    theirs = [v2.ToImage(), v2.RandomResizedCrop(640, (0.3, 1)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
    return ours, usual(Yolo(v2.Compose([*theirs, SCALED[1], v2.ToPureTensor()])), 16, collate_fn=stacked)


def voc():
    ds = anyrec.open("VOCdevkit", table="VOC2012/ImageSets/Segmentation/train.txt", fields=["image", "mask"])
    crop = ops.RandomCrop(480, pad_if_needed=True, fill={"mask": 255})
    steps = [ops.RandomResize(260, 1040), ops.RandomFlip(), crop, ops.Normalize(MEAN, STD)]
    crop = v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    theirs = [v2.ToImage(), v2.RandomResize(260, 1040), v2.RandomHorizontalFlip(), crop, SCALED[1]]
    theirs = v2.Compose([*theirs, v2.Normalize(MEAN, STD), v2.ToPureTensor()])
    dataset = datasets.wrap_dataset_for_transforms_v2(datasets.VOCSegmentation(".", transforms=theirs))
    return Loader(ds, 8, shuffle=True, ops={("image", "mask"): steps}), usual(dataset, 8)


def dino(photos):
    crops = [(224, (0.4, 1))] * 2 + [(96, (0.05, 0.4))] * 8
    rest = [ops.RandomFlip(), ops.Normalize(MEAN, STD)]
    views = ops.Views(*([ops.RandomResizedCrop(*crop, interpolation="bicubic"), *rest] for crop in crops))
    rest = [v2.RandomHorizontalFlip(), SCALED[1], v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    theirs = [v2.Compose([v2.RandomResizedCrop(*crop, interpolation=3), *rest]) for crop in crops]

    def all_views(image):
        image = v2.functional.to_image(image)
        return [view(image) for view in theirs]

    ours = Loader(anyrec.open(photos), 64, shuffle=True, ops={"image": views})
    return ours, usual(datasets.ImageFolder(photos, all_views), 64)


def captions():
    """The photos all fall into one bucket, which spares torchvision a sampler."""
    table = "annotations/captions_train2017.json"
    ds = anyrec.open("coco", table=table, fields=["image", "captions"])
    buckets = anyrec.samplers.AspectBuckets(ds, 8, sizes=SIZES)
    ours = Loader(ds, 8, sampler=buckets, ops={"image": [buckets.crop, ops.Normalize(0.5, 0.5)]})
    steps = [v2.ToImage(), v2.Resize(448), v2.CenterCrop(SIZES[1]), SCALED[1], v2.Normalize([0.5] * 3, [0.5] * 3)]
    dataset = datasets.CocoCaptions("coco/train2017", f"coco/{table}", v2.Compose([*steps, v2.ToPureTensor()]))
    return ours, usual(dataset, 8, collate_fn=stacked)


def seconds(loader):
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def main(photos):
    files = [path.read_bytes() for path in sorted(photos.rglob("*.jpg"))]
    races = {
        "COCO boxes": lambda: coco("instances"),
        "COCO instances": lambda: coco("instances", "masks"),
        "COCO keypoints": lambda: coco("person_keypoints", "keypoints"),
        "YOLO": yolo,
        "VOC segmentation": voc,
        "multi-crop": lambda: dino(photos),
        "bucketed captions": captions,
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ANYREC_CACHE"] = f"{folder}/cache"
        write_annotated(files)
        for name in sys.argv[2:] or races:
            ours, theirs = races[name]()
            turns = [(seconds(ours), seconds(theirs)) for _ in range(1 + TURNS)][1:]
            rate = len(files) / statistics.median(own for own, _ in turns)
            ratio = statistics.median(other / own for own, other in turns)
            print(f"{name:20} {rate:7,.0f} a second, {ratio:.1f} times torchvision")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
