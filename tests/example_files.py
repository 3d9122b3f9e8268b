"""Makes the files that the examples in the docs and docstrings name."""

import io
import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import scipy.io
import soundfile
from PIL import Image

from tests.containers import write_tar
from tests.helpers import FIXTURES, cli, encoded, files_in, picture_file, write, write_lmdb, write_tree
from tests.video_files import video


def write_annotated(pictures, root=Path()):
    """Lays JPEG files out as COCO, VOC and a YOLO set come, with seven objects in each."""
    rng = np.random.default_rng(0)
    images, objects, files = [], [], {"yolo/data.yaml": "names: [cat, dog]"}
    for number, picture in enumerate(pictures):
        name = f"{number:012}"
        width, height = Image.open(io.BytesIO(picture)).size
        images.append({"id": number, "file_name": f"{name}.jpg", "width": width, "height": height})
        for folder in ("coco/train2017", "VOCdevkit/VOC2012/JPEGImages", "yolo/images/train"):
            files[f"{folder}/{name}.jpg"] = picture
        mask = np.zeros((height, width), np.uint8)
        boxes = rng.uniform([0, 0, 0.1, 0.1], [0.5, 0.5, 0.5, 0.5], (7, 4))
        for x, y, w, h in (boxes * [width, height, width, height]).round().astype(int).tolist():
            mask[y : y + h, x : x + w] = 1 + len(objects) % 20
            turns = np.linspace(0, 2 * np.pi, 24, endpoint=False)
            outline = np.stack([x + w / 2 * (1 + np.cos(turns)), y + h / 2 * (1 + np.sin(turns))], 1).round(2)
            own = {"bbox": [x, y, w, h], "segmentation": [outline.ravel().tolist()], "area": w * h, "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": number, "category_id": 1, **own})
        files[f"VOCdevkit/VOC2012/SegmentationClass/{name}.png"] = encoded(mask)
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        files[f"VOCdevkit/VOC2012/Annotations/{name}.xml"] = f"<annotation>{size}</annotation>"
        rows = (f"1 {x + w / 2:.5f} {y + h / 2:.5f} {w:.5f} {h:.5f}\n" for x, y, w, h in boxes)
        files[f"yolo/labels/train/{name}.txt"] = "".join(rows)
    files["VOCdevkit/VOC2012/ImageSets/Segmentation/train.txt"] = "".join(f"{at:012}\n" for at in range(len(images)))
    joints = ["nose", *(f"{side}_{part}" for part in range(8) for side in ("left", "right"))]
    annotations = {
        "instances": objects,
        "person_keypoints": [own | {"keypoints": [*own["bbox"][:2], 2] * len(joints)} for own in objects],
        "captions": [{"id": own["id"], "image_id": own["image_id"], "caption": "a cat"} for own in objects],
    }
    for task, own in annotations.items():
        categories = [{"id": 1, "name": "person"} | ({"keypoints": joints} if "keypoints" in task else {})]
        content = {"images": images, "annotations": own} | ({} if task == "captions" else {"categories": categories})
        files[f"coco/annotations/{task}_train2017.json"] = json.dumps(content)
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_speech(path):
    members = {}
    for number in range(8):
        file = io.BytesIO()
        soundfile.write(file, np.sin(np.arange(9000 * (number + 1)) / (5 + number)) / 2, 22050, format="FLAC")
        members |= {f"{number}.flac": file.getvalue(), f"{number}.txt": b"utterance %d" % number}
    write_tar(path, members)


def write_demonstrations(path):
    """Lays four short episodes out as robomimic does."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number, count in enumerate([5, 12, 3, 4]):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"] = count
            demo["actions"] = rng.random((count, 7), "f")
            demo["obs/robot0_eef_pos"] = rng.random((count, 3), "f")
            demo["obs/agentview_image"] = rng.integers(0, 256, (count, 84, 84, 3), np.uint8)
        file["mask/train"] = np.array(["demo_1", "demo_2"], "S")
    return path


def make_what_the_pages_name():
    write_demonstrations("lift.hdf5")
    for name in files_in(write_tree(Path("pictures"))):
        (mask := Path("masks", name).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
        mask.write_bytes(encoded(np.ones((24, 32), np.uint8)))
    for at, name in enumerate(files_in(shutil.copytree("pictures", Path("others")))):
        Path("others", name).write_bytes(picture_file(100 + at))
    cli("pack", "pictures", "train.lmdb")
    write_annotated([picture_file(number, "JPEG") for number in range(4)])
    for split, folder in (("train", "pictures"), ("val", "others")):
        shutil.copytree(folder, Path("download", split))
    shutil.make_archive("download", "zip", "download")
    Path("download/captions.csv").write_text("path,text\ntrain/cat/0.jpg,a cat\n")
    cli("pack", "others", "test.rec")
    for name in ("hub.parquet", "examples.tfrecord"):
        shutil.copy(FIXTURES / "containers" / name, name)
    for action in ("jump", "run"):
        Path("kinetics", action).mkdir(parents=True)
        Path("kinetics", action, f"{action}.mp4").write_bytes(video())
    Path("shards").mkdir()
    for number in range(2):
        write_tar(Path(f"shards/train-00{number}.tar"), {f"{number}.png": picture_file(number)})
    write_tar(Path("download.tar.gz"), {"0.png": picture_file(0)}, "w:gz")
    write_speech(Path("speech.tar"))
    Path("list.csv").write_text("path,label\ncat/0.jpg,0\n")
    write_lmdb(Path("captions.lmdb"), {b"caption/0": b'{"text": "a cat"}'})
    copies = {
        "faces": "recordio/insightface_classic",
        "lq.lmdb": "lmdb/basicsr/data.lmdb",
        "gt.lmdb": "lmdb/basicsr/data.lmdb",
        "words/real": "lmdb/scene_text/data.lmdb",
        "arrow.lmdb": "lmdb/folder_arrow_2/data.lmdb",
        "dloc": "mat/dloc_short_names",
    }
    for name, case in copies.items():
        shutil.copytree(FIXTURES / case, name)
    for path, name in zip(sorted(Path("dloc").glob("*.mat")), "ab"):
        path.rename(f"dloc/{name}.mat")
    scipy.io.savemat("svhn.mat", {"X": np.zeros((32, 32, 3, 5), np.uint8), "y": np.ones((5, 1))})
    scipy.io.savemat("nyu.mat", {"images": np.zeros((4, 6, 3, 5), np.uint8), "depths": np.ones((4, 6, 5))})
    for name in "xy":
        with h5py.File(f"pcam_{name}.h5", "w") as file:
            file[name] = np.zeros((5, 2), np.uint8)
    write_lmdb(Path("pairs.lmdb"), {b"%s/%d" % (name, n): picture_file(n) for name in (b"lr", b"hr") for n in range(4)})
    with h5py.File("era5.nc", "w") as file:
        file["t2m"], file["u"] = np.zeros((8, 16, 32), "f4"), np.zeros((8, 5, 16, 32), "f4")
    with h5py.File("scans.h5", "w") as file:
        for name in ("case_0/volume", "case_0/mask", "case_1/volume", "case_1/mask"):
            file[name] = np.zeros((12, 24, 20), np.int16)
    Path("slices").mkdir()
    with h5py.File("slices/slice_0.h5", "w") as file:
        file["image"] = np.zeros((32, 24), np.float32)
    objects = {
        "mask": encoded(np.ones((24, 32), np.uint8)),
        "boxes": np.float32([[3, 4, 9, 9]]),
        "classes": np.array([1]),
    }
    write(Path("voc.lmdb"), [{"image": picture_file(n), **objects} for n in range(2)])
    for name, side in (("div2k_x4.lmdb", 40), ("div2k.lmdb", 160)):
        write(Path(name), [{"image": picture_file(n, size=(side, side))} for n in range(2)])
    molecules = [{"atoms": list("CHO" * n), "coordinates": [np.ones((3 * n, 3), "f4")] * 2} for n in range(1, 7)]
    write_lmdb(Path("molecules.lmdb"), {b"%d" % n: pickle.dumps(molecule) for n, molecule in enumerate(molecules)})
