"""Popular downloads, rebuilt small, give their training sets as archives and unpacked."""

import ast
import io
import posixpath
import tarfile
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anyrec

TAR_MODES = {".tar": "w", ".gz": "w:gz", ".tgz": "w:gz", ".xz": "w:xz"}
README = "This database is made available for research.\nPlease cite our paper if you use it.\n"


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def media(*names):
    """Files whose content is made up when they are written."""
    return dict.fromkeys(names)


def below(top, files):
    return {f"{top}/{name}": content for name, content in files.items()}


# Each builder gives the files, and the training set as {a sample's files: its label}.


def dtd():
    names = [f"{c}/{c}_{i:04}.jpg" for c in ("banded", "dotted", "woven") for i in range(6)]
    files = below("images", media(*names, "woven/.directory"))
    for fold in range(10):
        for at, split in enumerate(("train", "val", "test")):
            files[f"labels/{split}{fold + 1}.txt"] = lines(names[(at + fold) % 3 :: 3])
    files["labels/labels_joint_anno.txt"] = lines(f"{n} {n.split('/')[0]} " for n in names)
    files["imdb/imdb.mat"] = None
    return below("dtd", files), {f"images/{n}": n.split("/")[0] for n in names[::3]}


def caltech256():
    classes = ("001.ak47", "056.dog", "198.spider", "257.clutter")
    want = {f"{c}/{c[:3]}_{i:04}.jpg": c for c in classes for i in range(1, 6)}
    files = media(*want, "056.dog/greg/vision309/") | {"198.spider/RENAME2": "#!/usr/bin/perl\n"}
    return below("256_ObjectCategories", files), want


def eurosat():
    classes = ("AnnualCrop", "Forest", "River")
    want = {f"{c}/{c}_{i}.jpg": c for c in classes for i in range(1, 12)}
    return below("2750", media(*want)), want


def gtsrb():
    files, want = {"Readme-Images.txt": README}, {}
    for c in range(3):
        names = [f"{track:05}_{i:05}.ppm" for track in range(2 + c) for i in range(3)]
        head = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"
        rows = [f"{n};29;30;5;6;24;25;{c}" for n in names]
        files[f"Final_Training/Images/{c:05}/GT-{c:05}.csv"] = lines([head, *rows])
        want |= {f"Final_Training/Images/{c:05}/{n}": f"{c:05}" for n in names}
    return below("GTSRB", files | media(*want)), want


def sun397():
    classes = ("a/abbey", "a/alley", "b/bakery/shop", "c/church/indoor", "c/church/outdoor")
    want = {f"{c}/sun_a{'bcdef'[k]}{i * 7}.jpg": c for k, c in enumerate(classes) for i in "wxyz"}
    files = {"ClassName.txt": lines(f"/{c}" for c in classes), "README.txt": README}
    return below("SUN397", files | media(*want)), want


def aircraft():
    ids = [f"{34309 + 977 * i:07}" for i in range(24)]
    levels = {
        "variant": ("variants", ["707-320", "Cessna 172", "DC-8"]),
        "family": ("families", ["Boeing 707", "Cessna 172", "DC-8"]),
        "manufacturer": ("manufacturers", ["Boeing", "Cessna", "Douglas Aircraft Company"]),
    }
    splits = {"train": range(6), "val": range(6, 12), "test": range(12, 24), "trainval": range(12)}
    files = media(*(f"data/images/{i}.jpg" for i in ids))
    for level, (plural, names) in levels.items():
        files[f"data/{plural}.txt"] = lines(names)
        for split, rows in splits.items():
            files[f"data/images_{level}_{split}.txt"] = lines(f"{ids[i]} {names[i % 3]}" for i in rows)
    for split in ("train", "val", "test"):
        files[f"data/images_{split}.txt"] = lines(ids[i] for i in splits[split])
    files["data/images_box.txt"] = lines(f"{i} 83 155 964 462" for i in ids)
    files |= {"README.md": README, "README.html": "<html></html>", "evaluation.m": "% scores\n"}
    want = {f"data/images/{ids[i]}.jpg": levels["variant"][1][i % 3] for i in range(6)}
    return below("fgvc-aircraft-2013b", files), want


def lfw():
    people = {"Aaron_Eckhart": 1, "Abel_Pacheco": 4, "Bill_Gates": 9, "Zico": 3, "Zoe_Ball": 1}
    want = {f"{p}/{p}_{i + 1:04}.jpg": p for p, count in people.items() for i in range(count)}
    return below("lfw", media(*want)), want


def market1501():
    def shots(folder, people):
        return {f"{folder}/{p}_c{c}s1_{451 * c:06}_0{c}.jpg": p for p in people for c in (1, 2, 3)}

    want = shots("bounding_box_train", ["0002", "0007", "0010"])
    files = media(*want, *shots("bounding_box_test", ["-1", "0000", "0001", "0003"]))
    files |= media(*shots("query", ["0001", "0003"]), *shots("gt_bbox", ["0001", "0002", "0003"]))
    for folder in ("bounding_box_train", "bounding_box_test", "query", "gt_bbox"):
        files[f"{folder}/Thumbs.db"] = "\0\1"
    for kind in ("good", "junk"):
        files[f"gt_query/0001_c1s1_000451_00_{kind}.mat"] = None
    return below("Market-1501-v15.09.15", files | {"readme.txt": README}), want


def mvtec():
    files, want = {"readme.txt": README, "license.txt": README}, {}
    for thing, faults in {"bottle": ["broken_large", "contamination"], "cable": ["bent_wire"]}.items():
        want |= {f"{thing}/train/good/{i:03}.png": thing for i in range(5)}
        files |= media(*(f"{thing}/test/{f}/{i:03}.png" for f in [*faults, "good"] for i in range(3)))
        files |= media(*(f"{thing}/ground_truth/{f}/{i:03}_mask.png" for f in faults for i in range(3)))
        files |= {f"{thing}/readme.txt": README, f"{thing}/license.txt": README}
    return files | media(*want), want


def kitti():
    want = {f"training/image_2/{i:06}.png training/label_2/{i:06}.txt": None for i in range(8)}
    files = media(*(f"testing/image_2/{i:06}.png" for i in range(9)))
    for i in range(8):
        files[f"training/image_2/{i:06}.png"] = None
        files[f"training/label_2/{i:06}.txt"] = f"Car 0.00 0 1.8{i} 387 181 423 203 1 1 3 -16 2 58 1\n"
    return files, want


def ucf101():
    classes = ("Archery", "Biking", "YoYo")
    want = {f"{c}/v_{c}_g{g:02}_c{i:02}.avi": c for c in classes for g in (1, 8) for i in (1, 2)}
    return below("UCF-101", media(*want)), want


def speech_commands():
    speakers = ["0a7c2a8d", "1b4c9b89", "3cfc6b3a", "9e2ce5e3", "c0445658"]
    names = [f"{w}/{s}_nohash_0.wav" for s in speakers for w in ("no", "up", "yes")]
    files = media(*names, "_background_noise_/pink_noise.wav", "_background_noise_/running_tap.wav")
    files |= {"validation_list.txt": lines(names[:3]), "testing_list.txt": lines(names[3:6])}
    files |= {"README.md": README, "LICENSE": README, "_background_noise_/README.md": README}
    return files, {n: n.split("/")[0] for n in names[6:]}


def librispeech():
    files = {f"{n}.TXT": README for n in ("BOOKS", "CHAPTERS", "LICENSE", "README", "SPEAKERS")}
    want = {}
    for reader, chapter in ((19, 198), (19, 227), (26, 495), (103, 1240)):
        folder = f"train-clean-100/{reader}/{chapter}"
        said = {f"{reader}-{chapter}-{i:04}": f"CHAPTER {chapter} BEGINS{' SO' * i}" for i in range(4)}
        files[f"{folder}/{reader}-{chapter}.trans.txt"] = lines(f"{k} {t}" for k, t in said.items())
        want |= {f"{folder}/{key}.flac": str(reader) for key in said}
    return below("LibriSpeech", files | media(*want)), want


def urbansound():
    rows, want = ["slice_file_name,fsID,start,end,salience,fold,classID,class"], {}
    for i in range(20):
        label, fold = ("air_conditioner", "car_horn", "dog_bark")[i % 3], i % 10 + 1
        name = f"{100032 + i}-{i % 3}-0-{i}.wav"
        rows.append(f"{name},{100032 + i},0.0,0.31,1,{fold},{i % 3},{label}")
        want[f"audio/fold{fold}/{name}"] = label
    files = {"metadata/UrbanSound8K.csv": lines(rows), "UrbanSound8K_README.txt": README}
    files |= {"FREESOUNDCREDITS.txt": "100032 by someone\n", "audio/.DS_Store": "\0"}
    return below("UrbanSound8K", files | media(*want)), want


def omniglot():
    classes = [f"{a}/character{c:02}" for a in ("Greek", "Korean", "Latin") for c in (1, 2, 3)]
    want = {f"{c}/{394 + k:04}_{i:02}.png": c for k, c in enumerate(classes) for i in (1, 2, 3)}
    return below("images_background", media(*want)), want


def chexpert():
    files, want = {}, {}
    for split, patients in (("train", range(1, 7)), ("valid", range(64541, 64544))):
        rows = ["Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema"]
        for p in patients:
            for view in ["study1/view1_frontal", "study1/view2_lateral", "study2/view1_frontal"][: p % 3 + 1]:
                name = f"{split}/patient{p:05}/{view}.jpg"
                files[name] = None
                rows.append(f"CheXpert-v1.0-small/{name},Male,{p % 90},Frontal,AP,{'1.0' * (p % 2)},{p % 3 - 1}.0")
                if split == "train":
                    want[name] = p % 3 - 1
        files[f"{split}.csv"] = lines(rows)
    return below("CheXpert-v1.0-small", files), want


def aptos():
    ids = [f"{0xC1434D8D7 + i * 0x1234567891:012x}" for i in range(15)]
    files = media(*(f"train_images/{i}.png" for i in ids[:10]), *(f"test_images/{i}.png" for i in ids[10:]))
    files["train.csv"] = lines(["id_code,diagnosis", *(f"{n},{i % 5}" for i, n in enumerate(ids[:10]))])
    files["test.csv"] = lines(["id_code", *ids[10:]])
    files["sample_submission.csv"] = lines(["id_code,diagnosis", *(f"{n},0" for n in ids[10:])])
    return files, {f"train_images/{n}.png": i % 5 for i, n in enumerate(ids[:10])}


def carvana():
    cars = ["00087a6bd4dc", "02159e548029", "0004d4463b50"]
    views = [f"{car}_{i:02}" for car in cars for i in range(1, 5)]
    want = {f"train/{v}.jpg train_masks/{v}_mask.gif": None for v in views[:8]}
    files = media(*" ".join(want).split(), *(f"test/{v}.jpg" for v in views[8:]))
    files["train_masks.csv"] = lines(["img,rle_mask", *(f"{v}.jpg,879386 40 881253 141" for v in views[:8])])
    files["sample_submission.csv"] = lines(["img,rle_mask", *(f"{v}.jpg,1 1" for v in views[8:])])
    files["metadata.csv"] = lines(["id,year,make,model", *(f"{car},2014,Acura,TL" for car in cars)])
    return files, want


def gopro():
    clips = ("train/GOPR0372_07_00", "train/GOPR0374_11_00", "test/GOPR0384_11_00")
    kinds = ("blur", "blur_gamma", "sharp")
    files = media(*(f"{c}/{k}/{i:06}.png" for c in clips for k in kinds for i in range(1, 5)))
    return files, {" ".join(f"{c}/{k}/{i:06}.png" for k in kinds): None for c in clips[:2] for i in range(1, 5)}


def hub_captions():
    files = {"README.md": "---\nlicense: mit\n---\n", ".gitattributes": "*.png lfs\n"}
    for split, count in (("train", 8), ("test", 3)):
        rows = [f'{{"file_name": "{i:04}.png", "text": "a {split} card {i}"}}' for i in range(count)]
        files[f"data/{split}/metadata.jsonl"] = lines(rows)
        files |= media(*(f"data/{split}/{i:04}.png" for i in range(count)))
    return files, {f"data/train/{i:04}.png": f"a train card {i}" for i in range(8)}


def content(name, number):
    """A file that its picture's width or its bytes tell from all others."""
    out = io.BytesIO()
    suffix = Path(name).suffix
    kind = Image.registered_extensions().get(suffix)
    if kind:
        mode = "L" if "_mask" in name else "RGB"
        Image.new(mode, (8 + number, 8)).save(out, kind)
    elif suffix == ".mat":
        pytest.importorskip("scipy.io").savemat(out, {"index": [list(range(8))]})
    elif suffix == ".wav":
        with wave.open(out, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(bytes(2 * (8 + number)))
    else:
        start = {".flac": b"fLaC\0\0\0\x22", ".avi": b"RIFF\xff\0\0\0AVI LIST"}.get(suffix, b"")
        out.write(start + b"\xff" * (8 + number))
    return out.getvalue()


def write(files, archive):
    """Writes the archive, and unpacks it into a folder beside it."""
    folder = archive.parent / "unpacked"
    for number, (name, text) in enumerate(files.items()):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir()
        elif text is None:
            path.write_bytes(content(name, number))
        else:
            path.write_text(text)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as out:
            for path in sorted(folder.rglob("*")):
                out.write(path, path.relative_to(folder))
    else:
        with tarfile.open(archive, TAR_MODES[archive.suffix]) as out:
            for path in sorted(folder.iterdir()):
                out.add(path, path.name)
    tops = list(folder.iterdir())
    if len(tops) == 1:
        return tops[0]
    return folder


# The archive's name, the first call that is shown for the unpacked folder, and the field that has the labels.
DOWNLOADS = {
    dtd: ("dtd-r1.0.1.tar.gz", {"table": "labels/train1.txt"}, "label"),
    caltech256: ("256_ObjectCategories.tar", {}, "label"),
    eurosat: ("EuroSAT.zip", {}, "label"),
    gtsrb: ("GTSRB_Final_Training_Images.zip", {}, "label"),
    sun397: ("SUN397.tar.gz", {"pattern": "{label:long}/{key}"}, "label"),
    aircraft: ("fgvc-aircraft-2013b.tar.gz", {"table": "data/images_train.txt"}, None),
    lfw: ("lfw.tgz", {}, "label"),
    market1501: ("Market-1501-v15.09.15.zip", {"split": "bounding_box_train"}, None),
    mvtec: ("mvtec_anomaly_detection.tar.xz", {"split": "train"}, "label"),
    kitti: ("kitti.zip", {"split": "training"}, None),
    ucf101: ("UCF101.zip", {}, "label"),
    speech_commands: ("speech_commands_v0.02.tar.gz", {"split": "train", "pattern": "{label:w}/{key}"}, "label"),
    librispeech: ("train-clean-100.tar.gz", {"pattern": "train-clean-100/{label}/{key}"}, "label"),
    urbansound: ("UrbanSound8K.tar.gz", {"table": "metadata/UrbanSound8K.csv"}, "class"),
    omniglot: ("images_background.zip", {"pattern": "{label:long}/{key}"}, "label"),
    chexpert: ("CheXpert-v1.0-small.zip", {"table": "train.csv"}, "edema"),
    aptos: ("aptos2019-blindness-detection.zip", {"table": "train.csv"}, "diagnosis"),
    carvana: ("carvana.zip", {"split": "train", "pattern": "*/{key}{field:_mask|}.*"}, None),
    gopro: ("GOPRO_Large.zip", {"split": "train", "pattern": "{group:long}/{field:name}/{key:name}.*"}, None),
    hub_captions: ("cards.zip", {"split": "train"}, "text"),
}


def by_first_advice(function, *arguments):
    """Calls the function, and then as its refusal shows first. Returns the options and the result."""
    try:
        return {}, function(*arguments)
    except anyrec.UsageError as error:
        call = ast.parse(str(error).splitlines()[1].strip(), mode="eval").body
    options = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    return options, function(*arguments, **options)


def assert_samples(dataset, files, want, label_field):
    """Checks that the dataset has just the wanted samples, each with its own files and label."""
    names = {}
    for number, (name, text) in enumerate(files.items()):
        if Path(name).suffix in Image.registered_extensions():
            names[8 + number] = name
        elif Path(name).suffix != ".mat":
            names[text or content(name, number)] = name
    found = []
    for sample in dataset:
        label = sample.get(label_field)
        if label_field == "label":
            label = dataset.classes[label]
        marks = [value.shape[1] if np.ndim(value) > 1 else value for value in sample.values() if is_file(value)]
        found.append((sorted(names[mark] for mark in marks), label))
    top = posixpath.commonpath(list(files))
    expected = [(sorted(posixpath.join(top, name) for name in own.split()), label) for own, label in want.items()]
    if not label_field:
        assert dataset.classes is None
        expected = [(own, None) for own, _ in expected]
    assert sorted(found) == sorted(expected)


def is_file(value):
    return isinstance(value, bytes) or np.ndim(value) > 1 or str(value).endswith("\n")


@pytest.mark.parametrize("form", ["unpacked", "archive"])
@pytest.mark.parametrize("build", DOWNLOADS)
def test_the_first_advice_gives_the_training_set(tmp_path, build, form):
    name, expected, label_field = DOWNLOADS[build]
    files, want = build()
    archive = tmp_path / name
    folder = write(files, archive)
    if form == "unpacked":
        options, dataset = by_first_advice(anyrec.open, folder)
    elif archive.suffix in (".zip", ".tar"):
        options, dataset = by_first_advice(anyrec.open, archive)
    else:
        with pytest.raises(anyrec.FormatError, match=r"anyrec\.convert"):
            anyrec.open(archive)
        options, _ = by_first_advice(anyrec.convert, archive, tmp_path / "data.tar")
        dataset = anyrec.open(tmp_path / "data.tar")
    assert {key: value.removeprefix(f"{folder.name}/") for key, value in options.items()} == expected
    assert_samples(dataset, files, want, label_field)


@pytest.mark.parametrize(
    ("build", "options", "label_field"),
    [
        (aircraft, {"table": "data/images_variant_train.txt"}, "column2"),
        (market1501, {"pattern": "bounding_box_train/{label}_{key}"}, "label"),
    ],
)
def test_an_option_gives_the_labels_that_the_first_advice_lacks(tmp_path, build, options, label_field):
    files, want = build()
    assert_samples(anyrec.open(write(files, tmp_path / "a.zip"), **options), files, want, label_field)


def test_folders_of_fields_are_no_classes_in_a_held_out_split(tmp_path):
    assert anyrec.open(write(kitti()[0], tmp_path / "kitti/a.zip"), split="testing").classes is None
    with pytest.raises(anyrec.UsageError, match="fields of one sample"):
        anyrec.open(write(gopro()[0], tmp_path / "gopro/a.zip"), split="test")


def test_the_rest_numbers_its_classes_as_the_held_out_lists_do(tmp_path):
    folder = write(speech_commands()[0], tmp_path / "a.zip")
    for pattern in (None, "{label:w}/{key}"):
        train, val = (anyrec.open(folder, split=split, pattern=pattern) for split in ("train", "val"))
        assert train.classes == val.classes


def test_the_rest_is_not_for_training_beside_a_training_list_that_names_no_files(tmp_path):
    files = speech_commands()[0] | {"training_list.txt": "speaker 1\nspeaker 2\n"}
    with pytest.raises(anyrec.UsageError, match="list its samples"):
        anyrec.open(write(files, tmp_path / "a.zip"), split="train")
